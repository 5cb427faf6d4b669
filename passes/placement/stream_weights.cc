// stream-weights: has each run upload the weights for which --gpu-memory leaves no room.
//
// What a choice saves depends on how the arena packs, so each is tried on a copy of the model, and
// the next is corrected by what that one missed or had to spare.
#include <algorithm>

#include "ir/support/interrupt.h"
#include "onnxopt/extensions.h"
#include "onnxopt/op.h"
#include "onnxopt/status.h"
#include "passes/manager/given_sizes.h"
#include "passes/placement/streaming.h"
#include "passes/planning/footprint.h"
#include "passes/planning/plan_memory.h"

namespace onnxopt {
namespace {

// The search on one GPU.
struct Search {
  int64_t wanted = 0;             // The saving to ask for next.
  std::optional<int64_t> enough;  // The least that has fitted.
  int64_t too_little = 0;
  bool is_over = false;
  // A smaller saving is worth a trial below this. A little less than everything already leaves room
  // for uploads to overlap with work.
  int64_t worthwhile = INT64_MAX;

  void Learn(const Saving& saving, int64_t excess, int failures) {
    constexpr int64_t kWorthRetrying = 64;  // One part in so many.
    if (is_over) return;
    if (excess <= 0) {
      enough = wanted;
      worthwhile = wanted - (saving.is_most ? 0 : wanted / kWorthRetrying);
      wanted = std::max(std::min(wanted, saving.bytes + excess), (too_little + wanted) / 2);
    } else {
      too_little = wanted;
      // Steps that double reach the end, however little each saves in truth.
      if (!saving.is_most) wanted = std::max(wanted, saving.bytes) + (excess << failures);
      is_over = saving.is_most;
    }
    is_over = is_over || wanted >= worthwhile;
    if (is_over) wanted = enough.value_or(wanted);
  }
};

class Streamer {
 public:
  Streamer(PassContext& context, const TargetSet& targets, int64_t limit)
      : context_(context), targets_(targets), limit_(limit) {}

  absl::Status Run(Model& model) {
    constexpr int kRefiningTrials = 4;
    constexpr int kMostTrials = 8;
    searches_.resize(model.plan.gpus);
    ASSIGN_OR_RETURN(std::vector<GpuFootprint> needs, Try(model, Binder::Effort::kQuick));
    const auto is_close = [&](const GpuFootprint& need) {
      return need.total() > limit_ && need.total() - need.arena_bytes <= limit_;
    };
    if (std::ranges::any_of(needs, is_close)) {
      ASSIGN_OR_RETURN(needs, Try(model, Binder::Effort::kThorough));
    }
    for (size_t gpu = 0; gpu < needs.size(); ++gpu) {
      searches_[gpu].wanted = needs[gpu].ExcessOver(limit_);
      searches_[gpu].is_over = searches_[gpu].wanted == 0;
    }
    for (int trial = 0; !std::ranges::all_of(searches_, &Search::is_over); ++trial) {
      ASSIGN_OR_RETURN(needs, Try(model, Binder::Effort::kQuick));
      for (size_t gpu = 0; gpu < needs.size(); ++gpu) {
        Search& search = searches_[gpu];
        search.Learn(savings_[gpu], std::min(needs[gpu].total() - limit_, kEverything), trial);
        if (search.is_over || trial < (search.enough ? kRefiningTrials : kMostTrials)) continue;
        search = {.wanted = search.enough.value_or(kEverything), .is_over = true};
      }
    }
    return Stream(model, context_.analyses());
  }

 private:
  static constexpr int64_t kEverything = int64_t{1} << 50;

  absl::Status Stream(Model& model, Analyses& analyses) {
    savings_.assign(searches_.size(), {});
    if (std::ranges::all_of(searches_, [](const Search& each) { return each.wanted == 0; }))
      return absl::OkStatus();
    ASSIGN_OR_RETURN(const auto shapes, ShapesForCosts(model, context_.options(), analyses));
    for (int gpu = 0; gpu < model.plan.gpus; ++gpu)
      savings_[gpu] = StreamWeights(model, gpu, searches_[gpu].wanted, context_, targets_, *shapes);
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<GpuFootprint>> Try(const Model& model, Binder::Effort effort) {
    RETURN_IF_ERROR(CheckInterrupt());
    context_.Count("trials");
    const std::unique_ptr<Model> trial = model.Clone();
    PassContext scratch(context_.options(), context_.extensions());
    RETURN_IF_ERROR(Stream(*trial, scratch.analyses()));
    ASSIGN_OR_RETURN(const auto schedule, scratch.extensions().passes.Create("schedule-streams"));
    RETURN_IF_ERROR(schedule->Run(*trial, scratch));
    RETURN_IF_ERROR(PlanBuffers(*trial, scratch, effort));
    return GpuFootprint::Of(*trial, scratch.analyses(),
                            targets_.runtime() == TargetRuntime::kOnnxOpt);
  }

  PassContext& context_;
  const TargetSet& targets_;
  const int64_t limit_;
  std::vector<Search> searches_;  // By GPU, as is the next.
  std::vector<Saving> savings_;   // Of the last trial.
};

struct StreamWeightsPass : Pass {
  Info info() const override {
    return {"stream-weights", "Upload the weights that do not fit just ahead of their readers",
            Stage::kCopied};
  }

  absl::Status Run(Model& model, PassContext& context) const override {
    ASSIGN_OR_RETURN(const TargetSet targets, TargetSet::Resolve(context));
    const Options& options = context.options();
    if (model.plan.stage != Stage::kCopied || !MayStreamWeights(options, targets) ||
        AnyNode(model.graph(), IsWeightUpload)) {
      return absl::OkStatus();
    }
    RETURN_IF_ERROR(Streamer(context, targets, options.gpu_memory.value_or(0)).Run(model));
    ASSIGN_OR_RETURN(const auto shapes, ShapesForCosts(model, options, context.analyses()));
    const Streaming streaming = Streaming::Of(model, targets.costs(), *shapes);
    if (streaming.uploads > 0) context.Count("uploads", streaming.uploads);
    if (model.plan.estimated_us) *model.plan.estimated_us += streaming.added_us;
    return absl::OkStatus();
  }
};

}  // namespace

std::unique_ptr<Pass> MakeStreamWeights() { return std::make_unique<StreamWeightsPass>(); }

}  // namespace onnxopt

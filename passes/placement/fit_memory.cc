// A heuristic for --gpu-memory. It first moves the cuts between GPUs, then lets weights stream, and
// then moves nodes to the CPU, which min-cost also does where that is quicker than streaming.
//
// For that it puts the GPU nodes in a few orders, searches for how many of each order have to leave
// the GPU, and keeps the quickest placement that fits. The size of an arena depends on fusion,
// order and packing, so each trial lowers a copy of the model in full. To need few trials, a rough
// forecast picks the first ones, and a large model settles for an early fit.
#include "passes/placement/fit_memory.h"

#include <algorithm>
#include <limits>

#include "absl/container/flat_hash_set.h"
#include "ir/shapes/ranges.h"
#include "ir/support/interrupt.h"
#include "ir/support/text.h"
#include "onnxopt/cost.h"
#include "onnxopt/extensions.h"
#include "onnxopt/io.h"
#include "onnxopt/op.h"
#include "onnxopt/status.h"
#include "passes/manager/check.h"
#include "passes/manager/given_sizes.h"
#include "passes/placement/streaming.h"
#include "passes/planning/footprint.h"

namespace onnxopt {
namespace {

// Those first that lose the least time for each byte of weights and results that they free.
std::vector<Node*> ByLossPerByte(std::vector<Node*> nodes, const Placer& placer, const Model& model,
                                 const Shapes& shapes) {
  std::vector<double> losses(model.node_id_limit());
  for (const Node* node : nodes) {
    double bytes = 1;
    for (const Value* input : node->inputs()) {
      if (input != nullptr && input->is_weight()) bytes += EstimateBytes(shapes[*input]);
    }
    // Results share the arena, so moving one seldom frees all of its bytes.
    for (const Value* output : node->outputs()) {
      if (output != nullptr) bytes += EstimateBytes(shapes[*output]) / std::ssize(nodes);
    }
    losses[node->id()] = placer.LossUs(*node) / bytes;
  }
  std::ranges::stable_sort(nodes, {}, [&](const Node* node) { return losses[node->id()]; });
  return nodes;
}

double OperandBytes(const Node& node, const Shapes& shapes, bool with_weights) {
  double bytes = 0;
  for (const auto slots : {node.inputs(), node.outputs()}) {
    for (const Value* value : slots) {
      if (value != nullptr && (with_weights || !value->is_weight()))
        bytes += EstimateBytes(shapes[*value]);
    }
  }
  return bytes;
}

// Those first that need the most at once, which is all that counts when weights stream.
std::vector<Node*> ByOperandBytes(std::vector<Node*> nodes, const Model& model,
                                  const Shapes& shapes) {
  std::vector<double> bytes(model.node_id_limit());
  for (const Node* node : nodes) bytes[node->id()] = OperandBytes(*node, shapes, true);
  std::ranges::stable_sort(nodes, std::greater(),
                           [&](const Node* node) { return bytes[node->id()]; });
  return nodes;
}

// For each count of `order` that leaves: a GPU's share of the others' resident weights, and the
// operands of the largest.
std::vector<double> Forecast(const std::vector<Node*>& order, const Shapes& shapes, int gpus,
                             bool streams) {
  std::vector<double> bytes(order.size() + 1);
  absl::flat_hash_set<const Value*> resident;
  double weights = 0;
  double largest = 0;
  for (size_t count = order.size(); count-- > 0;) {
    for (const Value* value : order[count]->inputs()) {
      if (!streams && value != nullptr && value->is_weight() && resident.insert(value).second)
        weights += EstimateBytes(shapes[*value]) / gpus;
    }
    largest = std::max(largest, OperandBytes(*order[count], shapes, streams));
    bytes[count] = weights + largest;
  }
  return bytes;
}

absl::Status CheckInputsHaveSizes(const Model& model, const Shapes& shapes,
                                  const Options& options) {
  for (const Value* input : model.graph().inputs()) {
    const Fact& fact = shapes[*input];
    if (input->is_weight() || input->uses().empty() || !fact.is_tensor() || fact.dims() ||
        MostBytes(fact))
      continue;
    return Invalid("--gpu-memory cannot tell whether the model fits: input '",
                   Printable(input->name), "' is ", Printable(fact.ToString()),
                   "; give each axis its largest size with --dim or --shape, as in ",
                   SizingFlag(*input, fact, options));
  }
  return absl::OkStatus();
}

class Fitter {
 public:
  Fitter(const Placer& placer, const TargetSet& targets, const Model& model, PassContext& context)
      : placer_(placer),
        targets_(targets),
        model_(model),
        context_(context),
        limit_(context.options().gpu_memory.value_or(0)) {}

  absl::StatusOr<Placer::Solution> Run(const Shapes& shapes) {
    Placer::Solution unlimited = placer_.Solve();
    ASSIGN_OR_RETURN(const int64_t wanted, Balance(unlimited));
    if (wanted <= limit_) return unlimited;

    const bool streams = MayStreamWeights(context_.options(), targets_);
    const bool by_cost = targets_.placement() == Placement::kMinCost;
    if (streams) RETURN_IF_ERROR(Consider(unlimited, streams).status());
    if (has_fit_ && !by_cost) return unlimited;

    const std::vector<Node*> nodes = placer_.Evictable(unlimited);
    const bool streaming_fits = has_fit_;
    if (!has_fit_) RETURN_IF_ERROR(FindLastResort(nodes, streams));
    if (streams && by_cost) {
      std::vector<Node*> slower = placer_.SlowerIfStreamed(unlimited);
      if (!slower.empty()) RETURN_IF_ERROR(Consider(Solve(std::move(slower)), streams).status());
    }
    // Where streaming alone fits, its rival is to move just enough nodes that none is needed.
    const bool also_streams = streams && !streaming_fits;
    if (also_streams) RETURN_IF_ERROR(Search(ByOperandBytes(nodes, model_, shapes), shapes, true));
    for (const std::vector<Node*>& order :
         {ByLossPerByte(nodes, placer_, model_, shapes), {nodes.rbegin(), nodes.rend()}, nodes}) {
      RETURN_IF_ERROR(Search(order, shapes, also_streams));
    }
    if (!best_.evicted.empty()) {
      context_.Note(absl::StrCat("the plan wanted ", FormatBytes(wanted),
                                 " of GPU memory, so work moved to the CPU to fit ",
                                 FormatBytes(limit_)));
    }
    return std::move(best_);
  }

 private:
  struct Trial {
    std::vector<GpuFootprint> gpus;
    std::vector<double> forecast;  // From Placer::Apply.
    double us = 0;
    bool streams = false;

    int64_t bytes() const { return std::ranges::max(gpus, {}, &GpuFootprint::total).total(); }
  };

  Placer::Solution Solve(std::vector<Node*> evicted) const {
    Placer::Solution solution = placer_.Solve(std::move(evicted));
    solution.room = room_;
    return solution;
  }

  // Returns what the fullest GPU needs with no streaming. Several GPUs get further tries, each with
  // room for what the last one needed beside its weights.
  absl::StatusOr<int64_t> Balance(Placer::Solution& solution) {
    const int tries = context_.options().gpus.value_or(1) > 1 ? 4 : 1;
    int64_t bytes = 0;
    std::vector<double> last;
    for (int count = 0; count < tries; ++count) {
      solution.room = room_;
      ASSIGN_OR_RETURN(const Trial trial, Try(solution, /*streams=*/false));
      bytes = trial.bytes();
      if (bytes <= limit_ || count + 1 == tries ||
          std::exchange(last, trial.forecast) == trial.forecast)
        break;
      room_.resize(trial.gpus.size());
      for (size_t gpu = 0; gpu < room_.size(); ++gpu)
        room_[gpu] = trial.forecast[gpu] + static_cast<double>(limit_ - trial.gpus[gpu].total());
    }
    return bytes;
  }

  absl::Status FindLastResort(const std::vector<Node*>& nodes, bool streams) {
    best_ = Solve(nodes);
    ASSIGN_OR_RETURN(const Trial trial, Try(best_, streams));
    best_us_ = trial.us;
    const int64_t least = trial.bytes();
    if (least <= limit_) return absl::OkStatus();
    return absl::ResourceExhaustedError(absl::StrCat(
        "--gpu-memory=", limit_, " is ", least - limit_, " bytes short: what --pin",
        model_.plan.state.empty() ? "" : ", --state", " and --io keep on the GPU takes ", least,
        " bytes (", FormatBytes(least), "); raise it, or drop those flags"));
  }

  // Keeps the solution if it fits and is the quickest so far. Returns its bytes.
  absl::StatusOr<int64_t> Consider(Placer::Solution solution, bool streams) {
    ASSIGN_OR_RETURN(const Trial trial, Try(solution, streams));
    if (trial.bytes() > limit_) return trial.bytes();
    // Under gpu-first, streaming wins even where the CPU alone would be quicker.
    const bool must =
        trial.streams && !has_streamed_ && targets_.placement() != Placement::kMinCost;
    has_fit_ = true;
    has_streamed_ |= trial.streams;
    if (must || trial.us <= best_us_)
      std::tie(best_, best_us_) = std::pair(std::move(solution), trial.us);
    return trial.bytes();
  }

  absl::StatusOr<Trial> Try(const Placer::Solution& solution, bool streams) {
    context_.Count("trials");
    std::vector<double> forecast = placer_.Apply(solution);
    const std::unique_ptr<Model> trial = model_.Clone();
    Options options = context_.options();
    options.weight_streaming = streams;
    PassContext scratch(options, context_.extensions());
    // The passes that will really follow, if they go as far as a plan.
    absl::Span<const std::unique_ptr<Pass>> later = context_.later_passes();
    const auto name = [](const std::unique_ptr<Pass>& pass) { return pass->info().name; };
    Pipeline whole;
    if (std::ranges::count(later, "plan-memory", name) == 0) {
      ASSIGN_OR_RETURN(whole, Pipeline::Extended(scratch));
      later = whole.passes();
      later.remove_prefix(std::ranges::find(later, "assign-devices", name) - later.begin() + 1);
    }
    for (const std::unique_ptr<Pass>& pass : later) {
      if (trial->plan.stage == Stage::kPlanned) break;
      if (name(pass) == "assign-devices") continue;  // It would undo the trial's placement.
      RETURN_IF_ERROR(CheckInterrupt());
      RETURN_IF_ERROR(Within(name(pass), pass->Run(*trial, scratch)));
      RETURN_IF_ERROR(IsChecked(*pass) ? Within(name(pass), VerifyModel(*trial))
                                       : absl::OkStatus());
    }
    ASSIGN_OR_RETURN(std::vector<GpuFootprint> gpus,
                     GpuFootprint::Of(*trial, scratch.analyses(),
                                      targets_.runtime() == TargetRuntime::kOnnxOpt));
    return Trial{std::move(gpus), std::move(forecast), trial->plan.estimated_us.value_or(0),
                 AnyNode(trial->graph(), IsWeightUpload)};
  }

  absl::Status Search(const std::vector<Node*>& order, const Shapes& shapes, bool streams) {
    constexpr int kForecastTrials = 3;         // Then it bisects.
    constexpr int64_t kNodesToLower = 20'000;  // In the trials of one order, once something fits.
    const std::vector<double> forecast = Forecast(order, shapes, targets_.gpu_count(), streams);
    double correction = 0;
    int64_t too_few = 0;
    int64_t enough = std::ssize(order);
    for (int64_t trials = 0, steps = 0; enough - too_few > 1; ++steps) {
      if (has_fit_ && std::max(trials, steps / 4) * std::ssize(order) >= kNodesToLower) break;
      int64_t count = (too_few + enough) / 2;
      if (steps < kForecastTrials) {
        const auto fits = std::ranges::partition_point(forecast, [&](double bytes) {
          return bytes + correction > static_cast<double>(limit_);
        });
        count = std::clamp<int64_t>(fits - forecast.begin(), too_few + 1, enough - 1);
      }
      Placer::Solution trial = Solve({order.begin(), order.begin() + count});
      // Moving more is no quicker, so what is already slower needs no trial.
      if (has_fit_ && trial.estimated_us > best_us_) {
        enough = count;
        continue;
      }
      ++trials;
      ASSIGN_OR_RETURN(const int64_t bytes, Consider(std::move(trial), streams));
      correction = static_cast<double>(bytes) - forecast[count];
      (bytes <= limit_ ? enough : too_few) = count;
    }
    return absl::OkStatus();
  }

  const Placer& placer_;
  const TargetSet& targets_;
  const Model& model_;
  PassContext& context_;
  const int64_t limit_;
  std::vector<double> room_;  // For the stages.
  Placer::Solution best_;
  double best_us_ = std::numeric_limits<double>::infinity();  // With what streaming adds.
  bool has_fit_ = false;  // A search has found one, so best_ is no mere last resort.
  bool has_streamed_ = false;
};

}  // namespace

absl::StatusOr<Placer::Solution> FitGpuMemory(const Placer& placer, const TargetSet& targets,
                                              Model& model, PassContext& context) {
  if (targets.primary() == nullptr) return placer.Solve();
  ModelPlan sizes;
  ASSIGN_OR_RETURN(sizes.input_shapes, BoundInputShapes(model, context.options()));
  ASSIGN_OR_RETURN(sizes.limits, InputLimits(model, context.options()));
  ASSIGN_OR_RETURN(const auto shapes, ShapesOfPlan(model, sizes, context.analyses()));
  RETURN_IF_ERROR(CheckInputsHaveSizes(model, *shapes, context.options()));
  return Fitter(placer, targets, model, context).Run(*shapes);
}

}  // namespace onnxopt

// A heuristic for --gpu-memory. It puts the GPU nodes in three orders, searches for how many of
// each order have to leave the GPU, and keeps the quickest placement that fits. The size of an
// arena depends on fusion, order and packing, so each trial lowers a copy of the model in full. To
// need few trials, a rough forecast picks the first ones, and a large model settles for an early
// fit.
#include "passes/placement/fit_memory.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "ir/shapes/ranges.h"
#include "ir/support/interrupt.h"
#include "ir/support/text.h"
#include "onnxopt/cost.h"
#include "onnxopt/extensions.h"
#include "onnxopt/io.h"
#include "onnxopt/status.h"
#include "passes/manager/check.h"
#include "passes/manager/given_sizes.h"
#include "passes/planning/binding.h"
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

// For each count of `order` that leaves: the others' weights, and the operands of the largest.
std::vector<double> Forecast(const std::vector<Node*>& order, const Shapes& shapes) {
  std::vector<double> bytes(order.size() + 1);
  absl::flat_hash_set<const Value*> resident;
  double weights = 0;
  double largest = 0;
  for (size_t count = order.size(); count-- > 0;) {
    double operands = 0;
    for (const auto slots : {order[count]->inputs(), order[count]->outputs()}) {
      for (const Value* value : slots) {
        if (value == nullptr) continue;
        if (!value->is_weight()) operands += EstimateBytes(shapes[*value]);
        if (value->is_weight() && resident.insert(value).second) {
          weights += EstimateBytes(shapes[*value]);
        }
      }
    }
    largest = std::max(largest, operands);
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
    ASSIGN_OR_RETURN(const int64_t wanted, GpuBytes(unlimited));
    if (wanted <= limit_) return unlimited;

    const std::vector<Node*> nodes = placer_.Evictable(unlimited);
    best_ = placer_.Solve(nodes);
    ASSIGN_OR_RETURN(const int64_t least, GpuBytes(best_));
    if (least > limit_) {
      return absl::ResourceExhaustedError(
          absl::StrCat("--gpu-memory=", limit_, " is ", least - limit_,
                       " bytes short: what --pin and --io keep on ", "the GPU takes ", least,
                       " bytes (", FormatBytes(least), "); raise it, or drop those flags"));
    }
    RETURN_IF_ERROR(Search(ByLossPerByte(nodes, placer_, model_, shapes), shapes));
    RETURN_IF_ERROR(Search({nodes.rbegin(), nodes.rend()}, shapes));
    RETURN_IF_ERROR(Search(nodes, shapes));
    context_.Note(absl::StrCat("the plan wanted ", FormatBytes(wanted),
                               " of GPU memory, so work moved to the CPU to fit ",
                               FormatBytes(limit_)));
    return std::move(best_);
  }

 private:
  absl::StatusOr<int64_t> GpuBytes(const Placer::Solution& solution) {
    context_.Count("trials");
    placer_.Apply(solution);
    const std::unique_ptr<Model> trial = model_.Clone();
    Options options = context_.options();
    options.gpu_memory.reset();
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
    ASSIGN_OR_RETURN(const auto binder, Binder::Create(*trial));
    ASSIGN_OR_RETURN(const auto shapes, ShapesOfPlan(*trial, trial->plan, scratch.analyses()));
    ASSIGN_OR_RETURN(const Binding binding, binder->Recorded(shapes));
    ASSIGN_OR_RETURN(
        const GpuFootprint footprint,
        GpuFootprint::Of(*trial, binding, targets_.runtime() == TargetRuntime::kOnnxOpt));
    return footprint.total();
  }

  absl::Status Search(const std::vector<Node*>& order, const Shapes& shapes) {
    constexpr int kForecastTrials = 3;         // Then it bisects.
    constexpr int64_t kNodesToLower = 20'000;  // In the trials of one order, once something fits.
    const std::vector<double> forecast = Forecast(order, shapes);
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
      Placer::Solution trial = placer_.Solve({order.begin(), order.begin() + count});
      // Moving more is no quicker, so what is already slower needs no trial.
      if (has_fit_ && trial.estimated_us > best_.estimated_us) {
        enough = count;
        continue;
      }
      ++trials;
      ASSIGN_OR_RETURN(const int64_t bytes, GpuBytes(trial));
      correction = static_cast<double>(bytes) - forecast[count];
      has_fit_ = has_fit_ || bytes <= limit_;
      (bytes <= limit_ ? enough : too_few) = count;
      if (bytes <= limit_ && trial.estimated_us <= best_.estimated_us) best_ = std::move(trial);
    }
    return absl::OkStatus();
  }

  const Placer& placer_;
  const TargetSet& targets_;
  const Model& model_;
  PassContext& context_;
  const int64_t limit_;
  Placer::Solution best_;
  bool has_fit_ = false;  // A search has found one, so best_ is no mere last resort.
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

// A heuristic for --gpu-memory. It puts the GPU nodes in three orders, finds by bisection how many
// of each order have to leave the GPU, and keeps the quickest of the three placements. The size of
// an arena depends on fusion, order and packing, so each trial lowers a copy of the model in full.
#include "passes/placement/fit_memory.h"

#include <algorithm>

#include "ir/cost.h"
#include "ir/status.h"
#include "ir/text.h"
#include "passes/analyses.h"
#include "passes/memory/binding.h"

namespace onnxopt {
namespace {

absl::StatusOr<int64_t> GpuBytes(const Placer& placer, const Placer::Solution& solution,
                                 const Model& model, const PassContext& context) {
  placer.Apply(solution);
  const std::unique_ptr<Model> trial = model.Clone();
  Options options = context.options();
  options.gpu_memory.reset();
  PassContext scratch(options);
  for (const auto& target : context.added_targets()) scratch.AddTarget(target);
  bool placed = false;
  const Pipeline pipeline = Pipeline::Default(options);
  for (const std::unique_ptr<Pass>& pass : pipeline.passes()) {
    if (placed && trial->plan.stage != Stage::kPlanned) RETURN_IF_ERROR(pass->Run(*trial, scratch));
    placed |= pass->info().name == "assign-devices";
  }
  ASSIGN_OR_RETURN(const auto binder, Binder::Create(*trial));
  ASSIGN_OR_RETURN(const auto shapes, scratch.analyses().At(*trial, trial->plan.input_shapes));
  ASSIGN_OR_RETURN(const Binding binding, binder->Recorded(shapes));
  return binding[Space::kGpu].weight_bytes + binding[Space::kGpu].arena_bytes;
}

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

}  // namespace

absl::StatusOr<Placer::Solution> FitGpuMemory(const Placer& placer, Model& model,
                                              PassContext& context) {
  const int64_t limit = *context.options().gpu_memory;
  ASSIGN_OR_RETURN(const auto shapes, context.analyses().Bound(model));
  for (const Value* input : model.graph().inputs()) {
    if (!(*shapes)[*input].is_tensor() || (*shapes)[*input].dims()) continue;
    context.Warn(absl::StrCat("--gpu-memory leaves out the buffers whose size follows from input '",
                              Printable(input->name), "'; give it with --dim or --shape"));
    break;
  }

  Placer::Solution best = placer.Solve();
  ASSIGN_OR_RETURN(const int64_t wanted, GpuBytes(placer, best, model, context));
  if (wanted <= limit) return best;

  const std::vector<Node*> nodes = placer.Evictable(best);
  best = placer.Solve(nodes);
  ASSIGN_OR_RETURN(const int64_t least, GpuBytes(placer, best, model, context));
  if (least > limit) {
    return absl::ResourceExhaustedError(
        absl::StrCat("--gpu-memory=", limit, " is ", least - limit,
                     " bytes short: what --pin and --io keep on ", "the GPU takes ", least,
                     " bytes (", FormatBytes(least), "); raise it, or drop those flags"));
  }

  const std::vector<Node*> orders[] = {
      ByLossPerByte(nodes, placer, model, *shapes), {nodes.rbegin(), nodes.rend()}, nodes};
  for (const std::vector<Node*>& order : orders) {
    int64_t too_few = 0;
    for (int64_t enough = std::ssize(order); enough - too_few > 1;) {
      const int64_t count = (too_few + enough) / 2;
      Placer::Solution trial = placer.Solve({order.begin(), order.begin() + count});
      ASSIGN_OR_RETURN(const int64_t bytes, GpuBytes(placer, trial, model, context));
      (bytes <= limit ? enough : too_few) = count;
      if (bytes <= limit && trial.estimated_us <= best.estimated_us) best = std::move(trial);
    }
  }
  context.Note(absl::StrCat("the plan wanted ", FormatBytes(wanted),
                            " of GPU memory, so work moved to the CPU to fit ",
                            FormatBytes(limit)));
  return best;
}

}  // namespace onnxopt

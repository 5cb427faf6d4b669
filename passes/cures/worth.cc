// A cure often removes a copy only together with its neighbours', so all are chosen at once, by a
// minimum cut. A copy of the model gets every cure and is placed. Each cure is then one vertex: on
// the GPU's side it is made, and on the host's the node stays as it was. All other nodes are fixed.
#include "passes/cures/worth.h"

#include <algorithm>
#include <cmath>

#include "absl/container/flat_hash_set.h"
#include "onnxopt/extensions.h"
#include "onnxopt/status.h"
#include "passes/cures/sizes.h"
#include "passes/onnxruntime/prediction.h"
#include "passes/placement/cost_model.h"
#include "passes/placement/min_cut.h"

namespace onnxopt {
namespace {

constexpr int kHostTerminal = 0;
constexpr int kGpuTerminal = 1;
constexpr int kFirstCure = 2;
constexpr CutCost kOneCopy = CutCost{1} << 80;  // It outweighs any time.
// Times are estimates, so they decide only where they differ by more than one part in this many.
constexpr int kMarginShare = 2;
// A target's figure for the host is that of one core on floats. ONNX Runtime multiplies 8-bit
// integers on all cores, with instructions made for it.
constexpr double kLevelsSpeedup = 20;
constexpr std::string_view kSavesNothing = "rewriting it would save neither a copy nor time";

CutCost Nanoseconds(double us) { return std::llround(std::min(us, 1e12) * 1e3); }

// As ONNX Runtime would, whatever placement the user asks for later. Returns the facts at the
// user's sizes.
absl::StatusOr<std::shared_ptr<const Shapes>> PlaceByDefault(Model& model,
                                                             const PassContext& context) {
  Options options = context.options();
  options.placement = Placement::kGpuFirst;
  options.gpu_memory.reset();
  PassContext quiet(std::move(options), context.extensions());
  for (const auto& target : context.added_targets()) quiet.AddTarget(target);
  ASSIGN_OR_RETURN(const auto pass, context.extensions().passes.Create("assign-devices"));
  RETURN_IF_ERROR(pass->Run(model, quiet));
  return quiet.analyses().Bound(model);
}

// Of a value in a placed model: the net of all who touch it, and the net that is cut when it needs
// a Memcpy node. The model's inputs and outputs cross without one, unless both sides read them.
std::pair<CutProblem::Net, CutProblem::Net> NetsOf(const Value& value,
                                                   const std::vector<int>& vertices) {
  const auto vertex_of = [&](const Node* node, bool on_gpu) {
    if (!on_gpu) return kHostTerminal;
    return node != nullptr && node->id() < std::ssize(vertices) ? vertices[node->id()]
                                                                : kGpuTerminal;
  };
  const Graph& main = value.graph().model().graph();
  CutProblem::Net all = {vertex_of(value.producer(), value.plan.side == Side::kGpu), {}};
  CutProblem::Net inner = all;
  for (const Use use : value.uses()) {
    if (use.access() == Access::kShape) continue;
    all.readers.push_back(vertex_of(use.node, use.access() == Access::kGpu));
    if (use.node != &main.return_node()) inner.readers.push_back(all.readers.back());
  }
  if (value.is_input() && &value.graph() == &main && !inner.readers.empty()) {
    inner.writer = inner.readers.front();
  }
  return {std::move(all), std::move(inner)};
}

// A copy of a model, with its nodes by the ids of the originals.
struct Trial {
  explicit Trial(const Model& original)
      : model(original.Clone()), namer(model->graph()), twins(original.node_id_limit()) {
    std::vector<Node*> in_order;
    ForEachNode(model->graph(), [&](Node& node) { in_order.push_back(&node); });
    auto next = in_order.begin();
    ForEachNode(original.graph(), [&](const Node& node) { twins[node.id()] = *next++; });
  }

  std::unique_ptr<Model> model;
  Namer namer;
  std::vector<Node*> twins;
};

bool HasLevels(const Node& node, const Shapes& shapes) {
  const auto holds_levels = [&](const Value* value) {
    return value != nullptr && IsInteger(shapes[*value].dtype) &&
           BitWidth(shapes[*value].dtype) == 8;
  };
  return std::ranges::any_of(node.inputs(), holds_levels) ||
         std::ranges::any_of(node.outputs(), holds_levels);
}

// Its vertices are the two terminals, and then the cures.
struct Choice {
  CutProblem times = {{{.fixed = Side::kHost}, {.fixed = Side::kGpu}}, {}};
  std::vector<CutProblem::Net> copies;
  // The vertices of 8-bit nodes. A decoder has one branch for its prompt and one for single tokens.
  absl::flat_hash_map<const Graph*, std::vector<int>> on_levels;
};

absl::StatusOr<Choice> Pose(const Model& model, const Cures& cures, const TargetSet& targets,
                            const PassContext& context) {
  Analyses analyses(context.options());
  ASSIGN_OR_RETURN(const auto sizes_before, analyses.Bound(model));
  Costs of_levels = targets.costs();
  of_levels.host.gflops *= kLevelsSpeedup;

  Choice choice;
  Trial after(model);
  std::vector<int> vertices;  // By Node::id().
  for (const auto& [node, cure] : cures) {
    const int vertex = static_cast<int>(choice.times.vertices.size());
    for (const Node* part : ReplaceWithBody(*after.twins[node->id()], cure.body, after.namer)) {
      vertices.resize(after.model->node_id_limit(), kGpuTerminal);
      vertices[part->id()] = vertex;
    }
    const bool has_levels = HasLevels(*node, *sizes_before);
    if (has_levels) choice.on_levels[&node->graph()].push_back(vertex);
    const CostModel costs(has_levels ? of_levels : targets.costs(), *sizes_before);
    choice.times.vertices.push_back({Nanoseconds(costs.Runs(node->graph()) * costs.OnHost(*node))});
  }
  ASSIGN_OR_RETURN(const auto sizes, PlaceByDefault(*after.model, context));
  const CostModel costs(targets.costs(), *sizes);
  ForEachNode(after.model->graph(), [&](const Node& node) {
    if (node.id() >= std::ssize(vertices) || vertices[node.id()] < kFirstCure) return;
    if (node.output() != nullptr && (*sizes)[*node.output()].source == Source::kWeights) return;
    const double us =
        node.plan.side == Side::kGpu ? costs.OnGpu(node, targets.costs().gpu) : costs.OnHost(node);
    choice.times.vertices[vertices[node.id()]].on_gpu += Nanoseconds(costs.Runs(node.graph()) * us);
  });
  ForEachGraph(after.model->graph(), [&](const Graph& graph) {
    ForEachValue(graph, [&](const Value& value) {
      if (value.is_weight()) return;
      auto [all, inner] = NetsOf(value, vertices);
      all.upload = all.download = Nanoseconds(costs.Runs(graph) * costs.Copy(value));
      choice.times.nets.push_back(std::move(all));
      const auto is_far = [](int reader) { return reader != kHostTerminal; };
      if (inner.writer != kHostTerminal || std::ranges::none_of(inner.readers, is_far) ||
          SizeBehind(value, *sizes, targets) == nullptr) {
        inner.upload = inner.download = kOneCopy;
        choice.copies.push_back(std::move(inner));
      }
    });
  });
  return choice;
}

// A cured 8-bit node is many launches, which small tensors do not repay.
bool AreTooSmall(const CutProblem& times, const std::vector<Side>& sides,
                 absl::Span<const int> vertices) {
  std::vector<Side> without = sides;
  CutCost cured = 0;
  for (const int vertex : vertices) {
    if (sides[vertex] == Side::kGpu) cured += times.vertices[vertex].on_gpu;
    without[vertex] = Side::kHost;
  }
  const CutCost uncured = cured + times.CostOf(without) - times.CostOf(sides);
  return cured > uncured + uncured / kMarginShare;
}

// For each cure, why it is not made, or nothing.
absl::StatusOr<std::vector<std::string_view>> Choose(const Model& model, const Cures& cures,
                                                     const TargetSet& targets,
                                                     const PassContext& context) {
  ASSIGN_OR_RETURN(const Choice choice, Pose(model, cures, targets, context));
  CutProblem problem = choice.times;
  problem.nets.insert(problem.nets.end(), choice.copies.begin(), choice.copies.end());
  for (CutProblem::Vertex& vertex : problem.vertices) vertex.on_gpu += vertex.on_gpu / kMarginShare;
  const std::vector<Side> sides = problem.Solve();
  std::vector<std::string_view> reasons;
  for (size_t i = 0; i < cures.size(); ++i) {
    reasons.push_back(sides[kFirstCure + i] == Side::kGpu ? "" : kSavesNothing);
  }

  // Only the user knows how large the tensors will be.
  if (!context.options().dims.empty() || !context.options().shapes.empty()) {
    for (const auto& [graph, vertices] : choice.on_levels) {
      if (!AreTooSmall(choice.times, sides, vertices)) continue;
      for (const int vertex : vertices) reasons[vertex - kFirstCure] = kTooSmall;
    }
  }
  if (std::ranges::count(reasons, "") == 0) return reasons;

  // The cut took the sides of the other nodes for fixed, but some follow their operands.
  Trial last(model);
  for (size_t i = 0; i < cures.size(); ++i) {
    if (!reasons[i].empty()) continue;
    ReplaceWithBody(*last.twins[cures[i].first->id()], cures[i].second.body, last.namer);
  }
  ASSIGN_OR_RETURN(const int copies, CountCopies(*last.model, targets, context));
  ASSIGN_OR_RETURN(const int copies_before, CountCopies(model, targets, context));
  if (copies > copies_before) std::ranges::replace(reasons, std::string_view(), kSavesNothing);
  return reasons;
}

}  // namespace

bool ServesOnnxRuntime(const TargetSet& targets) {
  return targets.runtime() == TargetRuntime::kOnnxRuntime;
}

void DropIdleCures(const Model& model, const TargetSet& targets, const PassContext& context,
                   Findings& found) {
  if (found.cures.empty()) return;
  // What keeps a model from being placed is for assign-devices to report.
  const auto reasons = Choose(model, found.cures, targets, context);
  if (!reasons.ok()) return;
  Cures kept;
  for (size_t i = 0; i < reasons->size(); ++i) {
    if ((*reasons)[i].empty()) {
      kept.push_back(std::move(found.cures[i]));
    } else {
      found.stays[found.cures[i].first] = (*reasons)[i];
    }
  }
  found.cures = std::move(kept);
}

absl::StatusOr<int> CountCopies(const Model& model, const TargetSet& targets,
                                const PassContext& context, bool optimized) {
  ASSIGN_OR_RETURN(const std::vector<ort::Memcpy> copies,
                   ort::PredictMemcpys(model, targets, {context.evaluator(), optimized}));
  absl::flat_hash_set<std::string_view> uploaded;
  for (const ort::Memcpy& copy : copies) {
    if (copy.to_gpu) uploaded.insert(copy.value);
  }
  int count = static_cast<int>(copies.size());
  if (uploaded.empty()) return count;
  ASSIGN_OR_RETURN(const Shapes shapes, InferAgreedShapes(model));
  ForEachNode(model.graph(), [&](const Node& node) {
    const Value* value = node.output();
    count -= value != nullptr && uploaded.contains(value->name) &&
             SizeBehind(*value, shapes, targets) != nullptr;
  });
  return count;
}

std::vector<Upload> FindUploads(const Model& model, const PassContext& context) {
  std::vector<Upload> uploads;
  const Trial trial(model);
  // Placing erases the Constant nodes, so only ids stay safe to hold.
  std::vector<int> ids(trial.twins.size(), -1);
  ForEachNode(model.graph(),
              [&](const Node& node) { ids[node.id()] = trial.twins[node.id()]->id(); });
  if (!PlaceByDefault(*trial.model, context).ok()) return uploads;
  const auto twin_of = [&](const Node& node) {
    return ids[node.id()] >= 0 ? trial.model->FindNode(ids[node.id()]) : nullptr;
  };
  ForEachNode(model.graph(), [&](const Node& node) {
    const Node* writer = twin_of(node);
    for (int slot = 0; writer != nullptr && slot < node.num_outputs(); ++slot) {
      if (node.output(slot) == nullptr || writer->output(slot)->plan.side == Side::kGpu) continue;
      Upload upload = {node.output(slot), {}};
      for (const Use use : upload.value->uses()) {
        const Node* reader = twin_of(*use.node);
        if (reader && reader->plan.reads[use.slot] == Access::kGpu) upload.readers.push_back(use);
      }
      if (!upload.readers.empty()) uploads.push_back(std::move(upload));
    }
  });
  return uploads;
}

}  // namespace onnxopt

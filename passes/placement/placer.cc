// Building the cut problem and solving it.
#include "passes/placement/placer.h"

#include <algorithm>
#include <cmath>

#include "ir/ops/state.h"
#include "ir/support/text.h"
#include "onnxopt/analyses.h"
#include "onnxopt/op.h"
#include "onnxopt/status.h"
#include "passes/manager/given_sizes.h"
#include "passes/onnxruntime/partition.h"
#include "passes/placement/ties.h"

namespace onnxopt {
namespace {

constexpr double kPicosecondsPerUs = 1e6;
constexpr double kLongestUs = 1e10;

// Each rule outweighs any time, and a few hundred breaches of the rule before it.
constexpr CutCost kStaysWithOperand = CutCost{1} << 74;
constexpr CutCost kStaysWhereWritten = CutCost{1} << 82;
constexpr CutCost kStaysWithResult = CutCost{1} << 88;
constexpr CutCost kStaysOnItsSide = CutCost{1} << 92;
constexpr CutCost kNeverCopied = CutCost{1} << 102;

CutCost FromUs(double us) {
  return std::llround((us < kLongestUs ? us : kLongestUs) * kPicosecondsPerUs);
}

double ToUs(CutCost cost) { return static_cast<double>(cost) / kPicosecondsPerUs; }

// Fixes `vertices` on `side`, unless one is fixed on the other.
bool FixAll(absl::Span<const int> vertices, Side side, CutProblem& problem) {
  return std::ranges::all_of(vertices, [&](int index) {
    return std::exchange(problem.vertices[index].fixed, side).value_or(side) == side;
  });
}

}  // namespace

Placer::Placer(Model& model, const TargetSet& targets, const Options& options,
               std::shared_ptr<const Shapes> symbolic, std::shared_ptr<const Shapes> bound)
    : model_(model),
      targets_(targets),
      options_(options),
      symbolic_(std::move(symbolic)),
      bound_(std::move(bound)),
      costs_(targets.costs(), *bound_),
      choices_(model.node_id_limit()),
      node_vertices_(model.node_id_limit(), kNoVertex),
      slot_vertices_(model.node_id_limit()),
      writers_(model.value_id_limit(), kHostVertex) {
  times_.vertices = {{.fixed = Side::kHost}, {.fixed = Side::kGpu}};
}

absl::StatusOr<std::unique_ptr<Placer>> Placer::Create(Model& model, PassContext& context,
                                                       const TargetSet& targets) {
  ASSIGN_OR_RETURN(auto symbolic, context.analyses().Symbolic(model));
  ASSIGN_OR_RETURN(auto bound, ShapesForCosts(model, context.options(), context.analyses()));
  std::unique_ptr<Placer> placer(new Placer(model, targets, context.options(), symbolic, bound));
  RETURN_IF_ERROR(placer->Choose(model.graph(), nullptr));
  const bool gpu_first = targets.placement() == Placement::kGpuFirst;
  placer->roles_ = FindRoles(model, *symbolic, placer->choices_,
                             gpu_first && targets.runtime() == TargetRuntime::kOnnxRuntime);
  placer->AddInterface(context);
  placer->AddGraph(model.graph(), 1);
  placer->AddNets(model.graph(), 1);
  placer->problem_ = placer->times_;
  std::ranges::move(placer->packed_, std::back_inserter(placer->problem_.nets));
  if (gpu_first) placer->AddGpuFirstRules();
  return placer;
}

absl::Status Placer::Choose(const Graph& graph, const Node* opaque_parent) {
  for (const Node& node : graph.nodes()) {
    NodeChoice& choice = choices_[node.id()];
    choice.pin = targets_.PinOf(node);
    choice.candidate = opaque_parent == nullptr ? targets_.FindCandidate(node, *symbolic_)
                                                : choices_[opaque_parent->id()].candidate;
    if (choice.pinned_to(Side::kGpu) && choice.candidate.target == nullptr) {
      return Invalid("--pin ", Printable(choice.pin->pin.ToString()), " puts ", node.Describe(),
                     " on a GPU, but ", choice.candidate.match.message,
                     "; narrow the pin, or follow it with --pin 'name:", Printable(node.name),
                     "=cpu'");
    }
    // Nothing is known of how any other operator passes values to its graphs.
    const Node* opaque = IsControlFlow(node) ? opaque_parent : &node;
    for (const Graph* subgraph : node.subgraphs()) RETURN_IF_ERROR(Choose(*subgraph, opaque));
  }
  return absl::OkStatus();
}

int Placer::AddVertex(const CutProblem::Vertex& vertex) {
  times_.vertices.push_back(vertex);
  return static_cast<int>(times_.vertices.size()) - 1;
}

void Placer::AddInterface(PassContext& context) {
  std::vector<IoRule> rules;
  for (const StatePair& pair : model_.plan.state) {
    rules.insert(rules.end(), {{pair.input, Side::kGpu}, {pair.output, Side::kGpu}});
  }
  std::ranges::copy(context.options().io, std::back_inserter(rules));
  const auto home_of = [&](const Value& value) {
    const auto rule = std::find_if(rules.rbegin(), rules.rend(), [&](const IoRule& candidate) {
      return GlobMatches(candidate.pattern, value.name);
    });
    if (rule == rules.rend() || rule->side == Side::kHost) return kHostVertex;
    if (targets_.primary() == nullptr) return kHostVertex;
    if (!IsHostOnly(value, *symbolic_)) return kGpuVertex;
    context.Warn(absl::StrCat("--io ", Printable(rule->ToString()), ": '", Printable(value.name),
                              "' is no tensor of numbers, so it stays on the host"));
    return kHostVertex;
  };
  const Graph& graph = model_.graph();
  for (const Value* input : graph.inputs()) {
    if (!input->is_weight()) writers_[input->id()] = home_of(*input);
  }
  for (const Value* output : graph.outputs()) {
    slot_vertices_[graph.return_node().id()].push_back(home_of(*output));
  }
  for (const StatePair& pair : model_.plan.state) {
    const auto input = std::ranges::find(graph.inputs(), pair.input, &Value::name);
    has_state_on_gpu_ |= input != graph.inputs().end() && writers_[(*input)->id()] == kGpuVertex;
  }
}

void Placer::AddGraph(const Graph& graph, double runs) {
  const auto read_on_host = [&](const Node& node) {
    for (const Value* input : node.inputs()) {
      slot_vertices_[node.id()].push_back(input != nullptr ? kHostVertex : kNoVertex);
    }
  };
  for (Node& node : graph.nodes()) {
    for (const Graph* subgraph : node.subgraphs()) {
      read_on_host(subgraph->return_node());
      AddGraph(*subgraph, runs * costs_.BodyRuns(node));
    }
    if (IsControlFlow(node)) {
      read_on_host(node);
      AddControlFlow(node);
    } else {
      AddNode(node, runs);
    }
  }
}

// Shape arithmetic that a run of this project's runtime finds done already.
bool Placer::IsSettled(const Node& node) const {
  return targets_.runtime() == TargetRuntime::kOnnxOpt && roles_[node.id()] != Role::kData &&
         RunsOnceABinding(node, *symbolic_);
}

void Placer::AddNode(const Node& node, double runs) {
  const NodeChoice& choice = choices_[node.id()];
  CutProblem::Vertex vertex;
  vertex.on_host = IsSettled(node) ? 0 : FromUs(runs * costs_.OnHost(node));
  if (choice.may_use_gpu()) {
    vertex.on_gpu = FromUs(runs * costs_.OnGpu(node, choice.candidate.target->table().costs.gpu));
    // Elsewhere they would copy a whole cache, of which the costs know only one size.
    const bool follows_state = has_state_on_gpu_ && IsStateOp(node);
    const bool cannot_leave =
        targets_.runtime() == TargetRuntime::kOnnxRuntime && ort::NeedsCastsOnCpu(node, *symbolic_);
    if (choice.pinned_to(Side::kGpu) || follows_state || cannot_leave) vertex.fixed = Side::kGpu;
  } else {
    vertex.fixed = Side::kHost;
  }
  const int index = node_vertices_[node.id()] = AddVertex(vertex);
  all_work_.push_back(index);
  if (!RunsOnceABinding(node, *symbolic_)) work_of_each_run_.push_back(index);

  for (int slot = 0; slot < node.num_inputs(); ++slot) {
    const Access access = GpuAccess(choice.candidate.match.rule, node, slot);
    const int reader = access == Access::kGpu ? index : kHostVertex;
    slot_vertices_[node.id()].push_back(access == Access::kShape ? kNoVertex : reader);
  }
  for (const Value* output : node.outputs()) {
    if (output != nullptr) writers_[output->id()] = index;
  }
}

void Placer::AddControlFlow(Node& node) {
  has_control_flow_ = true;
  const NodeChoice& choice = choices_[node.id()];
  for (const Tie& tie : TiesOf(node)) {
    bool host_only = choice.candidate.target == nullptr;
    for (const Use use : tie.slots) host_only |= IsHostOnly(*use.node->input(use.slot), *symbolic_);
    for (const Value* value : tie.values) host_only |= IsHostOnly(*value, *symbolic_);
    CutProblem::Vertex vertex;
    if (choice.pin != nullptr && tie.kind != Tie::Kind::kScannedInput) {
      vertex.fixed = choice.pin->side;
    }
    if (host_only) vertex.fixed = Side::kHost;
    const int index = AddVertex(vertex);
    for (const Use use : tie.slots) slot_vertices_[use.node->id()][use.slot] = index;
    for (const Value* value : tie.values) writers_[value->id()] = index;
  }
}

void Placer::AddNets(const Graph& graph, double runs) {
  ForEachValue(graph, [&](const Value& value) {
    if (value.is_weight()) return;
    CutProblem::Net net;
    net.writer = writers_[value.id()];
    for (const Use use : value.uses()) {
      const int reader = slot_vertices_[use.node->id()][use.slot];
      if (reader != kNoVertex) net.readers.push_back(reader);
    }
    if (net.readers.empty()) return;
    // ONNX Runtime's Identity, and so a copy in the written model, refuses such tensors.
    const int bits = BitWidth(ElementTypeOf(value, *symbolic_));
    if (bits > 0 && bits < 8)
      packed_.push_back({net.writer, net.readers, kNeverCopied, kNeverCopied});

    net.upload = net.download = FromUs(runs * costs_.Copy(value));
    const Node* writer = value.producer();
    if (writer != nullptr && roles_[writer->id()] == Role::kShapeArithmetic && IsSettled(*writer)) {
      net.upload = 0;
    }
    times_.nets.push_back(std::move(net));
  });
  for (const Node& node : graph.nodes()) {
    for (const Graph* subgraph : node.subgraphs()) AddNets(*subgraph, runs * costs_.BodyRuns(node));
  }
}

// An Identity by which a nested graph returns a value is no real reader of it.
bool Placer::HandsOn(const Node& node) const {
  return node.Is("Identity") && node.graph().parent() != nullptr && node.input(0) != nullptr &&
         node.output() != nullptr && node.output()->is_output();
}

void Placer::AddGpuFirstRules() {
  const auto keep_together = [&](const Value& value, int reader, CutCost weight) {
    if (!value.is_weight())
      problem_.nets.push_back({writers_[value.id()], {reader}, weight, weight});
  };
  ForEachNode(model_.graph(), [&](const Node& node) {
    for (const Graph* subgraph : node.subgraphs()) {
      const Node& end = subgraph->return_node();
      for (int slot = 0; slot < end.num_inputs(); ++slot) {
        const Node* writer = end.input(slot)->producer();
        const bool free =
            writer != nullptr && HandsOn(*writer) && roles_[writer->id()] == Role::kData;
        keep_together(*end.input(slot), slot_vertices_[end.id()][slot],
                      free && !problem_.vertices[node_vertices_[writer->id()]].fixed
                          ? kStaysWithResult
                          : kStaysWhereWritten);
      }
    }
    const int index = node_vertices_[node.id()];
    if (index == kNoVertex || problem_.vertices[index].fixed) return;
    if (roles_[node.id()] != Role::kData) {
      problem_.vertices[index].on_gpu += kStaysOnItsSide;
    } else if (HandsOn(node)) {
      keep_together(*node.input(0), index, kStaysWithOperand);
    } else {
      problem_.vertices[index].on_host += kStaysOnItsSide;
    }
  });
}

CutCost Placer::SplitCost(const std::vector<Side>& sides) const {
  const auto any_on = [&](Side side, const std::vector<int>& vertices) {
    return std::ranges::any_of(vertices, [&](int index) { return sides[index] == side; });
  };
  const bool split = any_on(Side::kGpu, all_work_) &&
                     (has_control_flow_ || any_on(Side::kHost, work_of_each_run_));
  return split ? FromUs(targets_.costs().split_us) : 0;
}

Placer::Solution Placer::Solve(std::vector<Node*> evicted) const {
  CutProblem problem = problem_;
  for (const Node* node : evicted) problem.vertices[node_vertices_[node->id()]].fixed = Side::kHost;
  std::vector<Side> best = problem.Solve();

  // The cost of a split is no part of the cut. If the best cut pays it, then the best placement is
  // that cut, or the best one that leaves either side without work.
  const auto total = [&](const std::vector<Side>& sides) {
    return problem.CostOf(sides) + SplitCost(sides);
  };
  if (targets_.placement() == Placement::kMinCost && SplitCost(best) > 0) {
    for (const Side side : {Side::kGpu, Side::kHost}) {
      CutProblem unsplit = problem;
      if (!FixAll(side == Side::kGpu ? work_of_each_run_ : all_work_, side, unsplit)) continue;
      std::vector<Side> sides = unsplit.Solve();
      if (total(sides) < total(best)) best = std::move(sides);
    }
  }
  const double estimated_us = ToUs(times_.CostOf(best) + SplitCost(best));
  return {std::move(best), std::move(evicted), estimated_us};
}

std::vector<Node*> Placer::Evictable(const Solution& solution) const {
  std::vector<Node*> nodes;
  ForEachNode(model_.graph(), [&](Node& node) {
    const int index = node_vertices_[node.id()];
    if (index != kNoVertex && solution.sides[index] == Side::kGpu &&
        !times_.vertices[index].fixed) {
      nodes.push_back(&node);
    }
  });
  return nodes;
}

std::vector<Node*> Placer::SlowerIfStreamed(const Solution& solution) const {
  std::vector<Node*> nodes = Evictable(solution);
  CutProblem problem = problem_;
  for (const Node* node : nodes) {
    const int index = node_vertices_[node->id()];
    for (int slot = 0; slot < node->num_inputs(); ++slot) {
      if (slot_vertices_[node->id()][slot] != index || !node->input(slot)->is_weight()) continue;
      problem.vertices[index].on_gpu +=
          FromUs(costs_.Runs(node->graph()) * costs_.Floor(*node->input(slot)));
    }
  }
  const std::vector<Side> sides = problem.Solve();
  std::erase_if(nodes, [&](Node* node) { return sides[node_vertices_[node->id()]] == Side::kGpu; });
  return nodes;
}

double Placer::LossUs(const Node& node) const {
  const CutProblem::Vertex& vertex = times_.vertices[node_vertices_[node.id()]];
  return ToUs(vertex.on_host - vertex.on_gpu);
}

}  // namespace onnxopt

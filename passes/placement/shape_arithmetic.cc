// Three marks spread forward along the reads of bytes, through branches and around loops:
//   data     from inputs, large or random tensors, and nodes pinned to a GPU;
//   varying  from Shape, Size, counters and conditions;
//   built    from a node that takes a varying value as a size, as ConstantOfShape does.
// What is varying and nothing else is shape arithmetic. What is built, or has no mark at all, is as
// likely to be a small operand of GPU work, so it joins only when the host needs it.
#include "passes/placement/shape_arithmetic.h"

#include <algorithm>

#include "onnxopt/op.h"
#include "passes/onnxruntime/partition.h"
#include "passes/placement/ties.h"

namespace onnxopt {
namespace {

// ONNX Runtime's limit for an initializer that may take part in a fallback.
constexpr int64_t kMostElements = 100;

class RoleFinder {
 public:
  RoleFinder(const Model& model, const Shapes& shapes, absl::Span<const NodeChoice> choices)
      : model_(model),
        shapes_(shapes),
        choices_(choices),
        successors_(model.value_id_limit() + model.node_id_limit()),
        roles_(model.node_id_limit(), Role::kData) {}

  std::vector<Role> Find(bool as_onnx_runtime) && {
    for (const Value* input : model_.graph().inputs()) {
      if (!input->is_weight()) data_seeds_.push_back(input->id());
    }
    ForEachGraph(model_.graph(), [&](const Graph& graph) {
      for (const Value* weight : graph.initializers()) {
        if (!IsSmall(*weight)) data_seeds_.push_back(weight->id());
      }
      for (Node& node : graph.nodes()) IsControlFlow(node) ? LinkControlFlow(node) : Link(node);
    });
    data_ = Spread(std::move(data_seeds_));
    varying_ = Spread(std::move(varying_seeds_));
    built_ = Spread(BuiltSeeds());

    if (as_onnx_runtime) {
      FollowOnnxRuntime();
    } else {
      ForEachNode(model_.graph(), [&](const Node& node) {
        if (IsArithmetic(Vertex(node))) roles_[node.id()] = Role::kShapeArithmetic;
      });
      PullWhatTheHostNeeds();
    }
    return std::move(roles_);
  }

 private:
  int Vertex(const Node& node) const { return model_.value_id_limit() + node.id(); }
  bool IsArithmetic(int vertex) const {
    return varying_[vertex] && !data_[vertex] && !built_[vertex];
  }
  Access AccessOf(const Node& node, int slot) const {
    return GpuAccess(choices_[node.id()].candidate.match.rule, node, slot);
  }

  bool IsSmall(const Value& value) const {
    const std::optional<Dims> dims = shapes_[value].dims();
    return dims && ElementCount(*dims).value_or(kMostElements + 1) <= kMostElements;
  }

  // The shape of a tensor of unknown rank has no known size, yet all that follows from it is small
  // until some node takes it as a size.
  bool MayBeLarge(const Node& node, const Value& output) const {
    if (IsHostOnly(output, shapes_)) return true;
    if (shapes_[output].dims()) return !IsSmall(output);
    for (int slot = 0; slot < node.num_inputs(); ++slot) {
      if (AccessOf(node, slot) != Access::kHost) continue;
      if (shapes_[*node.input(slot)].source != Source::kWeights) return true;
    }
    return !node.domain.empty() || !IsKnownOp(node);
  }

  void Link(const Node& node) {
    bool data = IsRandom(node) || choices_[node.id()].pinned_to(Side::kGpu);
    for (int slot = 0; slot < node.num_inputs(); ++slot) {
      if (AccessOf(node, slot) == Access::kShape) continue;
      successors_[node.input(slot)->id()].push_back(Vertex(node));
    }
    for (const Value* output : node.outputs()) {
      if (output == nullptr) continue;
      successors_[Vertex(node)].push_back(output->id());
      data = data || MayBeLarge(node, *output);
    }
    for (const Graph* subgraph : node.subgraphs()) {
      data = true;
      for (const Value* input : subgraph->inputs()) data_seeds_.push_back(input->id());
    }
    if (data) data_seeds_.push_back(Vertex(node));
    if (IsShapeOnlySlot(node, 0)) varying_seeds_.push_back(Vertex(node));
  }

  void LinkControlFlow(Node& node) {
    if (node.Is("Loop") && !node.subgraphs().empty()) {
      for (const Value* input : node.subgraphs().front()->inputs().subspan(0, 2)) {
        varying_seeds_.push_back(input->id());
      }
    }
    for (const Tie& tie : TiesOf(node)) {
      for (const Value* value : tie.values) {
        for (const Use use : tie.slots) {
          successors_[use.node->input(use.slot)->id()].push_back(value->id());
        }
        // A small carried integer that no data reaches is one more counter.
        const bool counts =
            tie.kind == Tie::Kind::kCarried && IsSmall(*value) && !IsFloat(shapes_[*value].dtype);
        if (counts) varying_seeds_.push_back(value->id());
        if (choices_[node.id()].pinned_to(Side::kGpu) ||
            (!counts && tie.kind != Tie::Kind::kBranchResult)) {
          data_seeds_.push_back(value->id());
        }
      }
    }
  }

  std::vector<int> BuiltSeeds() const {
    std::vector<int> seeds;
    ForEachNode(model_.graph(), [&](const Node& node) {
      if (IsControlFlow(node)) return;
      for (int slot = 0; slot < node.num_inputs(); ++slot) {
        if (AccessOf(node, slot) == Access::kHost && varying_[node.input(slot)->id()]) {
          seeds.push_back(Vertex(node));
        }
      }
    });
    return seeds;
  }

  std::vector<bool> Spread(std::vector<int> pending) const {
    std::vector<bool> marked(successors_.size());
    while (!pending.empty()) {
      const int vertex = pending.back();
      pending.pop_back();
      if (marked[vertex]) continue;
      marked[vertex] = true;
      pending.insert(pending.end(), successors_[vertex].begin(), successors_[vertex].end());
    }
    return marked;
  }

  void FollowOnnxRuntime() {
    const std::vector<bool> taken =
        ort::FindTakenBack(model_, shapes_, [&](const Node& node) -> const Candidate& {
          static const Candidate kNone;
          return choices_[node.id()].may_use_gpu() ? choices_[node.id()].candidate : kNone;
        });
    ForEachNode(model_.graph(), [&](const Node& node) {
      const NodeChoice& choice = choices_[node.id()];
      if (IsControlFlow(node) || choice.pinned_to(Side::kGpu)) return;
      const bool is_size = varying_[Vertex(node)] && !data_[Vertex(node)];
      if (is_size && (IsShapeOnlySlot(node, 0) || !choice.may_use_gpu())) {
        roles_[node.id()] = Role::kShapeArithmetic;
      } else if (taken[node.id()]) {
        roles_[node.id()] = data_[Vertex(node)] ? Role::kWithItsInputs : Role::kShapeArithmetic;
      }
    });
  }

  void PullWhatTheHostNeeds() {
    std::vector<const Value*> needed;
    const auto note_reads = [&](const Node& node) {
      for (int slot = 0; slot < node.num_inputs(); ++slot) {
        const Access access = AccessOf(node, slot);
        if (access == Access::kHost ||
            (access == Access::kGpu && roles_[node.id()] != Role::kData)) {
          needed.push_back(node.input(slot));
        }
      }
    };
    ForEachNode(model_.graph(), [&](Node& node) {
      if (!IsControlFlow(node)) return note_reads(node);
      if (!node.Is("Scan")) needed.push_back(node.input(0));
      if (node.Is("Loop") && !node.subgraphs().empty()) {
        needed.push_back(node.input(1));
        needed.push_back(node.subgraphs().front()->return_node().input(0));
      }
      for (const Tie& tie : TiesOf(node)) {
        if (tie.values.empty() || !IsArithmetic(tie.values.front()->id())) continue;
        for (const Use use : tie.slots) needed.push_back(use.node->input(use.slot));
      }
    });
    while (!needed.empty()) {
      const Node* writer = needed.back() != nullptr ? needed.back()->producer() : nullptr;
      needed.pop_back();
      if (writer == nullptr || IsControlFlow(*writer) || roles_[writer->id()] != Role::kData)
        continue;
      const bool varying = varying_[Vertex(*writer)];
      if (data_[Vertex(*writer)]) continue;
      roles_[writer->id()] = varying ? Role::kShapeArithmetic : Role::kHostConstant;
      note_reads(*writer);
    }
  }

  const Model& model_;
  const Shapes& shapes_;
  absl::Span<const NodeChoice> choices_;
  // A vertex is a value's id, or a node's id after those.
  std::vector<absl::InlinedVector<int, 2>> successors_;
  std::vector<int> data_seeds_;
  std::vector<int> varying_seeds_;
  std::vector<bool> data_;
  std::vector<bool> varying_;
  std::vector<bool> built_;
  std::vector<Role> roles_;
};

}  // namespace

std::vector<Role> FindRoles(const Model& model, const Shapes& symbolic,
                            absl::Span<const NodeChoice> choices, bool as_onnx_runtime) {
  return RoleFinder(model, symbolic, choices).Find(as_onnx_runtime);
}

}  // namespace onnxopt

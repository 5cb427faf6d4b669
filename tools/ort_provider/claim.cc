#include "tools/ort_provider/claim.h"

#include <algorithm>

#include "onnxopt/edit.h"
#include "onnxopt/session.h"
#include "tools/ort_provider/devices.h"

namespace onnxopt::ort {
namespace {

constexpr int kOutside = -1;

// ONNX Runtime keeps what enters or leaves a partition in the GPU's memory.
bool MayCross(const Value& value) {
  if (const Tensor* weight = value.initializer()) return BitWidth(weight->dtype()) > 0;
  return value.type.kind == TypeKind::kTensor && BitWidth(value.type.dtype) > 0;
}

bool CanBeStepped(const Node& node) {
  if (!node.Is("If") && !node.Is("Loop")) return false;
  std::vector<Value*> values = ValuesReadBy(node);
  values.insert(values.end(), node.outputs().begin(), node.outputs().end());
  return std::ranges::all_of(
      values, [](const Value* value) { return value == nullptr || MayCross(*value); });
}

class Claimer {
 public:
  Claimer(const Graph& graph, std::map<const Node*, absl::Status> causes)
      : graph_(graph), causes_(std::move(causes)), stages_(graph.model().node_id_limit()) {
    do {
      NumberStages();
    } while (LeaveBadEdges() || (!IsAtLeast(27) && LeaveLostCaptures()));
  }

  int PartitionOf(const Node* node) const {
    const bool is_ours = node != nullptr && !node->is_return() && !causes_.contains(node);
    return is_ours ? stages_[node->id()] : kOutside;
  }
  const absl::Status& CauseOf(const Node& node) const { return causes_.at(&node); }

 private:
  // A node's stage is the most times that a path to it goes from our nodes to others. A path that
  // leaves a stage thus never returns to it, so our nodes of one stage can be one partition.
  void NumberStages() {
    for (const Node& node : graph_.nodes()) {
      int& stage = stages_[node.id()] = 0;
      for (const Value* operand : ValuesReadBy(node)) {
        const Node* writer = operand->producer();
        if (writer == nullptr) continue;
        const bool leaves = causes_.contains(&node) && !causes_.contains(writer);
        stage = std::max(stage, stages_[writer->id()] + (leaves ? 1 : 0));
      }
    }
  }

  // Gives up the nodes at both ends of each value that would cross and may not.
  bool LeaveBadEdges() {
    const size_t before = causes_.size();
    const auto check = [&](const Node& reader, const Value& value) {
      if (value.is_weight() || MayCross(value)) return;
      if (PartitionOf(value.producer()) == PartitionOf(&reader)) return;
      for (const Node* end : {&reader, static_cast<const Node*>(value.producer())}) {
        if (PartitionOf(end) == kOutside) continue;
        causes_[end] = Unsupported("'", value.name, "' is ", value.type.ToString(),
                                   ", and only tensors of numbers pass to and from a plug-in");
      }
    };
    for (const Node& node : graph_.nodes()) {
      for (const Value* operand : ValuesReadBy(node)) check(node, *operand);
    }
    for (const Value* output : graph_.outputs()) check(graph_.return_node(), *output);
    return causes_.size() > before;
  }

  // Before 1.27, a partition gets a value that its nested graphs read only if a node of its own
  // reads that too.
  bool LeaveLostCaptures() {
    for (const Node& node : graph_.nodes()) {
      const int partition = PartitionOf(&node);
      if (partition == kOutside) continue;
      const auto is_here = [&](const Use& use) {
        return &use.node->graph() == &graph_ && PartitionOf(use.node) == partition;
      };
      for (const Value* capture : node.Captures()) {
        if (capture->is_weight() || PartitionOf(capture->producer()) == partition ||
            std::ranges::any_of(capture->uses(), is_here)) {
          continue;
        }
        causes_[&node] = Unsupported("its graph reads '", capture->name,
                                     "', which a plug-in gets only from ONNX Runtime 1.27 on");
        return true;
      }
    }
    return false;
  }

  const Graph& graph_;
  std::map<const Node*, absl::Status> causes_;  // Of the nodes that are not ours.
  std::vector<int> stages_;                     // By Node::id().
};

}  // namespace

Claim ClaimNodes(const Outline& outline, const Extensions& extensions) {
  Model& model = *outline.model;
  if (extensions.ops.has_additions()) model.ops = std::make_shared<OpRegistry>(extensions.ops);
  std::map<const Node*, absl::Status> causes = outline.unread;
  causes.merge(FindUnrunnable(model, extensions.kernels));
  auto source = outline.nodes.begin();
  for (const Node& node : model.graph().nodes()) {
    if (!(source++)->GetEpName().empty()) causes[&node] = absl::AlreadyExistsError("");
  }
  Claim claim;
  const Claimer claimer(model.graph(), std::move(causes));
  std::map<int, std::vector<const OrtNode*>> partitions;
  source = outline.nodes.begin();
  for (const Node& node : model.graph().nodes()) {
    if (const int partition = claimer.PartitionOf(&node); partition != kOutside) {
      partitions[partition].push_back(*source);
    } else if (const absl::Status& cause = claimer.CauseOf(node); !absl::IsAlreadyExists(cause)) {
      if (CanBeStepped(node)) claim.stepped.push_back(*source);
      claim.left.push_back(absl::StrCat(node.Describe(), ": ", cause.message()));
    }
    ++source;
  }
  for (auto& [stage, nodes] : partitions) claim.partitions.push_back(std::move(nodes));
  claim.is_whole = partitions.size() == 1 && claim.partitions[0].size() == outline.nodes.size();
  return claim;
}

}  // namespace onnxopt::ort

// Checks the IR's structure. Whether a plan is safe is verify-plan's question, not this one's.
#include "absl/container/flat_hash_map.h"
#include "ir/core/plan_metadata.h"
#include "ir/support/text.h"
#include "onnxopt/io.h"
#include "onnxopt/status.h"

namespace onnxopt {
namespace {

std::string Describe(const Value& value) {
  return absl::StrCat("value '", Printable(value.name), "'");
}

class Verifier {
 public:
  explicit Verifier(const Model& model) : model_(model), visible_(model.value_id_limit()) {}

  absl::Status Run(const Graph& root, Stage stage) {
    stage_ = stage;
    names_.reserve(root.num_nodes() + root.inputs().size() + root.initializers().size());
    return VerifyGraph(root);
  }

 private:
  // What a nested graph's definition has hidden, to be brought back at its end.
  struct Definition {
    const Value* value;
    const Value* shadowed;
  };

  absl::Status VerifyGraph(const Graph& graph) {
    const size_t outer = definitions_.size();
    for (const Value* input : graph.inputs()) RETURN_IF_ERROR(Define(*input, graph));
    for (const Value* weight : graph.initializers()) {
      if (!weight->is_weight())
        return Invalid(Describe(*weight), " is an initializer with no tensor");
      if (!weight->is_input()) RETURN_IF_ERROR(Define(*weight, graph));
    }
    for (const Node& node : graph.nodes()) {
      if (node.op.empty()) return Invalid(node.Describe(), " has no operator");
      RETURN_IF_ERROR(VerifyReads(node));
      for (const Graph* subgraph : node.subgraphs()) RETURN_IF_ERROR(VerifyGraph(*subgraph));
      for (const Value* output : node.outputs()) {
        if (output != nullptr) RETURN_IF_ERROR(Define(*output, graph));
      }
      if (stage_ != Stage::kPlain) RETURN_IF_ERROR(VerifyPlan(node));
    }
    RETURN_IF_ERROR(VerifyReads(graph.return_node()));
    if (std::ranges::find(graph.outputs(), nullptr) != graph.outputs().end()) {
      return Invalid("one of ", graph.return_node().Describe(), " is omitted");
    }
    if (stage_ >= Stage::kScheduled) RETURN_IF_ERROR(VerifyWaits(graph));

    if (graph.parent() == nullptr) {
      names_.clear();
      definitions_.clear();
      if (!model_.functions().empty()) {
        ForEachValue(graph, [&](const Value& value) { visible_[value.id()] = false; });
      }
    }
    for (; definitions_.size() > outer; definitions_.pop_back()) {
      const auto [value, shadowed] = definitions_.back();
      visible_[value->id()] = false;
      names_.erase(value->name);
      if (shadowed == nullptr) continue;
      names_[shadowed->name] = shadowed;
      visible_[shadowed->id()] = true;
    }
    return absl::OkStatus();
  }

  // A graph that is built in memory may leave values unnamed until `normalize` names them.
  absl::Status Define(const Value& value, const Graph& graph) {
    if (&value.graph() != &graph) return Invalid(Describe(value), " belongs to another graph");
    if (value.plan.alias_of != nullptr && stage_ != Stage::kPlain) {
      const Node* writer = value.producer();
      if (writer == nullptr ||
          std::ranges::find(writer->inputs(), value.plan.alias_of) == writer->inputs().end()) {
        return Invalid(Describe(value), " is an alias of no input of its writer");
      }
    }
    const Value* shadowed = nullptr;
    if (!value.name.empty()) shadowed = std::exchange(names_[value.name], &value);
    if (shadowed != nullptr) {
      if (&shadowed->graph() == &graph) {
        return Invalid(Describe(value), " is written twice; give each value its own name");
      }
      visible_[shadowed->id()] = false;
    }
    visible_[value.id()] = true;
    if (graph.parent() != nullptr) definitions_.push_back({&value, shadowed});
    return absl::OkStatus();
  }

  absl::Status VerifyReads(const Node& node) const {
    for (const Value* value : node.inputs()) {
      if (value == nullptr) continue;
      if (&value->graph().model() == &model_ && visible_[value->id()]) continue;
      return Invalid(node.Describe(), " reads ", Describe(*value),
                     names_.contains(value->name) ? ", which another of that name hides"
                                                  : ", which is not defined at that point");
    }
    if (stage_ >= Stage::kAssigned && std::ssize(node.plan.reads) != node.num_inputs()) {
      return Invalid(node.Describe(), " has ", node.num_inputs(),
                     " input slots, but its plan says ", "where ", node.plan.reads.size(),
                     " are read");
    }
    return absl::OkStatus();
  }

  absl::Status VerifyPlan(const Node& node) const {
    const auto lacks = [&](std::string_view what, std::string_view pass) {
      return Invalid(node.Describe(), " ", what, ", but the model is ", PlanWord(stage_),
                     "; add the node before ", pass, ", or lower the original model again");
    };
    if (node.plan.target.empty()) return lacks("is unassigned: it has no target", "assign-devices");
    if (stage_ >= Stage::kScheduled && node.plan.stream.value_or(kHostStream - 1) < kHostStream) {
      return lacks("has no stream", "schedule-streams");
    }
    return absl::OkStatus();
  }

  // By address alone, since an awaited node may have been erased.
  static absl::Status VerifyWaits(const Graph& graph) {
    absl::flat_hash_map<const Node*, bool> issued;
    for (const Node& node : graph.nodes()) {
      for (const Node* awaited : node.plan.waits) issued.emplace(awaited, false);
    }
    if (issued.empty()) return absl::OkStatus();
    for (const Node& node : graph.nodes()) {
      for (const Node* awaited : node.plan.waits) {
        if (issued[awaited]) continue;
        return Invalid(node.Describe(), " waits for what is not an earlier node of its graph");
      }
      if (const auto it = issued.find(&node); it != issued.end()) it->second = true;
    }
    return absl::OkStatus();
  }

  const Model& model_;
  Stage stage_ = Stage::kPlain;
  std::vector<uint8_t> visible_;  // By Value::id().
  absl::flat_hash_map<std::string_view, const Value*> names_;
  std::vector<Definition> definitions_;
};

}  // namespace

absl::Status VerifyModel(const Model& model) {
  Verifier verifier(model);
  for (const std::unique_ptr<Function>& function : model.functions()) {
    const absl::Status status = verifier.Run(function->body, Stage::kPlain);
    if (!status.ok())
      return Within(absl::StrCat("function '", Printable(function->name), "'"), status);
  }
  return verifier.Run(model.graph(), model.plan.stage);
}

}  // namespace onnxopt

#include "passes/verify/state.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "ir/ops/state.h"
#include "ir/support/text.h"
#include "onnxopt/status.h"

namespace onnxopt {
namespace {

using StateNodes = absl::flat_hash_set<const Node*>;

bool Converts(const Node& node, std::string_view op, const StatePair& pair, StateNodes& found) {
  return IsPlanOp(node, op) && node.GetInt("axis", 0) == pair.axis && found.insert(&node).second;
}

bool OnlyReadStateReads(const Value& value, const StatePair& pair, StateNodes& found) {
  return std::ranges::all_of(value.uses(), [&](Use use) {
    if (IsShapeOnlySlot(*use.node, use.slot) || IsHostWait(*use.node)) return true;
    return IsCopy(*use.node) ? OnlyReadStateReads(*use.node->output(), pair, found)
                             : Converts(*use.node, kReadStateOp, pair, found);
  });
}

bool OnlyWriteStateWrites(const Value* value, const StatePair& pair, StateNodes& found) {
  const Node* writer = value != nullptr ? value->producer() : nullptr;
  const auto reads_bytes = [](Use use) {
    return !IsShapeOnlySlot(*use.node, use.slot) && !IsHostWait(*use.node);
  };
  if (writer == nullptr || std::ranges::count_if(value->uses(), reads_bytes) != 1) return false;
  if (IsCopy(*writer) || writer->Is("Identity"))
    return OnlyWriteStateWrites(writer->input(0), pair, found);
  if (!writer->Is("If")) return Converts(*writer, kWriteStateOp, pair, found);
  return std::ranges::all_of(writer->subgraphs(), [&](const Graph* branch) {
    return OnlyWriteStateWrites(branch->return_node().input(value->output_index()), pair, found);
  });
}

}  // namespace

absl::Status CheckState(const Model& model) {
  const Graph& graph = model.graph();
  StateNodes found;
  absl::flat_hash_set<std::string_view> inputs, outputs;
  for (const StatePair& pair : model.plan.state) {
    const auto refuse = [&](std::string_view why) {
      return Invalid("the state '", Printable(pair.input), "' ", why,
                     "; lower the original model again");
    };
    const auto input = std::ranges::find(graph.inputs(), pair.input, &Value::name);
    const auto output = std::ranges::find(graph.outputs(), pair.output, &Value::name);
    if (input == graph.inputs().end() || output == graph.outputs().end() ||
        !inputs.insert(pair.input).second || !outputs.insert(pair.output).second) {
      return refuse("needs an input and an output of its own");
    }
    const Type& type = (*input)->type;
    const bool has_axis = pair.stored || pair.kind >= StatePair::Kind::kGrown;
    if ((*input)->is_weight() || type.kind != TypeKind::kTensor || !type.shape ||
        BitWidth(type.dtype) < 8 || (has_axis && pair.axis >= std::ssize(*type.shape))) {
      return refuse("is no tensor of numbers with its axis");
    }
    if (pair.stored &&
        !(OnlyReadStateReads(**input, pair, found) && OnlyWriteStateWrites(*output, pair, found))) {
      return refuse("is stored, but some node takes it in the model's order");
    }
  }
  absl::Status status;
  ForEachNode(graph, [&](const Node& node) {
    if ((IsPlanOp(node, kReadStateOp) || IsPlanOp(node, kWriteStateOp)) && !found.contains(&node)) {
      status.Update(
          Invalid(node.Describe(),
                  " belongs to no stored state of the plan; lower the original model again"));
    }
  });
  return status;
}

}  // namespace onnxopt

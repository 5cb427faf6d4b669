#include "passes/placement/ties.h"

#include <algorithm>

namespace onnxopt {

std::vector<Tie> TiesOf(Node& node) {
  std::vector<Tie> ties;
  const auto add_slot = [&](Node& reader, int slot) {
    if (reader.input(slot) != nullptr) ties.back().slots.push_back({&reader, slot});
  };
  const auto add_value = [&](absl::Span<Value* const> values, int index) {
    if (index < std::ssize(values) && values[index] != nullptr) {
      ties.back().values.push_back(values[index]);
    }
  };
  const auto open = [&](Tie::Kind kind) { ties.emplace_back().kind = kind; };
  if (node.subgraphs().empty()) return ties;
  const Graph& body = *node.subgraphs().front();
  const int body_inputs = static_cast<int>(body.inputs().size());
  const int body_outputs = static_cast<int>(body.outputs().size());

  if (node.Is("If")) {
    for (int index = 0; index < body_outputs; ++index) {
      open(Tie::Kind::kBranchResult);
      for (const Graph* branch : node.subgraphs()) add_slot(branch->return_node(), index);
      add_value(node.outputs(), index);
    }
    return ties;
  }

  // A Loop's lists start with its counter and condition, and Scan's of opset 8 with its lengths.
  const bool loop = node.Is("Loop");
  const int first_input = loop ? 2 : 0;
  const int first_output = loop ? 1 : 0;
  const int first_slot = loop ? 2 : static_cast<int>(node.opset() < 9);
  const int scanned = static_cast<int>(
      loop ? 0 : std::clamp<int64_t>(node.GetInt("num_scan_inputs", 0), 0, body_inputs));
  const int carried = std::max(0, body_inputs - first_input - scanned);
  for (int index = 0; index < carried + scanned; ++index) {
    open(index < carried ? Tie::Kind::kCarried : Tie::Kind::kScannedInput);
    add_slot(node, first_slot + index);
    add_value(body.inputs(), first_input + index);
    if (index >= carried) continue;
    add_slot(body.return_node(), first_output + index);
    add_value(node.outputs(), index);
  }
  for (int index = carried; first_output + index < body_outputs; ++index) {
    open(Tie::Kind::kScannedOutput);
    add_slot(body.return_node(), first_output + index);
    add_value(node.outputs(), index);
  }
  return ties;
}

}  // namespace onnxopt

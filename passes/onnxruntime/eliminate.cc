// The nodes that ONNX Runtime drops because they do nothing.
#include <algorithm>

#include "onnxopt/edit.h"
#include "passes/onnxruntime/rewrites.h"

namespace onnxopt::ort {
namespace {

// It can join one node's result to the readers of another, or an only input, and nothing else.
bool CanBypass(const Node& node) {
  int written = 0;
  for (int slot = 0; slot < node.num_inputs(); ++slot) written += WriterOf(&node, slot) != nullptr;
  const auto is_read = [](const Value* value) {
    return value != nullptr && !value->uses().empty();
  };
  return (written == 1 || node.num_inputs() == 1) && !node.output()->is_output() &&
         std::ranges::none_of(node.outputs().subspan(1), is_read);
}

bool SlicesNothing(const Node& node) {
  const auto all = [&](int slot, std::string_view attribute, int64_t wanted) {
    const auto is_wanted = [&](int64_t each) { return each == wanted; };
    if (node.input(slot) == nullptr) return std::ranges::all_of(node.GetInts(attribute), is_wanted);
    const std::optional<std::vector<int64_t>> ints = IntsOf(node.input(slot));
    return ints && std::ranges::all_of(*ints, is_wanted);
  };
  return all(1, "starts", 0) && all(2, "ends", INT64_MAX) && all(4, "steps", 1) &&
         (node.input(3) == nullptr || IsConstant(node.input(3)));
}

bool ExpandsNothing(const Node& node) {
  const auto& shape = node.input(0)->type.shape;
  const std::optional<std::vector<int64_t>> wanted = IntsOf(node.input(1));
  if (!shape || !wanted || wanted->empty() || wanted->size() > shape->size()) return false;
  return std::equal(wanted->rbegin(), wanted->rend(), shape->rbegin(),
                    [](int64_t size, const Axis& axis) { return size <= 1 || axis.size == size; });
}

// The operand of x + 0, x - 0, x * 1 or x / 1.
Value* UnchangedOperand(const Node& node) {
  const bool commutes = node.Is("Add") || node.Is("Mul");
  if ((!commutes && !node.Is("Sub") && !node.Is("Div")) || node.num_inputs() != 2) return nullptr;
  const int slot = commutes && IsConstant(node.input(0)) ? 0 : 1;
  Value* operand = node.input(1 - slot);
  const double neutral = node.Is("Add") || node.Is("Sub") ? 0 : 1;
  if (operand == nullptr || IsConstant(operand) || ScalarOf(node.input(slot)) != neutral) {
    return nullptr;
  }
  const auto& shape = operand->type.shape;
  return shape && std::ssize(*shape) >= node.input(slot)->constant()->rank() ? operand : nullptr;
}

bool IsReadOnlyBy(const Node& node, std::string_view op) {
  const std::vector<Node*> readers = ReadersOf(*node.output());
  return !readers.empty() &&
         std::ranges::all_of(readers, [&](const Node* reader) { return reader->Is(op); });
}

bool HandsOnItsInput(const Node& node) {
  if (node.Is("Slice")) return SlicesNothing(node);
  if (node.Is("Expand")) return ExpandsNothing(node);
  if (node.Is("Cast")) {
    return node.GetInt("to", 0) == static_cast<int64_t>(node.input(0)->type.dtype) ||
           (node.opset() >= 13 && WriterOf(&node, 0) != nullptr && IsReadOnlyBy(node, "Shape"));
  }
  return node.Is("Identity") || node.Is("Dropout");
}

// An Identity before an output goes if the node before it can write that output instead.
bool RenamesResult(const Node& node) {
  return node.Is("Identity") && WriterOf(&node, 0) != nullptr &&
         node.input(0)->uses().size() == 1 && node.output()->uses().size() == 1;
}

// Where(Not(c), a, b) is Where(c, b, a), if that frees the Not.
void DropNot(Node& where) {
  Node* negation = WriterOf(&where, 0, "Not");
  if (negation == nullptr || !IsReadOnlyBy(*negation, "Where") || !CanBypass(*negation)) return;
  Replace(*negation, *negation->input(0));
}

// 1 / x * y is y / x.
void FuseReciprocal(Node& division) {
  Node* product = OnlyReaderOf(&division);
  if (product == nullptr || !product->Is("Mul") || ScalarOf(division.input(0)) != 1) return;
  product->op = "Div";
  Replace(division, *division.input(1));
}

}  // namespace

bool Eliminate(Replica& replica) {
  return replica.Sweep([](Node& node) {
    if (!node.domain.empty() || node.input(0) == nullptr || node.output() == nullptr) return;
    Value* kept = HandsOnItsInput(node) ? node.input(0) : UnchangedOperand(node);
    if (kept != nullptr && (CanBypass(node) || RenamesResult(node))) {
      Replace(node, *kept);
    } else if (node.Is("Where")) {
      DropNot(node);
    } else if (node.Is("Div") && node.input(1) != nullptr) {
      FuseReciprocal(node);
    }
  });
}

}  // namespace onnxopt::ort

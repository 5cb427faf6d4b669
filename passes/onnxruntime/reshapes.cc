// A Reshape whose sizes come from a Concat gets a constant in its place, if 0 and one -1 can say
// them. That can free a Shape node from reading a value on the CPU, or make more sizes known.
#include <algorithm>

#include "onnxopt/op.h"
#include "passes/onnxruntime/rewrites.h"

namespace onnxopt::ort {
namespace {

bool HasOneElement(const Value* value) {
  const std::optional<Dims> dims = value != nullptr ? DimsOf(*value) : std::nullopt;
  return dims && ElementCount(*dims) == 1;
}

// This transformer does not look into outer graphs.
std::optional<std::vector<int64_t>> OwnInts(const Node& node, int slot) {
  const Value* input = node.input(slot);
  return input != nullptr && &input->graph() == &node.graph() ? IntsOf(input) : std::nullopt;
}

bool MakesList(const Node* unsqueeze) {
  if (unsqueeze == nullptr) return false;
  const absl::Span<const int64_t> axes = unsqueeze->GetInts("axes");
  return OwnInts(*unsqueeze, 1).value_or(std::vector(axes.begin(), axes.end())) ==
         std::vector<int64_t>{0};
}

// The Shape of Unsqueeze(Gather(Shape(x), index)), if it gives all the sizes.
const Node* GatheredShape(const Node& concat, int slot) {
  const Node* unsqueeze = WriterOf(&concat, slot, "Unsqueeze");
  const Node* shape = WriterOf(WriterOf(unsqueeze, 0, "Gather"), 0, "Shape");
  const bool is_whole =
      shape != nullptr && shape->GetInt("start", 0) == 0 && shape->FindAttribute("end") == nullptr;
  return is_whole && MakesList(unsqueeze) ? shape : nullptr;
}

bool KeepsSize(const Node& reshape, const Node& concat, int slot, int64_t axis) {
  const Node* shape = GatheredShape(concat, slot);
  if (shape == nullptr) return false;
  const Node* gather = WriterOf(WriterOf(&concat, slot), 0);
  if (OwnInts(*gather, 1) != std::vector{axis}) return false;
  const Value& measured = *shape->input(0);
  const Value& reshaped = *reshape.input(0);
  return &measured == &reshaped || (DimsOf(measured) && DimsOf(measured) == DimsOf(reshaped));
}

bool IsOneSize(const Node& concat, int slot) {
  if (HasOneElement(concat.input(slot))) return true;
  const Node* unsqueeze = WriterOf(&concat, slot, "Unsqueeze");
  if (!MakesList(unsqueeze)) return false;
  const Node* source = WriterOf(unsqueeze, 0);
  if (GatheredShape(concat, slot) != nullptr) return HasOneElement(source->input(1));
  return source != nullptr && (source->Is("Mul") || source->Is("Div")) &&
         HasOneElement(source->input(0));
}

void FuseSizes(Node& reshape) {
  Node* concat = WriterOf(&reshape, 1, "Concat");
  if (OnlyReaderOf(concat) == nullptr || reshape.GetInt("allowzero", 0) != 0) return;
  std::vector<int64_t> sizes;
  for (int slot = 0; slot < concat->num_inputs(); ++slot) {
    if (const std::optional<std::vector<int64_t>> ints = OwnInts(*concat, slot)) {
      sizes.insert(sizes.end(), ints->begin(), ints->end());
    } else if (KeepsSize(reshape, *concat, slot, std::ssize(sizes))) {
      sizes.push_back(0);
    } else if (IsOneSize(*concat, slot)) {
      sizes.push_back(-1);
    } else {
      return;
    }
  }
  if (std::ranges::count(sizes, -1) > 1) return;
  const Tensor tensor = Tensor::Of(DType::kInt64, {std::ssize(sizes)}, sizes);
  reshape.SetInput(1, &AddConstant(reshape.graph(), concat->output()->name, tensor));
  EraseUpwards(*concat);
}

}  // namespace

bool FuseReshapes(Replica& replica) {
  return replica.Sweep([](Node& node) {
    if (node.Is("Reshape") && node.input(0) != nullptr) FuseSizes(node);
  });
}

}  // namespace onnxopt::ort

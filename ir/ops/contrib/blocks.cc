#include "ir/ops/contrib/blocks.h"

#include <algorithm>
#include <numeric>

namespace onnxopt::blocks {
namespace {

// The axes in order, with those after the first rotated so that axis `second` comes second.
std::vector<int64_t> RotatedAxes(int64_t rank, int64_t second) {
  std::vector<int64_t> order(rank);
  std::iota(order.begin(), order.end(), 0);
  std::rotate(order.begin() + 1, order.begin() + second, order.end());
  return order;
}

}  // namespace

int64_t KnownSize(const Expansion& b, int slot, int axis) {
  const int rank = b.in()[slot].rank();
  if (axis < 0) axis += rank;
  return axis >= 0 && axis < rank ? (*b.in().shape(slot))[axis].constant().value_or(-1) : -1;
}

std::vector<Attribute> AttributesBut(const Node& node, absl::Span<const std::string_view> names) {
  std::vector<Attribute> kept;
  for (const Attribute& attribute : node.attributes()) {
    if (std::ranges::count(names, attribute.name) == 0) kept.push_back(attribute);
  }
  return kept;
}

Value* Length(Expansion& b, Value* x, int64_t axis) {
  Value* shape = b.Op("Shape", x);
  return Gather(b, shape, Int(b, axis));
}

Value* Iota(Expansion& b, Value* count) { return b.Add("Range", {Int(b, 0), count, Int(b, 1)}); }

Value* Sizes(Expansion& b, absl::Span<const Size> sizes) {
  std::vector<Value*> parts;
  for (const Size& size : sizes) {
    const auto* known = std::get_if<int64_t>(&size);
    parts.push_back(known ? b.Ints({*known}) : Unsqueeze(b, std::get<Value*>(size), {0}));
  }
  return Concat(b, parts, 0);
}

Value* Slice(Expansion& b, Value* x, int64_t axis, int64_t begin, int64_t end) {
  if (b.opset() >= 10) return b.Add("Slice", {x, b.Ints({begin}), b.Ints({end}), b.Ints({axis})});
  return b.Add(
      "Slice", {x},
      {{"starts", std::vector{begin}}, {"ends", std::vector{end}}, {"axes", std::vector{axis}}});
}

absl::Span<Value* const> Split(Expansion& b, Value* x, int64_t axis,
                               absl::Span<const int64_t> sizes) {
  Node& split = b.AddNode("Split", {x, b.opset() >= 13 ? b.Ints(sizes) : nullptr},
                          static_cast<int>(sizes.size()), {{"axis", axis}});
  if (b.opset() < 13) split.SetAttribute({"split", std::vector(sizes.begin(), sizes.end())});
  return split.outputs();
}

Value* ChannelsFirst(Expansion& b, Value* x, int64_t rank) {
  return Permute(b, x, RotatedAxes(rank, rank - 1));
}

Value* ChannelsLast(Expansion& b, Value* x, int64_t rank) {
  return Permute(b, x, RotatedAxes(rank, 2));
}

Value* Requantize(Expansion& b, Value* sums, Value* factor, Value* zero_point) {
  Value* steps = b.Op("Mul", b.Cast(sums, DType::kFloat32), factor);
  return b.Add("QuantizeLinear", {steps, b.Scalar(DType::kFloat32, 1), Reshape(b, zero_point, {})});
}

}  // namespace onnxopt::blocks

// Pieces that expansions are built from. Each is written for the expansion's own opset, in the form
// that `fuse` knows, and with standard operators only.
#ifndef ONNXOPT_IR_OPS_CONTRIB_BLOCKS_H_
#define ONNXOPT_IR_OPS_CONTRIB_BLOCKS_H_

#include <cstdint>
#include <variant>
#include <vector>

#include "onnxopt/builder.h"
#include "onnxopt/status.h"

namespace onnxopt::blocks {

// To call before any node is added.
inline void NeedOpset(Expansion& b, int least) {
  if (b.opset() < least) b.UseOpset(std::max(least, 13));
}

// These fail the expansion, the second naming what it does not handle. They return null.
inline Value* Abandon(Expansion& b, const absl::Status& error) {
  b.Fail(error);
  return nullptr;
}
template <typename... Parts>
Value* Refuse(Expansion& b, const Parts&... what) {
  return Abandon(b, Unsupported(what..., " is not supported"));
}

// The size of an input's axis, or -1 unless it is a constant. A negative axis counts from the end.
int64_t KnownSize(const Expansion& b, int slot, int axis);
// The node's attributes, but for those named.
std::vector<Attribute> AttributesBut(const Node& node, absl::Span<const std::string_view> names);

// Sizes and positions, which are scalars and vectors of int64.
inline Value* Int(Expansion& b, int64_t value) {
  return b.Constant(Tensor::Of<int64_t>(DType::kInt64, {}, {value}));
}
Value* Length(Expansion& b, Value* x, int64_t axis);
Value* Iota(Expansion& b, Value* count);
using Size = std::variant<int64_t, Value*>;
Value* Sizes(Expansion& b, absl::Span<const Size> sizes);

inline Value* Reshape(Expansion& b, Value* x, absl::Span<const int64_t> dims) {
  return b.Op("Reshape", x, b.Ints(dims));
}
inline Value* Unsqueeze(Expansion& b, Value* x, absl::Span<const int64_t> axes) {
  return b.AlongAxes("Unsqueeze", x, axes);
}
inline Value* Permute(Expansion& b, Value* x, std::vector<int64_t> order) {
  return b.Add("Transpose", {x}, {{"perm", std::move(order)}});
}
inline Value* Concat(Expansion& b, absl::Span<Value* const> parts, int64_t axis) {
  return b.Add("Concat", parts, {{"axis", axis}});
}
inline Value* Gather(Expansion& b, Value* x, Value* indices, int64_t axis = 0) {
  return b.Add("Gather", {x, indices}, {{"axis", axis}});
}
// `addend` may be null.
inline Value* Plus(Expansion& b, Value* x, Value* addend) {
  return addend != nullptr ? b.Op("Add", x, addend) : x;
}
Value* Slice(Expansion& b, Value* x, int64_t axis, int64_t begin, int64_t end);
absl::Span<Value* const> Split(Expansion& b, Value* x, int64_t axis,
                               absl::Span<const int64_t> sizes);
// Between [batch, channels, pixels...] and [batch, pixels..., channels].
Value* ChannelsFirst(Expansion& b, Value* x, int64_t rank);
Value* ChannelsLast(Expansion& b, Value* x, int64_t rank);

// Quantises the sums of an integer product: sums * factor + zero_point, rounded and saturated.
Value* Requantize(Expansion& b, Value* sums, Value* factor, Value* zero_point);

}  // namespace onnxopt::blocks

#endif  // ONNXOPT_IR_OPS_CONTRIB_BLOCKS_H_

#include "ir/ops/elementwise.h"

#include <limits>

#include "onnxopt/axes.h"
#include "onnxopt/elements.h"
#include "onnxopt/status.h"

namespace onnxopt {

ClipBounds ReadClip(const Node& node) {
  const auto read = [&](int slot, std::string_view attribute) {
    ClipBound bound;
    if (node.input(slot) != nullptr) {
      bound.slot = slot;
    } else if (const float* value = node.Get<float>(attribute)) {
      bound.value = *value;
    }
    return bound;
  };
  return {read(1, "min"), read(2, "max")};
}

double ClipLimit(const Node& node, DType dtype) {
  // The bounds were float attributes before opset 11, and ONNX Runtime clips halves as floats
  // before opset 12.
  if (dtype == DType::kFloat64 && node.opset() >= 11) return std::numeric_limits<double>::max();
  if (dtype == DType::kFloat16 && node.opset() >= 12) return HalfToFloat(0x7bff);
  if (dtype == DType::kBFloat16) return BFloat16ToFloat(0x7f7f);
  return std::numeric_limits<float>::max();
}

absl::StatusOr<Quantization> ReadQuantization(const Node& node, absl::Span<const int64_t> input,
                                              absl::Span<const int64_t> scale) {
  Quantization result;
  if (ElementCount(scale) == 1) {
    result.inner = ElementCount(input).value_or(0);
    return result;
  }
  ASSIGN_OR_RETURN(const int axis, ReadAxis(node, std::ssize(input), 1));
  const AxisSplit split = SplitAround(input, axis);
  result = {split.outer, split.extent, split.inner};
  Dims expected = {split.extent};
  result.extent_stride = 1;
  if (const int64_t block = node.GetInt("block_size", 0); block > 0) {
    expected.assign(input.begin(), input.end());
    expected[axis] = split.extent / block + (split.extent % block != 0 ? 1 : 0);
    result.block = block;
    result.inner_stride = 1;
    result.extent_stride = split.inner;
    result.outer_stride = SplitAround(expected, 0, axis).inner;
  }
  if (absl::MakeConstSpan(expected) != scale) {
    return Invalid("the scale of input ", FormatShape(ToShape(input)), " must be a scalar or ",
                   FormatShape(ToShape(expected)), ", but is ", FormatShape(ToShape(scale)));
  }
  return result;
}

}  // namespace onnxopt

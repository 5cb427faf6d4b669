// Elementwise operators whose parameters moved between attributes and inputs.
#ifndef ONNXOPT_IR_OPS_ELEMENTWISE_H_
#define ONNXOPT_IR_OPS_ELEMENTWISE_H_

#include <cstdint>
#include <optional>

#include "absl/status/statusor.h"
#include "onnxopt/op.h"
#include "onnxopt/operands.h"

namespace onnxopt {

// At most one of the two is set; with neither, that side ends at ClipLimit().
struct ClipBound {
  std::optional<int> slot;  // Holds one element of the input's type.
  std::optional<float> value;
};
// The result is min(max(x, low), high).
struct ClipBounds {
  ClipBound low;
  ClipBound high;
};
ClipBounds ReadClip(const Node& node);

// How QuantizeLinear and DequantizeLinear find their scale and zero point. With the input seen as
// [outer, extent, inner], element (o, e, i) uses the one at
// o*outer_stride + (e/block)*extent_stride + i*inner_stride.
struct Quantization {
  int64_t outer = 1;
  int64_t extent = 1;
  int64_t inner = 1;
  int64_t block = 1;
  int64_t outer_stride = 0;
  int64_t extent_stride = 0;
  int64_t inner_stride = 0;
};
absl::StatusOr<Quantization> ReadQuantization(const Node& node, absl::Span<const int64_t> input,
                                              absl::Span<const int64_t> scale);

}  // namespace onnxopt

#endif  // ONNXOPT_IR_OPS_ELEMENTWISE_H_

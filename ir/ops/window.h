// Sliding windows: convolutions, transposed convolutions and pooling.
#ifndef ONNXOPT_IR_OPS_WINDOW_H_
#define ONNXOPT_IR_OPS_WINDOW_H_

#include <cstdint>

#include "absl/status/statusor.h"
#include "onnxopt/operands.h"

namespace onnxopt {

// Every list has one entry a spatial axis, and auto_pad is resolved.
//
// Output position o and tap k meet input position o*stride + k*dilation - pads_begin. In a
// transposed convolution input and output change places in that formula. A negative pad crops.
// Under ceil_mode the last window may reach past pads_end; that part never counts in an average.
struct Window {
  int64_t batch = 0;
  int64_t in_channels = 0;
  int64_t out_channels = 0;
  int64_t groups = 1;  // One for pooling.
  Dims input;
  Dims output;
  Dims kernel;
  Dims strides;
  Dims dilations;
  Dims pads_begin;
  Dims pads_end;

  int rank() const { return static_cast<int>(kernel.size()); }
};

// Conv, ConvInteger, QLinearConv, DeformConv, ConvTranspose, and {Max,Average,Lp}Pool with their
// Global forms. `weights` is the filter's shape, and is ignored for pooling.
absl::StatusOr<Window> ReadWindow(const Node& node, absl::Span<const int64_t> input,
                                  absl::Span<const int64_t> weights = {});
// The output's shape for the same operators.
absl::StatusOr<Shape> WindowOutputShape(const Node& node, absl::Span<const Dim> input,
                                        absl::Span<const Dim> weights = {});

// Col2Im, whose image is `input` and whose grid of blocks is `output`.
absl::StatusOr<Window> ReadCol2Im(const Operands& in);

}  // namespace onnxopt

#endif  // ONNXOPT_IR_OPS_WINDOW_H_

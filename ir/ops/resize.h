// Resize and Upsample.
#ifndef ONNXOPT_IR_OPS_RESIZE_H_
#define ONNXOPT_IR_OPS_RESIZE_H_

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "onnxopt/operands.h"

namespace onnxopt {

enum class ResizeMode : uint8_t { kNearest, kLinear, kCubic };
enum class ResizeCoordinates : uint8_t {
  kHalfPixel,
  kHalfPixelSymmetric,
  kPytorchHalfPixel,
  kAlignCorners,
  kAsymmetric,
  kTfHalfPixelForNn,
  kTfCropAndResize,
};
enum class NearestMode : uint8_t { kRoundPreferFloor, kRoundPreferCeil, kFloor, kCeil };

struct ResizeAxis {
  int64_t input = 0;
  int64_t output = 0;
  float scale = 1;
  float roi_start = 0;
  float roi_end = 1;
  // kCeil or kFloor before opset 11, by whether this axis shrinks.
  NearestMode nearest = NearestMode::kRoundPreferFloor;
};

struct Resize {
  ResizeMode mode = ResizeMode::kNearest;
  ResizeCoordinates coordinates = ResizeCoordinates::kHalfPixel;
  float cubic_a = -0.75F;
  float extrapolation = 0;  // For kTfCropAndResize, where a coordinate falls outside the input.
  bool exclude_outside = false;
  bool antialias = false;
  std::vector<ResizeAxis> axes;  // One for every axis of the input.

  // Where output index `index` of `axis` lies in the input, not clamped.
  float SourceCoordinate(int axis, int64_t index) const;
  // The input index that kNearest takes for it, clamped.
  int64_t NearestIndex(int axis, int64_t index) const;
};

absl::StatusOr<Resize> ReadResize(const Operands& in);
absl::StatusOr<Shape> ResizeOutputShape(const Operands& in);  // Needs the input's rank.

}  // namespace onnxopt

#endif  // ONNXOPT_IR_OPS_RESIZE_H_

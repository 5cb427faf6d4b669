// RotaryEmbedding, as ONNX and as ONNX Runtime define it.
#ifndef ONNXOPT_IR_OPS_ROTARY_H_
#define ONNXOPT_IR_OPS_ROTARY_H_

#include <cstdint>

#include "absl/status/statusor.h"
#include "onnxopt/operands.h"

namespace onnxopt {

struct Rotation {
  int cosines_slot = 1;  // The sines follow.
  int positions_slot = 3;
  // The input is [batch, length, heads * size], not [batch, heads, length, size].
  bool packed = false;
  bool interleaved = false;
  int64_t batch = 0;
  int64_t heads = 0;
  int64_t length = 0;
  int64_t size = 0;
  int64_t pairs = 0;  // That are rotated; the rest of a head is copied.
  int64_t rows = 0;   // Of the two tables.
  // Token t of sample s has entry s * sample_step + t * token_step of the positions, or without
  // those, that row of the tables. With `counts_on`, t is added to the position.
  int64_t sample_step = 0;
  int64_t token_step = 0;
  bool counts_on = false;
};
// Needs constant sizes.
absl::StatusOr<Rotation> ReadRotation(const Operands& in);

}  // namespace onnxopt

#endif  // ONNXOPT_IR_OPS_ROTARY_H_

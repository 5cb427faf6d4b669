// The operands of GroupQueryAttention.
#ifndef ONNXOPT_IR_OPS_CONTRIB_DECODERS_H_
#define ONNXOPT_IR_OPS_CONTRIB_DECODERS_H_

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "onnxopt/operands.h"

namespace onnxopt::contrib {

enum GroupedSlot : uint8_t {
  kQ,
  kK,
  kV,
  kPastK,
  kPastV,
  kLastKeys,  // Each sample's number of keys, less one.
  kTotal,
  kCosines,
  kSines,
  kPositions,
  kAddedScores,
  kSinks,
  kKeyScale,
  kValueScale,
};

struct Grouping {
  int64_t heads;
  int64_t kv_heads;
  Dim size;
};

absl::StatusOr<Grouping> ReadGrouping(const Operands& in);
// What is not supported of the node; empty if all is.
std::string WhyNotExpandGrouped(const Operands& in);

}  // namespace onnxopt::contrib

#endif  // ONNXOPT_IR_OPS_CONTRIB_DECODERS_H_

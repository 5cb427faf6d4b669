#include "ir/ops/rotary.h"

#include "onnxopt/axes.h"
#include "onnxopt/status.h"

namespace onnxopt {

absl::StatusOr<Rotation> ReadRotation(const Operands& in) {
  const Node& node = in.node();
  const bool is_onnx = node.domain.empty();
  Rotation r = {.cosines_slot = is_onnx ? 1 : 2,
                .positions_slot = is_onnx ? 3 : 1,
                .interleaved = node.GetInt("interleaved", 0) != 0};
  ASSIGN_OR_RETURN(const Dims dims, in.dims(0));
  ASSIGN_OR_RETURN(const Dims table, in.dims(r.cosines_slot));
  ASSIGN_OR_RETURN(const Dims sines, in.dims(r.cosines_slot + 1));
  const bool has_positions = in.has(r.positions_slot);
  if (table != sines || table.size() != (has_positions ? 2 : 3) || table.back() < 1) {
    return Invalid("its cosines and sines must be tables of one shape");
  }
  r.packed = dims.size() == 3;
  if (!r.packed && dims.size() != 4) return Invalid("its input must have three or four axes");
  const int64_t rotated = node.GetInt("rotary_embedding_dim", 0);
  r.heads = r.packed ? node.GetInt("num_heads", 0) : dims[1];
  if (r.packed && !is_onnx && rotated == 0) r.heads = dims[2] / (2 * table.back());
  if (r.heads <= 0 || (r.packed && dims[2] % r.heads != 0)) {
    return Invalid("its heads must divide the last axis");
  }
  r.batch = dims[0];
  r.length = dims[r.packed ? 1 : 2];
  r.size = r.packed ? dims[2] / r.heads : dims[3];
  r.pairs = (rotated != 0 ? rotated : r.size) / 2;
  if (r.pairs > r.size / 2 || table.back() != r.pairs) {
    return Invalid("its cosines and sines need one column for each of ", r.pairs, " pairs");
  }
  r.rows = has_positions ? table[0] : table[0] * table[1];
  Dims tokens = {table[0], table[1]};
  if (has_positions) {
    ASSIGN_OR_RETURN(tokens, in.dims(r.positions_slot));
  }
  r.counts_on = !is_onnx && tokens.size() < 2 && ElementCount(tokens) == 1;
  const Dims all = {r.batch, r.length};
  if (BroadcastDims(tokens, all).value_or(Dims()) != all) {
    return Invalid("it needs one angle for each token");
  }
  const Dims steps = BroadcastStrides(tokens, all);
  r.sample_step = steps[0];
  r.token_step = steps[1];
  return r;
}

}  // namespace onnxopt

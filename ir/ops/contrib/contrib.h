// ONNX Runtime's own operators, which it calls contrib operators. Its ContribOperators.md specifies
// them, and its CPU provider settles what that leaves open.
#ifndef ONNXOPT_IR_OPS_CONTRIB_CONTRIB_H_
#define ONNXOPT_IR_OPS_CONTRIB_CONTRIB_H_

#include "ir/ops/contrib/blocks.h"
#include "onnxopt/op.h"

namespace onnxopt::contrib {

using namespace blocks;  // NOLINT(google-build-using-namespace): these files are written in them.

void AddOps(OpRegistry& ops);

void AddAttentionOps(OpRegistry& ops);
void AddDecoderOps(OpRegistry& ops);
void AddFusedOps(OpRegistry& ops);
void AddInt8Ops(OpRegistry& ops);
void AddNormalizationOps(OpRegistry& ops);
void AddPackedWeightOps(OpRegistry& ops);
void AddWithdrawnOps(OpRegistry& ops);

// Adds a foreign, composite operator that expands at every type.
void Define(OpRegistry& ops, OpDef def);

// An attribute that must be given, and ones that have these defaults.
inline Attribute Required(const char* name) { return {name, std::monostate()}; }
inline Attribute Integer(const char* name, int64_t fallback = 0) { return {name, fallback}; }
inline Attribute Integers(const char* name) { return {name, std::vector<int64_t>()}; }
inline Attribute Reals(const char* name) { return {name, std::vector<float>()}; }
inline Attribute Text(const char* name, const char* fallback = "") {
  return {name, std::string(fallback)};
}
// Those of a convolution or a pool, and `more`.
std::vector<Attribute> WindowAttributes(std::vector<Attribute> more);
// The rank of the input of a convolution, whose filter is in `filter_slot`, or of a pool. Negative
// unless it is known, and 3 or more.
int64_t ImageRank(const Expansion& b, int filter_slot);

inline Work Dense(double multiply_adds) { return {.flops = 2 * multiply_adds, .dense = true}; }
Work ProductWork(const Operands& in, double results);
template <int kSlot>
Work FilterWork(const Operands& in, double results) {
  return Dense(results * EstimateElements(in[kSlot]) / std::max(1.0, EstimateAxis(in[kSlot], 0)));
}

// float((a - a_zero) (b - b_zero)) * a_scale * b_scale. The zero points may be null.
struct Factor {
  Value* levels;
  Value* scale;
  Value* zero;
};
Value* MultiplyLevels(Expansion& b, const Factor& left, const Factor& right);

// [batch, length, heads * size] as [batch, heads, length, size], and back. A size may be -1.
Value* SplitHeads(Expansion& b, Value* x, int64_t heads, int64_t size);
Value* JoinHeads(Expansion& b, Value* x, int64_t heads, int64_t size);
// The rotary embedding of `x`, whose last of four axes is a head.
struct Pairing {
  bool interleaved = false;  // Neighbours are a pair, and not the two halves.
  bool by_pair = true;       // The tables, of four axes, have an angle a pair and not an element.
  bool partial = false;      // A head may go on after its pairs.
};
Value* Rotated(Expansion& b, Value* x, DType dtype, Value* cosines, Value* sines, int64_t pairs,
               Pairing how);
// The products of such queries and keys, times the attribute `scale` or else 1 / sqrt(size).
Value* Scores(Expansion& b, Value* q, Value* k, int64_t size, DType dtype);
inline Value* SoftmaxOfScores(Expansion& b, Value* scores) {
  return b.Add("Softmax", {scores}, {{"axis", int64_t{3}}});
}

}  // namespace onnxopt::contrib

#endif  // ONNXOPT_IR_OPS_CONTRIB_CONTRIB_H_

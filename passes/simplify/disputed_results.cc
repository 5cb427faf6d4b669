// Runtimes agree on ordinary numbers. They part over NaN, infinities, empty tensors and overflow,
// so there only the operators that IEEE 754 or two's complement settle are trusted.
#include <algorithm>
#include <cmath>
#include <limits>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_split.h"
#include "onnxopt/axes.h"
#include "onnxopt/elements.h"
#include "passes/simplify/fold_constants.h"

namespace onnxopt {
namespace {

// Whether `op` is one of `ops`, which are names with spaces between.
bool IsAmong(std::string_view op, std::string_view ops) {
  const auto names = absl::StrSplit(ops, ' ');
  return std::find(names.begin(), names.end(), op) != names.end();
}

// What occurs among the elements of some tensors.
struct Census {
  double least = std::numeric_limits<double>::infinity();
  double most = -std::numeric_limits<double>::infinity();
  double least_nonzero = std::numeric_limits<double>::infinity();  // By magnitude.
  bool finite = true;
  bool whole = true;
  bool zero = false;

  Census& Add(const Tensor& tensor) {
    if (!IsNumeric(tensor.dtype()) || !tensor.has_data()) return *this;
    for (int64_t i = 0; i < tensor.size(); ++i) {
      const double value = LoadDouble(tensor.dtype(), tensor.data(), i);
      least = std::min(least, value);
      most = std::max(most, value);
      if (value != 0) least_nonzero = std::min(least_nonzero, std::abs(value));
      finite &= std::isfinite(value);
      whole &= value == std::floor(value);
      zero |= value == 0;
    }
    return *this;
  }
  double magnitude() const { return std::max({-least, most, 0.0}); }
};

Census OfSlot(const Operands& in, int slot) {
  return in[slot].constant ? Census().Add(*in[slot].constant) : Census();
}

Census OfOperands(const Operands& in) {
  Census census;
  for (int slot = 0; slot < in.size(); ++slot) {
    if (in[slot].constant) census.Add(*in[slot].constant);
  }
  return census;
}

Census OfResults(absl::Span<const Tensor> results) {
  Census census;
  for (const Tensor& result : results) census.Add(result);
  return census;
}

// A cast is undefined for a float outside the integer type, and ONNX names no digits for a string.
bool CastIsDisputed(const Operands& in, const Tensor& result) {
  const DType from = in[0].dtype;
  const DType to = result.dtype();
  if (from == DType::kString || to == DType::kString) return to != from && !IsInteger(from);
  if (to == DType::kBool || !IsFloat(from) || (IsFloat(to) && BitWidth(to) > 8)) return false;
  if (!OfSlot(in, 0).finite) return true;
  for (int64_t i = 0; IsInteger(to) && i < result.size(); ++i) {
    const double real = LoadDouble(from, in[0].constant->data(), i);
    if (std::abs(real) >= 0x1p63 || LoadDouble(to, result.data(), i) != std::trunc(real))
      return true;
    if (BitWidth(to) < 8 && real != std::trunc(real)) return true;
  }
  return false;
}

// Which of two writes to one element stays is undefined.
bool ScattersTwice(const Operands& in) {
  const Dims data = in[0].dims().value_or(Dims());
  const Tensor& indices = *in[1].constant;
  const auto index = [&](int64_t i, int64_t size) {
    const int64_t given = LoadInt64(indices.dtype(), indices.data(), i);
    return given < 0 ? given + size : given;
  };
  absl::flat_hash_set<int64_t> written;
  if (in.node().op == "ScatterND") {
    const int64_t depth = indices.dims().back();
    for (int64_t first = 0; depth > 0 && first < indices.size(); first += depth) {
      int64_t place = 0;
      for (int axis = 0; axis < depth; ++axis) {
        place = place * data[axis] + index(first + axis, data[axis]);
      }
      if (!written.insert(place).second) return true;
    }
    return false;
  }
  const int axis = ReadAxis(in.node(), std::ssize(data), 0).value_or(0);
  const AxisSplit split = SplitAround(indices.dims(), axis);
  for (int64_t i = 0; i < indices.size(); ++i) {
    const int64_t lane = i / (split.extent * split.inner) * split.inner + i % split.inner;
    if (!written.insert(lane * data[axis] + index(i, data[axis])).second) return true;
  }
  return false;
}

// Runtimes that compute in float carry a result to its readers that float16 cannot hold.
bool LeavesHalfRange(const Operands& in, absl::Span<const Tensor> results) {
  const Census made = OfResults(results);
  const Census given = OfOperands(in);
  const bool vanishes = IsAmong(in.node().op, "Div Exp Mul Pow Reciprocal") && made.zero;
  return made.least_nonzero < 0x1p-14 ||
         (given.finite && (!made.finite || (vanishes && !given.zero)));
}

// Some kernels take integers through floats, and some saturate where others wrap.
bool IntegersAreDisputed(const Operands& in, absl::Span<const Tensor> results) {
  const Node& node = in.node();
  const Census first = OfSlot(in, 0);
  const Census second = OfSlot(in, 1);
  const int bits = BitWidth(in[0].dtype);
  const double exact = std::ldexp(1, std::min(bits - 1, 53));
  const auto count = static_cast<double>(in[0].constant ? in[0].constant->size() : 1);
  if (node.op == "Div") return first.least <= -exact && second.least < 0;
  if (node.op == "Mod") return first.magnitude() >= exact || second.magnitude() >= exact;
  if (node.op == "BitShift") return second.most >= bits;
  if (node.op == "Pow") {
    return second.least < 0 || !second.whole || std::pow(first.magnitude(), second.most) >= exact;
  }
  if (node.op == "ReduceProd") {
    double product = 1;
    for (int64_t i = 0; i < in[0].constant->size(); ++i) {
      product *= std::max(std::abs(LoadDouble(in[0].dtype, in[0].constant->data(), i)), 1.0);
    }
    return product >= exact;
  }
  if (IsAmong(node.op, "ReduceSum ReduceMean ReduceL1 ReduceSumSquare")) {
    return std::pow(first.magnitude(), node.op == "ReduceSumSquare" ? 2 : 1) * count >= exact;
  }
  if (node.op == "MaxPool") return results.size() > 1;
  return IsAmong(node.op, "ReduceL2 ReduceLogSum ReduceLogSumExp Shrink") ||
         (IsAmong(node.op, "Resize Upsample") && node.GetString("mode", "nearest") != "nearest");
}

bool OperatorIsDisputed(const Operands& in) {
  const Node& node = in.node();
  const std::string& op = node.op;
  if (IsAmong(op, "Scatter ScatterElements ScatterND")) {
    return node.GetString("reduction", "none") == "none" && ScattersTwice(in);
  }
  if (op == "OneHot") return !OfSlot(in, 0).whole;
  if (op == "Gather") return in[0].dtype == DType::kString && in[0].constant->rank() > 1;
  if (op == "TopK") return node.GetInt("sorted", 1) == 0;
  if (op == "QuantizeLinear") return in[0].dtype != DType::kFloat32;
  if (op == "Shrink") return in[0].dtype == DType::kFloat64;
  if (op == "DynamicQuantizeLinear") return OfSlot(in, 0).magnitude() == 0;
  if (op == "STFT") return in[0].shape && in[0].shape->back() == 2;
  // These hang on a locale, on what counts as a blank, on a mask's finite stand-in, or on how a
  // variance cancels.
  return IsAmong(
      op, "StringNormalizer StringSplit Attention GroupNormalization MeanVarianceNormalization");
}

}  // namespace

bool ResultsAreDisputed(const Operands& in, absl::Span<const Tensor> results) {
  const std::string& op = in.node().op;
  if (FindDispute(in) || OperatorIsDisputed(in)) return true;
  if (HasTrait(in.node(), kOnlyMoves)) return false;
  if (op == "Cast" || op == "CastLike") return CastIsDisputed(in, results[0]);
  if (IsInteger(in[0].dtype) && IntegersAreDisputed(in, results)) return true;
  if (results[0].dtype() == DType::kFloat16 && LeavesHalfRange(in, results)) return true;
  if (HasTrait(in.node(), kExact)) return false;
  const bool empty = in[0].constant && in[0].constant->size() == 0;
  const Census given = OfOperands(in);
  const double size = given.magnitude();
  const bool squares_leave_range =
      IsFloat(in[0].dtype) && (size > 0x1p56 || (size > 0 && size < 0x1p-56));
  return empty || !given.finite || squares_leave_range || !OfResults(results).finite;
}

}  // namespace onnxopt

// Quantisation, and the products of quantised operands.
#include <algorithm>
#include <cmath>
#include <mutex>

#include "ir/ops/elementwise.h"
#include "ir/support/parts.h"
#include "runtime/cpu/convert.h"
#include "runtime/cpu/integer_product.h"
#include "runtime/cpu/map.h"
#include "runtime/cpu/products.h"
#include "runtime/cpu/registry.h"
#include "runtime/cpu/vector_math.h"

namespace onnxopt::cpu {
namespace {

constexpr DType kFloat = DType::kFloat32;

template <auto kOp>
void TernaryLoop(const Block& block) {
  Vectorized([a = static_cast<const float*>(block.in[0]),
              b = static_cast<const float*>(block.in[1]),
              c = static_cast<const float*>(block.in[2]), out = static_cast<float*>(block.out),
              count = block.count, parameters = block.parameters] {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) out[i] = kOp(a[i], b[i], c[i], parameters);
  });
}

// Rounds to even, shifts, and saturates to [alpha, beta]. NaN becomes the least value.
float ToLevel(float x, float zero, Parameters range) {
  const float low = range.alpha - zero;
  const float clamped = Select(x > low, Smaller(x, range.beta - zero), low);
  return (clamped + kRoundingShift) - kRoundingShift + zero;
}

constexpr Loop kQuantize = TernaryLoop<[](float x, float scale, float zero, Parameters range) {
  return ToLevel(x / scale, zero, range);
}>;
constexpr Loop kRequantize = TernaryLoop<[](float x, float factor, float zero, Parameters range) {
  return ToLevel(x * factor, zero, range);
}>;
// Adding a zero would turn -0 into +0.
constexpr Loop kQuantizeReal = TernaryLoop<[](float x, float scale, float zero, Parameters) {
  return Select(zero == 0, x / scale, x / scale + zero);
}>;
constexpr Loop kDequantize =
    TernaryLoop<[](float x, float scale, float zero, Parameters) { return (x - zero) * scale; }>;

Parameters RangeOf(DType dtype) {
  const auto [low, high] = IntegerRange(dtype);
  return {static_cast<float>(low), static_cast<float>(high)};
}

Tensor Scalar(float value) { return Tensor::Of<float>(kFloat, {}, {value}); }

// Input `slot` in float, or zero when it is omitted.
Tensor ReadOrZero(Call& call, int slot) {
  return call.has_input(slot) ? call.ReadAs(slot, kFloat) : Scalar(0);
}

// Map() for operands and results that may be packed.
void Apply(Call& call, Loop loop, const Tensor& x, const Tensor& b, const Tensor& c, Tensor& result,
           Parameters parameters = {}) {
  const auto unpacked = [&](const Tensor& tensor) -> Tensor& {
    return call.Temporary(kFloat, tensor.dims());
  };
  const Tensor* source = &x;
  if (BitWidth(x.dtype()) < 8) {
    Tensor& wide = unpacked(x);
    Convert(x, wide);
    source = &wide;
  }
  Tensor& target = BitWidth(result.dtype()) < 8 ? unpacked(result) : result;
  Map(loop, {{source, kFloat}, {&b, kFloat}, {&c, kFloat}}, target, kFloat, parameters);
  if (&target != &result) Convert(target, result);
}

// A scale or a zero point, as a tensor that broadcasts to [outer, extent, inner].
Tensor Spread(Call& call, const Tensor& values, const Quantization& q) {
  if (values.size() == 1) return values.Reshaped({});
  const int64_t blocks = PartsOf(q.extent, q.block);
  const Tensor compact =
      values.Reshaped({q.outer_stride != 0 ? q.outer : 1, q.extent_stride != 0 ? blocks : 1,
                       q.inner_stride != 0 ? q.inner : 1});
  if (q.block == 1 || compact.dims()[1] == 1) return compact;
  Dims indices(q.extent);
  for (int64_t e = 0; e < q.extent; ++e) indices[e] = e / q.block;
  Tensor& spread = call.Temporary(kFloat, {compact.dims()[0], q.extent, compact.dims()[2]});
  CopyIndexed(compact, 1, indices, spread);
  return spread;
}

absl::Status ApplyLinear(Call& call, Loop loop, const Tensor& result, Parameters range = {}) {
  ASSIGN_OR_RETURN(const Quantization q,
                   ReadQuantization(call.node(), call.input(0).dims(), call.input(1).dims()));
  const Tensor zero = ReadOrZero(call, 2);
  if (zero.size() != 1 && zero.size() != call.input(1).size()) {
    return Invalid("its zero point and its scale differ in shape");
  }
  const Dims dims = {q.outer, q.extent, q.inner};
  Tensor target = result.Reshaped(dims);
  Apply(call, loop, call.input(0).Reshaped(dims), Spread(call, call.ReadAs(1, kFloat), q),
        Spread(call, zero, q), target, range);
  return absl::OkStatus();
}

absl::Status RunQuantizeLinear(Call& call) {
  Tensor& y = call.output();
  if (IsInteger(y.dtype()) && BitWidth(y.dtype()) <= 16) {
    return ApplyLinear(call, kQuantize, y, RangeOf(y.dtype()));
  }
  if (!IsFloat(y.dtype())) return Unsupported("it cannot quantise to ", DTypeName(y.dtype()));
  if (BitWidth(y.dtype()) != 8 || call.node().GetInt("saturate", 1) != 0) {
    return ApplyLinear(call, kQuantizeReal, y);
  }
  const Tensor& real = call.Temporary(kFloat, y.dims());
  RETURN_IF_ERROR(ApplyLinear(call, kQuantizeReal, real));
  for (int64_t i = 0; i < y.size(); ++i) {
    y.mutable_data<uint8_t>()[i] = EncodeSmallFloat(y.dtype(), real.data<float>()[i], false);
  }
  return absl::OkStatus();
}

absl::Status RunDequantizeLinear(Call& call) {
  if (!IsFloat(call.output().dtype())) return Invalid("its output must be of a float type");
  return ApplyLinear(call, kDequantize, call.output());
}

// Of an element. Both passes claim it, so that each thread quantises what it has just read.
constexpr int64_t kQuantizingCost = 4;

std::pair<float, float> RangeWithZero(const float* x, int64_t count) {
  std::pair<float, float> range = {0, 0};
  std::mutex mutex;
  ParallelFor(count, kQuantizingCost, [&](int64_t begin, int64_t end) {
    const auto [low, high] = RangeOfRow(x + begin, end - begin);
    const std::lock_guard lock(mutex);
    range = {std::min(range.first, low), std::max(range.second, high)};
  });
  return range;
}

absl::Status RunDynamicQuantizeLinear(Call& call) {
  const Tensor& x = call.ReadAs(0, kFloat);
  const auto [low, high] = RangeWithZero(x.data<float>(), x.size());
  const Parameters range = RangeOf(DType::kUint8);
  const float scale = high == low ? 1 : (high - low) / range.beta;
  const float zero = ToLevel(-low / scale, 0, range);
  ParallelFor(call.has_output(0) ? x.size() : 0, kQuantizingCost, [&](int64_t begin, int64_t end) {
    Vectorized([=, from = x.data<float>(), to = call.output().mutable_data<uint8_t>()] {
#pragma omp simd
      for (int64_t i = begin; i < end; ++i)
        to[i] = static_cast<int32_t>(ToLevel(from[i] / scale, zero, range));
    });
  });
  if (call.has_output(1)) *call.Write<float>(1) = scale;
  if (call.has_output(2)) *call.Write<float>(2) = zero;
  return absl::OkStatus();
}

// Input `slot` in float, for an operand or a result of `dims`: a vector lies along `axis`.
absl::StatusOr<Tensor> ReadParameter(Call& call, int slot, Ints dims, int axis) {
  Tensor values = ReadOrZero(call, slot);
  if (values.size() == 1) return values.Reshaped({});
  if (values.rank() == 1 && axis >= 0) {
    Dims along(dims.size() - axis, 1);
    along[0] = values.size();
    values = values.Reshaped(along);
  }
  if (BroadcastsTo(values.dims(), dims)) return values;
  return Invalid("input ", slot,
                 " has neither one element nor one for each row, column or channel");
}

// An operand less its zero point.
absl::StatusOr<const float*> ReadCentered(Call& call, int slot, int zero_slot, int axis) {
  const Tensor& x = call.input(slot);
  if (!IsInteger(x.dtype()) || BitWidth(x.dtype()) != 8) {
    return Unsupported("input ", slot, " must be int8 or uint8, not ", DTypeName(x.dtype()));
  }
  ASSIGN_OR_RETURN(const Tensor zero, ReadParameter(call, zero_slot, x.dims(), axis));
  Tensor& centered = call.Temporary(kFloat, x.dims());
  Apply(call, kDequantize, x, Scalar(1), zero, centered);
  return centered.data<float>();
}

constexpr IntegerSlots kIntegerSlots = {2, 1, 3};
constexpr IntegerSlots kLinearSlots = {2, 3, 5};

Prepared PrepareIntegerWeights(const Node& node, const Shapes& shapes) {
  return IntegerProduct::Create(node, shapes,
                                node.Is("MatMulInteger") ? kIntegerSlots : kLinearSlots);
}

absl::Status MultiplyIntegers(Call& call, IntegerSlots slots, int32_t* sums) {
  const Tensor& left = call.input(0);
  const Tensor& right = call.input(slots.right);
  ASSIGN_OR_RETURN(const MatrixProduct product,
                   ReadMatrixProduct(call.node(), left.dims(), right.dims()));
  if (auto* packed = call.prepared<IntegerProduct>()) {
    packed->Multiply(call, sums, [](int64_t /*row*/) {});
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(const float* a, ReadCentered(call, 0, slots.left_zero, left.rank() - 2));
  ASSIGN_OR_RETURN(const float* b,
                   ReadCentered(call, slots.right, slots.right_zero, right.rank() - 1));
  MultiplyBatch(product, a, b, sums);
  return absl::OkStatus();
}

absl::Status ConvolveIntegers(Call& call, IntegerSlots slots, int32_t* sums) {
  ASSIGN_OR_RETURN(const Window window,
                   ReadWindow(call.node(), call.input(0).dims(), call.input(slots.right).dims()));
  ASSIGN_OR_RETURN(const float* x, ReadCentered(call, 0, slots.left_zero, 1));
  ASSIGN_OR_RETURN(const float* w, ReadCentered(call, slots.right, slots.right_zero, 0));
  Convolve(window, x, w, sums);
  return absl::OkStatus();
}

// Quantises `sums` for a QLinear operator. The operands' scales lie along these axes of the result.
absl::Status Requantize(Call& call, const Tensor& sums, int left_axis, int right_axis) {
  Tensor& y = call.output();
  if (!IsInteger(y.dtype())) return Unsupported("it cannot quantise to ", DTypeName(y.dtype()));
  ASSIGN_OR_RETURN(const Tensor left, ReadParameter(call, 1, y.dims(), left_axis));
  ASSIGN_OR_RETURN(const Tensor right, ReadParameter(call, 4, y.dims(), right_axis));
  ASSIGN_OR_RETURN(const Tensor scale, ReadParameter(call, 6, y.dims(), left_axis));
  ASSIGN_OR_RETURN(const Tensor zero, ReadParameter(call, 7, y.dims(), left_axis));
  const bool small = left.size() == 1 && scale.size() == 1;
  Tensor& factor = call.Temporary(kFloat, small ? right.dims() : y.dims());
  Apply(call, TernaryLoop<[](float a, float b, float c, Parameters) { return a * b / c; }>, left,
        right, scale, factor);
  Apply(call, kRequantize, sums, factor, zero, y, RangeOf(y.dtype()));
  return absl::OkStatus();
}

absl::Status RunQLinearMatMul(Call& call) {
  Tensor& sums = call.Temporary(DType::kInt32, call.output().dims());
  RETURN_IF_ERROR(MultiplyIntegers(call, kLinearSlots, sums.mutable_data<int32_t>()));
  return Requantize(call, sums, sums.rank() - (call.input(3).rank() > 1 ? 2 : 1), sums.rank() - 1);
}

absl::Status RunQLinearConv(Call& call) {
  Tensor& sums = call.Temporary(DType::kInt32, call.output().dims());
  int32_t* sum = sums.mutable_data<int32_t>();
  RETURN_IF_ERROR(ConvolveIntegers(call, kLinearSlots, sum));
  if (const int64_t* bias = call.Read<int64_t>(8)) {
    const AxisSplit split = SplitAround(sums.dims(), 1);
    if (call.input(8).size() != split.extent) return Invalid("it needs one bias a channel");
    for (int64_t plane = 0; plane < split.outer * split.extent; ++plane) {
      const int64_t shift = bias[plane % split.extent];
      for (int64_t i = 0; i < split.inner; ++i, ++sum) *sum = static_cast<int32_t>(*sum + shift);
    }
  }
  return Requantize(call, sums, -1, 1);
}

absl::Status RunMatMulInteger(Call& call) {
  return MultiplyIntegers(call, kIntegerSlots, call.Write<int32_t>());
}

absl::Status RunConvInteger(Call& call) {
  return ConvolveIntegers(call, kIntegerSlots, call.Write<int32_t>());
}

constexpr Operator kQuantizeOperators[] = {
    {"ConvInteger", RunConvInteger, kIntegers, 2},
    {"DequantizeLinear", RunDequantizeLinear, kNumbers, 2},
    {"DynamicQuantizeLinear", RunDynamicQuantizeLinear, kFloats},
    {"MatMulInteger", RunMatMulInteger, kIntegers, 2, PrepareIntegerWeights},
    {"QLinearConv", RunQLinearConv, kIntegers, 8},
    {"QLinearMatMul", RunQLinearMatMul, kIntegers, 8, PrepareIntegerWeights},
    {"QuantizeLinear", RunQuantizeLinear, kNumbers, 2},
    {"com.microsoft::DequantizeLinear", RunDequantizeLinear, kNumbers, 2},
    {"com.microsoft::QuantizeLinear", RunQuantizeLinear, kNumbers, 2},
};

}  // namespace

Operators QuantizeOperators() { return kQuantizeOperators; }

}  // namespace onnxopt::cpu

// FusedNorm and FusedAttention, which finish a row while it is in the cache.
#include <algorithm>
#include <cmath>
#include <vector>

#include "ir/support/parts.h"
#include "passes/fusion/patterns.h"
#include "runtime/cpu/gemm.h"
#include "runtime/cpu/parallel.h"
#include "runtime/cpu/registry.h"
#include "runtime/cpu/rows.h"
#include "runtime/cpu/strided.h"
#include "runtime/cpu/vector_math.h"

namespace onnxopt::cpu {
namespace {

template <typename Found>
struct MatchedCall : KernelState {
  MatchedCall(const Node& node, Found found) : call(node), match(std::move(found)) {}

  FusedCall call;
  Found match;
};

template <typename Found, absl::StatusOr<Found> (*kRead)(const FusedCall&, const Shapes&)>
Prepared PrepareCall(const Node& node, const Shapes& shapes) {
  RETURN_IF_ERROR(CheckHostCall(node));
  ASSIGN_OR_RETURN(Found found, kRead(FusedCall(node), shapes));
  return std::make_unique<MatchedCall<Found>>(node, std::move(found));
}

void RoundRow(DType dtype, float* y, int64_t count) {
  Vectorized([=] {
    if (dtype == DType::kFloat16) {
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) y[i] = HalfToFloat(FloatToHalf(y[i]));
    } else if (dtype == DType::kBFloat16) {
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) y[i] = BFloat16ToFloat(FloatToBFloat16(y[i]));
    }
  });
}

// y = a + b, or a * b.
template <bool kMultiplies>
void CombineRows(const float* a, const float* b, int64_t count, float* y) {
  Vectorized([=] {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) y[i] = kMultiplies ? a[i] * b[i] : a[i] + b[i];
  });
}

absl::Status RunFusedNorm(Call& call) {
  const auto& prepared = *call.prepared<MatchedCall<NormMatch>>();
  const NormMatch& norm = prepared.match;
  const Tensor& input = call.ReadAs(prepared.call.InputSlot(norm.x), DType::kFloat32);
  const int64_t length = Product(input.dims(), std::max(input.rank() + norm.axis, 0));
  // Each operand is one row, or has them all.
  struct Rows {
    const float* data = nullptr;
    int64_t step = 0;
  };
  std::vector<const Value*> values = {norm.scale, norm.bias};
  values.insert(values.end(), norm.addends.begin(), norm.addends.end());
  std::vector<Rows> operands;
  for (const Value* value : values) {
    Rows& rows = operands.emplace_back();
    if (value == nullptr) continue;
    const Tensor& given = call.ReadAs(prepared.call.InputSlot(value), DType::kFloat32);
    if (given.size() != length && given.size() != input.size())
      return Invalid("an operand does not fit its rows");
    rows = {given.data<float>(), given.size() == length ? 0 : length};
  }
  if (call.output().size() != input.size()) return Invalid("an operand does not fit its rows");
  float* result = call.Write<float>();
  ParallelFor(input.size() / length, 3 * length, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const auto row_of = [&](size_t i) { return operands[i].data + row * operands[i].step; };
      const float* x = input.data<float>() + row * length;
      float* y = result + row * length;
      for (size_t i = 2; i < operands.size(); ++i, x = y)
        CombineRows<false>(x, row_of(i), length, y);
      const float mean = norm.centers ? MeanOfRow(x, length) : 0;
      // Minus zero is what leaves every number as it is.
      ScaleRow(x, length, mean, InverseSpread(x, length, mean, norm.epsilon), -0.0F, y);
      if (norm.rounds) RoundRow(call.output().dtype(), y, length);
      if (norm.scale != nullptr) CombineRows<true>(y, row_of(0), length, y);
      if (norm.bias != nullptr) CombineRows<false>(y, row_of(1), length, y);
    }
  });
  return absl::OkStatus();
}

// A tensor as [batch, head, row, column], with a step of zero along an axis of size one.
struct Matrices {
  Matrices() = default;
  // Axis i of the view, aligned at the end, is axis axes[i] of the tensor; by default axis i.
  explicit Matrices(const Tensor& tensor, absl::Span<const int> axes = {}) : data(tensor.data()) {
    const Dims dense = BroadcastStrides(tensor.dims(), tensor.dims());
    for (int i = 0, rank = tensor.rank(); i < rank; ++i) {
      sizes[4 - rank + i] = tensor.dims()[axes.empty() ? i : axes[i]];
      steps[4 - rank + i] = dense[axes.empty() ? i : axes[i]];
    }
  }

  template <typename T>
  const T* Row(int64_t sample, int64_t head, int64_t row) const {
    return static_cast<const T*>(data) + sample * steps[0] + head * steps[1] + row * steps[2];
  }
  bool transposed() const { return sizes[3] > 1 && steps[3] != 1; }
  int64_t pitch() const {
    return transposed() ? steps[3] : std::max({steps[2], sizes[3], int64_t{1}});
  }

  // Copies floats, unless they are matrices of these sizes that Gemm can read in place.
  Matrices ForGemm(Call& call, int64_t rows, int64_t columns) const {
    if (sizes[2] == rows && sizes[3] == columns && (!transposed() || rows == 1 || steps[2] == 1))
      return *this;
    Tensor& dense = call.Temporary(DType::kFloat32, {sizes[0], sizes[1], rows, columns});
    CopyStrided(sizeof(float), {dense.dims(), steps, RowMajorStrides(dense.dims())}, data,
                dense.mutable_data());
    return Matrices(dense);
  }

  const void* data = nullptr;
  Dims sizes = {1, 1, 1, 1};
  Dims steps = {0, 0, 0, 0};
};

void WeighScores(const AttentionMatch& match, const uint8_t* condition, int64_t condition_step,
                 const float* bias, int64_t bias_step, int64_t keys, float* scores) {
  if (condition != nullptr) {
    Vectorized([=, keeps = match.keeps, fill = match.fill] {
      if (condition_step == 0)
        return void(std::fill_n(scores, (*condition != 0) == keeps ? 0 : keys, fill));
#pragma omp simd
      for (int64_t i = 0; i < keys; ++i)
        scores[i] = Select((condition[i] != 0) == keeps, scores[i], fill);
    });
  }
  if (bias != nullptr && bias_step == 0) ScaleRow<float>(scores, keys, 0, 1, *bias, scores);
  if (bias != nullptr && bias_step != 0) CombineRows<false>(scores, bias, keys, scores);
  SoftmaxRow(scores, keys, false, scores);
  if (match.zeroes_nan)
    std::replace_if(scores, scores + keys, [](float x) { return std::isnan(x); }, 0.0F);
}

absl::Status RunFusedAttention(Call& call) {
  constexpr int64_t kQueriesAtOnce = 128;
  constexpr int64_t kWeighing = 128;  // What a score's exponential costs, in multiply-adds.
  const auto& prepared = *call.prepared<MatchedCall<AttentionMatch>>();
  const AttentionMatch& match = prepared.match;
  const auto view = [&](const Value* value, absl::Span<const int> axes = {},
                        DType dtype = DType::kFloat32) {
    return value != nullptr ? Matrices(call.ReadAs(prepared.call.InputSlot(value), dtype), axes)
                            : Matrices();
  };
  std::vector<int> inverse(match.result_axes.size());
  for (int i = 0; i < std::ssize(inverse); ++i) inverse[match.result_axes[i]] = i;
  Tensor& result = call.WriteAs(0, DType::kFloat32);
  const Matrices wanted(result, inverse);
  const Dims& sizes = wanted.sizes;
  const Matrices out =
      wanted.transposed() ? Matrices(call.Temporary(DType::kFloat32, sizes)) : wanted;
  const Matrices given_q = view(match.q.value, match.q.axes);
  const Matrices given_v = view(match.v.value, match.v.axes);
  const int64_t depth = given_q.sizes[3];
  const int64_t keys = given_v.sizes[2];
  const Matrices q = given_q.ForGemm(call, sizes[2], depth);
  const Matrices k = view(match.k.value, match.k.axes).ForGemm(call, depth, keys);
  const Matrices v = given_v.ForGemm(call, keys, sizes[3]);
  const Matrices bias = view(match.bias.value);
  const Matrices condition = view(match.condition.value, {}, DType::kBool);

  const int64_t tiles = PartsOf(sizes[2], kQueriesAtOnce);
  const GemmShape work = {std::min(sizes[2], kQueriesAtOnce), keys, depth + sizes[3] + kWeighing};
  ForEachProduct(sizes[0] * sizes[1] * tiles, work, [&](int64_t i) {
    const int64_t sample = i / tiles / sizes[1];
    const int64_t head = i / tiles % sizes[1];
    const int64_t first = i % tiles * kQueriesAtOnce;
    const int64_t rows = std::min(kQueriesAtOnce, sizes[2] - first);
    const auto scores = std::make_unique_for_overwrite<float[]>(rows * keys);
    Gemm({.m = rows,
          .n = keys,
          .k = depth,
          .transpose_a = q.transposed(),
          .transpose_b = k.transposed(),
          .alpha = match.scale,
          .a_pitch = q.pitch(),
          .b_pitch = k.pitch()},
         q.Row<float>(sample, head, first), k.Row<float>(sample, head / match.group, 0),
         scores.get());
    for (int64_t r = 0; r < rows && keys > 0; ++r) {
      WeighScores(match, condition.Row<uint8_t>(sample, head, first + r), condition.steps[3],
                  bias.Row<float>(sample, head, first + r), bias.steps[3], keys, &scores[r * keys]);
    }
    Gemm({.m = rows,
          .n = sizes[3],
          .k = keys,
          .transpose_b = v.transposed(),
          .b_pitch = v.pitch(),
          .c_pitch = out.pitch()},
         scores.get(), v.Row<float>(sample, head / match.group, 0),
         const_cast<float*>(out.Row<float>(sample, head, first)));
  });
  if (out.data != wanted.data) {
    CopyStrided(sizeof(float), {sizes, out.steps, wanted.steps}, out.data, result.mutable_data());
  }
  return absl::OkStatus();
}

constexpr Operator kFusedRowOperators[] = {
    {"onnxopt::FusedAttention", RunFusedAttention, kNumbers | kBooleans, 1,
     PrepareCall<AttentionMatch, ReadAttentionCall>},
    {"onnxopt::FusedNorm", RunFusedNorm, kFloats, 1, PrepareCall<NormMatch, ReadNormCall>},
};

}  // namespace

Operators FusedRowOperators() { return kFusedRowOperators; }

}  // namespace onnxopt::cpu

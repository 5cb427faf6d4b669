// Reductions and running sums.
#include "ir/ops/reduce.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numeric>
#include <type_traits>

#include "runtime/cpu/convert.h"
#include "runtime/cpu/parallel.h"
#include "runtime/cpu/registry.h"
#include "runtime/cpu/strided.h"
#include "runtime/cpu/vector_math.h"

namespace onnxopt::cpu {
namespace {

enum class Kind : uint8_t {
  kSum,
  kMean,
  kLogSum,
  kL1,
  kL2,
  kSumSquare,
  kLogSumExp,
  kLp,
  kProduct,
  kMax,
  kMin,
};

// Floats are summed in double, so that the error does not grow with the length.
template <typename T>
using Total = std::conditional_t<std::is_same_v<T, float>, double, T>;

// totals[o, i] = merge over e of term(x[o, e, i]). Independent lanes make the loops vector code.
template <typename T, typename Term, typename Merge>
void Accumulate(const T* x, AxisSplit split, Total<T> start, Term term, Merge merge,
                Total<T>* totals) {
  constexpr int64_t kLanes = 16;
  const int64_t extent = split.extent;
  const int64_t inner = split.inner;
  ParallelFor(split.outer, extent * inner, [&](int64_t begin, int64_t end) {
    VectorizedFor<T>([=] {
      for (int64_t o = begin; o < end; ++o) {
        const T* row = x + o * extent * inner;
        std::array<Total<T>, kLanes> lanes;
        Total<T>* sums = inner == 1 ? lanes.data() : totals + o * inner;
        const int64_t width = inner == 1 ? kLanes : inner;
        std::fill_n(sums, width, start);
        int64_t done = 0;
        for (; done + width <= extent * inner; done += width) {
#pragma omp simd
          for (int64_t i = 0; i < width; ++i) sums[i] = merge(sums[i], term(row[done + i]));
        }
        if (inner != 1) continue;
        Total<T> total =
            done > 0 ? std::accumulate(lanes.begin(), lanes.end(), start, merge) : start;
        for (; done < extent; ++done) total = merge(total, term(row[done]));
        totals[o] = total;
      }
    });
  });
}

// The least or greatest value of `dtype`, which T computes for.
template <typename T>
T Extreme(DType dtype, bool greatest) {
  if constexpr (std::is_floating_point_v<T>) {
    return greatest ? std::numeric_limits<T>::infinity() : -std::numeric_limits<T>::infinity();
  } else {
    return static_cast<T>(greatest ? IntegerRange(dtype).second : IntegerRange(dtype).first);
  }
}

// Reductions that are rare and call the maths library for each element.
template <typename T>
void AccumulatePowers(Kind kind, double p, const T* x, AxisSplit split, double* totals) {
  ParallelFor(split.outer * split.inner, 16 * split.extent, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const T* line = x + i / split.inner * split.extent * split.inner + i % split.inner;
      double shift = -std::numeric_limits<double>::infinity();
      for (int64_t e = 0; e < split.extent; ++e)
        shift = Larger<double>(shift, line[e * split.inner]);
      if (!std::isfinite(shift)) shift = 0;
      double sum = 0;
      for (int64_t e = 0; e < split.extent; ++e) {
        const double value = line[e * split.inner];
        sum += kind == Kind::kLp ? std::pow(std::abs(value), p) : std::exp(value - shift);
      }
      totals[i] = kind == Kind::kLp ? std::pow(sum, 1 / p) : std::log(sum) + shift;
    }
  });
}

// The first input as [outer, extent, inner], where `extent` covers `axes`. They are moved to the
// end if they are not neighbours.
template <typename T>
std::pair<const T*, AxisSplit> Arrange(Call& call, const Axes& axes) {
  const Dims& dims = call.input(0).dims();
  const T* x = call.Read<T>(0);
  if (axes.empty()) return {x, {call.input(0).size(), 1, 1}};
  if (axes.back() - axes.front() + 1 == std::ssize(axes)) {
    return {x, SplitAround(dims, axes.front(), axes.back() + 1)};
  }
  Dims order;
  for (int axis = 0; axis < std::ssize(dims); ++axis) {
    if (!std::ranges::binary_search(axes, axis)) order.push_back(axis);
  }
  order.insert(order.end(), axes.begin(), axes.end());
  T* moved = call.Scratch<T>(dims);
  CopyTransposed(sizeof(T), dims, order, x, moved);
  return {moved, {call.output().size(), call.input(0).size() / call.output().size(), 1}};
}

template <typename T>
void Reduce(Call& call, Kind kind, const Axes& axes) {
  using Sum = Total<T>;
  const auto [x, split] = Arrange<T>(call, axes);
  const absl::Span<Sum> totals(call.Write<Sum>(), call.output().size());
  const auto same = [](T value) -> Sum { return value; };
  const auto plus = [](Sum a, Sum b) { return Plus(a, b); };
  switch (kind) {
    case Kind::kSum:
    case Kind::kMean:
    case Kind::kLogSum:
      Accumulate(x, split, 0, same, plus, totals.data());
      break;
    case Kind::kL1:
      Accumulate(x, split, 0, [](T v) -> Sum { return Magnitude(v); }, plus, totals.data());
      break;
    case Kind::kL2:
    case Kind::kSumSquare:
      Accumulate(x, split, 0, [](Sum v) { return Times(v, v); }, plus, totals.data());
      break;
    case Kind::kProduct:
      Accumulate(x, split, 1, same, [](Sum a, Sum b) { return Times(a, b); }, totals.data());
      break;
    case Kind::kMax:
      Accumulate(
          x, split, Extreme<T>(call.input(0).dtype(), false), same,
          [](Sum a, Sum b) { return Larger(a, b); }, totals.data());
      break;
    case Kind::kMin:
      Accumulate(
          x, split, Extreme<T>(call.input(0).dtype(), true), same,
          [](Sum a, Sum b) { return Smaller(a, b); }, totals.data());
      break;
    case Kind::kLogSumExp:
    case Kind::kLp:
      if constexpr (std::is_floating_point_v<T>) {
        AccumulatePowers(kind, static_cast<double>(call.node().GetInt("p", 2)), x, split,
                         totals.data());
      }
  }
  if (kind == Kind::kMean && split.extent > 0) {
    [[maybe_unused]] const DType dtype = call.input(0).dtype();
    for (Sum& total : totals) {
      if constexpr (std::is_same_v<T, int64_t>) {
        // The sum wraps in the input's type before it is divided.
        int64_t narrow = 0;
        StoreInt64(dtype, &narrow, 0, total);
        total = LoadInt64(dtype, &narrow, 0);
      }
      total /= static_cast<Sum>(split.extent);
    }
  }
  if constexpr (std::is_floating_point_v<T>) {
    if (kind != Kind::kL2 && kind != Kind::kLogSum) return;
    for (Sum& total : totals) total = kind == Kind::kL2 ? std::sqrt(total) : std::log(total);
  }
}

absl::Status ReduceAxes(Call& call, Kind kind, const Axes& axes) {
  const DType dtype = call.input(0).dtype();
  const bool real = kind == Kind::kL2 || kind == Kind::kLogSum || kind == Kind::kLogSumExp;
  WithNumber(real && !IsFloat(dtype) ? DType::kFloat64 : dtype,
             [&]<typename T>(T) { Reduce<T>(call, kind, axes); });
  return absl::OkStatus();
}

template <Kind kKind>
absl::Status RunReduce(Call& call) {
  ASSIGN_OR_RETURN(const Reduction reduction, ReadReduction(call.context()));
  return ReduceAxes(call, kKind, reduction.axes);
}

template <Kind kKind>
absl::Status RunGlobalPool(Call& call) {
  Axes axes;
  for (int axis = 2; axis < call.input(0).rank(); ++axis) axes.push_back(axis);
  return ReduceAxes(call, kKind, axes);
}

template <typename T>
void Cumulate(const T* x, AxisSplit split, Cumulation how, bool multiply, T* y) {
  ParallelFor(split.outer * split.inner, split.extent, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t first = i / split.inner * split.extent * split.inner + i % split.inner;
      T total = multiply ? 1 : 0;
      for (int64_t step = 0; step < split.extent; ++step) {
        const int64_t at = first + (how.reverse ? split.extent - 1 - step : step) * split.inner;
        const T next = multiply ? Times(total, x[at]) : Plus(total, x[at]);
        y[at] = how.exclusive ? total : next;
        total = next;
      }
    }
  });
}

absl::Status RunCumulative(Call& call) {
  ASSIGN_OR_RETURN(const Cumulation how, ReadCumulation(call.context()));
  WithNumber(call.input(0).dtype(), [&]<typename T>(T) {
    Cumulate(call.Read<T>(0), SplitAround(call.input(0).dims(), how.axis), how,
             call.node().Is("CumProd"), call.Write<T>());
  });
  return absl::OkStatus();
}

constexpr Operator kReduceOperators[] = {
    {"CumProd", RunCumulative, kNumbers, 2},
    {"CumSum", RunCumulative, kNumbers, 2},
    {"GlobalAveragePool", RunGlobalPool<Kind::kMean>, kFloats},
    {"GlobalLpPool", RunGlobalPool<Kind::kLp>, kFloats},
    {"GlobalMaxPool", RunGlobalPool<Kind::kMax>, kFloats},
    {"ReduceL1", RunReduce<Kind::kL1>, kNumbers},
    {"ReduceL2", RunReduce<Kind::kL2>, kNumbers},
    {"ReduceLogSum", RunReduce<Kind::kLogSum>, kNumbers},
    {"ReduceLogSumExp", RunReduce<Kind::kLogSumExp>, kNumbers},
    {"ReduceMax", RunReduce<Kind::kMax>, kNumbers | kBooleans},
    {"ReduceMean", RunReduce<Kind::kMean>, kNumbers},
    {"ReduceMin", RunReduce<Kind::kMin>, kNumbers | kBooleans},
    {"ReduceProd", RunReduce<Kind::kProduct>, kNumbers},
    {"ReduceSum", RunReduce<Kind::kSum>, kNumbers},
    {"ReduceSumSquare", RunReduce<Kind::kSumSquare>, kNumbers},
};

}  // namespace

Operators ReduceOperators() { return kReduceOperators; }

}  // namespace onnxopt::cpu

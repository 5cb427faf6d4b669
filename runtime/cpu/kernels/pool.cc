// Pooling over sliding windows. The global forms are reductions.
#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "runtime/cpu/parallel.h"
#include "runtime/cpu/registry.h"
#include "runtime/cpu/strided.h"
#include "runtime/cpu/taps.h"
#include "runtime/cpu/vector_math.h"

namespace onnxopt::cpu {
namespace {

// Starts each window at `start`, merges its pixels in, and then calls `finish` on the plane.
template <typename T, typename Merge>
void Pool(Call& call, const Taps& taps, T start, Merge merge, absl::FunctionRef<void(T*)> finish) {
  const T* xs = call.Read<T>(0);
  T* ys = call.Write<T>();
  const absl::Span<const TapRun> runs = taps.runs;
  const int64_t planes = call.output().size() / taps.windows;
  ParallelFor(planes, taps.windows * taps.taps, [&](int64_t begin, int64_t end) {
    for (int64_t plane = begin; plane < end; ++plane) {
      T* y = ys + plane * taps.windows;
      std::fill_n(y, taps.windows, start);
      VectorizedFor<T>([=, x = xs + plane * taps.pixels, step = taps.step] {
        const auto merge_run = [&](const TapRun& run, auto stride) {
          const T* from = x + run.pixel;
          T* to = y + run.window;
          const int64_t count = run.count;
#pragma omp simd
          for (int64_t i = 0; i < count; ++i) to[i] = merge(to[i], from[i * stride]);
        };
        for (const TapRun& run : runs) {
          if (step == 1) {
            merge_run(run, std::integral_constant<int64_t, 1>());
          } else if (step == 2) {
            merge_run(run, std::integral_constant<int64_t, 2>());
          } else {
            merge_run(run, step);
          }
        }
      });
      finish(y);
    }
  });
}

// The first of equal elements wins. An index counts through the whole input.
template <typename T>
void MaxPoolWithIndices(Call& call, const Window& window, const Taps& taps) {
  const T* x = call.Read<T>(0);
  T* y = call.Write<T>(0);
  int64_t* indices = call.Write<int64_t>(1);
  const int64_t size = call.output().size();
  std::fill_n(y, size, -std::numeric_limits<T>::infinity());
  std::fill_n(indices, size, -1);
  for (int64_t plane = 0; plane < size / taps.windows; ++plane) {
    for (const TapRun& run : taps.runs) {
      for (int64_t i = 0; i < run.count; ++i) {
        const int64_t from = plane * taps.pixels + run.pixel + i * taps.step;
        const int64_t to = plane * taps.windows + run.window + i;
        if (indices[to] >= 0 && (x[from] <= y[to] || std::isnan(y[to]))) continue;
        y[to] = x[from];
        indices[to] = from;
      }
    }
  }
  if (call.node().GetInt("storage_order", 0) == 0) return;
  for (int64_t& index : absl::MakeSpan(indices, size)) {
    if (index < 0) continue;
    int64_t column_major = 0;
    for (int axis = window.rank(); axis-- > 0; index /= window.input[axis]) {
      column_major = column_major * window.input[axis] + index % window.input[axis];
    }
    index = index * taps.pixels + column_major;
  }
}

absl::Status RunMaxPool(Call& call) {
  ASSIGN_OR_RETURN(const Window window, ReadWindow(call.node(), call.input(0).dims()));
  const Taps taps(window);
  WithFloat(call.input(0).dtype(), [&]<typename T>(T) {
    if (call.has_output(1)) return MaxPoolWithIndices<T>(call, window, taps);
    Pool<T>(
        call, taps, -std::numeric_limits<T>::infinity(), [](T a, T b) { return Larger(a, b); },
        [](T*) {});
  });
  return absl::OkStatus();
}

// How many taps of each window count in its average.
std::vector<int64_t> CountTaps(const Window& window, bool with_padding) {
  std::vector<int64_t> counts = {1};
  for (int axis = 0; axis < window.rank(); ++axis) {
    const int64_t low = with_padding ? -window.pads_begin[axis] : 0;
    const int64_t high = window.input[axis] + (with_padding ? window.pads_end[axis] : 0);
    std::vector<int64_t> along(window.output[axis]);
    for (int64_t i = 0; i < window.output[axis]; ++i) {
      for (int64_t tap = 0; tap < window.kernel[axis]; ++tap) {
        const int64_t at =
            i * window.strides[axis] + tap * window.dilations[axis] - window.pads_begin[axis];
        along[i] += at >= low && at < high;
      }
    }
    std::vector<int64_t> refined;
    for (int64_t outer : counts) {
      for (int64_t count : along) refined.push_back(outer * count);
    }
    counts = std::move(refined);
  }
  return counts;
}

absl::Status RunAveragePool(Call& call) {
  ASSIGN_OR_RETURN(const Window window, ReadWindow(call.node(), call.input(0).dims()));
  const std::vector<int64_t> counts =
      CountTaps(window, call.node().GetInt("count_include_pad", 0) != 0);
  WithFloat(call.input(0).dtype(), [&]<typename T>(T) {
    Pool<T>(call, Taps(window), 0, std::plus<T>(), [&](T* y) {
      for (int64_t count : counts) *y++ /= static_cast<T>(std::max<int64_t>(count, 1));
    });
  });
  return absl::OkStatus();
}

absl::Status RunLpPool(Call& call) {
  ASSIGN_OR_RETURN(const Window window, ReadWindow(call.node(), call.input(0).dims()));
  const Taps taps(window);
  const auto p = static_cast<double>(call.node().GetInt("p", 2));
  Pool<double>(
      call, taps, 0, [p](double sum, double x) { return sum + std::pow(std::abs(x), p); },
      [&](double* y) {
        for (int64_t i = 0; i < taps.windows; ++i) y[i] = std::pow(y[i], 1 / p);
      });
  return absl::OkStatus();
}

constexpr Operator kPoolOperators[] = {
    {"AveragePool", RunAveragePool, kFloats},
    {"LpPool", RunLpPool, kFloats},
    {"MaxPool", RunMaxPool, kNumbers},
};

}  // namespace

Operators PoolOperators() { return kPoolOperators; }

}  // namespace onnxopt::cpu

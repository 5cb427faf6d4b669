// Softmax and the normalizations. Variances are taken about the mean, in a second pass.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "ir/ops/reduce.h"
#include "runtime/cpu/parallel.h"
#include "runtime/cpu/registry.h"
#include "runtime/cpu/rows.h"
#include "runtime/cpu/strided.h"

namespace onnxopt::cpu {
namespace {

// Calls `transform(x, y)` on each line along the axis of `split`, as a dense row.
template <typename T>
void ForEachLine(Call& call, const AxisSplit& split,
                 absl::FunctionRef<void(const T*, T*)> transform) {
  const T* x = call.Read<T>(0);
  T* result = call.Write<T>();
  T* y = result;
  if (split.inner > 1) {
    y = call.Scratch<T>(call.output().dims());
    CopyTransposed(sizeof(T), {split.outer, split.extent, split.inner}, {0, 2, 1}, x, y);
    x = y;
  }
  ParallelFor(split.outer * split.inner, 4 * split.extent, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) transform(x + i * split.extent, y + i * split.extent);
  });
  if (y != result) {
    CopyTransposed(sizeof(T), {split.outer, split.inner, split.extent}, {0, 2, 1}, y, result);
  }
}

absl::Status RunSoftmax(Call& call) {
  ASSIGN_OR_RETURN(const AxisSplit split, ReadSoftmax(call.node(), call.input(0).dims()));
  const bool logarithm = call.node().Is("LogSoftmax");
  WithFloat(call.input(0).dtype(), [&]<typename T>(T) {
    ForEachLine<T>(call, split,
                   [&](const T* x, T* y) { SoftmaxRow(x, split.extent, logarithm, y); });
  });
  return absl::OkStatus();
}

absl::Status RunLpNormalization(Call& call) {
  ASSIGN_OR_RETURN(const int axis, ReadAxis(call.node(), call.input(0).rank(), -1));
  const AxisSplit split = SplitAround(call.input(0).dims(), axis);
  const bool euclidean = call.node().GetInt("p", 2) == 2;
  WithFloat(call.input(0).dtype(), [&]<typename T>(T) {
    ForEachLine<T>(call, split, [&](const T* x, T* y) {
      double norm = 0;
      for (int64_t i = 0; i < split.extent; ++i) {
        norm += euclidean ? double{x[i]} * x[i] : std::abs(x[i]);
      }
      if (euclidean) norm = std::sqrt(norm);
      for (int64_t i = 0; i < split.extent; ++i) y[i] = norm == 0 ? 0 : static_cast<T>(x[i] / norm);
    });
  });
  return absl::OkStatus();
}

Prepared PrepareLpNormalization(const Node& node, const Shapes& /*shapes*/) {
  const int64_t p = node.GetInt("p", 2);
  if (p == 1 || p == 2) return nullptr;
  return Unsupported("LpNormalization takes p = 1 or 2, not ", p);
}

// A scale or a bias, as rows that match the input's.
template <typename T>
struct Affine {
  const T* data = nullptr;
  int64_t row_stride = 0;
};

template <typename T>
absl::StatusOr<Affine<T>> ReadAffine(Call& call, int slot, int axis) {
  if (!call.has_input(slot)) return Affine<T>{};
  const Tensor& given = call.ReadAs(slot, kDTypeOf<T>);
  const Ints all = call.input(0).dims();
  if (!BroadcastsTo(given.dims(), all)) {
    return Invalid("input ", slot, ", ", FormatTensorType(given.dtype(), given.dims()),
                   ", does not broadcast to ", FormatTensorType(given.dtype(), all));
  }
  const Ints row = all.subspan(axis);
  const bool shared = given.rank() <= std::ssize(row);
  const Ints dims = shared ? row : all;
  const int64_t row_stride = shared ? 0 : Product(row);
  if (given.size() == Product(dims)) return Affine<T>{given.data<T>(), row_stride};
  Tensor& expanded = call.Temporary(given.dtype(), dims);
  CopyBroadcast(given, expanded);
  return Affine<T>{expanded.data<T>(), row_stride};
}

template <typename T>
absl::Status NormalizeRows(Call& call, bool centered) {
  const Tensor& input = call.input(0);
  ASSIGN_OR_RETURN(const int axis, ReadAxis(call.node(), input.rank(), -1));
  ASSIGN_OR_RETURN(const Affine<T> scale, ReadAffine<T>(call, 1, axis));
  ASSIGN_OR_RETURN(const Affine<T> bias, ReadAffine<T>(call, 2, axis));
  const int64_t length = Product(input.dims(), axis);
  const T epsilon = call.node().GetFloat("epsilon", 1e-5f);
  const T* xs = call.Read<T>(0);
  T* ys = call.Write<T>(0);
  T* means = call.Write<T>(1);
  T* factors = call.Write<T>(2);
  ParallelFor(Product(input.dims(), 0, axis), 2 * length, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const T* x = xs + row * length;
      const T mean = centered ? MeanOfRow(x, length) : 0;
      const T factor = InverseSpread(x, length, mean, epsilon);
      if (means != nullptr) means[row] = mean;
      if (factors != nullptr) factors[row] = factor;
      VectorizedFor<T>([=, y = ys + row * length, g = scale.data + row * scale.row_stride,
                        b = bias.data + row * bias.row_stride] {
        if (b == nullptr) {
#pragma omp simd
          for (int64_t i = 0; i < length; ++i) y[i] = (x[i] - mean) * factor * g[i];
        } else {
#pragma omp simd
          for (int64_t i = 0; i < length; ++i) y[i] = (x[i] - mean) * factor * g[i] + b[i];
        }
      });
    }
  });
  return absl::OkStatus();
}

absl::Status RunLayerNormalization(Call& call) {
  return WithFloat(call.input(0).dtype(), [&]<typename T>(T) {
    return NormalizeRows<T>(call, call.node().Is("LayerNormalization"));
  });
}

absl::Status CheckLengths(const Call& call, int first_slot, int last_slot, int64_t length) {
  for (int slot = first_slot; slot <= last_slot; ++slot) {
    if (call.input(slot).size() != length) {
      return Invalid("input ", slot, " has ", call.input(slot).size(), " elements, not ", length);
    }
  }
  return absl::OkStatus();
}

// InstanceNormalization is the case of one group a channel.
absl::Status RunGroupNormalization(Call& call) {
  const Node& node = call.node();
  if (call.input(0).rank() < 2) return Invalid("its input must have a batch and channels");
  const AxisSplit split = SplitAround(call.input(0).dims(), 1);
  const int64_t groups = node.GetInt("num_groups", split.extent);
  if (groups <= 0 || split.extent % groups != 0) {
    return Invalid(groups, " groups do not divide ", split.extent, " channels");
  }
  const int64_t members = split.extent / groups;
  // Before opset 21, a whole group shares one scale and one bias.
  const int64_t sharing = node.opset() < 21 && call.input(1).size() == groups ? members : 1;
  RETURN_IF_ERROR(CheckLengths(call, 1, 2, split.extent / sharing));
  WithFloat(call.input(0).dtype(), [&]<typename T>(T) {
    const T epsilon = node.GetFloat("epsilon", 1e-5f);
    const T* x = call.Read<T>(0);
    const T* scale = call.Read<T>(1);
    const T* bias = call.Read<T>(2);
    T* y = call.Write<T>();
    const int64_t length = members * split.inner;
    ParallelFor(split.outer * groups, 2 * length, [&](int64_t begin, int64_t end) {
      for (int64_t group = begin; group < end; ++group) {
        const T mean = MeanOfRow(x + group * length, length);
        const T factor = InverseSpread(x + group * length, length, mean, epsilon);
        for (int64_t plane = group * members; plane < (group + 1) * members; ++plane) {
          const int64_t c = plane % split.extent / sharing;
          ScaleRow(x + plane * split.inner, split.inner, mean, factor * scale[c], bias[c],
                   y + plane * split.inner);
        }
      }
    });
  });
  return absl::OkStatus();
}

// Replaces `mean` and `variance` by the batch's own, and writes the running ones.
template <typename T>
void TakeBatchStatistics(Call& call, const T* x, const AxisSplit& split, std::vector<T>& mean,
                         std::vector<T>& variance) {
  const T momentum = call.node().GetFloat("momentum", 0.9f);
  const auto update = [&](std::vector<T>& statistic, int slot, bool squared) {
    T* running = call.Write<T>(slot);
    for (int64_t c = 0; c < split.extent; ++c) {
      long double total = 0;
      for (int64_t n = 0; n < split.outer; ++n) {
        const T* row = x + (n * split.extent + c) * split.inner;
        total += squared ? MeanSquareOfRow(row, split.inner, mean[c]) : MeanOfRow(row, split.inner);
      }
      const auto current = static_cast<T>(total / static_cast<double>(split.outer));
      if (running != nullptr) running[c] = statistic[c] * momentum + current * (1 - momentum);
      statistic[c] = current;
    }
  };
  update(mean, 1, false);
  update(variance, 2, true);
}

absl::Status RunBatchNormalization(Call& call) {
  const Dims& dims = call.input(0).dims();
  const int rank = call.input(0).rank();
  // Without `spatial`, which left in opset 9, each position has statistics of its own.
  const int last = call.node().GetInt("spatial", 1) != 0 ? 2 : rank;
  const AxisSplit split = rank < 2 ? AxisSplit{Product(dims), 1, 1} : SplitAround(dims, 1, last);
  RETURN_IF_ERROR(CheckLengths(call, 1, 4, split.extent));
  WithFloat(call.input(0).dtype(), [&]<typename T>(T) {
    const auto read = [&](int slot) {
      const T* values = call.Read<T>(slot);
      return std::vector<T>(values, values + split.extent);
    };
    const T* x = call.Read<T>(0);
    const T* bias = call.Read<T>(2);
    std::vector<T> factor = read(1);
    std::vector<T> mean = read(3);
    std::vector<T> variance = read(4);
    if (call.node().GetInt("training_mode", 0) != 0) {
      TakeBatchStatistics(call, x, split, mean, variance);
    }
    const T epsilon = call.node().GetFloat("epsilon", 1e-5f);
    for (int64_t c = 0; c < split.extent; ++c) factor[c] /= std::sqrt(variance[c] + epsilon);
    T* y = call.Write<T>();
    ParallelFor(split.outer * split.extent, split.inner, [&](int64_t begin, int64_t end) {
      for (int64_t plane = begin; plane < end; ++plane) {
        const int64_t c = plane % split.extent;
        ScaleRow(x + plane * split.inner, split.inner, mean[c], factor[c], bias[c],
                 y + plane * split.inner);
      }
    });
  });
  return absl::OkStatus();
}

Prepared PrepareBatchNormalization(const Node& node, const Shapes& /*shapes*/) {
  const int written = node.GetInt("training_mode", 0) != 0 ? 3 : 1;
  for (int slot = written; slot < node.num_outputs(); ++slot) {
    if (node.output(slot) == nullptr) continue;
    return Unsupported(
        "BatchNormalization gives statistics only with training_mode, from opset 14");
  }
  return nullptr;
}

// ONNX's function body takes the variance as E(x^2) - E(x)^2, which cancels.
absl::Status RunMeanVarianceNormalization(Call& call) {
  const Node& node = call.node();
  const Dims& dims = call.input(0).dims();
  Dims given(node.GetInts("axes").begin(), node.GetInts("axes").end());
  // Before opset 9, two flags stood for the axes.
  if (given.empty())
    given = node.GetInt("across_channels", 0) != 0 ? Dims{0, 1, 2, 3} : Dims{0, 2, 3};
  const bool scales = node.GetInt("normalize_variance", 1) != 0;
  std::vector<bool> reduced(dims.size());
  for (const int64_t raw : given) {
    if (raw >= std::ssize(dims)) continue;  // So the default suits every rank.
    ASSIGN_OR_RETURN(const int axis, NormalizeAxis(raw, std::ssize(dims)));
    reduced[axis] = true;
  }
  Dims order(dims.size());
  std::iota(order.begin(), order.end(), 0);
  const int64_t kept = std::stable_partition(order.begin(), order.end(),
                                             [&](int64_t axis) { return !reduced[axis]; }) -
                       order.begin();
  const Dims moved = Permuted(dims, order);
  const int64_t length = Product(moved, kept);
  double* rows = call.Scratch<double>(moved);
  CopyTransposed(sizeof(double), dims, order, call.Read<double>(0), rows);
  ParallelFor(Product(moved, 0, kept), 4 * length, [&](int64_t begin, int64_t end) {
    for (double* row = rows + begin * length; row < rows + end * length; row += length) {
      const double mean = MeanOfRow(row, length);
      const long double spread = scales ? std::sqrt(MeanSquareOfRow(row, length, mean)) + 1e-9 : 1;
      ScaleRow<double>(row, length, mean, static_cast<double>(1 / spread), 0, row);
    }
  });
  CopyStrided(sizeof(double),
              {moved, RowMajorStrides(moved), Permuted(RowMajorStrides(dims), order)}, rows,
              call.Write<double>());
  return absl::OkStatus();
}

absl::Status RunLrn(Call& call) {
  const Node& node = call.node();
  const int64_t size = node.GetInt("size", 0);
  if (call.input(0).rank() < 2 || size < 1) return Invalid("it needs channels and a size");
  const AxisSplit split = SplitAround(call.input(0).dims(), 1);
  WithFloat(call.input(0).dtype(), [&]<typename T>(T) {
    const T alpha = node.GetFloat("alpha", 1e-4f) / static_cast<T>(size);
    const T beta = node.GetFloat("beta", 0.75f);
    const T bias = node.GetFloat("bias", 1);
    const T* x = call.Read<T>(0);
    T* y = call.Write<T>();
    ParallelFor(split.outer * split.extent, 32 * split.inner, [&](int64_t begin, int64_t end) {
      for (int64_t plane = begin; plane < end; ++plane) {
        const int64_t c = plane % split.extent;
        const int64_t below = std::min(c, (size - 1) / 2);
        const int64_t above = std::min(split.extent - 1 - c, size / 2);
        for (int64_t at = plane * split.inner; at < (plane + 1) * split.inner; ++at) {
          double sum = 0;
          for (int64_t d = -below; d <= above; ++d) {
            sum += double{x[at + d * split.inner]} * x[at + d * split.inner];
          }
          y[at] = static_cast<T>(x[at] / std::pow(bias + alpha * sum, beta));
        }
      }
    });
  });
  return absl::OkStatus();
}

constexpr Operator kNormalizationOperators[] = {
    {"BatchNormalization", RunBatchNormalization, kFloats, 5, PrepareBatchNormalization},
    {"GroupNormalization", RunGroupNormalization, kFloats, 3},
    {"InstanceNormalization", RunGroupNormalization, kFloats, 3},
    {"LRN", RunLrn, kFloats},
    {"LayerNormalization", RunLayerNormalization, kFloats, 2},
    {"LogSoftmax", RunSoftmax, kFloats},
    {"LpNormalization", RunLpNormalization, kFloats, 1, PrepareLpNormalization},
    {"MeanVarianceNormalization", RunMeanVarianceNormalization, kFloats},
    {"RMSNormalization", RunLayerNormalization, kFloats, 2},
    {"Softmax", RunSoftmax, kFloats},
};

}  // namespace

Operators NormalizationOperators() { return kNormalizationOperators; }

}  // namespace onnxopt::cpu

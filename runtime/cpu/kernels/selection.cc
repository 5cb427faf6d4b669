// Operators that pick elements by their values.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "ir/ops/reduce.h"
#include "runtime/cpu/parallel.h"
#include "runtime/cpu/ranking.h"
#include "runtime/cpu/registry.h"
#include "runtime/cpu/strided.h"

namespace onnxopt::cpu {
namespace {

// Where line `i` of the outer * inner lines along the axis starts.
int64_t LineStart(const AxisSplit& split, int64_t i) {
  return i / split.inner * split.extent * split.inner + i % split.inner;
}

// The position of the greatest or least element of each line. As in NumPy, a NaN wins either way.
void FindExtremes(Call& call, const AxisSplit& split, bool greatest, bool last, int64_t* found) {
  WithNumber(call.input(0).dtype(), [&]<typename T>(T) {
    const T* x = call.Read<T>(0);
    ParallelFor(split.outer * split.inner, split.extent, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const T* line = x + LineStart(split, i);
        int64_t best = last ? split.extent - 1 : 0;
        T record = line[best * split.inner];
        for (int64_t step = 1; step < split.extent && !std::isnan(record); ++step) {
          const int64_t e = last ? split.extent - 1 - step : step;
          const T value = line[e * split.inner];
          if (greatest ? value <= record : value >= record) continue;
          record = value;
          best = e;
        }
        found[i] = best;
      }
    });
  });
}

absl::Status RunArgExtreme(Call& call) {
  ASSIGN_OR_RETURN(const int axis, ReadAxis(call.node(), call.input(0).rank(), 0));
  const AxisSplit split = SplitAround(call.input(0).dims(), axis);
  if (split.extent == 0) return Invalid("axis ", axis, " has no element to pick");
  FindExtremes(call, split, call.node().Is("ArgMax"),
               call.node().GetInt("select_last_index", 0) != 0, call.Write<int64_t>());
  return absl::OkStatus();
}

absl::Status RunHardmax(Call& call) {
  ASSIGN_OR_RETURN(const AxisSplit split, ReadSoftmax(call.node(), call.input(0).dims()));
  std::vector<int64_t> found(split.outer * split.inner);
  FindExtremes(call, split, true, false, found.data());
  float* result = call.Write<float>();
  std::fill_n(result, call.output().size(), 0.0f);
  for (int64_t i = 0; i < std::ssize(found); ++i) {
    result[LineStart(split, i) + found[i] * split.inner] = 1;
  }
  return absl::OkStatus();
}

// Puts the places of the best first in `order`, which serves line after line. Equal elements keep
// their order, and a NaN is greater than every number.
template <typename T>
void FindBest(const T* line, const AxisSplit& split, const TopK& top, std::vector<int64_t>& order) {
  constexpr int64_t kLeastRanked = 256;
  if constexpr (std::is_same_v<T, float>) {
    if (split.extent >= kLeastRanked) {
      order = Rank(line, split.extent, split.inner, top.k, top.largest);
      return;
    }
  }
  const auto precedes = [&](int64_t i, int64_t j) {
    const T a = line[i * split.inner];
    const T b = line[j * split.inner];
    if (a < b || b < a) return (b < a) == top.largest;
    return std::isnan(a) != std::isnan(b) ? std::isnan(a) == top.largest : i < j;
  };
  order.resize(split.extent);
  std::iota(order.begin(), order.end(), 0);
  std::partial_sort(order.begin(), order.begin() + top.k, order.end(), precedes);
}

absl::Status RunTopK(Call& call) {
  ASSIGN_OR_RETURN(const TopK top, ReadTopK(call.context()));
  const AxisSplit split = SplitAround(call.input(0).dims(), top.axis);
  const AxisSplit kept{split.outer, top.k, split.inner};
  int64_t* indices = call.Write<int64_t>(1);
  WithNumber(call.input(0).dtype(), [&]<typename T>(T) {
    const T* x = call.Read<T>(0);
    T* values = call.Write<T>(0);
    ParallelFor(split.outer * split.inner, 8 * split.extent, [&](int64_t begin, int64_t end) {
      std::vector<int64_t> best;
      for (int64_t i = begin; i < end; ++i) {
        const T* line = x + LineStart(split, i);
        FindBest(line, split, top, best);
        for (int64_t j = 0, at = LineStart(kept, i); j < top.k; ++j, at += split.inner) {
          if (values != nullptr) values[at] = line[best[j] * split.inner];
          if (indices != nullptr) indices[at] = best[j];
        }
      }
    });
  });
  return absl::OkStatus();
}

std::vector<int64_t> TruePositions(Call& call, int slot) {
  const uint8_t* flags = call.ReadBooleans(slot);
  const int64_t size = call.input(slot).size();
  // With room for one more, no branch has to guess the flags.
  std::vector<int64_t> positions(size - std::count(flags, flags + size, 0) + 1);
  int64_t* next = positions.data();
  for (int64_t i = 0; i < size; ++i) {
    *next = i;
    next += flags[i] != 0 ? 1 : 0;
  }
  positions.pop_back();
  return positions;
}

absl::Status RunNonZero(Call& call) {
  const std::vector<int64_t> positions = TruePositions(call, 0);
  const Dims& dims = call.input(0).dims();
  const int64_t count = std::ssize(positions);
  RETURN_IF_ERROR(call.Allocate(0, DType::kInt64, {std::ssize(dims), count}));
  int64_t* result = call.Write<int64_t>();
  for (int64_t i = 0; i < count; ++i) {
    int64_t rest = positions[i];
    for (int64_t axis = std::ssize(dims); axis-- > 1; rest /= dims[axis]) {
      result[axis * count + i] = rest % dims[axis];
    }
    if (!dims.empty()) result[i] = rest;
  }
  return absl::OkStatus();
}

absl::Status RunCompress(Call& call) {
  const Tensor& data = call.input(0);
  const bool flat = call.node().FindAttribute("axis") == nullptr;
  const Dims dims = flat ? Dims{data.size()} : data.dims();
  ASSIGN_OR_RETURN(const int axis, ReadAxis(call.node(), std::ssize(dims), 0));
  std::vector<int64_t> positions = TruePositions(call, 1);
  std::erase_if(positions, [&](int64_t position) { return position >= dims[axis]; });
  Dims kept = dims;
  kept[axis] = std::ssize(positions);
  RETURN_IF_ERROR(call.Allocate(0, data.dtype(), kept));
  CopyIndexed(call.ReadCells(0).Reshaped(dims), axis, positions, call.WriteCells());
  return absl::OkStatus();
}

constexpr Operator kSelectionOperators[] = {
    {"ArgMax", RunArgExtreme, kNumbers},
    {"ArgMin", RunArgExtreme, kNumbers},
    {"Compress", RunCompress, kTensors | kOwnOutputs, 2},
    {"Hardmax", RunHardmax, kFloats},
    {"NonZero", RunNonZero, kNumbers | kBooleans | kOwnOutputs},
    {"TopK", RunTopK, kNumbers},
};

}  // namespace

Operators SelectionOperators() { return kSelectionOperators; }

}  // namespace onnxopt::cpu

// Operators on boxes.
#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <vector>

#include "runtime/cpu/interpolation.h"
#include "runtime/cpu/registry.h"
#include "runtime/cpu/vector_math.h"

namespace onnxopt::cpu {
namespace {

struct Box {
  std::array<float, 2> low;
  std::array<float, 2> high;

  float area() const { return (high[0] - low[0]) * (high[1] - low[1]); }
};

Box ReadBox(const float* data, bool centered) {
  Box box;
  for (int axis = 0; axis < 2; ++axis) {
    const float a = data[axis];
    const float b = data[axis + 2];
    box.low[axis] = centered ? a - b / 2 : std::min(a, b);
    box.high[axis] = centered ? a + b / 2 : std::max(a, b);
  }
  return box;
}

// Whether the intersection over the union exceeds `threshold`.
bool Overlap(const Box& a, const Box& b, float threshold) {
  float common = 1;
  for (int axis = 0; axis < 2; ++axis) {
    const float length = std::min(a.high[axis], b.high[axis]) - std::max(a.low[axis], b.low[axis]);
    if (length <= 0) return false;
    common *= length;
  }
  return common / (a.area() + b.area() - common) > threshold;
}

absl::Status RunNonMaxSuppression(Call& call) {
  const Dims& dims = call.input(1).dims();
  if (dims.size() != 3 || call.input(0).dims() != Dims{dims[0], dims[2], 4}) {
    return Invalid("it needs boxes of [batch, count, 4] and scores of [batch, classes, count]");
  }
  const int64_t count = dims[2];
  const int64_t most = call.Scalar<int64_t>(2, 0);
  const float overlap = call.Scalar<float>(3, 0);
  const bool has_floor = call.has_input(4) && call.input(4).size() > 0;
  const float floor = call.Scalar<float>(4, 0);
  const bool centered = call.node().GetInt("center_point_box", 0) != 0;
  const float* boxes = call.Read<float>(0);
  const float* scores = call.Read<float>(1);

  std::vector<int64_t> selected;
  for (int64_t list = 0; count > 0 && list < dims[0] * dims[1]; ++list, scores += count) {
    const int64_t sample = list / dims[1];
    std::vector<int64_t> heap;
    for (int64_t i = 0; i < count; ++i) {
      if (has_floor ? scores[i] > floor : !std::isnan(scores[i])) heap.push_back(i);
    }
    const auto later = [&](int64_t a, int64_t b) {
      return scores[a] < scores[b] || (scores[a] == scores[b] && a > b);
    };
    std::make_heap(heap.begin(), heap.end(), later);
    std::vector<Box> kept;
    for (; !heap.empty() && std::ssize(kept) < most; heap.pop_back()) {
      std::pop_heap(heap.begin(), heap.end(), later);
      const Box box = ReadBox(boxes + (sample * count + heap.back()) * 4, centered);
      if (std::ranges::any_of(kept, [&](const Box& k) { return Overlap(k, box, overlap); }))
        continue;
      kept.push_back(box);
      selected.insert(selected.end(), {sample, list % dims[1], heap.back()});
    }
  }
  RETURN_IF_ERROR(call.Allocate(0, DType::kInt64, {std::ssize(selected) / 3, 3}));
  std::ranges::copy(selected, call.Write<int64_t>());
  return absl::OkStatus();
}

// The pixels of bin `index` of `bins`, for a region from `low` to `high` on an axis of `size`.
std::pair<int64_t, int64_t> BinRange(float low, float high, int64_t index, int64_t bins,
                                     int64_t size) {
  const float start = std::round(low);
  const float bin = std::max(std::round(high) - start + 1, 1.0f) / static_cast<float>(bins);
  const auto pixel = [&](float at) {
    return std::clamp<int64_t>(static_cast<int64_t>(Bounded(at + start)), 0, size);
  };
  return {pixel(std::floor(static_cast<float>(index) * bin)),
          pixel(std::ceil(static_cast<float>(index + 1) * bin))};
}

absl::Status RunMaxRoiPool(Call& call) {
  const Dims& image = call.input(0).dims();
  const Dims& dims = call.output().dims();
  if (image.size() != 4 || dims.size() != 4 || call.input(1).size() != 5 * dims[0]) {
    return Invalid("it needs images of rank 4, and an index and four corners for each region");
  }
  const float scale = call.node().GetFloat("spatial_scale", 1);
  const double* x = call.Read<double>(0);
  const float* region = call.Read<float>(1);
  double* y = call.Write<double>();
  for (int64_t r = 0; r < dims[0]; ++r, region += 5) {
    const auto owner = static_cast<int64_t>(Bounded(region[0]));
    if (owner < 0 || owner >= image[0]) {
      return Invalid("index ", owner, " is out of range for a batch of ", image[0]);
    }
    for (int64_t i = 0; i < Product(dims, 1); ++i, ++y) {
      const double* plane = x + (owner * image[1] + i / (dims[2] * dims[3])) * image[2] * image[3];
      const auto [top, bottom] =
          BinRange(region[2] * scale, region[4] * scale, i / dims[3] % dims[2], dims[2], image[2]);
      const auto [left, right] =
          BinRange(region[1] * scale, region[3] * scale, i % dims[3], dims[3], image[3]);
      *y = top < bottom && left < right ? -std::numeric_limits<double>::infinity() : 0;
      for (int64_t row = top; row < bottom; ++row) {
        for (int64_t at = left; at < right; ++at)
          *y = Larger<double>(*y, plane[row * image[3] + at]);
      }
    }
  }
  return absl::OkStatus();
}

constexpr Operator kDetectionOperators[] = {
    {"MaxRoiPool", RunMaxRoiPool, kFloats, 2},
    {"NonMaxSuppression", RunNonMaxSuppression, kFloats | kOwnOutputs, 2},
};

}  // namespace

Operators DetectionOperators() { return kDetectionOperators; }

}  // namespace onnxopt::cpu

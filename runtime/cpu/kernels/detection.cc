// Operators on boxes.
#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <vector>

#include "runtime/cpu/interpolation.h"
#include "runtime/cpu/parallel.h"
#include "runtime/cpu/ranking.h"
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

// Boxes with each coordinate in a row of its own, so that many are compared at once.
class BoxList {
 public:
  int64_t size() const { return size_; }

  void Add(const Box& box) {
    if (size_ % kWidth == 0) blocks_.emplace_back();
    for (int axis = 0; axis < 2; ++axis) {
      blocks_.back().low[axis][size_ % kWidth] = box.low[axis];
      blocks_.back().high[axis][size_ % kWidth] = box.high[axis];
    }
    ++size_;
  }

  // Whether the intersection over the union exceeds `threshold` for any. Spare places are empty.
  bool Overlaps(const Box& box, float threshold) const {
    int found = 0;
    Vectorized([&] {
      const float area = box.area();
      for (auto block = blocks_.begin(); block != blocks_.end() && found == 0; ++block) {
        const auto& [low, high] = *block;
        int any = 0;
#pragma omp simd reduction(| : any)
        for (int i = 0; i < kWidth; ++i) {
          const auto length = [&](int axis) {
            return Select(box.high[axis] < high[axis][i], box.high[axis], high[axis][i]) -
                   Select(low[axis][i] < box.low[axis], box.low[axis], low[axis][i]);
          };
          const float common = length(0) * length(1);
          const float own = (high[0][i] - low[0][i]) * (high[1][i] - low[1][i]);
          any |= static_cast<int>(length(0) > 0) & static_cast<int>(length(1) > 0) &
                 static_cast<int>(common / (own + area - common) > threshold);
        }
        found = any;
      }
    });
    return found != 0;
  }

 private:
  static constexpr int kWidth = 32;
  struct Block {
    float low[2][kWidth] = {};
    float high[2][kWidth] = {};
  };

  std::vector<Block> blocks_;
  int64_t size_ = 0;
};

// The boxes that are kept, by the strips of the plane that they touch. Detectors move each class's
// boxes to a region of their own, so a box meets few of the others.
class KeptBoxes {
 public:
  explicit KeptBoxes(absl::Span<const Box> candidates) {
    constexpr double kMostStrips = 1024;
    double end = -std::numeric_limits<double>::infinity();
    double lengths = 0;
    for (const Box& box : candidates) {
      start_ = std::min<double>(start_, box.low[0]);
      end = std::max<double>(end, box.high[0]);
      lengths += std::abs(box.high[0] - box.low[0]);
    }
    const auto count = static_cast<double>(candidates.size());
    const double strips =
        std::min({(end - start_) * count / (2 * lengths), count / 64, kMostStrips});
    if (!(strips >= 2) || !std::isfinite(end - start_)) return;
    strips_.resize(static_cast<size_t>(strips));
    scale_ = static_cast<double>(strips_.size()) / (end - start_);
  }

  int64_t size() const { return all_.size(); }

  void Add(const Box& box) {
    all_.Add(box);
    for (BoxList& strip : StripsOf(box)) strip.Add(box);
  }

  bool Overlaps(const Box& box, float threshold) {
    const absl::Span<BoxList> strips = StripsOf(box);
    int64_t near = 0;
    for (const BoxList& strip : strips) near += strip.size();
    if (strips_.empty() || near >= size()) return all_.Overlaps(box, threshold);
    return std::ranges::any_of(strips,
                               [&](const BoxList& it) { return it.Overlaps(box, threshold); });
  }

 private:
  absl::Span<BoxList> StripsOf(const Box& box) {
    if (strips_.empty() || !(box.low[0] < box.high[0])) return {};
    const auto strip = [&](float at) {
      return std::min(static_cast<size_t>((at - start_) * scale_), strips_.size() - 1);
    };
    return absl::MakeSpan(&strips_[strip(box.low[0])], &strips_[strip(box.high[0])] + 1);
  }

  BoxList all_;
  std::vector<BoxList> strips_;
  double start_ = std::numeric_limits<double>::infinity();
  double scale_ = 0;
};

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
    std::vector<int64_t> places;
    std::vector<float> merits;
    std::vector<Box> candidates;
    for (int64_t i = 0; i < count; ++i) {
      if (!(has_floor ? scores[i] > floor : !std::isnan(scores[i]))) continue;
      places.push_back(i);
      merits.push_back(scores[i]);
      candidates.push_back(ReadBox(boxes + (sample * count + i) * 4, centered));
    }
    KeptBoxes kept(candidates);
    const int64_t total = std::ssize(merits);
    std::vector<int64_t> order;
    for (int64_t next = 0; next < total && kept.size() < most; ++next) {
      // Where few are wanted, most need never be sorted.
      if (next == std::ssize(order)) {
        const int64_t wanted = std::min(4 * std::max(next, std::min(most, total)), total);
        order = Rank(merits.data(), total, 1, wanted, /*greatest=*/true);
      }
      const Box& box = candidates[order[next]];
      if (kept.Overlaps(box, overlap)) continue;
      kept.Add(box);
      selected.insert(selected.end(), {sample, list % dims[1], places[order[next]]});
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

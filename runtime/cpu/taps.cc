#include "runtime/cpu/taps.h"

#include <algorithm>

#include "runtime/cpu/call.h"
#include "runtime/cpu/strided.h"
#include "runtime/cpu/vector_math.h"

namespace onnxopt::cpu {
namespace {

// The i in [0, count) for which origin + i * step is in [0, size), as a half-open range.
std::pair<int64_t, int64_t> Inside(int64_t origin, int64_t step, int64_t count, int64_t size) {
  const int64_t first = origin >= 0 ? 0 : (-origin - 1) / step + 1;
  const int64_t last = origin >= size ? 0 : (size - origin - 1) / step + 1;
  return {first, std::min(last, count)};
}

}  // namespace

Taps::Taps(const Window& shape, bool transposed) {
  const Dims& image = transposed ? shape.output : shape.input;
  const Dims& grid = transposed ? shape.input : shape.output;
  pixels = Product(image);
  windows = Product(grid);
  taps = Product(shape.kernel);
  step = shape.rank() > 0 ? shape.strides.back() : 1;
  if (pixels == 0 || windows == 0) return;

  // Each axis in turn refines the runs of the axes before it. Only the last makes runs longer than
  // one.
  runs = {{0, 0, 0, 1}};
  for (int axis = 0; axis < shape.rank(); ++axis) {
    std::vector<TapRun> refined;
    const int64_t stride = shape.strides[axis];
    for (const TapRun& outer : runs) {
      for (int64_t tap = 0; tap < shape.kernel[axis]; ++tap) {
        const int64_t origin = tap * shape.dilations[axis] - shape.pads_begin[axis];
        const auto [first, last] = Inside(origin, stride, grid[axis], image[axis]);
        const int64_t count = axis + 1 == shape.rank() ? last - first : 1;
        for (int64_t i = first; i < last; i += count) {
          refined.push_back({outer.tap * shape.kernel[axis] + tap, outer.window * grid[axis] + i,
                             outer.pixel * image[axis] + origin + i * stride, count});
        }
      }
    }
    runs = std::move(refined);
  }
}

template <typename T>
void ImageToColumns(const Taps& taps, const T* image, T* columns) {
  std::fill_n(columns, taps.taps * taps.windows, T{0});
  for (const TapRun& run : taps.runs) {
    CopyRun(sizeof(T), image + run.pixel, taps.step, columns + run.tap * taps.windows + run.window,
            1, run.count);
  }
}

template <typename T>
void AddColumnsToImage(const Taps& taps, const T* columns, T* image) {
  for (const TapRun& run : taps.runs) {
    const T* from = columns + run.tap * taps.windows + run.window;
    T* to = image + run.pixel;
    for (int64_t i = 0; i < run.count; ++i) to[i * taps.step] = Plus(to[i * taps.step], from[i]);
  }
}

template void ImageToColumns(const Taps&, const float*, float*);
template void ImageToColumns(const Taps&, const double*, double*);
template void AddColumnsToImage(const Taps&, const float*, float*);
template void AddColumnsToImage(const Taps&, const double*, double*);
template void AddColumnsToImage(const Taps&, const int64_t*, int64_t*);
template void AddColumnsToImage(const Taps&, const uint64_t*, uint64_t*);

}  // namespace onnxopt::cpu

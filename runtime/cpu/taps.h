// A sliding window as a list of runs, which serves pooling and convolutions of any rank.
#ifndef ONNXOPT_RUNTIME_CPU_TAPS_H_
#define ONNXOPT_RUNTIME_CPU_TAPS_H_

#include <cstdint>
#include <vector>

#include "ir/ops/window.h"

namespace onnxopt::cpu {

// `count` neighbouring windows, whose tap number `tap` falls inside the image.
struct TapRun {
  int64_t tap;
  int64_t window;  // The first of them, in the grid of windows.
  int64_t pixel;   // Where its tap falls. The next one's is Taps::step further.
  int64_t count;
};

// Every pair of a window and a tap that does not fall on padding, for one channel. A window's taps
// come in order.
struct Taps {
  // In a transposed convolution, the output is the image and the input is the grid.
  explicit Taps(const Window& shape, bool transposed = false);

  int64_t pixels;
  int64_t windows;
  int64_t taps;
  int64_t step;
  std::vector<TapRun> runs;
};

// columns[tap, window] = image[pixel], and zero on padding.
template <typename T>
void ImageToColumns(const Taps& taps, const T* image, T* columns);
// image[pixel] += columns[tap, window].
template <typename T>
void AddColumnsToImage(const Taps& taps, const T* columns, T* image);

}  // namespace onnxopt::cpu

#endif  // ONNXOPT_RUNTIME_CPU_TAPS_H_

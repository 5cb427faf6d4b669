// Every matrix product and convolution as one problem: out[row, column] is the sum over the depth
// of a[row, depth] b[column, depth].
//
// The depth has several axes: a convolution's taps and its channels, in the order that the host
// chose. The last one is padded to whole chunks of 16 bytes. An operand's row is an image and an
// output position on each axis; position o and tap t meet element o stride + t dilation - pad of
// that axis, which is zero outside its extent. A plain matrix has one position and no padding.
#ifndef ONNXOPT_RUNTIME_HIP_PRODUCTS_PROBLEM_HIP_
#define ONNXOPT_RUNTIME_HIP_PRODUCTS_PROBLEM_HIP_

#include "runtime/hip/products/epilogue.hip"

namespace onnxopt::hip {

constexpr int kChunkBytes = 16;
constexpr int kStepChunks = 8;  // The depth that a block takes in at a time.
constexpr int kStepBytes = kStepChunks * kChunkBytes;
constexpr int kSumsPadding = 8;  // Of each row of a tile's sums, where copies are asynchronous.

constexpr int kMinDepthAxes = 3;
constexpr int kMaxDepthAxes = 6;
constexpr int kMaxBatchAxes = 6;
constexpr int kMaxSegments = 3;
constexpr int kMaxSplits = 8;

struct OperandAxis {
  SmallDivisor positions;
  int stride = 1;
  int dilation = 1;
  int pad = 0;
  int extent = 1;
  Index step = 0;  // In elements.
};

// Those of an operand of 8-bit integers. Its lines are its rows, counted through its batch.
struct ZeroPoints {
  const void* data = nullptr;  // Line i has the one at i % count.
  Divisor count = {1, 0, 0};
  Divisor depth = {1, 0, 0};  // The elements of a line.
  Index first_line = 0;
};

// A right operand of a few bits an element. See QuantizedMatrix in onnxopt/quantized.h.
struct PackedWeights {
  enum Kind : int { kDefaultZero, kPackedZeros, kRealZeros, kCodes };
  struct Table {
    const void* data = nullptr;
    Index row_step = 0;
    Index column_step = 0;

#ifdef ONNXOPT_DEVICE_CODE
    ONNXOPT_DEVICE Index At(Index i, int j) const { return i * row_step + j * column_step; }
#endif
  };

  Table levels;
  Table scales;
  Table zeros;
  const int* groups = nullptr;
  const float* codes = nullptr;
  Divisor block = {};
  Index skew = 0;
  SmallDivisor run_block;  // The block again, for a depth without the skew.
  SmallDivisor column_block;
  int sign = 0;
  int default_zero = 0;
  int first_column = 0;
};

struct ProductOperand {
  const void* data = nullptr;
  Index image_step = 0;
  OperandAxis axes[kMaxDepthAxes];
  ZeroPoints zeros;
  int grain = 0;  // Set for each launch: the last axis is made of aligned runs of so many bytes.
};

// Where one of a batch of problems starts, in elements.
struct BatchOffsets {
  Index a = 0;
  Index b = 0;
  Index out = 0;
  Index bias = 0;
  Index residual = 0;
};

struct BatchAxis {
  SmallDivisor size;
  BatchOffsets steps;
};

// The columns from `begin` up to the next segment's go to one tensor.
struct Segment {
  Plane out;
  int begin = 0x7fffffff;
};

// How the blocks that split a tile's depth add up their sums.
enum class Gathering : int {
  kNone,
  kCluster,   // They read each other's shared memory.
  kSpill,     // They write to `partials`, and stop;
  kFromSpill  // a second launch then reads that, and multiplies nothing.
};

struct ProductParams {
  int rows = 0;
  int columns = 0;
  int chunks = 0;                    // The depth.
  int run = 0;                       // The last axis of the depth without its padding, in elements.
  SmallDivisor taps[kMaxDepthAxes];  // The last is in chunks.
  SmallDivisor pixels;               // The rows of one image in the planes.
  int batch_rank = 0;
  bool vector_stores = false;  // Whole aligned chunks of every plane.
  bool even_rows = false;      // Those of the result are evenly spaced, from one image to the next.

  // Set for each launch.
  SmallDivisor column_tiles;
  SmallDivisor row_tiles;
  int steps_per_split = 0;
  Gathering gathering = Gathering::kNone;
  void* partials = nullptr;
  bool prefetches = false;  // The weights are few enough to wait in the cache.
  bool plain_rows = false;  // Each row of `a` is one run of elements: one tap, and no padding.

  Epilogue epilogue;
  Segment segments[kMaxSegments];
  ProductOperand a;
  ProductOperand b;
  BatchAxis batch[kMaxBatchAxes];  // Innermost first.
  PackedWeights packed;
};

#ifdef ONNXOPT_DEVICE_CODE

ONNXOPT_DEVICE BatchOffsets OffsetsOf(const ProductParams& p, int batch) {
  BatchOffsets at;
#pragma unroll 1
  for (int i = 0; i < p.batch_rank; ++i) {
    const Index index = Peel(batch, p.batch[i].size);
    const BatchOffsets& steps = p.batch[i].steps;
    at.a += index * steps.a;
    at.b += index * steps.b;
    at.out += index * steps.out;
    at.bias += index * steps.bias;
    at.residual += index * steps.residual;
  }
  return at;
}

ONNXOPT_DEVICE const Segment& SegmentOf(const ProductParams& p, int column) {
  return p.segments[int(column >= p.segments[1].begin) + int(column >= p.segments[2].begin)];
}

// Applies the epilogue to one sum and stores it, whatever the planes' layouts.
template <typename T>
ONNXOPT_DEVICE void FinishElement(const ProductParams& p, const BatchOffsets& at, int row,
                                  int column, Wide<T> sum) {
  int image = row;
  const int pixel = Peel(image, p.pixels);
  const auto place = [&](const Plane& plane, int in_column) {
    return image * plane.image + pixel * plane.row + in_column * plane.column;
  };
  const Epilogue& e = p.epilogue;
  const Loaded<T, 1> residual = LoadFrom<T, 1>(e.residual, at.residual + place(e.residual, column));
  Wide<T> sums[1] = {sum};
  ApplyEpilogue(e, LoadFrom<T, 1>(e.bias, at.bias + place(e.bias, column)), &residual, sums);
  const Segment& segment = SegmentOf(p, column);
  static_cast<T*>(segment.out.data)[at.out + place(segment.out, column - segment.begin)] =
      Narrow<T>(sums[0]);
}

// The epilogue in place, after a library has stored plain sums. It needs vector stores, and one
// segment and no batch.
template <typename T>
ONNXOPT_DEVICE void FinishProduct(const ProductParams& p) {
  constexpr int kWidth = kChunkBytes / sizeof(T);
  const Epilogue& e = p.epilogue;
  const Plane& out = p.segments[0].out;
  ONNXOPT_FOR_EACH(i, Index(p.rows) * p.column_tiles.value) {
    int row = int(i);
    const int column = Peel(row, p.column_tiles) * kWidth;
    T* place = static_cast<T*>(out.data) + row * out.row + column;
    Vec<Wide<T>, kWidth> sums = LoadWide<kWidth>(place);
    const Loaded<T, kWidth> residual =
        LoadFrom<T, kWidth>(e.residual, row * e.residual.row + column);
    ApplyEpilogue(e, LoadFrom<T, kWidth>(e.bias, column), &residual, sums.at);
    StoreSums<kWidth>(place, sums.at);
  }
}

#endif  // ONNXOPT_DEVICE_CODE

}  // namespace onnxopt::hip

#endif  // ONNXOPT_RUNTIME_HIP_PRODUCTS_PROBLEM_HIP_

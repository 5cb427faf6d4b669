// Convolutions of one or two axes in which each output channel reads a few input channels.
#include "runtime/hip/products/copies.hip"
#include "runtime/hip/products/epilogue.hip"

namespace onnxopt::hip {

struct DepthwiseParams {
  struct Axis {
    SmallDivisor strips;
    int outputs = 1;
    int extent = 1;
    int stride = 1;
    int dilation = 1;
    int pad = 0;
    Index step = 0;  // From one tap to the next in the input.
  };

  Plane in;
  Plane out;
  const void* weights = nullptr;  // [taps, channels of a group, channels]
  Epilogue epilogue;
  Axis y;
  Axis x;
  SmallDivisor vectors;     // Of the channels that one thread takes.
  SmallDivisor multiplier;  // The output channels of a group.
  int count = 0;            // Of threads.
};

#ifdef ONNXOPT_DEVICE_CODE

template <int kRows, int kColumns, int kGroupChannels, int kStrideAcross>
struct Filter {
  static constexpr int kHeight = kRows;
  static constexpr int kWidth = kColumns;
  static constexpr int kGroup = kGroupChannels;
  static constexpr int kStride = kStrideAcross;
};

// A thread takes V channels of a strip of neighbouring pixels, which share most of their inputs.
// With more than one channel, every plane is channels-last.
template <typename T, typename F, int V, int kStrip>
ONNXOPT_DEVICE void Depthwise(const DepthwiseParams& p) {
  // A burst of loads is issued before any is used, so that their latencies overlap.
  constexpr int kAcross = kStrip > 1 || F::kWidth <= 9 ? F::kWidth : 1;
  constexpr int kSpan = (kStrip - 1) * F::kStride + kAcross;
  constexpr bool kOneBurst =
      kAcross == F::kWidth && F::kHeight * (kSpan + kAcross * F::kGroup) <= 56;
  constexpr int kDown = kOneBurst ? F::kHeight : 1;
  // Without strips there is little work, and the time is that of one thread's bursts.
  [[maybe_unused]] constexpr int kUnrolled =
      V > 1 && kStrip == 1 && F::kHeight * F::kWidth * F::kGroup <= 49 ? F::kHeight : 1;
  constexpr int kReads = V == 1 ? F::kGroup : 1;  // A vector has whole groups.
  int image = Least(int(blockIdx.x * blockDim.x + threadIdx.x), p.count - 1);
  const bool channels_last = V > 1 || p.out.column == 1;
  int channel = channels_last ? Peel(image, p.vectors) * V : 0;
  const int x = Peel(image, p.x.strips) * kStrip;
  const int y = Peel(image, p.y.strips);
  if (!channels_last) channel = Peel(image, p.vectors);
  int source = channel;
  if constexpr (V == 1) Peel(source, p.multiplier);

  Loaded<T, V> weights[kDown * kAcross * F::kGroup];
  const auto load_weights = [&](int first_tap) {
    const T* from = static_cast<const T*>(p.weights) + channel;
#pragma unroll
    for (int i = 0; i < kDown * kAcross * F::kGroup; ++i)
      weights[i].Load(from + (first_tap * F::kGroup + i) * p.vectors.value * V);
  };
  if constexpr (kOneBurst) {
    load_weights(0);
  } else if (image == 0 && y == 0) {
#pragma unroll 1
    for (int i = x / kStrip; i < F::kHeight * F::kWidth * F::kGroup; i += p.x.strips.value)
      PrefetchToL2(static_cast<const T*>(p.weights) + channel + i * p.vectors.value * V);
  }
  AwaitEarlierKernels();
  if (int(blockIdx.x * blockDim.x + threadIdx.x) >= p.count) return;

  const Loaded<T, V> bias = LoadFrom<T, V>(p.epilogue.bias, channel);
  const int top = y * p.y.stride - p.y.pad;
  const int left = x * p.x.stride - p.x.pad;
  const T* in = static_cast<const T*>(p.in.data) + image * p.in.image +
                source * kReads * p.in.column + (Index(top) * p.x.extent + left) * p.in.row;
  Wide<T> sums[kStrip * V] = {};
#pragma unroll kUnrolled
  for (int first = 0; first < F::kHeight * F::kWidth; first += kDown * kAcross) {
    Loaded<T, V> values[kDown][kSpan][kReads];
#pragma unroll
    for (int i = 0; i < kDown * kSpan; ++i) {
      const int down = first / F::kWidth + i / kSpan;
      const int across = (kAcross == 1 ? first % F::kWidth : 0) + i % kSpan;
      const bool inside = (U32(top + down * p.y.dilation) < U32(p.y.extent)) &
                          (U32(left + across * (kStrip > 1 ? 1 : p.x.dilation)) < U32(p.x.extent));
#pragma unroll
      for (int j = 0; j < kReads; ++j) {
        if (inside)
          values[i / kSpan][i % kSpan][j].Load(in + down * p.y.step + across * p.x.step +
                                               j * p.in.column);
      }
    }
    if constexpr (!kOneBurst) load_weights(first);
#pragma unroll
    for (int i = 0; i < kDown * kAcross * F::kGroup; ++i) {
      const int tap = i / F::kGroup;
      const int j = i % F::kGroup;
#pragma unroll
      for (int k = 0; k < kStrip * V; ++k) {
        const Loaded<T, V>(&read)[kReads] =
            values[tap / kAcross][k / V * F::kStride + tap % kAcross];
        const Wide<T> value =
            V == 1 ? read[j % kReads][0] : read[0][(k % V / F::kGroup * F::kGroup + j) % V];
        sums[k] = MultiplyAdd(value, weights[i][k % V], sums[k]);
      }
    }
  }
  const auto place = [&](const Plane& plane, int i) {
    return image * plane.image + (Index(y) * p.x.outputs + x + i) * plane.row +
           channel * plane.column;
  };
  Loaded<T, V> residuals[kStrip];
#pragma unroll
  for (int i = 0; i < kStrip; ++i) {
    if (x + i < p.x.outputs)
      residuals[i] = LoadFrom<T, V>(p.epilogue.residual, place(p.epilogue.residual, i));
  }
  ApplyEpilogue(p.epilogue, bias, residuals, sums);
#pragma unroll
  for (int i = 0; i < kStrip; ++i) {
    if (x + i < p.x.outputs)
      StoreSums<V>(static_cast<T*>(p.out.data) + place(p.out, i), sums + i * V);
  }
}

#endif

}  // namespace onnxopt::hip

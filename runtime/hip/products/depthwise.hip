// Convolutions of one or two axes in which each output channel reads one input channel.
#include "runtime/hip/products/epilogue.hip"

namespace onnxopt::hip {

struct DepthwiseParams {
  struct Axis {
    SmallDivisor outputs;
    int extent = 1;
    int stride = 1;
    int dilation = 1;
    int pad = 0;
    Index step = 0;  // From one tap to the next in the input.
  };

  Plane in;
  Plane out;
  const void* weights = nullptr;  // [taps, channels]
  Epilogue epilogue;
  Axis y;
  Axis x;
  SmallDivisor groups;  // Of the channels that one thread takes.
  SmallDivisor multiplier;
  int count = 0;  // Of threads.
};

#ifdef ONNXOPT_DEVICE_CODE

// A thread takes V channels of one pixel. With more than one, every plane is channels-last.
template <typename T, int V, int kHeight, int kWidth>
ONNXOPT_DEVICE void Depthwise(const DepthwiseParams& p) {
  constexpr int kTaps = kHeight * kWidth;
  constexpr bool kHoldsWeights = kTaps <= 9;
  constexpr int kBurst = kHoldsWeights ? kTaps : kWidth <= 9 ? kWidth : 1;
  int image = Least(int(blockIdx.x * blockDim.x + threadIdx.x), p.count - 1);
  const bool channels_last = V > 1 || p.out.column == 1;
  int channel = channels_last ? Peel(image, p.groups) * V : 0;
  const int x = Peel(image, p.x.outputs);
  const int y = Peel(image, p.y.outputs);
  if (!channels_last) channel = Peel(image, p.groups);
  int source = channel;
  if constexpr (V == 1) Peel(source, p.multiplier);

  const auto load_weights = [&](int tap) {
    Loaded<T, V> loaded;
    loaded.Load(static_cast<const T*>(p.weights) + Index(tap) * p.groups.value * V + channel);
    return loaded;
  };
  Loaded<T, V> weights[kBurst];
  if constexpr (kHoldsWeights) {
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) weights[tap] = load_weights(tap);
  }
  AwaitEarlierKernels();
  if (int(blockIdx.x * blockDim.x + threadIdx.x) >= p.count) return;

  const auto place = [&](const Plane& plane) {
    return image * plane.image + (Index(y) * p.x.outputs.value + x) * plane.row +
           channel * plane.column;
  };
  const Loaded<T, V> bias = LoadFrom<T, V>(p.epilogue.bias, channel);
  const Loaded<T, V> residual = LoadFrom<T, V>(p.epilogue.residual, place(p.epilogue.residual));
  const T* in = static_cast<const T*>(p.in.data) + image * p.in.image + source * p.in.column;
  Wide<T> sums[V] = {};
  // A burst of loads is issued before any is used, so that their latencies overlap.
  const int top = y * p.y.stride - p.y.pad;
  const int left = x * p.x.stride - p.x.pad;
  in += (Index(top) * p.x.extent + left) * p.in.row;
#pragma unroll 1
  for (int first = 0; first < kTaps; first += kBurst) {
    Loaded<T, V> values[kBurst];
#pragma unroll
    for (int i = 0; i < kBurst; ++i) {
      const int down = (first + i) / kWidth;
      const int across = (first + i) % kWidth;
      const T* from = in + down * p.y.step + across * p.x.step;
      if ((U32(top + down * p.y.dilation) < U32(p.y.extent)) &
          (U32(left + across * p.x.dilation) < U32(p.x.extent))) {
        values[i].Load(from);
      }
      if constexpr (!kHoldsWeights) weights[i] = load_weights(first + i);
    }
#pragma unroll
    for (int i = 0; i < kBurst * V; ++i)
      sums[i % V] = MultiplyAdd(values[i / V][i % V], weights[i / V][i % V], sums[i % V]);
  }
  ApplyEpilogue(p.epilogue, bias, residual, sums);
  StoreSums<V>(static_cast<T*>(p.out.data) + place(p.out), sums);
}

#endif

}  // namespace onnxopt::hip

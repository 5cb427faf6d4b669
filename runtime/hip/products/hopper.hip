// Products on Hopper. Its copy engine brings whole tiles, unfolding a convolution's input on the
// way, and its tensor cores read them from shared memory. One thread starts the copies, so a step
// costs the others a dozen instructions: that, more than bandwidth, decides small products.
#ifndef ONNXOPT_RUNTIME_HIP_PRODUCTS_HOPPER_HIP_
#define ONNXOPT_RUNTIME_HIP_PRODUCTS_HOPPER_HIP_

#include "runtime/hip/products/cores.hip"
#include "runtime/hip/products/tile_writer.hip"
#include "runtime/hip/products/warp_groups.hip"

namespace onnxopt::hip {

struct MappedParams {
  TensorMap a;
  TensorMap b;
  int stages;
  bool shuffles;  // The weights' columns: see persistent.hip.
  bool unfolds;   // `a` is an image, not a matrix.
  int tap_depth;  // Of the weights. A tap's last step may reach beyond it, where `a` has zeros.
  ProductParams product;
};

constexpr int kMaxStages = 16;

#if defined(ONNXOPT_DEVICE_CODE) && defined(ONNXOPT_COPY_ENGINE)

// Four warps take 64 rows.
template <typename T, int kRows, int kColumns, int kThreads>
class GroupCore : public CoreBase<T, kRows, kColumns, kThreads, kSame<T, float>> {
  static_assert(kThreads == 2 * kRows);

 public:
  ONNXOPT_DEVICE void Start(U32 a, U32 b) {
    BeginGroupProducts();
#pragma unroll
    for (int chunk = 0; chunk < kStepChunks; chunk += 2) {
      GroupMultiply<T, kColumns / 2>(sums_, MatrixDescriptor(a, chunk), MatrixDescriptor(b, chunk));
    }
    EndGroupProducts();
  }

  ONNXOPT_DEVICE void PinSums() { Pin(sums_); }

  ONNXOPT_DEVICE void Spill(float* to) const {
#pragma unroll
    for (int j = 0; j < kColumns / kFragment; ++j) {
      const float* d = sums_ + 8 * j;
      SpillFragment<Mma<T>, kColumns>(to, threadIdx.x / kLanes * kFragment, j * kFragment,
                                      {{{d[0], d[1], d[4], d[5]}, {d[2], d[3], d[6], d[7]}}});
    }
  }

 private:
  float sums_[kColumns / 2] = {};
};

// The stages in shared memory, and a place in their ring.
template <typename Core>
struct Ring {
  static constexpr int kLeftBytes = Core::kRows * kStepBytes;
  static constexpr int kStageBytes = kLeftBytes + Core::kColumns * kStepBytes;

  ONNXOPT_DEVICE U32 left() const { return start + stage * kStageBytes; }
  ONNXOPT_DEVICE U32 right() const { return left() + kLeftBytes; }
  ONNXOPT_DEVICE void Advance() {
    if (++stage == stages) {
      stage = 0;
      parity ^= 1;
    }
  }

  ONNXOPT_DEVICE void Advance(int steps) {
    stage += steps;
    parity ^= stage / stages & 1;
    stage %= stages;
  }

  U32 start;
  int stages;
  Barrier* filled;
  Barrier* emptied;
  int stage = 0;
  U32 parity = 0;
};

// Goes through the steps of the depth, for the tile whose first row is `top`.
template <typename T>
class TapWalk {
  static constexpr int kDepth = kStepBytes / sizeof(T);

 public:
  ONNXOPT_DEVICE TapWalk(const ProductParams& p, int top, int step) : top_(top), image_(top) {
    const OperandAxis& down = p.a.axes[0];
    const OperandAxis& across = p.a.axes[1];
    x_ = Peel(image_, across.positions) * across.stride - across.pad;
    y_ = Peel(image_, down.positions) * down.stride - down.pad;
    tap_ = step * kStepChunks;
    channel_ = Peel(tap_, p.taps[2]) / kStepChunks * kDepth;
    int row = tap_;
    dx_ = Peel(row, p.taps[1]) * across.dilation;
    dy_ = row * down.dilation;
  }

  ONNXOPT_DEVICE int depth(const MappedParams& params) const {
    return tap_ * params.tap_depth + channel_;
  }

  ONNXOPT_DEVICE void CopyLeft(const MappedParams& params, U32 to, Barrier& filled) const {
    if (!params.unfolds) return CopyTile(to, params.a, channel_, top_, filled);
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes "
        "[%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};" ::"r"(to),
        "l"(&params.a), "r"(filled.address()), "r"(channel_), "r"(x_), "r"(y_), "r"(image_),
        "h"(U16(dx_)), "h"(U16(dy_))
        : "memory");
  }

  ONNXOPT_DEVICE void Advance(const ProductParams& p) {
    if ((channel_ += kDepth) < p.run) return;
    channel_ = 0;
    ++tap_;
    if ((dx_ += p.a.axes[1].dilation) < p.taps[1].value * p.a.axes[1].dilation) return;
    dx_ = 0;
    dy_ += p.a.axes[0].dilation;
  }

 private:
  int top_, image_, x_, y_, tap_, channel_, dx_, dy_;
};

// Run by one thread.
template <typename Core>
ONNXOPT_DEVICE void CopyTiles(const MappedParams& params, const TilePlace<Core>& place,
                              Ring<Core> ring) {
  const ProductParams& p = params.product;
  using Walk = TapWalk<typename Core::Element>;
  const auto copy_right = [&](const Walk& taps, const Ring<Core>& at) {
    at.filled[at.stage].Announce(at.kStageBytes);
    CopyTile(at.right(), params.b, taps.depth(params), place.left, at.filled[at.stage]);
  };

  // The weights are on their way while the kernel before this one still runs.
  asm volatile("prefetch.tensormap [%0];" ::"l"(&params.a));
  Walk taps(p, place.top, place.first_step);
  Walk ahead = taps;
  Ring<Core> early = ring;
#pragma unroll 1
  for (int step = 0; step < Least(place.steps, ring.stages); ++step, early.Advance()) {
    copy_right(ahead, early);
    ahead.Advance(p);
  }
#pragma unroll 1
  for (int step = ring.stages; step < place.steps && p.prefetches && place.top == 0; ++step) {
    asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&params.b),
                 "r"(ahead.depth(params)), "r"(place.left));
    ahead.Advance(p);
  }

  AwaitEarlierKernels();
#pragma unroll 1
  for (int step = 0; step < place.steps; ++step, ring.Advance(), taps.Advance(p)) {
    if (step >= ring.stages) {
      ring.emptied[ring.stage].Await(ring.parity ^ 1);
      copy_right(taps, ring);
    }
    taps.CopyLeft(params, ring.left(), ring.filled[ring.stage]);
  }
}

// The block has one warp more than the core, which starts the copies and then ends.
template <typename Core>
ONNXOPT_DEVICE void MultiplyMapped(const MappedParams& params) {
  constexpr int kWarps = Core::kThreads / kLanes;
  __shared__ Barrier filled[kMaxStages];
  __shared__ Barrier emptied[kMaxStages];
  if (threadIdx.x < kMaxStages) {
    filled[threadIdx.x].Init(1);
    emptied[threadIdx.x].Init(kWarps);
    PublishShared();
  }
  const ProductParams& p = params.product;
  U8* const shared = SwizzledShared();
  Ring<Core> ring = {SharedAddress(shared), params.stages, filled, emptied};
  const TilePlace<Core> place(p);
  // The shuffle tells the compiler that a warp agrees on it.
  const int warp = __shfl_sync(0xffffffffu, threadIdx.x / kLanes, 0);
  __syncthreads();
  if (warp == kWarps) {
    if (IsElected()) CopyTiles(params, place, ring);
    return;
  }

  TileWriter<Core> writer(p, place);
  AwaitEarlierKernels();
  writer.Prefetch();
  Core core;
  core.PinSums();
  int last_stage = 0;
#pragma unroll 1
  for (int step = 0; step < place.steps; ++step, ring.Advance()) {
    filled[ring.stage].Await(ring.parity);
    core.Start(ring.left() + warp / 4 * 64 * kStepBytes, ring.right());
    AwaitGroupProducts<1>();
    if (step > 0 && threadIdx.x % kLanes == 0) emptied[last_stage].Arrive();
    last_stage = ring.stage;
  }
  AwaitGroupProducts<0>();
  core.PinSums();
  FinishTile(p, core, writer, shared);
}

#endif

}  // namespace onnxopt::hip

#endif  // ONNXOPT_RUNTIME_HIP_PRODUCTS_HOPPER_HIP_

// The portable kernel behind matrix products and convolutions (an implicit GEMM).
//
// A block computes one tile of the result. Its loaders keep kStages - 1 steps of the depth on their
// way into shared memory while its core multiplies another.
#include "runtime/hip/products/cores.hip"
#include "runtime/hip/products/tile_writer.hip"

#ifdef ONNXOPT_DEVICE_CODE

namespace onnxopt::hip {

template <typename Core, int kStages, typename Left, typename Right>
ONNXOPT_DEVICE void MultiplyTiles(const ProductParams& p) {
  constexpr int kLeftBytes = Core::kRows * kStepBytes;
  constexpr int kStageBytes = kLeftBytes + Core::kColumns * kStepBytes;

  const TilePlace<Core> place(p);
  const auto& [left, top, first_step, steps, at] = place;
  const int early = Least(steps, kStages - 1);

  U8* const shared = DynamicShared<U8>();
  typename Left::template Loader<Core, Core::kRows> a(p, {p.a, at.a, top, p.rows, first_step});
  typename Right::template Loader<Core, Core::kColumns> b(p,
                                                          {p.b, at.b, left, p.columns, first_step});
  TileWriter<Core> writer(p, place);
  Core core;

  // Packed weights are on their way while the kernel before this one still runs.
  if constexpr (!decltype(b)::kConstant) AwaitEarlierKernels();
#pragma unroll 1
  for (int step = 0; step < early; ++step) {
    b.Fetch(p, shared + step * kStageBytes + kLeftBytes);
    b.Deliver(shared + step * kStageBytes + kLeftBytes);
  }
  if constexpr (decltype(b)::kConstant) {
    if (p.prefetches && top == 0) b.Prefetch(p, steps - early);
    AwaitEarlierKernels();
  }
#pragma unroll 1
  for (int step = 0; step < kStages - 1; ++step) {
    if (step < early) {
      a.Fetch(p, shared + step * kStageBytes);
      a.Deliver(shared + step * kStageBytes);
    }
    CloseCopyGroup();
  }
  writer.Prefetch();

  U8* current = shared;
  U8* vacant = shared + (kStages - 1) * kStageBytes;
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    AwaitCopyGroups<kStages - 2>();
    a.Settle(current);
    __syncthreads();
    const bool more = step + kStages - 1 < steps;
    if (more) {
      a.Fetch(p, vacant);
      b.Fetch(p, vacant + kLeftBytes);
    }
    CloseCopyGroup();
    core.Multiply(current, current + kLeftBytes);
    if (more) {
      a.Deliver(vacant);
      b.Deliver(vacant + kLeftBytes);
    }
    vacant = current;
    current = current == shared + (kStages - 1) * kStageBytes ? shared : current + kStageBytes;
  }

  FinishTile(p, core, writer, shared);
}

}  // namespace onnxopt::hip

#endif  // ONNXOPT_DEVICE_CODE

// The kernel behind matrix products and convolutions on every GPU (an implicit GEMM).
//
// A block computes one tile of the result. Its loaders keep later steps of the depth on their way
// into shared memory while its core multiplies.
#include "runtime/hip/products/cores.hip"
#include "runtime/hip/products/tile_writer.hip"
#include "runtime/hip/products/unpacking.hip"

#ifdef ONNXOPT_DEVICE_CODE

namespace onnxopt::hip {

template <typename Core>
constexpr int kLeftBytes = Core::kRows * kStepBytes;
template <typename Core>
constexpr int kStageBytes = kLeftBytes<Core> + Core::kColumns * kStepBytes;

// With asynchronous copies: a ring of stages, of which all but one are being filled.
template <int kStages, typename Core, typename Left, typename Right>
ONNXOPT_DEVICE void MultiplyInRing(const ProductParams& p, const TilePlace<Core>& place, Left& a,
                                   Right& b, Core& core, TileWriter<Core>& writer) {
  U8* const shared = DynamicShared<U8>();
  const int early = Least(place.steps, kStages - 1);
  typename Left::Held left;
  typename Right::Held right;

  // Packed weights are on their way while the kernel before this one still runs.
  if constexpr (!Right::kConstant) AwaitEarlierKernels();
#pragma unroll 1
  for (int step = 0; step < early; ++step) {
    b.Fetch(p, shared + step * kStageBytes<Core> + kLeftBytes<Core>, right);
    b.Deliver(shared + step * kStageBytes<Core> + kLeftBytes<Core>, right);
  }
  if constexpr (Right::kConstant) {
    if (p.prefetches && place.top == 0) b.Prefetch(p, place.steps - early);
    AwaitEarlierKernels();
  }
#pragma unroll 1
  for (int step = 0; step < kStages - 1; ++step) {
    if (step < early) {
      a.Fetch(p, shared + step * kStageBytes<Core>, left);
      a.Deliver(shared + step * kStageBytes<Core>, left);
    }
    CloseCopyGroup();
  }
  writer.Prefetch();

  U8* const last = shared + (kStages - 1) * kStageBytes<Core>;
  U8* current = shared;
  U8* vacant = last;
#pragma unroll 1
  for (int step = 0; step < place.steps; ++step) {
    AwaitCopyGroups<kStages - 2>();
    a.Settle(current);
    __syncthreads();
    const bool more = step + kStages - 1 < place.steps;
    if (more) {
      a.Fetch(p, vacant, left);
      b.Fetch(p, vacant + kLeftBytes<Core>, right);
    }
    CloseCopyGroup();
    core.Multiply(current, current + kLeftBytes<Core>);
    if (more) {
      a.Deliver(vacant, left);
      b.Deliver(vacant + kLeftBytes<Core>, right);
    }
    vacant = current;
    current = current == last ? shared : current + kStageBytes<Core>;
  }
}

// Without them, loads wait in registers, and hardware cannot well wait for some but not for others.
// So the block multiplies a round of kSteps steps while the whole next round is on its way.
// Zeros fill the last round.
template <int kSteps, typename Core, typename Left, typename Right>
ONNXOPT_DEVICE void MultiplyInRounds(const ProductParams& p, const TilePlace<Core>& place, Left& a,
                                     Right& b, Core& core, TileWriter<Core>& writer) {
  constexpr int kRoundBytes = kSteps * kStageBytes<Core>;
  // A second buffer saves a barrier, and is free where the sums need that much memory anyway.
  constexpr bool kAlternates =
      2 * kRoundBytes <= Core::kRows * Core::kColumns * sizeof(Wide<typename Core::Element>);
  typename Left::Held left[kSteps];
  typename Right::Held right[kSteps];
  // The first pass only fetches, so that the code for it is there once.
#pragma unroll 1
  for (int first = -kSteps; first < place.steps; first += kSteps) {
    U8* const round = DynamicShared<U8>() + (kAlternates ? first / kSteps & 1 : 0) * kRoundBytes;
    if (first > 0 && !kAlternates) __syncthreads();
    if (first >= 0) {
#pragma unroll
      for (int i = 0; i < kSteps; ++i) {
        b.Deliver(round + i * kStageBytes<Core> + kLeftBytes<Core>, right[i]);
        a.Deliver(round + i * kStageBytes<Core>, left[i]);
      }
    }
    const bool next_is_whole =
        (place.first_step + first + 2 * kSteps) * kStepChunks <= place.end_chunk;
    if (next_is_whole && a.IsPlain(p) && b.IsPlain(p)) {
      b.FetchPlain(right);
      a.FetchPlain(left);
    } else if (first + kSteps < place.steps) {
#pragma unroll
      for (int i = 0; i < kSteps; ++i) {
        b.Fetch(p, round, right[i]);
        a.Fetch(p, round, left[i]);
      }
    }
    if (first < 0) {
      if constexpr (!kAlternates) writer.Prefetch();
      continue;
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      core.Multiply(round + i * kStageBytes<Core>,
                    round + i * kStageBytes<Core> + kLeftBytes<Core>);
    }
  }
  // So large a tile has no registers to spare until now.
  if constexpr (kAlternates) writer.Prefetch();
}

template <typename Core, int kStages, typename Left, typename Right>
ONNXOPT_DEVICE void MultiplyTiles(const ProductParams& p) {
  const TilePlace<Core> place(p);
  typename Left::template Loader<Core, Core::kRows> a(
      p, {p.a, place.at.a, place.top, p.rows, place.first_step, place.end_chunk});
  typename Right::template Loader<Core, Core::kColumns> b(
      p, {p.b, place.at.b, place.left, p.columns, place.first_step, place.end_chunk});
  TileWriter<Core> writer(p, place);
  Core core;
  if constexpr (kAsynchronousCopies) {
    MultiplyInRing<kStages>(p, place, a, b, core, writer);
  } else {
    MultiplyInRounds<kStages>(p, place, a, b, core, writer);
  }
  FinishTile(p, core, writer, DynamicShared<U8>());
}

}  // namespace onnxopt::hip

#endif  // ONNXOPT_DEVICE_CODE

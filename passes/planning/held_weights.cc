// It mirrors each Gpu::Hold in runtime/hip/products/. api/emu_memories_test.py holds the two
// together.
#include "passes/planning/held_weights.h"

#include <algorithm>

#include "ir/support/parts.h"
#include "passes/fusion/fused.h"
#include "passes/fusion/patterns.h"
#include "passes/planning/footprint.h"

namespace onnxopt {
namespace {

constexpr int64_t kChunkBytes = 16;  // Each run of a weight's depth is padded to whole ones.
constexpr int64_t kTileRows = 32;    // NVIDIA's copy engine reads rows in such groups.

int64_t RoundUp(int64_t count, int64_t step) { return PartsOf(count, step) * step; }

int64_t InBlocks(int64_t bytes) {
  return bytes > kGpuBlockBytes / 2 ? RoundUp(bytes, kGpuBlockBytes) : AlignedBytes(bytes);
}

// Attention keeps a bias in rows of whole chunks.
int64_t PaddedBiasBytes(const Tensor& weight) {
  const int64_t row = weight.rank() > 0 ? weight.dims().back() * BitWidth(weight.dtype()) / 8 : 0;
  if (row < kChunkBytes || row % kChunkBytes == 0) return 0;
  return InBlocks(weight.byte_size() / row * RoundUp(row, kChunkBytes));
}

bool IsConvolution(const Node& node) { return node.Is("Conv") || node.Is("ConvTranspose"); }

// Zero if `node` reads the weight as it is. `width` is the bytes of an element.
int64_t PackedBytes(const Node& node, const Tensor& weight, bool turned, int64_t width) {
  const Dims& dims = weight.dims();
  const int64_t chunk = kChunkBytes / width;
  if (weight.size() == 0 || weight.size() >= kMaxPackedWeights) return 0;
  int64_t rows = 0;
  int64_t depth = 0;
  if (IsConvolution(node) && dims.size() > 2) {
    const bool transposed = node.Is("ConvTranspose");
    const int64_t groups = transposed ? std::max<int64_t>(node.GetInt("group", 1), 1) : 1;
    const int64_t channels = transposed ? PartsOf(dims[0], groups) : dims[1];
    const int64_t taps = weight.size() / dims[0] / dims[1];
    rows = transposed ? dims[1] * std::min(groups, dims[0]) : dims[0];
    depth = RoundUp(channels, chunk) * taps;
    if (!transposed)
      depth = std::min(depth, channels * taps / dims.back() * RoundUp(dims.back(), chunk));
  } else if ((node.Is("MatMul") || node.Is("Gemm")) && dims.size() == 2 &&
             std::ranges::max(dims) <= kMaxPackedAxis) {
    const bool rows_first = turned || node.GetInt("transB", 0) != 0;
    rows = dims[rows_first ? 0 : 1];
    depth = RoundUp(dims[rows_first ? 1 : 0], chunk);
  }
  if (rows % 8 == 0 && node.graph().model().plan.vendor == "NVIDIA")
    rows = RoundUp(rows, kTileRows);
  return AlignedBytes(rows * depth * width);
}

// `use` reads `weight`, in a fused call's body if `is_inner`.
void Follow(Use use, const Tensor& weight, bool is_inner, Holding& holding) {
  const Node& node = *use.node;
  if (FusedKindOf(node)) {
    const absl::Span<Value* const> inputs = FusedCall(node).body().inputs();
    if (use.slot >= std::ssize(inputs)) return;
    const int64_t before = holding.bytes;
    for (const Use inner : inputs[use.slot]->uses()) Follow(inner, weight, true, holding);
    // Products that share a launch hold a bias each.
    if (holding.bytes > before && node.num_outputs() > 1)
      holding.bytes += AlignedBytes(weight.byte_size() / weight.dims().front());
    if (FusedKindOf(node) == FusedKind::kAttention) holding.doubtful += PaddedBiasBytes(weight);
    return;
  }
  const bool is_float =
      IsFloat(weight.dtype()) && BitWidth(weight.dtype()) <= 32 && BitWidth(weight.dtype()) >= 16;
  const int64_t width = BitWidth(weight.dtype()) / 8;
  int64_t bytes = is_float && use.slot == 1 ? PackedBytes(node, weight, false, width) : 0;
  if (is_inner && node.output() != nullptr) {
    for (const Use next : node.output()->uses()) {
      if (node.Is("Transpose") && is_float && next.slot == 1 && !IsConvolution(*next.node))
        bytes += PackedBytes(*next.node, weight, true, width);
      if (!node.Is("DequantizeLinear") || next.slot == 0) continue;
      if (!IsConvolution(*next.node)) {
        // A product may hold the levels in another order, in place of the model's.
        if (use.slot == 0) holding.doubtful += InBlocks(weight.byte_size()) - weight.byte_size();
        continue;
      }
      holding.converts = true;
      if (use.slot > 0) continue;
      bytes += next.slot == 1 ? PackedBytes(*next.node, weight, false, sizeof(float))
                              : AlignedBytes(weight.size() * int64_t{sizeof(float)});
    }
  }
  holding.bytes += bytes;
  holding.reads_plain |= bytes == 0;
}

}  // namespace

void Holding::Add(Use use) {
  const Value& weight = *use.node->input(use.slot);
  if (weight.initializer() == nullptr || weight.is_input()) {
    reads_plain = true;
    return;
  }
  // Indices say how a fused or quantised kernel reads its other operands.
  const DType dtype = weight.initializer()->dtype();
  converts |= !use.node->domain.empty() && (dtype == DType::kInt32 || dtype == DType::kInt64);
  Follow(use, *weight.initializer(), false, *this);
}

int64_t BytesHeldByKernels(const Model& model, int gpu) {
  Holding holding;
  ForEachNode(model.graph(), [&](Node& node) {
    for (int slot = 0; node.plan.gpu == gpu && slot < node.num_inputs(); ++slot) {
      if (node.plan.reads[slot] == Access::kGpu && node.input(slot)->is_weight())
        holding.Add({&node, slot});
    }
  });
  return holding.bytes;
}

}  // namespace onnxopt

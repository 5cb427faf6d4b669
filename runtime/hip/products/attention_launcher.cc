#include "runtime/hip/products/attention_launcher.h"

#include <algorithm>

#include "runtime/hip/products/tiling.h"
#include "runtime/hip/products/tuner.h"
#include "runtime/hip/registry.h"

namespace onnxopt::hip {
namespace {

constexpr int kLargestHead = 128;
constexpr int kWarps = 4;
constexpr int kWarpQueries = 16;

}  // namespace

absl::StatusOr<AttentionLauncher> AttentionLauncher::Create(Gpu& gpu, DType dtype,
                                                            std::optional<int64_t> head_size) {
  if (BitWidth(dtype) > 32) return Unsupported("no GPU kernel attends in ", DTypeName(dtype));
  ASSIGN_OR_RETURN(const std::string type, DeviceFloatType(dtype));
  AttentionLauncher launcher;
  launcher.properties_ = &gpu.properties();
  launcher.element_bytes_ = BitWidth(dtype) / 8;
  launcher.scalar_ = gpu.Require(
      {"products/attention.hip", absl::StrCat("ScalarAttention<", type, ">"), "AttentionParams"});
  if (!UsesTensorCores(gpu, dtype) || !head_size || *head_size > kLargestHead) return launcher;

  launcher.padded_size_ = static_cast<int>(std::max<int64_t>(32, SizeClass(*head_size)));
  for (const auto& [split, warp_keys] : {std::pair(1, 64), std::pair(kWarps, 32)}) {
    Variant variant = {kWarps * kWarpQueries / split, split * warp_keys, nullptr};
    if (launcher.SharedBytes(variant, INT32_MAX) > gpu.properties().max_shared_bytes) continue;
    variant.function =
        gpu.Require({.file = "products/tensor_attention.hip",
                     .function = absl::StrCat("TensorAttention<", type, ", ", launcher.padded_size_,
                                              ", ", split, ", ", warp_keys, ">"),
                     .params = "AttentionParams",
                     .max_threads = kWarps * kLanes,
                     .min_blocks = launcher.padded_size_ <= 64 ? 3 : 2,
                     .awaits_itself = true});
    launcher.tensor_.push_back(variant);
  }
  return launcher;
}

// One or two tiles of keys and of values, which the warps' results overwrite at the end.
int64_t AttentionLauncher::SharedBytes(const Variant& variant, int keys) const {
  const int64_t tile = int64_t{variant.keys} * (padded_size_ * element_bytes_ + kChunkBytes);
  const int64_t results = int64_t{kWarps} * kWarpQueries * (padded_size_ + 8) * 4;
  return std::max((keys > variant.keys ? 4 : 2) * tile, results);
}

bool AttentionLauncher::SuitsTensorCores(const AttentionParams& params) const {
  const int width = kChunkBytes / element_bytes_;
  const auto operands = {params.q, params.k.latest, params.v.latest, params.out};
  return !tensor_.empty() && params.past == 0 && params.softcap <= 0 && params.depth > 0 &&
         params.depth % width == 0 && params.width % width == 0 &&
         std::max(params.depth, params.width) <= padded_size_ && params.bias.column <= 1 &&
         params.condition.column <= 1 &&
         std::all_of(operands.begin(), operands.end(), [&](const Heads& heads) {
           return IsAligned(heads.data) && heads.column == 1 && heads.row % width == 0 &&
                  heads.head % width == 0 && heads.batch % width == 0;
         });
}

absl::Status AttentionLauncher::Launch(AttentionParams params, int64_t batch, void* stream) const {
  const auto blocks_of = [&](int queries) {
    params.query_tiles = MakeDivisor(CeilDiv(params.queries, queries));
    return batch * params.heads.value * params.query_tiles.value;
  };
  if (params.width == 0) return absl::OkStatus();
  if (!SuitsTensorCores(params)) {
    params.column_tiles = MakeDivisor(CeilDiv(params.width, kScalarWidth));
    const Grid grid = {.x = blocks_of(kScalarQueries) * params.column_tiles.value};
    return scalar_->LaunchInPieces(grid, params, stream);
  }
  const bool fills_gpu = params.queries > kWarpQueries &&
                         2 * blocks_of(tensor_.front().queries) >= properties_->multiprocessors;
  const Variant& variant = fills_gpu ? tensor_.front() : tensor_.back();
  const Grid grid = {.x = blocks_of(variant.queries),
                     .threads = kWarps * kLanes,
                     .shared_bytes = SharedBytes(variant, params.keys)};
  return variant.function->LaunchInPieces(grid, params, stream);
}

}  // namespace onnxopt::hip

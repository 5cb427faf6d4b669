#include "runtime/hip/products/attention_launcher.h"

#include <algorithm>
#include <array>

#include "runtime/hip/products/matrix_attention.hip"
#include "runtime/hip/products/problem.hip"
#include "runtime/hip/products/tuner.h"
#include "runtime/hip/registry.h"

namespace onnxopt::hip {
namespace {

constexpr int kLargestHead = 128;  // Twice this with warp-group instructions.
// Of the next tile, in each thread's registers. Twice this is taken where there is no choice.
constexpr int kMostHeldBytes = 128;
// Up to so many keys, a launch that merges parts costs more than they save.
constexpr int kMostUnsplitKeys = 512;
constexpr int64_t kMostParts = 32;
constexpr int kMostPrefetchedKeys = 512;
constexpr int kMostHeapedKeys = 192;  // With more, blocks last long enough to be worth spreading.

// The heads that share keys and values become the queries of one head, which reads those once.
void ShareKeys(AttentionParams& params) {
  const int group = params.group.value;
  // The one query of each sees the same keys.
  if (!params.causal_to_lengths)
    params.visible_keys =
        static_cast<int>(std::min<Index>(params.visible_keys, Index{params.lookahead} + 1));
  params.causal_to_lengths = false;
  params.lookahead = params.keys;
  params.queries = group;
  params.heads = MakeDivisor(params.heads.value / group);
  params.group = {};
  for (Heads* heads :
       {&params.q, &params.out, &params.bias, &params.second_bias, &params.condition}) {
    heads->row = std::exchange(heads->head, heads->head * group);
  }
}

}  // namespace

absl::StatusOr<AttentionLauncher> AttentionLauncher::Create(Gpu& gpu, const Outlook& outlook) {
  const auto [dtype, depth, width, has_cache, has_masks] = outlook;
  if (BitWidth(dtype) > 32) return Unsupported("no GPU kernel attends in ", DTypeName(dtype));
  ASSIGN_OR_RETURN(const std::string type, DeviceFloatType(dtype));
  AttentionLauncher launcher;
  launcher.gpu_ = &gpu;
  launcher.element_bytes_ = BitWidth(dtype) / 8;
  launcher.scalar_ = gpu.Require(
      {"products/attention.hip", absl::StrCat("ScalarAttention<", type, ">"), "AttentionParams"});
  const MatrixInstruction* instruction = gpu.InstructionFor(dtype);
  if (instruction == nullptr || depth <= 0 || width <= 0) return launcher;
  launcher.whole_chunks_ = (depth | width) % (kChunkBytes / launcher.element_bytes_) == 0;
  const bool has_groups =
      gpu.architecture().features.copy_engine && BitWidth(dtype) == 16 && launcher.whole_chunks_;
  const int64_t head_size = std::max(depth, width);
  if (head_size > (has_groups ? 2 : 1) * kLargestHead) return launcher;

  launcher.padded_size_ = static_cast<int>(std::max<int64_t>(32, SizeClass(head_size)));
  // A step of a decoder has few blocks, and its time is that of one wave.
  const bool widens = has_cache && gpu.architecture().features.asynchronous_copies;
  for (const int split : {1, 2 * kAttentionWaves, kAttentionWaves}) {
    const int waves = std::max(split, kAttentionWaves);
    const int wave_keys = launcher.WaveKeys(*instruction, split);
    const bool by_group = has_groups && split == 1 && launcher.padded_size_ > 32;
    Variant variant = {waves * kFragment / split, split * wave_keys, waves, by_group, nullptr};
    if (wave_keys == 0 || (waves > kAttentionWaves && !widens) ||
        (launcher.padded_size_ > kLargestHead && !by_group) ||
        launcher.SharedBytes(variant, INT32_MAX) > gpu.properties().max_shared_bytes)
      continue;
    const std::string tiles =
        by_group ? Instance("GroupTiles", {type, launcher.padded_size_})
                 : Instance("WaveTiles", {Instance(instruction->name, {type}),
                                          launcher.padded_size_, split * wave_keys, wave_keys});
    const int blocks = launcher.padded_size_ <= 64    ? (has_masks || !by_group ? 3 : 4)
                       : launcher.padded_size_ <= 128 ? 2
                                                      : 1;
    variant.function = gpu.Require(
        {.file = "products/matrix_attention.hip",
         .function = Instance("MatrixAttention", {tiles, split, has_masks ? "true" : "false",
                                                  launcher.whole_chunks_ ? "true" : "false"}),
         .params = "AttentionParams",
         .max_threads = waves * gpu.lanes(),
         .min_blocks = blocks * kAttentionWaves / waves,
         .awaits_itself = true});
    launcher.matrix_.push_back(variant);
    if (split == 1 || !has_cache) continue;
    launcher.merge_ =
        gpu.Require({"products/attention.hip", Instance("MergeParts", {type}), "MergeParams"});
    break;
  }
  return launcher;
}

// Zero if even the fewest would not fit in registers.
int AttentionLauncher::WaveKeys(const MatrixInstruction& instruction, int split) const {
  const int most = split == 1 ? 64 : 32;
  if (gpu_->architecture().features.asynchronous_copies) return most;
  const int held_bytes =
      kMostHeldBytes / instruction.operand_copies * kAttentionWaves * gpu_->lanes();
  const int keys = held_bytes / (2 * padded_size_ * element_bytes_) / split;
  return 2 * keys < kFragment ? 0 : std::clamp(keys, kFragment, most);
}

// Up to three tiles of keys and of values, which the waves' results overwrite at the end.
int64_t AttentionLauncher::SharedBytes(const Variant& variant, int keys) const {
  const int64_t tile = int64_t{variant.keys} *
                       (padded_size_ * element_bytes_ + (variant.by_group ? 0 : kChunkBytes));
  const int64_t most = variant.by_group                                    ? kGroupStages
                       : gpu_->architecture().features.asynchronous_copies ? 2
                                                                           : 1;
  const int64_t stages = std::clamp<int64_t>(CeilDiv(keys, variant.keys), 1, most);
  const bool merges = variant.queries < variant.waves * kFragment;
  const int64_t results = int64_t{variant.waves} * kFragment * (padded_size_ + kPartialExtra) * 4;
  return std::max(2 * stages * tile, merges ? results : 0) +
         (variant.by_group ? kSwizzleAlignment : 0);
}

bool AttentionLauncher::SuitsMatrixKernel(const AttentionParams& params) const {
  const int width = kChunkBytes / element_bytes_;
  const auto operands = {params.q, params.k.latest, params.v.latest, params.out};
  return !matrix_.empty() && params.past == 0 && params.softcap <= 0 && params.depth > 0 &&
         (!whole_chunks_ || (params.depth | params.width) % width == 0) &&
         std::max(params.depth, params.width) <= padded_size_ &&
         std::ranges::all_of(
             std::array{params.bias, params.second_bias, params.condition},
             [](const Heads& mask) { return mask.column == 0 || mask.column == 1; }) &&
         std::ranges::all_of(operands, [&](const Heads& heads) {
           return whole_chunks_ ? HasEvenRows(heads) : heads.column == 1;
         });
}

bool AttentionLauncher::HasEvenRows(const Heads& heads) const {
  const int width = kChunkBytes / element_bytes_;
  return IsAligned(heads.data) && heads.column == 1 && heads.row % width == 0 &&
         heads.head % width == 0 && heads.batch % width == 0;
}

absl::Status AttentionLauncher::LaunchFewQueries(const Variant& variant, AttentionParams params,
                                                 int64_t blocks,
                                                 const KernelContext& context) const {
  const int64_t tiles = CeilDiv(params.keys, variant.keys);
  const int64_t queries = blocks * params.queries;
  params.partial_pitch = padded_size_ + kPartialExtra;
  int64_t parts =
      std::min({tiles, kMostParts,
                2 * kAttentionWaves / variant.waves * gpu_->properties().multiprocessors / blocks,
                std::ssize(context.workspace()) / (queries * params.partial_pitch * 4)});
  if (parts < 2 || params.keys <= kMostUnsplitKeys) parts = 1;
  params.part_tiles = static_cast<int>(CeilDiv(tiles, parts));
  if (parts > 1) {
    parts = CeilDiv(tiles, params.part_tiles);
    params.column_tiles = MakeDivisor(parts);
    params.partials = reinterpret_cast<float*>(context.workspace().data());
  }
  params.prefetches = params.part_tiles * variant.keys <= kMostPrefetchedKeys;
  const Grid grid = {.x = blocks * parts,
                     .threads = variant.waves * gpu_->lanes(),
                     .shared_bytes = SharedBytes(variant, params.keys)};
  RETURN_IF_ERROR(variant.function->LaunchInPieces(grid, params, context.stream()));
  if (params.partials == nullptr) return absl::OkStatus();
  params.column_tiles = MakeDivisor(1);
  params.query_tiles = MakeDivisor(params.queries);
  return merge_->Launch({.x = queries, .threads = padded_size_},
                        MergeParams{params, static_cast<int>(parts)}, context.stream());
}

absl::Status AttentionLauncher::Launch(AttentionParams params, int64_t batch,
                                       const KernelContext& context) const {
  void* stream = context.stream();
  if (params.queries == 1 && params.group.value > 1) ShareKeys(params);
  const auto blocks_of = [&](int queries) {
    params.query_tiles = MakeDivisor(CeilDiv(params.queries, queries));
    return batch * params.heads.value * params.query_tiles.value;
  };
  if (params.width == 0) return absl::OkStatus();
  if (!SuitsMatrixKernel(params)) {
    Remark(matrix_.empty() ? "no matrix instruction takes this type and head size"
                           : "it has a past, a soft cap, or rows that are not aligned chunks");
    params.column_tiles = MakeDivisor(CeilDiv(params.width, kScalarWidth));
    const Grid grid = {.x = blocks_of(kScalarQueries) * params.column_tiles.value};
    return scalar_->LaunchInPieces(grid, params, stream);
  }
  params.even_biases |=
      params.visible_keys % (kChunkBytes / element_bytes_) == 0 &&
      std::ranges::all_of(std::array{params.bias, params.second_bias}, [&](const Heads& bias) {
        return bias.data == nullptr || HasEvenRows(bias);
      });
  const bool fills_gpu = params.queries > kFragment &&
                         (matrix_.front().by_group ? 2 : 1) * blocks_of(matrix_.front().queries) >=
                             gpu_->properties().multiprocessors;
  const Variant& variant =
      matrix_[gpu_->Pick(fills_gpu ? 0 : std::ssize(matrix_) - 1, std::ssize(matrix_))];
  if (merge_ != nullptr && &variant == &matrix_.back() && params.queries <= kFragment &&
      blocks_of(kFragment) > 0) {
    return LaunchFewQueries(variant, params, blocks_of(kFragment), context);
  }
  Grid grid = {.x = blocks_of(variant.queries),
               .threads = variant.waves * gpu_->lanes(),
               .shared_bytes = SharedBytes(variant, params.keys)};
  if (params.keys > kMostHeapedKeys && grid.x > 0) Spread(gpu_->properties(), grid);
  return variant.function->LaunchInPieces(grid, params, stream);
}

}  // namespace onnxopt::hip

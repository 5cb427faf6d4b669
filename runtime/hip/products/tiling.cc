#include "runtime/hip/products/tiling.h"

#include <algorithm>
#include <array>

#include "runtime/hip/kernels/nest.h"
#include "runtime/hip/products/persistent.hip"
#include "runtime/hip/registry.h"

namespace onnxopt::hip {
namespace {

using Tile = Tilings::Tile;

// Small tiles have many stages, because few blocks must hide the whole latency of memory. All stay
// under 100 KiB, so that a block of the next kernel fits beside them and fetches its weights early.
constexpr auto kHopperTiles = std::to_array<Tile>({
    {64, 32, 128, 8, 4},
    {64, 32, 128, 4, 4},
    {64, 64, 128, 6, 4},
    {64, 64, 128, 3, 4},
    {64, 128, 128, 4, 3},
    {64, 128, 128, 3, 3},
    {128, 64, 256, 4, 2},
    {128, 64, 256, 3, 2},
    {128, 128, 256, 3, 2},
});
// These have a multiprocessor to themselves.
constexpr auto kPersistentTiles = std::to_array<Tile>({
    {kPersistentRows, 64, kPersistentThreads, 8, 1},
    {kPersistentRows, 96, kPersistentThreads, 7, 1},
    {kPersistentRows, 128, kPersistentThreads, 6, 1},
    {kPersistentRows, 192, kPersistentThreads, 5, 1},
    {kPersistentRows, 256, kPersistentThreads, 4, 1},
});
constexpr auto kGroupTiles = std::to_array<Tile>({{32, 32, 64, 4, 8}, {128, 32, 128, 3, 3}});
constexpr auto kRingTiles = std::to_array<Tile>(
    {{32, 32, 64, 8, 4}, {64, 64, 128, 4, 4}, {128, 64, 256, 3, 2}, {128, 128, 256, 3, 2}});
constexpr auto kScalarTiles = std::to_array<Tile>(
    {{16, 32, 128, 2, 4}, {32, 32, 128, 2, 4}, {64, 64, 256, 2, 2}, {128, 64, 256, 2, 2}});

// Without asynchronous copies. All fit AMD's 64 KiB, and all but the largest twice, so that a
// second block on the compute unit multiplies while this one waits.
std::array<Tile, 5> RoundTiles(int threads) {
  return {{{32, 32, threads, 4, 2},
           {64, 64, threads, 2, 2},
           {64, 64, threads, 1, 4},
           {128, 64, threads, 1, 3},
           {128, 128, threads, 1, 2}}};
}

// Gathered operands pass through registers one step at a time, so more stages would not help.
Tile GatherTile(bool has_instruction, bool packed, const Architecture& architecture) {
  const int stages = architecture.features.asynchronous_copies ? 2 : 1;
  return has_instruction ? Tile{64, 64, architecture.tile_threads, stages, packed ? 4 : 3}
                         : Tile{64, 64, 256, stages, 1};
}

constexpr int64_t kMostPrefetchedBytes = 16 << 20;
// A block's sums times its steps. Shorter blocks gain more from leaving room for the next kernel.
constexpr int64_t kLeastSpreadWork = 96 << 10;

int64_t StepsOf(const ProductParams& problem) { return CeilDiv(problem.chunks, kStepChunks); }

bool HasPlainRows(const ProductParams& problem) {
  for (const int i : {0, 1}) {
    const OperandAxis& axis = problem.a.axes[i];
    const int64_t last = int64_t{axis.positions.value - 1} * axis.stride - axis.pad;
    if (problem.taps[i].value != 1 || axis.pad > 0 || last >= axis.extent) return false;
  }
  return true;
}

int GrainOf(const ProductParams& problem, const ProductOperand& operand,
            Index BatchOffsets::* batch, int axes, int element_bytes) {
  const OperandAxis& last = operand.axes[axes - 1];
  if (last.step != 1 || last.dilation != 1) return 0;
  int64_t bits = last.pad | last.extent | problem.run | operand.image_step;
  if (last.positions.value > 1) bits |= last.stride;
  for (int i = 0; i + 1 < axes; ++i) bits |= operand.axes[i].step;
  for (int i = 0; i < problem.batch_rank; ++i) bits |= problem.batch[i].steps.*batch;
  return WordBytes({bits * element_bytes}, {operand.data});
}

int64_t TilesOf(const ProductParams& problem, const Tile& tile) {
  return CeilDiv(problem.rows, tile.rows) * CeilDiv(problem.columns, tile.columns) *
         BatchCount(problem);
}

}  // namespace

absl::StatusOr<Tilings> Tilings::Create(Gpu& gpu, const ProductForm& form) {
  ASSIGN_OR_RETURN(const std::string type, DeviceType(form.dtype));
  Tilings tilings;
  tilings.properties_ = &gpu.properties();
  tilings.dtype_ = form.dtype;
  tilings.depth_axes_ = form.depth_axes;
  tilings.finite_ = form.finite;
  const MatrixInstruction* instruction = tilings.instruction_ = gpu.InstructionFor(form.dtype);
  tilings.sum_bytes_ = std::max(4, BitWidth(form.dtype) / 8);

  std::string gathered =
      absl::StrCat("Gathered<", form.depth_axes, form.transposed ? ", true>" : ">");
  std::string right = form.packed ? "Packed" : absl::StrCat("Gathered<", form.depth_axes, ">");
  if (!form.left_loader.empty()) gathered = form.left_loader;
  if (!form.right_loader.empty()) right = form.right_loader;
  const auto require = [&](const Tile& tile, Loading loading) {
    if (loading == Loading::kPersistent) {
      const std::string shape = Instance("PersistentTile", {type, tile.columns});
      tilings.variants_.push_back(
          {tile, loading,
           gpu.Require({.file = "products/persistent.hip",
                        .function = Instance("MultiplyPersistently", {shape}),
                        .params = "MappedParams",
                        .max_threads = tile.threads,
                        .min_blocks = tile.blocks,
                        .awaits_itself = true})});
      return;
    }
    const bool mapped = loading == Loading::kMapped;
    const std::string core = instruction == nullptr || mapped
                                 ? Instance(mapped ? "GroupCore" : "ScalarCore",
                                            {type, tile.rows, tile.columns, tile.threads})
                                 : Instance("MatrixCore", {Instance(instruction->name, {type}),
                                                           tile.rows, tile.columns, tile.threads});
    const std::string left = loading == Loading::kContiguous ? "Contiguous" : gathered;
    const std::string function = mapped ? absl::StrCat("MultiplyMapped<", core, ">")
                                        : absl::StrCat("MultiplyTiles<", core, ", ", tile.stages,
                                                       ", ", left, ", ", right, ">");
    tilings.variants_.push_back(
        {tile, loading,
         gpu.Require({.file = mapped ? "products/hopper.hip" : "products/tiles.hip",
                      .function = function,
                      .params = mapped ? "MappedParams" : "ProductParams",
                      .max_threads = tile.threads + (mapped ? gpu.lanes() : 0),
                      .min_blocks = tile.blocks,
                      .awaits_itself = true})});
  };

  require(GatherTile(instruction != nullptr, form.packed, gpu.architecture()), Loading::kGathered);
  if (!form.contiguous) return tilings;
  const auto require_all = [&](absl::Span<const Tile> tiles, Loading loading) {
    for (const Tile& tile : tiles) require(tile, loading);
  };
  if (instruction == nullptr) {
    require_all(kScalarTiles, Loading::kContiguous);
  } else if (tilings.features().copy_engine && form.packed) {
    require(kRingTiles[1], Loading::kContiguous);
    if (form.grouped) {
      require_all(kGroupTiles, Loading::kContiguous);
      return tilings;
    }
    if (BitWidth(form.dtype) == 16) require_all(kPersistentTiles, Loading::kPersistent);
    require_all(kHopperTiles, Loading::kMapped);
  } else if (tilings.features().asynchronous_copies) {
    require_all(kRingTiles, Loading::kContiguous);
  } else {
    require_all(RoundTiles(gpu.architecture().tile_threads), Loading::kContiguous);
  }
  return tilings;
}

int64_t Tilings::SumsBytes(const Tile& tile) const {
  const int padding = features().asynchronous_copies ? kSumsPadding : 0;
  return int64_t{tile.rows} * (tile.columns + padding) * sum_bytes_;
}

// The copy engine takes a step from one tap, so each tap is padded to whole steps.
MappedParams Tilings::Mapped(const ProductParams& problem) const {
  const int chunks = problem.taps[kMinDepthAxes - 1].value;
  MappedParams params = {.tap_depth = chunks * kChunkBytes * 8 / BitWidth(dtype_),
                         .product = problem};
  if (finite_ && problem.chunks > chunks) {
    const int padded = static_cast<int>(CeilDiv(chunks, kStepChunks)) * kStepChunks;
    params.product.taps[kMinDepthAxes - 1] = MakeSmallDivisor(padded);
    params.product.chunks = problem.chunks / chunks * padded;
  }
  return params;
}

Tilings::Loading Tilings::BestLoading(const ProductParams& problem, bool contiguous) const {
  const Variant& best = variants_.back();
  if (!contiguous) return Loading::kGathered;
  if (best.loading != Loading::kMapped) return best.loading;
  MappedParams params = Mapped(problem);
  return MapOperands(dtype_, best.tile.rows, best.tile.columns, params) ? Loading::kMapped
                                                                        : Loading::kContiguous;
}

// In nanoseconds, roughly: a step takes as long as its bytes or its arithmetic, whichever is
// longer.
double Tilings::Estimate(const Tile& tile, int64_t tiles, int64_t steps, int splits) const {
  const double area = static_cast<double>(tile.rows) * tile.columns;
  const double depth = kStepBytes * 8.0 / BitWidth(dtype_);
  const double arithmetic =
      instruction_ != nullptr ? 2 * area * depth / instruction_->flops_per_ns : area / 5;
  const double step = std::max(2.0 * (tile.rows + tile.columns) + 40, arithmetic);
  const double gathering = splits == 1 ? 0 : features().clusters ? 700 : 3000;
  const double waves = static_cast<double>(CeilDiv(tiles * splits, properties_->multiprocessors));
  return gathering + waves * (static_cast<double>(CeilDiv(steps, splits)) * step + area / 16 + 200);
}

bool Tilings::SuitsPersistence(const ProductParams& problem, const Tile& tile) const {
  const int64_t covered = CeilDiv(problem.columns, tile.columns) * tile.columns;
  const Epilogue& e = problem.epilogue;
  return problem.vector_stores && problem.even_rows && e.curve.family != Curve::kTanh &&
         e.alpha == 1 && e.beta == 1 && (!e.residual_last || e.curve.family == Curve::kIdentity) &&
         2 * TilesOf(problem, tile) >= properties_->multiprocessors &&
         (tile.columns == kPersistentTiles[0].columns || 3 * covered <= 4 * problem.columns);
}

std::vector<ProductMethod> Tilings::Methods(const ProductParams& problem, bool contiguous,
                                            int64_t workspace_bytes) const {
  constexpr std::array kNames = {"gathered ", "", "mapped ", "persistent "};
  const Loading loading = BestLoading(problem, contiguous);
  const bool is_mapped = loading == Loading::kMapped;
  std::vector<std::pair<double, ProductMethod>> ranked;
  for (const Variant& variant : variants_) {
    // Padded taps can cost more than the copy engine saves.
    const bool competes = is_mapped && variant.loading == Loading::kContiguous &&
                          Mapped(problem).product.chunks > problem.chunks;
    if (variant.loading == Loading::kPersistent
            ? !is_mapped || !SuitsPersistence(problem, variant.tile)
            : variant.loading != loading && !competes)
      continue;
    const int64_t steps = StepsOf(is_mapped && !competes ? Mapped(problem).product : problem);
    const int64_t tiles = TilesOf(problem, variant.tile);
    // It differs from the one before only in having fewer stages.
    const bool is_shallower =
        &variant != variants_.data() && variant.function == (&variant)[-1].function;
    for (const int splits : {1, 2, 3, 4, 6, kMaxSplits}) {
      const bool fits =
          features().clusters || tiles * splits * SumsBytes(variant.tile) <= workspace_bytes;
      const bool all_work = CeilDiv(steps, splits) * (splits - 1) < steps;
      if (splits > 1 && variant.loading == Loading::kPersistent) break;
      if (is_shallower && CeilDiv(steps, splits) <= variant.tile.stages) continue;
      if (splits == 1 || (fits && all_work && tiles * splits <= 3 * properties_->multiprocessors)) {
        const Tile& tile = variant.tile;
        const auto launch = [this, &variant, splits](const ProductParams& params,
                                                     const LaunchPlace& place) {
          return Launch(variant, splits, params, place);
        };
        ranked.push_back({Estimate(tile, tiles, steps, splits),
                          {absl::StrCat(kNames[static_cast<int>(variant.loading)], tile.rows, "x",
                                        tile.columns, "x", tile.stages, "/", splits),
                           launch}});
      }
    }
  }
  std::stable_sort(ranked.begin(), ranked.end(),
                   [](const auto& a, const auto& b) { return a.first < b.first; });
  std::vector<ProductMethod> methods;
  methods.reserve(ranked.size());
  for (auto& [estimate, method] : ranked) methods.push_back(std::move(method));
  return methods;
}

absl::Status Tilings::Launch(const Variant& variant, int splits, const ProductParams& problem,
                             const LaunchPlace& place) const {
  const Tile& tile = variant.tile;
  const bool is_mapped = variant.loading >= Loading::kMapped;
  MappedParams mapped = is_mapped ? Mapped(problem) : MappedParams{.product = problem};
  mapped.stages = tile.stages;
  mapped.shuffles = variant.loading == Loading::kPersistent;
  ProductParams& params = mapped.product;
  params.row_tiles = MakeSmallDivisor(CeilDiv(problem.rows, tile.rows));
  params.column_tiles = MakeSmallDivisor(CeilDiv(problem.columns, tile.columns));
  params.steps_per_split = static_cast<int>(CeilDiv(StepsOf(params), splits));
  params.plain_rows = HasPlainRows(problem);
  params.a.grain = GrainOf(problem, problem.a, &BatchOffsets::a, depth_axes_, BitWidth(dtype_) / 8);
  params.b.grain = GrainOf(problem, problem.b, &BatchOffsets::b, depth_axes_, BitWidth(dtype_) / 8);
  params.prefetches =
      int64_t{problem.columns} * problem.chunks * kChunkBytes <= kMostPrefetchedBytes;
  // A ring fills only the stages that it needs.
  const int64_t stages =
      features().asynchronous_copies ? std::min(tile.stages, params.steps_per_split) : tile.stages;
  Grid grid = {.x = TilesOf(problem, tile), .z = splits, .threads = tile.threads};
  grid.shared_bytes = std::max(stages * (tile.rows + tile.columns) * kStepBytes, SumsBytes(tile));
  if (splits > 1 && features().clusters) {
    params.gathering = Gathering::kCluster;
    grid.cluster = {1, 1, splits};
  } else if (splits > 1) {
    params.gathering = Gathering::kSpill;
    params.partials = place.workspace.data();
    RETURN_IF_ERROR(variant.function->Launch(grid, params, place.stream));
    params.gathering = Gathering::kFromSpill;
    params.steps_per_split = 0;
  }
  if (!is_mapped) return variant.function->Launch(grid, params, place.stream);
  if (!MapOperands(dtype_, tile.rows, tile.columns, mapped)) {
    return Internal("the driver refuses to describe the operands to the copy engine");
  }
  if (mapped.shuffles) {
    grid.x = std::min<int64_t>(grid.x, properties_->multiprocessors);
    grid.shared_bytes = int64_t{tile.stages} * (tile.rows + tile.columns) * kStepBytes;
  } else {
    grid.threads += properties_->architecture.lanes;
  }
  grid.shared_bytes += kSwizzleAlignment;
  if (!mapped.shuffles &&
      int64_t{params.steps_per_split} * tile.rows * tile.columns >= kLeastSpreadWork) {
    Spread(*properties_, grid);
    const int64_t stage = int64_t{tile.rows + tile.columns} * kStepBytes;
    const int64_t room = (grid.shared_bytes - kSwizzleAlignment) / stage;
    mapped.stages = static_cast<int>(std::clamp<int64_t>(room, tile.stages, kMaxStages));
  }
  return variant.function->Launch(grid, mapped, place.stream);
}

}  // namespace onnxopt::hip

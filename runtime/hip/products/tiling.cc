#include "runtime/hip/products/tiling.h"

#include <algorithm>
#include <array>

#include "runtime/hip/products/hopper.hip"
#include "runtime/hip/registry.h"

namespace onnxopt::hip {
namespace {

using Tile = Tilings::Tile;

// Small tiles have many stages, because few blocks must hide the whole latency of memory. All stay
// under 100 KiB, so that a block of the next kernel fits beside them and fetches its weights early.
constexpr auto kHopperTiles = std::to_array<Tile>({
    {"GroupCore", 64, 32, 128, 8, 4},
    {"GroupCore", 64, 32, 128, 4, 4},
    {"GroupCore", 64, 64, 128, 6, 4},
    {"GroupCore", 64, 64, 128, 3, 4},
    {"GroupCore", 64, 128, 128, 4, 3},
    {"GroupCore", 64, 128, 128, 3, 3},
    {"GroupCore", 128, 64, 256, 4, 2},
    {"GroupCore", 128, 64, 256, 3, 2},
    {"GroupCore", 128, 128, 256, 3, 2},
});
constexpr std::array<Tile, 4> kWarpTiles = {{{"WarpCore", 32, 32, 64, 8, 4},
                                             {"WarpCore", 64, 64, 128, 4, 4},
                                             {"WarpCore", 128, 64, 256, 3, 2},
                                             {"WarpCore", 128, 128, 256, 3, 2}}};
constexpr std::array<Tile, 4> kScalarTiles = {{{"ScalarCore", 16, 32, 128, 2, 4},
                                               {"ScalarCore", 32, 32, 128, 2, 4},
                                               {"ScalarCore", 64, 64, 256, 2, 2},
                                               {"ScalarCore", 128, 64, 256, 2, 2}}};
// Gathered operands pass through registers, so more than two stages would not help.
constexpr Tile kWarpGatherTile = {"WarpCore", 64, 64, 128, 2, 4};
constexpr Tile kScalarGatherTile = {"ScalarCore", 64, 64, 256, 2, 1};

constexpr int64_t kMostPrefetchedBytes = 16 << 20;

bool HasClusters(const GpuProperties& properties) { return properties.compute_capability >= 90; }
bool IsHopper(const GpuProperties& properties) { return properties.compute_capability == 90; }

int64_t StepsOf(const ProductParams& problem) { return CeilDiv(problem.chunks, kStepChunks); }

int64_t TilesOf(const ProductParams& problem, const Tile& tile) {
  return CeilDiv(problem.rows, tile.rows) * CeilDiv(problem.columns, tile.columns) *
         BatchCount(problem);
}

int64_t SumsBytes(const Tile& tile, int sum_bytes) {
  return int64_t{tile.rows} * (tile.columns + kSumsPadding) * sum_bytes;
}

}  // namespace

bool UsesTensorCores(const Gpu& gpu, DType dtype) {
  return gpu.tensor_cores() && (dtype == DType::kFloat16 || dtype == DType::kBFloat16 ||
                                (dtype == DType::kFloat32 && gpu.tf32()));
}

absl::StatusOr<Tilings> Tilings::Create(Gpu& gpu, const ProductForm& form) {
  ASSIGN_OR_RETURN(const std::string type, DeviceType(form.dtype));
  Tilings tilings;
  tilings.properties_ = &gpu.properties();
  tilings.dtype_ = form.dtype;
  tilings.tensor_cores_ = UsesTensorCores(gpu, form.dtype);
  tilings.sum_bytes_ = std::max(4, BitWidth(form.dtype) / 8);

  const std::string gathered =
      absl::StrCat("Gathered<", form.depth_axes, form.transposed ? ", true>" : ">");
  const std::string right =
      form.packed ? "Packed" : absl::StrCat("Gathered<", form.depth_axes, ">");
  const auto require = [&](const Tile& tile, Loading loading) {
    const bool mapped = loading == Loading::kMapped;
    const std::string core = absl::StrCat(tile.core, "<", type, ", ", tile.rows, ", ", tile.columns,
                                          ", ", tile.threads, ">");
    const std::string left = loading == Loading::kContiguous ? "Contiguous" : gathered;
    const std::string function = mapped ? absl::StrCat("MultiplyMapped<", core, ">")
                                        : absl::StrCat("MultiplyTiles<", core, ", ", tile.stages,
                                                       ", ", left, ", ", right, ">");
    tilings.variants_.push_back(
        {tile, loading,
         gpu.Require({.file = mapped ? "products/hopper.hip" : "products/tiles.hip",
                      .function = function,
                      .params = mapped ? "MappedParams" : "ProductParams",
                      .max_threads = tile.threads + (mapped ? kLanes : 0),
                      .min_blocks = tile.blocks,
                      .awaits_itself = true})});
  };

  require(tilings.tensor_cores_ ? kWarpGatherTile : kScalarGatherTile, Loading::kGathered);
  if (!form.packed || !form.contiguous) return tilings;
  if (tilings.tensor_cores_ && IsHopper(gpu.properties())) {
    require(kWarpTiles[1], Loading::kContiguous);
    for (const Tile& tile : kHopperTiles) require(tile, Loading::kMapped);
  } else {
    for (const Tile& tile : tilings.tensor_cores_ ? kWarpTiles : kScalarTiles) {
      require(tile, Loading::kContiguous);
    }
  }
  return tilings;
}

Tilings::Loading Tilings::BestLoading(const ProductParams& problem, bool contiguous) const {
  const Variant& best = variants_.back();
  if (!contiguous) return Loading::kGathered;
  if (best.loading != Loading::kMapped) return best.loading;
  MappedParams params = {.product = problem};
  return MapOperands(dtype_, best.tile.rows, best.tile.columns, params) ? Loading::kMapped
                                                                        : Loading::kContiguous;
}

// In nanoseconds, roughly: a step takes as long as its bytes or its arithmetic, whichever is
// longer.
double Tilings::Estimate(const Tile& tile, int64_t tiles, int64_t steps, int splits) const {
  const double area = static_cast<double>(tile.rows) * tile.columns;
  const double step =
      std::max(2.0 * (tile.rows + tile.columns) + 40, area / (tensor_cores_ ? 40 : 5));
  const double gathering = splits == 1 ? 0 : HasClusters(*properties_) ? 700 : 3000;
  const double waves = static_cast<double>(CeilDiv(tiles * splits, properties_->multiprocessors));
  return gathering + waves * (static_cast<double>(CeilDiv(steps, splits)) * step + area / 16 + 200);
}

std::vector<ProductMethod> Tilings::Methods(const ProductParams& problem, bool contiguous,
                                            int64_t workspace_bytes) const {
  const Loading loading = BestLoading(problem, contiguous);
  const int64_t steps = StepsOf(problem);
  std::vector<std::pair<double, ProductMethod>> ranked;
  for (const Variant& variant : variants_) {
    if (variant.loading != loading) continue;
    const int64_t tiles = TilesOf(problem, variant.tile);
    // It differs from the one before only in having fewer stages.
    const bool is_shallower =
        &variant != variants_.data() && variant.function == (&variant)[-1].function;
    for (const int splits : {1, 2, 3, 4, 6, kMaxSplits}) {
      const bool fits = HasClusters(*properties_) ||
                        tiles * splits * SumsBytes(variant.tile, sum_bytes_) <= workspace_bytes;
      const bool all_work = CeilDiv(steps, splits) * (splits - 1) < steps;
      if (is_shallower && CeilDiv(steps, splits) <= variant.tile.stages) continue;
      if (splits == 1 || (fits && all_work && tiles * splits <= 3 * properties_->multiprocessors)) {
        const Tile& tile = variant.tile;
        const auto launch = [this, &variant, splits](const ProductParams& params,
                                                     KernelContext& context) {
          return Launch(variant, splits, params, context);
        };
        ranked.push_back({Estimate(tile, tiles, steps, splits),
                          {absl::StrCat(tile.core, " ", tile.rows, "x", tile.columns, "x",
                                        tile.stages, "/", splits),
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
                             KernelContext& context) const {
  const Tile& tile = variant.tile;
  MappedParams mapped = {.stages = tile.stages, .product = problem};
  ProductParams& params = mapped.product;
  params.row_tiles = MakeSmallDivisor(CeilDiv(problem.rows, tile.rows));
  params.column_tiles = MakeSmallDivisor(CeilDiv(problem.columns, tile.columns));
  params.steps_per_split = static_cast<int>(CeilDiv(StepsOf(problem), splits));
  params.prefetches =
      int64_t{problem.columns} * problem.chunks * kChunkBytes <= kMostPrefetchedBytes;
  const int64_t stages = std::min(tile.stages, params.steps_per_split);
  Grid grid = {.x = TilesOf(problem, tile), .z = splits, .threads = tile.threads};
  grid.shared_bytes =
      std::max(stages * (tile.rows + tile.columns) * kStepBytes, SumsBytes(tile, sum_bytes_));
  if (splits > 1 && HasClusters(*properties_)) {
    params.gathering = Gathering::kCluster;
    grid.cluster = {1, 1, splits};
  } else if (splits > 1) {
    params.gathering = Gathering::kSpill;
    params.partials = context.workspace().data();
    RETURN_IF_ERROR(variant.function->Launch(grid, params, context.stream()));
    params.gathering = Gathering::kFromSpill;
    params.steps_per_split = 0;
  }
  if (variant.loading != Loading::kMapped) {
    return variant.function->Launch(grid, params, context.stream());
  }
  if (!MapOperands(dtype_, tile.rows, tile.columns, mapped)) {
    return Internal("the driver refuses to describe the operands to the copy engine");
  }
  grid.threads += kLanes;
  grid.shared_bytes += kSwizzleAlignment;
  return variant.function->Launch(grid, mapped, context.stream());
}

}  // namespace onnxopt::hip

#include "runtime/hip/products/streaming.h"

#include <algorithm>
#include <bit>

#include "runtime/hip/products/operands.h"
#include "runtime/hip/registry.h"

namespace onnxopt::hip {
namespace {

constexpr int kStreamingThreads = 256;
constexpr int kLeastBlockColumns = 8;
constexpr int kEntriesInChunk[] = {kScalesInChunk, kLevelsInChunk};  // By table.
constexpr int kMostBlockEntries = 16 << 10;                          // Of one table.

int CountGroups(const StreamingParams& params) {
  return params.matrices[0].tables[0].data == nullptr
             ? 1
             : static_cast<int>(CeilDiv(params.chunks, params.group.value));
}

// Every multiprocessor gets as many blocks. Returns their count, and the most tiles that one has.
std::pair<int, int> ShareColumns(StreamingParams& params, int waves, int multiprocessors) {
  const int paired = params.is_gated ? 2 : 1;
  const int most_tiles =
      std::clamp(kMostBlockEntries / (CountGroups(params) * kFragment), paired, waves);
  const int most_columns = most_tiles / paired * kFragment;
  const auto matrices = absl::MakeSpan(params.matrices).first(params.is_gated ? 1 : params.count);
  int64_t total = 0;
  for (const StreamedMatrix& m : matrices) total += m.columns;
  const int64_t wanted =
      std::min(CeilDiv(total, int64_t{most_columns} * multiprocessors) * multiprocessors,
               CeilDiv(total, kLeastBlockColumns));
  int blocks = 0;
  int tiles = 1;
  int64_t columns = 0;
  for (StreamedMatrix& m : matrices) {
    columns += m.columns;
    const int own = static_cast<int>(std::clamp<int64_t>(
        columns * wanted / total - blocks, CeilDiv(m.columns, most_columns), m.columns));
    m.first_block = std::exchange(blocks, blocks + own);
    m.block_columns = m.columns / own;
    m.wider_blocks = m.columns % own;
    tiles = std::max(tiles, static_cast<int>(CeilDiv(m.columns, own * kFragment)));
  }
  return {blocks, tiles * paired};
}

// In shared memory, from the chunk `start` on. Returns the end.
int PlaceTables(StreamingParams& params, int start) {
  const int groups = CountGroups(params);
  int end = start;
  for (StreamedMatrix& m : params.matrices) {
    const StreamedMatrix& shared = params.is_gated ? params.matrices[0] : m;
    const int last_column = shared.block_columns - (shared.wider_blocks == 0 ? 1 : 0);
    int place = params.is_gated ? end : start;
    for (int t = 0; t < 2 && m.tables[t].data != nullptr; ++t) {
      StreamedTable& table = m.tables[t];
      const bool is_one_run = table.group_step <= 1;
      const int last =
          last_column * table.column_step + (is_one_run ? (groups - 1) * table.group_step : 0);
      // The first entry may be anywhere in its chunk.
      table.run = MakeSmallDivisor(CeilDiv(last, kEntriesInChunk[t]) + 1);
      table.copied = table.run.value * (is_one_run ? 1 : groups);
      if (!is_one_run) {
        table.run_step = std::exchange(table.group_step, table.run.value * kEntriesInChunk[t]) /
                         kEntriesInChunk[t];
      }
      table.place = std::exchange(place, place + table.copied);
    }
    end = std::max(end, place);
  }
  return static_cast<int>(CeilDiv(end, kUnitChunks)) * kUnitChunks;
}

}  // namespace

std::optional<Streamer> Streamer::Create(Gpu& gpu, DType dtype, Streamed kind) {
  const MatrixInstruction* instruction = gpu.InstructionFor(dtype);
  if (BitWidth(dtype) != 16 || instruction == nullptr) return std::nullopt;
  const int units_ahead = kind == Streamed::kHalves ? 4 : 2;
  Streamer streamer;
  streamer.properties_ = &gpu.properties();
  streamer.kind_ = kind;
  streamer.staged_units_ = gpu.architecture().features.asynchronous_copies ? units_ahead : 1;
  streamer.function_ = gpu.Require(
      {.file = "products/streaming.hip",
       .function = Instance("StreamedProduct",
                            {Instance(instruction->name, {*DeviceType(dtype)}),
                             absl::StrCat("Streamed(", kind, ")"), kStreamingThreads, units_ahead}),
       .params = "StreamingParams",
       .max_threads = kStreamingThreads,
       .min_blocks = 2,
       .awaits_itself = true});
  return streamer;
}

bool Streamer::Add(const ProductParams& problem, StreamingParams& params) const {
  constexpr int kWidth = kChunkBytes / 2;
  const bool has_levels = kind_ != Streamed::kHalves;
  if (problem.rows < 1 || problem.rows > kMostStreamedRows || problem.batch_rank > 0 ||
      problem.run == 0 || problem.run % kWidth != 0 || !IsAligned(problem.a.data) ||
      problem.a.axes[kMinDepthAxes - 1].step != 1 ||
      (problem.rows > 1 && problem.a.image_step != problem.run) ||
      (!has_levels && problem.b.image_step != problem.run) ||
      (params.x != nullptr && params.rows != problem.rows)) {
    return false;
  }
  params.x = problem.a.data;
  params.rows = problem.rows;
  params.x_chunks = problem.chunks;
  params.chunks = has_levels ? problem.run / kLevelsInChunk : problem.chunks;
  for (int index = 0; index < kMaxSegments && problem.segments[index].out.data != nullptr;
       ++index) {
    const Segment& segment = problem.segments[index];
    if (params.count == kMaxSegments || segment.out.column != 1) return false;
    const int end = index + 1 < kMaxSegments ? problem.segments[index + 1].begin : problem.columns;
    StreamedMatrix& m = params.matrices[params.count++] = {
        .columns = std::min(end, problem.columns) - segment.begin,
        .epilogue = problem.epilogue,
        .out = segment.out};
    if (m.columns < 1) return false;
    m.epilogue.bias.data = Advanced(m.epilogue.bias.data, segment.begin, DType::kFloat16);
    if (!has_levels) {
      m.weights = Advanced(problem.b.data, Index{segment.begin} * problem.run, DType::kFloat16);
      m.pitch = problem.chunks;
      continue;
    }
    const PackedWeights& packed = problem.packed;
    m.weights = packed.levels.data;
    m.pitch = static_cast<int>(packed.levels.column_step / kLevelsInChunk);
    const SmallDivisor group = MakeSmallDivisor(
        std::min<Index>(CeilDiv(packed.block.value, kLevelsInChunk), params.chunks));
    const U32 signs = packed.sign * 0x11111111U;
    if (!IsAligned(m.weights) ||
        (params.count > 1 && std::tie(group.value, signs, packed.default_zero) !=
                                 std::tie(params.group.value, params.signs, params.default_zero))) {
      return false;
    }
    std::tie(params.group, params.signs, params.default_zero) =
        std::tie(group, signs, packed.default_zero);
    for (int t = 0; t < static_cast<int>(kind_); ++t) {
      const PackedWeights::Table& table = t == 0 ? packed.scales : packed.zeros;
      const int64_t groups = CeilDiv(params.chunks, group.value);
      const int64_t entries =
          std::max<int64_t>({groups * table.row_step, m.columns * table.column_step, int64_t{1}});
      if (entries >= INT32_MAX / 2 || entries % kEntriesInChunk[t] != 0 || !IsAligned(table.data))
        return false;
      m.tables[t] = {table.data, static_cast<int>(entries / kEntriesInChunk[t]),
                     static_cast<int>(table.column_step),
                     groups > 1 ? static_cast<int>(table.row_step) : 0};
      if (m.tables[t].group_step > 1 && table.row_step % kEntriesInChunk[t] != 0) return false;
    }
  }
  return true;
}

absl::StatusOr<bool> Streamer::Launch(StreamingParams params, void* stream) const {
  const int waves = kStreamingThreads / function_->lanes();
  const auto [blocks, tiles] = ShareColumns(params, waves, properties_->multiprocessors);
  params.tile_waves = MakeSmallDivisor(waves / tiles);
  params.x_place = PlaceTables(params, staged_units_ * waves * kFragment * kUnitChunks);
  params.x_pitch = static_cast<int>(CeilDiv(params.chunks, kUnitChunks)) * kUnitChunks *
                       (params.x_chunks / params.chunks) +
                   kSpareChunks;
  params.team = MakeSmallDivisor(kStreamingThreads / std::bit_ceil<unsigned>(params.rows));
  const int64_t staged_rows = params.rows + (params.norm.applies ? 2 : 0);
  Grid grid = {.x = blocks,
               .threads = kStreamingThreads,
               .shared_bytes = (params.x_place + staged_rows * params.x_pitch) * kChunkBytes +
                               int64_t{params.rows} * waves * kFragment * 4};
  // Blocks that start while earlier kernels still run go wherever there is room, and two on one
  // multiprocessor take twice as long. So long ones ask for more than half of its memory.
  if (properties_->architecture.features.dependent_launch &&
      blocks <= properties_->multiprocessors &&
      params.chunks >= 2 * kUnitChunks * params.tile_waves.value) {
    grid.shared_bytes =
        std::max<int64_t>(grid.shared_bytes, properties_->max_shared_bytes / 2 + 1024);
  }
  constexpr int64_t kStaticBytes = 1024;
  if (grid.shared_bytes + kStaticBytes > properties_->max_shared_bytes) return false;
  RETURN_IF_ERROR(function_->Launch(grid, params, stream));
  return true;
}

}  // namespace onnxopt::hip

#include "runtime/hip/products/streaming.h"

#include <algorithm>
#include <bit>

#include "runtime/hip/products/operands.h"
#include "runtime/hip/registry.h"

namespace onnxopt::hip {
namespace {

int Knob(const char* name, int fallback) {
  const char* v = getenv(name);
  return v ? atoi(v) : fallback;
}  // KNOB

// One block a multiprocessor leaves room there for one of the next launch, which then loads its
// first weights meanwhile.
const int kStreamingThreads = Knob("K_THREADS", 256);
const int kMostBlockTiles = Knob("K_TILES", 8);
const int64_t kPrefetchedBytes = Knob("K_PREFETCH", 0) << 10;  // By one block.

}  // namespace

std::optional<Streamer> Streamer::Create(Gpu& gpu, DType dtype, Streamed kind) {
  const MatrixInstruction* instruction = gpu.InstructionFor(dtype);
  if (BitWidth(dtype) != 16 || instruction == nullptr) return std::nullopt;
  const int held_chunks = Knob("K_HELD", kind == Streamed::kHalves ? 16 : 8);
  Streamer streamer;
  streamer.properties_ = &gpu.properties();
  streamer.kind_ = kind;
  if (gpu.architecture().features.asynchronous_copies) {
    streamer.arrival_bytes_ = int64_t{held_chunks} * kStreamingThreads * (kChunkBytes + 4 * static_cast<int>(kind));
  }
  streamer.function_ = gpu.Require(
      {.file = "products/streaming.hip",
       .function = Instance("StreamedProduct",
                            {Instance(instruction->name, {*DeviceType(dtype)}),
                             absl::StrCat("Streamed(", kind, ")"), kStreamingThreads, held_chunks}),
       .params = "StreamingParams",
       .max_threads = kStreamingThreads,
       .min_blocks = Knob("K_BLOCKS", 2),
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
  StreamedMatrix* next = std::ranges::find(params.matrices, nullptr, &StreamedMatrix::weights);
  for (int index = 0; index < kMaxSegments && problem.segments[index].out.data != nullptr;
       ++index) {
    const Segment& segment = problem.segments[index];
    if (next == std::end(params.matrices) || segment.out.column != 1) return false;
    const int end = index + 1 < kMaxSegments ? problem.segments[index + 1].begin : problem.columns;
    StreamedMatrix& m = *next++ = {.columns = std::min(end, problem.columns) - segment.begin,
                                   .first_tile = params.tiles,
                                   .epilogue = problem.epilogue,
                                   .out = segment.out};
    params.tiles += static_cast<int>(CeilDiv(m.columns, kFragment));
    m.epilogue.bias.data = Advanced(m.epilogue.bias.data, segment.begin, DType::kFloat16);
    if (!has_levels) {
      m.weights = Advanced(problem.b.data, Index{segment.begin} * problem.run, DType::kFloat16);
      m.pitch = problem.chunks;
      continue;
    }
    const PackedWeights& packed = problem.packed;
    m.weights = packed.levels.data;
    m.pitch = packed.levels.column_step / kLevelsInChunk;
    m.scales = packed.scales;
    m.zeros = packed.zeros;
    m.block = MakeSmallDivisor(
        std::min<Index>(CeilDiv(packed.block.value, kLevelsInChunk), params.chunks));
    m.signs = packed.sign * 0x11111111U;
    m.default_zero = packed.default_zero;
    const auto shared = [](const StreamedMatrix& of) {
      return std::tie(of.scales.row_step, of.zeros.row_step, of.block.value, of.signs,
                      of.default_zero);
    };
    if (shared(m) != shared(params.matrices[0]) || !IsAligned(m.weights)) return false;
  }
  return true;
}

absl::StatusOr<bool> Streamer::Launch(StreamingParams params, void* stream) const {
  const int waves = kStreamingThreads / function_->lanes();
  const int step = params.is_gated ? 2 : 1;
  params.wave_units = static_cast<int>(CeilDiv(params.chunks, int64_t{kUnitChunks} * waves));
  // The spare unit spreads the rows over the banks.
  params.x_pitch = (params.wave_units * waves * params.x_chunks / params.chunks + 1) * kUnitChunks;
  params.team = kStreamingThreads / static_cast<int>(std::bit_ceil<unsigned>(params.rows));
  params.block_tiles = static_cast<int>(std::min<int64_t>(
      CeilDiv(params.tiles / step, properties_->multiprocessors * Knob("K_PER_SM", 1)) * step,
      kMostBlockTiles));
  const Grid grid = {
      .x = CeilDiv(params.tiles, params.block_tiles),
      .threads = kStreamingThreads,
      .shared_bytes = arrival_bytes_ + params.rows * (int64_t{params.x_pitch} * kChunkBytes +
                                     int64_t{params.block_tiles} * waves * kFragment * 4)};
  // Later blocks would fetch too early to gain.
  if (grid.x <= properties_->multiprocessors * Knob("K_PER_SM", 1)) {
    params.prefetched_tiles =
        static_cast<int>(kPrefetchedBytes / (int64_t{kFragment} * params.chunks * kChunkBytes));
  }
  constexpr int64_t kStaticBytes = 256;
  if (grid.shared_bytes + kStaticBytes > properties_->max_shared_bytes) return false;
  RETURN_IF_ERROR(function_->Launch(grid, params, stream));
  return true;
}

}  // namespace onnxopt::hip

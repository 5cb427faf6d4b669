#include "runtime/hip/products/engine.h"

#include <algorithm>
#include <limits>

#include "absl/strings/match.h"
#include "runtime/hip/driver.h"
#include "runtime/hip/products/tuner.h"
#include "runtime/hip/registry.h"

namespace onnxopt::hip {
namespace {

constexpr double kLeastTimedOperations = 2e6;  // Below it, every method takes one launch's time.
constexpr size_t kMostTimedMethods = 32;
constexpr double kNoise = 1.01;  // A later method, which the model rates lower, must beat this.
// Loading a library costs start-up time and GPU memory, and its kernels do not overlap with their
// neighbours. So it is tried only on long products, and must win clearly.
constexpr double kLeastLibraryMicroseconds = 20;
constexpr double kLibraryHandicapMicroseconds = 4;

constexpr char kLibraryPrefix[] = "library ";

int SegmentCount(const ProductParams& problem) {
  return static_cast<int>(std::count_if(problem.segments, problem.segments + kMaxSegments,
                                        [](const Segment& s) { return s.out.data != nullptr; }));
}

int SegmentColumns(const ProductParams& problem, int index) {
  const int end =
      index + 1 < SegmentCount(problem) ? problem.segments[index + 1].begin : problem.columns;
  return end - problem.segments[index].begin;
}

ProductParams OneSegment(const ProductParams& problem, int index, int element_bytes) {
  ProductParams part = problem;
  const Index begin = problem.segments[index].begin;
  part.columns = SegmentColumns(problem, index);
  std::fill(part.segments, part.segments + kMaxSegments, Segment());
  part.segments[0] = {problem.segments[index].out, 0};
  part.b.data = static_cast<const char*>(part.b.data) + begin * part.b.image_step * element_bytes;
  if (void*& bias = part.epilogue.bias.data)
    bias = static_cast<char*>(bias) + begin * element_bytes;
  return part;
}

bool HasEvenRows(const ProductParams& problem, const Plane& plane) {
  return plane.data == nullptr || problem.rows <= problem.pixels.value ||
         plane.image == plane.row * problem.pixels.value;
}

LaunchPlace PlaceOf(const KernelContext& context) {
  return {context.stream(), context.workspace()};
}

template <typename Test>
bool AllBatchAxes(const ProductParams& problem, const Test& test) {
  return std::all_of(problem.batch, problem.batch + problem.batch_rank,
                     [&](const BatchAxis& axis) { return test(axis.steps); });
}

}  // namespace

struct ProductEngine::Choice : KernelState {
  Alignment alignment;
  ProductMethod method;
};

absl::StatusOr<int> Coordinate(int64_t size) {
  if (size > (int64_t{1} << 31) - (1 << 16) || size < -(int64_t{1} << 30)) {
    return Unsupported("a size of ", size,
                       " is more than the GPU's product kernels take; pin the node to the CPU");
  }
  return static_cast<int>(size);
}

bool FitsOneLaunch(int64_t batch, int64_t rows, int64_t columns) {
  // In the smallest tiles, which make the most blocks.
  return batch * CeilDiv(rows, 16) * CeilDiv(columns, 32) <= kMostBlocks;
}

absl::Span<std::unique_ptr<KernelState>> StatesOfParts(KernelContext& context, size_t count) {
  struct Parts : KernelState {
    std::vector<std::unique_ptr<KernelState>> states;
  };
  if (context.state() == nullptr) context.state() = std::make_unique<Parts>();
  auto& states = static_cast<Parts&>(*context.state()).states;
  states.resize(count);
  return absl::MakeSpan(states);
}

absl::Status SetDepth(ProductParams& problem, absl::Span<const int64_t> taps, int chunk_width) {
  int64_t chunks = 1;
  for (size_t i = 0; i < taps.size(); ++i) {
    const int64_t size = i + 1 < taps.size() ? taps[i] : CeilDiv(taps[i], chunk_width);
    problem.taps[i] = MakeSmallDivisor(size);
    chunks *= size;
  }
  RETURN_IF_ERROR(Coordinate(chunks * chunk_width).status());
  problem.chunks = static_cast<int>(chunks);
  problem.run = static_cast<int>(taps.back());
  return absl::OkStatus();
}

absl::StatusOr<ProductEngine> ProductEngine::Create(Gpu& gpu, const ProductForm& form) {
  ProductEngine engine;
  engine.gpu_ = &gpu;
  engine.form_ = form;
  ASSIGN_OR_RETURN(engine.tilings_, Tilings::Create(gpu, form));
  if (gpu.vendor_libraries() && IsFloat(form.dtype) && BitWidth(form.dtype) <= 32 &&
      form.depth_axes == kMinDepthAxes && !form.transposed && form.right_loader.empty()) {
    ASSIGN_OR_RETURN(const std::string type, DeviceType(form.dtype));
    engine.finish_ = gpu.Require(
        {"products/problem.hip", absl::StrCat("FinishProduct<", type, ">"), "ProductParams"});
  }
  return engine;
}

void ProductEngine::DescribeStores(ProductParams& problem) const {
  const int width = form_.chunk_width();
  const auto is_even = [&](const Plane& plane) {
    return plane.data == nullptr || (IsAligned(plane.data) && plane.column == 1 &&
                                     plane.row % width == 0 && plane.image % width == 0);
  };
  const Epilogue& epilogue = problem.epilogue;
  problem.even_rows = HasEvenRows(problem, problem.segments[0].out);
  problem.vector_stores =
      problem.columns % width == 0 && is_even(epilogue.bias) && epilogue.bias.row == 0 &&
      is_even(epilogue.residual) && HasEvenRows(problem, epilogue.residual) &&
      std::all_of(problem.segments, problem.segments + kMaxSegments,
                  [&](const Segment& segment) { return is_even(segment.out); }) &&
      AllBatchAxes(problem, [&](const BatchOffsets& steps) {
        return steps.out % width == 0 && steps.bias % width == 0 && steps.residual % width == 0;
      });
}

ProductEngine::Alignment ProductEngine::AlignmentOf(const ProductParams& problem) const {
  const int width = form_.chunk_width();
  const ProductOperand& a = problem.a;
  const OperandAxis& last = a.axes[kMinDepthAxes - 1];
  const bool aligned = IsAligned(a.data) && AllBatchAxes(problem, [&](const BatchOffsets& steps) {
                         return steps.a % width == 0 && steps.b % width == 0;
                       });
  const Index images =
      CeilDiv(problem.rows, Index{a.axes[0].positions.value} * a.axes[1].positions.value);
  Alignment alignment;
  alignment.contiguous = form_.contiguous && aligned && last.step == 1 && last.dilation == 1 &&
                         last.positions.value == 1 && last.pad == 0 && last.extent == problem.run &&
                         problem.run % width == 0 && a.image_step % width == 0 &&
                         a.axes[0].step % width == 0 && a.axes[1].step % width == 0 &&
                         images * a.image_step <= std::numeric_limits<int32_t>::max();
  alignment.libraries = finish_ != nullptr && aligned && IsAligned(problem.b.data) &&
                        problem.vector_stores && problem.even_rows;
  return alignment;
}

std::string ProductEngine::KeyOf(const ProductParams& problem, Alignment alignment) const {
  // The sizes of packed weights never vary.
  const auto sized = [&](int64_t size) { return form_.packed ? size : SizeClass(size); };
  const Epilogue& epilogue = problem.epilogue;
  std::string key =
      absl::StrCat("product ", DTypeName(form_.dtype), " ", SizeClass(BatchCount(problem)), "x",
                   SizeClass(problem.rows), "x", sized(problem.columns), "x", sized(problem.chunks),
                   " curve ", epilogue.curve.family, " flags ");
  for (const bool flag : {form_.packed, form_.transposed, alignment.contiguous, alignment.libraries,
                          problem.vector_stores, epilogue.bias.data != nullptr,
                          epilogue.residual.data != nullptr, SegmentCount(problem) > 1}) {
    key += flag ? '1' : '0';
  }
  for (int i = 0; i + 1 < form_.depth_axes; ++i) {
    absl::StrAppend(&key, " ", problem.taps[i].value, "/", problem.a.axes[i].stride);
  }
  return key + form_.right_loader;
}

std::vector<ProductMethod> ProductEngine::VendorMethods(const ProductParams& problem,
                                                        int64_t workspace_bytes) const {
  const int bytes = BitWidth(form_.dtype) / 8;
  std::vector<std::vector<LibraryMethod>> parts;  // By segment.
  size_t count = std::numeric_limits<size_t>::max();
  for (int i = 0; i < SegmentCount(problem); ++i) {
    const ProductParams part = OneSegment(problem, i, bytes);
    parts.push_back(LibraryMethods({*gpu_, form_.dtype, part, workspace_bytes}));
    std::erase_if(parts.back(), [&](const LibraryMethod& method) {
      return !method.finishes &&
             (problem.batch_rank > 0 || Index{problem.rows} * problem.columns > INT32_MAX);
    });
    count = std::min(count, parts.back().size());
  }
  std::vector<ProductMethod> methods;
  for (size_t index = 0; index < count; ++index) {
    std::vector<LibraryMethod> chosen;
    chosen.reserve(parts.size());
    for (const std::vector<LibraryMethod>& part : parts) chosen.push_back(part[index]);
    const auto launch = [this, chosen, bytes](const ProductParams& whole,
                                              const LaunchPlace& place) {
      RETURN_IF_ERROR(BeforeLibraryCall());
      for (size_t i = 0; i < chosen.size(); ++i) {
        ProductParams part = OneSegment(whole, static_cast<int>(i), bytes);
        RETURN_IF_ERROR(chosen[i].method.launch(part, place));
        if (chosen[i].finishes) continue;
        part.epilogue.alpha = 1;
        part.column_tiles = MakeSmallDivisor(part.columns / form_.chunk_width());
        RETURN_IF_ERROR(finish_->Launch(GridFor(Index{part.rows} * part.column_tiles.value), part,
                                        place.stream));
      }
      return absl::OkStatus();
    };
    methods.push_back({kLibraryPrefix + chosen[0].method.name, launch});
  }
  return methods;
}

std::string ProductEngine::Search(const ProductParams& problem, Alignment alignment,
                                  const std::vector<ProductMethod>& own,
                                  const LaunchPlace& place) const {
  Tuner& tuner = gpu_->Shared<Tuner>();
  std::string best = own[0].name;
  double best_time = std::numeric_limits<double>::infinity();
  const auto consider = [&](const ProductMethod& method, double handicap) {
    const std::optional<double> time =
        tuner.Time([&](void* stream) { return method.launch(problem, {stream, place.workspace}); },
                   place.stream);
    if (time && (*time + handicap) * kNoise < best_time) {
      best = method.name;
      best_time = *time + handicap;
    }
  };
  for (size_t i = 0; i < std::min(own.size(), kMostTimedMethods); ++i) consider(own[i], 0);
  if (alignment.libraries && best_time >= kLeastLibraryMicroseconds) {
    for (const ProductMethod& method : VendorMethods(problem, std::ssize(place.workspace))) {
      consider(method, kLibraryHandicapMicroseconds);
    }
  }
  return best;
}

absl::StatusOr<ProductMethod> ProductEngine::Choose(const ProductParams& problem,
                                                    Alignment alignment,
                                                    const LaunchPlace& place) const {
  const int64_t workspace_bytes = std::ssize(place.workspace);
  const std::vector<ProductMethod> own =
      tilings_.Methods(problem, alignment.contiguous, workspace_bytes);
  Tuner& tuner = gpu_->Shared<Tuner>();
  const double operations = 2.0 * static_cast<double>(BatchCount(problem)) * problem.rows *
                            problem.columns * problem.chunks * form_.chunk_width();
  if (gpu_->properties().emulated || operations < kLeastTimedOperations) {
    return own[gpu_->Pick(0, std::ssize(own))];
  }

  ASSIGN_OR_RETURN(const std::string name, tuner.Choose(KeyOf(problem, alignment), [&] {
    return Search(problem, alignment, own, place);
  }));
  // A choice that was made for other sizes of the class, or other libraries, may not be on offer.
  const bool is_library = absl::StartsWith(name, kLibraryPrefix) && alignment.libraries;
  for (const ProductMethod& method : is_library ? VendorMethods(problem, workspace_bytes) : own) {
    if (method.name == name) return method;
  }
  return own[0];
}

absl::Status ProductEngine::Run(ProductParams problem, std::unique_ptr<KernelState>& state,
                                KernelContext& context) const {
  if (problem.rows == 0 || problem.columns == 0 || BatchCount(problem) == 0)
    return absl::OkStatus();
  DescribeStores(problem);
  const Alignment alignment = AlignmentOf(problem);
  if (state == nullptr) {
    auto choice = std::make_unique<Choice>();
    choice->alignment = alignment;
    ASSIGN_OR_RETURN(choice->method, Choose(problem, alignment, PlaceOf(context)));
    state = std::move(choice);
  }
  const auto& choice = static_cast<const Choice&>(*state);
  Remark(choice.method.name);
  if (!alignment.contiguous)
    Remark(form_.packed ? "its input is not whole, aligned chunks of channels"
                        : "it has no plain constant weights");
  if (!problem.vector_stores) Remark("its result is not whole, aligned chunks of columns");
  if (choice.alignment == alignment) return choice.method.launch(problem, PlaceOf(context));
  // The caller's memory has moved. This run may be recorded, so nothing is timed.
  return RunPart(problem, context);
}

absl::Status ProductEngine::RunPart(ProductParams problem, KernelContext& context) const {
  DescribeStores(problem);
  const bool contiguous = AlignmentOf(problem).contiguous;
  return tilings_.Methods(problem, contiguous, std::ssize(context.workspace()))[0].launch(
      problem, PlaceOf(context));
}

}  // namespace onnxopt::hip

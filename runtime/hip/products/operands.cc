#include "runtime/hip/products/operands.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <future>
#include <limits>
#include <numbers>

#include "passes/fusion/patterns.h"
#include "runtime/hip/products/persistent.hip"

namespace onnxopt::hip {
namespace {

static_assert(kMaxSharedProducts <= kMaxSegments);

constexpr int64_t kBytesPerThread = 256 << 10;
constexpr int64_t kMostThreads = 8;

Curve CurveOf(const ProductMatch& match) {
  using Kind = Activation::Kind;
  if (match.step != 0)
    return {.family = Curve::kLevels,
            .a = match.step,
            .c = match.lowest,
            .d = match.lowest + UINT8_MAX};
  const Activation& activation = match.activation;
  switch (activation.kind) {
    case Kind::kNone:
      break;
    case Kind::kRelu:
      return {.family = Curve::kClamp, .d = std::numeric_limits<float>::infinity()};
    case Kind::kClip:
      return {.family = Curve::kClamp, .c = activation.alpha, .d = activation.beta};
    case Kind::kLeakyRelu:
      return {.family = Curve::kLeaky, .c = activation.alpha};
    case Kind::kSigmoid:
      return {.family = Curve::kLogistic, .a = 1, .c = 1};
    case Kind::kTanh:
      return {.family = Curve::kTanh};
    case Kind::kHardSigmoid:
      return {.family = Curve::kHard, .a = 1, .c = activation.alpha, .d = activation.beta};
    case Kind::kHardSwish:
      return {.family = Curve::kHard, .b = 1, .c = 1.0F / 6, .d = 0.5F};
    case Kind::kGelu:
      return {.family = Curve::kGelu};
    case Kind::kGeluTanh: {
      const float slope = std::sqrt(8 / std::numbers::pi_v<float>);
      return {.family = Curve::kLogistic, .b = 1, .c = slope, .d = slope * 0.044715F};
    }
    case Kind::kSwish:
      return {.family = Curve::kLogistic, .b = 1, .c = activation.alpha};
  }
  return {};
}

// To the nearest, as RoundToTf32 does on the GPU.
uint32_t RoundedToTf32(uint32_t bits) {
  return (bits & 0x7fffffffU) > 0x7f800000U ? bits | 0x400000U : (bits + 0x1000U) & ~0x1fffU;
}

// Goes in blocks, because the rows of a matrix on the right of a product are its columns.
template <typename Word>
void PackRun(const ProductOperand& from, Index offset, Index step, int run, int64_t rows, Word* to,
             Index pitch) {
  constexpr int kBlock = 32;
  const auto* source = static_cast<const std::byte*>(from.data) + offset * sizeof(Word);
  for (int64_t top = 0; top < rows; top += kBlock) {
    for (int first = 0; first < run; first += kBlock) {
      for (int64_t row = top; row < std::min(rows, top + kBlock); ++row) {
        for (int i = first; i < std::min(run, first + kBlock); ++i) {
          std::memcpy(to + row * pitch + i,
                      source + (row * from.image_step + i * step) * sizeof(Word), sizeof(Word));
        }
      }
    }
  }
}

template <typename Word>
void PackAs(const ProductParams& problem, int axes, int64_t rows, Word* to) {
  constexpr int kWidth = kChunkBytes / sizeof(Word);
  const int run_chunks = problem.taps[axes - 1].value;
  for (int chunk = 0; chunk < problem.chunks; chunk += run_chunks) {
    Index offset = 0;
    for (int i = axes - 2, rest = chunk / run_chunks; i >= 0; rest /= problem.taps[i--].value) {
      offset += rest % problem.taps[i].value * problem.b.axes[i].step;
    }
    PackRun(problem.b, offset, problem.b.axes[axes - 1].step, problem.run, rows,
            to + Index{chunk} * kWidth, Index{problem.chunks} * kWidth);
  }
}

}  // namespace

absl::StatusOr<std::vector<ProductSlots>> ReadProductSlots(const KernelRequest& request) {
  const Node& node = request.node;
  if (node.domain != kPlanDomain) {
    ProductSlots slots;
    slots.product = &node;
    slots.of_integers = node.Is("MatMulInteger") || node.Is("ConvInteger");
    if (node.input(2) != nullptr && !slots.of_integers) slots.bias = 2;
    ASSIGN_OR_RETURN(slots.packed, ReadPackedWeights({.product = const_cast<Node*>(&node)}, node,
                                                     request.shapes));
    if (slots.packed) slots.right = -1;
    if (slots.packed) slots.bias = slots.packed->bias_slot;
    return std::vector<ProductSlots>{slots};
  }
  if (!FusedKindOf(node)) return Invalid("the model does not define the function ", node.op);
  const FusedCall call(node);
  ASSIGN_OR_RETURN(const std::vector<ProductMatch> matches, ReadProductCall(call, request.shapes));
  std::vector<ProductSlots> products;
  for (const ProductMatch& match : matches) {
    const Node& product = *match.product;
    if (product.Is("Conv") != (FusedKindOf(node) == FusedKind::kConv) ||
        matches.size() > kMaxSegments) {
      return Invalid("the function ", node.op, " does not hold what its name says");
    }
    products.push_back({&product, call.InputSlot(match.left), call.InputSlot(match.right),
                        call.InputSlot(match.bias != nullptr ? match.bias : product.input(2)),
                        call.InputSlot(match.residual), match.residual_last, CurveOf(match)});
    ProductSlots& slots = products.back();
    slots.turned = match.transposed && match.dequantize == nullptr;
    slots.reshapes = match.reshapes;
    ASSIGN_OR_RETURN(slots.packed, ReadPackedWeights(match, node, request.shapes));
    if (slots.packed) slots.right = -1;
    if (IsQuantizedProduct(product) && match.bias == nullptr) slots.bias = slots.packed->bias_slot;
  }
  return products;
}

const Tensor* PackableWeights(const KernelRequest& request, absl::Span<const ProductSlots> products,
                              int slot) {
  const bool read_otherwise =
      std::any_of(products.begin(), products.end(), [&](const ProductSlots& slots) {
        return slots.left == slot || slots.bias == slot || slots.residual == slot;
      });
  const Value* value = slot >= 0 ? request.node.input(slot) : nullptr;
  if (request.ImageIn(slot) != nullptr) value = StreamedWeight(*value);
  const Tensor* weights = value != nullptr ? value->constant() : nullptr;
  const bool fits =
      weights != nullptr && weights->size() > 0 && weights->size() < kMaxPackedWeights;
  return fits && !read_otherwise && IsFloat(weights->dtype()) && BitWidth(weights->dtype()) <= 32
             ? weights
             : nullptr;
}

void PackWeights(const Gpu& gpu, const ProductParams& problem, const ProductForm& form,
                 int64_t rows, std::vector<std::byte>& packed) {
  const int64_t row_bytes = int64_t{problem.chunks} * kChunkBytes;
  const size_t start = packed.size();
  packed.resize(start + rows * row_bytes);
  const auto pack = [&](int64_t first, int64_t count) {
    ProductParams part = problem;
    part.b.data = static_cast<const std::byte*>(part.b.data) +
                  first * part.b.image_step * BitWidth(form.dtype) / 8;
    std::byte* to = &packed[start + first * row_bytes];
    if (form.dtype != DType::kFloat32) {
      return PackAs(part, form.depth_axes, count, reinterpret_cast<uint16_t*>(to));
    }
    auto* words = reinterpret_cast<uint32_t*>(to);
    PackAs(part, form.depth_axes, count, words);
    if (gpu.RoundsToTf32(form.dtype)) {
      const int64_t total = count * row_bytes / sizeof(*words);
      std::transform(words, words + total, words, RoundedToTf32);
    }
  };
  // Packing is most of the time that a large model takes to load.
  const int64_t share =
      CeilDiv(rows, std::clamp<int64_t>(rows * row_bytes / kBytesPerThread, 1, kMostThreads));
  std::vector<std::future<void>> others;
  for (int64_t first = share; first < rows; first += share) {
    others.push_back(std::async(pack, first, std::min(share, rows - first)));
  }
  pack(0, share);
  for (std::future<void>& other : others) other.get();
}

bool AreFinite(absl::Span<const std::byte> packed, DType dtype) {
  const size_t bytes = BitWidth(dtype) / 8;
  const uint16_t exponent = dtype == DType::kFloat16 ? 0x7c00 : 0x7f80;
  bool finite = true;
  for (size_t end = bytes; end <= packed.size(); end += bytes) {
    uint16_t top = 0;
    std::memcpy(&top, &packed[end - sizeof(top)], sizeof(top));
    finite &= (top & exponent) != exponent;
  }
  return finite;
}

void PadRows(const Gpu& gpu, std::vector<std::byte>& packed, int64_t rows) {
  if (gpu.architecture().features.copy_engine && rows % 8 == 0)
    packed.resize(packed.size() / rows * CeilDiv(rows, kShuffledColumns) * kShuffledColumns);
}

absl::StatusOr<std::optional<PackedPlace>> PackedPlace::Keep(const KernelRequest& request, int slot,
                                                             absl::Span<const std::byte> packed) {
  PackedPlace place;
  WeightImage* image = request.ImageIn(slot);
  if (image == nullptr) {
    ASSIGN_OR_RETURN(place.held_, request.gpu.Hold(packed.data(), std::ssize(packed)));
    return place;
  }
  if (std::ssize(packed) != image->bytes.byte_size()) return std::nullopt;
  std::memcpy(image->bytes.mutable_data(), packed.data(), packed.size());
  image->is_filled = true;
  place.streamed_slot_ = slot;
  return place;
}

void UsePackedWeights(ProductParams& problem, const ProductForm& form, const void* data) {
  problem.b.data = data;
  Index step = 1;
  for (int i = form.depth_axes - 1; i >= 0; --i) {
    problem.b.axes[i].step = step;
    step *= Index{problem.taps[i].value} * (i == form.depth_axes - 1 ? form.chunk_width() : 1);
  }
  problem.b.image_step = step;
}

}  // namespace onnxopt::hip

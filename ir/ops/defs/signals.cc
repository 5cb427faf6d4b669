// Operators on signals and text.
#include <algorithm>

#include "ir/ops/defs/family.h"
#include "onnxopt/weights.h"

namespace onnxopt {
namespace {

absl::Status WindowFunction(Site& site) {
  ASSIGN_OR_RETURN(const Dim size, site.Scalar(0));
  return site.Set(0, site.TypeAttribute("output_datatype", DType::kFloat32), Shape{size});
}

absl::Status MelWeightMatrix(Site& site) {
  ASSIGN_OR_RETURN(const Dim bins, site.Scalar(0));
  ASSIGN_OR_RETURN(const Dim length, site.Scalar(1));
  return site.Set(0, site.TypeAttribute("output_datatype", DType::kFloat32),
                  Shape{FloorDiv(length, 2) + 1, bins});
}

absl::Status CheckRealOrComplex(const Site& site) {
  if (site.shape(0) == nullptr ||
      (!Below(site.shape(0)->back(), 1) && !Below(2, site.shape(0)->back()))) {
    return absl::OkStatus();
  }
  return Invalid("the last axis of ", site[0].ToString(), " must have size 1 or 2");
}

absl::Status Dft(Site& site) {
  RETURN_IF_ERROR(site.CheckRank(0, 2, INT_MAX));
  RETURN_IF_ERROR(CheckRealOrComplex(site));
  if (site.shape(0) == nullptr) return site.Set(std::nullopt);
  Shape shape = *site.shape(0);
  const bool onesided = site.node().GetInt("onesided", 0) != 0;
  const bool to_real = onesided && site.node().GetInt("inverse", 0) != 0;
  shape.back() = to_real ? 1 : 2;
  ASSIGN_OR_RETURN(
      const Dim given,
      site.has(2) ? site.Scalar(2) : Dim(site.node().GetInt("axis", site.opset() < 20 ? 1 : -2)));
  if (!given.is_constant()) {
    for (size_t i = 0; i + 1 < shape.size() && (onesided || site.has(1)); ++i)
      shape[i] = Dim::Unknown();
    return site.Set(std::move(shape));
  }
  ASSIGN_OR_RETURN(const int axis, NormalizeAxis(given.lower_bound(), std::ssize(shape)));
  if (axis + 1 == std::ssize(shape)) return Invalid("the last axis cannot be transformed");
  ASSIGN_OR_RETURN(const Dim length,
                   site.has(1) ? site.Scalar(1) : (to_real ? (shape[axis] - 1) * 2 : shape[axis]));
  if (Below(length, 1)) return Invalid("the length of the transform must be positive");
  shape[axis] = onesided && !to_real ? FloorDiv(length, 2) + 1 : length;
  return site.Set(std::move(shape));
}

Finding DisputeDft(const Operands& in) {
  const bool open = in.node().GetInt("inverse", 0) != 0 && in.node().GetInt("onesided", 0) != 0;
  return open ? OverSizes("the inverse of a one-sided transform") : std::nullopt;
}

absl::Status AdaptDft(Expansion& b, Node& /*copy*/, DType /*dtype*/) {
  return MeaningChanged(b.Crosses(20));
}

absl::Status Stft(Site& site) {
  RETURN_IF_ERROR(site.CheckRank(0, 2, 3));
  if (site.shape(0) != nullptr && site.shape(0)->size() == 3)
    RETURN_IF_ERROR(CheckRealOrComplex(site));
  RETURN_IF_ERROR(site.CheckRank(2, 1));
  ASSIGN_OR_RETURN(const Dim step, site.Scalar(1));
  ASSIGN_OR_RETURN(Dim length, site.has(3) ? site.Scalar(3) : site.dim(0, 1));
  if (site.has(2)) {
    if (site.has(3)) RETURN_IF_ERROR(site.CheckShape(2, {length}));
    length = site.dim(2, 0);
  }
  if (Below(step, 1) || Below(length, 1) || Below(site.dim(0, 1), length)) {
    return Invalid("frames of ", length.ToString(), " every ", step.ToString(), " do not fit ",
                   site[0].ToString());
  }
  const bool onesided = site.node().GetInt("onesided", 1) != 0;
  return site.Set(Shape{site.dim(0, 0), FloorDiv(site.dim(0, 1) - length, step) + 1,
                        onesided ? FloorDiv(length, 2) + 1 : length, 2});
}

absl::Status StringNormalizer(Site& site) {
  RETURN_IF_ERROR(site.CheckRank(0, 1, 2));
  std::optional<Shape> shape = site[0].shape;
  if (shape) shape->back() = Dim::Unknown();
  return site.Set(0, DType::kString, std::move(shape));
}

absl::Status StringSplit(Site& site) {
  std::optional<Shape> shape = site[0].shape;
  RETURN_IF_ERROR(site.Set(1, DType::kInt64, shape));
  if (shape) shape->push_back(Dim::Unknown());
  return site.Set(0, DType::kString, std::move(shape));
}

absl::Status TfIdfVectorizer(Site& site) {
  RETURN_IF_ERROR(site.CheckRank(0, 1, 2));
  const absl::Span<const int64_t> columns = site.node().GetInts("ngram_indexes");
  if (columns.empty() || std::ranges::min(columns) < 0) {
    return Invalid("ngram_indexes must be given, and none may be negative");
  }
  std::optional<Shape> shape = site[0].shape;
  if (shape) shape->back() = Dim(std::ranges::max(columns)) + 1;
  return site.Set(0, DType::kFloat32, std::move(shape));
}

Demand TfIdfDemand(const Operands& in, const Fact& result) {
  const auto attribute = [&](std::string_view name) {
    return std::max(1.0, static_cast<double>(in.node().GetInt(name, 1)));
  };
  return {std::max(Extent(in[0]), Extent(result)) * attribute("max_gram_length") *
          attribute("max_skip_count") * 32};
}

absl::Status RegexFullMatch(Site& site) { return site.Set(0, DType::kBool, site[0].shape); }

Demand RegexDemand(const Operands& in, const Fact& /*result*/) {
  constexpr double kMostRepeats = 1000;  // That RE2 unrolls.
  const std::string_view pattern = in.node().GetString("pattern", "");
  const bool repeats = pattern.find('{') != std::string_view::npos;
  const double states = static_cast<double>(pattern.size()) * (repeats ? kMostRepeats : 1);
  return {in[0].constant ? states * static_cast<double>(HeldBytes(*in[0].constant)) : 0};
}

}  // namespace

void AddSignalOps(OpRegistry& ops) {
  // clang-format off
  const Cost transform = {.flops = 32, .demand = LineByLineDemand};
  AddEach(ops, "BlackmanWindow HammingWindow HannWindow",
          {.since = 17, .inputs = WithSizes(1, k0), .infer = WindowFunction});
  ops.Add({.name = "MelWeightMatrix", .since = 17,
           .inputs = {.required = 5, .integers = k0 | k1 | k2, .host = kEverySlot},
           .infer = MelWeightMatrix});
  ops.Add({.name = "DFT", .since = 17, .inputs = WithSizes(1, k1 | k2), .infer = Dft,
           .cost = transform, .dispute = DisputeDft, .adapt = AdaptDft});
  ops.Add({.name = "STFT", .since = 17, .inputs = WithSizes(2, k1 | k3, k0 | k2), .infer = Stft,
           .cost = transform});

  ops.Add({.name = "RegexFullMatch", .since = 20, .infer = RegexFullMatch,
           .cost = {.demand = RegexDemand}});
  ops.Add({.name = "StringConcat", .since = 20, .inputs = {2, kEverySlot}, .infer = InferBroadcast});
  ops.Add({.name = "StringNormalizer", .since = 10, .infer = StringNormalizer});
  ops.Add({.name = "StringSplit", .since = 20, .infer = StringSplit});
  ops.Add({.name = "TfIdfVectorizer", .since = 9, .infer = TfIdfVectorizer,
           .cost = {.demand = TfIdfDemand}});
  // clang-format on
}

}  // namespace onnxopt

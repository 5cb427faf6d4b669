// Rules for operators on images, signals and text.
#include <algorithm>
#include <climits>

#include "ir/ops/resize.h"
#include "ir/ops/window.h"
#include "ir/shapes/rule.h"
#include "onnxopt/axes.h"

namespace onnxopt {
namespace {

absl::Status InferResize(Site& site) {
  if (site.shape(0) == nullptr) return site.Set(std::nullopt);
  ASSIGN_OR_RETURN(Shape shape, ResizeOutputShape(site));
  return site.Set(std::move(shape));
}

absl::Status GridSample(Site& site) {
  RETURN_IF_ERROR(site.CheckRank(1, 3, INT_MAX));
  if (site.shape(1) == nullptr) return site.Set(std::nullopt);
  Shape shape = *site.shape(1);
  RETURN_IF_ERROR(site.CheckRank(0, static_cast<int>(shape.size())));
  shape.front() = site.dim(0, 0);
  shape.back() = std::ssize(shape) - 2;
  RETURN_IF_ERROR(site.CheckShape(1, shape));
  shape.pop_back();
  shape.insert(shape.begin() + 1, site.dim(0, 1));
  return site.Set(std::move(shape));
}

absl::Status AffineGrid(Site& site) {
  std::optional<Shape> shape = site.Ints(1).values;
  if (!shape) return site.Set(std::nullopt);
  const int64_t rank = std::ssize(*shape) - 2;
  if (rank != 2 && rank != 3) return Invalid("size must have 4 or 5 entries");
  RETURN_IF_ERROR(site.CheckShape(0, {shape->front(), rank, rank + 1}));
  shape->erase(shape->begin() + 1);
  shape->emplace_back(rank);
  return site.Set(std::move(shape));
}

absl::Status Col2Im(Site& site) {
  RETURN_IF_ERROR(site.CheckRank(0, 3));
  const IntList image = site.Ints(1);
  const IntList block = site.Ints(2);
  if (!image.values || !block.values) return site.Set(std::nullopt);
  if (site[0].dims() && image.constants() && block.constants()) {
    RETURN_IF_ERROR(ReadCol2Im(site).status());
  }
  Shape shape = {site.dim(0, 0), FloorDiv(site.dim(0, 1), Product(*block.values))};
  shape.insert(shape.end(), image.values->begin(), image.values->end());
  return site.Set(std::move(shape));
}

absl::Status RoiAlign(Site& site) {
  RETURN_IF_ERROR(site.CheckRank(0, 4));
  RETURN_IF_ERROR(site.CheckRank(1, 2));
  RETURN_IF_ERROR(site.CheckShape(1, {site.dim(1, 0), 4}));
  RETURN_IF_ERROR(site.CheckShape(2, {site.dim(1, 0)}));
  return site.Set(Shape{site.dim(1, 0), site.dim(0, 1), site.node().GetInt("output_height", 1),
                        site.node().GetInt("output_width", 1)});
}

absl::Status MaxRoiPool(Site& site) {
  RETURN_IF_ERROR(site.CheckRank(0, 4));
  RETURN_IF_ERROR(site.CheckRank(1, 2));
  RETURN_IF_ERROR(site.CheckShape(1, {site.dim(1, 0), 5}));
  const absl::Span<const int64_t> pooled = site.node().GetInts("pooled_shape");
  if (pooled.size() != 2) return Invalid("pooled_shape must have two entries");
  return site.Set(Shape{site.dim(1, 0), site.dim(0, 1), pooled[0], pooled[1]});
}

absl::Status NonMaxSuppression(Site& site) {
  RETURN_IF_ERROR(site.CheckRank(1, 3));
  RETURN_IF_ERROR(site.CheckShape(0, {site.dim(1, 0), site.dim(1, 2), 4}));
  return site.Set(0, DType::kInt64, Shape{Dim::Unknown(), 3});
}

absl::Status ImageDecoder(Site& site) {
  const bool grey = site.node().GetString("pixel_format", "RGB") == "Grayscale";
  return site.Set(0, DType::kUint8, Shape{Dim::Unknown(), Dim::Unknown(), grey ? 1 : 3});
}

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

constexpr Rule kMediaRules[] = {
    {"AffineGrid", AffineGrid, 2, 0, SlotsOf(1)},
    {"BlackmanWindow", WindowFunction, 1, 0, SlotsOf(0)},
    {"Col2Im", Col2Im, 3, 0, SlotsOf(1, 2)},
    {"DFT", Dft, 1, 0, SlotsOf(1, 2)},
    {"GridSample", GridSample, 2},
    {"HammingWindow", WindowFunction, 1, 0, SlotsOf(0)},
    {"HannWindow", WindowFunction, 1, 0, SlotsOf(0)},
    {"ImageDecoder", ImageDecoder},
    {"MaxRoiPool", MaxRoiPool, 2, kEverySlot},
    {"MelWeightMatrix", MelWeightMatrix, 5, 0, SlotsOf(0, 1, 2)},
    {"NonMaxSuppression", NonMaxSuppression, 2, SlotsOf(0, 1), SlotsOf(2)},
    {"Resize", InferResize, 1, 0, SlotsOf(3)},
    {"RoiAlign", RoiAlign, 3, SlotsOf(0, 1), SlotsOf(2)},
    {"STFT", Stft, 2, SlotsOf(0, 2), SlotsOf(1, 3)},
    {"StringNormalizer", StringNormalizer},
    {"StringSplit", StringSplit},
    {"TfIdfVectorizer", TfIdfVectorizer},
    {"Upsample", InferResize},
};

}  // namespace

absl::Span<const Rule> MediaRules() { return kMediaRules; }

}  // namespace onnxopt

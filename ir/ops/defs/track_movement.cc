// Follows elements through the operators that make, select or rearrange them.
#include "ir/ops/defs/tracking.h"
#include "ir/ops/slice.h"
#include "onnxopt/axes.h"

namespace onnxopt::tracking {
namespace {

// Counts a negative index from the end. Empty when it is not known, or out of range.
std::optional<int64_t> Position(const Dim& index, int64_t size) {
  const int64_t given = index.constant().value_or(size);
  if (given < -size || given >= size) return std::nullopt;
  return given < 0 ? given + size : given;
}

}  // namespace

void Constant(Site& site) { ElementsFromConstant(Result(site)); }
void ShapeOf(Site& site) {
  const Shape& shape = *site.shape(0);
  const auto [first, last] = ReadShapeRange(site.node(), static_cast<int>(shape.size()));
  Result(site).elements.emplace(shape.begin() + first, shape.begin() + last);
}

void Size(Site& site) {
  if (site.shape(0) != nullptr) Result(site).elements = Shape{Product(*site.shape(0))};
}

void SequenceLength(Site& site) {
  if (site[0].length) Result(site).elements = Shape{*site[0].length};
}

void ConstantOfShape(Site& site) {
  const Tensor* value = site.node().Get<Tensor>("value");
  Fact fill = value != nullptr ? FactOf(*value) : Fact();
  ElementsFromConstant(fill);
  Result(site).elements.emplace(CountOf(Result(site)), fill.elements ? fill.elements->front() : 0);
}

void Range(Site& site) {
  if (!AllTracked(site) || IsReal(site.dtype(0))) return;
  Shape& elements = Result(site).elements.emplace();
  for (int64_t i = 0; i < CountOf(Result(site)); ++i) {
    elements.push_back(site[0].elements->front() + site[2].elements->front() * i);
  }
}

void Expand(Site& site) {
  if (site[0].elements && site[0].elements->size() <= static_cast<size_t>(CountOf(Result(site)))) {
    Result(site).elements = Stretched(site, 0);
  }
}

void Tile(Site& site) {
  if (site[0].elements && site.shape(0)->size() == 1) {
    const Shape& source = *site[0].elements;
    const int64_t repeats = source.empty() ? 0 : CountOf(Result(site)) / std::ssize(source);
    Result(site).elements = Strided(source, {repeats, std::ssize(source)}, {0, 1});
  }
}

void Transpose(Site& site) {
  if (!site[0].elements) return;
  const Dims dense = RowMajorStrides(DimsOf(site[0]));
  const absl::StatusOr<Axes> order = ReadPermutation(site.node(), static_cast<int>(dense.size()));
  Dims strides;
  for (const int axis : order.value_or(Axes())) strides.push_back(dense[axis]);
  Result(site).elements = Strided(*site[0].elements, DimsOf(Result(site)), strides);
}

void Slice(Site& site) {
  if (!site[0].elements) return;
  const absl::StatusOr<SliceBounds> bounds = ReadSlice(site);
  if (!bounds.ok()) return;
  Dims strides = RowMajorStrides(DimsOf(site[0]));
  int64_t first = 0;
  for (size_t axis = 0; axis < strides.size(); ++axis) {
    first += bounds->starts[axis] * strides[axis];
    strides[axis] *= bounds->steps[axis];
  }
  Result(site).elements = Strided(*site[0].elements, bounds->output, strides, first);
}

void Split(Site& site) {
  if (!site[0].elements) return;
  const absl::StatusOr<SplitSizes> split = ReadSplit(site);
  const Dims strides = RowMajorStrides(DimsOf(site[0]));
  int64_t first = 0;
  for (int slot = 0; split.ok() && slot < site.num_outputs(); ++slot) {
    if (Fact* part = site.output(slot)) {
      part->elements = Strided(*site[0].elements, DimsOf(*part), strides, first);
    }
    first += split->sizes[slot] * strides[split->axis];
  }
}

void Concat(Site& site) {
  bool any = false;
  for (int slot = 0; slot < site.size(); ++slot) {
    if (!TracksElements(site[slot])) return;
    any = any || site[slot].elements;
  }
  if (!any) return;
  const Dims dims = DimsOf(Result(site));
  const int axis = ReadAxis(site.node(), std::ssize(dims), 0).value_or(0);
  const int64_t rows = CountOf(Result(site)) > 0 ? SplitAround(dims, axis).outer : 0;
  Shape& elements = Result(site).elements.emplace();
  for (int64_t row = 0; row < rows; ++row) {
    for (int slot = 0; slot < site.size(); ++slot) {
      const std::optional<Shape>& part = site[slot].elements;
      const int64_t width = CountOf(site[slot]) / rows;
      for (int64_t i = 0; i < width; ++i) {
        elements.push_back(part ? (*part)[row * width + i] : Unknowable());
      }
    }
  }
}

void Gather(Site& site) {
  if (!AllTracked(site) || CountOf(Result(site)) == 0) return;
  const Dims dims = DimsOf(site[0]);
  const AxisSplit split = SplitAround(dims, ReadAxis(site.node(), std::ssize(dims), 0).value_or(0));
  Shape elements;
  for (int64_t outer = 0; outer < split.outer; ++outer) {
    for (const Dim& index : *site[1].elements) {
      const std::optional<int64_t> position = Position(index, split.extent);
      if (!position) return;
      const Dim* first =
          site[0].elements->data() + (outer * split.extent + *position) * split.inner;
      elements.insert(elements.end(), first, first + split.inner);
    }
  }
  Result(site).elements = std::move(elements);
}

// Only into a vector, where ScatterND and ScatterElements agree.
void Scatter(Site& site) {
  if (!AllTracked(site) || site.shape(0)->size() != 1 ||
      site[1].elements->size() != site[2].elements->size() ||
      site.node().GetString("reduction", "none") != "none") {
    return;
  }
  Shape elements = *site[0].elements;
  std::vector<bool> written(elements.size());
  for (size_t i = 0; i < site[1].elements->size(); ++i) {
    const std::optional<int64_t> position = Position((*site[1].elements)[i], std::ssize(elements));
    if (!position || written[*position]) return;  // Which of two writes stays is undefined.
    written[*position] = true;
    elements[*position] = (*site[2].elements)[i];
  }
  Result(site).elements = std::move(elements);
}

// Only along the last axis.
void OneHot(Site& site) {
  if (!AllTracked(site) || IsReal(site.dtype(0)) || site.node().GetInt("axis", -1) != -1) return;
  const int64_t depth = Result(site).shape->back().lower_bound();
  Shape elements(CountOf(Result(site)), site[2].elements->front());
  for (int64_t i = 0; i < std::ssize(*site[0].elements); ++i) {
    const std::optional<int64_t> position = Position((*site[0].elements)[i], depth);
    if (!position) return;
    elements[i * depth + *position] = site[2].elements->back();
  }
  Result(site).elements = std::move(elements);
}

}  // namespace onnxopt::tracking

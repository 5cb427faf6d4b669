#include "passes/fusion/views.h"

#include <algorithm>
#include <numeric>

#include "onnxopt/elements.h"
#include "onnxopt/op.h"
#include "onnxopt/pattern.h"
#include "onnxopt/status.h"

namespace onnxopt {
namespace {

View::Runs RunsOf(const Dim& size, const Dim& step) {
  return size == 1 ? View::Runs() : View::Runs{{size, step}};
}

}  // namespace

Axes MemoryOrder(int rank, Layout layout) {
  Axes order(rank);
  std::iota(order.begin(), order.end(), 0);
  if (layout == Layout::kChannelsLast && rank >= 3) {
    std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  }
  return order;
}

View View::Of(const Shape& shape, Layout layout) {
  View view;
  view.axes.resize(shape.size());
  const Axes order = MemoryOrder(view.rank(), layout);
  Dim step = 1;
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    view.axes[*axis] = RunsOf(shape[*axis], step);
    step = step * shape[*axis];
  }
  return view;
}

Dim View::step(int axis) const {
  const Runs& runs = axes[axis < 0 ? axis + rank() : axis];
  return runs.empty() ? 0 : runs.back().step;
}

std::optional<View> View::Reshaped(const Shape& shape) const {
  absl::InlinedVector<Run, 8> left;
  for (const Runs& runs : axes) {
    for (const Run& run : runs) {
      if (!left.empty() && left.back().step == run.step * run.size) {
        left.back() = {left.back().size * run.size, run.step};
      } else {
        left.push_back(run);
      }
    }
  }
  View view = {.offset = offset};
  view.axes.resize(shape.size());
  for (size_t axis = shape.size(); axis-- > 0;) {
    Runs& runs = view.axes[axis];
    for (Dim wanted = shape[axis]; wanted != 1;) {
      if (left.empty()) return std::nullopt;
      const Run run = left.back();
      left.pop_back();
      if (const std::optional<Dim> rest = ExactQuotient(run.size, wanted)) {
        if (*rest != 1) left.push_back({*rest, run.step * wanted});
        runs.insert(runs.begin(), {wanted, run.step});
        break;
      }
      const std::optional<Dim> more = ExactQuotient(wanted, run.size);
      if (!more) return std::nullopt;
      runs.insert(runs.begin(), run);
      wanted = *more;
    }
  }
  return left.empty() ? std::optional(std::move(view)) : std::nullopt;
}

std::optional<View> View::Moved(const Movement& movement, const Shape& result) const {
  View view = {.offset = offset};
  for (const Dim& size : result) view.axes.push_back(RunsOf(size, 0));
  for (int axis = 0; axis < rank(); ++axis) {
    const auto& [from, start, stride, is_partial] = movement[axis];
    if (is_partial) return std::nullopt;
    if (axes[axis].size() > 1) {
      Dim size = 1;
      for (const Run& run : axes[axis]) size = size * run.size;
      if (from < 0 || stride != 1 || result[from] != size) return std::nullopt;
      view.axes[from] = axes[axis];
      continue;
    }
    view.offset = view.offset + start * step(axis);
    if (from >= 0) view.axes[from] = RunsOf(result[from], stride * step(axis));
  }
  return view;
}

absl::StatusOr<Movement> MovementOf(const Value& value, const Shapes& shapes, int input) {
  const Node& node = *value.producer();
  if (!shapes[value].shape) return Unsupported("the rank of its result is not known");
  return ReadMovement({node, shapes}, *shapes[value].shape, input, value.output_index());
}

int64_t HeadRepeats(const Value& value, const Shapes& shapes) {
  const Node* node = value.producer();
  if (node == nullptr || !node->Is("Gather")) return 0;
  const Fact& source = shapes[*node->input(0)];
  const std::optional<Tensor>& owners = shapes[*node->input(1)].constant;
  const absl::StatusOr<int> axis = ReadAxis(*node, std::max(source.rank(), 0), 0);
  if (!axis.ok() || !owners || !owners->has_data() || owners->rank() != 1) return 0;
  const int64_t heads = (*source.shape)[*axis].constant().value_or(0);
  if (heads == 0 || owners->size() % heads != 0) return 0;
  const int64_t repeats = owners->size() / heads;
  for (int64_t i = 0; i < owners->size(); ++i) {
    if (LoadInt64(owners->dtype(), owners->data(), i) != i / repeats) return 0;
  }
  return repeats;
}

Value* Upstream(const Value& value, const Shapes& shapes) {
  const Node* node = value.producer();
  if (node == nullptr) return nullptr;
  return node->input(node->Is("Mul") && ScalarOf(shapes[*node->input(0)]) ? 1 : 0);
}

std::optional<View> ViewOf(const Value& value, const Value& source, Layout layout,
                           const Shapes& shapes) {
  const std::optional<Shape>& shape = shapes[value].shape;
  if (!shape) return std::nullopt;
  if (&value == &source) return View::Of(*shape, layout);
  const Value* earlier = Upstream(value, shapes);
  std::optional<View> view = earlier ? ViewOf(*earlier, source, layout, shapes) : std::nullopt;
  if (!view) return std::nullopt;
  const Node& node = *value.producer();
  if (IsView(node) || node.Is("Mul") || node.Is("Div")) return view->Reshaped(*shape);
  if (const int64_t repeats = HeadRepeats(value, shapes); repeats > 1) {
    view->axes[*ReadAxis(node, view->rank(), 0)].push_back({repeats, 0});
    return view;
  }
  const absl::StatusOr<Movement> movement = MovementOf(value, shapes);
  return movement.ok() ? view->Moved(*movement, *shape) : std::nullopt;
}

}  // namespace onnxopt

// Inference through If, Loop, Scan and SequenceMap.
#include <algorithm>

#include "ir/shapes/tracking.h"
#include "ir/shapes/walker.h"
#include "onnxopt/axes.h"

namespace onnxopt {
namespace {

// Every round of an outer loop repeats the rounds of the inner ones. Past this many nodes, carried
// values start out with no shape, so that one round is enough.
constexpr int64_t kMaxRepeatedNodes = 1'000'000;

Fact Scalar(DType dtype) {
  Fact fact;
  fact.kind = TypeKind::kTensor;
  fact.dtype = dtype;
  fact.shape.emplace();
  return fact;
}

// The fact of a value that changes from one iteration to the next, at its start.
Fact Varying(const Fact& initial, const Type& declared) {
  Fact fact = initial.kind == TypeKind::kUnknown ? FactOf(declared) : initial;
  fact.source = Source::kData;
  fact.elements.reset();
  fact.constant.reset();
  return fact;
}

const Fact& Result(const Graph& graph, int slot, const Frame& frame) {
  static const Fact* const kNothing = new Fact;
  const Value* value = graph.return_node().input(slot);
  return value != nullptr ? frame.shapes[*value] : *kNothing;
}

// A carried value's sizes are either what they were at first, or unknowns that `widened` marks by
// axis. Returns whether `fact` had to change to cover `next`.
bool Widen(Fact& fact, const Fact& next, std::vector<bool>& widened) {
  bool changed = false;
  const auto change = [&](auto& field, auto value) {
    field = std::move(value);
    changed = true;
  };
  if (fact.kind == TypeKind::kUnknown) return false;
  if (fact.length == 0 && next.kind == fact.kind && next.length != 0) {
    change(fact.shape, next.shape);
    fact.length = std::nullopt;
  }
  if (fact.length && fact.length != next.length) change(fact.length, std::nullopt);
  if (!fact.shape || (next.length == 0 && next.kind == fact.kind)) return changed;
  if (!next.shape || next.shape->size() != fact.shape->size()) {
    change(fact.shape, std::nullopt);
    return true;
  }
  widened.resize(fact.shape->size());
  for (size_t axis = 0; axis < widened.size(); ++axis) {
    if (widened[axis] || (*fact.shape)[axis] == (*next.shape)[axis]) continue;
    change((*fact.shape)[axis], Dim::Unknown());
    widened[axis] = true;
  }
  return changed;
}

// What a body's value is to the graph outside: the unknowns of one iteration mean nothing there.
Fact Escaped(const Fact& inner, const Fact& initial) {
  Fact fact = Varying(inner, {});
  for (size_t axis = 0; fact.shape && axis < fact.shape->size(); ++axis) {
    Dim& size = (*fact.shape)[axis];
    const bool outer =
        initial.shape && axis < initial.shape->size() && (*initial.shape)[axis] == size;
    if (size.depends_on_data() && !outer) size = Dim::Unknown();
  }
  return fact;
}

absl::Status SetStacked(Site& site, int slot, const Fact& item, const Dim& count, int64_t axis) {
  std::optional<Shape> shape = item.is_tensor() ? Escaped(item, {}).shape : std::nullopt;
  if (shape) {
    ASSIGN_OR_RETURN(const int position, NormalizeAxis(axis, std::ssize(*shape) + 1));
    shape->insert(shape->begin() + position, count);
  }
  return site.Set(slot, item.dtype, std::move(shape));
}

bool IsTrue(const Fact& fact) {
  return fact.elements && fact.elements->size() == 1 && fact.elements->front() == 1;
}

// Whether the body's condition is true in every iteration that starts with a true one.
bool NeverBreaks(const Graph& body, const Frame& frame) {
  const Value* condition = body.outputs()[0];
  while (condition != nullptr && condition->producer() != nullptr &&
         condition->producer()->Is("Identity")) {
    condition = condition->producer()->input(0);
  }
  return condition == body.inputs()[1] || IsTrue(Result(body, 0, frame));
}

}  // namespace

absl::Status Walker::InferNested(const Node& node, Site& site, Frame& frame, OnError on_error) {
  if (node.Is("If")) return InferIf(node, site, frame, on_error);
  if (const Graph* body = node.GetGraph("body")) {
    if (node.Is("Loop")) return InferLoop(*body, site, frame, on_error);
    if (node.Is("Scan")) return InferScan(*body, site, frame, on_error);
    if (node.Is("SequenceMap")) return InferSequenceMap(*body, site, frame);
  }
  for (const Graph* graph : node.subgraphs()) {
    for (const Value* input : graph->inputs()) frame.shapes.Mutable(*input) = FactOf(input->type);
    InferGraph(*graph, frame, OnError::kGoOn).IgnoreError();
  }
  return node.domain.empty() ? absl::OkStatus() : InferPlain(site, node.graph().model(), false);
}

absl::Status Walker::InferIf(const Node& node, Site& site, Frame& frame, OnError on_error) {
  const Graph* branches[] = {node.GetGraph("else_branch"), node.GetGraph("then_branch")};
  for (const Graph* branch : branches) {
    if (branch == nullptr || std::ssize(branch->outputs()) != site.num_outputs()) {
      return Invalid("each of the two branches must return ", site.num_outputs(), " values");
    }
  }
  ASSIGN_OR_RETURN(const Dim condition, site.Scalar(0));
  std::optional<int> taken;
  if (condition.is_constant()) taken = condition != 0 ? 1 : 0;
  absl::Status errors[2];
  for (const int i : {1, 0}) {
    errors[i] = InferGraph(*branches[i], frame, taken == i ? on_error : OnError::kGoOn);
  }
  // In a run that does not fail, a branch that must fail was not taken.
  if (!taken && !(errors[0].ok() && errors[1].ok())) taken = errors[0].ok() ? 0 : 1;
  if (taken) RETURN_IF_ERROR(errors[*taken]);
  for (int slot = 0; slot < site.num_outputs(); ++slot) {
    Fact* fact = site.output(slot);
    if (fact == nullptr) continue;
    *fact = taken ? Result(*branches[*taken], slot, frame)
                  : Join(Result(*branches[1], slot, frame), Result(*branches[0], slot, frame),
                         condition.depends_on_data());
    fact->source = Source::kData;  // The branches may read anything.
    ConstantFromElements(*fact);
  }
  return absl::OkStatus();
}

// A round that fails leaves unknowns behind, which widen the carried values like any others. So
// only the last round's error counts, and it holds for every iteration.
absl::Status Walker::Converge(const Graph& body, int first_input, int first_output, int count,
                              Frame& frame) {
  std::vector<std::vector<bool>> widened(count);
  const auto carried = [&](int i) -> Fact& {
    return frame.shapes.Mutable(*body.inputs()[first_input + i]);
  };
  while (true) {
    repeated_nodes_ += body.num_nodes() + count;
    for (int i = 0; i < count && repeated_nodes_ > kMaxRepeatedNodes; ++i) {
      carried(i).shape.reset();
      carried(i).length.reset();
    }
    absl::Status status = InferGraph(body, frame, OnError::kGoOn);
    bool changed = false;
    for (int i = 0; i < count; ++i) {
      const Fact next = Result(body, first_output + i, frame);
      changed = Widen(carried(i), next, widened[i]) || changed;
    }
    if (!changed || !limit_error_.ok()) return status;
  }
}

absl::Status Walker::InferLoop(const Graph& body, Site& site, Frame& frame, OnError on_error) {
  const int carried = std::max(site.size() - 2, 0);
  if (std::ssize(body.inputs()) != carried + 2 || std::ssize(body.outputs()) < carried + 1 ||
      std::ssize(body.outputs()) < site.num_outputs() + 1) {
    return Invalid("the body must take ", carried + 2, " inputs and return ",
                   std::max(carried, site.num_outputs()) + 1, " values");
  }
  Dim limit = Dim::Unknown();
  Dim condition = 1;
  if (site.has(0)) {
    ASSIGN_OR_RETURN(limit, site.Scalar(0));
  }
  if (site.has(1)) {
    ASSIGN_OR_RETURN(condition, site.Scalar(1));
  }
  for (int slot = 0; slot < carried + 2; ++slot) {
    const Value& input = *body.inputs()[slot];
    Fact& fact = frame.shapes.Mutable(input);
    fact = slot >= 2 ? Varying(site[slot], input.type)
                     : Scalar(slot == 0 ? DType::kInt64 : DType::kBool);
    // Some exporters declare the counter and the condition as vectors of one element.
    if (slot < 2 && input.type.shape) fact.shape->resize(input.type.shape->size(), 1);
  }
  const absl::Status status = Converge(body, 2, 1, carried, frame);
  if (on_error == OnError::kStop && condition == 1 && (!site.has(0) || Below(0, limit))) {
    RETURN_IF_ERROR(status);
  }

  Dim trips = Max(limit, 0);
  if (condition == 0) {
    trips = 0;
  } else if (condition != 1 || !NeverBreaks(body, frame)) {
    trips = trips == 0 ? 0 : Dim::Unknown(true, 0, trips.upper_bound());
  }
  for (int slot = 0; slot < site.num_outputs(); ++slot) {
    if (site.output(slot) == nullptr) continue;
    if (slot >= carried) {
      RETURN_IF_ERROR(SetStacked(site, slot, Result(body, slot + 1, frame), trips, 0));
      continue;
    }
    const Fact& last = Result(body, slot + 1, frame);
    Fact& fact = *site.output(slot) =
        Escaped(frame.shapes[*body.inputs()[slot + 2]], site[slot + 2]);
    if (fact.kind == TypeKind::kOptional && last.kind != fact.kind) fact = Fact();
  }
  return absl::OkStatus();
}

absl::Status Walker::InferScan(const Graph& body, Site& site, Frame& frame, OnError on_error) {
  // In opset 8 the first input holds lengths, and every other operand has a batch axis in front.
  const int batched = site.opset() < 9 ? 1 : 0;
  const int64_t scanned = site.node().GetInt("num_scan_inputs", 0);
  const int inputs = site.size() - batched;
  if (scanned < 1 || scanned > inputs || std::ssize(body.inputs()) != inputs ||
      std::ssize(body.outputs()) < std::max<int64_t>(inputs - scanned, site.num_outputs())) {
    return Invalid("num_scan_inputs=", scanned, " and the body do not suit ", inputs,
                   " inputs and ", site.num_outputs(), " outputs");
  }
  const int carried = inputs - static_cast<int>(scanned);
  const auto axis_of = [&](std::string_view name, int i) {
    const absl::Span<const int64_t> axes = site.node().GetInts(name);
    return i < std::ssize(axes) ? axes[i] : 0;
  };
  Dim batch = Dim::Unknown();
  Dim trips = Dim::Unknown();
  for (int i = 0; i < inputs; ++i) {
    const Value& input = *body.inputs()[i];
    Fact& fact = frame.shapes.Mutable(input) = Varying(site[i + batched], input.type);
    if (!fact.shape) continue;
    const auto take = [&](int64_t given, Dim& size) -> absl::Status {
      ASSIGN_OR_RETURN(const int axis, NormalizeAxis(given, std::ssize(*fact.shape)));
      if (Differ(size, (*fact.shape)[axis])) return Invalid("the scanned inputs differ in length");
      size = Prefer(size, (*fact.shape)[axis]);
      fact.shape->erase(fact.shape->begin() + axis);
      return absl::OkStatus();
    };
    if (batched != 0) RETURN_IF_ERROR(take(0, batch));
    if (i >= carried) RETURN_IF_ERROR(take(axis_of("scan_input_axes", i - carried), trips));
  }
  const absl::Status status = Converge(body, 0, 0, carried, frame);
  if (on_error == OnError::kStop && batched == 0 && Below(0, trips)) RETURN_IF_ERROR(status);
  for (int slot = 0; slot < site.num_outputs(); ++slot) {
    Fact* fact = site.output(slot);
    if (fact == nullptr) continue;
    if (slot < carried) {
      *fact = Escaped(frame.shapes[*body.inputs()[slot]], site[slot + batched]);
    } else {
      RETURN_IF_ERROR(SetStacked(site, slot, Result(body, slot, frame), trips,
                                 axis_of("scan_output_axes", slot - carried)));
    }
    if (batched != 0 && fact->shape) fact->shape->insert(fact->shape->begin(), batch);
  }
  return absl::OkStatus();
}

absl::Status Walker::InferSequenceMap(const Graph& body, Site& site, Frame& frame) {
  if (std::ssize(body.inputs()) != site.size() || std::ssize(body.outputs()) < site.num_outputs()) {
    return Invalid("the body must take ", site.size(), " inputs and return ", site.num_outputs());
  }
  for (int slot = 0; slot < site.size(); ++slot) {
    const Value& input = *body.inputs()[slot];
    Fact item = site[slot];
    if (item.kind == TypeKind::kSequence) {
      item = Escaped(item, {});
      item.kind = std::exchange(item.item_kind, TypeKind::kUnknown);
      item.length.reset();
    }
    frame.shapes.Mutable(input) = Varying(item, input.type);
  }
  InferGraph(body, frame, OnError::kGoOn).IgnoreError();
  for (int slot = 0; slot < site.num_outputs(); ++slot) {
    if (Fact* fact = site.output(slot)) {
      *fact = Escaped(Result(body, slot, frame), {});
      fact->item_kind = std::exchange(fact->kind, TypeKind::kSequence);
      fact->length = site[0].length;
    }
  }
  return absl::OkStatus();
}

}  // namespace onnxopt

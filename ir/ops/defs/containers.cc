// Sequences, optionals and control flow. The walker itself infers what holds a graph.
//
// A sequence has one shape for all its items. A size there that depends on data may differ from one
// item to the next, so it becomes a new unknown whenever an item is taken out.
#include "ir/ops/defs/family.h"
#include "ir/ops/defs/tracking.h"

namespace onnxopt {
namespace {

absl::Status CheckSequence(const Site& site) {
  if (site[0].kind == TypeKind::kSequence || site[0].kind == TypeKind::kUnknown) {
    return absl::OkStatus();
  }
  return Invalid("input 0 must be a sequence, but is ", site[0].ToString());
}

absl::Status SetFact(Site& site, Fact fact) {
  if (site.output(0) != nullptr) *site.output(0) = std::move(fact);
  return absl::OkStatus();
}

Fact SequenceOf(DType dtype, std::optional<Shape> shape, std::optional<Dim> length) {
  Fact fact;
  fact.kind = TypeKind::kSequence;
  fact.item_kind = TypeKind::kTensor;
  fact.dtype = dtype;
  fact.shape = std::move(shape);
  fact.length = std::move(length);
  return fact;
}

std::optional<Shape> ItemShape(const Site& site) {
  std::optional<Shape> shape = site[0].shape;
  for (size_t axis = 0; shape && axis < shape->size(); ++axis) {
    if ((*shape)[axis].depends_on_data()) (*shape)[axis] = Dim::Unknown();
  }
  return shape;
}

Fact Appended(const Fact& sequence, const Fact& item) {
  Fact joined = Join(sequence, SequenceOf(item.dtype, item.shape, 1));
  return SequenceOf(std::max(sequence.dtype, item.dtype), std::move(joined.shape),
                    sequence.length ? std::optional(*sequence.length + 1) : std::nullopt);
}

absl::Status SequenceEmpty(Site& site) {
  return SetFact(site, SequenceOf(site.TypeAttribute("dtype", DType::kFloat32), std::nullopt, 0));
}

absl::Status SequenceConstruct(Site& site) {
  Fact sequence = SequenceOf(DType::kUndefined, std::nullopt, 0);
  for (int slot = 0; slot < site.size(); ++slot) sequence = Appended(sequence, site[slot]);
  return SetFact(site, std::move(sequence));
}

absl::Status SequenceInsert(Site& site) {
  RETURN_IF_ERROR(CheckSequence(site));
  return SetFact(site, Appended(site[0], site[1]));
}

absl::Status SequenceErase(Site& site) {
  RETURN_IF_ERROR(CheckSequence(site));
  if (site[0].length == 0) return Invalid("the sequence is empty");
  Fact rest = site[0];
  if (rest.length) rest.length = *rest.length - 1;
  return SetFact(site, std::move(rest));
}

absl::Status SequenceAt(Site& site) {
  RETURN_IF_ERROR(CheckSequence(site));
  return site[0].item_kind == TypeKind::kMap ? absl::OkStatus() : site.Set(ItemShape(site));
}

absl::Status SequenceLength(Site& site) {
  RETURN_IF_ERROR(CheckSequence(site));
  return site.Set(0, DType::kInt64, Shape());
}

absl::Status ConcatFromSequence(Site& site) {
  RETURN_IF_ERROR(CheckSequence(site));
  std::optional<Shape> shape = ItemShape(site);
  if (shape) {
    const bool stacks = site.node().GetInt("new_axis", 0) != 0;
    ASSIGN_OR_RETURN(const int axis,
                     ReadAxis(site.node(), std::ssize(*shape) + (stacks ? 1 : 0), 0));
    if (stacks) shape->insert(shape->begin() + axis, 1);
    Dim& size = (*shape)[axis];
    size = site[0].length && !size.depends_on_data() ? size * *site[0].length : Dim::Unknown();
  }
  return site.Set(std::move(shape));
}

absl::Status SplitToSequence(Site& site) {
  RETURN_IF_ERROR(site.CheckRank(1, 0, 1));
  std::optional<Shape> shape = site[0].shape;
  std::optional<Dim> length;
  if (!shape) return SetFact(site, SequenceOf(site.dtype(0), shape, length));
  ASSIGN_OR_RETURN(const int axis, ReadAxis(site.node(), std::ssize(*shape), 0));
  const Dim whole = std::exchange((*shape)[axis], Dim::Unknown());
  const std::optional<Shape> sizes = site.Ints(1).values;
  if (!site.has(1)) {
    length = whole;
    (*shape)[axis] = 1;
    if (site.node().GetInt("keepdims", 1) == 0) shape->erase(shape->begin() + axis);
  } else if (sizes && site.shape(1)->empty()) {
    if (Below(sizes->front(), 1)) return Invalid("the size of a part must be positive");
    length = CeilDiv(whole, sizes->front());
    if (FloorMod(whole, sizes->front()) == 0) (*shape)[axis] = sizes->front();
  } else if (sizes) {
    length = std::ssize(*sizes);
    if (!sizes->empty() && std::count(sizes->begin(), sizes->end(), sizes->front()) == *length) {
      (*shape)[axis] = sizes->front();
    }
  }
  return SetFact(site, SequenceOf(site.dtype(0), std::move(shape), std::move(length)));
}

absl::Status Optional(Site& site) {
  const Type* type = site.node().Get<Type>("type");
  const Fact content = !site.has(0) && type != nullptr ? FactOf(*type) : site[0];
  Fact fact;
  fact.kind = TypeKind::kOptional;
  fact.item_kind = content.kind;
  fact.dtype = content.dtype;
  fact.shape = content.shape;
  return SetFact(site, std::move(fact));
}

absl::Status OptionalGetElement(Site& site) {
  Fact fact = site[0];
  if (fact.kind == TypeKind::kOptional) {
    fact.kind = fact.item_kind;
    fact.item_kind = fact.kind == TypeKind::kSequence ? TypeKind::kTensor : TypeKind::kUnknown;
  }
  return SetFact(site, std::move(fact));
}

absl::Status OptionalHasElement(Site& site) { return site.Set(0, DType::kBool, Shape()); }

Finding DisputeSplitToSequence(const Operands& in) {
  if (!in.has(1) || in.node().GetInt("keepdims", 1) != 0) return std::nullopt;
  return Dispute{Dispute::Over::kRank, "keepdims beside a split"};
}

}  // namespace

void AddContainerOps(OpRegistry& ops) {
  // clang-format off
  const auto sequence = [&](OpDef def) {
    def.since = 11;
    def.traits |= kContainers;
    ops.Add(std::move(def));
  };
  sequence({.name = "ConcatFromSequence", .infer = ConcatFromSequence});
  sequence({.name = "SequenceAt", .inputs = WithSizes(2, k1), .infer = SequenceAt,
            .traits = kGathers, .cost = {0}});
  sequence({.name = "SequenceEmpty", .inputs = {0}, .infer = SequenceEmpty});
  sequence({.name = "SequenceErase", .inputs = WithSizes(1, k1), .infer = SequenceErase});
  sequence({.name = "SequenceInsert", .inputs = WithSizes(2, k2, k0 | k1), .infer = SequenceInsert});
  sequence({.name = "SequenceLength", .infer = SequenceLength, .follow = tracking::SequenceLength});
  ops.Add({.name = "SequenceConstruct", .since = 11, .inputs = {-1, kEverySlot},
           .infer = SequenceConstruct});
  ops.Add({.name = "SplitToSequence", .since = 11, .inputs = WithSizes(1, k1),
           .infer = SplitToSequence, .dispute = DisputeSplitToSequence});
  ops.Add({.name = "Optional", .since = 15, .inputs = {0}, .infer = Optional, .traits = kContainers});
  ops.Add({.name = "OptionalGetElement", .since = 15, .infer = OptionalGetElement,
           .traits = kContainers});
  ops.Add({.name = "OptionalHasElement", .since = 15, .inputs = {0}, .infer = OptionalHasElement,
           .traits = kContainers});

  ops.Add({.name = "If", .inputs = {.host = k0}, .traits = kNoWork});
  ops.Add({.name = "Loop", .inputs = {.host = k0 | k1}, .traits = kNoWork});
  ops.Add({.name = "Scan", .since = 8, .traits = kNoWork});
  ops.Add({.name = "SequenceMap", .since = 17});
  // clang-format on
}

}  // namespace onnxopt

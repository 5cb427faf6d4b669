// Inference already carries an interval with each size. This walker tightens the intervals after
// each node, in ways that would only burden a rewrite, and fills in declared sizes, on which no
// rewrite may rest. The rules then carry both on to what follows.
#include "passes/planning/size_bounds.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "ir/shapes/walker.h"
#include "onnxopt/op.h"
#include "passes/prepare/declared_sizes.h"

namespace onnxopt {
namespace {

constexpr int64_t kUnbounded = Dim::kNoUpper;

Dim AtMostSize(int64_t most) { return Dim::Unknown(true, 0, most); }

void CapSize(Dim& size, int64_t most) {
  if (!size.is_constant() && most < size.upper_bound()) size = Min(size, most).AtLeast(0);
}

// Of the axis, if `fact` has this rank.
int64_t MostAlong(const Fact& fact, size_t rank, size_t axis) {
  return fact.shape && fact.shape->size() == rank ? (*fact.shape)[axis].upper_bound() : kUnbounded;
}

// No axis of a result is longer than that axis of the first input.
bool OnlySelects(const Node& node) {
  return node.Is("TopK") || node.Is("Slice") || node.Is("Split") ||
         (node.Is("Compress") && node.FindAttribute("axis") != nullptr) ||
         (node.domain.empty() && node.op.starts_with("Reduce"));
}

class BoundingWalker final : public Walker {
 public:
  absl::StatusOr<SizeBounds> Run(const Model& model, const InputShapes& inputs) {
    // A declaration that is wrong must not fail a model that runs.
    ASSIGN_OR_RETURN(const Shapes shapes, InferModel(model, inputs, OnError::kGoOn));
    SizeBounds bounds(model.value_id_limit());
    Collect(model.graph(), shapes, bounds);
    return bounds;
  }

 private:
  // A carried axis whose size changes between iterations.
  struct CarriedAxis {
    int index;  // Among the carried values.
    size_t rank;
    size_t axis;
    int64_t most;    // In the iterations seen so far.
    int64_t linear;  // In all, if each adds no more than a constant, or as declared.
  };

  void RefineInput(const Value& input, Fact& fact) override {
    // A caller who overrides a weight is taken to keep its size.
    if (input.initializer() != nullptr && fact.is_tensor() && !fact.dims()) {
      fact.shape = ToShape(input.initializer()->dims());
    }
    OpenElements(fact);
  }

  void RefineNode(const Node& node, Site& site, Frame& frame) override {
    if (const Graph* body = node.GetGraph("body")) {
      if (node.Is("Loop")) BoundLoop(node, *body, site, frame);
      if (node.Is("Scan") && site.opset() >= 9) BoundScan(*body, site, frame);
    }
    if (node.Is("NonMaxSuppression")) BoundSuppression(site);
    if (node.Is("Resize") || node.Is("Upsample")) BoundAtLargestInput(site, node.graph().model());
    if (IsView(node) || (node.Is("Compress") && !OnlySelects(site.node()))) BoundElements(site);
    if (OnlySelects(site.node())) BoundSelection(site);
    for (int slot = 0; slot < site.num_outputs(); ++slot) {
      Fact* fact = site.output(slot);
      if (fact == nullptr) continue;
      // What a function declares need not hold for each of its calls.
      if (frame.call == nullptr) TakeDeclared(*node.output(slot), *fact);
      OpenElements(*fact);
    }
  }

  // Gives a few integers of data an identity, so that Min(k, 100) has a bound.
  static void OpenElements(Fact& fact) {
    constexpr int64_t kFew = 8;
    if (fact.elements || fact.constant) return;
    if (fact.dtype != DType::kInt64 && fact.dtype != DType::kInt32) return;
    const std::optional<Dims> dims = fact.dims();
    if (!dims || dims->size() > 1) return;
    const int64_t count = dims->empty() ? 1 : dims->front();
    if (count > kFew) return;
    Shape& elements = fact.elements.emplace();
    for (int64_t i = 0; i < count; ++i) elements.push_back(Dim::Unknown(true, Dim::kNoLower));
  }

  static void TakeDeclared(const Value& value, Fact& fact) {
    const auto is_open = [](const Dim& size) { return size.upper_bound() == kUnbounded; };
    if (!fact.is_tensor() || (fact.shape && std::ranges::none_of(*fact.shape, is_open))) return;
    const std::optional<Dims> declared = DeclaredSizes(value);
    if (!declared) return;
    if (!fact.shape) {
      Shape& shape = fact.shape.emplace();
      for (size_t axis = 0; axis < declared->size(); ++axis) shape.push_back(Dim::Unknown());
    }
    if (fact.shape->size() != declared->size()) return;
    for (size_t axis = 0; axis < declared->size(); ++axis) {
      Dim& size = (*fact.shape)[axis];
      if (is_open(size) && (*declared)[axis] >= 0) size = (*declared)[axis];
    }
  }

  static void BoundSelection(Site& site) {
    for (int slot = 0; slot < site.num_outputs(); ++slot) {
      Fact* fact = site.output(slot);
      for (size_t axis = 0; fact != nullptr && fact->shape && axis < fact->shape->size(); ++axis) {
        CapSize((*fact->shape)[axis], MostAlong(site[0], fact->shape->size(), axis));
      }
    }
  }

  static void BoundSuppression(Site& site) {
    Fact* fact = site.output(0);
    if (fact == nullptr || !fact->shape || site.shape(1) == nullptr || site.shape(1)->size() != 3)
      return;
    const absl::StatusOr<Dim> per_class = site.has(2) ? site.Scalar(2) : Dim(0);
    const Dim boxes = per_class.ok() ? Min(site.dim(1, 2), Max(*per_class, 0)) : site.dim(1, 2);
    CapSize(fact->shape->front(), (site.dim(1, 0) * site.dim(1, 1) * boxes).upper_bound());
  }

  // For a rule that works in floating point, and whose result grows with its first input.
  void BoundAtLargestInput(Site& site, const Model& model) {
    Fact* fact = site.output(0);
    if (fact == nullptr || !fact->shape || fact->dims() || site.shape(0) == nullptr) return;
    Fact largest = site[0];
    for (Dim& size : *largest.shape) {
      if (size.upper_bound() != kUnbounded) size = size.upper_bound();
    }
    std::vector<const Fact*> inputs = {&largest};
    for (int slot = 1; slot < site.size(); ++slot) {
      inputs.push_back(site.has(slot) ? &site[slot] : nullptr);
    }
    Fact result;
    Fact* const outputs[] = {&result};
    Site trial(site.node(), inputs, outputs);
    if (!InferPlain(trial, model, /*evaluate=*/false).ok()) return;
    for (size_t axis = 0; axis < fact->shape->size(); ++axis) {
      CapSize((*fact->shape)[axis], MostAlong(result, fact->shape->size(), axis));
    }
  }

  // The product of the constant axes, and that of the others.
  static std::pair<Dim, Dim> SplitProduct(const Shape& shape) {
    std::pair<Dim, Dim> products = {1, 1};
    for (const Dim& size : shape) {
      Dim& product = size.is_constant() ? products.first : products.second;
      product = product * size;
    }
    return products;
  }

  int64_t MostElements(const Fact& fact) const {
    if (!fact.is_tensor() || !fact.shape) return kUnbounded;
    const auto [fixed, open] = SplitProduct(*fact.shape);
    const auto known = products_.find(open);
    return (fixed * (known != products_.end() ? AtMostSize(known->second) : open)).upper_bound();
  }

  // The result has no more elements than the input, however data spreads them over its axes.
  void BoundElements(Site& site) {
    Fact* fact = site.output(0);
    const int64_t elements = MostElements(site[0]);
    if (fact == nullptr || !fact->shape || MostElements(*fact) <= elements) return;
    const int64_t fixed = SplitProduct(*fact->shape).first.constant().value_or(1);
    const int64_t most = elements / std::max<int64_t>(fixed, 1);
    for (Dim& size : *fact->shape) CapSize(size, most);
    const Dim open = SplitProduct(*fact->shape).second;
    if (most < open.upper_bound() && !open.is_constant()) products_[open] = most;
  }

  // `axis` is the one along which the items are stacked.
  static void BoundStacked(Fact* whole, const Fact& item, int64_t axis) {
    if (whole == nullptr || !whole->shape) return;
    const int64_t rank = std::ssize(*whole->shape);
    if (axis < 0) axis += rank;
    for (int64_t at = 0; at < rank; ++at) {
      if (at != axis) CapSize((*whole->shape)[at], MostAlong(item, rank - 1, at - (at > axis)));
    }
  }

  static void BoundScan(const Graph& body, Site& site, const Frame& frame) {
    const int64_t carried = site.size() - site.node().GetInt("num_scan_inputs", 0);
    const absl::Span<const int64_t> axes = site.node().GetInts("scan_output_axes");
    for (int slot = 0; slot < std::ssize(body.outputs()); ++slot) {
      const int64_t index = slot - carried;
      if (index < 0) continue;
      BoundStacked(site.output(slot), frame.shapes[*body.outputs()[slot]],
                   index < std::ssize(axes) ? axes[index] : 0);
    }
  }

  static std::vector<CarriedAxis> FindCarriedAxes(const Graph& body, const Site& site,
                                                  const Frame& frame, int64_t trips) {
    std::vector<CarriedAxis> axes;
    for (int index = 0; index + 2 < site.size(); ++index) {
      const std::optional<Shape>& now = frame.shapes[*body.inputs()[index + 2]].shape;
      const std::optional<Shape>& next = frame.shapes[*body.outputs()[index + 1]].shape;
      if (!now || !next || now->size() != next->size()) continue;
      for (size_t axis = 0; axis < now->size(); ++axis) {
        const int64_t first = MostAlong(site[index + 2], now->size(), axis);
        if ((*now)[axis].upper_bound() != kUnbounded || first == kUnbounded) continue;
        const int64_t growth = std::max<int64_t>(((*next)[axis] - (*now)[axis]).upper_bound(), 0);
        const Dim linear = AtMostSize(first) + AtMostSize(growth) * AtMostSize(trips);
        axes.push_back({index, now->size(), axis, first, linear.upper_bound()});
      }
    }
    return axes;
  }

  // Exporters declare a carried value at its first size, which says nothing of how it grows.
  static int64_t DeclaredLimit(const CarriedAxis& carried, absl::Span<const Value* const> values) {
    int64_t most = 0;
    for (const Value* value : values) {
      const std::optional<Dims> sizes = value != nullptr ? DeclaredSizes(*value) : std::nullopt;
      if (sizes && sizes->size() == carried.rank) most = std::max(most, (*sizes)[carried.axis]);
    }
    return most > carried.most ? most : kUnbounded;
  }

  // Plays the first iterations on bounds, until these stop growing or the trips run out. An axis
  // that keeps growing jumps to its linear bound, and in the end to none.
  void BoundLoop(const Node& node, const Graph& body, Site& site, Frame& frame) {
    constexpr int64_t kRoundsBeforeLinear = 2;
    constexpr int64_t kRoundsBeforeNone = 64;
    const int carried = std::max(site.size() - 2, 0);
    if (std::ssize(body.inputs()) != carried + 2 || std::ssize(body.outputs()) <= carried) return;
    const absl::StatusOr<Dim> limit = site.Scalar(0);
    const int64_t trips = limit.ok() ? std::max<int64_t>(limit->upper_bound(), 1) : kUnbounded;
    std::vector<CarriedAxis> axes = FindCarriedAxes(body, site, frame, trips);
    for (CarriedAxis& each : axes) {
      if (trips == kUnbounded && each.linear == kUnbounded && frame.call == nullptr) {
        each.linear = DeclaredLimit(each, {node.output(each.index), body.inputs()[each.index + 2]});
      }
    }
    if (replays_left_ < body.num_nodes() * kRoundsBeforeNone) return;
    if (Fact& counter = frame.shapes.Mutable(*body.inputs()[0]); trips != kUnbounded) {
      counter.elements = Shape{AtMostSize(trips - 1)};
    }
    for (int64_t round = 1;; ++round) {
      for (const CarriedAxis& each : axes) {
        (*frame.shapes.Mutable(*body.inputs()[each.index + 2]).shape)[each.axis] =
            AtMostSize(each.most);
      }
      replays_left_ -= body.num_nodes();
      InferGraph(body, frame, OnError::kGoOn).IgnoreError();
      bool grew = false;
      for (CarriedAxis& each : axes) {
        const Fact& result = frame.shapes[*body.outputs()[each.index + 1]];
        const int64_t next = std::min(MostAlong(result, each.rank, each.axis), each.linear);
        if (next <= each.most) continue;
        const int64_t rounds = each.linear != kUnbounded ? kRoundsBeforeLinear : kRoundsBeforeNone;
        each.most = round < rounds || round == trips ? next : each.linear;
        grew = true;
      }
      if (!grew || round == trips) break;
    }
    for (const CarriedAxis& each : axes) {
      Fact* fact = site.output(each.index);
      if (fact == nullptr || !fact->shape || fact->shape->size() != each.rank) continue;
      CapSize((*fact->shape)[each.axis], each.most);
    }
    for (int slot = 0; slot + 1 < std::ssize(body.outputs()); ++slot) {
      if (slot < carried) continue;
      BoundStacked(site.output(slot), frame.shapes[*body.outputs()[slot + 1]], 0);
    }
  }

  void Collect(const Graph& graph, const Shapes& shapes, SizeBounds& bounds) const {
    ForEachValue(graph, [&](const Value& value) {
      const Fact& fact = shapes[value];
      const int64_t elements = MostElements(fact);
      if (elements != kUnbounded && BitWidth(fact.dtype) > 0) {
        bounds[value.id()] = ByteSize(fact.dtype, {elements});
      }
    });
    for (const Node& node : graph.nodes()) {
      for (const Graph* subgraph : node.subgraphs()) Collect(*subgraph, shapes, bounds);
      for (const Value* output : node.outputs()) {
        if (output == nullptr || bounds[output->id()]) continue;
        bounds[output->id()] = HandedOn(node, output->output_index(), bounds);
      }
    }
  }

  // A value of unknown rank still has the bytes of what it is a view, a copy or a choice of.
  static std::optional<int64_t> HandedOn(const Node& node, int slot, const SizeBounds& bounds) {
    if (slot == 0 && node.input(0) != nullptr && (IsView(node) || IsCopy(node))) {
      return bounds[node.input(0)->id()];
    }
    if (!node.Is("If")) return std::nullopt;
    int64_t most = 0;
    for (const Graph* branch : node.subgraphs()) {
      const Value* result = branch->return_node().input(slot);
      if (result == nullptr || !bounds[result->id()]) return std::nullopt;
      most = std::max(most, *bounds[result->id()]);
    }
    return most;
  }

  // Bounds on products of axes that are tighter than the product of their bounds.
  absl::flat_hash_map<Dim, int64_t> products_;
  int64_t replays_left_ = 2'000'000;  // In nodes. Nested loops multiply their rounds.
};

}  // namespace

absl::StatusOr<SizeBounds> BoundSizes(const Model& model, const InputShapes& inputs) {
  return BoundingWalker().Run(model, inputs);
}

}  // namespace onnxopt

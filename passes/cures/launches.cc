#include "passes/cures/launches.h"

#include <algorithm>
#include <map>

#include "absl/container/flat_hash_set.h"
#include "onnxopt/elements.h"
#include "onnxopt/op.h"
#include "onnxopt/rewrite.h"
#include "onnxopt/status.h"
#include "passes/legalize/cure.h"

namespace onnxopt {
namespace {

// Of equal parts, the most that the Split kernel writes without uploading a table first.
constexpr size_t kMostJoined = 32;

// MatMul(levels, weights) * (scale * factors) + bias, in which the bias may be null.
struct Layer {
  Node* product = nullptr;
  Value* scale = nullptr;
  Value* factors = nullptr;
  Value* bias = nullptr;
  Value* result = nullptr;
  int64_t width = 0;
};

std::optional<Layer> MatchLayer(Node& product, const Shapes& shapes) {
  const Capture levels, weights, sums, scale, factors, bias;
  Match m(shapes);
  if (!m.Start(Op("MatMul", levels, weights), product)) return std::nullopt;
  const std::optional<Dims> dims = m.fact(weights).dims();
  if (!dims || dims->size() != 2 || m.fact(weights).source != Source::kWeights) return std::nullopt;
  const int64_t width = dims->back();
  const Pattern by_column =
      Constant().If("one number, or one a column", [width](const Value& value, const Match& in) {
        const std::optional<Dims> own = in.fact(value).dims();
        return own && (own->empty() || *own == Dims{1} || *own == Dims{width});
      });
  Value* result = m.TakeReader(Op("Mul", sums, Op("Mul", scale, by_column.As(factors))), sums,
                               *product.output());
  if (result == nullptr || m.fact(scale).rank() != 0) return std::nullopt;
  Layer layer = {&product, m[scale], m[factors], nullptr, result, width};
  if (Value* biased = m.TakeReader(Op("Add", sums, by_column.As(bias)), sums, *result)) {
    layer.bias = m[bias];
    layer.result = biased;
  }
  return layer;
}

// The layers that read these centred levels, in order. `complete` says that nothing else does.
std::vector<Layer> LayersOf(const Value& levels, const Shapes& shapes, bool& complete) {
  std::vector<Layer> layers;
  complete = true;
  for (const Use use : levels.uses()) {
    const bool is_near = use.slot == 0 && &use.node->graph() == &levels.graph();
    const std::optional<Layer> layer = is_near ? MatchLayer(*use.node, shapes) : std::nullopt;
    if (layer && layer->product->input(0) == &levels) layers.push_back(*layer);
    complete &= layer.has_value();
  }
  std::ranges::sort(layers, [](const Layer& a, const Layer& b) {
    return a.product != b.product && a.product->Precedes(*b.product);
  });
  return layers;
}

// A tensor of zeros gets the scale 1, so that its levels are defined. With the scale 0 they are
// not, but any levels will do where all that is made of them is multiplied by it.
Rule SkipScaleOfZeros() {
  const Capture x, padded, least, range, step;
  const auto skip = [=](Match& m, Rewriter& r) {
    const Value* scale = m.root().output();
    absl::flat_hash_set<const Node*> scaled;
    // Each reader of a QuantizeLinear by that scale is another one, or centres levels.
    const auto is_harmless = [&](const Use& use) {
      if (use.node->Is("QuantizeLinear")) return use.slot == 2 && use.node->input(1) == scale;
      if (!use.node->Is("DequantizeLinear") || use.node->input(0)->producer() == nullptr ||
          use.node->input(0)->producer()->inputs().size() != 3 ||
          use.node->input(0)->producer()->input(2) != use.node->input(2)) {
        return false;
      }
      bool complete = false;
      for (const Layer& layer : LayersOf(*use.node->output(), r.shapes(), complete)) {
        complete &= layer.scale == scale;
        scaled.insert(layer.product->output()->uses()[0].node);
      }
      return complete;
    };
    const auto is_measured = [&](const Node& quantize) {
      const Node* source = quantize.input(0)->producer();
      return Unviewed(quantize.input(0)) == Unviewed(m[x]) ||
             (source != nullptr && source->Is("Neg") && source->input(0) == m[least]);
    };
    for (const Use use : scale->uses()) {
      if (use.node->Is("Mul")) continue;
      if (!use.node->Is("QuantizeLinear") || use.slot != 1 || !is_measured(*use.node) ||
          !std::ranges::all_of(use.node->output()->uses(), is_harmless)) {
        return r.Decline("its levels or the scale itself have other readers");
      }
    }
    const auto scales_sums = [&](const Use& use) { return scaled.contains(use.node); };
    for (const Use use : scale->uses()) {
      if (use.node->Is("Mul") && !std::ranges::all_of(use.node->output()->uses(), scales_sums)) {
        return r.Decline("it scales more than the products of its levels");
      }
    }
    return r.Replace(m.root(), m[step]);
  };
  const Pattern width = Op("Sub", Op("ReduceMax", Op("Concat", x, Scalar(0)).As(padded)),
                           Op("ReduceMin", padded).As(least));
  return {"skip-scale-of-zeros",
          Op("Where", Op("Greater", width.As(range), Scalar(0)),
             Op("Div", range, Scalar(255)).As(step), Scalar(1)),
          skip};
}

// Moves the nodes that compute a weight before `reader`.
void Hoist(const Value& weight, Node& reader) {
  Node* writer = weight.producer();
  if (writer == nullptr || &writer->graph() != &reader.graph() || writer->Precedes(reader)) return;
  for (const Value* input : writer->inputs()) {
    if (input != nullptr) Hoist(*input, reader);
  }
  reader.graph().MoveNode(*writer, &reader);
}

// The weights are joined by a node, which ONNX Runtime folds, since other layers may share them.
void Join(absl::Span<const Layer> layers, Rewriter& r) {
  Node& first = *layers[0].product;
  const int64_t width = layers[0].width;
  const auto side_by_side = [&](Value* Layer::* part, const char* name) {
    std::vector<double> all;
    for (const Layer& layer : layers) {
      const Tensor* own = layer.*part != nullptr ? &*r.fact(*(layer.*part)).constant : nullptr;
      for (int64_t i = 0; i < width; ++i) {
        all.push_back(own != nullptr ? LoadDouble(own->dtype(), own->data(), i % own->size()) : 0);
      }
    }
    Value* joined = r.Constant(DType::kFloat32, {std::ssize(all)}, all);
    joined->name = r.namer().ValueName(first.name + name);
    return joined;
  };
  std::vector<Value*> weights;
  for (const Layer& layer : layers) Hoist(*weights.emplace_back(layer.product->input(1)), first);
  r.InsertBefore(first);
  Value* y = r.Add("MatMul", {first.input(0), r.Add("Concat", weights, {{"axis", int64_t{1}}})});
  Value* factors = side_by_side(&Layer::factors, "_factors");
  y = r.Add("Mul", {y, r.Add("Mul", {layers[0].scale, factors})});
  if (std::ranges::any_of(layers, &Layer::bias)) {
    y = r.Add("Add", {y, side_by_side(&Layer::bias, "_biases")});
  }
  const int count = static_cast<int>(layers.size());
  Node& split = r.AddNode("Split", {y}, count, {{"axis", int64_t{-1}}});
  if (r.opset() >= 18) split.SetAttribute({"num_outputs", int64_t{count}});
  for (int i = 0; i < count; ++i) r.Replace(*layers[i].result->producer(), split.output(i));
}

// Queries, keys and values, above all.
Rule JoinLayers(const TargetSet& targets) {
  const auto join = [&targets](Match& m, Rewriter& r) {
    bool complete = false;
    std::map<int64_t, std::vector<Layer>> by_width;
    for (const Layer& layer : LayersOf(*m.root().output(), r.shapes(), complete)) {
      std::vector<Layer>& group = by_width[layer.width];
      const bool is_own = layer.scale == m.root().input(0)->producer()->input(1);
      if (is_own && group.size() < kMostJoined && layer.width > 0 &&
          targets.PinOf(*layer.product) == nullptr) {
        group.push_back(layer);
      }
    }
    std::erase_if(by_width, [](const auto& entry) { return entry.second.size() < 2; });
    for (const auto& [width, group] : by_width) Join(group, r);
    return !by_width.empty() || r.Decline("no two layers of one width read it");
  };
  const Capture zero;
  return {"join-quantized-layers",
          Op("DequantizeLinear", Op("QuantizeLinear"), Scalar(1), zero)
              .If("float", [](const Value& value,
                              const Match& in) { return in.fact(value).dtype == DType::kFloat32; }),
          join};
}

}  // namespace

absl::Status SaveLaunches(Model& model, const TargetSet& targets, PassContext& context) {
  RETURN_IF_ERROR(Rewriter(model, context).Apply({SkipScaleOfZeros()}));
  // Before that opset, axes do not count from the end.
  if (model.opset() < 11) return absl::OkStatus();
  return Rewriter(model, context).Apply({JoinLayers(targets)});
}

}  // namespace onnxopt

// What exporters spell out, and targets have a better kernel for, gets its own operator.
#include "onnxopt/axes.h"
#include "passes/simplify/rewrites.h"

namespace onnxopt {
namespace {

// ReduceMean over the height and width of an image that has both.
bool NameGlobalAveragePool(Rewriter& rewriter, Node& node) {
  const Shape* shape = rewriter.shape(node.input(0));
  const std::optional<Dims> listed = rewriter.Ints(node, 1, "axes");
  const DType dtype = rewriter.fact(*node.output()).dtype;
  if (shape == nullptr || shape->size() != 4 || !listed || node.GetInt("keepdims", 1) == 0 ||
      (dtype != DType::kFloat32 && dtype != DType::kFloat16)) {
    return false;
  }
  const absl::StatusOr<Axes> axes = NormalizeAxes(*listed, 4);
  if (!axes.ok() || (*axes != Axes{2, 3} && *axes != Axes{3, 2})) return false;
  for (int axis = 1; axis < 4; ++axis) {
    if ((*shape)[axis].lower_bound() < 1) return false;
  }
  rewriter.Become(node, "GlobalAveragePool", {node.input(0)});
  return true;
}

// x * HardSigmoid(x), with HardSwish's slope and offset.
bool NameHardSwish(Rewriter& rewriter, Node& node) {
  if (node.opset() < 14) return false;
  for (const int slot : {0, 1}) {
    const Node* gate = WriterOf(node.input(slot), "HardSigmoid");
    if (gate == nullptr || gate->input(0) != node.input(1 - slot) ||
        gate->output()->uses().size() != 1 || gate->GetFloat("alpha", 0.2F) != 1.0F / 6 ||
        gate->GetFloat("beta", 0.5F) != 0.5F) {
      continue;
    }
    rewriter.Become(node, "HardSwish", {gate->input(0)});
    return true;
  }
  return false;
}

// CastLike, once the type is known.
bool NameCast(Rewriter& rewriter, Node& node) {
  const DType dtype = rewriter.fact(*node.output()).dtype;
  if (dtype == DType::kUndefined || node.num_inputs() != 2) return false;
  node.RemoveInput(1);
  node.op = "Cast";
  node.SetAttribute({"to", static_cast<int64_t>(dtype)});
  return true;
}

}  // namespace

void NameIdioms(Rewriter& rewriter) {
  rewriter.Apply("named idioms", [&](Node& node) {
    if (node.input(0) == nullptr || node.output() == nullptr) return false;
    if (node.Is("ReduceMean")) return NameGlobalAveragePool(rewriter, node);
    if (node.Is("Mul")) return NameHardSwish(rewriter, node);
    return node.Is("CastLike") && NameCast(rewriter, node);
  });
}

}  // namespace onnxopt

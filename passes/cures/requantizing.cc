#include "passes/cures/requantizing.h"

#include "onnxopt/op.h"
#include "onnxopt/rewrite.h"
#include "onnxopt/status.h"
#include "passes/legalize/cure.h"

namespace onnxopt {
namespace {

bool IsDequantized(const Value& value) {
  return value.producer() != nullptr && value.producer()->op == "DequantizeLinear";
}

// The optimiser carries a DequantizeLinear past pools and nodes that move elements.
Node* FindDequantizer(const Value* value) {
  while (value != nullptr && value->producer() != nullptr && !IsDequantized(*value)) {
    const Node& writer = *value->producer();
    value =
        HasTrait(writer, kOnlyMoves | kView) || writer.Is("MaxPool") ? writer.input(0) : nullptr;
  }
  return value != nullptr ? value->producer() : nullptr;
}

// The kernel would add it in a launch of its own anyway.
bool AddBiasAfterwards(Node& node, Rewriter& r) {
  Value* bias = node.input(2);
  if (node.Is("Gemm")) {
    if (r.opset() < 11 || node.GetFloat("beta", 1) != 1) return false;
  } else {
    const int rank = r.fact(*node.input(1)).rank();
    if (rank < 3) return false;
    Dims by_channel(rank - 1, 1);
    by_channel[0] = -1;
    bias = r.Add("Reshape", {bias, r.Ints(by_channel, bias->name + "_shape")});
  }
  Node& product = r.AddLike(node, {node.input(0), node.input(1)});
  product.annotations = node.annotations;
  std::swap(product.name, node.name);
  // As the second operand, the optimiser would move it back.
  return r.Replace(node, r.Add("Add", {bias, product.output()}));
}

}  // namespace

absl::Status KeepFromRequantizing(Model& model, const TargetSet& targets, PassContext& context) {
  if (!AnyNode(model.graph(), [](const Node& node) { return node.op == "QuantizeLinear"; })) {
    return absl::OkStatus();
  }
  const bool dequantizes_biases =
      HasKernelFor(targets, model.opset(), "DequantizeLinear", {DType::kInt32, DType::kFloat32});
  const auto keep = [&](Match& m, Rewriter& r) {
    Node& node = m.root();
    Node* dequantizer = FindDequantizer(node.input(0));
    if (dequantizer == nullptr) return r.Decline("it follows no DequantizeLinear");
    if (targets.PinOf(node) != nullptr || targets.PinOf(*dequantizer) != nullptr ||
        !targets.RunsOnGpu(node, r.shapes())) {
      return r.Decline("it is pinned, or stays on the CPU");
    }
    const auto is_float_weight = [&](const Value* value) {
      return value != nullptr && r.fact(*value).source == Source::kWeights &&
             !IsDequantized(*value);
    };
    const bool bias_is_at_risk = !dequantizes_biases && is_float_weight(node.input(2));
    if (bias_is_at_risk && AddBiasAfterwards(node, r)) return true;
    // Weights that were floats in the file are rounded in the original too.
    const bool weights_are_at_risk = is_float_weight(node.input(1)) && node.input(1)->producer();
    if (!bias_is_at_risk && !weights_are_at_risk) return r.Decline("its weights are safe");
    const absl::StatusOr<Cure> cure = FindCure(
        *dequantizer, r.shapes(),
        [&](const Node& part, const Shapes& facts) { return targets.RunsOnGpu(part, facts); });
    if (!cure.ok()) return r.Decline(cure.status().message());
    r.ReplaceWithBody(*dequantizer, cure->body);
    return true;
  };
  Rewriter r(model, context);
  return r.Sweep({{"keep-from-requantizing", Op("Conv ConvTranspose Gemm"), keep}});
}

}  // namespace onnxopt

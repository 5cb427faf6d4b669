// What ONNX Runtime does with QuantizeLinear and DequantizeLinear.
#include "onnxopt/edit.h"
#include "passes/onnxruntime/rewrites.h"

namespace onnxopt::ort {
namespace {

// Directly, or by way of a Relu or a Clip.
bool IsQuantizedNext(const Node& node) {
  const Node* next = OnlyReaderOf(&node);
  if (next != nullptr && (next->Is("Relu") || next->Is("Clip"))) next = OnlyReaderOf(next);
  return next != nullptr && next->op == "QuantizeLinear";
}

bool IsFloatWeight(const Value* value) {
  return value != nullptr && value->is_weight() && value->type.dtype == DType::kFloat32;
}

// The node's input `slot` comes from a DequantizeLinear of a constant of `dtype`.
void Dequantize(Node& node, int slot, DType dtype, Value* scale) {
  const Value& weight = *node.input(slot);
  const Tensor outline(dtype, DimsOf(weight).value_or(Dims()), nullptr);
  Value* quantized = &AddConstant(node.graph(), weight.name, outline);
  Node& added = node.graph().AddNode("DequantizeLinear", {quantized, scale}, {weight.name}, &node);
  added.name = node.name;
  added.output()->type = weight.type;
  node.SetInput(slot, added.output());
}

}  // namespace

// A float bias between quantised operands is stored as int32, which few providers can dequantise.
bool QuantizeBiases(Replica& replica) {
  return replica.Sweep([](Node& node) {
    if (!node.Is("Conv") && !node.Is("ConvTranspose") && !node.Is("Gemm")) return;
    const Node* source = WriterOf(&node, 0, "DequantizeLinear");
    if (source == nullptr || !ScalarOf(source->input(1)) || !IsQuantizedNext(node)) return;
    if (IsFloatWeight(node.input(1))) Dequantize(node, 1, DType::kInt8, source->input(1));
    if (WriterOf(&node, 1, "DequantizeLinear") != nullptr && IsFloatWeight(node.input(2)) &&
        DimsOf(*node.input(2)).value_or(Dims()).size() == 1) {
      Dequantize(node, 2, DType::kInt32, source->input(1));
    }
  });
}

bool SeparateDequantizers(Replica& replica) {
  return replica.Sweep([](Node& node) {
    if (node.op != "DequantizeLinear" || node.output() == nullptr) return;
    const Value& result = *node.output();
    for (const Use use : std::vector(result.uses().begin(), result.uses().end())) {
      if (result.uses().size() == 1) break;
      if (&use.node->graph() != &node.graph() || use.node->is_return()) continue;
      ValueMapping copies;
      use.Set(CloneNode(node, node.graph(), &node, copies).output());
    }
  });
}

}  // namespace onnxopt::ort

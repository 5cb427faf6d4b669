// Products with packed weights: MatMulNBits, MatMulBnb4, and the calls that fuse-for-cpu makes of
// them or of a DequantizeLinear and its MatMul.
#include "onnxopt/shapes.h"
#include "passes/fusion/patterns.h"
#include "runtime/cpu/epilogue.h"
#include "runtime/cpu/quantized_product.h"
#include "runtime/cpu/registry.h"
#include "runtime/cpu/strided.h"

namespace onnxopt::cpu {
namespace {

struct PackedMatMul : KernelState {
  PackedMatMul(const QuantizedMatrix& matrix, const Node& node, const Shapes& shapes)
      : product(matrix, node, shapes), bias_slot(matrix.bias_slot) {}

  QuantizedProduct product;
  ProductMatch match;
  int left_slot = 0;
  int bias_slot;
  int residual_slot = -1;
};

Prepared PreparePackedMatMul(const Node& node, const Shapes& shapes) {
  ASSIGN_OR_RETURN(const QuantizedMatrix matrix, ReadQuantizedProduct({node, shapes}));
  return std::make_unique<PackedMatMul>(matrix, node, shapes);
}

Prepared PrepareFusedMatMul(const Node& node, const Shapes& shapes) {
  if (node.graph().model().plan.stage != Stage::kPlain) return Unsupported("it is a GPU's call");
  const FusedCall call(node);
  ASSIGN_OR_RETURN(const std::vector<ProductMatch> matches, ReadProductCall(call, shapes));
  const ProductMatch& match = matches.front();
  ASSIGN_OR_RETURN(const std::optional<QuantizedMatrix> matrix, ReadPackedWeights(match, node, shapes));
  if (!matrix || !SuitsPackedCpuProduct(match)) return Unsupported("it is no product with packed weights");
  auto fused = std::make_unique<PackedMatMul>(*matrix, node, shapes);
  fused->match = match;
  fused->left_slot = call.InputSlot(match.product->input(0));
  if (match.bias != nullptr) fused->bias_slot = call.InputSlot(match.bias);
  if (match.product->Is("Gemm")) fused->bias_slot = call.InputSlot(match.product->input(2));
  fused->residual_slot = call.InputSlot(match.residual);
  return fused;
}

absl::Status RunPackedMatMul(Call& call) {
  const PackedMatMul& p = *call.prepared<PackedMatMul>();
  const QuantizedMatrix& m = p.product.matrix();
  const int64_t rows = call.input(p.left_slot).size() / m.depth;
  Tensor& result = call.WriteAs(0, DType::kFloat32);
  // An addend may broadcast the product to a larger result.
  Dims dims = call.input(p.left_slot).dims();
  dims.back() = m.columns;
  Tensor& product = result.size() == rows * m.columns ? result : call.Temporary(DType::kFloat32, dims);
  RETURN_IF_ERROR(p.product.Multiply(call, call.Read<float>(p.left_slot), rows, product.mutable_data<float>()));
  if (&product != &result) CopyBroadcast(product, result);

  const auto addend = [&](int slot) -> Addend {
    if (slot < 0) return {};
    const Tensor& given = call.ReadAs(slot, DType::kFloat32);
    const bool is_row = given.size() == m.columns && given.rank() > 0 && given.dims().back() == m.columns;
    if (is_row || given.size() == result.size()) return {given.data<float>(), given.size()};
    Tensor& whole = call.Temporary(DType::kFloat32, result.dims());
    CopyBroadcast(given, whole);
    return {whole.data<float>(), whole.size()};
  };
  ApplyEpilogue(p.match, addend(p.bias_slot), addend(p.residual_slot), result.mutable_data<float>(), result.size());
  return absl::OkStatus();
}

constexpr Operator kPackedMatMulOperators[] = {
    {"com.microsoft::MatMulBnb4", RunPackedMatMul, kFloats, 3, PreparePackedMatMul},
    {"com.microsoft::MatMulNBits", RunPackedMatMul, kFloats, 3, PreparePackedMatMul},
    {"onnxopt::FusedMatMul", RunPackedMatMul, kNumbers, 2, PrepareFusedMatMul},
};

}  // namespace

Operators PackedMatMulOperators() { return kPackedMatMulOperators; }

}  // namespace onnxopt::cpu

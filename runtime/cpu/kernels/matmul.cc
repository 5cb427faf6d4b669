// MatMul and Gemm.
#include "runtime/cpu/onednn.h"
#include "runtime/cpu/products.h"
#include "runtime/cpu/registry.h"

namespace onnxopt::cpu {
namespace {

absl::StatusOr<MatrixProduct> ReadProduct(const Call& call) {
  return ReadMatrixProduct(call.node(), call.input(0).dims(), call.input(1).dims());
}

bool ComputesInFloat(const Call& call) {
  return ComputeType(call.input(0).dtype()) == DType::kFloat32;
}

absl::Status RunMatMul(Call& call) {
  ASSIGN_OR_RETURN(const MatrixProduct product, ReadProduct(call));
  const GemmShape shape{Product(product.batch) * product.m, product.n, product.k, false,
                        product.transpose_b};
  if (ComputesInFloat(call) && SharesWeights(product) && TryPackedProduct(call, shape, nullptr)) {
    return absl::OkStatus();
  }
  WithNumber(call.input(0).dtype(), [&]<typename T>(T) {
    MultiplyBatch(product, call.Read<T>(0), call.Read<T>(1), call.Write<T>());
  });
  return absl::OkStatus();
}

absl::Status RunGemm(Call& call) {
  ASSIGN_OR_RETURN(const MatrixProduct p, ReadProduct(call));
  const bool adds = call.has_input(2) && p.beta != 0;
  if (adds && !BroadcastsTo(call.input(2).dims(), call.output().dims())) {
    return Invalid("its third input does not broadcast to [", p.m, ",", p.n, "]");
  }
  const GemmShape shape{p.m, p.n, p.k, p.transpose_a, p.transpose_b, adds, p.alpha};
  const bool adds_row = adds && p.beta == 1 && call.input(2).size() == p.n &&
                        BroadcastsTo(call.input(2).dims(), {1, p.n});
  if (ComputesInFloat(call) && (!adds || adds_row) &&
      TryPackedProduct(call, shape, adds ? call.Read<float>(2) : nullptr)) {
    return absl::OkStatus();
  }
  WithNumber(call.input(0).dtype(), [&]<typename T>(T) {
    Tensor& result = call.WriteAs(0, kDTypeOf<T>);
    T* c = result.mutable_data<T>();
    if (adds) CopyBroadcast(call.ReadAs(2, kDTypeOf<T>), result);
    if (adds && p.beta != 1) {
      for (int64_t i = 0; i < result.size(); ++i) c[i] = static_cast<T>(double{p.beta} * c[i]);
    }
    Gemm(shape, call.Read<T>(0), call.Read<T>(1), c);
  });
  return absl::OkStatus();
}

// ONNX Runtime's FusedMatMul as fuse-for-cpu writes it. Any other runs through its expansion.
Prepared PrepareByTranspose(const Node& node, const Shapes& shapes) {
  if (node.attributes().size() == 1 && node.GetInt("transB", 0) != 0 &&
      shapes[*node.input(1)].rank() > 1)
    return nullptr;
  return Unsupported("the CPU kernel transposes just the right operand");
}

constexpr Operator kMatmulOperators[] = {
    {"com.microsoft::FusedMatMul", RunMatMul, kFloats, 2, PrepareByTranspose},
    {"Gemm", RunGemm, kNumbers, 2, PrepareWeights},
    {"MatMul", RunMatMul, kNumbers, 2, PrepareWeights},
};

}  // namespace

Operators MatMulOperators() { return kMatmulOperators; }

}  // namespace onnxopt::cpu

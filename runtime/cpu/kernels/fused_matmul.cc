// Products with a matrix of weights and an epilogue: MatMulNBits, MatMulBnb4 and FusedMatMul. The
// weights are floats, packed levels, or 8-bit integers whose sums are then scaled.
#include <bit>

#include "onnxopt/shapes.h"
#include "passes/fusion/patterns.h"
#include "runtime/cpu/epilogue.h"
#include "runtime/cpu/integer_product.h"
#include "runtime/cpu/onednn.h"
#include "runtime/cpu/parallel.h"
#include "runtime/cpu/quantized_product.h"
#include "runtime/cpu/registry.h"
#include "runtime/cpu/strided.h"

namespace onnxopt::cpu {
namespace {

struct FusedProduct : KernelState {
  // One of the three is set.
  std::unique_ptr<QuantizedProduct> packed;
  std::unique_ptr<IntegerProduct> integers;
  std::unique_ptr<KernelState> floats;

  ProductMatch match;
  int64_t depth = 0;
  int64_t columns = 0;
  int left_slot = 0;
  int scale_slot = -1;
  int bias_slot = -1;
  int residual_slot = -1;

  void SetPacked(const QuantizedMatrix& matrix, const Node& node, const Shapes& shapes) {
    packed = std::make_unique<QuantizedProduct>(matrix, node, shapes);
    depth = matrix.depth;
    columns = matrix.columns;
    bias_slot = matrix.bias_slot;
  }
};

Prepared PreparePackedMatMul(const Node& node, const Shapes& shapes) {
  ASSIGN_OR_RETURN(const QuantizedMatrix matrix, ReadQuantizedProduct({node, shapes}));
  auto product = std::make_unique<FusedProduct>();
  product->SetPacked(matrix, node, shapes);
  return product;
}

// Any other call runs through its body.
Prepared PrepareFusedMatMul(const Node& node, const Shapes& shapes) {
  RETURN_IF_ERROR(CheckHostCall(node));
  const FusedCall call(node);
  auto p = std::make_unique<FusedProduct>();
  ASSIGN_OR_RETURN(p->match, ReadHostProductCall(call, shapes));
  const Node& product = *p->match.product;
  const auto slot_of = [&](int input) { return call.InputSlot(product.input(input)); };
  p->left_slot = slot_of(0);
  ASSIGN_OR_RETURN(const std::optional<QuantizedMatrix> matrix,
                   ReadPackedWeights(p->match, node, shapes));
  if (matrix) {
    p->SetPacked(*matrix, node, shapes);
  } else {
    const Dims dims = shapes[*node.input(slot_of(1))].dims().value_or(Dims());
    if (p->match.scale != nullptr) {
      p->integers =
          IntegerProduct::Create(node, shapes, {slot_of(2), slot_of(1), slot_of(3), p->left_slot});
    } else if (p->left_slot == 0 && slot_of(1) == 1) {
      ASSIGN_OR_RETURN(p->floats, PrepareWeights(node, shapes));
    }
    if (dims.size() != 2 || dims[0] == 0 || (!p->integers && !p->floats)) {
      return Unsupported("its right operand is no constant matrix");
    }
    p->depth = dims[0];
    p->columns = dims[1];
  }
  p->scale_slot = call.InputSlot(p->match.scale);
  if (p->match.bias != nullptr) p->bias_slot = call.InputSlot(p->match.bias);
  if (product.Is("Gemm")) p->bias_slot = slot_of(2);
  p->residual_slot = call.InputSlot(p->match.residual);
  return p;
}

Addend ReadAddend(Call& call, int slot, const Tensor& result) {
  if (slot < 0) return {};
  const Tensor& given = call.ReadAs(slot, DType::kFloat32);
  const bool is_row = given.rank() > 0 && given.dims().back() == given.size() &&
                      given.size() == result.dims().back();
  if (is_row || given.size() == result.size()) return {given.data<float>(), given.size()};
  Tensor& whole = call.Temporary(DType::kFloat32, result.dims());
  CopyBroadcast(given, whole);
  return {whole.data<float>(), whole.size()};
}

// Calls `finish` on each row while it is in the cache.
void MultiplyIntegersToFloat(Call& call, const FusedProduct& p, float* y,
                             absl::FunctionRef<void(int64_t)> finish) {
  Tensor& scales = call.Temporary(DType::kFloat32, {p.columns});
  CopyBroadcast(
      call.ReadAs(p.scale_slot, DType::kFloat32).Reshaped({call.input(p.scale_slot).size()}),
      scales);
  auto* sums = reinterpret_cast<int32_t*>(y);
  p.integers->Multiply(call, sums, [&](int64_t row) {
    Vectorized([count = p.columns, factors = scales.data<float>(), at = sums + row * p.columns] {
#pragma omp simd
      for (int64_t n = 0; n < count; ++n)
        at[n] = std::bit_cast<int32_t>(static_cast<float>(at[n]) * factors[n]);
    });
    finish(row);
  });
}

absl::Status RunFusedMatMul(Call& call) {
  const FusedProduct& p = *call.prepared<FusedProduct>();
  const int64_t rows = call.input(p.left_slot).size() / p.depth;
  Tensor& result = call.WriteAs(0, DType::kFloat32);
  const Addend bias = ReadAddend(call, p.bias_slot, result);
  const Addend residual = ReadAddend(call, p.residual_slot, result);
  // An addend may broadcast the product to a larger result.
  const bool grows = result.size() != rows * p.columns;
  Dims dims = call.input(p.left_slot).dims();
  dims.back() = p.columns;
  Tensor& product = grows ? call.Temporary(DType::kFloat32, dims) : result;
  float* y = product.mutable_data<float>();
  if (p.integers) {
    MultiplyIntegersToFloat(call, p, y, [&](int64_t row) {
      if (!grows)
        ApplyEpilogueTo(p.match, bias, residual, y, row * p.columns, (row + 1) * p.columns);
    });
    if (!grows) return absl::OkStatus();
  } else if (p.packed) {
    RETURN_IF_ERROR(p.packed->Multiply(call, call.Read<float>(p.left_slot), rows, y));
  } else {
    const GemmShape shape = {rows, p.columns, p.depth};
    call.set_prepared(p.floats.get());
    if (grows || !TryPackedProduct(call, shape, nullptr))
      Gemm(shape, call.Read<float>(0), call.Read<float>(1), y);
  }
  if (grows) CopyBroadcast(product, result);
  ApplyEpilogue(p.match, bias, residual, result.mutable_data<float>(), result.size());
  return absl::OkStatus();
}

constexpr Operator kFusedMatMulOperators[] = {
    {"com.microsoft::MatMulBnb4", RunFusedMatMul, kFloats, 3, PreparePackedMatMul},
    {"com.microsoft::MatMulNBits", RunFusedMatMul, kFloats, 3, PreparePackedMatMul},
    {"onnxopt::FusedMatMul", RunFusedMatMul, kNumbers, 2, PrepareFusedMatMul},
};

}  // namespace

Operators FusedMatMulOperators() { return kFusedMatMulOperators; }

}  // namespace onnxopt::cpu

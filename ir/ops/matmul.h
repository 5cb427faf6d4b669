// Matrix products: MatMul and its integer forms, Gemm, Einsum and Attention.
#ifndef ONNXOPT_IR_OPS_MATMUL_H_
#define ONNXOPT_IR_OPS_MATMUL_H_

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "onnxopt/axes.h"
#include "onnxopt/operands.h"

namespace onnxopt {

// [batch..., m, k] times [batch..., k, n]. A vector counts as one row or one column.
struct MatrixProduct {
  int64_t m = 1;
  int64_t n = 1;
  int64_t k = 1;
  Dims batch;
  Dims a_strides;  // In elements, for each batch axis; zero where the operand is broadcast.
  Dims b_strides;
  // Gemm's: alpha * a * b + beta * c.
  bool transpose_a = false;
  bool transpose_b = false;
  float alpha = 1;
  float beta = 1;
};
// Gemm, or else any operator with MatMul's shapes. Of FusedMatMul's attributes it reads transB.
absl::StatusOr<MatrixProduct> ReadMatrixProduct(const Node& node, absl::Span<const int64_t> a,
                                                absl::Span<const int64_t> b);

// An equation with its ellipses spelt out. Labels are numbers: the output's axes in order are
// 0 to output_rank - 1, and the labels that are summed over follow.
struct Einsum {
  std::vector<Axes> inputs;  // The label of each axis. One may repeat: a diagonal.
  int output_rank = 0;
  int num_labels = 0;
};
absl::StatusOr<Einsum> ReadEinsum(const Node& node, absl::Span<const int> ranks);

// The same as loops: the size of each label, and each input's stride along it.
struct EinsumLoops {
  int output_rank = 0;
  Dims sizes;
  std::vector<Dims> strides;
};
absl::StatusOr<EinsumLoops> ReadEinsumLoops(const Operands& in);
absl::StatusOr<Shape> EinsumLabelSizes(const Einsum& einsum, const Operands& in);

// The sizes of ONNX's Attention, and of Attend, whose keys include their past.
template <typename Size>
struct AttentionSizes {
  bool packed = false;  // Q, K, V and Y are [batch, length, heads * size], not 4-D.
  Size batch = 0;
  Size query_heads = 0;
  Size kv_heads = 0;
  Size query_length = 0;
  Size kv_length = 0;  // Without the past.
  Size past_length = 0;
  Size head_size = 0;
  Size value_size = 0;
};
// Whether a mask of one column hides all other keys. Before opset 24 it is broadcast.
bool HasShortMask(const Node& attention);
absl::StatusOr<AttentionSizes<int64_t>> ReadAttention(const Operands& in);
absl::StatusOr<AttentionSizes<Dim>> ReadSymbolicAttention(const Operands& in);

}  // namespace onnxopt

#endif  // ONNXOPT_IR_OPS_MATMUL_H_

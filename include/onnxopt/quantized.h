// A matrix of weights that is stored in a few bits an element, whichever operator describes it.
#ifndef ONNXOPT_QUANTIZED_H_
#define ONNXOPT_QUANTIZED_H_

#include <cstdint>

#include "absl/status/statusor.h"
#include "onnxopt/operands.h"

namespace onnxopt {

inline constexpr std::string_view kContribDomain = "com.microsoft";

// The right operand of a product. Its element (k, n), of [depth, columns], is
// (level - zero point) * scale, or codes[level] * scale.
struct QuantizedMatrix {
  // Element (i, j) of such a table is element i * row_step + j * column_step of the node's input.
  struct Table {
    int slot = -1;  // Negative where the input is omitted.
    int64_t row_step = 0;
    int64_t column_step = 0;

    int64_t At(int64_t i, int64_t j) const { return i * row_step + j * column_step; }
  };

  // Scales and zero points are found at (Group(k, n), n / column_block), unless the input
  // `groups_slot` lists the group of each k.
  int64_t Group(int64_t k, int64_t n) const { return (k + n * skew) / block; }
  // Whether each `run` neighbours along the depth, counted from its start, share their scale.
  bool SharesScales(int64_t run) const {
    return groups_slot < 0 && skew == 0 && (block % run == 0 || block >= depth);
  }

  int64_t depth = 0;
  int64_t columns = 0;
  int bits = 4;  // 2, 4 or 8.
  Table levels;
  Table scales;
  Table zeros;
  int64_t block = 1;
  int64_t column_block = 1;
  int64_t skew = 0;  // For blocks that run on from one column into the next.
  int groups_slot = -1;
  int bias_slot = -1;

  // An exclusive or with it makes a signed level or zero point unsigned, and keeps their distance.
  int sign = 0;
  int default_zero = 0;     // Unsigned.
  bool real_zeros = false;  // They have the scales' type. Otherwise they are stored as levels are.
  // Sixteen, or none. With them, the first level of a byte is in its high half.
  absl::Span<const float> codes;
};

// MatMulNBits or MatMulBnb4.
bool IsQuantizedProduct(const Node& node);
// Checks the attributes, and the operands as far as they are known.
absl::StatusOr<QuantizedMatrix> ReadQuantizedProduct(const Operands& in);
// The result of a DequantizeLinear, or its transposition. Fails unless that is a matrix of known
// sizes and of 4-bit or 8-bit integers.
absl::StatusOr<QuantizedMatrix> ReadDequantizedMatrix(const Operands& in, bool transposed);

// The levels of `table` as a dense matrix of `rows` by `columns`, each after an exclusive or with
// `flip`. A row is `pitch` levels long, and ends in zeros.
absl::StatusOr<Tensor> GatherLevels(const Tensor& levels, const QuantizedMatrix::Table& table,
                                    int64_t rows, int64_t columns, int64_t pitch, DType dtype,
                                    int flip);

}  // namespace onnxopt

#endif  // ONNXOPT_QUANTIZED_H_

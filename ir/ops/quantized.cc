#include "onnxopt/quantized.h"

#include <algorithm>
#include <cstring>

#include "ir/ops/elementwise.h"
#include "ir/support/parts.h"
#include "onnxopt/elements.h"
#include "onnxopt/status.h"
#include "onnxopt/weights.h"

namespace onnxopt {
namespace {

// Keeps every position in a matrix within 64 bits.
constexpr int64_t kLongestSide = 1 << 30;

// The two code books of bitsandbytes: a 4-bit float, and QLoRA's quantiles of a normal
// distribution.
constexpr float kFp4[16] = {0.0F,  1.0F / 192,  2.0F / 3,  1,  1.0F / 3,  0.5F,  1.0F / 6,  0.25F,
                            -0.0F, -1.0F / 192, -2.0F / 3, -1, -1.0F / 3, -0.5F, -1.0F / 6, -0.25F};
constexpr float kNf4[16] = {-1,           -0.69619280F, -0.52507305F, -0.39491749F,
                            -0.28444138F, -0.18477343F, -0.09105004F, 0,
                            0.07958030F,  0.16093020F,  0.24611230F,  0.33791524F,
                            0.44070983F,  0.56261700F,  0.72295684F,  1};

// Files differ in how they shape these inputs, so only the count matters.
absl::Status CheckTable(const Operands& in, int slot, std::string_view what, int64_t count,
                        DType dtype) {
  const bool wrong_type =
      dtype != DType::kUndefined && in.dtype(slot) != DType::kUndefined && in.dtype(slot) != dtype;
  if (!wrong_type && (in.shape(slot) == nullptr || !Differ(Product(*in.shape(slot)), count))) {
    return absl::OkStatus();
  }
  return Invalid("its ", what, " are ", in[slot].ToString(), ", but its attributes ask for ", count,
                 " of ", DTypeName(dtype));
}

absl::Status ReadCodedLevels(const Operands& in, QuantizedMatrix& m) {
  const int64_t book = in.node().GetInt("quant_type", -1);
  if (book != 0 && book != 1) return Unsupported("quant_type=", book, " is not supported");
  m.codes = book == 0 ? kFp4 : kNf4;
  const int64_t count = m.depth * m.columns;
  m.levels = {1, 1, m.depth};
  m.scales = {2, 1, m.depth / m.block};
  if (m.depth % m.block != 0) {
    m.skew = m.depth;
    m.scales.column_step = 0;
  }
  RETURN_IF_ERROR(CheckTable(in, 1, "weights", PartsOf(count, 2), DType::kUint8));
  return CheckTable(in, 2, "scales", PartsOf(count, m.block), in.dtype(0));
}

absl::Status ReadLinearLevels(const Operands& in, QuantizedMatrix& m) {
  const int64_t bits = in.node().GetInt("bits", 4);
  if (bits != 2 && bits != 4 && bits != 8) return Unsupported("bits=", bits, " is not supported");
  if (const int64_t layout = in.node().GetInt("weight_prepacked", 0); layout != 0) {
    return Unsupported("weight_prepacked=", layout, " is not supported");
  }
  if (m.block * bits % 8 != 0) return Unsupported("block_size=", m.block, " is not supported");
  m.bits = static_cast<int>(bits);
  m.default_zero = 1 << (bits - 1);
  const int64_t blocks = PartsOf(m.depth, m.block);
  m.levels = {1, 1, blocks * m.block};
  m.scales = {2, 1, blocks};
  const int64_t bytes = blocks * m.block * bits / 8;
  RETURN_IF_ERROR(CheckTable(in, 1, "weights", m.columns * bytes, DType::kUint8));
  RETURN_IF_ERROR(CheckTable(in, 2, "scales", m.columns * blocks, in.dtype(0)));
  if (in.has(3) && in.dtype(3) != DType::kUndefined) {
    m.real_zeros = in.dtype(3) != DType::kUint8;
    const int64_t stored = m.real_zeros ? blocks : PartsOf(blocks * bits, 8);
    m.zeros = {3, 1, m.real_zeros ? blocks : stored * 8 / bits};
    RETURN_IF_ERROR(
        CheckTable(in, 3, "zero points", m.columns * stored, in.dtype(m.real_zeros ? 0 : 3)));
  } else if (in.has(3)) {
    return Unsupported("zero points of an unknown type are not supported");
  }
  if (in.has(4)) {
    m.groups_slot = 4;
    if (!CheckTable(in, 4, "groups", blocks * m.block, DType::kInt32).ok()) {
      RETURN_IF_ERROR(CheckTable(in, 4, "groups", m.depth, DType::kInt32));
    }
  }
  if (in.has(5)) m.bias_slot = 5;
  return CheckTable(in, 5, "biases", m.columns, in.dtype(0));
}

template <int kBits>
void CopyLevels(const void* from, const QuantizedMatrix::Table& table, int64_t rows,
                int64_t columns, int64_t pitch, int flip, void* to) {
  constexpr int64_t kTile = 64;  // A transposition then stays in the cache.
  for (int64_t top = 0; top < rows; top += kTile) {
    for (int64_t left = 0; left < columns; left += kTile) {
      for (int64_t i = top; i < std::min(rows, top + kTile); ++i) {
        for (int64_t j = left; j < std::min(columns, left + kTile); ++j) {
          StorePacked(to, kBits, i * pitch + j, LoadPacked(from, kBits, table.At(i, j)) ^ flip);
        }
      }
    }
  }
}

}  // namespace

bool IsQuantizedProduct(const Node& node) {
  return node.Is(kContribDomain, "MatMulNBits") || node.Is(kContribDomain, "MatMulBnb4");
}

absl::StatusOr<QuantizedMatrix> ReadQuantizedProduct(const Operands& in) {
  const Node& node = in.node();
  if (node.GetInt("transB", 1) == 0) return Unsupported("transB=0 is not supported");
  QuantizedMatrix m = {.depth = node.GetInt("K", -1),
                       .columns = node.GetInt("N", -1),
                       .block = node.GetInt("block_size", 0)};
  if (std::min({m.depth, m.columns, m.block}) < 1 ||
      std::max({m.depth, m.columns, m.block}) > kLongestSide) {
    return Invalid("K, N and block_size must be from 1 to ", kLongestSide);
  }
  if (in.shape(0) != nullptr && (in.shape(0)->empty() || Differ(in.shape(0)->back(), m.depth))) {
    return Invalid("the last axis of ", in[0].ToString(), " must have the size K=", m.depth);
  }
  RETURN_IF_ERROR(node.op == "MatMulBnb4" ? ReadCodedLevels(in, m) : ReadLinearLevels(in, m));
  return m;
}

absl::StatusOr<QuantizedMatrix> ReadDequantizedMatrix(const Operands& in, bool transposed) {
  const DType dtype = in.dtype(0);
  const int bits = BitWidth(dtype);
  const std::optional<Dims> dims = in[0].dims();
  const std::optional<Dims> scales = in[1].dims();
  const auto result = static_cast<DType>(in.node().GetInt("output_dtype", 0));
  if (!IsInteger(dtype) || (bits != 4 && bits != 8) || !dims || !scales || dims->size() != 2 ||
      std::ranges::min(*dims) < 1 || std::ranges::max(*dims) > kLongestSide ||
      (result != DType::kUndefined && result != in.dtype(1))) {
    return Unsupported("it gives no matrix of 4-bit or 8-bit weights in the type of their scales");
  }
  ASSIGN_OR_RETURN(const Quantization q, ReadQuantization(in.node(), *dims, *scales));
  // Along each of the two axes as they are stored.
  std::array<int64_t, 2> blocks = {(*dims)[0], (*dims)[1]};
  std::array<int64_t, 2> steps = {};
  if (q.extent_stride != 0) {
    const int axis = in.node().GetInt("axis", 1) % 2 != 0 ? 1 : 0;
    blocks[axis] = std::min(q.block, blocks[axis]);
    steps[axis] = q.extent_stride;
    steps[1 - axis] = axis == 0 ? q.inner_stride : q.outer_stride;
    if (steps[1 - axis] != 0) blocks[1 - axis] = 1;
  }
  const int k = transposed ? 1 : 0;
  const int n = 1 - k;
  const std::array<int64_t, 2> level_steps = {(*dims)[1], 1};
  const int sign = dtype == DType::kInt4 || dtype == DType::kInt8 ? 1 << (bits - 1) : 0;
  return QuantizedMatrix{.depth = (*dims)[k],
                         .columns = (*dims)[n],
                         .bits = bits,
                         .levels = {0, level_steps[k], level_steps[n]},
                         .scales = {1, steps[k], steps[n]},
                         .zeros = {in.has(2) ? 2 : -1, steps[k], steps[n]},
                         .block = blocks[k],
                         .column_block = steps[n] != 0 ? blocks[n] : 1,
                         .sign = sign,
                         .default_zero = sign};
}

absl::StatusOr<Tensor> GatherLevels(const Tensor& levels, const QuantizedMatrix::Table& table,
                                    int64_t rows, int64_t columns, int64_t pitch, DType dtype,
                                    int flip) {
  ASSIGN_OR_RETURN(Tensor dense, Tensor::Allocate(dtype, {rows, pitch}));
  std::memset(dense.mutable_data(), 0, dense.byte_size());
  const auto copy = BitWidth(dtype) == 4 ? CopyLevels<4> : CopyLevels<8>;
  copy(levels.data(), table, rows, columns, pitch, flip, dense.mutable_data());
  ReleasePages(levels);
  return dense;
}

}  // namespace onnxopt

// Products with weights of a few bits, and rows that are looked up in such weights.
#include "ir/ops/contrib/contrib.h"
#include "onnxopt/axes.h"
#include "onnxopt/elements.h"
#include "onnxopt/quantized.h"
#include "onnxopt/weights.h"

namespace onnxopt::contrib {
namespace {

// The longest axis along which an expansion lists each element's block.
constexpr int64_t kMostListed = 1 << 24;
// Larger weights wait on disk once they are transposed, so that memory stays flat.
constexpr int64_t kWorthAFile = 4 << 20;

// The levels in `bytes`, along a new last axis. A table of the 256 bytes needs no operator on bits.
Value* Unpack(Expansion& b, Value* bytes, int bits, DType dtype, int sign = 0,
              absl::Span<const float> codes = {}) {
  const int count = 8 / bits;
  std::vector<double> table;
  for (int byte = 0; byte < 256; ++byte) {
    for (int i = 0; i < count; ++i) {
      const int level = byte >> (codes.empty() ? i : count - 1 - i) * bits & ((1 << bits) - 1);
      table.push_back(codes.empty() ? static_cast<float>((level ^ sign) - sign) : codes[level]);
    }
  }
  Value* values = b.Constant(dtype, {256, count}, table);
  return Gather(b, values, b.Cast(bytes, DType::kInt32));
}

// The block of each of `count` elements.
Value* BlocksOf(Expansion& b, int64_t count, int64_t block) {
  if (count > kMostListed) {
    Refuse(b, "an axis of more than ", kMostListed, " weights");
    return Int(b, 0);
  }
  std::vector<int64_t> blocks(count);
  for (int64_t i = 0; i < count; ++i) blocks[i] = i / block;
  return b.Ints(blocks);
}

absl::Status InferPackedProduct(Site& site) {
  const absl::Status status = ReadQuantizedProduct(site).status();
  if (!absl::IsUnimplemented(status)) RETURN_IF_ERROR(status);
  std::optional<Shape> shape = site[0].shape;
  const bool backwards = site.node().GetInt("transB", 1) == 0;
  if (shape && !shape->empty()) shape->back() = site.node().GetInt(backwards ? "K" : "N", 0);
  return site.Set(std::move(shape));
}

// The form that runtimes keep packed: signed levels, [depth, columns], in blocks along the depth.
Value* AsBlockedDequantize(Expansion& b, const QuantizedMatrix& m) {
  const int64_t blocks = m.scales.column_step;
  const auto transposed = [&](const QuantizedMatrix::Table& table, int64_t rows) -> Value* {
    const Tensor* levels = b.input(table.slot)->constant();
    if (levels == nullptr) return nullptr;
    absl::StatusOr<Tensor> dense =
        GatherLevels(*levels, table, rows, m.columns, m.columns,
                     m.bits == 4 ? DType::kInt4 : DType::kInt8, m.default_zero);
    if (!dense.ok()) return nullptr;
    return b.Constant(dense->byte_size() < kWorthAFile ? *dense : MoveToDisk(*std::move(dense)));
  };
  if (b.opset() < 21 || m.bits == 2 || m.real_zeros || m.groups_slot >= 0) return nullptr;
  Value* zeros = m.zeros.slot >= 0 ? transposed(m.zeros, blocks) : nullptr;
  Value* levels = zeros != nullptr || m.zeros.slot < 0 ? transposed(m.levels, m.depth) : nullptr;
  if (levels == nullptr) return nullptr;
  Value* scales = Permute(b, Reshape(b, b.input(2), {m.columns, blocks}), {1, 0});
  return b.Add("DequantizeLinear", {levels, scales, zeros},
               {Integer("axis", 0), Integer("block_size", m.block)});
}

// These two give [columns, depth].
Value* LinearWeights(Expansion& b, const QuantizedMatrix& m) {
  Value* groups = m.groups_slot >= 0 ? Slice(b, b.input(m.groups_slot), 0, 0, m.depth)
                                     : BlocksOf(b, m.depth, m.block);
  const auto rows = [&](Value* x) { return Reshape(b, x, {m.columns, -1}); };
  Value* levels = Slice(b, rows(Unpack(b, b.input(1), m.bits, b.dtype())), 1, 0, m.depth);
  Value* zeros = b.Number(m.default_zero);
  if (m.zeros.slot >= 0) {
    zeros = m.real_zeros ? b.input(3) : Unpack(b, b.input(3), m.bits, b.dtype());
    zeros = Gather(b, rows(zeros), groups, 1);
  }
  return b.Add("Mul", {b.Op("Sub", levels, zeros), Gather(b, rows(b.input(2)), groups, 1)});
}

Value* CodedWeights(Expansion& b, const QuantizedMatrix& m) {
  const int64_t count = m.depth * m.columns;
  Value* codes = Reshape(b, Unpack(b, b.input(1), 4, b.dtype(), 0, m.codes), {-1});
  const int64_t spare = (m.block - count % m.block) % m.block - count % 2;
  if (spare > 0) codes = Concat(b, {codes, b.Add("Expand", {b.Number(0), b.Ints({spare})})}, 0);
  Value* scaled = b.Add("Mul", {Reshape(b, codes, {-1, m.block}), Reshape(b, b.input(2), {-1, 1})});
  return Reshape(b, Slice(b, Reshape(b, scaled, {-1}), 0, 0, count), {m.columns, m.depth});
}

Value* ExpandPackedProduct(Expansion& b) {
  NeedOpset(b, 8);
  const absl::StatusOr<QuantizedMatrix> m = ReadQuantizedProduct(b.in());
  if (!m.ok()) return Abandon(b, m.status());
  Value* weights = m->codes.empty() ? AsBlockedDequantize(b, *m) : nullptr;
  if (weights == nullptr) {
    weights = Permute(b, m->codes.empty() ? LinearWeights(b, *m) : CodedWeights(b, *m), {1, 0});
  }
  return Plus(b, b.Op("MatMul", b.input(0), weights), b.input(5));
}

struct Lookup {
  int gather_axis;
  int quantize_axis;
  int bits;
  int64_t block;
  bool in_bytes;  // The last axis of the data and the zero points counts bytes.
  Shape shape;    // Of the data, in levels.
};

absl::StatusOr<Lookup> ReadLookup(const Operands& in) {
  const Node& node = in.node();
  const int rank = in[0].rank();
  if (rank < 0 || in.dtype(0) == DType::kUndefined)
    return Unsupported("data of an unknown rank is not supported");
  Lookup l = {.block = node.GetInt("block_size", 128),
              .in_bytes = in.dtype(0) == DType::kUint8,
              .shape = *in.shape(0)};
  ASSIGN_OR_RETURN(l.gather_axis, NormalizeAxis(node.GetInt("gather_axis", 0), rank));
  ASSIGN_OR_RETURN(l.quantize_axis, NormalizeAxis(node.GetInt("quantize_axis", 1), rank));
  if (l.block < 1) return Invalid("block_size must be positive");
  const int64_t bits = node.GetInt("bits", 4);
  const bool is_nibbles = in.dtype(0) == DType::kInt4 || in.dtype(0) == DType::kUint4;
  if (bits == 4 ? !l.in_bytes && !is_nibbles : !l.in_bytes || (bits != 2 && bits != 8)) {
    return Unsupported("bits=", bits, " in ", DTypeName(in.dtype(0)), " is not supported");
  }
  l.bits = static_cast<int>(bits);
  if (!l.in_bytes) return l;
  if (l.quantize_axis != rank - 1)
    return Unsupported("a quantize_axis of uint8 before the last is not supported");
  l.shape.back() = l.shape.back() * (8 / bits);
  return l;
}

absl::Status InferLookup(Site& site) {
  const absl::StatusOr<Lookup> l = ReadLookup(site);
  if (!absl::IsUnimplemented(l.status())) RETURN_IF_ERROR(l.status());
  if (!l.ok() || site.shape(1) == nullptr) return site.Set(0, site.dtype(2), std::nullopt);
  Shape blocks = l->shape;
  blocks[l->quantize_axis] = CeilDiv(blocks[l->quantize_axis], l->block);
  RETURN_IF_ERROR(site.CheckShape(2, blocks));
  if (l->in_bytes) blocks.back() = CeilDiv(blocks.back() * l->bits, 8);
  RETURN_IF_ERROR(site.CheckShape(3, blocks));
  Shape shape = l->shape;
  shape.insert(shape.erase(shape.begin() + l->gather_axis), site.shape(1)->begin(),
               site.shape(1)->end());
  return site.Set(0, site.dtype(2), std::move(shape));
}

// Rows are taken before they are unpacked, wherever they are whole bytes.
Value* ExpandLookup(Expansion& b) {
  NeedOpset(b, 11);
  const absl::StatusOr<Lookup> l = ReadLookup(b.in());
  if (!l.ok()) return Abandon(b, l.status());
  const int rank = static_cast<int>(l->shape.size());
  const std::optional<int64_t> extent = l->shape[l->quantize_axis].constant();
  if (!extent || b.in()[1].rank() < 0) return Refuse(b, "data or indices of an unknown shape");
  const DType dtype = b.in().dtype(2);
  const bool takes_first = l->gather_axis != l->quantize_axis;
  const auto take = [&](Value* x) { return Gather(b, x, b.input(1), l->gather_axis); };
  const auto take_first = [&](Value* x) { return takes_first ? take(x) : x; };
  const int added = takes_first ? b.in()[1].rank() - 1 : 0;
  const int axis = l->quantize_axis + (l->gather_axis < l->quantize_axis ? added : 0);

  const auto numbers = [&](int slot) {
    Value* x = b.input(slot);
    int64_t bytes = KnownSize(b, slot, -1);
    if (!l->in_bytes) {
      const Tensor* nibbles = x->constant();
      if (nibbles == nullptr || bytes % 2 != 0 || l->gather_axis == rank - 1) {
        return take_first(
            b.Add(b.opset() >= 21 ? "DequantizeLinear" : "com.microsoft:DequantizeLinear",
                  {x, b.Scalar(dtype, 1)}));
      }
      Dims dims = nibbles->dims();
      dims.back() = bytes /= 2;
      x = b.Constant(Tensor(DType::kUint8, dims, const_cast<void*>(nibbles->data()), Space::kHost,
                            nibbles->owner()));
    }
    Dims joined(rank + added, 0);
    joined.back() = bytes < 0 ? -1 : bytes * 8 / l->bits;
    return Reshape(b, Unpack(b, take_first(x), l->bits, dtype, b.dtype() == DType::kInt4 ? 8 : 0),
                   joined);
  };
  Value* blocks = BlocksOf(b, *extent, l->block);
  Value* levels = numbers(0);
  if (b.in().has(3)) {
    levels = b.Op("Sub", levels, Gather(b, numbers(3), blocks, axis));
  } else if (l->in_bytes) {
    levels = b.Op("Sub", levels, b.Scalar(dtype, 1 << (l->bits - 1)));
  }
  Value* y = b.Op("Mul", levels, Gather(b, take_first(b.input(2)), blocks, axis));
  return takes_first ? y : take(y);
}

}  // namespace

void AddPackedWeightOps(OpRegistry& ops) {
  // clang-format off
  const Cost product = {.work = ProductWork};
  // `accuracy_level` allows a runtime to round the left operand, and none here does.
  Define(ops, {.name = "com.microsoft:MatMulNBits", .inputs = {.required = 3, .most = 6},
               .attributes = {Required("K"), Required("N"), Required("block_size"), Integer("bits", 4),
                              Integer("accuracy_level"), Integer("weight_prepacked")},
               .infer = InferPackedProduct, .traits = kHostKernel, .cost = product,
               .expand = ExpandPackedProduct});
  Define(ops, {.name = "com.microsoft:MatMulBnb4", .inputs = {.required = 3, .most = 3},
               .attributes = {Required("K"), Required("N"), Required("block_size"), Required("quant_type"),
                              Integer("training_mode"), Integer("transB", 1)},
               .infer = InferPackedProduct, .traits = kHostKernel, .cost = product,
               .expand = ExpandPackedProduct});
  Define(ops, {.name = "com.microsoft:GatherBlockQuantized",
               .inputs = {.required = 3, .same_type = SlotsOf(0, 3), .integers = SlotsOf(1), .most = 4},
               .attributes = {Integer("bits", 4), Integer("block_size", 128), Integer("gather_axis"),
                              Integer("quantize_axis", 1)},
               .infer = InferLookup, .traits = kGathers | kTypeBound,
               .cost = {.work = [](const Operands& /*in*/, double results) { return Work{results}; }},
               .expand = ExpandLookup});
  // clang-format on
}

}  // namespace onnxopt::contrib

#include "runtime/hip/products/quantized.h"

#include <algorithm>

#include "onnxopt/elements.h"

namespace onnxopt::hip {
namespace {

absl::Status CheckGroups(const Node& node, const QuantizedMatrix& m) {
  if (m.groups_slot < 0) return absl::OkStatus();
  const Tensor* groups = node.input(m.groups_slot)->constant();
  if (groups == nullptr) return Unsupported("the GPU needs a constant g_idx");
  ASSIGN_OR_RETURN(const std::vector<int64_t> listed, ReadInt64s(*groups));
  const auto is_stray = [&](int64_t group) { return group < 0 || group >= m.scales.column_step; };
  if (std::none_of(listed.begin(), listed.begin() + m.depth, is_stray)) return absl::OkStatus();
  return Invalid("g_idx names a block that does not exist");
}

}  // namespace

absl::StatusOr<PackedOperand> PackedOperand::Create(const KernelRequest& request,
                                                    const QuantizedMatrix& matrix,
                                                    ProductForm& form) {
  RETURN_IF_ERROR(CheckGroups(request.node, matrix));
  PackedOperand operand;
  QuantizedMatrix& m = operand.matrix_ = matrix;
  const int width = form.chunk_width();
  const Value& levels = *request.node.input(m.levels.slot);
  // Of a caller's memory the alignment is not known.
  bool runs = m.SharesScales(width) && m.column_block == 1 &&
              request.shapes[levels].source == Source::kWeights;
  const bool is_aligned = m.levels.row_step == 1 && m.levels.column_step % width == 0;
  if (runs && !is_aligned) {
    runs =
        levels.constant() != nullptr && levels.uses().size() == 1 && m.codes.empty() && m.bits != 2;
    if (runs) {
      const int64_t pitch = CeilDiv(m.depth, width) * width;
      ASSIGN_OR_RETURN(
          const Tensor dense,
          GatherLevels(*levels.constant(), {-1, m.levels.column_step, m.levels.row_step}, m.columns,
                       m.depth, pitch, m.bits == 4 ? DType::kUint4 : DType::kUint8, 0));
      ASSIGN_OR_RETURN(operand.levels_,
                       request.gpu.Hold(dense.data(), dense.byte_size(), /*apart=*/true));
      m.levels = {m.levels.slot, 1, pitch};
    }
  }
  if (!m.codes.empty()) {
    ASSIGN_OR_RETURN(
        operand.codes_,
        request.gpu.Hold(m.codes.data(), std::ssize(m.codes) * sizeof(float), /*apart=*/true));
  }
  const char* kind = !m.codes.empty()   ? "kCodes"
                     : m.zeros.slot < 0 ? "kDefaultZero"
                     : m.real_zeros     ? "kRealZeros"
                                        : "kPackedZeros";
  form.right_loader = Instance(
      "Unpacked", {m.bits, absl::StrCat("PackedWeights::", kind), runs ? "true" : "false"});
  form.contiguous = runs && m.depth % width == 0;
  // A Streamer reads them before earlier kernels have finished.
  const auto is_constant = [&](int slot) {
    return slot < 0 || request.node.input(slot)->constant() != nullptr ||
           StreamedWeight(*request.node.input(slot)) != nullptr;
  };
  if (runs && m.bits == 4 && m.codes.empty() && !(m.zeros.slot >= 0 && m.real_zeros) &&
      m.SharesScales(kLevelsInChunk) && m.depth % kLevelsInChunk == 0 &&
      m.levels.column_step % kLevelsInChunk == 0 &&
      std::ranges::all_of(std::array{m.levels.slot, m.scales.slot, m.zeros.slot}, is_constant)) {
    operand.streamed_ = m.zeros.slot < 0 ? Streamed::kLevels : Streamed::kLevelsAndZeros;
  }
  return operand;
}

PackedWeights PackedOperand::Describe(const KernelContext& context) const {
  const QuantizedMatrix& m = matrix_;
  const auto data_in = [&](int slot) { return slot >= 0 ? context.input(slot).data() : nullptr; };
  const auto table = [&](const QuantizedMatrix::Table& of) {
    return PackedWeights::Table{data_in(of.slot), of.row_step, of.column_step};
  };
  PackedWeights weights = {.levels = table(m.levels),
                           .scales = table(m.scales),
                           .zeros = table(m.zeros),
                           .groups = static_cast<const int*>(data_in(m.groups_slot)),
                           .codes = static_cast<const float*>(codes_),
                           .block = MakeDivisor(m.block),
                           .skew = m.skew,
                           .run_block = MakeSmallDivisor(m.block),
                           .column_block = MakeSmallDivisor(m.column_block),
                           .sign = m.sign,
                           .default_zero = m.default_zero};
  if (levels_ != nullptr) weights.levels.data = levels_;
  return weights;
}

absl::Status UseIntegerLoaders(const KernelRequest& request, ProductForm& form) {
  for (const auto& [slot, loader] : {std::pair(0, &form.left_loader), {1, &form.right_loader}}) {
    const DType dtype = request.input_type(slot);
    if (dtype != DType::kInt8 && dtype != DType::kUint8) {
      return Unsupported("input ", slot, " must be int8 or uint8, not ", DTypeName(dtype));
    }
    *loader = Instance("Gathered", {form.depth_axes, "false", *DeviceType(dtype)});
  }
  return absl::OkStatus();
}

ZeroPoints ZeroPointsOf(const KernelContext& context, int slot, int64_t depth, int64_t first_line) {
  if (!context.has_input(slot)) return {};
  const Tensor& zeros = context.input(slot);
  return {zeros.data(), MakeDivisor(zeros.size()), MakeDivisor(std::max<int64_t>(depth, 1)),
          first_line};
}

}  // namespace onnxopt::hip

#include "runtime/cpu/call.h"

#include <algorithm>
#include <cstring>
#include <new>
#include <string>

#include "runtime/cpu/convert.h"

namespace onnxopt::cpu {
namespace {

static_assert(sizeof(const std::string*) == sizeof(uint64_t));

DType CellType(DType dtype) {
  if (dtype == DType::kString) return DType::kUint64;
  if (BitWidth(dtype) >= 8) return dtype;
  return IsFloat(dtype) ? DType::kFloat32 : DType::kInt8;
}

}  // namespace

DType ComputeType(DType dtype) {
  if (dtype == DType::kFloat64 || dtype == DType::kUint64) return dtype;
  return IsFloat(dtype) ? DType::kFloat32 : DType::kInt64;
}

int64_t Product(absl::Span<const int64_t> dims, size_t begin, size_t end) {
  // Unsigned, because the other axes of an empty tensor may be of any size.
  uint64_t product = 1;
  for (size_t i = begin; i < std::min(end, dims.size()); ++i) product *= dims[i];
  return static_cast<int64_t>(product);
}

Call::Call(KernelContext& context, KernelState* prepared)
    : context_(context),
      node_(context.node()),
      prepared_(prepared),
      outputs_(node_.num_outputs(), nullptr) {}

absl::StatusOr<bool> Call::AllocateOutputs() {
  bool any = false;
  for (int slot = 0; slot < node_.num_outputs(); ++slot) {
    if (!has_output(slot)) continue;
    ASSIGN_OR_RETURN(outputs_[slot], context_.Output(slot));
    any |= outputs_[slot]->size() > 0;
  }
  return any;
}

absl::Status Call::Allocate(int slot, DType dtype, absl::Span<const int64_t> dims) {
  if (!has_output(slot)) return absl::OkStatus();
  ASSIGN_OR_RETURN(outputs_[slot], context_.Output(slot, dtype, dims));
  return absl::OkStatus();
}

Tensor& Call::Temporary(DType dtype, absl::Span<const int64_t> dims) {
  absl::StatusOr<Tensor> tensor = Tensor::Allocate(dtype, dims);
  if (!tensor.ok()) throw std::bad_alloc();
  return temporaries_.emplace_front(*std::move(tensor));
}

const Tensor& Call::Unreadable(int slot, DType dtype, const absl::Status& error) {
  status_.Update(Within(absl::StrCat("input ", slot), error));
  Tensor& zeros = Temporary(dtype, input(slot).dims());
  if (zeros.size() > 0) std::memset(zeros.mutable_data(), 0, zeros.byte_size());
  return zeros;
}

const Tensor& Call::ReadAs(int slot, DType dtype) {
  const Tensor& tensor = input(slot);
  if (tensor.dtype() == dtype) return tensor;
  if (!IsNumeric(tensor.dtype())) {
    return Unreadable(slot, dtype, Invalid("expected numbers, got ", DTypeName(tensor.dtype())));
  }
  Tensor& staged = Temporary(dtype, tensor.dims());
  Convert(tensor, staged);
  return staged;
}

Tensor& Call::WriteAs(int slot, DType dtype) {
  if (output(slot).dtype() == dtype) return output(slot);
  for (const Staged& staged : staged_) {
    if (staged.slot == slot && staged.tensor->dtype() == dtype) return *staged.tensor;
  }
  Tensor& staged = Temporary(dtype, output(slot).dims());
  staged_.push_back({slot, &staged});
  return staged;
}

const Tensor& Call::ReadCells(int slot) {
  const Tensor& tensor = input(slot);
  const DType expected = has_output(0) && outputs_[0] ? output().dtype() : tensor.dtype();
  if (tensor.dtype() != expected) {
    return Unreadable(
        slot, CellType(expected),
        Invalid("expected ", DTypeName(expected), ", got ", DTypeName(tensor.dtype())));
  }
  if (expected != DType::kString) return ReadAs(slot, CellType(expected));
  Tensor& cells = Temporary(CellType(expected), tensor.dims());
  for (int64_t i = 0; i < tensor.size(); ++i) {
    cells.mutable_data<const std::string*>()[i] = tensor.data<std::string>() + i;
  }
  return cells;
}

Tensor& Call::WriteCells(int slot) { return WriteAs(slot, CellType(output(slot).dtype())); }

absl::Status Call::Finish() {
  RETURN_IF_ERROR(status_);
  for (const Staged& staged : staged_) {
    Tensor& result = output(staged.slot);
    if (IsNumeric(result.dtype())) {
      Convert(*staged.tensor, result);
      continue;
    }
    if (result.dtype() != DType::kString || staged.tensor->dtype() != DType::kUint64) {
      return Unsupported("it cannot produce ", DTypeName(result.dtype()));
    }
    for (int64_t i = 0; i < result.size(); ++i) {
      const std::string* cell = staged.tensor->data<const std::string*>()[i];
      result.mutable_data<std::string>()[i] = cell != nullptr ? *cell : std::string();
    }
  }
  return absl::OkStatus();
}

}  // namespace onnxopt::cpu

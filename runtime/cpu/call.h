// What a host kernel is written against: its operands in the type that it computes in.
#ifndef ONNXOPT_RUNTIME_CPU_CALL_H_
#define ONNXOPT_RUNTIME_CPU_CALL_H_

#include <cstdint>
#include <forward_list>

#include "absl/container/inlined_vector.h"
#include "onnxopt/elements.h"
#include "onnxopt/kernel.h"
#include "onnxopt/status.h"

namespace onnxopt::cpu {

// Arithmetic happens in float, double, int64 or uint64: whichever holds every value of `dtype`.
DType ComputeType(DType dtype);

// Calls `body(T{})` with the compute type of `dtype`, which is a float type.
template <typename Body>
auto WithFloat(DType dtype, const Body& body) {
  return dtype == DType::kFloat64 ? body(double{}) : body(float{});
}

// Likewise for any number or boolean.
template <typename Body>
auto WithNumber(DType dtype, const Body& body) {
  if (IsFloat(dtype)) return WithFloat(dtype, body);
  return dtype == DType::kUint64 ? body(uint64_t{}) : body(int64_t{});
}

// Bytes of one element of a type that has whole bytes.
inline int Width(const Tensor& tensor) { return BitWidth(tensor.dtype()) / 8; }

// The product of dims[begin, end).
int64_t Product(absl::Span<const int64_t> dims, size_t begin = 0, size_t end = SIZE_MAX);

// One execution of a kernel. An operand of another type than the kernel asks for is staged in
// memory that lasts as long as the call. Running out of memory throws std::bad_alloc, which the
// registry turns into a status.
class Call {
 public:
  Call(KernelContext& context, KernelState* prepared);

  const Node& node() const { return node_; }
  KernelContext& context() const { return context_; }
  // What the operator's `prepare` returned. All threads share it.
  template <typename T>
  T* prepared() const {
    return static_cast<T*>(prepared_);
  }
  // For a kernel that hands its work on to another's code.
  void set_prepared(KernelState* prepared) { prepared_ = prepared; }

  bool has_input(int slot) const { return node_.input(slot) != nullptr; }
  bool has_output(int slot) const { return node_.output(slot) != nullptr; }
  const Tensor& input(int slot) const { return context_.input(slot); }
  const Tensor* optional_input(int slot) const { return has_input(slot) ? &input(slot) : nullptr; }
  Tensor& output(int slot = 0) const { return *outputs_[slot]; }

  // Gives every output the type and shape that inference found. False when all are empty.
  absl::StatusOr<bool> AllocateOutputs();
  // For an operator that sizes its own outputs.
  absl::Status Allocate(int slot, DType dtype, absl::Span<const int64_t> dims);

  const Tensor& ReadAs(int slot, DType dtype);
  Tensor& WriteAs(int slot, DType dtype);
  // Both are null for an omitted slot.
  template <typename T>
  const T* Read(int slot) {
    return has_input(slot) ? static_cast<const T*>(ReadAs(slot, kDTypeOf<T>).data()) : nullptr;
  }
  template <typename T>
  T* Write(int slot = 0) {
    return has_output(slot) ? static_cast<T*>(WriteAs(slot, kDTypeOf<T>).mutable_data()) : nullptr;
  }
  // A file may hold any byte for true.
  const uint8_t* ReadBooleans(int slot) { return ReadAs(slot, DType::kBool).data<uint8_t>(); }
  // The first element, or `fallback` when the slot is omitted or empty.
  template <typename T>
  T Scalar(int slot, T fallback) {
    return has_input(slot) && input(slot).size() > 0 ? *Read<T>(slot) : fallback;
  }

  // For kernels that only move elements. A cell is an element in whole bytes that memcpy can copy:
  // packed types are widened, and a string is a pointer to it. All zero bytes are zero or "".
  const Tensor& ReadCells(int slot);
  Tensor& WriteCells(int slot = 0);

  // Uninitialised.
  Tensor& Temporary(DType dtype, absl::Span<const int64_t> dims);
  template <typename T>
  T* Scratch(absl::Span<const int64_t> dims) {
    static_assert(kDTypeOf<T> != DType::kUndefined);
    return static_cast<T*>(Temporary(kDTypeOf<T>, dims).mutable_data());
  }

  // Stores the staged outputs. Fails if an operand could not be staged.
  absl::Status Finish();

 private:
  struct Staged {
    int slot;
    Tensor* tensor;
  };

  // Zeros, so that the kernel can run on to Finish(), which reports `error`.
  const Tensor& Unreadable(int slot, DType dtype, const absl::Status& error);

  KernelContext& context_;
  const Node& node_;
  KernelState* prepared_;
  absl::InlinedVector<Tensor*, 4> outputs_;
  absl::InlinedVector<Staged, 4> staged_;
  std::forward_list<Tensor> temporaries_;
  absl::Status status_;
};

}  // namespace onnxopt::cpu

#endif  // ONNXOPT_RUNTIME_CPU_CALL_H_

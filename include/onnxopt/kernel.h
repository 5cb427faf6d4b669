// Kernels: how the built-in operators run, and how users add their own.
#ifndef ONNXOPT_KERNEL_H_
#define ONNXOPT_KERNEL_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "onnxopt/graph.h"
#include "onnxopt/tensor.h"

namespace onnxopt {

// What a kernel derives from its operands' shapes: descriptors, a chosen algorithm.
class KernelState {
 public:
  virtual ~KernelState() = default;
};

// One execution of one node. Tensors are aligned to their element size, and to 256 bytes on a GPU
// unless they are the caller's. A GPU kernel gets its host slots in host memory.
class KernelContext {
 public:
  virtual ~KernelContext() = default;

  virtual const Node& node() const = 0;
  bool has_input(int slot) const { return node().input(slot) != nullptr; }
  bool has_output(int slot) const { return node().output(slot) != nullptr; }

  virtual const Datum& datum(int slot) const = 0;
  const Tensor& input(int slot) const { return datum(slot).tensor; }
  const Tensor* optional_input(int slot) const { return has_input(slot) ? &input(slot) : nullptr; }

  // The output with the type and shape that inference gives it for these inputs, uninitialised.
  // Where the operator may work in place, it can have the address of an input of the same size.
  virtual absl::StatusOr<Tensor*> Output(int slot) = 0;
  // For an output whose size only the kernel knows.
  virtual absl::StatusOr<Tensor*> Output(int slot, DType dtype, absl::Span<const int64_t> dims) = 0;
  // For host kernels: sequences, optionals, or a tensor that exists already. Bytes that the plan
  // may reuse are copied.
  virtual absl::Status SetOutput(int slot, Datum datum) = 0;

  // Kept for this node while its operands have these shapes; null at first. No two threads share
  // one.
  virtual std::unique_ptr<KernelState>& state() = 0;

  // The rest serves GPU kernels, which queue work on stream() and return without waiting.
  virtual void* stream() const = 0;  // A hipStream_t or a cudaStream_t.
  // GPU memory that the plan gives this stream. It holds nothing from one node to the next.
  virtual absl::Span<std::byte> workspace() const = 0;
  // The GPU can write here. Storing node().id() + 1 fails the run when it completes, as an index
  // out of range at this node.
  virtual int32_t* fault_flag() const = 0;
};

// One node's code. Run may be called from several threads at once.
class Kernel {
 public:
  virtual ~Kernel() = default;
  virtual absl::Status Run(KernelContext& context) const = 0;

  // True when the kernel made its own copy of the constant in `slot`, in its own format. That
  // input then has a type and a shape but no data, and takes no further memory.
  virtual bool HoldsInput(int /*slot*/) const { return false; }
  // True when Run waits for the GPU, which rules out graph capture.
  virtual bool Blocks() const { return false; }
  // True when each row of a result, along its last axis, follows from the same row of the operands
  // that are no weights, whatever other rows hold. A captured launch may then serve fewer rows too.
  virtual bool WorksByRows() const { return false; }
};

// Called once a node, when the session loads.
using KernelFactory = std::function<absl::StatusOr<std::unique_ptr<Kernel>>(const Node&)>;

}  // namespace onnxopt

#endif  // ONNXOPT_KERNEL_H_

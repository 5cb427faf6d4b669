// Turns a node, or the chains of a fused call, into device code.
#ifndef ONNXOPT_RUNTIME_HIP_KERNELS_EXPRESSION_H_
#define ONNXOPT_RUNTIME_HIP_KERNELS_EXPRESSION_H_

#include <string>
#include <vector>

#include "runtime/hip/kernels/index_map.h"

namespace onnxopt::hip {

// What one generated struct computes, in values of the call's body or of the node itself. It has
//   Held<N> Locate<N>(params, position), which finds the operands and reads only the weights,
//   Read(params, held), which starts the other reads and waits for none, and
//   Apply(params, held, stores, given), which computes, and stores the outputs if asked to.
struct Chain {
  std::string name;
  std::vector<int> outputs;
  const Value* returned = nullptr;
  // Apply is given this value, or with `affine`, what that node scales and shifts to make it.
  const Value* given = nullptr;
  const Node* affine = nullptr;
};

// A kernel in its two forms: by single elements, and by vectors.
class GeneratedKernel {
 public:
  // `function` lacks its last template arguments: Form, and the length of a vector. `own` is the
  // struct that ends its parameters.
  struct Source {
    const char* file;
    std::string function;
    const char* own;
    int own_bytes;
    Axes order;              // As Launch() will be given it, if the rank is known.
    int64_t row_length = 0;  // Of a kernel that works by rows, if it is a constant.
    int max_threads = kBlockThreads;
    int min_blocks = 2;
  };
  static absl::StatusOr<GeneratedKernel> Create(const KernelRequest& request,
                                                absl::Span<const Chain> chains,
                                                const Source& source);

  int vector_length() const { return form_.length; }
  int64_t row_vectors() const { return row_vectors_; }  // Form::kRowVectors of the vector form.

  // As IndexMap::Launch. With `vectors`, that may use them.
  absl::Status Launch(
      KernelContext& context, const Axes& order, bool vectors,
      absl::FunctionRef<absl::Status(MappedLaunch&, const DeviceFunction&)> start) const;

 private:
  explicit GeneratedKernel(const Node& node) : map_(node) {}

  IndexMap map_;
  IndexMap::Form form_;
  int64_t row_vectors_ = 0;
  const DeviceFunction* scalar_ = nullptr;
  const DeviceFunction* vector_ = nullptr;
};

}  // namespace onnxopt::hip

#endif  // ONNXOPT_RUNTIME_HIP_KERNELS_EXPRESSION_H_

// Small models that run on the host inside something else: function bodies, and folded nodes.
#ifndef ONNXOPT_RUNTIME_EXECUTE_SUBPROGRAM_H_
#define ONNXOPT_RUNTIME_EXECUTE_SUBPROGRAM_H_

#include <memory>
#include <vector>

#include "runtime/execute/program.h"

namespace onnxopt {

// A model of `node` alone, which has no captures, with the functions that it needs. It has one
// input and one output for each slot that is not omitted. `input_types` has one entry a slot.
std::unique_ptr<Model> Isolate(const Node& node, absl::Span<const Type> input_types);

class Subprogram {
 public:
  static absl::StatusOr<std::unique_ptr<Subprogram>> Build(std::unique_ptr<Model> model,
                                                           absl::Span<const CustomKernel> custom);

  // `state` starts as null, and serves later runs with inputs of the same shapes.
  absl::StatusOr<std::vector<Datum>> Run(std::vector<Datum> inputs,
                                         std::unique_ptr<KernelState>& state) const;

 private:
  std::unique_ptr<Model> model_;
  std::unique_ptr<Program> program_;
};

}  // namespace onnxopt

#endif  // ONNXOPT_RUNTIME_EXECUTE_SUBPROGRAM_H_

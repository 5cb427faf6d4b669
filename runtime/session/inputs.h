#ifndef ONNXOPT_RUNTIME_SESSION_INPUTS_H_
#define ONNXOPT_RUNTIME_SESSION_INPUTS_H_

#include <vector>

#include "runtime/execute/program.h"
#include "runtime/session/engine.h"

namespace onnxopt {

// A caller's inputs, checked against the model and put in its order.
struct CheckedInputs {
  // A tensor's space is what the device knows its memory to be. The entry for an initializer that
  // is not overridden is of unknown kind.
  std::vector<Datum> data;
  InputShapes shapes;
};

absl::StatusOr<CheckedInputs> CheckInputs(const Program& program, Device& device,
                                          const Inputs& inputs, absl::Span<const Carried> held);

// Fails, naming the expected type and shape, unless `datum` can be `input`.
absl::Status CheckType(const Datum& datum, const Value& input);

// `tensor` under the space of its memory. Fails, naming --io, unless that is on `side`.
absl::StatusOr<Tensor> CheckSide(Tensor tensor, Side side, const Value& value, Device& device);

// Fails for memory of another of the plan's GPUs.
absl::Status CheckGpu(const Tensor& tensor, int gpu, const Value& value, Device& device);

}  // namespace onnxopt

#endif  // ONNXOPT_RUNTIME_SESSION_INPUTS_H_

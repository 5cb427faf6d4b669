// Small graphs that between them use every GPU kernel. They stand in kernel_samples.txt.
#ifndef ONNXOPT_TOOLS_ONNX_RUN_KERNEL_SAMPLES_H_
#define ONNXOPT_TOOLS_ONNX_RUN_KERNEL_SAMPLES_H_

#include <memory>
#include <random>
#include <string>
#include <vector>

#include "onnxopt/session.h"

namespace onnxopt {

struct KernelSample {
  int line = 0;  // Samples that differ only in their type and operator share one.
  std::string type;
  std::string op;  // Empty where the graph has no $OP.
  std::string graph;
  int opset = 0;

  // The same weights each time.
  absl::StatusOr<std::unique_ptr<Model>> Parse() const;
  // `base`, with every node on the GPU and with the sample's precision.
  SessionOptions Options(SessionOptions base, bool optimize) const;
};

std::vector<KernelSample> KernelSamples();

// Reals lie between -`most` and `most`. Integers are 0, 1 or 2, so that they can serve as indices.
absl::StatusOr<Tensor> UniformTensor(DType dtype, absl::Span<const int64_t> dims,
                                     std::mt19937& random, double most = 2);
// For a value of static shape.
absl::StatusOr<Tensor> UniformTensor(const Value& value, std::mt19937& random);

}  // namespace onnxopt

#endif  // ONNXOPT_TOOLS_ONNX_RUN_KERNEL_SAMPLES_H_

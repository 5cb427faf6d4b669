// What the tests of the GPU device share.
#ifndef ONNXOPT_TESTS_RUNTIME_GPU_SUPPORT_H_
#define ONNXOPT_TESTS_RUNTIME_GPU_SUPPORT_H_

#include <random>

#include "ir/elements.h"
#include "tests/runtime/data_sets.h"
#include "tests/support/support.h"

namespace onnxopt {

inline SessionOptions GpuFirst(std::string device = "gpu") {
  SessionOptions options{.device = std::move(device)};
  options.lowering.placement = Placement::kGpuFirst;
  return options;
}

// Runs a model as it is written.
inline SessionOptions Reference() {
  SessionOptions options{.device = "cpu", .threads = 1};
  options.lowering.optimize = false;
  return options;
}

// A fixture whose tests are skipped without a GPU.
class NeedsGpu : public ::testing::Test {
 protected:
  void SetUp() override {
    static const absl::Status kProbe =
        Session::Create(ModelFromGraph("g (float[1] x) => (float[1] y) { y = Neg(x) }"), GpuFirst())
            .status();
    if (absl::IsUnavailable(kProbe)) GTEST_SKIP() << kProbe.message();
    ASSERT_OK(kProbe);
  }
};

// Floats lie between -2 and 2. Integers are 0, 1 or 2, so that they can serve as indices.
inline Tensor RandomTensor(DType dtype, absl::Span<const int64_t> dims, std::mt19937& random) {
  Tensor tensor = Must(Tensor::Allocate(dtype, dims));
  for (int64_t i = 0; i < tensor.size(); ++i) {
    const auto number = static_cast<double>(random() % (dtype == DType::kBool ? 2 : 3));
    StoreDouble(dtype, tensor.mutable_data(), i,
                IsFloat(dtype) ? std::uniform_real_distribution(-2.0, 2.0)(random) : number);
  }
  return tensor;
}

// `inputs`, with what `reference` makes of them.
inline DataSet WithResults(Session& reference, Inputs inputs) {
  std::vector<Datum> outputs = Must(reference.Run(inputs));
  return {"random inputs", std::move(inputs), std::move(outputs)};
}

}  // namespace onnxopt

#endif  // ONNXOPT_TESTS_RUNTIME_GPU_SUPPORT_H_

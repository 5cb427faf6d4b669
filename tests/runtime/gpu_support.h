// What the tests of the GPU device share.
#ifndef ONNXOPT_TESTS_RUNTIME_GPU_SUPPORT_H_
#define ONNXOPT_TESTS_RUNTIME_GPU_SUPPORT_H_

#include <cstdlib>
#include <random>

#include "runtime/session/open_device.h"
#include "tests/runtime/data_sets.h"
#include "tests/support/support.h"
#include "tools/onnx_run/kernel_samples.h"

namespace onnxopt {

inline SessionOptions GpuFirst(std::string device = "gpu") {
  SessionOptions options{.device = std::move(device)};
  // NOLINTNEXTLINE(concurrency-mt-unsafe): nothing sets one.
  if (const char* cache = std::getenv("ONNXOPT_TEST_CACHE")) options.cache_directory = cache;
  options.lowering.placement = Placement::kGpuFirst;
  return options;
}

// Runs a model as it is written.
inline SessionOptions Reference() {
  SessionOptions options{.device = "cpu", .threads = 1};
  options.lowering.optimize = false;
  return options;
}

// Why a test that needs a GPU is skipped. A GPU that is there but does not open is no such reason.
inline std::optional<std::string> WhyNoGpu() {
  static const absl::Status kProbe = [] {
    std::vector<std::string> notes;
    return OpenDevice(GpuFirst(), notes).status();
  }();
  return absl::IsUnavailable(kProbe) ? std::optional<std::string>(kProbe.message()) : std::nullopt;
}

class NeedsGpu : public ::testing::Test {
 protected:
  void SetUp() override {
    if (const auto why = WhyNoGpu()) GTEST_SKIP() << *why;
  }
};

inline Tensor RandomTensor(DType dtype, absl::Span<const int64_t> dims, std::mt19937& random) {
  return Must(UniformTensor(dtype, dims, random));
}

// `inputs`, with what `reference` makes of them.
inline DataSet WithResults(Session& reference, Inputs inputs) {
  std::vector<Datum> outputs = Must(reference.Run(inputs));
  return {"random inputs", std::move(inputs), std::move(outputs)};
}

}  // namespace onnxopt

#endif  // ONNXOPT_TESTS_RUNTIME_GPU_SUPPORT_H_

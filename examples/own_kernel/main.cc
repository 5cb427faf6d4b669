// Runs a model that has an operator of our own, on a GPU if there is one.
#include <algorithm>
#include <iostream>

#include "onnxopt/io.h"
#include "onnxopt/session.h"

namespace {

constexpr char kModel[] = R"(<ir_version: 10, opset_import: ["" : 18, "com.example" : 1]>
    example (float[n] x) => (float[n] y) {
      active = Relu(x)
      y = com.example.Reverse(active)
    })";

struct Reverse : onnxopt::Kernel {
  absl::Status Run(onnxopt::KernelContext& context) const override {
    const onnxopt::Tensor& x = context.input(0);
    const absl::StatusOr<onnxopt::Tensor*> y = context.Output(0, x.dtype(), x.dims());
    if (!y.ok()) return y.status();
    std::reverse_copy(x.data<float>(), x.data<float>() + x.size(), (*y)->mutable_data<float>());
    return absl::OkStatus();
  }
};

absl::Status RunAndPrint() {
  auto model = onnxopt::ParseModel(kModel);
  if (!model.ok()) return model.status();
  onnxopt::SessionOptions options;
  options.kernels.push_back({"com.example", "Reverse", onnxopt::Side::kHost,
                             [](const onnxopt::Node&) { return std::make_unique<Reverse>(); }});
  const auto session = onnxopt::Session::Create(*std::move(model), options);
  if (!session.ok()) return session.status();

  const auto x = onnxopt::Tensor::Of<float>(onnxopt::DType::kFloat32, {3}, {1, -2, 3});
  const auto outputs = (*session)->Run({{"x", x}});
  if (!outputs.ok()) return outputs.status();
  const onnxopt::Tensor& y = outputs->front().tensor;
  for (int64_t index = 0; index < y.size(); ++index) std::cout << y.data<float>()[index] << ' ';
  std::cout << '\n';
  return absl::OkStatus();
}

}  // namespace

int main() {
  const absl::Status status = RunAndPrint();
  if (!status.ok()) std::cerr << status.message() << '\n';
  return status.ok() ? 0 : 1;
}

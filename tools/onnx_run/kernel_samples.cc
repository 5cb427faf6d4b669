#include "tools/onnx_run/kernel_samples.h"

#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "ir/support/embedded.h"
#include "onnxopt/elements.h"
#include "onnxopt/io.h"
#include "onnxopt/status.h"

namespace onnxopt {

absl::Span<const EmbeddedFile> KernelSampleFiles();

std::vector<KernelSample> KernelSamples() {
  std::vector<KernelSample> samples;
  const std::string_view file = KernelSampleFiles()[0].text;
  for (std::string_view text : absl::StrSplit(file, "\n\n")) {
    while (text.starts_with('#'))
      text.remove_prefix(std::min(text.find('\n'), text.size() - 1) + 1);
    if (text.empty()) continue;
    const int line = 1 + static_cast<int>(std::count(file.data(), text.data(), '\n'));
    const std::vector<std::string> head = absl::StrSplit(text.substr(0, text.find('\n')), " | ");
    const std::string_view graph = text.substr(text.find('\n'));
    for (const std::string_view type : absl::StrSplit(head.at(0), ' ')) {
      for (const std::string_view op : absl::StrSplit(head.at(1), ' ')) {
        samples.push_back(
            {line, std::string(type), std::string(op == "-" ? "" : op),
             absl::StrReplaceAll(graph, {{"$T", type == "tf32" ? "float" : type}, {"$OP", op}}),
             std::stoi(head.at(2))});
      }
    }
  }
  return samples;
}

absl::StatusOr<Tensor> UniformTensor(DType dtype, absl::Span<const int64_t> dims,
                                     std::mt19937& random, double most) {
  ASSIGN_OR_RETURN(Tensor tensor, Tensor::Allocate(dtype, dims));
  for (int64_t i = 0; i < tensor.size(); ++i) {
    const auto number = static_cast<double>(random() % (dtype == DType::kBool ? 2 : 3));
    StoreDouble(dtype, tensor.mutable_data(), i,
                IsFloat(dtype) ? std::uniform_real_distribution(-most, most)(random) : number);
  }
  return tensor;
}

absl::StatusOr<Tensor> UniformTensor(const Value& value, std::mt19937& random) {
  Dims dims;
  for (const Axis& axis : *value.type.shape) dims.push_back(*axis.size);
  // Weights are small enough that sums of products stay near one.
  const bool is_weight = absl::ascii_isupper(value.name[0]);
  const auto terms = static_cast<double>(dims.size() == 4 ? dims[1] * dims[2] * dims[3]
                                         : is_weight      ? dims[0]
                                                          : 1);
  return UniformTensor(value.type.dtype, dims, random, is_weight ? 1.5 / std::sqrt(terms) : 2);
}

absl::StatusOr<std::unique_ptr<Model>> KernelSample::Parse() const {
  ASSIGN_OR_RETURN(
      std::unique_ptr<Model> model,
      ParseModel(absl::StrCat(R"(<ir_version: 10, opset_import: ["" : )", opset, "]>", graph)));
  Graph& main = model->graph();
  for (const Node& node : main.nodes()) {
    if (node.opset() == 0) model->SetOpset(node.domain, 1);
  }
  std::mt19937 random(line);
  for (int index = static_cast<int>(main.inputs().size()) - 1; index >= 0; --index) {
    Value& input = *main.inputs()[index];
    if (!absl::ascii_isupper(input.name[0])) continue;
    ASSIGN_OR_RETURN(Tensor weights, UniformTensor(input, random));
    input.set_initializer(std::move(weights));
    main.AddDefault(input);
    main.RemoveInput(index);
  }
  return model;
}

SessionOptions KernelSample::Options(SessionOptions base, bool optimize) const {
  base.lowering = SessionOptions().lowering;
  base.lowering.placement = Placement::kGpuFirst;
  base.lowering.optimize = optimize;
  base.tf32 = type == "tf32";
  return base;
}

}  // namespace onnxopt

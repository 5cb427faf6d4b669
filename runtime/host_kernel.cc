#include "runtime/host_kernel.h"

#include "ir/inline.h"
#include "ir/onnx/schemas.h"
#include "ir/status.h"
#include "runtime/cpu/cpu_kernels.h"
#include "runtime/subprogram.h"

namespace onnxopt {
namespace {

class BodyKernel final : public Kernel {
 public:
  explicit BodyKernel(std::unique_ptr<Subprogram> body) : body_(std::move(body)) {}

  absl::Status Run(KernelContext& context) const override {
    const Node& node = context.node();
    std::vector<Datum> inputs;
    for (int slot = 0; slot < node.num_inputs(); ++slot) {
      if (context.has_input(slot)) inputs.push_back(context.datum(slot));
    }
    ASSIGN_OR_RETURN(std::vector<Datum> outputs, body_->Run(std::move(inputs), context.state()));
    // An output may be written over an input, of which a later output may be a view.
    for (size_t index = 1; index < outputs.size(); ++index) {
      Datum& output = outputs[index];
      if (!output.is_tensor() || output.tensor.owner() != nullptr) continue;
      ASSIGN_OR_RETURN(output.tensor, output.tensor.Clone());
    }
    auto next = outputs.begin();
    for (int slot = 0; slot < node.num_outputs(); ++slot) {
      if (context.has_output(slot)) RETURN_IF_ERROR(context.SetOutput(slot, std::move(*next++)));
    }
    return absl::OkStatus();
  }

 private:
  std::unique_ptr<Subprogram> body_;
};

absl::StatusOr<std::unique_ptr<Kernel>> CreateBodyKernel(std::unique_ptr<Model> body,
                                                         absl::Span<const CustomKernel> custom) {
  ASSIGN_OR_RETURN(auto subprogram, Subprogram::Build(std::move(body), custom));
  return std::make_unique<BodyKernel>(std::move(subprogram));
}

std::vector<Type> InputTypes(const Node& node, const Shapes& shapes) {
  std::vector<Type> types;
  for (const Value* input : node.inputs()) {
    types.push_back(input != nullptr ? TypeOf(shapes[*input]) : Type());
  }
  return types;
}

std::unique_ptr<Model> BodyOfCall(const Node& call, const Function& function,
                                  const Shapes& shapes) {
  std::unique_ptr<Model> model = Isolate(call, InputTypes(call, shapes));
  for (const OpsetImport& entry : function.opsets) model->SetOpset(entry.domain, entry.version);
  Namer namer(model->graph());
  InlineCall(*model->graph().return_node().next(), namer);
  return model;
}

}  // namespace

const CustomKernel* FindCustomKernel(absl::Span<const CustomKernel> kernels, const Node& node,
                                     Side side) {
  for (const CustomKernel& kernel : kernels) {
    if (kernel.side == side && node.Is(kernel.domain, kernel.op)) return &kernel;
  }
  return nullptr;
}

absl::StatusOr<std::unique_ptr<Kernel>> CreateHostKernel(const Node& node, const Shapes& shapes,
                                                         absl::Span<const CustomKernel> custom) {
  absl::StatusOr<std::unique_ptr<Kernel>> kernel = Unsupported("no kernel");
  const Function* function = node.graph().model().FindFunction(node);
  if (function == nullptr || node.domain == kPlanDomain) kernel = CreateCpuKernel(node, shapes);
  if (!absl::IsUnimplemented(kernel.status())) return kernel;
  if (function != nullptr) return CreateBodyKernel(BodyOfCall(node, *function, shapes), custom);

  // A kernel is given no captures.
  if (!node.Captures().empty()) return kernel;
  absl::StatusOr<std::unique_ptr<Model>> body = ExpandFunctionOp(node, InputTypes(node, shapes));
  return body.ok() ? CreateBodyKernel(*std::move(body), custom) : std::move(kernel);
}

}  // namespace onnxopt

#include "runtime/execute/host_kernel.h"

#include "absl/cleanup/cleanup.h"
#include "ir/onnx/schemas.h"
#include "onnxopt/edit.h"
#include "onnxopt/elements.h"
#include "onnxopt/status.h"
#include "runtime/cpu/convert.h"
#include "runtime/cpu/cpu_kernels.h"
#include "runtime/execute/subprogram.h"

namespace onnxopt {
namespace {

absl::StatusOr<Tensor> InFloat(const Tensor& tensor) {
  if (!IsHalf(tensor.dtype())) return tensor;
  ASSIGN_OR_RETURN(Tensor wide, Tensor::Allocate(DType::kFloat32, tensor.dims()));
  cpu::Convert(tensor, wide);
  return wide;
}

class BodyKernel final : public Kernel {
 public:
  // A body that is `widened` takes and gives float where its node has half precision.
  BodyKernel(std::unique_ptr<Subprogram> body, int captures, bool widened)
      : body_(std::move(body)), captures_(captures), widened_(widened) {}

  absl::Status Run(KernelContext& context) const override {
    const Node& node = context.node();
    std::vector<Datum> inputs;
    for (int slot = 0; slot < node.num_inputs() + captures_; ++slot) {
      if (slot < node.num_inputs() && !context.has_input(slot)) continue;
      Tensor& input = inputs.emplace_back(context.datum(slot)).tensor;
      if (!widened_) continue;
      ASSIGN_OR_RETURN(input, InFloat(input));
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
      if (context.has_output(slot)) RETURN_IF_ERROR(Deliver(context, slot, std::move(*next++)));
    }
    return absl::OkStatus();
  }

 private:
  absl::Status Deliver(KernelContext& context, int slot, Datum result) const {
    if (!widened_ || result.tensor.dtype() != DType::kFloat32) {
      return context.SetOutput(slot, std::move(result));
    }
    ASSIGN_OR_RETURN(Tensor * output, context.Output(slot));
    if (output->dims() != result.tensor.dims()) {
      return Internal("its function body and inference disagree on output ", slot);
    }
    cpu::Convert(result.tensor, *output);
    return absl::OkStatus();
  }

  std::unique_ptr<Subprogram> body_;
  int captures_;
  bool widened_;
};

absl::StatusOr<std::unique_ptr<Kernel>> CreateBodyKernel(std::unique_ptr<Model> body,
                                                         absl::Span<const CustomKernel> custom,
                                                         int captures = 0, bool widened = false) {
  ASSIGN_OR_RETURN(auto subprogram, Subprogram::Build(std::move(body), custom));
  return std::make_unique<BodyKernel>(std::move(subprogram), captures, widened);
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

absl::StatusOr<std::unique_ptr<Kernel>> CreateExpansionKernel(const Node& node,
                                                              const Shapes& shapes,
                                                              absl::Span<const CustomKernel> custom,
                                                              bool widened) {
  constexpr int kMaxDepth = 16;
  thread_local int depth = 0;
  if (depth == kMaxDepth)
    return Invalid("its expansion never comes to operators that have kernels");
  ++depth;
  const absl::Cleanup leave = [] { --depth; };
  ASSIGN_OR_RETURN(Body body, Expand(node, shapes, OpsetForExpansions(node.graph().model())));
  RETURN_IF_ERROR(Within("its expansion", CheckBody(body, node, shapes).status()));
  return CreateBodyKernel(std::move(body.model), custom, 0, widened);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Kernel>> CreateHostKernel(const Node& node, const Shapes& shapes,
                                                         absl::Span<const CustomKernel> custom) {
  absl::StatusOr<std::unique_ptr<Kernel>> kernel = Unsupported("no kernel");
  const Function* function = node.graph().model().FindFunction(node);
  if (function == nullptr || node.domain == kPlanDomain) kernel = CreateCpuKernel(node, shapes);
  if (!absl::IsUnimplemented(kernel.status())) return kernel;
  if (function != nullptr) return CreateBodyKernel(BodyOfCall(node, *function, shapes), custom);

  // Like a kernel, a body computes in float and rounds once: a sum of halves soon overflows. A
  // graph that the node holds has its types fixed.
  std::vector<Type> types = InputTypes(node, shapes);
  bool widened = false;
  for (Type& type : types) {
    if (!IsHalf(type.dtype) || !node.subgraphs().empty()) continue;
    type.dtype = DType::kFloat32;
    widened = true;
  }
  absl::StatusOr<std::unique_ptr<Model>> body = ExpandFunctionOp(node, types);
  if (body.ok()) {
    return CreateBodyKernel(*std::move(body), custom, static_cast<int>(node.Captures().size()),
                            widened);
  }
  if (const OpDef* def = FindOp(node); def == nullptr || !def->expand) return kernel;
  if (!widened) return CreateExpansionKernel(node, shapes, custom, false);
  const std::unique_ptr<Model> wide = Isolate(node, types);
  ASSIGN_OR_RETURN(Shapes wide_shapes, InferShapes(*wide));
  const Node& copy = *wide->graph().return_node().next();
  for (int slot = 0; slot < node.num_inputs(); ++slot) {
    if (node.input(slot) == nullptr || !shapes[*node.input(slot)].constant) continue;
    ASSIGN_OR_RETURN(const Tensor constant, shapes[*node.input(slot)].constant->Clone());
    ASSIGN_OR_RETURN(wide_shapes.Mutable(*copy.input(slot)).constant, InFloat(constant));
  }
  return CreateExpansionKernel(copy, wide_shapes, custom, true);
}

}  // namespace onnxopt

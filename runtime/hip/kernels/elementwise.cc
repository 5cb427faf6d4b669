// Elementwise operators, alone or fused. The kernel walks the output in the order of its memory,
// and reads each operand by strides, which express broadcasts, transposes and layouts alike.
#include "runtime/hip/kernels/elementwise.hip"

#include "passes/targets/target_table.h"
#include "runtime/hip/kernels/expression.h"
#include "runtime/hip/kernels/families.h"
#include "runtime/hip/kernels/nest.h"

namespace onnxopt::hip {
namespace {

constexpr int kMaxOperands = 60;  // Their parameters must fit in 4 KiB.

// Along the axes of the output.
absl::StatusOr<Dims> OperandStrides(const KernelContext& context,
                                    const Expression::Operand& operand, const Dims& output) {
  Dims dims = context.input(operand.slot).dims();
  Dims strides = LayoutStrides(dims, context.node().input(operand.slot)->plan.layout);
  if (operand.transpose != nullptr) {
    ASSIGN_OR_RETURN(const Axes order,
                     ReadPermutation(*operand.transpose, static_cast<int>(dims.size())));
    dims = Permuted(dims, order);
    strides = Permuted(strides, order);
  }
  if (operand.per_channel && output.size() > 2) {
    dims.resize(output.size() - 1, 1);
    strides.resize(dims.size(), 0);
  }
  Dims result(output.size(), 0);
  for (size_t i = 1; i <= dims.size(); ++i) {
    if (dims[dims.size() - i] == 1) continue;
    if (i > output.size() || dims[dims.size() - i] != output[output.size() - i]) {
      return Invalid("input ", operand.slot, " does not broadcast to the output");
    }
    result[output.size() - i] = strides[dims.size() - i];
  }
  return result;
}

class ElementwiseKernel final : public Kernel {
 public:
  ElementwiseKernel(Gpu& gpu, Expression expression)
      : expression_(std::move(expression)),
        scalar_(Require(gpu, 1)),
        vector_(Require(gpu, expression_.vector_length)) {}

  absl::Status Run(KernelContext& context) const override {
    ASSIGN_OR_RETURN(Tensor * output, context.Output(0));
    if (output->size() == 0) return absl::OkStatus();
    const Axes order = MemoryOrder(output->rank(), context.node().output()->plan.layout);
    const Dims dims = Permuted(output->dims(), order);
    absl::InlinedVector<Dims, 4> strides;
    for (const Expression::Operand& operand : expression_.operands) {
      ASSIGN_OR_RETURN(const Dims logical, OperandStrides(context, operand, output->dims()));
      strides.push_back(Permuted(logical, order));
    }
    strides.push_back(RowMajorStrides(dims));
    return ForEachInnerNest(Coalesce(dims, strides), [&](const LoopNest& loops, const Dims& at) {
      return Launch(context, *output, loops, at);
    });
  }

 private:
  const DeviceFunction* Require(Gpu& gpu, int length) const {
    return gpu.Require(
        {"kernels/elementwise.hip", absl::StrCat("Elementwise<Expression, ", length, ">"),
         absl::StrCat("ElementwiseParams<", expression_.operands.size(), ">"), expression_.code});
  }

  absl::Status Launch(const KernelContext& context, Tensor& output, LoopNest loops,
                      const Dims& offsets) const {
    ElementwiseParams<kMaxOperands> params;
    params.output = output.mutable_data<char>() + offsets.back() * ElementBytes(output.dtype());
    params.fault = MakeFault(context);
    int length = expression_.vector_length;
    if (loops.dims.back() % length != 0 || !IsAligned(params.output)) length = 1;
    loops.dims.back() /= length;
    ASSIGN_OR_RETURN(params.nest, MakeNest(loops.dims));
    for (size_t k = 0; k < expression_.operands.size(); ++k) {
      const Tensor& input = context.input(expression_.operands[k].slot);
      const char* data = input.data<char>() + offsets[k] * ElementBytes(input.dtype());
      Dims& strides = loops.strides[k];
      const int64_t step = strides.back();
      strides.back() *= length;
      const bool packed = step == 1 && IsAligned(data) &&
                          std::ranges::all_of(strides, [&](int64_t s) { return s % length == 0; });
      params.operands[k] = {data, MakeStrides(strides), packed ? -1 : step};
    }
    return (length == 1 ? scalar_ : vector_)
        ->Launch(GridFor(params.nest.count), params, context.stream());
  }

  const Expression expression_;
  const DeviceFunction* scalar_;
  const DeviceFunction* vector_;
};

KernelOr CreateElementwise(const KernelRequest& request) {
  const Node& node = request.node;
  if (node.Is("BatchNormalization") &&
      (node.GetInt("training_mode", 0) != 0 || node.GetInt("spatial", 1) == 0 ||
       node.output(1) != nullptr)) {
    return Unsupported("the GPU normalises batches only for inference, by channel");
  }
  ASSIGN_OR_RETURN(Expression expression, GenerateExpression(request));
  if (expression.operands.size() > kMaxOperands) {
    return Unsupported("an elementwise GPU kernel takes at most ", kMaxOperands, " operands");
  }
  return std::make_unique<ElementwiseKernel>(request.gpu, std::move(expression));
}

}  // namespace

void AddElementwiseKernels(Registry& registry) {
  registry[kAnyExpression] = CreateElementwise;
  registry["onnxopt::FusedElementwise"] = CreateElementwise;
}

}  // namespace onnxopt::hip

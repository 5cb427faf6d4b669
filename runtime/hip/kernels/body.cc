#include "runtime/hip/kernels/body.h"

#include "passes/fusion/views.h"

namespace onnxopt::hip {

void BodySizer::Require(const Value& value) {
  if (value.producer() == nullptr || !needed_.insert(value.producer()).second) return;
  for (const Value* input : value.producer()->inputs()) {
    if (input != nullptr) Require(*input);
  }
}

absl::StatusOr<Shapes> BodySizer::Infer(const KernelContext& context) const {
  const Node& node = call_.call();
  Shapes facts = Shapes::ForBody(node.graph().model().FindFunction(node)->body);
  for (int slot = 0; slot < node.num_inputs(); ++slot) {
    if (node.input(slot) == nullptr) continue;
    // Indices are on the GPU, but their numbers are wanted here.
    const Tensor* constant = node.input(slot)->constant();
    const bool is_small =
        constant != nullptr &&
        (constant->size() <= 1 || (constant->rank() == 1 && IsInteger(constant->dtype())));
    facts.Mutable(*call_.body().inputs()[slot]) =
        FactOf(is_small ? *constant : context.input(slot));
  }
  for (const Node& inner : call_.body().nodes()) {
    if (needed_.contains(&inner))
      RETURN_IF_ERROR(Within(inner.Describe(), InferNode(inner, facts)));
  }
  return facts;
}

absl::StatusOr<StridedView> BodySizer::ViewOf(const Value& value, const Value& source,
                                              const Shapes& facts, const KernelContext& context,
                                              int merged) const {
  const int slot = call_.InputSlot(&source);
  const Tensor& tensor = context.input(slot);
  std::optional<Dims> dims = facts[value].dims();
  if (!dims) return Invalid("an operand has no known size");
  const bool merges = merged < std::ssize(*dims);
  if (merges) {
    (*dims)[merged] = ElementCount(absl::MakeSpan(*dims).subspan(merged)).value_or(0);
    dims->resize(merged + 1);
  }
  StridedView result = {const_cast<void*>(tensor.data())};
  for (const int64_t size : *dims) result.axes.push_back({size});
  if (ElementCount(*dims) == 0) return result;

  std::optional<View> view =
      onnxopt::ViewOf(value, source, context.node().input(slot)->plan.layout, facts);
  if (view && merges) view = view->Reshaped(ToShape(*dims));
  for (int axis = 0; view && axis < view->rank(); ++axis) {
    const View::Runs& runs = view->axes[axis];
    if (runs.empty()) continue;
    result.axes[axis].step = runs[0].step.lower_bound();
    for (const View::Run& run : absl::MakeSpan(runs).subspan(1)) {
      if (run.step != 0) return Invalid("an operand's elements are not evenly spaced");
      result.axes[axis].repeats *= run.size.lower_bound();
    }
  }
  if (!view) return Invalid("an operand is no view at these sizes; lower the model with -O0");
  result.data = static_cast<std::byte*>(result.data) +
                view->offset.lower_bound() * BitWidth(tensor.dtype()) / 8;
  return result;
}

}  // namespace onnxopt::hip

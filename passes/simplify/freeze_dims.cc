// freeze-dims: writes the user's sizes into the model, and folds the arithmetic on them.
#include "absl/container/flat_hash_set.h"
#include "passes/simplify/fold_constants.h"

namespace onnxopt {
namespace {

// Negative sizes stay as they are declared.
void Declare(Value& value, const Dims& sizes) {
  if (!value.type.shape) value.type.shape.emplace(sizes.size());
  if (value.type.shape->size() != sizes.size()) return;
  for (size_t index = 0; index < sizes.size(); ++index) {
    if (sizes[index] < 0) continue;
    Axis& axis = (*value.type.shape)[index];
    axis.size = sizes[index];
    axis.name.reset();
  }
}

// Only what follows from sizes, so that under -O0 the rest stays the user's. A result that is too
// large to fold stops there.
absl::Status FoldSizeArithmetic(Rewriter& r) {
  absl::flat_hash_set<int> from_sizes;  // Value::id()
  WeightBudget budget;
  RETURN_IF_ERROR(Repeat(r, kMaxRounds, [&] {
    ConstantFolder folder(r, budget);
    const auto fold = [&](Match& m, Rewriter& /*r*/) {
      Node& node = m.root();
      const auto is_folded = [&](const Value* input) {
        return input != nullptr && from_sizes.contains(input->id());
      };
      if (!node.Is("Shape") && !node.Is("Size") && std::ranges::none_of(node.inputs(), is_folded)) {
        return false;
      }
      const int first_new = r.model().value_id_limit();
      if (!folder.Fold(node)) return false;
      for (int id = first_new; id < r.model().value_id_limit(); ++id) from_sizes.insert(id);
      return true;
    };
    RETURN_IF_ERROR(SweepAs(r, "folded constants", {{"fold-sizes", AnyOp(), fold}}));
    return RemoveDead(r, budget);
  }));
  return r.Refresh();
}

struct FreezeDims : Pass {
  Info info() const override {
    return {"freeze-dims",
            "Makes the sizes of --dim and --shape permanent, and folds their arithmetic.",
            Stage::kPlain, Stage::kPlain};
  }

  absl::Status Run(Model& model, PassContext& context) const override {
    ASSIGN_OR_RETURN(const InputShapes bound, BoundInputShapes(model, context.options()));
    for (Value* input : model.graph().inputs()) {
      if (const auto it = bound.find(input->name); it != bound.end()) Declare(*input, it->second);
    }
    model.Touch();
    RETURN_IF_ERROR(Normalize(model, context));
    Rewriter r(model, context);
    RETURN_IF_ERROR(FoldSizeArithmetic(r));
    for (Value* output : model.graph().outputs()) {
      const Shape* shape = r.shape(output);
      if (shape == nullptr || output->is_input() || output->type.kind != TypeKind::kTensor)
        continue;
      Dims sizes;
      for (const Dim& size : *shape) sizes.push_back(size.constant().value_or(-1));
      Declare(*output, sizes);
    }
    return absl::OkStatus();
  }
};

}  // namespace

std::unique_ptr<Pass> MakeFreezeDims() { return std::make_unique<FreezeDims>(); }

}  // namespace onnxopt

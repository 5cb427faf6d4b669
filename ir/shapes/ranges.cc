#include "ir/shapes/ranges.h"

#include <map>

#include "ir/shapes/walker.h"

namespace onnxopt {
namespace {

class RangeWalker final : public Walker {
 public:
  RangeWalker(const InputShapes& limits, bool ties) : limits_(limits), ties_(ties) {}

 private:
  void RefineInput(const Value& input, Fact& fact) override {
    const auto found = limits_.find(input.name);
    if (found == limits_.end() || std::ssize(found->second) != fact.rank()) return;
    for (int axis = 0; axis < fact.rank(); ++axis) {
      Dim& size = (*fact.shape)[axis];
      const int64_t limit = found->second[axis];
      if (limit < 0 || !size.input_axis()) continue;
      const std::string name = size.ToString();
      size = limit <= 1 ? Dim(limit) : Dim::Symbol(*size.input_axis(), name, 1, limit);
      if (ties_) size = symbols_.try_emplace({name, limit}, size).first->second;
    }
  }

  const InputShapes& limits_;
  const bool ties_;
  std::map<std::pair<std::string, int64_t>, Dim> symbols_;
};

}  // namespace

SizeRange RecordedRange(const ModelPlan& plan) {
  SizeRange range = {plan.input_shapes, plan.limits};
  for (auto& [name, dims] : range.fixed) {
    const auto limits = plan.limits.find(name);
    if (limits == plan.limits.end() || limits->second.size() != dims.size()) continue;
    for (size_t axis = 0; axis < dims.size(); ++axis) {
      if (limits->second[axis] >= 0) dims[axis] = -1;
    }
  }
  return range;
}

InputShapes FillWithLimits(InputShapes given, const InputShapes& limits) {
  for (const auto& [name, most] : limits) {
    Dims& dims = given.try_emplace(name, most).first->second;
    for (size_t axis = 0; axis < std::min(dims.size(), most.size()); ++axis) {
      if (dims[axis] < 0) dims[axis] = most[axis];
    }
  }
  return given;
}

absl::StatusOr<Shapes> InferRange(const Model& model, const SizeRange& range) {
  absl::StatusOr<Shapes> shapes =
      RangeWalker(range.limits, true).InferModel(model, range.fixed, OnError::kStop);
  if (shapes.ok()) return shapes;
  // An exporter may give one name to axes that can never be equal.
  return RangeWalker(range.limits, false).InferModel(model, range.fixed, OnError::kStop);
}

absl::StatusOr<Shapes> InferNonEmpty(const Model& model, bool ties) {
  InputShapes limits;
  for (const Value* input : model.graph().inputs()) {
    if (input->type.shape) limits[input->name] = Dims(input->type.shape->size(), Dim::kNoUpper);
  }
  return RangeWalker(limits, ties).InferModel(model, {}, OnError::kStop);
}

absl::StatusOr<Shapes> InferNonEmptyShapes(const Model& model) {
  return InferNonEmpty(model, /*ties=*/false);
}

std::optional<int64_t> MostBytes(const Fact& fact) {
  if (!fact.is_tensor() || !fact.shape || fact.size_depends_on_data() ||
      BitWidth(fact.dtype) == 0) {
    return std::nullopt;
  }
  // The product cancels divisions, and the bounds of the axes may know more than their forms.
  int64_t count = Product(*fact.shape).upper_bound();
  Dims most;
  for (const Dim& size : *fact.shape) most.push_back(size.upper_bound());
  count = std::min(count, ElementCount(most).value_or(Dim::kNoUpper));
  return count == Dim::kNoUpper ? std::nullopt : ByteSize(fact.dtype, {count});
}

}  // namespace onnxopt

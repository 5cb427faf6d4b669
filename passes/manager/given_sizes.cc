#include "passes/manager/given_sizes.h"

#include <algorithm>
#include <set>

#include "ir/shapes/ranges.h"
#include "ir/support/text.h"
#include "onnxopt/status.h"
#include "passes/manager/axis_names.h"

namespace onnxopt {
namespace {

absl::Status CheckShape(const Value& input, const Dims& dims) {
  if (!input.type.shape) return absl::OkStatus();
  const std::vector<Axis>& axes = *input.type.shape;
  bool fits = axes.size() == dims.size();
  for (size_t axis = 0; fits && axis < dims.size(); ++axis) {
    fits = !axes[axis].is_static() || dims[axis] < 0 || *axes[axis].size == dims[axis];
  }
  if (fits) return absl::OkStatus();
  return Invalid("--shape gives input '", Printable(input.name), "' as ",
                 FormatTensorType(input.type.dtype, dims), ", but the model declares ",
                 Printable(input.type.ToString()));
}

}  // namespace

absl::Status CheckAxisNames(const Model& model, const Options& options) {
  std::set<std::string> names;
  const auto add_names = [&](const Value& value) {
    if (!value.type.shape) return;
    for (const Axis& axis : *value.type.shape) {
      if (axis.is_static() || !axis.name || !names.insert(*axis.name).second) continue;
      for (std::string& part : AxisParts(*axis.name)) names.insert(std::move(part));
    }
  };
  for (const Value* input : model.graph().inputs()) add_names(*input);
  const auto check = [&](const char* flag, const std::map<std::string, int64_t>& sizes) {
    for (const auto& [name, size] : sizes) {
      if (size < 0) return Invalid(flag, " ", Printable(name), ": a size cannot be negative");
      if (names.contains(name)) continue;
      return Invalid(flag, ": no input has an axis called '", Printable(name), "'",
                     names.empty()
                         ? "; the model names no dynamic axis, so use --shape if it has any"
                         : Suggest(name, std::vector(names.begin(), names.end())));
    }
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(check("--max-dim", options.max_dims));
  if (options.gpu_memory && !options.dims.empty()) {
    if (model.plan.options == options.ToString()) return absl::OkStatus();  // Checked back then.
    ForEachGraph(model.graph(), [&](const Graph& graph) { ForEachValue(graph, add_names); });
  }
  return check("--dim", options.dims);
}

absl::Status CheckGivenSizes(const Model& model, const Options& options) {
  RETURN_IF_ERROR(CheckAxisNames(model, options));
  return BoundInputShapes(model, options).status();
}

absl::StatusOr<InputShapes> InputLimits(const Model& model, const Options& options) {
  InputShapes limits;
  if (options.max_dims.empty()) return limits;
  ASSIGN_OR_RETURN(const InputShapes given, BoundInputShapes(model, options));
  for (const Value* input : model.graph().inputs()) {
    if (input->is_weight() || input->type.kind != TypeKind::kTensor || !input->type.shape) continue;
    const auto sizes = given.find(input->name);
    Dims most;
    for (const Axis& axis : *input->type.shape) {
      // Only sums and products are largest where their parts are.
      const bool rises = !axis.is_static() && axis.name &&
                         (options.max_dims.contains(*axis.name) ||
                          axis.name->find_first_of("-/%(") == std::string::npos);
      const int64_t limit = rises ? SizeOfAxis(*axis.name, options.max_dims).value_or(-1) : -1;
      if (limit >= 0 && sizes != given.end() && sizes->second[most.size()] > limit) {
        return Invalid("axis '", Printable(*axis.name), "' of input '", Printable(input->name),
                       "' is given the size ", sizes->second[most.size()], ", above its limit of ",
                       limit);
      }
      most.push_back(limit);
    }
    if (std::ranges::count(most, -1) < std::ssize(most)) limits[input->name] = std::move(most);
  }
  return limits;
}

absl::StatusOr<std::shared_ptr<const Shapes>> ShapesOfPlan(const Model& model,
                                                           const ModelPlan& plan,
                                                           Analyses& analyses) {
  if (plan.limits.empty()) return analyses.At(model, plan.input_shapes);
  ASSIGN_OR_RETURN(Shapes shapes, InferRange(model, RecordedRange(plan)));
  return std::make_shared<const Shapes>(std::move(shapes));
}

std::shared_ptr<const Shapes> ShapesAtLimits(const Model& model, InputShapes given,
                                             const InputShapes& limits, Analyses& analyses) {
  if (limits.empty()) return nullptr;
  return analyses.At(model, FillWithLimits(std::move(given), limits)).value_or(nullptr);
}

absl::StatusOr<InputShapes> BoundInputShapes(const Model& model, const Options& options) {
  InputShapes bound;
  std::vector<std::string> input_names;
  for (const Value* input : model.graph().inputs()) {
    if (input->is_weight() || input->type.kind != TypeKind::kTensor) continue;
    input_names.push_back(input->name);
    const auto given = options.shapes.find(input->name);
    if (given != options.shapes.end()) {
      RETURN_IF_ERROR(CheckShape(*input, given->second));
      bound[input->name] = given->second;
    }
    if (!input->type.shape) continue;
    Dims dims = given != options.shapes.end() ? given->second : Dims(input->type.shape->size(), -1);
    bool binds = given != options.shapes.end();
    for (size_t index = 0; index < dims.size(); ++index) {
      const Axis& axis = (*input->type.shape)[index];
      if (axis.is_static()) dims[index] = *axis.size;
      if (axis.is_static() || !axis.name) continue;
      const std::optional<int64_t> size = SizeOfAxis(*axis.name, options.dims);
      if (dims[index] >= 0 || !size) continue;
      if (*size < 0) {
        return Invalid("--dim gives axis '", Printable(*axis.name), "' of input '",
                       Printable(input->name), "' the size ", *size);
      }
      dims[index] = *size;
      binds = true;
    }
    if (binds) bound[input->name] = std::move(dims);
  }
  for (const auto& [name, dims] : options.shapes) {
    if (bound.contains(name)) continue;
    return Invalid("--shape: the model has no input '", Printable(name), "'",
                   Suggest(name, input_names));
  }
  return bound;
}

absl::StatusOr<std::shared_ptr<const Shapes>> ShapesForCosts(const Model& model,
                                                             const Options& options,
                                                             Analyses& analyses) {
  ASSIGN_OR_RETURN(const InputShapes given, BoundInputShapes(model, options));
  ASSIGN_OR_RETURN(const InputShapes limits, InputLimits(model, options));
  if (auto shapes = ShapesAtLimits(model, given, limits, analyses)) return shapes;
  return analyses.At(model, given);
}

std::string SizingFlag(const Value& input, const Fact& fact, const Options& options) {
  for (size_t axis = 0; fact.shape && input.type.shape && axis < fact.shape->size(); ++axis) {
    const std::optional<std::string>& name = (*input.type.shape)[axis].name;
    if ((*fact.shape)[axis].is_constant() || !name || name->empty()) continue;
    for (const std::string& part : AxisParts(*name)) {
      if (options.dims.contains(part) || options.max_dims.contains(part) ||
          options.max_dims.contains(*name))
        continue;
      return absl::StrCat(options.max_dims.empty() ? "--dim " : "--max-dim ", Printable(part),
                          "=N");
    }
  }
  return absl::StrCat("--shape ", Printable(input.name), "=...");
}

}  // namespace onnxopt

#include "passes/prepare/declared_sizes.h"

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "ir/onnx/fields.h"
#include "onnxopt/analyses.h"
#include "onnxopt/op.h"
#include "onnxopt/status.h"
#include "passes/manager/axis_names.h"

namespace onnxopt {
namespace {

std::optional<Dims> RecordedSizes(const Value& value) {
  std::optional<Dims> sizes;
  WireReader reader(value.annotations.other_fields);
  for (WireField field; reader.Next(field);) {
    if (field.tag != VarintTag(kept_field::kDeclaredSizes)) continue;
    (sizes ? *sizes : sizes.emplace()).push_back(field.value);
  }
  return sizes;
}

// Those of --dim, and those that --shape gives to the inputs' named axes. The largest counts.
absl::StatusOr<std::map<std::string, int64_t>> SizesByName(const Model& model,
                                                           const Options& options) {
  ASSIGN_OR_RETURN(const InputShapes bound, BoundInputShapes(model, options));
  std::map<std::string, int64_t> sizes = options.dims;
  for (const Value* input : model.graph().inputs()) {
    const auto given = bound.find(input->name);
    if (given == bound.end() || !input->type.shape) continue;
    for (size_t axis = 0; axis < given->second.size(); ++axis) {
      const std::optional<std::string>& name = (*input->type.shape)[axis].name;
      if (!name || name->empty() || given->second[axis] < 0) continue;
      sizes[*name] = std::max(sizes[*name], given->second[axis]);
    }
  }
  return sizes;
}

}  // namespace

absl::Status RecordDeclaredSizes(Model& model, const Options& options) {
  ASSIGN_OR_RETURN(const auto sizes, SizesByName(model, options));
  ForEachGraph(model.graph(), [&](const Graph& graph) {
    ForEachValue(graph, [&](Value& value) {
      if (!value.type.shape || RecordedSizes(value)) return;
      WireWriter out;
      bool named = false;
      for (const Axis& axis : *value.type.shape) {
        const std::optional<int64_t> size =
            axis.is_static() || !axis.name ? axis.size : SizeOfAxis(*axis.name, sizes);
        out.Int(kept_field::kDeclaredSizes, size.value_or(-1));
        named = named || (size && !axis.is_static());
      }
      if (named) value.annotations.other_fields += std::move(out).Finish();
    });
  });
  return absl::OkStatus();
}

std::optional<Dims> DeclaredSizes(const Value& value) {
  if (std::optional<Dims> sizes = RecordedSizes(value)) return sizes;
  // The copy of a model's output takes over its name and its annotations.
  for (const Use use : value.uses()) {
    if (!IsCopy(*use.node) || use.node->output() == nullptr) continue;
    if (std::optional<Dims> sizes = RecordedSizes(*use.node->output())) return sizes;
  }
  if (value.type.kind != TypeKind::kTensor || !value.type.shape) return std::nullopt;
  Dims sizes;
  for (const Axis& axis : *value.type.shape) sizes.push_back(axis.size.value_or(-1));
  return sizes;
}

}  // namespace onnxopt

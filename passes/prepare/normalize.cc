#include "passes/prepare/normalize.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "onnxopt/analyses.h"
#include "onnxopt/edit.h"
#include "onnxopt/rewrite.h"
#include "onnxopt/status.h"
#include "onnxopt/weights.h"
#include "passes/prepare/declared_sizes.h"

namespace onnxopt {
namespace {

constexpr int kFreeInitializersIrVersion = 4;
constexpr int kNodeMetadataIrVersion = 10;

absl::Status LiftConstants(Model& model, PassContext& context) {
  std::vector<Node*> constants;
  ForEachNode(model.graph(), [&](Node& node) {
    if (node.Is("Constant") && node.num_outputs() <= 1) constants.push_back(&node);
  });
  for (Node* node : constants) {
    RETURN_IF_ERROR(LiftConstant(*node));
    context.Count("constants");
  }
  return absl::OkStatus();
}

absl::Status SeparateOutputs(Model& model, PassContext& context) {
  std::vector<Use> borrowed;
  ForEachGraph(model.graph(), [&](Graph& graph) {
    if (graph.parent() == nullptr) return;
    absl::flat_hash_set<const Value*> seen;
    for (int slot = 0; slot < std::ssize(graph.outputs()); ++slot) {
      const Value* value = graph.outputs()[slot];
      if (value->producer() == nullptr || &value->graph() != &graph || !seen.insert(value).second) {
        borrowed.push_back({&graph.return_node(), slot});
      }
    }
  });
  if (borrowed.empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const auto shapes, context.analyses().Symbolic(model));
  Namer namer(model.graph());
  for (const Use use : borrowed) {
    Value* value = use.node->input(use.slot);
    // Identity takes containers only at late opsets, and they have no planned bytes to keep apart.
    const TypeKind kind = (*shapes)[*value].kind;
    if (kind != TypeKind::kTensor && kind != TypeKind::kUnknown) continue;
    const std::string name = namer.ValueName(absl::StrCat(value->name, "_out"));
    Value& result = *use.node->graph().AddNode("Identity", {value}, {name}).output();
    result.type = value->type;
    use.Set(&result);
    context.Count("identities");
  }
  return absl::OkStatus();
}

// Outer scopes come first, so the model's inputs and outputs keep their names.
void NameEverything(Model& model) {
  std::optional<Namer> lazy_namer;
  const auto namer = [&]() -> Namer& {
    return lazy_namer ? *lazy_namer : lazy_namer.emplace(model.graph());
  };
  absl::flat_hash_set<std::string_view> values = {""};
  absl::flat_hash_set<std::string_view> nodes = {""};
  absl::flat_hash_set<std::string> graphs = {"", model.graph().name};
  ForEachGraph(model.graph(), [&](Graph& graph) {
    for (Node& node : graph.nodes()) {
      if (nodes.insert(node.name).second) continue;
      node.name = namer().NodeName(node.name.empty() ? node.op : node.name);
    }
    ForEachValue(graph, [&](Value& value) {
      if (values.insert(value.name).second) return;
      value.name = namer().ValueName(value.name.empty() ? "value" : value.name);
    });
    if (graph.parent() == nullptr) return;
    while (!graphs.insert(graph.name).second) {
      graph.name =
          absl::StrCat(graph.parent()->name, "_", graph.name.empty() ? "body" : graph.name);
    }
  });
}

struct NormalizePass : Pass {
  Info info() const override {
    return {"normalize", "Makes names unique and turns Constant nodes into initializers.",
            Stage::kPlain, Stage::kPlain};
  }
  absl::Status Run(Model& model, PassContext& context) const override {
    return NormalizeForPlan(model, context);
  }
};

}  // namespace

void RaiseIrVersion(Model& model) {
  if (model.ir_version < kFreeInitializersIrVersion) {
    ForEachGraph(model.graph(), [](Graph& graph) {
      for (int index = static_cast<int>(graph.inputs().size()) - 1; index >= 0; --index) {
        if (graph.inputs()[index]->is_weight()) graph.RemoveInput(index);
      }
    });
  }
  model.ir_version = std::max<int64_t>(model.ir_version, kFreeInitializersIrVersion);
}

void ForgetAxisNames(Value& value) {
  if (!value.type.shape) return;
  for (Axis& axis : *value.type.shape) axis.name.reset();
}

absl::Status Normalize(Model& model, PassContext& context) {
  RaiseIrVersion(model);
  RETURN_IF_ERROR(LiftConstants(model, context));
  RETURN_IF_ERROR(SeparateOutputs(model, context));
  NameEverything(model);
  if (context.options().gpu_memory) RETURN_IF_ERROR(RecordDeclaredSizes(model, context.options()));
  ForEachNode(model.graph(), [](const Node& node) {
    for (Value* output : node.outputs()) {
      if (output != nullptr && !output->is_output()) ForgetAxisNames(*output);
    }
  });
  return absl::OkStatus();
}

absl::Status NormalizeForPlan(Model& model, PassContext& context) {
  RETURN_IF_ERROR(Normalize(model, context));
  model.ir_version = std::max<int64_t>(model.ir_version, kNodeMetadataIrVersion);
  return absl::OkStatus();
}

std::unique_ptr<Pass> MakeNormalize() { return std::make_unique<NormalizePass>(); }

}  // namespace onnxopt

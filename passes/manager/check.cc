#include "passes/manager/check.h"

#include <algorithm>
#include <cstdlib>

#include "ir/support/text.h"
#include "onnxopt/extensions.h"
#include "onnxopt/rewrite.h"
#include "onnxopt/status.h"
#include "onnxopt/target.h"
#include "passes/manager/builtin.h"

namespace onnxopt {
namespace {

constexpr char kInference[] = "inference";

std::string KindOf(const Node& node, const absl::Status& fault) {
  return absl::StrCat(node.op, ": ", fault.message());
}

std::string Signature(const Node& node, const Shapes& shapes) {
  std::string key = absl::StrCat(OpName(node), " ", node.opset(), " ", node.num_inputs());
  for (const auto slots : {node.inputs(), node.outputs()}) {
    for (const Value* value : slots) {
      key += value != nullptr ? static_cast<char>(shapes[*value].kind) : '-';
      key += value != nullptr ? static_cast<char>(shapes[*value].dtype) : '-';
    }
  }
  for (const Attribute& attribute : node.attributes()) {
    absl::StrAppend(&key, " ", attribute.name, ":", attribute.data.index());
  }
  return key;
}

// Calls `visit` with each value that declares a shape, but for the model's inputs, and with a text
// that changes whenever that shape may have.
template <typename Visit>
void ForEachDeclared(Model& model, const Shapes& shapes, const Visit& visit) {
  std::string inputs;
  for (const Value* input : model.graph().inputs()) {
    if (!input->is_weight()) inputs += input->type.ToString();
  }
  const std::string of_inputs = absl::StrCat(absl::HashOf(inputs));
  ForEachGraph(model.graph(), [&](const Graph& graph) {
    ForEachValue(graph, [&](Value& value) {
      if (!value.type.shape || value.is_weight() || (value.is_input() && !graph.parent())) return;
      const Fact& fact = shapes[value];
      visit(value, fact.ToString() + (fact.size_depends_on_data() ? of_inputs : ""));
    });
  });
}

}  // namespace

bool IsChecked(const Pass& pass) {
  const char* all = std::getenv("ONNXOPT_CHECK_PASSES");
  if (all != nullptr && std::string_view(all) == "1") return true;
  return std::ranges::none_of(BuiltinPasses(), [&](const BuiltinPass& builtin) {
    const std::unique_ptr<Pass> made = builtin.make();
    const Pass& other = *made;
    return typeid(other) == typeid(pass);
  });
}

absl::Status PassCheck::Verdict(const Node& node, const Shapes& shapes) {
  if (node.domain == kPlanDomain) return absl::OkStatus();
  const auto [verdict, is_new] = verdicts_.try_emplace(Signature(node, shapes));
  // A definition's shape rule sees more than the signature has.
  if (!is_new && node.domain.empty()) return verdict->second;
  absl::Status& status = verdict->second = CheckNode(node, shapes);
  if (!absl::IsUnimplemented(status)) return status;
  const absl::StatusOr<TargetSet> targets = TargetSet::Resolve(context_);
  // Of an operator that ONNX has at another opset, a target's entry says nothing.
  if ((FindOp(node) == nullptr && targets.ok() && targets->Lists(node)) ||
      HasTrait(node, kPredatesOnnx) ||
      FindCustomKernel(context_.extensions().kernels, node, Side::kHost) ||
      FindCustomKernel(context_.extensions().kernels, node, Side::kGpu)) {
    status = absl::OkStatus();
  }
  return status;
}

absl::Status PassCheck::CheckEdited(const Node& node, const Shapes& shapes, PassContext& context) {
  PassCheck own(context);
  PassCheck& check = context.check_ != nullptr ? *context.check_ : own;
  const absl::Status status = check.Verdict(node, shapes);
  return check.known_.contains(KindOf(node, status)) ? absl::OkStatus() : status;
}

std::vector<PassCheck::Fault> PassCheck::FindFaults(Model& model) {
  context_.analyses().Clear();  // No revision counts an assignment to an operator or a type.
  shapes_.reset();
  absl::StatusOr<Shapes> inferred = InferShapes(model);
  if (!inferred.ok()) return {{kInference, std::string(inferred.status().message())}};
  const Shapes* shapes = &shapes_.emplace(*std::move(inferred));
  std::vector<Fault> faults;
  ForEachNode(model.graph(), [&](const Node& node) {
    const absl::Status status = Verdict(node, *shapes);
    if (status.ok() || (node.id() >= first_new_node_ && ops_in_functions_.contains(node.op)))
      return;
    faults.push_back({KindOf(node, status), absl::StrCat(node.Describe(), ": ", status.message())});
  });
  bool is_too_old = model.ir_version < 8 && !model.functions().empty();
  bool returns_outer = false;
  ForEachGraph(model.graph(), [&](const Graph& graph) {
    for (const Value* output : graph.outputs()) returns_outer |= &output->graph() != &graph;
    ForEachValue(graph, [&](Value& value) {
      is_too_old |= model.ir_version < 4 && value.is_weight() && !value.is_input();
      const Fact fact = value.initializer() ? FactOf(*value.initializer()) : (*shapes)[value];
      const bool is_interface = value.is_input() || value.is_output();
      const auto name = [&] { return absl::StrCat("'", Printable(value.name), "'"); };
      if (value.type.kind == TypeKind::kUnknown && is_interface && graph.parent() == nullptr) {
        faults.push_back({"untyped " + value.name, name() + " needs a declared type"});
        if (fact.dtype != DType::kUndefined)
          faults.back().mend = [&value, type = TypeOf(fact)] { value.type = type; };
      } else if (value.sparse_initializer() == nullptr &&
                 Conflict(DeclaredFact(value.type), fact)) {
        const std::string subject =
            value.producer() ? value.producer()->Describe() + ": it writes " : "a value is ";
        faults.push_back({"declared " + value.name,
                          absl::StrCat(subject, Printable(fact.ToString()), ", but ", name(),
                                       " is declared as ", Printable(value.type.ToString()))});
        // What a file declares of an inner value is only a hint, but a wrong one makes it invalid.
        if (!is_interface) faults.back().mend = [&value] { value.type = {}; };
      }
    });
  });
  if (returns_outer && model.plan.stage == Stage::kPlain) {
    faults.push_back(
        {"outer result", "", [this, &model] { Normalize(model, context_).IgnoreError(); }});
  }
  if (is_too_old) {
    faults.push_back({"IR version", "", [this, &model] {
                        if (model.ir_version < 4) Normalize(model, context_).IgnoreError();
                        if (!model.functions().empty())
                          model.ir_version = std::max<int64_t>(model.ir_version, 8);
                      }});
  }
  return faults;
}

void PassCheck::Before(Model& model) {
  known_.clear();
  ops_in_functions_.clear();
  first_new_node_ = model.node_id_limit();
  for (Fault& fault : FindFaults(model)) known_.insert(std::move(fault.kind));
  declared_.clear();
  if (shapes_) {
    ForEachDeclared(model, *shapes_, [&](const Value& value, std::string known) {
      declared_[value.name] = {value.type.ToString(), std::move(known)};
    });
  }
  shapes_.reset();
  for (const std::unique_ptr<Function>& function : model.functions()) {
    ForEachNode(function->body, [&](const Node& node) {
      if (function->domain != kPlanDomain || !CheckNode(node, Shapes()).ok())
        ops_in_functions_.insert(node.op);
    });
  }
}

// ONNX Runtime folds what a file declares, so a size of 1 that has become a dynamic axis would give
// wrong results there. It contradicts nothing, and so is no fault.
void PassCheck::DropStaleSizes(Model& model) {
  ForEachDeclared(model, *shapes_, [&](Value& value, const std::string& known) {
    const auto earlier = declared_.find(value.name);
    if (earlier == declared_.end() || earlier->second.second == known ||
        earlier->second.first != value.type.ToString()) {
      return;
    }
    const Fact& fact = (*shapes_)[value];
    for (int axis = 0; axis < std::ssize(*value.type.shape); ++axis) {
      Axis& declared = (*value.type.shape)[axis];
      const bool is_confirmed = axis < fact.rank() && (*fact.shape)[axis].is_constant();
      if (!is_confirmed && (declared.is_static() || !value.is_output())) declared = {};
    }
  });
}

absl::Status PassCheck::After(Model& model) {
  std::vector<Fault> faults = FindFaults(model);
  std::erase_if(faults, [&](const Fault& fault) {
    return known_.contains(fault.kind) || known_.contains(kInference);
  });
  for (const Fault& fault : faults) {
    if (fault.mend == nullptr) return Invalid(fault.message);
  }
  if (shapes_) DropStaleSizes(model);
  shapes_.reset();
  for (const Fault& fault : faults) fault.mend();
  return absl::OkStatus();
}

}  // namespace onnxopt

#include "passes/targets/kernel_match.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "ir/support/text.h"
#include "onnxopt/op.h"

namespace onnxopt {
namespace {

using Scalar = AttributeLimit::Scalar;

TypeKind KindOf(const Value& value, const Shapes& shapes) {
  return shapes[value].kind != TypeKind::kUnknown ? shapes[value].kind : value.type.kind;
}

// Empty when the attribute is of a kind that no limit can speak of.
std::vector<Scalar> ScalarsOf(const Attribute::Data& data) {
  std::vector<Scalar> scalars;
  const auto add_numbers = [&](const auto* one, const auto* list) {
    if (one != nullptr) scalars.emplace_back(static_cast<double>(*one));
    if (list == nullptr) return;
    for (const auto number : *list) scalars.emplace_back(static_cast<double>(number));
  };
  add_numbers(std::get_if<int64_t>(&data), std::get_if<std::vector<int64_t>>(&data));
  add_numbers(std::get_if<float>(&data), std::get_if<std::vector<float>>(&data));
  if (const auto* text = std::get_if<std::string>(&data)) scalars.emplace_back(*text);
  if (const auto* list = std::get_if<std::vector<std::string>>(&data)) {
    scalars.assign(list->begin(), list->end());
  }
  return scalars;
}

bool Admits(const AttributeLimit& limit, const Scalar& scalar) {
  const double* number = std::get_if<double>(&scalar);
  if (number != nullptr &&
      (*number < limit.min.value_or(*number) || *number > limit.max.value_or(*number))) {
    return false;
  }
  return !limit.allowed || std::ranges::any_of(*limit.allowed, [&](const Scalar& allowed) {
    // ONNX stores a float where JSON holds a double.
    const double* other = std::get_if<double>(&allowed);
    return allowed == scalar || (number != nullptr && other != nullptr &&
                                 std::abs(*other - *number) < 1e-7 * std::abs(*other));
  });
}

// Checks one node against the rules of one target.
class Matcher {
 public:
  Matcher(const TargetTable& target, const Node& node, const Shapes& shapes)
      : target_(target), node_(node), shapes_(shapes) {}

  KernelMatch Match(std::optional<int> opset) const {
    if (IsControlFlow(node_)) return {};
    if (!node_.subgraphs().empty()) {
      return Fail(Obstacle::kHostOnly, op(), " holds a graph and is no If, Loop or Scan");
    }
    for (const auto slots : {node_.inputs(), node_.outputs()}) {
      for (const Value* value : slots) {
        if (value == nullptr || !IsHostOnly(*value, shapes_)) continue;
        return Fail(Obstacle::kHostOnly, "strings, sequences, maps and optionals stay on the host");
      }
    }
    const std::vector<KernelRule>* rules = target_.Find(node_);
    if (rules == nullptr) return MatchUnlisted(opset);
    if (const absl::Status known = strict() ? CheckVariant(node_) : absl::OkStatus(); !known.ok()) {
      return Fail(Obstacle::kAttribute, op(), ": ", known.message());
    }
    return MatchRules(*rules, opset.value_or(node_.opset()));
  }

  KernelMatch MatchAsProvider(const OpTable& ops) const {
    const auto found = ops.find(OpName(node_));
    if (found == ops.end()) {
      // A table that was written by hand need not list them.
      return IsControlFlow(node_) ? KernelMatch() : Lacks(Obstacle::kNoKernel, "kernel");
    }
    if (found->second.empty()) return Lacks(Obstacle::kNoKernel, "kernel");
    for (const auto slots : {node_.inputs(), node_.outputs()}) {
      for (const Value* value : slots) {
        if (value == nullptr || IsControlFlow(node_)) continue;
        if (ElementTypeOf(*value, shapes_) == DType::kString)
          return Lacks(Obstacle::kType, "for string");
      }
    }
    return MatchRules(found->second, node_.opset());
  }

 private:
  KernelMatch MatchRules(const std::vector<KernelRule>& rules, int version) const {
    KernelMatch nearest;
    for (const KernelRule& rule : rules) {
      if (!rule.opsets.Has(version)) continue;
      KernelMatch match = IsControlFlow(node_) ? KernelMatch() : MatchRule(rule);
      if (match.ok()) return {.rule = &rule, .message = ""};
      if (match.obstacle > nearest.obstacle) nearest = std::move(match);
    }
    return nearest.ok() ? WrongOpset(rules, version) : nearest;
  }

  std::string op() const { return Printable(OpName(node_)); }
  template <typename... Parts>
  static KernelMatch Fail(Obstacle obstacle, const Parts&... parts) {
    return {.obstacle = obstacle, .message = absl::StrCat(parts...)};
  }
  KernelMatch Lacks(Obstacle obstacle, std::string_view what) const {
    return Fail(obstacle, target_.name, " has no ", op(), " ", what);
  }
  // This project's runtime must never meet a node that it has no kernel for. Of any other runtime
  // the table is a prediction, and the likelier answer is that an exported node runs.
  bool strict() const { return target_.runtime == TargetRuntime::kOnnxOpt; }

  KernelMatch WrongOpset(const std::vector<KernelRule>& rules, int version) const {
    int below = 0;
    int above = Interval::kOpen;
    for (const KernelRule& rule : rules) {
      if (rule.opsets.last < version) below = std::max(below, rule.opsets.last);
      if (rule.opsets.first > version) above = std::min(above, rule.opsets.first);
    }
    std::vector<std::string> ranges;
    if (below > 0) ranges.push_back(absl::StrCat("up to opset ", below));
    if (above != Interval::kOpen) ranges.push_back(absl::StrCat("from opset ", above));
    return Fail(Obstacle::kOpset, target_.name, " has ", op(), " ", absl::StrJoin(ranges, " and "),
                "; the model uses ", version);
  }

  KernelMatch MatchUnlisted(std::optional<int> opset) const {
    const Function* function = node_.graph().model().FindFunction(node_);
    if (function == nullptr) return Lacks(Obstacle::kNoKernel, "kernel");
    if (!target_.claims_functions) {
      return Fail(Obstacle::kNoKernel, target_.name, " runs the local function ", op(),
                  " only once it is inlined");
    }
    const Shapes inner = InferCall(node_, shapes_).value_or(Shapes());
    KernelMatch first;
    ForEachNode(function->body, [&](const Node& member) {
      if (!first.ok() || member.Is("Constant")) return;
      first = MatchKernel(target_, member, inner, member.domain.empty() ? opset : std::nullopt);
    });
    if (first.ok()) return {};
    return Fail(first.obstacle, "in function ", op(), ": ", first.message);
  }

  KernelMatch MatchType(const TypeSet* types, const Value* value, std::string_view slot) const {
    if (types == nullptr || value == nullptr) return {};
    if (types->bits == 0) return Lacks(Obstacle::kType, absl::StrCat("with", slot));
    // A declared type is only a hint, but a wrong one makes the model invalid.
    const DType dtype = ElementTypeOf(*value, shapes_);
    if (types->Has(dtype) || (dtype == DType::kUndefined && !strict())) return {};
    const std::string_view name = dtype == DType::kUndefined ? "an unknown type" : DTypeName(dtype);
    return Lacks(Obstacle::kType, absl::StrCat("for ", name, slot.empty() ? "" : " at", slot));
  }

  KernelMatch MatchTypes(const KernelRule& rule, const Value* first) const {
    KernelMatch match = MatchType(rule.types ? &*rule.types : nullptr, first, "");
    for (int slot = 0; match.ok() && slot < node_.num_inputs(); ++slot) {
      const TypeSet* types = rule.inputs.Find(slot);
      if (types == nullptr) continue;
      if (rule.inputs.by_slot.contains(slot) || GpuAccess(&rule, node_, slot) == Access::kGpu) {
        match = MatchType(types, node_.input(slot), absl::StrCat(" input ", slot));
      }
    }
    for (int slot = 0; match.ok() && slot < node_.num_outputs(); ++slot) {
      if (const TypeSet* types = rule.outputs.Find(slot)) {
        match = MatchType(types, node_.output(slot), absl::StrCat(" output ", slot));
      }
    }
    return match;
  }

  KernelMatch MatchRank(const Interval& ranks, const Value* first) const {
    if (first == nullptr || (ranks.first == 0 && ranks.last == Interval::kOpen)) return {};
    const std::optional<Shape>& shape = shapes_[*first].shape;
    if (!shape) return strict() ? Lacks(Obstacle::kRank, "for an unknown rank") : KernelMatch();
    if (ranks.Has(static_cast<int>(shape->size()))) return {};
    return Lacks(Obstacle::kRank, absl::StrCat("for rank ", shape->size()));
  }

  KernelMatch MatchSizes(int longest_axis) const {
    if (longest_axis == Interval::kOpen) return {};
    const auto is_longer = [&](const Dim& dim) { return dim.constant() > longest_axis; };
    for (const Value* input : node_.inputs()) {
      if (input == nullptr) continue;
      const std::optional<Shape>& shape = shapes_[*input].shape;
      if (shape && std::ranges::any_of(*shape, is_longer)) {
        return Lacks(Obstacle::kSize, absl::StrCat("for an axis longer than ", longest_axis));
      }
    }
    return {};
  }

  KernelMatch MatchAttribute(const AttributeLimit& limit) const {
    std::vector<Scalar> scalars;
    if (const Attribute* attribute = node_.FindAttribute(limit.name)) {
      scalars = ScalarsOf(attribute->data);
    } else if (limit.absent) {
      scalars = {*limit.absent};
    }
    const auto middle = scalars.begin() + std::ssize(scalars) / 2;
    if (limit.symmetric && !std::equal(scalars.begin(), middle, middle, scalars.end())) {
      return Lacks(Obstacle::kAttribute, Printable(absl::StrCat("with asymmetric ", limit.name)));
    }
    for (const Scalar& scalar : scalars) {
      if (Admits(limit, scalar)) continue;
      const auto text = std::visit([](const auto& held) { return absl::StrCat(held); }, scalar);
      return Lacks(Obstacle::kAttribute, Printable(absl::StrCat("with ", limit.name, "=", text)));
    }
    return {};
  }

  KernelMatch MatchRule(const KernelRule& rule) const {
    const Value* first = node_.input(0) != nullptr ? node_.input(0) : node_.output(0);
    if (KernelMatch match = MatchTypes(rule, first); !match.ok()) return match;
    const Value* ranked = rule.ranks_of ? node_.input(*rule.ranks_of) : first;
    if (KernelMatch match = MatchRank(rule.ranks, ranked); !match.ok()) return match;
    if (KernelMatch match = MatchSizes(rule.longest_axis); !match.ok()) return match;
    for (const AttributeLimit& limit : rule.attributes) {
      if (KernelMatch match = MatchAttribute(limit); !match.ok()) return match;
    }
    for (const int slot : rule.constant_inputs) {
      const Value* input = node_.input(slot);
      if (input == nullptr || (input->is_weight() && !input->is_input())) continue;
      // Another runtime folds what follows from weights before it places the node.
      if (!strict() && shapes_[*input].source == Source::kWeights) continue;
      return Lacks(Obstacle::kNotConstant, absl::StrCat("whose input ", slot, " is no constant"));
    }
    for (const auto slots : {node_.inputs(), node_.outputs()}) {
      for (const Value* value : slots) {
        if (rule.known_sizes && value != nullptr && shapes_[*value].size_depends_on_data()) {
          return Lacks(Obstacle::kDataDependentSize, "for sizes that depend on data");
        }
      }
    }
    return {};
  }

  const TargetTable& target_;
  const Node& node_;
  const Shapes& shapes_;
};

}  // namespace

KernelMatch MatchKernel(const TargetTable& target, const Node& node, const Shapes& shapes,
                        std::optional<int> opset) {
  return Matcher(target, node, shapes).Match(opset);
}

KernelMatch MatchProviderKernel(const TargetTable& target, const OpTable& ops, const Node& node,
                                const Shapes& shapes) {
  return Matcher(target, node, shapes).MatchAsProvider(ops);
}

Access GpuAccess(const KernelRule* rule, const Node& node, int slot) {
  if (node.input(slot) == nullptr || IsShapeOnlySlot(node, slot)) return Access::kShape;
  if (slot == 0 && IsView(node)) return Access::kGpu;
  const bool on_host = rule != nullptr && rule->host_inputs
                           ? std::ranges::count(*rule->host_inputs, slot) > 0
                           : IsHostSlot(node, slot);
  return on_host ? Access::kHost : Access::kGpu;
}

DType ElementTypeOf(const Value& value, const Shapes& shapes) {
  if (shapes[value].dtype != DType::kUndefined) return shapes[value].dtype;
  const Type* type = &value.type;
  while (type->kind != TypeKind::kMap && type->element != nullptr) type = type->element.get();
  return type->dtype;
}

bool IsHostOnly(const Value& value, const Shapes& shapes) {
  const TypeKind kind = KindOf(value, shapes);
  const bool tensor = kind == TypeKind::kTensor || kind == TypeKind::kUnknown || value.is_weight();
  return !tensor || ElementTypeOf(value, shapes) == DType::kString;
}

}  // namespace onnxopt

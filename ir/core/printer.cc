// The IR as text: one line a node. docs/formats.md describes the form.
#include <charconv>
#include <cstring>

#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "ir/core/plan_metadata.h"
#include "ir/support/text.h"
#include "onnxopt/io.h"
#include "onnxopt/status.h"

namespace onnxopt {
namespace {

constexpr int64_t kMaxPrintedElements = 16;

template <typename Range, typename Format>
std::string Join(const Range& items, const Format& format, std::string_view separator = ", ") {
  std::string text;
  std::string_view before;
  for (const auto& item : items)
    absl::StrAppend(&text, std::exchange(before, separator), format(item));
  return text;
}

std::string Quote(std::string_view text) {
  return absl::StrCat("\"", absl::StrReplaceAll(Printable(text), {{"\"", "\\\""}}), "\"");
}

template <typename T>
std::string NumberAt(const Tensor& tensor, int64_t index) {
  T value;
  std::memcpy(&value, tensor.data<char>() + index * sizeof(T), sizeof(T));
  char text[32];
  return {text, std::to_chars(text, std::end(text), value).ptr};
}

// Empty for a type whose elements are not shown.
std::string ElementAt(const Tensor& tensor, int64_t index) {
  switch (tensor.dtype()) {
    case DType::kFloat32:
      return NumberAt<float>(tensor, index);
    case DType::kFloat64:
      return NumberAt<double>(tensor, index);
    case DType::kInt64:
      return NumberAt<int64_t>(tensor, index);
    case DType::kInt32:
      return NumberAt<int32_t>(tensor, index);
    case DType::kInt8:
      return NumberAt<int8_t>(tensor, index);
    case DType::kUint8:
    case DType::kBool:
      return NumberAt<uint8_t>(tensor, index);
    case DType::kString:
      return Quote(tensor.data<std::string>()[index]);
    default:
      return "";
  }
}

std::string Format(const Tensor& tensor) {
  std::string text = FormatTensorType(tensor.dtype(), tensor.dims());
  if (!tensor.has_data()) return text + " absent";
  if (tensor.size() == 0 || tensor.size() > kMaxPrintedElements || ElementAt(tensor, 0).empty()) {
    return text;
  }
  for (int64_t i = 0; i < tensor.size(); ++i) {
    absl::StrAppend(&text, i == 0 ? " {" : ",", ElementAt(tensor, i));
  }
  return text + "}";
}

std::string Format(const SparseTensor& tensor) {
  return absl::StrCat("sparse ", FormatTensorType(tensor.values.dtype(), tensor.dims));
}
std::string Format(std::monostate /*nothing*/) { return "?"; }
std::string Format(int64_t value) { return absl::StrCat(value); }
std::string Format(float value) {
  char digits[32];
  const std::string text(digits, std::to_chars(digits, std::end(digits), value).ptr);
  return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
}
std::string Format(const std::string& text) { return Quote(text); }
std::string Format(const Type& type) { return Printable(type.ToString()); }
std::string Format(const Graph* /*graph*/) { return ""; }  // Graphs follow their node's line.
std::string Format(const Attribute::Reference& reference) {
  return "@" + Printable(reference.name);
}
template <typename T>
std::string Format(const std::vector<T>& items) {
  return absl::StrCat("[", Join(items, [](const T& item) { return Format(item); }, ","), "]");
}

std::string FormatAttributes(absl::Span<const Attribute> attributes) {
  std::vector<std::string> shown;
  for (const Attribute& attribute : attributes) {
    if (std::holds_alternative<Graph*>(attribute.data) ||
        std::holds_alternative<std::vector<Graph*>>(attribute.data)) {
      continue;
    }
    shown.push_back(
        absl::StrCat(Printable(attribute.name), "=",
                     std::visit([](const auto& data) { return Format(data); }, attribute.data)));
  }
  return shown.empty() ? "" : absl::StrCat(" <", absl::StrJoin(shown, ", "), ">");
}

std::string QualifiedName(std::string_view domain, std::string_view name,
                          std::string_view overload) {
  return Printable(
      absl::StrCat(domain, domain.empty() ? "" : ".", name, overload.empty() ? "" : ":", overload));
}

std::string Name(const Value* value) {
  if (value == nullptr) return "_";
  return value->name.empty() ? absl::StrCat("%", value->id()) : Printable(value->name);
}

// The functions behind copies and waits, which are the same in every lowered model.
bool IsBoilerplate(const Function& function) {
  return function.domain == kPlanDomain && function.body.num_nodes() == 1 &&
         function.body.return_node().next()->Is("Identity");
}

class Printer {
 public:
  std::string Print(const Model& model) && {
    absl::StrAppend(&out_, "model ir=", model.ir_version, " opsets=",
                    Join(
                        model.opsets,
                        [](const OpsetImport& opset) {
                          return absl::StrCat(
                              opset.domain.empty() ? "ai.onnx" : Printable(opset.domain), ":",
                              opset.version);
                        },
                        ","),
                    "\n");
    show_plan_ = HasPlan(model);
    if (show_plan_) PrintPlan(model.plan);
    PrintGraph(absl::StrCat("graph ", Printable(model.graph().name)), model.graph(), 0);
    show_plan_ = false;
    for (const std::unique_ptr<Function>& function : model.functions()) {
      if (IsBoilerplate(*function)) continue;
      PrintGraph(absl::StrCat("function ",
                              QualifiedName(function->domain, function->name, function->overload),
                              FormatAttributes(function->attributes)),
                 function->body, 0);
    }
    return std::move(out_);
  }

 private:
  void PrintPlan(const ModelPlan& plan) {
    absl::StrAppend(&out_, "plan ", PlanWord(plan.stage));
    if (!plan.vendor.empty()) absl::StrAppend(&out_, " vendor=", Printable(plan.vendor));
    if (!plan.targets.empty()) {
      absl::StrAppend(&out_, " targets=", Printable(absl::StrJoin(plan.targets, ",")));
    }
    if (plan.gpus > 1) absl::StrAppend(&out_, " gpus=", plan.gpus);
    for (const auto& [name, dims] : plan.input_shapes) {
      absl::StrAppend(&out_, " ", Printable(name), "=[", absl::StrJoin(dims, ","), "]");
    }
    if (std::ranges::any_of(plan.workspace_bytes, [](int64_t bytes) { return bytes != 0; })) {
      absl::StrAppend(&out_, " workspace=", absl::StrJoin(plan.workspace_bytes, ","));
    }
    out_ += plan.reuse ? "\n" : " no-reuse\n";
    for (const auto& [name, dims] : plan.limits) {
      absl::StrAppend(&out_, "limit ", Printable(name), " ", PlanWords(dims), "\n");
    }
    for (const StatePair& pair : plan.state) {
      absl::StrAppend(&out_, "state ", Printable(pair.input), " = ", Printable(pair.output), " ",
                      PlanWord(pair.kind), pair.stored ? " in place\n" : "\n");
    }
  }

  // A value where it is defined, with what its plan adds to `usual`.
  std::string Definition(const Value* value, Side usual) const {
    std::string text = Name(value);
    if (value == nullptr || !show_plan_) return text;
    const ValuePlan& plan = value->plan;
    const int writer = value->producer() != nullptr ? value->producer()->plan.gpu : 0;
    if (plan.gpu != DefaultGpu(*value, writer)) {
      absl::StrAppend(&text, ":gpu:", plan.gpu);
    } else if (plan.side != usual) {
      absl::StrAppend(&text, ":", PlanWord(plan.side));
    }
    if (plan.layout != Layout::kRowMajor) absl::StrAppend(&text, ":", PlanWord(plan.layout));
    if (plan.offset) absl::StrAppend(&text, "@", *plan.offset);
    if (plan.bytes) absl::StrAppend(&text, "+", *plan.bytes);
    if (plan.alias_of != nullptr) absl::StrAppend(&text, "~", Name(plan.alias_of));
    return text;
  }

  static std::string Typed(const Value* value, std::string_view text) {
    if (value == nullptr || value->type.kind == TypeKind::kUnknown) return std::string(text);
    return absl::StrCat(Format(value->type), " ", text);
  }

  std::string Reads(const Node& node) const {
    std::string text;
    for (int slot = 0; slot < node.num_inputs(); ++slot) {
      const Value* value = node.input(slot);
      absl::StrAppend(&text, slot > 0 ? ", " : "",
                      node.is_return() ? Typed(value, Name(value)) : Name(value));
      if (!show_plan_ || slot >= std::ssize(node.plan.reads)) continue;
      if (node.plan.reads[slot] == Access::kGpu && node.plan.GpuOf(slot) != node.plan.gpu) {
        absl::StrAppend(&text, ":gpu:", node.plan.GpuOf(slot));
      } else if (node.plan.reads[slot] != DefaultAccess(node, slot)) {
        absl::StrAppend(&text, ":", PlanWord(node.plan.reads[slot]));
      }
    }
    return text;
  }

  std::string Placement(const NodePlan& plan) const {
    if (!show_plan_) return "";
    std::string text = plan.target.empty() ? "" : absl::StrCat(" on ", Printable(plan.target));
    if (plan.side != DefaultSide(plan.target)) absl::StrAppend(&text, ":", PlanWord(plan.side));
    if (plan.gpu != 0) absl::StrAppend(&text, " gpu=", plan.gpu);
    if (plan.stream) {
      absl::StrAppend(
          &text, " stream=", *plan.stream == kHostStream ? "host" : absl::StrCat(*plan.stream));
    }
    if (!plan.waits.empty()) {
      absl::StrAppend(
          &text,
          " waits=", Join(plan.waits, [](const Node* node) { return Printable(node->name); }, ","));
    }
    if (plan.side == Side::kHost && !plan.reason.empty()) {
      absl::StrAppend(&text, "  // ", Printable(plan.reason));
    }
    return text;
  }

  void PrintGraph(std::string_view title, const Graph& graph, int depth) {
    const std::string margin(2 * static_cast<size_t>(depth), ' ');
    const std::string inputs = Join(graph.inputs(), [&](const Value* input) {
      return Typed(input, Definition(input, Side::kHost));
    });
    absl::StrAppend(&out_, margin, title, " (", inputs, ") {\n");
    for (const Value* weight : graph.initializers()) {
      absl::StrAppend(&out_, margin, weight->is_input() ? "  default " : "  weight ",
                      Definition(weight, weight->plan.side), " = ",
                      weight->initializer() != nullptr ? Format(*weight->initializer())
                                                       : Format(*weight->sparse_initializer()),
                      "\n");
    }
    for (const Node& node : graph.nodes()) {
      absl::StrAppend(&out_, margin, "  ");
      if (!node.name.empty()) absl::StrAppend(&out_, "[", Printable(node.name), "] ");
      const std::string outputs = Join(node.outputs(), [&](const Value* output) {
        return Definition(output, DefaultOutputSide(node));
      });
      absl::StrAppend(&out_, outputs, " = ", QualifiedName(node.domain, node.op, node.overload),
                      "(", Reads(node), ")", FormatAttributes(node.attributes()),
                      Placement(node.plan), "\n");
      for (const Attribute& attribute : node.attributes()) PrintSubgraphs(attribute, depth + 2);
    }
    absl::StrAppend(&out_, margin, "  return ", Reads(graph.return_node()), "\n", margin, "}\n");
  }

  void PrintSubgraphs(const Attribute& attribute, int depth) {
    if (const auto* graph = std::get_if<Graph*>(&attribute.data)) {
      PrintGraph(Printable(attribute.name), **graph, depth);
    } else if (const auto* graphs = std::get_if<std::vector<Graph*>>(&attribute.data)) {
      for (const Graph* each : *graphs) PrintGraph(Printable(attribute.name), *each, depth);
    }
  }

  std::string out_;
  bool show_plan_ = false;
};

}  // namespace

std::string PrintModel(const Model& model) { return Printer().Print(model); }

}  // namespace onnxopt

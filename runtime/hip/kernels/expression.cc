#include "runtime/hip/kernels/expression.h"

#include <bit>
#include <set>

#include "absl/strings/str_replace.h"
#include "ir/ops/elementwise.h"
#include "onnxopt/elements.h"
#include "passes/fusion/fused.h"
#include "runtime/hip/kernels/nest.h"

namespace onnxopt::hip {
namespace {

// In a formula, $0, $1... are the operands, $a and $b the two attributes, and $T the type in which
// the result is computed.
struct Formula {
  struct Parameter {
    const char* name = "";
    float fallback = 0;
  };

  const char* text = "";
  Parameter a = {};
  Parameter b = {};
};

// An empty formula depends on the node: see Generator::FormulaOf.
const std::map<std::string_view, Formula>& Formulas() {
  static const std::map<std::string_view, Formula> kFormulas = {
      {"Abs", {"Magnitude($0)"}},
      {"Acos", {"acos($0)"}},
      {"Acosh", {"acosh($0)"}},
      {"Add", {"Sum()($0, $1)"}},
      {"And", {"$0 && $1"}},
      {"Asin", {"asin($0)"}},
      {"Asinh", {"asinh($0)"}},
      {"Atan", {"atan($0)"}},
      {"Atanh", {"atanh($0)"}},
      {"BatchNormalization", {"($0 - $3) * ($1 * rsqrt($T($4) + $a)) + $2", {"epsilon", 1e-5F}}},
      {"BitShift", {}},
      {"BitwiseAnd", {"$0 & $1"}},
      {"BitwiseNot", {"~$0"}},
      {"BitwiseOr", {"$0 | $1"}},
      {"BitwiseXor", {"$0 ^ $1"}},
      {"Cast", {}},
      {"CastLike", {}},
      {"Ceil", {"ceil($0)"}},
      {"Celu", {"$0 > 0 ? $0 : $a * expm1($0 / $a)", {"alpha", 1}}},
      {"Clip", {}},
      {"Cos", {"cos($0)"}},
      {"Cosh", {"cosh($0)"}},
      {"Div", {"Divide($0, $1, fault)"}},
      {"Elu", {"$0 < 0 ? $a * expm1($0) : $0", {"alpha", 1}}},
      {"Equal", {"$0 == $1"}},
      {"Erf", {"erf($0)"}},
      {"Exp", {"exp($0)"}},
      {"Floor", {"floor($0)"}},
      {"Gelu", {}},
      {"Greater", {"$0 > $1"}},
      {"GreaterOrEqual", {"$0 >= $1"}},
      {"HardSigmoid", {"Clamp<$T>($a * $0 + $b, 0, 1)", {"alpha", 0.2F}, {"beta", 0.5F}}},
      {"HardSwish", {"$0 * Clamp<$T>($0 * $T(1.0 / 6) + $T(0.5), 0, 1)"}},
      {"IsInf", {}},
      {"IsNaN", {"$0 != $0"}},
      {"LeakyRelu", {"$0 < 0 ? $a * $0 : $0", {"alpha", 0.01F}}},
      {"Less", {"$0 < $1"}},
      {"LessOrEqual", {"$0 <= $1"}},
      {"Log", {"log($0)"}},
      {"Max", {}},
      {"Mean", {}},
      {"Min", {}},
      {"Mish", {"$0 * tanh(Softplus($0))"}},
      {"Mod", {}},
      {"Mul", {"Product()($0, $1)"}},
      {"Neg", {"-Wrapping($0)"}},
      {"Not", {"!$0"}},
      {"Or", {"$0 || $1"}},
      {"PRelu", {"$0 < 0 ? Product()($0, $1) : $0"}},
      {"Pow", {}},
      {"Reciprocal", {"1 / $0"}},
      {"Relu", {"$0 < 0 ? 0 : $0"}},
      {"Round", {"rint($0)"}},
      {"Selu",
       {"$b * ($0 > 0 ? $0 : $a * expm1($0))", {"alpha", 1.67326319F}, {"gamma", 1.05070102F}}},
      {"Shrink", {"$0 < -$a ? $0 + $b : $0 > $a ? $0 - $b : 0", {"lambd", 0.5F}, {"bias", 0}}},
      {"Sigmoid", {"Sigmoid($0)"}},
      {"Sign", {"$0 > 0 ? 1 : $0 < 0 ? -1 : $0"}},
      {"Sin", {"sin($0)"}},
      {"Sinh", {"sinh($0)"}},
      {"Softplus", {"Softplus($0)"}},
      {"Softsign", {"$0 / (1 + Magnitude($0))"}},
      {"Sqrt", {"sqrt($0)"}},
      {"Sub", {"Wrapping($0) - Wrapping($1)"}},
      {"Sum", {}},
      {"Swish", {"$0 * Sigmoid($a * $0)", {"alpha", 1}}},
      {"Tan", {"tan($0)"}},
      {"Tanh", {"tanh($0)"}},
      {"ThresholdedRelu", {"$0 > $a ? $0 : 0", {"alpha", 1}}},
      {"Where", {"$0 ? $1 : $2"}},
      {"Xor", {"$0 != $1"}},
  };
  return kFormulas;
}

// By its bits, so that it is exact and may be infinite.
std::string Literal(float value) {
  return absl::StrCat("BitCast<float>(", std::bit_cast<uint32_t>(value), "u)");
}

std::string Literal(double value) {
  return absl::StrCat("BitCast<double>(", std::bit_cast<uint64_t>(value), "ull)");
}

class Generator {
 public:
  explicit Generator(const KernelRequest& request) : request_(request) {}

  absl::StatusOr<Expression> Run() {
    const Node& node = request_.node;
    const Value* result = node.output();
    if (FusedKindOf(node)) {
      const Graph& body = call_.emplace(node).body();
      for (const Node& inner : body.nodes()) RETURN_IF_ERROR(Emit(inner));
      result = body.outputs().size() == 1 ? body.outputs()[0] : nullptr;
    } else {
      RETURN_IF_ERROR(Emit(node));
    }
    if (!terms_.contains(result)) return Unsupported("the node must compute exactly one result");
    ASSIGN_OR_RETURN(const std::string type, DeviceType(request_.output_type()));
    FitVectorTo(request_.output_type());
    expression_.code = absl::StrCat(
        R"(struct Expression {
template <int N>
static ONNXOPT_DEVICE void Apply(const ElementwiseOperand* in, const Index* at, void* out, Index o,
                                 const Fault& fault) {
)",
        loads_, "Vec<", type, ", N> y;\n#pragma unroll\nfor (int i = 0; i < N; ++i) {\n",
        statements_, "y.at[i] = Narrow<", type, ">(", terms_[result].text,
        ");\n}\nStoreVec(static_cast<", type, "*>(out) + o, y);\n}\n};");
    return std::move(expression_);
  }

 private:
  struct Term {
    std::string text;
    DType dtype = DType::kUndefined;
  };

  void FitVectorTo(DType dtype) {
    expression_.vector_length = std::min(expression_.vector_length, VectorLength(dtype));
  }

  absl::StatusOr<Term> Load(Expression::Operand operand) {
    const DType dtype = request_.input_type(operand.slot);
    ASSIGN_OR_RETURN(const std::string type, DeviceType(dtype));
    const size_t k = expression_.operands.size();
    expression_.operands.push_back(operand);
    FitVectorTo(dtype);
    absl::StrAppend(&loads_, "const auto x", k, " = Fetch<", type, ", N>(in[", k, "], at[", k,
                    "]);\n");
    return Term{absl::StrCat("Widen(x", k, ".at[i])"), dtype};
  }

  absl::StatusOr<Term> Input(const Node& node, int slot) {
    const Value* value = node.input(slot);
    if (node.Is("BatchNormalization")) return Load({.slot = slot, .per_channel = slot > 0});
    if (const auto known = terms_.find(value); known != terms_.end()) return known->second;
    const int outer = call_ ? call_->InputSlot(value) : slot;
    if (value == nullptr || outer < 0) return Invalid(node.op, " lacks its input ", slot);
    ASSIGN_OR_RETURN(Term term, Load({.slot = outer}));
    return terms_[value] = std::move(term);
  }

  // The value of a constant operand with one element.
  std::optional<double> Constant(const Value* value) const {
    if (value != nullptr && call_) value = call_->Operand(*value);
    const Tensor* tensor = value != nullptr ? value->constant() : nullptr;
    if (tensor == nullptr || tensor->size() != 1 || !IsNumeric(tensor->dtype()))
      return std::nullopt;
    return LoadDouble(tensor->dtype(), tensor->data(), 0);
  }

  static std::string ClipFormula(const Node& node, DType dtype) {
    const ClipBounds bounds = ReadClip(node);
    const auto bound = [&](const ClipBound& given, double sign) -> std::string {
      if (given.slot) return absl::StrCat("$", *given.slot);
      if (given.value) return Literal(*given.value);
      if (IsFloat(dtype)) return Literal(sign * ClipLimit(node, dtype));
      return sign < 0 ? "Lowest<$T>()" : "Highest<$T>()";
    };
    return absl::StrCat("Minimum()(Maximum()($0, $T(", bound(bounds.low, -1), ")), $T(",
                        bound(bounds.high, 1), "))");
  }

  static std::string VariadicFormula(const Node& node) {
    const char* function = node.Is("Max") ? "Maximum" : node.Is("Min") ? "Minimum" : "Sum";
    std::string text = "$0";
    for (int slot = 1; slot < node.num_inputs(); ++slot) {
      text = absl::StrCat(function, "()(", text, ", $", slot, ")");
    }
    return node.Is("Mean") ? absl::StrCat(text, " / ", node.num_inputs()) : text;
  }

  std::string FormulaOf(const Node& node, DType dtype, const std::string& type) const {
    if (node.Is("Cast") || node.Is("CastLike")) return absl::StrCat("Convert<", type, ">($0)");
    if (node.Is("Clip")) return ClipFormula(node, dtype);
    if (node.Is("Mod"))
      return node.GetInt("fmod", 0) != 0 ? "Remainder($0, $1, fault)" : "Modulo($0, $1, fault)";
    if (node.Is("BitShift")) {
      return absl::StrCat("$1 >= 8 * sizeof($T) ? 0 : Wrapping($0)",
                          node.GetString("direction", "") == "LEFT" ? " << " : " >> ", "$1");
    }
    if (node.Is("Gelu")) {
      return node.GetString("approximate", "none") == "tanh"
                 ? "$0 * Sigmoid($T(1.5957691216057308) * ($0 + $T(0.044715) * $0 * $0 * $0))"
                 : "$T(0.5) * $0 * (1 + erf($0 * $T(0.7071067811865476)))";
    }
    if (node.Is("IsInf")) {
      return absl::StrCat("(", node.GetInt("detect_positive", 1), " && $0 == Infinity()) || (",
                          node.GetInt("detect_negative", 1), " && $0 == -Infinity())");
    }
    if (node.Is("Pow")) {
      const std::optional<double> exponent = Constant(node.input(1));
      if (exponent == 2) return "Product()($0, $0)";
      return exponent == 3 ? "Product()(Product()($0, $0), $0)" : "Power($0, $1)";
    }
    return VariadicFormula(node);
  }

  absl::StatusOr<DType> ResultType(const Node& node) {
    static const std::set<std::string_view> kTests = {"Equal", "Greater", "GreaterOrEqual", "IsInf",
                                                      "IsNaN", "Less",    "LessOrEqual"};
    if (!call_) return request_.output_type();
    if (kTests.contains(node.op)) return DType::kBool;
    if (node.Is("Cast")) return static_cast<DType>(node.GetInt("to", 0));
    ASSIGN_OR_RETURN(const Term term, Input(node, node.Is("Where") ? 1 : 0));
    return term.dtype;
  }

  absl::Status Emit(const Node& node) {
    if (call_ && node.Is("Transpose") && call_->InputSlot(node.input(0)) >= 0) {
      ASSIGN_OR_RETURN(terms_[node.output()],
                       Load({.slot = call_->InputSlot(node.input(0)), .transpose = &node}));
      return absl::OkStatus();
    }
    const auto entry = Formulas().find(node.op);
    if (entry == Formulas().end() || (call_ && !IsFusableElementwise(node))) {
      return Unsupported(node.op, " cannot be part of an elementwise kernel");
    }
    const Formula& formula = entry->second;
    ASSIGN_OR_RETURN(const DType dtype, ResultType(node));
    ASSIGN_OR_RETURN(const std::string type, DeviceType(dtype));
    const std::string text = *formula.text != 0 ? formula.text : FormulaOf(node, dtype, type);
    const std::string wide = absl::StrCat("Wide<", type, ">");
    std::vector<std::pair<std::string, std::string>> parts = {
        {"$T", wide},
        {"$a", Literal(node.GetFloat(formula.a.name, formula.a.fallback))},
        {"$b", Literal(node.GetFloat(formula.b.name, formula.b.fallback))}};
    for (int slot = 0; slot < node.num_inputs(); ++slot) {
      std::string mark = absl::StrCat("$", slot);
      if (text.find(mark) == std::string::npos) continue;
      ASSIGN_OR_RETURN(Term term, Input(node, slot));
      parts.emplace_back(std::move(mark), std::move(term.text));
    }
    const std::string name = absl::StrCat("t", temporaries_++);
    absl::StrAppend(&statements_, "const auto ", name, " = ", wide, "(",
                    absl::StrReplaceAll(text, parts), ");\n");
    terms_[node.output()] = {name, dtype};
    return absl::OkStatus();
  }

  const KernelRequest& request_;
  std::optional<FusedCall> call_;
  std::map<const Value*, Term> terms_;
  std::string loads_;
  std::string statements_;
  int temporaries_ = 0;
  Expression expression_;
};

}  // namespace

absl::StatusOr<Expression> GenerateExpression(const KernelRequest& request) {
  return Generator(request).Run();
}

std::vector<std::string> ExpressionOperators() {
  std::vector<std::string> names;
  for (const auto& [name, formula] : Formulas()) names.emplace_back(name);
  return names;
}

}  // namespace onnxopt::hip

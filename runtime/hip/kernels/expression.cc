#include "runtime/hip/kernels/expression.h"

#include <bit>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "passes/fusion/fused.h"
#include "runtime/hip/kernels/nest.h"

namespace onnxopt::hip {
namespace {

// By its bits, so that it is exact and may be infinite.
std::string Literal(float value) {
  return absl::StrCat("BitCast<float>(", std::bit_cast<uint32_t>(value), "u)");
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

  // Its type, and its value if that is one constant number. Shapes are the run's to check.
  Fact Sketch(const Value& value) const {
    const Value* outer = call_ ? call_->Operand(value) : &value;
    if (outer == nullptr) {
      const auto term = terms_.find(&value);
      return {TypeKind::kTensor, term != terms_.end() ? term->second.dtype : DType::kUndefined};
    }
    const Tensor* constant = outer->constant();
    if (constant != nullptr && constant->size() == 1) return FactOf(*constant);
    return {TypeKind::kTensor, request_.TypeOf(outer)};
  }

  // What `$name` stands for in the expression of `node`, whose result has the device type `type`.
  absl::StatusOr<std::string> Resolve(const Node& node, std::string_view name,
                                      const std::string& type) {
    if (name == "T") return absl::StrCat("Wide<", type, ">");
    if (name == "R") return type;
    if (int slot = 0; absl::SimpleAtoi(name, &slot)) {
      ASSIGN_OR_RETURN(const Term term, Input(node, slot));
      return term.text;
    }
    const Attribute::Data data = AttributeOrDefault(node, name);
    if (const auto* real = std::get_if<float>(&data)) return Literal(*real);
    if (const auto* integer = std::get_if<int64_t>(&data)) return absl::StrCat("(", *integer, ")");
    return Invalid("the expression of ", node.op, " has $", name,
                   ", which is no numeric attribute");
  }

  absl::Status Emit(const Node& node) {
    if (call_ && node.Is("Transpose") && call_->InputSlot(node.input(0)) >= 0) {
      ASSIGN_OR_RETURN(terms_[node.output()],
                       Load({.slot = call_->InputSlot(node.input(0)), .transpose = &node}));
      return absl::OkStatus();
    }
    const OpDef* def = FindOp(node);
    if (def == nullptr || !def->expression || (call_ && !IsFusableElementwise(node))) {
      return Unsupported(node.op, " cannot be part of an elementwise kernel");
    }
    std::vector<Fact> facts(node.num_inputs());
    std::vector<const Fact*> inputs(facts.size());
    for (int slot = 0; slot < node.num_inputs(); ++slot) {
      if (node.input(slot) != nullptr) inputs[slot] = &(facts[slot] = Sketch(*node.input(slot)));
    }
    DType dtype = request_.output_type();
    if (call_) {
      ASSIGN_OR_RETURN(const std::vector<Fact> results, InferOutputs(node, inputs));
      dtype = results[0].dtype;
    }
    ASSIGN_OR_RETURN(const std::string type, DeviceType(dtype));
    const std::string formula = def->expression.For({node, inputs, node.num_outputs()});
    std::string text;
    for (size_t at = 0; at < formula.size();) {
      if (formula[at++] != '$') {
        text += formula[at - 1];
        continue;
      }
      const size_t start = at;
      while (at < formula.size() && (absl::ascii_isalnum(formula[at]) || formula[at] == '_')) ++at;
      ASSIGN_OR_RETURN(const std::string part,
                       Resolve(node, formula.substr(start, at - start), type));
      text += part;
    }
    const std::string name = absl::StrCat("t", temporaries_++);
    absl::StrAppend(&statements_, "const auto ", name, " = ", "Wide<", type, ">(", text, ");\n");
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

}  // namespace onnxopt::hip

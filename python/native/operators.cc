// Operators whose shape rule, expansion or kernel is in Python.
#include <atomic>

#include "python/native/data.h"
#include "python/native/edits.h"
#include "python/native/extensions.h"
#include "python/native/facts.h"

namespace onnxopt::python {
namespace {

// Those that the node states. Python's own defaults stand for the rest.
nb::dict KeywordsOf(const Node& node) {
  const std::vector<Attribute> copies(node.attributes().begin(), node.attributes().end());
  nb::dict keywords;
  for (const Attribute& each : copies) keywords[nb::cast(each.name)] = ToPython(each.data);
  return keywords;
}

// `infer` returns a fact for each output, or says why the operands do not fit.
absl::Status InferInPython(const Held& infer, Site& site) {
  // They count down, and so differ from the ids of models.
  static std::atomic<uint64_t> origins = 0;
  const uint64_t origin = --origins;
  return WithGil([&] {
    constexpr int64_t kMostElements = 1024;
    std::vector<std::optional<FactHandle>> inputs(site.size());
    for (int slot = 0; slot < site.size(); ++slot) {
      if (!site.has(slot)) continue;
      // Python may keep the fact, and in a run its elements lie in memory that is used again.
      std::optional<Tensor>& constant = inputs[slot].emplace(site[slot], origin).fact.constant;
      const bool is_few = constant && constant->has_data() && constant->size() <= kMostElements;
      constant = is_few ? std::optional(Take(constant->Clone())) : std::nullopt;
    }
    const nb::object answer = (*infer)(inputs, KeywordsOf(site.node()));
    if (std::string why; nb::try_cast(answer, why)) Check(Invalid(why));
    const auto results = nb::cast<std::vector<FactHandle>>(answer);
    for (int slot = 0; slot < site.num_outputs(); ++slot) {
      if (site.output(slot) == nullptr) continue;
      if (slot >= std::ssize(results)) Check(Invalid("its shape rule gives no output ", slot));
      const auto& [fact, from] = results[slot];
      if (from != 0 && from != origin)
        Check(Invalid("its shape rule gives a size of another call"));
      Check(site.Set(slot, fact.dtype, fact.shape));
    }
  });
}

Value* ExpandInPython(const Held& expand, std::optional<int> opset, Expansion& expansion) {
  if (opset) expansion.UseOpset(*opset);
  Model& body = expansion.model();
  PassContext context;
  Rewriter rewriter(body, context);
  Value* first = nullptr;
  const absl::Status status = WithGil([&] {
    const Loan loan(body, rewriter.shapes(), &rewriter, Loan::Terms::kBuild);
    std::vector<Operand> inputs;
    for (const Value* input : expansion.inputs()) inputs.push_back(HandleOf(loan.handle(), input));
    const nb::object answer =
        (*expand)(HandleOf(loan.handle(), body.graph()), inputs, KeywordsOf(expansion.node()));
    if (std::string why; nb::try_cast(answer, why)) Check(Unsupported(why));
    const auto results = nb::cast<std::vector<Operand>>(answer);
    for (size_t slot = 0; slot < results.size(); ++slot) {
      if (!results[slot]) continue;
      if (results[slot]->model.id != body.id()) Check(Invalid("it returns another model's value"));
      expansion.SetResult(static_cast<int>(slot), &Find(*results[slot]));
    }
    if (!results.empty() && results[0]) first = &Find(*results[0]);
  });
  if (!status.ok()) expansion.Fail(status);
  return first;
}

// It works on copies, since Python may keep an array for longer than the plan keeps its bytes.
class PythonKernel final : public Kernel {
 public:
  explicit PythonKernel(Held compute) : compute_(std::move(compute)) {}

  absl::Status Run(KernelContext& context) const override {
    const Node& node = context.node();
    std::vector<Tensor> results;
    RETURN_IF_ERROR(WithGil([&] {
      nb::list inputs;
      for (int slot = 0; slot < node.num_inputs(); ++slot) {
        if (context.has_input(slot) && !context.datum(slot).is_tensor()) {
          Check(Unsupported("a kernel in Python takes only tensors"));
        }
        inputs.append(context.has_input(slot) ? ArrayOf(Take(context.input(slot).Clone()), true)
                                              : nb::none());
      }
      for (const nb::handle result : (*compute_)(inputs, KeywordsOf(node))) {
        results.push_back(Take(ViewOf(result).Clone()));
      }
    }));
    for (int slot = 0; slot < node.num_outputs(); ++slot) {
      if (!context.has_output(slot)) continue;
      if (slot >= std::ssize(results)) return Invalid("its kernel gives no output ", slot);
      RETURN_IF_ERROR(CheckResult(context, slot, results[slot]));
      RETURN_IF_ERROR(context.SetOutput(slot, std::move(results[slot])));
    }
    return absl::OkStatus();
  }

 private:
  // The kernels that read it trust the type that inference gave it.
  static absl::Status CheckResult(KernelContext& context, int slot, const Tensor& result) {
    const Node& node = context.node();
    std::vector<const Datum*> inputs;
    for (int input = 0; input < node.num_inputs(); ++input) {
      inputs.push_back(context.has_input(input) ? &context.datum(input) : nullptr);
    }
    ASSIGN_OR_RETURN(const std::vector<Fact> facts, InferOutputs(node, inputs));
    const Fact expected =
        facts[slot].dtype != DType::kUndefined ? facts[slot] : FactOf(node.output(slot)->type);
    if (!Conflict(expected, FactOf(result))) return absl::OkStatus();
    return Invalid("its kernel gives a ", FormatTensorType(result.dtype(), result.dims()),
                   " for output ", slot, ", which must be ", expected.ToString());
  }

  Held compute_;
};

void AddOperator(Registrar& self, const std::string& name, int required,
                 const std::map<std::string, nb::object>& attributes, bool elementwise,
                 bool commutative, bool random, double flops,
                 const std::optional<std::string>& expression, std::optional<int> opset,
                 nb::object infer, nb::object expand) {
  OpDef def = {.name = name, .inputs = {.required = required}, .cost = {.flops = flops}};
  for (const auto& [key, fallback] : attributes) {
    def.attributes.push_back({key, fallback.is_none() ? Attribute::Data() : AttributeOf(fallback)});
  }
  if (elementwise) def.traits |= kElementwise;
  if (commutative) def.traits |= kCommutative;
  if (random) def.traits |= kRandom;
  if (expression) def.expression = expression->c_str();
  if (!expand.is_none()) {
    def.expand = std::bind_front(ExpandInPython, Hold(std::move(expand)), opset);
    if (!elementwise) def.infer = ByExpansion;
  }
  if (!infer.is_none()) def.infer = std::bind_front(InferInPython, Hold(std::move(infer)));
  self.extensions.ops.Add(std::move(def));
}

void AddKernel(Registrar& self, const std::string& name, nb::object compute) {
  const auto [domain, op] = SplitOpName(name);
  std::vector<CustomKernel>& kernels = self.extensions.kernels;
  const auto create = [held = Hold(std::move(compute))](const Node& /*node*/) {
    return std::make_unique<PythonKernel>(held);
  };
  // The first that matches is used.
  kernels.insert(kernels.begin(), {std::string(domain), std::string(op), Side::kHost, create});
}

}  // namespace

void BindOperators(nb::class_<Registrar>& registrar) {
  registrar
      .def("add_operator", AddOperator, "name"_a, "required"_a, "attributes"_a, "elementwise"_a,
           "commutative"_a, "random"_a, "flops"_a, "expression"_a.none(), "opset"_a.none(),
           "infer"_a.none(), "expand"_a.none())
      .def("add_kernel", AddKernel);
}

}  // namespace onnxopt::python

#include "onnxopt/operands.h"

#include "onnxopt/elements.h"
#include "onnxopt/status.h"

namespace onnxopt {
namespace {

// No rank is this high, so a longer list of unknowns is not worth spelling out.
constexpr int64_t kMaxUnknownList = 64;

const Tensor* Readable(const Fact& fact) {
  const bool readable = fact.constant && fact.constant->has_data() && IsNumeric(fact.dtype);
  return readable ? &*fact.constant : nullptr;
}

}  // namespace

Operands::Operands(const KernelContext& context)
    : node_(context.node()), num_outputs_(node_.num_outputs()) {
  owned_.reserve(node_.num_inputs());
  for (int slot = 0; slot < node_.num_inputs(); ++slot) {
    facts_.push_back(context.has_input(slot) ? &owned_.emplace_back(FactOf(context.datum(slot)))
                                             : nullptr);
  }
}

Operands::Operands(const Node& node, const Shapes& shapes)
    : node_(node), num_outputs_(node.num_outputs()) {
  for (const Value* input : node.inputs()) {
    facts_.push_back(input != nullptr ? &shapes[*input] : nullptr);
  }
}

Operands::Operands(const Node& node, absl::Span<const Tensor* const> inputs)
    : node_(node), num_outputs_(node.num_outputs()) {
  owned_.reserve(inputs.size());
  for (const Tensor* input : inputs) {
    facts_.push_back(input != nullptr ? &owned_.emplace_back(FactOf(*input)) : nullptr);
  }
}

Operands::Operands(const Node& node, absl::Span<const Fact* const> inputs, int num_outputs)
    : node_(node), num_outputs_(num_outputs), facts_(inputs.begin(), inputs.end()) {}

const Fact& Operands::operator[](int slot) const {
  static const Fact* const kNothing = new Fact;
  return has(slot) ? *facts_[slot] : *kNothing;
}

absl::StatusOr<Dims> Operands::dims(int slot) const {
  if (std::optional<Dims> known = (*this)[slot].dims()) return *std::move(known);
  return Invalid("the shape of input ", slot, " is not known");
}

absl::StatusOr<int64_t> Operands::Int(int slot) const {
  ASSIGN_OR_RETURN(const Dim scalar, Scalar(slot));
  if (const std::optional<int64_t> value = scalar.constant()) return *value;
  return Invalid("the value of input ", slot, " is not known");
}

absl::StatusOr<double> Operands::Real(int slot) const {
  const std::optional<std::vector<double>> values = Reals(slot);
  if (!values) return Invalid("the value of input ", slot, " is not known");
  if (values->size() != 1) return Invalid("input ", slot, " must have one element");
  return values->front();
}

IntList Operands::Ints(int slot, std::string_view attribute) const {
  if (!has(slot)) {
    const auto* values = node_.Get<std::vector<int64_t>>(attribute);
    return values != nullptr ? IntList{true, ToShape(*values)} : IntList{};
  }
  const Fact& fact = *facts_[slot];
  if (fact.elements && !IsFloat(fact.dtype)) return {true, fact.elements};
  Shape values;
  if (const Tensor* tensor = Readable(fact)) {
    values.reserve(tensor->size());
    for (int64_t i = 0; i < tensor->size(); ++i) {
      values.emplace_back(LoadInt64(fact.dtype, tensor->data(), i));
    }
    return {true, std::move(values)};
  }
  const std::optional<int64_t> count = fact.shape ? Product(*fact.shape).constant() : std::nullopt;
  if (!count || *count > kMaxUnknownList) return {true, std::nullopt};
  for (int64_t i = 0; i < *count; ++i) {
    const bool data = !fact.elements || (*fact.elements)[i].depends_on_data();
    values.push_back(Dim::Unknown(data, Dim::kNoLower));
  }
  return {true, std::move(values)};
}

absl::StatusOr<Dim> Operands::Scalar(int slot) const {
  if (!has(slot)) return Invalid("input ", slot, " is missing");
  const Fact& fact = *facts_[slot];
  if (fact.shape && Differ(Product(*fact.shape), 1)) {
    return Invalid("input ", slot, " must have one element, but is ", fact.ToString());
  }
  const IntList list = Ints(slot);
  return list.values ? list.values->front() : Dim::Unknown(true, Dim::kNoLower);
}

std::optional<std::vector<double>> Operands::Reals(int slot) const {
  const Tensor* tensor = Readable((*this)[slot]);
  if (tensor == nullptr) return std::nullopt;
  absl::StatusOr<std::vector<double>> values = ReadDoubles(*tensor);
  return values.ok() ? std::optional(*std::move(values)) : std::nullopt;
}

absl::StatusOr<Dims> RequireConstants(absl::Span<const Dim> values, std::string_view what) {
  if (std::optional<Dims> dims = ToDims(values)) return *std::move(dims);
  return Invalid(what, " must be known, but are ", FormatShape(values));
}

}  // namespace onnxopt

// Matching by backtracking. Each form is given what remains to be matched as a continuation, so a
// later failure makes it try its other choices.
#include "onnxopt/pattern.h"

#include <algorithm>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "ir/support/text.h"
#include "onnxopt/elements.h"
#include "onnxopt/op.h"
#include "onnxopt/weights.h"

namespace onnxopt {

struct Pattern::Form {
  enum class Kind : uint8_t {
    kAny,
    kCapture,
    kOp,
    kAnyOf,
    kOptional,
    kRest,
    kIf,
    kAs,
    kOutput,
    kWith
  };

  Kind kind = Kind::kAny;
  std::vector<Pattern> parts = {};  // Operands, choices, or what is qualified and then its capture.
  std::vector<std::pair<std::string, std::string>> operators = {};  // None stands for any.
  std::string what = {};
  Condition holds = nullptr;
  std::function<bool(const Node&)> writer_holds = nullptr;
  bool asked_first = false;  // The condition needs no capture.

  // Every rule asks this of every node, and the first letter spares most calls of memcmp.
  bool Names(const Node& node) const {
    return operators.empty() || std::ranges::any_of(operators, [&](const auto& name) {
             return node.op[0] == name.second[0] && node.op == name.second &&
                    node.domain == name.first;
           });
  }
};

namespace {

using Form = Pattern::Form;
using Next = absl::FunctionRef<bool()>;

Pattern Make(Form form) { return Pattern(std::make_shared<const Form>(std::move(form))); }

std::string Quoted(const Value& value) { return absl::StrCat("'", Printable(value.name), "'"); }

}  // namespace

// One step of a Match.
class Attempt {
 public:
  Attempt(Match& match, std::string* why_not)
      : match_(match), first_binding_(match.bindings_.size()), why_not_(why_not) {}

  // `writer` is that of `value`, or the root, whose first output may be omitted.
  bool Try(const Form& form, Value* value, Node* writer, Next next) {
    switch (form.kind) {
      case Form::Kind::kOptional:
        return value == nullptr ? next() : Try(form.parts[0].form(), value, writer, next);
      case Form::Kind::kRest:
        return next();
      case Form::Kind::kAnyOf:
        return std::ranges::any_of(form.parts, [&](const Pattern& choice) {
          return Try(choice.form(), value, writer, next);
        });
      case Form::Kind::kWith:
        return Try(form.parts[0].form(), value, writer, [&] {
          const Node* node = value != nullptr ? value->producer() : writer;
          if (node != nullptr && form.writer_holds(*node)) return next();
          const auto why = [&] {
            return (node ? node->Describe() : "a value") + " has no " + form.what;
          };
          return Fail(why, 1);
        });
      case Form::Kind::kOp:
        if (value != nullptr || writer != nullptr) return TryOp(form, value, writer, next);
        break;
      default:
        if (value != nullptr) return TryValue(form, *value, writer, next);
    }
    return Fail([] { return "a slot is omitted"; });
  }

  bool Try(const Pattern& pattern, Value* value, Next next) {
    const bool is_first = value != nullptr && value->output_index() == 0;
    return Try(pattern.form(), value, is_first ? value->producer() : nullptr, next);
  }

  bool Bind(const Form& capture, Value& value, Next next) {
    auto& bindings = match_.bindings_;
    for (const auto& [bound, earlier] : absl::MakeSpan(bindings).subspan(first_binding_)) {
      if (bound != &capture) continue;
      if (earlier == &value) return next();
      return Fail([&] { return absl::StrCat(Quoted(value), " is not ", Quoted(*earlier)); }, 1);
    }
    bindings.emplace_back(&capture, &value);
    if (next()) return true;
    bindings.pop_back();
    return false;
  }

 private:
  bool TryValue(const Form& form, Value& value, Node* writer, Next next) {
    if (form.kind == Form::Kind::kAny) return next();
    if (form.kind == Form::Kind::kCapture) return Bind(form, value, next);
    if (form.kind == Form::Kind::kOutput) writer = value.producer();
    const auto holds = [&] {
      return form.holds(value, match_) ||
             Fail([&] { return absl::StrCat(Quoted(value), " is not ", form.what); }, 1);
    };
    // An explanation is clearer if the operator is compared first.
    const bool early = form.asked_first && why_not_ == nullptr;
    return (!early || holds()) && Try(form.parts[0].form(), &value, writer, [&] {
             if (form.kind == Form::Kind::kAs) return Bind(form.parts[1].form(), value, next);
             return (early || holds()) && next();
           });
  }

  bool TryOp(const Form& form, const Value* value, Node* node, Next next) {
    if (node == nullptr || !form.Names(*node)) {
      const auto why = [&] {
        const std::string wanted = absl::StrJoin(
            form.operators, " or ", [](auto* out, auto& name) { *out += name.second; });
        const std::string subject = value != nullptr ? Quoted(*value) : "the root";
        if (node == nullptr) return absl::StrCat(subject, " is not the result of ", wanted);
        return absl::StrCat(subject, " is written by ", Printable(OpName(*node)), ", not ", wanted);
      };
      return Fail(why, node != nullptr ? 1 : 0);
    }
    if (match_.IsExcluded(*node)) {
      return Fail([&] { return node->Describe() + " is taken, or not this pass's to take"; }, 1);
    }
    const std::vector<Pattern>& operands = form.parts;
    const bool open = operands.empty() || operands.back().form().kind == Form::Kind::kRest;
    for (int slot = static_cast<int>(operands.size()); !open && slot < node->num_inputs(); ++slot) {
      if (node->input(slot) == nullptr) continue;
      return Fail([&] { return absl::StrCat(node->Describe(), " has an input ", slot); }, 1);
    }
    const size_t before = match_.nodes_.size();
    match_.Add(*node);
    if (TryOperands(operands, *node, 0, 0, next) ||
        (operands.size() == 2 && node->num_inputs() == 2 && HasTrait(*node, kCommutative) &&
         TryOperands(operands, *node, 0, 1, next))) {
      return true;
    }
    match_.nodes_.resize(before);
    return false;
  }

  bool TryOperands(const std::vector<Pattern>& operands, Node& node, int index, int swap,
                   Next next) {
    if (index == std::ssize(operands)) return next();
    return Try(operands[index], node.input(index ^ swap),
               [&] { return TryOperands(operands, node, index + 1, swap, next); });
  }

  // `nearness` breaks ties between attempts that got equally far.
  template <typename Why>
  bool Fail(const Why& why, int nearness = 0) {
    if (why_not_ == nullptr) return false;
    const auto progress = static_cast<int>(match_.nodes_.size() + match_.bindings_.size());
    if (2 * progress + nearness > furthest_) *why_not_ = why();
    furthest_ = std::max(furthest_, 2 * progress + nearness);
    return false;
  }

  Match& match_;
  const size_t first_binding_;
  std::string* why_not_;
  int furthest_ = -1;
};

Pattern Pattern::With(std::string attribute, Attribute::Data data) const {
  const auto spell = []<typename T>(const T& held) -> std::string {
    if constexpr (std::is_constructible_v<absl::AlphaNum, T> && !std::is_pointer_v<T>)
      return absl::StrCat(held);
    return "...";
  };
  std::string what = absl::StrCat(attribute, "=", std::visit(spell, data));
  const auto holds =
      [attribute, wanted = EncodePlainAttribute({attribute, std::move(data)})](const Node& node) {
        return !wanted.empty() &&
               EncodePlainAttribute({attribute, AttributeOrDefault(node, attribute)}) == wanted;
      };
  return Make({Form::Kind::kWith, {*this}, {}, std::move(what), nullptr, holds});
}

Pattern Pattern::If(std::string what, Condition holds) const {
  return Make({Form::Kind::kIf, {*this}, {}, std::move(what), std::move(holds)});
}

Pattern Pattern::As(const Capture& capture) const {
  return Make({Form::Kind::kAs, {*this, capture}});
}

Pattern Pattern::Output(int slot) const {
  const auto holds = [slot](const Value& value, const Match& /*match*/) {
    return value.output_index() == slot;
  };
  return Make({Form::Kind::kOutput, {*this}, {}, absl::StrCat("output ", slot), holds});
}

bool Pattern::MayStartAt(const Node& node) const {
  if (form_->kind == Form::Kind::kOp) return form_->Names(node);
  if (form_->kind != Form::Kind::kAnyOf)
    return form_->parts.empty() || form_->parts[0].MayStartAt(node);
  return std::ranges::any_of(form_->parts,
                             [&](const Pattern& part) { return part.MayStartAt(node); });
}

Capture::Capture() : Pattern(Make({Form::Kind::kCapture})) {}

Pattern Op(std::string_view operators, std::vector<Pattern> operands) {
  Form form = {Form::Kind::kOp, std::move(operands)};
  for (const std::string_view name : absl::StrSplit(operators, ' ', absl::SkipEmpty())) {
    form.operators.emplace_back(SplitOpName(name));
  }
  return Make(std::move(form));
}

Pattern AnyOp() { return Op(""); }
Pattern AnyOf(std::vector<Pattern> choices) {
  return Make({Form::Kind::kAnyOf, std::move(choices)});
}
Pattern Optional(const Pattern& pattern) { return Make({Form::Kind::kOptional, {pattern}}); }
Pattern Rest() { return Make({Form::Kind::kRest}); }

Pattern OneUse(const Pattern& pattern) {
  const auto holds = [](const Value& value, const Match& /*match*/) {
    return value.uses().size() == 1 && &value.uses()[0].node->graph() == &value.graph();
  };
  return Make({Form::Kind::kIf,
               {pattern},
               {},
               "read just once, in its own graph",
               holds,
               nullptr,
               /*asked_first=*/true});
}

Pattern Constant() {
  return Make({}).If("a constant", [](const Value& value, const Match& match) {
    return match.fact(value).constant && match.fact(value).constant->has_data();
  });
}

Pattern Scalar() {
  return Make({}).If("a constant number", [](const Value& value, const Match& match) {
    return ScalarOf(match.fact(value)).has_value();
  });
}

Pattern Scalar(double number) {
  const auto holds = [number](const Value& value, const Match& match) {
    const Fact& fact = match.fact(value);
    const std::optional<double> found = ScalarOf(fact);
    if (!found || !IsFloat(fact.dtype)) return found == number;
    uint64_t rounded = 0;
    StoreDouble(fact.dtype, &rounded, 0, number);
    return found == LoadDouble(fact.dtype, &rounded, 0);
  };
  return Make({}).If(absl::StrCat("the constant ", number), holds);
}

std::optional<double> ScalarOf(const Fact& fact) {
  const std::optional<Tensor>& tensor = fact.constant;
  if (!tensor || tensor->size() != 1 || tensor->rank() > 1 || !tensor->has_data() ||
      !IsNumeric(tensor->dtype())) {
    return std::nullopt;
  }
  return LoadDouble(tensor->dtype(), tensor->data(), 0);
}

bool Match::Start(const Pattern& pattern, Node& root, std::string* why_not) {
  root_ = &root;
  Attempt attempt(*this, why_not);
  const auto done = [] { return true; };
  if (attempt.Try(pattern.form(), root.output(), &root, done)) return true;
  for (int slot = 1; slot < root.num_outputs(); ++slot) {
    if (root.output(slot) != nullptr && attempt.Try(pattern, root.output(slot), done)) return true;
  }
  return false;
}

bool Match::Take(const Pattern& pattern, Value& value) {
  return Attempt(*this, nullptr).Try(pattern, &value, [] { return true; });
}

Value* Match::TakeReader(const Pattern& pattern, const Capture& capture, Value& value,
                         size_t uses) {
  if (value.uses().size() != uses) return nullptr;
  for (const Use& use : value.uses()) {
    Value* result = use.node->output();
    Attempt attempt(*this, nullptr);
    const auto rest = [&] { return attempt.Try(pattern, result, [&] { return Encloses(value); }); };
    if (result != nullptr && attempt.Bind(capture.form(), value, rest)) return result;
  }
  return nullptr;
}

bool Match::MayAdd(const Node& node) const {
  return &node.graph() == &root_->graph() && !node.is_return() && !IsExcluded(node);
}

void Match::Add(Node& node) {
  if (std::ranges::count(nodes_, &node) == 0) nodes_.push_back(&node);
}

Value* Match::operator[](const Capture& capture) const {
  for (auto binding = bindings_.rbegin(); binding != bindings_.rend(); ++binding) {
    if (binding->first == &capture.form()) return binding->second;
  }
  return nullptr;
}

const Fact& Match::fact(const Capture& capture) const {
  static const Fact* const kNothing = new Fact;
  const Value* value = (*this)[capture];
  return value != nullptr ? fact(*value) : *kNothing;
}

bool Match::Encloses(const Value& value) const {
  return std::ranges::all_of(value.uses(), [&](const Use& use) {
    return &use.node->graph() == &value.graph() && std::ranges::count(nodes_, use.node) > 0;
  });
}

}  // namespace onnxopt

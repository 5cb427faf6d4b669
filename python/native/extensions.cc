#include "python/native/extensions.h"

#include "onnxopt/target.h"
#include "onnxopt/weights.h"
#include "python/native/data.h"
#include "python/native/edits.h"

namespace onnxopt::python {
namespace {

// Matching recurses once for each part, and so does destroying a pattern.
constexpr int kMostPatternParts = 2000;

struct PatternHandle {
  Pattern pattern;
  int parts = 1;
  std::optional<Capture> capture = {};
};

PatternHandle Counted(Pattern pattern, int parts) {
  if (parts > kMostPatternParts) Check(Invalid("the pattern is too large; match a part of it"));
  return {std::move(pattern), parts};
}

template <typename Combine>
PatternHandle Combined(const std::vector<PatternHandle>& members, const Combine& combine) {
  std::vector<Pattern> patterns;
  int64_t parts = 1;
  for (const PatternHandle& member : members) {
    patterns.push_back(member.pattern);
    parts += member.parts;
  }
  return Counted(combine(std::move(patterns)), static_cast<int>(std::min<int64_t>(parts, INT_MAX)));
}

const Capture& CaptureOf(const PatternHandle& handle) {
  if (!handle.capture) throw nb::type_error("the pattern is no capture");
  return *handle.capture;
}

PatternHandle WithAttribute(const PatternHandle& self, const std::string& name, nb::handle value) {
  const auto holds = [name, wanted = AttributeOf(value)](const Value& result, const Match& /*m*/) {
    if (result.producer() == nullptr) return false;
    const Attribute::Data found = AttributeOrDefault(*result.producer(), name);
    const std::string encoded = EncodePlainAttribute({name, Coerced(wanted, HoldsFloats(found))});
    return !encoded.empty() && encoded == EncodePlainAttribute({name, found});
  };
  const std::string what = absl::StrCat("written with ", name, "=", nb::repr(value).c_str());
  return Counted(self.pattern.If(what, holds), self.parts + 1);
}

PatternHandle WithCheck(const PatternHandle& self, const std::string& what, nb::object test) {
  const auto holds = [test = Hold(std::move(test))](const Value& value, const Match& match) {
    bool passed = false;
    // An exception stops the rules at their next poll.
    WithGil([&] {
      const Loan loan(value.graph().model(), match.shapes(), nullptr, Loan::Terms::kRead);
      passed = static_cast<bool>(nb::bool_((*test)(HandleOf(loan.handle(), value))));
    }).IgnoreError();
    return passed;
  };
  return Counted(self.pattern.If(what, holds), self.parts + 1);
}

// `apply` is given the root and the captured values. It returns None, or why it declines.
void AddRule(Registrar& self, const std::string& name, const std::string& summary,
             const PatternHandle& pattern, const std::vector<PatternHandle>& wanted,
             nb::object apply) {
  std::vector<Capture> captures;
  for (const PatternHandle& handle : wanted) captures.push_back(CaptureOf(handle));
  const auto action = [captures, apply = Hold(std::move(apply))](Match& match, Rewriter& rewriter) {
    std::optional<std::string> refusal;
    const absl::Status status = WithGil([&] {
      const Loan loan(rewriter.model(), rewriter.shapes(), &rewriter, Loan::Terms::kEdit);
      std::vector<Operand> values;
      for (const Capture& capture : captures) {
        values.push_back(HandleOf<Value>(loan.handle(), match[capture]));
      }
      refusal = nb::cast<std::optional<std::string>>(
          (*apply)(HandleOf(loan.handle(), match.root()), values));
    });
    if (!status.ok()) return rewriter.Fail(status);
    return !refusal || rewriter.Decline(*refusal);
  };
  self.extensions.rules.Add({name, pattern.pattern, action, summary});
}

using Setting = std::variant<bool, int64_t, double, std::string>;
using Settings = std::map<std::string, Setting>;

struct PythonPass : Pass {
  Info info() const override { return {name, summary}; }

  std::vector<PassOption> options() override {
    std::vector<PassOption> fields;
    for (auto& [key, setting] : settings) {
      std::visit([&](auto& field) { fields.push_back({key, &field, ""}); }, setting);
    }
    return fields;
  }

  absl::Status Run(Model& model, PassContext& context) const override {
    using Texts = std::vector<std::string>;
    Rewriter rewriter(model, context);
    return WithGil([&] {
      const Loan loan(model, rewriter.shapes(), &rewriter, Loan::Terms::kEdit);
      const auto [notes, warnings, counts] =
          nb::cast<std::tuple<Texts, Texts, std::map<std::string, int64_t>>>(
              (*run)(loan.handle(), settings));
      for (const std::string& note : notes) context.Note(note);
      for (const std::string& warning : warnings) context.Warn(warning);
      for (const auto& [statistic, count] : counts) context.Count(statistic, count);
    });
  }

  std::string name;
  std::string summary;
  Settings settings;
  Held run;
};

void AddPass(Registrar& self, const std::string& name, const std::string& summary,
             const std::optional<std::string>& before, const Settings& settings, nb::object run) {
  PythonPass pass;
  pass.name = name;
  pass.summary = summary;
  pass.settings = settings;
  pass.run = Hold(std::move(run));
  self.extensions.passes.Add([pass] { return std::make_unique<PythonPass>(pass); });
  std::erase_if(self.extensions.insert_before, [&](const auto& at) { return at.first == name; });
  if (before) self.extensions.insert_before.emplace_back(name, *before);
}

void BindPatterns(nb::module_& module) {
  using Self = const PatternHandle&;
  using Members = const std::vector<PatternHandle>&;
  nb::class_<PatternHandle>(module, "Pattern")
      .def_static("capture",
                  [] {
                    const Capture capture;
                    return PatternHandle{capture, 1, capture};
                  })
      .def_static("op",
                  [](const std::string& operators, Members operands) {
                    return Combined(operands, [&](auto all) { return Op(operators, all); });
                  })
      .def_static("any_of", [](Members choices) { return Combined(choices, AnyOf); })
      .def_static("rest", [] { return PatternHandle{Rest()}; })
      .def_static("constant", [] { return PatternHandle{Constant()}; })
      .def_static("scalar", [](double number) { return PatternHandle{Scalar(number)}; })
      .def("optional", [](Self self) { return Counted(Optional(self.pattern), self.parts + 1); })
      .def("output",
           [](Self self, int slot) { return Counted(self.pattern.Output(slot), self.parts + 1); })
      .def("named",
           [](Self self, Self name) {
             return Counted(self.pattern.As(CaptureOf(name)), self.parts + 1);
           })
      .def("with_attribute", WithAttribute)
      .def("with_check", WithCheck);
}

}  // namespace

void AddDefinitions(nb::handle definitions, Extensions& extensions) {
  const nb::object registrar = nb::cast(Registrar{extensions});
  for (const nb::handle definition : definitions) definition.attr("_add_to")(registrar);
  extensions = nb::cast<const Registrar&>(registrar).extensions;
}

void BindExtensions(nb::module_& module) {
  BindPatterns(module);
  nb::class_<Registrar> registrar(module, "Registrar");
  registrar.def("add_rule", AddRule)
      .def("add_pass", AddPass, "name"_a, "summary"_a, "before"_a.none(), "settings"_a, "run"_a)
      .def("add_target", [](Registrar& self, const std::string& json) {
        const std::shared_ptr<const Target> target = Take(Target::Parse(json));
        std::erase_if(self.extensions.targets,
                      [&](const auto& other) { return other->name() == target->name(); });
        self.extensions.targets.push_back(target);
      });
  BindOperators(registrar);
}

}  // namespace onnxopt::python

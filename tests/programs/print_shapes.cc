// Prints what inference knows, for tests/python/shapes_test.py to compare with real runs.
//
// Each line of the input is a model's path and then, after tabs, the name and the sizes of each of
// its inputs. Each line of the output is the JSON object {"error": text} or {name: [symbolic fact
// evaluated at those sizes, fact inferred at those sizes]}. An integer in a fact is the range in
// which it is said to lie, and whether it is said to depend on data.
#include <iostream>
#include <string>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "onnxopt/io.h"
#include "onnxopt/shapes.h"
#include "onnxopt/status.h"

namespace onnxopt {
namespace {

std::string Quoted(std::string_view text) {
  std::string quoted = "\"";
  for (const char c : text) quoted += c == '"' || c == '\\' ? std::string{'\\', c} : std::string{c};
  return quoted + '"';
}

std::string Describe(const Fact& fact, const Model& model, const InputShapes& inputs) {
  const auto leaf = [&](const Dim& dim) -> std::optional<int64_t> {
    const std::optional<InputAxis> symbol = dim.input_axis();
    if (!symbol) return std::nullopt;
    const auto found = inputs.find(model.graph().inputs()[symbol->input]->name);
    return found != inputs.end() ? std::optional(found->second[symbol->axis]) : std::nullopt;
  };
  const auto range = [&](std::string* out, const Dim& dim) {
    const std::optional<int64_t> value = dim.Evaluate(leaf);
    absl::StrAppend(out, "[", std::max(value.value_or(Dim::kNoLower), dim.lower_bound()), ",",
                    std::min(value.value_or(Dim::kNoUpper), dim.upper_bound()), ",",
                    dim.depends_on_data() ? "true" : "false", "]");
  };
  const auto list = [&](const std::optional<Shape>& dims) {
    return dims ? absl::StrCat("[", absl::StrJoin(*dims, ",", range), "]") : "null";
  };
  return absl::StrCat(R"({"text":)", Quoted(fact.ToString()), R"(,"dtype":)",
                      static_cast<int>(fact.dtype), R"(,"shape":)", list(fact.shape),
                      R"(,"elements":)", list(fact.elements), "}");
}

absl::StatusOr<std::string> Answer(const std::string& request) {
  const std::vector<std::string> fields = absl::StrSplit(request, '\t');
  InputShapes inputs;
  for (size_t i = 1; i + 1 < fields.size(); i += 2) {
    Dims& dims = inputs[fields[i]];
    for (const std::string_view size : absl::StrSplit(fields[i + 1], ' ', absl::SkipEmpty())) {
      if (!absl::SimpleAtoi(size, &dims.emplace_back())) return Invalid("bad size ", size);
    }
  }
  ASSIGN_OR_RETURN(const std::unique_ptr<Model> model, LoadModel(fields[0]));
  ASSIGN_OR_RETURN(const Shapes symbolic, InferShapes(*model));
  ASSIGN_OR_RETURN(const Shapes bound, InferShapes(*model, inputs));
  std::vector<std::string> entries;
  ForEachValue(model->graph(), [&](const Value& value) {
    if (value.producer() == nullptr) return;
    entries.push_back(absl::StrCat(Quoted(value.name), ":[",
                                   Describe(symbolic[value], *model, inputs), ",",
                                   Describe(bound[value], *model, inputs), "]"));
  });
  return absl::StrCat("{", absl::StrJoin(entries, ","), "}");
}

}  // namespace
}  // namespace onnxopt

int main() {
  for (std::string request; std::getline(std::cin, request);) {
    const absl::StatusOr<std::string> answer = onnxopt::Answer(request);
    std::cout << answer.value_or(R"({"error":)" + onnxopt::Quoted(answer.status().message()) + "}")
              << std::endl;
  }
}

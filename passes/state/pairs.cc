#include "passes/state/pairs.h"

#include <algorithm>
#include <set>

#include "ir/support/text.h"
#include "onnxopt/status.h"
#include "onnxopt/target.h"
#include "passes/targets/target_table.h"

namespace onnxopt {
namespace {

bool IsWildcard(char c) { return c == '*' || c == '?'; }

std::string WildcardsOf(std::string pattern) {
  std::erase_if(pattern, [](char c) { return !IsWildcard(c); });
  return pattern;
}

// `to`, with each wildcard replaced by what that of `from` matches in `text`. A `*` takes as little
// as it can.
std::string Translate(std::string_view text, std::string_view from, std::string_view to) {
  std::string result;
  for (const char c : to) {
    if (!IsWildcard(c)) {
      result += c;
      continue;
    }
    const size_t literal = from.find_first_of("*?");
    from.remove_prefix(literal + 1);
    text.remove_prefix(literal);
    size_t taken = c == '?' ? 1 : 0;
    while (!GlobMatches(from, text.substr(taken))) ++taken;
    result += text.substr(0, taken);
    text.remove_prefix(taken);
  }
  return result;
}

std::vector<std::string> NamesOfValues(absl::Span<Value* const> values) {
  std::vector<std::string> names;
  for (const Value* value : values) names.push_back(value->name);
  return names;
}

absl::Status CheckPair(const Value& input, const Value& output) {
  const Type& type = input.type;
  if (input.is_weight() || type.kind != TypeKind::kTensor || !type.shape ||
      BitWidth(type.dtype) < 8) {
    return Invalid("input '", Printable(input.name), "' cannot be state: it must be a tensor of ",
                   "numbers, of whole bytes and a declared rank, and have no default");
  }
  // Declared sizes are often those of an exporter's example, so each run checks the true ones.
  const bool ranks_agree = !output.type.shape || output.type.shape->size() == type.shape->size();
  if (ranks_agree && !Conflict(FactOf(type), FactOf(output.type))) return absl::OkStatus();
  return Invalid("output '", Printable(output.name), "' is ", Printable(output.type.ToString()),
                 ", but input '", Printable(input.name), "' is ", Printable(type.ToString()));
}

absl::Status AddPairs(const Graph& graph, const StateRule& rule, std::vector<StatePair>& pairs) {
  const std::vector<std::string> inputs = NamesOfValues(graph.inputs());
  const std::vector<std::string> outputs = NamesOfValues(graph.outputs());
  const bool is_exact = std::ranges::count(outputs, rule.output) > 0;
  if (!is_exact && WildcardsOf(rule.input) != WildcardsOf(rule.output)) {
    return Invalid("both sides need the same wildcards, as in 'past_key_values.*=present.*'");
  }
  bool matches = false;
  for (const Value* output : graph.outputs()) {
    if (is_exact ? output->name != rule.output : !GlobMatches(rule.output, output->name)) continue;
    matches = true;
    const std::string name =
        is_exact ? rule.input : Translate(output->name, rule.output, rule.input);
    const auto input = std::ranges::find(graph.inputs(), name, &Value::name);
    if (input == graph.inputs().end()) {
      return Invalid("output '", Printable(output->name), "' has no input '", Printable(name), "'",
                     Suggest(name, inputs));
    }
    RETURN_IF_ERROR(CheckPair(**input, *output));
    pairs.push_back({name, output->name});
  }
  if (matches) return absl::OkStatus();
  return Invalid("no output matches '", Printable(rule.output), "'", Suggest(rule.output, outputs));
}

}  // namespace

absl::StatusOr<std::vector<StatePair>> MatchStatePairs(const Model& model,
                                                       absl::Span<const StateRule> rules) {
  const Graph& graph = model.graph();
  std::vector<StatePair> matched;
  for (const StateRule& rule : rules) {
    RETURN_IF_ERROR(
        Within("--state " + Printable(rule.ToString()), AddPairs(graph, rule, matched)));
  }
  std::vector<StatePair> pairs;
  std::set<std::string> inputs;
  for (const Value* output : graph.outputs()) {
    for (const StatePair& pair : matched) {
      if (pair.output != output->name || std::ranges::count(pairs, pair) > 0) continue;
      if (!inputs.insert(pair.input).second ||
          (!pairs.empty() && pairs.back().output == pair.output)) {
        return Invalid("--state: '", Printable(pair.input), "' or '", Printable(pair.output),
                       "' is in two pairs");
      }
      pairs.push_back(pair);
    }
  }
  return pairs;
}

absl::StatusOr<bool> MayStoreState(const PassContext& context) {
  ASSIGN_OR_RETURN(const TargetSet targets, TargetSet::Resolve(context));
  return context.options().optimize && !context.options().standard_operators &&
         (targets.primary() == nullptr || targets.runtime() == TargetRuntime::kOnnxOpt);
}

bool KeepsStatePairs(const Model& model, const PassContext& context) {
  if (model.plan.state.empty() || !MayStoreState(context).value_or(false)) return false;
  const auto wanted = MatchStatePairs(model, context.options().state);
  return wanted.ok() &&
         std::ranges::equal(*wanted, model.plan.state, [](const StatePair& a, const StatePair& b) {
           return a.input == b.input && a.output == b.output;
         });
}

}  // namespace onnxopt

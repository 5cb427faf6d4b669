// The limits on model-local functions.
#include "absl/container/flat_hash_map.h"
#include "ir/onnx/codec.h"
#include "ir/support/text.h"
#include "onnxopt/status.h"

namespace onnxopt {
namespace {

// What a graph would be with every call inlined.
struct Expansion {
  int64_t nodes = 0;
  int64_t added = 0;  // Those of `nodes` that come from functions.
  int depth = 0;
};

class Measurer {
 public:
  absl::StatusOr<Expansion> Measure(const Function& function, int depth) {
    const auto [it, is_new] = known_.try_emplace(&function);
    if (!is_new) {
      if (const std::optional<Expansion>& known = it->second) return *known;
      return Invalid("function '", Printable(function.name),
                     "' calls itself; ONNX allows no recursion, so use a Loop");
    }
    ASSIGN_OR_RETURN(const Expansion expansion, Measure(function.body, depth));
    known_[&function] = expansion;
    return expansion;
  }

  absl::StatusOr<Expansion> Measure(const Graph& graph, int depth) {
    if (depth > kMaxCallDepth) return TooDeep();
    Expansion total;
    const auto add = [&total](const Expansion& inner, int64_t added) {
      total.nodes += inner.nodes;
      total.added += added;
      total.depth = std::max(total.depth, inner.depth + 1);
    };
    for (const Node& node : graph.nodes()) {
      ++total.nodes;
      for (const Graph* subgraph : node.subgraphs()) {
        ASSIGN_OR_RETURN(const Expansion inner, Measure(*subgraph, depth + 1));
        add(inner, inner.added);
      }
      if (const Function* callee = graph.model().FindFunction(node)) {
        ASSIGN_OR_RETURN(const Expansion inner, Measure(*callee, depth + 1));
        add(inner, inner.nodes);
      }
      if (depth + total.depth > kMaxCallDepth) return TooDeep();
      if (total.added > kMaxExpandedNodes) {
        return Invalid("at ", node.Describe(), ", functions expand to more than ",
                       kMaxExpandedNodes, " nodes, which is the limit");
      }
    }
    return total;
  }

 private:
  static absl::Status TooDeep() {
    return Invalid("function calls and graphs are nested more than ", kMaxCallDepth,
                   " deep, which is the limit");
  }

  // Empty while a function is being measured.
  absl::flat_hash_map<const Function*, std::optional<Expansion>> known_;
};

}  // namespace

absl::Status CheckFunctionLimits(const Model& model) {
  if (model.functions().empty()) return absl::OkStatus();
  Measurer measurer;
  for (const std::unique_ptr<Function>& function : model.functions()) {
    RETURN_IF_ERROR(measurer.Measure(*function, 1).status());
  }
  return measurer.Measure(model.graph(), 0).status();
}

}  // namespace onnxopt

#include "passes/planning/aliases.h"

#include <algorithm>
#include <limits>

#include "ir/ops/state.h"
#include "onnxopt/op.h"
#include "passes/planning/timeline.h"

namespace onnxopt {

AliasRules::AliasRules(const Model& model, const Shapes& symbolic)
    : symbolic_(symbolic), roots_(model.value_id_limit()) {
  ForEachNode(model.graph(), [&](const Node& node) {
    if (!IsView(node) || !AreAlike(node, 0)) return;
    // In its branch of an If, a ReadState stands for the state.
    roots_[node.output()->id()] =
        IsPlanOp(node, kReadStateOp) ? node.output() : &ViewRoot(*node.input(0));
  });
}

// The input and the first output are plain bytes in one memory, with elements in one order.
bool AliasRules::AreAlike(const Node& node, int slot) const {
  const Value* input = node.input(slot);
  const Value* output = node.output();
  if (input == nullptr || output == nullptr || input->plan.layout != output->plan.layout) {
    return false;
  }
  const Access own_side = output->plan.side == Side::kGpu ? Access::kGpu : Access::kHost;
  const Fact& from = symbolic_[*input];
  const Fact& to = symbolic_[*output];
  return node.plan.reads[slot] == own_side && from.is_tensor() && to.is_tensor() &&
         BitWidth(from.dtype) > 0 && BitWidth(from.dtype) == BitWidth(to.dtype);
}

bool AliasRules::MayOverwrite(const Node& node, int slot) const {
  // Each slot is held against all others, which would be quadratic in a Sum of thousands.
  constexpr int kSlotsTried = 16;
  if (slot >= kSlotsTried) return false;
  if (!MayWorkInPlace(node, slot) || IsView(node) || !AreAlike(node, slot)) return false;
  const Value& input = *node.input(slot);
  const Value& root = ViewRoot(input);
  if (root.producer() == nullptr || &root.graph() != &node.graph() ||
      IsPlanOp(*root.producer(), kReadStateOp) || rows::CacheOf(root) != nullptr) {
    return false;
  }
  const Fact& from = symbolic_[input];
  const Fact& to = symbolic_[*node.output()];
  // Packed elements share bytes with their neighbours, which another thread may be reading.
  if (BitWidth(from.dtype) < 8 || from.size_depends_on_data()) return false;
  if (!from.shape.has_value() || from.shape != to.shape) return false;
  // Another slot may read the same bytes only if it takes them element by element too.
  for (int other = 0; other < node.num_inputs(); ++other) {
    const Value* value = node.input(other);
    if (value == nullptr || node.plan.reads[other] == Access::kShape) continue;
    if (&ViewRoot(*value) == &root && (value != &input || !MayWorkInPlace(node, other))) {
      return false;
    }
  }
  return true;
}

AliasCounts DeclareAliases(Model& model, const Shapes& symbolic) {
  const AliasRules rules(model, symbolic);
  AliasCounts counts;
  std::vector<int> positions(model.node_id_limit());
  std::vector<Timeline::Clock> last_reads(model.value_id_limit());  // By view root.
  ForEachGraph(model.graph(), [&](const Graph& graph) {
    const Timeline timeline = Timeline::Of(graph, positions);
    auto read = [&](const Value* value, int lane, int position) {
      if (value == nullptr || &rules.ViewRoot(*value).graph() != &graph) return;
      Timeline::Clock& clock = last_reads[rules.ViewRoot(*value).id()];
      clock.resize(timeline.lanes());
      clock[lane] = position;
    };
    for (const Node& node : graph.nodes()) {
      const int position = positions[node.id()];
      for (int slot = 0; slot < node.num_inputs(); ++slot) {
        if (node.plan.reads[slot] == Access::kShape) continue;
        read(node.input(slot), timeline.lane(position), position);
      }
      if (node.subgraphs().empty()) continue;
      for (const Value* value : node.Captures()) read(value, timeline.lane(position), position);
    }
    for (const Value* output : graph.outputs()) {
      read(output, Timeline::kHostLane, std::numeric_limits<int>::max());
    }

    for (const Node& node : graph.nodes()) {
      Value* output = node.output();
      if (output == nullptr) continue;
      if (rules.SharesBytes(*output)) {
        output->plan.alias_of = node.input(0);
        ++counts.views;
        continue;
      }
      const int position = positions[node.id()];
      Timeline::Clock finished(timeline.lanes(), 0);
      timeline.Join(finished, position);
      for (Value* result : node.outputs()) {
        // Only a GPU's state has room to grow. To append overwrites nothing.
        if (result == nullptr || result->plan.side != Side::kGpu || !rows::MayTakeCache(*result))
          continue;
        Value* cache = rows::CacheOf(*result);
        if (cache->plan.alias_of == nullptr || (node.input(rows::kStarts) != nullptr &&
                                                !Includes(finished, last_reads[cache->id()]))) {
          continue;
        }
        result->plan.alias_of = cache;
        ++counts.in_place;
      }
      for (int slot = 0; slot < node.num_inputs(); ++slot) {
        if (rules.MayOverwrite(node, slot) &&
            Includes(finished, last_reads[rules.ViewRoot(*node.input(slot)).id()])) {
          output->plan.alias_of = node.input(slot);
          ++counts.in_place;
          break;
        }
      }
    }
  });
  return counts;
}

}  // namespace onnxopt

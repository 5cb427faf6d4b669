#include "passes/rewrite/facts.h"

#include <algorithm>

namespace onnxopt {
namespace {

// Calls `visit` on the node's outputs, and on every value in its graphs.
template <typename Visit>
void ForEachResult(const Node& node, const Visit& visit) {
  for (const Value* output : node.outputs()) {
    if (output != nullptr) visit(*output);
  }
  for (Graph* subgraph : node.subgraphs()) {
    ForEachGraph(*subgraph, [&](const Graph& graph) { ForEachValue(graph, visit); });
  }
}

// The node whose inference gives the value its fact; null for a weight and for the model's inputs.
const Node* InferredBy(const Value& value) {
  return value.is_input() ? value.graph().parent() : value.producer();
}

}  // namespace

absl::Status Rewriter::Facts::Load() {
  base_ = nullptr;  // Before the next is computed, so that the two need not fit in memory at once.
  own_.clear();
  edited_.clear();
  any_stale_ = false;
  // Once nodes are placed, this project's kernels have the last word on sizes.
  const bool plain = model_.plan.stage == Stage::kPlain;
  walker_ = plain ? std::make_unique<AgreedWalker>() : std::make_unique<Walker>();
  auto shapes = plain ? context_.analyses().Agreed(model_) : context_.analyses().Symbolic(model_);
  status_ = shapes.status();
  base_ = shapes.ok() ? *std::move(shapes) : std::make_shared<Shapes>();
  states_.assign(model_.value_id_limit(), State::kBase);
  return status_;
}

Rewriter::Facts::State& Rewriter::Facts::StateOf(const Value& value) {
  if (value.id() >= std::ssize(states_)) states_.resize(model_.value_id_limit(), State::kNew);
  return states_[value.id()];
}

bool Rewriter::Facts::IsKnown(const Value& value) {
  return StateOf(value) == State::kBase || StateOf(value) == State::kOwn;
}

const Fact& Rewriter::Facts::operator[](const Value& value) const {
  auto& self = const_cast<Facts&>(*this);  // It is a cache.
  if (!loaded()) self.Load().IgnoreError();
  if (value.graph().function() != nullptr) return Shapes::operator[](value);
  if (!inferring_) {
    if (!edited_.empty()) self.MarkStale();
    if (!self.IsKnown(value)) self.Infer(value);
  }
  return self.StateOf(value) == State::kBase ? (*base_)[value] : self.Mutable(value);
}

Fact& Rewriter::Facts::Mutable(const Value& value) {
  if (value.id() >= std::ssize(own_)) own_.resize(model_.value_id_limit());
  std::unique_ptr<Fact>& fact = own_[value.id()];
  if (fact == nullptr) fact = std::make_unique<Fact>();
  if (StateOf(value) == State::kBase) *fact = (*base_)[value];
  StateOf(value) = State::kOwn;
  return *fact;
}

// Depth first, without recursion. A value counts as known from its first visit on, so even a cycle
// that a faulty rule has made ends.
void Rewriter::Facts::Infer(const Value& wanted) {
  inferring_ = true;
  std::vector<std::pair<const Value*, bool>> stack = {{&wanted, false}};
  while (!stack.empty()) {
    const auto [value, reads_are_known] = stack.back();
    stack.pop_back();
    const Node* node = InferredBy(*value);
    if (reads_are_known) {
      ForEachResult(*node, [&](const Value& result) { Mutable(result) = Fact(); });
      walker_->InferAgain(*node, *this).IgnoreError();
    } else if (IsKnown(*value)) {
      continue;
    } else if (node == nullptr) {
      walker_->InferSource(*value, *this);
    } else {
      Mutable(*value) = Fact();
      stack.emplace_back(value, true);
      for (const Value* read : ValuesReadBy(*node)) stack.emplace_back(read, false);
    }
  }
  inferring_ = false;
}

absl::Status Rewriter::Facts::Check(const Node& node) {
  if (!node.subgraphs().empty()) return absl::OkStatus();
  std::vector<const Fact*> inputs;
  for (const Value* input : node.inputs()) inputs.push_back(input ? &(*this)[*input] : nullptr);
  return InferOutputs(node, inputs).status();
}

void Rewriter::Facts::Adopt(const Value& value, Fact fact) {
  if (!edited_.empty()) MarkStale();
  if (StateOf(value) == State::kNew && value.producer() != nullptr && fact.shape) {
    Mutable(value) = std::move(fact);
  }
}

bool Rewriter::Facts::KeepsItsFacts(const Node& node) {
  if (node.is_return() || !node.subgraphs().empty()) return false;
  std::vector<std::pair<const Value*, Fact>> before;
  for (const Value* output : node.outputs()) {
    if (output == nullptr) continue;
    if (!IsKnown(*output)) return false;
    before.emplace_back(output, Mutable(*output));
  }
  for (const auto& [output, old] : before) StateOf(*output) = State::kNew;
  const auto parts = [](const Fact& f) {
    const void* bytes = f.constant ? f.constant->data() : nullptr;
    return std::tuple(f.kind, f.dtype, f.shape, f.source, f.elements, f.length, f.item_kind,
                      f.elements ? nullptr : bytes);
  };
  return std::ranges::all_of(
      before, [&](const auto& old) { return parts((*this)[*old.first]) == parts(old.second); });
}

void Rewriter::Facts::MarkStale() {
  const auto edits = std::exchange(edited_, {});
  const auto is_stale = [&](const Value* v) { return v && StateOf(*v) == State::kStale; };
  // No fact rests on such a value but through an edit that is looked at here.
  const auto is_unseen = [&](const Value* v) {
    return !v || (StateOf(*v) == State::kNew && std::ranges::all_of(v->uses(), [&](const Use& use) {
                    const auto reader = edits.find(use.node->id());
                    return reader != edits.end() && reader->second.second;
                  }));
  };
  std::vector<const Node*> pending;
  std::vector<const Node*> doubtful;
  for (const auto& [id, edit] : edits) {
    const auto [node, changed] = edit;
    if (std::ranges::any_of(node->inputs(), is_stale)) {
      pending.push_back(node);
    } else if (changed && (node->is_return() || !std::ranges::all_of(node->outputs(), is_unseen))) {
      doubtful.push_back(node);
    }
  }
  for (const Node* node : doubtful) {
    if (!KeepsItsFacts(*node)) pending.push_back(node);
  }
  absl::flat_hash_set<const Node*> seen;
  while (!pending.empty()) {
    const Node* node = pending.back();
    pending.pop_back();
    if (node->is_return()) node = node->graph().parent();
    if (node == nullptr || !seen.insert(node).second) continue;
    ForEachResult(*node, [&](const Value& value) {
      if (std::exchange(StateOf(value), State::kStale) == State::kStale) return;
      any_stale_ = true;
      for (const Use& use : value.uses()) pending.push_back(use.node);
    });
  }
}

void Rewriter::Facts::Edited(const Node& node) {
  if (!loaded() || (keeping > 0 && !any_stale_) || node.graph().function() != nullptr) return;
  auto& [edited, changed] = edited_[node.id()];
  edited = &node;
  changed = changed || keeping == 0;
}

void Rewriter::Facts::Refilled(const Value& weight) {
  if (!loaded() || (keeping > 0 && StateOf(weight) == State::kBase)) return;
  if (StateOf(weight) == State::kOwn) Mutable(weight) = Fact();  // Which lets the old bytes go.
  StateOf(weight) = State::kNew;
  for (const Use& use : weight.uses()) Edited(*use.node);
}

void Rewriter::Facts::Erased(const Node& node) { edited_.erase(node.id()); }

}  // namespace onnxopt

// What exporters write around a cache, so that a step moves only its new rows.
#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "ir/shapes/ranges.h"
#include "onnxopt/elements.h"
#include "onnxopt/status.h"
#include "passes/fusion/patterns.h"
#include "passes/state/caches.h"

namespace onnxopt {
namespace {

const Node* WrittenBy(const Value* value, std::string_view op) {
  const Node* node = value != nullptr ? value->producer() : nullptr;
  return node != nullptr && node->Is(op) ? node : nullptr;
}

// How often Unsqueeze, Expand and this Reshape repeat each head, or zero.
int64_t RepeatsOf(const Node& last, const Shapes& facts) {
  const Node* expand = WrittenBy(last.input(0), "Expand");
  const Node* first = expand != nullptr ? WrittenBy(expand->input(0), "Unsqueeze") : nullptr;
  if (first == nullptr || facts[*first->input(0)].rank() != 4 || facts[*last.input(0)].rank() != 5)
    return 0;
  const Shape& x = *facts[*first->input(0)].shape;
  const Dim repeats = (*facts[*last.input(0)].shape)[2];
  const bool repeats_heads =
      facts[*first->output()].shape == Shape{x[0], x[1], 1, x[2], x[3]} &&
      facts[*last.input(0)].shape == Shape{x[0], x[1], repeats, x[2], x[3]} &&
      facts[*last.output()].shape == Shape{x[0], x[1] * repeats, x[2], x[3]};
  return repeats_heads && x[1].is_constant() ? repeats.constant().value_or(0) : 0;
}

void GatherRepeats(const Repeats& found, Caches& caches) {
  Rewriter& r = caches.r;
  for (const auto& [id, repeats] : found) {
    Node& node = *r.model().FindNode(id);
    Value* stored = caches.StoredHeadsOf(node.input(0)->producer()->input(0)->producer()->input(0));
    const Shape* shape = r.shape(stored);
    if (shape == nullptr || !(*shape)[2].is_constant()) continue;
    std::vector<int64_t> owners(*(*shape)[2].constant() * repeats);
    for (int64_t head = 0; head < std::ssize(owners); ++head) owners[head] = head / repeats;
    r.InsertBefore(node);
    Value* repeated = r.Add("Gather", {stored, r.Ints(owners)}, {{"axis", int64_t{2}}});
    r.Replace(node, caches.Logical(repeated, 4, kTokensAxis));
  }
}

Rule AttendRule(Caches& caches) {
  const auto apply = [&caches](Match& m, Rewriter& r) {
    Node& node = m.root();
    std::vector<Value*> inputs(node.inputs().begin(), node.inputs().end());
    for (const int slot : {1, 2}) inputs[slot] = caches.StoredHeadsOf(inputs[slot]);
    if (!inputs[1] || !inputs[2] || node.input(4) || node.output(1) || node.output(2) ||
        !CanStoreAttention(node, r.shapes())) {
      return r.Decline("it does not just read two stored caches");
    }
    if (const int64_t repeats = HeadRepeats(*inputs[1], r.shapes());
        repeats > 0 && repeats == HeadRepeats(*inputs[2], r.shapes())) {
      for (const int slot : {1, 2}) inputs[slot] = inputs[slot]->producer()->input(0);
    }
    return r.Become(node, PlanOp(kAttendOp), inputs, AttributesOfAttend(node));
  };
  return {.name = "attend-to-stored",
          .match = Op("Attention"),
          .apply = apply,
          .statistic = Rule::kUncounted};
}

Rule TokensFirstRule() {
  const Capture y;
  const auto apply = [y](Match& m, Rewriter& r) {
    const Node& attend = *m[y]->producer();
    if (attend.GetInt("tokens_first", 0) != 0) return r.Decline("it is transposed already");
    Node& copy = r.AddLike(attend, attend.inputs());
    copy.SetAttribute({"tokens_first", int64_t{1}});
    return r.Replace(m.root(), copy.output());
  };
  return {.name = "attend-tokens-first",
          .match = Op("Transpose", OneUse(Op(PlanOp(kAttendOp))).As(y))
                       .With("perm", HeadsAndTokensSwapped()),
          .apply = apply,
          .statistic = Rule::kUncounted};
}

// Whether `part` is the first or the second half of the last axis of `x`, which has `width`.
bool IsHalfOf(const Value& part, const Value* x, int64_t width, int half, const Rewriter& r) {
  const Node* node = part.producer();
  const Shape* shape = r.shape(&part);
  if (node == nullptr || node->input(0) != x || shape == nullptr || shape->back() != width / 2)
    return false;
  if (node->Is("Split")) return node->num_outputs() == 2 && part.output_index() == half;
  const auto only = [&](int slot, int64_t fallback) -> std::optional<int64_t> {
    if (node->input(slot) == nullptr) return fallback;
    const Tensor* list = node->input(slot)->constant();
    if (list == nullptr || list->size() != 1) return std::nullopt;
    return LoadInt64(list->dtype(), list->data(), 0);
  };
  const std::optional<int64_t> start = only(1, INT64_MAX);
  return node->Is("Slice") && (only(3, 0) == 3 || only(3, 0) == -1) && only(4, 1) == 1 &&
         (start == half * width / 2 || start == half * width / 2 - width);
}

// The width of heads that WriteRows can rotate, or zero.
int64_t RotatableWidth(const Value* x, const Rewriter& r) {
  const Shape* shape = r.shape(x);
  const DType dtype = r.fact(*x).dtype;
  const bool suits = shape != nullptr && shape->size() == 4 && IsFloat(dtype) &&
                     (BitWidth(dtype) == 16 || BitWidth(dtype) == 32);
  return suits ? shape->back().constant().value_or(0) : 0;
}

// x * cosines + concat(-second half, first half) * sines
Rule SpelledRotationRule() {
  const Capture x, cosines, sines, first, second;
  const auto apply = [=](Match& m, Rewriter& r) {
    const int64_t width = RotatableWidth(m[x], r);
    const auto is_table = [&](const Value* table) {
      const Shape* shape = r.shape(table);
      return shape != nullptr && !shape->empty() && shape->size() <= 4 && shape->back() == width;
    };
    if (width < 2 || width % 2 != 0 || !is_table(m[cosines]) || !is_table(m[sines]) ||
        !IsHalfOf(*m[first], m[x], width, 0, r) || !IsHalfOf(*m[second], m[x], width, 1, r)) {
      return r.Decline("it is no rotary embedding");
    }
    const RowWrites writes = {{{.source = m[x], .rotated = true}}, m[cosines], m[sines]};
    return r.Replace(m.root(), writes.Add(r).output());
  };
  const Pattern halves = Op("Concat", Op("Neg", second), first);
  const Pattern turned = AnyOf({halves.With("axis", int64_t{-1}), halves.With("axis", int64_t{3})});
  return {.name = "rotate-rows",
          .match = Op("Add", OneUse(Op("Mul", x, cosines)), OneUse(Op("Mul", turned, sines))),
          .apply = apply,
          .statistic = "rotations"};
}

Rule RotaryEmbeddingRule() {
  // By the ids of a table and of its positions.
  std::map<std::tuple<const Graph*, int, int>, int> tables;
  auto apply = [tables](Match& m, Rewriter& r) mutable {
    Node& node = m.root();
    Value* positions = node.input(3);
    const Shape* table = r.shape(node.input(1));
    const int64_t width = RotatableWidth(node.input(0), r);
    const int64_t rotated = node.GetInt("rotary_embedding_dim", 0);
    if (width == 0 || table == nullptr || table->size() != (positions != nullptr ? 2 : 3) ||
        table->back() * 2 != (rotated != 0 ? rotated : width) ||
        (positions != nullptr && r.fact(*positions).rank() != 2) || r.model().FindFunction(node)) {
      return r.Decline("its heads or its tables have another form");
    }
    const auto rows_of = [&](Value* whole) {
      const auto [entry, is_new] = tables.try_emplace(
          {&node.graph(), whole->id(), positions != nullptr ? positions->id() : -1});
      if (is_new) {
        Value* rows = positions != nullptr ? r.Add("Gather", {whole, positions}) : whole;
        entry->second = r.AlongAxes("Unsqueeze", rows, {1})->id();
      }
      return r.model().FindValue(entry->second);
    };
    const RowWrites writes = {
        {{.source = node.input(0), .rotated = true}},
        rows_of(node.input(1)),
        rows_of(node.input(2)),
        node.GetInt("interleaved", 0) != 0 ? rows::kEachInterleavedPair : rows::kEachPair};
    return r.Replace(node, writes.Add(r).output());
  };
  return {.name = "rotate-rows-by-operator",
          .match = Op("RotaryEmbedding"),
          .apply = apply,
          .statistic = "rotations"};
}

// Gives `to` the tables and the starts of `from`, unless it has others.
bool ShareOperands(const RowWrites& from, RowWrites& to) {
  const auto tables = [](auto& w) { return std::tie(w.cosines, w.sines, w.angles); };
  const auto places = [](auto& w) { return std::tie(w.starts, w.total, w.circular); };
  const auto caches = [](const RowWrites& w) {
    return std::ranges::any_of(w.jobs,
                               [](const RowWrites::Job& job) { return job.cache != nullptr; });
  };
  if ((from.cosines && to.cosines && tables(from) != tables(std::as_const(to))) ||
      (caches(from) && caches(to) && places(from) != places(std::as_const(to)))) {
    return false;
  }
  if (from.cosines != nullptr) tables(to) = tables(from);
  if (caches(from)) places(to) = places(from);
  return true;
}

// Lets each job read what leads to its source.
Rule SourcesRule() {
  const auto apply = [](Match& m, Rewriter& r) {
    RowWrites writes = RowWrites::Of(m.root());
    bool changed = false;
    for (RowWrites::Job& job : writes.jobs) {
      if (job.form != rows::kHeadsFirst) continue;
      if (Value* source = BeforeTranspose(job.source, HeadsAndTokensSwapped())) {
        job.source = source;
        job.form = rows::kTokensFirst;
        changed = true;
        continue;
      }
      const Node* writer = job.source->producer();
      if (job.rotated || job.heads > 0 || writer == nullptr || !IsPlanOp(*writer, kWriteRowsOp) ||
          writer->num_outputs() != 1 || job.source->uses().size() != 1) {
        continue;
      }
      RowWrites before = RowWrites::Of(*writer);
      if (before.jobs[0].cache != nullptr || !ShareOperands(before, writes)) continue;
      before.jobs[0].cache = job.cache;
      job = before.jobs[0];
      changed = true;
    }
    return changed ? r.Replace(m.root(), writes.Add(r).outputs())
                   : r.Decline("nothing leads to it");
  };
  return {.name = "absorb-sources",
          .match = Op(PlanOp(kWriteRowsOp)),
          .apply = apply,
          .statistic = Rule::kUncounted};
}

// Returns the node that does the jobs of both, in the place of the later one; or null.
Node* MergeWrites(Node& earlier, Node& later, Rewriter& r) {
  constexpr int kFarthest = 64;
  RowWrites writes = RowWrites::Of(earlier);
  const RowWrites more = RowWrites::Of(later);
  const size_t first = writes.jobs.size();
  if (first + more.jobs.size() > rows::kMostJobs || !ShareOperands(more, writes) ||
      r.fact(*earlier.output()).dtype != r.fact(*later.output()).dtype) {
    return nullptr;
  }
  absl::flat_hash_set<const Node*> reached = {&earlier};
  const auto follows = [&](const Node& node) {
    return std::ranges::any_of(ValuesReadBy(node),
                               [&](const Value* v) { return reached.contains(v->producer()); });
  };
  std::vector<Node*> followers;
  int distance = 0;
  for (Node* node = earlier.next(); node != &later; node = node->next()) {
    if (++distance > kFarthest) return nullptr;
    if (follows(*node)) reached.insert(followers.emplace_back(node));
  }
  if (follows(later)) return nullptr;
  writes.jobs.insert(writes.jobs.end(), more.jobs.begin(), more.jobs.end());
  r.InsertBefore(later);
  Node& both = writes.Add(r);
  r.Keeping([&] {
    for (Node* node : followers) later.graph().MoveNode(*node, &later);
    for (size_t job = 0; job < writes.jobs.size(); ++job) {
      TakeOver(*(job < first ? earlier.output(job) : later.output(job - first)), *both.output(job));
    }
    both.name = later.name;
    for (Node* node : {&earlier, &later}) node->graph().EraseNode(*node);
  });
  return &both;
}

}  // namespace

// The batch of a cache and that of the tokens are equal only by their name.
Repeats FindRepeats(const Model& model) {
  Repeats found;
  const absl::StatusOr<Shapes> facts = InferNonEmpty(model, /*ties=*/true);
  ForEachNode(model.graph(), [&](const Node& node) {
    if (!facts.ok() || !node.Is("Reshape") || node.output() == nullptr) return;
    if (const int64_t repeats = RepeatsOf(node, *facts)) found.emplace_back(node.id(), repeats);
  });
  return found;
}

absl::Status AbsorbNeighbours(const Repeats& repeats, Caches& caches) {
  Rewriter& r = caches.r;
  GatherRepeats(repeats, caches);
  RETURN_IF_ERROR(r.Sweep({AttendRule(caches), SpelledRotationRule(), RotaryEmbeddingRule()}));
  RETURN_IF_ERROR(r.Apply({SourcesRule(), TokensFirstRule()}));
  ForEachGraph(r.model().graph(), [&](Graph& graph) {
    Node* last = nullptr;
    for (Node& node : graph.nodes()) {
      if (!IsPlanOp(node, kWriteRowsOp)) continue;
      Node* both = last != nullptr ? MergeWrites(*last, node, r) : nullptr;
      last = both != nullptr ? both : &node;
    }
  });
  return r.status();
}

}  // namespace onnxopt

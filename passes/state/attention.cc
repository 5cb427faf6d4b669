// Operators that both extend a cache and attend to it, as a WriteRows and an Attend.
#include <algorithm>
#include <deque>

#include "ir/ops/contrib/decoders.h"
#include "ir/ops/matmul.h"
#include "passes/state/caches.h"

namespace onnxopt {
namespace {

using contrib::GroupedSlot;

bool IsGrouped(const Node& node) { return node.Is("com.microsoft", "GroupQueryAttention"); }

// [samples, tokens, heads * width] with its heads as an axis.
Value* ByHeads(Rewriter& r, Value* x, int64_t heads, int64_t width) {
  return r.Add("Reshape", {x, r.Ints({0, 0, heads, width})});
}

// What GroupQueryAttention makes of its lengths. The layers of a model share it.
struct Positions {
  const Graph* graph;
  std::array<const Value*, 3> operands;
  Dim queries;

  Value* total = nullptr;
  Value* lengths = nullptr;  // [samples]: with the new keys.
  Value* starts = nullptr;   // [samples]
  Value* counted = nullptr;  // [samples, queries]
  Value* rotary = nullptr;   // [samples, 1, queries]
  std::map<const Value*, Value*> tables = {};
  std::map<int64_t, Value*> windows = {};
};

class AttentionStorer {
 public:
  explicit AttentionStorer(Caches& caches) : caches_(caches), r_(caches.r) {}

  void StoreGrouped(Node& node) {
    const contrib::Grouping g = *contrib::ReadGrouping({node, r_.shapes()});
    const int64_t width = *g.size.constant();
    RowWrites writes = ReadCaches(node, GroupedSlot::kPastK);
    Positions& at = PositionsOf(node);
    writes.starts = at.starts;
    writes.total = node.input(GroupedSlot::kTotal);
    Value* packed = node.input(GroupedSlot::kK) == nullptr
                        ? ByHeads(r_, node.input(0), g.heads + 2 * g.kv_heads, width)
                        : nullptr;
    for (int64_t slot = 0, first = 0; slot < 3; ++slot) {
      RowWrites::Job& job = writes.jobs[slot];
      const int64_t heads = slot == 0 ? g.heads : g.kv_heads;
      job.form = rows::kTokensFirst;
      job.source = packed != nullptr ? packed : ByHeads(r_, node.input(slot), heads, width);
      if (packed != nullptr) job.first_head = std::exchange(first, first + (job.heads = heads));
    }
    if (node.GetInt("do_rotary", 0) == 1) {
      writes.jobs[0].rotated = writes.jobs[1].rotated = true;
      writes.cosines = RowsOf(node.input(GroupedSlot::kCosines), at);
      writes.sines = RowsOf(node.input(GroupedSlot::kSines), at);
      writes.angles =
          node.GetInt("rotary_interleaved", 0) != 0 ? rows::kEachInterleavedPair : rows::kEachPair;
    }
    const int64_t window = node.GetInt("local_window_size", -1);
    Value* mask = window > 0 ? WindowOf(window, at) : node.input(GroupedSlot::kAddedScores);
    std::vector<Attribute> attributes = {{"is_causal", kCausalToLengths},
                                         {"short_mask", int64_t{1}}};
    for (const char* name : {"scale", "softcap"}) {
      if (const float value = node.GetFloat(name, 0); value != 0)
        attributes.push_back({name, value});
    }
    const Node& written = writes.Add(r_);
    Finish(node,
           {written.output(0), written.output(1), written.output(2), mask, nullptr, nullptr,
            at.lengths},
           std::move(attributes), g.heads * width);
  }

  void StorePlain(Node& node) {
    const AttentionSizes<Dim> s = *ReadSymbolicAttention({node, r_.shapes()});
    RowWrites writes = ReadCaches(node, 4);
    const std::array<std::pair<Dim, Dim>, 3> heads = {
        {{s.query_heads, s.head_size}, {s.kv_heads, s.head_size}, {s.kv_heads, s.value_size}}};
    for (int slot = 0; slot < 3; ++slot) {
      RowWrites::Job& job = writes.jobs[slot];
      job.source = node.input(slot);
      if (!s.packed) continue;
      job.form = rows::kTokensFirst;
      job.source =
          ByHeads(r_, job.source, *heads[slot].first.constant(), *heads[slot].second.constant());
    }
    Value* earlier = node.GetInt("is_causal", 0) != 0 ? writes.jobs[1].cache : nullptr;
    if (!s.packed) writes.jobs.erase(writes.jobs.begin());
    const absl::Span<Value* const> written = writes.Add(r_).outputs();
    Finish(node,
           {s.packed ? written[0] : node.input(0), written[written.size() - 2], written.back(),
            node.input(3), earlier, nullptr, node.input(6)},
           AttributesOfAttend(node), s.packed ? *(s.query_heads * s.value_size).constant() : 0);
  }

 private:
  // The jobs of the queries, the keys and the values.
  RowWrites ReadCaches(Node& node, int past_slot) {
    RowWrites writes = {{{}}};
    for (const int slot : {past_slot, past_slot + 1}) {
      writes.jobs.push_back({.cache = caches_.Read(*node.input(slot), kTokensAxis, node.graph())});
    }
    r_.InsertBefore(node);
    return writes;
  }

  // The result's heads are joined into one axis of `joined`, unless that is zero.
  void Finish(Node& node, std::vector<Value*> inputs, std::vector<Attribute> attributes,
              int64_t joined) {
    while (inputs.back() == nullptr) inputs.pop_back();
    if (joined > 0) attributes.push_back({"tokens_first", int64_t{1}});
    Value* y = r_.Add(PlanOp(kAttendOp), inputs, std::move(attributes));
    Node& attend = *y->producer();
    if (joined > 0) y = r_.Add("Reshape", {y, r_.Ints({0, 0, joined})});
    Value* keys = caches_.Logical(inputs[1], 4, kTokensAxis);
    Value* values = caches_.Logical(inputs[2], 4, kTokensAxis);
    std::string name = node.name;
    if (r_.Replace(node, {y, keys, values})) attend.name = std::move(name);
  }

  Value* Int(int64_t value) { return r_.Constant(Tensor::Of<int64_t>(DType::kInt64, {}, {value})); }
  Value* Op(std::string_view op, Value* a, Value* b) { return r_.Add(op, {a, b}); }
  Value* Unsqueeze(Value* x, absl::Span<const int64_t> axes) {
    return r_.AlongAxes("Unsqueeze", x, axes);
  }

  // GroupedExpansion in ir/ops/contrib has the reasons.
  Positions& PositionsOf(const Node& node) {
    Value* last_keys = node.input(GroupedSlot::kLastKeys);
    Value* total = node.input(GroupedSlot::kTotal);
    Value* given = node.input(GroupedSlot::kPositions);
    Positions at = {&node.graph(), {last_keys, total, given}, (*r_.shape(node.input(0)))[1]};
    for (Positions& known : positions_) {
      if (known.graph == at.graph && known.operands == at.operands && known.queries == at.queries) {
        return known;
      }
    }
    Value* queries = Op("Gather", r_.Add("Shape", {node.input(0)}), Int(1));
    Value* last = r_.Cast(Op("Reshape", last_keys, r_.Ints({-1})), DType::kInt64);
    at.total = r_.Cast(Op("Reshape", total, r_.Ints({})), DType::kInt64);
    at.lengths = Op("Add", last, Int(1));
    // A length below one gives a negative start, which fails the run.
    at.starts = Op("Min", Op("Max", Op("Sub", at.lengths, queries), Int(0)), last);
    Value* rotary = at.counted =
        Op("Add", Unsqueeze(at.starts, {1}), r_.Add("Range", {Int(0), queries, Int(1)}));
    if (given != nullptr) {
      Value* first = Op("Gather", Op("Reshape", given, r_.Ints({-1})), Int(0));
      rotary = r_.Add("Where", {Op("Equal", queries, at.total), Op("Add", rotary, first), given});
    }
    at.rotary = Unsqueeze(rotary, {1});
    return positions_.emplace_back(std::move(at));
  }

  Value* RowsOf(Value* table, Positions& at) {
    Value*& rows = at.tables[table];
    return rows != nullptr ? rows : rows = Op("Gather", table, at.rotary);
  }

  Value* WindowOf(int64_t window, Positions& at) {
    Value*& mask = at.windows[window];
    if (mask != nullptr) return mask;
    Value* ends = Op("Min", Op("Add", at.counted, Int(1)), Unsqueeze(at.lengths, {1}));
    Value* oldest = Unsqueeze(Op("Sub", ends, Int(window)), {1, 3});
    return mask = Op("GreaterOrEqual", r_.Add("Range", {Int(0), at.total, Int(1)}), oldest);
  }

  Caches& caches_;
  Rewriter& r_;
  std::deque<Positions> positions_;
};

bool CanStoreGrouped(const Operands& in) {
  const Node& node = in.node();
  const absl::StatusOr<contrib::Grouping> g = contrib::ReadGrouping(in);
  const bool has_extras = in.has(GroupedSlot::kSinks) || node.GetInt("smooth_softmax", 0) == 1 ||
                          node.GetInt("qk_output", 0) != 0;
  const bool has_bias = in.has(GroupedSlot::kAddedScores);
  return g.ok() && g->size.is_constant() && in[0].rank() == 3 && !has_extras &&
         node.graph().model().opset() >= 13 &&
         (!has_bias || (in[GroupedSlot::kAddedScores].rank() == 4 &&
                        node.GetInt("local_window_size", -1) < 0)) &&
         CheckVariant(node).ok() && contrib::WhyNotExpandGrouped(in).empty();
}

}  // namespace

std::vector<Attribute> AttributesOfAttend(const Node& attention) {
  std::vector<Attribute> attributes;
  for (const char* name : {"is_causal", "scale", "softcap", "softmax_precision"}) {
    if (const Attribute* given = attention.FindAttribute(name)) attributes.push_back(*given);
  }
  // Any number but zero is true there, and one means more here.
  if (attention.GetInt("is_causal", 0) != 0) attributes.front().data = int64_t{1};
  if (HasShortMask(attention)) attributes.push_back({"short_mask", int64_t{1}});
  return attributes;
}

bool CanStoreAttention(const Node& node, const Shapes& shapes) {
  const Operands in(node, shapes);
  if (node.output(0) == nullptr || node.output(3) != nullptr || in.dtype(0) == DType::kFloat64 ||
      node.graph().model().FindFunction(node) != nullptr) {
    return false;
  }
  if (IsGrouped(node)) return CanStoreGrouped(in);
  if (!in.shape(0) || in.dtype(2) != in.dtype(0)) return false;
  const absl::StatusOr<AttentionSizes<Dim>> s = ReadSymbolicAttention(in);
  return s.ok() && (!s->packed || (Below(0, s->head_size) && s->head_size.is_constant() &&
                                   Below(0, s->value_size) && s->value_size.is_constant()));
}

void StoreAttentions(absl::Span<Node* const> nodes, Caches& caches) {
  AttentionStorer storer(caches);
  for (Node* node : nodes) IsGrouped(*node) ? storer.StoreGrouped(*node) : storer.StorePlain(*node);
}

}  // namespace onnxopt

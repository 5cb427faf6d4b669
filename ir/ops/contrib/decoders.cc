// GroupQueryAttention and RotaryEmbedding, as the builders of language models write them.
#include "ir/ops/contrib/decoders.h"

#include <limits>

#include "ir/ops/contrib/contrib.h"

namespace onnxopt::contrib {
namespace {

absl::Status InferRotary(Site& site) {
  RETURN_IF_ERROR(site.CheckRank(0, 3, 4));
  RETURN_IF_ERROR(site.CheckRank(1, 0, 2));
  RETURN_IF_ERROR(site.CheckRank(2, 2));
  if (site.shape(2) != nullptr) RETURN_IF_ERROR(site.CheckShape(3, *site.shape(2)));
  if (site.dtype(1) == DType::kInt32) return Invalid("its positions must be int64");
  return site.Set(site[0].shape);
}

Value* ExpandRotary(Expansion& b) {
  constexpr int64_t kMostPairs = 1 << 16;
  NeedOpset(b, 11);
  const bool packed = b.rank() == 3;
  const int64_t pairs = KnownSize(b, 2, 1);
  if (b.rank() < 0 || b.in()[1].rank() < 0 || pairs < 1 || pairs > kMostPairs) return nullptr;
  const int64_t rotated = b.node().GetInt("rotary_embedding_dim", 0);
  if (rotated != 0 && rotated != 2 * pairs) return nullptr;
  Value* x = b.input(0);
  Value* positions = b.input(1);
  if (b.in()[1].rank() < 2) {
    positions = Unsqueeze(b, b.Op("Add", Iota(b, Length(b, x, packed ? 1 : 2)), positions), {0});
  }
  const int64_t heads = b.node().GetInt("num_heads", 0);
  if (packed)
    x = rotated != 0 ? Reshape(b, x, {0, 0, heads, -1}) : Reshape(b, x, {0, 0, -1, 2 * pairs});

  const auto rows_of = [&](int slot) {
    return Unsqueeze(b, Gather(b, b.input(slot), positions), {packed ? 2 : 1});
  };
  Value* cosines = rows_of(2);
  Value* y =
      Rotated(b, x, b.dtype(), cosines, rows_of(3), pairs,
              {.interleaved = b.node().GetInt("interleaved", 0) != 0, .partial = rotated != 0});
  return packed ? b.Op("Reshape", y, b.Op("Shape", b.input(0))) : y;
}

// The present has the length of the past where that is a buffer with room to spare.
absl::Status InferGrouped(Site& site) {
  RETURN_IF_ERROR(site.CheckRank(kQ, 3));
  if (!site.has(kLastKeys) || !site.has(kTotal)) {
    return Invalid("seqlens_k and total_sequence_length are missing");
  }
  ASSIGN_OR_RETURN(const Grouping g, ReadGrouping(site));
  ASSIGN_OR_RETURN(const Dim total, site.Scalar(kTotal));
  const Dim batch = site.dim(kQ, 0);
  const Dim queries = site.dim(kQ, 1);
  const bool has_past = site.has(kPastK);
  const bool plain_cache = site.node().GetInt("kv_cache_bit_width", 0) == 0;
  const Shape past = {batch, g.kv_heads, has_past ? site.dim(kPastK, 2) : 0,
                      plain_cache ? g.size : site.dim(kPastK, 3)};
  for (const int slot : {kK, kV}) {
    RETURN_IF_ERROR(site.CheckShape(slot, {batch, site.dim(slot, 1), g.size * g.kv_heads}));
    RETURN_IF_ERROR(site.CheckShape(slot + kPastK - kK, past));
    RETURN_IF_ERROR(site.Set(slot, site.dtype(has_past ? kPastK : kQ),
                             Shape{batch, g.kv_heads, Max(past[2], total), past[3]}));
  }
  RETURN_IF_ERROR(site.Set(3, site.dtype(kQ), Shape{batch, g.heads, queries, total}));
  return site.Set(Shape{batch, queries, g.size * g.heads});
}

// The heads that share a key are taken as further queries of one head, so no key is repeated.
class GroupedExpansion {
 public:
  GroupedExpansion(Expansion& b, int64_t heads, int64_t kv_heads, int64_t size)
      : b_(b),
        heads_(heads),
        kv_heads_(kv_heads),
        size_(size),
        batch_(Length(b, b.input(kQ), 0)),
        queries_(Length(b, b.input(kQ), 1)),
        rows_(b.Op("Mul", queries_, Int(b, heads / kv_heads))),
        total_(b.Cast(Reshape(b, b.input(kTotal), {}), DType::kInt64)),
        room_(b.in().has(kPastK) ? Length(b, b.input(kPastK), 2) : Int(b, 0)),
        keys_(b.Op("Max", room_, total_)),
        key_positions_(Iota(b, keys_)) {
    Value* last = b.Op("Reshape", b.input(kLastKeys), Sizes(b, {batch_, 1}));
    lengths_ = b.Add("Add", {b.Cast(last, DType::kInt64), Int(b, 1)});
    // A first prompt that is padded on the right has fewer keys than queries, and no past.
    pasts_ = b.Add("Max", {b.Op("Sub", lengths_, queries_), Int(b, 0)});
    positions_ = b.Op("Add", pasts_, Iota(b, queries_));
  }

  Value* Build() {
    std::vector<Value*> qkv = {b_.input(kQ), b_.input(kK), b_.input(kV)};
    if (!b_.in().has(kK)) {
      const int64_t narrow = kv_heads_ * size_;
      std::ranges::copy(Split(b_, qkv[0], 2, {heads_ * size_, narrow, narrow}), qkv.begin());
    }
    if (b_.node().GetInt("do_rotary", 0) == 1) {
      Value* angles = RotaryPositions();
      qkv[0] = Rotate(qkv[0], angles, heads_);
      qkv[1] = Rotate(qkv[1], angles, kv_heads_);
    }
    Value* sources = CacheSources();
    Value* k = Present(b_.input(kPastK), qkv[1], sources);
    Value* v = Present(b_.input(kPastV), qkv[2], sources);
    b_.SetResult(1, k);
    b_.SetResult(2, v);
    Value* q = Grouped(SplitHeads(b_, qkv[0], heads_, size_));
    Value* weights = Weigh(Scores(b_, q, k, size_, b_.dtype()));
    return JoinHeads(b_, Ungrouped(b_.Op("MatMul", weights, v)), heads_, size_);
  }

 private:
  // Between [batch, heads, queries, n] and [batch, kv_heads, rows, n].
  Value* Grouped(Value* x) { return b_.Op("Reshape", x, Sizes(b_, {0, kv_heads_, rows_, 0})); }
  Value* Ungrouped(Value* x) { return b_.Op("Reshape", x, Sizes(b_, {0, heads_, queries_, 0})); }

  // A first prompt counts on from its first position.
  Value* RotaryPositions() {
    Value* given = b_.input(kPositions);
    if (given == nullptr) return positions_;
    Value* first = Slice(b_, Reshape(b_, given, {-1}), 0, 0, 1);
    Value* counted = b_.Op("Add", positions_, first);
    return b_.Where(b_.Op("Equal", queries_, total_), counted, given);
  }

  Value* Rotate(Value* x, Value* positions, int64_t heads) {
    return b_.Add("com.microsoft:RotaryEmbedding",
                  {x, positions, b_.input(kCosines), b_.input(kSines)},
                  {{"interleaved", b_.node().GetInt("rotary_interleaved", 0)},
                   {"num_heads", heads},
                   {"rotary_embedding_dim", 2 * KnownSize(b_, kCosines, 1)}});
  }

  // Where each row of the present, [batch, kv_heads, keys], comes from. A head's rows are numbered
  // through its past, its new rows and one of zeros. A length that the cache cannot have gives a
  // row out of range, which fails the run.
  Value* CacheSources() {
    Value* zeros = b_.Op("Add", room_, queries_);
    Value* fresh = b_.Op("Min", b_.Op("Add", b_.Op("Sub", key_positions_, pasts_), room_), zeros);
    Value* source = b_.Where(b_.Op("Less", key_positions_, pasts_), key_positions_, fresh);
    Value* wrong =
        b_.Add("Or", {b_.Op("Greater", lengths_, keys_), b_.Op("Greater", pasts_, room_)});
    wrong = b_.Op("Or", wrong, b_.Op("Less", lengths_, Int(b_, 1)));
    source = b_.Where(wrong, Int(b_, int64_t{1} << 60), source);
    Value* head = Iota(b_, b_.Op("Mul", batch_, Int(b_, kv_heads_)));
    Value* starts = b_.Op("Mul", head, b_.Op("Add", zeros, Int(b_, 1)));
    starts = b_.Op("Reshape", starts, Sizes(b_, {batch_, kv_heads_, 1}));
    return b_.Op("Add", starts, Unsqueeze(b_, source, {1}));
  }

  Value* Present(Value* past, Value* fresh, Value* sources) {
    // This fails the run unless there are as many keys as queries.
    fresh = b_.Op("Reshape", fresh, Sizes(b_, {0, queries_, kv_heads_, size_}));
    std::vector<Value*> parts = {
        past, Permute(b_, fresh, {0, 2, 1, 3}),
        b_.Add("Expand", {b_.Number(0), Sizes(b_, {batch_, kv_heads_, 1, size_})})};
    std::erase(parts, nullptr);
    return Gather(b_, b_.Add("Flatten", {Concat(b_, parts, 2)}, {{"axis", int64_t{3}}}), sources);
  }

  // [batch, 1, rows, keys]
  Value* Visible() {
    Value* ends = b_.Op("Min", b_.Op("Add", positions_, Int(b_, 1)), lengths_);
    ends = Unsqueeze(b_, b_.Op("Tile", ends, b_.Ints({1, heads_ / kv_heads_})), {1, 3});
    Value* visible = b_.Op("Less", key_positions_, ends);
    const int64_t window = b_.node().GetInt("local_window_size", -1);
    if (window < 0) return visible;
    Value* old = b_.Op("Less", key_positions_, b_.Op("Sub", ends, Int(b_, window)));
    return b_.Op("And", visible, b_.Op("Not", old));
  }

  // From [batch or 1, heads or 1, queries or 1, n].
  Value* ForEachRow(Value* x) {
    return Grouped(b_.Op("Expand", x, Sizes(b_, {batch_, heads_, queries_, 1})));
  }

  Value* Weigh(Value* scores) {
    if (const float cap = b_.node().GetFloat("softcap", 0); cap > 0) {
      scores = b_.Op("Mul", b_.Op("Tanh", b_.Op("Div", scores, cap)), cap);
    }
    Value* added = b_.input(kAddedScores);
    if (added != nullptr) {
      // It need not cover the spare room of the cache.
      Value* last = b_.Add("Sub", {Length(b_, added, 3), Int(b_, 1)});
      added = ForEachRow(Gather(b_, added, b_.Op("Min", key_positions_, last), 3));
    }
    Value* visible = Visible();
    Value* hidden = b_.Number(-std::numeric_limits<double>::infinity());
    scores = Plus(b_, b_.Where(visible, scores, hidden), added);
    Value* weights = nullptr;
    if (b_.in().has(kSinks) || b_.node().GetInt("smooth_softmax", 0) == 1) {
      // A sink is one more score, whose weight goes to no value.
      Value* sinks = b_.in().has(kSinks) ? Unsqueeze(b_, b_.input(kSinks), {1, 2}) : b_.Number(0);
      weights =
          Slice(b_, SoftmaxOfScores(b_, Concat(b_, {scores, ForEachRow(sinks)}, 3)), 3, 0, -1);
    } else {
      weights = SoftmaxOfScores(b_, scores);
    }
    if (const int64_t stage = b_.node().GetInt("qk_output", 0); stage != 0) {
      Value* shown = Ungrouped(stage == 1 ? b_.Where(visible, scores, b_.Number(0)) : weights);
      b_.SetResult(3, b_.Add("Slice", {shown, b_.Ints({0}), Sizes(b_, {total_}), b_.Ints({3})}));
    }
    return weights;
  }

  Expansion& b_;
  int64_t heads_;
  int64_t kv_heads_;
  int64_t size_;
  // Scalars.
  Value* batch_;
  Value* queries_;
  Value* rows_;
  Value* total_;
  Value* room_;
  Value* keys_;
  Value* key_positions_;  // [keys]
  Value* lengths_;        // [batch, 1]: with the new keys,
  Value* pasts_;          // and without them.
  Value* positions_;      // [batch, queries]
};

Value* ExpandGrouped(Expansion& b) {
  NeedOpset(b, 12);
  if (const std::string why = WhyNotExpandGrouped(b.in()); !why.empty()) return Refuse(b, why);
  const absl::StatusOr<Grouping> g = ReadGrouping(b.in());
  return GroupedExpansion(b, g->heads, g->kv_heads, *g->size.constant()).Build();
}

Work GroupedWork(const Operands& in, double results) {
  const double past = in.has(kPastK) ? EstimateAxis(in[kPastK], 2) : 0;
  return Dense(2 * results * (past + EstimateAxis(in[kQ], 1)));
}

}  // namespace

absl::StatusOr<Grouping> ReadGrouping(const Operands& in) {
  const int64_t heads = in.node().GetInt("num_heads", 0);
  const int64_t kv_heads = in.node().GetInt("kv_num_heads", 0);
  if (kv_heads < 1 || heads < 1 || heads > INT32_MAX || heads % kv_heads != 0) {
    return Invalid("num_heads must be a multiple of kv_num_heads");
  }
  if (in.has(kK) != in.has(kV) || in.has(kPastK) != in.has(kPastV)) {
    return Invalid("keys and values must be given together");
  }
  const int64_t in_query = in.has(kK) ? heads : heads + 2 * kv_heads;
  const Dim width = in[kQ].rank() == 3 ? in.shape(kQ)->back() : Dim::Unknown();
  if (Differ(FloorMod(width, in_query), 0) || width == 0) {
    return Invalid("the query ", in[kQ].ToString(), " does not hold ", in_query, " heads");
  }
  const bool by_past = !width.is_constant() && in[kPastK].rank() == 4;
  return Grouping{heads, kv_heads, by_past ? in.shape(kPastK)->back() : FloorDiv(width, in_query)};
}

std::string WhyNotExpandGrouped(const Operands& in) {
  const Node& node = in.node();
  for (const char* name : {"k_quant_type", "v_quant_type"}) {
    if (node.GetString(name, "NONE") != "NONE")
      return absl::StrCat("a quantised cache (", name, ")");
  }
  if (in.has(kKeyScale) || in.has(kValueScale) || node.GetInt("kv_cache_bit_width", 0) != 0 ||
      (in.has(kPastK) && in.dtype(kPastK) != in.dtype(kQ))) {
    return "a quantised cache (k_scale, v_scale, kv_cache_bit_width)";
  }
  if (node.GetInt("causal", 1) != 1) return "attention that is not causal";
  if (node.GetInt("sliding_window_cache", 0) != 0) return "sliding_window_cache";
  if (node.GetInt("local_window_size", -1) == 0) return "local_window_size=0";
  if (const int64_t stage = node.GetInt("qk_output", 0); stage < 0 || stage > 2) {
    return absl::StrCat("qk_output=", stage);
  }
  const bool has_tables = in[kCosines].rank() == 2 && in.has(kSines) &&
                          in.shape(kCosines)->back().constant().value_or(0) > 0;
  if (node.GetInt("do_rotary", 0) == 1 && !has_tables) {
    return "do_rotary=1 without cosines and sines of a known width";
  }
  if (in[kK].rank() == 3 && in[kQ].rank() == 3 && Differ((*in.shape(kK))[1], (*in.shape(kQ))[1])) {
    return "a key of another length than the query";
  }
  const absl::StatusOr<Grouping> g = ReadGrouping(in);
  return g.ok() && g->size.is_constant() ? "" : "a head of unknown size";
}

Value* Rotated(Expansion& b, Value* x, DType dtype, Value* cosines, Value* sines, int64_t pairs,
               Pairing how) {
  // For each element of a head: its angle, its partner, and the sign of that.
  std::vector<int64_t> angles, partners;
  std::vector<double> signs;
  for (int64_t i = 0; i < 2 * pairs; ++i) {
    angles.push_back(how.interleaved ? i / 2 : i % pairs);
    partners.push_back(how.interleaved ? i ^ 1 : (i + pairs) % (2 * pairs));
    signs.push_back(partners.back() > i ? -1 : 1);
  }
  const auto by_element = [&](Value* table) {
    return how.by_pair ? Gather(b, table, b.Ints(angles), 3) : table;
  };
  Value* part = how.partial ? Slice(b, x, 3, 0, 2 * pairs) : x;
  sines = b.Add("Mul", {by_element(sines), b.Constant(dtype, {2 * pairs}, signs)});
  Value* y = b.Add("Add", {b.Op("Mul", part, by_element(cosines)),
                           b.Op("Mul", Gather(b, part, b.Ints(partners), 3), sines)});
  return how.partial ? Concat(b, {y, Slice(b, x, 3, 2 * pairs, INT32_MAX)}, 3) : y;
}

void AddDecoderOps(OpRegistry& ops) {
  // clang-format off
  // ONNX Runtime's kernels make nothing of `scale`, and `is_packed_batching` only lifts a check.
  Define(ops, {.name = "com.microsoft:RotaryEmbedding",
               .inputs = {.required = 4, .same_type = SlotsOf(0, 2, 3), .integers = SlotsOf(1), .most = 4},
               .attributes = {Integer("interleaved"), Integer("is_packed_batching"), Integer("num_heads"),
                              Integer("rotary_embedding_dim"), {"scale", 1.0F}},
               .infer = InferRotary, .traits = kHostKernel, .expand = ExpandRotary});
  Define(ops, {.name = "com.microsoft:GroupQueryAttention",
               .inputs = {.same_type = SlotsOf(kQ, kK, kV, kCosines, kSines, kAddedScores, kSinks),
                          .integers = SlotsOf(kLastKeys, kTotal, kPositions), .host = SlotsOf(kTotal),
                          .most = kValueScale + 1},
               .attributes = {Required("num_heads"), Required("kv_num_heads"), {"scale", 0.0F},
                              {"softcap", 0.0F}, Integer("do_rotary"), Integer("rotary_interleaved"),
                              Integer("local_window_size", -1), Integer("smooth_softmax", -1),
                              Integer("qk_output"), Text("k_quant_type", "NONE"),
                              Text("v_quant_type", "NONE"), Integer("kv_cache_bit_width"),
                              Integer("causal", 1), Integer("sliding_window_cache"),
                              {"qk_norm_epsilon", 1e-6F}},
               .infer = InferGrouped, .cost = {.work = GroupedWork}, .expand = ExpandGrouped});
  // clang-format on
}

}  // namespace onnxopt::contrib

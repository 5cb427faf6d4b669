// Attention, QAttention and MultiHeadAttention: attention under the masks of encoders.
#include <cmath>
#include <limits>

#include "ir/ops/contrib/contrib.h"
#include "onnxopt/elements.h"

namespace onnxopt::contrib {
namespace {

constexpr float kUsualFilter = -10000;

// Queries, keys and values as [batch, heads, length, size], and what hides keys from queries.
struct Attending {
  DType dtype;
  Value* q = nullptr;
  Value* k = nullptr;
  Value* v = nullptr;
  int64_t size = -1;
  int64_t value_size = -1;
  int mask_slot = -1;
  Value* bias = nullptr;
  Value* past_length = nullptr;
};

absl::StatusOr<int64_t> ReadHeads(const Node& node) {
  const int64_t heads = node.GetInt("num_heads", 0);
  if (heads < 1 || heads > INT32_MAX) return Invalid("num_heads must be positive");
  return heads;
}

// A vector has each sample's number of keys. One of twice that length goes on with each first key.
Value* KeptByBounds(Expansion& b, const Attending& a, Value* keys) {
  Value* bounds = b.Cast(b.input(a.mask_slot), DType::kInt64);
  const Shape* input = b.in().shape(0);
  if (input != nullptr && b.in().shape(a.mask_slot)->front() == input->front()) {
    return b.Op("Less", keys, Unsqueeze(b, bounds, {1, 2, 3}));
  }
  Value* batch = Length(b, a.q, 0);
  Value* samples = Unsqueeze(b, Iota(b, batch), {1, 2, 3});
  Value* before_end = b.Op("Less", keys, Gather(b, bounds, samples));
  Value* more = b.Op("Sub", Length(b, bounds, 0), batch);
  Value* has_starts = b.Cast(b.Op("Equal", more, batch), DType::kInt64);
  Value* starts = b.Op("Mul", Gather(b, bounds, b.Op("Add", samples, more)), has_starts);
  return b.Op("And", before_end, b.Op("Not", b.Op("Less", keys, starts)));
}

// All that is added to the scores, as one operand so that the attention fuses. It may be null.
Value* AddedMask(Expansion& b, const Attending& a) {
  const double lowest = a.dtype == DType::kFloat16 ? -65504 : -3.3895313892515355e38;
  Value* zero = b.Scalar(a.dtype, 0);
  Value* keys = Iota(b, Length(b, a.k, 2));
  Value* mask = nullptr;
  if (b.in().has(a.mask_slot)) {
    const int rank = b.in()[a.mask_slot].rank();
    if (rank < 1 || rank > 3) return Refuse(b, "a mask of ", b.in()[a.mask_slot].ToString());
    const auto flagged = [&](absl::Span<const int64_t> axes) {
      Value* flags = Unsqueeze(b, b.input(a.mask_slot), axes);
      return b.Op("Greater", flags, b.Scalar(DType::kInt32, 0));
    };
    Value* kept = rank == 1 ? KeptByBounds(b, a, keys) : rank == 2 ? flagged({1, 2}) : flagged({1});
    const double filter = b.node().GetFloat("mask_filter_value", kUsualFilter);
    mask =
        b.Where(kept, zero, b.Scalar(a.dtype, IsHalf(a.dtype) ? std::max(filter, lowest) : filter));
  }
  if (b.node().GetInt("unidirectional", 0) == 1) {
    Value* count = Length(b, a.q, 2);
    Value* rows = Unsqueeze(b, Iota(b, count), {1});
    Value* queries = Plus(b, rows, a.past_length);
    if (b.node().op == "MultiHeadAttention") {
      // There may be more new keys than queries, and the last query sees them all.
      Value* is_last = b.Op("Equal", rows, b.Op("Sub", count, Int(b, 1)));
      queries = b.Where(is_last, Int(b, INT32_MAX), queries);
    }
    Value* hidden = b.Scalar(a.dtype, IsHalf(a.dtype) ? -std::numeric_limits<double>::infinity()
                                                      : std::numeric_limits<float>::lowest());
    mask = b.Where(b.Op("Greater", keys, queries), hidden, mask != nullptr ? mask : zero);
  }
  return mask != nullptr ? Plus(b, mask, a.bias) : a.bias;
}

// The masked scores go to the output `scores_slot`.
Value* Attend(Expansion& b, const Attending& a, int scores_slot) {
  Value* mask = AddedMask(b, a);
  Value* scores = Plus(b, Scores(b, a.q, a.k, a.size, a.dtype), mask);
  b.SetResult(scores_slot, scores);
  Value* heads = b.Op("MatMul", SoftmaxOfScores(b, scores), a.v);
  return JoinHeads(b, heads, b.node().GetInt("num_heads", 0), a.value_size);
}

// Attention and QAttention project their input themselves, and stack the keys and values of a past.
struct Projection {
  int mask_slot;
  int past_slot;
  int type_slot;
};
Projection ProjectionOf(const Node& node) {
  return node.op == "QAttention" ? Projection{5, 8, 2} : Projection{3, 4, 0};
}

absl::StatusOr<Shape> ProjectedWidths(const Operands& in) {
  ASSIGN_OR_RETURN(const int64_t heads, ReadHeads(in.node()));
  const Dim all = in[1].rank() == 2 ? in.shape(1)->back() : Dim::Unknown();
  Shape widths = ToShape(in.node().GetInts("qkv_hidden_sizes"));
  if (widths.empty()) widths.assign(3, FloorDiv(all, 3));
  const auto is_uneven = [&](const Dim& width) {
    return Below(width, 1) || Differ(FloorMod(width, heads), 0);
  };
  if (widths.size() != 3 || Differ(widths[0], widths[1]) ||
      std::ranges::any_of(widths, is_uneven) || Differ(widths[0] + widths[1] + widths[2], all)) {
    return Invalid("the weights ", in[1].ToString(),
                   " do not split into queries, keys and values of ", heads, " heads");
  }
  return widths;
}

absl::Status InferProjected(Site& site) {
  const auto [mask_slot, past_slot, type_slot] = ProjectionOf(site.node());
  RETURN_IF_ERROR(site.CheckRank(0, 3));
  RETURN_IF_ERROR(site.CheckShape(1, {site.dim(0, 2), site.dim(1, 1)}));
  RETURN_IF_ERROR(site.CheckShape(2, {site.dim(1, 1)}));
  ASSIGN_OR_RETURN(const Shape widths, ProjectedWidths(site));
  const int64_t heads = site.node().GetInt("num_heads", 0);
  Shape present = {2, site.dim(0, 0), heads, 0, FloorDiv(widths[1], heads)};
  if (site.has(past_slot)) present[3] = site.dim(past_slot, 3);
  RETURN_IF_ERROR(site.CheckShape(past_slot, present));
  if (site.node().GetInt("past_present_share_buffer", 0) == 0) {
    present[3] = present[3] + site.dim(0, 1);
  }
  RETURN_IF_ERROR(site.Set(1, site.dtype(type_slot), present));
  return site.Set(0, site.dtype(type_slot), Shape{site.dim(0, 0), site.dim(0, 1), widths[2]});
}

Value* ExpandProjected(Expansion& b) {
  NeedOpset(b, 11);
  for (const char* name : {"do_rotary", "past_present_share_buffer"}) {
    if (b.node().GetInt(name, 0) != 0) return Refuse(b, name, "=1");
  }
  const std::optional<Dims> widths = ToDims(ProjectedWidths(b.in()).value_or(Shape()));
  if (!widths || widths->empty()) return Refuse(b, "a matrix of weights of unknown size");
  const auto [mask_slot, past_slot, type_slot] = ProjectionOf(b.node());
  const int64_t heads = b.node().GetInt("num_heads", 0);
  Attending a = {.dtype = b.in().dtype(type_slot),
                 .size = (*widths)[0] / heads,
                 .value_size = (*widths)[2] / heads,
                 .mask_slot = mask_slot};
  Value* projected = nullptr;
  if (b.node().op == "QAttention") {
    projected = MultiplyLevels(b, {b.input(0), b.input(3), b.input(6)},
                               {b.input(1), b.input(4), b.input(7)});
    if (a.dtype != DType::kFloat32) projected = b.Cast(projected, a.dtype);
  } else {
    projected = b.Op("MatMul", b.input(0), b.input(1));
    a.bias = b.input(5);
  }
  const auto parts = Split(b, Plus(b, projected, b.input(2)), 2, *widths);
  a.q = SplitHeads(b, parts[0], heads, a.size);
  a.k = SplitHeads(b, parts[1], heads, a.size);
  a.v = SplitHeads(b, parts[2], heads, a.value_size);
  if (Value* past = b.input(past_slot)) {
    a.past_length = Length(b, past, 3);
    a.k = Concat(b, {Gather(b, past, Int(b, 0)), a.k}, 2);
    a.v = Concat(b, {Gather(b, past, Int(b, 1)), a.v}, 2);
  }
  b.SetResult(1, Concat(b, {Unsqueeze(b, a.k, {0}), Unsqueeze(b, a.v, {0})}, 0));
  return Attend(b, a, /*scores_slot=*/2);
}

Work ProjectedWork(const Operands& in, double results) {
  return Dense(EstimateElements(in[0]) * EstimateAxis(in[1], 1) +
               2 * results * EstimateAxis(in[0], 1));
}

enum MultiHeadSlot : uint8_t {
  kQuery,
  kKey,
  kValue,
  kBias,
  kMask,
  kScoreBias,
  kPastKey,
  kPastValue
};

// The queries (0), keys (1) or values (2) of MultiHeadAttention, which may share an input.
struct Part {
  int slot;
  int rank;
  int index;  // Along axis 3, at rank 5.
  Dim length;
  Dim size;
};

absl::StatusOr<Part> ReadPart(const Operands& in, int which) {
  ASSIGN_OR_RETURN(const int64_t heads, ReadHeads(in.node()));
  const int slot = in.has(which) ? which : in.has(kKey) ? kKey : kQuery;
  const int rank = in[slot].rank();
  if (rank < 0) return Part{slot, rank, which - slot, Dim::Unknown(), Dim::Unknown()};
  const Shape& shape = *in.shape(slot);
  const bool shared = slot != kValue && !in.has(slot + 1);
  const bool fits = shared ? rank == 5 && !Differ(shape[2], heads) && !Differ(shape[3], 3 - slot)
                    : rank == 4 ? slot != kQuery && !Differ(shape[1], heads)
                                : rank == 3 && !Differ(FloorMod(shape[2], heads), 0);
  if (!fits)
    return Invalid("input ", slot, ", ", in[slot].ToString(), ", does not hold ", heads, " heads");
  return Part{slot, rank, which - slot, shape[rank == 4 ? 2 : 1],
              rank == 3 ? FloorDiv(shape[2], heads) : shape.back()};
}

absl::Status InferMultiHead(Site& site) {
  ASSIGN_OR_RETURN(const Part q, ReadPart(site, kQuery));
  ASSIGN_OR_RETURN(const Part k, ReadPart(site, kKey));
  ASSIGN_OR_RETURN(const Part v, ReadPart(site, kValue));
  if (Differ(q.size, k.size) || Differ(k.length, v.length)) {
    return Invalid("its queries, keys and values do not fit each other");
  }
  if (site.has(kPastKey) != site.has(kPastValue)) {
    return Invalid("past_key and past_value must be given together");
  }
  const Dim heads = site.node().GetInt("num_heads", 0);
  const Dim batch = site.dim(kQuery, 0);
  const Dim past = site.has(kPastKey) ? site.dim(kPastKey, 2) : 0;
  RETURN_IF_ERROR(site.CheckShape(kBias, {(q.size + k.size + v.size) * heads}));
  RETURN_IF_ERROR(site.CheckShape(kPastKey, {batch, heads, past, q.size}));
  RETURN_IF_ERROR(site.CheckShape(kPastValue, {batch, heads, past, v.size}));
  const Dim keys = site.has(kPastKey) && site.has(8) ? past : past + k.length;
  RETURN_IF_ERROR(site.Set(1, site.dtype(0), Shape{batch, heads, keys, q.size}));
  RETURN_IF_ERROR(site.Set(2, site.dtype(0), Shape{batch, heads, keys, v.size}));
  RETURN_IF_ERROR(site.Set(3, site.dtype(0), Shape{batch, heads, q.length, keys}));
  return site.Set(Shape{batch, q.length, v.size * heads});
}

Value* ExpandMultiHead(Expansion& b) {
  NeedOpset(b, 11);
  if (b.in().has(8)) return Refuse(b, "the input past_sequence_length");
  if (b.in().has(9)) return Refuse(b, "the input cache_indirection");
  const int64_t heads = b.node().GetInt("num_heads", 0);
  Attending a = {.dtype = b.dtype(), .mask_slot = kMask, .bias = b.input(kScoreBias)};
  const auto size_of = [&](int which) {
    const absl::StatusOr<Part> part = ReadPart(b.in(), which);
    return part.ok() ? part->size.constant().value_or(-1) : -1;
  };
  a.size = std::max(size_of(kQuery), size_of(kKey));
  a.value_size = size_of(kValue);
  const int64_t biases = KnownSize(b, kBias, 0);
  if (b.in().has(kBias) && a.size < 0) return Refuse(b, "a bias for heads of unknown size");
  if (a.value_size < 0 && biases > 0) a.value_size = biases / heads - 2 * a.size;
  for (const auto& [which, result] : {std::pair(kQuery, &a.q), {kKey, &a.k}, {kValue, &a.v}}) {
    const absl::StatusOr<Part> part = ReadPart(b.in(), which);
    if (!part.ok() || (part->rank < 0 && which != kQuery)) {
      return Refuse(b, "a key or a value of unknown rank");
    }
    Value* x = b.input(part->slot);
    // Keys and values that come as heads are those of an earlier run, and have their bias.
    if (part->rank != 4) {
      const int64_t size = which == kValue ? a.value_size : a.size;
      if (part->rank == 5) {
        x = Reshape(b, Gather(b, x, Int(b, part->index), 3), {0, 0, size < 0 ? -1 : heads * size});
      }
      if (Value* bias = b.input(kBias)) {
        const int64_t first = heads * a.size * which;
        x = b.Op("Add", x,
                 Slice(b, bias, 0, first, which == kValue ? INT32_MAX : first + heads * size));
      }
      x = SplitHeads(b, x, heads, size);
    }
    *result = x;
  }
  if (b.in().has(kPastKey)) {
    a.past_length = Length(b, b.input(kPastKey), 2);
    a.k = Concat(b, {b.input(kPastKey), a.k}, 2);
    a.v = Concat(b, {b.input(kPastValue), a.v}, 2);
  }
  b.SetResult(1, a.k);
  b.SetResult(2, a.v);
  return Attend(b, a, /*scores_slot=*/3);
}

Work MultiHeadWork(const Operands& in, double results) {
  const Fact& keys = in[in.has(kKey) ? kKey : kQuery];
  const double past = in.has(kPastKey) ? EstimateAxis(in[kPastKey], 2) : 0;
  return Dense(2 * results * (past + EstimateAxis(keys, keys.rank() == 4 ? 2 : 1)));
}

}  // namespace

Value* SplitHeads(Expansion& b, Value* x, int64_t heads, int64_t size) {
  return Permute(b, Reshape(b, x, {0, 0, heads, size}), {0, 2, 1, 3});
}

Value* JoinHeads(Expansion& b, Value* x, int64_t heads, int64_t size) {
  return Reshape(b, Permute(b, x, {0, 2, 1, 3}), {0, 0, size < 0 ? -1 : heads * size});
}

// The queries are scaled first, since unscaled products may overflow in half precision.
Value* Scores(Expansion& b, Value* q, Value* k, int64_t size, DType dtype) {
  const float given = b.node().GetFloat("scale", 0);
  if (given != 0 || size > 0) {
    q = b.Op("Mul", q, b.Scalar(dtype, given != 0 ? given : 1 / std::sqrt(size)));
  } else {
    q = b.Op("Div", q, b.Op("Sqrt", b.Cast(Length(b, q, 3), dtype)));
  }
  return b.Op("MatMul", q, Permute(b, k, {0, 1, 3, 2}));
}

void AddAttentionOps(OpRegistry& ops) {
  // clang-format off
  std::vector<Attribute> attributes = {Required("num_heads"), Integer("unidirectional"),
                                       {"scale", 0.0F}, {"mask_filter_value", kUsualFilter}};
  Define(ops, {.name = "com.microsoft:MultiHeadAttention",
               .inputs = {.same_type = SlotsOf(0, 1, 2, 3, 5, 6, 7), .integers = SlotsOf(4), .most = 10},
               .attributes = attributes, .infer = InferMultiHead, .cost = {.work = MultiHeadWork},
               .expand = ExpandMultiHead});
  attributes.insert(attributes.end(), {Integer("do_rotary"), Integer("past_present_share_buffer")});
  Define(ops, {.name = "com.microsoft:QAttention",
               .inputs = {.required = 5, .same_type = SlotsOf(2, 3, 4, 8), .integers = SlotsOf(5), .most = 9},
               .attributes = attributes, .infer = InferProjected, .traits = kTypeBound,
               .cost = {.work = ProjectedWork}, .expand = ExpandProjected});
  attributes.insert(attributes.end(), {Integers("qkv_hidden_sizes"), Integer("rotary_embedding_dim")});
  Define(ops, {.name = "com.microsoft:Attention",
               .inputs = {.required = 2, .same_type = SlotsOf(0, 1, 2, 4, 5), .integers = SlotsOf(3), .most = 7},
               .attributes = attributes, .infer = InferProjected, .cost = {.work = ProjectedWork},
               .expand = ExpandProjected});
  // clang-format on
}

}  // namespace onnxopt::contrib

// WriteRows and Attend in ONNX's operators, which is how a file defines them to other runtimes.
#include <limits>

#include "ir/ops/contrib/contrib.h"
#include "ir/ops/defs/family.h"
#include "ir/ops/state.h"

namespace onnxopt {
namespace blocks {
namespace {

// As [samples, heads, tokens, width].
Value* RotatedSource(Expansion& b, int job) {
  const Node& node = b.node();
  Value* x = b.input(rows::SourceSlot(job));
  if (rows::OfJob(node, "forms", job) == rows::kTokensFirst) x = Permute(b, x, {0, 2, 1, 3});
  if (const int64_t heads = rows::OfJob(node, "heads", job); heads > 0) {
    const int64_t first = rows::OfJob(node, "first_heads", job);
    x = Slice(b, x, 1, first, first + heads);
  }
  if (rows::OfJob(node, "rotated", job) == 0) return x;
  const int64_t angles = node.GetInt("angles", 0);
  const int64_t columns = KnownSize(b, rows::kCosines, -1);
  if (columns < 0) return Refuse(b, "a table of unknown width");
  const int64_t pairs = angles == rows::kEachElement ? columns / 2 : columns;
  return contrib::Rotated(b, x, b.in().dtype(rows::kCosines), b.input(rows::kCosines),
                          b.input(rows::kSines), pairs,
                          {.interleaved = angles == rows::kEachInterleavedPair,
                           .by_pair = angles != rows::kEachElement,
                           .partial = KnownSize(b, rows::SourceSlot(job), 3) != 2 * pairs});
}

// Each row of the result is gathered from the cache, the new rows, or one row of zeros.
Value* Overwritten(Expansion& b, Value* cache, Value* fresh, DType dtype) {
  Value* past = Length(b, cache, 0);
  Value* tokens = Length(b, fresh, 0);
  Value* samples = Length(b, fresh, 1);
  Value* length = past;
  if (Value* total = b.input(rows::kTotal)) {
    length = b.Op("Max", past, b.Cast(Reshape(b, total, {}), DType::kInt64));
  }
  Value* position = Unsqueeze(b, Iota(b, length), {1});
  Value* token = b.Op("Sub", position, b.input(rows::kStarts));
  if (b.node().GetInt("circular", 0) != 0) token = b.Op("Mod", token, length);
  Value* is_new = b.Add("And", {b.Op("Less", Int(b, -1), token), b.Op("Less", token, tokens)});
  Value* old = b.Where(b.Op("Less", position, past), position, b.Op("Add", past, tokens));
  Value* source = b.Where(is_new, b.Op("Add", past, token), old);
  source = b.Add("Add", {b.Op("Mul", source, samples), Iota(b, samples)});

  Value* row = Slice(b, b.Op("Shape", fresh), 0, 1, INT32_MAX);
  Value* zeros = b.Add("Expand", {b.Scalar(dtype, 0), Concat(b, {b.Ints({1}), row}, 0)});
  Value* all = b.Add("Flatten", {Concat(b, {cache, fresh, zeros}, 0)}, {{"axis", int64_t{2}}});
  return b.Op("Reshape", Gather(b, all, source), Concat(b, {Sizes(b, {length}), row}, 0));
}

// Each sample's queries are the last of its keys.
Value* AttendToLengths(Expansion& b, Value* k, Value* v) {
  const int64_t heads = KnownSize(b, 0, 1);
  const int64_t shared = KnownSize(b, 1, 2);
  if (heads < 1 || shared < 1) return Refuse(b, "an unknown number of heads");
  std::vector<int64_t> owners(heads);
  for (int64_t head = 0; head < heads; ++head) owners[head] = head / (heads / shared);
  Value* queries = Length(b, b.input(0), 2);
  Value* keys = Iota(b, Length(b, k, 2));
  Value* lengths = Unsqueeze(b, b.input(6), {1});
  Value* pasts = b.Add("Max", {b.Op("Sub", lengths, queries), Int(b, 0)});
  Value* ends = b.Add("Add", {b.Op("Add", pasts, Iota(b, queries)), Int(b, 1)});
  Value* visible = b.Op("Less", keys, Unsqueeze(b, b.Op("Min", ends, lengths), {1, 3}));

  Value* scores = contrib::Scores(b, b.input(0), Gather(b, k, b.Ints(owners), 1),
                                  KnownSize(b, 0, 3), b.dtype());
  if (const float cap = b.node().GetFloat("softcap", 0); cap > 0) {
    scores = b.Op("Mul", b.Op("Tanh", b.Op("Div", scores, cap)), cap);
  }
  if (Value* mask = b.input(3)) {
    mask = Gather(b, mask, b.Op("Min", keys, b.Add("Sub", {Length(b, mask, 3), Int(b, 1)})), 3);
    if (b.in().dtype(3) == DType::kBool) {
      visible = b.Op("And", visible, mask);
    } else {
      scores = b.Op("Add", scores, mask);
    }
  }
  scores = b.Where(visible, scores, b.Number(-std::numeric_limits<double>::infinity()));
  return b.Op("MatMul", contrib::SoftmaxOfScores(b, scores), Gather(b, v, b.Ints(owners), 1));
}

Value* AttendByOnnx(Expansion& b, Value* k, Value* v) {
  std::vector<Value*> inputs = {b.input(0), k, v, b.input(3), nullptr, nullptr, b.input(6)};
  if (Value* earlier = b.input(4)) {
    Value* past = Sizes(b, {Length(b, earlier, 0)});
    for (const int slot : {1, 2}) {
      inputs[slot + 3] = b.Add("Slice", {inputs[slot], b.Ints({0}), past, b.Ints({2})});
      inputs[slot] = b.Add("Slice", {inputs[slot], past, b.Ints({INT64_MAX}), b.Ints({2})});
    }
  }
  while (inputs.back() == nullptr) inputs.pop_back();
  return b
      .AddNode("Attention", inputs, b.input(4) != nullptr ? 3 : 1,
               AttributesBut(b.node(), {"tokens_first", "short_mask"}))
      .output();
}

Value* ExpandWriteRows(Expansion& b) {
  const int jobs = rows::CountJobs(b.node());
  Value* first = nullptr;
  for (int job = jobs - 1; job >= 0; --job) {
    const bool stored = rows::OfJob(b.node(), "forms", job) == rows::kStored;
    Value* x = stored ? b.input(rows::SourceSlot(job)) : RotatedSource(b, job);
    if (x == nullptr) return nullptr;
    if (Value* cache = b.input(rows::CacheSlot(job))) {
      if (!stored) x = Permute(b, x, StoredOrder(4, 2));
      x = b.in().has(rows::kStarts) ? Overwritten(b, cache, x, b.in().dtype(rows::CacheSlot(job)))
                                    : Concat(b, {cache, x}, 0);
    }
    b.SetResult(job, first = x);
  }
  // Where nothing is overwritten, there is nothing to keep.
  if (b.in().has(rows::kStarts)) b.SetResult(jobs, b.Constant(DType::kInt64, {1, 2}, {0.0}));
  return first;
}

Value* ExpandAttend(Expansion& b) {
  Value* k = Permute(b, b.input(1), LogicalOrder(4, 2));
  Value* v = Permute(b, b.input(2), LogicalOrder(4, 2));
  Value* y = b.node().GetInt("is_causal", 0) == kCausalToLengths ? AttendToLengths(b, k, v)
                                                                 : AttendByOnnx(b, k, v);
  return y != nullptr && b.node().GetInt("tokens_first", 0) != 0 ? Permute(b, y, {0, 2, 1, 3}) : y;
}

}  // namespace
}  // namespace blocks

void AddCacheOps(OpRegistry& ops) {
  AddStateOps(ops, blocks::ExpandWriteRows, blocks::ExpandAttend);
}

}  // namespace onnxopt

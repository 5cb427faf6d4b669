#include "ir/ops/state.h"

#include <algorithm>
#include <numeric>

#include "ir/ops/matmul.h"
#include "onnxopt/axes.h"
#include "onnxopt/elements.h"
#include "onnxopt/status.h"

namespace onnxopt {

bool IsStateOp(const Node& node) {
  return std::ranges::any_of(std::array{kReadStateOp, kWriteStateOp, kWriteRowsOp, kAttendOp},
                             [&](const char* op) { return IsPlanOp(node, op); });
}

bool ReadsStateAlone(const Node& node) {
  const Value* input = node.input(0);
  if (!IsPlanOp(node, kReadStateOp) || !input->is_input() || input->graph().parent() != nullptr)
    return false;
  for (const Node* holder = node.graph().parent(); holder != nullptr;
       holder = holder->graph().parent()) {
    if (!holder->Is("If")) return false;
  }
  const auto is_in_other_branch = [&](const Node& other) {
    for (const Graph* own = &node.graph(); own->parent() != nullptr;
         own = &own->parent()->graph()) {
      for (const Graph* its = &other.graph(); its->parent() != nullptr;
           its = &its->parent()->graph()) {
        if (its->parent() == own->parent()) return its != own;
      }
    }
    return false;
  };
  return std::ranges::all_of(input->uses(), [&](Use use) {
    return use.node == &node || IsShapeOnlySlot(*use.node, use.slot) ||
           is_in_other_branch(*use.node);
  });
}

std::vector<int64_t> StoredOrder(int rank, int axis) {
  std::vector<int64_t> order(rank);
  std::iota(order.begin(), order.end(), 0);
  std::rotate(order.begin(), order.begin() + axis, order.begin() + axis + 1);
  return order;
}

std::vector<int64_t> LogicalOrder(int rank, int axis) {
  std::vector<int64_t> order(rank);
  std::iota(order.begin(), order.end(), 0);
  std::rotate(order.begin(), order.begin() + 1, order.begin() + axis + 1);
  return order;
}

namespace rows {
namespace {

// As [samples, heads, tokens, width].
absl::StatusOr<Shape> SourceShape(const Site& site, int job) {
  Shape shape = *site.shape(SourceSlot(job));
  const int64_t form = OfJob(site.node(), "forms", job);
  const int64_t first = OfJob(site.node(), "first_heads", job);
  const int64_t heads = OfJob(site.node(), "heads", job);
  const bool rotated = OfJob(site.node(), "rotated", job) != 0;
  if (form == kStored && !shape.empty() && site.has(CacheSlot(job)) && !rotated) {
    const size_t inner = std::min<size_t>(shape.size(), 2);
    return Shape{inner == 2 ? shape[1] : 1, 1, shape[0],
                 Product(absl::MakeSpan(shape).subspan(inner))};
  }
  if ((form != kHeadsFirst && form != kTokensFirst) || shape.size() != 4) {
    return Invalid("input ", SourceSlot(job), " does not have the form ", form);
  }
  if (form == kTokensFirst) std::swap(shape[1], shape[2]);
  if (first < 0 || heads < 0 || (first > 0 && heads == 0) || Below(shape[1], Dim(first) + heads)) {
    return Invalid("input ", SourceSlot(job), " lacks some of its heads");
  }
  if (heads > 0) shape[1] = heads;
  if (!rotated) return shape;
  const int64_t angles = site.node().GetInt("angles", 0);
  const Dim width = site.dim(kCosines, -1) * (angles == kEachElement ? 1 : 2);
  if (!site.has(kCosines) || !site.has(kSines) || !IsFloat(site.dtype(kCosines)) ||
      Differ(site.dim(kCosines, -1), site.dim(kSines, -1)) || Below(shape[3], width) ||
      Differ(FloorMod(width, 2), 0) || angles < 0 || angles > kEachInterleavedPair) {
    return Invalid("its cosines and sines do not fit input ", SourceSlot(job));
  }
  for (const int slot : {kCosines, kSines}) {
    RETURN_IF_ERROR(site.CheckRank(slot, 1, 4));
    Shape table = *site.shape(slot);
    table.back() = 1;
    RETURN_IF_ERROR(BroadcastWith(shape, table));
  }
  return shape;
}

// Of the cache with the rows of `source` in it.
absl::StatusOr<Shape> CacheShape(const Site& site, int job, const Shape& source) {
  Shape shape = OfJob(site.node(), "forms", job) == kStored
                    ? *site.shape(SourceSlot(job))
                    : Shape{source[2], source[0], source[1], source[3]};
  shape[0] = site.dim(CacheSlot(job), 0);
  RETURN_IF_ERROR(site.CheckShape(CacheSlot(job), shape));
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (!shape[axis].is_constant()) shape[axis] = (*site.shape(CacheSlot(job)))[axis];
  }
  if (!site.has(kStarts)) {
    shape[0] = shape[0] + source[2];
    return shape;
  }
  RETURN_IF_ERROR(site.CheckShape(kStarts, {source[0]}));
  if (site.dtype(kStarts) == DType::kInt32) return Invalid("its positions must be int64");
  if (site.has(kTotal)) {
    ASSIGN_OR_RETURN(const Dim total, site.Scalar(kTotal));
    shape[0] = Max(shape[0], total);
  }
  if (Below(shape[0], source[2])) {
    return Invalid(source[2].ToString(), " tokens do not fit a cache of ", shape[0].ToString());
  }
  return shape;
}

absl::Status Infer(Site& site) {
  const int jobs = CountJobs(site.node());
  const DType dtype = site.dtype(SourceSlot(0));
  if (jobs < 1 || jobs > kMostJobs || site.num_outputs() != jobs + (site.has(kStarts) ? 1 : 0) ||
      (dtype != DType::kUndefined && BitWidth(dtype) < 8)) {
    return Invalid("it needs one to three sources of whole bytes, and a result for each");
  }
  bool ranked = true;
  for (int slot = 0; slot < site.size(); ++slot) ranked &= !site.has(slot) || site.shape(slot);
  Dim entries = 0;
  Dim widest = 0;
  for (int job = 0; job < jobs; ++job) {
    if (!site.has(SourceSlot(job)) || site.output(job) == nullptr) {
      return Invalid("job ", job, " lacks its source or its result");
    }
    std::optional<Shape> shape;
    if (ranked) {
      ASSIGN_OR_RETURN(shape, SourceShape(site, job));
    }
    if (ranked && site.has(CacheSlot(job))) {
      entries = entries + Product(absl::MakeSpan(*shape).first(3));
      widest = Max(widest, shape->back());
      ASSIGN_OR_RETURN(shape, CacheShape(site, job, *shape));
    }
    RETURN_IF_ERROR(site.Set(job, dtype, std::move(shape)));
  }
  const Shape journal = {entries, CeilDiv(widest * BitWidth(dtype), 64) + kJournalHeader};
  return site.Set(jobs, DType::kInt64, ranked ? std::optional(journal) : std::nullopt);
}

Steps StepsOf(const Dims& strides) { return {strides[0], strides[1], strides[2]}; }

}  // namespace

int64_t OfJob(const Node& node, std::string_view key, int job) {
  const absl::Span<const int64_t> list = node.GetInts(key);
  return job < std::ssize(list) ? list[job] : 0;
}

int CountJobs(const Node& node) { return static_cast<int>(node.GetInts("forms").size()); }

Value* CacheOf(const Value& result) {
  const Node* node = result.producer();
  if (node == nullptr || !IsPlanOp(*node, kWriteRowsOp)) return nullptr;
  return node->input(CacheSlot(result.output_index()));
}

bool MayTakeCache(const Value& result) {
  const Value* cache = CacheOf(result);
  const Node* reader = cache != nullptr ? cache->producer() : nullptr;
  const auto writes = [](Use use) { return IsPlanOp(*use.node, kWriteRowsOp); };
  return reader != nullptr && &reader->graph() == &result.graph() && ReadsStateAlone(*reader) &&
         std::ranges::count_if(cache->uses(), writes) == 1;
}

bool IsJournal(const Value& result) {
  const Node* node = result.producer();
  return node != nullptr && IsPlanOp(*node, kWriteRowsOp) &&
         result.output_index() == CountJobs(*node);
}

absl::InlinedVector<Job, kMostJobs> ReadJobs(const KernelContext& context) {
  const Node& node = context.node();
  absl::InlinedVector<Job, kMostJobs> jobs(CountJobs(node));
  int64_t entries = 0;
  for (int index = 0; index < std::ssize(jobs); ++index) {
    Job& job = jobs[index];
    Dims dims = context.input(SourceSlot(index)).dims();
    const int64_t form = OfJob(node, "forms", index);
    if (form == kStored) {
      const AxisSplit split = SplitAround(dims, 1, std::min<int>(std::ssize(dims), 2));
      dims = {split.outer, split.extent, 1, split.inner};
    }
    Dims strides = BroadcastStrides(dims, dims);
    for (Dims* list : {&dims, &strides}) {
      if (form == kStored) std::rotate(list->begin(), list->begin() + 1, list->begin() + 3);
      if (form == kTokensFirst) std::swap((*list)[1], (*list)[2]);
    }
    if (const int64_t heads = OfJob(node, "heads", index); heads > 0 && form != kStored) {
      job.source_start = OfJob(node, "first_heads", index) * strides[1];
      dims[1] = heads;
      if (heads == 1) strides[1] = 0;
    }
    job.width = dims[3];
    if (OfJob(node, "rotated", index) != 0) {
      job.pairs = context.input(kCosines).dims().back();
      if (node.GetInt("angles", 0) == kEachElement) job.pairs /= 2;
      for (const auto& [slot, steps] : {std::pair(kCosines, &job.cosines), {kSines, &job.sines}}) {
        Dims table = context.input(slot).dims();
        table.insert(table.begin(), 4 - table.size(), 1);
        *steps = StepsOf(BroadcastStrides(table, table));
        for (int axis = 0; axis < 3; ++axis)
          dims[axis] = dims[axis] == 1 ? table[axis] : dims[axis];
      }
    }
    job.sizes = StepsOf(dims);
    job.source = StepsOf(strides);
    job.result = StepsOf(RowMajorStrides(dims));
    job.cached = context.has_input(CacheSlot(index));
    if (!job.cached) continue;
    job.result = {dims[1] * dims[3], dims[3], dims[0] * dims[1] * dims[3]};
    job.length = job.past = context.input(CacheSlot(index)).dims()[0];
    job.first_entry = std::exchange(entries, entries + job.rows());
    if (!context.has_input(kStarts)) {
      job.length += dims[2];
    } else if (const Tensor* total = context.optional_input(kTotal)) {
      job.length = std::max(job.past, LoadInt64(total->dtype(), total->data(), 0));
    }
  }
  return jobs;
}

}  // namespace rows

namespace {

using Order = std::vector<int64_t>(int rank, int axis);

template <Order kOrder>
absl::Status InferReordered(Site& site) {
  if (site.shape(0) == nullptr) return site.Set(std::nullopt);
  ASSIGN_OR_RETURN(const int axis, ReadAxis(site.node(), site[0].rank(), 0));
  Shape shape;
  for (const int64_t from : kOrder(site[0].rank(), axis)) shape.push_back((*site.shape(0))[from]);
  return site.Set(std::move(shape));
}

template <Order kOrder>
Value* ExpandReordered(Expansion& b) {
  const absl::StatusOr<int> axis = ReadAxis(b.node(), b.rank(), 0);
  if (!axis.ok()) return nullptr;
  return b.Add("Transpose", {b.input(0)}, {{"perm", kOrder(static_cast<int>(b.rank()), *axis)}});
}

absl::Status InferAttend(Site& site) {
  if (!site.shape(0) || !site.shape(1) || !site.shape(2)) return site.Set(std::nullopt);
  ASSIGN_OR_RETURN(const AttentionSizes<Dim> s, ReadSymbolicAttention(site));
  Shape shape = {s.batch, s.query_heads, s.query_length, s.value_size};
  if (site.node().GetInt("tokens_first", 0) != 0) std::swap(shape[1], shape[2]);
  return site.Set(std::move(shape));
}

Work AttendWork(const Operands& in, double results) {
  return {.flops = 2 * (EstimateElements(in[0]) + results) * EstimateAxis(in[1], 0), .dense = true};
}

}  // namespace

void AddStateOps(OpRegistry& ops, Value* (*write_rows)(Expansion&), Value* (*attend)(Expansion&)) {
  const auto add = [&](const char* op, OpDef def) {
    def.name = absl::StrCat(kPlanDomain, ":", op);
    def.expands = Expands::kAll;
    ops.Add(std::move(def));
  };
  constexpr Slots kNumbers = SlotsOf(rows::kStarts, rows::kTotal);
  // clang-format off
  add(kReadStateOp, {.infer = InferReordered<StoredOrder>, .traits = kView,
                     .expand = ExpandReordered<StoredOrder>});
  add(kWriteStateOp, {.infer = InferReordered<LogicalOrder>, .traits = kView,
                      .expand = ExpandReordered<LogicalOrder>});
  add(kWriteRowsOp, {.inputs = {.required = 0, .same_type = kEverySlot & ~kNumbers, .integers = kNumbers,
                                .host = SlotsOf(rows::kTotal)},
                     .infer = rows::Infer, .expand = write_rows});
  add(kAttendOp, {.inputs = {.required = 3, .same_type = SlotsOf(0, 1, 2), .integers = SlotsOf(6),
                             .shape_only = SlotsOf(4)},
                  .infer = InferAttend, .cost = {.work = AttendWork}, .expand = attend});
  // clang-format on
}

}  // namespace onnxopt

// FusedAttention, Attend, and ONNX's Attention.
#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "ir/ops/matmul.h"
#include "ir/ops/state.h"
#include "passes/fusion/patterns.h"
#include "runtime/hip/kernels/body.h"
#include "runtime/hip/kernels/families.h"
#include "runtime/hip/products/attention_launcher.h"
#include "runtime/hip/products/engine.h"
#include "runtime/hip/products/operands.h"

namespace onnxopt::hip {
namespace {

// A tensor as [batch, head, row, column].
struct HeadsView {
  std::array<int64_t, 4> sizes = {1, 1, 1, 1};
  Heads heads;
  int64_t group = 1;  // Of neighbouring heads that are the same.
};

// Axis i of the view, aligned at the end, is axis axes[i] of the tensor; by default axis i.
HeadsView ViewOf(const Tensor& tensor, absl::Span<const int> axes = {}) {
  HeadsView view;
  std::array<Index, 4> steps = {};
  const int rank = tensor.rank();
  for (int i = 0; i < rank; ++i) {
    const int axis = axes.empty() ? i : axes[i];
    view.sizes[4 - rank + i] = tensor.dims()[axis];
    if (tensor.dims()[axis] == 1) continue;
    steps[4 - rank + i] = ElementCount(absl::MakeSpan(tensor.dims()).subspan(axis + 1)).value_or(0);
  }
  view.heads = {DataOf(tensor), steps[0], steps[1], steps[2], steps[3]};
  return view;
}

absl::StatusOr<HeadsView> ViewOf(const StridedView& strided) {
  HeadsView view;
  std::array<Index, 4> steps = {};
  for (int i = 0; i < std::ssize(strided.axes); ++i) {
    const int axis = i + 4 - static_cast<int>(strided.axes.size());
    const auto [size, step, repeats] = strided.axes[i];
    if ((axis < 0 && size != 1) || (axis != 1 && repeats != 1))
      return Invalid("an operand is no matrix for each batch and head");
    if (axis < 0) continue;
    view.sizes[axis] = size;
    view.group *= repeats;
    steps[axis] = step;
  }
  view.heads = {strided.data, steps[0], steps[1], steps[2], steps[3]};
  return view;
}

bool Broadcasts(const HeadsView& view, const std::array<int64_t, 4>& sizes) {
  return std::equal(sizes.begin(), sizes.end(), view.sizes.begin(),
                    [](int64_t whole, int64_t size) { return size == whole || size == 1; });
}

absl::Status SetSizes(AttentionParams& params, int64_t batch, int64_t heads, int64_t queries,
                      int64_t keys, int64_t depth, int64_t width) {
  ASSIGN_OR_RETURN(params.queries, Coordinate(queries));
  ASSIGN_OR_RETURN(params.keys, Coordinate(keys));
  ASSIGN_OR_RETURN(params.depth, Coordinate(depth));
  ASSIGN_OR_RETURN(params.width, Coordinate(width));
  RETURN_IF_ERROR(Coordinate(std::max(batch, heads)).status());
  params.heads = MakeDivisor(heads);
  params.visible_keys = params.lookahead = params.keys;
  return absl::OkStatus();
}

bool MayReadCache(const KernelRequest& request) {
  return IsStateOp(request.node) || !request.node.graph().model().plan.state.empty();
}

// A copy of a constant bias, with rows of whole chunks. Windows of 7 x 7 keys have none.
class PaddedBias {
 public:
  static absl::StatusOr<PaddedBias> Create(Gpu& gpu, const Tensor& table) {
    PaddedBias padded;
    const int64_t bytes = BitWidth(table.dtype()) / 8;
    const int64_t row = table.rank() > 0 ? table.dims().back() * bytes : 0;
    if (row < kChunkBytes || row % kChunkBytes == 0) return padded;
    const int64_t pitch = CeilDiv(row, kChunkBytes) * kChunkBytes;
    std::vector<std::byte> rows(table.byte_size() / row * pitch);
    for (int64_t i = 0; i < table.byte_size() / row; ++i)
      std::memcpy(&rows[i * pitch], table.data<std::byte>() + i * row, row);
    ASSIGN_OR_RETURN(padded.data_, gpu.Hold(rows.data(), std::ssize(rows), /*apart=*/true));
    padded.pitch_ = pitch / bytes;
    return padded;
  }

  // Turns a view of the whole rows of `table` into one of the copy.
  bool Replace(Heads& view, const Tensor& table, int64_t keys) const {
    if (data_ == nullptr || view.data != table.data() || view.column != 1 ||
        keys != table.dims().back() || view.row % keys != 0 || view.head % keys != 0 ||
        view.batch % keys != 0) {
      return false;
    }
    view.data = data_;
    for (Index* step : {&view.row, &view.head, &view.batch}) *step = *step / keys * pitch_;
    return true;
  }

 private:
  void* data_ = nullptr;
  int64_t pitch_ = 0;
};

class FusedAttentionKernel final : public Kernel {
 public:
  static KernelOr Create(const KernelRequest& request) {
    if (!FusedKindOf(request.node)) {
      return Invalid("the model does not define the function ", request.node.op);
    }
    auto kernel = std::make_unique<FusedAttentionKernel>(request.node);
    const FusedCall& call = kernel->sizer_.call();
    ASSIGN_OR_RETURN(kernel->match_, ReadGpuAttentionCall(call, request.shapes));
    for (const AttentionMatch::Operand* operand : kernel->Operands()) {
      if (operand->seen != nullptr) kernel->sizer_.Require(*operand->seen);
    }
    // The facts may not show that these are the same for every input.
    const Shapes facts = call.Facts(request.shapes);
    const AttentionMatch& match = kernel->match_;
    const AttentionLauncher::Outlook outlook = {
        .dtype = request.output_type(),
        .depth = static_cast<int64_t>(EstimateAxis(facts[*match.q.seen], -1)),
        .width = static_cast<int64_t>(EstimateAxis(facts[*match.v.seen], -1)),
        .has_cache = MayReadCache(request),
        .has_masks = match.bias.seen != nullptr || match.second_bias.seen != nullptr ||
                     match.condition.seen != nullptr};
    ASSIGN_OR_RETURN(kernel->launcher_, AttentionLauncher::Create(request.gpu, outlook));
    for (const int i : {0, 1}) {
      const Value* source = (i == 0 ? match.bias : match.second_bias).value;
      const Tensor* table = source != nullptr ? call.Operand(*source)->constant() : nullptr;
      if (table == nullptr) continue;
      ASSIGN_OR_RETURN(kernel->padded_[i], PaddedBias::Create(request.gpu, *table));
    }
    return kernel;
  }

  explicit FusedAttentionKernel(const Node& node) : sizer_(node) {}

  absl::Status Run(KernelContext& context) const override {
    ASSIGN_OR_RETURN(const Tensor* result, context.Output(0));
    std::vector<int> inverse(match_.result_axes.size());
    for (int i = 0; i < std::ssize(inverse); ++i) inverse[match_.result_axes[i]] = i;
    const HeadsView out = ViewOf(*result, inverse);
    if (result->size() == 0) return absl::OkStatus();
    ASSIGN_OR_RETURN(const Shapes facts, sizer_.Infer(context));
    std::array<HeadsView, 6> views;
    for (size_t i = 0; i < views.size(); ++i) {
      const AttentionMatch::Operand& operand = *Operands()[i];
      if (operand.seen == nullptr) continue;
      ASSIGN_OR_RETURN(const StridedView view,
                       sizer_.ViewOf(*operand.seen, *operand.value, facts, context));
      ASSIGN_OR_RETURN(views[i], ViewOf(view));
    }
    const auto& [q, k, v, condition, bias, second_bias] = views;
    const auto [batch, heads, queries, width] = out.sizes;
    const int64_t keys = v.sizes[2];
    const int64_t depth = q.sizes[3];
    const int64_t period = match_.windows ? second_bias.sizes[0] : batch;
    // A head that is the only one has no step, whatever the group.
    const int64_t group = std::max(k.group, v.group);
    const auto is_grouped = [&](const HeadsView& view) {
      return view.group == group || view.heads.head == 0;
    };
    if (!is_grouped(k) || !is_grouped(v) || period == 0 || batch % period != 0 ||
        !Broadcasts(second_bias, {period, heads, queries, keys}) ||
        !Broadcasts(q, {batch, heads, queries, depth}) || k.sizes[2] != depth ||
        !Broadcasts(k, {batch, heads, depth, keys}) ||
        !Broadcasts(v, {batch, heads, keys, width}) ||
        !Broadcasts(bias, {batch, heads, queries, keys}) ||
        !Broadcasts(condition, {batch, heads, queries, keys})) {
      return Invalid("the shapes of the queries, keys, values and masks do not agree");
    }

    AttentionParams params;
    RETURN_IF_ERROR(SetSizes(params, batch, heads, queries, keys, depth, width));
    params.group = MakeSmallDivisor(group);
    params.scale = match_.scale;
    params.fill = match_.fill;
    params.keeps = match_.keeps;
    params.zeroes_nan = match_.zeroes_nan;
    params.q = q.heads;
    params.k.latest = k.heads;
    std::swap(params.k.latest.row, params.k.latest.column);
    params.v.latest = v.heads;
    params.out = out.heads;
    params.bias = bias.heads;
    params.second_bias = second_bias.heads;
    params.period = MakeSmallDivisor(period);
    params.condition = condition.heads;
    const auto pad = [&](int i, const AttentionMatch::Operand& operand, Heads& heads) {
      return operand.seen == nullptr ||
             padded_[i].Replace(heads, context.input(sizer_.call().InputSlot(operand.value)), keys);
    };
    params.even_biases =
        pad(0, match_.bias, params.bias) && pad(1, match_.second_bias, params.second_bias);
    return launcher_.Launch(params, batch, context);
  }

 private:
  std::array<const AttentionMatch::Operand*, 6> Operands() const {
    return {&match_.q, &match_.k, &match_.v, &match_.condition, &match_.bias, &match_.second_bias};
  }

  BodySizer sizer_;
  AttentionMatch match_;
  std::array<PaddedBias, 2> padded_;
  AttentionLauncher launcher_;
};

class AttentionKernel final : public Kernel {
  enum Input : uint8_t { kQ, kK, kV, kMask, kPastKey, kPastValue, kLengths };
  enum Output : uint8_t { kY, kPresentKey, kPresentValue, kScores };
  using Sizes = AttentionSizes<int64_t>;

 public:
  static KernelOr Create(const KernelRequest& request) {
    const DType dtype = request.input_type(kQ);
    const DType mask = request.input_type(kMask);
    if (request.input_type(kV) != dtype ||
        (mask != DType::kUndefined && mask != DType::kBool && mask != dtype)) {
      return Unsupported("the GPU kernel needs one type for queries, values and an added mask");
    }
    auto kernel = std::make_unique<AttentionKernel>();
    const auto sizes = ReadSymbolicAttention({request.node, request.shapes});
    const AttentionLauncher::Outlook outlook = {
        .dtype = dtype,
        .depth = sizes.ok() ? sizes->head_size.constant().value_or(0) : 0,
        .width = sizes.ok() ? sizes->value_size.constant().value_or(0) : 0,
        .has_cache = MayReadCache(request),
        .has_masks = mask != DType::kUndefined};
    ASSIGN_OR_RETURN(kernel->launcher_, AttentionLauncher::Create(request.gpu, outlook));
    ASSIGN_OR_RETURN(const std::string type, DeviceType(dtype));
    const auto require = [&](std::string_view function, const char* params) {
      return request.gpu.Require(
          {"products/attention.hip", absl::StrCat(function, "<", type, ">"), params});
    };
    const Node& node = request.node;
    if (node.output(kPresentKey) != nullptr || node.output(kPresentValue) != nullptr) {
      kernel->join_ = require("JoinHistory", "JoinParams");
    }
    if (node.output(kScores) != nullptr) {
      kernel->scores_ = require("AttentionScores", "ScoresParams");
    }
    return kernel;
  }

  absl::Status Run(KernelContext& context) const override {
    const Node& node = context.node();
    ASSIGN_OR_RETURN(const Sizes sizes, ReadAttention(context));
    AttentionParams params;
    RETURN_IF_ERROR(SetSizes(params, sizes.batch, sizes.query_heads, sizes.query_length,
                             sizes.past_length + sizes.kv_length, sizes.head_size,
                             sizes.value_size));
    params.past = static_cast<int>(sizes.past_length);
    params.group = MakeSmallDivisor(sizes.query_heads / std::max<int64_t>(sizes.kv_heads, 1));
    params.scale = node.GetFloat("scale", 1 / std::sqrt(static_cast<float>(sizes.head_size)));
    params.softcap = node.GetFloat("softcap", 0);
    params.averages_hidden = true;  // As on the CPU.
    if (node.GetInt("is_causal", 0) != 0) params.lookahead = params.past;

    ASSIGN_OR_RETURN(const Tensor* y, context.Output(kY));
    const auto heads_of = [](const Tensor* tensor, int64_t size) {
      if (tensor == nullptr) return Heads();
      const Dims& dims = tensor->dims();
      if (dims.size() == 4) {
        return Heads{DataOf(*tensor), dims[1] * dims[2] * size, dims[2] * size, size, 1};
      }
      return Heads{DataOf(*tensor), dims[1] * dims[2], size, dims[2], 1};
    };
    params.q = heads_of(&context.input(kQ), sizes.head_size);
    params.out = heads_of(y, sizes.value_size);
    params.k = {heads_of(context.optional_input(kPastKey), sizes.head_size),
                heads_of(&context.input(kK), sizes.head_size)};
    params.v = {heads_of(context.optional_input(kPastValue), sizes.value_size),
                heads_of(&context.input(kV), sizes.value_size)};
    if (IsStateOp(node)) ReadStored(context, *y, params);
    RETURN_IF_ERROR(ReadMasks(context, sizes, params));

    ASSIGN_OR_RETURN(const Tensor* keys, Join(context, kPresentKey, params.k, params.past));
    ASSIGN_OR_RETURN(const Tensor* values, Join(context, kPresentValue, params.v, params.past));
    if (keys != nullptr && values != nullptr) {
      params.past = 0;
      params.k.latest = heads_of(keys, sizes.head_size);
      params.v.latest = heads_of(values, sizes.value_size);
    }
    if (scores_ != nullptr) {
      ASSIGN_OR_RETURN(const Tensor* scores, context.Output(kScores));
      params.query_tiles = MakeDivisor(params.queries);
      RETURN_IF_ERROR(scores_->LaunchInPieces(
          {.x = sizes.batch * sizes.query_heads * params.queries, .threads = scores_->lanes()},
          ScoresParams{params, heads_of(scores, params.keys),
                       static_cast<int>(node.GetInt("qk_matmul_output_mode", 0))},
          context.stream()));
    }
    return launcher_.Launch(params, sizes.batch, context);
  }

 private:
  // What Attend has otherwise.
  static void ReadStored(const KernelContext& context, const Tensor& y, AttentionParams& params) {
    const Node& node = context.node();
    params.k = {{}, ViewOf(context.input(kK), {1, 2, 0, 3}).heads};
    params.v = {{}, ViewOf(context.input(kV), {1, 2, 0, 3}).heads};
    if (node.GetInt("tokens_first", 0) != 0) params.out = ViewOf(y, {0, 2, 1, 3}).heads;
    params.causal_to_lengths = IsCausalToLengths(node);
    if (context.has_input(kPastKey) && node.GetInt("is_causal", 0) != 0) {
      params.lookahead =
          static_cast<int>(std::min<int64_t>(context.input(kPastKey).dims()[0], params.keys));
    }
  }

  static absl::Status ReadMasks(KernelContext& context, const Sizes& sizes,
                                AttentionParams& params) {
    if (const Tensor* lengths = context.optional_input(kLengths)) {
      if (lengths->size() != sizes.batch) return Invalid("there must be one length a batch");
      params.lengths = lengths->data<Index>();
    }
    const Tensor* mask = context.optional_input(kMask);
    if (mask == nullptr) return absl::OkStatus();
    const HeadsView view = mask->rank() <= 4 ? ViewOf(*mask) : HeadsView();
    // A short mask hides the keys beyond it. Before opset 24, one column broadcasts.
    if (view.sizes[3] != 1 || HasShortMask(context.node())) {
      params.visible_keys = static_cast<int>(std::min<int64_t>(view.sizes[3], params.keys));
    }
    if (mask->rank() > 4 ||
        !Broadcasts(view, {sizes.batch, sizes.query_heads, params.queries, params.visible_keys})) {
      return Invalid("the mask ", FormatTensorType(mask->dtype(), mask->dims()),
                     " does not broadcast to the scores");
    }
    if (params.visible_keys == 0) return absl::OkStatus();
    params.adds_fill = true;
    params.fill = -std::numeric_limits<float>::infinity();
    (mask->dtype() == DType::kBool ? params.condition : params.bias) = view.heads;
    return absl::OkStatus();
  }

  // Writes the output `slot`, if the node has it.
  absl::StatusOr<const Tensor*> Join(KernelContext& context, int slot, const History& history,
                                     int past) const {
    if (!context.has_output(slot)) return nullptr;
    ASSIGN_OR_RETURN(Tensor * joined, context.Output(slot));
    const Dims& dims = joined->dims();
    const JoinParams params = {history,
                               joined->mutable_data(),
                               joined->size(),
                               MakeDivisor(dims[3]),
                               MakeDivisor(dims[2]),
                               MakeDivisor(dims[1]),
                               past};
    RETURN_IF_ERROR(join_->Launch(GridFor(params.count), params, context.stream()));
    return joined;
  }

  AttentionLauncher launcher_;
  const DeviceFunction* join_ = nullptr;
  const DeviceFunction* scores_ = nullptr;
};

}  // namespace

void AddAttentionKernels(Registry& registry) {
  registry["Attention"] = registry["onnxopt::Attend"] = &AttentionKernel::Create;
  registry["onnxopt::FusedAttention"] = &FusedAttentionKernel::Create;
}

}  // namespace onnxopt::hip

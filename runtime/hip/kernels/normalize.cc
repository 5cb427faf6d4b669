// Softmax, LogSoftmax, and normalisation by layer, root mean square, instance and group.
#include <bit>
#include <numeric>

#include "absl/container/flat_hash_set.h"
#include "passes/fusion/patterns.h"
#include "runtime/hip/kernels/expression.h"
#include "runtime/hip/kernels/families.h"
#include "runtime/hip/kernels/group_norm.hip"
#include "runtime/hip/kernels/row_norm.h"

namespace onnxopt::hip {
namespace {

// What comes before the rows' statistics, and what after.
std::array<Chain, 2> ChainsAround(const Node& node, const RowsMatch& rows) {
  std::array<Chain, 2> chains = {
      Chain{.name = "Before", .returned = rows.x},
      Chain{.name = "After", .given = rows.result, .affine = rows.affine}};
  if (!FusedKindOf(node)) {
    chains[1].outputs = {0};
    return chains;
  }
  const Graph& body = FusedCall(node).body();
  absl::flat_hash_set<const Value*> later = {rows.result};
  for (const Node& inner : body.nodes()) {
    if (std::ranges::any_of(inner.inputs(), [&](const Value* v) { return later.contains(v); }))
      later.insert(inner.output());
  }
  for (int slot = 0; slot < node.num_outputs(); ++slot)
    chains[later.contains(body.outputs()[slot]) ? 1 : 0].outputs.push_back(slot);
  return chains;
}

// The channels of a group, if NormalizeGroups is the kernel for the node.
std::optional<int64_t> GroupSize(const KernelRequest& request, const RowsMatch& rows) {
  const Node& node = request.node;
  const auto is_channels_last = [](const Value* value) {
    return value != nullptr && value->plan.layout == Layout::kChannelsLast;
  };
  const Fact& result = request.shapes[*node.output()];
  if (!rows.groups || result.rank() < 3 ||
      !(is_channels_last(node.output()) || std::ranges::any_of(node.inputs(), is_channels_last))) {
    return std::nullopt;
  }
  const int64_t channels = (*result.shape)[1].constant().value_or(0);
  const int64_t size = *rows.groups == 0 ? 1 : channels / *rows.groups;
  const bool fits = size > 0 && size <= (size % 8 == 0 ? 2 : 1) * kGroupThreads && channels > 0 &&
                    channels <= INT32_MAX / 2 &&
                    (FusedKindOf(node) || result.dtype != DType::kFloat64);
  return fits ? std::optional(size) : std::nullopt;
}

// The axes in the order of the rows, and the first of those that a row spans.
absl::StatusOr<std::pair<Axes, int>> RowOrder(const RowsMatch& rows, int rank) {
  Axes order = MemoryOrder(rank, Layout::kRowMajor);
  ASSIGN_OR_RETURN(const int axis, NormalizeAxis(rows.groups ? 1 : rows.axis, rank));
  if (rows.groups || rows.to_last) return std::pair(order, axis);
  std::rotate(order.begin() + axis, order.begin() + axis + 1, order.end());
  return std::pair(order, rank - 1);
}

class RowsKernel final : public Kernel {
 public:
  static KernelOr Create(const KernelRequest& request) {
    using Kind = RowsMatch::Kind;
    const Node& node = request.node;
    const bool is_call = node.domain == kPlanDomain;
    if (is_call && !FusedKindOf(node))
      return Invalid("the model lacks the function that the node calls");
    for (int slot = 1; !is_call && slot < node.num_outputs(); ++slot) {
      if (node.output(slot) != nullptr && request.output_type(slot) != DType::kFloat32) {
        return Unsupported("the GPU gives a normalisation's statistics only as float");
      }
    }
    ASSIGN_OR_RETURN(const RowsMatch rows, is_call ? ReadRowsCall(FusedCall(node), request.shapes)
                                                   : ReadRowsOperator(node));
    ASSIGN_OR_RETURN(const std::string type,
                     DeviceFloatType(is_call ? DType::kFloat32 : request.input_type(0)));
    const std::string arguments = absl::StrCat("<Wide<", type, ">, Before, After");
    const bool is_softmax = rows.kind == Kind::kSoftmax || rows.kind == Kind::kLogSoftmax;
    const bool flag = rows.kind == Kind::kLogSoftmax || rows.kind == Kind::kCenterAndNormalize;
    const std::optional<int64_t> group = GroupSize(request, rows);
    GeneratedKernel::Source source = {
        "kernels/normalize.hip",
        absl::StrCat(is_softmax ? "Softmax" : "Normalize", arguments, flag ? ", true" : ", false"),
        "Rows", sizeof(Rows)};
    const Fact& result = request.shapes[*node.output()];
    if (group) {
      source = {.file = "kernels/group_norm.hip",
                .function = absl::StrCat("NormalizeGroups<Before, After, ",
                                         (*result.shape)[1].lower_bound(), ", ", *group),
                .own = "Groups",
                .own_bytes = sizeof(Groups),
                .order = MemoryOrder(result.rank(), Layout::kChannelsLast),
                .row_length = (*result.shape)[1].lower_bound(),
                .max_threads = GroupThreads(static_cast<int>(*group), 1),
                .min_blocks = 1};
    } else if (const auto order = RowOrder(rows, std::max(result.rank(), 0)); order.ok()) {
      source.order = order->first;
      Dim length = 1;
      for (const int axis : absl::MakeSpan(source.order).subspan(order->second))
        length = length * (*result.shape)[axis];
      source.row_length = rows.groups ? 0 : length.constant().value_or(0);
    }
    ASSIGN_OR_RETURN(GeneratedKernel generated,
                     GeneratedKernel::Create(request, ChainsAround(node, rows), source));
    auto kernel = std::make_unique<RowsKernel>(request.gpu, rows, group, std::move(generated));
    if (!is_softmax && !rows.groups) kernel->LookAtRows(request);
    return kernel;
  }

  RowsKernel(const Gpu& gpu, const RowsMatch& rows, std::optional<int64_t> group,
             GeneratedKernel kernel)
      : gpu_(gpu), rows_(rows), group_(group), kernel_(std::move(kernel)) {}

  const std::optional<RowNorm>& row_norm() const { return row_norm_; }
  bool WorksByRows() const override { return by_rows_; }

  absl::Status Run(KernelContext& context) const override {
    Rows rows = {.epsilon = rows_.epsilon};
    for (int slot = 1; slot < context.node().num_outputs(); ++slot) {
      ASSIGN_OR_RETURN(void* data, OutputData(context, slot));
      if (context.node().domain == kPlanDomain) continue;
      (slot == 1 ? rows.mean : rows.inverse_deviation) = static_cast<float*>(data);
    }
    ASSIGN_OR_RETURN(const Tensor* result, context.Output(0));
    const Dims& dims = result->dims();
    if (result->size() == 0 && rows.mean == nullptr && rows.inverse_deviation == nullptr)
      return absl::OkStatus();
    ASSIGN_OR_RETURN(const auto order, RowOrder(rows_, result->rank()));
    int64_t length = 0;
    if (rows_.groups) {
      const int64_t groups = dims.size() < 2 || *rows_.groups != 0 ? *rows_.groups : dims[1];
      if (dims.size() < 2 || groups <= 0 || dims[1] % groups != 0) {
        return Invalid("the channels of ", FormatTensorType(result->dtype(), dims), " do not make ",
                       groups, " groups");
      }
      if (group_) return LaunchGroups(context, dims);
      rows.count = dims[0] * groups;
      length = result->size() / rows.count;
    } else {
      const AxisSplit split =
          SplitAround(Permuted(dims, order.first), order.second, result->rank());
      rows.count = split.outer;
      length = split.extent;
    }
    return kernel_.Launch(context, order.first, length % kernel_.vector_length() == 0,
                          [&](MappedLaunch& launch, const DeviceFunction& function) {
                            rows.vectors = length / launch.length;
                            const Grid grid = ChooseTeam(rows, launch);
                            return launch.Start(function, grid, rows, context.stream());
                          });
  }

 private:
  Grid ChooseTeam(Rows& rows, const MappedLaunch& launch) const {
    // Where rows are interleaved, a thread a row reads adjacent elements with its neighbours.
    const bool interleaved = (launch.length == 1 || kernel_.row_vectors() == 0) &&
                             launch.result_step >= gpu_.lanes() &&
                             rows.count >= rows.vectors * gpu_.lanes() * 8;
    rows.team = interleaved ? 1 : TeamFor(rows.vectors);
    const int threads = std::max(rows.team, kBlockThreads / 2);
    Grid grid = GridFor(rows.count, threads / rows.team);
    grid.threads = threads;
    return grid;
  }

  absl::Status LaunchGroups(KernelContext& context, const Dims& dims) const {
    constexpr int64_t kPerThread = 6;        // Fewer pixels do not pay for the second launch.
    constexpr int64_t kMostStretches = 128;  // Every block merges them all.
    const Axes order = MemoryOrder(static_cast<int>(dims.size()), Layout::kChannelsLast);
    const auto start = [&](MappedLaunch& launch, const DeviceFunction& function) {
      const int threads = GroupThreads(static_cast<int>(*group_), launch.length);
      const int slab = SlabOf(static_cast<int>(dims[1]), static_cast<int>(*group_), launch.length);
      Groups groups = {.pixels = SplitAround(dims, 1).inner,
                       .epsilon = rows_.epsilon,
                       .partials = reinterpret_cast<Moments*>(context.workspace().data())};
      const int64_t slabs = dims[0] * dims[1] / slab;
      const int64_t partial_bytes = dims[0] * dims[1] / *group_ * int64_t{sizeof(Moments)};
      const int64_t per_thread = CeilDiv(groups.pixels, threads / (slab / launch.length));
      const int64_t most =
          std::min({kMostStretches, std::ssize(context.workspace()) / partial_bytes,
                    2 * gpu_.properties().multiprocessors / slabs, per_thread});
      const bool splits = most > 2 && per_thread > kPerThread;
      groups.stretch = CeilDiv(groups.pixels, splits ? most : 1);
      groups.stretches = static_cast<int>(CeilDiv(groups.pixels, groups.stretch));
      groups.blocks = slabs * groups.stretches;
      const Grid grid = {.x = std::min<int64_t>(groups.blocks, kMostBlocks), .threads = threads};
      if (splits) {
        groups.phase = Groups::kMeasure;
        RETURN_IF_ERROR(launch.Start(function, grid, groups, context.stream()));
        groups.phase = Groups::kApply;
      }
      return launch.Start(function, grid, groups, context.stream());
    };
    return kernel_.Launch(context, order, dims[1] % kernel_.vector_length() == 0, start);
  }

  // Sees whether it is a plain normalisation along the last axis.
  void LookAtRows(const KernelRequest& request) {
    const Node& node = request.node;
    RowNorm norm = {0,
                    1,
                    node.input(2) != nullptr ? 2 : -1,
                    rows_.kind == RowsMatch::Kind::kCenterAndNormalize,
                    false,
                    rows_.epsilon};
    bool adds = false;
    if (FusedKindOf(node)) {
      const FusedCall call(node);
      const absl::StatusOr<NormMatch> match = ReadNormCall(call, request.shapes);
      if (!match.ok()) return;
      norm.input = call.InputSlot(match->x);
      norm.scale = call.InputSlot(match->scale);
      norm.bias = call.InputSlot(match->bias);
      norm.rounds = match->rounds;
      adds = !match->addends.empty();
    }
    const auto is_vector = [&](const Value* value) {
      return value == nullptr ||
             (value->constant() != nullptr && request.shapes[*value].rank() <= 1);
    };
    const int rank = request.shapes[*node.input(norm.input)].rank();
    by_rows_ = rank > 0 && (rows_.axis == -1 || rows_.axis == rank - 1) &&
               !node.input(norm.input)->is_weight() && node.num_outputs() == 1 &&
               std::ranges::all_of(node.inputs(), [&](const Value* value) {
                 return is_vector(value) ||
                        (!value->is_weight() && value->plan.layout == Layout::kRowMajor);
               });
    // The squares of float16 cannot overflow a float.
    if (by_rows_ && !adds && request.input_type(norm.input) == DType::kFloat16 &&
        request.output_type() == DType::kFloat16 &&
        std::ranges::all_of(std::array{norm.scale, norm.bias}, [&](int slot) {
          return slot < 0 ||
                 (is_vector(node.input(slot)) && request.input_type(slot) == DType::kFloat16);
        })) {
      row_norm_ = norm;
    }
  }

  const Gpu& gpu_;
  const RowsMatch rows_;
  const std::optional<int64_t> group_;
  const GeneratedKernel kernel_;
  bool by_rows_ = false;
  std::optional<RowNorm> row_norm_;
};

}  // namespace

std::optional<RowNorm> RowNormOf(const Kernel& kernel) {
  const auto* own = dynamic_cast<const RowsKernel*>(&kernel);
  return own != nullptr ? own->row_norm() : std::nullopt;
}

void AddNormalizeKernels(Registry& registry) {
  for (const char* op : {"GroupNormalization", "InstanceNormalization", "LayerNormalization",
                         "LogSoftmax", "RMSNormalization", "Softmax", "onnxopt::FusedNorm"}) {
    registry[op] = &RowsKernel::Create;
  }
}

}  // namespace onnxopt::hip

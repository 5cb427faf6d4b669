// Softmax, LogSoftmax, and normalisation by layer, root mean square, instance and group.
#include "runtime/hip/kernels/normalize.hip"

#include <bit>

#include "ir/ops/reduce.h"
#include "passes/fusion/patterns.h"
#include "runtime/hip/kernels/families.h"
#include "runtime/hip/kernels/nest.h"
#include "runtime/hip/kernels/row_norm.h"

namespace onnxopt::hip {
namespace {

// A function of rows in its two forms: by single elements, and by vectors.
class RowFunction {
 public:
  // `prefix` lacks the last template argument.
  RowFunction(Gpu& gpu, const std::string& prefix, const std::string& params, DType dtype)
      : length_(16 / ElementBytes(dtype)),
        few_rows_(gpu.properties().multiprocessors * 4),
        scalar_(gpu.Require({kNormalizeFile, prefix + ", 1>", params})),
        vector_(gpu.Require({kNormalizeFile, absl::StrCat(prefix, ", ", length_, ">"), params})) {}

  int lanes() const { return scalar_->lanes(); }

  // Fills in `params.rows`. Without `teams`, each thread has a row of its own.
  template <typename Params>
  absl::Status Launch(Params& params, int64_t rows, int64_t columns, bool aligned, bool teams,
                      void* stream) const {
    const int length = aligned && columns % length_ == 0 ? length_ : 1;
    const int64_t vectors = columns / length;
    // With few rows the time is one thread's, so each gets as little as possible.
    const int64_t wanted = CeilDiv(vectors, rows <= few_rows_ ? 1 : kKeptVectors);
    const int team = static_cast<int>(
        std::bit_ceil<uint64_t>(std::min<int64_t>(teams ? wanted : 1, kBlockThreads)));
    params.rows = {rows, vectors, team};
    const int threads = std::max(team, kBlockThreads / 2);
    Grid grid = GridFor(rows, threads / team);
    grid.threads = threads;
    return (length == 1 ? scalar_ : vector_)->Launch(grid, params, stream);
  }

 private:
  static constexpr char kNormalizeFile[] = "kernels/normalize.hip";

  int length_;
  int few_rows_;
  const DeviceFunction* scalar_;
  const DeviceFunction* vector_;
};

KernelOr CreateSoftmax(const KernelRequest& request) {
  ASSIGN_OR_RETURN(const std::string type, DeviceFloatType(request.input_type(0)));
  const RowFunction function(
      request.gpu,
      absl::StrCat("Softmax<", type, request.node.Is("Softmax") ? ", false" : ", true"),
      "SoftmaxParams", request.input_type(0));
  return MakeKernel([function](KernelContext& context) -> absl::Status {
    ASSIGN_OR_RETURN(Tensor * output, context.Output(0));
    if (output->size() == 0) return absl::OkStatus();
    ASSIGN_OR_RETURN(const AxisSplit split, ReadSoftmax(context.node(), output->dims()));
    SoftmaxParams params = {
        {}, MakeDivisor(split.inner), InputData(context, 0), output->mutable_data()};
    const int64_t rows = split.outer * split.inner;
    const bool aligned = split.inner == 1 && IsAligned(params.input) && IsAligned(params.output);
    // Where rows are interleaved, a thread a row reads adjacent elements with its neighbours.
    const bool teams = split.inner < function.lanes() || rows < split.extent * function.lanes();
    return function.Launch(params, rows, split.extent, aligned, teams, context.stream());
  });
}

struct Norm {
  int input = 0;
  std::array<int, NormParams::kSlots> slots = {-1, -1, -1, -1};  // The node's; -1 for none.
  bool centers = true;
  float epsilon = 0;
  bool rounds = false;
  int64_t axis = -1;
  // Set for a normalisation by groups of channels; zero makes each channel a group.
  std::optional<int64_t> groups;
  bool by_rows = false;
  bool is_row_norm = false;
};

class NormKernel final : public Kernel {
 public:
  NormKernel(const Norm& norm, const RowFunction& function) : norm_(norm), function_(function) {}

  const Norm& norm() const { return norm_; }
  bool WorksByRows() const override { return norm_.by_rows; }

  absl::Status Run(KernelContext& context) const override {
    const Tensor& input = context.input(norm_.input);
    NormParams params = {.epsilon = norm_.epsilon, .rounds = norm_.rounds, .input = input.data()};
    ASSIGN_OR_RETURN(params.output, OutputData(context));
    ASSIGN_OR_RETURN(void* mean, OutputData(context, 1));
    ASSIGN_OR_RETURN(void* inverse_deviation, OutputData(context, 2));
    params.mean = static_cast<float*>(mean);
    params.inverse_deviation = static_cast<float*>(inverse_deviation);
    if (input.size() == 0 && mean == nullptr && inverse_deviation == nullptr)
      return absl::OkStatus();

    Dims dims = input.dims();
    int axis = 2;
    if (norm_.groups) {
      const int64_t groups = dims.size() < 2 || *norm_.groups != 0 ? *norm_.groups : dims[1];
      if (dims.size() < 2 || groups <= 0 || dims[1] % groups != 0) {
        return Invalid("the channels of ", FormatTensorType(input.dtype(), dims), " do not make ",
                       groups, " groups");
      }
      dims = {dims[0], groups, dims[1] / groups, SplitAround(dims, 1).inner};
    } else {
      ASSIGN_OR_RETURN(axis, NormalizeAxis(norm_.axis, input.rank()));
    }
    std::array<Dims, NormParams::kSlots> row_strides;
    std::array<Dims, NormParams::kSlots> column_strides;
    for (int k = 0; k < NormParams::kSlots; ++k) {
      ASSIGN_OR_RETURN(const Dims strides, OperandStrides(context, norm_.slots[k], dims));
      row_strides[k].assign(strides.begin(), strides.begin() + axis);
      column_strides[k].assign(strides.begin() + axis, strides.end());
    }
    const LoopNest rows = Coalesce(absl::MakeSpan(dims).first(axis), row_strides);
    const LoopNest columns = Coalesce(absl::MakeSpan(dims).subspan(axis), column_strides);
    ASSIGN_OR_RETURN(params.row_nest, MakeNest(rows.dims));
    ASSIGN_OR_RETURN(params.column_nest, MakeNest(columns.dims));
    bool aligned = rows.dims.size() == 1 && columns.dims.size() == 1 && IsAligned(params.input) &&
                   IsAligned(params.output);
    for (int k = 0; k < NormParams::kSlots; ++k) {
      if (norm_.slots[k] < 0) continue;
      params.operands[k] = {InputData(context, norm_.slots[k]), MakeStrides(rows.strides[k]),
                            MakeStrides(columns.strides[k])};
      aligned = aligned && IsAligned(params.operands[k].data) && columns.strides[k][0] == 1;
    }
    return function_.Launch(params, params.row_nest.count, params.column_nest.count, aligned, true,
                            context.stream());
  }

 private:
  absl::StatusOr<Dims> OperandStrides(const KernelContext& context, int slot,
                                      const Dims& to) const {
    if (slot < 0) return Dims(to.size(), 0);
    const Tensor& operand = context.input(slot);
    Dims dims = operand.dims();
    // Before opset 21, GroupNormalization has one scale and one bias a group.
    if (norm_.groups && operand.size() == to[1] * to[2]) dims = {to[1], to[2], 1};
    if (norm_.groups && operand.size() == to[1]) dims = {to[1], 1, 1};
    if (const absl::StatusOr<Dims> both = BroadcastDims(dims, to); !both.ok() || *both != to) {
      return Invalid("input ", slot, ", ", FormatTensorType(operand.dtype(), operand.dims()),
                     ", does not broadcast to what is normalised");
    }
    return BroadcastStrides(dims, to);
  }

  const Norm norm_;
  const RowFunction function_;
};

KernelOr MakeNorm(const KernelRequest& request, Norm norm) {
  const DType dtype = request.input_type(norm.input);
  // RMSNormalization's result has the type of its scale.
  const int scale = norm.slots[NormParams::kScale];
  const DType scale_type = scale < 0 ? dtype : request.input_type(scale);
  if (request.output_type() != scale_type) {
    return Unsupported("the GPU needs a scale of the result's type");
  }
  ASSIGN_OR_RETURN(const std::string type, DeviceFloatType(dtype));
  ASSIGN_OR_RETURN(const std::string result_type, DeviceFloatType(scale_type));
  int present = 0;
  for (int k = 0; k < NormParams::kSlots; ++k) present |= norm.slots[k] >= 0 ? 1 << k : 0;
  const Node& node = request.node;
  const auto is_vector = [&](int slot) {
    return slot < 0 || (node.input(slot)->constant() != nullptr &&
                        request.shapes[*node.input(slot)].rank() == 1);
  };
  const int rank = request.shapes[*node.input(norm.input)].rank();
  norm.by_rows = !norm.groups && rank > 0 && (norm.axis == -1 || norm.axis == rank - 1) &&
                 !node.input(norm.input)->is_weight() && node.output(1) == nullptr &&
                 node.output(2) == nullptr && std::ranges::all_of(norm.slots, [&](int slot) {
                   return is_vector(slot) || !node.input(slot)->is_weight();
                 });
  // The squares of float16 cannot overflow a float.
  norm.is_row_norm = norm.by_rows && dtype == DType::kFloat16 && scale_type == dtype &&
                     norm.slots[NormParams::kAddend0] < 0 &&
                     std::ranges::all_of(norm.slots, is_vector);
  const std::string prefix = absl::StrCat("Normalize<", type, ", ", result_type,
                                          norm.centers ? ", true, " : ", false, ", present);
  return std::make_unique<NormKernel>(norm, RowFunction(request.gpu, prefix, "NormParams", dtype));
}

KernelOr CreateNorm(const KernelRequest& request) {
  const Node& node = request.node;
  for (const int slot : {1, 2}) {
    if (node.output(slot) != nullptr && request.output_type(slot) != DType::kFloat32) {
      return Unsupported("the GPU gives a normalisation's statistics only as float");
    }
  }
  Norm norm = {.slots = {-1, -1, 1, node.input(2) != nullptr ? 2 : -1},
               .centers = !node.Is("RMSNormalization"),
               .epsilon = node.GetFloat("epsilon", 1e-5F),
               .axis = node.GetInt("axis", -1)};
  if (node.Is("GroupNormalization") || node.Is("InstanceNormalization")) {
    norm.groups = node.GetInt("num_groups", 0);
  }
  return MakeNorm(request, norm);
}

KernelOr CreateFusedNorm(const KernelRequest& request) {
  if (!FusedKindOf(request.node))
    return Invalid("the model lacks the function that the node calls");
  const FusedCall call(request.node);
  ASSIGN_OR_RETURN(const NormMatch match, ReadNormCall(call, request.shapes));
  Norm norm = {.input = call.InputSlot(match.x),
               .slots = {-1, -1, call.InputSlot(match.scale), call.InputSlot(match.bias)},
               .centers = match.centers,
               .epsilon = match.epsilon,
               .rounds = match.rounds,
               .axis = match.axis};
  for (size_t i = 0; i < match.addends.size(); ++i)
    norm.slots[i] = call.InputSlot(match.addends[i]);
  return MakeNorm(request, norm);
}

}  // namespace

std::optional<RowNorm> RowNormOf(const Kernel& kernel) {
  const auto* own = dynamic_cast<const NormKernel*>(&kernel);
  if (own == nullptr || !own->norm().is_row_norm) return std::nullopt;
  const Norm& norm = own->norm();
  return RowNorm{norm.input,
                 norm.slots[NormParams::kScale],
                 norm.slots[NormParams::kBias],
                 norm.centers,
                 norm.rounds,
                 norm.epsilon};
}

void AddNormalizeKernels(Registry& registry) {
  registry["Softmax"] = registry["LogSoftmax"] = CreateSoftmax;
  for (const char* op :
       {"GroupNormalization", "InstanceNormalization", "LayerNormalization", "RMSNormalization"}) {
    registry[op] = CreateNorm;
  }
  registry["onnxopt::FusedNorm"] = CreateFusedNorm;
}

}  // namespace onnxopt::hip

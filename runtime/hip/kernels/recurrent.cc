// LSTM and GRU.
#include "runtime/hip/kernels/recurrent.hip"

#include <limits>

#include "runtime/hip/kernels/families.h"
#include "runtime/hip/kernels/nest.h"

namespace onnxopt::hip {
namespace {

constexpr int64_t kMostHidden = 1024;

int GateCount(const Node& node) { return node.Is("LSTM") ? 4 : 3; }

absl::Status Recurrent(KernelContext& context, const DeviceFunction& function) {
  const Node& node = context.node();
  const Dims& x = context.input(0).dims();
  if (x.size() != 3) return Invalid("the input must have three axes");
  const bool batch_first = node.GetInt("layout", 0) != 0;
  const std::string_view direction = node.GetString("direction", "forward");
  const int directions = direction == "bidirectional" ? 2 : 1;
  const int64_t batch = x[batch_first ? 0 : 1];
  const int64_t hidden = node.GetInt("hidden_size", 0);
  const int64_t rows = GateCount(node) * hidden;
  const Dims state =
      batch_first ? Dims{batch, directions, hidden} : Dims{directions, batch, hidden};
  const std::array<Dims, 8> expected = {x,
                                        {directions, rows, x[2]},
                                        {directions, rows, hidden},
                                        {directions, 2 * rows},
                                        {batch},
                                        state,
                                        state,
                                        {directions, 3 * hidden}};
  for (int slot = 0; slot < std::ssize(expected); ++slot) {
    if (const Tensor* input = context.optional_input(slot);
        input != nullptr && input->dims() != expected[slot]) {
      return Invalid("input ", slot, " must be ", FormatTensorType(input->dtype(), expected[slot]),
                     ", not ", FormatTensorType(input->dtype(), input->dims()));
    }
  }
  const auto in = [&](int slot) { return InputData(context, slot); };
  RecurrentParams params = {x[batch_first ? 1 : 0],
                            batch,
                            x[2],
                            static_cast<int>(hidden),
                            directions,
                            direction == "reverse",
                            batch_first,
                            node.GetInt("linear_before_reset", 0) != 0,
                            node.GetFloat("clip", std::numeric_limits<float>::infinity()),
                            in(0),
                            in(1),
                            in(2),
                            in(3),
                            static_cast<const int*>(in(4)),
                            in(5),
                            in(6),
                            in(7)};
  ASSIGN_OR_RETURN(params.y, OutputData(context, 0));
  ASSIGN_OR_RETURN(params.y_h, OutputData(context, 1));
  ASSIGN_OR_RETURN(params.y_c, OutputData(context, 2));
  params.fault = MakeFault(context);
  const Grid grid = {
      .x = batch,
      .y = directions,
      .threads = static_cast<int>(std::min<int64_t>(hidden * function.lanes(), kRecurrentThreads)),
      .shared_bytes = hidden * kRecurrentRows * int64_t{sizeof(float)}};
  return function.LaunchInPieces(grid, params, context.stream());
}

KernelOr CreateRecurrent(const KernelRequest& request) {
  const Node& node = request.node;
  const int64_t hidden = node.GetInt("hidden_size", 0);
  if (node.FindAttribute("activations") != nullptr || node.GetInt("input_forget", 0) != 0 ||
      hidden < 1 || hidden > kMostHidden || request.input_type(0) == DType::kFloat64) {
    return Unsupported(
        "the GPU takes the default activations, no input_forget, a hidden_size up to ", kMostHidden,
        " and no double");
  }
  ASSIGN_OR_RETURN(const std::string type, DeviceFloatType(request.input_type(0)));
  return MakeKernel(request.gpu,
                    {"kernels/recurrent.hip", Instance("Recurrent", {type, GateCount(node)}),
                     "RecurrentParams", "", kRecurrentThreads},
                    Recurrent);
}

}  // namespace

void AddRecurrentKernels(Registry& registry) {
  registry["GRU"] = registry["LSTM"] = CreateRecurrent;
}

}  // namespace onnxopt::hip

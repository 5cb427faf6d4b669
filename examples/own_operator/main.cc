// Shows that an operator of our own is planned and run like a built-in one. Fails if it is not.
#include <cmath>
#include <iostream>

#include "onnxopt/io.h"
#include "onnxopt/session.h"
#include "onnxopt/status.h"
#include "swiglu.h"

namespace {

constexpr char kModel[] = R"(<ir_version: 10, opset_import: ["" : 18]>
    example (float[rows,512] x) => (float[rows,256] y) {
      a, b = Split<axis = -1, num_outputs = 2>(x)
      s = Sigmoid(a)
      gate = Mul(a, s)
      gated = Mul(gate, b)
      p = Softmax(gated)
      y = Neg(p)
    })";
constexpr int64_t kRows = 64;
constexpr int64_t kInputBytes = kRows * 512 * 4;
constexpr int64_t kResultBytes = kInputBytes / 2;

absl::Status Expect(bool holds, std::string_view claim) {
  std::cout << (holds ? "yes: " : "no: ") << claim << '\n';
  return holds ? absl::OkStatus() : absl::InternalError(claim);
}

onnxopt::Options ForBoard() {
  return {
      .targets = {"board"}, .placement = onnxopt::Placement::kGpuFirst, .dims = {{"rows", kRows}}};
}

bool HasSwiGluOnGpu(const onnxopt::Model& model) {
  bool found = false;
  ForEachNode(model.graph(), [&](const onnxopt::Node& node) {
    found |= node.Is("com.example", "SwiGlu") && node.plan.side == onnxopt::Side::kGpu;
  });
  return found;
}

absl::StatusOr<std::unique_ptr<onnxopt::Model>> LowerWithin(std::optional<int64_t> gpu_memory,
                                                            const onnxopt::Extensions& extensions) {
  ASSIGN_OR_RETURN(auto model, onnxopt::ParseModel(kModel));
  onnxopt::Options options = ForBoard();
  options.gpu_memory = gpu_memory;
  onnxopt::PassContext context(options, extensions);
  RETURN_IF_ERROR(Lower(*model, context));
  return model;
}

absl::Status ShowPlan(const onnxopt::Extensions& extensions) {
  ASSIGN_OR_RETURN(auto model, LowerWithin(std::nullopt, extensions));
  RETURN_IF_ERROR(Expect(HasSwiGluOnGpu(*model), "the rule brings in SwiGlu, on the GPU"));
  bool placed = true;
  ForEachNode(model->graph(), [&](const onnxopt::Node& node) {
    const onnxopt::ValuePlan& plan = node.output()->plan;
    placed &= plan.side != onnxopt::Side::kGpu || plan.offset.has_value();
  });
  RETURN_IF_ERROR(Expect(placed, "every GPU buffer has an offset"));

  ASSIGN_OR_RETURN(model, LowerWithin(kInputBytes + kResultBytes, extensions));
  RETURN_IF_ERROR(Expect(HasSwiGluOnGpu(*model), "it fits the bytes of its input and its result"));
  ASSIGN_OR_RETURN(model, LowerWithin(kInputBytes + kResultBytes - 1, extensions));
  return Expect(!HasSwiGluOnGpu(*model), "with one byte less it moves to the CPU");
}

absl::Status ShowRun(const onnxopt::Extensions& extensions) {
  std::vector<float> numbers(kInputBytes / 4);
  for (size_t i = 0; i < numbers.size(); ++i) numbers[i] = std::sin(static_cast<float>(i));
  const onnxopt::Inputs inputs = {
      {"x", onnxopt::Tensor::Of(onnxopt::DType::kFloat32, {kRows, 512}, numbers)}};
  ASSIGN_OR_RETURN(auto model, onnxopt::ParseModel(kModel));
  ASSIGN_OR_RETURN(const auto plain, onnxopt::Session::Create(model->Clone(), {.device = "cpu"}));
  ASSIGN_OR_RETURN(const auto expected, plain->Run(inputs));

  // The simulated GPU computes SwiGlu by its expansion.
  ASSIGN_OR_RETURN(const auto session,
                   onnxopt::Session::Create(std::move(model), {extensions, "sim", ForBoard()}));
  bool same = HasSwiGluOnGpu(session->model());
  for (int run = 0; run < 3; ++run) {
    ASSIGN_OR_RETURN(const auto outputs, session->Run(inputs));
    for (int64_t i = 0; i < kResultBytes / 4; ++i) {
      same &=
          std::abs(outputs[0].tensor.data<float>()[i] - expected[0].tensor.data<float>()[i]) < 1e-7;
    }
  }
  RETURN_IF_ERROR(Expect(same, "sim gives the original's result"));
  const onnxopt::SessionStats stats = session->stats();
  return Expect(stats.replays == 2 && stats.replayed_segments == 2, "it replays as one segment");
}

}  // namespace

int main() {
  onnxopt::Extensions extensions;
  absl::Status status = AddSwiGlu(extensions);
  if (status.ok()) status = ShowPlan(extensions);
  if (status.ok()) status = ShowRun(extensions);
  if (!status.ok()) std::cerr << status.message() << '\n';
  return status.ok() ? 0 : 1;
}

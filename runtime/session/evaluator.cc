// Constant folding by running a node on the host.
#include "onnxopt/session.h"
#include "onnxopt/status.h"
#include "runtime/execute/subprogram.h"

namespace onnxopt {
namespace {

class CpuEvaluator final : public Evaluator {
 public:
  absl::StatusOr<std::vector<Tensor>> Evaluate(const Node& node,
                                               absl::Span<const Tensor* const> inputs) override {
    if (!node.Captures().empty()) return Unsupported("the node reads values of outer graphs");
    std::vector<Type> types(inputs.size());
    std::vector<Datum> operands;
    for (size_t slot = 0; slot < inputs.size(); ++slot) {
      if (inputs[slot] == nullptr) continue;
      types[slot] = Type::TensorOf(inputs[slot]->dtype(), inputs[slot]->dims());
      ASSIGN_OR_RETURN(operands.emplace_back(), Aligned(*inputs[slot]));
    }
    ASSIGN_OR_RETURN(const auto program, Subprogram::Build(Isolate(node, types), {}));
    std::unique_ptr<KernelState> state;
    ASSIGN_OR_RETURN(const std::vector<Datum> outputs, program->Run(std::move(operands), state));
    std::vector<Tensor> results(node.num_outputs());
    auto next = outputs.begin();
    for (int slot = 0; slot < node.num_outputs(); ++slot) {
      if (node.output(slot) == nullptr) continue;
      const Datum& output = *next++;
      if (!output.is_tensor()) return Unsupported("the result is no tensor");
      ASSIGN_OR_RETURN(results[slot],
                       output.tensor.owner() != nullptr ? output.tensor : output.tensor.Clone());
    }
    return results;
  }
};

}  // namespace

std::shared_ptr<Evaluator> MakeCpuEvaluator() { return std::make_shared<CpuEvaluator>(); }

}  // namespace onnxopt

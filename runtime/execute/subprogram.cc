#include "runtime/execute/subprogram.h"

#include "absl/cleanup/cleanup.h"
#include "onnxopt/edit.h"
#include "onnxopt/status.h"
#include "runtime/execute/executor.h"

namespace onnxopt {
namespace {

struct LaneState : KernelState {
  std::unique_ptr<Lane> lane;
};

}  // namespace

std::unique_ptr<Model> Isolate(const Node& node, absl::Span<const Type> input_types) {
  const Model& source = node.graph().model();
  auto model = std::make_unique<Model>();
  model->opsets = source.opsets;
  model->ops = source.ops;
  model->SetOpset(node.domain, node.opset());
  Graph& graph = model->graph();
  ValueMapping mapping;
  std::vector<Value*> inputs(node.num_inputs());
  for (int slot = 0; slot < node.num_inputs(); ++slot) {
    if (node.input(slot) == nullptr) continue;
    inputs[slot] = &graph.AddInput(absl::StrCat("input#", slot), input_types[slot]);
    mapping[node.input(slot)] = inputs[slot];
  }
  Node& copy = CloneNode(node, graph, nullptr, mapping);
  for (int slot = 0; slot < node.num_inputs(); ++slot) copy.SetInput(slot, inputs[slot]);
  for (Value* output : copy.outputs()) {
    if (output != nullptr) graph.AddOutput(*output);
  }
  for (std::vector<const Graph*> unread = {&graph}; !unread.empty();) {
    const Graph& caller = *unread.back();
    unread.pop_back();
    ForEachNode(caller, [&](const Node& call) {
      const Function* function = source.FindFunction(call);
      if (function != nullptr && model->FindFunction(call) == nullptr) {
        unread.push_back(&CloneFunction(*function, *model).body);
      }
    });
  }
  return model;
}

absl::StatusOr<std::unique_ptr<Subprogram>> Subprogram::Build(
    std::unique_ptr<Model> model, absl::Span<const CustomKernel> custom) {
  auto subprogram = std::make_unique<Subprogram>();
  subprogram->model_ = std::move(model);
  ASSIGN_OR_RETURN(const Shapes shapes, InferShapes(*subprogram->model_));
  ASSIGN_OR_RETURN(subprogram->program_,
                   Program::Build(*subprogram->model_, shapes, nullptr, custom));
  return subprogram;
}

absl::StatusOr<std::vector<Datum>> Subprogram::Run(std::vector<Datum> inputs,
                                                   std::unique_ptr<KernelState>& state) const {
  if (state == nullptr) {
    auto fresh = std::make_unique<LaneState>();
    ASSIGN_OR_RETURN(fresh->lane,
                     Lane::Create(*program_, nullptr, {}, std::make_shared<GpuArenas>(nullptr, 1)));
    state = std::move(fresh);
  }
  Lane& lane = *static_cast<LaneState&>(*state).lane;
  ASSIGN_OR_RETURN(Instance * instance, lane.Prepare(nullptr, 1));
  const absl::Cleanup clear = [&] { lane.Clear(); };
  Executor executor(*program_, lane, *instance);
  const Graph& graph = model_->graph();
  for (size_t index = 0; index < inputs.size(); ++index) {
    executor.SetInput(*graph.inputs()[index], std::move(inputs[index]));
  }
  RETURN_IF_ERROR(executor.Issue(nullptr, nullptr));
  executor.KeepResults();
  std::vector<Datum> outputs;
  outputs.reserve(graph.outputs().size());
  for (int slot = 0; slot < graph.return_node().num_inputs(); ++slot) {
    outputs.push_back(executor.Read(graph.return_node(), slot).Whole());
  }
  return outputs;
}

}  // namespace onnxopt

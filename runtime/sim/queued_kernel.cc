#include "runtime/sim/queued_kernel.h"

#include <cstring>
#include <list>

#include "onnxopt/status.h"

namespace onnxopt::sim {
namespace {

// As a GPU kernel's argument does, it keeps nothing alive.
Tensor AsHostView(Tensor tensor) {
  return Tensor(tensor.dtype(), tensor.dims(), tensor.mutable_data());
}

class Launch final : public KernelContext {
 public:
  // Takes what it can from `issuer`, which it needs again only while !has_all_outputs().
  static absl::StatusOr<std::shared_ptr<Launch>> Create(KernelContext& issuer) {
    auto launch = std::make_shared<Launch>();
    const Node& node = issuer.node();
    launch->node_ = &node;
    launch->inputs_.resize(node.num_inputs());
    launch->outputs_.resize(node.num_outputs());
    for (int slot = 0; slot < node.num_inputs(); ++slot) {
      if (!issuer.has_input(slot)) continue;
      const Tensor& input = issuer.input(slot);
      ASSIGN_OR_RETURN(launch->inputs_[slot],
                       node.plan.reads[slot] == Access::kHost ? input.Clone() : AsHostView(input));
    }
    for (int slot = 0; slot < node.num_outputs(); ++slot) {
      if (!issuer.has_output(slot)) continue;
      const absl::StatusOr<Tensor*> output = issuer.Output(slot);
      if (absl::IsFailedPrecondition(output.status())) {
        launch->issuer_ = &issuer;
        continue;
      }
      RETURN_IF_ERROR(output.status());
      launch->outputs_[slot] = AsHostView(**output);
    }
    return launch;
  }

  bool has_all_outputs() const { return issuer_ == nullptr; }

  const Node& node() const override { return *node_; }
  const Datum& datum(int slot) const override { return inputs_[slot]; }

  absl::StatusOr<Tensor*> Output(int slot) override {
    if (has_output(slot) && outputs_[slot]) return &*outputs_[slot];
    // The size follows from data that only now can be read.
    std::vector<const Datum*> operands(inputs_.size());
    for (int input = 0; input < node_->num_inputs(); ++input) {
      if (has_input(input)) operands[input] = &inputs_[input];
    }
    ASSIGN_OR_RETURN(const std::vector<Fact> facts, InferOutputs(*node_, operands));
    if (slot >= std::ssize(facts) || !facts[slot].dims()) {
      return Internal("inference gives output ", slot, " no shape");
    }
    return Output(slot, facts[slot].dtype, *facts[slot].dims());
  }

  absl::StatusOr<Tensor*> Output(int slot, DType dtype, absl::Span<const int64_t> dims) override {
    if (!has_output(slot)) {
      ASSIGN_OR_RETURN(omitted_.emplace_back(), Tensor::Allocate(dtype, dims));
      return &omitted_.back();
    }
    std::optional<Tensor>& output = outputs_[slot];
    if (!output) {
      ASSIGN_OR_RETURN(const Tensor* made, issuer_->Output(slot, dtype, dims));
      output = AsHostView(*made);
    }
    if (output->dtype() == dtype && output->dims() == dims) return &*output;
    return Internal("the kernel writes ", FormatTensorType(dtype, dims), ", but inference gives ",
                    FormatTensorType(output->dtype(), output->dims()));
  }

  absl::Status SetOutput(int slot, Datum result) override {
    if (!result.is_tensor()) return Invalid("a GPU node can write only tensors");
    const Tensor& tensor = result.tensor;
    ASSIGN_OR_RETURN(Tensor * output, Output(slot, tensor.dtype(), tensor.dims()));
    if (tensor.size() > 0) std::memmove(output->mutable_data(), tensor.data(), tensor.byte_size());
    return absl::OkStatus();
  }

  std::unique_ptr<KernelState>& state() override { return state_; }
  void* stream() const override { return nullptr; }
  absl::Span<std::byte> workspace() const override { return {}; }
  int32_t* fault_flag() const override { return nullptr; }

 private:
  const Node* node_ = nullptr;
  KernelContext* issuer_ = nullptr;
  std::vector<Datum> inputs_;
  std::vector<std::optional<Tensor>> outputs_;
  std::list<Tensor> omitted_;
  std::unique_ptr<KernelState> state_;
};

class QueuedKernel final : public Kernel {
 public:
  QueuedKernel(std::unique_ptr<Kernel> host_kernel, Launcher launcher)
      : host_kernel_(std::move(host_kernel)), launcher_(std::move(launcher)) {}

  absl::Status Run(KernelContext& context) const override {
    ASSIGN_OR_RETURN(std::shared_ptr<Launch> launch, Launch::Create(context));
    if (launch->has_all_outputs()) {
      launcher_.queue(context.stream(), [this, launch] {
        return Within(launch->node().Describe(), host_kernel_->Run(*launch));
      });
      return absl::OkStatus();
    }
    // The host needs the sizes before it goes on. The kernel then writes out of turn, so memory
    // that the stream has just given back must be idle too, as it is after this.
    launcher_.drain(context.stream());
    return host_kernel_->Run(*launch);
  }

 private:
  std::unique_ptr<Kernel> host_kernel_;
  Launcher launcher_;
};

}  // namespace

std::unique_ptr<Kernel> MakeQueuedKernel(std::unique_ptr<Kernel> host_kernel, Launcher launcher) {
  return std::make_unique<QueuedKernel>(std::move(host_kernel), std::move(launcher));
}

}  // namespace onnxopt::sim

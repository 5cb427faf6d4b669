// A model as the executor wants it: steps with their kernels, and resident weights.
#ifndef ONNXOPT_RUNTIME_EXECUTE_PROGRAM_H_
#define ONNXOPT_RUNTIME_EXECUTE_PROGRAM_H_

#include <memory>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "runtime/device/device.h"
#include "runtime/execute/streamed_weights.h"
#include "runtime/execute/weights.h"

namespace onnxopt {

// How long a step's results stay right.
enum class Lifetime : uint8_t { kSession, kBinding, kRun };

// Whether the node reads, adds or removes one item of a sequence, or counts them.
bool AccessesItem(const Node& node);
// False for what the executor does by itself, such as views and control flow.
bool NeedsKernel(const Node& node);

struct Step;

// The steps of one graph.
struct Block {
  const Graph* graph = nullptr;
  std::vector<Step> steps;
  std::vector<int> gpu_streams;  // Those that its steps use, at any depth.
};

struct Step {
  enum class Kind : uint8_t {
    kKernel,
    kView,
    kShape,
    kSize,
    kCopy,
    kWait,
    kIf,
    kLoop,
    kScan,
    kItem
  };

  const Node* node = nullptr;
  Kind kind = Kind::kKernel;
  int index = 0;  // Among all steps of the program.
  int stream = kHostStream;
  Lifetime lifetime = Lifetime::kRun;
  std::unique_ptr<Kernel> kernel;
  std::vector<Block> bodies;  // An If's are then and else.
  // Of a kernel whose node holds a graph. It finds them in the slots after the node's own.
  std::vector<Value*> captures;

  bool is_custom = false;              // Its kernel is a user's.
  bool has_weighty_product = false;    // It multiplies or convolves with weights.
  std::unique_ptr<JointKernel> joint;  // For this step and the next few.
  absl::Span<const Step> Joined() const {
    return {this, joint != nullptr ? static_cast<size_t>(joint->size()) : 1};
  }
  absl::InlinedVector<const Value*, 4> sized;  // Its operands and results, but for weights.
  // The inputs and kept results whose bytes it uses. Their addresses may differ from run to run.
  absl::InlinedVector<const Value*, 1> moving;

  int event = -1;                     // Recorded after the step, if anything waits for it.
  absl::InlinedVector<int, 2> waits;  // Events.
  absl::InlinedVector<const Value*, 2> last_reads;  // Values of its graph that no later step needs.
  absl::InlinedVector<const Value*, 1> kept;  // Outputs that must last for the step's lifetime.
};

// The streams of one GPU.
struct GpuStreams {
  int home = 0;   // The others fork from it and join into it. The first GPU's is stream 0.
  int relay = 0;  // With several GPUs: no node's, but for copies that a stream of another asks for.
  std::vector<int> all;
};

// Immutable once built. A program without a device ignores any plan and runs wholly on the host.
class Program {
 public:
  // Reports every missing kernel at once. `model` must outlive the program.
  static absl::StatusOr<std::unique_ptr<Program>> Build(
      const Model& model, const Shapes& shapes, std::shared_ptr<Device> device,
      absl::Span<const CustomKernel> custom_kernels,
      std::optional<int64_t> most_pinned = std::nullopt);

  const Model& model() const { return main_.graph->model(); }
  bool planned() const { return device_ != nullptr; }
  const Block& main() const { return main_; }
  const Weights& weights() const { return weights_; }
  const StreamedWeights& streamed() const { return streamed_; }
  int num_steps() const { return num_steps_; }
  // Whether the weights take longer to arrive than the steps to launch. A captured graph then saves
  // nothing, and its copies are slower than a stream's.
  bool waits_for_uploads() const {
    constexpr int64_t kBytesInALaunch = 512 << 10;
    return streamed_.bytes() > kBytesInALaunch * num_steps_;
  }
  int num_events() const { return num_events_; }
  int last_event() const { return num_events_ - 1; }  // No step has it: it marks the end of a run.
  absl::Span<const int> stream_gpus() const { return stream_gpus_; }  // By stream.
  absl::Span<const GpuStreams> gpus() const { return gpus_; }
  bool has_several_gpus() const { return gpus_.size() > 1; }

  // At any depth, but for weights.
  absl::Span<const Value* const> values() const { return values_; }
  // The steps of Lifetime::kBinding.
  absl::Span<const Step* const> binding_steps() const { return binding_steps_; }
  // The value whose bytes this one has, as a view or as a cache that has changed in place; or null.
  const Value* BytesOf(const Value& value) const { return sources_[value.id()]; }

  Access AccessOf(const Node& node, int slot) const;
  Side SideOf(const Value& value) const { return planned() ? value.plan.side : Side::kHost; }

 private:
  friend class ProgramBuilder;

  std::shared_ptr<Device> device_;  // First, since kernels and weights need it to the end.
  StreamedWeights streamed_;
  Block main_;
  Weights weights_;
  std::vector<const Value*> values_;
  std::vector<const Step*> binding_steps_;
  std::vector<const Value*> sources_;  // By Value::id().
  int num_steps_ = 0;
  int num_events_ = 0;
  std::vector<int> stream_gpus_;
  std::vector<GpuStreams> gpus_;
};

// Whether the step hands on its input's bytes instead of copying them.
inline bool SharesBytes(const Program& program, const Step& step) {
  return step.kind == Step::Kind::kView && program.BytesOf(*step.node->output()) != nullptr;
}

// Calls `visit` on every step of `block` and of its bodies.
template <typename Visit>
void ForEachStep(const Block& block, const Visit& visit) {
  for (const Step& step : block.steps) {
    visit(step);
    for (const Block& body : step.bodies) ForEachStep(body, visit);
  }
}

}  // namespace onnxopt

#endif  // ONNXOPT_RUNTIME_EXECUTE_PROGRAM_H_

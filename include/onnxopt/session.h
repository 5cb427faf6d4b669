// Running a model.
#ifndef ONNXOPT_SESSION_H_
#define ONNXOPT_SESSION_H_

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "onnxopt/accelerator.h"
#include "onnxopt/extensions.h"
#include "onnxopt/graph.h"
#include "onnxopt/kernel.h"
#include "onnxopt/options.h"
#include "onnxopt/pass.h"
#include "onnxopt/tensor.h"

namespace onnxopt {

struct SessionOptions : Extensions {
  // "auto", "cpu", "sim", "gpu", "gpu:N" or, in a build with the tests, "emu:ARCH". A plan for
  // several GPUs takes that GPU and the next ones, or those of a list such as "gpu:0,2".
  std::string device = "auto";
  // How a plain model is lowered. With no targets, it is lowered for the device.
  Options lowering = [] {
    Options options;
    options.targets.clear();
    return options;
  }();

  int threads = 0;               // For host kernels; zero means one a core.
  bool graph_capture = true;     // Replays GPU work from the second run of a set of shapes on.
  bool vendor_libraries = true;  // cuBLASLt and cuDNN, where they are present.
  bool tensor_cores = true;      // Matrix instructions; without them, plain multiply-adds.
  bool tf32 = false;             // Lets float products round their operands to TF32.
  // Compiled kernels and chosen algorithms. Unset: the user's cache folder. Empty: none.
  std::optional<std::string> cache_directory = {};
  int max_bindings = 32;                         // Sets of input shapes that stay prepared.
  std::optional<int64_t> gpu_memory_limit = {};  // Caps what runs allocate, beyond the weights.

  // The simulated GPU's order of work: 0 is latest, 1 earliest. With any but 0, the emulated one
  // takes the ways to compute a product in turn.
  uint64_t seed = 0;
  bool verify_plan = true;  // Turn it off only to watch "sim" catch an unsafe plan.

  bool portable_kernels = false;  // Lets an NVIDIA GPU use only what AMD's have too.

  // An open device to run on, in place of `device`. The options that it was opened with choose the
  // kernels, the cache and the seed.
  std::shared_ptr<Accelerator> accelerator = {};

  bool peer_copies = true;  // False sends all copies between GPUs through pinned memory.
  // The most pinned memory for streamed weights. The rest is read from the model's file in each
  // run. Unset: half of the memory that is available.
  std::optional<int64_t> pinned_weight_bytes = {};
};

// By input name. A tensor's space must be GPU where the plan has that input on the GPU.
using Inputs = std::map<std::string, Datum, std::less<>>;

// One node's execution, in microseconds from the start of the run.
struct TraceEvent {
  const Node* node = nullptr;
  int stream = kHostStream;
  double start_us = 0;
  double duration_us = 0;
  std::string kernel = {};  // How a GPU ran it, and why if that is a slow way.
};

// Both observers run the plan node by node, without replay.
struct RunOptions {
  std::vector<TraceEvent>* trace = nullptr;
  // Gets a host copy of every value that a node writes, in issue order.
  std::function<void(const Value&, const Datum&)> observe;
};

// The figures of several GPUs are added up.
struct SessionStats {
  int64_t runs = 0;
  int64_t replays = 0;   // Runs that launched captured graphs.
  int64_t bindings = 0;  // Layouts of the arenas. One serves a range of sizes.
  int64_t gpu_weight_bytes = 0;
  int64_t gpu_arena_bytes = 0;  // Over all runs that have been in flight at once.
  int64_t pinned_arena_bytes = 0;
  int64_t host_arena_bytes = 0;
  int64_t gpu_dynamic_bytes = 0;      // Held for sizes that depend on data, and for results.
  int64_t replayed_segments = 0;      // Captured graphs launched. One for each replay is the best.
  int64_t captures = 0;               // Graphs that have been captured.
  int64_t streamed_weight_bytes = 0;  // Of the weights that runs upload. They are in the arena.
  int64_t pinned_weight_bytes = 0;    // The part of those that waits in pinned memory.
};

// A run whose GPU work may be unfinished. Destroying it waits.
class PendingRun {
 public:
  virtual ~PendingRun() = default;
  // Waits for the run, and returns its outputs in the model's order. Call it once.
  virtual absl::StatusOr<std::vector<Datum>> Wait() = 0;
};

// Memory of the caller's for some outputs, by name, each of its output's exact type and shape.
using Outputs = std::map<std::string, Tensor, std::less<>>;

// Asked once for each output that is a tensor of numbers, by its position, as soon as its shape is
// known. Without an answer, the session allocates it.
using OutputMemory = std::function<absl::StatusOr<std::optional<Tensor>>(
    int output, DType dtype, absl::Span<const int64_t> dims)>;

// What a model carries from run to run, such as the cache of one conversation: the values that
// Options::state names. They stay on the device. A call that fails leaves them as they were.
//
// Calls on one state take turns. Those on different states run at once. It may outlive its session.
class State {
 public:
  virtual ~State() = default;

  // As Session::Run, less the state's own inputs and outputs.
  virtual absl::StatusOr<std::vector<Datum>> Run(const Inputs& inputs, const Outputs& outputs = {},
                                                 const RunOptions& options = {}) = 0;

  // Makes it as new: caches are empty, and other values are zeros. It keeps its memory.
  virtual void Reset() = 0;
  virtual absl::StatusOr<std::unique_ptr<State>> Copy() const = 0;
  // The tokens in the longest cache that grows.
  virtual int64_t length() const = 0;
  // Forgets all tokens but the first `length`. Refused if it has a value that each run replaces.
  virtual absl::Status Truncate(int64_t length) = 0;

  // One value, by the name of its input, in host memory and in the model's order of axes.
  virtual absl::StatusOr<Tensor> Get(std::string_view input) const = 0;
  virtual absl::Status Set(std::string_view input, const Tensor& value) = 0;
};

// A loaded model. Every method may be called from many threads at once, and a failed run leaves the
// session usable. Outputs that the session allocates may outlive it.
class Session {
 public:
  static absl::StatusOr<std::unique_ptr<Session>> Create(std::unique_ptr<Model> model,
                                                         const SessionOptions& options = {});
  static absl::StatusOr<std::unique_ptr<Session>> Load(const std::string& path,
                                                       const SessionOptions& options = {});
  ~Session();

  // Returns the outputs in the model's order. Inputs are never written.
  absl::StatusOr<std::vector<Datum>> Run(const Inputs& inputs, const RunOptions& options = {});

  // Needs Options::state, or a model that was lowered with it.
  absl::StatusOr<std::unique_ptr<State>> CreateState();

  using Outputs = onnxopt::Outputs;
  // Starts a run after the work now on `stream`, and makes later work on `stream` follow it, copies
  // into GPU and pinned `outputs` included. Blocks only for the plan's own host waits. `stream` is
  // a hipStream_t or cudaStream_t of the first GPU; without one, the run is ordered against
  // nothing. GPU and pinned memory of the caller's must stay valid until the run has finished.
  absl::StatusOr<std::unique_ptr<PendingRun>> RunAsync(const Inputs& inputs,
                                                       const Outputs& outputs = {},
                                                       std::optional<void*> stream = std::nullopt);
  // The same for a caller who learns the outputs' shapes from the run. `memory` is called before
  // this returns. The model must have no state.
  absl::StatusOr<std::unique_ptr<PendingRun>> RunAsyncInto(
      const Inputs& inputs, const OutputMemory& memory, std::optional<void*> stream = std::nullopt);

  // Memory for inputs and outputs. Pinned tensors reach the GPU without a copy on the host.
  // `gpu` is one of the plan's: see ValuePlan::gpu.
  absl::StatusOr<Tensor> Allocate(DType dtype, absl::Span<const int64_t> dims, Space space,
                                  int gpu = 0);
  // A copy of `tensor` in `space`, complete on return. It follows the work now on `stream`.
  absl::StatusOr<Tensor> CopyTo(const Tensor& tensor, Space space,
                                std::optional<void*> stream = std::nullopt, int gpu = 0);
  // A hipStream_t or cudaStream_t for RunAsync, for callers that link no GPU library.
  absl::StatusOr<std::shared_ptr<void>> CreateStream();
  // Says that work on `stream` reads `tensor`, which must be GPU memory that a session returned.
  // Once dropped, it is used again only after what is then on `stream`, which must still exist.
  // Do not call it for one tensor from two threads at once.
  static void ReadOn(const Tensor& tensor, void* stream);

  const Model& model() const;                     // As it runs: lowered, unless on "cpu".
  const std::string& device_name() const;         // "cpu", "sim", or the GPU's product name.
  const std::string& device_vendor() const;       // "AMD" or "NVIDIA"; empty without a real GPU.
  const std::vector<std::string>& notes() const;  // From choosing the device and from lowering.
  SessionStats stats() const;
  // For each GPU of the plan, the machine's number for it.
  std::vector<int> cards() const;

 private:
  class Impl;
  explicit Session(std::shared_ptr<Impl> impl);

  std::shared_ptr<Impl> impl_;
};

// The nodes of the main graph that a session would refuse, each with the cause, which may lie in a
// graph that it holds. Their results are taken to be as declared. Large weights need no data.
std::map<const Node*, absl::Status> FindUnrunnable(const Model& model,
                                                   absl::Span<const CustomKernel> kernels = {});

// Folds constants with the CPU kernels: see PassContext::set_evaluator.
std::shared_ptr<Evaluator> MakeCpuEvaluator();

}  // namespace onnxopt

#endif  // ONNXOPT_SESSION_H_

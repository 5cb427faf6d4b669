// The state behind a session, which its pending runs keep alive.
#ifndef ONNXOPT_RUNTIME_SESSION_ENGINE_H_
#define ONNXOPT_RUNTIME_SESSION_ENGINE_H_

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "runtime/execute/lane.h"
#include "runtime/session/bindings.h"

namespace onnxopt {

// A pair of the model's state, as it runs.
struct Carried {
  StatePair pair;
  const Value* input = nullptr;
  int input_slot = 0;
  int output_slot = 0;
  Space space = Space::kHost;
  Type result = {};                      // As inference knows it.
  std::vector<const Value*> grown = {};  // The results that take its place.
  int gpu = 0;
  std::optional<int64_t> planned_bytes = {};  // Under a memory limit: what that counts for it.
};

class Engine {
 public:
  absl::Status Load(std::unique_ptr<Model> model, const SessionOptions& options);

  const SessionOptions& options() const { return options_; }
  const std::vector<std::string>& notes() const { return notes_; }
  const std::shared_ptr<Device>& device() const { return device_; }
  const Program& program() const { return *program_; }
  CachingAllocator& allocator(Space space, int gpu = 0) const {
    return *allocators_[ArenaOf(space, gpu)];
  }

  Bindings& bindings() const { return *bindings_; }
  const std::vector<Carried>& state() const { return state_; }       // In the order of the outputs.
  const InputShapes& given_shapes() const { return given_shapes_; }  // By --dim and --shape.

  struct TakenLane {
    Lane* lane;
    Instance* instance;
    std::unique_lock<std::mutex> turn;  // See GpuArenas.
  };
  // A lane that is prepared for these shapes. Give it back idle.
  absl::StatusOr<TakenLane> TakeLane(const InputShapes& shapes);
  void ReturnLane(Lane* lane);

  void CountRun(int replayed_segments, int captures);
  SessionStats stats() const;

 private:
  absl::Status FindState(const Shapes& shapes);
  // Returns the facts for which the plan was made to fit.
  absl::StatusOr<std::shared_ptr<const Shapes>> HeedMemoryLimit(int64_t limit);
  absl::Status AddLane();
  void CountArenaBytes(const Lane& lane, int sign);

  // In the order in which each needs those before it.
  SessionOptions options_;
  std::vector<std::string> notes_;
  std::unique_ptr<Model> model_;
  std::shared_ptr<Device> device_;
  Allocators allocators_;
  std::unique_ptr<Bindings> bindings_;
  std::unique_ptr<Program> program_;
  std::vector<Carried> state_;
  InputShapes given_shapes_;
  std::optional<size_t> most_arenas_;  // That fit on each GPU, under a memory limit.

  mutable std::mutex mutex_;
  std::vector<std::unique_ptr<Lane>> lanes_;
  std::vector<Lane*> idle_lanes_;
  SessionStats stats_;
};

}  // namespace onnxopt

#endif  // ONNXOPT_RUNTIME_SESSION_ENGINE_H_

// The state behind a session, which its pending runs keep alive.
#ifndef ONNXOPT_RUNTIME_SESSION_ENGINE_H_
#define ONNXOPT_RUNTIME_SESSION_ENGINE_H_

#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "passes/verify/plan_verifier.h"
#include "runtime/execute/lane.h"

namespace onnxopt {

class Engine {
 public:
  absl::Status Load(std::unique_ptr<Model> model, const SessionOptions& options);

  const SessionOptions& options() const { return options_; }
  const std::vector<std::string>& notes() const { return notes_; }
  const std::shared_ptr<Device>& device() const { return device_; }
  const Program& program() const { return *program_; }
  CachingAllocator& allocator(Space space) const { return *allocators_[static_cast<int>(space)]; }

  // From the cache, or bound and verified now.
  absl::StatusOr<std::shared_ptr<const Schedule>> ScheduleFor(const InputShapes& shapes);

  // A lane that is prepared for `schedule`, with its instance. Give it back idle.
  absl::StatusOr<std::pair<Lane*, Instance*>> TakeLane(
      const std::shared_ptr<const Schedule>& schedule);
  void ReturnLane(Lane* lane);

  void CountRun(int replayed_segments);
  SessionStats stats() const;

 private:
  absl::StatusOr<Binding> Bind(const InputShapes& shapes) const;
  bool IsRecorded(const InputShapes& shapes) const;
  void CountArenas(const Lane& lane, int sign);

  // In the order in which each needs those before it.
  SessionOptions options_;
  std::vector<std::string> notes_;
  std::unique_ptr<Model> model_;
  std::shared_ptr<Device> device_;
  Allocators allocators_;
  std::unique_ptr<Binder> binder_;
  std::unique_ptr<PlanVerifier> verifier_;
  std::unique_ptr<Program> program_;

  mutable std::mutex mutex_;
  std::list<std::pair<InputShapes, std::shared_ptr<const Schedule>>> schedules_;  // Newest first.
  std::vector<std::unique_ptr<Lane>> lanes_;
  std::vector<Lane*> idle_lanes_;
  SessionStats stats_;
};

}  // namespace onnxopt

#endif  // ONNXOPT_RUNTIME_SESSION_ENGINE_H_

// Gives each set of input shapes a schedule, on a binding that serves as many others as it can.
#ifndef ONNXOPT_RUNTIME_SESSION_BINDINGS_H_
#define ONNXOPT_RUNTIME_SESSION_BINDINGS_H_

#include <list>
#include <memory>
#include <mutex>

#include "ir/shapes/ranges.h"
#include "passes/verify/plan_verifier.h"
#include "runtime/execute/schedule.h"

namespace onnxopt {

// Every method may be called from many threads.
class Bindings {
 public:
  // The model must outlive it unchanged. Inputs above `limits` are refused.
  static absl::StatusOr<std::unique_ptr<Bindings>> Create(const Model& model, bool planned,
                                                          InputShapes limits,
                                                          const SessionOptions& options);
  Bindings(const Model& model, InputShapes limits, const SessionOptions& options);

  absl::StatusOr<std::shared_ptr<const Schedule>> ScheduleFor(const Program& program,
                                                              const InputShapes& shapes);
  // Null unless `binding` serves these shapes too.
  std::shared_ptr<const Schedule> ScheduleOn(const Program& program, const InputShapes& shapes,
                                             const std::shared_ptr<const Binding>& binding);
  // For when memory runs out. False if it has chosen none.
  bool GiveUpOwnRanges();

  const InputShapes& limits() const { return limits_; }
  int64_t count() const;

 private:
  struct Range {
    SizeRange sizes;
    std::shared_ptr<const Binding> binding;  // Null if it is of no use.
  };

  absl::Status CheckLimits(const InputShapes& shapes) const;
  std::shared_ptr<const Schedule> Find(const InputShapes& shapes);
  std::shared_ptr<const Schedule> Keep(const InputShapes& shapes, Schedule schedule);
  bool Fits(const Program& program, const Sizes& sizes, const Binding& binding) const;
  bool IsRecorded(const InputShapes& shapes) const;
  absl::StatusOr<std::shared_ptr<const Binding>> Verified(absl::StatusOr<Binding> binding) const;
  absl::StatusOr<std::shared_ptr<const Binding>> Bind(const Program& program,
                                                      const InputShapes& shapes,
                                                      const std::shared_ptr<const Sizes>& sizes);
  std::vector<SizeRange> ProposeRanges(const InputShapes& shapes);

  const Model& model_;
  const InputShapes limits_;
  const size_t most_schedules_;
  const bool checks_;
  Sizer sizer_;
  std::unique_ptr<Binder> binder_;  // Null for an unplanned program.
  std::unique_ptr<PlanVerifier> verifier_;
  std::shared_ptr<const Binding> recorded_range_;

  mutable std::mutex mutex_;
  std::list<std::pair<InputShapes, std::shared_ptr<const Schedule>>> schedules_;  // Newest first.
  std::list<Range> ranges_;                                                       // Likewise.
  bool chooses_ranges_;
  int64_t misses_ = 0;
  SizeRange seen_;           // Of each axis its one size, or else its largest.
  int64_t most_needed_ = 0;  // By the arenas for any one set of shapes.
};

}  // namespace onnxopt

#endif  // ONNXOPT_RUNTIME_SESSION_BINDINGS_H_

// Issues a program's steps for one run. It decides nothing: order, streams, waits and addresses are
// the plan's. The private methods are grouped by the file that holds them.
#ifndef ONNXOPT_RUNTIME_EXECUTE_EXECUTOR_H_
#define ONNXOPT_RUNTIME_EXECUTE_EXECUTOR_H_

#include <bitset>
#include <forward_list>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "runtime/execute/lane.h"

namespace onnxopt {

class Observer;

class Executor {
 public:
  Executor(const Program& program, Lane& lane, Instance& instance);
  // Tells an auditing device that the arenas hold nothing yet.
  void Wipe();

  // These come before Issue.
  void SetInput(const Value& input, Datum datum) { lane_.Set(input, {std::move(datum)}); }
  // State, which may grow to `room` bytes where it is.
  void SetState(const Value& input, Tensor tensor, int64_t room);
  // Copies a host input into its pinned staging.
  absl::Status StageInput(const Value& input, const Tensor& tensor);
  // For a rehearsal, which needs only the place of that.
  void LocateInput(const Value& input) { Locate(input); }
  // Replaces an initializer that is an input too, for this run.
  absl::Status Override(const Value& weight, const Tensor& tensor);
  // Has the download that writes `value` write into `destination`.
  void Redirect(const Value& value, Tensor destination);

  // Issues the main graph and joins its streams into stream 0. With a recording, segments are
  // captured on its second run and replayed from then on.
  absl::Status Issue(Recording* recording, Observer* observer);
  // Captures or amends the recording's graphs for this run, if it is time to and that can be done.
  // Says whether they are ready. Issue calls it; another call may spare a later run the time.
  bool Rehearse(Recording& recording);
  // Call it once the run has finished well: later runs then skip what need not run again.
  void KeepResults();
  // Whether KeepResults will hold on to this memory.
  bool Keeps(const CachingAllocator::Lease* lease) const;

  // Input `slot` of `node`, which may be a graph's return node.
  Slot Read(const Node& node, int slot) const;
  // On `stream`, or at once if both are host memory and `stream` is the host's.
  absl::Status CopyBytes(const Slot& from, int64_t from_offset, Slot& to, int64_t to_offset,
                         int64_t bytes, int stream, const Node& node);
  int replayed() const { return replayed_; }
  int captures() const { return captures_; }
  // Those of the WriteRows steps that have been issued: see rows::IsJournal.
  absl::Span<const Slot> journals() const { return journals_; }

 private:
  class Context;

  // A kernel's operands, null where omitted, and then its node's captures.
  struct Arguments {
    absl::InlinedVector<const Datum*, 8> data;
    std::forward_list<Datum> sequences;  // With their items.
  };

  static const Datum& Omitted();
  static absl::Status NoShape(const Value& value);
  // A sequence comes without its items.
  const Datum& Contents(const Value& value, Access access, int gpu = 0) const;
  const Datum& Operand(const Node& node, int slot) const;
  Arguments ArgumentsOf(const Step& step) const;
  std::optional<Place> PlaceOf(const Value& value) const;
  Space SpaceOf(const Value& value) const;
  // The stream on which a control-flow step moves a tensor of `space`.
  static int MoverOf(const Step& step, Space space) {
    return space == Space::kGpu ? step.stream : kHostStream;
  }
  bool IsDone(const Step& step) const;

  // Gives `value` memory, in the arena where the plan has a place for it.
  absl::StatusOr<Slot*> Materialize(const Value& value, DType dtype, absl::Span<const int64_t> dims,
                                    int stream, bool lasting = false);
  // A copy that the plan's reuse of the arena cannot touch.
  absl::StatusOr<Slot> Detach(const Slot& slot, const Step& step);

  absl::Status RunSteps(absl::Span<const Step> steps);
  absl::Status RunStep(const Step& step);
  absl::Status Await(const Step& step);
  absl::Status Leave(const Step& step);
  absl::Status Launch(const Step& step);
  // With the steps that are joined to it.
  absl::Status LaunchJoined(const Step& step);
  absl::Status RunView(const Step& step);
  absl::Status RunShape(const Step& step);

  // copies.cc
  absl::Status RunCopy(const Step& step);
  absl::Status UploadWeight(const Step& step);
  // Which GPU has the tensor, as far as it matters to a copy on `stream`; -1 for the host.
  int GpuOf(const Tensor& tensor, int stream) const;
  // The same as CopyBytes for GPU memory, where `stream` may be of any GPU.
  absl::Status RouteBytes(const Slot& from, int64_t from_offset, Slot& to, int64_t to_offset,
                          int64_t bytes, int stream, const Node& node);
  absl::Status MoveBytes(const Slot& from, int64_t from_offset, Slot& to, int64_t to_offset,
                         int64_t bytes, int stream, const Node& node);

  // run_kernel.cc
  absl::StatusOr<std::vector<Fact>> Infer(const Step& step, const Arguments& arguments) const;
  // Copies the tensors that nothing keeps alive, such as those in an arena, or that are misaligned.
  static absl::Status Own(Datum& datum);
  // As KernelContext::SetOutput.
  absl::Status SetResult(const Step& step, int slot, Datum result);
  absl::StatusOr<bool> TryJoint(const Step& step);
  // Appends what a kernel may derive from a settled step's operands.
  void MarkSizes(const Step& step, Marks& marks) const;
  // Drops the kernel's state if that was made for other operands. Returns what Infer does.
  absl::StatusOr<std::vector<Fact>> BeginKernel(const Step& step, const Arguments& arguments);
  absl::Status SelectGpu(const Step& step);
  absl::Status RunKernel(const Step& step);
  void NoteJournal(const Value* value);

  // audit.cc
  static AuditedRange RangeOf(const Slot& slot, int64_t offset, int64_t bytes);
  void Version(const Value& value, Slot& slot);
  absl::Status AuditKernel(const Step& step);
  absl::Status AuditOverlap(const Node& node, const Value& output) const;

  // control_flow.cc
  absl::Status RunBody(const Step& step, const Block& body);
  absl::Status HandOver(const Step& step, std::vector<Slot> from, absl::Span<Value* const> to);
  std::vector<Slot> ReadRange(const Node& node, int first, int count) const;
  absl::StatusOr<int64_t> ReadScalar(const Node& node, int slot);
  absl::Status SetScalar(const Step& step, const Value& value, DType dtype, int64_t number);
  absl::Status CopySlice(const Step& step, Slot& whole, int64_t axis, int64_t position, Slot& slice,
                         bool into_whole);
  absl::Status Collect(const Step& step, std::vector<std::vector<Slot>>& stacks);
  absl::Status Stack(const Step& step, std::vector<std::vector<Slot>>& stacks);
  absl::Status RunIf(const Step& step);
  absl::Status RunLoop(const Step& step);
  absl::Status RunScan(const Step& step);
  absl::Status RunBatchedScan(const Step& step);
  absl::StatusOr<std::vector<int64_t>> ReadScanLengths(const Node& node, int64_t batch,
                                                       int64_t longest);
  absl::Status LoadSlice(const Step& step, Slot& whole, int64_t axis, int64_t position,
                         const Value& input);
  absl::Status StackSamples(const Step& step, const Value& result, const Tensor& slice,
                            Dims leading, absl::Span<const int64_t> lengths,
                            std::vector<Slot>& stack);

  // sequences.cc
  absl::Status RunItemAccess(const Step& step);

  // replay.cc
  absl::Status Fork(int from, absl::Span<const int> streams);
  absl::Status Join(absl::Span<const int> streams, int into);
  absl::Status IssueDirectly(absl::Span<const Step> steps);
  absl::Status ForkMain();
  absl::Status JoinMain(int gpu);
  absl::Status JoinMain();
  absl::Status IssueSteps(Recording* recording);
  absl::Status Launch(const Replay& replay);

  // rehearse.cc
  // The slot of a value as it will be, where the schedule and the inputs settle that.
  const Slot& Locate(const Value& value);
  void LocateOperands(const Step& step);
  int64_t RowsOf(const Step& step) const;
  int64_t MarkPart(const Step& step, Marks& marks) const;  // Returns Replay::Part::rows.
  absl::Status Hoist();
  absl::Status CaptureSteps(absl::Span<const Step> steps, Replay& replay);
  Replay Capture(const Segment& segment);
  bool Amend(Replay& replay);

  const Program& program_;
  Lane& lane_;
  Instance& instance_;
  const std::shared_ptr<const Schedule> schedule_;
  Device* auditor_ = nullptr;
  Observer* observer_ = nullptr;

  absl::flat_hash_map<std::pair<const Value*, int>, Datum> overrides_;  // By arena.
  absl::flat_hash_map<const Value*, Tensor> redirects_;
  absl::flat_hash_map<const Value*, uint32_t> writes_;  // Only when auditing.
  std::array<SavedSlots, 2> to_keep_;                   // By Lifetime.
  std::vector<const void*> state_;                      // Its addresses.
  std::vector<Slot> journals_;
  Marks marks_;  // Scratch.

  std::bitset<kMaxGpus> forked_;
  bool is_rehearsing_ = false;
  int replayed_ = 0;  // Segments.
  int captures_ = 0;
};

}  // namespace onnxopt

#endif  // ONNXOPT_RUNTIME_EXECUTE_EXECUTOR_H_

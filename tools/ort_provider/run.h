// One of ONNX Runtime's runs, as its calling thread sees it.
//
// ONNX Runtime uploads the inputs, calls each partition and downloads the outputs, in separate
// calls that name no run. They find this one through their thread, and so share one stream. Where
// nothing else runs between them, they queue their work without waiting, and the host waits once.
#ifndef ONNXOPT_TOOLS_ORT_PROVIDER_RUN_H_
#define ONNXOPT_TOOLS_ORT_PROVIDER_RUN_H_

#include <memory>

#include "onnxopt/session.h"
#include "tools/ort_provider/memory.h"

namespace onnxopt::ort {

class Run {
 public:
  // `is_alone`: one partition is the whole model.
  static absl::Status Begin(const std::shared_ptr<Memory>& memory, bool is_alone);
  // Waits for what is left, and reports its failure.
  static absl::Status End(const Memory& memory);
  // Null on a thread of ONNX Runtime's own, and outside a run.
  static Run* Current(const Memory& memory);
  static Memory* CurrentMemory();

  ~Run();

  uint64_t id() const { return id_; }
  Channel& channel() const { return *channel_; }
  bool is_alone() const { return is_alone_; }
  void WaitAtEnd(std::unique_ptr<PendingRun> work) { pending_ = std::move(work); }

 private:
  uint64_t id_ = 0;
  bool is_alone_ = false;
  Memory* memory_ = nullptr;  // The channel keeps it alive.
  std::shared_ptr<Channel> channel_;
  std::unique_ptr<PendingRun> pending_;

  friend absl::StatusOr<std::shared_ptr<Channel>> ChannelFor(Memory& memory);
};

// That of this thread's run, or else one that is free.
absl::StatusOr<std::shared_ptr<Channel>> ChannelFor(Memory& memory);

}  // namespace onnxopt::ort

#endif  // ONNXOPT_TOOLS_ORT_PROVIDER_RUN_H_

// What a lane remembers from run to run, for the schedules of one binding and variant.
#ifndef ONNXOPT_RUNTIME_EXECUTE_INSTANCE_H_
#define ONNXOPT_RUNTIME_EXECUTE_INSTANCE_H_

#include <list>
#include <memory>
#include <utility>
#include <vector>

#include "runtime/device/caching_allocator.h"
#include "runtime/execute/item_list.h"
#include "runtime/execute/schedule.h"

namespace onnxopt {

// A value in a run.
struct Slot {
  Datum datum;
  CachingAllocator::Lease* lease = nullptr;  // Set when this run may release the tensor's memory.
  const Value* value = nullptr;              // These two serve audits: see AuditedRange.
  uint64_t version = 0;
  ItemList items = {};  // Those of a sequence, which Lane::Set moves here from `datum`.
  int64_t room = 0;     // Of state: the bytes to which it may grow where it is.

  // The value as a kernel or a caller sees it. Takes time in proportion to a sequence's length.
  Datum Whole() const {
    Datum whole = datum;
    items.AppendTo(whole.items);
    return whole;
  }
};

using SavedSlots = std::vector<std::pair<const Value*, Slot>>;

// The sizes and addresses that something was made for.
using Marks = std::vector<int64_t>;

struct StepState {
  Marks marks;
  uint64_t schedule = 0;  // The number of the last for which `marks` were compared.
  std::unique_ptr<KernelState> kernel;
};

// A segment as a captured graph.
struct Replay {
  // A step, or the steps of a JointKernel.
  struct Part {
    const Step* step = nullptr;
    int first = 0;  // Its launches and copies in the graph. Negative if they cannot be amended.
    int end = 0;
    Marks marks = {};
    int64_t rows = 0;  // If it works by rows: how many it is set for. It serves fewer too.
  };

  std::shared_ptr<void> graph;  // Null when capture failed.
  std::vector<Part> parts;
  std::vector<const Value*> results;  // What it writes that later steps, or a failure, may need.
  std::vector<int> events;            // Those of its steps that later steps wait for.
  std::vector<int> waits;  // With several GPUs: those of earlier steps that it waits for.
  int gpu = 0;
};

// The replays for one set of addresses of the caller's memory.
struct Recording {
  std::vector<const void*> addresses;
  std::vector<Segment> segments = {};
  std::vector<Replay> replays = {};  // By segment.
  // What they are set for, or without them, what last ran step by step.
  uint64_t epoch = 0;
  std::vector<const void*> state = {};

  int runs_to_capture = 1;
  int patience = 1;  // What that becomes when an amendment fails. It doubles each time.
};

struct Instance {
  // Returns what had been kept for the last schedule.
  std::optional<SavedSlots> TurnTo(std::shared_ptr<const Schedule> next) {
    if (next == schedule) return std::nullopt;
    schedule = std::move(next);
    ++epoch;
    return std::exchange(kept, std::nullopt);
  }
  bool Serves(const Schedule* other) const {
    if (schedule == nullptr || other == nullptr) return schedule.get() == other;
    return schedule->binding == other->binding && schedule->variant == other->variant;
  }

  std::shared_ptr<const Schedule> schedule;  // Null where nothing is known before the run.
  std::vector<StepState> steps;
  uint64_t epoch = 1;
  std::optional<SavedSlots> kept = {};   // Results of Lifetime::kBinding.
  std::list<Recording> recordings = {};  // The most recently used first.
};

}  // namespace onnxopt

#endif  // ONNXOPT_RUNTIME_EXECUTE_INSTANCE_H_

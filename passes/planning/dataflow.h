// One graph reduced to what the order of its nodes decides: dependences and live bytes.
#ifndef ONNXOPT_PASSES_PLANNING_DATAFLOW_H_
#define ONNXOPT_PASSES_PLANNING_DATAFLOW_H_

#include <algorithm>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "onnxopt/graph.h"

namespace onnxopt {

// Memory on the side that counts: the GPU if the model uses it, else the host.
struct Footprint {
  double known = 0;      // What the report's lower bound counts: unknown sizes are nothing.
  double estimated = 0;  // With a guess for each unknown size.

  Footprint operator+(Footprint other) const {
    return {known + other.known, estimated + other.estimated};
  }
  Footprint operator-(Footprint other) const {
    return {known - other.known, estimated - other.estimated};
  }
  bool operator==(const Footprint& other) const = default;
  bool FitsIn(Footprint other) const {
    return known <= other.known && estimated <= other.estimated;
  }
  static Footprint Max(Footprint a, Footprint b) {
    return {std::max(a.known, b.known), std::max(a.estimated, b.estimated)};
  }
};

struct Dataflow {
  using Indices = absl::InlinedVector<int, 4>;
  using Order = std::vector<int>;  // Of tasks.

  // The bytes of a value and its views.
  struct Block {
    Footprint bytes;
    int readers = 0;
    bool returned = false;
  };

  enum class Role : uint8_t {
    kIssued,    // Takes next to none of the host's time: GPU work, a view, shape arithmetic.
    kHost,      // Keeps the host busy.
    kBlocking,  // Makes the host wait for the GPU.
  };

  struct Task {
    Node* node = nullptr;
    Role role = Role::kIssued;
    Indices before;  // Tasks, each once, in the order of the slots that name them.
    Indices after;
    Indices reads;         // Blocks, each once.
    Indices writes;        // Blocks.
    Indices overwritable;  // Those of `reads` that the first of `writes` could take over.
    Footprint inner;       // The peak of its graphs.
  };

  std::vector<Task> tasks;
  std::vector<Block> blocks;

  // The most bytes that are live at once when the tasks run one by one in `order`.
  Footprint Peak(const Order& order) const;

  // Each of these gives another order that respects the dependences.

  // Each upload directly before its first reader, and each download directly after its writer. The
  // result does not depend on where the copies stood.
  Order WithTightCopies(const Order& order) const;
  // The uploads of the graph's inputs first.
  Order WithEarlyUploads(const Order& order) const;
  // A task that frees at least what it takes runs as soon as it can.
  Order FreeingFirst(const Order& order) const;
  // Each task as late as it is needed, and the hungriest operand first.
  Order DepthFirst(const Order& order) const;
  // All GPU work that is ready is issued before the host works, and that before the host blocks.
  Order Overlapping(const Order& order) const;
  // The work of each GPU before the next one's, as far as can be, so that it is captured in one
  // piece. With `sends_last`, its copies to other GPUs end it.
  Order ByGpu(const Order& order, bool sends_last) const;
};

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_PLANNING_DATAFLOW_H_

// A run of each graph of a plan, played through without data or sizes.
#ifndef ONNXOPT_PASSES_VERIFY_TRACE_H_
#define ONNXOPT_PASSES_VERIFY_TRACE_H_

#include <string>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "onnxopt/graph.h"
#include "onnxopt/shapes.h"

namespace onnxopt {

// One run of a graph, or two in a row of a loop's body. A nested graph is one step of the trace of
// the graph around it, and has a trace of its own.
struct Trace {
  struct Step {
    const Node* node = nullptr;  // Null where the main graph begins or ends.
    int queue = 0;               // Zero is the host, and the GPU's streams follow.
    int iteration = 0;
  };

  // The last use that one queue makes of some bytes.
  struct Touch {
    int step = 0;
    int queue = 0;  // The step's, or the host's for a read that is done when the step is issued.
    const Value* value = nullptr;
    bool writes = false;
  };

  // A value that has bytes of its own, with the uses of its aliases.
  struct Tenant {
    const Value* value = nullptr;
    int first_write = 0;  // The step at whose start it may be written.
    absl::InlinedVector<Touch, 2> touches;
    // The node in whose graphs it stands, if not in this one. Such tenants are listed together.
    const Node* holder = nullptr;
  };

  // Whether the use is over when the step `later` starts.
  bool IsOver(const Touch& touch, int later) const {
    return finished[static_cast<size_t>(later) * queues + touch.queue] >= touch.step;
  }
  // How to make it so, as the end of a message.
  std::string MissingWait(const Touch& touch, int later) const;
  std::string Describe(int step) const;

  int queues = 1;
  std::vector<Step> steps;
  std::vector<int> finished;    // By step and queue: the last step that is over when it starts.
  std::vector<Tenant> tenants;  // In order of writing.
};

struct Traces {
  // Fails on a read that may come before its value's write, or after its bytes have been written
  // in place. `model` must have passed CheckResidency.
  static absl::StatusOr<Traces> Play(const Model& model, const Shapes& symbolic);

  std::vector<Trace> graphs;
  std::vector<const Value*> owners;  // By value: the one whose bytes it has.
};

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_VERIFY_TRACE_H_

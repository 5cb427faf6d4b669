// Which buffers of a planned model may share bytes. None of it depends on sizes.
#ifndef ONNXOPT_PASSES_PLANNING_LIFETIMES_H_
#define ONNXOPT_PASSES_PLANNING_LIFETIMES_H_

#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "onnxopt/graph.h"

namespace onnxopt {

// A value and its aliases, or all that the graphs of one If, Loop or Scan keep in one arena.
struct Lifetime {
  int value = -1;  // The id of the value that is written first; -1 for graphs.
  // The graphs' scopes. They never run at once, so they share the bytes.
  absl::InlinedVector<int, 2> scopes;
  // The first and last node that need the bytes, in issue order.
  int first = 0;
  int last = 0;
  // It conflicts with every later lifetime of its pool whose index is below this.
  int upper = 0;
  int pool = 0;
};

// The packing problem of one graph in one arena. Pools are packed apart and then stacked.
struct Conflicts {
  std::vector<Lifetime> lifetimes;          // In order of writing.
  std::vector<std::pair<int, int>> others;  // Conflicts that Lifetime::upper does not state.
  int pools = 1;
};

struct Lifetimes {
  struct Place {
    const Value* value = nullptr;
    const Value* root = nullptr;  // Whose bytes it has: itself, unless it is an alias.
    int arena = 0;                // See ArenaOf.
    bool has_no_bytes = false;    // The output of a HostWait.
  };

  struct Scope {
    int positions = 0;  // Above every Lifetime::last.
    std::vector<Conflicts> arenas;
  };

  // `model` must be scheduled and have its aliases.
  static absl::StatusOr<Lifetimes> Of(const Model& model);

  std::vector<Place> places;  // Of every value, each alias after its root.
  std::vector<Scope> scopes;  // Of every graph, each after those in it. The main graph is last.
};

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_PLANNING_LIFETIMES_H_

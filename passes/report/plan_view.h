// What every report needs to know of a plan, gathered once.
#ifndef ONNXOPT_PASSES_REPORT_PLAN_VIEW_H_
#define ONNXOPT_PASSES_REPORT_PLAN_VIEW_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "onnxopt/pass.h"
#include "onnxopt/target.h"
#include "passes/placement/cost_model.h"
#include "passes/placement/streaming.h"
#include "passes/planning/binding.h"
#include "passes/planning/footprint.h"
#include "passes/report/predictions.h"

namespace onnxopt {

// Why a node is where it is.
enum class Standing : uint8_t {
  kUnassigned,
  kGpu,
  kAdded,  // A copy, a HostWait or a Relayout.
  kControl,
  kShapeArithmetic,
  kFallback,   // On the CPU because no target can run it.
  kRequested,  // On the CPU because of a flag.
  kFollower,   // On the CPU because that is cheaper, or because its neighbours are.
};
Standing StandingOf(const Node& node);

struct CopyView {
  enum class Kind : uint8_t { kInner, kInput, kOutput, kWeight, kPeer };

  const Node* node = nullptr;
  Kind kind = Kind::kInner;
  std::optional<int64_t> bytes;
  int loop_depth = 0;
  // The node that writes the value, and the first that reads the copy. A nested graph's inputs and
  // outputs count as its node's, and the model's own are null.
  Node* writer = nullptr;
  Node* reader = nullptr;
  std::optional<int> reader_slot;  // Empty when the reader's graph returns the copy.

  // The end on the host, which is why the value crosses; failing that, the other end.
  Node* cause() const;
};

// The copies of one kind, or of one cause.
struct CopyTotal {
  int count = 0;
  int in_loops = 0;
  int loop_depth = 0;
  int unsized = 0;
  int64_t bytes = 0;  // Of those with a size.

  void Add(const CopyView& copy);
  std::string ToString() const;  // "8 KiB, 2 in loops"
};

// What one GPU does.
struct StageView {
  int nodes = 0;
  double us = 0;       // In one run.
  CopyTotal received;  // From other GPUs.
};

struct PlanView {
  static absl::StatusOr<PlanView> Of(const Model& model, PassContext& context);

  bool is_for(TargetRuntime runtime) const {
    return primary != nullptr && primary->table().runtime == runtime;
  }
  const Costs& figures() const {
    return primary != nullptr ? primary->table().costs : kDefaultCosts;
  }
  CostModel costs() const { return {figures(), at_limits ? *at_limits : *shapes}; }
  // The estimate for one execution; empty for a node with no work of its own or no target yet.
  std::optional<double> TimeOf(const Node& node) const;
  CopyTotal Total(CopyView::Kind kind) const;
  // The most that one State holds for it.
  std::optional<int64_t> BytesOf(const StatePair& pair) const;
  std::vector<StageView> Stages() const;
  int Count(Standing standing) const;
  // The values in `space` to which the binding gives no size.
  int CountUnsized(Space space) const;

  const Model* model = nullptr;
  std::shared_ptr<const Target> primary;  // Null without a GPU target, or when it cannot be found.
  std::optional<Placement> placement;     // Empty for a plan that other options made.
  std::shared_ptr<const Shapes> shapes;   // At the plan's sizes.
  std::shared_ptr<const Shapes> at_limits;  // For costs, if it has limits that can all be met.
  std::vector<const Node*> nodes;           // In issue order: a node, then its graphs.
  std::shared_ptr<const Predictions> predictions;  // Under ONNX Runtime's targets.
  std::vector<CopyView> copies;
  std::optional<Binding> binding;  // From Stage::kPlanned on.
  // Likewise, for each GPU, under a memory limit, if all has a bound.
  std::vector<GpuFootprint> footprints;
  Streaming streaming;
};

// "host", "pinned", "gpu", "gpu:1"
std::string ArenaName(int arena);
int LoopDepth(const Graph& graph);
// "1 node", "2 nodes"
std::string Counted(int64_t count, std::string_view one, std::string_view many = "");

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_REPORT_PLAN_VIEW_H_

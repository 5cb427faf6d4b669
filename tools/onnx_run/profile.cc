#include "tools/onnx_run/profile.h"

#include <algorithm>
#include <map>

#include "absl/strings/str_format.h"
#include "ir/support/text.h"
#include "onnxopt/cost.h"
#include "onnxopt/op.h"
#include "onnxopt/status.h"
#include "onnxopt/target.h"
#include "passes/placement/cost_model.h"
#include "tools/onnx_run/data.h"

namespace onnxopt {
namespace {

constexpr int kRuns = 5;

struct Timing {
  const Node* node = nullptr;
  std::string kernel;
  int executions = 0;
  double us = 0;
  double floor_us = 0;
};

// For each node, the least over several runs of the time of all its executions.
absl::StatusOr<std::vector<Timing>> TimeNodes(Session& session, const Inputs& inputs) {
  std::map<int, Timing> least;
  for (int run = 0; run < kRuns; ++run) {
    std::vector<TraceEvent> events;
    RETURN_IF_ERROR(RunOnHostData(session, inputs, {.trace = &events}).status());
    std::map<int, Timing> sums;
    for (const TraceEvent& event : events) {
      if (HasTrait(*event.node, kView | kNoWork)) continue;
      Timing& sum = sums[event.node->id()];
      sum = {event.node, event.kernel, sum.executions + 1, sum.us + event.duration_us};
    }
    for (auto& [id, sum] : sums) {
      if (!least.contains(id) || sum.us < least[id].us) least[id] = std::move(sum);
    }
  }
  std::vector<Timing> timings;
  timings.reserve(least.size());
  for (auto& [id, timing] : least) timings.push_back(std::move(timing));
  return timings;
}

}  // namespace

absl::StatusOr<std::string> Profile(Session& session, const SessionOptions& options,
                                    const Inputs& inputs, int count) {
  const Model& model = session.model();
  InputShapes sizes;
  for (const auto& [name, datum] : inputs) {
    if (datum.is_tensor()) sizes[name] = datum.tensor.dims();
  }
  ASSIGN_OR_RETURN(const Shapes shapes, InferShapes(model, sizes));
  Costs costs;
  if (!model.plan.targets.empty()) {
    const std::vector<std::string>& named = options.lowering.targets;
    const auto target = Target::Load(named.empty() ? model.plan.targets[0] : named[0]);
    if (target.ok()) costs = (*target)->table().costs;
  }
  const CostModel rates(costs, shapes);

  ASSIGN_OR_RETURN(std::vector<Timing> timings, TimeNodes(session, inputs));
  double total = 0;
  double floor = 0;
  for (Timing& timing : timings) {
    total += timing.us;
    floor += timing.floor_us = timing.executions * rates.Floor(*timing.node);
  }
  std::ranges::stable_sort(timings, {}, [](const Timing& it) { return it.floor_us - it.us; });
  std::string text = absl::StrFormat(
      "%d nodes take %.0f us one by one, and their floors add up to %.0f us\n%9s %9s  node\n",
      timings.size(), total, floor, "us", "floor");
  for (const Timing& timing : absl::MakeSpan(timings).subspan(0, count)) {
    const Node& node = *timing.node;
    absl::StrAppendFormat(&text, "%9.1f %9.1f  %s", timing.us, timing.floor_us, node.Describe());
    if (node.output() != nullptr) absl::StrAppend(&text, " -> ", shapes[*node.output()].ToString());
    const bool fell_back = node.plan.side == Side::kHost && !node.plan.reason.empty();
    const std::string how = fell_back ? "on the CPU: " + node.plan.reason : timing.kernel;
    absl::StrAppend(&text, how.empty() ? "" : "\n" + std::string(23, ' '), Printable(how), "\n");
  }
  return text;
}

}  // namespace onnxopt

#include "passes/planning/timeline.h"

#include <algorithm>

namespace onnxopt {

Timeline Timeline::Of(const Graph& graph, std::vector<int>& positions) {
  auto lane_of = [](const Node& node) { return LaneOf(node.plan.stream.value_or(kHostStream)); };
  int lanes = 1;
  for (const Node& node : graph.nodes()) lanes = std::max(lanes, lane_of(node) + 1);
  Timeline timeline(lanes);
  for (const Node& node : graph.nodes()) {
    Clock start = timeline.Next(lane_of(node));
    for (const Node* awaited : node.plan.waits) {
      if (&awaited->graph() == &graph) timeline.Join(start, positions[awaited->id()]);
    }
    positions[node.id()] = timeline.Append(lane_of(node), start);
  }
  return timeline;
}

Timeline::Clock Timeline::Next(int in_lane) const {
  Clock clock(lanes(), 0);
  Join(clock, last_[kHostLane]);
  Join(clock, last_[in_lane]);
  return clock;
}

void Timeline::Join(Clock& clock, int position) const {
  if (Covers(clock, position)) return;
  const absl::Span<const int> start = Start(position);
  for (int i = 0; i < lanes(); ++i) clock[i] = std::max(clock[i], start[i]);
  clock[lane(position)] = position;
}

int Timeline::Append(int in_lane, const Clock& start) {
  last_[in_lane] = static_cast<int>(lane_at_.size());
  lane_at_.push_back(in_lane);
  starts_.insert(starts_.end(), start.begin(), start.end());
  return last_[in_lane];
}

}  // namespace onnxopt

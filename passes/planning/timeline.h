// Which nodes of one graph finish before which others start.
#ifndef ONNXOPT_PASSES_PLANNING_TIMELINE_H_
#define ONNXOPT_PASSES_PLANNING_TIMELINE_H_

#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/types/span.h"
#include "onnxopt/graph.h"

namespace onnxopt {

// The host and each GPU stream are lanes, and nodes have positions from one, in issue order. A lane
// runs its nodes in order, so all that has finished at some moment is given by one position a lane:
// a vector clock (Fidge, 1988; Mattern, 1989). Position zero is the start of the graph.
class Timeline {
 public:
  using Clock = absl::InlinedVector<int, 6>;

  static constexpr int kHostLane = 0;
  static int LaneOf(int stream) { return stream - kHostStream; }
  static int StreamOf(int lane) { return lane + kHostStream; }

  explicit Timeline(int lanes) : lane_at_(1, kHostLane), starts_(lanes, 0), last_(lanes, 0) {}
  // Of a scheduled graph. Fills in `positions`, by Node::id(), for the graph's own nodes.
  static Timeline Of(const Graph& graph, std::vector<int>& positions);

  int lanes() const { return static_cast<int>(last_.size()); }
  int lane(int position) const { return lane_at_[position]; }
  int last(int in_lane) const { return last_[in_lane]; }

  // What has finished when the node at `position` starts.
  absl::Span<const int> Start(int position) const {
    return absl::MakeConstSpan(starts_).subspan(position * last_.size(), last_.size());
  }
  // What has finished when one more node on `in_lane` starts, if it waits for nothing.
  Clock Next(int in_lane) const;
  // Adds the node at `position` to `clock`, with all that it followed.
  void Join(Clock& clock, int position) const;
  bool Covers(absl::Span<const int> clock, int position) const {
    return clock[lane(position)] >= position;
  }

  // Adds a node that starts at `start`, and returns its position.
  int Append(int in_lane, const Clock& start);

 private:
  std::vector<int> lane_at_;
  std::vector<int> starts_;
  std::vector<int> last_;
};

// Whether everything in `earlier` is in `later` too.
inline bool Includes(absl::Span<const int> later, absl::Span<const int> earlier) {
  for (size_t lane = 0; lane < later.size(); ++lane) {
    if (later[lane] < earlier[lane]) return false;
  }
  return true;
}

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_PLANNING_TIMELINE_H_

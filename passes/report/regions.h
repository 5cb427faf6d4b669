// A plan collapsed for drawing: into device regions, and into spans of time.
#ifndef ONNXOPT_PASSES_REPORT_REGIONS_H_
#define ONNXOPT_PASSES_REPORT_REGIONS_H_

#include <optional>
#include <utility>
#include <vector>

#include "passes/report/plan_view.h"

namespace onnxopt {

// By Node::id(). Even regions are on the host and odd ones on the GPU. A node is in the lowest
// region of its side that is not below any of its operands' regions, so data only flows upward.
// Copies, waits and shape arithmetic are in none.
std::vector<std::optional<int>> FindRegions(const PlanView& view);

// Positions in PlanView::nodes.
class IssueOrder {
 public:
  explicit IssueOrder(const PlanView& view);

  // From the value's writer to its last reader. A read in a nested graph lasts as long as that
  // does.
  std::pair<int, int> LiveRange(const Value& value) const;

 private:
  int Number(const Graph& graph, int next);

  // By Node::id(): the node's position, and that of the last node in its graphs.
  std::vector<std::pair<int, int>> spans_;
};

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_REPORT_REGIONS_H_

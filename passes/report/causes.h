// The root causes of a plan's CPU nodes and inner copies.
#ifndef ONNXOPT_PASSES_REPORT_CAUSES_H_
#define ONNXOPT_PASSES_REPORT_CAUSES_H_

#include <string>
#include <vector>

#include "passes/report/plan_view.h"

namespace onnxopt {

// Its text is safe for a terminal.
struct Cause {
  std::string text;
  std::string remedy;
  std::vector<const Node*> nodes;      // Those that it applies to, in issue order.
  std::vector<const Node*> followers;  // Those that are on the CPU only because they are.
  CopyTotal copies;
  double estimated_us = 0;  // Of the host's work and the copies, over one run.
};

// Costliest first.
std::vector<Cause> FindCauses(const PlanView& view);

// What keeps the plan from being replayed as one GPU graph, one line for each kind of thing.
std::vector<std::string> FindCaptureBlockers(const PlanView& view);

// "a, b, c and 4 more"
std::string ListNames(const std::vector<const Node*>& nodes);

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_REPORT_CAUSES_H_

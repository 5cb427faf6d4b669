// Times for nodes and copies, from a target's figures and the work that a node has to do.
#ifndef ONNXOPT_PASSES_PLACEMENT_COST_MODEL_H_
#define ONNXOPT_PASSES_PLACEMENT_COST_MODEL_H_

#include <optional>
#include <string>
#include <vector>

#include "onnxopt/graph.h"
#include "onnxopt/shapes.h"
#include "passes/targets/target_table.h"

namespace onnxopt {

// Each time is in microseconds, for one execution.
class CostModel {
 public:
  // `shapes` holds the facts at the user's sizes. Both must outlive the model.
  CostModel(const Costs& costs, const Shapes& shapes) : costs_(costs), shapes_(shapes) {}

  double OnHost(const Node& node) const;
  double OnGpu(const Node& node, const DeviceCosts& gpu) const;
  // What the bytes or the arithmetic of a placed node take, with no launch.
  double Floor(const Node& node) const;
  double Floor(const Value& copied) const;
  double Copy(const Value& value) const { return costs_.copy_us + Floor(value); }

  // How often each graph of `node` runs when the node runs once.
  double BodyRuns(const Node& node) const;
  // How often `graph` runs in one run of the model.
  double Runs(const Graph& graph) const;

  // The defaults that stand in for what is not known of `model`, one sentence each.
  std::vector<std::string> Assumptions(const Model& model) const;

 private:
  std::optional<double> TripCount(const Node& node) const;

  const Costs& costs_;
  const Shapes& shapes_;
};

// Whether the node will probably be part of the kernel that computes one of its operands.
bool MayJoinKernel(const Node& node, const Shapes& shapes);

// Whether this project's runtime, given `node` on the host, runs it only when input shapes change.
bool RunsOnceABinding(const Node& node, const Shapes& symbolic);

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_PLACEMENT_COST_MODEL_H_

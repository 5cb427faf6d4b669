// A model's placement as a cut problem, and a solution of it as a plan.
//
// Each node is a vertex, and so is each tie of an If, Loop or Scan. Each value is a net from the
// vertex that writes it to those that read it, where a host slot reads at the host's terminal. Both
// placements solve such a problem. Under min-cost its costs are times. Under gpu-first they are
// rules, with times to settle only what the rules leave open.
#ifndef ONNXOPT_PASSES_PLACEMENT_PLACER_H_
#define ONNXOPT_PASSES_PLACEMENT_PLACER_H_

#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "onnxopt/pass.h"
#include "passes/placement/cost_model.h"
#include "passes/placement/min_cut.h"
#include "passes/placement/shape_arithmetic.h"
#include "passes/targets/target_set.h"

namespace onnxopt {

class Placer {
 public:
  struct Solution {
    std::vector<Side> sides;  // By vertex.
    std::vector<Node*> evicted;
    double estimated_us = 0;
    std::vector<double> room = {};  // As for SplitIntoStages.
  };

  // `model` must be normalised, and keep its nodes and values for as long as the placer lives.
  // Fails on a pin to a GPU that has no kernel for the node.
  static absl::StatusOr<std::unique_ptr<Placer>> Create(Model& model, PassContext& context,
                                                        const TargetSet& targets);

  // The best placement that keeps `evicted` off the GPU.
  Solution Solve(std::vector<Node*> evicted = {}) const;
  // The GPU nodes of `solution` that would be quicker on the host if all weights were streamed.
  std::vector<Node*> SlowerIfStreamed(const Solution& solution) const;
  // Writes the placement into the model, which reaches Stage::kAssigned. With several GPUs,
  // returns what SplitIntoStages does.
  std::vector<double> Apply(const Solution& solution) const;

  // The GPU nodes of `solution` that may be evicted, in order.
  std::vector<Node*> Evictable(const Solution& solution) const;
  // How much longer the node takes on the host, over a whole run and without copies.
  double LossUs(const Node& node) const;

 private:
  static constexpr int kHostVertex = 0;
  static constexpr int kGpuVertex = 1;
  static constexpr int kNoVertex = -1;  // Of a slot that reads no bytes.
  using Slots = absl::InlinedVector<int, 4>;

  Placer(Model& model, const TargetSet& targets, const Options& options,
         std::shared_ptr<const Shapes> symbolic, std::shared_ptr<const Shapes> bound);

  absl::Status Choose(const Graph& graph, const Node* opaque_parent);
  int AddVertex(const CutProblem::Vertex& vertex);
  void AddInterface(PassContext& context);
  void AddGraph(const Graph& graph, double runs);
  void AddNode(const Node& node, double runs);
  void AddControlFlow(Node& node);
  void AddNets(const Graph& graph, double runs);
  void AddGpuFirstRules();
  bool HandsOn(const Node& node) const;
  bool IsSettled(const Node& node) const;

  CutCost SplitCost(const std::vector<Side>& sides) const;
  bool ApplyToGraph(const Graph& graph, const Solution& solution) const;
  std::string ReasonFor(const Node& node) const;

  Model& model_;
  const TargetSet& targets_;
  const Options& options_;
  std::shared_ptr<const Shapes> symbolic_;
  std::shared_ptr<const Shapes> bound_;
  CostModel costs_;

  // By Node::id().
  std::vector<NodeChoice> choices_;
  std::vector<Role> roles_;
  std::vector<int> node_vertices_;  // kNoVertex for control flow.
  std::vector<Slots> slot_vertices_;
  // By Value::id().
  std::vector<int> writers_;

  CutProblem times_;                     // The objective, in picoseconds.
  CutProblem problem_;                   // The same vertices, with the rules added.
  std::vector<CutProblem::Net> packed_;  // Values that should not be copied.
  std::vector<int> all_work_;            // The nodes' vertices.
  std::vector<int> work_of_each_run_;    // Those that the host would have to run every time.
  bool has_control_flow_ = false;
  bool has_state_on_gpu_ = false;
};

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_PLACEMENT_PLACER_H_

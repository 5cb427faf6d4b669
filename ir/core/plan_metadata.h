// The plan as `onnxopt.*` metadata. docs/formats.md lists the keys.
#ifndef ONNXOPT_IR_CORE_PLAN_METADATA_H_
#define ONNXOPT_IR_CORE_PLAN_METADATA_H_

#include <string>
#include <string_view>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "onnxopt/graph.h"

namespace onnxopt {

using MetadataSink = absl::FunctionRef<void(std::string_view key, std::string_view value)>;

// The words that the metadata and the printer use.
std::string_view PlanWord(Stage stage);
std::string_view PlanWord(Side side);
std::string_view PlanWord(Access access);
std::string_view PlanWord(Layout layout);
std::string_view PlanWord(StatePair::Kind kind);
std::string PlanWords(const Dims& sizes);  // "1x?x8"

// What goes without saying. These rest on no table of operators, which could change under a file.
Side DefaultSide(std::string_view target);
Side DefaultOutputSide(const Node& node);
int DefaultGpu(const Value& value, int of_writer);
Access DefaultAccess(const Node& node, int slot);

// Whether the model is lowered, or has a node that is placed.
bool HasPlan(const Model& model);
// Fails on a GPU that the plan does not have, so that its numbers may index tables.
absl::Status CheckGpuNumbers(const Model& model);
// 2 where a reader of format 1 would misread the plan: for offsets that serve a range, the views
// and aliases of state, the arenas of several GPUs, and the uploads of streamed weights.
int FormatOf(const Model& model);
// Whether that format has `key`. Any other is ordinary metadata.
bool IsPlanKey(std::string_view key, int format);

void EncodePlan(const ModelPlan& plan, int format, MetadataSink sink);

class GraphPlanEncoder {
 public:
  explicit GraphPlanEncoder(const Graph& graph) : graph_(graph) {}

  // The plan of a node of the graph, and of its outputs.
  absl::Status Encode(const Node& node, MetadataSink sink);
  // That of the graph's inputs, weights and return node.
  absl::Status EncodeGraph(MetadataSink sink);

 private:
  absl::Status EncodeNode(const Node& node, std::string_view prefix, MetadataSink sink);
  // By name, or by position where the name would not tell. Empty for a node of another graph.
  std::string Reference(const Node* node);

  const Graph& graph_;
  absl::flat_hash_map<const Node*, int> positions_;
  absl::flat_hash_map<std::string_view, int> name_counts_;
};

// Moves the plan out of the metadata of a model that has `onnxopt.format`.
absl::Status DecodePlan(Model& model);

}  // namespace onnxopt

#endif  // ONNXOPT_IR_CORE_PLAN_METADATA_H_

// From ONNX Runtime's view of a graph to our IR.
#ifndef ONNXOPT_TOOLS_ORT_PROVIDER_IMPORT_H_
#define ONNXOPT_TOOLS_ORT_PROVIDER_IMPORT_H_

#include <map>
#include <memory>
#include <vector>

#include "onnxopt/graph.h"
#include "tools/ort_provider/ort.h"

namespace onnxopt::ort {

// ONNX Runtime has a nested graph partitioned before it offers the node that holds it. These are
// the partitions, by the operator of their fused nodes. An import puts their own nodes back.
using NestedPartitions = std::map<std::string, std::unique_ptr<Model>>;

// A graph to look at: large weights have no data.
struct Outline {
  std::unique_ptr<Model> model;
  std::vector<Ort::ConstNode> nodes;  // One for each of the main graph's, in their order.
  // Those that could not be read whole.
  std::map<const Node*, absl::Status> unread;
};
absl::StatusOr<Outline> ImportOutline(Ort::ConstGraph graph, const NestedPartitions& nested);

// The nodes that `fused` stands for, with its inputs and outputs in its order. The model refers to
// no memory of ONNX Runtime's.
absl::StatusOr<std::unique_ptr<Model>> ImportPartition(Ort::ConstGraph graph, Ort::ConstNode fused,
                                                       const NestedPartitions& nested);

}  // namespace onnxopt::ort

#endif  // ONNXOPT_TOOLS_ORT_PROVIDER_IMPORT_H_

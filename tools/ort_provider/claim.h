// Which nodes of a graph the provider takes, and in which partitions.
#ifndef ONNXOPT_TOOLS_ORT_PROVIDER_CLAIM_H_
#define ONNXOPT_TOOLS_ORT_PROVIDER_CLAIM_H_

#include <string>
#include <vector>

#include "onnxopt/extensions.h"
#include "tools/ort_provider/import.h"

namespace onnxopt::ort {

struct Claim {
  // Each can become one node without a cycle, and has only tensors of numbers at its edge.
  std::vector<std::vector<const OrtNode*>> partitions;
  std::vector<const OrtNode*> stepped;  // See control_flow.h.
  // For each node that no provider has yet and that we leave, its name and the cause.
  std::vector<std::string> left;
  bool is_whole = false;  // One partition has every node.
};

Claim ClaimNodes(const Outline& outline, const Extensions& extensions);

}  // namespace onnxopt::ort

#endif  // ONNXOPT_TOOLS_ORT_PROVIDER_CLAIM_H_

// Turns groups of nodes into fused calls.
#ifndef ONNXOPT_PASSES_FUSION_OUTLINE_H_
#define ONNXOPT_PASSES_FUSION_OUTLINE_H_

#include <vector>

#include "passes/fusion/fused.h"

namespace onnxopt {

struct FusedGroup {
  FusedKind kind;
  std::vector<Node*> nodes;  // In an order that can run.
  std::vector<Value*> results;
};

// Moves each group into a function of its own, and calls that in its place.
void OutlineGroups(Model& model, absl::Span<const FusedGroup> groups);

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_FUSION_OUTLINE_H_

// The one place for each fact about an operator that placement and planning need.
#ifndef ONNXOPT_IR_OPS_TRAITS_H_
#define ONNXOPT_IR_OPS_TRAITS_H_

#include <optional>

#include "onnxopt/graph.h"

namespace onnxopt {

// Whether ONNX, this project's domain or a model-local function defines the node's operator.
bool IsKnownOp(const Node& node);
bool IsControlFlow(const Node& node);  // If, Loop or Scan.
bool IsRandom(const Node& node);       // Two runs on the same inputs may differ.

inline bool IsUpload(const Node& node) { return node.Is(kPlanDomain, kUploadOp); }
inline bool IsDownload(const Node& node) { return node.Is(kPlanDomain, kDownloadOp); }
inline bool IsCopy(const Node& node) { return IsUpload(node) || IsDownload(node); }
inline bool IsHostWait(const Node& node) { return node.Is(kPlanDomain, kHostWaitOp); }

// The slot decides sizes or launch parameters, so this project's GPU kernels read it on the host:
// Reshape's shape, Slice's bounds, Range's three.
bool IsHostSlot(const Node& node, int slot);
// Only the slot's type and shape are read: Shape, Size, CastLike's second input.
bool IsShapeOnlySlot(const Node& node, int slot);
// The first output has exactly the bytes of the first input, at all sizes: Reshape, Identity.
bool IsView(const Node& node);
// The first output may overwrite this slot when the two have equal shapes and element widths.
bool MayWorkInPlace(const Node& node, int slot);

}  // namespace onnxopt

#endif  // ONNXOPT_IR_OPS_TRAITS_H_

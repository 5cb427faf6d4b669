// The reasons that assign-devices gives for a node on the CPU. Any other is a target's obstacle.
// Reports group nodes by them, so none names a node.
#ifndef ONNXOPT_PASSES_TARGETS_REASONS_H_
#define ONNXOPT_PASSES_TARGETS_REASONS_H_

namespace onnxopt::reason {

inline constexpr char kPinnedPrefix[] = "pinned by ";
inline constexpr char kNoGpuTarget[] = "--target names no GPU";
inline constexpr char kShapeArithmetic[] = "shape arithmetic";
inline constexpr char kControl[] = "control flow with no GPU work";
inline constexpr char kHandsOn[] = "it only returns a value that stays on the host";
inline constexpr char kCheaper[] = "cheaper on the CPU, copies included";
inline constexpr char kInputsOnHost[] = "ONNX Runtime keeps it with its inputs, on the CPU";
inline constexpr char kPacked[] = "it shares a tensor of under 8 bits an element with the CPU";
inline constexpr char kMemory[] = "moved to fit --gpu-memory";

}  // namespace onnxopt::reason

#endif  // ONNXOPT_PASSES_TARGETS_REASONS_H_

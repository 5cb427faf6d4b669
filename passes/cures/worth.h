// Which cures are worth making for a provider of ONNX Runtime. It runs each node as it is written,
// so a cure costs launches, and has to pay for them.
#ifndef ONNXOPT_PASSES_CURES_WORTH_H_
#define ONNXOPT_PASSES_CURES_WORTH_H_

#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "onnxopt/pass.h"
#include "onnxopt/target.h"
#include "passes/legalize/cure.h"

namespace onnxopt {

bool ServesOnnxRuntime(const TargetSet& targets);

struct Findings {
  Cures cures;
  // Why each of the other nodes without a GPU kernel is left on the CPU.
  absl::flat_hash_map<const Node*, std::string> stays;
};
inline constexpr std::string_view kTooSmall =
    "at the given sizes some 8-bit nodes are estimated to be quicker on the CPU, copies and all; "
    "without --dim and --shape they are rewritten";

// Keeps the set of cures that leaves the fewest copies, and of those the quickest.
void DropIdleCures(const Model& model, const TargetSet& targets, const PassContext& context,
                   Findings& found);

// The Memcpy nodes that ONNX Runtime adds, but for those that CureSizes will remove. `optimized`
// turns its own optimisations on.
absl::StatusOr<int> CountCopies(const Model& model, const TargetSet& targets,
                                const PassContext& context, bool optimized = false);

// A value that a node on the CPU writes, and the slots that would read it on the GPU.
struct Upload {
  Value* value = nullptr;
  std::vector<Use> readers;
};
std::vector<Upload> FindUploads(const Model& model, const PassContext& context);

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_CURES_WORTH_H_

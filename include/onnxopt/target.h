// Targets: what a device can run and at what cost. docs/targets.md has the JSON format.
#ifndef ONNXOPT_TARGET_H_
#define ONNXOPT_TARGET_H_

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "onnxopt/options.h"

namespace onnxopt {

class Node;
class PassContext;
class Shapes;
struct Candidate;
struct Costs;
struct TargetTable;
enum class TargetRuntime : uint8_t;

// Immutable, so threads may share one. PassContext::AddTarget lets options and pins name it.
class Target {
 public:
  // A built-in target by name, or a file by a path that ends in ".json".
  static absl::StatusOr<std::shared_ptr<const Target>> Load(std::string_view name_or_path);
  // From JSON text, which must hold a name.
  static absl::StatusOr<std::shared_ptr<const Target>> Parse(std::string_view json);
  static std::vector<std::string> BuiltinNames();

  ~Target();

  const std::string& name() const;
  const std::string& vendor() const;  // Empty for "cpu".
  const std::string& description() const;
  const std::string& release() const;               // Of the software that the table describes.
  const std::vector<std::string>& caveats() const;  // What the table cannot tell.

  // Why this target cannot run `node`, or nothing when it can. Fails when the node's model has
  // shapes that cannot agree.
  absl::StatusOr<std::optional<std::string>> WhyUnsupported(const Node& node,
                                                            PassContext& context) const;

  // For the built-in passes. Not part of the stable interface.
  const TargetTable& table() const { return *table_; }

 private:
  friend class TargetSet;
  explicit Target(TargetTable table);

  std::unique_ptr<const TargetTable> table_;
};

struct ResolvedPin {
  Pin pin;
  Side side = Side::kHost;
  const Target* target = nullptr;  // Null for "cpu", "gpu" and "gpu:K".
  std::optional<int> gpu = {};     // K.

  bool Matches(const Node& node) const;
};

// The targets and pins of one run's options. Those of this project's runtime also have the GPU
// kernels of the run's extensions.
class TargetSet {
 public:
  // Fails on an unknown target and on a mix of vendors. `context` must outlive the result.
  static absl::StatusOr<TargetSet> Resolve(const PassContext& context);

  // Those of Options::targets, in priority order, without "cpu".
  absl::Span<const Target* const> gpus() const { return gpus_; }
  // The first of those, or else of the targets that pins name. Null when there is only the CPU.
  const Target* primary() const { return primary_; }
  Placement placement() const { return placement_; }  // Never Placement::kDefault.
  int gpu_count() const { return gpu_count_; }        // What Options::gpus, pins and `io` ask for.

  absl::Span<const ResolvedPin> pins() const { return pins_; }
  // The last that matches, if any. An operator that can run only on a GPU counts as pinned there.
  const ResolvedPin* PinOf(const Node& node) const;

  // A GPU target has a kernel for the node, and no pin keeps it on the CPU. With `opset`, answers
  // as if the model imported that version of the node's domain.
  bool RunsOnGpu(const Node& node, const Shapes& shapes, std::optional<int> opset = {}) const;
  // A GPU target has some kernel for its operator.
  bool Lists(const Node& node) const;
  // It has been placed on a built-in GPU kernel. No other knows fused calls or layouts.
  bool RunsOnOwnKernels(const Node& node) const;

  // The rest serves the built-in passes, and is not part of the stable interface.

  const Costs& costs() const;
  TargetRuntime runtime() const;  // The primary target's.
  // Tries the target that the node is pinned to, or else gpus(). A pin to the CPU is ignored.
  Candidate FindCandidate(const Node& node, const Shapes& shapes,
                          std::optional<int> opset = {}) const;
  // The target that a plan calls `name`: one of this set, one of the extensions, or a built-in one.
  // Null for one from a file that the options do not name.
  std::shared_ptr<const Target> Recall(const std::string& name) const;

 private:
  explicit TargetSet(const PassContext& context) : context_(&context) {}
  absl::StatusOr<const Target*> Open(const std::string& name);
  absl::Status CountGpus();
  void PinGpuOnlyOperators();

  const PassContext* context_;
  std::vector<std::shared_ptr<const Target>> owned_;
  std::vector<std::string> spellings_;  // Of each of those in the options.
  std::vector<const Target*> gpus_;
  const Target* primary_ = nullptr;
  Placement placement_ = Placement::kMinCost;
  int gpu_count_ = 1;
  std::vector<ResolvedPin> pins_;
  std::vector<ResolvedPin> implied_pins_;
};

}  // namespace onnxopt

#endif  // ONNXOPT_TARGET_H_

// The targets and pins of one run's options, resolved.
#ifndef ONNXOPT_PASSES_TARGETS_TARGET_SET_H_
#define ONNXOPT_PASSES_TARGETS_TARGET_SET_H_

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "onnxopt/pass.h"
#include "onnxopt/target.h"
#include "passes/targets/kernel_match.h"

namespace onnxopt {

// An error that names both, unless the two vendors are one.
absl::Status MixedVendors(std::string_view first, std::string_view first_vendor,
                          std::string_view second, std::string_view second_vendor);

struct ResolvedPin {
  Pin pin;
  Side side = Side::kHost;
  const Target* target = nullptr;  // Null for "cpu" and "gpu".

  bool Matches(const Node& node) const;
};

// The GPU target that would take a node.
struct Candidate {
  const Target* target = nullptr;  // Null when none has a kernel.
  KernelMatch match;               // Then its message holds each target's cause.
};

class TargetSet {
 public:
  // Fails on an unknown target and on a mix of vendors.
  static absl::StatusOr<TargetSet> Resolve(const PassContext& context);

  // Those of Options::targets, in priority order, without "cpu".
  absl::Span<const Target* const> gpus() const { return gpus_; }
  // The first of those, or else of the targets that pins name. Null when there is only the CPU.
  const Target* primary() const { return primary_; }
  const Costs& costs() const;
  TargetRuntime runtime() const;                      // The primary target's.
  Placement placement() const { return placement_; }  // Never Placement::kDefault.

  absl::Span<const ResolvedPin> pins() const { return pins_; }
  const ResolvedPin* PinOf(const Node& node) const;  // The last that matches, if any.

  // Tries the target that the node is pinned to, or else gpus(). A pin to the CPU is ignored.
  Candidate FindCandidate(const Node& node, const Shapes& shapes) const;

  // The target that a plan calls `name`: one of this set, one that was added to `context`, or a
  // built-in one. Null for one from a file that the options do not name.
  std::shared_ptr<const Target> Recall(const std::string& name, const PassContext& context) const;

 private:
  absl::StatusOr<const Target*> Open(const std::string& name, const PassContext& context);

  std::vector<std::shared_ptr<const Target>> owned_;
  std::vector<std::string> spellings_;  // Of each of those in the options.
  std::vector<const Target*> gpus_;
  const Target* primary_ = nullptr;
  Placement placement_ = Placement::kMinCost;
  std::vector<ResolvedPin> pins_;
};

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_TARGETS_TARGET_SET_H_

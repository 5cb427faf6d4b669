// The contents of a target file.
#ifndef ONNXOPT_PASSES_TARGETS_TARGET_TABLE_H_
#define ONNXOPT_PASSES_TARGETS_TARGET_TABLE_H_

#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "onnxopt/graph.h"

namespace onnxopt {

inline constexpr char kCpuTarget[] = "cpu";
// Among a target's operators: each elementwise one with a GPU expression that it does not name.
inline constexpr char kAnyExpression[] = "@expression";

struct TypeSet {
  uint64_t bits = 0;  // By DType.

  bool Has(DType dtype) const {
    const auto bit = static_cast<uint32_t>(dtype);
    return bit < 64 && ((bits >> bit) & 1) != 0;
  }
  void Add(DType dtype) { bits |= uint64_t{1} << static_cast<int>(dtype); }
};

// Both ends are included.
struct Interval {
  static constexpr int kOpen = std::numeric_limits<int>::max();

  int first = 0;
  int last = kOpen;

  bool Has(int value) const { return first <= value && value <= last; }
};

// The element types of a node's inputs or of its outputs.
struct SlotTypes {
  std::map<int, TypeSet> by_slot;
  std::optional<TypeSet> others;

  // Null when the slot may have any type.
  const TypeSet* Find(int slot) const {
    if (auto found = by_slot.find(slot); found != by_slot.end()) return &found->second;
    return others ? &*others : nullptr;
  }
};

// Holds for an attribute's value, or for each element of a list.
struct AttributeLimit {
  using Scalar = std::variant<double, std::string>;

  std::string name;
  std::optional<std::vector<Scalar>> allowed;
  std::optional<double> min;
  std::optional<double> max;
  bool symmetric = false;        // The list's two halves are equal, as symmetric pads' are.
  std::optional<Scalar> absent;  // What leaving the attribute out means. Unset: it is allowed.
};

// One kernel of an operator.
struct KernelRule {
  Interval opsets;               // Of the model, not of the operator's last change.
  std::optional<TypeSet> types;  // Of the first input, or of the first output if there is none.
  SlotTypes inputs;
  SlotTypes outputs;
  Interval ranks;                      // Of the same slot as `types`.
  std::optional<int> ranks_of;         // Or else of this input.
  int longest_axis = Interval::kOpen;  // Of any input, where its size is known.
  std::vector<AttributeLimit> attributes;
  std::optional<std::vector<int>> host_inputs;   // Unset: the operator's traits decide.
  std::optional<std::vector<int>> host_outputs;  // Unset: those of Shape and Size.
  std::vector<int> constant_inputs;
  bool known_sizes = false;  // No slot's size may depend on data.
};

// A node takes launch_us, plus the longer of its arithmetic and its memory traffic.
struct DeviceCosts {
  double launch_us = 0;
  double gflops = 1;
  double gb_per_s = 1;
  double product_us = 0;    // A product's latency beyond a launch.
  double half_speedup = 1;  // Of products in 16 bits, over `gflops`.
  double fused_share = 1;   // What is left of the cost of a node that joins another's kernel.
};

// docs/targets.md says where the defaults come from.
struct Costs {
  DeviceCosts gpu = {.launch_us = 4.5, .gflops = 53000, .gb_per_s = 2950};
  DeviceCosts host = {.launch_us = 0.25, .gflops = 50, .gb_per_s = 63};
  double copy_us = 8;
  double copy_gb_per_s = 10;
  double split_us = 0;  // Once a run, when both sides have work to do in it.
};

inline constexpr Costs kDefaultCosts;

// Whose rules a target's nodes run under.
enum class TargetRuntime : uint8_t { kOther, kOnnxOpt, kOnnxRuntime };

// By "Op", or by "domain:Op" outside ONNX's own domain. A node needs one of the rules, so an empty
// list says that there is no kernel.
using OpTable = std::map<std::string, std::vector<KernelRule>, std::less<>>;

struct TargetTable {
  std::string name;
  std::string vendor;
  std::string description;
  std::string release;
  std::vector<std::string> caveats;
  TargetRuntime runtime = TargetRuntime::kOther;
  bool claims_functions = false;  // Runs a local function when it runs every node of its body.
  bool compiles = false;          // It makes one kernel of a whole subgraph, sizes included.
  Costs costs;
  std::map<std::string, TypeSet, std::less<>> type_groups;
  OpTable ops;
  OpTable expands;  // The nodes that ONNX Runtime replaces with their function's body.

  // Null when the target has no kernel for the operator at all.
  const std::vector<KernelRule>* Find(const Node& node) const;
};

// These follow `extends`.
absl::StatusOr<TargetTable> LoadTargetTable(std::string_view name_or_path);
absl::StatusOr<TargetTable> ParseTargetTable(std::string_view json);
std::vector<std::string> BuiltinTargetNames();
// "cuda" for "CUDAExecutionProvider", and so for each built-in target. Any other name as it is.
std::string OwnTargetName(std::string_view name);
// The files that loading this target would read, as far as its chain of `extends` can be followed.
std::vector<std::string> TargetFiles(std::string_view name_or_path);

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_TARGETS_TARGET_TABLE_H_

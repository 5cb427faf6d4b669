// What the operator readers of this folder see of a node's inputs.
//
// A reader absorbs the differences between opsets for one family of operators, and validates what
// it reads. Kernels pass their context: `ReadSlice(context)`. Passes pass `{node, shapes}`; a
// reader that returns plain integers then fails where they are not constants. Errors do not name
// the node.
#ifndef ONNXOPT_OPERANDS_H_
#define ONNXOPT_OPERANDS_H_

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "onnxopt/graph.h"
#include "onnxopt/kernel.h"
#include "onnxopt/shapes.h"

namespace onnxopt {

// An integer list that an operator takes as an attribute or as an input, depending on the opset.
struct IntList {
  bool given = false;
  std::optional<Shape> values;  // Empty when not even their number is known.

  std::optional<Dims> constants() const { return values ? ToDims(*values) : std::nullopt; }
};

class Operands {
 public:
  Operands(const KernelContext& context);  // NOLINT(google-explicit-constructor)
  Operands(const Node& node, const Shapes& shapes);
  // One entry a slot, null where omitted.
  Operands(const Node& node, absl::Span<const Tensor* const> inputs);
  Operands(const Node& node, absl::Span<const Fact* const> inputs, int num_outputs);
  Operands(const Operands&) = delete;
  Operands& operator=(const Operands&) = delete;

  const Node& node() const { return node_; }  // For its operator and attributes only.
  int opset() const { return node_.opset(); }
  int size() const { return static_cast<int>(facts_.size()); }
  int num_outputs() const { return num_outputs_; }
  bool has(int slot) const { return slot < size() && facts_[slot] != nullptr; }
  // Nothing is known of an omitted slot.
  const Fact& operator[](int slot) const;

  // These fail where the answer is not known.
  absl::StatusOr<Dims> dims(int slot) const;
  absl::StatusOr<int64_t> Int(int slot) const;  // Of a tensor with one element.
  absl::StatusOr<double> Real(int slot) const;

  // The input `slot` if the node has it, else the attribute.
  IntList Ints(int slot, std::string_view attribute = "") const;
  // An unknown where the element is not known. Fails unless there is exactly one.
  absl::StatusOr<Dim> Scalar(int slot) const;
  // Empty unless all are known.
  std::optional<std::vector<double>> Reals(int slot) const;

 private:
  const Node& node_;
  int num_outputs_;
  std::vector<Fact> owned_;
  absl::InlinedVector<const Fact*, 8> facts_;
};

// Fails, naming `what`, unless all are constants.
absl::StatusOr<Dims> RequireConstants(absl::Span<const Dim> values, std::string_view what);

}  // namespace onnxopt

#endif  // ONNXOPT_OPERANDS_H_

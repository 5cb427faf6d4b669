// A node with what is known of its operands: what the parts of an operator's definition are given.
//
// In a pass, write `Operands in(node, shapes)`, and in a kernel `Operands in(context)`. Errors do
// not name the node, since the caller does.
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

  // Null where the rank is unknown.
  const Shape* shape(int slot) const {
    return (*this)[slot].shape ? &*(*this)[slot].shape : nullptr;
  }
  DType dtype(int slot) const { return (*this)[slot].dtype; }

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

// A node whose shape rule is running. Any input's rank may be unknown, and any output may be
// omitted.
class Site : public Operands {
 public:
  Site(const Node& node, absl::Span<const Fact* const> inputs, absl::Span<Fact* const> outputs)
      : Operands(node, inputs, static_cast<int>(outputs.size())), outputs_(outputs) {}

  // An unknown where the rank is, or has no such axis. A negative axis counts from the end.
  Dim dim(int slot, int axis) const {
    const int rank = (*this)[slot].rank();
    if (axis < 0) axis += rank;
    return axis >= 0 && axis < rank ? (*shape(slot))[axis] : Dim::Unknown();
  }
  // The element type that an attribute names.
  DType TypeAttribute(std::string_view name, DType fallback) const;

  // These pass where the input is omitted or too little is known of it.
  absl::Status CheckRank(int slot, int least, int most) const;
  absl::Status CheckRank(int slot, int rank) const { return CheckRank(slot, rank, rank); }
  absl::Status CheckShape(int slot, absl::Span<const Dim> expected) const;
  absl::Status CheckBroadcastsTo(int slot, absl::Span<const Dim> target) const;

  Fact* output(int slot) const { return slot < num_outputs() ? outputs_[slot] : nullptr; }
  // Makes the output a tensor. Always succeeds, so that a rule can return it.
  absl::Status Set(int slot, DType dtype, std::optional<Shape> shape);
  // The first output, with the element type of the first input.
  absl::Status Set(std::optional<Shape> shape) { return Set(0, dtype(0), std::move(shape)); }

 private:
  absl::Span<Fact* const> outputs_;
};

// Fails, naming `what`, unless all are constants.
absl::StatusOr<Dims> RequireConstants(absl::Span<const Dim> values, std::string_view what);

}  // namespace onnxopt

#endif  // ONNXOPT_OPERANDS_H_

// How one operator's outputs follow from its inputs. A family of operators is one table of rules.
#ifndef ONNXOPT_IR_SHAPES_RULE_H_
#define ONNXOPT_IR_SHAPES_RULE_H_

#include <climits>
#include <cstdint>
#include <optional>
#include <string_view>

#include "absl/status/status.h"
#include "onnxopt/operands.h"
#include "onnxopt/status.h"

namespace onnxopt {

// One node under inference. Any input's rank may be unknown, and any output may be omitted.
class Site : public Operands {
 public:
  Site(const Node& node, absl::Span<const Fact* const> inputs, absl::Span<Fact* const> outputs)
      : Operands(node, inputs, static_cast<int>(outputs.size())), outputs_(outputs) {}

  const Shape* shape(int slot) const {
    return (*this)[slot].shape ? &*(*this)[slot].shape : nullptr;
  }
  DType dtype(int slot) const { return (*this)[slot].dtype; }
  // An unknown where the rank is. Check the rank first.
  Dim dim(int slot, int axis) const { return shape(slot) ? (*shape(slot))[axis] : Dim::Unknown(); }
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

// Sets of slots, one bit each. The last bit stands for all further slots too.
using Slots = uint16_t;
inline constexpr Slots kEverySlot = 0xffff;
template <typename... Ints>
constexpr Slots SlotsOf(Ints... slots) {
  return static_cast<Slots>(((1U << slots) | ...));
}

struct Rule {
  std::string_view op;
  absl::Status (*infer)(Site& site);
  int required = 1;         // The inputs that must be there; all that are listed if negative.
  Slots same_type = 0;      // Inputs that share an element type.
  Slots integers = 0;       // Inputs that hold integers.
  bool containers = false;  // Inputs need not be tensors.
};

absl::Span<const Rule> ElementwiseRules();
absl::Span<const Rule> ReshapingRules();
absl::Span<const Rule> IndexingRules();
absl::Span<const Rule> NetworkRules();
absl::Span<const Rule> MediaRules();
absl::Span<const Rule> ContainerRules();
absl::Span<const Rule> MlRules();       // Of the domain ai.onnx.ml.
absl::Span<const Rule> PreviewRules();  // Of the domain ai.onnx.preview.

// The output is like the first input.
absl::Status InferSame(Site& site);

// The more telling of two sizes that a run requires to be equal.
const Dim& Prefer(const Dim& a, const Dim& b);
// What holds of a value that is one of the two. Sizes that differ become new unknowns.
Fact Join(const Fact& a, const Fact& b, bool choice_depends_on_data = true);
// The kind and the element type alone.
Fact FactOf(const Type& type);

}  // namespace onnxopt

#endif  // ONNXOPT_IR_SHAPES_RULE_H_

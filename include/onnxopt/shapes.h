// Shape inference: what is known of every value before a run.
#ifndef ONNXOPT_SHAPES_H_
#define ONNXOPT_SHAPES_H_

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "onnxopt/dim.h"
#include "onnxopt/graph.h"

namespace onnxopt {

// What a value's elements follow from.
enum class Source : uint8_t {
  kWeights,  // Constants alone.
  kSizes,    // Constants and the shapes of the model's inputs: the same in every run of a binding.
  kData,     // Anything else.
};

struct Fact {
  TypeKind kind = TypeKind::kUnknown;
  DType dtype = DType::kUndefined;  // Of the tensor, or of a container's tensors.
  std::optional<Shape> shape;       // Likewise; empty when the rank is unknown.
  Source source = Source::kData;
  // Of a small integer or boolean tensor of constant shape. Some may be unknowns.
  std::optional<Shape> elements;
  std::optional<Tensor> constant;  // A weight, or a small tensor that inference has computed.
  std::optional<Dim> length;       // Of a sequence.
  TypeKind item_kind = TypeKind::kUnknown;  // What a sequence or an optional holds.

  bool is_tensor() const { return kind == TypeKind::kTensor; }
  int rank() const { return shape ? static_cast<int>(shape->size()) : -1; }  // -1 when unknown.
  // These are empty unless the value is a tensor whose sizes are all constants.
  std::optional<Dims> dims() const;
  std::optional<int64_t> byte_size() const;  // Empty for strings too.
  // The input shapes do not decide its type and sizes.
  bool size_depends_on_data() const;
  std::string ToString() const;  // "float[batch,2*sequence]"
};

// The facts of a model's main graph and of the graphs nested in it. Those of a loop's body hold in
// every iteration.
class Shapes {
 public:
  explicit Shapes(std::vector<Fact> facts = {}) : facts_(std::move(facts)) {}
  Shapes(const Shapes&) = default;
  Shapes(Shapes&&) = default;
  Shapes& operator=(const Shapes&) = default;
  Shapes& operator=(Shapes&&) = default;
  virtual ~Shapes() = default;
  // Has room for the values of `body` and of the graphs in it, and for no others.
  static Shapes ForBody(Graph& body);

  // Knows nothing of a value that was made after inference ran, unless these are a Rewriter's.
  virtual const Fact& operator[](const Value& value) const;
  virtual Fact& Mutable(const Value& value);  // There must be room for it.

 private:
  size_t PositionOf(const Value& value) const;

  std::vector<Fact> facts_;  // By Value::id(), or in the order of `ids_` if there are any.
  std::vector<int> ids_;     // Ascending.
};

// Every dynamic input axis that `inputs` does not bind is a symbol of its own. Fails, naming the
// node, on shapes that cannot agree. Changes nothing, so threads may infer one model at once.
absl::StatusOr<Shapes> InferShapes(const Model& model, const InputShapes& inputs = {});

// The same, but a size on which runtimes disagree is unknown, with all that follows from it.
absl::StatusOr<Shapes> InferAgreedShapes(const Model& model);

// Facts that hold wherever no axis of an input is zero. They see through a Reshape, to which a size
// of zero means something else.
absl::StatusOr<Shapes> InferNonEmptyShapes(const Model& model);

// The outputs' facts for one execution of a node that holds no graph. `inputs` has one entry a
// slot, null where omitted. The elements of those in host memory may be read.
absl::StatusOr<std::vector<Fact>> InferOutputs(const Node& node,
                                               absl::Span<const Datum* const> inputs);
absl::StatusOr<std::vector<Fact>> InferOutputs(const Node& node,
                                               absl::Span<const Fact* const> inputs);

// Sets the facts of the node's outputs from those of its inputs.
absl::Status InferNode(const Node& node, Shapes& facts);

// The facts inside the local function that `call` calls, for that call.
absl::StatusOr<Shapes> InferCall(const Node& call, const Shapes& shapes);

// What a tensor or a container in a run shows. A host tensor becomes the fact's constant.
Fact FactOf(const Tensor& tensor);
Fact FactOf(const Datum& datum);
// The kind and the element type alone.
Fact FactOf(const Type& type);
// With a tensor's shape too, in which each dynamic axis is an unknown.
Fact DeclaredFact(const Type& type);

// With a dynamic axis for each size that is no constant.
Type TypeOf(const Fact& fact);
// The same where the fact says all that a type does, else the declared one.
Type TypeOf(const Value& value, const Shapes& shapes);

// Whether no value can have both: they differ in kind, element type, rank, or a size in every run.
bool Conflict(const Fact& a, const Fact& b);

}  // namespace onnxopt

#endif  // ONNXOPT_SHAPES_H_

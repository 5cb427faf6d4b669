// Operators. An OpDef is all that the compiler knows of one, and the built-in ones are defined as
// yours are. docs/extending.md has examples.
#ifndef ONNXOPT_OP_H_
#define ONNXOPT_OP_H_

#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "onnxopt/builder.h"
#include "onnxopt/cost.h"
#include "onnxopt/graph.h"
#include "onnxopt/operands.h"

namespace onnxopt {

// A set of input slots, one bit each. The last bit stands for all further slots too.
using Slots = uint16_t;
inline constexpr Slots kEverySlot = 0xffff;
template <typename... Ints>
constexpr Slots SlotsOf(Ints... slots) {
  return static_cast<Slots>(((1U << slots) | ...));
}
constexpr bool HasSlot(Slots slots, int slot) { return (slots & SlotsOf(std::min(slot, 15))) != 0; }

struct OpInputs {
  int required = 1;     // How many must be there; if negative, all that a node lists.
  Slots same_type = 0;  // These share an element type.
  Slots integers = 0;   // These hold int32 or int64.
  // These decide sizes or launch parameters, so GPU kernels read them on the host: Reshape's shape.
  Slots host = 0;
  Slots shape_only = 0;  // Of these, only the type and shape are read: CastLike's second.
  Slots conditions = 0;  // These are boolean whatever the element type of the data: Where's first.
  int most = 0;          // How many a kForeign operator is known to take.
};

// Each is a promise that passes rely on. Join them with `|`.
enum Trait : uint32_t {
  // Each element of the one result follows from the same element of the broadcast inputs. So the
  // result may overwrite an input, and with an expression the operator fuses and takes any layout.
  kElementwise = 1 << 0,
  kCommutative = 1 << 1,  // Patterns match its two inputs in either order.
  kView = 1 << 2,         // The result has exactly the bytes of the first input, at all sizes.
  kRandom = 1 << 3,       // Two runs on the same inputs may differ.
  kContainers = 1 << 4,   // Inputs need not be tensors.
  kNoWork = 1 << 5,       // It takes no time of its own: Shape, If.
  kGathers = 1 << 6,      // It reads only as much of its first input as it writes.

  // For legalize, which may compute a node in a wider type.
  kSelects = 1 << 7,  // Each result is an element of an operand, an index or a truth value.
  kSelectsUnlessEmpty = 1 << 8,  // Likewise, but of nothing it makes the type's least or greatest.
  kCompares = 1 << 9,            // The result is boolean.
  kWraps = 1 << 10,      // The low bits of an integer result follow from those of the operands.
  kTypeBound = 1 << 11,  // The result depends on the type itself, not just on its precision.

  // For fold-constants, which leaves a node on whose result runtimes may differ.
  kOnlyMoves = 1 << 12,  // It does no arithmetic on elements.
  kExact = 1 << 13,      // IEEE 754 or two's complement settle it, for NaN and infinities too.
  // ONNX Runtime takes the low half of an int64 for signed when the high halves are equal, so that
  // the greater of 7 and 2^31 is 7.
  kMisordersInt64 = 1 << 14,

  // For --opset.
  kTimeless = 1 << 15,      // It has meant the same since opset 7.
  kPredatesOnnx = 1 << 16,  // ONNX Runtime has it, with the same meaning, before ONNX defines it.

  // Another project defines it, and may add to it. A node with an attribute that the definition
  // does not list, or with more inputs than it knows, gets no shapes and never runs: see
  // CheckVariant.
  kForeign = 1 << 17,
  // It stands for a whole layer, so the model is simplified again once it is expanded. The device
  // `cpu` expands it too, unless it has kHostKernel.
  kComposite = 1 << 18,
  kHostKernel = 1 << 19,
};

struct Cost {
  double flops = 1;  // For each element of the largest operand. A transcendental function takes 8.
  // In place of that, for a node whose first result has `results` elements. The bytes of its inputs
  // and outputs are counted anyway.
  std::function<Work(const Operands& in, double results)> work = nullptr;
  // The most that a constant fold takes beyond a pass over the operands, if the above is no bound.
  std::function<Demand(const Operands& in, const Fact& result)> demand = nullptr;
};

// The element types of the first input for which an expansion is as good as a kernel. Half
// precision that is not among them is expanded in float, between casts.
enum class Expands : uint8_t {
  kAllButHalf,
  kWideFloats,  // float and double.
  kFloats,      // Half precision too: it rounds only once.
  kNumbers,     // Integers and booleans too: it only moves, compares or selects.
  kAll,
};

// One element of the result as C++ for the GPU, such as "$0 * Sigmoid($alpha * $0)". $0, $1... are
// the inputs, $NAME is an attribute, $T the type that it is computed in and $R the result's type.
class GpuExpression {
 public:
  GpuExpression() = default;
  // NOLINTBEGIN(google-explicit-constructor): a definition gives the one or the other.
  GpuExpression(const char* text)
      : write_([text = std::string(text)](const Operands& /*in*/) { return text; }) {}
  GpuExpression(std::string (*write)(const Operands& in)) : write_(write) {}
  // NOLINTEND(google-explicit-constructor)

  explicit operator bool() const { return write_ != nullptr; }
  std::string For(const Operands& in) const { return write_(in); }

 private:
  std::function<std::string(const Operands&)> write_;
};

// What the built-in GPU kernel accepts of Layout::kChannelsLast, in which axis 1 of a tensor of
// rank 3 to 5 varies fastest. Weights and the inputs and outputs of graphs are row-major.
enum class LayoutRule : uint8_t {
  kRowMajorOnly,
  kAny,       // Each operand and the result have any layout.
  kSame,      // The one result has the layout of the first operand.
  kReadsAny,  // The first operand has any layout, and the result is row-major.
};

// Where ONNX's text leaves a result open, or runtimes differ from it. The user's runtime has the
// last word on such a node, so nothing folds it, expands it or moves it to another opset.
struct Dispute {
  enum class Over : uint8_t { kElements, kSizes, kRank };

  Over over;
  std::string_view subject;  // Completes "runtimes disagree on ...".
};

struct MovedAttribute {
  std::string name;
  int opset = 0;  // The first at which it is an input,
  int slot = 0;   // and which.
};

struct OpDef {
  std::string name;  // "domain:Op", or "Op" in ONNX's own domain.
  int since = 1;     // The first version of the domain that has it.
  OpInputs inputs = {};
  // With their defaults. One that holds std::monostate is required. ONNX's operators list only
  // those that an expression names.
  std::vector<Attribute> attributes = {};
  // The shape rule: checks the operands, and sets each output's fact. Any input's rank may be
  // unknown. An elementwise operator without one broadcasts its inputs, which share a type.
  std::function<absl::Status(Site&)> infer = nullptr;
  uint32_t traits = 0;
  Cost cost = {};
  // Says a node with other operators, for a device that has no kernel for it. Returns the first
  // result, or null where it does not apply.
  std::function<Value*(Expansion&)> expand = nullptr;
  Expands expands = Expands::kAllButHalf;
  GpuExpression expression = {};  // With one, it has a kernel on the `hip-*` targets.
  LayoutRule layout = LayoutRule::kRowMajorOnly;

  // Sets Fact::elements of small results, so that sizes can be computed with the operator. It gives
  // up wherever a run would fail, or a size might wrap around.
  std::function<void(Site&)> follow = nullptr;
  std::function<std::optional<Dispute>(const Operands&)> dispute = nullptr;
  std::vector<MovedAttribute> moved = {};
  // Makes `copy` mean what the expansion's node does, at the expansion's opset and with elements of
  // `dtype`, or says why it cannot.
  std::function<absl::Status(Expansion&, Node& copy, DType dtype)> adapt = nullptr;
};

// A shape rule: the result has the type and shape of that input.
std::function<absl::Status(Site&)> SameAs(int slot);
// A shape rule: the results are those of the operator's expansion, which is built each time.
absl::Status ByExpansion(Site& site);

class OpRegistry {
 public:
  // Holds the built-in operators. Copies are cheap.
  OpRegistry();

  // Replaces a definition of the same name.
  void Add(OpDef def);
  const OpDef* Find(std::string_view domain, std::string_view op) const;
  std::vector<const OpDef*> all() const;  // By name.
  bool has_additions() const;

 private:
  struct Table;
  explicit OpRegistry(std::shared_ptr<Table> table) : table_(std::move(table)) {}

  std::shared_ptr<Table> table_;
};

// The definition in the node's model: see Model::ops. Null for an operator that has none.
const OpDef* FindOp(const Node& node);
// It is of ONNX's own domain, or a fresh OpRegistry has it.
bool IsBuiltinOp(std::string_view domain, std::string_view op);
// "domain:Op" as its domain and operator, and back.
std::pair<std::string_view, std::string_view> SplitOpName(std::string_view name);
std::string OpName(const Node& node);

bool HasTrait(const Node& node, uint32_t any_of);
// Whether a definition, ONNX or a model-local function says what the node computes.
bool IsKnownOp(const Node& node);
// Unimplemented, with the name of what is new, where a kForeign definition does not cover the node.
absl::Status CheckVariant(const Node& node);
bool IsControlFlow(const Node& node);  // If, Loop or Scan.
bool IsRandom(const Node& node);       // It, or a node in its graphs or function.
inline bool IsView(const Node& node) { return HasTrait(node, kView); }
// It is elementwise and has an expression.
bool IsFusableElementwise(const Node& node);

// The operator of a node of kPlanDomain, without the "_N" that names its function.
inline std::string_view PlanOpOf(const Node& node) {
  return std::string_view(node.op).substr(0, node.op.find('_'));
}
inline bool IsUpload(const Node& node) { return node.Is(kPlanDomain, kUploadOp); }
inline bool IsDownload(const Node& node) { return node.Is(kPlanDomain, kDownloadOp); }
inline bool IsPeerCopy(const Node& node) { return node.Is(kPlanDomain, kPeerCopyOp); }
inline bool IsCopy(const Node& node) {
  return IsUpload(node) || IsDownload(node) || IsPeerCopy(node);
}
// The upload of a streamed weight: one that is on the GPU only while it is needed.
inline bool IsWeightUpload(const Node& node) {
  const Value* source = IsUpload(node) ? node.input(0) : nullptr;
  return source != nullptr && source->initializer() != nullptr && !source->is_input();
}
// The weight that `value` is such an upload of, or null.
inline const Value* StreamedWeight(const Value& value) {
  const Node* writer = value.producer();
  return writer != nullptr && IsWeightUpload(*writer) ? writer->input(0) : nullptr;
}
inline bool IsHostWait(const Node& node) { return node.Is(kPlanDomain, kHostWaitOp); }

// See OpInputs. These look into a fused call.
bool IsHostSlot(const Node& node, int slot);
bool IsShapeOnlySlot(const Node& node, int slot);
// The first output may overwrite this slot when the two have equal shapes and element widths.
bool MayWorkInPlace(const Node& node, int slot);

// The node's attribute, else the default of its definition, else ONNX's, else std::monostate.
Attribute::Data AttributeOrDefault(const Node& node, std::string_view name);
// The magnitude of an absent bound of Clip, for elements of the float type `dtype`. It is finite.
double ClipLimit(const Node& node, DType dtype);

// What the node's attributes, shapes and constant parameters show.
std::optional<Dispute> FindDispute(const Operands& in);

// The node by its definition's expansion, at ONNX's `opset` unless the expansion asks for another.
absl::StatusOr<Body> Expand(const Node& node, const Shapes& shapes, int opset);
// The model's own, unless that is too old or the model has none of ONNX's operators.
int OpsetForExpansions(const Model& model);

// The rest loads ONNX's schemas at the first call, which takes tens of milliseconds.

int NewestOpset();
// The opset that last changed `op`, as of `opset`; empty when ONNX does not define it there.
std::optional<int> SinceVersion(std::string_view domain, std::string_view op, int opset);
// Fails unless ONNX's schema, or else the definition, admits the node's slots, element types and
// attributes. Whether its shapes agree is inference's question.
absl::Status CheckNode(const Node& node, const Shapes& shapes);

}  // namespace onnxopt

#endif  // ONNXOPT_OP_H_

#include "passes/legalize/cure.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_join.h"
#include "onnxopt/elements.h"
#include "onnxopt/status.h"
#include "passes/legalize/opset.h"
#include "passes/legalize/widen.h"

namespace onnxopt {
namespace {

// Enough to widen a float16 Mish, and expand it by way of Softplus, Relu and Max.
// The limit also ends cycles, such as Equal by GreaterOrEqual by Equal.
constexpr int kMaxDepth = 5;
constexpr int64_t kMaxSizes = 64;

absl::StatusOr<Cure> Search(const Node& node, const Shapes& shapes, HasKernel has_kernel,
                            int depth);

// The model must still run on ONNX Runtime's CPU provider, whose Where has few types.
bool IsPortable(const Node& node, const Shapes& shapes) {
  if (!node.Is("Where")) return true;
  const DType dtype = shapes[*node.output()].dtype;
  return (IsFloat(dtype) && dtype != DType::kBFloat16) || dtype == DType::kInt32 ||
         dtype == DType::kInt64 || dtype == DType::kUint8;
}

// Cures in turn the nodes of `body` that have no kernel.
absl::Status Complete(const Body& body, const Node& node, const Shapes& shapes,
                      HasKernel has_kernel, int depth) {
  ASSIGN_OR_RETURN(const Shapes inner, CheckBody(body, node, shapes));
  Cures cures;
  for (Node& member : body.model->graph().nodes()) {
    if (has_kernel(member, inner) && IsPortable(member, inner)) continue;
    if (BelongsOnHost(member, inner) && !member.output()->is_output()) continue;
    absl::StatusOr<Cure> cure = Search(member, inner, has_kernel, depth + 1);
    if (!cure.ok()) return Unsupported("it would need ", OpName(member), ", which has no kernel");
    cures.emplace_back(&member, *std::move(cure));
  }
  Namer namer(body.model->graph());
  ApplyCures(cures, namer);
  return absl::OkStatus();
}

absl::StatusOr<Cure> Search(const Node& node, const Shapes& shapes, HasKernel has_kernel,
                            int depth) {
  if (depth == kMaxDepth || !node.subgraphs().empty() || node.domain == kPlanDomain ||
      (!node.domain.empty() && FindOp(node) == nullptr)) {
    return Unsupported("it has no expansion");
  }
  bool has_half = false;
  for (const Value* input : node.inputs()) {
    if (input == nullptr) continue;
    if (!shapes[*input].is_tensor() || shapes[*input].dtype == DType::kUndefined) {
      return Unsupported("an input is no tensor of a known type");
    }
    has_half |= IsHalf(shapes[*input].dtype);
  }
  const auto complete = [&](const Body& body, int from) {
    return Complete(body, node, shapes, has_kernel, from);
  };
  if (IsIntegerProduct(node)) {
    Cure cure;
    ASSIGN_OR_RETURN(cure.body, MultiplyInFloats(node, shapes, cure.whole));
    RETURN_IF_ERROR(complete(cure.body, depth));
    return cure;
  }
  // A kernel between two casts is quicker than an expansion.
  std::vector<Body> widened = Widen(node, shapes);
  for (Body& body : widened) {
    if (complete(body, kMaxDepth - 1).ok()) return Cure{std::move(body), true};
  }
  absl::StatusOr<Body> body = ExpandAt(node, shapes, node.graph().model().opset());
  const absl::Status status = body.ok() ? complete(*body, depth) : body.status();
  if (status.ok()) {
    return Cure{*std::move(body), false, node.op == "QuantizeLinear" ? Whole::kLevels : Whole::kNo};
  }
  if (has_half && !widened.empty() && complete(widened[0], depth).ok())
    return Cure{std::move(widened[0])};
  return status;
}

}  // namespace

absl::StatusOr<Cure> FindCure(const Node& node, const Shapes& shapes, HasKernel has_kernel) {
  if (node.graph().model().opset() < 7) {
    return Unsupported("before opset 7, operators broadcast only on request");
  }
  return Search(node, shapes, has_kernel, /*depth=*/0);
}

void ApplyCures(const Cures& cures, Namer& namer) {
  std::vector<std::pair<Node*, Whole>> casts;
  for (const auto& [node, cure] : cures) {
    Node* last = ReplaceWithBody(*node, cure.body, namer).back();
    if (cure.whole != Whole::kNo && last->Is("Cast")) casts.emplace_back(last, cure.whole);
  }
  // Only now have the readers their final form.
  for (const auto& [cast, whole] : casts) SkipIntegers(*cast, whole, namer);
}

std::optional<std::string> DescribeCure(const Node& node, const Shapes& shapes,
                                        HasKernel has_kernel) {
  const absl::StatusOr<Cure> cure = FindCure(node, shapes, has_kernel);
  if (!cure.ok()) return std::nullopt;
  std::set<std::string> ops;
  for (const Node& part : cure->body.model->graph().nodes()) ops.insert(part.op);
  return absl::StrJoin(ops, ", ");
}

bool HasKernelFor(const TargetSet& targets, int opset, std::string op,
                  absl::Span<const DType> inputs) {
  Model model;
  model.SetOpset("", opset);
  Node& node = model.graph().AddNode(std::move(op), {}, {"result"});
  for (const DType dtype : inputs) {
    node.AddInput(&model.graph().AddInput("", Type::TensorOf(dtype, {1})));
  }
  const absl::StatusOr<Shapes> shapes = InferShapes(model);
  return shapes.ok() && targets.RunsOnGpu(node, *shapes);
}

const Value* Unviewed(const Value* value) {
  while (value->producer() != nullptr && IsView(*value->producer())) {
    value = value->producer()->input(0);
  }
  return value;
}

bool BelongsOnHost(const Node& node, const Shapes& shapes) {
  return std::ranges::all_of(node.outputs(), [&](const Value* output) {
    if (output == nullptr) return true;
    const Fact& fact = shapes[*output];
    if (fact.source != Source::kSizes) return fact.source == Source::kWeights;
    const std::optional<Dims> dims = fact.dims();
    return dims && ElementCount(*dims).value_or(kMaxSizes + 1) <= kMaxSizes;
  });
}

}  // namespace onnxopt

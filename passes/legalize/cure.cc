#include "passes/legalize/cure.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_join.h"
#include "passes/legalize/rewrites.h"
#include "passes/targets/kernel_match.h"

namespace onnxopt {
namespace {

// Enough to widen a float16 Mish, and expand it by way of Softplus, Relu and Max.
// The limit also ends cycles, such as Equal by GreaterOrEqual by Equal.
constexpr int kMaxDepth = 5;
constexpr int64_t kMaxSizes = 64;

std::optional<Cure> Search(const Node& node, const Shapes& shapes, HasKernel has_kernel, int depth);

// The model must still run on ONNX Runtime's CPU provider, whose Where has few types.
bool IsPortable(const Node& node, const Shapes& shapes) {
  if (!node.Is("Where")) return true;
  const DType dtype = shapes[*node.output()].dtype;
  return (IsFloat(dtype) && dtype != DType::kBFloat16) || dtype == DType::kInt32 ||
         dtype == DType::kInt64 || dtype == DType::kUint8;
}

// Cures in turn the nodes of `draft` that have no kernel.
bool Complete(const Draft& draft, HasKernel has_kernel, int depth) {
  const absl::StatusOr<Shapes> shapes = draft.Check();
  if (!shapes.ok()) return false;
  std::vector<std::pair<Node*, Cure>> cures;
  for (Node& node : draft.model().graph().nodes()) {
    if (has_kernel(node, *shapes) && IsPortable(node, *shapes)) continue;
    if (BelongsOnHost(node, *shapes) && !node.output()->is_output()) continue;
    std::optional<Cure> cure = Search(node, *shapes, has_kernel, depth + 1);
    if (!cure) return false;
    cures.emplace_back(&node, *std::move(cure));
  }
  Namer namer(draft.model().graph());
  for (const auto& [node, cure] : cures) cure.draft.Replace(*node, namer);
  return true;
}

std::optional<Cure> Search(const Node& node, const Shapes& shapes, HasKernel has_kernel,
                           int depth) {
  if (depth == kMaxDepth || !node.domain.empty() || !node.subgraphs().empty()) return std::nullopt;
  bool has_half = false;
  for (const Value* input : node.inputs()) {
    if (input == nullptr) continue;
    if (!shapes[*input].is_tensor() || shapes[*input].dtype == DType::kUndefined) return {};
    has_half |= IsHalf(shapes[*input].dtype);
  }
  // A kernel between two casts is quicker than an expansion.
  std::vector<Draft> widened = Widen(node, shapes);
  for (Draft& draft : widened) {
    if (Complete(draft, has_kernel, kMaxDepth - 1)) return Cure{std::move(draft), true};
  }
  std::optional<Draft> draft = ExpandByFormula(node, shapes, node.opset());
  if (draft && Complete(*draft, has_kernel, depth)) return Cure{*std::move(draft)};
  if (!has_half) {
    draft = ExpandByFunction(node, shapes, node.opset());
    if (draft && Complete(*draft, has_kernel, depth)) return Cure{*std::move(draft)};
  } else if (!widened.empty() && Complete(widened[0], has_kernel, depth)) {
    return Cure{std::move(widened[0])};
  }
  return std::nullopt;
}

}  // namespace

std::optional<Cure> FindCure(const Node& node, const Shapes& shapes, HasKernel has_kernel) {
  // Before opset 7, operators broadcast only on request.
  if (node.opset() < 7) return std::nullopt;
  return Search(node, shapes, has_kernel, /*depth=*/0);
}

std::optional<std::string> DescribeCure(const Node& node, const Shapes& shapes,
                                        const TargetTable& target) {
  const std::optional<Cure> cure = FindCure(
      node, shapes,
      [&](const Node& part, const Shapes& facts) { return MatchKernel(target, part, facts).ok(); });
  if (!cure) return std::nullopt;
  std::set<std::string> ops;
  for (const Node& part : cure->draft.model().graph().nodes()) ops.insert(part.op);
  return absl::StrJoin(ops, ", ");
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

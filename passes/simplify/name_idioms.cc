// What exporters spell out, and targets have a better kernel for, gets its own operator.
#include "onnxopt/axes.h"
#include "passes/simplify/rewrites.h"

namespace onnxopt {
namespace {

// ReduceMean over the height and width of an image that has both.
bool NameGlobalAveragePool(Match& m, Rewriter& r) {
  Node& node = m.root();
  const Shape* shape = r.shape(node.input(0));
  const std::optional<Dims> listed = IntsOf(r, node, 1, "axes");
  const DType dtype = r.fact(*node.output()).dtype;
  if (shape == nullptr || shape->size() != 4 || !listed || node.GetInt("keepdims", 1) == 0 ||
      (dtype != DType::kFloat32 && dtype != DType::kFloat16)) {
    return r.Decline("it keeps no four axes of floats");
  }
  const absl::StatusOr<Axes> axes = NormalizeAxes(*listed, 4);
  if (!axes.ok() || (*axes != Axes{2, 3} && *axes != Axes{3, 2})) {
    return r.Decline("its axes are not 2 and 3");
  }
  for (int axis = 1; axis < 4; ++axis) {
    if ((*shape)[axis].lower_bound() < 1) return r.Decline("axis ", axis, " may be empty");
  }
  return r.Become(node, "GlobalAveragePool", {node.input(0)});
}

bool NameCast(Match& m, Rewriter& r) {
  Node& node = m.root();
  const DType dtype = r.fact(*node.output()).dtype;
  if (dtype == DType::kUndefined) return r.Decline("its type is not known");
  std::vector<Attribute> attributes(node.attributes().begin(), node.attributes().end());
  attributes.push_back({"to", static_cast<int64_t>(dtype)});
  return r.Become(node, "Cast", {node.input(0)}, std::move(attributes));
}

}  // namespace

absl::Status NameIdioms(Rewriter& r, WeightBudget& /*budget*/) {
  const Capture x, like, y;
  const Pattern gate = Op("HardSigmoid", x).With("alpha", 1.0F / 6).With("beta", 0.5F);
  const auto name_hard_swish = [=](Match& m, Rewriter& r) {
    if (r.opset() < 14) return r.Decline("HardSwish needs opset 14");
    return r.Become(m.root(), "HardSwish", {m[x]});
  };
  return SweepAs(r, "named idioms",
                 {{"name-global-pool", Op("ReduceMean", x, Rest()).As(y), NameGlobalAveragePool},
                  {"name-hard-swish", Op("Mul", x, OneUse(gate)), name_hard_swish},
                  {"name-cast", Op("CastLike", x, like).As(y), NameCast}});
}

}  // namespace onnxopt

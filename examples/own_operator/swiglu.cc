// SwiGlu splits the last axis in halves a and b, and gives a * sigmoid(a) * b.
#include "swiglu.h"

#include "onnxopt/rewrite.h"
#include "onnxopt/status.h"
#include "onnxopt/target.h"

namespace {

using onnxopt::Op;
using onnxopt::Value;

absl::Status Infer(onnxopt::Site& site) {
  RETURN_IF_ERROR(site.CheckRank(0, 1, 8));
  std::optional<onnxopt::Shape> shape = site[0].shape;
  if (shape) {
    if (Differ(FloorMod(shape->back(), 2), 0)) return onnxopt::Invalid("its last axis is odd");
    shape->back() = FloorDiv(shape->back(), 2);
  }
  return site.Set(shape);
}

Value* Expand(onnxopt::Expansion& b) {
  b.UseOpset(18);
  const onnxopt::Node& halves =
      b.AddNode("Split", {b.input(0)}, 2, {{"axis", int64_t{-1}}, {"num_outputs", int64_t{2}}});
  Value* gate = b.Op("Mul", halves.output(0), b.Op("Sigmoid", halves.output(0)));
  return b.Op("Mul", gate, halves.output(1));
}

onnxopt::Rule Introduce() {
  const onnxopt::Capture x, a, b;
  const onnxopt::Pattern split = Op("Split", x).With("axis", -1).With("num_outputs", 2);
  return {.name = "name-swiglu",
          .match = Op("Mul", OneUse(Op("Mul", split.As(a), OneUse(Op("Sigmoid", a)))),
                      split.Output(1).As(b)),
          .apply = [=](const onnxopt::Match& m, onnxopt::Rewriter& r) {
            if (!r.SameShape(m[a], m[b])) return r.Decline("the halves may differ");
            return r.Replace(m.root(), r.Add("com.example:SwiGlu", {m[x]}));
          }};
}

}  // namespace

absl::Status AddSwiGlu(onnxopt::Extensions& extensions) {
  extensions.ops.Add({.name = "com.example:SwiGlu", .infer = Infer, .cost = {8}, .expand = Expand});
  extensions.rules.Add(Introduce());
  ASSIGN_OR_RETURN(extensions.targets.emplace_back(), onnxopt::Target::Parse(R"({
    "format": 1, "name": "board", "extends": "hip-amd", "ops": {"com.example:SwiGlu": "float"}})"));
  return absl::OkStatus();
}

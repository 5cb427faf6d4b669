// What the golden tests of --extension load.
#include "onnxopt/plugin.h"

ONNXOPT_EXTENSION(extensions) {
  using onnxopt::Op;
  extensions.ops.Add(
      {.name = "sample:Square",
       .traits = onnxopt::kElementwise,
       .expand = [](onnxopt::Expansion& b) { return b.Op("Mul", b.input(0), b.input(0)); },
       .expression = "$0 * $0"});
  const onnxopt::Capture x;
  extensions.rules.Add({.name = "name-square",
                        .match = Op("Pow", x, onnxopt::Scalar(2)),
                        .apply =
                            [=](const onnxopt::Match& m, onnxopt::Rewriter& r) {
                              if (!r.SameShape(m[x], m.root().output()))
                                return r.Decline("it adds an axis");
                              return r.Replace(m.root(), r.Add("sample:Square", {m[x]}));
                            },
                        .summary = "Rewrites Pow(x, 2) as Square(x)."});
  return absl::OkStatus();
}

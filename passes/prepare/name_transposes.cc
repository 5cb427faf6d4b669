// name-transposes: PyTorch swaps the last two axes of keys by Reshape, Transpose and Reshape, with
// the samples and the heads as one axis in between. Attention can take in only a plain Transpose.
//
// A size of zero means something else to Reshape, so no fact of all inputs shows what the three do.
// Those of inputs that are not empty do, and an empty tensor has no elements to misplace.
#include <algorithm>

#include "onnxopt/extensions.h"
#include "onnxopt/rewrite.h"
#include "onnxopt/status.h"

namespace onnxopt {
namespace {

struct NameTransposes : Pass {
  Info info() const override {
    return {"name-transposes", "Makes one Transpose of the Reshapes around one, at any sizes.",
            Stage::kPlain, Stage::kPlain};
  }

  absl::Status Run(Model& model, PassContext& context) const override {
    const Capture x, flat;
    const Pattern swapped = Op("Transpose", Op("Reshape", x, Rest()).As(flat))
                                .With("perm", std::vector<int64_t>{0, 2, 1});
    const Pattern pattern = Op("Reshape", OneUse(swapped), Rest());
    const Shapes none;
    const bool applies = AnyNode(model.graph(), [&](Node& node) {
      return pattern.MayStartAt(node) && Match(none).Start(pattern, node);
    });
    const absl::StatusOr<Shapes> facts = applies ? InferNonEmptyShapes(model) : Unsupported();
    if (!facts.ok()) return absl::OkStatus();

    const auto apply = [&](Match& m, Rewriter& r) {
      const std::optional<Shape>& from = (*facts)[*m[x]].shape;
      const std::optional<Shape>& between = (*facts)[*m[flat]].shape;
      if (!from || from->size() != 4 || !between || between->size() != 3 ||
          absl::MakeSpan(*between).last(2) != absl::MakeSpan(*from).last(2) ||
          (*facts)[*m.root().output()].shape !=
              Shape{(*from)[0], (*from)[1], (*from)[3], (*from)[2]}) {
        return r.Decline("it does more than swap two axes");
      }
      return r.Replace(m.root(),
                       r.Add("Transpose", {m[x]}, {{"perm", std::vector<int64_t>{0, 1, 3, 2}}}));
    };
    const uint64_t revision = model.revision();
    RETURN_IF_ERROR(Rewriter(model, context)
                        .Sweep({{.name = "name-transposes",
                                 .match = pattern,
                                 .apply = apply,
                                 .statistic = "transposes"}}));
    if (model.revision() == revision) return absl::OkStatus();
    ASSIGN_OR_RETURN(const auto remove_dead, context.extensions().passes.Create("remove-dead"));
    return remove_dead->Run(model, context);
  }
};

}  // namespace

std::unique_ptr<Pass> MakeNameTransposes() { return std::make_unique<NameTransposes>(); }

}  // namespace onnxopt

#include "onnxopt/analyses.h"

#include "onnxopt/op.h"
#include "onnxopt/status.h"

namespace onnxopt {
namespace {

struct AgreedShapes {
  static absl::StatusOr<AgreedShapes> Of(const Model& model, Analyses& analyses) {
    ASSIGN_OR_RETURN(std::shared_ptr<const Shapes> all, analyses.Symbolic(model));
    // Most models have no dispute, and share their facts with the passes that follow.
    const bool disputed = AnyNode(model.graph(), [&](const Node& node) {
      return FindDispute({node, *all}) || model.FindFunction(node) != nullptr;
    });
    if (!disputed) return AgreedShapes{std::move(all)};
    ASSIGN_OR_RETURN(Shapes agreed, InferAgreedShapes(model));
    return AgreedShapes{std::make_shared<Shapes>(std::move(agreed))};
  }

  std::shared_ptr<const Shapes> shapes;
};

}  // namespace

absl::StatusOr<std::shared_ptr<const Shapes>> Analyses::Agreed(const Model& model) {
  ASSIGN_OR_RETURN(const auto agreed, Get<AgreedShapes>(model));
  return agreed->shapes;
}

absl::StatusOr<std::shared_ptr<const Shapes>> Analyses::Bound(const Model& model) {
  ASSIGN_OR_RETURN(const InputShapes inputs, BoundInputShapes(model, options_));
  return At(model, inputs);
}

absl::StatusOr<std::shared_ptr<const Shapes>> Analyses::At(const Model& model,
                                                           const InputShapes& inputs) {
  return Cached<Shapes>(model, inputs, [&] { return InferShapes(model, inputs); });
}

std::shared_ptr<const void> Analyses::Find(const Model& model, std::type_index type,
                                           const InputShapes& inputs) {
  if (model_ != &model || revision_ != model.revision()) Clear();
  model_ = &model;
  revision_ = model.revision();
  for (const Entry& entry : cache_) {
    if (entry.type == type && entry.inputs == inputs) return entry.result;
  }
  return nullptr;
}

}  // namespace onnxopt

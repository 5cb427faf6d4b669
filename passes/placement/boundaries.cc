// find-boundaries, and the analysis behind it.
#include "passes/placement/boundaries.h"

#include "ir/support/text.h"
#include "onnxopt/pass.h"
#include "onnxopt/status.h"

namespace onnxopt {
namespace {

struct FindBoundariesPass : Pass {
  // Accepts a plain model only to name the first node that has no device.
  Info info() const override {
    return {"find-boundaries",
            "Counts the values that are read on the side where they do not live."};
  }
  std::vector<PassOption> options() override { return {{"list", &list, "Name each in a note."}}; }

  absl::Status Run(Model& model, PassContext& context) const override {
    ASSIGN_OR_RETURN(const std::vector<Boundary> boundaries, FindBoundaries(model));
    for (const Boundary& boundary : boundaries) {
      context.Count(boundary.is_upload() ? "uploads" : boundary.gpu ? "peer-copies" : "downloads");
      if (!list) continue;
      const std::string place = !boundary.gpu          ? "the host"
                                : model.plan.gpus == 1 ? "the GPU"
                                                       : absl::StrCat("GPU ", *boundary.gpu);
      context.Note(absl::StrCat("'", Printable(boundary.value->name), "' crosses to ", place,
                                " for ", boundary.far_uses.front().node->Describe()));
    }
    return absl::OkStatus();
  }

  bool list = false;
};

}  // namespace

absl::StatusOr<std::vector<Boundary>> FindBoundaries(const Model& model) {
  const Node* unassigned = nullptr;
  std::vector<Boundary> boundaries;
  // By value, and by the host or a GPU.
  const size_t places = model.plan.gpus + 1;
  std::vector<int> positions(model.value_id_limit() * places, -1);
  ForEachReader(model.graph(), [&](Node& node) {
    if (unassigned != nullptr) return;
    if ((node.plan.target.empty() && !node.is_return()) ||
        std::ssize(node.plan.reads) != node.num_inputs()) {
      unassigned = &node;
      return;
    }
    for (int slot = 0; slot < node.num_inputs(); ++slot) {
      Value* value = node.input(slot);
      if (value == nullptr || value->is_weight()) continue;
      const Access access = node.plan.reads[slot];
      const int from = value->plan.side == Side::kGpu ? value->plan.gpu + 1 : 0;
      const int to = access == Access::kGpu ? node.plan.GpuOf(slot) + 1 : 0;
      if (access == Access::kShape || from == to) continue;
      int& position = positions[value->id() * places + to];
      if (position < 0) {
        position = static_cast<int>(boundaries.size());
        boundaries.push_back({value, {}, to > 0 ? std::optional(to - 1) : std::nullopt});
      }
      boundaries[position].far_uses.push_back({&node, slot});
    }
  });
  if (unassigned == nullptr) return boundaries;
  return absl::FailedPreconditionError(absl::StrCat(
      "no device is assigned to ", unassigned->Describe(), "; this needs assign-devices first"));
}

std::unique_ptr<Pass> MakeFindBoundaries() { return std::make_unique<FindBoundariesPass>(); }

}  // namespace onnxopt

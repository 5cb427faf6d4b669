// insert-copies: gives each value that crosses a boundary one copy, shared by all its readers on
// the far side.
#include <algorithm>

#include "onnxopt/edit.h"
#include "onnxopt/pass.h"
#include "onnxopt/status.h"
#include "passes/placement/boundaries.h"
#include "passes/planning/plan_nodes.h"
#include "passes/prepare/normalize.h"

namespace onnxopt {
namespace {

// The node before which the copy stands. That is in the value's own graph, so readers in any number
// of branches and loops share it. A download starts as early as it can, since the host will wait
// for it, as does a copy to another GPU. An upload starts as late as it can, since it takes up GPU
// memory.
Node* PlaceOf(const Boundary& boundary) {
  const Value& value = *boundary.value;
  if (boundary.is_upload()) return AncestorIn(value.graph(), *boundary.far_uses.front().node);
  return (value.producer() != nullptr ? *value.producer() : value.graph().return_node()).next();
}

// The target of the GPU node that writes or first reads the value.
const std::string& TargetOf(const Boundary& boundary, const Model& model) {
  const Node* user =
      boundary.is_upload() ? boundary.far_uses.front().node : boundary.value->producer();
  const bool on_gpu = user != nullptr && !user->is_return() && user->plan.side == Side::kGpu;
  return on_gpu ? user->plan.target : model.plan.targets.front();
}

struct CopyKind {
  const char* op;
  const char* prefix;  // Of the node's name.
  const char* reason;
};

CopyKind KindOf(const Boundary& boundary) {
  if (boundary.is_upload()) return {kUploadOp, "upload_", "the GPU needs the value"};
  if (boundary.is_peer_copy()) return {kPeerCopyOp, "send_", "another GPU needs the value"};
  return {kDownloadOp, "download_", "the host needs the value"};
}

void AddCopy(const Boundary& boundary, Node* before, const Shapes& shapes, Namer& namer) {
  Value& value = *boundary.value;
  Model& model = value.graph().model();
  const bool upload = boundary.is_upload();
  const CopyKind kind = KindOf(boundary);
  Node& node = value.graph().AddNode(kind.op, {&value}, {}, before);
  node.domain = kPlanDomain;
  node.name = namer.NodeName(absl::StrCat(kind.prefix, value.name));
  node.plan.target = TargetOf(boundary, model);
  node.plan.side = Side::kGpu;
  node.plan.gpu = upload ? boundary.gpu.value_or(0) : value.plan.gpu;
  node.plan.reason = kind.reason;
  node.plan.reads = {upload ? Access::kHost : Access::kGpu};
  node.overload = EnsureIdentityFunction(model, node.op, shapes[value].dtype);

  Value& copy = node.AddOutput("");
  copy.type = value.type;
  copy.plan.side = boundary.gpu ? Side::kGpu : Side::kHost;
  copy.plan.gpu = boundary.gpu.value_or(0);
  for (const Use use : boundary.far_uses) use.Set(&copy);

  // The model's outputs keep their names, so there it is the original that gets a new one.
  const bool is_result = boundary.far_uses.back().node == &model.graph().return_node();
  Value& renamed = is_result ? value : copy;
  copy.name = value.name;
  ForgetAxisNames(renamed);
  std::string name = absl::StrCat(value.name, renamed.plan.side == Side::kGpu ? "_gpu" : "_host");
  if (renamed.plan.gpu > 0) absl::StrAppend(&name, renamed.plan.gpu);
  renamed.name = namer.ValueName(name);
  if (is_result) std::swap(copy.annotations, value.annotations);
}

struct InsertCopies : Pass {
  Info info() const override {
    return {"insert-copies", "Gives each value that crosses a boundary one copy."};
  }

  absl::Status Run(Model& model, PassContext& context) const override {
    ASSIGN_OR_RETURN(std::vector<Boundary> boundaries, FindBoundaries(model));
    if (!boundaries.empty() && model.plan.targets.empty()) {
      return Invalid("the plan uses a GPU but names no target; run assign-devices again");
    }
    // Where both stand between the same two nodes, a download comes first.
    std::ranges::stable_sort(boundaries, {}, &Boundary::is_upload);
    std::vector<Node*> places;
    places.reserve(boundaries.size());
    for (const Boundary& boundary : boundaries) places.push_back(PlaceOf(boundary));
    // Only types of under 8 bits matter here, and older opsets have none.
    constexpr int kPackedTypesOpset = 21;
    auto shapes = std::make_shared<const Shapes>();
    if (!boundaries.empty() && model.opset() >= kPackedTypesOpset) {
      ASSIGN_OR_RETURN(shapes, context.analyses().Symbolic(model));
    }
    Namer namer(model.graph());
    for (size_t index = 0; index < boundaries.size(); ++index) {
      AddCopy(boundaries[index], places[index], *shapes, namer);
      context.Count("copies");
    }
    model.plan.stage = std::max(model.plan.stage, Stage::kCopied);
    return absl::OkStatus();
  }
};

}  // namespace

std::unique_ptr<Pass> MakeInsertCopies() { return std::make_unique<InsertCopies>(); }

}  // namespace onnxopt

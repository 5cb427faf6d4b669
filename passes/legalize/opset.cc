// Most new versions of an operator only admit more types or add an attribute, and ONNX's schemas
// tell whether a node fits one. This file knows the other changes: attributes that became inputs,
// and the few places where the same text came to mean something else.
//
// ONNX's own converter is not used: it lacks many steps down, drops local functions, and relabels
// nodes whose meaning changed.
#include "passes/legalize/opset.h"

#include <algorithm>

#include "ir/onnx/schemas.h"
#include "ir/ops/elementwise.h"
#include "ir/support/op_list.h"
#include "onnxopt/elements.h"
#include "onnxopt/status.h"
#include "passes/legalize/rewrites.h"
#include "passes/rewrite/disputes.h"

namespace onnxopt {
namespace {

// Below this opset, axes and indices are not always free to be negative, nor inputs to be absent.
constexpr int kLowestSafeOpset = 13;
constexpr int kFirstWithBroadcasting = 7;
constexpr std::string_view kAlwaysTheSame =
    "Abs Add And Cast Div Equal Erf Exp Greater HardSigmoid Identity Less Log Max Min Mul Neg Not "
    "Or Pow Relu Softplus Sqrt Sub Sum Tanh Where";

struct MovedAttribute {
  std::string_view ops;
  int opset;  // The first at which it is an input.
  std::string_view name;
  int slot;
};

constexpr MovedAttribute kMovedAttributes[] = {
    {"Upsample", 9, "scales", 1},
    {"Slice", 10, "starts", 1},
    {"Slice", 10, "ends", 2},
    {"Slice", 10, "axes", 3},
    {"TopK", 10, "k", 1},
    {"Clip", 11, "min", 1},
    {"Clip", 11, "max", 2},
    {"Pad", 11, "pads", 1},
    {"Pad", 11, "value", 2},
    {"Dropout", 12, "ratio", 1},
    {"Split", 13, "split", 1},
    {"ReduceSum Squeeze Unsqueeze", 13, "axes", 1},
    {"ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd "
     "ReduceSumSquare",
     18, "axes", 1},
};

// Whether an attribute asks for nothing that the operator did not do before it had it.
bool IsNeutral(const Node& node, const Attribute& attribute, DType result) {
  const std::string& name = attribute.name;
  if (IsAmong(name, "saturate round_mode")) return !IsFloat(result) || BitWidth(result) > 8;
  if (IsAmong(name,
              "allowzero antialias block_size layout noop_with_empty_axes output_dtype "
              "precision start training_mode")) {
    return node.GetInt(name, -1) == 0;
  }
  if (name == "dilations") {
    return std::ranges::all_of(node.GetInts(name), [](int64_t step) { return step == 1; });
  }
  if (name == "spatial") return node.GetInt(name, -1) == 1;
  if (name == "keep_aspect_ratio_policy") return node.GetString(name, "") == "stretch";
  return name == "reduction" && node.op.starts_with("Scatter") &&
         node.GetString(name, "") == "none";
}

// Drafts one node at another opset.
class Translator {
 public:
  Translator(const Node& node, const Shapes& shapes, int opset)
      : shapes_(shapes),
        original_(node),
        from_(node.opset()),
        to_(opset),
        draft_(node, shapes, opset),
        node_(draft_.AddLike(node, draft_.inputs())) {}

  absl::StatusOr<Draft> Translate() && {
    if (!SinceVersion("", node_.op, to_) && !IsAmong(node_.op, "Scatter Upsample")) {
      return Unsupported("the operator does not exist there");
    }
    if (const std::optional<Dispute> dispute = FindDispute({original_, shapes_})) {
      return Unsupported("runtimes disagree on ", dispute->subject);
    }
    // Before ONNX defined them, ONNX Runtime had some of its operators, and only these two alike.
    const bool defined = SinceVersion("", node_.op, from_) ||
                         (IsAmong(node_.op, "LayerNormalization ThresholdedRelu") &&
                          original_.graph().model().FindFunction(original_) == nullptr);
    if (!defined || std::min(from_, to_) < kFirstWithBroadcasting ||
        (to_ < std::min(from_, kLowestSafeOpset) && !IsAmong(node_.op, kAlwaysTheSame))) {
      return Unsupported("its meaning is not known to be the same there");
    }
    for (const MovedAttribute& moved : kMovedAttributes) {
      if (!Crosses(moved.opset) || !IsAmong(node_.op, moved.ops)) continue;
      RETURN_IF_ERROR(to_ > from_ ? MakeInput(moved) : MakeAttribute(moved));
    }
    RETURN_IF_ERROR(KeepMeaning());
    const DType result = original_.output() ? shapes_[*original_.output()].dtype : DType();
    for (const Attribute& attribute : original_.attributes()) {
      if (IsNeutral(original_, attribute, result)) node_.RemoveAttribute(attribute.name);
    }
    while (node_.num_inputs() > 0 && node_.inputs().back() == nullptr) {
      node_.RemoveInput(node_.num_inputs() - 1);
    }
    draft_.Return(node_.outputs());
    ASSIGN_OR_RETURN(const Shapes drafted, draft_.Check());
    for (const Node& moved : draft_.model().graph().nodes()) {
      const std::optional<Dispute> dispute = FindDispute({moved, drafted});
      if (dispute) return Unsupported("runtimes disagree there on ", dispute->subject);
    }
    return std::move(draft_);
  }

 private:
  bool Crosses(int opset) const { return (from_ < opset) != (to_ < opset); }
  const Fact& data() const { return shapes_[*original_.input(0)]; }

  absl::Status MakeInput(const MovedAttribute& moved) {
    Value* input = nullptr;
    if (const auto* integers = node_.Get<std::vector<int64_t>>(moved.name)) {
      input = draft_.Ints(*integers);
    } else if (const auto* integer = node_.Get<int64_t>(moved.name)) {
      input = draft_.Ints({*integer});
    } else if (const auto* reals = node_.Get<std::vector<float>>(moved.name)) {
      input = draft_.Constant(Tensor::Of(DType::kFloat32, {std::ssize(*reals)}, *reals));
    } else if (const auto* real = node_.Get<float>(moved.name)) {
      if (!IsNumeric(data().dtype)) return Unsupported("its element type is unknown");
      input = draft_.Scalar(data().dtype, *real);
    } else if (node_.op == "Clip" && data().dtype == DType::kFloat64) {
      const double limit = ClipLimit(original_, data().dtype);
      input = draft_.Scalar(data().dtype, moved.name == "min" ? -limit : limit);
    }
    if (input != nullptr) node_.SetInput(moved.slot, input);
    node_.RemoveAttribute(moved.name);
    return absl::OkStatus();
  }

  // Only lists of integers became inputs after kLowestSafeOpset.
  absl::Status MakeAttribute(const MovedAttribute& moved) {
    const Value* input = node_.input(moved.slot);
    if (input == nullptr) return absl::OkStatus();
    if (input->constant() == nullptr) return Unsupported("its ", moved.name, " are no constants");
    ASSIGN_OR_RETURN(std::vector<int64_t> values, ReadInt64s(*input->constant()));
    node_.RemoveInput(moved.slot);
    if (values.empty()) return absl::OkStatus();
    node_.RemoveAttribute("noop_with_empty_axes");
    node_.SetAttribute({std::string(moved.name), std::move(values)});
    return absl::OkStatus();
  }

  absl::Status KeepMeaning() {
    const std::string op = node_.op;
    if (IsAmong(op, "Softmax LogSoftmax Hardmax") && Crosses(13)) return KeepSoftmaxAxis();
    if (IsAmong(op, "Upsample Resize") && from_ < 11 && to_ >= 10) return KeepResizing();
    if (op == "Split" && Crosses(18)) return KeepEqualParts();
    if (op == "Scatter" && to_ >= 11) node_.op = "ScatterElements";
    if (op == "GridSample" && Crosses(20)) return KeepSampling();
    if (op == "RoiAlign" && Crosses(16)) return KeepAlignment();
    if (IsAmong(op, "Max Min Sum") && to_ < 8 && from_ >= 8 && node_.num_inputs() > 1) {
      return Unsupported("it does not broadcast there");
    }
    const std::string_view reduction = node_.GetString("reduction", "");
    if ((op == "DFT" && Crosses(20)) || (op == "GroupNormalization" && Crosses(21)) ||
        (op == "BatchNormalization" && Crosses(14) && node_.num_outputs() > 1) ||
        (op == "Dropout" && Crosses(10) && node_.num_outputs() > 1)) {
      return Unsupported("the operator's meaning changed in between");
    }
    if ((to_ < 18 && (reduction == "max" || reduction == "min")) ||
        (to_ < 19 && (node_.GetString("mode", "") == "wrap" ||
                      node_.GetString(kCoordinates, "") == "half_pixel_symmetric")) ||
        (Crosses(13) && node_.GetString(kCoordinates, "") == "tf_half_pixel_for_nn")) {
      return Unsupported("its mode does not exist there");
    }
    return absl::OkStatus();
  }

  // Up to opset 12 these work over all axes from `axis` on, and later over that one alone.
  absl::Status KeepSoftmaxAxis() {
    const int64_t axis = node_.GetInt("axis", 1);
    const int64_t rank = data().shape ? std::ssize(*data().shape) : 0;
    bool alone = axis == -1 || (-rank <= axis && axis < rank);
    for (int64_t later = (axis < 0 ? axis + rank : axis) + 1; alone && later < rank; ++later) {
      alone = (*data().shape)[later] == Dim(1);
    }
    if (!alone) return Unsupported("it works over several axes, which opset 13 cannot say");
    node_.SetAttribute({"axis", axis});
    return absl::OkStatus();
  }

  absl::Status KeepResizing() {
    node_.op = "Resize";
    if (to_ < 11) return absl::OkStatus();
    Value* scales = node_.input(1);
    node_.SetInput(1, to_ < 13 ? draft_.Constant(DType::kFloat32, {0}, {}) : nullptr);
    node_.SetInput(2, scales);
    node_.SetAttribute({kCoordinates, std::string("asymmetric")});
    if (node_.GetString("mode", "nearest") != "nearest") return absl::OkStatus();
    node_.SetAttribute({"nearest_mode", std::string("floor")});
    if (original_.op == "Upsample") return absl::OkStatus();
    if (scales != nullptr && scales->constant() != nullptr) {
      ASSIGN_OR_RETURN(const std::vector<double> factors, ReadDoubles(*scales->constant()));
      if (std::ranges::all_of(factors, [](double f) { return f >= 1; })) return absl::OkStatus();
    }
    return Unsupported("it may shrink an axis, and then rounds as no later mode does");
  }

  absl::Status KeepEqualParts() {
    if (node_.input(1) != nullptr) return absl::OkStatus();
    const int64_t parts = node_.num_outputs();
    if (to_ > from_) {
      node_.SetAttribute({"num_outputs", parts});
      return absl::OkStatus();
    }
    const int64_t rank = data().shape ? std::ssize(*data().shape) : 0;
    const int64_t axis = node_.GetInt("axis", 0) + (node_.GetInt("axis", 0) < 0 ? rank : 0);
    std::vector<int64_t> sizes;
    for (const Value* part : original_.outputs()) {
      const bool known = part != nullptr && shapes_[*part].shape && axis >= 0 && axis < rank;
      sizes.push_back(known ? (*shapes_[*part].shape)[axis].constant().value_or(-1) : -1);
    }
    if (std::ranges::count(sizes, -1) > 0) return Unsupported("its parts may be unequal");
    node_.RemoveAttribute("num_outputs");
    node_.SetInput(1, draft_.Ints(sizes));
    return absl::OkStatus();
  }

  absl::Status KeepSampling() {
    if (to_ < from_ && (!data().shape || data().shape->size() != 4)) {
      return Unsupported("only images are sampled there");
    }
    const std::string mode(node_.GetString("mode", ""));
    if (mode.empty() || mode == "nearest") return absl::OkStatus();
    node_.SetAttribute({"mode", to_ < from_ ? "bi" + mode : mode.substr(2)});
    return absl::OkStatus();
  }

  absl::Status KeepAlignment() {
    const std::string old_mode = "output_half_pixel";
    if (to_ > from_) {
      node_.SetAttribute({kCoordinates, old_mode});
    } else if (node_.GetString(kCoordinates, "") == old_mode) {
      node_.RemoveAttribute(kCoordinates);
    } else {
      return Unsupported("its half-pixel coordinates do not exist there");
    }
    return absl::OkStatus();
  }

  static constexpr char kCoordinates[] = "coordinate_transformation_mode";

  const Shapes& shapes_;
  const Node& original_;
  const int from_;
  const int to_;
  Draft draft_;
  Node& node_;
};

bool Changes(const Node& node, int opset) {
  if (!node.domain.empty() || opset == node.opset()) return false;
  if (node.Is("Constant")) return opset < kLowestSafeOpset && !node.FindAttribute("value");
  const std::optional<int> since = SinceVersion("", node.op, node.opset());
  if (since != SinceVersion("", node.op, opset)) return true;
  // Of an operator that ONNX does not define, nobody knows at which opsets it exists, unless the
  // model defines it. ONNX Runtime has this one at all of them.
  return !since && node.graph().model().FindFunction(node) == nullptr &&
         node.op != "SimplifiedLayerNormalization";
}

absl::StatusOr<Draft> DraftAt(const Node& node, const Shapes& shapes, int opset, Missing missing) {
  absl::StatusOr<Draft> draft = Translator(node, shapes, opset).Translate();
  if (draft.ok() || missing == Missing::kRefuse || !SinceVersion("", node.op, node.opset()) ||
      std::min(opset, node.opset()) < kFirstWithBroadcasting) {
    return draft;
  }
  for (const auto expand : {ExpandByFormula, ExpandByFunction}) {
    std::optional<Draft> expansion = expand(node, shapes, opset);
    if (expansion && expansion->Check().ok()) return *std::move(expansion);
  }
  // Half precision is expanded in float.
  std::vector<Draft> widened = Widen(node, shapes);
  if (widened.empty() || !IsHalf(shapes[*node.input(0)].dtype)) return draft;
  const absl::StatusOr<Shapes> wide = InferShapes(widened[0].model());
  if (!wide.ok() || !MoveToOpset(widened[0].model(), *wide, opset, missing).ok()) return draft;
  return std::move(widened[0]);
}

}  // namespace

absl::Status MoveToOpset(Model& model, const Shapes& shapes, int opset, Missing missing) {
  for (const auto& function : model.functions()) {
    bool changes = false;
    ForEachNode(function->body, [&](const Node& node) { changes |= Changes(node, opset); });
    if (changes) return Unsupported("function ", function->name, " would change; inline it first");
  }
  std::vector<Node*> changed;
  ForEachNode(model.graph(), [&](Node& node) {
    if (Changes(node, opset)) changed.push_back(&node);
  });
  std::vector<std::pair<Node*, Draft>> drafts;
  for (Node* node : changed) {
    if (!node->subgraphs().empty()) {
      // Control flow only came to admit more types, but for Scan's batch axis at opset 8.
      const int least = opset < model.opset() ? kLowestSafeOpset : (node->Is("Scan") ? 9 : 1);
      if (std::min(opset, model.opset()) >= least && SinceVersion("", node->op, opset)) continue;
      return Unsupported(node->Describe(), ": the operator's meaning changed in between");
    }
    absl::StatusOr<Draft> draft = DraftAt(*node, shapes, opset, missing);
    if (!draft.ok()) return Within(node->Describe(), draft.status());
    drafts.emplace_back(node, *std::move(draft));
  }

  Namer namer(model.graph());
  for (const auto& [node, draft] : drafts) draft.Replace(*node, namer);
  model.SetOpset("", opset);
  for (const auto& function : model.functions()) {
    for (OpsetImport& entry : function->opsets) {
      if (entry.domain.empty() || entry.domain == "ai.onnx") entry.version = opset;
    }
  }
  model.Touch();
  return absl::OkStatus();
}

}  // namespace onnxopt

#include "passes/report/plan_view.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "ir/core/plan_metadata.h"
#include "ir/shapes/ranges.h"
#include "ir/support/text.h"
#include "onnxopt/analyses.h"
#include "onnxopt/op.h"
#include "onnxopt/status.h"
#include "passes/manager/given_sizes.h"
#include "passes/placement/boundaries.h"
#include "passes/targets/reasons.h"
#include "passes/targets/target_set.h"

namespace onnxopt {
namespace {

bool IsModelInput(const Value& value) {
  return value.is_input() && value.graph().parent() == nullptr;
}
bool IsModelOutput(const Value& value) {
  return value.graph().parent() == nullptr && value.is_output();
}

std::vector<CopyView> FindCopies(const Model& model, const Shapes& shapes) {
  std::vector<CopyView> copies;
  std::vector<int> positions(model.value_id_limit(), -1);
  ForEachReader(model.graph(), [&](Node& node) {
    for (int slot = 0; slot < std::ssize(node.plan.reads); ++slot) {
      if (node.plan.reads[slot] == Access::kShape || node.input(slot) == nullptr) continue;
      const int position = positions[node.input(slot)->id()];
      if (position < 0 || copies[position].reader != nullptr) continue;
      copies[position].reader = node.is_return() ? node.graph().parent() : &node;
      if (!node.is_return()) copies[position].reader_slot = slot;
    }
    if (!IsCopy(node) || node.input(0) == nullptr || node.output() == nullptr) return;
    const Value& value = *node.input(0);
    positions[node.output()->id()] = static_cast<int>(copies.size());
    CopyView& copy = copies.emplace_back();
    copy.node = &node;
    if (IsUpload(node) && IsModelInput(value)) copy.kind = CopyView::Kind::kInput;
    if (IsDownload(node) && (IsModelOutput(value) || IsModelOutput(*node.output()))) {
      copy.kind = CopyView::Kind::kOutput;
    }
    if (IsWeightUpload(node)) copy.kind = CopyView::Kind::kWeight;
    if (IsPeerCopy(node)) copy.kind = CopyView::Kind::kPeer;
    copy.bytes = model.plan.limits.empty() ? shapes[value].byte_size() : MostBytes(shapes[value]);
    copy.loop_depth = LoopDepth(node.graph());
    if (copy.kind != CopyView::Kind::kWeight)
      copy.writer = value.producer() != nullptr ? value.producer() : value.graph().parent();
  });
  return copies;
}

}  // namespace

Standing StandingOf(const Node& node) {
  if (IsCopy(node) || IsHostWait(node) || node.Is(kPlanDomain, kRelayoutOp))
    return Standing::kAdded;
  if (node.plan.target.empty()) return Standing::kUnassigned;
  if (IsControlFlow(node)) return Standing::kControl;
  if (node.plan.side == Side::kGpu) return Standing::kGpu;
  const std::string& why = node.plan.reason;
  if (why == reason::kShapeArithmetic) return Standing::kShapeArithmetic;
  if (why.starts_with(reason::kPinnedPrefix) || why == reason::kNoGpuTarget) {
    return Standing::kRequested;
  }
  if (why == reason::kMemory) return Standing::kRequested;
  const bool follows = why == reason::kCheaper || why == reason::kHandsOn ||
                       why == reason::kInputsOnHost || why == reason::kPacked;
  return follows ? Standing::kFollower : Standing::kFallback;
}

Node* CopyView::cause() const {
  const bool blames_writer = IsUpload(*node) || kind == Kind::kOutput;
  return (blames_writer ? writer != nullptr : reader == nullptr) ? writer : reader;
}

void CopyTotal::Add(const CopyView& copy) {
  ++count;
  in_loops += static_cast<int>(copy.loop_depth > 0);
  loop_depth = std::max(loop_depth, copy.loop_depth);
  unsized += static_cast<int>(!copy.bytes);
  bytes += std::min(copy.bytes.value_or(0), INT64_MAX - bytes);
}

std::string CopyTotal::ToString() const {
  std::vector<std::string> parts;
  if (count > 0) parts.push_back(unsized < count ? FormatBytes(bytes) : "size unknown");
  if (unsized > 0 && unsized < count)
    absl::StrAppend(&parts[0], " and ", unsized, " of unknown size");
  if (in_loops > 0) parts.push_back(absl::StrCat(in_loops, " in loops of depth ", loop_depth));
  return absl::StrJoin(parts, ", ");
}

absl::StatusOr<PlanView> PlanView::Of(const Model& model, PassContext& context) {
  RETURN_IF_ERROR(CheckGpuNumbers(model));
  PlanView view;
  view.model = &model;
  ASSIGN_OR_RETURN(const TargetSet targets, TargetSet::Resolve(context));
  if (!model.plan.targets.empty()) view.primary = targets.Recall(model.plan.targets[0]);
  if (model.plan.options.empty() || model.plan.options == context.options().ToString()) {
    view.placement = targets.placement();
  }
  ASSIGN_OR_RETURN(view.predictions, Predictions::Of(model, context));
  const bool planned = model.plan.stage == Stage::kPlanned;
  ASSIGN_OR_RETURN(view.shapes, planned ? ShapesOfPlan(model, model.plan, context.analyses())
                                        : context.analyses().Bound(model));
  view.at_limits =
      ShapesAtLimits(model, model.plan.input_shapes, model.plan.limits, context.analyses());
  ForEachNode(model.graph(), [&](const Node& node) { view.nodes.push_back(&node); });
  view.copies = FindCopies(model, *view.shapes);
  if (planned) {
    ASSIGN_OR_RETURN(const auto binder, Binder::Create(model));
    ASSIGN_OR_RETURN(view.binding, binder->Recorded(view.shapes));
    if (context.options().gpu_memory) {
      view.footprints = GpuFootprint::Of(model, *view.binding, view.is_for(TargetRuntime::kOnnxOpt))
                            .value_or(std::vector<GpuFootprint>());
    }
  }
  view.streaming =
      Streaming::Of(model, view.figures(), *(view.at_limits ? view.at_limits : view.shapes));
  return view;
}

std::optional<double> PlanView::TimeOf(const Node& node) const {
  if (node.plan.target.empty() || IsHostWait(node) || IsControlFlow(node)) return std::nullopt;
  if (IsCopy(node) && node.input(0) != nullptr) return costs().Copy(*node.input(0));
  if (node.plan.side == Side::kHost) return costs().OnHost(node);
  return costs().OnGpu(node, figures().gpu);
}

CopyTotal PlanView::Total(CopyView::Kind kind) const {
  CopyTotal total;
  for (const CopyView& copy : copies) {
    if (copy.kind == kind) total.Add(copy);
  }
  return total;
}

std::optional<int64_t> PlanView::BytesOf(const StatePair& pair) const {
  const std::optional<int64_t> most = MostStateBytes(*model, pair, *shapes);
  // One that does not change in place has a second buffer, for the run that may yet fail.
  if (!most || *most > INT64_MAX / 2) return std::nullopt;
  return *most * (pair.stored ? 1 : 2);
}

std::vector<StageView> PlanView::Stages() const {
  std::vector<StageView> stages(model->plan.gpus);
  for (const Node* node : nodes) {
    if (StandingOf(*node) != Standing::kGpu) continue;
    ++stages[node->plan.gpu].nodes;
    stages[node->plan.gpu].us += costs().Runs(node->graph()) * TimeOf(*node).value_or(0);
  }
  for (const CopyView& copy : copies) {
    if (copy.kind == CopyView::Kind::kPeer)
      stages[copy.node->output()->plan.gpu].received.Add(copy);
  }
  return stages;
}

int PlanView::Count(Standing standing) const {
  return static_cast<int>(std::ranges::count_if(
      nodes, [&](const Node* node) { return StandingOf(*node) == standing; }));
}

int PlanView::CountUnsized(Space space) const {
  int count = 0;
  for (const Node* node : nodes) {
    for (const Value* value : node->outputs()) {
      if (value == nullptr || IsHostWait(*node) || value->plan.alias_of != nullptr) continue;
      count += static_cast<int>((*binding)[*value].space == space && !(*binding)[*value].bytes);
    }
  }
  return count;
}

std::string ArenaName(int arena) {
  constexpr std::string_view kSpaces[] = {"host", "pinned", "gpu"};
  const int gpu = GpuOfArena(arena);
  return gpu > 0 ? absl::StrCat("gpu:", gpu) : std::string(kSpaces[arena]);
}

int LoopDepth(const Graph& graph) {
  int depth = 0;
  for (const Node* node = graph.parent(); node != nullptr; node = node->graph().parent()) {
    depth += static_cast<int>(!node->Is("If"));
  }
  return depth;
}

std::string Counted(int64_t count, std::string_view one, std::string_view many) {
  if (count == 1) return absl::StrCat("1 ", one);
  return many.empty() ? absl::StrCat(count, " ", one, "s") : absl::StrCat(count, " ", many);
}

}  // namespace onnxopt

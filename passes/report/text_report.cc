// The summary and the explanation.
#include "passes/report/text_report.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "ir/support/text.h"
#include "onnxopt/op.h"
#include "onnxopt/report.h"
#include "onnxopt/status.h"
#include "passes/placement/boundaries.h"
#include "passes/targets/reasons.h"

namespace onnxopt {
namespace {

std::string FormatTime(double us) {
  if (us >= 1e6) return absl::StrFormat("%.2f s", us / 1e6);
  return us >= 1e3 ? absl::StrFormat("%.2f ms", us / 1e3) : absl::StrFormat("%.1f us", us);
}

std::string WithDetails(std::string text, std::string_view details) {
  return details.empty() ? std::move(text) : absl::StrCat(text, " (", details, ")");
}

std::string PlacementLine(const PlanView& view) {
  int total[2] = {};
  for (const Node* node : view.nodes) {
    if (StandingOf(*node) != Standing::kAdded) ++total[node->plan.side == Side::kGpu];
  }
  std::vector<std::string> details;
  const auto add = [&](Standing standing, std::string_view what) {
    if (const int count = view.Count(standing)) details.push_back(absl::StrCat(count, " ", what));
  };
  add(Standing::kFallback, "without a GPU kernel");
  add(Standing::kRequested, "by request");
  add(Standing::kShapeArithmetic, "shape arithmetic");
  const std::vector<std::string>& targets = view.model->plan.targets;
  if (targets.empty()) return absl::StrCat(Counted(total[0], "node"), " on the CPU");
  std::string line = absl::StrCat(
      Counted(total[1], "node"), " on ", Printable(absl::StrJoin(targets, ",")), ", ",
      WithDetails(absl::StrCat(total[0], " on the CPU"), absl::StrJoin(details, ", ")));
  if (view.placement) {
    absl::StrAppend(&line, ", by ",
                    view.placement == Placement::kMinCost ? "min-cost" : "gpu-first");
  }
  return line;
}

std::string CopiesLine(const PlanView& view) {
  if (view.model->plan.stage == Stage::kAssigned) {
    const auto boundaries = FindBoundaries(*view.model);
    return absl::StrCat(
        "none inserted yet, for ",
        Counted(boundaries.ok() ? std::ssize(*boundaries) : 0, "boundary", "boundaries"));
  }
  const auto part = [&](CopyView::Kind kind, std::string_view name) {
    const CopyTotal total = view.Total(kind);
    return WithDetails(absl::StrCat(total.count, " ", name), total.ToString());
  };
  std::string line = absl::StrCat(part(CopyView::Kind::kInner, "inner"), ", ",
                                  part(CopyView::Kind::kInput, "input"), ", ",
                                  part(CopyView::Kind::kOutput, "output"));
  if (view.model->plan.gpus > 1)
    absl::StrAppend(&line, ", ", part(CopyView::Kind::kPeer, "between GPUs"));
  return line;
}

int CountUnsized(const PlanView& view) {
  return view.CountUnsized(Space::kGpu) + view.CountUnsized(Space::kPinned) +
         view.CountUnsized(Space::kHost);
}

// What a GPU holds beside the weights.
std::string ArenaPhrase(const PlanView& view, int gpu) {
  const MemoryUse& use = view.binding->memory[ArenaOf(Space::kGpu, gpu)];
  const int64_t bytes = use.arena_bytes;
  const bool is_partial = CountUnsized(view) > 0;
  std::string arena = bytes == 0 && is_partial ? "no arena" : FormatBytes(bytes) + " arena";
  if (!view.footprints.empty() && view.footprints[gpu].other_bytes > 0) {
    return absl::StrCat(arena, " + up to ", FormatBytes(view.footprints[gpu].other_bytes),
                        " outside it");
  }
  if (view.CountUnsized(Space::kGpu) == 0) return arena;
  return bytes == use.workspace_bytes ? "activations of unknown size"
                                      : absl::StrCat("at least ", arena);
}

std::string GpuPhrase(const PlanView& view, int gpu) {
  return absl::StrCat(FormatBytes(view.binding->memory[ArenaOf(Space::kGpu, gpu)].weight_bytes),
                      " weights + ", ArenaPhrase(view, gpu));
}

std::string StageLine(const PlanView& view, const StageView& stage, int gpu) {
  std::string line = absl::StrCat(Counted(stage.nodes, "node"), ", ", FormatTime(stage.us));
  if (view.binding) absl::StrAppend(&line, "; ", GpuPhrase(view, gpu));
  if (const int64_t streamed = view.streaming.bytes[gpu])
    absl::StrAppend(&line, "; streams ", FormatBytes(streamed));
  return line;
}

std::string WeightsLine(const PlanView& view) {
  int64_t resident = 0;
  int64_t streamed = 0;
  for (int gpu = 0; gpu < view.model->plan.gpus; ++gpu) {
    resident += view.binding->memory[ArenaOf(Space::kGpu, gpu)].weight_bytes;
    streamed += view.streaming.bytes[gpu];
  }
  return absl::StrCat(FormatBytes(resident), " resident, ", FormatBytes(streamed), " streamed in ",
                      Counted(view.streaming.uploads, "upload"), "; streaming takes ",
                      FormatTime(view.streaming.upload_us), " and adds ",
                      FormatTime(view.streaming.added_us), " to a run");
}

std::string MemoryLine(const PlanView& view) {
  const Binding& binding = *view.binding;
  const auto total = [&](Space space, bool is_partial) -> std::string {
    const int64_t bytes = binding[space].weight_bytes + binding[space].arena_bytes;
    if (!is_partial && view.CountUnsized(space) == 0) return FormatBytes(bytes);
    return bytes == 0 ? "unknown" : absl::StrCat("at least ", FormatBytes(bytes));
  };
  // An uploaded input is staged in pinned memory.
  const bool unsized_copy = std::ranges::any_of(view.copies, [](const CopyView& copy) {
    return copy.kind == CopyView::Kind::kInput && !copy.bytes;
  });
  const int unsized = CountUnsized(view);
  return absl::StrCat(
      view.model->plan.gpus == 1 ? absl::StrCat("GPU ", GpuPhrase(view, 0), ", ") : "", "pinned ",
      total(Space::kPinned, unsized_copy), ", host ", total(Space::kHost, false),
      binding.is_range ? ", at the limit" : "",
      unsized > 0 ? absl::StrCat("; ", Counted(unsized, "buffer"), " sized at run time") : "");
}

std::string StateLine(const PlanView& view) {
  const std::vector<StatePair>& pairs = view.model->plan.state;
  CopyTotal total;
  for (const StatePair& pair : pairs) total.Add({.bytes = view.BytesOf(pair)});
  return absl::StrCat(Counted(std::ssize(pairs), "value"), ", ",
                      std::ranges::count(pairs, true, &StatePair::stored), " changed in place; ",
                      total.unsized > 0 ? "--max-dim on each axis gives their size"
                                        : FormatBytes(total.bytes) + " for each conversation");
}

void AppendCauses(const std::vector<Cause>& causes, std::string& text) {
  text += causes.empty() ? "No node is on the CPU, and there is no inner copy.\n"
                         : "CPU nodes and inner copies by cause, costliest first:\n";
  int rank = 0;
  for (const Cause& cause : causes) {
    absl::StrAppendFormat(&text, "%3d. %s\n", ++rank, cause.text);
    absl::StrAppend(
        &text, "     cost    ", FormatTime(cause.estimated_us), ", ",
        WithDetails(Counted(cause.copies.count, "copy", "copies"), cause.copies.ToString()), "\n");
    if (!cause.nodes.empty()) absl::StrAppend(&text, "     nodes   ", ListNames(cause.nodes), "\n");
    if (!cause.followers.empty()) {
      absl::StrAppend(&text, "     draws   ", ListNames(cause.followers), "\n");
    }
    absl::StrAppend(&text, "     remedy  ", cause.remedy, "\n");
  }
}

void AppendMemcpys(const Prediction& prediction, std::string_view model, std::string& text) {
  absl::StrAppend(&text, "\n", prediction.Describe(model),
                  prediction.nodes.empty() ? ".\n" : ":\n");
  for (const ort::Memcpy& node : prediction.nodes) {
    absl::StrAppend(&text, node.to_gpu ? "  to GPU   " : "  to host  ", Printable(node.value),
                    node.graph.empty() ? "" : " in ", Printable(node.graph), "\n           ",
                    Printable(node.cause), "\n");
  }
}

// The GPUs' first.
std::vector<int> ArenasInReports(const Model& model) {
  std::vector<int> arenas(model.plan.gpus);
  std::iota(arenas.begin(), arenas.end(), ArenaOf(Space::kGpu));
  arenas.insert(arenas.end(), {ArenaOf(Space::kPinned), ArenaOf(Space::kHost)});
  return arenas;
}

void AppendMemory(const PlanView& view, std::string& text) {
  const auto row = [&](std::string_view name, auto... cells) {
    absl::StrAppendFormat(&text, "  %-7s%11s%13s%11s%11s%13s%15s\n", name, cells...);
  };
  text += "\nPeak memory:\n";
  row("", "weights", "activations", "workspace", "total", "arena bound", "without reuse");
  for (const int arena : ArenasInReports(*view.model)) {
    const MemoryUse& use = view.binding->memory[arena];
    const int64_t workspace = use.workspace_bytes;
    row(ArenaName(arena), FormatBytes(use.weight_bytes), FormatBytes(use.arena_bytes - workspace),
        FormatBytes(workspace), FormatBytes(use.weight_bytes + use.arena_bytes),
        FormatBytes(use.lower_bound_bytes - workspace),
        FormatBytes(use.unshared_bytes - workspace));
  }
  if (const int unsized = CountUnsized(view)) {
    absl::StrAppend(&text, "  Left out: ", Counted(unsized, "buffer"),
                    " sized by data, or by axes that --dim did not give.\n");
  }
  if (std::ranges::any_of(view.footprints, &GpuFootprint::other_bytes)) {
    absl::StrAppend(
        &text, "  With what lies outside the arena, ", view.footprints.size() > 1 ? "a" : "the",
        " GPU needs at most ",
        FormatBytes(std::ranges::max(view.footprints, {}, &GpuFootprint::total).total()), ".\n");
  }
}

}  // namespace

std::vector<std::pair<std::string, std::string>> SummaryLines(const PlanView& view,
                                                              const std::vector<Cause>& causes) {
  const ModelPlan& plan = view.model->plan;
  if (plan.stage == Stage::kPlain) {
    return {{"placement", absl::StrCat("none yet, for ", Counted(std::ssize(view.nodes), "node"))}};
  }
  std::vector<std::pair<std::string, std::string>> lines = {{"placement", PlacementLine(view)},
                                                            {"copies", CopiesLine(view)}};
  if (plan.gpus > 1) {
    int gpu = 0;
    for (const StageView& stage : view.Stages()) {
      lines.emplace_back(absl::StrCat("gpu:", gpu), StageLine(view, stage, gpu));
      ++gpu;
    }
  }
  if (view.binding) lines.emplace_back("memory", MemoryLine(view));
  if (view.binding && view.streaming.uploads > 0) lines.emplace_back("weights", WeightsLine(view));
  if (!plan.state.empty()) lines.emplace_back("state", StateLine(view));
  if (plan.estimated_us) {
    const std::vector<std::string> assumed = view.costs().Assumptions(*view.model);
    lines.emplace_back("estimate", absl::StrCat(FormatTime(*plan.estimated_us),
                                                assumed.empty() ? "" : ", assuming ",
                                                absl::StrJoin(assumed, "; ")));
  }
  if (const Predictions* both = view.predictions.get()) {
    if (both->differ) lines.emplace_back("before", both->before.Describe("the file as it is"));
    lines.emplace_back("prediction", both->after.Describe(both->written()));
  }
  const auto cheaper = [](const Node* node) { return node->plan.reason == reason::kCheaper; };
  if (view.Count(Standing::kGpu) == 0 && std::ranges::any_of(view.nodes, cheaper)) {
    lines.emplace_back("note",
                       "min-cost left the whole model on the CPU, where it is quicker; "
                       "--placement=gpu-first uses the GPU");
    return lines;
  }
  const auto costliest = std::ranges::find_if(causes, [](const Cause& cause) {
    return cause.text != reason::kNoGpuTarget &&
           (cause.copies.count > 0 || cause.text != reason::kShapeArithmetic);
  });
  if (costliest != causes.end()) lines.emplace_back("main cause", costliest->text);
  return lines;
}

absl::StatusOr<std::string> Summarize(const Model& model, PassContext& context) {
  ASSIGN_OR_RETURN(const PlanView view, PlanView::Of(model, context));
  std::string text;
  for (const auto& [label, line] : SummaryLines(view, FindCauses(view))) {
    absl::StrAppendFormat(&text, "%-11s%s\n", label, line);
  }
  return text;
}

absl::StatusOr<std::string> Explain(const Model& model, PassContext& context) {
  if (model.plan.stage == Stage::kPlain) return "The model has no placement to explain.\n";
  ASSIGN_OR_RETURN(const PlanView view, PlanView::Of(model, context));
  std::string text;
  AppendCauses(FindCauses(view), text);
  if (view.Count(Standing::kGpu) > 0) {
    const std::vector<std::string> blockers = FindCaptureBlockers(view);
    text += blockers.empty() ? "\nNothing blocks graph capture.\n"
                             : "\nGraph capture of the whole run is blocked by:\n";
    for (const std::string& line : blockers) absl::StrAppend(&text, "  ", line, "\n");
  }
  if (view.binding) AppendMemory(view, text);
  if (const Predictions* both = view.predictions.get()) {
    if (both->differ) AppendMemcpys(both->before, "the file as it is", text);
    AppendMemcpys(both->after, both->written(), text);
  }
  if (view.is_for(TargetRuntime::kOnnxRuntime)) {
    absl::StrAppend(&text, "\nThis is a prediction from the table for ", view.primary->name(), " (",
                    Printable(view.primary->release()), "), not a run of a GPU build.\n");
  }
  return text;
}

}  // namespace onnxopt

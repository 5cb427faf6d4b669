#include "passes/planning/footprint.h"

#include <algorithm>
#include <bit>
#include <charconv>
#include <vector>

#include "ir/shapes/ranges.h"
#include "ir/support/parts.h"
#include "ir/support/text.h"
#include "onnxopt/edit.h"
#include "onnxopt/op.h"
#include "onnxopt/status.h"
#include "passes/manager/given_sizes.h"
#include "passes/planning/held_weights.h"
#include "passes/planning/size_bounds.h"

namespace onnxopt {
namespace {

// Bounds can be astronomical, so sums are wide and only the result is clamped.
using WideBytes = __int128;
constexpr int64_t kMostCountedBytes = int64_t{1} << 60;

// Kernels' code, captured graphs and the ends of blocks take up to 32 MiB. A smaller plan has fewer
// of them, and below 16 MiB no limit can cover the driver's blocks anyway.
int64_t DriversShare(int64_t bytes) {
  constexpr int64_t kMost = 32 << 20;
  constexpr int64_t kNegligible = 16 << 20;
  return std::clamp<int64_t>((bytes - kNegligible) / 8, 0, kMost);
}

// What a lasting buffer takes of whole blocks, beside others of its size.
int64_t BytesInBlocks(int64_t bytes) {
  bytes = AllocatedBytes(bytes);
  return bytes > kGpuBlockBytes ? PartsOf(bytes, kGpuBlockBytes) * kGpuBlockBytes
                                : kGpuBlockBytes / (kGpuBlockBytes / bytes);
}

class FootprintMeter {
 public:
  FootprintMeter(const Model& model, const Binding& binding, bool is_own)
      : model_(model), binding_(binding), is_own_(is_own), positions_(model.node_id_limit()) {}

  absl::StatusOr<int64_t> OtherBytes(int gpu) {
    gpu_ = gpu;
    resident_ = 0;
    RETURN_IF_ERROR(AddInterface());
    ASSIGN_OR_RETURN(const WideBytes peak, Peak(model_.graph()));
    return static_cast<int64_t>(std::min<WideBytes>(peak + resident_, kMostCountedBytes));
  }

 private:
  bool IsHere(const Value& value) const {
    return binding_[value].arena() == ArenaOf(Space::kGpu, gpu_);
  }
  bool ReadsHere(Use use) const {
    return use.access() == Access::kGpu && use.node->plan.GpuOf(use.slot) == gpu_;
  }

  // The inputs, the state, and the copies of outputs that the caller gets.
  absl::Status AddInterface() {
    const Graph& graph = model_.graph();
    const std::vector<StatePair>& state = model_.plan.state;
    for (const Value* input : graph.inputs()) {
      if (input->is_weight() || !IsHere(*input)) continue;
      ASSIGN_OR_RETURN(const int64_t bytes, Bound(*input));
      const auto pair = std::ranges::find(state, input->name, &StatePair::input);
      if (pair == state.end()) {
        resident_ += bytes;
        continue;
      }
      const int64_t most = MostStateBytes(model_, *pair, *binding_.shapes).value_or(bytes);
      resident_ +=
          WideBytes{BytesInBlocks(std::min(most, kMostCountedBytes))} * (pair->stored ? 1 : 2);
    }
    for (int slot = 0; is_own_ && slot < std::ssize(graph.outputs()); ++slot) {
      const Value& output = *graph.outputs()[slot];
      if (!ReadsHere({&graph.return_node(), slot}) ||
          std::ranges::count(state, output.name, &StatePair::output) > 0) {
        continue;
      }
      ASSIGN_OR_RETURN(const int64_t bytes, Bound(output));
      resident_ += AllocatedBytes(bytes);
    }
    return absl::OkStatus();
  }

  absl::StatusOr<int64_t> Bound(const Value& value) {
    if (const std::optional<int64_t> bytes = binding_[value].bytes) return *bytes;
    if (bounds_.empty()) {
      const SizeRange range = RecordedRange(model_.plan);
      ASSIGN_OR_RETURN(bounds_, BoundSizes(model_, FillWithLimits(range.fixed, range.limits)));
    }
    const std::optional<int64_t> bytes = bounds_[value.id()];
    if (!bytes) return Unbounded(value);
    return std::min(*bytes, kMostCountedBytes);
  }

  // Blames the first node on the way to `buffer` whose result has no bound.
  absl::Status Unbounded(const Value& buffer) const {
    const auto has_no_bound = [&](const Value* value) {
      return value != nullptr && !bounds_[value->id()] && !(*binding_.shapes)[*value].dims() &&
             (value->producer() != nullptr || value->graph().parent() != nullptr);
    };
    const Value* source = &buffer;
    const Node* node = nullptr;
    while (true) {
      node = source->producer() != nullptr ? source->producer() : source->graph().parent();
      if (node == nullptr) return Invalid("input '", Printable(source->name), "' has no size");
      const auto input = std::ranges::find_if(node->inputs(), has_no_bound);
      if (input == node->inputs().end()) break;
      source = *input;
    }
    // The name that the user knows, if a copy has taken it over.
    for (const Use use : source->uses()) {
      if (IsCopy(*use.node) && use.node->output()->is_output()) source = use.node->output();
    }
    const std::string_view why = !IsKnownOp(*node) ? "its operator is unknown"
                                 : node->Is("Loop")
                                     ? "its trip count or a carried size has no limit"
                                     : "data decides it";
    const Node* holder = buffer.producer() != nullptr ? buffer.producer() : buffer.graph().parent();
    if (IsCopy(*holder) && !buffer.uses().empty()) holder = buffer.uses().front().node;
    return absl::FailedPreconditionError(absl::StrCat(
        "--gpu-memory cannot tell whether the model fits: '", Printable(source->name), "' from ",
        node->Describe(), " has no bound on its size, since ", why,
        ". Declare its type and shape in the model's value_info, with --dim for each named axis; "
        "or ",
        "use --pin 'name:GLOB=cpu' on the GPU nodes whose sizes follow from it, starting with ",
        holder->Describe()));
  }

  // The last node of the value's graph that holds on to it or to a view of it.
  int LastReader(const Value& root) const {
    int last = 0;
    for (std::vector<const Value*> pending = {&root}; !pending.empty();) {
      const Value& value = *pending.back();
      pending.pop_back();
      for (const Use use : value.uses()) {
        last = std::max(last, positions_[AncestorIn(root.graph(), *use.node)->id()]);
        const Value* view = use.node->output();
        if (view == nullptr || view->plan.alias_of != &value) continue;
        const absl::Span<Value* const> inputs = use.node->inputs();
        if (std::ranges::find(inputs, &value) - inputs.begin() == use.slot) pending.push_back(view);
      }
    }
    return last;
  }

  // A loop keeps each iteration's part of a scanned output until it joins them.
  absl::StatusOr<WideBytes> KeptSlices(const Node& node) {
    const Graph* body = IsControlFlow(node) ? node.GetGraph("body") : nullptr;
    if (body == nullptr) return 0;
    const int shift = node.Is("Loop") ? 1 : 0;
    const int64_t carried =
        node.num_inputs() - (shift != 0 ? 2 : node.GetInt("num_scan_inputs", 0));
    WideBytes bytes = 0;
    for (const Value* whole : node.outputs()) {
      if (whole == nullptr || whole->output_index() < carried) continue;
      const Value* part = body->return_node().input(whole->output_index() + shift);
      if (part == nullptr || !IsHere(*whole)) continue;
      ASSIGN_OR_RETURN(const int64_t all, Bound(*whole));
      ASSIGN_OR_RETURN(const int64_t one, Bound(*part));
      if (one > 0) bytes += WideBytes{all / one} * AllocatedBytes(one);
    }
    return bytes;
  }

  absl::Status AddWeight(const Value& weight) {
    if (std::ranges::none_of(weight.uses(), [&](Use use) { return ReadsHere(use); }))
      return absl::OkStatus();
    ASSIGN_OR_RETURN(const int64_t bytes, Bound(weight));
    if (!binding_[weight].bytes) resident_ += bytes;
    if (!is_own_) return absl::OkStatus();
    Holding holding;
    for (const Use use : weight.uses()) {
      if (ReadsHere(use)) holding.Add(use);
    }
    const int64_t plain = AlignedBytes(bytes);
    resident_ += std::max(holding.bytes + (holding.reads_plain ? plain : 0), bytes) - bytes;
    resident_ += holding.doubtful;
    return absl::OkStatus();
  }

  // The most bytes outside the arena that are live at once while `graph` runs.
  absl::StatusOr<WideBytes> Peak(const Graph& graph) {
    int end = 0;
    for (const Node& node : graph.nodes()) positions_[node.id()] = end++;
    positions_[graph.return_node().id()] = end;
    std::vector<WideBytes> changes(end + 2);
    const auto hold = [&](WideBytes bytes, int first, int last) {
      changes[first] += bytes;
      changes[std::max(first, last) + 1] -= bytes;
    };
    const auto is_outside = [&](const Value* value) {
      return value != nullptr && !value->is_weight() && value->plan.alias_of == nullptr &&
             IsHere(*value) && !binding_[*value].offset;
    };
    for (const Value* weight : graph.initializers()) RETURN_IF_ERROR(AddWeight(*weight));
    for (const Value* input : graph.inputs()) {
      if (graph.parent() == nullptr || !is_outside(input)) continue;
      ASSIGN_OR_RETURN(const int64_t bytes, Bound(*input));
      hold(AllocatedBytes(bytes), 0, end);
    }
    for (const Node& node : graph.nodes()) {
      const int position = positions_[node.id()];
      WideBytes nested = 0;
      for (const Graph* subgraph : node.subgraphs()) {
        ASSIGN_OR_RETURN(const WideBytes peak, Peak(*subgraph));
        nested = std::max(nested, peak);
      }
      ASSIGN_OR_RETURN(const WideBytes slices, KeptSlices(node));
      hold(std::min<WideBytes>(nested + slices, kMostCountedBytes), position, position);
      for (const Value* output : node.outputs()) {
        if (!is_outside(output)) continue;
        ASSIGN_OR_RETURN(const int64_t bytes, Bound(*output));
        hold(AllocatedBytes(bytes), position, LastReader(*output));
      }
    }
    WideBytes live = 0;
    WideBytes peak = 0;
    for (const WideBytes change : changes) peak = std::max(peak, live += change);
    return peak;
  }

  const Model& model_;
  const Binding& binding_;
  const bool is_own_;
  int gpu_ = 0;
  std::vector<int> positions_;  // By Node::id(): in the node's own graph.
  SizeBounds bounds_;           // Empty until one is needed.
  WideBytes resident_ = 0;
};

}  // namespace

absl::StatusOr<std::vector<GpuFootprint>> GpuFootprint::Of(const Model& model,
                                                           const Binding& binding, bool is_own) {
  FootprintMeter meter(model, binding, is_own);
  std::vector<GpuFootprint> footprints;
  for (int gpu = 0; gpu < model.plan.gpus; ++gpu) {
    const MemoryUse& use = binding.memory[ArenaOf(Space::kGpu, gpu)];
    ASSIGN_OR_RETURN(const int64_t other, meter.OtherBytes(gpu));
    GpuFootprint& footprint =
        footprints.emplace_back(GpuFootprint{use.weight_bytes, use.arena_bytes, other});
    if (is_own) footprint.driver_bytes = DriversShare(footprint.total());
    footprint.other_bytes += footprint.driver_bytes;
  }
  return footprints;
}

absl::StatusOr<std::vector<GpuFootprint>> GpuFootprint::Of(const Model& model, Analyses& analyses,
                                                           bool is_own) {
  ASSIGN_OR_RETURN(const auto binder, Binder::Create(model));
  ASSIGN_OR_RETURN(const auto shapes, ShapesOfPlan(model, model.plan, analyses));
  ASSIGN_OR_RETURN(const Binding binding, binder->Recorded(shapes));
  return Of(model, binding, is_own);
}

int64_t GpuFootprint::ExcessOver(int64_t limit) const {
  if (total() <= limit) return 0;
  return total() - limit - std::max<int64_t>(driver_bytes - DriversShare(limit), 0);
}

std::optional<int64_t> MemoryLimitOf(const ModelPlan& plan) {
  constexpr std::string_view kFlag = " --gpu-memory=";
  const std::string_view text = plan.options;
  const size_t flag = text.rfind(kFlag);
  if (flag == std::string_view::npos) return std::nullopt;
  int64_t limit = 0;
  std::from_chars(text.data() + flag + kFlag.size(), text.data() + text.size(), limit);
  return limit;
}

std::optional<int64_t> MostStateBytes(const Model& model, const StatePair& pair,
                                      const Shapes& shapes) {
  const Graph& graph = model.graph();
  const auto input = std::ranges::find(graph.inputs(), pair.input, &Value::name);
  const auto output = std::ranges::find(graph.outputs(), pair.output, &Value::name);
  if (input == graph.inputs().end() || output == graph.outputs().end()) return std::nullopt;
  return std::max(MostBytes(shapes[**input]), MostBytes(shapes[**output]));
}

int64_t AllocatedBytes(int64_t bytes) {
  const auto power = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(bytes)));
  const int64_t step = std::max(kArenaAlignment, power / 8);
  return std::max(step, (bytes + step - 1) / step * step);
}

}  // namespace onnxopt

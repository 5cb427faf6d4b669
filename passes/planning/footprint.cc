#include "passes/planning/footprint.h"

#include <algorithm>
#include <bit>
#include <vector>

#include "ir/shapes/ranges.h"
#include "ir/support/text.h"
#include "onnxopt/edit.h"
#include "onnxopt/op.h"
#include "onnxopt/status.h"
#include "passes/planning/size_bounds.h"

namespace onnxopt {
namespace {

// Bounds can be astronomical, so sums are wide and only the result is clamped.
using WideBytes = __int128;
constexpr int64_t kMostCountedBytes = int64_t{1} << 60;

// How many products and convolutions read the slot as their weights, and whether anything else
// does.
struct Readers {
  int64_t products = 0;
  bool others = false;

  void Add(const Use use, int rank) {
    const Node& node = *use.node;
    const Function* function = node.graph().model().FindFunction(node);
    if (function != nullptr && node.domain == kPlanDomain &&
        use.slot < std::ssize(function->body.inputs())) {
      for (const Use inner : function->body.inputs()[use.slot]->uses()) Add(inner, rank);
      return;
    }
    const bool multiplies = node.Is("Conv") || node.Is("ConvTranspose") ||
                            (rank == 2 && (node.Is("MatMul") || node.Is("Gemm")));
    if (multiplies && use.slot == 1) {
      ++products;
    } else {
      others = true;
    }
  }
};

// Each product holds its weights in an order of its own, in place of the plain ones.
int64_t FurtherCopies(const Value& weight) {
  const Tensor* tensor = weight.initializer();
  if (tensor == nullptr || weight.is_input() || !IsFloat(tensor->dtype()) ||
      BitWidth(tensor->dtype()) > 32) {
    return 0;
  }
  Readers readers;
  for (const Use use : weight.uses()) {
    if (use.access() == Access::kGpu) readers.Add(use, tensor->rank());
  }
  return std::max<int64_t>(readers.products + (readers.others ? 1 : 0) - 1, 0);
}

class FootprintMeter {
 public:
  FootprintMeter(const Model& model, const Binding& binding, bool repacks)
      : model_(model), binding_(binding), repacks_(repacks), positions_(model.node_id_limit()) {}

  absl::StatusOr<int64_t> OtherBytes() {
    ASSIGN_OR_RETURN(const WideBytes peak, Peak(model_.graph()));
    return static_cast<int64_t>(std::min<WideBytes>(peak + resident_, kMostCountedBytes));
  }

 private:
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
      if (part == nullptr || binding_[*whole].space != Space::kGpu) continue;
      ASSIGN_OR_RETURN(const int64_t all, Bound(*whole));
      ASSIGN_OR_RETURN(const int64_t one, Bound(*part));
      if (one > 0) bytes += WideBytes{all / one} * AllocatedBytes(one);
    }
    return bytes;
  }

  absl::Status AddWeight(const Value& weight) {
    if (std::ranges::count(weight.uses(), Access::kGpu, &Use::access) == 0) return absl::OkStatus();
    ASSIGN_OR_RETURN(const int64_t bytes, Bound(weight));
    if (!binding_[weight].bytes) resident_ += bytes;
    if (repacks_) resident_ += WideBytes{bytes} * FurtherCopies(weight);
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
             binding_[*value].space == Space::kGpu && !binding_[*value].offset;
    };
    for (const Value* weight : graph.initializers()) RETURN_IF_ERROR(AddWeight(*weight));
    for (const Value* input : graph.inputs()) {
      if (!is_outside(input)) continue;
      ASSIGN_OR_RETURN(const int64_t bytes, Bound(*input));
      hold(graph.parent() != nullptr ? AllocatedBytes(bytes) : bytes, 0, end);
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
  const bool repacks_;
  std::vector<int> positions_;  // By Node::id(): in the node's own graph.
  SizeBounds bounds_;           // Empty until one is needed.
  WideBytes resident_ = 0;
};

}  // namespace

absl::StatusOr<GpuFootprint> GpuFootprint::Of(const Model& model, const Binding& binding,
                                              bool repacks) {
  ASSIGN_OR_RETURN(const int64_t other, FootprintMeter(model, binding, repacks).OtherBytes());
  return GpuFootprint{binding[Space::kGpu].weight_bytes + binding[Space::kGpu].arena_bytes, other};
}

int64_t AllocatedBytes(int64_t bytes) {
  const auto power = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(bytes)));
  const int64_t step = std::max(kArenaAlignment, power / 8);
  return std::max(step, (bytes + step - 1) / step * step);
}

}  // namespace onnxopt

// The weights that cost the least time for each byte that they free are streamed first. Among
// equals they are taken evenly along the run, so that uploads and the work on resident weights
// overlap throughout. Each reader gets an upload of its own, since a kernel has its own order of
// the bytes.
#include "passes/placement/streaming.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <set>

#include "absl/container/flat_hash_map.h"
#include "onnxopt/cost.h"
#include "onnxopt/edit.h"
#include "onnxopt/extensions.h"
#include "onnxopt/op.h"
#include "passes/fusion/fused.h"
#include "passes/planning/held_weights.h"
#include "passes/planning/plan_nodes.h"

namespace onnxopt {
namespace {

constexpr int64_t kLeastStreamedBytes = 128;
constexpr double kClassWidth = 1.25;  // Costs for each byte that differ by less count as equal.

struct Streamable {
  absl::InlinedVector<Use, 1> uses;
  int64_t bytes = 0;
  int64_t frees = 0;  // With kernels' own copies.
  double us = 0;      // Of its uploads in one run.
  int rank = 0;       // Its class of cost for each byte.
};

struct Choice {
  std::vector<const Streamable*> weights;
  int64_t window = 0;  // The bytes that may be on the GPU at once. Zero: only the next reader's.
  int64_t saves = 0;
  double us = 0;
};

// In the order of their first readers within each rank, the cheapest rank first.
std::vector<Streamable> FindStreamables(const Model& model, int gpu, const PassContext& context,
                                        const TargetSet& targets, const Shapes& shapes) {
  const CostModel costs(targets.costs(), shapes);
  const bool is_own = targets.runtime() == TargetRuntime::kOnnxOpt;
  std::vector<Streamable> candidates;
  std::vector<bool> seen(model.value_id_limit());
  const auto consider = [&](const Value& weight) {
    Streamable candidate = {.bytes = weight.initializer()->byte_size()};
    Holding holding;
    for (const Use use : weight.uses()) {
      const Node& reader = *use.node;
      if (use.access() != Access::kGpu || reader.plan.GpuOf(use.slot) != gpu) continue;
      // A user's kernel may look for its constants when it is made.
      if (reader.is_return() || !reader.subgraphs().empty() ||
          FindCustomKernel(context.extensions().kernels, reader, Side::kGpu) != nullptr) {
        return;
      }
      if (is_own) holding.Add(use);
      candidate.uses.push_back(use);
      candidate.us += costs.Runs(reader.graph()) * costs.Copy(weight);
    }
    if (holding.converts || candidate.bytes < kLeastStreamedBytes) return;
    candidate.frees =
        std::max(candidate.bytes, holding.bytes + (holding.reads_plain ? candidate.bytes : 0));
    const double ideal_us = costs.Floor(weight) * static_cast<double>(candidate.frees) /
                            static_cast<double>(candidate.bytes);
    candidate.rank = static_cast<int>(std::log(std::clamp(candidate.us / ideal_us, 1.0, 1e30)) /
                                      std::log(kClassWidth));
    candidates.push_back(std::move(candidate));
  };
  ForEachNode(model.graph(), [&](const Node& node) {
    for (int slot = 0; slot < node.num_inputs(); ++slot) {
      const Value* input = node.input(slot);
      if (node.plan.reads[slot] != Access::kGpu || node.plan.GpuOf(slot) != gpu ||
          input->initializer() == nullptr || input->is_input() || seen[input->id()]) {
        continue;
      }
      seen[input->id()] = true;
      consider(*input);
    }
  });
  std::ranges::stable_sort(candidates, {}, &Streamable::rank);
  return candidates;
}

// The most that one node reads of these.
int64_t LargestNeed(absl::Span<const Streamable* const> weights) {
  absl::flat_hash_map<const Node*, int64_t> needs;
  int64_t largest = 0;
  for (const Streamable* weight : weights) {
    for (const Use use : weight->uses)
      largest = std::max(largest, needs[use.node] += weight->bytes);
  }
  return largest;
}

// Of `offered`, enough to save `wanted` with room for `depth` nodes' weights; or else all.
Choice Take(absl::Span<const Streamable* const> offered, int64_t wanted, int depth) {
  Choice choice;
  int64_t missing = wanted + std::max(depth, 1) * LargestNeed(offered);
  for (auto first = offered.begin(); first != offered.end() && missing > 0;) {
    const auto end = std::find_if(
        first, offered.end(), [&](const Streamable* next) { return next->rank != (*first)->rank; });
    double all = 0;
    for (auto each = first; each != end; ++each) all += static_cast<double>((*each)->frees);
    const double share = static_cast<double>(missing) / all;
    // Error diffusion, which rounds up.
    for (double owed = 0; first != end; ++first) {
      owed += share * static_cast<double>((*first)->frees);
      if (owed <= 0) continue;
      owed -= static_cast<double>((*first)->frees);
      missing -= (*first)->frees;
      choice.saves += (*first)->frees;
      choice.us += (*first)->us;
      choice.weights.push_back(*first);
    }
  }
  const int64_t largest = LargestNeed(choice.weights);
  choice.window = depth * largest;
  choice.saves -= std::max(depth, 1) * largest;
  return choice;
}

// The largest streamed weight sets the room that is needed, so each cap on their size is tried.
// With room for two nodes' weights, one node's arrive while the node before it works. Room for a
// third bridges two nodes that run as one, and is taken where it adds little to what is streamed.
std::optional<Choice> Choose(const std::vector<Streamable>& candidates, int64_t wanted) {
  const auto size_class = [](const Streamable& each) {
    return std::bit_width(static_cast<uint64_t>(each.bytes - 1));
  };
  std::set<int> caps;
  for (const Streamable& each : candidates) caps.insert(size_class(each));
  const auto cheapest = [&](int depth) {
    std::optional<Choice> best;
    for (const int cap : caps) {
      std::vector<const Streamable*> offered;
      for (const Streamable& each : candidates) {
        if (std::cmp_less_equal(size_class(each), cap)) offered.push_back(&each);
      }
      Choice choice = Take(offered, wanted, depth);
      if (choice.saves >= wanted && (!best || choice.us < best->us)) best = std::move(choice);
    }
    return best;
  };
  constexpr double kPriceOfAThird = 1.02;
  const std::optional<Choice> two = cheapest(2);
  if (!two) return cheapest(1);
  const std::optional<Choice> three = cheapest(3);
  return three && three->us <= two->us * kPriceOfAThird ? three : two;
}

bool IsProduct(const Node& node) {
  return node.Is("MatMul") || node.Is("Gemm") || node.op == "MatMulNBits" ||
         FusedKindOf(node) == FusedKind::kMatMul;
}

// A device may run the two as one launch, which an upload between them would prevent.
bool MayRunAsOne(const Node& first, const Node& second) {
  if (IsProduct(first))
    return second.Is("Mul") || (IsProduct(second) && first.input(0) == second.input(0));
  return IsProduct(second) &&
         (FusedKindOf(first) == FusedKind::kNorm || first.op.ends_with("Normalization"));
}

void AddUpload(Use use, Node& before, const Shapes& shapes, Namer& namer) {
  Value& weight = *use.node->input(use.slot);
  Node& node = before.graph().AddNode(kUploadOp, {&weight},
                                      {namer.ValueName(weight.name + "_streamed")}, &before);
  node.domain = kPlanDomain;
  node.overload = EnsureIdentityFunction(before.graph().model(), kUploadOp, shapes[weight].dtype);
  node.name = namer.NodeName("stream_" + weight.name);
  node.plan = {.target = use.node->plan.target,
               .side = Side::kGpu,
               .reason = "the weight does not stay on the GPU",
               .reads = {Access::kHost},
               .gpu = use.node->plan.gpu};
  node.output()->plan = {.side = Side::kGpu, .gpu = use.node->plan.gpu};
  use.Set(node.output());
}

// Each upload stands as early as the window allows, and in its reader's graph.
void AddUploads(Model& model, const Choice& choice, const Shapes& shapes) {
  struct Need {
    std::set<int> slots;
    int64_t bytes = 0;
  };
  absl::flat_hash_map<const Node*, Need> needs;
  for (const Streamable* weight : choice.weights) {
    for (const Use use : weight->uses) {
      needs[use.node].slots.insert(use.slot);
      needs[use.node].bytes += weight->bytes;
    }
  }
  Namer namer(model.graph());
  ForEachGraph(model.graph(), [&](const Graph& graph) {
    std::vector<Node*> nodes;
    for (Node& node : graph.nodes()) nodes.push_back(&node);
    // The inputs would queue up behind the first weights.
    size_t earliest =
        std::ranges::find_if_not(nodes, [](Node* node) { return IsUpload(*node); }) - nodes.begin();
    size_t oldest = 0;  // No node before it has weights on the GPU.
    int64_t live = 0;
    for (size_t reader = 0; reader < nodes.size(); ++reader) {
      const auto need = needs.find(nodes[reader]);
      if (need == needs.end()) continue;
      for (live += need->second.bytes; live > choice.window && oldest < reader; ++oldest) {
        if (const auto done = needs.find(nodes[oldest]); done != needs.end())
          live -= done->second.bytes;
      }
      earliest = std::max(earliest, oldest);
      while (earliest > 0 && earliest < reader &&
             MayRunAsOne(*nodes[earliest - 1], *nodes[earliest]))
        ++earliest;
      for (const int slot : need->second.slots)
        AddUpload({nodes[reader], slot}, *nodes[earliest], shapes, namer);
    }
  });
}

// Plays one run of `graph`, with the uploads of each GPU beside all other work. Returns its time.
double Play(const Graph& graph, double runs, const Costs& figures, const CostModel& costs,
            Streaming& streaming) {
  double now = 0;
  std::vector<double> copied(streaming.bytes.size());  // When each GPU's uploads so far are done.
  absl::flat_hash_map<const Value*, double> arrivals;
  for (const Node& node : graph.nodes()) {
    if (IsWeightUpload(node)) {
      const double us = costs.Copy(*node.input(0));
      arrivals[node.output()] = copied[node.plan.gpu] = std::max(copied[node.plan.gpu], now) + us;
      ++streaming.uploads;
      streaming.bytes[node.plan.gpu] += node.input(0)->initializer()->byte_size();
      streaming.upload_us += runs * us;
      continue;
    }
    for (const Value* input : node.inputs()) {
      const auto arrival = arrivals.find(input);
      if (arrival == arrivals.end() || arrival->second <= now) continue;
      streaming.added_us += runs * (arrival->second - now);
      now = arrival->second;
    }
    for (const Graph* body : node.subgraphs()) {
      const double times = costs.BodyRuns(node);
      now += times * Play(*body, runs * times, figures, costs, streaming);
    }
    if (node.plan.side == Side::kGpu && !IsCopy(node)) now += costs.OnGpu(node, figures.gpu);
  }
  return now;
}

}  // namespace

bool MayStreamWeights(const Options& options, const TargetSet& targets) {
  return options.gpu_memory && options.weight_streaming && options.reuse &&
         targets.primary() != nullptr && targets.runtime() != TargetRuntime::kOnnxRuntime;
}

Saving StreamWeights(Model& model, int gpu, int64_t wanted, const PassContext& context,
                     const TargetSet& targets, const Shapes& shapes) {
  if (wanted <= 0) return {};
  const std::vector<Streamable> candidates = FindStreamables(model, gpu, context, targets, shapes);
  std::optional<Choice> choice = Choose(candidates, wanted);
  const bool is_most = !choice;
  if (is_most) {
    std::vector<const Streamable*> all;
    for (const Streamable& each : candidates) all.push_back(&each);
    choice = Take(all, INT64_MAX / 2, /*depth=*/0);
  }
  AddUploads(model, *choice, shapes);
  return {choice->saves, is_most};
}

Streaming Streaming::Of(const Model& model, const Costs& costs, const Shapes& shapes) {
  Streaming streaming = {.bytes = std::vector<int64_t>(model.plan.gpus)};
  if (AnyNode(model.graph(), IsWeightUpload))
    Play(model.graph(), 1, costs, CostModel(costs, shapes), streaming);
  return streaming;
}

}  // namespace onnxopt

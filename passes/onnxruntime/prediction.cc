#include "passes/onnxruntime/prediction.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "ir/onnx/schemas.h"
#include "onnxopt/op.h"
#include "onnxopt/status.h"
#include "onnxopt/weights.h"
#include "passes/onnxruntime/partition.h"
#include "passes/onnxruntime/rewrites.h"
#include "passes/prepare/emit.h"

namespace onnxopt::ort {
namespace {

constexpr int kMostSteps = 10;  // Of a level's transformers, which are repeated while any applies.

class Session {
 public:
  Session(const Model& model, const TargetSet& targets, const SessionOptions& options)
      : replica_(model, options.evaluator), targets_(targets), options_(options) {}

  absl::StatusOr<std::vector<Memcpy>> Open() {
    RETURN_IF_ERROR(CheckFunctionLimits(model()));
    Inline();
    SeparateDequantizers(replica_);
    if (options_.optimizes) OptimizeBeforePlacing();
    // What a function's body adds is placed in a further round, and is not optimised.
    do {
      Place();
    } while (ExpandFunctions());
    if (options_.optimizes && !targets_.gpus().front()->table().compiles) SliceForRanges(replica_);
    SettleCasts(replica_);
    kernels_.resize(model().node_id_limit());
    std::vector<Memcpy> copies;
    ForEachGraph(model().graph(), [&](const Graph& graph) { FindMemcpys(graph, copies); });
    return copies;
  }

 private:
  Model& model() const { return replica_.model(); }

  Candidate KernelFor(const Node& node, const Shapes& shapes) const {
    static const auto* const kAllOnDevice =
        new KernelRule{.host_inputs = std::vector<int>(), .host_outputs = std::vector<int>()};
    if (options_.follows_layers && IsAnnotatedForCpu(node) && !NeedsCastsOnCpu(node)) {
      return {nullptr, {.message = "--emit=ort puts it on the CPU"}};
    }
    Candidate none;
    for (const Target* target : targets_.gpus()) {
      KernelMatch match = MatchProviderKernel(target->table(), target->table().ops, node, shapes);
      if (target->table().compiles) match.rule = kAllOnDevice;
      if (match.ok()) return {target, std::move(match)};
      if (none.match.ok()) none.match = std::move(match);
    }
    return none;
  }

  // A provider that compiles infers shapes itself, and its table may ask about them.
  Shapes ShapesForTables() const {
    const auto compiles = [](const Target* target) { return target->table().compiles; };
    if (std::ranges::none_of(targets_.gpus(), compiles)) return Shapes();
    return InferShapes(model()).value_or(Shapes());
  }

  // An operator of ONNX for which not even the CPU has a kernel.
  bool NeedsExpanding(const Node& node) const {
    const TargetTable& last = targets_.gpus().back()->table();
    return node.subgraphs().empty() && MatchProviderKernel(last, last.expands, node).ok();
  }

  bool ExpandFunctions() {
    Namer namer(model().graph());
    const bool changed = replica_.Visit([&](Node& node) {
      if (!NeedsExpanding(node)) return;
      std::vector<Type> types;
      for (const Value* input : node.inputs()) types.push_back(input ? input->type : Type());
      absl::StatusOr<std::unique_ptr<Model>> body = ExpandFunctionOp(node, types);
      if (!body.ok()) return;
      std::vector<Value*> operands;
      auto next = (*body)->graph().inputs().begin();
      for (const Value* input : node.inputs()) operands.push_back(input ? *next++ : nullptr);
      ReplaceWithBody(node, {*std::move(body), std::move(operands)}, namer);
    });
    if (changed) Resolve();
    return changed;
  }

  // Only a model with local functions has ONNX's own expanded this early too.
  void Inline() {
    Namer namer(model().graph());
    const auto inline_one = [&](Node& node) {
      if (CanInline(node) && !targets_.Lists(node)) InlineCall(node, namer);
    };
    while (!model().functions().empty() && replica_.Visit(inline_one)) continue;
    Resolve();
    while (!model().functions().empty() && ExpandFunctions()) continue;
  }

  // A malformed Constant stays a node, for which no GPU has a kernel.
  void Resolve() {
    replica_.Visit([](Node& node) {
      if (node.Is("Constant") && node.num_outputs() == 1) LiftConstant(node).IgnoreError();
    });
    replica_.InferAll();
  }

  void OptimizeBeforePlacing() {
    bool changed = true;
    for (int step = 0; changed && step < kMostSteps; ++step) {
      changed = Eliminate(replica_);
      if (step == 0) changed |= ShareConstants(replica_);
      changed |= MergeNodes(replica_);
      changed |= FoldConstants(replica_);
      changed |= FuseReshapes(replica_);
      changed |= QuantizeBiases(replica_);
      changed |= SeparateDequantizers(replica_);
      if (step == 0) changed |= MergeTransposes(replica_);
    }
  }

  // Nodes that an earlier round has placed stay where they are.
  void Place() {
    const Shapes shapes = ShapesForTables();
    const int first_new = static_cast<int>(kernels_.size());
    kernels_.resize(model().node_id_limit());
    ForEachNode(model().graph(), [&](const Node& node) {
      if (node.id() >= first_new && !NeedsExpanding(node))
        kernels_[node.id()] = KernelFor(node, shapes);
    });
    const auto kernel_of = [&](const Node& node) -> const Candidate& {
      return kernels_[node.id()];
    };
    const std::vector<bool> taken = FindTakenBack(model(), Shapes(), kernel_of);
    ForEachNode(model().graph(), [&](Node& node) {
      if (node.id() < first_new) return;
      Candidate& kernel = kernels_[node.id()];
      if (taken[node.id()] && !kernel.target->table().compiles)
        kernel = {nullptr, {.message = "it seems to be shape arithmetic"}};
      node.plan.side = kernel.target != nullptr ? Side::kGpu : Side::kHost;
      node.plan.reason = kernel.match.message;
    });
  }

  bool ReadsOnGpu(const Node& node, int slot) const {
    return node.plan.side == Side::kGpu && !ReadsOnHost(kernels_[node.id()], node, slot);
  }

  static std::string CauseAt(const Node& node, std::string_view verb) {
    const std::string use = absl::StrCat(node.Describe(), " ", verb, " it");
    return node.plan.side == Side::kGpu ? use + " in host memory"
                                        : absl::StrCat(use, " on the CPU: ", node.plan.reason);
  }

  // A value that enters a graph is fetched to wherever it is read, so it needs a node only if both
  // sides read it, be it a weight of an outer graph. What leaves a graph, or goes into a nested
  // one, never does.
  void FindMemcpys(const Graph& graph, std::vector<Memcpy>& copies) const {
    struct Readers {
      const Node* on_gpu = nullptr;
      const Node* on_host = nullptr;
    };
    absl::flat_hash_map<const Value*, Readers> readers;
    std::vector<const Value*> values;
    for (const Node& node : graph.nodes()) {
      for (int slot = 0; slot < node.num_inputs(); ++slot) {
        const Value* input = node.input(slot);
        if (input == nullptr || (input->is_weight() && &input->graph() == &graph)) continue;
        const auto [entry, is_new] = readers.try_emplace(input);
        if (is_new) values.push_back(input);
        const Node*& first = ReadsOnGpu(node, slot) ? entry->second.on_gpu : entry->second.on_host;
        if (first == nullptr) first = &node;
      }
    }
    for (const Value* value : values) {
      const auto [on_gpu, on_host] = readers.at(value);
      const Node* writer = &value->graph() == &graph ? value->producer() : nullptr;
      const bool from_gpu = writer != nullptr && writer->plan.side == Side::kGpu &&
                            !WritesOnHost(kernels_[writer->id()], *writer, value->output_index());
      if (from_gpu ? on_host == nullptr : on_gpu == nullptr || (!writer && !on_host)) continue;
      copies.push_back(
          {.value = value->name,
           .to_gpu = !from_gpu,
           .graph = graph.parent() == nullptr ? "" : graph.name,
           .cause = from_gpu || !writer ? CauseAt(*on_host, "reads") : CauseAt(*writer, "writes")});
    }
  }

  Replica replica_;
  const TargetSet& targets_;
  const SessionOptions& options_;
  std::vector<Candidate> kernels_;  // By Node::id().
};

}  // namespace

absl::StatusOr<std::vector<Memcpy>> PredictMemcpys(const Model& model, const TargetSet& targets,
                                                   const SessionOptions& options) {
  return Session(model, targets, options).Open();
}

}  // namespace onnxopt::ort

// place-state: finds how the model changes each value of its state, and lets caches grow in place.
//
// Each rewrite keeps what every value means: readers of a stored cache get it through a Transpose,
// until absorb.cc or fusion finds that they need none. So a model that uses its cache in some way
// that nobody foresaw is slower, and still right.
#include <algorithm>
#include <set>

#include "onnxopt/axes.h"
#include "onnxopt/elements.h"
#include "onnxopt/extensions.h"
#include "onnxopt/status.h"
#include "passes/legalize/opset.h"
#include "passes/state/caches.h"
#include "passes/state/pairs.h"

namespace onnxopt {
namespace {

using Kind = StatePair::Kind;

// The values that `value` may be, through Identity and the branches of If.
void CollectSources(Value& value, std::vector<Value*>& sources) {
  const Node* writer = value.producer();
  if (writer != nullptr && writer->Is("Identity"))
    return CollectSources(*writer->input(0), sources);
  if (writer == nullptr || !writer->Is("If")) return sources.push_back(&value);
  for (const Graph* branch : writer->subgraphs()) {
    CollectSources(*branch->return_node().input(value.output_index()), sources);
  }
}

// The slot of the past keys, in a node that attends to a past. The values' is the next.
int PastSlotOf(const Node& node) {
  return node.Is("Attention") ? 4 : node.Is("com.microsoft", "GroupQueryAttention") ? 3 : -1;
}

struct Carried {
  StatePair* pair;
  Value* input;
  int slot;  // Of the graph's output.
  std::vector<Node*> growers = {};

  int rank() const { return static_cast<int>(input->type.shape->size()); }
};

class StatePlacer {
 public:
  StatePlacer(Model& model, PassContext& context) : graph_(model.graph()), r_(model, context) {
    for (StatePair& pair : model.plan.state) {
      const auto output = std::ranges::find(graph_.outputs(), pair.output, &Value::name);
      carried_.push_back({&pair, *std::ranges::find(graph_.inputs(), pair.input, &Value::name),
                          static_cast<int>(output - graph_.outputs().begin())});
    }
  }

  // Other layers with a past say it with Concat.
  void ExpandLayers() {
    for (const Carried& state : carried_) {
      for (size_t index = 0; index < SourcesOf(state).size(); ++index) {
        Node* node = SourcesOf(state)[index]->producer();
        if (node == nullptr || !HasTrait(*node, kComposite) || PastSlotOf(*node) >= 0 ||
            !IsUsual(*node)) {
          continue;
        }
        const absl::StatusOr<Body> body = ExpandAt(*node, r_.shapes(), r_.opset());
        if (body.ok() && CheckBody(*body, *node, r_.shapes()).ok())
          r_.ReplaceWithBody(*node, *body);
      }
    }
  }

  void Classify() {
    for (Carried& state : carried_) {
      std::set<std::pair<Kind, int>> ways;
      for (const Value* source : SourcesOf(state)) {
        const Tensor* constant = source->constant();
        if (constant != nullptr && constant->size() == 0) state.pair->kind = Kind::kKept;
        const std::optional<std::pair<Kind, int>> way = GrowthOf(*source, state);
        if (!way || std::ranges::count(state.growers, source->producer()) > 0) continue;
        ways.insert(*way);
        state.growers.push_back(source->producer());
      }
      if (ways.size() != 1 || state.pair->kind == Kind::kKept) {
        state.growers.clear();
        continue;
      }
      std::tie(state.pair->kind, state.pair->axis) = *ways.begin();
    }
  }

  absl::Status Store() {
    ChooseStored();
    std::vector<Node*> attentions;
    for (Carried& state : carried_) {
      if (!state.pair->stored) continue;
      r_.context().Count("in place");
      for (Node* node : state.growers) {
        if (PastSlotOf(*node) >= 0 && node->input(PastSlotOf(*node)) == state.input)
          attentions.push_back(node);
      }
      std::erase_if(state.growers, [](const Node* node) { return PastSlotOf(*node) >= 0; });
    }
    if (std::ranges::none_of(r_.model().plan.state, &StatePair::stored)) return r_.status();
    const Repeats repeats = FindRepeats(r_.model());
    // In the order of the nodes, so that what the first layer computes can serve the others.
    std::vector<Node*> ordered;
    ForEachNode(graph_, [&](Node& node) {
      if (PastSlotOf(node) >= 0 && std::ranges::count(attentions, &node) > 0)
        ordered.push_back(&node);
    });
    StoreAttentions(ordered, caches_);
    for (const Carried& state : carried_) {
      if (!state.pair->stored) continue;
      for (Node* node : state.growers) StoreRows(*node, state);
    }
    for (const Carried& state : carried_) {
      if (!state.pair->stored) continue;
      RedirectReaders(state);
      Return({&graph_.return_node(), state.slot}, state);
    }
    return AbsorbNeighbours(repeats, caches_);
  }

 private:
  std::vector<Value*> SourcesOf(const Carried& state) const {
    std::vector<Value*> sources;
    CollectSources(*graph_.outputs()[state.slot], sources);
    return sources;
  }

  // It means what its definition says, and may be replaced.
  bool IsUsual(const Node& node) const {
    const std::vector<CustomKernel>& kernels = r_.context().extensions().kernels;
    return r_.model().FindFunction(node) == nullptr && r_.opset() >= 11 &&
           !FindCustomKernel(kernels, node, Side::kHost) &&
           !FindCustomKernel(kernels, node, Side::kGpu);
  }

  std::optional<std::pair<Kind, int>> GrowthOf(const Value& result, const Carried& state) const {
    const Node* node = result.producer();
    if (node == nullptr) return std::nullopt;
    if (const int past = PastSlotOf(*node); past >= 0) {
      const int index = result.output_index();
      if (index < 1 || index > 2 || node->input(past + index - 1) != state.input ||
          state.rank() != 4)
        return std::nullopt;
      const bool is_fixed =
          !node->Is("Attention") && (*state.input->type.shape)[kTokensAxis].is_static();
      return std::pair(is_fixed ? Kind::kScattered : Kind::kGrown, kTokensAxis);
    }
    const bool appends = node->Is("Concat") && node->num_inputs() == 2;
    if ((!appends && !node->Is("TensorScatter")) || node->input(0) != state.input)
      return std::nullopt;
    const absl::StatusOr<int> axis = ReadAxis(*node, state.rank(), -2);
    if (!axis.ok()) return std::nullopt;
    return std::pair(appends ? Kind::kGrown : Kind::kScattered, *axis);
  }

  void ChooseStored() {
    for (const Carried& state : carried_) {
      const Value* output = graph_.outputs()[state.slot];
      state.pair->stored =
          !state.growers.empty() && !state.input->is_output() &&
          std::ranges::count(graph_.outputs(), output) == 1 && IsNumeric(state.input->type.dtype) &&
          std::ranges::all_of(state.growers, [&](const Node* node) {
            return IsUsual(*node) &&
                   (PastSlotOf(*node) >= 0 ? CanStoreAttention(*node, r_.shapes())
                                           : r_.fact(*node->input(1)).rank() == state.rank());
          });
    }
    // The keys and the values of one node go together.
    for (bool changed = true; std::exchange(changed, false);) {
      std::map<const Node*, int> counts;
      for (const Carried& state : carried_) {
        for (const Node* node : state.growers) counts[node] += state.pair->stored ? 1 : 0;
      }
      for (const Carried& state : carried_) {
        for (const Node* node : state.growers) {
          if (PastSlotOf(*node) >= 0 && counts[node] < 2)
            changed |= std::exchange(state.pair->stored, false);
        }
      }
    }
  }

  Value* InStoredOrder(Value* value, const Carried& state) {
    if (state.pair->axis == 0) return value;
    return r_.Add("Transpose", {value}, {{"perm", StoredOrder(state.rank(), state.pair->axis)}});
  }

  // Concat or TensorScatter.
  void StoreRows(Node& node, const Carried& state) {
    const int axis = state.pair->axis;
    RowWrites writes = {
        {{.source = node.input(1), .cache = caches_.Read(*state.input, axis, node.graph())}}};
    r_.InsertBefore(node);
    if (state.rank() != 4 || axis != kTokensAxis) {
      writes.jobs[0].source = InStoredOrder(node.input(1), state);
      writes.jobs[0].form = rows::kStored;
    }
    if (node.Is("TensorScatter")) {
      writes.circular = node.GetString("mode", "linear") == "circular";
      writes.starts = node.input(2);
      if (writes.starts == nullptr) {
        Value* samples = r_.Add("Shape", {state.input}, {{"end", int64_t{1}}});
        writes.starts = r_.Add("Expand", {r_.Ints({0}), samples});
      }
    }
    Node& written = writes.Add(r_);
    std::string name = node.name;
    if (r_.Replace(node, caches_.Logical(written.output(), state.rank(), axis)))
      written.name = std::move(name);
  }

  void RedirectReaders(const Carried& state) {
    std::map<const Graph*, Value*> logical;
    std::vector<Use> uses(state.input->uses().begin(), state.input->uses().end());
    std::ranges::sort(uses, {}, [](Use use) { return std::pair(use.node->id(), use.slot); });
    for (const Use use : uses) {
      if (IsShapeOnlySlot(*use.node, use.slot) || IsPlanOp(*use.node, kReadStateOp)) continue;
      Value*& value = logical[&use.node->graph()];
      if (value == nullptr) {
        Value* stored = caches_.Read(*state.input, state.pair->axis, use.node->graph());
        r_.InsertBefore(*stored->producer()->next());
        value = caches_.Logical(stored, state.rank(), state.pair->axis);
      }
      r_.Keeping([&] { use.Set(value); });
    }
  }

  // Has a graph return its output in the stored order.
  void Return(Use output, const Carried& state) {
    Value& value = *output.node->input(output.slot);
    Node* writer = value.producer();
    const auto reads_bytes = [](Use use) { return !IsShapeOnlySlot(*use.node, use.slot); };
    const auto has_its_rank = [&](const Graph* branch) {
      return r_.fact(*branch->outputs()[value.output_index()]).rank() == state.rank();
    };
    if (writer != nullptr && writer->Is("If") &&
        std::ranges::count_if(value.uses(), reads_bytes) == 1 &&
        std::ranges::all_of(writer->subgraphs(), has_its_rank)) {
      for (const Graph* branch : writer->subgraphs())
        Return({&branch->return_node(), value.output_index()}, state);
      return;
    }
    const bool is_local = writer != nullptr && &writer->graph() == &output.node->graph();
    r_.InsertBefore(is_local ? *writer->next() : *output.node);
    Value* stored = caches_.StoredOf(&value);
    Value* result =
        r_.Add(PlanOp(kWriteStateOp), {stored != nullptr ? stored : InStoredOrder(&value, state)},
               {{"axis", int64_t{state.pair->axis}}});
    result->producer()->name = r_.namer().NodeName("write_" + state.pair->output);
    r_.Keeping([&] {
      output.Set(result);
      if (!is_local) return;
      // Nothing need be transposed for the sake of its shape.
      for (const Use use : std::vector(value.uses().begin(), value.uses().end())) {
        if (!reads_bytes(use)) use.Set(result);
      }
      result->name = std::exchange(value.name, r_.namer().ValueName(value.name));
      result->type = std::exchange(value.type, {});
      result->annotations = std::exchange(value.annotations, {});
    });
  }

  Graph& graph_;
  Rewriter r_;
  Caches caches_{r_};
  std::vector<Carried> carried_;
};

struct PlaceState : Pass {
  Info info() const override {
    return {"place-state",
            "Pairs the inputs and outputs of --state, and lets caches grow in place.",
            Stage::kPlain, Stage::kPlain};
  }

  absl::Status Run(Model& model, PassContext& context) const override {
    if (!model.plan.state.empty()) return absl::OkStatus();  // strip-lowering has kept it.
    ASSIGN_OR_RETURN(model.plan.state, MatchStatePairs(model, context.options().state));
    ASSIGN_OR_RETURN(const bool stores, MayStoreState(context));
    if (model.plan.state.empty()) return absl::OkStatus();
    context.Count("pairs", std::ssize(model.plan.state));
    RETURN_IF_ERROR(Normalize(model, context));
    {
      StatePlacer placer(model, context);
      if (stores) placer.ExpandLayers();
      placer.Classify();
      if (!stores) return absl::OkStatus();
      RETURN_IF_ERROR(placer.Store());
    }
    ASSIGN_OR_RETURN(const auto remove_dead, context.extensions().passes.Create("remove-dead"));
    return remove_dead->Run(model, context);
  }
};

}  // namespace

std::unique_ptr<Pass> MakePlaceState() { return std::make_unique<PlaceState>(); }

}  // namespace onnxopt

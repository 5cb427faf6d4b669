#include "passes/verify/trace.h"

#include <algorithm>

#include "ir/ops/state.h"
#include "onnxopt/op.h"
#include "onnxopt/status.h"

namespace onnxopt {
namespace {

constexpr int kHost = 0;

int QueueOf(const Node& node) { return *node.plan.stream + 1; }

// What all graphs share.
struct Tables {
  struct OfValue {
    int written_at = -1;  // A step of its own graph's trace.
    int tenant = -1;      // Of an owner, likewise.
    // The node that wrote in place last: for an owner so far, and when this value was made.
    const Node* overwritten_by = nullptr;
    const Node* content_from = nullptr;
  };

  const Shapes& shapes;
  Traces traces;
  std::vector<OfValue> values;
  std::vector<int> issued_at;                   // By node.
  std::vector<std::vector<const Value*>> held;  // By node: the owners in its graphs, at any depth.
};

class Player {
 public:
  Player(const Graph& graph, Tables& tables)
      : graph_(graph), tables_(tables), home_(graph.parent() ? QueueOf(*graph.parent()) : 1) {
    trace_.queues = home_ + 1;
    for (const Node& node : graph.nodes())
      trace_.queues = std::max(trace_.queues, QueueOf(node) + 1);
    tails_.assign(trace_.queues, Issue(nullptr, kHost, {}));
  }

  absl::StatusOr<Trace> Play() && {
    const Node* parent = graph_.parent();
    RETURN_IF_ERROR(PlayOnce());
    if (parent != nullptr && !parent->Is("If")) {
      ++iteration_;
      RETURN_IF_ERROR(PlayOnce());
    }
    return std::move(trace_);
  }

 private:
  using Steps = absl::InlinedVector<int, 8>;

  // Adds a step that starts when all of `after` have finished.
  int Issue(const Node* node, int queue, const Steps& after) {
    const int step = static_cast<int>(trace_.steps.size());
    const size_t queues = trace_.queues;
    trace_.steps.push_back({node, queue, iteration_});
    trace_.finished.resize((step + 1) * queues, -1);
    int* finished = &trace_.finished[step * queues];
    for (int earlier : after) {
      for (size_t i = 0; i < queues; ++i) {
        finished[i] = std::max(finished[i], trace_.finished[earlier * queues + i]);
      }
      int& own = finished[trace_.steps[earlier].queue];
      own = std::max(own, earlier);
    }
    finished[kHost] = step - 1;  // The host has issued every earlier step.
    return step;
  }

  int Enqueue(const Node* node, int queue, Steps after = {}) {
    after.push_back(tails_[kHost]);
    after.push_back(tails_[queue]);
    return tails_[queue] = Issue(node, queue, after);
  }

  Tables::OfValue& State(const Value& value) { return tables_.values[value.id()]; }
  const Value& Owner(const Value& value) const { return *tables_.traces.owners[value.id()]; }

  void Record(const Value& value, int step, int queue, bool writes) {
    const Value& owner = Owner(value);
    if (&owner.graph() != &graph_ || State(owner).tenant < 0) return;
    auto& touches = trace_.tenants[State(owner).tenant].touches;
    auto same = std::ranges::find(touches, queue, &Trace::Touch::queue);
    if (same == touches.end()) {
      touches.push_back({step, queue, &value, writes});
    } else if (step >= same->step) {
      *same = {step, queue, &value, writes};
    }
  }

  // The write may begin when `first_write` starts, and is over with `step`.
  void Create(const Value& value, int first_write, int step) {
    State(value) = {.written_at = step, .tenant = static_cast<int>(trace_.tenants.size())};
    trace_.tenants.push_back({.value = &value, .first_write = first_write});
    Record(value, step, trace_.steps[step].queue, true);
  }

  // `value` must have been written when `step` starts. The fork sees to that for an input's bytes,
  // and the host knows its size before it issues the graph.
  absl::Status CheckWritten(const Value& value, int step, std::string_view what = "") {
    if (&value.graph() != &graph_ || value.producer() == nullptr) return absl::OkStatus();
    const int writer = State(value).written_at;
    const Trace::Touch write = {writer, trace_.steps[writer].queue};
    if (trace_.IsOver(write, step)) return absl::OkStatus();
    const std::optional<int64_t> bytes = tables_.shapes[value].byte_size();
    return Invalid("race: ", trace_.Describe(step), " reads ", what, "'", value.name, "'",
                   bytes.has_value() ? absl::StrCat(" (", *bytes, " bytes)") : "", " while ",
                   trace_.Describe(writer), " may still be writing it; ",
                   trace_.MissingWait(write, step));
  }

  absl::Status CheckIntact(const Value& value, int step) {
    const Node* overwriter = State(Owner(value)).overwritten_by;
    if (&Owner(value).graph() != &graph_ || State(value).content_from == overwriter) {
      return absl::OkStatus();
    }
    return Invalid("race: ", trace_.Describe(step), " reads '", value.name, "' after ",
                   overwriter->Describe(), " has written '", overwriter->output()->name,
                   "' over it; give '", overwriter->output()->name, "' bytes of its own");
  }

  absl::Status PlayOnce() {
    const Node* parent = graph_.parent();
    const int begin_host = Enqueue(parent, kHost);
    const int begin = Enqueue(parent, home_);
    for (int queue = kHost + 1; queue < trace_.queues; ++queue) tails_[queue] = begin;
    for (const Value* input : graph_.inputs()) {
      const int step = input->plan.side == Side::kGpu ? begin : begin_host;
      if (!input->is_weight()) Create(*input, step, step);
    }

    for (const Node& node : graph_.nodes()) RETURN_IF_ERROR(PlayNode(node));

    // The streams join. The host waits for that only at the end of the main graph.
    const Steps all(tails_.begin(), tails_.end());
    const int end_host = Enqueue(parent, kHost, parent == nullptr ? all : Steps());
    const int end = Enqueue(parent, home_, all);
    for (const Value* journal : journals_) Record(*journal, end, home_, false);
    const Node& result = graph_.return_node();
    for (int slot = 0; slot < result.num_inputs(); ++slot) {
      const Value* value = result.input(slot);
      if (value == nullptr) continue;
      const int step = result.plan.reads[slot] == Access::kGpu ? end : end_host;
      RETURN_IF_ERROR(CheckWritten(*value, step));
      RETURN_IF_ERROR(CheckIntact(*value, step));
      // A result is read as the next iteration's inputs are written, two steps on. The executor
      // takes care of one that is itself an input.
      const int last =
          Owner(*value).is_input() || parent == nullptr || parent->Is("If") || iteration_ > 0
              ? step
              : step + 2;
      Record(*value, last, trace_.steps[step].queue, false);
    }
    return absl::OkStatus();
  }

  absl::Status PlayNode(const Node& node) {
    Steps waits;
    for (const Node* awaited : node.plan.waits) {
      const int step = &awaited->graph() == &graph_ ? tables_.issued_at[awaited->id()] : -1;
      if (step < 0) {
        return Invalid(node.Describe(), " waits for ", awaited->Describe(),
                       ", which is no earlier node of its graph; remove that wait");
      }
      waits.push_back(step);
    }
    const int queue = QueueOf(node);
    const bool has_graphs = !node.subgraphs().empty();
    const bool host_takes_part =
        has_graphs || (!IsUpload(node) && std::ranges::count(node.plan.reads, Access::kHost) > 0);
    // What the host does itself for a node of a GPU stream, it does without that stream's waits.
    const int issue = queue != kHost && host_takes_part ? Enqueue(&node, kHost) : -1;
    const int step = tables_.issued_at[node.id()] = Enqueue(&node, queue, waits);
    auto begins = [&](Side side) { return side == Side::kHost && issue >= 0 ? issue : step; };

    for (int slot = 0; slot < node.num_inputs(); ++slot) {
      const Value* value = node.input(slot);
      if (value == nullptr) continue;
      if (node.plan.reads[slot] == Access::kShape) {
        if (!tables_.shapes[*value].size_depends_on_data()) continue;
        RETURN_IF_ERROR(CheckWritten(*value, step, "the size of "));
        continue;
      }
      const int from = begins(node.plan.reads[slot] == Access::kGpu ? Side::kGpu : Side::kHost);
      RETURN_IF_ERROR(CheckWritten(*value, from));
      RETURN_IF_ERROR(CheckIntact(*value, step));
    }
    // To append to a cache leaves its bytes as they are, as a view does.
    const bool in_place =
        !IsView(node) && (!IsPlanOp(node, kWriteRowsOp) || node.input(rows::kStarts) != nullptr);
    for (const Value* output : node.outputs()) {
      if (in_place && output != nullptr && output->plan.alias_of != nullptr)
        RETURN_IF_ERROR(CheckInPlace(*output, step));
    }
    for (int slot = 0; slot < node.num_inputs(); ++slot) {
      const Access access = node.plan.reads[slot];
      if (node.input(slot) == nullptr || access == Access::kShape) continue;
      Record(*node.input(slot), step, access == Access::kHost && issue >= 0 ? kHost : queue, false);
    }
    if (has_graphs) {
      for (const Value* value : node.Captures()) {
        RETURN_IF_ERROR(CheckWritten(*value, begins(value->plan.side)));
        RETURN_IF_ERROR(CheckIntact(*value, step));
        Record(*value, step, queue, false);
      }
    }

    for (const Value* output : node.outputs()) {
      if (output == nullptr || IsHostWait(node)) continue;
      const Value* source = output->plan.alias_of;
      if (&Owner(*output) == output) {
        Create(*output, has_graphs ? begins(output->plan.side) : step, step);
        if (rows::IsJournal(*output)) journals_.push_back(output);
        continue;
      }
      State(*output) = {.written_at = step,
                        .content_from = in_place ? &node : State(*source).content_from};
      if (in_place) State(Owner(*output)).overwritten_by = &node;
      Record(*output, step, queue, in_place);
    }
    for (const Value* inner : tables_.held[node.id()]) {
      const bool downloaded = inner->producer() != nullptr && IsDownload(*inner->producer());
      trace_.tenants.push_back({.value = inner,
                                .first_write = downloaded ? step : begins(inner->plan.side),
                                .touches = {{step, queue, inner, true}},
                                .holder = &node});
    }
    return absl::OkStatus();
  }

  absl::Status CheckInPlace(const Value& output, int step) {
    const Node& node = *output.producer();
    const Value& source = *output.plan.alias_of;
    const Value& owner = Owner(source);
    auto refuse = [&](const auto&... why) {
      return Invalid(node.Describe(), " writes '", output.name, "' over '", source.name, "', ",
                     why..., "; give '", output.name, "' bytes of its own");
    };
    if (owner.producer() == nullptr) {
      return refuse("but the ", owner.is_weight() ? "weight" : "graph input", " '", owner.name,
                    "' must never be written");
    }
    const bool is_cache = rows::CacheOf(output) == &source;
    if (owner.plan.alias_of != nullptr && !is_cache)
      return refuse("but only WriteRows may change state");
    if (&owner.graph() != &graph_) return refuse("whose bytes belong to an enclosing graph");
    for (int slot = 0; slot < node.num_inputs(); ++slot) {
      const Value* other = node.input(slot);
      if (other == nullptr || node.plan.reads[slot] == Access::kShape) continue;
      if (&Owner(*other) == &owner &&
          (other != &source || !(is_cache || MayWorkInPlace(node, slot)))) {
        return refuse("while it reads the same bytes as '", other->name, "'");
      }
    }
    for (const Trace::Touch& touch : trace_.tenants[State(owner).tenant].touches) {
      if (trace_.IsOver(touch, step)) continue;
      return Invalid("race: ", trace_.Describe(step), " writes '", output.name, "' in place while ",
                     trace_.Describe(touch.step), " may still be reading '", touch.value->name,
                     "' from the same bytes; ", trace_.MissingWait(touch, step));
    }
    return absl::OkStatus();
  }

  const Graph& graph_;
  Tables& tables_;
  const int home_;  // The queue that the graph forks from and joins into.
  int iteration_ = 0;
  Trace trace_;
  std::vector<const Value*> journals_;  // A run that fails reads them at its end.
  std::vector<int> tails_;              // By queue: the step that its next one follows.
};

// Plays the graphs in `graph`, then `graph`. Adds the owners that stand in them to `held`.
absl::Status PlayAll(const Graph& graph, Tables& tables, std::vector<const Value*>& held) {
  std::vector<const Value*>& owners = tables.traces.owners;
  ForEachValue(graph, [&](const Value& value) {
    const Value* source = value.plan.alias_of;
    // State that a run sees through one node alone is that node's to hand on.
    const bool is_state =
        source != nullptr && value.plan.side == Side::kGpu && ReadsStateAlone(*value.producer());
    owners[value.id()] = source != nullptr && !is_state ? owners[source->id()] : &value;
    const bool awaits = value.producer() != nullptr && IsHostWait(*value.producer());
    if (source == nullptr && !value.is_weight() && !awaits) held.push_back(&value);
  });
  for (const Node& node : graph.nodes()) {
    std::vector<const Value*>& inner = tables.held[node.id()];
    for (const Graph* body : node.subgraphs()) RETURN_IF_ERROR(PlayAll(*body, tables, inner));
    held.insert(held.end(), inner.begin(), inner.end());
  }
  ASSIGN_OR_RETURN(Trace trace, Player(graph, tables).Play());
  tables.traces.graphs.push_back(std::move(trace));
  return absl::OkStatus();
}

}  // namespace

std::string Trace::Describe(int step) const {
  const Step& at = steps[step];
  if (at.node == nullptr) return "the caller";
  return absl::StrCat(at.node->Describe(), at.iteration > 0 ? ", one iteration later," : "");
}

std::string Trace::MissingWait(const Touch& touch, int later) const {
  const Step& first = steps[touch.step];
  const Step& second = steps[later];
  // Results are read as the next inputs are written, and a node's slots as its outputs are.
  if (first.node == nullptr || second.node == nullptr || touch.queue == kHost ||
      (first.node == second.node && first.iteration == second.iteration) ||
      (touch.step >= later && first.iteration >= second.iteration)) {
    return "no wait can order them, so give them different bytes";
  }
  const std::string awaited = absl::StrCat("'", first.node->name, "'");
  if (first.iteration != second.iteration || &first.node->graph() != &second.node->graph()) {
    return absl::StrCat("a HostWait for ", awaited, " is missing at the end of its graph");
  }
  if (second.queue == QueueOf(*second.node)) {
    return absl::StrCat("'", second.node->name, "' must wait for ", awaited);
  }
  return absl::StrCat("a HostWait for ", awaited, " is missing before '", second.node->name, "'");
}

absl::StatusOr<Traces> Traces::Play(const Model& model, const Shapes& symbolic) {
  Tables tables = {.shapes = symbolic};
  tables.traces.owners.resize(model.value_id_limit());
  tables.values.resize(model.value_id_limit());
  tables.issued_at.assign(model.node_id_limit(), -1);
  tables.held.resize(model.node_id_limit());
  std::vector<const Value*> held;
  RETURN_IF_ERROR(PlayAll(model.graph(), tables, held));
  return std::move(tables.traces);
}

}  // namespace onnxopt

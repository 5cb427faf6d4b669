#include "passes/planning/lifetimes.h"

#include <algorithm>
#include <cstdint>

#include "ir/core/plan_metadata.h"
#include "ir/ops/state.h"
#include "onnxopt/op.h"
#include "onnxopt/status.h"
#include "passes/planning/binding.h"
#include "passes/planning/timeline.h"

namespace onnxopt {
namespace {

using Clock = Timeline::Clock;
constexpr int kHostLane = Timeline::kHostLane;

// A lifetime as the streams see it.
struct Span {
  int lane = kHostLane;  // Of its writer.
  Clock start;           // What has finished when it is first written.
  Clock end;             // The last use on each lane.
};

// A buffer is free for a later one when the later one's start includes its end. The starts of one
// lane only grow, so a buffer conflicts with a run of each lane's buffers, and a binary search
// finds where the run ends. Up to the shortest run that is an interval; the rest are listed as
// pairs.
//
// Streams that go long without meeting would make the pairs quadratic. Each lane then gets a pool
// of its own, in which intervals are exact, at the price of no sharing between lanes.
void FindConflicts(const std::vector<Span>& spans, int lanes, Conflicts& conflicts) {
  const int count = static_cast<int>(spans.size());
  std::vector<std::vector<int>> written_on(lanes);
  for (int i = 0; i < count; ++i) written_on[spans[i].lane].push_back(i);
  auto first_free = [&](int i, const std::vector<int>& lane) {
    return std::partition_point(lane.begin(), lane.end(), [&](int other) {
      return other <= i || !Includes(spans[other].start, spans[i].end);
    });
  };
  auto index_at = [&](const std::vector<int>& lane, auto at) {
    return at == lane.end() ? count : *at;
  };

  const int64_t budget = std::min(int64_t{64} * count, int64_t{8} * count + 100'000);
  for (int i = 0; i < count && std::ssize(conflicts.others) <= budget; ++i) {
    int& upper = conflicts.lifetimes[i].upper = count;
    absl::InlinedVector<std::vector<int>::const_iterator, 6> ends;
    for (const std::vector<int>& lane : written_on) {
      ends.push_back(first_free(i, lane));
      upper = std::min(upper, index_at(lane, ends.back()));
    }
    for (int lane = 0; lane < lanes; ++lane) {
      for (auto at = ends[lane]; at != written_on[lane].begin() && *--at >= upper;) {
        conflicts.others.emplace_back(i, *at);
      }
    }
  }
  if (std::ssize(conflicts.others) <= budget) return;

  conflicts.others = {};
  conflicts.pools = lanes;
  for (int i = 0; i < count; ++i) {
    const std::vector<int>& lane = written_on[spans[i].lane];
    conflicts.lifetimes[i].upper = index_at(lane, first_free(i, lane));
    conflicts.lifetimes[i].pool = spans[i].lane;
  }
}

class LifetimeFinder {
 public:
  explicit LifetimeFinder(const Model& model)
      : model_(model),
        roots_(model.value_id_limit()),
        copied_(model.value_id_limit()),
        index_(model.value_id_limit(), -1),
        positions_(model.node_id_limit()) {}

  absl::StatusOr<Lifetimes> Build() && {
    RETURN_IF_ERROR(CheckGpuNumbers(model_));
    RETURN_IF_ERROR(FindRoots(model_.graph()));
    for (Lifetimes::Place& place : result_.places) {
      place.arena = HomeOf(place.root->is_weight() ? *place.value : *place.root);
    }
    AddScope(model_.graph());
    return std::move(result_);
  }

 private:
  absl::Status FindRoots(const Graph& graph) {
    auto add = [&](const Value& value, const Value& root, bool has_no_bytes = false) {
      roots_[value.id()] = &root;
      result_.places.push_back({.value = &value, .root = &root, .has_no_bytes = has_no_bytes});
    };
    for (const Value* input : graph.inputs()) add(*input, *input);
    for (const Value* weight : graph.initializers()) {
      if (!weight->is_input()) add(*weight, *weight);
    }
    for (const Node& node : graph.nodes()) {
      if (!node.plan.stream.has_value() || *node.plan.stream < kHostStream ||
          *node.plan.stream >= kMaxStreams) {
        return Invalid(node.Describe(), " needs the host or a stream below ", kMaxStreams,
                       "; lower the model again");
      }
      for (const Graph* subgraph : node.subgraphs()) RETURN_IF_ERROR(FindRoots(*subgraph));
      for (const Value* output : node.outputs()) {
        if (output == nullptr) continue;
        const Value* aliased = output->plan.alias_of;
        if (aliased != nullptr && std::ranges::count(node.inputs(), aliased) == 0) {
          return Invalid("'", output->name, "' aliases '", aliased->name, "', which ",
                         node.Describe(), " does not read; lower the model again");
        }
        add(*output, aliased != nullptr ? *roots_[aliased->id()] : *output, IsHostWait(node));
      }
      const Value* staged = IsUpload(node)     ? node.input(0)
                            : IsDownload(node) ? node.output()
                                               : nullptr;
      if (staged != nullptr && !roots_[staged->id()]->is_weight()) {
        copied_[roots_[staged->id()]->id()] = true;
      }
    }
    return absl::OkStatus();
  }

  int HomeOf(const Value& value) const {
    if (value.plan.side == Side::kGpu && !value.is_weight())
      return ArenaOf(Space::kGpu, value.plan.gpu);
    return ArenaOf(copied_[value.id()] ? Space::kPinned : Space::kHost);
  }

  // Returns the index of the graph's scope.
  int AddScope(const Graph& graph) {
    const Timeline timeline = Timeline::Of(graph, positions_);
    const int end = graph.num_nodes() + 1;
    Lifetimes::Scope scope;
    scope.positions = end + 1;
    const int arenas = CountArenas(model_);
    scope.arenas.resize(arenas);
    std::vector<std::vector<Span>> spans(arenas);
    int last_host_node = 0;

    // The host writes the host memory in and around an If, Loop or Scan as it issues the node,
    // whatever that node's stream has yet to finish.
    auto begin = [&](int arena, int position, bool while_issuing) -> Lifetime& {
      Span& span = spans[arena].emplace_back();
      span.end.resize(timeline.lanes());
      span.end[timeline.lane(position)] = position;
      if (while_issuing && SpaceOfArena(arena) != Space::kGpu &&
          timeline.lane(position) != kHostLane) {
        span.start.resize(timeline.lanes());
        timeline.Join(span.start, last_host_node);
      } else {
        span.lane = timeline.lane(position);
        span.start.assign(timeline.Start(position).begin(), timeline.Start(position).end());
      }
      Lifetime& lifetime = scope.arenas[arena].lifetimes.emplace_back();
      lifetime.first = lifetime.last = position;
      return lifetime;
    };
    auto write = [&](const Value& value, int position, bool while_issuing) {
      index_[value.id()] = static_cast<int>(spans[HomeOf(value)].size());
      begin(HomeOf(value), position, while_issuing).value = value.id();
    };
    auto use = [&](const Value* value, int position) {
      if (value == nullptr) return;
      const Value& root = *roots_[value->id()];
      if (&root.graph() != &graph || index_[root.id()] < 0) return;
      const int arena = HomeOf(root);
      const int lane = position == end ? kHostLane : timeline.lane(position);
      int& last_on_lane = spans[arena][index_[root.id()]].end[lane];
      last_on_lane = std::max(last_on_lane, position);
      int& last = scope.arenas[arena].lifetimes[index_[root.id()]].last;
      last = std::max(last, position);
    };

    for (const Value* input : graph.inputs()) {
      if (graph.parent() == nullptr && !copied_[input->id()]) continue;
      write(*input, 0, false);
      // The next iteration's inputs are written while this one's results are read.
      if (graph.parent() != nullptr) use(input, end);
    }
    for (const Node& node : graph.nodes()) {
      const int position = positions_[node.id()];
      const bool has_graphs = !node.subgraphs().empty();
      for (int slot = 0; slot < node.num_inputs(); ++slot) {
        if (node.plan.reads[slot] != Access::kShape) use(node.input(slot), position);
      }
      for (const Value* output : node.outputs()) {
        if (output == nullptr || output->plan.alias_of != nullptr || IsHostWait(node)) continue;
        // A failure anywhere in the run needs the journal, and a nested graph's bytes do not last.
        const bool is_journal = rows::IsJournal(*output);
        if (is_journal && graph.parent() != nullptr) continue;
        write(*output, position, has_graphs);
        if (is_journal) use(output, end);
      }
      if (has_graphs) {
        for (const Value* value : node.Captures()) use(value, position);
        absl::InlinedVector<int, 2> inner;
        for (const Graph* subgraph : node.subgraphs()) inner.push_back(AddScope(*subgraph));
        for (int arena = 0; arena < arenas; ++arena) {
          begin(arena, position, true).scopes = inner;
        }
      }
      if (timeline.lane(position) == kHostLane) last_host_node = position;
    }
    for (const Value* output : graph.outputs()) use(output, end);

    for (int arena = 0; arena < arenas; ++arena) {
      FindConflicts(spans[arena], timeline.lanes(), scope.arenas[arena]);
    }
    result_.scopes.push_back(std::move(scope));
    return static_cast<int>(result_.scopes.size()) - 1;
  }

  const Model& model_;
  Lifetimes result_;
  std::vector<const Value*> roots_;  // By value.
  std::vector<bool> copied_;         // By root: a copy reads or writes its bytes on the host.
  std::vector<int> index_;           // By root: its lifetime, if it has one.
  std::vector<int> positions_;       // By node.
};

}  // namespace

absl::StatusOr<Lifetimes> Lifetimes::Of(const Model& model) {
  return LifetimeFinder(model).Build();
}

}  // namespace onnxopt

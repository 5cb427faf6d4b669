#include "tests/support/plan_oracle.h"

#include <algorithm>
#include <map>
#include <vector>

#include "onnxopt/op.h"

namespace onnxopt {
namespace {

const Value& RootOf(const Value& value) {
  return value.plan.alias_of != nullptr ? RootOf(*value.plan.alias_of) : value;
}

// One graph, with the graphs in it as parts of their nodes.
class Oracle {
 public:
  Oracle(const Graph& graph, const Shapes& symbolic, const Binding& binding)
      : graph_(graph), symbolic_(symbolic), binding_(binding) {}

  bool IsSafe() {
    const Node* parent = graph_.parent();
    const int home = parent != nullptr ? *parent->plan.stream : 0;
    std::vector<std::pair<size_t, Side>> carried;
    for (int iteration = 0; iteration < (parent != nullptr && !parent->Is("If") ? 2 : 1);
         ++iteration) {
      current_.clear();
      const int begin_host = Event(kHostStream);
      fork_ = Event(home);
      auto begin = [&](Side side) { return side == Side::kGpu ? fork_ : begin_host; };
      for (const auto& [life, side] : carried) lives_[life].uses.push_back(begin(side));
      for (const Value* input : graph_.inputs())
        Write(*input, begin(input->plan.side), begin(input->plan.side));
      for (const Node& node : graph_.nodes()) AddNode(node);

      std::vector<int> all(reached_by_.size());
      for (int i = 0; i < std::ssize(all); ++i) all[i] = i;
      const int end_host = Event(kHostStream, parent == nullptr ? all : std::vector<int>());
      const int end = Event(home, all);
      for (int slot = 0; slot < std::ssize(graph_.outputs()); ++slot) {
        const Value& value = *graph_.outputs()[slot];
        const bool on_gpu = graph_.return_node().plan.reads[slot] == Access::kGpu;
        Read(value, on_gpu ? end : end_host, on_gpu ? end : end_host);
        if (current_.contains(&value) && !RootOf(value).is_input()) {
          carried.emplace_back(current_[&value], value.plan.side);
        }
      }
    }
    for (size_t later = 0; later < lives_.size(); ++later) {
      for (size_t earlier = 0; earlier < later; ++earlier) {
        safe_ = safe_ && MayCoexist(lives_[earlier], lives_[later]);
      }
    }
    return safe_;
  }

 private:
  struct Life {
    const Value* value;
    int start;              // Of its write.
    std::vector<int> uses;  // Its write first.
    int group;              // Shared by aliases, and by the values in one node's graphs.
    bool in_place = false;
  };

  int Event(int stream, std::vector<int> after = {}) {
    const int event = static_cast<int>(reached_by_.size());
    for (int earlier = 0; earlier < event; ++earlier) {
      if (streams_[earlier] == stream || streams_[earlier] == kHostStream) after.push_back(earlier);
    }
    if (stream != kHostStream && fork_ >= 0) after.push_back(fork_);
    std::vector<char> reached(event);
    std::sort(after.rbegin(), after.rend());
    for (int earlier : after) {
      if (reached[earlier]) continue;
      reached[earlier] = true;
      for (int i = 0; i < earlier; ++i) reached[i] = reached[i] || reached_by_[earlier][i];
    }
    reached_by_.push_back(std::move(reached));
    streams_.push_back(stream);
    return event;
  }

  bool Precedes(int a, int b) const { return a < b && reached_by_[b][a]; }

  void Write(const Value& value, int start, int finish) {
    const auto source = current_.find(value.plan.alias_of);
    const int group = source != current_.end() ? lives_[source->second].group : next_group_++;
    current_[&value] = lives_.size();
    lives_.push_back({&value,
                      start,
                      {finish},
                      group,
                      value.plan.alias_of != nullptr && !IsView(*value.producer())});
  }

  // A read of only the size has no `finish`.
  void Read(const Value& value, int start, std::optional<int> finish) {
    if (!current_.contains(&value)) return;
    Life& life = lives_[current_[&value]];
    safe_ = safe_ && (value.is_input() || Precedes(life.uses.front(), start));
    if (finish.has_value()) life.uses.push_back(*finish);
  }

  void AddNode(const Node& node) {
    std::vector<int> waits;
    for (const Node* awaited : node.plan.waits) waits.push_back(events_.at(awaited));
    const bool on_host = node.plan.stream == kHostStream;
    const int issue = Event(kHostStream, on_host ? waits : std::vector<int>());
    const int run = events_[&node] = on_host ? issue : Event(*node.plan.stream, waits);
    // The host is still issuing an If, Loop or Scan when the node's first GPU work starts.
    const int issued = IsControlFlow(node) && !on_host ? Event(kHostStream) : issue;
    auto start = [&](Side side) { return side == Side::kHost ? issue : run; };
    for (int slot = 0; slot < node.num_inputs(); ++slot) {
      const Value* value = node.input(slot);
      if (value == nullptr) continue;
      if (node.plan.reads[slot] != Access::kShape) {
        const int at = IsUpload(node) ? run : start(value->plan.side);
        Read(*value, at, at == issue ? issued : at);
      } else if (symbolic_[*value].size_depends_on_data()) {
        Read(*value, run, std::nullopt);
      }
    }
    for (const Value* value : node.Captures()) Read(*value, start(value->plan.side), run);
    for (const Value* output : node.outputs()) {
      if (output != nullptr)
        Write(*output, IsControlFlow(node) ? start(output->plan.side) : run, run);
    }
    const int group = next_group_++;
    for (Graph* body : node.subgraphs()) {
      ForEachGraph(*body, [&](const Graph& inner) {
        ForEachValue(inner, [&](const Value& value) {
          if (value.plan.alias_of != nullptr) return;
          const bool downloaded = value.producer() != nullptr && IsDownload(*value.producer());
          lives_.push_back({&value, downloaded ? run : start(value.plan.side), {run}, group});
        });
      });
    }
  }

  bool MayCoexist(const Life& a, const Life& b) const {
    auto is_over = [&](int use) { return Precedes(use, b.start); };
    if (a.group == b.group) {
      return !b.in_place ||
             std::ranges::all_of(a.uses, [&](int use) { return use == b.start || is_over(use); });
    }
    // A view of a captured value is checked where that value stands.
    for (const Value* value : {a.value, b.value}) {
      if (value->plan.alias_of != nullptr && &RootOf(*value).graph() != &graph_) return true;
    }
    const Buffer& x = binding_[*a.value];
    const Buffer& y = binding_[*b.value];
    const bool overlap =
        x.offset.has_value() && y.offset.has_value() && x.arena() == y.arena() &&
        std::max(*x.offset, *y.offset) < std::min(*x.offset + *x.bytes, *y.offset + *y.bytes);
    return !overlap || std::ranges::all_of(a.uses, is_over);
  }

  const Graph& graph_;
  const Shapes& symbolic_;
  const Binding& binding_;
  bool safe_ = true;
  int fork_ = -1;
  int next_group_ = 0;
  std::vector<std::vector<char>> reached_by_;  // By event: which earlier ones finish before it.
  std::vector<int> streams_;                   // By event.
  std::map<const Node*, int> events_;
  std::vector<Life> lives_;
  std::map<const Value*, size_t> current_;  // Each value's life in this iteration.
};

}  // namespace

bool IsSafeByBruteForce(const Model& model, const Shapes& symbolic, const Binding& binding) {
  bool safe = true;
  ForEachGraph(model.graph(), [&](const Graph& graph) {
    safe = safe && Oracle(graph, symbolic, binding).IsSafe();
  });
  return safe;
}

}  // namespace onnxopt

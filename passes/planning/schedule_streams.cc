// schedule-streams: gives each node a stream and the fewest waits that order it after its inputs.
#include <algorithm>
#include <functional>
#include <memory>
#include <numeric>
#include <optional>
#include <ranges>
#include <tuple>
#include <vector>

#include "ir/core/plan_metadata.h"
#include "onnxopt/edit.h"
#include "onnxopt/op.h"
#include "onnxopt/pass.h"
#include "onnxopt/status.h"
#include "passes/planning/binding.h"
#include "passes/planning/plan_nodes.h"
#include "passes/planning/timeline.h"

namespace onnxopt {
namespace {

constexpr int kHostLane = Timeline::kHostLane;

// One node of the graph that is being scheduled. Other nodes are named by their index.
struct Task {
  Node* node = nullptr;
  bool on_gpu = false;
  int lane = kHostLane;
  absl::InlinedVector<int, 4> after;       // Must have finished when this starts.
  absl::InlinedVector<int, 2> host_after;  // Those of `after` that the host itself must wait for.
};

// What an If, Loop or Scan does, in or around its graphs.
struct Reach {
  bool gpu = false;
  bool host = false;  // It writes host memory, or its graphs read some.
};

class Scheduler {
 public:
  Scheduler(Model& model, const Shapes& shapes, PassContext& context)
      : model_(model),
        shapes_(shapes),
        context_(context),
        copy_lanes_(AnyNode(model.graph(), IsWeightUpload) ? 1 : 0),
        work_lanes_(
            std::min(context.options().streams, kMaxStreams / model.plan.gpus - copy_lanes_)),
        lanes_(FirstLane(model.plan.gpus)),
        index_(model.node_id_limit()),
        reach_(model.node_id_limit()),
        size_read_inside_(model.value_id_limit()) {}

  void Run() {
    Survey(model_.graph());
    Schedule(model_.graph(), Timeline::LaneOf(0));
  }

 private:
  // Each GPU has its lanes for work, and then one for streamed weights if the model has any.
  int FirstLane(int gpu) const { return Timeline::LaneOf(gpu * (work_lanes_ + copy_lanes_)); }
  // Where the node's GPU starts in a graph that forks from `home`.
  int HomeOf(const Task& task, int home) const {
    const int first = FirstLane(task.node->plan.gpu);
    return home >= first && home < first + work_lanes_ ? home : first;
  }

  // Fills in `reach_` and `size_read_inside_`, and returns the reach of `graph`.
  Reach Survey(const Graph& graph) {
    Reach whole;
    auto touch = [](Reach& reach, Side side) {
      (side == Side::kGpu ? reach.gpu : reach.host) = true;
    };
    auto read = [&](const Node& node) {
      for (int slot = 0; slot < node.num_inputs(); ++slot) {
        const Value* value = node.input(slot);
        if (value == nullptr) continue;
        const Access access = node.plan.reads[slot];
        if (access == Access::kGpu) whole.gpu = reach_[node.id()].gpu = true;
        if (access == Access::kHost && !value->is_weight()) whole.host = true;
        if (access == Access::kShape && &value->graph() != &graph) {
          size_read_inside_[value->id()] = true;
          whole.host = whole.host || value->plan.side == Side::kHost;
        }
      }
    };
    for (const Value* input : graph.inputs()) touch(whole, input->plan.side);
    for (const Node& node : graph.nodes()) {
      Reach& reach = reach_[node.id()];
      read(node);
      touch(reach, node.plan.side);
      for (const Value* output : node.outputs()) {
        if (output != nullptr) touch(reach, output->plan.side);
      }
      for (const Graph* subgraph : node.subgraphs()) Merge(reach, Survey(*subgraph));
      Merge(whole, reach);
    }
    read(graph.return_node());
    return whole;
  }

  static void Merge(Reach& into, Reach from) {
    into.gpu = into.gpu || from.gpu;
    into.host = into.host || from.host;
  }

  // `home` is the lane that `graph` forks from and joins into.
  void Schedule(Graph& graph, int home) {
    std::vector<Task> tasks;
    tasks.reserve(graph.num_nodes());
    for (Node& node : graph.nodes()) {
      index_[node.id()] = static_cast<int>(tasks.size());
      tasks.push_back(MakeTask(node));
    }
    ChooseLanes(tasks, home);
    HoldBackWeights(tasks);
    AddWaits(graph, tasks);
    for (const Task& task : tasks) {
      for (Graph* subgraph : task.node->subgraphs()) {
        Schedule(*subgraph, task.on_gpu ? task.lane : home);
      }
    }
  }

  Task MakeTask(Node& node) const {
    Task task;
    task.node = &node;
    task.on_gpu = node.subgraphs().empty() ? node.plan.side == Side::kGpu : reach_[node.id()].gpu;
    auto depend = [&](const Value& value, bool host_needs_it) {
      if (value.producer() == nullptr || &value.graph() != &node.graph()) return;
      task.after.push_back(index_[value.producer()->id()]);
      if (host_needs_it) task.host_after.push_back(task.after.back());
    };
    for (int slot = 0; slot < node.num_inputs(); ++slot) {
      const Value* value = node.input(slot);
      if (value == nullptr) continue;
      const Access access = node.plan.reads[slot];
      if (access != Access::kShape || shapes_[*value].size_depends_on_data()) {
        depend(*value, access != Access::kGpu);
      }
    }
    // No wait crosses into a nested graph, so its node waits for all that it captures.
    if (node.subgraphs().empty()) return task;
    for (const Value* value : node.Captures()) {
      depend(*value, value->plan.side == Side::kHost || (size_read_inside_[value->id()] &&
                                                         shapes_[*value].size_depends_on_data()));
    }
    return task;
  }

  // Puts the downloads that one node makes the host wait for into one set, so that they get one
  // stream and the last one's event serves for all. Returns each task's representative.
  static std::vector<int> GroupDownloads(const std::vector<Task>& tasks) {
    std::vector<int> parent(tasks.size());
    std::iota(parent.begin(), parent.end(), 0);
    auto find = [&](int i) {
      while (parent[i] != i) i = parent[i] = parent[parent[i]];
      return i;
    };
    for (const Task& task : tasks) {
      int first = -1;
      for (int before : task.host_after) {
        if (!IsDownload(*tasks[before].node)) continue;
        const int other = find(before);
        if (first >= 0 && tasks[first].node->plan.gpu != tasks[other].node->plan.gpu) continue;
        if (first < 0) first = other;
        parent[std::max(first, other)] = std::min(first, other);
        first = std::min(first, other);
      }
    }
    for (size_t i = 0; i < parent.size(); ++i) parent[i] = parent[parent[i]];
    return parent;
  }

  // A greedy chain cover: a node extends the stream that one of its inputs was last on. Failing
  // that it takes a stream whose work it follows anyway, and else the one that has rested longest.
  void ChooseLanes(std::vector<Task>& tasks, int home) const {
    const std::vector<int> leaders = GroupDownloads(tasks);
    // A view of a weight or an input follows nothing and launches nothing, so it takes no stream
    // from others. It gets that of its first reader.
    std::vector<bool> floats(tasks.size());
    std::vector<int> positions(tasks.size());
    std::vector<bool> ends_in_upload(lanes_);
    Timeline timeline(lanes_);
    auto choose = [&](const Task& task, const Timeline::Clock& needed) {
      const int first = FirstLane(task.node->plan.gpu);
      if (IsWeightUpload(*task.node)) return first + work_lanes_;
      const int own = HomeOf(task, home);
      int best = own;
      std::pair<int, int> best_rank = {4, 0};
      for (int i = 0; i < work_lanes_; ++i) {
        const int lane = first + (own - first + i) % work_lanes_;
        const int last = timeline.last(lane);
        std::pair<int, int> rank = {needed[lane] >= last ? 2 : 3, needed[lane] >= last ? 0 : last};
        auto is_last = [&](int before) { return last > 0 && positions[before] == last; };
        if (std::any_of(task.after.begin(), task.after.end(), is_last)) rank = {1, 0};
        // Uploads share one engine, and would only hold up more streams.
        if (IsUpload(*task.node) && ends_in_upload[lane]) rank = {0, 0};
        if (rank < best_rank) std::tie(best_rank, best) = std::pair(rank, lane);
      }
      return best;
    };
    for (int i = 0; i < std::ssize(tasks); ++i) {
      Task& task = tasks[i];
      floats[i] = task.on_gpu && IsView(*task.node) &&
                  std::all_of(task.after.begin(), task.after.end(),
                              [&](int before) { return floats[before] || !tasks[before].on_gpu; });
      if (floats[i]) continue;
      Timeline::Clock start = timeline.Next(kHostLane);
      for (int before : task.after) timeline.Join(start, positions[before]);
      if (task.on_gpu) task.lane = leaders[i] != i ? tasks[leaders[i]].lane : choose(task, start);
      timeline.Join(start, timeline.last(task.lane));
      positions[i] = timeline.Append(task.lane, start);
      ends_in_upload[task.lane] = IsUpload(*task.node);
    }
    for (Task& task : std::views::reverse(tasks)) {
      if (!task.on_gpu) continue;
      if (task.lane == kHostLane) task.lane = HomeOf(task, home);
      for (int before : task.after) {
        if (floats[before] && tasks[before].node->plan.gpu == task.node->plan.gpu)
          tasks[before].lane = task.lane;
      }
    }
  }

  // A streamed weight's upload waits for all that its GPU has been given before it. It may then
  // take the bytes of the weights that those nodes read, so its position says how far it runs
  // ahead.
  void HoldBackWeights(std::vector<Task>& tasks) const {
    std::vector<int> last(lanes_, -1);
    for (int i = 0; copy_lanes_ > 0 && i < std::ssize(tasks); ++i) {
      Task& task = tasks[i];
      last[task.lane] = i;
      if (!IsWeightUpload(*task.node)) continue;
      for (int lane = task.lane - work_lanes_; lane < task.lane; ++lane) {
        if (last[lane] >= 0) task.after.push_back(last[lane]);
      }
    }
  }

  void AddWaits(Graph& graph, const std::vector<Task>& tasks) {
    Timeline timeline(lanes_);
    std::vector<int> positions(tasks.size());
    // Taken from the latest down, a node is left out exactly when the waits so far imply it.
    auto wait_for = [&](absl::Span<const int> needed, Timeline::Clock& start) {
      absl::InlinedVector<int, 4> sorted(needed.begin(), needed.end());
      std::sort(sorted.begin(), sorted.end(), std::greater<>());
      std::vector<Node*> waits;
      for (int before : sorted) {
        if (timeline.Covers(start, positions[before])) continue;
        timeline.Join(start, positions[before]);
        waits.push_back(tasks[before].node);
      }
      std::reverse(waits.begin(), waits.end());
      if (!waits.empty()) context_.Count("waits", std::ssize(waits));
      return waits;
    };
    auto host_wait = [&](absl::Span<const int> needed, Node& before) {
      Timeline::Clock start = timeline.Next(kHostLane);
      std::vector<Node*> waits = wait_for(needed, start);
      if (waits.empty()) return;
      AddHostWait(std::move(waits), before);
      timeline.Append(kHostLane, start);
    };
    for (int i = 0; i < std::ssize(tasks); ++i) {
      const Task& task = tasks[i];
      if (task.on_gpu) host_wait(task.host_after, *task.node);
      Timeline::Clock start = timeline.Next(task.lane);
      task.node->plan.stream = Timeline::StreamOf(task.lane);
      task.node->plan.waits = wait_for(task.after, start);
      positions[i] = timeline.Append(task.lane, start);
    }
    if (graph.parent() != nullptr) host_wait(NeededAtEnd(graph, tasks), graph.return_node());
  }

  // The host does not block when a nested graph ends. It goes on to read the host values that the
  // graph returns and, in a loop, to write the body's host memory again.
  std::vector<int> NeededAtEnd(const Graph& graph, const std::vector<Task>& tasks) const {
    const Task end = MakeTask(graph.return_node());
    std::vector<int> needed(end.host_after.begin(), end.host_after.end());
    if (graph.parent()->Is("If")) return needed;
    for (int i = 0; i < std::ssize(tasks); ++i) {
      const Node& node = *tasks[i].node;
      if (IsDownload(node) ||
          (IsUpload(node) && !IsWeightUpload(node) && &node.input(0)->graph() == &graph) ||
          (!node.subgraphs().empty() && reach_[node.id()].host)) {
        needed.push_back(i);
      }
    }
    return needed;
  }

  // HostWait is an Identity to other runtimes, which not all of them have for every type.
  Value* AwaitedValue(const Node& node) const {
    Value* any = nullptr;
    for (Value* output : node.outputs()) {
      if (output == nullptr) continue;
      if (shapes_[*output].is_tensor() && BitWidth(shapes_[*output].dtype) >= 8) return output;
      if (any == nullptr) any = output;
    }
    return any != nullptr ? any : node.input(0);
  }

  void AddHostWait(std::vector<Node*> waits, Node& before) {
    if (!namer_.has_value()) namer_.emplace(model_.graph());
    Value* awaited = AwaitedValue(*waits.back());
    Node& node = before.graph().AddNode(kHostWaitOp, {awaited},
                                        {namer_->ValueName(awaited->name + "_awaited")}, &before);
    node.domain = kPlanDomain;
    node.overload = EnsureIdentityFunction(model_, kHostWaitOp, shapes_[*awaited].dtype);
    node.name = namer_->NodeName("wait_" + awaited->name);
    node.plan.target = "cpu";
    node.plan.reads = {Access::kShape};
    node.plan.stream = kHostStream;
    node.plan.waits = std::move(waits);
    context_.Count("host-waits");
  }

  Model& model_;
  const Shapes& shapes_;
  PassContext& context_;
  const int copy_lanes_;  // Of each GPU, as is the next.
  const int work_lanes_;
  const int lanes_;
  std::optional<Namer> namer_;
  std::vector<int> index_;              // By node: its task in its own graph.
  std::vector<Reach> reach_;            // By node.
  std::vector<bool> size_read_inside_;  // By value: a nested graph reads only its shape.
};

struct ScheduleStreams : Pass {
  Info info() const override {
    return {"schedule-streams", "Give each node a stream and the fewest waits", Stage::kCopied};
  }

  absl::Status Run(Model& model, PassContext& context) const override {
    if (model.plan.stage >= Stage::kScheduled) {
      context.Note("the model keeps the schedule that it has; strip-lowering removes it");
      return absl::OkStatus();
    }
    if (context.options().streams < 1) {
      return Invalid("--streams is ", context.options().streams, ", and must be at least 1");
    }
    RETURN_IF_ERROR(CheckGpuNumbers(model));
    ASSIGN_OR_RETURN(const auto shapes, context.analyses().Symbolic(model));
    Scheduler(model, *shapes, context).Run();
    model.plan.stage = Stage::kScheduled;
    return absl::OkStatus();
  }
};

}  // namespace

std::unique_ptr<Pass> MakeScheduleStreams() { return std::make_unique<ScheduleStreams>(); }

}  // namespace onnxopt

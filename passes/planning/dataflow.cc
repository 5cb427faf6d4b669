#include "passes/planning/dataflow.h"

#include <array>
#include <functional>
#include <queue>
#include <utility>

#include "absl/functional/function_ref.h"
#include "onnxopt/op.h"

namespace onnxopt {
namespace {

using Order = Dataflow::Order;

std::vector<int> PositionsIn(const Order& order) {
  std::vector<int> positions(order.size());
  for (int i = 0; i < std::ssize(order); ++i) positions[order[i]] = i;
  return positions;
}

double BytesWritten(const Dataflow& flow, const Dataflow::Task& task) {
  double bytes = 0;
  for (int block : task.writes) bytes += flow.blocks[block].bytes.estimated;
  return bytes;
}

// List scheduling: of the tasks that are ready, the earliest of the lowest rank goes next.
Order ByRank(const std::vector<Dataflow::Task>& tasks, const Order& order,
             absl::FunctionRef<int(const Dataflow::Task&)> rank) {
  const std::vector<int> positions = PositionsIn(order);
  using Key = std::pair<int, int>;
  std::priority_queue<Key, std::vector<Key>, std::greater<>> ready;
  std::vector<size_t> finished_inputs(tasks.size());
  for (int index : order) {
    if (tasks[index].before.empty()) ready.emplace(rank(tasks[index]), positions[index]);
  }
  Order result;
  while (!ready.empty()) {
    result.push_back(order[ready.top().second]);
    ready.pop();
    for (int reader : tasks[result.back()].after) {
      if (++finished_inputs[reader] < tasks[reader].before.size()) continue;
      ready.emplace(rank(tasks[reader]), positions[reader]);
    }
  }
  return result;
}

}  // namespace

Footprint Dataflow::Peak(const Order& order) const {
  std::vector<int> reads_done(blocks.size());
  auto is_dead = [&](int block) {
    return reads_done[block] == blocks[block].readers && !blocks[block].returned;
  };
  Footprint live;
  Footprint peak;
  for (int index : order) {
    const Task& task = tasks[index];
    for (int block : task.writes) live = live + blocks[block].bytes;
    for (int block : task.reads) ++reads_done[block];
    Footprint now = live + task.inner;
    if (std::any_of(task.overwritable.begin(), task.overwritable.end(), is_dead)) {
      now = now - blocks[task.writes.front()].bytes;
    }
    peak = Footprint::Max(peak, now);
    for (const Indices* touched : {&task.reads, &task.writes}) {
      for (int block : *touched) {
        if (is_dead(block)) live = live - blocks[block].bytes;
      }
    }
  }
  return peak;
}

Order Dataflow::WithTightCopies(const Order& order) const {
  auto is_copy = [&](int index) { return IsCopy(*tasks[index].node); };
  auto is_loose = [&](int index) {
    const Task& task = tasks[index];
    return is_copy(index) && std::none_of(task.before.begin(), task.before.end(), is_copy) &&
           std::none_of(task.after.begin(), task.after.end(), is_copy);
  };
  const int count = static_cast<int>(order.size());
  std::vector<std::array<int, 3>> keys(count);
  std::vector<bool> moves_to_reader(count);
  for (int position = 0; position < count; ++position) {
    const int index = order[position];
    const Task& task = tasks[index];
    if (!is_loose(index)) {
      keys[index] = {position, 0, 0};
      for (int slot = 0; slot < std::ssize(task.before); ++slot) {
        if (!moves_to_reader[task.before[slot]]) continue;
        moves_to_reader[task.before[slot]] = false;
        keys[task.before[slot]] = {position, -1, slot};
      }
    } else if (IsUpload(*task.node)) {
      moves_to_reader[index] = true;
      keys[index] = {count, 0, 0};
    } else if (task.before.empty()) {
      keys[index] = {-1, 0, 0};
    } else {
      keys[index] = {keys[task.before.front()][0], 1, task.node->input(0)->output_index()};
    }
  }
  Order result = order;
  std::stable_sort(result.begin(), result.end(), [&](int a, int b) { return keys[a] < keys[b]; });
  return result;
}

Order Dataflow::WithEarlyUploads(const Order& order) const {
  Order result = order;
  std::stable_partition(result.begin(), result.end(), [&](int index) {
    return IsUpload(*tasks[index].node) && tasks[index].before.empty();
  });
  return result;
}

Order Dataflow::FreeingFirst(const Order& order) const {
  const std::vector<int> positions = PositionsIn(order);
  // While a block has one reader left, the exclusive-or of its readers names that one.
  std::vector<int> readers_left(blocks.size());
  std::vector<int> last_reader(blocks.size());
  std::vector<int> missing(tasks.size());
  std::vector<double> growth(tasks.size());
  for (int index : order) {
    missing[index] = static_cast<int>(tasks[index].before.size());
    growth[index] = BytesWritten(*this, tasks[index]);
    for (int block : tasks[index].reads) {
      ++readers_left[block];
      last_reader[block] ^= index;
    }
  }
  auto credit = [&](int block) {
    if (readers_left[block] != 1 || blocks[block].returned) return false;
    growth[last_reader[block]] -= blocks[block].bytes.estimated;
    return true;
  };
  for (int block = 0; block < std::ssize(blocks); ++block) credit(block);

  Order result;
  std::vector<bool> taken(tasks.size());
  std::priority_queue<int, std::vector<int>, std::greater<>> urgent;  // Of positions.
  auto take = [&](int index) {
    taken[index] = true;
    urgent.push(positions[index]);
  };
  auto consider = [&](int index) {
    if (!taken[index] && missing[index] == 0 && growth[index] <= 0) take(index);
  };
  for (int next : order) {
    if (!taken[next]) take(next);
    while (!urgent.empty()) {
      const int index = order[urgent.top()];
      urgent.pop();
      result.push_back(index);
      for (int block : tasks[index].reads) {
        --readers_left[block];
        last_reader[block] ^= index;
        if (credit(block)) consider(last_reader[block]);
      }
      for (int reader : tasks[index].after) {
        --missing[reader];
        consider(reader);
      }
    }
  }
  return result;
}

// Sethi and Ullman's order for expression trees (1970), with sizes: operands go by how much more
// they need than they leave behind. On a graph that is no tree this is only a heuristic.
Order Dataflow::DepthFirst(const Order& order) const {
  const std::vector<int> positions = PositionsIn(order);
  std::vector<double> need(tasks.size());
  std::vector<double> left(tasks.size());
  std::vector<Indices> operands(tasks.size());
  for (int index : order) {
    const Task& task = tasks[index];
    Indices& sorted = operands[index] = task.before;
    std::sort(sorted.begin(), sorted.end(), [&](int a, int b) {
      return std::pair(left[a] - need[a], positions[a]) <
             std::pair(left[b] - need[b], positions[b]);
    });
    double held = 0;
    for (int operand : sorted) {
      need[index] = std::max(need[index], held + need[operand]);
      held += left[operand];
    }
    const double written = BytesWritten(*this, task);
    need[index] = std::max(need[index], held + written + task.inner.estimated);
    left[index] = task.writes.empty() && IsView(*task.node) ? held : written;
  }

  Order result;
  std::vector<bool> seen(tasks.size());
  std::vector<std::pair<int, size_t>> path;  // Each task with its next operand.
  for (int root : order) {
    if (!tasks[root].after.empty()) continue;
    path.emplace_back(root, 0);
    while (!path.empty()) {
      auto& [index, next] = path.back();
      if (next == operands[index].size()) {
        result.push_back(index);
        path.pop_back();
      } else if (const int operand = operands[index][next++]; !seen[operand]) {
        seen[operand] = true;
        path.emplace_back(operand, 0);
      }
    }
  }
  return result;
}

Order Dataflow::Overlapping(const Order& order) const {
  return ByRank(tasks, order, [](const Task& task) { return static_cast<int>(task.role); });
}

Order Dataflow::ByGpu(const Order& order, bool sends_last) const {
  return ByRank(tasks, order, [&](const Task& task) {
    return 2 * task.node->plan.gpu + (sends_last && IsPeerCopy(*task.node) ? 1 : 0);
  });
}

}  // namespace onnxopt

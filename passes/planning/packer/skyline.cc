#include <algorithm>
#include <bit>
#include <cstdint>
#include <functional>
#include <limits>
#include <queue>
#include <span>
#include <utility>
#include <vector>

#include "passes/planning/packer/greedy.h"

namespace onnxopt::packing {
namespace {

constexpr int kNone = std::numeric_limits<int>::max();

// The unplaced items as points (lower, upper) of a k-d tree, in heap layout.
class Candidates {
 public:
  Candidates(const Instance& instance, std::span<const int> order) : leaf_of_(order.size()) {
    std::vector<Node> leaves;
    leaves.reserve(order.size());
    for (const int item : order) {
      const Item& it = instance.items[item];
      leaves.push_back({it.lower, it.upper, static_cast<int>(leaves.size())});
    }
    nodes_.resize(2 * std::bit_ceil(order.size()));
    Build(1, leaves, /*by_lower=*/true);
  }

  // Removes the first item that lies inside [lower, upper). Returns its rank, or kNone.
  int TakeFirstInside(int lower, int upper) {
    int rank = kNone;
    Find(1, lower, upper, rank);
    if (rank == kNone) return rank;
    nodes_[leaf_of_[rank]] = Node();
    for (int node = leaf_of_[rank] / 2; node > 0; node /= 2) Update(node);
    return rank;
  }

 private:
  // Summarises the items below it.
  struct Node {
    int max_lower = -1;
    int min_upper = kNone;
    int min_rank = kNone;
  };

  void Build(int node, std::span<Node> leaves, bool by_lower) {
    if (leaves.size() == 1) {
      nodes_[node] = leaves[0];
      leaf_of_[leaves[0].min_rank] = node;
      return;
    }
    const int half = static_cast<int>(leaves.size() / 2);
    std::ranges::nth_element(leaves, leaves.begin() + half, {},
                             by_lower ? &Node::max_lower : &Node::min_upper);
    Build(2 * node, leaves.first(half), !by_lower);
    Build(2 * node + 1, leaves.subspan(half), !by_lower);
    Update(node);
  }

  void Update(int node) {
    const Node& a = nodes_[2 * node];
    const Node& b = nodes_[2 * node + 1];
    nodes_[node] = {std::max(a.max_lower, b.max_lower), std::min(a.min_upper, b.min_upper),
                    std::min(a.min_rank, b.min_rank)};
  }

  void Find(int node, int lower, int upper, int& best) const {
    const Node& here = nodes_[node];
    if (here.min_rank >= best || here.max_lower < lower || here.min_upper > upper) return;
    if (leaf_of_[here.min_rank] == node) {
      best = here.min_rank;
      return;
    }
    const int first = 2 * node + (nodes_[2 * node].min_rank == here.min_rank ? 0 : 1);
    Find(first, lower, upper, best);
    Find(first ^ 1, lower, upper, best);
  }

  std::vector<Node> nodes_;
  std::vector<int> leaf_of_;  // By rank.
};

// The top of what is placed, as maximal level stretches.
class Skyline {
 public:
  struct Stretch {
    int lower = 0;
    int upper = 0;
    int64_t height = -1;
  };

  explicit Skyline(int sections) : starting_at_(sections), start_of_ending_at_(sections + 1) {
    Add({0, sections, 0});
  }

  Stretch PopLowest() {
    while (true) {
      const auto [height, lower] = lowest_.top();
      lowest_.pop();
      if (starting_at_[lower].height == height) return std::exchange(starting_at_[lower], {});
    }
  }

  // Raises the part [lower, upper) of a popped stretch.
  void Raise(const Stretch& popped, int lower, int upper, int64_t height) {
    if (popped.lower < lower) Add({popped.lower, lower, popped.height});
    if (upper < popped.upper) Add({upper, popped.upper, popped.height});
    if (HeightBefore(lower) == height) lower = start_of_ending_at_[lower];
    if (HeightFrom(upper) == height) upper = std::exchange(starting_at_[upper], {}).upper;
    Add({lower, upper, height});
  }

  int64_t LowerNeighbour(const Stretch& stretch) const {
    return std::min(HeightBefore(stretch.lower), HeightFrom(stretch.upper));
  }

 private:
  static constexpr int64_t kWall = std::numeric_limits<int64_t>::max();

  int64_t HeightBefore(int edge) const {
    return edge == 0 ? kWall : starting_at_[start_of_ending_at_[edge]].height;
  }
  int64_t HeightFrom(int edge) const {
    return edge == std::ssize(starting_at_) ? kWall : starting_at_[edge].height;
  }
  void Add(const Stretch& stretch) {
    starting_at_[stretch.lower] = stretch;
    start_of_ending_at_[stretch.upper] = stretch.lower;
    lowest_.emplace(stretch.height, stretch.lower);
  }

  using HeightAndStart = std::pair<int64_t, int>;
  std::vector<Stretch> starting_at_;
  std::vector<int> start_of_ending_at_;
  // May hold stretches that are gone.
  std::priority_queue<HeightAndStart, std::vector<HeightAndStart>, std::greater<>> lowest_;
};

}  // namespace

Offsets FillSkyline(const Instance& instance, std::span<const int> order) {
  Candidates candidates(instance, order);
  Skyline skyline(instance.num_sections());
  Offsets offsets(instance.size());
  for (int placed = 0; placed < instance.size();) {
    const Skyline::Stretch lowest = skyline.PopLowest();
    const int rank = candidates.TakeFirstInside(lowest.lower, lowest.upper);
    if (rank == kNone) {
      skyline.Raise(lowest, lowest.lower, lowest.upper, skyline.LowerNeighbour(lowest));
      continue;
    }
    const Item& item = instance.items[order[rank]];
    offsets[order[rank]] = lowest.height;
    if (++placed < instance.size()) {
      skyline.Raise(lowest, item.lower, item.upper, lowest.height + item.size);
    }
  }
  return offsets;
}

}  // namespace onnxopt::packing

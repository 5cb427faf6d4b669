// An exact search, after Moffitt's MiniMalloc (ASPLOS 2023).
//
// If a packing exists, so does one in which every item rests on the floor or on a neighbour (an
// item that it overlaps in time or conflicts with). So items are placed bottom up, each on top of
// its placed neighbours, and the only decision is "this item goes there now" or "it is deferred: it
// rests on a neighbour that is not placed yet". From that paper come this form, the bound (a
// section's floor plus its unplaced bytes must fit), the pruning of holes that an item would fill,
// and the splitting into independent groups.
//
// Its running time has a heavy tail, so this search restarts often, with noise in the order of the
// items. Two things carry over: the states that were refuted, and a weight for each section that
// caused a failure, which draws the next run to the hard places first.
#include "passes/planning/packer/search.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"

namespace onnxopt::packing {
namespace {

constexpr int64_t kInfinity = std::numeric_limits<int64_t>::max();
constexpr size_t kMaxRefuted = size_t{1} << 21;
// The search recurses once for each decision, so this bounds its stack to about 2 MiB.
constexpr int kMaxDepth = 8192;

// 1, 1, 2, 1, 1, 2, 4, ...: the restart schedule of Luby, Sinclair and Zuckerman.
int64_t Luby(uint64_t index) {
  while (!std::has_single_bit(index + 1)) index -= std::bit_floor(index) - 1;
  return static_cast<int64_t>((index + 1) / 2);
}

class Searcher {
 public:
  Searcher(const Instance& instance, int64_t capacity, Budget& budget, Random& random)
      : instance_(instance),
        items_(instance.items),
        capacity_(capacity),
        budget_(budget),
        random_(random),
        neighbours_(instance.size()),
        states_(instance.size()),
        offsets_(instance.size()),
        bottoms_(instance.size()),
        priorities_(instance.size()),
        sections_(instance.num_sections()) {
    for (int i = 0; i < instance.size(); ++i) {
      for (int j = i + 1; j < instance.size() && items_[j].lower < items_[i].upper; ++j) {
        neighbours_[i].push_back(j);
        neighbours_[j].push_back(i);
      }
      reaches_.push_back(items_[i].upper);
      for (const int other : instance.ConflictsOf(i)) {
        neighbours_[i].push_back(other);
        reaches_[i] = std::max(reaches_[i], items_[other].lower + 1);
      }
    }
    budget_.Spend(2 * instance.num_pairs);
  }

  Outcome Run(Offsets& offsets) {
    std::vector<int> all(items_.size());
    std::iota(all.begin(), all.end(), 0);
    const std::vector<int64_t> peaks = instance_.PeakLoads();
    for (int run = 0; !budget_.Exhausted(); ++run) {
      Restart(run, peaks);
      const Outcome outcome = Solve(all, /*depth=*/0);
      if (outcome == Outcome::kFound) offsets = offsets_;
      if (outcome != Outcome::kGaveUp) return outcome;
    }
    return Outcome::kGaveUp;
  }

 private:
  // Unplaced items, ascending, with no unplaced neighbour outside the group. Whatever reorders a
  // group puts it back.
  using Group = std::span<int>;

  struct State {
    int64_t rest = 0;  // The top of the highest placed neighbour.
    bool deferred = false;
    bool placed = false;
  };

  struct Section {
    double weight = 1;
    // The others describe the group last given to `Bound`.
    int64_t floor = 0;     // No unplaced item can lie lower.
    int64_t unplaced = 0;  // Bytes.
    int ready = 0;         // Items that can be placed on the floor now.
    bool blocked = false;  // One that could lie on the floor must wait for a lower section.
  };

  struct Choice {
    int item = -1;
    bool forced = false;  // If placing it fails, so does deferring it.
  };

  void Restart(int run, const std::vector<int64_t>& peaks) {
    nodes_left_ = 2 * std::ssize(items_) * Luby(run / 32 + 1) + 16;
    lowest_first_ = run % 2 == 0;
    const double kept = run % 8 == 0 ? 0 : 0.5;
    for (Section& section : sections_) section.weight = 1 + (section.weight - 1) * kept;
    // Runs take turns to prefer long items, large areas, and items in full sections.
    constexpr double kSizeWeights[] = {0.01, 1, 0.3};
    constexpr double kLoadWeights[] = {0, 0, 20};
    for (int i = 0; i < instance_.size(); ++i) {
      const double fullness = static_cast<double>(peaks[i]) / static_cast<double>(capacity_);
      priorities_[i] = std::log(items_[i].length()) +
                       kSizeWeights[run % 3] * std::log(static_cast<double>(items_[i].size)) +
                       kLoadWeights[run % 3] * fullness + 0.7 * random_.Fraction();
    }
  }

  // Leaves `states_` as it found them, unless it finds a packing.
  Outcome Solve(Group group, int depth) {
    if (--nodes_left_ < 0 || depth > kMaxDepth || budget_.Exhausted()) return Outcome::kGaveUp;
    const uint64_t key = Fingerprint(group);
    if (refuted_.contains(key) || !Bound(group)) return Outcome::kImpossible;
    const Choice choice = Choose(group);
    Outcome outcome = TryPlacing(group, choice.item, depth);
    if (outcome == Outcome::kImpossible && !choice.forced) {
      outcome = TryDeferring(group, choice.item, depth);
    }
    if (outcome == Outcome::kImpossible) {
      if (refuted_.size() == kMaxRefuted) refuted_.clear();
      refuted_.insert(key);
    }
    return outcome;
  }

  Outcome TryPlacing(Group group, int item, int depth) {
    const size_t mark = trail_.size();
    offsets_[item] = states_[item].rest;
    const int64_t top = offsets_[item] + items_[item].size;
    Change(item).placed = true;
    for (const int other : neighbours_[item]) {
      if (!states_[other].placed && states_[other].rest < top) Change(other) = {.rest = top};
    }
    const auto position = std::ranges::lower_bound(group, item);
    std::rotate(position, position + 1, group.end());
    const Outcome outcome = SolveParts(group.first(group.size() - 1), depth + 1);
    std::rotate(position, group.end() - 1, group.end());
    if (outcome != Outcome::kFound) Undo(mark);
    return outcome;
  }

  Outcome TryDeferring(Group group, int item, int depth) {
    const size_t mark = trail_.size();
    Change(item).deferred = true;
    for (const int other : neighbours_[item]) {
      if (!states_[other].placed && Interchangeable(item, other)) Change(other).deferred = true;
    }
    const Outcome outcome = Solve(group, depth + 1);
    if (outcome != Outcome::kFound) Undo(mark);
    return outcome;
  }

  Outcome SolveParts(Group items, int depth) {
    std::vector<Group> parts;
    int reach = 0;
    for (size_t begin = 0, i = 0; i < items.size(); ++i) {
      reach = std::max(reach, reaches_[items[i]]);
      if (i + 1 == items.size() || items_[items[i + 1]].lower >= reach) {
        parts.push_back(items.subspan(begin, i + 1 - begin));
        begin = i + 1;
      }
    }
    if (parts.size() > 1) {
      // One hopeless part makes work on the others useless, and small parts fail soonest.
      for (const Group part : parts) {
        if (refuted_.contains(Fingerprint(part)) || !Bound(part)) return Outcome::kImpossible;
      }
      std::ranges::stable_sort(parts, {}, &Group::size);
    }
    for (const Group part : parts) {
      if (const Outcome outcome = Solve(part, depth); outcome != Outcome::kFound) return outcome;
    }
    return Outcome::kFound;
  }

  // Works out the floors. Returns false if the group cannot be packed from this state.
  bool Bound(Group group) {
    int64_t lowest_top = kInfinity;
    for (const int i : group) {
      if (!states_[i].deferred) lowest_top = std::min(lowest_top, states_[i].rest + items_[i].size);
    }
    if (lowest_top == kInfinity) return false;

    const std::span<Section> sections = SectionsOf(group);
    for (Section& section : sections) section = {.weight = section.weight, .floor = kInfinity};
    budget_.Spend(std::ssize(sections) + 8 * std::ssize(group));
    for (const int i : group) {
      const int64_t bottom = states_[i].deferred ? DeferredBottom(i, lowest_top) : states_[i].rest;
      if (bottom > capacity_ - items_[i].size) return false;
      bottoms_[i] = bottom;
      for (Section& section : SectionsOf(i)) {
        section.floor = std::min(section.floor, bottom);
        section.unplaced += items_[i].size;
      }
      budget_.Spend(items_[i].length());
    }
    bool fits = true;
    for (Section& section : sections) {
      if (section.unplaced == 0 || Slack(section) >= 0) continue;
      section.weight += 1;
      fits = false;
    }
    return fits;
  }

  // A lower bound on the offset of a deferred item, which lies on top of an unplaced neighbour.
  int64_t DeferredBottom(int item, int64_t lowest_top) {
    int64_t neighbour_bottom = kInfinity;
    int64_t neighbour_top = kInfinity;
    for (const int other : neighbours_[item]) {
      if (states_[other].placed) continue;
      neighbour_bottom = std::min(neighbour_bottom, states_[other].rest);
      neighbour_top = std::min(neighbour_top, states_[other].rest + items_[other].size);
    }
    budget_.Spend(std::ssize(neighbours_[item]));
    const int64_t rest = states_[item].rest;
    // It would fit in the hole that it left, and the branch that put it there has failed.
    if (neighbour_bottom >= rest + items_[item].size) return kInfinity;
    return std::max({rest + 1, neighbour_top, lowest_top});
  }

  // Picks the item to branch on. `Bound` has just passed on `group`.
  Choice Choose(Group group) {
    const std::span<Section> sections = SectionsOf(group);
    if (const int item = SpanningItem(group, std::ssize(sections)); item >= 0) {
      return {.item = item, .forced = true};
    }
    const int section = ChooseSection(group);
    Choice choice;
    double best = -1;
    for (const int i : group) {
      if (items_[i].lower > section) break;
      if (items_[i].upper <= section || states_[i].rest != sections_[section].floor) continue;
      if (states_[i].deferred) continue;
      const double score = priorities_[i] + 0.3 * FlushEdges(i, sections);
      if (score > best) choice.item = i;
      best = std::max(best, score);
    }
    return choice;
  }

  // On a level floor, an item that lives through all sections may as well go to the bottom.
  int SpanningItem(Group group, int64_t num_sections) const {
    int spanning = -1;
    for (const int i : group) {
      if (states_[i].rest != states_[group[0]].rest || states_[i].deferred) return -1;
      if (items_[i].length() == num_sections) spanning = i;
    }
    return spanning;
  }

  // Picks a section in a valley of the skyline: the lowest, or the one with the least freedom.
  int ChooseSection(Group group) {
    for (const int i : group) {
      if (states_[i].deferred) continue;
      const int64_t rest = states_[i].rest;
      int64_t lowest = kInfinity;
      for (const Section& section : SectionsOf(i)) lowest = std::min(lowest, section.floor);
      if (lowest == rest && BelowItsConflicts(i)) {
        for (Section& section : SectionsOf(i)) ++section.ready;
      } else {
        for (Section& section : SectionsOf(i)) section.blocked |= section.floor == rest;
      }
      budget_.Spend(items_[i].length());
    }
    const Section* chosen = nullptr;
    std::pair<int64_t, double> best = {kInfinity, 0};
    for (const Section& section : SectionsOf(group)) {
      if (section.ready == 0 || section.blocked) continue;
      const int branches = section.ready + (Slack(section) > 0 ? 1 : 0);
      const double freedom = branches / section.weight;
      const double slack = static_cast<double>(Slack(section)) / static_cast<double>(capacity_);
      std::pair<int64_t, double> score = {0, freedom * (slack + 0.01)};
      if (lowest_first_) score = {section.floor, freedom};
      if (branches == 1) score.first = -1;
      if (score < best) chosen = &section;
      best = std::min(best, score);
    }
    // The lowest item that is not deferred is ready, and no section of it is blocked.
    return static_cast<int>(chosen - sections_.data());
  }

  // Whether no item that conflicts with `item` could still be placed lower.
  bool BelowItsConflicts(int item) {
    budget_.Spend(std::ssize(instance_.ConflictsOf(item)) / 4);
    return std::ranges::none_of(instance_.ConflictsOf(item), [&](int other) {
      return !states_[other].placed && bottoms_[other] < states_[item].rest;
    });
  }

  // How many of the item's ends meet a wall, and how many of its top corners continue a floor.
  int FlushEdges(int item, std::span<const Section> sections) const {
    const int64_t bottom = states_[item].rest;
    const int64_t first = sections.data() - sections_.data();
    int count = 0;
    for (const int beside : {items_[item].lower - 1, items_[item].upper}) {
      const bool inside = first <= beside && beside < first + std::ssize(sections);
      const int64_t floor = inside ? sections_[beside].floor : kInfinity;
      count += (floor > bottom ? 1 : 0) + (floor == bottom + items_[item].size ? 1 : 0);
    }
    return count;
  }

  bool Interchangeable(int a, int b) const {
    return items_[a].lower == items_[b].lower && items_[a].upper == items_[b].upper &&
           items_[a].size == items_[b].size && instance_.ConflictsOf(a).empty() &&
           instance_.ConflictsOf(b).empty();
  }

  // A collision could only hide a packing, never let a wrong one through.
  uint64_t Fingerprint(Group group) const {
    uint64_t sum = 0;
    for (const int i : group) {
      sum += Mix(Mix(2 * i + (states_[i].deferred ? 2 : 1)) + states_[i].rest);
    }
    return sum;
  }

  int64_t Slack(const Section& section) const {
    return capacity_ - section.floor - section.unplaced;
  }
  std::span<Section> SectionsOf(int item) {
    return std::span(sections_).subspan(items_[item].lower, items_[item].length());
  }
  std::span<Section> SectionsOf(Group group) {
    int upper = 0;
    for (const int i : group) upper = std::max(upper, items_[i].upper);
    return {sections_.begin() + items_[group[0]].lower, sections_.begin() + upper};
  }

  State& Change(int item) {
    trail_.emplace_back(item, states_[item]);
    return states_[item];
  }
  void Undo(size_t mark) {
    for (; trail_.size() > mark; trail_.pop_back()) {
      states_[trail_.back().first] = trail_.back().second;
    }
  }

  const Instance& instance_;
  const std::vector<Item>& items_;
  const int64_t capacity_;
  Budget& budget_;
  Random& random_;
  std::vector<std::vector<int>> neighbours_;
  std::vector<int> reaches_;  // No neighbour of an item starts at or after its reach.

  std::vector<State> states_;
  std::vector<std::pair<int, State>> trail_;
  Offsets offsets_;
  Offsets bottoms_;  // From `Bound`: how low each unplaced item could lie.

  std::vector<double> priorities_;
  std::vector<Section> sections_;
  absl::flat_hash_set<uint64_t> refuted_;
  int64_t nodes_left_ = 0;
  bool lowest_first_ = true;
};

}  // namespace

int64_t StepsPerDescent(const Instance& instance) {
  if (instance.size() > kMaxDepth / 2) return kInfinity;
  return instance.size() * (instance.num_pairs / 4 + 2 * int64_t{instance.size()});
}

Outcome Search(const Instance& instance, int64_t capacity, Budget& budget, Random& random,
               Offsets& offsets) {
  return Searcher(instance, capacity, budget, random).Run(offsets);
}

}  // namespace onnxopt::packing

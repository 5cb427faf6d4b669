#include "onnxopt/packer.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <numeric>
#include <queue>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_format.h"
#include "passes/planning/packer/effort.h"
#include "passes/planning/packer/greedy.h"
#include "passes/planning/packer/instance.h"
#include "passes/planning/packer/search.h"

namespace onnxopt {
namespace packing {
namespace {

// With all sizes together below this, no sum of an offset and a size overflows.
constexpr int64_t kMaxTotalBytes = int64_t{1} << 62;

absl::Status Validate(const PackProblem& problem, const PackOptions& options) {
  if (options.alignment < 1 || options.alignment > kMaxTotalBytes) {
    return absl::InvalidArgumentError(
        absl::StrFormat("the alignment is %d; it must be from 1 to 2^62", options.alignment));
  }
  if (options.capacity && *options.capacity < 0) {
    return absl::InvalidArgumentError(
        absl::StrFormat("the capacity is %d; it cannot be negative", *options.capacity));
  }
  const int64_t count = std::ssize(problem.buffers);
  int64_t room = kMaxTotalBytes;
  for (int64_t i = 0; i < count; ++i) {
    const auto [lower, upper, size] = problem.buffers[i];
    if (size < 0) {
      return absl::InvalidArgumentError(
          absl::StrFormat("buffer %d has the negative size %d", i, size));
    }
    if (upper < lower) {
      return absl::InvalidArgumentError(
          absl::StrFormat("buffer %d ends at %d, before it starts at %d", i, upper, lower));
    }
    if (size > room - options.alignment) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "the sizes overflow: with buffer %d (%d bytes) they add up to 2^62 or more", i, size));
    }
    room -= size + options.alignment - 1;
  }
  for (const auto& [a, b] : problem.conflicts) {
    if (a < 0 || b < 0 || a >= count || b >= count || a == b) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "the conflict (%d, %d) does not name two of the %d buffers", a, b, count));
    }
  }
  return absl::OkStatus();
}

enum class Placer : uint8_t { kFirstFit, kSkyline };

// Items go in descending order of a weighted sum: the logarithms of size and length, and the peak
// load of the lifetime as a fraction of the lower bound.
struct Greedy {
  Placer placer;
  double size;
  double length;
  double load;
};

// These run whatever the budget.
constexpr std::array<Greedy, 3> kQuickOrders = {{
    {Placer::kFirstFit, 1, 0, 0},
    {Placer::kFirstFit, 1, 0.1, 1000},
    {Placer::kFirstFit, 1, 1, 0},
}};
constexpr std::array<Greedy, 5> kFurtherOrders = {{
    {Placer::kSkyline, 0.2, 1, 10},
    {Placer::kFirstFit, 0.3, 1, 30},
    {Placer::kSkyline, 0, 1, 1000},
    {Placer::kSkyline, 1, 1, 0},
    {Placer::kSkyline, 0.01, 1, 0},
}};
constexpr int kAllOrders = kFurtherOrders.size();
constexpr int kManyOrders = 64;

// An instance and the best packing of it so far.
class Part {
 public:
  explicit Part(Instance instance) : instance_(std::move(instance)) {}

  int64_t height() const { return height_; }
  // No packing is lower than this.
  int64_t proven_bound() const { return proven_bound_; }

  void PackQuickly(int64_t target, const Budget& budget) {
    for (const Greedy& greedy : kQuickOrders) {
      Try(greedy);
      if (height_ <= target || budget.OutOfTime()) return;
    }
  }

  // Goes on through the further orders and then random ones, until `rounds` have been tried in all.
  void TryMoreOrders(int64_t target, int rounds, Budget& budget) {
    const int64_t steps = 100 * int64_t{instance_.size()} * std::bit_width(instance_.items.size()) +
                          (instance_.conflicts.empty() ? 0 : 4 * instance_.num_pairs);
    while (orders_tried_ < rounds && height_ > target && !budget.Exhausted()) {
      budget.Spend(steps);
      Try(orders_tried_ < kAllOrders ? kFurtherOrders[orders_tried_] : RandomOrder());
      ++orders_tried_;
    }
  }

  bool CanSearch(const Budget& budget) const {
    return StepsPerDescent(instance_) < budget.steps_left() && !budget.OutOfTime();
  }

  // Searches for a packing no higher than `target`, with one in `divisor` of the steps left.
  void SearchFor(int64_t target, int divisor, Budget& budget) {
    const int64_t steps = budget.steps_left() / divisor;
    Budget allowance = budget.WithSteps(std::max(steps, StepsPerDescent(instance_)));
    const int64_t allowed = allowance.steps_left();
    // Every height is a sum of sizes.
    int64_t unit = 0;
    for (const Item& item : instance_.items) unit = std::gcd(unit, item.size);
    target -= target % unit;
    Offsets offsets;
    const Outcome outcome = Search(instance_, target, allowance, random_, offsets);
    if (outcome == Outcome::kFound) Keep(std::move(offsets));
    if (outcome == Outcome::kImpossible) proven_bound_ = std::max(proven_bound_, target + unit);
    budget.Spend(allowed - allowance.steps_left());
  }

  void WriteOffsets(std::vector<int64_t>& offsets) const {
    for (int i = 0; i < instance_.size(); ++i) offsets[instance_.items[i].buffer] = offsets_[i];
  }

 private:
  Greedy RandomOrder() {
    return {Placer::kSkyline, random_.Fraction() * random_.Fraction(), 1,
            std::exp(1 + 5 * random_.Fraction())};
  }

  std::vector<double> Priorities(const Greedy& greedy) const {
    std::vector<double> priorities(instance_.size());
    for (int i = 0; i < instance_.size(); ++i) {
      const Item& item = instance_.items[i];
      priorities[i] = greedy.size * std::log(static_cast<double>(item.size));
      if (greedy.length != 0) priorities[i] += greedy.length * std::log(item.length());
    }
    if (greedy.load == 0) return priorities;
    const std::vector<int64_t> peaks = instance_.PeakLoads();
    const double scale = greedy.load / static_cast<double>(instance_.LowerBound());
    for (int i = 0; i < instance_.size(); ++i) {
      priorities[i] += scale * static_cast<double>(peaks[i]);
    }
    return priorities;
  }

  Offsets Place(Placer placer, const std::vector<double>& priorities) const {
    // Beyond this, first fit takes longer than the skyline and packs no better.
    constexpr int64_t kMaxPairsPerItem = 600;
    std::vector<int> order(instance_.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater<>(), [&](int i) { return priorities[i]; });
    const bool has_conflicts = !instance_.conflicts.empty();
    if (placer == Placer::kFirstFit &&
        (has_conflicts || instance_.num_pairs <= kMaxPairsPerItem * instance_.size())) {
      return FirstFit(instance_, order);
    }
    Offsets offsets = FillSkyline(instance_, order);
    if (!has_conflicts) return offsets;
    // The skyline knows no conflicts, but its order from the bottom up is still a good one.
    std::ranges::stable_sort(order, {}, [&](int i) { return offsets[i]; });
    return FirstFit(instance_, order);
  }

  void Try(const Greedy& greedy) { Keep(Place(greedy.placer, Priorities(greedy))); }

  void Keep(Offsets offsets) {
    const int64_t height = instance_.Height(offsets);
    if (height >= height_) return;
    height_ = height;
    offsets_ = std::move(offsets);
  }

  Instance instance_;
  Offsets offsets_;
  int64_t height_ = std::numeric_limits<int64_t>::max();
  int64_t proven_bound_ = instance_.LowerBound();
  int orders_tried_ = 0;
  Random random_;
};

void Fit(Part& part, int64_t capacity, Budget& budget) {
  part.TryMoreOrders(capacity, kAllOrders, budget);
  if (part.height() <= capacity) return;
  if (part.CanSearch(budget)) {
    part.SearchFor(capacity, /*divisor=*/1, budget);
  } else {
    part.TryMoreOrders(capacity, kManyOrders, budget);
  }
}

// Lowers a part towards `goal`: straight to it if a search can, and otherwise by bisection.
void Lower(Part& part, int64_t goal, Budget& budget) {
  part.TryMoreOrders(goal, kAllOrders, budget);
  if (!part.CanSearch(budget)) part.TryMoreOrders(goal, kManyOrders, budget);
  int64_t target = goal;
  while (part.height() > std::max(goal, part.proven_bound()) && part.CanSearch(budget)) {
    part.SearchFor(target, /*divisor=*/4, budget);
    const int64_t reachable = std::max(goal, part.proven_bound());
    const int64_t from = target + 1 < part.height() ? std::max(target + 1, reachable) : reachable;
    target = std::midpoint(from, part.height() - 1);
  }
}

// Only the highest part sets the height, so it is always the one to work on. It starts with an
// equal share of the budget, and gets more each time that it is the highest again.
void Minimise(std::vector<Part>& parts, int64_t lower_bound, Budget& budget) {
  std::priority_queue<std::pair<int64_t, int>> by_height;
  for (int i = 0; i < std::ssize(parts); ++i) {
    if (parts[i].height() > lower_bound) by_height.emplace(parts[i].height(), i);
  }
  if (by_height.empty()) return;
  std::vector<int64_t> shares(parts.size(), budget.steps_left() / std::ssize(by_height));
  for (int64_t goal = lower_bound; by_height.top().first > goal && !budget.Exhausted();) {
    const int i = by_height.top().second;
    by_height.pop();
    const int64_t steps = std::clamp<int64_t>(shares[i], 1, budget.steps_left());
    Budget share = budget.WithSteps(steps);
    Lower(parts[i], goal, share);
    if (share.steps_left() == budget.steps_left()) return;  // What is left buys nothing.
    budget.Spend(steps - share.steps_left());
    shares[i] = 2 * std::min(steps, std::numeric_limits<int64_t>::max() / 2);
    goal = std::max(goal, parts[i].proven_bound());
    by_height.emplace(parts[i].height(), i);
  }
}

}  // namespace
}  // namespace packing

double Packing::gap() const {
  if (lower_bound == 0) return 0;
  return static_cast<double>(height - lower_bound) / static_cast<double>(lower_bound);
}

absl::StatusOr<Packing> Packer::Pack(const PackProblem& problem) const {
  if (absl::Status status = packing::Validate(problem, options_); !status.ok()) return status;
  packing::Budget budget(options_.max_steps, options_.time_limit_seconds);
  Packing result;
  std::vector<packing::Part> parts;
  for (packing::Instance& instance : packing::SplitIntoInstances(problem, options_.alignment)) {
    parts.emplace_back(std::move(instance));
    result.lower_bound = std::max(result.lower_bound, parts.back().proven_bound());
  }
  const int64_t target = options_.capacity.value_or(result.lower_bound);
  if (target < result.lower_bound) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("no packing fits the capacity of %d bytes: %d bytes are live at once",
                        target, result.lower_bound));
  }

  for (packing::Part& part : parts) part.PackQuickly(target, budget);
  if (options_.capacity) {
    for (packing::Part& part : parts) {
      packing::Fit(part, target, budget);
      if (part.proven_bound() > target) {
        return absl::ResourceExhaustedError(absl::StrFormat(
            "no packing fits the capacity of %d bytes: the search ruled out every one", target));
      }
    }
  } else {
    packing::Minimise(parts, target, budget);
  }

  result.offsets.resize(problem.buffers.size());
  for (const packing::Part& part : parts) {
    part.WriteOffsets(result.offsets);
    result.height = std::max(result.height, part.height());
  }
  if (options_.capacity && result.height > target) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "the search stopped before it found a packing within the capacity of %d bytes; the best "
        "takes %d, and the lower bound is %d",
        target, result.height, result.lower_bound));
  }
  return result;
}

}  // namespace onnxopt

#include "onnxopt/packer.h"

#include <algorithm>
#include <numeric>
#include <random>

#include "tests/support/support.h"

namespace onnxopt {
namespace {

PackOptions WithSteps(int64_t steps, std::optional<int64_t> capacity = std::nullopt) {
  PackOptions options;
  options.max_steps = steps;
  options.capacity = capacity;
  return options;
}

PackProblem ProblemOf(std::vector<PackBuffer> buffers) { return {std::move(buffers), {}}; }

bool MustBeApart(const PackProblem& problem, int a, int b) {
  const PackBuffer& x = problem.buffers[a];
  const PackBuffer& y = problem.buffers[b];
  if (x.size == 0 || y.size == 0) return false;
  return std::max(x.lower, y.lower) < std::min(x.upper, y.upper) ||
         std::ranges::count(problem.conflicts, std::pair(a, b)) > 0 ||
         std::ranges::count(problem.conflicts, std::pair(b, a)) > 0;
}

void ExpectValid(const PackProblem& problem, const Packing& packing) {
  const auto top = [&](int i) { return packing.offsets[i] + problem.buffers[i].size; };
  for (int a = 0; a < std::ssize(problem.buffers); ++a) {
    ASSERT_GE(packing.offsets[a], 0);
    ASSERT_LE(top(a), packing.height);
    for (int b = 0; b < a; ++b) {
      if (top(a) <= packing.offsets[b] || top(b) <= packing.offsets[a]) continue;
      ASSERT_FALSE(MustBeApart(problem, a, b)) << a << " and " << b;
    }
  }
}

// The least height, by stacking the buffers in every order.
int64_t BruteForce(const PackProblem& problem) {
  const int count = static_cast<int>(problem.buffers.size());
  bool apart[8][8] = {};
  for (int i = 0; i < count * count; ++i) {
    apart[i / count][i % count] = MustBeApart(problem, i / count, i % count);
  }
  int order[8] = {0, 1, 2, 3, 4, 5, 6, 7};
  int64_t best = INT64_MAX;
  do {
    int64_t tops[8] = {};
    int64_t height = 0;
    for (int i = 0; i < count; ++i) {
      for (int j = 0; j < i; ++j) {
        if (apart[order[i]][order[j]] && tops[j] > tops[i]) tops[i] = tops[j];
      }
      tops[i] += problem.buffers[order[i]].size;
      if (tops[i] > height) height = tops[i];
    }
    best = std::min(best, height);
  } while (std::next_permutation(order, order + count));
  return best;
}

PackProblem RandomProblem(std::mt19937& random, int count, int length, int conflicts) {
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  PackProblem problem;
  for (int i = 0; i < count; ++i) {
    const int lower = below(count) - 2;
    problem.buffers.push_back({lower, lower + below(length + 1), below(8)});
  }
  for (int i = 0; i < conflicts; ++i) {
    const int a = below(count);
    problem.conflicts.emplace_back(a, (a + 1 + below(count - 1)) % count);
  }
  return problem;
}

// Buffers that fill 24 ticks of 256 bytes with no gap.
PackProblem Tiling(std::mt19937& random) {
  PackProblem problem;
  std::vector<int64_t> floors(24);
  for (auto lowest = floors.begin(); *lowest < 256; lowest = std::ranges::min_element(floors)) {
    auto end = lowest + 1;
    while (end != floors.end() && *end == *lowest && random() % 5 != 0) ++end;
    const int64_t size = std::min<int64_t>(256 - *lowest, 8 * (1 + random() % 9));
    problem.buffers.push_back({lowest - floors.begin(), end - floors.begin(), size});
    std::fill(lowest, end, *lowest + size);
  }
  return problem;
}

TEST(Packer, AgreesWithBruteForce) {
  std::mt19937 random(1);
  int above_bound = 0;
  for (int round = 0; round < 600; ++round) {
    SCOPED_TRACE(round);
    const PackProblem problem = RandomProblem(random, 7, 3, round % 3 * 5);
    const int64_t best = BruteForce(problem);
    const Packing packing = Must(Packer().Pack(problem));
    ExpectValid(problem, packing);
    ASSERT_EQ(packing.height, best);
    ASSERT_EQ(Must(Packer(WithSteps(1 << 24, best)).Pack(problem)).height, best);
    if (best == packing.lower_bound) continue;
    ++above_bound;
    EXPECT_ERROR(Packer(WithSteps(1 << 24, best - 1)).Pack(problem), "ruled out every one");
  }
  EXPECT_GT(above_bound, 50);
}

TEST(Packer, SearchRestoresTilingsThatGreedyOrdersMiss) {
  std::mt19937 random(2);
  int missed = 0;
  for (int round = 0; round < 20; ++round) {
    const PackProblem problem = Tiling(random);
    missed += Must(Packer(WithSteps(0)).Pack(problem)).height > 256 ? 1 : 0;
    const Packing packing = Must(Packer(WithSteps(1 << 30, 256)).Pack(problem));
    ExpectValid(problem, packing);
    EXPECT_EQ(packing.gap(), 0);
  }
  EXPECT_GT(missed, 10);
}

TEST(Packer, LargerProblemsAreValidAndRepeatable) {
  std::mt19937 random(3);
  for (const auto& [length, conflicts] : {std::pair(4, 0), {40, 0}, {40, 500}, {3000, 0}}) {
    const PackProblem problem = RandomProblem(random, 1500, length, conflicts);
    const Packer packer(WithSteps(2'000'000));
    const Packing packing = Must(packer.Pack(problem));
    ExpectValid(problem, packing);
    EXPECT_LT(packing.gap(), 0.05);
    EXPECT_EQ(Must(packer.Pack(problem)).offsets, packing.offsets);
  }
}

TEST(Packer, AlignsOffsetsAndTheBound) {
  PackOptions options;
  options.alignment = 64;
  const Packing packing = Must(Packer(options).Pack(ProblemOf({{0, 2, 65}, {1, 3, 1}, {2, 4, 9}})));
  EXPECT_THAT(packing.offsets, testing::ElementsAre(0, 128, 0));
  EXPECT_EQ(packing.lower_bound, 192);
  EXPECT_EQ(packing.height, 192);
}

TEST(Packer, TakesAnEmptyProblem) {
  const Packing packing = Must(Packer().Pack({}));
  EXPECT_EQ(packing.height, 0);
  EXPECT_EQ(packing.gap(), 0);
}

TEST(Packer, SaysWhyItFails) {
  EXPECT_ERROR(Packer().Pack(ProblemOf({{0, 1, -1}})), "negative size");
  EXPECT_ERROR(Packer().Pack(ProblemOf({{2, 1, 1}})), "before it starts");
  EXPECT_ERROR(Packer().Pack(ProblemOf({{0, 1, INT64_MAX}})), "overflow");
  EXPECT_ERROR(Packer().Pack({{{0, 1, 1}}, {{0, 1}}}), "conflict (0, 1)");
  EXPECT_ERROR(Packer(WithSteps(0, 7)).Pack(ProblemOf({{0, 2, 4}, {1, 2, 4}})), "8 bytes are live");
  EXPECT_ERROR(Packer(WithSteps(0, 4)).Pack({{{0, 1, 4}, {1, 2, 4}}, {{0, 1}}}), "best takes 8");
}

}  // namespace
}  // namespace onnxopt

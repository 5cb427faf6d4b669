// min-cost against brute force. The golden files under tests/golden/placement cover the rest.
#include <random>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "onnxopt/op.h"
#include "onnxopt/pass.h"
#include "onnxopt/target.h"
#include "passes/placement/min_cut.h"
#include "tests/support/support.h"

namespace onnxopt {
namespace {

class Dice {
 public:
  explicit Dice(uint64_t seed) : engine_(seed) {}
  int Below(int64_t limit) { return static_cast<int>(engine_() % limit); }
  template <typename T>
  T Pick(const std::vector<T>& items) {
    return items[Below(std::ssize(items))];
  }

 private:
  std::mt19937_64 engine_;
};

CutProblem RandomProblem(Dice& dice) {
  CutProblem problem;
  const int size = 1 + dice.Below(9);
  for (int index = 0; index < size; ++index) {
    problem.vertices.push_back({dice.Below(20), dice.Below(20)});
    if (dice.Below(5) == 0) problem.vertices.back().fixed = static_cast<Side>(dice.Below(2));
  }
  for (int count = dice.Below(12); count > 0; --count) {
    problem.nets.push_back({dice.Below(size), {}, dice.Below(15), dice.Below(15)});
    for (int readers = dice.Below(4); readers > 0; --readers) {
      problem.nets.back().readers.push_back(dice.Below(size));
    }
  }
  return problem;
}

TEST(MinCut, MatchesBruteForceAndBreaksTiesTowardTheHost) {
  for (int seed = 0; seed < 2000; ++seed) {
    Dice dice(seed);
    const CutProblem problem = RandomProblem(dice);
    const std::vector<Side> found = problem.Solve();
    const int size = static_cast<int>(problem.vertices.size());
    for (int mask = 0; mask < 1 << size; ++mask) {
      std::vector<Side> sides;
      bool adds_only_gpu_work = true;
      for (int index = 0; index < size; ++index) {
        const std::optional<Side> fixed = problem.vertices[index].fixed;
        ASSERT_EQ(fixed.value_or(found[index]), found[index]) << seed;
        sides.push_back(fixed.value_or(static_cast<Side>(mask >> index & 1)));
        adds_only_gpu_work &= sides[index] >= found[index];
      }
      const CutCost excess = problem.CostOf(sides) - problem.CostOf(found);
      ASSERT_TRUE(excess > 0 || (excess == 0 && adds_only_gpu_work)) << seed;
    }
  }
}

// Flow has to travel the whole chain, from every distance: the worst case for augmenting paths.
TEST(MinCut, SolvesALongChainOfSlightPreferences) {
  constexpr int kLength = 100000;
  for (const auto& [copy, side] :
       {std::pair(kLength / 2 - 2, Side::kGpu), {kLength, Side::kHost}}) {
    CutProblem problem;
    problem.vertices.assign(kLength, {.on_host = 1});
    problem.vertices.front().fixed = problem.vertices.back().fixed = Side::kHost;
    for (int index = 1; index < kLength; ++index) {
      problem.nets.push_back({index - 1, {index}, copy, copy});
    }
    const std::vector<Side> sides = problem.Solve();
    EXPECT_EQ(std::count(sides.begin() + 1, sides.end() - 1, side), kLength - 2);
  }
}

// Square matrices of one size, with control flow, a host slot and an operator that has no kernel.
class GraphMaker {
 public:
  explicit GraphMaker(Dice& dice)
      : dice_(dice), type_(absl::StrFormat("float[%1$d,%1$d]", 8 << dice.Below(5))) {}

  std::string Make() {
    std::vector<std::string> values = {"x", "z"};
    const std::string nodes = Nodes(values, 0);
    return absl::StrFormat(
        "g (%1$s x, %1$s z, bool flag, int64 trips) => (%1$s %2$s, %1$s %3$s) { %4$s }", type_,
        values.back(), dice_.Pick(values), nodes);
  }

 private:
  std::string Fresh() { return absl::StrCat("v", names_++); }

  std::string Nodes(std::vector<std::string>& values, int depth) {
    std::string text;
    do {
      const std::string right_side = Operation(values, depth, text);
      absl::StrAppend(&text, values.emplace_back(Fresh()), " = ", right_side, "\n");
    } while (budget_ > 0 && (depth == 0 || dice_.Below(3) == 0));
    return text;
  }

  std::string Body(std::vector<std::string> values, int depth, bool loops) {
    std::string inputs;
    std::string condition;
    if (loops) {
      const std::string more = Fresh();
      condition = absl::StrCat("bool ", more, ", ");
      inputs = absl::StrCat("int64 ", Fresh(), ", ", condition);
      absl::StrAppend(&inputs, type_, " ", values.emplace_back(Fresh()));
    }
    const std::string nodes = Nodes(values, depth + 1);
    return absl::StrCat("body (", inputs, ") => (", condition, type_, " ", values.back(), ") {",
                        nodes, "}");
  }

  std::string Operation(const std::vector<std::string>& values, int depth, std::string& before) {
    const std::string a = dice_.Below(2) == 0 ? values.back() : dice_.Pick(values);
    const std::string b = dice_.Pick(values);
    --budget_;
    switch (dice_.Below(budget_ > 1 && depth < 2 ? 8 : 5)) {
      case 0:
        return absl::StrCat("Sin(", a, ")");
      case 1:
        return absl::StrCat("Neg(", a, ")");
      case 2:
        return absl::StrCat("Add(", a, ", ", b, ")");
      case 3:
      case 4:
        return absl::StrCat("MatMul(", a, ", ", b, ")");
      case 5: {
        --budget_;
        const std::string shape = Fresh();
        absl::StrAppend(&before, shape, " = Shape(", b, ")\n");
        return absl::StrCat("Reshape(", a, ", ", shape, ")");
      }
      case 6: {
        const std::string then_branch = Body(values, depth, false);
        return absl::StrCat("If(flag) <then_branch = ", then_branch,
                            ", else_branch = ", Body(values, depth, false), ">");
      }
      default:
        --budget_;
        return absl::StrCat("Loop(trips, flag, ", a, ") <body = ", Body(values, depth, true), ">");
    }
  }

  Dice& dice_;
  std::string type_;
  int budget_ = 6;
  int names_ = 0;
};

std::shared_ptr<const Target> RandomTarget(Dice& dice) {
  const int launch = dice.Below(5);
  const int copy = dice.Below(12);
  const int split = dice.Below(3) * 15;
  return Must(Target::Parse(absl::StrFormat(
      R"({"name": "dice", "vendor": "Acme", "runtime": "%s",
          "ops": {"Neg Add MatMul Shape Reshape Identity": "any"},
          "cost": {"gpu": {"launch_us": %d}, "copy_us": %d, "split_us": %d}})",
      dice.Below(2) == 0 ? "onnxopt" : "other", launch, copy, split)));
}

TEST(MinCost, NoPinnedPlacementIsCheaper) {
  int mixed = 0;
  for (int seed = 0; seed < 60; ++seed) {
    Dice dice(seed);
    const std::string text = GraphMaker(dice).Make();
    SCOPED_TRACE(absl::StrCat("seed ", seed, "\n", text));
    const std::unique_ptr<Model> plain = ModelFromGraph(text);
    const std::shared_ptr<const Target> target = RandomTarget(dice);
    const Pipeline pipeline = Must(Pipeline::Parse("assign-devices,insert-copies"));
    Options options;
    options.targets = {"dice"};
    if (dice.Below(3) == 0) options.io = {{"x", Side::kGpu}};
    const auto lower = [&](const Options& forced) {
      std::unique_ptr<Model> model = plain->Clone();
      PassContext context(forced);
      context.AddTarget(target);
      EXPECT_OK(pipeline.Run(*model, context));
      return model;
    };

    const std::unique_ptr<Model> best = lower(options);
    std::vector<std::string> movable;
    bool used[2] = {};
    ForEachNode(best->graph(), [&](const Node& node) {
      if (IsCopy(node)) return;
      if (!node.Is("Sin")) movable.push_back(node.name);
      used[node.plan.side == Side::kGpu] = true;
    });
    mixed += static_cast<int>(used[0] && used[1]);

    double cheapest = std::numeric_limits<double>::infinity();
    for (int mask = 0; mask < 1 << movable.size(); ++mask) {
      Options forced = options;
      forced.placement = mask % 2 == 0 ? Placement::kGpuFirst : Placement::kMinCost;
      for (size_t index = 0; index < movable.size(); ++index) {
        forced.pins.push_back({Pin::By::kName, movable[index], mask >> index & 1 ? "gpu" : "cpu"});
      }
      const double cost = *lower(forced)->plan.estimated_us;
      ASSERT_GE(cost, *best->plan.estimated_us) << forced.ToString();
      cheapest = std::min(cheapest, cost);
    }
    EXPECT_EQ(cheapest, *best->plan.estimated_us);
  }
  EXPECT_GE(mixed, 15);
}

TEST(Target, SaysWhyANodeIsUnsupported) {
  const auto target =
      Must(Target::Parse(R"({"name": "tiny", "vendor": "Acme", "ops": {"Abs Neg": "int32"}})"));
  const auto model = ModelFromGraph(R"(g (int32[2] i, float[2] f) => (int32[2] a, float[2] b) {
    [yes] a = Abs(i)
    [no] b = Neg(f)
  })");
  PassContext context;
  EXPECT_EQ(Must(target->WhyUnsupported(NodeNamed(*model, "yes"), context)), std::nullopt);
  EXPECT_EQ(Must(target->WhyUnsupported(NodeNamed(*model, "no"), context)),
            "tiny has no Neg for float");
  EXPECT_EQ(Must(Must(Target::Load("cpu"))->WhyUnsupported(NodeNamed(*model, "no"), context)),
            std::nullopt);
  EXPECT_ERROR(Target::Parse(R"({"vendor": "Acme"})"), "no 'name'");
  EXPECT_ERROR(Target::Parse(std::string(100000, '[') + std::string(100000, ']')), "nests");
}

TEST(Target, EveryBuiltinLoads) {
  for (const std::string& name : Target::BuiltinNames()) {
    const auto target = Must(Target::Load(name));
    EXPECT_EQ(target->name(), name);
    EXPECT_EQ(target->vendor().empty(), name == "cpu");
    EXPECT_NE(target->description(), "");
  }
}

}  // namespace
}  // namespace onnxopt

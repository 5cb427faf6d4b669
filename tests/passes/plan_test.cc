// The planners' promises on random and on large graphs, and the verifier on plans edited by hand.
#include <limits>
#include <map>
#include <set>

#include "absl/strings/str_cat.h"
#include "onnxopt/io.h"
#include "onnxopt/op.h"
#include "onnxopt/pass.h"
#include "passes/planning/binding.h"
#include "passes/verify/plan_verifier.h"
#include "tests/support/random_graph.h"
#include "tests/support/support.h"

namespace onnxopt {
namespace {

absl::Status RunPasses(Model& model, const Options& options, std::string_view passes) {
  PassContext context(options);
  return Must(Pipeline::Parse(passes)).Run(model, context);
}

Binding RecordedBinding(const Model& model) {
  auto shapes = std::make_shared<Shapes>(Must(InferShapes(model, model.plan.input_shapes)));
  return Must(Must(Binder::Create(model))->Recorded(std::move(shapes)));
}

constexpr char kPlace[] = "assign-devices,insert-copies";
constexpr char kPlan[] = "schedule-streams,plan-memory,verify-plan";
constexpr int kSeeds = 100;

TEST(OrderNodes, NeverRaisesThePeakAndIsIdempotent) {
  int lowered = 0;
  for (int seed = 0; seed < kSeeds; ++seed) {
    RandomCase random = MakeRandomCase(seed);
    random.options.streams = 1;
    random.options.reuse = true;
    SCOPED_TRACE(random.options.ToString() + "\n" + random.graph);
    const std::unique_ptr<Model> plain = ModelFromGraph(random.graph);
    ASSERT_OK(RunPasses(*plain, random.options, kPlace));
    const std::unique_ptr<Model> ordered = plain->Clone();
    ASSERT_OK(RunPasses(*ordered, random.options, "order-nodes"));
    const std::string once = PrintModel(*ordered);
    ASSERT_OK(RunPasses(*ordered, random.options, "order-nodes"));
    EXPECT_EQ(PrintModel(*ordered), once);

    ASSERT_OK(RunPasses(*plain, random.options, kPlan));
    ASSERT_OK(RunPasses(*ordered, random.options, kPlan));
    const int64_t before = RecordedBinding(*plain)[Space::kGpu].lower_bound_bytes;
    const int64_t after = RecordedBinding(*ordered)[Space::kGpu].lower_bound_bytes;
    EXPECT_LE(after, before);
    if (after < before) ++lowered;
  }
  EXPECT_GT(lowered, kSeeds / 10);
}

TEST(Planning, GivesTheSameArenaAfterStripping) {
  for (int seed = 0; seed < kSeeds; ++seed) {
    RandomCase random = MakeRandomCase(seed);
    random.options.optimize = false;
    SCOPED_TRACE(random.options.ToString() + "\n" + random.graph);
    const std::unique_ptr<Model> model = ModelFromGraph(random.graph);
    auto lower = [&] {
      PassContext context(random.options);
      EXPECT_OK(Lower(*model, context));
      return RecordedBinding(*model)[Space::kGpu].arena_bytes;
    };
    const int64_t first = lower();
    ASSERT_OK(RunPasses(*model, random.options, "strip-lowering"));
    EXPECT_EQ(lower(), first);
  }
}

// Without a wait, some pair of nodes must lose its order: the awaited node and the waiting one.
TEST(ScheduleStreams, LeavesNoWaitThatOthersImply) {
  int waits = 0;
  for (int seed = 0; seed < kSeeds; ++seed) {
    const RandomCase random = MakeRandomCase(seed);
    const std::unique_ptr<Model> model = ModelFromGraph(random.graph);
    ASSERT_OK(RunPasses(*model, random.options, absl::StrCat(kPlace, ",schedule-streams")));
    ForEachGraph(model->graph(), [&](const Graph& graph) {
      std::map<const Node*, std::set<const Node*>> ancestors;
      auto add = [&](std::set<const Node*>& set, const Node* node) {
        set.insert(node);
        set.insert(ancestors[node].begin(), ancestors[node].end());
      };
      std::map<int, const Node*> last;
      for (const Node& node : graph.nodes()) {
        std::set<const Node*> implied;
        for (int stream : {kHostStream, *node.plan.stream}) {
          if (last.contains(stream)) add(implied, last[stream]);
        }
        for (const Node* awaited : node.plan.waits) {
          implied.insert(ancestors[awaited].begin(), ancestors[awaited].end());
        }
        for (const Node* awaited : node.plan.waits) {
          EXPECT_TRUE(implied.insert(awaited).second) << PrintModel(*model) << node.name;
          ++waits;
        }
        ancestors[&node] = std::move(implied);
        last[*node.plan.stream] = &node;
      }
    });
  }
  EXPECT_GT(waits, kSeeds);
}

// Listing the conflicts of streams that never meet would be quadratic.
TEST(PlanMemory, ReusesWithinLongIndependentStreams) {
  constexpr int kChains = 4;
  constexpr int kLength = 300;
  std::string graph = "g (float[64] x) => (float[64] y) {\n r = Relu(x)\n";
  for (int step = 0; step < kLength; ++step) {
    for (int chain = 0; chain < kChains; ++chain) {
      absl::StrAppend(&graph, "v", chain, "_", step, " = Softmax(",
                      step == 0 ? "r" : absl::StrCat("v", chain, "_", step - 1), ")\n");
    }
  }
  absl::StrAppend(&graph, "y = Sum(v0_299, v1_299, v2_299, v3_299)\n}");
  const std::unique_ptr<Model> model = ModelFromGraph(graph);
  const Options options = {.placement = Placement::kGpuFirst, .streams = kChains};
  ASSERT_OK(RunPasses(*model, options, absl::StrCat(kPlace, ",", kPlan)));
  std::set<int> streams;
  for (const Node& node : model->graph().nodes()) streams.insert(*node.plan.stream);
  EXPECT_EQ(streams.size(), kChains);
  // Two buffers a chain, and the value that they all start from.
  EXPECT_LE(RecordedBinding(*model)[Space::kGpu].arena_bytes, (2 * kChains + 1) * 256);
}

TEST(PlanMemory, RefusesSizesThatOverflow) {
  const std::unique_ptr<Model> model =
      ModelFromGraph("g (float[n] x) => (float[n] y) { y = Relu(x) }");
  const Options options = {.placement = Placement::kGpuFirst, .dims = {{"n", int64_t{1} << 60}}};
  EXPECT_ERROR(RunPasses(*model, options, absl::StrCat(kPlace, ",", kPlan)), "overflow");
}

class VerifyPlan : public ::testing::Test {
 protected:
  void Plan(std::string_view graph) {
    model_ = ModelFromGraph(graph);
    options_.placement = Placement::kGpuFirst;
    options_.pins = {Must(Pin::Parse("name:host*=cpu"))};
    options_.reuse = false;
    ASSERT_OK(RunPasses(*model_, options_, absl::StrCat(kPlace, ",", kPlan)));
  }
  absl::Status Verify() const {
    const auto verifier = PlanVerifier::Create(*model_);
    if (!verifier.ok()) return verifier.status();
    return (*verifier)->CheckRecorded(std::make_shared<Shapes>(Must(InferShapes(*model_))));
  }
  Node& Named(std::string_view name) const { return NodeNamed(*model_, name); }
  ValuePlan& PlanOf(std::string_view name) const { return ValueNamed(*model_, name).plan; }
  void Alias(std::string_view name, Value& source) const {
    PlanOf(name).alias_of = &source;
    PlanOf(name).offset = source.plan.offset;
  }

  static constexpr char kChain[] = R"(g (float[64] x) => (float[64] y) {
    [relu] a = Relu(x)
    [host_sin] b = Sin(a)
    [neg] c = Neg(a)
    [soft] d = Softmax(c)
    [sum] y = Sum(b, c, d)
  })";

  std::unique_ptr<Model> model_;
  Options options_;
};

TEST_F(VerifyPlan, NamesAMissingWait) {
  Plan(kChain);
  const Value& downloaded = *Named("host_sin").input(0);
  const std::string& download = downloaded.producer()->name;
  Named("host_sin").plan.waits.clear();
  EXPECT_EQ(Verify().message(),
            absl::StrCat("race: node 'host_sin' (Sin) reads '", downloaded.name,
                         "' (256 bytes) while node '", download,
                         "' (MemcpyToHost) may still be writing it; 'host_sin' must wait for '",
                         download, "'"));
}

TEST_F(VerifyPlan, NamesBothValuesAndTheBytesOfARace) {
  Plan(R"(g (float[128] x) => (float[128] y) {
    [host_sin] a = Sin(x)
    [relu] b = Relu(a)
    [host_cos] c = Cos(x)
    [add] y = Add(b, c)
  })");
  const std::string upload = Named("relu").input(0)->producer()->name;
  PlanOf("a").offset = 4096;
  PlanOf("c").offset = 4352;
  EXPECT_EQ(
      Verify().message(),
      absl::StrCat(
          "race: node 'host_cos' (Cos) writes 'c' to pinned bytes [4352, 4608) while node '",
          upload, "' (MemcpyFromHost) may still be reading 'a' there; 'host_cos' must wait for '",
          upload, "'"));
  Named("host_cos").plan.waits = {&Named(upload)};
  EXPECT_OK(Verify());
}

TEST_F(VerifyPlan, RefusesWrongStreamsAndReads) {
  Plan(kChain);
  Named("relu").plan.stream = kHostStream;
  EXPECT_ERROR(Verify(), "give it a GPU stream");
  Named("relu").plan.stream = 1 << 30;
  EXPECT_ERROR(Verify(), "a stream below 64");
  Plan(kChain);
  Named("relu").plan.waits = {&Named("sum")};
  EXPECT_ERROR(Verify(), "no earlier node of its graph");
  Plan(kChain);
  Named("neg").plan.reads[0] = Access::kShape;
  EXPECT_ERROR(Verify(), "needs the bytes of 'a'");
  Plan(kChain);
  Named("host_sin").SetInput(0, &ValueNamed(*model_, "a"));
  EXPECT_ERROR(Verify(), "a copy is missing");
}

TEST_F(VerifyPlan, RefusesWrongAliases) {
  Plan(R"(g (float[64] x) => (float[64] y) {
    [relu] a = Relu(x)
    [soft] b = Softmax(a)
    [neg] c = Neg(a)
    [add] y = Add(b, c)
  })");
  Alias("c", ValueNamed(*model_, "a"));
  EXPECT_OK(Verify());
  Named("neg").plan.stream = 1;
  Named("neg").plan.waits = {&Named("relu")};
  EXPECT_ERROR(Verify(), "writes 'c' in place while");
  Plan(R"(g (float[64] x) => (float[64] y) {
    [host_neg] a = Neg(x)
    [host_sin] b = Sin(a)
    [host_transpose] c = Transpose(b)
    [host_add] y = Add(a, c)
  })");
  Alias("c", ValueNamed(*model_, "b"));
  EXPECT_ERROR(Verify(), "is no view and cannot work in place");
  Alias("b", ValueNamed(*model_, "a"));
  PlanOf("c").alias_of = nullptr;
  EXPECT_ERROR(Verify(), "reads 'a' after node 'host_sin' (Sin) has written 'b' over it");
  Alias("a", ValueNamed(*model_, "x"));
  EXPECT_ERROR(Verify(), "the graph input 'x' must never be written");
}

TEST_F(VerifyPlan, RefusesWrongPlaces) {
  Plan(kChain);
  PlanOf("d").bytes = 128;
  EXPECT_ERROR(Verify(), "'d' needs 256 bytes, but has 128");
  PlanOf("d").bytes = 256;
  PlanOf("d").offset = 65540;
  EXPECT_ERROR(Verify(), "no multiple of 256");
  PlanOf("d").offset = std::numeric_limits<int64_t>::max() - 255;
  EXPECT_ERROR(Verify(), "lies outside the gpu arena");
  PlanOf("d").offset = PlanOf("c").offset;
  EXPECT_ERROR(Verify(), "no wait can order them");
}

TEST_F(VerifyPlan, PlaysALoopTwice) {
  Plan(R"(g (float[64] x) => (float[64] y) <int64 trips = {3}, bool yes = {1}> {
    y = Loop(trips, yes, x) <body = step (int64 i, bool go, float[64] a) => (bool again, float[64] b) {
      again = Identity(go)
      [host_cast] count = Cast<to = 1>(i)
      [add] b = Add(a, count)
    }>
  })");
  Node& wait = *Named("add").next();
  ASSERT_TRUE(IsHostWait(wait));
  wait.plan.waits.clear();
  EXPECT_ERROR(Verify(), "node 'host_cast' (Cast), one iteration later, writes 'count'");
  EXPECT_ERROR(Verify(), "is missing at the end of its graph");
}

}  // namespace
}  // namespace onnxopt

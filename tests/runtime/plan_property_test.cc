// Random models through the whole pipeline and the simulated GPU, as planned and then mutated.
//
// ONNXOPT_PLAN_CASES and ONNXOPT_PLAN_FIRST_SEED choose the cases: see docs/memory.md.
#include <cmath>
#include <cstdlib>
#include <iostream>
#include <map>
#include <random>

#include "absl/strings/str_join.h"
#include "ir/ops/state.h"
#include "onnxopt/io.h"
#include "onnxopt/op.h"
#include "onnxopt/pass.h"
#include "onnxopt/session.h"
#include "onnxopt/status.h"
#include "onnxopt/target.h"
#include "passes/planning/footprint.h"
#include "passes/verify/plan_verifier.h"
#include "tests/support/plan_oracle.h"
#include "tests/support/random_graph.h"
#include "tests/support/support.h"

namespace onnxopt {
namespace {

using Results = std::vector<Datum>;

uint64_t Setting(const char* name, uint64_t fallback) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::strtoull(text, nullptr, 10) : fallback;
}

// Reading a target's table would be a fifth of a case's time.
std::shared_ptr<const Target> LoadOnce(const std::string& name) {
  static std::map<std::string, std::shared_ptr<const Target>> targets;
  if (!targets.contains(name)) targets[name] = Must(Target::Load(name));
  return targets[name];
}

std::string Describe(uint64_t seed, const RandomCase& random) {
  return absl::StrCat("seed ", seed, ": ", random.options.ToString(), "\n", random.graph);
}

absl::StatusOr<std::unique_ptr<Session>> Open(const Model& model, std::string device,
                                              uint64_t seed = 0, bool verify = true) {
  SessionOptions options;
  options.device = std::move(device);
  options.lowering.optimize = false;  // So that "cpu" runs the model as it is written.
  options.threads = 1;
  options.seed = seed;
  options.verify_plan = verify;
  options.peer_copies = seed % 2 == 0;
  if (seed % 3 == 1) options.pinned_weight_bytes = seed / 3 % 2 * 2048;
  return Session::Create(model.Clone(), options);
}

// Takes and returns host tensors, wherever the plan has its inputs and outputs.
absl::StatusOr<Results> RunFromHost(Session& session, State* state, Inputs inputs) {
  for (const Value* input : session.model().graph().inputs()) {
    if (input->plan.side != Side::kGpu || !inputs.contains(input->name)) continue;
    Tensor& tensor = inputs[input->name].tensor;
    ASSIGN_OR_RETURN(tensor, session.CopyTo(tensor, Space::kGpu, std::nullopt, input->plan.gpu));
  }
  ASSIGN_OR_RETURN(Results results, state != nullptr ? state->Run(inputs) : session.Run(inputs));
  for (Datum& result : results) {
    if (result.tensor.space() != Space::kGpu) continue;
    ASSIGN_OR_RETURN(result.tensor, session.CopyTo(result.tensor, Space::kHost));
  }
  for (const StatePair& pair : session.model().plan.state) {
    ASSIGN_OR_RETURN(results.emplace_back(), state->Get(pair.input));
  }
  return results;
}

absl::Status Compare(const Results& actual, const Results& expected) {
  if (actual.size() != expected.size()) return Internal("the number of outputs differs");
  for (size_t output = 0; output < actual.size(); ++output) {
    const Tensor& a = actual[output].tensor;
    const Tensor& b = expected[output].tensor;
    if (a.dtype() != b.dtype() || a.dims() != b.dims()) {
      return Internal("output ", output, " is ", FormatTensorType(a.dtype(), a.dims()), ", not ",
                      FormatTensorType(b.dtype(), b.dims()));
    }
    for (int64_t i = 0; i < a.size(); ++i) {
      const float x = a.data<float>()[i];
      const float y = b.data<float>()[i];
      if (x == y || std::abs(x - y) <= 1e-5F * (1 + std::abs(y))) continue;
      return Internal("element ", i, " of output ", output, " is ", x, ", not ", y);
    }
  }
  return absl::OkStatus();
}

// The second run has new sizes, and the third meets the first one's binding again.
Dims AFewSizes(const RandomCase& random, uint64_t seed) {
  return {random.rows, random.dynamic ? static_cast<int64_t>(seed % 23) : random.rows, random.rows};
}

// From zero to the limit in any order, with a few repeated so that graphs are captured.
Dims EverySize(const RandomCase& random, uint64_t seed) {
  std::mt19937_64 dice(seed);
  Dims sizes;
  for (int64_t size = 0; size <= random.rows; ++size) {
    sizes.insert(sizes.begin() + static_cast<int>(dice() % (sizes.size() + 1)), size);
  }
  const int at = static_cast<int>(dice() % sizes.size());
  sizes.insert(sizes.begin() + at, 2, int64_t{sizes[at]});
  return sizes;
}

absl::Status LowerWith(Model& model, const Options& options) {
  PassContext context(options);
  context.set_evaluator(MakeCpuEvaluator());
  context.AddTarget(LoadOnce(options.targets.front()));
  return Lower(model, context);
}

absl::StatusOr<GpuFootprint> FullestGpu(const Model& model) {
  const Options options;
  Analyses analyses(options);
  ASSIGN_OR_RETURN(const auto gpus, GpuFootprint::Of(model, analyses, /*is_own=*/true));
  return std::ranges::max(gpus, {}, &GpuFootprint::total);
}

// Lowers it, under a limit if the case asks for one and can have one.
absl::Status LowerCase(const RandomCase& random, std::unique_ptr<Model>& model) {
  const std::unique_ptr<Model> plain = random.squeeze > 0 ? model->Clone() : nullptr;
  RETURN_IF_ERROR(LowerWith(*model, random.options));
  const absl::StatusOr<GpuFootprint> need = plain ? FullestGpu(*model) : Invalid("no limit");
  if (!need.ok()) return absl::OkStatus();
  Options options = random.options;
  const int64_t limit =
      need->total() -
      static_cast<int64_t>(random.squeeze * static_cast<double>(need->weight_bytes));
  options.gpu_memory = limit;
  std::unique_ptr<Model> limited = plain->Clone();
  const absl::Status status = LowerWith(*limited, options);
  if (absl::IsResourceExhausted(status)) return absl::OkStatus();  // Pins and state keep too much.
  RETURN_IF_ERROR(status);
  ASSIGN_OR_RETURN(const GpuFootprint taken, FullestGpu(*limited));
  if (taken.total() > limit) return Internal("it takes ", taken.total(), " bytes of ", limit);
  model = std::move(limited);
  return absl::OkStatus();
}

// How many of the plans that a test has checked use each thing.
struct Census {
  int plans = 0;
  int streaming = 0;
  std::array<int, 4> by_gpus = {};
  int with_peer_copies = 0;

  void Add(const Model& model) {
    ++plans;
    ++by_gpus.at(model.plan.gpus - 1);
    streaming += AnyNode(model.graph(), IsWeightUpload) ? 1 : 0;
    with_peer_copies += AnyNode(model.graph(), IsPeerCopy) ? 1 : 0;
  }
};

// A case, lowered, with what the unplanned CPU gives when it is handed the state at each run.
struct Prepared {
  std::unique_ptr<Model> lowered;
  std::vector<Inputs> inputs;
  std::vector<Results> expected;
  Inputs never_filled;  // State that ends empty.

  static absl::StatusOr<Prepared> From(const RandomCase& random, uint64_t seed, const Dims& sizes) {
    Prepared prepared = {random.state.empty() ? ModelFromGraph(random.graph)
                                              : ModelFromGraph(random.graph, 24)};
    ASSIGN_OR_RETURN(const auto cpu, Open(*prepared.lowered, "cpu"));
    Inputs state;
    for (const auto& [name, dims] : random.state) {
      state[name] = Tensor::Of(DType::kFloat32, dims, std::vector<float>(*ElementCount(dims)));
    }
    for (const int64_t rows : sizes) {
      Inputs all =
          prepared.inputs.emplace_back(random.MakeInputs(3 * seed + prepared.inputs.size(), rows));
      all.insert(state.begin(), state.end());
      ASSIGN_OR_RETURN(prepared.expected.emplace_back(), cpu->Run(all));
      auto next = prepared.expected.back().end() - std::ssize(state);
      for (const auto& [name, dims] : random.state) state[name] = *next++;
    }
    std::erase_if(state, [](const auto& each) { return each.second.tensor.size() > 0; });
    prepared.never_filled = std::move(state);
    RETURN_IF_ERROR(LowerCase(random, prepared.lowered));
    return prepared;
  }

  // Latest first, earliest first, and a random order of work.
  absl::Status Simulate(const Model& model, uint64_t seed, bool verify) const {
    for (uint64_t order : {uint64_t{0}, uint64_t{1}, seed + 2}) {
      ASSIGN_OR_RETURN(const auto sim, Open(model, "sim", order, verify));
      const std::unique_ptr<State> state =
          model.plan.state.empty() ? nullptr : Must(sim->CreateState());
      // What is appended may fold to nothing. It is then no cache, so its axis is taken for a
      // batch.
      for (const StatePair& pair : model.plan.state) {
        if (pair.kind == StatePair::Kind::kReplaced && never_filled.contains(pair.input))
          RETURN_IF_ERROR(state->Set(pair.input, never_filled.at(pair.input).tensor));
      }
      for (size_t run = 0; run < inputs.size(); ++run) {
        const absl::StatusOr<Results> results = RunFromHost(*sim, state.get(), inputs[run]);
        RETURN_IF_ERROR(Within(absl::StrCat("sim with seed ", order, ", run ", run),
                               results.ok() ? Compare(*results, expected[run]) : results.status()));
      }
    }
    return absl::OkStatus();
  }
};

absl::Status CheckCase(const RandomCase& random, uint64_t seed, const Dims& sizes,
                       const std::string& path, Census& census) {
  ASSIGN_OR_RETURN(const Prepared prepared, Prepared::From(random, seed, sizes));
  census.Add(*prepared.lowered);
  RETURN_IF_ERROR(SaveModel(*prepared.lowered, path));
  ASSIGN_OR_RETURN(const std::unique_ptr<Model> loaded, LoadModel(path));
  if (PrintModel(*loaded) != PrintModel(*prepared.lowered)) {
    return Internal("the plan changed in its file, from\n", PrintModel(*prepared.lowered), "to\n",
                    PrintModel(*loaded));
  }
  const absl::Status status = prepared.Simulate(*loaded, seed, true);
  return status.ok() ? status : Internal(status.message(), "\n", PrintModel(*loaded));
}

// Takes one in `thinning` of the cases that are asked for.
Census CheckCases(RandomCase (*make)(uint64_t), Dims (*sizes)(const RandomCase&, uint64_t),
                  int thinning) {
  const TemporaryFolder folder;
  const uint64_t first = Setting("ONNXOPT_PLAN_FIRST_SEED", 0);
  const uint64_t count = Setting("ONNXOPT_PLAN_CASES", 500) / thinning;
  int failures = 0;
  Census census;
  for (uint64_t seed = first; seed < first + count && failures < 10; ++seed) {
    const RandomCase random = make(seed);
    const absl::Status status =
        CheckCase(random, seed, sizes(random, seed), folder / "model.onnx", census);
    if (status.ok()) continue;
    ++failures;
    ADD_FAILURE() << status.message() << "\n" << Describe(seed, random);
  }
  return census;
}

TEST(PlanProperty, SimAgreesWithTheCpuOnRandomGraphs) { CheckCases(MakeRandomCase, AFewSizes, 1); }
TEST(PlanProperty, RangesAndStateHoldAtEverySize) { CheckCases(MakeRangedCase, EverySize, 4); }

TEST(PlanProperty, StreamedWeightsAndSeveralGpusChangeNoResult) {
  const auto sizes = [](const RandomCase& random, uint64_t seed) {
    Dims few = AFewSizes(random, seed);
    few[1] = std::min(few[1], random.rows);
    few.push_back(random.rows);
    return few;
  };
  const Census census = CheckCases(MakeSpreadCase, sizes, 2);
  std::cout << census.plans << " plans: " << census.streaming << " stream weights, "
            << census.with_peer_copies << " copy between GPUs, and for 1 to 4 GPUs there are "
            << absl::StrJoin(census.by_gpus, ", ") << "\n";
  EXPECT_GT(census.streaming, census.plans / 4);
  EXPECT_GT(census.with_peer_copies, census.plans / 4);
  EXPECT_GT(std::ranges::min(census.by_gpus), census.plans / 8);
}

// Each returns whether the model had a place for it.
using Mutation = bool (*)(Model&, const Binding&, std::mt19937_64&);

template <typename Predicate>
Node* PickNode(Model& model, std::mt19937_64& random, const Predicate& fits) {
  std::vector<Node*> nodes;
  ForEachNode(model.graph(), [&](Node& node) {
    if (fits(node)) nodes.push_back(&node);
  });
  return nodes.empty() ? nullptr : nodes[random() % nodes.size()];
}

// One of the waits for which `fits` holds.
bool DropOneOf(Model& model, std::mt19937_64& random,
               bool (*fits)(const Node& node, const Node& awaited)) {
  std::vector<std::pair<Node*, Node*>> waits;
  ForEachNode(model.graph(), [&](Node& node) {
    for (Node* awaited : node.plan.waits) {
      if (fits(node, *awaited)) waits.emplace_back(&node, awaited);
    }
  });
  if (waits.empty()) return false;
  const auto [node, awaited] = waits[random() % waits.size()];
  std::erase(node->plan.waits, awaited);
  return true;
}

bool DropWait(Model& model, const Binding& /*binding*/, std::mt19937_64& random) {
  return DropOneOf(model, random, [](const Node&, const Node&) { return true; });
}

bool DropWaitBetweenGpus(Model& model, const Binding& /*binding*/, std::mt19937_64& random) {
  return DropOneOf(model, random, [](const Node& node, const Node& awaited) {
    return node.plan.stream != kHostStream && node.plan.gpu != awaited.plan.gpu;
  });
}

// The upload may then start while the last weight in its place is still read.
bool DropWaitOfWeight(Model& model, const Binding& /*binding*/, std::mt19937_64& random) {
  return DropOneOf(model, random,
                   [](const Node& node, const Node&) { return IsWeightUpload(node); });
}

// Onto the place of the streamed weight before it.
bool StackWeights(Model& model, const Binding& /*binding*/, std::mt19937_64& random) {
  const auto earlier = [](const Node& node) {
    const Node* other = node.previous();
    while (!other->is_return() && !(IsWeightUpload(*other) && other->plan.gpu == node.plan.gpu))
      other = other->previous();
    return other->output();
  };
  Node* node = PickNode(model, random, [&](const Node& any) {
    const auto is_view = [](Use use) {
      return use.node->output() && use.node->output()->plan.alias_of;
    };
    return IsWeightUpload(any) && earlier(any) != nullptr &&
           earlier(any)->plan.offset != any.output()->plan.offset &&
           std::ranges::none_of(any.output()->uses(), is_view);
  });
  if (node == nullptr) return false;
  node->output()->plan.offset = earlier(*node)->plan.offset;
  return true;
}

bool ShiftOffset(Model& model, const Binding& binding, std::mt19937_64& random) {
  std::vector<Value*> values;
  std::vector<Value*> owners;
  ForEachGraph(model.graph(), [&](const Graph& graph) {
    ForEachValue(graph, [&](Value& value) {
      values.push_back(&value);
      if (value.plan.offset.has_value() && value.plan.bytes > 0 && value.plan.alias_of == nullptr) {
        owners.push_back(&value);
      }
    });
  });
  if (owners.empty()) return false;
  Value* moved = owners[random() % owners.size()];
  std::erase_if(owners, [&](const Value* other) {
    return binding[*other].arena() != binding[*moved].arena() ||
           other->plan.offset == moved->plan.offset;
  });
  if (owners.empty()) return false;
  // Onto any of the other's blocks of 256 bytes, so that some overlaps are partial.
  const ValuePlan& other = owners[random() % owners.size()]->plan;
  const int64_t into = static_cast<int64_t>(random() % *other.bytes);
  moved->plan.offset = *other.offset + into / kArenaAlignment * kArenaAlignment;
  for (Value* value : values) {
    if (value->plan.alias_of != nullptr) value->plan.offset = value->plan.alias_of->plan.offset;
  }
  return true;
}

bool MoveCopy(Model& model, const Binding& /*binding*/, std::mt19937_64& random) {
  Node* node = PickNode(model, random, IsCopy);
  if (node == nullptr) return false;
  node->plan.stream = (*node->plan.stream + 1 + static_cast<int>(random() % 3)) % 4;
  return true;
}

struct Tally {
  int mutants = 0;
  int unsafe = 0;
  int shown_by_sim = 0;
};

void TryMutants(Mutation mutate, RandomCase random, uint64_t seed, Tally& tally) {
  if (random.dynamic) random.options.dims["n"] = random.rows;
  SCOPED_TRACE(Describe(seed, random));
  const Prepared prepared = Must(Prepared::From(random, seed, AFewSizes(random, seed)));
  std::mt19937_64 dice(seed);
  for (int attempt = 0; attempt < 4; ++attempt) {
    const std::unique_ptr<Model> model = prepared.lowered->Clone();
    const Shapes symbolic = Must(InferShapes(*model));
    const auto sizes =
        std::make_shared<Shapes>(Must(InferShapes(*model, model->plan.input_shapes)));
    auto recorded = [&] { return Must(Must(Binder::Create(*model))->Recorded(sizes)); };
    if (attempt == 0) {
      ASSERT_TRUE(IsSafeByBruteForce(*model, symbolic, recorded())) << PrintModel(*model);
    }
    if (!mutate(*model, recorded(), dice)) continue;
    ++tally.mutants;

    const auto verifier = PlanVerifier::Create(*model, symbolic);
    const absl::Status verdict =
        verifier.ok() ? (*verifier)->CheckRecorded(sizes) : verifier.status();
    ASSERT_EQ(verdict.ok(), IsSafeByBruteForce(*model, symbolic, recorded())) << verdict << "\n"
                                                                              << PrintModel(*model);
    const absl::Status simulated = prepared.Simulate(*model, seed, false);
    if (verdict.ok()) {
      ASSERT_OK(simulated) << PrintModel(*model);
      continue;
    }
    ++tally.unsafe;
    if (!simulated.ok()) ++tally.shown_by_sim;
    EXPECT_ERROR(verdict, "race: ");
    EXPECT_ERROR(prepared.Simulate(*model, seed, true), "race: ") << "the runtime must refuse it";
  }
}

// What the verifier lets pass must give right results.
void Judge(const Model& mutant, const Prepared& prepared, uint64_t seed, const char* error,
           Tally& tally) {
  ++tally.mutants;
  PassContext context(Options{});
  const absl::Status verdict =
      Must(context.extensions().passes.Create("verify-plan"))->Run(*mutant.Clone(), context);
  const absl::Status simulated = prepared.Simulate(mutant, seed, false);
  if (verdict.ok()) {
    ASSERT_OK(simulated) << PrintModel(mutant);
    return;
  }
  ++tally.unsafe;
  if (simulated.message().find("stale read") != std::string_view::npos) ++tally.shown_by_sim;
  EXPECT_ERROR(verdict, error);
  EXPECT_FALSE(prepared.Simulate(mutant, seed, true).ok()) << "the runtime must refuse it";
}

// The offsets are planned for a lower limit than the plan states.
void TryOutgrownPlaces(uint64_t seed, Tally& tally) {
  RandomCase random = MakeRangedCase(seed);
  if (!random.options.max_dims.contains("n") || random.rows < 8) return;
  SCOPED_TRACE(Describe(seed, random));
  random.options.max_dims["n"] = 2 + static_cast<int64_t>(seed % 5);
  const Prepared prepared = Must(Prepared::From(random, seed, EverySize(random, seed)));
  for (const auto& [input, columns] : random.columns)
    prepared.lowered->plan.limits[input][0] = random.rows;
  Judge(*prepared.lowered, prepared, seed, "needs up to", tally);
}

// A node that reads a cache after a scatter into it is made to ask for what it held before.
void TryOverwrittenState(uint64_t seed, Tally& tally) {
  const RandomCase random = MakeRangedCase(seed);
  if (random.graph.find("TensorScatter") == std::string::npos) return;
  SCOPED_TRACE(Describe(seed, random));
  const Prepared prepared = Must(Prepared::From(random, seed, EverySize(random, seed)));
  for (const Node& node : prepared.lowered->graph().nodes()) {
    Value* result = node.output();
    if (!IsPlanOp(node, kWriteRowsOp) || node.input(rows::kStarts) == nullptr ||
        result->plan.alias_of == nullptr) {
      continue;
    }
    const auto reader =
        std::ranges::find_if(result->uses(), [](Use use) { return use.node->Is("Transpose"); });
    if (reader == result->uses().end()) continue;
    Use(*reader).Set(result->plan.alias_of);
    return Judge(*prepared.lowered, prepared, seed, "race: ", tally);
  }
}

void TestMutants(absl::FunctionRef<void(uint64_t, Tally&)> attempt) {
  const uint64_t first = Setting("ONNXOPT_PLAN_FIRST_SEED", 0);
  const uint64_t count = Setting("ONNXOPT_PLAN_CASES", 500) / 10;
  Tally tally;
  for (uint64_t seed = first; seed < first + count && !::testing::Test::HasFailure(); ++seed) {
    attempt(seed, tally);
  }
  std::cout << tally.mutants << " mutants, " << tally.unsafe << " unsafe, " << tally.shown_by_sim
            << " of those shown by sim\n";
  EXPECT_GT(tally.unsafe, 0);
  EXPECT_GT(tally.shown_by_sim, 0);
}

void TestMutation(Mutation mutate) {
  TestMutants(
      [&](uint64_t seed, Tally& tally) { TryMutants(mutate, MakeRandomCase(seed), seed, tally); });
}

// On the spread cases that have no range, half as many.
void TestSpreadMutation(Mutation mutate) {
  TestMutants([&](uint64_t seed, Tally& tally) {
    if (seed % 2 == 0) TryMutants(mutate, MakeSpreadCase(seed), seed, tally);
  });
}

TEST(PlanMutation, DroppedWait) { TestMutation(DropWait); }
TEST(PlanMutation, ShiftedOffset) { TestMutation(ShiftOffset); }
TEST(PlanMutation, CopyOnAnotherStream) { TestMutation(MoveCopy); }
TEST(PlanMutation, MissingWaitBetweenGpus) { TestSpreadMutation(DropWaitBetweenGpus); }
TEST(PlanMutation, WeightIsUploadedTooEarly) { TestSpreadMutation(DropWaitOfWeight); }
TEST(PlanMutation, WeightIsUploadedOverTheLast) { TestSpreadMutation(StackWeights); }
TEST(PlanMutation, ShiftedOffsetOnAnyGpu) { TestSpreadMutation(ShiftOffset); }
TEST(PlanMutation, BufferOutgrowsItsPlace) { TestMutants(TryOutgrownPlaces); }

TEST(PlanMutation, StateIsWrittenWhileItIsRead) {
  TestMutants([](uint64_t seed, Tally& tally) {
    // Few cases have a place for it.
    for (int i = 0; i < 8; ++i) TryOverwrittenState(8 * seed + i, tally);
  });
}

}  // namespace
}  // namespace onnxopt

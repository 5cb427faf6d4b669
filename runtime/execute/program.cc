#include "runtime/execute/program.h"

#include <algorithm>
#include <map>
#include <set>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "ir/ops/state.h"
#include "onnxopt/edit.h"
#include "onnxopt/op.h"
#include "onnxopt/status.h"
#include "onnxopt/weights.h"
#include "passes/fusion/fused.h"
#include "passes/planning/binding.h"
#include "runtime/execute/host_kernel.h"

namespace onnxopt {
namespace {

Step::Kind KindOf(const Node& node, bool planned) {
  if (node.Is("If")) return Step::Kind::kIf;
  if (node.Is("Loop")) return Step::Kind::kLoop;
  if (node.Is("Scan")) return Step::Kind::kScan;
  if (node.Is("Shape")) return Step::Kind::kShape;
  if (node.Is("Size")) return Step::Kind::kSize;
  if (AccessesItem(node)) return Step::Kind::kItem;
  if (IsHostWait(node)) return Step::Kind::kWait;
  if (IsCopy(node)) return planned ? Step::Kind::kCopy : Step::Kind::kView;
  const bool one_output = node.output() != nullptr &&
                          std::ranges::count(node.outputs(), nullptr) == node.num_outputs() - 1;
  return IsView(node) && one_output ? Step::Kind::kView : Step::Kind::kKernel;
}

}  // namespace

bool AccessesItem(const Node& node) {
  return node.Is("SequenceAt") || node.Is("SequenceErase") || node.Is("SequenceInsert") ||
         node.Is("SequenceLength");
}

bool NeedsKernel(const Node& node) {
  return KindOf(node, /*planned=*/false) == Step::Kind::kKernel;
}

class ProgramBuilder {
 public:
  ProgramBuilder(Program& program, const Shapes& shapes, absl::Span<const CustomKernel> custom)
      : program_(program), shapes_(shapes), custom_(custom) {}

  absl::Status Build(const Model& model, std::optional<int64_t> most_pinned) {
    if (program_.planned()) RETURN_IF_ERROR(PrepareStreaming(model, most_pinned));
    program_.sources_.resize(model.value_id_limit());
    ASSIGN_OR_RETURN(program_.main_, BuildBlock(model.graph()));
    RETURN_IF_ERROR(ReportMissing());
    FindLifetimes();
    FindLastReads(program_.main_);
    if (!program_.planned()) return LoadWeights();
    FindMoving();
    ++program_.num_events_;
    GroupStreams(model);
    program_.streamed_.Fill();
    RETURN_IF_ERROR(program_.device_->FinishLoading());
    return LoadWeights();
  }

 private:
  absl::Status PrepareStreaming(const Model& model, std::optional<int64_t> most_pinned) {
    RETURN_IF_ERROR(program_.streamed_.Reserve(model, program_.device_, most_pinned));
    // A GPU's kernel matches a fused body as `fuse` did, which saw the weights. A host's would copy
    // them.
    if (program_.streamed_.bytes() == 0 || program_.device_->info().vendor.empty())
      return absl::OkStatus();
    Shapes& shapes = streamed_shapes_.emplace(shapes_);
    ForEachNode(model.graph(), [&](const Node& node) {
      if (IsWeightUpload(node) && node.output() != nullptr)
        shapes.Mutable(*node.output()) = shapes_[*node.input(0)];
    });
    return absl::OkStatus();
  }

  void GroupStreams(const Model& model) {
    std::vector<int>& gpu_of = program_.stream_gpus_ = GpusOfStreams(model);
    program_.gpus_.resize(model.plan.gpus);
    for (const int stream : program_.main_.gpu_streams)
      program_.gpus_[gpu_of[stream]].all.push_back(stream);
    for (int gpu = 0; program_.has_several_gpus() && gpu < model.plan.gpus; ++gpu) {
      GpuStreams& streams = program_.gpus_[gpu];
      streams.relay = streams.all.emplace_back(std::ssize(gpu_of));
      streams.home = gpu > 0 ? streams.all.front() : 0;
      gpu_of.push_back(gpu);
    }
  }

  absl::StatusOr<Block> BuildBlock(const Graph& graph) {
    Block block{.graph = &graph};
    block.steps.reserve(graph.num_nodes());
    std::set<int> streams;
    absl::flat_hash_map<const Node*, Step*> step_of;
    for (const Node& node : graph.nodes()) {
      Step& step = block.steps.emplace_back();
      step_of[&node] = &step;
      RETURN_IF_ERROR(BuildStep(node, step));
      if (!program_.planned()) continue;
      if (step.stream != kHostStream) streams.insert(step.stream);
      for (const Block& body : step.bodies) {
        streams.insert(body.gpu_streams.begin(), body.gpu_streams.end());
      }
      for (const Node* awaited : node.plan.waits) {
        const auto found = step_of.find(awaited);
        if (found == step_of.end()) return Invalid(node.Describe(), " waits for no earlier node");
        Step& earlier = *found->second;
        if (earlier.stream == kHostStream || earlier.stream == step.stream) continue;
        if (earlier.event < 0) earlier.event = program_.num_events_++;
        step.waits.push_back(earlier.event);
      }
    }
    block.gpu_streams.assign(streams.begin(), streams.end());
    ForEachValue(graph, [&](const Value& value) {
      if (!value.is_weight()) program_.values_.push_back(&value);
    });
    JoinKernels(block.steps);
    return block;
  }

  // Only the first of them may wait, and only the last be waited for, unless weights are streamed:
  // results should not depend on that.
  void JoinKernels(std::vector<Step>& steps) const {
    constexpr size_t kMostJoined = 4;
    for (size_t first = 0; first < steps.size(); first += steps[first].Joined().size()) {
      absl::InlinedVector<NodeKernel, kMostJoined> run;
      for (size_t next = first; next < std::min(steps.size(), first + kMostJoined); ++next) {
        const Step& step = steps[next];
        if (step.stream == kHostStream || step.stream != steps[first].stream ||
            step.kernel == nullptr || step.is_custom ||
            (next > first && program_.streamed_.bytes() == 0 &&
             (!step.waits.empty() || steps[next - 1].event >= 0))) {
          break;
        }
        run.emplace_back(step.node, step.kernel.get());
      }
      if (run.size() > 1) steps[first].joint = program_.device_->Join(run);
    }
  }

  // Without a plan, nothing orders the other readers of a cache before a write over its rows.
  bool TakesCache(const Value& result) const {
    const Value* cache = rows::CacheOf(result);
    if (cache == nullptr || program_.planned())
      return cache != nullptr && result.plan.alias_of == cache;
    return rows::MayTakeCache(result) &&
           (result.producer()->input(rows::kStarts) == nullptr || cache->uses().size() == 1);
  }

  void NoteOperands(Step& step) {
    const Node& node = *step.node;
    bool has_matrix = false;
    for (const absl::Span<Value* const> values : {node.inputs(), node.outputs()}) {
      for (const Value* value : values) {
        if (value != nullptr && !value->is_weight()) step.sized.push_back(value);
        has_matrix |= value != nullptr &&
                      (value->is_weight() || StreamedWeight(*value) != nullptr) &&
                      shapes_[*value].rank() > 1;
      }
    }
    step.has_weighty_product = has_matrix && step.kind == Step::Kind::kKernel &&
                               node.output() != nullptr && !IsStateOp(node) &&
                               FusedKindOf(node) != FusedKind::kAttention &&
                               EstimateWork(node, shapes_).dense;
    if (step.kind == Step::Kind::kView &&
        (!program_.planned() || node.output()->plan.alias_of != nullptr)) {
      program_.sources_[node.output()->id()] = node.input(0);
    }
    for (const Value* output : node.outputs()) {
      if (output != nullptr && TakesCache(*output))
        program_.sources_[output->id()] = rows::CacheOf(*output);
    }
  }

  void FindMoving() {
    // By Value::id(): the input or the kept result whose bytes it has.
    std::vector<const Value*> roots(program_.sources_.size());
    for (const Value* input : program_.main_.graph->inputs()) {
      if (!input->is_weight()) roots[input->id()] = input;
    }
    for (Step& step : program_.main_.steps) {
      const Node& node = *step.node;
      if (step.lifetime == Lifetime::kBinding) program_.binding_steps_.push_back(&step);
      for (int slot = 0; slot < node.num_inputs(); ++slot) {
        const Value* root = node.input(slot) != nullptr ? roots[node.input(slot)->id()] : nullptr;
        // What is read on the host counts by its elements.
        const bool by_address = node.plan.reads[slot] == Access::kGpu || IsCopy(node);
        if (root != nullptr && by_address) step.moving.push_back(root);
      }
      for (const Value* output : node.outputs()) {
        if (output == nullptr) continue;
        const Value* source = program_.BytesOf(*output);
        roots[output->id()] = step.lifetime == Lifetime::kBinding ? output
                              : source                            ? roots[source->id()]
                                                                  : nullptr;
      }
    }
  }

  absl::Status BuildStep(const Node& node, Step& step) {
    step.node = &node;
    step.index = program_.num_steps_++;
    step.stream = program_.planned() ? node.plan.stream.value_or(kHostStream) : kHostStream;
    const Side side = step.stream == kHostStream ? Side::kHost : Side::kGpu;
    const CustomKernel* custom = FindCustomKernel(custom_, node, side);
    step.kind = custom != nullptr ? Step::Kind::kKernel : KindOf(node, program_.planned());
    step.is_custom = custom != nullptr;
    NoteOperands(step);
    if (step.kind == Step::Kind::kKernel) {
      absl::StatusOr<std::unique_ptr<Kernel>> kernel =
          custom != nullptr ? CreateCustomKernel(*custom, node) : CreateBuiltinKernel(node, side);
      if (absl::IsUnimplemented(kernel.status())) return NoteMissing(node, kernel.status());
      RETURN_IF_ERROR(Within(node.Describe(), kernel.status()));
      step.kernel = *std::move(kernel);
      step.captures = node.Captures();
      return absl::OkStatus();
    }
    if (!IsControlFlow(node)) return absl::OkStatus();
    const std::vector<std::string_view> keys =
        node.Is("If") ? std::vector<std::string_view>{"then_branch", "else_branch"}
                      : std::vector<std::string_view>{"body"};
    for (const std::string_view key : keys) {
      const Graph* body = node.GetGraph(key);
      if (body == nullptr) return Invalid(node.Describe(), " has no ", key);
      ASSIGN_OR_RETURN(step.bodies.emplace_back(), BuildBlock(*body));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<std::unique_ptr<Kernel>> CreateCustomKernel(const CustomKernel& custom,
                                                             const Node& node) {
    if (program_.planned()) RETURN_IF_ERROR(program_.device_->Select(node.plan.gpu));
    return custom.create(node);
  }

  absl::StatusOr<std::unique_ptr<Kernel>> CreateBuiltinKernel(const Node& node, Side side) {
    if (node.graph().model().FindFunction(node) == nullptr) RETURN_IF_ERROR(CheckVariant(node));
    if (side == Side::kHost) return CreateHostKernel(node, shapes_, custom_);
    Device& device = *program_.device_;
    // Another runtime's table may put a slot in memory where this one's kernel does not look.
    for (int slot = 0; !device.info().vendor.empty() && slot < node.num_inputs(); ++slot) {
      if (node.input(slot) == nullptr || IsShapeOnlySlot(node, slot)) continue;
      if (node.plan.reads[slot] == (IsHostSlot(node, slot) ? Access::kHost : Access::kGpu))
        continue;
      return Unsupported("the plan has input ", slot, " on the wrong side for this kernel; lower ",
                         "the model with --target=", device.info().target);
    }
    auto kernel = device.CreateKernel(node, streamed_shapes_ ? *streamed_shapes_ : shapes_,
                                      program_.streamed_.ImagesFor(node));
    for (const Value* input : node.inputs()) {
      const Value* weight =
          input != nullptr && !input->is_weight() ? StreamedWeight(*input) : input;
      if (weight != nullptr && weight->initializer() != nullptr)
        ReleasePages(*weight->initializer());
    }
    return kernel;
  }

  absl::Status NoteMissing(const Node& node, const absl::Status& cause) {
    const std::string op = node.domain.empty() ? node.op : node.domain + "::" + node.op;
    missing_[{op, std::string(cause.message())}].push_back(&node);
    return absl::OkStatus();
  }

  absl::Status ReportMissing() const {
    if (missing_.empty()) return absl::OkStatus();
    std::string message = "these operators cannot run";
    for (const auto& [key, nodes] : missing_) {
      absl::StrAppend(&message, "\n  ", key.first, ": ", key.second, " (", nodes[0]->Describe(),
                      nodes.size() > 1 ? absl::StrCat(" and ", nodes.size() - 1, " more") : "",
                      ")");
    }
    return absl::UnimplementedError(message);
  }

  // Host steps of the main graph that follow from weights and sizes alone, and their uploads, need
  // not run every time.
  void FindLifetimes() {
    absl::flat_hash_map<const Value*, Step*> writers;
    const auto lifetime_of = [&](const Value& value) {
      if (value.is_weight()) return value.is_input() ? Lifetime::kRun : Lifetime::kSession;
      const auto found = writers.find(&value);
      return found != writers.end() ? found->second->lifetime : Lifetime::kRun;
    };
    const auto keep = [&](const Value* value, Lifetime reader) {
      if (value->is_weight() || lifetime_of(*value) >= reader) return;
      auto& kept = writers[value]->kept;
      if (std::ranges::find(kept, value) == kept.end()) kept.push_back(value);
    };
    for (Step& step : program_.main_.steps) {
      const Node& node = *step.node;
      const bool pure = step.bodies.empty() && step.captures.empty() &&
                        step.kind != Step::Kind::kWait &&
                        FindCustomKernel(custom_, node, Side::kHost) == nullptr &&
                        std::ranges::all_of(node.outputs(), [&](const Value* output) {
                          return output == nullptr || shapes_[*output].source != Source::kData;
                        });
      if (pure && (step.stream == kHostStream || (IsUpload(node) && !IsWeightUpload(node)))) {
        step.lifetime = Lifetime::kSession;
        for (int slot = 0; slot < node.num_inputs(); ++slot) {
          const Value* input = node.input(slot);
          if (input == nullptr) continue;
          Lifetime needed = lifetime_of(*input);
          if (IsShapeOnlySlot(node, slot) && !shapes_[*input].size_depends_on_data()) {
            needed = std::min(needed, Lifetime::kBinding);
          }
          step.lifetime = std::max(step.lifetime, needed);
        }
      }
      for (const Value* operand : ValuesReadBy(node)) keep(operand, step.lifetime);
      for (const Value* output : node.outputs()) {
        if (output != nullptr) writers[output] = &step;
      }
    }
    for (const Value* output : program_.main_.graph->outputs()) keep(output, Lifetime::kRun);
  }

  static void FindLastReads(Block& block) {
    const absl::Span<Value* const> results = block.graph->outputs();
    absl::flat_hash_set<const Value*> needed_later(results.begin(), results.end());
    for (auto step = block.steps.rbegin(); step != block.steps.rend(); ++step) {
      std::vector<Value*> touched = ValuesReadBy(*step->node);
      touched.insert(touched.end(), step->node->outputs().begin(), step->node->outputs().end());
      for (const Value* value : touched) {
        if (value != nullptr && value->producer() != nullptr && &value->graph() == block.graph &&
            needed_later.insert(value).second) {
          step->last_reads.push_back(value);
        }
      }
      for (Block& body : step->bodies) FindLastReads(body);
    }
  }

  absl::Status LoadWeights() {
    std::vector<Weights::Read> reads;
    const auto add_reads = [&](const Node& node, const Kernel* kernel) {
      for (int slot = 0; slot < node.num_inputs(); ++slot) {
        const Value* input = node.input(slot);
        if (input == nullptr || !input->is_weight()) continue;
        const bool held = kernel != nullptr ? kernel->HoldsInput(slot)
                                            : program_.planned() && IsWeightUpload(node);
        reads.push_back(
            {input, held ? Access::kShape : program_.AccessOf(node, slot), node.plan.GpuOf(slot)});
      }
    };
    add_reads(program_.main_.graph->return_node(), nullptr);
    ForEachStep(program_.main_, [&](const Step& step) {
      add_reads(*step.node, step.kernel.get());
      for (const Value* capture : step.captures) {
        if (capture->is_weight()) reads.push_back({capture, Access::kHost});
      }
      for (const Block& body : step.bodies) add_reads(body.graph->return_node(), nullptr);
    });
    return program_.weights_.Load(reads, program_.device_);
  }

  Program& program_;
  const Shapes& shapes_;
  std::optional<Shapes> streamed_shapes_;  // With the constants of streamed weights.
  absl::Span<const CustomKernel> custom_;
  std::map<std::pair<std::string, std::string>, std::vector<const Node*>> missing_;
};

absl::StatusOr<std::unique_ptr<Program>> Program::Build(
    const Model& model, const Shapes& shapes, std::shared_ptr<Device> device,
    absl::Span<const CustomKernel> custom_kernels, std::optional<int64_t> most_pinned) {
  auto program = std::make_unique<Program>();
  program->device_ = std::move(device);
  RETURN_IF_ERROR(ProgramBuilder(*program, shapes, custom_kernels).Build(model, most_pinned));
  return program;
}

Access Program::AccessOf(const Node& node, int slot) const {
  return planned() ? node.plan.reads[slot] : Access::kHost;
}

}  // namespace onnxopt

#include "runtime/execute/schedule.h"

#include <algorithm>

#include "onnxopt/op.h"

namespace onnxopt {
namespace {

// Fewer launches than this are as quick one by one.
constexpr int kLeastLaunchesToReplay = 3;

bool IsSettled(const Step& step, const Schedule& schedule) {
  const Node& node = *step.node;
  const auto known = [&](const Value* value) {
    return value == nullptr || schedule.places[value->id()].is_known();
  };
  for (int slot = 0; slot < node.num_inputs(); ++slot) {
    const Value* input = node.input(slot);
    if (input != nullptr && IsHostSlot(node, slot) &&
        (*schedule.shapes)[*input].source == Source::kData) {
      return false;
    }
  }
  return std::ranges::all_of(node.inputs(), known) && std::ranges::all_of(node.outputs(), known);
}

class SegmentFinder {
 public:
  SegmentFinder(const Program& program, const Schedule& schedule)
      : program_(program),
        schedule_(schedule),
        stays_(schedule.places.size()),
        fixed_(schedule.places.size()) {
    // The executor captures again when the address of an input changes.
    for (const Value* input : program.model().graph().inputs()) {
      stays_[input->id()] = input->plan.side == Side::kGpu || HasOffset(*input);
    }
  }

  std::vector<Segment> Find() {
    std::vector<Segment> segments;
    const std::vector<Step>& steps = program_.main().steps;
    int begin = 0;
    int launches = 0;
    for (int end = 0; end <= std::ssize(steps); ++end) {
      if (end < std::ssize(steps) && Visit(steps[end])) {
        const Step& step = steps[end];
        launches += step.lifetime == Lifetime::kRun && !SharesBytes(program_, step) ? 1 : 0;
        continue;
      }
      if (launches >= kLeastLaunchesToReplay) segments.push_back({begin, end});
      begin = end + 1;
      launches = 0;
    }
    return segments;
  }

 private:
  bool HasOffset(const Value& value) const {
    return schedule_.places[value.id()].offset.has_value();
  }
  bool Stays(const Value& value) const { return value.is_weight() || stays_[value.id()]; }

  // Notes what the step writes, and returns whether it can be replayed.
  bool Visit(const Step& step) {
    const Node& node = *step.node;
    const bool shares = SharesBytes(program_, step);
    const bool once = step.lifetime != Lifetime::kRun;
    bool replayable = schedule_.settled[step.index];
    for (const Value* output : node.outputs()) {
      if (output == nullptr) continue;
      fixed_[output->id()] = once;
      stays_[output->id()] = once || (shares ? Stays(*node.input(0)) : HasOffset(*output));
      replayable = replayable && stays_[output->id()];
    }
    if (step.stream == kHostStream) return step.waits.empty() && (once || (shares && replayable));
    if (once) return true;
    if (step.kind == Step::Kind::kKernel
            ? step.kernel->Blocks()
            : step.kind != Step::Kind::kCopy && step.kind != Step::Kind::kView) {
      return false;
    }
    for (int slot = 0; slot < node.num_inputs(); ++slot) {
      const Value* input = node.input(slot);
      const Access access = program_.AccessOf(node, slot);
      if (input == nullptr || access == Access::kShape) continue;
      const bool read_at_issue = access == Access::kHost && step.kind != Step::Kind::kCopy;
      if (!(read_at_issue ? input->is_weight() || fixed_[input->id()] : Stays(*input)))
        return false;
    }
    return replayable;
  }

  const Program& program_;
  const Schedule& schedule_;
  std::vector<bool> stays_;  // Its address is the same in every run.
  std::vector<bool> fixed_;  // So are its contents.
};

}  // namespace

bool SharesBytes(const Program& program, const Step& step) {
  return step.kind == Step::Kind::kView &&
         (!program.planned() || step.node->output()->plan.alias_of != nullptr);
}

Schedule MakeSchedule(const Program& program, const Binding& binding) {
  Schedule schedule{.shapes = binding.shapes, .workspace_offsets = binding.workspace_offsets};
  schedule.places.resize(program.model().value_id_limit());
  ForEachGraph(program.model().graph(), [&](const Graph& graph) {
    ForEachValue(graph, [&](const Value& value) {
      Place& place = schedule.places[value.id()];
      const Fact& fact = (*binding.shapes)[value];
      if (std::optional<Dims> dims = fact.dims()) {
        place.dtype = fact.dtype;
        place.dims = *std::move(dims);
      }
      if (!program.planned() || value.is_weight()) return;
      place.space = binding[value].space;
      if (place.is_known()) place.offset = binding[value].offset;
    });
  });
  schedule.settled.resize(program.num_steps());
  ForEachStep(program.main(),
              [&](const Step& step) { schedule.settled[step.index] = IsSettled(step, schedule); });
  if (!program.planned()) return schedule;
  for (size_t space = 0; space < schedule.arena_bytes.size(); ++space) {
    schedule.arena_bytes[space] = binding.memory[space].arena_bytes;
  }
  schedule.segments = SegmentFinder(program, schedule).Find();
  return schedule;
}

}  // namespace onnxopt

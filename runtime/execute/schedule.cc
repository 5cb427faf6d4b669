#include "runtime/execute/schedule.h"

#include <algorithm>
#include <atomic>
#include <bit>

#include "absl/hash/hash.h"
#include "ir/support/parts.h"
#include "onnxopt/op.h"
#include "passes/fusion/fused.h"

namespace onnxopt {
namespace {

// Fewer launches than this are as quick one by one.
constexpr int kLeastLaunchesToReplay = 3;

bool IsSettled(const Step& step, const Schedule& schedule) {
  const Node& node = *step.node;
  const auto known = [&](const Value* value) {
    return value == nullptr || schedule.sizes->Of(*value).is_known();
  };
  for (int slot = 0; slot < node.num_inputs(); ++slot) {
    const Value* input = node.input(slot);
    if (input != nullptr && IsHostSlot(node, slot) &&
        (*schedule.sizes)[*input].source == Source::kData) {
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
        stays_(program.model().value_id_limit()),
        fixed_(stays_.size()) {
    // The executor heeds a change of an input's address.
    for (const Value* input : program.model().graph().inputs()) {
      stays_[input->id()] = input->plan.side == Side::kGpu || HasOffset(*input);
    }
  }

  std::vector<Segment> Find() {
    std::vector<Segment> segments;
    const std::vector<Step>& steps = program_.main().steps;
    int begin = 0;
    int launches = 0;
    int gpu = 0;
    const auto close = [&](int end, int next) {
      if (std::exchange(launches, 0) >= kLeastLaunchesToReplay)
        segments.push_back({begin, end, gpu});
      begin = next;
    };
    for (int end = 0; end <= std::ssize(steps);) {
      const absl::Span<const Step> joined =
          end < std::ssize(steps) ? steps[end].Joined() : absl::Span<const Step>();
      bool replayable = !joined.empty();
      for (const Step& step : joined) replayable = Visit(step) && replayable;
      const int first = std::exchange(end, end + std::max<int>(std::ssize(joined), 1));
      if (replayable) {
        if (steps[first].stream != kHostStream && steps[first].node->plan.gpu != gpu) {
          close(first, first);
          gpu = steps[first].node->plan.gpu;
        }
        launches += steps[first].lifetime == Lifetime::kRun && !SharesBytes(program_, steps[first])
                        ? end - first
                        : 0;
        continue;
      }
      close(first, end);
    }
    return segments;
  }

 private:
  bool HasOffset(const Value& value) const { return schedule_.PlaceOf(value).offset.has_value(); }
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
      const Value* source = program_.BytesOf(*output);
      // State has room to grow only where the size is known before the run.
      stays_[output->id()] = once || (source != nullptr ? Stays(*source) && (shares || replayable)
                                                        : HasOffset(*output));
      replayable = replayable && stays_[output->id()];
    }
    if (step.stream == kHostStream) return step.waits.empty() && (once || (shares && replayable));
    if (once) return true;
    if (IsPeerCopy(node) ||
        (IsWeightUpload(node) && program_.streamed().SourceOf(node).space() != Space::kPinned)) {
      return false;
    }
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

// An image's sizes count one by one, since libraries, whose launches cannot be amended, are often
// the quickest for it. So do all on the host, where a kernel is generated for its sizes.
uint64_t VariantOf(const Step& step, const Schedule& schedule) {
  const Dims& dims = schedule.sizes->Of(*step.node->output()).dims;
  if (step.stream == kHostStream || dims.empty() ||
      LayoutRuleOf(*step.node) != LayoutRule::kRowMajorOnly)
    return absl::HashOf(dims);
  return BucketOf(ElementCount(absl::MakeSpan(dims).first(dims.size() - 1)).value_or(0));
}

// Ahead of its turn, a step finds the shape of a later value only in the schedule.
bool CanHoist(const Step& step, const Schedule& schedule) {
  const Node& node = *step.node;
  if (step.kind == Step::Kind::kShape || step.kind == Step::Kind::kSize)
    return schedule.settled[step.index];
  for (int slot = 0; slot < node.num_inputs(); ++slot) {
    if (node.input(slot) != nullptr && node.input(slot)->producer() != nullptr &&
        IsShapeOnlySlot(node, slot))
      return false;
  }
  return true;
}

}  // namespace

int64_t BucketOf(int64_t size) {
  if (size <= 8 || size > INT64_MAX / 2) return size;
  const auto power = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(size)));
  const int64_t step = std::min(power, std::max<int64_t>(power / 8, 32));
  return PartsOf(size, step) * step;
}

Place Schedule::PlaceOf(const Value& value) const {
  const Sized& sized = sizes->Of(value);
  if (binding == nullptr || value.is_weight()) return {sized.dtype, sized.dims};
  const Buffer& buffer = (*binding)[value];
  return {sized.dtype, sized.dims, buffer.space, sized.is_known() ? buffer.offset : std::nullopt,
          buffer.gpu};
}

Schedule MakeSchedule(const Program& program, std::shared_ptr<const Sizes> sizes,
                      std::shared_ptr<const Binding> binding) {
  static std::atomic<uint64_t> last_number = 0;
  Schedule schedule = {std::move(sizes), std::move(binding), ++last_number};
  schedule.settled.resize(program.num_steps());
  ForEachStep(program.main(), [&](const Step& step) {
    schedule.settled[step.index] = IsSettled(step, schedule);
    if (step.has_weighty_product)
      schedule.variant = absl::HashOf(schedule.variant, VariantOf(step, schedule));
  });
  if (!program.planned()) return schedule;
  for (const Step* step : program.binding_steps()) schedule.hoists &= CanHoist(*step, schedule);
  schedule.segments = SegmentFinder(program, schedule).Find();
  return schedule;
}

}  // namespace onnxopt

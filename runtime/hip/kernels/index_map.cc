#include "runtime/hip/kernels/index_map.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "passes/fusion/chains.h"
#include "passes/fusion/views.h"

namespace onnxopt::hip {
namespace {

struct BodyFacts : KernelState {
  Shapes facts;
};

}  // namespace

// Without a context, it binds a sample of the sizes, in which each dynamic axis is `round`.
class IndexMap::Binding {
 public:
  Binding(const IndexMap& map, KernelContext* context, const Shapes* facts, int64_t round = 0)
      : map_(map),
        context_(context),
        facts_(facts),
        round_(round),
        frames_(map.positions_.size()) {}

  absl::Status Bind(const Axes& order) {
    ASSIGN_OR_RETURN(const Dims result, OutputDims(0));
    if (result.size() != order.size()) return Invalid("its result has another rank");
    frames_[0].loops.dims = result;
    places_.push_back({result, EachAxis(result.size())});
    for (const Path& path : absl::MakeSpan(map_.paths_).subspan(1)) RETURN_IF_ERROR(Follow(path));
    for (const Entry& entry : map_.entries_) RETURN_IF_ERROR(Resolve(entry));
    LoopNest& root = frames_[0].loops;
    root.dims = Permuted(root.dims, order);
    for (Dims& strides : root.strides) strides = Permuted(strides, order);
    for (Frame& frame : frames_) frame.loops = Coalesce(frame.loops.dims, frame.loops.strides);
    return absl::OkStatus();
  }

  // Empty unless the sizes divide into vectors.
  std::optional<Form> FormOf(int length) {
    if (!TakesVectors(length)) return std::nullopt;
    Form form = {.length = length};
    for (const Frame& frame : frames_)
      form.ranks.push_back(std::min<int>(std::ssize(frame.loops.dims), kMaxRank));
    for (size_t index = 0; index < entries_.size(); ++index) {
      form.spacings.push_back(SpacingOf(entries_[index], length));
      if (IsResult(index)) form.result_step = StepOf(entries_[index]);
    }
    return form;
  }

  absl::Status Launch(const Form* form, absl::FunctionRef<absl::Status(MappedLaunch&)> start) {
    MappedLaunch launch;
    launch.length = form != nullptr && Suits(*form) ? form->length : 1;
    if (launch.length == 1) Remark("by single elements, since its axes do not divide into vectors");
    return ForEachInnerNest(frames_[0].loops, [&](const LoopNest& root, const Dims& offsets) {
      RETURN_IF_ERROR(Fill(root, offsets, launch));
      return start(launch);
    });
  }

 private:
  // base + step * (the frame's coordinate along `axis`)
  struct Coordinate {
    int axis = -1;
    int64_t step = 0;
    int64_t base = 0;
  };
  using Coordinates = absl::InlinedVector<Coordinate, kMaxRank>;

  static Coordinates EachAxis(size_t rank) {
    Coordinates all;
    for (size_t axis = 0; axis < rank; ++axis) all.push_back({static_cast<int>(axis), 1});
    return all;
  }

  struct Place {
    Dims dims;
    Coordinates at;
    Dims starts = {};  // Of a movement.
  };
  struct Frame {
    LoopNest loops;
    int vector_axis = -1;  // None where a vector has one element several times.
  };
  struct Resolved {
    int frame = 0;
    size_t index = 0;  // Among the frame's strides.
    int64_t base = 0;
    int bytes = 0;  // Of an element, for a tensor.
    intptr_t address = 0;
    // For a position: each axis's step, and what divides both its size and its first coordinate.
    absl::InlinedVector<std::pair<int64_t, int64_t>, kMaxRank> grains = {};
  };

  // Unknowns may stand for anything, and have no sample.
  absl::StatusOr<int64_t> Sample(const Dim& dim) const {
    const std::optional<int64_t> value = dim.Evaluate(
        [&](const Dim& leaf) { return leaf.input_axis() ? std::optional(round_) : std::nullopt; });
    if (!value) return Invalid("a value inside it has no known size");
    return *value;
  }

  absl::StatusOr<Dims> OutputDims(int slot) const {
    const Node& node = *map_.node_;
    if (context_ == nullptr)
      return DimsOf(*(map_.sizer_ ? map_.sizer_->call().body().outputs() : node.outputs())[slot]);
    ASSIGN_OR_RETURN(const Tensor* tensor, context_->Output(slot));
    return tensor->dims();
  }

  absl::StatusOr<Dims> DimsOf(const Value& value) const {
    if (facts_ != nullptr && (*facts_)[value].shape) {
      Dims dims;
      for (const Dim& dim : *(*facts_)[value].shape) {
        ASSIGN_OR_RETURN(dims.emplace_back(), Sample(dim));
        if (!dim.is_constant() && dims.back() < 2) return Invalid("the sample is too small");
      }
      if (!ElementCount(dims)) return Invalid("a value inside it is too large");
      return dims;
    }
    const absl::Span<Value* const> inputs = map_.node_->inputs();
    const auto* input = std::ranges::find(inputs, &value);
    if (context_ != nullptr && &value == map_.node_->output()) return places_[0].dims;
    if (context_ == nullptr || input == inputs.end())
      return Invalid("a value inside it has no known size");
    return context_->input(static_cast<int>(input - inputs.begin())).dims();
  }

  // The coordinates in a tensor of `dims` that is broadcast to what `path` leads to.
  absl::StatusOr<Coordinates> Broadcast(int path, const Dims& dims) const {
    const Place& place = places_[path];
    Coordinates at(dims.size());
    for (size_t i = 1; i <= dims.size(); ++i) {
      if (dims[dims.size() - i] == 1) continue;
      if (i > place.dims.size() || dims[dims.size() - i] != place.dims[place.dims.size() - i]) {
        return Invalid("an operand does not broadcast to the result");
      }
      at[dims.size() - i] = place.at[place.dims.size() - i];
    }
    return at;
  }

  absl::Status Follow(const Path& path) {
    const Node& node = *path.result->producer();
    ASSIGN_OR_RETURN(const Dims result, DimsOf(*path.result));
    ASSIGN_OR_RETURN(const Coordinates at, Broadcast(path.parent, result));
    Place place;
    ASSIGN_OR_RETURN(place.dims, DimsOf(*node.input(path.input)));
    if (path.kind == Path::Kind::kMoved) {
      ASSIGN_OR_RETURN(const Movement movement, MovementOf(*path.result, *facts_, path.input));
      for (const MovedAxis& axis : movement) {
        const Coordinate from = axis.from >= 0 ? at[axis.from] : Coordinate();
        ASSIGN_OR_RETURN(const int64_t step, Sample(axis.step));
        ASSIGN_OR_RETURN(place.starts.emplace_back(), Sample(axis.start));
        place.at.push_back({from.axis, from.step * step, place.starts.back() + from.base * step});
      }
    } else if (path.kind == Path::Kind::kReshaped) {
      frames_[path.frame].loops.dims = place.dims;
      place.at = EachAxis(place.dims.size());
    } else if (path.kind == Path::Kind::kGrouped) {
      const int64_t groups = ElementCount(place.dims).value_or(0);
      if (result.size() < 2 || groups == 0) return Invalid("it has no groups of channels");
      frames_[path.frame].loops.dims = {groups, result[1] / groups};
      place = {{groups}, EachAxis(1)};
    } else {
      const absl::StatusOr<int> axis = NormalizeAxis(*ParameterAxis(node), std::ssize(result));
      place = axis.ok() ? Place{{result[*axis]}, {at[*axis]}} : Place();
    }
    places_.push_back(std::move(place));
    return absl::OkStatus();
  }

  absl::Status Resolve(const Entry& entry) {
    const Node& node = *map_.node_;
    const bool is_position = entry.kind == Entry::Kind::kPosition;
    const int path = is_position ? map_.paths_[entry.path].parent : entry.path;
    Resolved resolved = {.frame = map_.FrameOf(path)};
    Dims dims;
    Dims strides;
    const bool is_input = entry.kind == Entry::Kind::kInput;
    if (is_input || entry.kind == Entry::Kind::kOutput) {
      if (context_ == nullptr) {
        ASSIGN_OR_RETURN(dims, DimsOf(*entry.value));
        resolved.bytes = ElementBytes((*facts_)[*entry.value].dtype);
      } else {
        const Tensor* tensor = is_input ? &context_->input(entry.index) : nullptr;
        if (!is_input) {
          ASSIGN_OR_RETURN(tensor, context_->Output(entry.index));
        }
        dims = tensor->dims();
        resolved.bytes = ElementBytes(tensor->dtype());
        resolved.address = reinterpret_cast<intptr_t>(tensor->data());
      }
      if (!is_input && dims != places_[0].dims) return Invalid("its results differ in shape");
      strides = LayoutStrides(
          dims, (is_input ? node.inputs() : node.outputs())[entry.index]->plan.layout);
    } else {
      ASSIGN_OR_RETURN(dims, DimsOf(*entry.value));
      strides = RowMajorStrides(dims);
      if (!is_position || map_.paths_[entry.path].kind == Path::Kind::kGrouped) {
        for (int axis = 0; axis < std::ssize(dims); ++axis) strides[axis] = axis == entry.index;
      }
    }
    ASSIGN_OR_RETURN(const Coordinates at, Broadcast(path, dims));
    LoopNest& loops = frames_[resolved.frame].loops;
    resolved.index = loops.strides.size();
    Dims& along_frame = loops.strides.emplace_back(loops.dims.size(), 0);
    for (size_t axis = 0; axis < at.size(); ++axis) {
      resolved.base += at[axis].base * strides[axis];
      if (is_position)
        resolved.grains.emplace_back(strides[axis], std::gcd(dims[axis], at[axis].base));
      if (at[axis].axis >= 0) along_frame[at[axis].axis] += at[axis].step * strides[axis];
    }
    entries_.push_back(resolved);
    return absl::OkStatus();
  }

  const Dims& StridesOf(const Resolved& entry) const {
    return frames_[entry.frame].loops.strides[entry.index];
  }
  int64_t StepOf(const Resolved& entry) const {
    const int axis = frames_[entry.frame].vector_axis;
    return axis >= 0 ? StridesOf(entry)[axis] : 0;
  }

  // Whether a vector starts at a multiple of `length` steps, but for less than one step.
  bool StartsEvenly(const Resolved& entry, int64_t base, int length) const {
    const Frame& frame = frames_[entry.frame];
    const int64_t step = StepOf(entry);
    if (step <= 0) return false;
    int64_t rest = (base % (step * length) + step * length) % (step * length);
    for (int axis = 0; axis < std::ssize(frame.loops.dims); ++axis) {
      const int64_t stride = StridesOf(entry)[axis];
      if (axis == frame.vector_axis || stride % (step * length) == 0) continue;
      if (stride < 0) return false;
      rest += stride * (frame.loops.dims[axis] - 1);
    }
    return rest < step;
  }

  bool IsResult(size_t entry) const {
    return map_.entries_[entry].kind == Entry::Kind::kOutput && map_.entries_[entry].index == 0;
  }

  Spacing SpacingOf(const Resolved& entry, int length) const {
    if (entry.bytes == 0) return kAnySpacing;
    if (StepOf(entry) == 0) return kRepeated;
    const bool is_aligned =
        (entry.address + entry.base * entry.bytes) % std::min(16, length * entry.bytes) == 0;
    return StepOf(entry) == 1 && is_aligned && StartsEvenly(entry, 0, length) ? kPacked
                                                                              : kAnySpacing;
  }

  bool Suits(const Form& compiled) {
    const std::optional<Form> own = FormOf(compiled.length);
    return own && FitsIn32Bits() &&
           std::ranges::equal(own->ranks, compiled.ranks,
                              [](int rank, int most) { return most == 0 || rank <= most; }) &&
           std::ranges::equal(own->spacings, compiled.spacings, [](int spacing, int fixed) {
             return fixed == kAnySpacing || spacing == fixed;
           });
  }

  int64_t ValueOf(const Number& number) const {
    if (number.coordinate < 0) return number.bits;
    const int axis = map_.entries_[number.coordinate].index;
    const Place& place = places_[number.path];
    return (number.is_end ? place.dims[axis] : 0) - place.starts[axis];
  }

  bool FitsIn32Bits() const {
    constexpr double kMost = std::numeric_limits<int32_t>::max();
    for (const Resolved& entry : entries_) {
      const Dims& dims = frames_[entry.frame].loops.dims;
      double reach = std::abs(static_cast<double>(entry.base));
      for (size_t axis = 0; axis < dims.size(); ++axis)
        reach += std::abs(static_cast<double>(StridesOf(entry)[axis])) *
                 static_cast<double>(dims[axis] - 1);
      if (reach >= kMost || ElementCount(dims).value_or(INT64_MAX) >= INT32_MAX) return false;
    }
    return std::ranges::all_of(map_.numbers_, [&](const Number& number) {
      return number.coordinate < 0 || std::abs(ValueOf(number)) < INT32_MAX;
    });
  }

  // Makes an axis whose elements are `step` apart, if one can be cut from another.
  static void SplitAxis(LoopNest& loops, int64_t step) {
    const Dims steps = RowMajorStrides(loops.dims);
    for (int axis = 0; axis < std::ssize(steps) && steps.size() < kMaxRank; ++axis) {
      const int64_t inner = steps[axis] > 0 && step % steps[axis] == 0 ? step / steps[axis] : 0;
      if (inner < 2 || inner >= loops.dims[axis] || loops.dims[axis] % inner != 0) continue;
      loops.dims.insert(loops.dims.begin() + axis, loops.dims[axis] / inner);
      loops.dims[axis + 1] = inner;
      for (Dims& strides : loops.strides)
        strides.insert(strides.begin() + axis, strides[axis] * inner);
      return;
    }
  }

  // A vector must lie along one axis of each frame, and within one part of each Concat and Pad.
  bool TakesVectors(int length) {
    const Dims& root = frames_[0].loops.dims;
    frames_[0].vector_axis = static_cast<int>(root.size()) - 1;
    if (root.back() % length != 0) return false;
    for (size_t index = 1; index < frames_.size(); ++index) {
      const Resolved& position = entries_[map_.positions_[index]];
      const Dims& dims = frames_[index].loops.dims;
      if (StepOf(position) == 0 || dims[0] == 0) continue;
      SplitAxis(frames_[index].loops, StepOf(position));
      const Dims steps = RowMajorStrides(dims);
      const auto axis = std::ranges::find(steps, StepOf(position)) - steps.begin();
      // This holds also behind a Concat, where the other coordinates can be out of range.
      const bool runs_along_axis = std::ranges::any_of(position.grains, [&](const auto& grain) {
        return grain.first == StepOf(position) && grain.second % length == 0;
      });
      if (axis == std::ssize(steps) || dims[axis] % length != 0 ||
          !(runs_along_axis || StartsEvenly(position, position.base, length))) {
        return false;
      }
      frames_[index].vector_axis = static_cast<int>(axis);
    }
    return std::ranges::all_of(map_.numbers_, [&](const Number& number) {
      if (number.coordinate < 0) return true;
      const Resolved& coordinate = entries_[number.coordinate];
      return StepOf(coordinate) == 0 ||
             StartsEvenly(coordinate, coordinate.base - ValueOf(number), length);
    });
  }

  absl::Status Fill(const LoopNest& root, const Dims& offsets, MappedLaunch& launch) const {
    launch.size = 0;
    const auto append = [&](const auto& part) {
      std::memcpy(launch.bytes + launch.size, &part, sizeof(part));
      launch.size += sizeof(part);
    };
    for (const Frame& frame : frames_) {
      ASSIGN_OR_RETURN(const Nest nest,
                       MakeNest(&frame == frames_.data() ? root.dims : frame.loops.dims));
      if (&frame == frames_.data()) launch.positions = nest.count;
      append(nest);
    }
    for (size_t index = 0; index < entries_.size(); ++index) {
      const Resolved& entry = entries_[index];
      Linear linear = {entry.base + (entry.frame == 0 ? offsets[entry.index] : 0),
                       MakeStrides(StridesOf(entry)), static_cast<int>(StepOf(entry)),
                       SpacingOf(entry, launch.length)};
      if (entry.bytes > 0) linear.base = entry.address + linear.base * entry.bytes;
      if (entry.bytes > 0 && std::abs(linear.step) > 1)
        Remark("by strides, since an operand's fastest axis is not the kernel's");
      if (IsResult(index)) launch.result_step = StepOf(entry);
      append(linear);
    }
    for (const Number& number : map_.numbers_) append(Index{ValueOf(number)});
    if (map_.numbers_.empty()) append(Index{0});
    append(MakeFault(*context_));
    return absl::OkStatus();
  }

  const IndexMap& map_;
  KernelContext* context_;
  const Shapes* facts_;
  int64_t round_;
  std::vector<Frame> frames_;
  std::vector<Place> places_;  // By path.
  std::vector<Resolved> entries_;
};

IndexMap::IndexMap(const Node& node) : node_(&node) {
  if (FusedKindOf(node)) sizer_.emplace(node);
}

int IndexMap::Add(Path path) {
  const int number = static_cast<int>(paths_.size());
  path.frame = FrameOf(path.parent);
  if (path.kind == Path::Kind::kReshaped || path.kind == Path::Kind::kGrouped) {
    path.frame = static_cast<int>(positions_.size());
    positions_.push_back(Add(Entry{Entry::Kind::kPosition, number, path.result, 1}));
  }
  if (sizer_) sizer_->Require(*path.result);
  paths_.push_back(path);
  return number;
}

int IndexMap::Add(const Entry& entry) {
  entries_.push_back(entry);
  return entries() - 1;
}

int IndexMap::Add(const Number& number) {
  numbers_.push_back(number);
  return static_cast<int>(numbers_.size()) - 1;
}

absl::StatusOr<std::string> IndexMap::Type(std::string_view own, int own_bytes) const {
  const size_t numbers = std::max<size_t>(numbers_.size(), 1);
  if (positions_.size() * sizeof(Nest) + entries_.size() * sizeof(Linear) +
          numbers * sizeof(Index) + sizeof(Fault) + own_bytes >
      MappedLaunch::kMostBytes) {
    return Unsupported("it has more operands than a GPU kernel takes");
  }
  return Instance("Mapped", {positions_.size(), entries_.size(), numbers, own});
}

IndexMap::Form IndexMap::OpenForm(int length) const {
  return {length, std::vector<int>(positions_.size()), std::vector<int>(entries_.size())};
}

IndexMap::Form IndexMap::Foresee(const Shapes& facts, const Axes& order, int64_t row_length,
                                 int length) const {
  // A model is unlikely to have these sizes of its own. The second outlasts many strides.
  for (const int64_t round : {352, 352 * 128}) {
    for (int shorter = length; shorter > 1; shorter /= 2) {
      Binding sample(*this, nullptr, &facts, round);
      if (!sample.Bind(order).ok()) break;
      const std::optional<Form> form =
          row_length % shorter == 0 ? sample.FormOf(shorter) : std::nullopt;
      if (form) return *form;
    }
  }
  return OpenForm(length);
}

absl::Status IndexMap::Launch(KernelContext& context, const Axes& order, const Form* form,
                              absl::FunctionRef<absl::Status(MappedLaunch&)> start) const {
  const Shapes* facts = nullptr;
  if (sizer_ && paths_.size() > 1) {
    if (context.state() == nullptr) {
      auto state = std::make_unique<BodyFacts>();
      ASSIGN_OR_RETURN(state->facts, sizer_->Infer(context));
      context.state() = std::move(state);
    }
    facts = &static_cast<const BodyFacts&>(*context.state()).facts;
  }
  Binding binding(*this, &context, facts);
  RETURN_IF_ERROR(binding.Bind(order));
  return binding.Launch(form, start);
}

}  // namespace onnxopt::hip

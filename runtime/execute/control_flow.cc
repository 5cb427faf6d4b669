// If, Loop and Scan. The host issues them; they move values only within one side, host tensors at
// once and GPU tensors on their stream.
#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "onnxopt/elements.h"
#include "onnxopt/status.h"
#include "runtime/execute/executor.h"

namespace onnxopt {
namespace {

// A tensor as `outer` runs of `length` slices, each of `bytes`.
struct Slicing {
  int64_t outer = 1;
  int64_t length = 0;
  int64_t bytes = 0;
};

absl::StatusOr<Slicing> SliceAlong(const Tensor& tensor, int64_t axis) {
  const absl::Span<const int64_t> dims = tensor.dims();
  const int64_t inner = ElementCount(dims.subspan(axis + 1)).value_or(0);
  const int64_t bits = inner * BitWidth(tensor.dtype());
  if (bits % 8 != 0)
    return Unsupported("a slice of packed elements is not a whole number of bytes");
  // For strings, a unit is an element.
  return Slicing{ElementCount(dims.first(axis)).value_or(0), dims[axis],
                 tensor.dtype() == DType::kString ? inner : bits / 8};
}

absl::StatusOr<int64_t> AxisAt(absl::Span<const int64_t> axes, size_t index, int rank) {
  const int64_t axis = index < axes.size() ? axes[index] : 0;
  if (axis < -rank || axis >= rank) return Invalid("axis ", axis, " is outside rank ", rank);
  return axis < 0 ? axis + rank : axis;
}

bool FlagAt(absl::Span<const int64_t> flags, size_t index) {
  return index < flags.size() && flags[index] != 0;
}

// The type and shape of a scanned output that no iteration wrote. Unknown sizes are zero.
Tensor EmptySlice(const Value& slice, const Schedule* schedule) {
  DType dtype = slice.type.dtype;
  Dims dims;
  if (slice.type.shape) {
    for (const Axis& axis : *slice.type.shape) dims.push_back(axis.is_static() ? *axis.size : 0);
  }
  if (schedule != nullptr) {
    const Fact& fact = (*schedule->sizes)[slice];
    if (fact.dtype != DType::kUndefined) dtype = fact.dtype;
    if (fact.shape) {
      dims.clear();
      for (const Dim& dim : *fact.shape) dims.push_back(dim.constant().value_or(0));
    }
  }
  return Tensor(dtype, dims, nullptr);
}

}  // namespace

absl::Status Executor::CopySlice(const Step& step, Slot& whole, int64_t axis, int64_t position,
                                 Slot& slice, bool into_whole) {
  ASSIGN_OR_RETURN(const Slicing slicing, SliceAlong(whole.datum.tensor, axis));
  Slot& from = into_whole ? slice : whole;
  Slot& to = into_whole ? whole : slice;
  for (int64_t run = 0; slicing.bytes > 0 && run < slicing.outer; ++run) {
    const int64_t in_whole = (run * slicing.length + position) * slicing.bytes;
    const int64_t in_slice = run * slicing.bytes;
    const int64_t from_offset = into_whole ? in_slice : in_whole;
    const int64_t to_offset = into_whole ? in_whole : in_slice;
    if (whole.datum.tensor.dtype() == DType::kString) {
      std::copy_n(from.datum.tensor.data<std::string>() + from_offset, slicing.bytes,
                  to.datum.tensor.mutable_data<std::string>() + to_offset);
    } else {
      RETURN_IF_ERROR(CopyBytes(from, from_offset, to, to_offset, slicing.bytes,
                                MoverOf(step, to.datum.tensor.space()), *step.node));
    }
  }
  return absl::OkStatus();
}

absl::Status Executor::RunBody(const Step& step, const Block& body) {
  RETURN_IF_ERROR(Fork(step.stream, body.gpu_streams));
  RETURN_IF_ERROR(RunSteps(body.steps));
  return Join(body.gpu_streams, step.stream);
}

std::vector<Slot> Executor::ReadRange(const Node& node, int first, int count) const {
  std::vector<Slot> slots;
  slots.reserve(count);
  for (int slot = first; slot < first + count; ++slot) slots.push_back(Read(node, slot));
  return slots;
}

// Sets all of `to` at once: a source may be the present contents of another destination.
absl::Status Executor::HandOver(const Step& step, std::vector<Slot> from,
                                absl::Span<Value* const> to) {
  const auto planned_address = [&](const Value* value) -> const void* {
    const std::optional<Place> place = value != nullptr ? PlaceOf(*value) : std::nullopt;
    return place ? lane_.AddressOf(*place) : nullptr;
  };
  absl::flat_hash_set<const void*> overwritten;
  for (const Value* value : to) overwritten.insert(planned_address(value));
  for (size_t index = 0; index < to.size(); ++index) {
    const void* source = from[index].datum.tensor.data();
    const void* target = planned_address(to[index]);
    if (to[index] == nullptr || source == target) continue;
    if (target == nullptr || overwritten.contains(source)) {
      ASSIGN_OR_RETURN(from[index], Detach(from[index], step));
    }
  }
  for (size_t index = 0; index < to.size(); ++index) {
    if (to[index] == nullptr) continue;
    const Tensor& tensor = from[index].datum.tensor;
    const std::optional<Place> place = PlaceOf(*to[index]);
    if (place && place->is_known() &&
        (place->dtype != tensor.dtype() || place->dims != tensor.dims())) {
      return Invalid("it hands on ", FormatTensorType(tensor.dtype(), tensor.dims()), " where ",
                     FormatTensorType(place->dtype, place->dims), " is expected");
    }
    const void* target = planned_address(to[index]);
    if (target == nullptr || target == tensor.data()) {
      lane_.Set(*to[index], std::move(from[index]));
      continue;
    }
    const int stream = MoverOf(step, place->space);
    ASSIGN_OR_RETURN(Slot * slot, Materialize(*to[index], tensor.dtype(), tensor.dims(), stream));
    RETURN_IF_ERROR(CopyBytes(from[index], 0, *slot, 0, tensor.byte_size(), stream, *step.node));
  }
  return absl::OkStatus();
}

absl::StatusOr<int64_t> Executor::ReadScalar(const Node& node, int slot) {
  const Slot source = Read(node, slot);
  const Tensor& tensor = source.datum.tensor;
  if (!source.datum.is_tensor() || tensor.size() != 1 || !IsNumeric(tensor.dtype())) {
    return Invalid("a condition, a trip count or a position must be one number, not ",
                   FormatTensorType(tensor.dtype(), tensor.dims()));
  }
  int64_t bits[2] = {};
  Slot copy{Tensor(tensor.dtype(), {}, bits)};
  RETURN_IF_ERROR(CopyBytes(source, 0, copy, 0, tensor.byte_size(), kHostStream, node));
  return LoadInt64(tensor.dtype(), bits, 0);
}

absl::Status Executor::SetScalar(const Step& step, const Value& value, DType dtype,
                                 int64_t number) {
  if (value.uses().empty()) return absl::OkStatus();
  int64_t bits = 0;
  StoreInt64(dtype, &bits, 0, number);
  const std::optional<Place> place = PlaceOf(value);
  Dims dims(value.type.shape ? value.type.shape->size() : 0, 1);
  if (place && place->is_known()) dims = place->dims;
  const Tensor source(dtype, dims, &bits);
  if (source.size() != 1) return Invalid("a loop's counter and condition must be one number each");
  ASSIGN_OR_RETURN(Slot * slot, Materialize(value, dtype, dims, kHostStream));
  return CopyBytes({source}, 0, *slot, 0, source.byte_size(), kHostStream, *step.node);
}

// Takes the scanned outputs of one iteration, which are the body's last.
absl::Status Executor::Collect(const Step& step, std::vector<std::vector<Slot>>& stacks) {
  const Node& end = step.bodies[0].graph->return_node();
  int slot = end.num_inputs() - static_cast<int>(stacks.size());
  for (std::vector<Slot>& stack : stacks) {
    ASSIGN_OR_RETURN(stack.emplace_back(), Detach(Read(end, slot++), step));
    const Tensor& first = stack.front().datum.tensor;
    const Tensor& last = stack.back().datum.tensor;
    if (!stack.back().datum.is_tensor() || last.dims() != first.dims() ||
        last.dtype() != first.dtype()) {
      return Invalid("a scanned output changes from ",
                     FormatTensorType(first.dtype(), first.dims()), " to ",
                     FormatTensorType(last.dtype(), last.dims()));
    }
  }
  return absl::OkStatus();
}

// Joins the slices of each scanned output into its result.
absl::Status Executor::Stack(const Step& step, std::vector<std::vector<Slot>>& stacks) {
  const Node& node = *step.node;
  const absl::Span<Value* const> slices = step.bodies[0].graph->outputs().last(stacks.size());
  const int carried = static_cast<int>(step.bodies[0].graph->outputs().size() - stacks.size()) -
                      (step.kind == Step::Kind::kLoop ? 1 : 0);
  for (size_t index = 0; index < stacks.size(); ++index) {
    const Value* result = node.output(carried + static_cast<int>(index));
    if (result == nullptr) continue;
    std::vector<Slot>& stack = stacks[index];
    const Tensor slice =
        stack.empty() ? EmptySlice(*slices[index], schedule_.get()) : stack.front().datum.tensor;
    ASSIGN_OR_RETURN(const int64_t axis,
                     AxisAt(node.GetInts("scan_output_axes"), index, slice.rank() + 1));
    Dims dims = slice.dims();
    dims.insert(dims.begin() + axis, std::ssize(stack));
    if (FlagAt(node.GetInts("scan_output_directions"), index)) std::ranges::reverse(stack);
    ASSIGN_OR_RETURN(Slot * whole,
                     Materialize(*result, slice.dtype(), dims, MoverOf(step, SpaceOf(*result))));
    for (int64_t position = 0; position < std::ssize(stack); ++position) {
      RETURN_IF_ERROR(
          CopySlice(step, *whole, axis, position, stack[position], /*into_whole=*/true));
    }
  }
  return absl::OkStatus();
}

absl::Status Executor::RunIf(const Step& step) {
  const Node& node = *step.node;
  ASSIGN_OR_RETURN(const int64_t condition, ReadScalar(node, 0));
  const Block& branch = step.bodies[condition != 0 ? 0 : 1];
  RETURN_IF_ERROR(RunBody(step, branch));
  return HandOver(step, ReadRange(branch.graph->return_node(), 0, node.num_outputs()),
                  node.outputs());
}

absl::Status Executor::RunLoop(const Step& step) {
  const Node& node = *step.node;
  const Graph& body = *step.bodies[0].graph;
  const absl::Span<Value* const> carried = body.inputs().subspan(2);
  const int count = static_cast<int>(carried.size());
  int64_t trips = INT64_MAX;
  int64_t going = 1;
  if (node.input(0) != nullptr) {
    ASSIGN_OR_RETURN(trips, ReadScalar(node, 0));
  }
  if (node.input(1) != nullptr) {
    ASSIGN_OR_RETURN(going, ReadScalar(node, 1));
  }
  std::vector<Slot> values = ReadRange(node, 2, count);
  std::vector<std::vector<Slot>> stacks(body.outputs().size() - 1 - count);
  for (int64_t trip = 0; trip < trips && going != 0; ++trip) {
    RETURN_IF_ERROR(HandOver(step, std::move(values), carried));
    RETURN_IF_ERROR(SetScalar(step, *body.inputs()[0], DType::kInt64, trip));
    RETURN_IF_ERROR(SetScalar(step, *body.inputs()[1], DType::kBool, 1));
    RETURN_IF_ERROR(RunBody(step, step.bodies[0]));
    ASSIGN_OR_RETURN(going, ReadScalar(body.return_node(), 0));
    RETURN_IF_ERROR(Collect(step, stacks));
    values = ReadRange(body.return_node(), 1, count);
  }
  RETURN_IF_ERROR(HandOver(step, std::move(values), node.outputs().subspan(0, count)));
  return Stack(step, stacks);
}

absl::Status Executor::LoadSlice(const Step& step, Slot& whole, int64_t axis, int64_t position,
                                 const Value& input) {
  Dims dims = whole.datum.tensor.dims();
  dims.erase(dims.begin() + axis);
  ASSIGN_OR_RETURN(Slot * slice, Materialize(input, whole.datum.tensor.dtype(), dims,
                                             MoverOf(step, SpaceOf(input))));
  return CopySlice(step, whole, axis, position, *slice, /*into_whole=*/false);
}

absl::Status Executor::RunScan(const Step& step) {
  const Node& node = *step.node;
  const Graph& body = *step.bodies[0].graph;
  const int scanned = static_cast<int>(node.GetInt("num_scan_inputs", 1));
  const int count = node.num_inputs() - scanned;
  std::vector<Slot> inputs = ReadRange(node, count, scanned);
  std::vector<int64_t> axes(scanned);
  int64_t length = 0;
  for (int index = 0; index < scanned; ++index) {
    const Tensor& tensor = inputs[index].datum.tensor;
    ASSIGN_OR_RETURN(axes[index], AxisAt(node.GetInts("scan_input_axes"), index, tensor.rank()));
    if (index > 0 && tensor.dims()[axes[index]] != length) {
      return Invalid("its inputs have lengths ", length, " and ", tensor.dims()[axes[index]]);
    }
    length = tensor.dims()[axes[index]];
  }
  std::vector<Slot> values = ReadRange(node, 0, count);
  std::vector<std::vector<Slot>> stacks(body.outputs().size() - count);
  for (int64_t trip = 0; trip < length; ++trip) {
    RETURN_IF_ERROR(HandOver(step, std::move(values), body.inputs().first(count)));
    for (int index = 0; index < scanned; ++index) {
      const bool backwards = FlagAt(node.GetInts("scan_input_directions"), index);
      RETURN_IF_ERROR(LoadSlice(step, inputs[index], axes[index],
                                backwards ? length - 1 - trip : trip,
                                *body.inputs()[count + index]));
    }
    RETURN_IF_ERROR(RunBody(step, step.bodies[0]));
    RETURN_IF_ERROR(Collect(step, stacks));
    values = ReadRange(body.return_node(), 0, count);
  }
  RETURN_IF_ERROR(HandOver(step, std::move(values), node.outputs().subspan(0, count)));
  return Stack(step, stacks);
}

absl::StatusOr<std::vector<int64_t>> Executor::ReadScanLengths(const Node& node, int64_t batch,
                                                               int64_t longest) {
  std::vector<int64_t> lengths(batch, longest);
  if (node.input(0) == nullptr) return lengths;
  const Slot given = Read(node, 0);
  if (given.datum.tensor.dtype() != DType::kInt64 || given.datum.tensor.size() != batch) {
    return Invalid("sequence_lens must hold ", batch, " int64 values, one a sample");
  }
  Slot copy{Tensor(DType::kInt64, {batch}, lengths.data())};
  RETURN_IF_ERROR(CopyBytes(given, 0, copy, 0, copy.datum.tensor.byte_size(), kHostStream, node));
  for (const int64_t length : lengths) {
    if (length < 0 || length > longest) {
      return Invalid("sequence length ", length, " is not from 0 to ", longest);
    }
  }
  return lengths;
}

// Writes `result` as `leading` times `slice`. Each sample takes as many slices from `stack` as
// `lengths` says, and zeros for the rest.
absl::Status Executor::StackSamples(const Step& step, const Value& result, const Tensor& slice,
                                    Dims leading, absl::Span<const int64_t> lengths,
                                    std::vector<Slot>& stack) {
  const int64_t room = leading.size() > 1 ? leading[1] : 1;
  ASSIGN_OR_RETURN(Tensor zeros, Tensor::Allocate(slice.dtype(), slice.dims()));
  std::fill_n(zeros.mutable_data<char>(), slice.dtype() == DType::kString ? 0 : zeros.byte_size(),
              0);
  Slot padding{zeros};
  Dims dims = slice.dims();
  leading.insert(leading.end(), dims.begin(), dims.end());
  ASSIGN_OR_RETURN(const Slot* made,
                   Materialize(result, slice.dtype(), leading, MoverOf(step, SpaceOf(result))));
  Slot rows = *made;
  dims.insert(dims.begin(), std::ssize(lengths) * room);
  rows.datum.tensor = rows.datum.tensor.Reshaped(dims);
  auto next = stack.begin();
  for (int64_t row = 0; row < dims[0]; ++row) {
    Slot& source = row % room < lengths[row / room] ? *next++ : padding;
    RETURN_IF_ERROR(CopySlice(step, rows, 0, row, source, /*into_whole=*/true));
  }
  return absl::OkStatus();
}

// In opset 8 the first input holds each sample's length, and all else has a batch axis in front.
absl::Status Executor::RunBatchedScan(const Step& step) {
  const Node& node = *step.node;
  const Graph& body = *step.bodies[0].graph;
  const int scanned = static_cast<int>(node.GetInt("num_scan_inputs", 1));
  const int count = node.num_inputs() - 1 - scanned;
  std::vector<Slot> inputs = ReadRange(node, 1, count + scanned);
  Dims leading = inputs.back().datum.tensor.dims();
  leading.resize(2);
  const int64_t batch = leading[0];
  for (int index = 0; index < count + scanned; ++index) {
    Tensor& tensor = inputs[index].datum.tensor;
    const int shared = index < count ? 1 : 2;
    if (tensor.rank() < shared ||
        !std::equal(leading.begin(), leading.begin() + shared, tensor.dims().begin())) {
      return Invalid("its inputs differ in batch or in length");
    }
    Dims rows(tensor.dims().begin() + shared - 1, tensor.dims().end());
    if (index >= count) rows[0] *= batch;
    tensor = tensor.Reshaped(rows);
  }
  ASSIGN_OR_RETURN(const std::vector<int64_t> lengths, ReadScanLengths(node, batch, leading[1]));
  const auto state_of = [&](int index) {
    const Tensor& all = inputs[index].datum.tensor;
    return Tensor(all.dtype(), absl::MakeSpan(all.dims()).subspan(1), nullptr, all.space());
  };

  std::vector<std::vector<Slot>> finals(count);
  std::vector<std::vector<Slot>> stacks(body.outputs().size() - count);
  for (int64_t sample = 0; sample < batch; ++sample) {
    std::vector<Slot> values(count);
    for (int index = 0; index < count; ++index) {
      const Tensor state = state_of(index);
      const Space space = SpaceOf(*body.inputs()[index]);
      ASSIGN_OR_RETURN(values[index],
                       lane_.Allocate(state.dtype(), state.dims(), space, MoverOf(step, space),
                                      body.inputs()[index]->plan.gpu));
      RETURN_IF_ERROR(
          CopySlice(step, inputs[index], 0, sample, values[index], /*into_whole=*/false));
    }
    for (int64_t trip = 0; trip < lengths[sample]; ++trip) {
      RETURN_IF_ERROR(HandOver(step, std::move(values), body.inputs().first(count)));
      for (int index = count; index < count + scanned; ++index) {
        const bool backwards = FlagAt(node.GetInts("directions"), index - count);
        const int64_t position = backwards ? lengths[sample] - 1 - trip : trip;
        RETURN_IF_ERROR(LoadSlice(step, inputs[index], 0, sample * leading[1] + position,
                                  *body.inputs()[index]));
      }
      RETURN_IF_ERROR(RunBody(step, step.bodies[0]));
      RETURN_IF_ERROR(Collect(step, stacks));
      values = ReadRange(body.return_node(), 0, count);
    }
    for (int index = 0; index < count; ++index) {
      const Tensor& last = values[index].datum.tensor;
      const Tensor first = state_of(index);
      if (last.dtype() != first.dtype() || last.dims() != first.dims()) {
        return Invalid("a state changes from ", FormatTensorType(first.dtype(), first.dims()),
                       " to ", FormatTensorType(last.dtype(), last.dims()));
      }
      ASSIGN_OR_RETURN(finals[index].emplace_back(), Detach(values[index], step));
    }
  }
  for (int index = 0; index < node.num_outputs(); ++index) {
    const Value* result = node.output(index);
    if (result == nullptr) continue;
    if (index < count) {
      RETURN_IF_ERROR(StackSamples(step, *result, state_of(index), {batch},
                                   std::vector<int64_t>(batch, 1), finals[index]));
      continue;
    }
    std::vector<Slot>& stack = stacks[index - count];
    const Tensor slice = stack.empty() ? EmptySlice(*body.outputs()[index], schedule_.get())
                                       : stack.front().datum.tensor;
    RETURN_IF_ERROR(StackSamples(step, *result, slice, leading, lengths, stack));
  }
  return absl::OkStatus();
}

}  // namespace onnxopt

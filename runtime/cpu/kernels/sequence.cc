// Sequences and optionals. They share their items' bytes wherever the plan does not own those.
// The operators that touch one item of a sequence are in runtime/execute/sequences.cc.
#include <algorithm>
#include <cstring>
#include <string>
#include <vector>

#include "onnxopt/axes.h"
#include "runtime/cpu/registry.h"

namespace onnxopt::cpu {
namespace {

absl::StatusOr<const std::vector<Datum>*> Items(const Call& call) {
  const Datum& datum = call.context().datum(0);
  if (datum.kind != TypeKind::kSequence) return Invalid("input 0 must be a sequence");
  return &datum.items;
}

absl::Status SetSequence(const Call& call, std::vector<Datum> items) {
  return call.context().SetOutput(0, Datum(TypeKind::kSequence, std::move(items)));
}

void CopyRun(const Tensor& from, int64_t source, Tensor& to, int64_t target, int64_t count) {
  const int width = BitWidth(from.dtype());
  if (count == 0) return;
  if (from.dtype() == DType::kString) {
    std::copy_n(from.data<std::string>() + source, count, to.mutable_data<std::string>() + target);
  } else if (width >= 8) {
    std::memcpy(to.mutable_data<char>() + target * (width / 8),
                from.data<char>() + source * (width / 8), count * (width / 8));
  } else {
    for (int64_t i = 0; i < count; ++i) {
      StorePacked(to.mutable_data(), width, target + i, LoadPacked(from.data(), width, source + i));
    }
  }
}

absl::Status RunSequenceConstruct(Call& call) {
  std::vector<Datum> items;
  items.reserve(call.node().num_inputs());
  for (int slot = 0; slot < call.node().num_inputs(); ++slot) items.emplace_back(call.input(slot));
  return SetSequence(call, std::move(items));
}

absl::Status RunSequenceConcat(Call& call) {
  ASSIGN_OR_RETURN(const std::vector<Datum>* items, Items(call));
  if (items->empty()) return Invalid("the sequence is empty");
  if (!call.has_output(0)) return absl::OkStatus();
  const bool stacks = call.node().GetInt("new_axis", 0) != 0;
  const Tensor& first = items->front().tensor;
  ASSIGN_OR_RETURN(const int axis, ReadAxis(call.node(), first.rank() + (stacks ? 1 : 0), 0));
  // As in Concat, an item of no length may have any other sizes.
  const auto counts = [&](const Datum& item) {
    return stacks || item.tensor.rank() != first.rank() || item.tensor.dims()[axis] > 0;
  };
  const auto leader = std::ranges::find_if(*items, counts);
  const Dims& model = (leader != items->end() ? leader->tensor : first).dims();
  int64_t length = 0;
  for (const Datum& item : *items) {
    Dims part = item.tensor.dims();
    const bool joins = item.is_tensor() && item.tensor.dtype() == first.dtype() &&
                       item.tensor.rank() == first.rank() && part.size() == model.size();
    if (joins) length += stacks ? 1 : std::exchange(part[axis], model[axis]);
    if (!joins || (counts(item) && part != model)) {
      return Invalid("cannot join ", FormatTensorType(first.dtype(), joins ? model : first.dims()),
                     " and ", FormatTensorType(item.tensor.dtype(), item.tensor.dims()));
    }
  }
  Dims dims = model;
  if (stacks) dims.insert(dims.begin() + axis, 0);
  dims[axis] = length;
  RETURN_IF_ERROR(call.Allocate(0, first.dtype(), dims));
  const int64_t rows = call.output().size() > 0 ? SplitAround(dims, axis).outer : 0;
  int64_t written = 0;
  for (int64_t row = 0; row < rows; ++row) {
    for (const Datum& item : *items) {
      const int64_t width = item.tensor.size() / rows;
      CopyRun(item.tensor, row * width, call.output(), written, width);
      written += width;
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<int64_t>> PartSizes(Call& call, int64_t whole) {
  std::vector<int64_t> sizes;
  if (!call.has_input(1) || call.input(1).rank() == 0) {
    const int64_t size = call.Scalar<int64_t>(1, 1);
    if (size < 1) return Invalid("the size of a part must be positive");
    for (int64_t rest = whole; rest > 0; rest -= size) sizes.push_back(std::min(size, rest));
    return sizes;
  }
  ASSIGN_OR_RETURN(sizes, ReadInt64s(call.input(1)));
  int64_t rest = whole;
  for (const int64_t size : sizes) rest = size < 0 || size > rest ? -1 : rest - size;
  if (rest != 0) return Invalid("the sizes of the parts do not add up to ", whole);
  return sizes;
}

absl::Status RunSequenceSplit(Call& call) {
  const Tensor& input = call.input(0);
  ASSIGN_OR_RETURN(const int axis, ReadAxis(call.node(), input.rank(), 0));
  const AxisSplit split = SplitAround(input.dims(), axis);
  ASSIGN_OR_RETURN(const std::vector<int64_t> sizes, PartSizes(call, split.extent));
  std::vector<Datum> items;
  int64_t start = 0;
  for (const int64_t size : sizes) {
    Dims dims = input.dims();
    dims[axis] = size;
    if (!call.has_input(1) && call.node().GetInt("keepdims", 1) == 0)
      dims.erase(dims.begin() + axis);
    ASSIGN_OR_RETURN(Tensor part, Tensor::Allocate(input.dtype(), dims));
    for (int64_t row = 0; part.size() > 0 && row < split.outer; ++row) {
      CopyRun(input, (row * split.extent + start) * split.inner, part, row * size * split.inner,
              size * split.inner);
    }
    items.emplace_back(std::move(part));
    start += size;
  }
  return SetSequence(call, std::move(items));
}

absl::Status RunOptional(Call& call) {
  Datum optional(TypeKind::kOptional, {});
  if (call.has_input(0)) optional.items.push_back(call.context().datum(0));
  return call.context().SetOutput(0, std::move(optional));
}

// Anything but an optional stands for itself. Null when there is nothing.
const Datum* Content(const Call& call) {
  if (!call.has_input(0)) return nullptr;
  const Datum& datum = call.context().datum(0);
  if (datum.kind != TypeKind::kOptional) return &datum;
  return datum.items.empty() ? nullptr : datum.items.data();
}

absl::Status RunHasElement(Call& call) {
  *call.Write<bool>() = Content(call) != nullptr;
  return absl::OkStatus();
}

absl::Status RunGetElement(Call& call) {
  const Datum* content = Content(call);
  if (content == nullptr) return Invalid("the optional is empty");
  return call.context().SetOutput(0, *content);
}

constexpr unsigned kAnything = kTensors | kContainers;
constexpr Operator kSequenceOperators[] = {
    {"ConcatFromSequence", RunSequenceConcat, kContainers | kOwnOutputs},
    {"Optional", RunOptional, kAnything | kOwnOutputs, 0},
    {"OptionalGetElement", RunGetElement, kAnything | kOwnOutputs},
    {"OptionalHasElement", RunHasElement, kAnything, 0},
    {"SequenceConstruct", RunSequenceConstruct, kTensors | kOwnOutputs | kVariadic},
    {"SequenceEmpty", RunSequenceConstruct, kOwnOutputs | kVariadic, 0},
    {"SplitToSequence", RunSequenceSplit, kTensors | kOwnOutputs},
};

}  // namespace

Operators SequenceOperators() { return kSequenceOperators; }

}  // namespace onnxopt::cpu

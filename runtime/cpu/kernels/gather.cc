// Operators that move elements to or from places that a tensor of indices names.
#include <algorithm>
#include <string>
#include <vector>

#include "runtime/cpu/parallel.h"
#include "runtime/cpu/registry.h"
#include "runtime/cpu/strided.h"
#include "runtime/cpu/vector_math.h"

namespace onnxopt::cpu {
namespace {

bool InRange(int64_t index, int64_t size) { return index >= -size && index < size; }
int64_t FromFront(int64_t index, int64_t size) { return index < 0 ? index + size : index; }

absl::Status OutOfRange(int64_t index, int64_t axis, int64_t size) {
  return Invalid("index ", index, " is out of range for axis ", axis, " of size ", size);
}

// Where each run of `run` elements of a dense tensor lies in the indexed one.
struct Places {
  std::vector<int64_t> offsets;
  int64_t run = 1;
};

// GatherElements and ScatterElements.
absl::StatusOr<Places> ElementPlaces(Call& call) {
  const Dims& data = call.input(0).dims();
  const Dims& dims = call.input(1).dims();
  ASSIGN_OR_RETURN(const int axis, ReadAxis(call.node(), std::ssize(data), 0));
  if (dims.size() != data.size()) return Invalid("its data and its indices differ in rank");
  Places places{std::vector<int64_t>(call.input(1).size())};
  if (places.offsets.empty()) return places;
  for (int i = 0; i < std::ssize(dims); ++i) {
    if (i != axis && dims[i] > data[i]) return OutOfRange(dims[i] - 1, i, data[i]);
  }
  Walk walk{dims, RowMajorStrides(data), Dims(dims.size(), 0)};
  const int64_t stride = std::exchange(walk.from[axis], 0);
  const int64_t* indices = call.Read<int64_t>(1);
  Cursor cursor(walk);
  for (size_t i = 0; i < places.offsets.size(); ++i, cursor.Next()) {
    if (!InRange(indices[i], data[axis])) return OutOfRange(indices[i], axis, data[axis]);
    places.offsets[i] = cursor.from() + FromFront(indices[i], data[axis]) * stride;
  }
  return places;
}

// GatherND and ScatterND.
absl::StatusOr<Places> TuplePlaces(Call& call) {
  const Dims& data = call.input(0).dims();
  const Dims& dims = call.input(1).dims();
  const int64_t batch = call.node().GetInt("batch_dims", 0);
  if (batch < 0 || batch >= std::ssize(dims) || batch + dims.back() > std::ssize(data) ||
      !std::equal(dims.begin(), dims.begin() + batch, data.begin())) {
    return Invalid("indices of ", FormatTensorType(DType::kInt64, dims), " do not fit data of ",
                   FormatTensorType(call.input(0).dtype(), data));
  }
  const int64_t depth = dims.back();
  const int64_t tuples_in_batch = Product(dims, batch, dims.size() - 1);
  const int64_t batch_stride = Product(data, batch);
  const Dims strides = RowMajorStrides(data);
  Places places{std::vector<int64_t>(Product(dims, 0, dims.size() - 1)),
                Product(data, batch + depth)};
  const int64_t* index = call.Read<int64_t>(1);
  const absl::Span<int64_t> offsets = absl::MakeSpan(places.offsets);
  for (int64_t i = tuples_in_batch; i < std::ssize(offsets); ++i)
    offsets[i] = offsets[i - tuples_in_batch] + batch_stride;
  for (int64_t axis = batch; axis < batch + depth; ++axis) {
    const int64_t size = data[axis];
    const int64_t stride = strides[axis];
    for (int64_t i = 0; i < std::ssize(offsets); ++i) {
      const int64_t at = index[i * depth + axis - batch];
      if (!InRange(at, size)) return OutOfRange(at, axis, size);
      offsets[i] += FromFront(at, size) * stride;
    }
  }
  return places;
}

// One index for each sample of a cache, from which that sample's new entries are written.
absl::StatusOr<Places> CachePlaces(Call& call) {
  const Dims& cache = call.input(0).dims();
  ASSIGN_OR_RETURN(const int axis, ReadAxis(call.node(), std::ssize(cache), -2));
  if (axis == 0 || call.input(1).rank() != std::ssize(cache) ||
      (call.has_input(2) && call.input(2).size() != cache[0])) {
    return Invalid("its update and its write indices do not fit its cache");
  }
  const AxisSplit split = SplitAround(cache, axis);
  const int64_t length = call.input(1).dims()[axis];
  const bool circular = call.node().GetString("mode", "linear") == "circular";
  const int64_t* starts = call.Read<int64_t>(2);
  Places places{{}, split.inner};
  for (int64_t outer = 0; outer < split.outer; ++outer) {
    const int64_t start = starts != nullptr ? starts[outer / (split.outer / cache[0])] : 0;
    if (start < 0 || (!circular && start > split.extent - length)) {
      return Invalid(length, " entries from write index ", start, " do not fit a cache of ",
                     split.extent);
    }
    for (int64_t i = 0; i < length; ++i) {
      const int64_t position = (start % split.extent + i) % split.extent;
      places.offsets.push_back((outer * split.extent + position) * split.inner);
    }
  }
  return places;
}

absl::Status RunGather(Call& call) {
  const Tensor& data = call.input(0);
  ASSIGN_OR_RETURN(const int axis, ReadAxis(call.node(), data.rank(), 0));
  const int64_t size = data.dims()[axis];
  const int64_t* given = call.Read<int64_t>(1);
  Dims indices(given, given + call.input(1).size());
  for (int64_t& index : indices) {
    if (!InRange(index, size)) return OutOfRange(index, axis, size);
    index = FromFront(index, size);
  }
  CopyIndexed(call.ReadCells(0), axis, indices, call.WriteCells());
  return absl::OkStatus();
}

using FindPlaces = absl::StatusOr<Places> (*)(Call&);

absl::Status GatherFrom(Call& call, FindPlaces find) {
  ASSIGN_OR_RETURN(const Places places, find(call));
  const auto* data = call.ReadCells(0).data<std::byte>();
  Tensor& result = call.WriteCells();
  const int width = Width(result);
  ParallelFor(std::ssize(places.offsets), places.run, [&](int64_t begin, int64_t end) {
    const auto copy = [&](auto bytes) {
      std::byte* to = result.mutable_data<std::byte>() + begin * bytes;
      for (const int64_t offset : absl::MakeSpan(places.offsets).subspan(begin, end - begin)) {
        std::memcpy(to, data + offset * width, bytes);
        to += bytes;
      }
    };
    const int64_t bytes = places.run * width;
    if (bytes == 4) return copy(std::integral_constant<int64_t, 4>());
    if (bytes == 16) return copy(std::integral_constant<int64_t, 16>());
    if (bytes > 0) copy(bytes);
  });
  return absl::OkStatus();
}

template <typename T>
void Accumulate(std::string_view reduction, const Places& places, const T* updates, T* result) {
  const auto apply = [&](auto combine) {
    for (int64_t offset : places.offsets) {
      for (T* to = result + offset; to < result + offset + places.run; ++to) {
        *to = combine(*to, *updates++);
      }
    }
  };
  if (reduction == "add") apply([](T a, T b) { return Plus(a, b); });
  if (reduction == "mul") apply([](T a, T b) { return Times(a, b); });
  if (reduction == "max") apply([](T a, T b) { return Larger(a, b); });
  if (reduction == "min") apply([](T a, T b) { return Smaller(a, b); });
}

// In order on one thread, so that the last of several updates to one place stays.
absl::Status ScatterTo(Call& call, FindPlaces find, int updates_slot) {
  ASSIGN_OR_RETURN(const Places places, find(call));
  if (call.input(updates_slot).size() != std::ssize(places.offsets) * places.run) {
    return Invalid("it has ", call.input(updates_slot).size(), " updates for ",
                   std::ssize(places.offsets) * places.run, " places");
  }
  const std::string_view reduction = call.node().GetString("reduction", "none");
  if (reduction == "add" && call.input(0).dtype() == DType::kString) {
    std::string* result = call.Write<std::string>();
    std::copy_n(call.Read<std::string>(0), call.output().size(), result);
    const std::string* update = call.Read<std::string>(updates_slot);
    for (const int64_t offset : places.offsets) {
      for (int64_t i = 0; i < places.run; ++i) result[offset + i] += *update++;
    }
    return absl::OkStatus();
  }
  if (reduction != "none") {
    WithNumber(call.input(0).dtype(), [&]<typename T>(T) {
      Tensor& result = call.WriteAs(0, kDTypeOf<T>);
      CopyAll(call.ReadAs(0, kDTypeOf<T>), result);
      Accumulate(reduction, places, call.Read<T>(updates_slot), result.mutable_data<T>());
    });
    return absl::OkStatus();
  }
  const auto* updates = call.ReadCells(updates_slot).data<std::byte>();
  Tensor& result = call.WriteCells();
  CopyAll(call.ReadCells(0), result);
  const int width = Width(result);
  for (int64_t offset : places.offsets) {
    CopyRun(width, updates, 1, result.mutable_data<std::byte>() + offset * width, 1, places.run);
    updates += places.run * width;
  }
  return absl::OkStatus();
}

absl::Status RunScatterElements(Call& call) { return ScatterTo(call, ElementPlaces, 2); }

Prepared PrepareScatter(const Node& node, const Shapes& /*shapes*/) {
  RETURN_IF_ERROR(CheckChoice(node, "reduction", {"none", "add", "mul", "max", "min"}));
  RETURN_IF_ERROR(CheckChoice(node, "mode", {"linear", "circular"}));
  return nullptr;
}

// An index counts through the whole output.
absl::Status RunMaxUnpool(Call& call) {
  const Tensor& values = call.ReadCells(0);
  if (call.input(1).size() != values.size()) return Invalid("it needs one index for each value");
  Tensor& result = call.WriteCells();
  Fill(result, nullptr);
  const int64_t* indices = call.Read<int64_t>(1);
  for (int64_t i = 0; i < values.size(); ++i) {
    if (indices[i] < 0 || indices[i] >= result.size()) {
      return Invalid("index ", indices[i], " is out of range for ", result.size(), " elements");
    }
    CopyRun(Width(result), At(values, i), 1, MutableAt(result, indices[i]), 1, 1);
  }
  return absl::OkStatus();
}

absl::Status RunOneHot(Call& call) {
  Tensor& result = call.WriteCells();
  const Tensor& values = call.ReadCells(2);
  if (values.size() != 2) return Invalid("its values must be two: off and on");
  ASSIGN_OR_RETURN(const int axis, ReadAxis(call.node(), result.rank(), -1));
  const AxisSplit split = SplitAround(result.dims(), axis);
  Fill(result, values.data());
  const int64_t* indices = call.Read<int64_t>(0);
  for (int64_t i = 0; i < call.input(0).size(); ++i) {
    if (!InRange(indices[i], split.extent)) continue;
    const int64_t row = i / split.inner * split.extent + FromFront(indices[i], split.extent);
    CopyRun(Width(result), At(values, 1), 1, MutableAt(result, row * split.inner + i % split.inner),
            1, 1);
  }
  return absl::OkStatus();
}

absl::Status RunReverseSequence(Call& call) {
  const Tensor& x = call.ReadCells(0);
  const int64_t batch_axis = call.node().GetInt("batch_axis", 1);
  const int64_t time_axis = call.node().GetInt("time_axis", 0);
  if (x.rank() < 2 || (batch_axis != 0 && batch_axis != 1) || time_axis != 1 - batch_axis ||
      call.input(1).size() != x.dims()[batch_axis]) {
    return Invalid("it needs batch and time as its first two axes, and one length a sample");
  }
  Tensor& y = call.WriteCells();
  const Dims strides = RowMajorStrides(x.dims());
  const int64_t steps = x.dims()[time_axis];
  const int64_t* lengths = call.Read<int64_t>(1);
  for (int64_t sample = 0; sample < x.dims()[batch_axis]; ++sample) {
    const int64_t length = lengths[sample];
    if (length < 0 || length > steps) return Invalid("length ", length, " is not in 0 to ", steps);
    const auto offset = [&](int64_t t) {
      return sample * strides[batch_axis] + t * strides[time_axis];
    };
    for (int64_t t = 0; t < steps; ++t) {
      CopyRun(Width(y), At(x, offset(t < length ? length - 1 - t : t)), 1, MutableAt(y, offset(t)),
              1, strides[1]);
    }
  }
  return absl::OkStatus();
}

constexpr Operator kGatherOperators[] = {
    {"Gather", RunGather, kTensors, 2},
    {"GatherElements", [](Call& call) { return GatherFrom(call, ElementPlaces); }, kTensors, 2},
    {"GatherND", [](Call& call) { return GatherFrom(call, TuplePlaces); }, kTensors, 2},
    {"MaxUnpool", RunMaxUnpool, kFloats, 2},
    {"OneHot", RunOneHot, kTensors, 3},
    {"ReverseSequence", RunReverseSequence, kTensors, 2},
    {"Scatter", RunScatterElements, kTensors, 3, PrepareScatter},
    {"ScatterElements", RunScatterElements, kTensors, 3, PrepareScatter},
    {"ScatterND", [](Call& call) { return ScatterTo(call, TuplePlaces, 2); }, kTensors, 3,
     PrepareScatter},
    {"TensorScatter", [](Call& call) { return ScatterTo(call, CachePlaces, 1); }, kTensors, 2,
     PrepareScatter},
};

}  // namespace

Operators GatherOperators() { return kGatherOperators; }

}  // namespace onnxopt::cpu

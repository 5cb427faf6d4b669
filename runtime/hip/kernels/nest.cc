#include "runtime/hip/kernels/nest.h"

#include <bit>
#include <cstring>

namespace onnxopt::hip {

absl::StatusOr<Nest> MakeNest(absl::Span<const int64_t> dims) {
  if (dims.size() > kMaxRank) {
    return Unsupported("the GPU kernel handles ", kMaxRank, " separate axes, not ", dims.size(),
                       "; pin the node to the CPU");
  }
  Nest nest = {.count = 1, .rank = static_cast<int>(dims.size())};
  for (int axis = 0; axis < nest.rank; ++axis) {
    nest.dims[axis] = MakeDivisor(dims[nest.rank - 1 - axis]);
    nest.count *= dims[axis];
  }
  return nest;
}

Strides MakeStrides(absl::Span<const int64_t> strides) {
  Strides result = {};
  std::copy_n(strides.rbegin(), std::min<size_t>(strides.size(), kMaxRank), result.at);
  return result;
}

absl::Status ForEachInnerNest(
    const LoopNest& loops, absl::FunctionRef<absl::Status(const LoopNest&, const Dims&)> launch) {
  const int outer = static_cast<int>(loops.dims.size()) - kMaxRank;
  if (outer <= 0) return launch(loops, Dims(loops.strides.size(), 0));
  LoopNest inner = loops;
  inner.dims.erase(inner.dims.begin(), inner.dims.begin() + outer);
  for (Dims& strides : inner.strides) strides.erase(strides.begin(), strides.begin() + outer);
  const int64_t points = SplitAround(loops.dims, outer).outer;
  for (int64_t point = 0; point < points; ++point) {
    Dims offsets(loops.strides.size(), 0);
    int64_t rest = point;
    for (int axis = outer - 1; axis >= 0; rest /= loops.dims[axis--]) {
      for (size_t i = 0; i < offsets.size(); ++i) {
        offsets[i] += rest % loops.dims[axis] * loops.strides[i][axis];
      }
    }
    RETURN_IF_ERROR(launch(inner, offsets));
  }
  return absl::OkStatus();
}

Dims LayoutStrides(absl::Span<const int64_t> dims, Layout layout) {
  const Axes order = MemoryOrder(static_cast<int>(dims.size()), layout);
  Dims strides(dims.size());
  int64_t stride = 1;
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    strides[*axis] = stride;
    stride *= dims[*axis];
  }
  return strides;
}

Dims Permuted(absl::Span<const int64_t> values, const Axes& order) {
  Dims result;
  for (const int axis : order) result.push_back(values[axis]);
  return result;
}

int WordBytes(std::initializer_list<int64_t> sizes, std::initializer_list<const void*> addresses) {
  uint64_t bits = 16;
  for (const int64_t size : sizes) bits |= size;
  for (const void* address : addresses) bits |= reinterpret_cast<uintptr_t>(address);
  return 1 << std::countr_zero(bits);
}

absl::StatusOr<Scalar> MakeScalar(const Tensor& tensor, int index) {
  if (index >= tensor.size()) {
    return Invalid("an operand of type ", FormatTensorType(tensor.dtype(), tensor.dims()),
                   " must have at least ", index + 1, " elements");
  }
  const int64_t width = ElementBytes(tensor.dtype());
  const char* element = tensor.data<char>() + index * width;
  if (tensor.space() == Space::kGpu) return Scalar{.data = element};
  Scalar scalar = {};
  std::memcpy(&scalar.bits, element, width);
  return scalar;
}

Fault MakeFault(const KernelContext& context) {
  return {context.fault_flag(), context.node().id() + 1};
}

const void* InputData(const KernelContext& context, int slot) {
  return context.has_input(slot) ? context.input(slot).data() : nullptr;
}

absl::StatusOr<void*> OutputData(KernelContext& context, int slot) {
  if (!context.has_output(slot)) return nullptr;
  ASSIGN_OR_RETURN(Tensor * output, context.Output(slot));
  return output->mutable_data();
}

}  // namespace onnxopt::hip

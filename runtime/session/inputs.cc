#include "runtime/session/inputs.h"

#include "ir/support/text.h"
#include "onnxopt/status.h"

namespace onnxopt {
namespace {

bool Fits(const Tensor& tensor, const Type& type) {
  if (type.dtype != DType::kUndefined && type.dtype != tensor.dtype()) return false;
  if (!type.shape) return true;
  return std::ranges::equal(*type.shape, tensor.dims(), [](const Axis& axis, int64_t size) {
    return !axis.is_static() || *axis.size == size;
  });
}

bool Fits(const Datum& datum, const Type& type) {
  if (type.kind == TypeKind::kUnknown) return datum.kind != TypeKind::kUnknown;
  if (datum.kind != type.kind) return false;
  if (datum.is_tensor()) return Fits(datum.tensor, type);
  if (type.element == nullptr || type.kind == TypeKind::kMap) return true;
  return std::ranges::all_of(datum.items, [&](const Datum& item) {
    return Fits(item, *type.element) && item.tensor.space() != Space::kGpu;
  });
}

std::string Describe(const Datum& datum) {
  if (datum.is_tensor()) return FormatTensorType(datum.tensor.dtype(), datum.tensor.dims());
  return datum.items.empty() ? "an empty container"
                             : absl::StrCat("a container of ", Describe(datum.items[0]));
}

absl::StatusOr<Datum> CheckInput(Datum datum, const Value& input, Side side, Device& device) {
  if (input.type.kind == TypeKind::kOptional && datum.kind != TypeKind::kOptional) {
    datum = Datum(TypeKind::kOptional, {std::move(datum)});
  }
  RETURN_IF_ERROR(CheckType(datum, input));
  if (!datum.is_tensor()) return datum;
  ASSIGN_OR_RETURN(const Tensor tensor, CheckSide(datum.tensor, side, input, device));
  if (tensor.space() != Space::kGpu) return Aligned(tensor);
  RETURN_IF_ERROR(CheckGpu(tensor, input.plan.gpu, input, device));
  if (reinterpret_cast<uintptr_t>(tensor.data()) % std::max(BitWidth(tensor.dtype()) / 8, 1) != 0) {
    return Invalid("input '", Printable(input.name), "' is not aligned to its element size");
  }
  return tensor;
}

}  // namespace

absl::Status CheckType(const Datum& datum, const Value& input) {
  // The plan holds an override where it holds the default.
  const Tensor* fallback = input.initializer();
  const Type type =
      fallback != nullptr ? Type::TensorOf(fallback->dtype(), fallback->dims()) : Type();
  const Type& expected = fallback != nullptr ? type : input.type;
  if (Fits(datum, expected)) return absl::OkStatus();
  return Invalid("input '", Printable(input.name), "' is ", Describe(datum),
                 ", but the model expects ", Printable(expected.ToString()));
}

absl::StatusOr<Tensor> CheckSide(Tensor tensor, Side side, const Value& value, Device& device) {
  const std::string name = Printable(value.name);
  if (!ByteSize(tensor.dtype(), tensor.dims()) || !tensor.has_data()) {
    return Invalid("'", name, "' has no data, or a negative or overflowing size");
  }
  const Space wanted = side == Side::kGpu ? Space::kGpu : Space::kHost;
  const Space space = tensor.size() == 0 ? wanted : device.SpaceOf(tensor.data());
  const bool on_gpu = space == Space::kGpu || (tensor.size() > 0 && tensor.space() == Space::kGpu);
  if (on_gpu && space != Space::kGpu) {
    return Invalid("'", name, "' is marked as GPU memory, but device '", device.info().name,
                   "' does not know it as such; pass host memory, or use --io on a GPU");
  }
  if (on_gpu != (side == Side::kGpu)) {
    return Invalid("'", name, "' is in ", on_gpu ? "GPU" : "host", " memory, but the plan has it ",
                   on_gpu ? "on the host" : "on the GPU", "; lower the model with --io '", name,
                   on_gpu ? "=gpu'" : "=cpu'", " (Options::io), or pass the other kind");
  }
  return Tensor(tensor.dtype(), tensor.dims(), tensor.mutable_data(), space, tensor.owner());
}

absl::Status CheckGpu(const Tensor& tensor, int gpu, const Value& value, Device& device) {
  if (tensor.space() != Space::kGpu || tensor.size() == 0) return absl::OkStatus();
  const int actual = device.GpuOf(tensor.data(), gpu);
  if (actual == gpu) return absl::OkStatus();
  const std::string name = Printable(value.name);
  return Invalid("'", name, "' is in the memory of GPU ", actual, ", but the plan has it on GPU ",
                 gpu, "; lower the model with --io '", name, "=gpu:", actual,
                 "', or pass memory of that GPU");
}

absl::StatusOr<CheckedInputs> CheckInputs(const Program& program, Device& device,
                                          const Inputs& inputs, absl::Span<const Carried> held) {
  const absl::Span<Value* const> expected = program.model().graph().inputs();
  const auto is_given = [&](const Value* input) { return inputs.contains(input->name); };
  if (std::ranges::count_if(expected, is_given) != std::ssize(inputs)) {
    std::vector<std::string> names;
    for (const Value* input : expected) names.push_back(input->name);
    for (const auto& [name, datum] : inputs) {
      if (std::ranges::find(names, name) != names.end()) continue;
      return Invalid("the model has no input '", Printable(name), "'", Suggest(name, names));
    }
  }
  CheckedInputs checked;
  checked.data.reserve(expected.size());
  for (const Value* input : expected) {
    Datum& datum = checked.data.emplace_back();
    const bool is_held = std::ranges::find(held, input, &Carried::input) != held.end();
    if (const auto given = inputs.find(input->name); given != inputs.end()) {
      if (is_held) {
        return Invalid("the state holds input '", Printable(input->name),
                       "'; leave it out, or set it before the run");
      }
      const Side side = input->is_weight() ? Side::kHost : program.SideOf(*input);
      ASSIGN_OR_RETURN(datum, CheckInput(given->second, *input, side, device));
      if (datum.is_tensor() && !input->is_weight()) {
        checked.shapes[input->name] = datum.tensor.dims();
      }
    } else if (input->type.kind == TypeKind::kOptional) {
      datum.kind = TypeKind::kOptional;
    } else if (!input->is_weight() && !is_held) {
      return Invalid("input '", Printable(input->name), "' is missing; the model expects ",
                     Printable(input->type.ToString()));
    }
  }
  return checked;
}

}  // namespace onnxopt

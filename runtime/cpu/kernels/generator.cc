// Operators that make a tensor from attributes and scalars.
#include <algorithm>
#include <cstring>
#include <random>
#include <string>
#include <vector>

#include "runtime/cpu/convert.h"
#include "runtime/cpu/registry.h"
#include "runtime/cpu/strided.h"
#include "runtime/cpu/vector_math.h"

namespace onnxopt::cpu {
namespace {

struct Literal : KernelState {
  explicit Literal(Tensor value) : tensor(std::move(value)) {}
  Tensor tensor;
};

template <typename T>
std::optional<Tensor> ReadScalarOrList(const Attribute& attribute) {
  if (const auto* one = std::get_if<T>(&attribute.data)) {
    return Tensor::Of<T>(kDTypeOf<T>, {}, {*one});
  }
  const auto* list = std::get_if<std::vector<T>>(&attribute.data);
  if (list == nullptr) return std::nullopt;
  return Tensor::Of<T>(kDTypeOf<T>, {std::ssize(*list)}, *list);
}

absl::StatusOr<Tensor> ReadLiteral(const Attribute& attribute) {
  if (const auto* tensor = std::get_if<Tensor>(&attribute.data)) {
    if (!tensor->has_data()) return Invalid("the file that holds its value is absent");
    const bool aligned = reinterpret_cast<uintptr_t>(tensor->data()) % 8 == 0;
    return aligned ? *tensor : tensor->Clone();
  }
  if (const auto* sparse = std::get_if<SparseTensor>(&attribute.data)) return sparse->ToDense();
  if (std::optional<Tensor> tensor = ReadScalarOrList<int64_t>(attribute)) return *tensor;
  if (std::optional<Tensor> tensor = ReadScalarOrList<float>(attribute)) return *tensor;
  if (std::optional<Tensor> tensor = ReadScalarOrList<std::string>(attribute)) return *tensor;
  return Invalid("its attribute '", attribute.name, "' holds no value");
}

Prepared PrepareConstant(const Node& node, const Shapes& /*shapes*/) {
  if (node.attributes().size() != 1) return Invalid("a Constant needs exactly one attribute");
  ASSIGN_OR_RETURN(Tensor tensor, ReadLiteral(node.attributes()[0]));
  return std::make_unique<Literal>(std::move(tensor));
}

absl::Status RunConstant(Call& call) {
  return call.context().SetOutput(0, call.prepared<Literal>()->tensor);
}

absl::Status RunConstantOfShape(Call& call) {
  Tensor& result = call.WriteCells();
  const Tensor* value = call.node().Get<Tensor>("value");
  if (value == nullptr) {
    Fill(result, nullptr);
    return absl::OkStatus();
  }
  if (value->size() != 1 || !value->has_data() || !IsNumeric(value->dtype())) {
    return Invalid("its value must be one number");
  }
  alignas(8) std::array<std::byte, 8> cell;
  Convert(value->data(), value->dtype(), cell.data(), result.dtype(), 1);
  Fill(result, cell.data());
  return absl::OkStatus();
}

absl::Status RunRange(Call& call) {
  WithNumber(call.output().dtype(), [&]<typename T>(T) {
    const T start = call.Scalar<T>(0, 0);
    const T step = call.Scalar<T>(2, 1);
    T* result = call.Write<T>();
    const int64_t count = call.output().size();
    for (int64_t i = 0; i < count; ++i) result[i] = Plus(start, Times(static_cast<T>(i), step));
  });
  return absl::OkStatus();
}

absl::Status RunEyeLike(Call& call) {
  if (call.output().rank() != 2) return Invalid("its input must be a matrix");
  const int64_t rows = call.output().dims()[0];
  const int64_t columns = call.output().dims()[1];
  const int64_t diagonal = std::clamp(call.node().GetInt("k", 0), -rows, columns);
  float* result = call.Write<float>();
  std::fill_n(result, rows * columns, 0.0f);
  for (int64_t row = std::max<int64_t>(-diagonal, 0); row < std::min(rows, columns - diagonal);
       ++row) {
    result[row * columns + row + diagonal] = 1;
  }
  return absl::OkStatus();
}

// In training mode a seed gives NumPy's mask: 53 bits of the Mersenne Twister for each element.
absl::Status RunDropout(Call& call) {
  const double ratio = call.Scalar<int64_t>(2, 0) != 0 ? call.Scalar<double>(1, 0.5) : 0;
  if (!(ratio >= 0 && ratio < 1)) return Invalid("its ratio ", ratio, " is not in [0, 1)");
  const int64_t size = call.input(0).size();
  auto* mask = reinterpret_cast<uint8_t*>(call.Write<bool>(1));
  if (ratio == 0) {
    if (mask != nullptr) std::fill_n(mask, size, 1);
    if (call.has_output(0)) CopyAll(call.ReadCells(0), call.WriteCells());
    return absl::OkStatus();
  }
  const int64_t* seed = call.node().Get<int64_t>("seed");
  std::mt19937 bits(seed != nullptr ? static_cast<uint32_t>(*seed) : std::random_device()());
  const double* x = call.Read<double>(0);
  double* y = call.Write<double>();
  for (int64_t i = 0; i < size; ++i) {
    const uint64_t high = bits() >> 5;
    const bool keep = static_cast<double>(high << 26 | bits() >> 6) * 0x1p-53 >= ratio;
    if (mask != nullptr) mask[i] = keep;
    if (y != nullptr) y[i] = keep ? x[i] / (1 - ratio) : 0;
  }
  return absl::OkStatus();
}

constexpr Operator kGeneratorOperators[] = {
    {"Constant", RunConstant, kOwnOutputs, 0, PrepareConstant},
    {"ConstantOfShape", RunConstantOfShape, kIntegers},
    {"Dropout", RunDropout, kFloats},
    {"EyeLike", RunEyeLike, kNumbers | kBooleans},
    {"Range", RunRange, kNumbers, 3},
};

}  // namespace

Operators GeneratorOperators() { return kGeneratorOperators; }

}  // namespace onnxopt::cpu

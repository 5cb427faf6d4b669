#include "runtime/session/compare.h"

#include <cmath>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "ir/support/text.h"
#include "onnxopt/elements.h"

namespace onnxopt {
namespace {

// A complex tensor as its real and imaginary parts.
Tensor AsReals(Tensor tensor) {
  if (tensor.dtype() != DType::kComplex64 && tensor.dtype() != DType::kComplex128) return tensor;
  const DType part = tensor.dtype() == DType::kComplex64 ? DType::kFloat32 : DType::kFloat64;
  return Tensor(part, {tensor.size() * 2}, tensor.mutable_data());
}

std::string Element(const Tensor& tensor, int64_t index) {
  if (tensor.dtype() == DType::kString) return Printable(tensor.data<std::string>()[index]);
  return IsFloat(tensor.dtype()) ? absl::StrCat(LoadDouble(tensor.dtype(), tensor.data(), index))
                                 : absl::StrCat(LoadInt64(tensor.dtype(), tensor.data(), index));
}

// Zero where the elements agree.
double Error(const Tensor& actual, const Tensor& expected, int64_t index,
             const Tolerance& tolerance) {
  const DType dtype = actual.dtype();
  if (dtype == DType::kString) {
    return actual.data<std::string>()[index] == expected.data<std::string>()[index] ? 0 : 1;
  }
  if (!IsFloat(dtype)) {
    return LoadInt64(dtype, actual.data(), index) == LoadInt64(dtype, expected.data(), index) ? 0
                                                                                              : 1;
  }
  const double a = LoadDouble(dtype, actual.data(), index);
  const double b = LoadDouble(dtype, expected.data(), index);
  if (a == b || (std::isnan(a) && std::isnan(b))) return 0;
  if (!std::isfinite(a) || !std::isfinite(b)) return INFINITY;
  const double error = std::abs(a - b);
  return error <= tolerance.absolute + tolerance.relative * std::abs(b) ? 0 : error;
}

std::optional<std::string> TensorDifference(const Tensor& given, const Tensor& wanted,
                                            const Tolerance& tolerance) {
  if (given.dtype() != wanted.dtype() || given.dims() != wanted.dims()) {
    return absl::StrCat("it is ", FormatTensorType(given.dtype(), given.dims()), ", not ",
                        FormatTensorType(wanted.dtype(), wanted.dims()));
  }
  const Tensor actual = AsReals(given);
  const Tensor expected = AsReals(wanted);
  int64_t count = 0;
  int64_t worst = 0;
  double largest = 0;
  for (int64_t index = 0; index < actual.size(); ++index) {
    const double error = Error(actual, expected, index, tolerance);
    count += error > 0 ? 1 : 0;
    if (error <= largest) continue;
    largest = error;
    worst = index;
  }
  if (count == 0) return std::nullopt;
  return absl::StrCat(count, " of ", actual.size(), " elements differ; element ", worst, " is ",
                      Element(actual, worst), ", not ", Element(expected, worst));
}

}  // namespace

std::optional<std::string> Difference(const Datum& actual, const Datum& expected,
                                      const Tolerance& tolerance) {
  if (actual.kind != expected.kind) return "it is another kind of value";
  if (actual.items.size() != expected.items.size()) {
    return absl::StrCat("it has ", actual.items.size(), " items, not ", expected.items.size());
  }
  for (size_t index = 0; index < actual.items.size(); ++index) {
    if (const auto inner = Difference(actual.items[index], expected.items[index], tolerance)) {
      return absl::StrCat("item ", index, ": ", *inner);
    }
  }
  return TensorDifference(actual.tensor, expected.tensor, tolerance);
}

}  // namespace onnxopt

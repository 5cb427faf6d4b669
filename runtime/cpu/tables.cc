#include "runtime/cpu/tables.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>

namespace onnxopt::cpu {
namespace {

template <typename T>
Tensor FromAttribute(const Node& node, std::string_view name) {
  if (const T* one = node.Get<T>(name)) return Tensor::Of<T>(kDTypeOf<T>, {1}, {*one});
  const auto* list = node.Get<std::vector<T>>(name);
  return list != nullptr ? Tensor::Of<T>(kDTypeOf<T>, {std::ssize(*list)}, *list) : Tensor();
}

// Winitzki's approximation of the inverse error function, with which these models are run
// elsewhere.
double Probit(double p) {
  constexpr double kA = 0.147;
  const double x = 2 * p - 1;
  const double log = std::log((1 - x) * (1 + x));
  const double middle = 2 / (std::numbers::pi * kA) + log / 2;
  return std::copysign(std::sqrt(2 * (std::sqrt(middle * middle - log / kA) - middle)), x);
}

}  // namespace

Tensor ReadTable(const Node& node, std::initializer_list<std::string_view> names) {
  for (const std::string_view name : names) {
    const Tensor* whole = node.Get<Tensor>(name);
    for (const Tensor& table :
         {whole != nullptr ? *whole : Tensor(), FromAttribute<float>(node, name),
          FromAttribute<int64_t>(node, name), FromAttribute<std::string>(node, name)}) {
      if (table.size() > 0 && table.has_data()) return table;
    }
  }
  return {};
}

std::vector<double> ReadNumbers(const Node& node, std::initializer_list<std::string_view> names) {
  return ReadDoubles(ReadTable(node, names)).value_or(std::vector<double>());
}

absl::Status CopyElement(const Tensor& from, int64_t source, Tensor& to, int64_t target) {
  if (from.dtype() == DType::kString && to.dtype() == DType::kString) {
    to.mutable_data<std::string>()[target] = from.data<std::string>()[source];
  } else if (!IsNumeric(from.dtype()) || !IsNumeric(to.dtype())) {
    return Invalid("a table of ", DTypeName(from.dtype()), " cannot give ", DTypeName(to.dtype()));
  } else if (IsFloat(from.dtype())) {
    StoreDouble(to.dtype(), to.mutable_data(), target,
                LoadDouble(from.dtype(), from.data(), source));
  } else {
    StoreInt64(to.dtype(), to.mutable_data(), target, LoadInt64(from.dtype(), from.data(), source));
  }
  return absl::OkStatus();
}

absl::Status CheckMap(const Datum& datum) {
  const auto is_single = [](const Datum& value) {
    const DType dtype = value.tensor.dtype();
    return value.tensor.size() == 1 && (IsNumeric(dtype) || dtype == DType::kString);
  };
  if (datum.kind == TypeKind::kMap && datum.tensor.size() == std::ssize(datum.items) &&
      std::ranges::all_of(datum.items, is_single)) {
    return absl::OkStatus();
  }
  return Invalid("input 0 must be a map that has one number or string for each key");
}

KeyIndex::KeyIndex(const Tensor& keys, bool first_counts) : dtype_(keys.dtype()) {
  for (int64_t i = 0; i < keys.size(); ++i) {
    const auto [entry, added] = positions_.try_emplace(KeyOf(keys, i), i);
    if (!first_counts) entry->second = i;
  }
}

std::string KeyIndex::KeyOf(const Tensor& tensor, int64_t index) const {
  if (tensor.dtype() == DType::kString) return tensor.data<std::string>()[index];
  int64_t bits = LoadInt64(tensor.dtype(), tensor.data(), index);
  if (IsFloat(dtype_)) {
    const double value = LoadDouble(tensor.dtype(), tensor.data(), index);
    bits = std::isnan(value) ? -1 : std::bit_cast<int64_t>(value + 0.0);  // Adding drops -0.
  }
  return {reinterpret_cast<const char*>(&bits), sizeof bits};
}

std::optional<int64_t> KeyIndex::Find(const Tensor& tensor, int64_t index) const {
  const auto found = positions_.find(KeyOf(tensor, index));
  return found != positions_.end() ? std::optional(found->second) : std::nullopt;
}

absl::Status KeyIndex::Check(const Tensor& tensor) const {
  if (positions_.empty() || (tensor.dtype() == DType::kString) == (dtype_ == DType::kString)) {
    return absl::OkStatus();
  }
  return Invalid("its keys are ", DTypeName(dtype_), ", but its input is ",
                 DTypeName(tensor.dtype()));
}

absl::StatusOr<PostTransform> ReadPostTransform(const Node& node) {
  constexpr std::string_view kNames[] = {"NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"};
  const std::string_view name = node.GetString("post_transform", "NONE");
  const int64_t number = node.GetInt("post_transform", std::ranges::find(kNames, name) - kNames);
  if (number < 0 || number >= std::ssize(kNames))
    return Unsupported("its post_transform is unknown");
  return static_cast<PostTransform>(number);
}

void PostProcess(PostTransform transform, absl::Span<double> scores) {
  if (transform == PostTransform::kNone || scores.empty()) return;
  if (transform == PostTransform::kLogistic || transform == PostTransform::kProbit) {
    for (double& score : scores) {
      score = transform == PostTransform::kProbit ? Probit(score) : 1 / (1 + std::exp(-score));
    }
    return;
  }
  const double most = std::ranges::max(scores);
  double sum = 0;
  for (double& score : scores) {
    const bool stays_zero = transform == PostTransform::kSoftmaxZero && std::fabs(score) <= 1e-7;
    sum += score = stays_zero ? 0 : std::exp(score - most);
  }
  for (double& score : scores) score /= sum;
}

}  // namespace onnxopt::cpu

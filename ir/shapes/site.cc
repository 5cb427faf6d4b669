#include <algorithm>

#include "onnxopt/operands.h"
#include "onnxopt/status.h"

namespace onnxopt {

DType Site::TypeAttribute(std::string_view name, DType fallback) const {
  const int64_t number = node().GetInt(name, 0);
  if (number == 0) return fallback;
  return number > 0 && number <= static_cast<int>(DType::kInt2) ? static_cast<DType>(number)
                                                                : DType::kUndefined;
}

absl::Status Site::CheckRank(int slot, int least, int most) const {
  const Shape* given = shape(slot);
  if (given == nullptr || (std::ssize(*given) >= least && std::ssize(*given) <= most)) {
    return absl::OkStatus();
  }
  const bool low = std::ssize(*given) < least;
  return Invalid("input ", slot, " is ", (*this)[slot].ToString(), ", but must have rank ",
                 low ? least : most, least == most ? "" : (low ? " or more" : " or less"));
}

absl::Status Site::CheckShape(int slot, absl::Span<const Dim> expected) const {
  const Shape* given = shape(slot);
  if (given == nullptr ||
      std::equal(given->begin(), given->end(), expected.begin(), expected.end(),
                 [](const Dim& a, const Dim& b) { return !Differ(a, b) && !b.overflowed(); })) {
    return absl::OkStatus();
  }
  return Invalid("input ", slot, " is ", (*this)[slot].ToString(), ", but must have shape ",
                 FormatShape(expected));
}

absl::Status Site::CheckBroadcastsTo(int slot, absl::Span<const Dim> target) const {
  const Shape* given = shape(slot);
  if (given == nullptr ||
      (given->size() <= target.size() &&
       std::equal(given->rbegin(), given->rend(), target.rbegin(),
                  [](const Dim& a, const Dim& b) { return !Differ(a, b) || !Differ(a, 1); }))) {
    return absl::OkStatus();
  }
  return Invalid("input ", slot, ", ", (*this)[slot].ToString(), ", does not broadcast to ",
                 FormatShape(target));
}

absl::Status Site::Set(int slot, DType dtype, std::optional<Shape> shape) {
  if (Fact* fact = output(slot)) {
    fact->kind = TypeKind::kTensor;
    fact->dtype = dtype;
    fact->shape = std::move(shape);
  }
  return absl::OkStatus();
}

}  // namespace onnxopt

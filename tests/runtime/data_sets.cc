#include "tests/runtime/data_sets.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "ir/elements.h"
#include "ir/status.h"
#include "onnxopt/io.h"
#include "tests/support/support.h"

namespace onnxopt {
namespace {

bool SameElement(const Tensor& actual, const Tensor& expected, int64_t i, Tolerance tolerance) {
  const DType dtype = expected.dtype();
  if (dtype == DType::kString) return actual.data<std::string>()[i] == expected.data<std::string>()[i];
  if (!IsNumeric(dtype)) return std::memcmp(actual.data(), expected.data(), actual.byte_size()) == 0;
  if (!IsFloat(dtype)) return LoadInt64(dtype, actual.data(), i) == LoadInt64(dtype, expected.data(), i);
  const double a = LoadDouble(dtype, actual.data(), i);
  const double e = LoadDouble(dtype, expected.data(), i);
  if (!std::isfinite(e)) return a == e || (std::isnan(a) && std::isnan(e));
  // ONNX's own runner allows bfloat16 two units in the last place.
  const double relative = std::max(tolerance.relative, dtype == DType::kBFloat16 ? 0x1p-6 : 0);
  return std::abs(a - e) <= tolerance.absolute + relative * std::abs(e);
}

std::string Element(const Tensor& tensor, int64_t i) {
  if (tensor.dtype() == DType::kString) return tensor.data<std::string>()[i];
  return IsNumeric(tensor.dtype()) ? absl::StrCat(LoadDouble(tensor.dtype(), tensor.data(), i)) : "?";
}

absl::Status Compare(absl::Span<const Datum> actual, absl::Span<const Datum> expected,
                     Tolerance tolerance);

absl::Status Compare(const Datum& actual, const Datum& expected, Tolerance tolerance) {
  if (actual.kind != expected.kind) return Internal("it is another kind of value");
  const Tensor& a = actual.tensor;
  const Tensor& e = expected.tensor;
  if (a.dtype() != e.dtype() || a.dims() != e.dims()) {
    return Internal(FormatTensorType(a.dtype(), a.dims()), " instead of ",
                    FormatTensorType(e.dtype(), e.dims()));
  }
  for (int64_t i = 0; i < e.size(); ++i) {
    if (SameElement(a, e, i, tolerance)) continue;
    return Internal("element ", i, " is ", Element(a, i), " instead of ", Element(e, i));
  }
  return Compare(actual.items, expected.items, tolerance);
}

absl::Status Compare(absl::Span<const Datum> actual, absl::Span<const Datum> expected,
                     Tolerance tolerance) {
  if (actual.size() != expected.size()) {
    return Internal(actual.size(), " values instead of ", expected.size());
  }
  for (size_t i = 0; i < actual.size(); ++i) {
    RETURN_IF_ERROR(Within(absl::StrCat("value ", i), Compare(actual[i], expected[i], tolerance)));
  }
  return absl::OkStatus();
}

}  // namespace

std::vector<std::filesystem::path> FoldersIn(const std::filesystem::path& folder) {
  std::vector<std::filesystem::path> folders;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    if (entry.is_directory()) folders.push_back(entry.path());
  }
  std::ranges::sort(folders);
  return folders;
}

std::vector<DataSet> LoadDataSets(const std::filesystem::path& folder, const Model& model) {
  std::vector<DataSet> sets;
  for (const std::filesystem::path& path : FoldersIn(folder)) {
    const auto load = [&](std::string_view side, size_t index, const Value& value) {
      const TypeKind kind = value.type.kind;
      return Must(LoadDatum(path / absl::StrCat(side, "_", index, ".pb"),
                            kind == TypeKind::kUnknown ? TypeKind::kTensor : kind));
    };
    DataSet data{.name = path.filename()};
    for (const Value* input : model.graph().inputs()) {
      if (input->is_weight()) continue;
      data.inputs.emplace(input->name, load("input", data.inputs.size(), *input));
    }
    for (const Value* output : model.graph().outputs()) {
      data.outputs.push_back(load("output", data.outputs.size(), *output));
    }
    sets.push_back(std::move(data));
  }
  return sets;
}

absl::Status RunAndCompare(Session& session, const DataSet& data, Tolerance tolerance) {
  const absl::StatusOr<std::vector<Datum>> results = session.Run(data.inputs);
  return Within(data.name,
                results.ok() ? Compare(*results, data.outputs, tolerance) : results.status());
}

}  // namespace onnxopt

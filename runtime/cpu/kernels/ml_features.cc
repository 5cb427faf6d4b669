// The operators of ai.onnx.ml that prepare features and results, and its linear models.
#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

#include "runtime/cpu/gemm.h"
#include "runtime/cpu/registry.h"
#include "runtime/cpu/tables.h"

namespace onnxopt::cpu {
namespace {

int64_t Features(const Tensor& tensor) { return tensor.rank() > 0 ? tensor.dims().back() : 1; }

// One number for all features, or one for each.
absl::StatusOr<std::vector<double>> PerFeature(const Call& call, std::string_view name,
                                               double fallback) {
  std::vector<double> numbers = ReadNumbers(call.node(), {name});
  const int64_t features = Features(call.input(0));
  if (numbers.size() <= 1) numbers.resize(features, numbers.empty() ? fallback : numbers[0]);
  if (std::ssize(numbers) == features) return numbers;
  return Invalid(name, " has ", numbers.size(), " entries for ", features, " features");
}

absl::Status RunScaler(Call& call) {
  ASSIGN_OR_RETURN(const std::vector<double> offsets, PerFeature(call, "offset", 0));
  ASSIGN_OR_RETURN(const std::vector<double> scales, PerFeature(call, "scale", 1));
  float* y = call.Write<float>();
  WithFloat(call.input(0).dtype(), [&]<typename T>(T) {
    const T* x = call.Read<T>(0);
    for (int64_t i = 0; i < call.output().size(); ++i) {
      y[i] = static_cast<float>((x[i] - static_cast<T>(offsets[i % offsets.size()])) *
                                static_cast<T>(scales[i % scales.size()]));
    }
  });
  return absl::OkStatus();
}

absl::Status RunBinarizer(Call& call) {
  const double threshold = call.node().GetFloat("threshold", 0);
  const double* x = call.Read<double>(0);
  std::transform(x, x + call.output().size(), call.Write<double>(),
                 [&](double value) { return value > threshold ? 1 : 0; });
  return absl::OkStatus();
}

absl::Status RunImputer(Call& call) {
  const Node& node = call.node();
  const bool floats = IsFloat(call.input(0).dtype());
  const Tensor fills = ReadTable(node, {floats ? "imputed_value_floats" : "imputed_value_int64s"});
  if (fills.size() != 1 && fills.size() != Features(call.input(0))) {
    return Invalid("it has ", fills.size(), " values for ", Features(call.input(0)), " features");
  }
  const KeyIndex missing(
      floats ? Tensor::Of<float>(DType::kFloat32, {1}, {node.GetFloat("replaced_value_float", 0)})
             : Tensor::Of<int64_t>(DType::kInt64, {1}, {node.GetInt("replaced_value_int64", 0)}));
  for (int64_t i = 0; i < call.output().size(); ++i) {
    RETURN_IF_ERROR(missing.Find(call.input(0), i)
                        ? CopyElement(fills, i % fills.size(), call.output(), i)
                        : CopyElement(call.input(0), i, call.output(), i));
  }
  return absl::OkStatus();
}

Prepared PrepareNormalizer(const Node& node, const Shapes& /*shapes*/) {
  RETURN_IF_ERROR(CheckChoice(node, "norm", {"MAX", "L1", "L2"}));
  return nullptr;
}

absl::Status RunNormalizer(Call& call) {
  const std::string_view norm = call.node().GetString("norm", "MAX");
  const int64_t features = Features(call.input(0));
  const double* x = call.Read<double>(0);
  double* y = call.Write<double>();
  for (int64_t row = 0; row < call.output().size() / features; ++row, x += features) {
    double size = norm == "MAX" ? *std::max_element(x, x + features) : 0;
    for (int64_t i = 0; norm != "MAX" && i < features; ++i) {
      size += norm == "L1" ? std::fabs(x[i]) : x[i] * x[i];
    }
    if (norm == "L2") size = std::sqrt(size);
    for (int64_t i = 0; i < features; ++i) *y++ = size != 0 ? x[i] / size : x[i];
  }
  return absl::OkStatus();
}

absl::Status RunArrayFeatureExtractor(Call& call) {
  const int64_t features = Features(call.input(0));
  const int64_t count = call.input(1).size();
  const int64_t* columns = call.Read<int64_t>(1);
  for (int64_t i = 0; i < call.output().size(); ++i) {
    const int64_t column = columns[i % count];
    if (column < 0 || column >= features) {
      return Invalid("index ", column, " is outside ", features, " features");
    }
    RETURN_IF_ERROR(CopyElement(call.input(0), i / count * features + column, call.output(), i));
  }
  return absl::OkStatus();
}

absl::Status RunFeatureVectorizer(Call& call) {
  const absl::Span<const int64_t> widths = call.node().GetInts("inputdimensions");
  if (std::ssize(widths) != call.node().num_inputs() || std::ranges::min(widths) < 0) {
    return Invalid("inputdimensions must have one size for each input");
  }
  const Dims& dims = call.output().dims();
  float* y = call.Write<float>();
  std::fill_n(y, call.output().size(), 0);
  for (int slot = 0; slot < std::ssize(widths); y += widths[slot++]) {
    const int64_t given = call.input(slot).size() / dims[0];
    const float* x = call.Read<float>(slot);
    for (int64_t row = 0; row < dims[0]; ++row) {
      std::copy_n(x + row * given, std::min(given, widths[slot]), y + row * dims[1]);
    }
  }
  return absl::OkStatus();
}

struct Mapping {
  KeyIndex keys;
  Tensor values;
};

// Only the older encoders map in both directions.
struct Encoder final : KernelState {
  Mapping from_strings;
  Mapping from_numbers;
};

Prepared PrepareEncoder(const Node& node, const Shapes& /*shapes*/) {
  const Tensor keys = ReadTable(node, {"keys_strings", "keys_int64s", "keys_floats", "keys_tensor",
                                       "cats_strings", "classes_strings", "cats_int64s"});
  Tensor values = ReadTable(
      node, {"values_strings", "values_int64s", "values_floats", "values_tensor", "cats_int64s"});
  if (node.FindAttribute("classes_strings") != nullptr || node.op == "OneHotEncoder") {
    std::vector<int64_t> positions(keys.size());
    for (int64_t i = 0; i < keys.size(); ++i) positions[i] = i;
    values = Tensor::Of(DType::kInt64, {keys.size()}, std::move(positions));
  }
  if (keys.size() != values.size()) {
    return Invalid("it has ", keys.size(), " keys and ", values.size(), " values");
  }
  auto encoder = std::make_unique<Encoder>();
  // ONNX has the last of equal keys count from opset 4 on. Before that, ONNX Runtime decides.
  const bool first_counts = node.op == "LabelEncoder" && node.opset() >= 2 && node.opset() < 4;
  encoder->from_strings = encoder->from_numbers = {KeyIndex(keys, first_counts), values};
  if (node.op == "CategoryMapper" || node.FindAttribute("classes_strings") != nullptr) {
    encoder->from_numbers = {KeyIndex(values), keys};
  }
  return encoder;
}

const Mapping& MappingOf(const Call& call) {
  const Encoder& encoder = *call.prepared<Encoder>();
  return call.input(0).dtype() == DType::kString ? encoder.from_strings : encoder.from_numbers;
}

Tensor DefaultLabel(const Node& node, DType dtype) {
  if (Tensor given = ReadTable(node, {"default_tensor"}); given.size() > 0) return given;
  if (dtype == DType::kString) {
    return Tensor::Of<std::string>(dtype, {},
                                   {std::string(node.GetString("default_string", "_Unused"))});
  }
  return IsFloat(dtype)
             ? Tensor::Of<float>(DType::kFloat32, {}, {node.GetFloat("default_float", -0.0F)})
             : Tensor::Of<int64_t>(DType::kInt64, {}, {node.GetInt("default_int64", -1)});
}

absl::Status RunLabelEncoder(Call& call) {
  const Mapping& mapping = MappingOf(call);
  RETURN_IF_ERROR(mapping.keys.Check(call.input(0)));
  const Tensor fallback = DefaultLabel(call.node(), call.output().dtype());
  for (int64_t i = 0; i < call.output().size(); ++i) {
    const std::optional<int64_t> found = mapping.keys.Find(call.input(0), i);
    RETURN_IF_ERROR(
        CopyElement(found ? mapping.values : fallback, found.value_or(0), call.output(), i));
  }
  return absl::OkStatus();
}

absl::Status RunOneHotEncoder(Call& call) {
  const Mapping& mapping = MappingOf(call);
  RETURN_IF_ERROR(mapping.keys.Check(call.input(0)));
  float* y = call.Write<float>();
  std::fill_n(y, call.output().size(), 0);
  for (int64_t i = 0; i < call.input(0).size(); ++i) {
    if (const std::optional<int64_t> found = mapping.keys.Find(call.input(0), i)) {
      y[i * Features(call.output()) + *found] = 1;
    } else if (call.node().GetInt("zeros", 1) == 0) {
      return Invalid("element ", i, " is of no known category");
    }
  }
  return absl::OkStatus();
}

absl::Status RunDictVectorizer(Call& call) {
  const Datum& map = call.context().datum(0);
  RETURN_IF_ERROR(CheckMap(map));
  const Tensor vocabulary = ReadTable(call.node(), {"string_vocabulary", "int64_vocabulary"});
  const KeyIndex keys(map.tensor);
  RETURN_IF_ERROR(keys.Check(vocabulary));
  Tensor& y = call.output();
  const Tensor zero = y.dtype() == DType::kString ? Tensor::Of<std::string>(y.dtype(), {}, {""})
                                                  : Tensor::Of<int64_t>(DType::kInt64, {}, {0});
  for (int64_t i = 0; i < vocabulary.size(); ++i) {
    const std::optional<int64_t> found = keys.Find(vocabulary, i);
    RETURN_IF_ERROR(CopyElement(found ? map.items[*found].tensor : zero, 0, y, i));
  }
  return absl::OkStatus();
}

absl::Status RunZipMap(Call& call) {
  const Tensor labels = ReadTable(call.node(), {"classlabels_strings", "classlabels_int64s"});
  if (labels.size() == 0 || labels.size() != Features(call.input(0))) {
    return Invalid("it has ", labels.size(), " labels for ", Features(call.input(0)), " scores");
  }
  const float* x = call.Read<float>(0);
  std::vector<Datum> maps(call.input(0).size() / labels.size());
  for (Datum& map : maps) {
    map.kind = TypeKind::kMap;
    map.tensor = labels;
    for (int64_t i = 0; i < labels.size(); ++i) {
      map.items.emplace_back(Tensor::Of<float>(DType::kFloat32, {}, {*x++}));
    }
  }
  return call.context().SetOutput(0, Datum(TypeKind::kSequence, std::move(maps)));
}

struct LinearModel final : KernelState {
  std::vector<double> coefficients;
  std::vector<double> intercepts;
  Tensor labels;
  PostTransform transform = PostTransform::kNone;
};

Prepared PrepareLinear(const Node& node, const Shapes& /*shapes*/) {
  auto model = std::make_unique<LinearModel>();
  model->coefficients = ReadNumbers(node, {"coefficients"});
  model->intercepts = ReadNumbers(node, {"intercepts"});
  model->labels = ReadTable(node, {"classlabels_strings", "classlabels_ints"});
  ASSIGN_OR_RETURN(model->transform, ReadPostTransform(node));
  return model;
}

// `width` scores for each of `rows`.
absl::StatusOr<double*> LinearScores(Call& call, int64_t rows, int64_t width) {
  const LinearModel& model = *call.prepared<LinearModel>();
  const int64_t features = Features(call.input(0));
  if (width < 1 || ElementCount({width, features}) != std::ssize(model.coefficients) ||
      (!model.intercepts.empty() && std::ssize(model.intercepts) != width)) {
    return Invalid("its coefficients and intercepts do not map ", features, " features to ", width,
                   " scores");
  }
  double* scores = call.Scratch<double>({rows, width});
  Gemm({.m = rows, .n = width, .k = features, .transpose_b = true}, call.Read<double>(0),
       model.coefficients.data(), scores);
  for (int64_t i = 0; !model.intercepts.empty() && i < rows * width; ++i) {
    scores[i] += model.intercepts[i % width];
  }
  return scores;
}

absl::Status RunLinearRegressor(Call& call) {
  const Dims& dims = call.output().dims();
  ASSIGN_OR_RETURN(double* scores, LinearScores(call, dims[0], dims[1]));
  for (int64_t row = 0; row < dims[0]; ++row) {
    PostProcess(call.prepared<LinearModel>()->transform,
                absl::MakeSpan(scores + row * dims[1], dims[1]));
  }
  std::copy_n(scores, call.output().size(), call.Write<double>());
  return absl::OkStatus();
}

absl::Status RunLinearClassifier(Call& call) {
  const LinearModel& model = *call.prepared<LinearModel>();
  const int64_t rows = call.input(0).rank() == 2 ? call.input(0).dims()[0] : 1;
  const int64_t classes = model.labels.size();
  // Two classes may share one score, which speaks for the second.
  const bool shared = classes == 2 && model.intercepts.size() == 1;
  ASSIGN_OR_RETURN(const double* scores, LinearScores(call, rows, shared ? 1 : classes));
  double* y = call.Write<double>(1);
  std::vector<double> row;
  for (int64_t i = 0; i < rows; ++i) {
    int64_t best = 0;
    if (shared) {
      row = {1 - scores[i], scores[i]};
      best = scores[i] > 0 ? 1 : 0;
    } else {
      row.assign(scores + i * classes, scores + (i + 1) * classes);
      best = std::ranges::max_element(row) - row.begin();
      PostProcess(model.transform, absl::MakeSpan(row));
    }
    if (call.has_output(0)) RETURN_IF_ERROR(CopyElement(model.labels, best, call.output(), i));
    if (y != nullptr) std::ranges::copy(row, y + i * classes);
  }
  return absl::OkStatus();
}

constexpr Operator kMlFeatureOperators[] = {
    {"ai.onnx.ml::ArrayFeatureExtractor", RunArrayFeatureExtractor, kNumbers | kStrings, 2},
    {"ai.onnx.ml::Binarizer", RunBinarizer, kNumbers},
    {"ai.onnx.ml::CategoryMapper", RunLabelEncoder, kIntegers | kStrings, 1, PrepareEncoder},
    {"ai.onnx.ml::DictVectorizer", RunDictVectorizer, kContainers},
    {"ai.onnx.ml::FeatureVectorizer", RunFeatureVectorizer, kNumbers | kVariadic},
    {"ai.onnx.ml::Imputer", RunImputer, kNumbers},
    {"ai.onnx.ml::LabelEncoder", RunLabelEncoder, kNumbers | kStrings, 1, PrepareEncoder},
    {"ai.onnx.ml::LinearClassifier", RunLinearClassifier, kNumbers, 1, PrepareLinear},
    {"ai.onnx.ml::LinearRegressor", RunLinearRegressor, kNumbers, 1, PrepareLinear},
    {"ai.onnx.ml::Normalizer", RunNormalizer, kNumbers, 1, PrepareNormalizer},
    {"ai.onnx.ml::OneHotEncoder", RunOneHotEncoder, kNumbers | kStrings, 1, PrepareEncoder},
    {"ai.onnx.ml::Scaler", RunScaler, kNumbers},
    {"ai.onnx.ml::ZipMap", RunZipMap, kFloats | kOwnOutputs},
};

}  // namespace

Operators MlFeatureOperators() { return kMlFeatureOperators; }

}  // namespace onnxopt::cpu

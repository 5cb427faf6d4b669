// The domain ai.onnx.ml. A vector there is one row of features.
#include <algorithm>

#include "ir/ops/defs/family.h"

namespace onnxopt {
namespace {

template <typename T>
int64_t ListSize(const Site& site, std::string_view name) {
  const auto* list = site.node().Get<std::vector<T>>(name);
  return list != nullptr ? std::ssize(*list) : 0;
}

Dim Rows(const Site& site) {
  return site.shape(0) != nullptr && site.shape(0)->size() < 2 ? 1 : site.dim(0, 0);
}

absl::Status ToFloats(Site& site) { return site.Set(0, DType::kFloat32, site[0].shape); }

absl::Status ArrayFeatureExtractor(Site& site) {
  RETURN_IF_ERROR(site.CheckRank(0, 1, INT_MAX));
  if (site.shape(0) == nullptr) return site.Set(std::nullopt);
  Shape shape = *site.shape(0);
  if (shape.size() == 1) shape.insert(shape.begin(), 1);
  shape.back() = site.shape(1) != nullptr ? Product(*site.shape(1)) : Dim::Unknown();
  return site.Set(std::move(shape));
}

absl::Status LabelEncoder(Site& site) {
  const Node& node = site.node();
  DType dtype = site.dtype(0) == DType::kString ? DType::kInt64 : DType::kString;
  if (site.dtype(0) == DType::kUndefined) dtype = DType::kUndefined;
  if (node.FindAttribute("values_strings") != nullptr) dtype = DType::kString;
  if (node.FindAttribute("values_int64s") != nullptr) dtype = DType::kInt64;
  if (node.FindAttribute("values_floats") != nullptr) dtype = DType::kFloat32;
  if (const Tensor* values = node.Get<Tensor>("values_tensor")) dtype = values->dtype();
  return site.Set(0, dtype, site[0].shape);
}

absl::Status OneHotEncoder(Site& site) {
  std::optional<Shape> shape = site[0].shape;
  if (shape) {
    shape->emplace_back(ListSize<int64_t>(site, "cats_int64s") +
                        ListSize<std::string>(site, "cats_strings"));
  }
  return site.Set(0, DType::kFloat32, std::move(shape));
}

absl::Status FeatureVectorizer(Site& site) {
  Dim width = 0;
  for (const int64_t part : site.node().GetInts("inputdimensions")) width = width + part;
  return site.Set(0, DType::kFloat32, Shape{Rows(site), width});
}

absl::Status Classifier(Site& site) {
  RETURN_IF_ERROR(site.CheckRank(0, 1, 2));
  const int64_t names = ListSize<std::string>(site, "classlabels_strings");
  Dim classes = names > 0 ? names
                          : ListSize<int64_t>(site, "classlabels_ints") +
                                ListSize<int64_t>(site, "classlabels_int64s");
  // Without probabilities, a support vector machine scores each pair of classes.
  if (site.node().op == "SVMClassifier" && Below(2, classes) &&
      ListSize<float>(site, "prob_a") == 0 &&
      std::ranges::any_of(site.node().GetInts("vectors_per_class"),
                          [](int64_t count) { return count > 0; })) {
    classes = FloorDiv(classes * (classes - 1), 2);
  }
  RETURN_IF_ERROR(site.Set(1, DType::kFloat32, Shape{Rows(site), classes}));
  return site.Set(0, names > 0 ? DType::kString : DType::kInt64, Shape{Rows(site)});
}

absl::Status Regressor(Site& site) {
  RETURN_IF_ERROR(site.CheckRank(0, 1, 2));
  const Node& node = site.node();
  if (node.op == "SVMRegressor") return site.Set(0, DType::kFloat32, Shape{Rows(site), 1});
  return site.Set(0, node.op == "TreeEnsemble" ? site.dtype(0) : DType::kFloat32,
                  Shape{Rows(site), node.GetInt("n_targets", node.GetInt("targets", 1))});
}

absl::Status ZipMap(Site& site) {
  RETURN_IF_ERROR(site.CheckRank(0, 1, 2));
  if (Fact* fact = site.output(0)) {
    fact->kind = TypeKind::kSequence;
    fact->item_kind = TypeKind::kMap;
    fact->length = Rows(site);
  }
  return absl::OkStatus();
}

absl::Status CastMap(Site& site) {
  const Node& node = site.node();
  const std::string_view to = node.GetString("cast_to", "TO_FLOAT");
  const bool sparse = node.GetString("map_form", "DENSE") == "SPARSE";
  return site.Set(0,
                  to == "TO_STRING"  ? DType::kString
                  : to == "TO_INT64" ? DType::kInt64
                                     : DType::kFloat32,
                  Shape{1, sparse ? node.GetInt("max_map", 1) : Dim::Unknown()});
}

absl::Status DictVectorizer(Site& site) {
  // No fact holds the type of a map's values. A map is an input of the model, and so declares it.
  const Value* map = site.node().input(0);
  const bool declared = map != nullptr && map->type.element != nullptr;
  return site.Set(0, declared ? map->type.element->dtype : DType::kUndefined,
                  Shape{1, ListSize<int64_t>(site, "int64_vocabulary") +
                               ListSize<std::string>(site, "string_vocabulary")});
}

}  // namespace

void AddMlOps(OpRegistry& ops) {
  // clang-format off
  const auto add = [&](std::initializer_list<const char*> names, const OpDef& def) {
    for (const char* name : names) AddEach(ops, absl::StrCat("ai.onnx.ml:", name), def);
  };
  add({"ArrayFeatureExtractor"}, {.inputs = {2, 0, k1}, .infer = ArrayFeatureExtractor});
  add({"Binarizer", "Imputer"}, {.infer = SameAs(0)});
  add({"CastMap"}, {.infer = CastMap, .traits = kContainers});
  add({"CategoryMapper", "LabelEncoder"}, {.infer = LabelEncoder});
  add({"DictVectorizer"}, {.infer = DictVectorizer, .traits = kContainers});
  add({"FeatureVectorizer"}, {.inputs = {-1}, .infer = FeatureVectorizer});
  add({"LinearClassifier", "SVMClassifier", "TreeEnsembleClassifier"}, {.infer = Classifier});
  add({"LinearRegressor", "SVMRegressor", "TreeEnsemble", "TreeEnsembleRegressor"},
      {.infer = Regressor});
  add({"Normalizer", "Scaler"}, {.infer = ToFloats});
  add({"OneHotEncoder"}, {.infer = OneHotEncoder});
  add({"ZipMap"}, {.infer = ZipMap});
  // clang-format on
}

}  // namespace onnxopt

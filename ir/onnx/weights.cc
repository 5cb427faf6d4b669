#include "onnxopt/weights.h"

#include "ir/onnx/fields.h"
#include "ir/onnx/tensor_proto.h"
#include "onnxopt/status.h"

namespace onnxopt {
namespace {

template <typename T>
std::optional<Tensor> TensorFrom(const Attribute::Data& data, DType dtype) {
  if (const T* scalar = std::get_if<T>(&data)) return Tensor::Of<T>(dtype, {}, {*scalar});
  const auto* list = std::get_if<std::vector<T>>(&data);
  if (list == nullptr) return std::nullopt;
  return Tensor::Of<T>(dtype, {std::ssize(*list)}, *list);
}

absl::StatusOr<Value*> AddValueOf(const Node& node) {
  const std::string& name = node.output()->name;
  for (const Attribute& attribute : node.attributes()) {
    if (std::optional<Tensor> dense = DenseValue(attribute)) {
      return &node.graph().AddInitializer(name, *std::move(dense));
    }
    const auto* sparse = std::get_if<SparseTensor>(&attribute.data);
    if (sparse == nullptr) continue;
    if (ElementCount(sparse->dims).value_or(0) > kSmallTensorBytes / 8) {
      return &node.graph().AddInitializer(name, *sparse);
    }
    ASSIGN_OR_RETURN(Tensor dense, sparse->ToDense());
    return &node.graph().AddInitializer(name, std::move(dense));
  }
  return Invalid("it has no value");
}

}  // namespace

std::optional<Tensor> DenseValue(const Attribute& attribute) {
  if (const auto* tensor = std::get_if<Tensor>(&attribute.data)) return *tensor;
  if (auto tensor = TensorFrom<int64_t>(attribute.data, DType::kInt64)) return tensor;
  if (auto tensor = TensorFrom<float>(attribute.data, DType::kFloat32)) return tensor;
  return TensorFrom<std::string>(attribute.data, DType::kString);
}

absl::Status LiftConstant(Node& node) {
  if (Value* output = node.output()) {
    const absl::StatusOr<Value*> added = AddValueOf(node);
    if (!added.ok()) return Within(node.Describe(), added.status());
    Value& weight = **added;
    weight.type = output->type;
    weight.annotations = output->annotations;
    if (weight.sparse_initializer() != nullptr) {
      WireWriter mark;
      mark.Int(kept_field::kSparseConstant, 1);
      weight.annotations.other_fields += std::move(mark).Finish();
    }
    output->ReplaceAllUsesWith(weight);
  }
  node.graph().EraseNode(node);
  return absl::OkStatus();
}

bool IsSparseConstant(const Value& weight) {
  return weight.sparse_initializer() != nullptr &&
         FindField(weight.annotations.other_fields, VarintTag(kept_field::kSparseConstant)).tag !=
             0;
}

int64_t HeldBytes(const Tensor& tensor) {
  if (tensor.dtype() != DType::kString || !tensor.has_data()) return tensor.byte_size();
  int64_t bytes = 0;
  for (const std::string& text : absl::Span(tensor.data<std::string>(), tensor.size())) {
    bytes += static_cast<int64_t>(sizeof(text) + text.size());
  }
  return bytes;
}

}  // namespace onnxopt

#include "tools/ort_provider/values.h"

namespace onnxopt::ort {
namespace {

// The two number their element types as ONNX does, but for these, which ONNX Runtime got first.
DType DTypeOf(ONNXTensorElementDataType type) {
  constexpr int kFloat8E8M0 = 26;
  if (type == ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT2) return DType::kUint2;
  if (type == ONNX_TENSOR_ELEMENT_DATA_TYPE_INT2) return DType::kInt2;
  return static_cast<int>(type) == kFloat8E8M0 ? DType::kFloat8E8M0 : static_cast<DType>(type);
}

Type Container(TypeKind kind, const OrtTypeInfo* element);

Type Convert(Ort::ConstTypeInfo info) {
  if (info == nullptr) return {};
  switch (info.GetONNXType()) {
    case ONNX_TYPE_TENSOR:
      break;
    case ONNX_TYPE_SEQUENCE:
      return Container(TypeKind::kSequence, info.GetSequenceTypeInfo().GetSequenceElementType());
    case ONNX_TYPE_OPTIONAL:
      return Container(TypeKind::kOptional, info.GetOptionalTypeInfo().GetOptionalElementType());
    case ONNX_TYPE_MAP: {
      Type map = Container(TypeKind::kMap, info.GetMapTypeInfo().GetMapValueType());
      map.dtype = DTypeOf(info.GetMapTypeInfo().GetMapKeyType());
      return map;
    }
    default:
      return {};
  }
  const Ort::ConstTensorTypeAndShapeInfo tensor = info.GetTensorTypeAndShapeInfo();
  Type type = Type::TensorOf(DTypeOf(tensor.GetElementType()), tensor.GetShape());
  const std::vector<const char*> names = tensor.GetSymbolicDimensions();
  for (size_t axis = 0; axis < names.size(); ++axis) {
    if (names[axis] != nullptr && *names[axis] != '\0') (*type.shape)[axis].name = names[axis];
  }
  if (!tensor.HasShape()) type.shape.reset();
  return type;
}

Type Container(TypeKind kind, const OrtTypeInfo* element) {
  return {.kind = kind, .element = std::make_shared<Type>(Convert(Ort::ConstTypeInfo(element)))};
}

template <typename T>
Attribute::Data ReadOne(Ort::ConstOpAttr attribute) {
  T value{};
  Ort::ThrowOnError(attribute.GetValue(value));
  return value;
}

template <typename T>
Attribute::Data ReadList(Ort::ConstOpAttr attribute) {
  std::vector<T> values;
  Ort::ThrowOnError(attribute.GetValueArray(values));
  return values;
}

}  // namespace

Type TypeOf(Ort::ConstValueInfo info) {
  const OrtTypeInfo* type = nullptr;
  const Ort::Status status(Ort::GetApi().GetValueInfoTypeInfo(info, &type));
  return status.IsOK() ? Convert(Ort::ConstTypeInfo(type)) : Type();
}

Tensor ViewOf(const OrtValue* value) {
  ONNXTensorElementDataType type{};
  const int64_t* dims = nullptr;
  size_t rank = 0;
  Ort::ThrowOnError(
      Ort::GetApi().GetTensorElementTypeAndShapeDataReference(value, &type, &dims, &rank));
  const DType dtype = DTypeOf(type);
  const void* data = dtype != DType::kString ? Ort::ConstValue(value).GetTensorRawData() : nullptr;
  return Tensor(dtype, {dims, rank}, const_cast<void*>(data));
}

absl::StatusOr<Tensor> CopyOf(const OrtValue* value) {
  const Tensor view = ViewOf(value);
  if (view.dtype() != DType::kString) return view.Clone();
  std::vector<std::string> texts(view.size());
  for (size_t index = 0; index < texts.size(); ++index)
    texts[index] = Ort::ConstValue(value).GetStringTensorElement(index);
  return Tensor::Of(DType::kString, view.dims(), std::move(texts));
}

absl::StatusOr<Attribute::Data> ReadAttribute(Ort::ConstOpAttr attribute) {
  switch (attribute.GetType()) {
    case ORT_OP_ATTR_INT:
      return ReadOne<int64_t>(attribute);
    case ORT_OP_ATTR_FLOAT:
      return ReadOne<float>(attribute);
    case ORT_OP_ATTR_STRING:
      return ReadOne<std::string>(attribute);
    case ORT_OP_ATTR_INTS:
      return ReadList<int64_t>(attribute);
    case ORT_OP_ATTR_FLOATS:
      return ReadList<float>(attribute);
    case ORT_OP_ATTR_STRINGS:
      return ReadList<std::string>(attribute);
    case ORT_OP_ATTR_TENSOR: {
      Ort::Value tensor{nullptr};
      Ort::ThrowOnError(attribute.GetTensorAttributeAsOrtValue(tensor));
      return CopyOf(tensor);
    }
    default:
      return Unsupported("ONNX Runtime does not show a plug-in an attribute of its type");
  }
}

}  // namespace onnxopt::ort

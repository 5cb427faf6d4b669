// ONNX's TypeProto.
#include "ir/onnx/codec.h"
#include "onnxopt/status.h"

namespace onnxopt {
namespace {

constexpr uint32_t kDenotation = 6;
constexpr std::pair<TypeKind, uint32_t> kKindFields[] = {
    {TypeKind::kTensor, 1}, {TypeKind::kSequence, 4},     {TypeKind::kMap, 5},
    {TypeKind::kOpaque, 7}, {TypeKind::kSparseTensor, 8}, {TypeKind::kOptional, 9},
};
enum AxisField : uint8_t { kAxisSize = 1, kAxisName = 2, kAxisDenotation = 3 };

absl::StatusOr<std::vector<Axis>> DecodeShape(std::string_view message) {
  std::vector<Axis> shape;
  WireReader reader(message);
  for (WireField dim; reader.Next(dim);) {
    if (dim.tag != BytesTag(1)) continue;
    Axis& axis = shape.emplace_back();
    WireReader axis_reader(dim.bytes);
    for (WireField field; axis_reader.Next(field);) {
      if (field.tag == VarintTag(kAxisSize)) axis.size = field.value;
      if (field.tag == BytesTag(kAxisName)) axis.name = std::string(field.bytes);
      if (field.tag == BytesTag(kAxisDenotation)) axis.denotation = field.bytes;
    }
    RETURN_IF_ERROR(axis_reader.status());
  }
  RETURN_IF_ERROR(reader.status());
  return shape;
}

absl::StatusOr<Type> DecodeNested(std::string_view message, int depth) {
  if (depth > kMaxTypeDepth) return Invalid("a type is nested more than ", kMaxTypeDepth, " deep");
  Type type;
  std::string_view content;
  WireReader reader(message);
  for (WireField field; reader.Next(field);) {
    if (field.tag == BytesTag(kDenotation)) type.denotation = field.bytes;
    for (const auto& [kind, number] : kKindFields) {
      if (field.tag != BytesTag(number)) continue;
      type.kind = kind;
      content = field.bytes;
    }
  }
  RETURN_IF_ERROR(reader.status());

  const bool has_shape = type.kind == TypeKind::kTensor || type.kind == TypeKind::kSparseTensor;
  WireReader content_reader(content);
  for (WireField field; content_reader.Next(field);) {
    if (type.kind == TypeKind::kOpaque) {
      if (field.tag == BytesTag(1)) type.opaque_domain = field.bytes;
      if (field.tag == BytesTag(2)) type.opaque_name = field.bytes;
    } else if (field.tag == VarintTag(1) && (has_shape || type.kind == TypeKind::kMap)) {
      type.dtype = static_cast<DType>(field.value);
    } else if (has_shape) {
      if (field.tag != BytesTag(2)) continue;
      ASSIGN_OR_RETURN(type.shape, DecodeShape(field.bytes));
    } else if (field.tag == BytesTag(type.kind == TypeKind::kMap ? 2 : 1)) {
      ASSIGN_OR_RETURN(Type element, DecodeNested(field.bytes, depth + 1));
      type.element = std::make_shared<const Type>(std::move(element));
    }
  }
  RETURN_IF_ERROR(content_reader.status());
  return type;
}

void EncodeShape(const std::vector<Axis>& shape, WireWriter& out) {
  for (const Axis& axis : shape) {
    out.Begin(1);
    if (axis.size) {
      out.Int(kAxisSize, *axis.size);
    } else if (axis.name) {
      out.Bytes(kAxisName, *axis.name);
    }
    out.BytesUnlessEmpty(kAxisDenotation, axis.denotation);
    out.End();
  }
}

}  // namespace

absl::StatusOr<Type> DecodeType(std::string_view message) { return DecodeNested(message, 1); }

void EncodeType(const Type& type, WireWriter& out) {
  for (const auto& [kind, number] : kKindFields) {
    if (kind != type.kind) continue;
    const bool has_shape = kind == TypeKind::kTensor || kind == TypeKind::kSparseTensor;
    out.Begin(number);
    if ((has_shape || kind == TypeKind::kMap) && type.dtype != DType::kUndefined) {
      out.Int(1, static_cast<int64_t>(type.dtype));
    }
    if (kind == TypeKind::kOpaque) {
      out.BytesUnlessEmpty(1, type.opaque_domain);
      out.BytesUnlessEmpty(2, type.opaque_name);
    } else if (has_shape && type.shape) {
      out.Begin(2);
      EncodeShape(*type.shape, out);
      out.End();
    } else if (!has_shape && type.element != nullptr) {
      out.Begin(kind == TypeKind::kMap ? 2 : 1);
      EncodeType(*type.element, out);
      out.End();
    }
    out.End();
  }
  out.BytesUnlessEmpty(kDenotation, type.denotation);
}

}  // namespace onnxopt

// ONNX's AttributeProto.
#include <cstring>

#include "ir/onnx/codec.h"
#include "ir/support/text.h"
#include "onnxopt/status.h"

namespace onnxopt {
namespace {

enum AttributeField : uint8_t { kName = 1, kDoc = 13, kType = 20, kReference = 21 };

// ONNX's AttributeType and the field that holds it, for each alternative of Attribute::Data.
struct Kind {
  int type;
  uint32_t field;
};
constexpr Kind kKinds[] = {{0, 0}, {2, 3}, {1, 2}, {3, 4},  {4, 5},   {11, 22}, {13, 14}, {5, 6},
                           {7, 8}, {6, 7}, {8, 9}, {9, 10}, {12, 23}, {14, 15}, {10, 11}};
static_assert(std::size(kKinds) + 1 == std::variant_size_v<Attribute::Data>);

template <size_t kIndex = 0>
Attribute::Data EmptyData(size_t index) {
  if constexpr (kIndex + 1 < std::size(kKinds)) {
    if (index != kIndex) return EmptyData<kIndex + 1>(index);
  }
  return Attribute::Data(std::in_place_index<kIndex>);
}

// Reads one field into the alternative that it is called with.
struct FieldReader {
  absl::Status operator()(int64_t& value) const {
    value = field.value;
    return absl::OkStatus();
  }
  absl::Status operator()(float& value) const {
    if (field.bytes.size() != sizeof(value)) return Invalid("its float is damaged");
    std::memcpy(&value, field.bytes.data(), sizeof(value));
    return absl::OkStatus();
  }
  absl::Status operator()(std::string& value) const {
    value = field.bytes;
    return absl::OkStatus();
  }
  absl::Status operator()(Tensor& value) const {
    ASSIGN_OR_RETURN(value, DecodeTensor(field.bytes, source));
    return absl::OkStatus();
  }
  absl::Status operator()(SparseTensor& value) const {
    ASSIGN_OR_RETURN(value, DecodeSparseTensor(field.bytes, source));
    return absl::OkStatus();
  }
  absl::Status operator()(Type& value) const {
    ASSIGN_OR_RETURN(value, DecodeType(field.bytes));
    return absl::OkStatus();
  }
  absl::Status operator()(Graph*& /*value*/) const {
    graphs.assign(1, field.bytes);
    return absl::OkStatus();
  }
  absl::Status operator()(std::vector<Graph*>& /*values*/) const {
    graphs.push_back(field.bytes);
    return absl::OkStatus();
  }
  absl::Status operator()(std::vector<int64_t>& values) const { return ReadInts(field, values); }
  absl::Status operator()(std::vector<float>& values) const {
    if (field.bytes.size() % sizeof(float) != 0) return Invalid("its list of floats is damaged");
    for (size_t at = 0; at < field.bytes.size(); at += sizeof(float)) {
      std::memcpy(&values.emplace_back(), field.bytes.data() + at, sizeof(float));
    }
    return absl::OkStatus();
  }
  template <typename T>
  absl::Status operator()(std::vector<T>& values) const {
    return (*this)(values.emplace_back());
  }
  absl::Status operator()(std::monostate& /*value*/) const { return absl::OkStatus(); }
  absl::Status operator()(Attribute::Reference& /*value*/) const { return absl::OkStatus(); }

  const WireField& field;
  const std::shared_ptr<TensorSource>& source;
  std::vector<std::string_view>& graphs;
};

struct FieldWriter {
  absl::Status operator()(int64_t value) const {
    out.Int(number, value);
    return absl::OkStatus();
  }
  absl::Status operator()(float value) const {
    out.Float(number, value);
    return absl::OkStatus();
  }
  absl::Status operator()(const std::string& value) const {
    out.Bytes(number, value);
    return absl::OkStatus();
  }
  absl::Status operator()(const Tensor& value) const {
    out.Begin(number);
    return End(EncodeTensor(value, std::nullopt, placer, out));
  }
  absl::Status operator()(const SparseTensor& value) const {
    out.Begin(number);
    return End(EncodeSparseTensor(value, std::nullopt, placer, out));
  }
  absl::Status operator()(const Type& value) const {
    out.Begin(number);
    EncodeType(value, out);
    return End(absl::OkStatus());
  }
  absl::Status operator()(const Graph* value) const {
    out.Begin(number);
    return End(encode_graph(*value));
  }
  template <typename T>
  absl::Status operator()(const std::vector<T>& values) const {
    for (const T& value : values) RETURN_IF_ERROR((*this)(value));
    return absl::OkStatus();
  }
  absl::Status operator()(std::monostate /*value*/) const { return absl::OkStatus(); }
  absl::Status operator()(const Attribute::Reference& /*value*/) const { return absl::OkStatus(); }

  absl::Status End(absl::Status status) const {
    out.End();
    return status;
  }

  uint32_t number;
  const TensorPlacer& placer;
  absl::FunctionRef<absl::Status(const Graph&)> encode_graph;
  WireWriter& out;
};

template <typename T>
bool HoldsSome(const Attribute::Data& data) {
  return std::holds_alternative<T>(data) || std::holds_alternative<std::vector<T>>(data);
}

absl::Status ReadAttribute(std::string_view message, const std::shared_ptr<TensorSource>& source,
                           std::vector<std::string_view>& graphs, Attribute& attribute) {
  int type = 0;
  std::string_view reference;
  size_t filled = 0;  // The first exporters gave no type.
  WireReader reader(message);
  for (WireField field; reader.Next(field);) {
    if (field.tag == BytesTag(kName)) {
      attribute.name = field.bytes;
    } else if (field.tag == BytesTag(kDoc)) {
      attribute.doc = field.bytes;
    } else if (field.tag == BytesTag(kReference)) {
      reference = field.bytes;
    } else if (field.tag == VarintTag(kType)) {
      type = static_cast<int>(field.value);
    } else if (filled == 0) {
      filled = std::ranges::find(kKinds, field.number(), &Kind::field) - kKinds;
      filled %= std::size(kKinds);
    }
  }
  RETURN_IF_ERROR(reader.status());
  if (!reference.empty()) {
    attribute.data = Attribute::Reference{std::string(reference), type};
    return absl::OkStatus();
  }
  const size_t index = type == 0 ? filled : std::ranges::find(kKinds, type, &Kind::type) - kKinds;
  if (index == std::size(kKinds)) return absl::OkStatus();  // A later ONNX's, kept as it is.
  attribute.data = EmptyData(index);
  bool has_value = false;
  reader = WireReader(message);
  for (WireField field; reader.Next(field);) {
    if (field.number() != kKinds[index].field) continue;
    has_value = true;
    RETURN_IF_ERROR(std::visit(FieldReader{field, source, graphs}, attribute.data));
  }
  // A writer may leave out a zero or an empty list, but not a message.
  if (!has_value && (std::holds_alternative<Graph*>(attribute.data) ||
                     std::holds_alternative<Tensor>(attribute.data) ||
                     std::holds_alternative<SparseTensor>(attribute.data))) {
    return Invalid("it has a type but no value");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Attribute> DecodeAttribute(std::string_view message,
                                          const std::shared_ptr<TensorSource>& source,
                                          std::vector<std::string_view>& graphs) {
  Attribute attribute;
  const absl::Status status = ReadAttribute(message, source, graphs, attribute);
  if (status.ok()) return attribute;
  return Within(absl::StrCat("attribute '", Printable(attribute.name), "'"), status);
}

absl::Status EncodeAttribute(const Attribute& attribute, const TensorPlacer& placer,
                             absl::FunctionRef<absl::Status(const Graph&)> encode_graph,
                             WireWriter& out) {
  const auto* reference = std::get_if<Attribute::Reference>(&attribute.data);
  const Kind kind =
      reference != nullptr ? Kind{reference->type, 0} : kKinds[attribute.data.index()];
  out.Bytes(kName, attribute.name);
  RETURN_IF_ERROR(std::visit(FieldWriter{kind.field, placer, encode_graph, out}, attribute.data));
  out.BytesUnlessEmpty(kDoc, attribute.doc);
  if (kind.type != 0) out.Int(kType, kind.type);
  if (reference != nullptr) out.Bytes(kReference, reference->name);
  return absl::OkStatus();
}

std::string EncodePlainAttribute(const Attribute& attribute) {
  if (HoldsSome<Tensor>(attribute.data) || HoldsSome<SparseTensor>(attribute.data) ||
      HoldsSome<Graph*>(attribute.data)) {
    return "";
  }
  WireWriter out;
  const auto no_graph = [](const Graph&) { return absl::OkStatus(); };
  EncodeAttribute(attribute, nullptr, no_graph, out).IgnoreError();  // Only tensors can fail.
  return std::move(out).Finish();
}

}  // namespace onnxopt

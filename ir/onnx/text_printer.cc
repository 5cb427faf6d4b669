#include "ir/onnx/text_printer.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstring>
#include <string_view>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "onnx/defs/parser.h"
#include "onnxopt/type.h"

namespace onnxopt {
namespace {

bool IsIdentifier(std::string_view text) {
  return !text.empty() && !absl::ascii_isdigit(text[0]) &&
         std::ranges::all_of(text, [](char c) { return absl::ascii_isalnum(c) || c == '_'; });
}

// The parser would take it for the start of a type.
bool IsTypeWord(const std::string& text) {
  return onnx::PrimitiveTypeNameMap::IsTypeName(text) || text == "seq" || text == "map" ||
         text == "optional" || text == "sparse_tensor";
}

// As an attribute's value, the parser would take it for the start of a number.
bool IsNumberWord(std::string_view text) {
  const std::string word = absl::AsciiStrToLower(text.substr(0, text.find('_')));
  return word == "inf" || word == "infinity" || word == "nan";
}

std::string StringLiteral(std::string_view text) {
  const std::string_view nul("\0", 1);
  return absl::StrCat("\"", absl::StrReplaceAll(text, {{"\\", "\\\\"}, {"\"", "\\\""}, {nul, ""}}),
                      "\"");
}

std::string QuotableName(const std::string& name) {
  return IsIdentifier(name) && !IsTypeWord(name) ? name : StringLiteral(name);
}

// For the places where the syntax takes no quotes.
std::string_view BareName(std::string_view name) { return IsIdentifier(name) ? name : "_"; }

template <typename Real>
std::string RealLiteral(Real number) {
  char digits[800];
  if (std::fpclassify(number) == FP_SUBNORMAL) {
    // The parser refuses a literal that underflows, which only one with all its digits does not.
    constexpr int kMostDigits = sizeof(Real) == 4 ? 112 : 767;
    char* end =
        std::to_chars(digits, std::end(digits), number, std::chars_format::scientific, kMostDigits)
            .ptr;
    std::string text(digits, end);
    const size_t exponent = text.find('e');
    const size_t zeros = text.find_last_not_of('0', exponent - 1) + 1;
    return text.erase(zeros, exponent - zeros);
  }
  std::string text(digits, std::to_chars(digits, std::end(digits), number).ptr);
  if (text.find_first_of(".en") == std::string::npos) text += ".0";
  return text;
}

std::string ElementTypeText(int32_t type) {
  const std::string& name = onnx::PrimitiveTypeNameMap::ToString(type);
  return onnx::PrimitiveTypeNameMap::IsTypeName(name) ? name : "float";
}

class TextPrinter {
 public:
  std::string Model(const onnx::ModelProto& model) && {
    Put("<\n  ir_version: ", model.ir_version(), ",\n  opset_import: ");
    List("[", model.opset_import(), "]");
    Property("producer_name", model.producer_name());
    Property("producer_version", model.producer_version());
    Property("domain", model.domain());
    if (model.model_version() != 0) Put(",\n  model_version: ", model.model_version());
    Property("doc_string", model.doc_string());
    if (!model.metadata_props().empty()) {
      List(",\n  metadata_props: [", model.metadata_props(), "]");
    }
    Put("\n>\n", QuotableName(model.graph().name()));
    GraphAfterName(model.graph());
    for (const onnx::FunctionProto& function : model.functions()) Print(function);
    Put("\n");
    return std::move(out_);
  }

 private:
  template <typename... Parts>
  void Put(const Parts&... parts) {
    absl::StrAppend(&out_, parts...);
  }

  // Prints one more item of a list that opens with its first item.
  template <typename Item>
  void Next(bool& is_open, std::string_view open, std::string_view separator, const Item& item) {
    Put(std::exchange(is_open, true) ? separator : open);
    Print(item);
  }

  template <typename Items>
  void List(std::string_view open, const Items& items, std::string_view close) {
    Put(open);
    bool is_open = false;
    for (const auto& item : items) Next(is_open, "", ", ", item);
    Put(close);
  }

  void Strings(std::string_view open, const onnx::IdList& strings, std::string_view close) {
    Put(open);
    for (int i = 0; i < strings.size(); ++i) Put(i == 0 ? "" : ", ", StringLiteral(strings[i]));
    Put(close);
  }

  void Property(std::string_view key, const std::string& text) {
    if (!text.empty()) Put(",\n  ", key, ": ", StringLiteral(text));
  }

  void Print(const std::string& name) { Put(QuotableName(name)); }
  void Print(int64_t number) { Put(number); }
  void Print(float number) { Put(RealLiteral(number)); }

  void Print(const onnx::OperatorSetIdProto& opset) {
    Put(StringLiteral(opset.domain()), " : ", opset.version());
  }

  void Print(const onnx::StringStringEntryProto& entry) {
    Put(StringLiteral(entry.key()), ": ", StringLiteral(entry.value()));
  }

  void Print(const onnx::TensorShapeProto::Dimension& dim) {
    if (dim.has_dim_value()) return Print(dim.dim_value());
    Put(dim.has_dim_param() ? QuotableName(dim.dim_param()) : "?");
  }

  template <typename TensorType>
  void Shaped(const TensorType& type) {
    Put(ElementTypeText(type.elem_type()));
    if (!type.has_shape() || type.shape().dim_size() > 0) List("[", type.shape().dim(), "]");
  }

  void Print(const onnx::TypeProto& type) {
    if (type.has_sequence_type()) {
      Put("seq(");
      Print(type.sequence_type().elem_type());
    } else if (type.has_optional_type()) {
      Put("optional(");
      Print(type.optional_type().elem_type());
    } else if (type.has_map_type()) {
      Put("map(", ElementTypeText(type.map_type().key_type()), ", ");
      Print(type.map_type().value_type());
    } else if (type.has_sparse_tensor_type()) {
      Put("sparse_tensor(");
      Shaped(type.sparse_tensor_type());
    } else {
      return Shaped(type.tensor_type());
    }
    Put(")");
  }

  void Print(const onnx::ValueInfoProto& value) {
    if (value.type().value_case() != onnx::TypeProto::VALUE_NOT_SET) {
      Print(value.type());
      Put(" ");
    }
    Print(value.name());
  }

  template <typename Number>
  void Numbers(std::string_view bytes) {
    for (size_t at = 0; at + sizeof(Number) <= bytes.size(); at += sizeof(Number)) {
      Number number = 0;
      std::memcpy(&number, bytes.data() + at, sizeof(number));
      if (at > 0) Put(", ");
      if constexpr (std::is_floating_point_v<Number>) {
        Put(RealLiteral(number));
      } else {
        Put(+number);
      }
    }
  }

  // The syntax gives a narrow real as its bits, and elements under a byte as their packed bytes.
  void RawElements(DType dtype, std::string_view bytes) {
    switch (dtype) {
      case DType::kFloat32:
      case DType::kComplex64:
        return Numbers<float>(bytes);
      case DType::kFloat64:
      case DType::kComplex128:
        return Numbers<double>(bytes);
      case DType::kInt8:
        return Numbers<int8_t>(bytes);
      case DType::kInt16:
        return Numbers<int16_t>(bytes);
      case DType::kInt32:
        return Numbers<int32_t>(bytes);
      case DType::kInt64:
        return Numbers<int64_t>(bytes);
      case DType::kUint32:
        return Numbers<uint32_t>(bytes);
      case DType::kUint64:
        return Numbers<uint64_t>(bytes);
      default:
        return BitWidth(dtype) == 16 ? Numbers<uint16_t>(bytes) : Numbers<uint8_t>(bytes);
    }
  }

  void TensorNamed(const onnx::TensorProto& tensor, std::string_view name) {
    Put(ElementTypeText(tensor.data_type()));
    if (tensor.dims_size() > 0) List("[", tensor.dims(), "]");
    const bool is_external = tensor.data_location() == onnx::TensorProto::EXTERNAL;
    Put(name.empty() ? "" : " ", name, name.empty() && !is_external ? " " : " = ");
    if (is_external) return List("[", tensor.external_data(), "]");
    if (tensor.data_type() == onnx::TensorProto::STRING) {
      return Strings("{", tensor.string_data(), "}");
    }
    Put("{");
    RawElements(static_cast<DType>(tensor.data_type()), tensor.raw_data());
    Put("}");
  }

  void Print(const onnx::TensorProto& weight) { TensorNamed(weight, QuotableName(weight.name())); }

  void Print(const onnx::AttributeProto& attribute) {
    using Proto = onnx::AttributeProto;
    Put(BareName(attribute.name()));
    const size_t after_name = out_.size();
    if (attribute.type() != Proto::UNDEFINED) {
      Put(": ", onnx::AttributeTypeNameMap::ToString(attribute.type()));
    }
    Put(" = ");
    if (!attribute.ref_attr_name().empty()) {
      return Put("@", QuotableName(attribute.ref_attr_name()));
    }
    switch (attribute.type()) {
      case Proto::INT:
        return Print(attribute.i());
      case Proto::FLOAT:
        return Print(attribute.f());
      case Proto::STRING:
        return Put(StringLiteral(attribute.s()));
      case Proto::INTS:
        return List("[", attribute.ints(), "]");
      case Proto::FLOATS:
        return List("[", attribute.floats(), "]");
      case Proto::STRINGS:
        return Strings("[", attribute.strings(), "]");
      case Proto::TYPE_PROTO:
        return Print(attribute.tp());
      case Proto::TENSOR: {
        const std::string& name = attribute.t().name();
        return TensorNamed(attribute.t(), IsIdentifier(name) ? name : "");
      }
      case Proto::GRAPH: {
        const std::string& name = attribute.g().name();
        Put(IsTypeWord(name) || IsNumberWord(name) ? "_" : BareName(name));
        return GraphAfterName(attribute.g());
      }
      case Proto::TENSORS:
      case Proto::GRAPHS:
      case Proto::SPARSE_TENSORS:
      case Proto::TYPE_PROTOS:
        return Put("[]");
      default:
        out_.resize(after_name);
        return Put(" = 0");
    }
  }

  void Print(const onnx::NodeProto& node) {
    if (!node.name().empty()) Put("[", QuotableName(node.name()), "] ");
    List("", node.output(), " = ");
    for (const std::string_view part : absl::StrSplit(node.domain(), '.', absl::SkipEmpty())) {
      Put(BareName(part), ".");
    }
    Put(BareName(node.op_type()));
    if (!node.overload().empty()) Put(":", BareName(node.overload()));
    const bool has_graph = std::ranges::any_of(node.attribute(), &onnx::AttributeProto::has_g);
    if (!has_graph && node.attribute_size() > 0) List(" <", node.attribute(), ">");
    List(" (", node.input(), ")");
    if (has_graph) List(" <", node.attribute(), ">");
  }

  void Body(const onnx::TensorList& weights, const onnx::ValueInfoList& values,
            const onnx::NodeList& nodes) {
    const std::string outer = line_;
    line_ += "  ";
    const std::string open = line_ + "<";
    const std::string separator = "," + line_ + " ";
    bool is_open = false;
    for (const onnx::TensorProto& weight : weights) Next(is_open, open, separator, weight);
    for (const onnx::ValueInfoProto& value : values) Next(is_open, open, separator, value);
    Put(is_open ? ">" + outer : " ", "{");
    for (const onnx::NodeProto& node : nodes) {
      Put(line_);
      Print(node);
    }
    line_ = outer;
    Put(line_, "}");
  }

  void GraphAfterName(const onnx::GraphProto& graph) {
    List(" (", graph.input(), ")");
    List(" => (", graph.output(), ")");
    Body(graph.initializer(), graph.value_info(), graph.node());
  }

  void Print(const onnx::FunctionProto& function) {
    Put("\n<\n  domain: ", StringLiteral(function.domain()));
    Property("overload", function.overload());
    Property("doc_string", function.doc_string());
    List(",\n  opset_import: [", function.opset_import(), "]\n>\n");
    Print(function.name());
    bool is_open = false;
    for (const std::string& name : function.attribute()) Next(is_open, " <", ", ", name);
    for (const auto& attribute : function.attribute_proto()) Next(is_open, " <", ", ", attribute);
    if (is_open) Put(">");
    List(" (", function.input(), ")");
    List(" => (", function.output(), ")");
    Body(onnx::TensorList(), function.value_info(), function.node());
  }

  std::string out_;
  std::string line_ = "\n";  // Starts a line at the current depth.
};

}  // namespace

std::string PrintOnnxText(const onnx::ModelProto& model) { return TextPrinter().Model(model); }

}  // namespace onnxopt

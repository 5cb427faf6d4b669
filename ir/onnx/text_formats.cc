#include "ir/onnx/text_formats.h"

#include <algorithm>
#include <cmath>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_replace.h"
#include "google/protobuf/io/coded_stream.h"
#include "google/protobuf/io/tokenizer.h"
#include "google/protobuf/text_format.h"
#include "ir/onnx/tensor_proto.h"
#include "ir/onnx/text_difference.h"
#include "ir/onnx/text_printer.h"
#include "ir/support/text.h"
#include "onnx/defs/parser.h"
#include "onnxopt/status.h"

namespace onnxopt {
namespace {

// Both parsers recurse. A graph takes three levels, so the importer's own limit is met first.
constexpr int kMaxBracketDepth = 256;

class FirstError : public google::protobuf::io::ErrorCollector {
 public:
  void RecordError(int line, int column, absl::string_view message) override {
    if (text.empty())
      text = absl::StrCat("line ", line + 1, ", column ", column + 1, ": ", message);
  }

  std::string text;
};

absl::Status CheckBrackets(std::string_view text) {
  int depth = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '#') {
      i = std::min(text.find('\n', i), text.size());
    } else if (c == '"') {
      for (++i; i < text.size() && text[i] != '"'; ++i) i += text[i] == '\\' ? 1 : 0;
    } else if (c == ')' || c == '}' || (c == '>' && i > 0 && text[i - 1] != '=')) {
      depth = std::max(depth - 1, 0);
    } else if ((c == '(' || c == '{' || c == '<') && ++depth > kMaxBracketDepth) {
      return Invalid("its brackets are nested more than ", kMaxBracketDepth,
                     " deep, which is the limit");
    }
  }
  return absl::OkStatus();
}

absl::Status ParseOnnxText(std::string_view text, onnx::ModelProto& model) {
  RETURN_IF_ERROR(CheckBrackets(text));
  std::string message;
  try {
    const std::string terminated = absl::StrCat(text, "\n");
    const onnx::Common::Status status = onnx::OnnxParser::Parse(model, terminated.c_str());
    if (status.IsOK()) return absl::OkStatus();
    message = absl::StrReplaceAll(status.ErrorMessage(), {{"]\n", "] "}, {"\n", ": "}});
  } catch (const std::exception& error) {
    message = absl::StrCat("a number or name cannot be read (", error.what(), ")");
  }
  return Invalid("it is not valid ONNX text: ", Printable(message.substr(0, 500)));
}

absl::Status ParseText(std::string_view text, TextFormat format, onnx::ModelProto& model) {
  if (format == TextFormat::kOnnx) return ParseOnnxText(text, model);
  FirstError error;
  google::protobuf::TextFormat::Parser parser;
  parser.RecordErrorsTo(&error);
  parser.SetRecursionLimit(kMaxBracketDepth);
  if (parser.ParseFromString(text, &model)) return absl::OkStatus();
  return Invalid("it is not a valid ModelProto in text: ", Printable(error.text.substr(0, 500)));
}

// Protobuf prints every NaN alike, but reads a sign. Arithmetic on x86 makes the negative one.
class SignedNanPrinter : public google::protobuf::TextFormat::FastFieldValuePrinter {
 public:
  void PrintFloat(float number,
                  google::protobuf::TextFormat::BaseTextGenerator* out) const override {
    if (std::isnan(number) && std::signbit(number)) out->PrintLiteral("-");
    FastFieldValuePrinter::PrintFloat(number, out);
  }
};

std::string PrintTextproto(const onnx::ModelProto& model) {
  google::protobuf::TextFormat::Printer printer;
  printer.SetDefaultFieldValuePrinter(new SignedNanPrinter);
  printer.SetHideUnknownFields(true);
  std::string text;
  if (!printer.PrintToString(model, &text)) text.clear();
  return text;
}

bool HasNumberFields(const onnx::TensorProto& tensor) {
  return !tensor.float_data().empty() || !tensor.double_data().empty() ||
         !tensor.int32_data().empty() || !tensor.int64_data().empty() ||
         !tensor.uint64_data().empty();
}

bool HasNanInNumberFields(const onnx::TensorProto& tensor) {
  const auto is_nan = [](auto number) { return std::isnan(number); };
  return std::ranges::any_of(tensor.float_data(), is_nan) ||
         std::ranges::any_of(tensor.double_data(), is_nan);
}

// Puts the elements of each `chosen` tensor under `message` into raw_data.
void MoveToRawData(google::protobuf::Message& message,
                   absl::FunctionRef<bool(const onnx::TensorProto&)> chosen) {
  if (message.GetDescriptor() == onnx::TensorProto::descriptor()) {
    auto& tensor = static_cast<onnx::TensorProto&>(message);
    if (!chosen(tensor) || tensor.data_location() == onnx::TensorProto::EXTERNAL) return;
    const auto source = std::make_shared<TensorSource>();
    source->file = MappedFile::FromBytes(tensor.SerializeAsString());
    const absl::StatusOr<Tensor> decoded = DecodeTensor(source->file->bytes(), source);
    if (!decoded.ok() || BitWidth(decoded->dtype()) == 0) return;
    tensor.clear_float_data();
    tensor.clear_double_data();
    tensor.clear_int32_data();
    tensor.clear_int64_data();
    tensor.clear_uint64_data();
    tensor.set_raw_data(RawBytes(*decoded));
    return;
  }
  const google::protobuf::Reflection& reflection = *message.GetReflection();
  std::vector<const google::protobuf::FieldDescriptor*> fields;
  reflection.ListFields(message, &fields);
  for (const auto* field : fields) {
    if (field->message_type() == nullptr) continue;
    if (!field->is_repeated()) {
      MoveToRawData(*reflection.MutableMessage(&message, field), chosen);
      continue;
    }
    for (int index = 0; index < reflection.FieldSize(message, field); ++index) {
      MoveToRawData(*reflection.MutableRepeatedMessage(&message, field, index), chosen);
    }
  }
}

}  // namespace

absl::StatusOr<std::string> TextToBinary(std::string_view text, TextFormat format) {
  onnx::ModelProto model;
  RETURN_IF_ERROR(ParseText(text, format, model));
  return model.SerializeAsString();
}

absl::StatusOr<std::string> BinaryToText(std::string_view binary, TextFormat format) {
  onnx::ModelProto model;
  google::protobuf::io::CodedInputStream stream(reinterpret_cast<const uint8_t*>(binary.data()),
                                                static_cast<int>(binary.size()));
  stream.SetRecursionLimit(kMaxBracketDepth);
  if (!model.ParseFromCodedStream(&stream)) {
    return Invalid("the model is too large or too deeply nested for text; write a .onnx file");
  }
  const bool is_onnx = format == TextFormat::kOnnx;
  // In a textproto, only raw_data keeps the payload of a NaN.
  MoveToRawData(model, is_onnx ? HasNumberFields : HasNanInNumberFields);
  std::string text = is_onnx ? PrintOnnxText(model) : PrintTextproto(model);

  const std::string_view syntax = is_onnx ? "ONNX's text syntax" : "a textproto";
  const std::string_view remedy = is_onnx ? "; write .onnx or .textproto" : "; write .onnx";
  onnx::ModelProto read_back;
  if (const absl::Status parsed = ParseText(text, format, read_back); !parsed.ok()) {
    return Invalid(syntax, " cannot hold the model (", parsed.message(), ")", remedy);
  }
  if (is_onnx) MoveToRawData(read_back, HasNumberFields);
  if (const std::optional<std::string> field = FirstDifference(model, read_back)) {
    return Invalid(syntax, " would lose or change ", *field, remedy);
  }
  return text;
}

}  // namespace onnxopt

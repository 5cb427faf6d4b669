#include "ir/onnx/text_formats.h"

#include <sstream>

#include "absl/strings/str_replace.h"
#include "google/protobuf/io/tokenizer.h"
#include "google/protobuf/text_format.h"
#include "ir/status.h"
#include "ir/text.h"
#include "onnx/defs/parser.h"
#include "onnx/defs/printer.h"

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

}  // namespace

absl::StatusOr<std::string> TextToBinary(std::string_view text, TextFormat format) {
  onnx::ModelProto model;
  if (format == TextFormat::kOnnx) {
    RETURN_IF_ERROR(ParseOnnxText(text, model));
  } else {
    FirstError error;
    google::protobuf::TextFormat::Parser parser;
    parser.RecordErrorsTo(&error);
    parser.SetRecursionLimit(kMaxBracketDepth);
    if (!parser.ParseFromString(text, &model)) {
      return Invalid("it is not a valid ModelProto in text: ",
                     Printable(error.text.substr(0, 500)));
    }
  }
  return model.SerializeAsString();
}

absl::StatusOr<std::string> BinaryToText(std::string_view binary, TextFormat format) {
  onnx::ModelProto model;
  if (!model.ParseFromString(binary)) {
    return Invalid("the model is too large or too deeply nested for text; write a .onnx file");
  }
  if (format == TextFormat::kProto) {
    std::string text;
    if (google::protobuf::TextFormat::PrintToString(model, &text)) return text;
    return Internal("protobuf could not print the model");
  }
  try {
    std::ostringstream text;
    text << model << "\n";
    return std::move(text).str();
  } catch (const std::exception& error) {
    return Invalid("ONNX's text syntax cannot hold the model: ", Printable(error.what()));
  }
}

}  // namespace onnxopt

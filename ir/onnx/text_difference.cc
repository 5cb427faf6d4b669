#include "ir/onnx/text_difference.h"

#include "absl/strings/str_cat.h"
#include "google/protobuf/unknown_field_set.h"
#include "ir/support/text.h"

namespace onnxopt {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using google::protobuf::Reflection;

// The bytes of a field that is no message. `index` counts only if the field is repeated.
std::string ScalarBytes(const Message& message, const FieldDescriptor* field, int index) {
  const Reflection& reflection = *message.GetReflection();
  const auto get = [&](auto single, auto repeated) {
    return field->is_repeated() ? (reflection.*repeated)(message, field, index)
                                : (reflection.*single)(message, field);
  };
  const auto bytes = [](auto number) {
    return std::string(reinterpret_cast<const char*>(&number), sizeof(number));
  };
  switch (field->cpp_type()) {
    case FieldDescriptor::CPPTYPE_INT32:
      return bytes(get(&Reflection::GetInt32, &Reflection::GetRepeatedInt32));
    case FieldDescriptor::CPPTYPE_INT64:
      return bytes(get(&Reflection::GetInt64, &Reflection::GetRepeatedInt64));
    case FieldDescriptor::CPPTYPE_UINT32:
      return bytes(get(&Reflection::GetUInt32, &Reflection::GetRepeatedUInt32));
    case FieldDescriptor::CPPTYPE_UINT64:
      return bytes(get(&Reflection::GetUInt64, &Reflection::GetRepeatedUInt64));
    case FieldDescriptor::CPPTYPE_FLOAT:
      return bytes(get(&Reflection::GetFloat, &Reflection::GetRepeatedFloat));
    case FieldDescriptor::CPPTYPE_DOUBLE:
      return bytes(get(&Reflection::GetDouble, &Reflection::GetRepeatedDouble));
    case FieldDescriptor::CPPTYPE_BOOL:
      return bytes(get(&Reflection::GetBool, &Reflection::GetRepeatedBool));
    case FieldDescriptor::CPPTYPE_ENUM:
      return bytes(get(&Reflection::GetEnumValue, &Reflection::GetRepeatedEnumValue));
    default:
      return get(&Reflection::GetString, &Reflection::GetRepeatedString);
  }
}

// A position alone is hard to find in a model.
std::string NameInBrackets(const Message& message) {
  const FieldDescriptor* field = message.GetDescriptor()->FindFieldByName("name");
  const std::string name = field != nullptr ? ScalarBytes(message, field, 0) : "";
  return name.empty() ? "" : absl::StrCat("('", Printable(name.substr(0, 80)), "')");
}

// What follows the field's name in the path of a difference.
std::optional<std::string> FieldDifference(const Message& original, const Message& copy,
                                           const FieldDescriptor* field) {
  const Reflection& reflection = *original.GetReflection();
  const bool is_message = field->cpp_type() == FieldDescriptor::CPPTYPE_MESSAGE;
  const auto count = [&](const Message& message) {
    if (field->is_repeated()) return reflection.FieldSize(message, field);
    const bool has_default = !is_message && field->real_containing_oneof() == nullptr;
    return has_default || reflection.HasField(message, field) ? 1 : 0;
  };
  const int size = count(original);
  if (size != count(copy)) return "";
  for (int index = 0; index < size; ++index) {
    const auto item = [&](const Message& message) -> const Message& {
      return field->is_repeated() ? reflection.GetRepeatedMessage(message, field, index)
                                  : reflection.GetMessage(message, field);
    };
    std::optional<std::string> rest;
    if (is_message) {
      rest = FirstDifference(item(original), item(copy));
      if (rest) rest = absl::StrCat(NameInBrackets(item(original)), ".", *rest);
    } else if (ScalarBytes(original, field, index) != ScalarBytes(copy, field, index)) {
      rest = "";
    }
    if (rest) return field->is_repeated() ? absl::StrCat("[", index, "]", *rest) : rest;
  }
  return std::nullopt;
}

}  // namespace

std::optional<std::string> FirstDifference(const Message& original, const Message& copy) {
  const google::protobuf::Descriptor& type = *original.GetDescriptor();
  for (int index = 0; index < type.field_count(); ++index) {
    const FieldDescriptor* field = type.field(index);
    if (const auto rest = FieldDifference(original, copy, field)) {
      return absl::StrCat(field->name(), *rest);
    }
  }
  // No text has a way to write one.
  const auto& unknown = original.GetReflection()->GetUnknownFields(original);
  if (unknown.empty()) return std::nullopt;
  return absl::StrCat(unknown.field(0).number(), ", a field of a later ONNX");
}

}  // namespace onnxopt

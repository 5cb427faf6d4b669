#include "passes/simplify/value_keys.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "onnxopt/weights.h"

namespace onnxopt {
namespace {

// Larger weights would have to be read to be compared.
constexpr int64_t kMaxComparedBytes = 256;

void AppendNumber(std::string& key, int64_t number) {
  key.append(reinterpret_cast<const char*>(&number), sizeof(number));
}

}  // namespace

bool AppendTensorKey(std::string& key, const Tensor& tensor) {
  if (BitWidth(tensor.dtype()) == 0 || !tensor.has_data() ||
      tensor.byte_size() > kMaxComparedBytes) {
    return false;
  }
  AppendNumber(key, static_cast<int64_t>(tensor.dtype()));
  AppendNumber(key, tensor.rank());
  for (const int64_t size : tensor.dims()) AppendNumber(key, size);
  if (tensor.size() > 0) key.append(tensor.data<char>(), tensor.byte_size());
  return true;
}

std::optional<std::string> NodeKey(const Node& node) {
  std::string key = absl::StrCat(node.domain, ":", node.op, ":", node.overload, ":");
  AppendNumber(key, node.num_inputs());
  for (const Value* input : node.inputs()) AppendNumber(key, input != nullptr ? input->id() : -1);
  for (const Value* output : node.outputs()) key += output != nullptr ? 'o' : '-';
  absl::InlinedVector<const Attribute*, 8> attributes;
  for (const Attribute& attribute : node.attributes()) attributes.push_back(&attribute);
  std::ranges::sort(attributes, {}, &Attribute::name);
  for (const Attribute* attribute : attributes) {
    const std::string encoded = EncodePlainAttribute(*attribute);
    absl::StrAppend(&key, ":", encoded.size(), ":", encoded.empty() ? attribute->name : encoded);
    const auto* tensor = std::get_if<Tensor>(&attribute->data);
    if (encoded.empty() && (tensor == nullptr || !AppendTensorKey(key, *tensor)))
      return std::nullopt;
  }
  return key;
}

}  // namespace onnxopt

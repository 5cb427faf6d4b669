// Keys for value numbering: equal keys mean equal results.
#ifndef ONNXOPT_PASSES_SIMPLIFY_VALUE_KEYS_H_
#define ONNXOPT_PASSES_SIMPLIFY_VALUE_KEYS_H_

#include <optional>
#include <string>

#include "onnxopt/graph.h"

namespace onnxopt {

// False for a tensor that is too large to compare, or has no bytes.
bool AppendTensorKey(std::string& key, const Tensor& tensor);
// Of the operator, the attributes and the very inputs. Empty if an attribute cannot be compared.
std::optional<std::string> NodeKey(const Node& node);

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_SIMPLIFY_VALUE_KEYS_H_

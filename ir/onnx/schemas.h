// What the ONNX library knows of operators, in the IR's terms.
#ifndef ONNXOPT_IR_ONNX_SCHEMAS_H_
#define ONNXOPT_IR_ONNX_SCHEMAS_H_

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "onnxopt/op.h"

namespace onnxopt {

// The first call of any function here loads ONNX's schemas, which takes tens of milliseconds.

struct SchemaSummary {
  std::string domain;
  std::string op;
  bool has_function_body = false;
};
// The newest version of every operator, in no particular order.
std::vector<SchemaSummary> ListSchemas();

// ONNX's function body for `node`, as the main graph of a model of its own: one input and one
// output for each slot of the node that is not omitted, attributes resolved, at the node's opset
// where ONNX has a body for that. `input_types` has one entry a slot. Unimplemented without a body.
// What the node's graphs capture follows as further inputs, in the order of Node::Captures().
absl::StatusOr<std::unique_ptr<Model>> ExpandFunctionOp(const Node& node,
                                                        absl::Span<const Type> input_types);

// Fails unless ONNX's schema at the node's opset admits its slots, attributes and element types.
// An undefined type passes.
absl::Status CheckWithOnnx(const Node& node, absl::Span<const Type> input_types,
                           absl::Span<const DType> output_types);
// Fails on an attribute that the schema, if there is one, does not have.
absl::Status CheckAttributeNames(const Node& node);
// The schema's name for the type of an input, such as "T". Inputs of one name share their type.
// Empty where there is no schema or no such input.
std::string TypeNameOfInput(std::string_view domain, std::string_view op, int opset, int slot);
// Whether the schema has this attribute as a float or a list of them.
bool IsFloatAttribute(const Node& node, std::string_view attribute);
// std::monostate where ONNX gives the attribute no default.
Attribute::Data OnnxDefault(const Node& node, std::string_view attribute);

// The outputs' types by ONNX's own inference, for operators that have no rule here.
absl::StatusOr<std::vector<Type>> InferWithOnnx(const Node& node,
                                                absl::Span<const Type> input_types);

}  // namespace onnxopt

#endif  // ONNXOPT_IR_ONNX_SCHEMAS_H_

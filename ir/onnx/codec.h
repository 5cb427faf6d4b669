// Between the IR and ONNX's encoded messages.
#ifndef ONNXOPT_IR_ONNX_CODEC_H_
#define ONNXOPT_IR_ONNX_CODEC_H_

#include <memory>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "ir/onnx/tensor_proto.h"
#include "ir/onnx/wire.h"
#include "onnxopt/edit.h"
#include "onnxopt/weights.h"

namespace onnxopt {

// Passes recurse over nesting, so these bound their stack; the last bounds their time.
inline constexpr int kMaxGraphDepth = 64;
inline constexpr int kMaxTypeDepth = 32;
inline constexpr int kMaxCallDepth = 128;  // Graphs and function calls together.
inline constexpr int64_t kMaxExpandedNodes = 2'000'000;

// The model that is all of `source->file`.
absl::StatusOr<std::unique_ptr<Model>> DecodeModel(const std::shared_ptr<TensorSource>& source);
absl::StatusOr<Type> DecodeType(std::string_view message);
// An attribute that holds graphs comes with an empty Graph* or list; `graphs` gets their messages.
absl::StatusOr<Attribute> DecodeAttribute(std::string_view message,
                                          const std::shared_ptr<TensorSource>& source,
                                          std::vector<std::string_view>& graphs);

// Each of these writes the content of a message.
absl::Status EncodeModel(const Model& model, const TensorPlacer& placer, WireWriter& out);
absl::Status EncodeAttributes(const Node& node, WireWriter& out);  // A NodeProto of only those.
void EncodeType(const Type& type, WireWriter& out);
absl::Status EncodeAttribute(const Attribute& attribute, const TensorPlacer& placer,
                             absl::FunctionRef<absl::Status(const Graph&)> encode_graph,
                             WireWriter& out);

// The ValueInfoProto of `value`.
std::string EncodeDeclaration(const Value& value);

}  // namespace onnxopt

#endif  // ONNXOPT_IR_ONNX_CODEC_H_

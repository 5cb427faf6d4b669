// The field numbers of onnx.proto that import and export share, and the private ones.
#ifndef ONNXOPT_IR_ONNX_FIELDS_H_
#define ONNXOPT_IR_ONNX_FIELDS_H_

#include <cstdint>

#include "ir/onnx/wire.h"

namespace onnxopt {

namespace model_field {
inline constexpr uint32_t kIrVersion = 1, kDoc = 6, kGraph = 7, kOpset = 8, kMetadata = 14,
                          kFunction = 25;
}
namespace opset_field {
inline constexpr uint32_t kDomain = 1, kVersion = 2;
}
namespace graph_field {
inline constexpr uint32_t kNode = 1, kName = 2, kInitializer = 5, kDoc = 10, kInput = 11,
                          kOutput = 12, kValueInfo = 13, kSparseInitializer = 15, kMetadata = 16;
}
namespace function_field {
inline constexpr uint32_t kName = 1, kInput = 4, kOutput = 5, kAttributeName = 6, kNode = 7,
                          kDoc = 8, kOpset = 9, kDomain = 10, kAttribute = 11, kValueInfo = 12,
                          kOverload = 13, kMetadata = 14;
}
namespace node_field {
inline constexpr uint32_t kInput = 1, kOutput = 2, kName = 3, kOp = 4, kAttribute = 5, kDoc = 6,
                          kDomain = 7, kOverload = 8, kMetadata = 9;
}
namespace value_field {
inline constexpr uint32_t kName = 1, kType = 2, kDoc = 3, kMetadata = 4;
}

// The IR has one declaration a value and one spelling an attribute; a file may have several, or
// none that the IR would write. So that nothing is lost, import keeps such a message word for word
// among the other fields of its graph or node, beside what export would have written in its place.
// Export uses the file's words for as long as it would still write the same.
namespace kept_field {
inline constexpr uint32_t kInput = kFirstPrivateField, kOutput = kFirstPrivateField + 1,
                          kValueInfo = kFirstPrivateField + 2, kAttribute = kFirstPrivateField + 3;
// The position of an opset import that has no domain field.
inline constexpr uint32_t kBareOpset = kFirstPrivateField + 4;
// On a model: the paths that it was read from, which outlast the weights that a pass folds.
inline constexpr uint32_t kModelFile = kFirstPrivateField + 5, kWeightFile = kFirstPrivateField + 6;
// On a value: see IsSparseConstant and DeclaredSizes.
inline constexpr uint32_t kSparseConstant = kFirstPrivateField + 20,
                          kDeclaredSizes = kFirstPrivateField + 21;

// Inside the first four. Every value_info has a record, for its order; most hold only the name.
inline constexpr uint32_t kName = 1, kPosition = 2, kOriginal = 3, kOurs = 4;
}  // namespace kept_field

}  // namespace onnxopt

#endif  // ONNXOPT_IR_ONNX_FIELDS_H_

// ONNX Runtime's types, tensors and attributes as ours.
#ifndef ONNXOPT_TOOLS_ORT_PROVIDER_VALUES_H_
#define ONNXOPT_TOOLS_ORT_PROVIDER_VALUES_H_

#include "onnxopt/graph.h"
#include "tools/ort_provider/ort.h"

namespace onnxopt::ort {

Type TypeOf(Ort::ConstValueInfo info);

// The value's own bytes, marked as the host's wherever they are. Strings have no data.
Tensor ViewOf(const OrtValue* value);
// Of a tensor on the host.
absl::StatusOr<Tensor> CopyOf(const OrtValue* value);

// Not for graphs.
absl::StatusOr<Attribute::Data> ReadAttribute(Ort::ConstOpAttr attribute);

}  // namespace onnxopt::ort

#endif  // ONNXOPT_TOOLS_ORT_PROVIDER_VALUES_H_

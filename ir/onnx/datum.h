#ifndef ONNXOPT_IR_ONNX_DATUM_H_
#define ONNXOPT_IR_ONNX_DATUM_H_

#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "ir/support/files.h"
#include "onnxopt/tensor.h"

namespace onnxopt {

// SaveDatum but for the commit, so that several files can be written or left alone together.
absl::StatusOr<std::unique_ptr<AtomicFile>> PrepareDatumFile(const Datum& datum,
                                                             std::string_view name,
                                                             const std::string& path);

}  // namespace onnxopt

#endif  // ONNXOPT_IR_ONNX_DATUM_H_

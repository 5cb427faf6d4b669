#ifndef ONNXOPT_IR_ONNX_WEIGHT_NAME_H_
#define ONNXOPT_IR_ONNX_WEIGHT_NAME_H_

#include <filesystem>
#include <string>

#include "absl/types/span.h"

namespace onnxopt {

// Names a folder's entry whatever links lead to the folder; the entry itself may be a link.
std::filesystem::path FolderEntry(const std::filesystem::path& path);

struct WeightName {
  std::string location;
  std::string warning;  // Why it is not the usual name; empty if it is.
};

// The first of MODEL.data, MODEL.1.data, ... that a model about to be written to `path` may take.
// A name is refused if it is one of `needed`, or if another model in the folder refers to it, even
// to a file that is gone. A file that exists is taken only from the model that `path` holds now.
WeightName ChooseWeightName(const std::filesystem::path& path,
                            absl::Span<const std::string> needed);

}  // namespace onnxopt

#endif  // ONNXOPT_IR_ONNX_WEIGHT_NAME_H_

// The files that --input and --data name.
#ifndef ONNXOPT_TOOLS_ONNX_RUN_INPUT_FILES_H_
#define ONNXOPT_TOOLS_ONNX_RUN_INPUT_FILES_H_

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tools/onnx_run/request.h"

namespace onnxopt {

struct InputFile {
  std::optional<std::string> input;  // None for an .npz, whose arrays name their inputs.
  std::string path;
};

// FOLDER/STEM_INDEX.EXTENSION, as in ONNX's test data.
std::string NumberedFile(const std::string& folder, std::string_view stem, size_t index,
                         std::string_view extension = "pb");

// Those of --data, then those of --input in order. Of two for one input, the later counts.
absl::StatusOr<std::vector<InputFile>> FindInputFiles(const Request& request, const Model& model);

absl::StatusOr<Inputs> ReadInputFiles(const std::vector<InputFile>& files, const Model& model);

}  // namespace onnxopt

#endif  // ONNXOPT_TOOLS_ONNX_RUN_INPUT_FILES_H_

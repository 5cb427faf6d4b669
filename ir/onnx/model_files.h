// Which files a model consists of.
#ifndef ONNXOPT_IR_ONNX_MODEL_FILES_H_
#define ONNXOPT_IR_ONNX_MODEL_FILES_H_

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "ir/onnx/wire.h"
#include "ir/support/files.h"
#include "onnxopt/graph.h"

namespace onnxopt {

// The encoded ModelProto of a file in any of the formats.
absl::StatusOr<std::shared_ptr<const MappedFile>> ModelMessage(
    std::shared_ptr<const MappedFile> file);

// The paths where the model at `path` looks for external data, whether or not they exist. It need
// not be a model that this project can import. What is no model, or is a pipe, has none.
std::vector<std::string> WeightFilesOf(const std::string& path);
// The same for a file that holds one TensorProto.
std::vector<std::string> DataFilesOfTensor(const std::string& path);

// LoadModel from `source->path`, or if that is empty ParseModel of `source->file`, with no copy.
// Afterwards `source` lists the files.
struct TensorSource;
absl::StatusOr<std::unique_ptr<Model>> LoadModelFrom(const std::shared_ptr<TensorSource>& source,
                                                     std::vector<std::string>* notes);
// The ModelProto with all weights inside, which the writer borrows from `model`.
absl::StatusOr<WireWriter> EncodeWhole(const Model& model);

// The files that `model` was loaded from, its own first. None for a model from memory.
std::vector<std::string> SourceFiles(const Model& model);

}  // namespace onnxopt

#endif  // ONNXOPT_IR_ONNX_MODEL_FILES_H_

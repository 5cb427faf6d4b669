// Reading and writing ONNX files, and the IR as text.
#ifndef ONNXOPT_IO_H_
#define ONNXOPT_IO_H_

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "onnxopt/graph.h"

namespace onnxopt {

// Reads a binary, ONNX text or textproto model, plain or lowered. Weights are mapped, not read.
// What a user should know but is no error, such as an absent weight file, is added to `notes`.
absl::StatusOr<std::unique_ptr<Model>> LoadModel(const std::string& path,
                                                 std::vector<std::string>* notes = nullptr);
// The same from memory. `contents` is copied, and external data is not looked for.
absl::StatusOr<std::unique_ptr<Model>> ParseModel(std::string_view contents);

struct SaveOptions {
  // Otherwise weights go into a file beside the model only if they came from one or must.
  bool external_data = false;
};

// Writes all of the model or nothing. `path` may be the file that the model was loaded from. No
// other model's weight file is replaced; if that takes another name than `path`.data, `warnings`
// says so. New files are as private as those that the model was loaded from.
absl::Status SaveModel(const Model& model, const std::string& path, const SaveOptions& options = {},
                       std::vector<std::string>* warnings = nullptr);

// The IR and its plan, for people and for golden files.
std::string PrintModel(const Model& model);

// Checks that the IR is well formed and that its plan is complete for its stage.
absl::Status VerifyModel(const Model& model);

// ONNX's .pb test data or NumPy's .npy, by extension. `kind` says which message a .pb file holds.
absl::StatusOr<Datum> LoadDatum(const std::string& path, TypeKind kind = TypeKind::kTensor);
absl::Status SaveDatum(const Datum& datum, std::string_view name, const std::string& path);

}  // namespace onnxopt

#endif  // ONNXOPT_IO_H_

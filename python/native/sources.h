// Where a model comes from.
#ifndef ONNXOPT_PYTHON_NATIVE_SOURCES_H_
#define ONNXOPT_PYTHON_NATIVE_SOURCES_H_

#include <string>
#include <variant>
#include <vector>

#include "python/native/handles.h"

namespace onnxopt::python {

using Source = std::variant<ModelHandle, nb::bytes, std::string>;  // The last is a path.

// Makes models from a source without the GIL. Create and destroy it with the GIL.
class Origin {
 public:
  explicit Origin(const Source& source);

  absl::StatusOr<std::unique_ptr<Model>> Load(std::vector<std::string>* notes);

  std::string path;   // For messages; empty if there is none.
  MappedFiles files;  // Of the model that was loaded first.

 private:
  std::optional<Reading> reading_;
  std::shared_ptr<const MappedFile> bytes_;
};

}  // namespace onnxopt::python

#endif  // ONNXOPT_PYTHON_NATIVE_SOURCES_H_

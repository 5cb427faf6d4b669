#ifndef ONNXOPT_TOOLS_DRIVER_LOWERING_FLAGS_H_
#define ONNXOPT_TOOLS_DRIVER_LOWERING_FLAGS_H_

#include "onnxopt/extensions.h"
#include "onnxopt/options.h"
#include "tools/driver/flags.h"

namespace onnxopt {

// The flags that onnx-opt and onnx-run share: one for each field of `options`.
void AddLoweringFlags(Flags& flags, Options& options);

void AddExtensionFlag(Flags& flags, std::vector<std::string>& libraries);
absl::Status LoadExtensions(const std::vector<std::string>& libraries, Extensions& extensions);
// How that loads a file that ends in ".py". Only the Python package sets it.
extern absl::Status (*load_python_extension)(const std::string& path, Extensions& extensions);

}  // namespace onnxopt

#endif  // ONNXOPT_TOOLS_DRIVER_LOWERING_FLAGS_H_

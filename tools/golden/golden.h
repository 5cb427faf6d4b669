// onnx-golden: runs golden tests, or rewrites what they expect.
#ifndef ONNXOPT_TOOLS_GOLDEN_GOLDEN_H_
#define ONNXOPT_TOOLS_GOLDEN_GOLDEN_H_

#include <filesystem>

namespace onnxopt {

// Returns the exit status. The tests' commands find onnx-opt and onnx-run in `programs`.
int GoldenMain(int argc, const char* const* argv, const std::filesystem::path& programs);

}  // namespace onnxopt

#endif  // ONNXOPT_TOOLS_GOLDEN_GOLDEN_H_

// onnx-run: runs a model, and checks, times or traces it.
#ifndef ONNXOPT_TOOLS_ONNX_RUN_ONNX_RUN_H_
#define ONNXOPT_TOOLS_ONNX_RUN_ONNX_RUN_H_

namespace onnxopt {

// Returns the exit status.
int RunMain(int argc, const char* const* argv);

}  // namespace onnxopt

#endif  // ONNXOPT_TOOLS_ONNX_RUN_ONNX_RUN_H_

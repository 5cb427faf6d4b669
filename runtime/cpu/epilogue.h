// What follows a convolution in a fused call.
#ifndef ONNXOPT_RUNTIME_CPU_EPILOGUE_H_
#define ONNXOPT_RUNTIME_CPU_EPILOGUE_H_

#include <cstdint>

namespace onnxopt {
struct ProductMatch;
}  // namespace onnxopt

namespace onnxopt::cpu {

// Adds `residual`, which may be null, and applies the activation, in one pass over `y`. oneDNN
// could do both as it computes `y`, but its activations turn NaN into numbers.
void ApplyEpilogue(const ProductMatch& match, const float* residual, float* y, int64_t count);

}  // namespace onnxopt::cpu

#endif  // ONNXOPT_RUNTIME_CPU_EPILOGUE_H_

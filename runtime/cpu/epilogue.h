// What follows a product or a convolution in a fused call.
#ifndef ONNXOPT_RUNTIME_CPU_EPILOGUE_H_
#define ONNXOPT_RUNTIME_CPU_EPILOGUE_H_

#include <cstdint>

namespace onnxopt {
struct ProductMatch;
}  // namespace onnxopt

namespace onnxopt::cpu {

// It repeats where it is shorter than what it is added to.
struct Addend {
  const float* data = nullptr;  // Null for none.
  int64_t size = 0;
};

// Adds both addends and applies the activation, in one pass over `y`. oneDNN could do that as it
// computes `y`, but its activations turn NaN into numbers.
void ApplyEpilogue(const ProductMatch& match, Addend bias, Addend residual, float* y,
                   int64_t count);
// The same for the elements from `begin` to `end`, on this thread.
void ApplyEpilogueTo(const ProductMatch& match, Addend bias, Addend residual, float* y,
                     int64_t begin, int64_t end);

}  // namespace onnxopt::cpu

#endif  // ONNXOPT_RUNTIME_CPU_EPILOGUE_H_

// What the kernels of this project's runtime make of a weight that they read on a GPU.
#ifndef ONNXOPT_PASSES_PLANNING_HELD_WEIGHTS_H_
#define ONNXOPT_PASSES_PLANNING_HELD_WEIGHTS_H_

#include <cstdint>

#include "onnxopt/graph.h"

namespace onnxopt {

struct Holding {
  // Each product and convolution holds its weights in an order of its own, padded. At most:
  int64_t bytes = 0;
  int64_t doubtful = 0;      // What a kernel may take beside those, in blocks of its own.
  bool reads_plain = false;  // Something reads the bytes as the model has them.
  bool converts = false;     // The kernel needs them when it is made, so they cannot be streamed.

  // Adds a slot that reads a weight on a GPU.
  void Add(Use use);
};

// Of all resident weights on that GPU.
int64_t BytesHeldByKernels(const Model& model, int gpu);

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_PLANNING_HELD_WEIGHTS_H_

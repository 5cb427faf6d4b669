// Our device memory, as ONNX Runtime asks for it.
#ifndef ONNXOPT_TOOLS_ORT_PROVIDER_ALLOCATOR_H_
#define ONNXOPT_TOOLS_ORT_PROVIDER_ALLOCATOR_H_

#include <memory>

#include "tools/ort_provider/memory.h"

namespace onnxopt::ort {

class Allocator : public OrtAllocator {
 public:
  // Without `memory` it takes the process's, and opens the GPU only when it is first asked.
  Allocator(int gpu, std::shared_ptr<Memory> memory);

 private:
  // Null on failure, which is reported when the tensor is first used.
  static void* Allocate(OrtAllocator* self, size_t bytes, OrtSyncStream* stream);

  const int gpu_;
  const std::shared_ptr<Memory> memory_;
};

}  // namespace onnxopt::ort

#endif  // ONNXOPT_TOOLS_ORT_PROVIDER_ALLOCATOR_H_

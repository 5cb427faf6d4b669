// The calls into HIP that the vendor-neutral code makes. Each plug-in defines them once.
#ifndef ONNXOPT_RUNTIME_HIP_DRIVER_H_
#define ONNXOPT_RUNTIME_HIP_DRIVER_H_

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/hip/gpu.h"

namespace onnxopt::hip {

// With whatever else, beyond its flags, changes the code that it makes.
std::string CompilerVersion();
// False where calls of CompileModule() wait for each other.
bool CompilesInParallel();
// They forbid the compiler to contract a * b + c, which would make a fused kernel differ from its
// nodes. Device code asks for one rounding by calling MultiplyAdd().
std::vector<std::string> CompilerFlags(const std::string& architecture);
// Machine code for `architecture`. Needs no GPU.
absl::StatusOr<std::string> CompileModule(const std::string& source,
                                          const std::string& architecture);

// Whether LibraryMethods() can have any.
bool HasLibraries();

absl::Status UploadAndWait(void* to, const void* from, int64_t bytes);

absl::StatusOr<void*> LoadModule(std::string_view code);
void UnloadModule(void* module);
absl::StatusOr<void*> FindFunction(void* module, const std::string& symbol);
absl::Status LaunchFunction(void* function, const GpuProperties& properties, const Grid& grid,
                            const void* params, void* stream);
// Whether this thread's launches only amend a captured graph. Nothing may be timed then.
bool IsAmending();
// Comes before any call by which a library queues work, and fails where that is not allowed.
absl::Status BeforeLibraryCall();

}  // namespace onnxopt::hip

#endif  // ONNXOPT_RUNTIME_HIP_DRIVER_H_

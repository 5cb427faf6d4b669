// Compiles the kernels of a model for one architecture, which needs no GPU, and prints the seconds
// of CPU time that this takes, in all threads. compile.py runs it.
#include <ctime>
#include <iostream>

#include "onnxopt/io.h"
#include "onnxopt/status.h"
#include "runtime/session/open_device.h"

namespace onnxopt {
namespace {

absl::Status Compile(const std::string& path, const std::string& architecture,
                     const std::string& cache) {
  SessionOptions options = {.cache_directory = cache};
  options.lowering.placement = Placement::kGpuFirst;
  ASSIGN_OR_RETURN(const std::unique_ptr<Device> compiler, OpenCompiler(architecture, options));
  ASSIGN_OR_RETURN(std::unique_ptr<Model> model, LoadModel(path));
  RETURN_IF_ERROR(RequireKernels(std::move(model), options, *compiler));
  const std::clock_t used = std::clock();
  RETURN_IF_ERROR(compiler->FinishLoading());
  std::cout << static_cast<double>(std::clock() - used) / CLOCKS_PER_SEC << '\n';
  return absl::OkStatus();
}

}  // namespace
}  // namespace onnxopt

int main(int argc, char** argv) {
  const absl::Status status = argc == 4
                                  ? onnxopt::Compile(argv[1], argv[2], argv[3])
                                  : onnxopt::Invalid("usage: compile MODEL ARCHITECTURE CACHE");
  if (!status.ok()) std::cerr << status.message() << '\n';
  return status.ok() ? 0 : 1;
}

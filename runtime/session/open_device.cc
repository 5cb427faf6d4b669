#include "runtime/session/open_device.h"

#include <dlfcn.h>

#include <filesystem>

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "ir/support/text.h"
#include "onnxopt/status.h"
#include "runtime/execute/host_device.h"
#include "runtime/sim/sim_device.h"

namespace onnxopt {
namespace {

struct Plugin {
  std::string_view vendor;
  std::string_view file;
  std::string_view toolkit;
};

constexpr Plugin kPlugins[] = {{"NVIDIA", "libonnxopt_hip_nvidia.so", "CUDA"},
                               {"AMD", "libonnxopt_hip_amd.so", "ROCm"}};

// Plug-ins stand beside this library.
std::filesystem::path PluginFolder() {
  Dl_info info{};
  dladdr(kPlugins, &info);
  return std::filesystem::path(info.dli_fname != nullptr ? info.dli_fname : "").parent_path();
}

absl::StatusOr<std::unique_ptr<Device>> OpenPlugin(const Plugin& plugin, int index,
                                                   const SessionOptions& options) {
  const std::filesystem::path path = PluginFolder() / plugin.file;
  if (std::error_code ignored; !std::filesystem::exists(path, ignored)) {
    return absl::UnavailableError(
        absl::StrCat("this build has no plug-in; build where ", plugin.toolkit, " is installed"));
  }
  // It is never unloaded: GPU runtimes leave threads and exit handlers behind.
  void* library = dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL);
  void* symbol = library != nullptr ? dlsym(library, kOpenGpuSymbol) : nullptr;
  if (symbol == nullptr) {
    return absl::FailedPreconditionError(
        absl::StrCat("the plug-in does not load; is ", plugin.toolkit, " installed? ", dlerror()));
  }
  absl::StatusOr<std::unique_ptr<Device>> device;
  reinterpret_cast<OpenGpuFunction*>(symbol)(index, options, &device);
  return device;
}

absl::StatusOr<std::unique_ptr<Device>> OpenGpu(int index, const SessionOptions& options) {
  std::string causes;
  bool is_absent = true;
  for (const Plugin& plugin : kPlugins) {
    absl::StatusOr<std::unique_ptr<Device>> device = OpenPlugin(plugin, index, options);
    if (device.ok()) return device;
    absl::StrAppend(&causes, "\n  ", plugin.vendor, ": ", device.status().message());
    is_absent = is_absent && absl::IsUnavailable(device.status());
  }
  return absl::Status(
      is_absent ? absl::StatusCode::kUnavailable : absl::StatusCode::kFailedPrecondition,
      absl::StrCat("no GPU can be used", is_absent ? "" : ", since a plug-in or its driver failed",
                   "; --device=cpu and --device=sim need none", causes));
}

}  // namespace

absl::StatusOr<std::shared_ptr<Device>> OpenDevice(const SessionOptions& options,
                                                   std::vector<std::string>& notes) {
  std::string_view name = options.device;
  if (name == "cpu") return std::make_shared<HostDevice>();
  if (name == "sim") return MakeSimDevice(options);
  if (name == "auto") {
    absl::StatusOr<std::unique_ptr<Device>> gpu = OpenGpu(0, options);
    if (gpu.ok()) {
      notes.push_back(absl::StrCat("running on the GPU, ", (*gpu)->info().name));
      return *std::move(gpu);
    }
    notes.emplace_back("running on the CPU, since no GPU can be used; --device=gpu says why");
    return std::make_shared<HostDevice>();
  }
  int index = 0;
  if (name != "gpu" &&
      !(absl::ConsumePrefix(&name, "gpu:") && absl::SimpleAtoi(name, &index) && index >= 0)) {
    return Invalid("unknown device '", Printable(options.device),
                   "'; it can be auto, cpu, sim, gpu or gpu:N");
  }
  return OpenGpu(index, options);
}

}  // namespace onnxopt

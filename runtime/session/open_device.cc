#include "runtime/session/open_device.h"

#include <dlfcn.h>

#include <filesystem>
#include <numeric>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "ir/support/text.h"
#include "onnxopt/op.h"
#include "onnxopt/status.h"
#include "runtime/device/device_group.h"
#include "runtime/execute/host_device.h"
#include "runtime/sim/sim_device.h"

namespace onnxopt {
namespace {

struct Plugin {
  std::string_view vendor;
  std::string_view file;
  std::string_view how_to_build;
  std::string_view advice;  // For when it does not load.
};

constexpr Plugin kPlugins[] = {
    {"NVIDIA", "libonnxopt_hip_nvidia.so", "build where CUDA is installed", "; is CUDA installed?"},
    {"AMD", "libonnxopt_hip_amd.so", "build with ONNXOPT_GPU", ":"}};
constexpr Plugin kEmulator = {"", "libonnxopt_hip_emu.so",
                              "only one with the tests has the emulated GPU", ":"};

// Plug-ins stand beside this library.
std::filesystem::path PluginFolder() {
  Dl_info info{};
  dladdr(kPlugins, &info);
  return std::filesystem::path(info.dli_fname != nullptr ? info.dli_fname : "").parent_path();
}

absl::StatusOr<void*> FindInPlugin(const Plugin& plugin, const char* name) {
  const std::filesystem::path path = PluginFolder() / plugin.file;
  if (std::error_code ignored; !std::filesystem::exists(path, ignored)) {
    return absl::UnavailableError(absl::StrCat("this build has no plug-in; ", plugin.how_to_build));
  }
  // It is never unloaded: GPU runtimes leave threads and exit handlers behind.
  void* library = dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL);
  void* symbol = library != nullptr ? dlsym(library, name) : nullptr;
  if (symbol == nullptr) {
    return absl::FailedPreconditionError(
        absl::StrCat("the plug-in does not load", plugin.advice, " ", dlerror()));
  }
  return symbol;
}

template <typename Function, typename Which>
absl::StatusOr<std::unique_ptr<Device>> CallPlugin(const Plugin& plugin, const char* name,
                                                   Which which, const SessionOptions& options) {
  ASSIGN_OR_RETURN(void* symbol, FindInPlugin(plugin, name));
  absl::StatusOr<std::unique_ptr<Device>> device;
  reinterpret_cast<Function*>(symbol)(which, options, &device);
  return device;
}

absl::StatusOr<std::unique_ptr<Device>> OpenPlugin(const Plugin& plugin, int index,
                                                   const SessionOptions& options) {
  return CallPlugin<OpenGpuFunction>(plugin, kOpenGpuSymbol, index, options);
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

// Of "gpu:0,2"; empty for any other name.
std::vector<int> ListedCards(std::string_view name) {
  std::vector<int> cards;
  if (!absl::ConsumePrefix(&name, "gpu:")) return {};
  for (const std::string_view item : absl::StrSplit(name, ',')) {
    if (!absl::SimpleAtoi(item, &cards.emplace_back()) || cards.back() < 0) return {};
  }
  return cards;
}

bool IsEmulated(const DeviceInfo& device) { return device.name.starts_with("emu:"); }

}  // namespace

GpuList FindGpus() {
  for (const Plugin& plugin : kPlugins) {
    const absl::StatusOr<void*> symbol = FindInPlugin(plugin, kCountGpusSymbol);
    const int count = symbol.ok() ? reinterpret_cast<CountGpusFunction*>(*symbol)() : 0;
    if (count > 0) return {std::string(plugin.vendor), count};
  }
  return {};
}

absl::StatusOr<std::shared_ptr<Device>> OpenDevice(const SessionOptions& options,
                                                   std::vector<std::string>& notes) {
  std::string_view name = options.device;
  if (name == "cpu") return std::make_shared<HostDevice>();
  if (name == "sim") return MakeSimDevice(options);
  if (name.starts_with("emu:")) return OpenPlugin(kEmulator, 0, options);
  if (name == "auto") {
    absl::StatusOr<std::unique_ptr<Device>> gpu = OpenGpu(0, options);
    if (gpu.ok()) {
      notes.push_back(absl::StrCat("running on the GPU, ", (*gpu)->info().name));
      return *std::move(gpu);
    }
    notes.emplace_back("running on the CPU, since no GPU can be used; --device=gpu says why");
    return std::make_shared<HostDevice>();
  }
  const std::vector<int> cards = ListedCards(name == "gpu" ? "gpu:0" : name);
  if (cards.empty()) {
    return Invalid("unknown device '", Printable(options.device),
                   "'; it can be auto, cpu, sim, gpu, gpu:N[,N...] or emu:ARCH");
  }
  return OpenGpu(cards[0], options);
}

std::vector<int> CardsOf(const DeviceInfo& first, int count, const SessionOptions& options) {
  std::vector<int> cards = ListedCards(options.device);
  if (cards.size() > 1) {
    cards.resize(std::min<size_t>(cards.size(), count));
    return cards;
  }
  cards.assign(count, first.card);
  if (!IsEmulated(first)) std::iota(cards.begin(), cards.end(), first.card);
  return cards;
}

absl::StatusOr<std::shared_ptr<Device>> WithGpus(std::shared_ptr<Device> first, int count,
                                                 const SessionOptions& options) {
  const DeviceInfo& info = first->info();
  if (count == 1 || info.vendor.empty()) return first;
  const std::vector<int> cards = CardsOf(info, count, options);
  // The first one's own, so that vendors cannot mix.
  const Plugin& plugin =
      IsEmulated(info) ? kEmulator : *std::ranges::find(kPlugins, info.vendor, &Plugin::vendor);
  const auto refuse = [&](const auto&... why) {
    return absl::FailedPreconditionError(absl::StrCat(
        "the plan needs ", count, " GPUs, but ", why...,
        "; lower the model again with fewer --gpus (and --gpu-memory to stream what does not fit), "
        "or open a card more than once with --device=gpu:",
        absl::StrJoin(std::vector<int>(count, info.card), ",")));
  };
  if (std::ssize(cards) < count) return refuse("--device names ", cards.size());
  std::vector<std::shared_ptr<Device>> members = {first};
  for (int gpu = 1; gpu < count; ++gpu) {
    absl::StatusOr<std::unique_ptr<Device>> member = OpenPlugin(plugin, cards[gpu], options);
    if (absl::IsUnavailable(member.status())) return refuse(member.status().message());
    ASSIGN_OR_RETURN(members.emplace_back(), std::move(member));
  }
  return MakeDeviceGroup(std::move(members), options.peer_copies);
}

absl::StatusOr<std::unique_ptr<Device>> OpenCompiler(const std::string& architecture,
                                                     const SessionOptions& options) {
  return CallPlugin<OpenCompilerFunction>(kPlugins[architecture.starts_with("gfx") ? 1 : 0],
                                          kOpenCompilerSymbol, architecture.c_str(), options);
}

absl::Status RequireKernels(std::unique_ptr<Model> model, SessionOptions options, Device& device) {
  options.device = "sim";
  options.lowering.targets = {device.info().target};
  ASSIGN_OR_RETURN(const auto session, Session::Create(std::move(model), options));
  ASSIGN_OR_RETURN(const Shapes shapes, InferShapes(session->model()));
  absl::Status status;
  ForEachNode(session->model().graph(), [&](const Node& node) {
    if (node.plan.side != Side::kGpu || IsCopy(node) || IsView(node) || !node.subgraphs().empty())
      return;
    status.Update(Within(node.Describe(), device.CreateKernel(node, shapes, {}).status()));
  });
  return status;
}

}  // namespace onnxopt

#include "tools/ort_provider/devices.h"

#include <algorithm>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "tools/ort_provider/memory.h"

namespace onnxopt::ort {
namespace {

// PCI's numbers. The last is ours, so that nobody takes a simulated GPU's memory for a real one's.
constexpr uint32_t kNoVendor = 0, kAmd = 0x1002, kNvidia = 0x10DE, kSimulated = 0x10000;

struct Machine {
  int minor_version = 0;
  GpuList gpus;
  uint32_t memory_vendor = kSimulated;
  // Never released: sessions point to them, and may outlive the registration.
  std::vector<const OrtHardwareDevice*> hardware;
  std::vector<const OrtMemoryInfo*> memories;
};

const Machine* machine = nullptr;

// ONNX Runtime copies a bound tensor, once, unless its memory has the vendor of ours. So ours gets
// the vendor that bind_input(..., "cuda", ...) gives, which is also PyTorch's word on AMD.
uint32_t VendorOfCuda(int minor_version) {
  const std::vector<std::string> providers = Ort::GetAvailableProviders();
  if (minor_version >= 30 || std::ranges::count(providers, "CUDAExecutionProvider") > 0)
    return kNvidia;
  return std::ranges::count(providers, "MIGraphXExecutionProvider") > 0 ? kAmd : kNoVendor;
}

Machine Survey(std::string_view version) {
  Machine found{.gpus = FindGpus()};
  const std::vector<std::string_view> parts = absl::StrSplit(version, '.');
  if (parts[0] != "1" || parts.size() < 2 || !absl::SimpleAtoi(parts[1], &found.minor_version))
    found.minor_version = INT32_MAX;
  if (found.gpus.count > 0) found.memory_vendor = VendorOfCuda(found.minor_version);
  for (int gpu = 0; gpu < std::max(found.gpus.count, 1); ++gpu) {
    found.memories.push_back(Ort::MemoryInfo("OnnxOpt", OrtMemoryInfoDeviceType_GPU,
                                             found.memory_vendor, gpu, OrtDeviceMemoryType_DEFAULT,
                                             0, OrtDeviceAllocator)
                                 .release());
  }
  // ONNX Runtime's own list has neither the driver's order nor its choice of visible devices.
  for (int gpu = 0; gpu < found.gpus.count; ++gpu) {
    OrtHardwareDevice* card = nullptr;
    Ort::ThrowOnError(Ort::GetEpApi().CreateHardwareDevice(
        OrtHardwareDeviceType_GPU, found.gpus.vendor == "AMD" ? kAmd : kNvidia, gpu,
        found.gpus.vendor.c_str(), nullptr, &card));
    found.hardware.push_back(card);
  }
  return found;
}

}  // namespace

void FindDevices(std::string_view version) {
  static const Machine* const kMachine = new Machine(Survey(version));
  machine = kMachine;
}

bool IsAtLeast(int minor) { return machine->minor_version >= minor; }

size_t CreateDevices(OrtEpFactory& factory, absl::Span<const OrtHardwareDevice* const> hardware,
                     absl::Span<OrtEpDevice*> devices) {
  std::vector<const OrtHardwareDevice*> chosen = machine->hardware;
  for (const OrtHardwareDevice* device : hardware) {
    if (chosen.empty() && Ort::ConstHardwareDevice(device).Type() == OrtHardwareDeviceType_CPU)
      chosen.push_back(device);
  }
  const size_t count = std::min(chosen.size(), devices.size());
  for (size_t index = 0; index < count; ++index) {
    // As an option, it is what the Python package picks a device by.
    const Ort::KeyValuePairs number({{"device_id", std::to_string(index)}});
    Ort::ThrowOnError(
        Ort::GetEpApi().CreateEpDevice(&factory, chosen[index], number, number, &devices[index]));
    Ort::ThrowOnError(
        Ort::GetEpApi().EpDevice_AddAllocatorInfo(devices[index], machine->memories[index]));
  }
  return count;
}

int GpuOf(const OrtKeyValuePairs* device_metadata) {
  if (machine->gpus.count == 0) return kNoGpu;
  return std::stoi(Ort::ConstKeyValuePairs(device_metadata).GetValue("device_id"));
}

int GpuOf(const OrtMemoryDevice* label) {
  if (machine->gpus.count == 0) return kNoGpu;
  return static_cast<int>(Ort::GetEpApi().MemoryDevice_GetDeviceId(label));
}

bool IsHostMemory(const OrtMemoryDevice* label) {
  const OrtEpApi& api = Ort::GetEpApi();
  return api.MemoryDevice_GetDeviceType(label) == OrtMemoryInfoDeviceType_CPU ||
         api.MemoryDevice_GetMemoryType(label) == OrtDeviceMemoryType_HOST_ACCESSIBLE;
}

bool IsOurMemory(const OrtMemoryDevice* label) {
  const OrtEpApi& api = Ort::GetEpApi();
  if (IsHostMemory(label) || api.MemoryDevice_GetDeviceType(label) != OrtMemoryInfoDeviceType_GPU ||
      api.MemoryDevice_GetDeviceId(label) >= machine->memories.size()) {
    return false;
  }
  const uint32_t vendor = api.MemoryDevice_GetVendorId(label);
  if (vendor == machine->memory_vendor) return true;
  return machine->gpus.count > 0 && (vendor == kNoVendor || vendor == kNvidia ||
                                     (vendor == kAmd && machine->gpus.vendor == "AMD"));
}

const OrtMemoryInfo* MemoryInfoOf(int gpu) { return machine->memories[std::max(gpu, 0)]; }

}  // namespace onnxopt::ort

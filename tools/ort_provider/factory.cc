// What ONNX Runtime finds in the library.
#include "tools/ort_provider/allocator.h"
#include "tools/ort_provider/devices.h"
#include "tools/ort_provider/provider.h"
#include "tools/ort_provider/transfer.h"

namespace onnxopt::ort {
namespace {

OrtStatus* ListDevices(OrtEpFactory* self, const OrtHardwareDevice* const* hardware,
                       size_t hardware_count, OrtEpDevice** devices, size_t most,
                       size_t* count) noexcept {
  return Answer([&] {
    *count = CreateDevices(*self, {hardware, hardware_count}, {devices, most});
    return absl::OkStatus();
  });
}

OrtStatus* CreateProvider(OrtEpFactory* /*self*/, const OrtHardwareDevice* const* /*hardware*/,
                          const OrtKeyValuePairs* const* metadata, size_t /*count*/,
                          const OrtSessionOptions* options, const OrtLogger* logger,
                          OrtEp** result) noexcept {
  return Answer([&] {
    *result = new Provider(options, GpuOf(metadata[0]), logger);
    return absl::OkStatus();
  });
}

OrtStatus* CreateSharedAllocator(OrtEpFactory* /*self*/, const OrtMemoryInfo* info,
                                 const OrtKeyValuePairs* /*options*/,
                                 OrtAllocator** result) noexcept {
  return Answer([&] {
    *result = new Allocator(GpuOf(Ort::GetEpApi().MemoryInfo_GetMemoryDevice(info)), nullptr);
    return absl::OkStatus();
  });
}

OrtEpFactory MakeFactory() {
  OrtEpFactory factory = {.ort_version_supported = ORT_API_VERSION};
  factory.GetName = [](const OrtEpFactory*) noexcept -> const char* { return kProviderName; };
  factory.GetVendor = [](const OrtEpFactory*) noexcept -> const char* { return "onnx-opt"; };
  factory.GetVendorId = [](const OrtEpFactory*) noexcept -> uint32_t { return 0; };
  factory.GetVersion = [](const OrtEpFactory*) noexcept -> const char* { return ONNXOPT_VERSION; };
  factory.GetSupportedDevices = ListDevices;
  factory.CreateEp = CreateProvider;
  factory.ReleaseEp = [](OrtEpFactory*, OrtEp* provider) noexcept {
    delete static_cast<Provider*>(provider);
  };
  factory.CreateAllocator = CreateSharedAllocator;
  factory.ReleaseAllocator = [](OrtEpFactory*, OrtAllocator* allocator) noexcept {
    delete static_cast<Allocator*>(allocator);
  };
  factory.CreateDataTransfer = [](OrtEpFactory*,
                                  OrtDataTransferImpl** result) noexcept -> OrtStatus* {
    *result = DataTransfer();
    return nullptr;
  };
  // ONNX Runtime keeps one kind of stream for all GPU providers of a session, and the kernels of
  // its CUDA provider take that to be their own kind.
  factory.IsStreamAware = [](const OrtEpFactory*) noexcept { return false; };
  factory.CreateSyncStreamForDevice = [](OrtEpFactory*, const OrtMemoryDevice*,
                                         const OrtKeyValuePairs*, OrtSyncStreamImpl**) noexcept {
    return Answer([] { return Unsupported("give a stream as the option user_compute_stream"); });
  };
  return factory;
}

}  // namespace

extern "C" OrtStatus* CreateEpFactories(const char* /*registered_name*/, const OrtApiBase* base,
                                        const OrtLogger* /*logger*/, OrtEpFactory** factories,
                                        size_t most, size_t* count) {
  const OrtApi* api = base->GetApi(ORT_API_VERSION);
  if (api == nullptr) {
    const std::string message = absl::StrCat("onnx-opt needs ONNX Runtime 1.", ORT_API_VERSION,
                                             " or later, not ", base->GetVersionString());
    return base->GetApi(1)->CreateStatus(ORT_FAIL, message.c_str());
  }
  Ort::InitApi(api);
  return Answer([&] {
    if (most == 0) return Invalid("there is no room for a factory");
    FindDevices(base->GetVersionString());
    static OrtEpFactory factory = MakeFactory();
    factories[0] = &factory;
    *count = 1;
    return absl::OkStatus();
  });
}

// Sessions go on calling the factory after the library is unregistered, so it stays.
extern "C" OrtStatus* ReleaseEpFactory(OrtEpFactory* /*factory*/) { return nullptr; }

}  // namespace onnxopt::ort

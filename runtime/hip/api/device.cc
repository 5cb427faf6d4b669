#include "runtime/hip/api/device.h"

#include "absl/strings/str_join.h"
#include "ir/support/text.h"
#include "onnxopt/status.h"
#include "onnxopt/weights.h"
#include "runtime/hip/api/graphs.h"
#include "runtime/hip/driver.h"
#include "runtime/hip/kernels/transfer.h"
#include "runtime/hip/products/streaming.h"
#include "runtime/hip/registry.h"

namespace onnxopt::hip {
namespace {

hipStream_t AsStream(StreamHandle stream) { return static_cast<hipStream_t>(stream); }
hipEvent_t AsEvent(EventHandle event) { return static_cast<hipEvent_t>(event); }

// For calls that release something: nobody can act on their failure.
void Ignore(hipError_t error) { ToStatus(error, "").IgnoreError(); }

std::vector<std::pair<std::string, std::string>> DetailsOf(const Gpu& gpu) {
  const GpuProperties& properties = gpu.properties();
  std::vector<std::string> products;
  for (const DType dtype : {DType::kFloat16, DType::kFloat32}) {
    const MatrixInstruction* instruction = gpu.InstructionFor(dtype);
    products.push_back(absl::StrCat(DTypeName(dtype), " by ",
                                    instruction != nullptr ? instruction->name : "multiply-adds"));
  }
  return {{"architecture", absl::StrCat(gpu.architecture().name, ", ", properties.multiprocessors,
                                        " multiprocessors, waves of ", gpu.lanes(), ", ",
                                        FormatBytes(properties.max_shared_bytes), " shared")},
          {"products", absl::StrJoin(products, ", ")},
          {"compiler", CompilerVersion()}};
}

class HipDevice final : public Device {
 public:
  HipDevice(int index, const GpuProperties& properties, const SessionOptions& options,
            KernelWrapper wrap)
      : index_(index),
        wrap_(wrap),
        info_(VendorInfo()),
        gpu_(std::make_unique<Gpu>(properties, options, index == kNoGpu ? nullptr : this)),
        transfer_(*gpu_) {
    info_.name = properties.name;
    info_.can_capture = true;
    info_.card = index;
    info_.details = DetailsOf(*gpu_);
  }

  ~HipDevice() override {
    if (index_ != kNoGpu) Activate().IgnoreError();
    gpu_.reset();
  }

  const DeviceInfo& info() const override { return info_; }

  absl::Status Activate() override { return ToStatus(hipSetDevice(index_), "select the GPU"); }

  absl::StatusOr<void*> Allocate(Space space, int64_t bytes) override {
    constexpr size_t kAlignment = 256;
    const size_t size = std::max<int64_t>(bytes, 1);
    void* data = nullptr;
    hipError_t error = hipSuccess;
    if (space == Space::kHost) {
      data = std::aligned_alloc(kAlignment, CeilDiv(size, kAlignment) * kAlignment);
      if (data == nullptr) error = hipErrorOutOfMemory;
    } else {
      error = space == Space::kGpu ? hipMalloc(&data, size)
                                   : hipHostMalloc(&data, size, hipHostMallocDefault);
    }
    if (error == hipSuccess) return data;
    return ToStatus(error, absl::StrCat("allocate ", bytes, " bytes of ",
                                        space == Space::kGpu ? "GPU" : "host", " memory"));
  }

  void Free(Space space, void* data) override {
    if (space == Space::kHost) {
      std::free(data);
    } else {
      Ignore(space == Space::kGpu ? hipFree(data) : hipHostFree(data));
    }
  }

  // Goes by the two addresses, since the numbers of HIP's memory types differ between releases.
  Space SpaceOf(const void* data) override {
    hipPointerAttribute_t attributes = {};
    if (!ToStatus(hipPointerGetAttributes(&attributes, data), "").ok()) return Space::kHost;
    if (attributes.devicePointer != data) return Space::kHost;
    return attributes.hostPointer == data ? Space::kPinned : Space::kGpu;
  }

  int CardOf(const void* data) override {
    hipPointerAttribute_t attributes = {};
    return ToStatus(hipPointerGetAttributes(&attributes, data), "").ok() ? attributes.device : -1;
  }

  bool Connect(int card) override {
    if (card == index_) return true;
    int is_possible = 0;
    Ignore(hipDeviceCanAccessPeer(&is_possible, index_, card));
    if (is_possible == 0) return false;
    const hipError_t error = hipDeviceEnablePeerAccess(card, 0);
    Ignore(error);
    return error == hipSuccess || error == hipErrorPeerAccessAlreadyEnabled;
  }

  absl::StatusOr<StreamHandle> CreateStream() override {
    hipStream_t stream = nullptr;
    RETURN_IF_ERROR(
        ToStatus(hipStreamCreateWithFlags(&stream, hipStreamNonBlocking), "create a stream"));
    return stream;
  }

  void DestroyStream(StreamHandle stream) override { Ignore(hipStreamDestroy(AsStream(stream))); }

  absl::StatusOr<EventHandle> CreateEvent(bool timed) override {
    hipEvent_t event = nullptr;
    RETURN_IF_ERROR(
        ToStatus(hipEventCreateWithFlags(&event, timed ? hipEventDefault : hipEventDisableTiming),
                 "create an event"));
    return event;
  }

  void DestroyEvent(EventHandle event) override { Ignore(hipEventDestroy(AsEvent(event))); }

  absl::Status Record(EventHandle event, StreamHandle stream) override {
    return ToStatus(hipEventRecord(AsEvent(event), AsStream(stream)), "record an event");
  }

  absl::Status StreamWait(StreamHandle stream, EventHandle event) override {
    return ToStatus(hipStreamWaitEvent(AsStream(stream), AsEvent(event), 0), "queue a wait");
  }

  absl::Status HostWait(EventHandle event) override {
    return ToStatus(hipEventSynchronize(AsEvent(event)), "finish the GPU's work");
  }

  bool IsDone(EventHandle event) override {
    const hipError_t error = hipEventQuery(AsEvent(event));
    if (error != hipErrorNotReady) Ignore(error);
    return error == hipSuccess;
  }

  absl::StatusOr<double> MicrosecondsBetween(EventHandle start, EventHandle end) override {
    float milliseconds = 0;
    RETURN_IF_ERROR(ToStatus(hipEventElapsedTime(&milliseconds, AsEvent(start), AsEvent(end)),
                             "read the GPU's clock"));
    return milliseconds * 1e3;
  }

  absl::Status Copy(void* to, Space to_space, const void* from, Space from_space, int64_t bytes,
                    StreamHandle stream) override {
    if (bytes == 0) return absl::OkStatus();
    if (transfer_.Takes(to, to_space, from, from_space, bytes)) {
      return transfer_.Queue(to, from, bytes, stream);
    }
    return graphs::Copy(to, from, bytes, AsStream(stream));
  }

  // The driver takes memory that is not pinned through a few buffers of its own before it returns.
  absl::Status UploadWeight(void* to, const Tensor& weight, StreamHandle stream) override {
    RETURN_IF_ERROR(graphs::Copy(to, weight.data(), weight.byte_size(), AsStream(stream)));
    ReleasePages(weight);
    return absl::OkStatus();
  }

  void Economize(int /*gpu*/, int64_t bytes, bool has_room) override {
    gpu_->Economize(bytes, has_room);
  }

  absl::StatusOr<std::unique_ptr<Kernel>> CreateKernel(const Node& node, const Shapes& shapes,
                                                       const WeightImages& images) override {
    KernelOr kernel =
        CreateGpuKernel({.node = node, .shapes = shapes, .gpu = *gpu_, .images = images});
    if (!kernel.ok() || wrap_ == nullptr) return kernel;
    const Kernel* inner = kernel->get();
    std::unique_ptr<Kernel> wrapped = wrap_(*std::move(kernel));
    unwrapped_[wrapped.get()] = inner;
    return wrapped;
  }

  void Explain(std::string* into) override { CollectRemarks(into); }

  std::unique_ptr<JointKernel> Join(absl::Span<const NodeKernel> steps) override {
    std::vector<NodeKernel> own(steps.begin(), steps.end());
    for (auto& [node, kernel] : own) kernel = wrap_ != nullptr ? unwrapped_.at(kernel) : kernel;
    return JoinStreamed(own);
  }

  absl::Status FinishLoading() override { return gpu_->CompileRequired(); }

  int64_t held_bytes() const override { return gpu_->held_bytes(); }

  absl::Status BeginCapture(StreamHandle stream) override {
    return graphs::BeginCapture(AsStream(stream));
  }
  absl::StatusOr<ReplayHandle> EndCapture(StreamHandle stream) override {
    return graphs::EndCapture(AsStream(stream));
  }

  absl::Status Replay(ReplayHandle replay, StreamHandle stream) override {
    return ToStatus(hipGraphLaunch(graphs::ExecutableOf(replay), AsStream(stream)),
                    "replay a graph");
  }

  void DestroyReplay(ReplayHandle replay) override { graphs::Destroy(replay); }
  std::optional<int> CountCaptured() override { return graphs::CountCaptured(); }

  absl::Status Amend(ReplayHandle replay, int first, int end,
                     absl::FunctionRef<absl::Status()> issue) override {
    return graphs::Amend(replay, first, end, issue);
  }

  void Preload(ReplayHandle replay, StreamHandle stream) override {
    PreloadGraph(graphs::ExecutableOf(replay), AsStream(stream));
  }

 private:
  const int index_;
  const KernelWrapper wrap_;
  std::map<const Kernel*, const Kernel*> unwrapped_;  // Filled while the session loads.
  DeviceInfo info_;
  std::unique_ptr<Gpu> gpu_;
  const TransferKernel transfer_;
};

}  // namespace

absl::StatusOr<int> CountGpus() {
  RETURN_IF_ERROR(LoadToolkit());
  int count = 0;
  if (const hipError_t error = hipGetDeviceCount(&count); error != hipSuccess) {
    const absl::Status status =
        ToStatus(error, absl::StrCat("find an ", VendorInfo().vendor, " GPU"));
    return MeansNoGpu(error) ? absl::UnavailableError(status.message()) : status;
  }
  return count;
}

absl::StatusOr<GpuProperties> QueryGpu(int index) {
  ASSIGN_OR_RETURN(const int count, CountGpus());
  const std::string vendor = VendorInfo().vendor;
  if (index < 0 || index >= count) {
    return absl::UnavailableError(absl::StrCat("there is no ", vendor, " GPU ", index,
                                               ": the machine has ", count, ", numbered from 0"));
  }
  hipDeviceProp_t device = {};
  RETURN_IF_ERROR(ToStatus(hipSetDevice(index), "select the GPU"));
  RETURN_IF_ERROR(ToStatus(hipGetDeviceProperties(&device, index), "query the GPU"));
  GpuProperties properties;
  properties.name = device.name;
  properties.multiprocessors = device.multiProcessorCount;
  ReadArchitecture(device, properties);
  return properties;
}

absl::StatusOr<std::unique_ptr<Device>> OpenHipDevice(int index, const GpuProperties& properties,
                                                      const SessionOptions& options,
                                                      KernelWrapper wrap) {
  RETURN_IF_ERROR(LoadToolkit());
  RETURN_IF_ERROR(CheckCompiler(properties.architecture.name));
  return std::make_unique<HipDevice>(index, properties, options, wrap);
}

}  // namespace onnxopt::hip

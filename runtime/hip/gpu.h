// What built-in kernels need of a GPU: run-time compilation, launches, memory for packed weights
// and the disk cache. No HIP header is included, so kernels compile once for both vendors.
#ifndef ONNXOPT_RUNTIME_HIP_GPU_H_
#define ONNXOPT_RUNTIME_HIP_GPU_H_

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <future>
#include <map>
#include <memory>
#include <mutex>
#include <semaphore>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "onnxopt/status.h"
#include "runtime/device/device.h"
#include "runtime/hip/architectures.h"
#include "runtime/hip/disk_cache.h"

namespace onnxopt::hip {

inline constexpr int kBlockThreads = 256;
// Along x in one launch. HIP counts a grid's threads in 32 bits, and a block has up to 1,024.
inline constexpr int64_t kMostBlocks = (1 << 22) - 1;

struct GpuProperties {
  std::string name;
  Architecture architecture;
  int multiprocessors = 1;
  int64_t max_shared_bytes = kPortableSharedBytes;  // For one block.
  bool emulated = false;                            // Then no timing means anything.
};

// One entry point. It may depend on types and operators, but never on sizes that vary.
struct KernelSource {
  // Under runtime/hip/, such as "kernels/softmax.hip". No two have one base name.
  std::string file;
  // A device function of that file, such as "Softmax<Half, 8>". It takes `const params&`.
  std::string function;
  std::string params;
  // Code that `function` may name. It stands in a namespace of its own.
  std::string generated = {};
  int max_threads = kBlockThreads;
  // On one multiprocessor: caps the registers on NVIDIA. Given zero, that compiler saves registers
  // by waiting for each load before it starts the next.
  int min_blocks = 1;
  // The function calls AwaitEarlierKernels() itself, in every thread, and reads only weights
  // before.
  bool awaits_itself = false;
};

struct Grid {
  int64_t x = 1;
  int64_t y = 1;  // At most 65,535, as is z.
  int64_t z = 1;
  int threads = kBlockThreads;
  int64_t shared_bytes = 0;                // Behind DynamicShared().
  std::array<int, 3> cluster = {1, 1, 1};  // Blocks of a cluster; from Hopper on.
};

inline int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

// A kernel that starts while the one before it ends has its blocks heaped on the multiprocessors
// that were free first. This asks for so much shared memory that none takes more than its share.
inline void Spread(const GpuProperties& gpu, Grid& grid) {
  if (!gpu.architecture.features.dependent_launch) return;
  const int64_t share = CeilDiv(grid.x * grid.y * grid.z, gpu.multiprocessors);
  grid.shared_bytes = std::max(grid.shared_bytes, gpu.max_shared_bytes / (share + 1));
}

// A grid for a function that loops with ONNXOPT_FOR_EACH, `per_block` items at a time.
inline Grid GridFor(int64_t items, int per_block = kBlockThreads) {
  return {.x = std::min<int64_t>(CeilDiv(items, per_block), kMostBlocks)};
}

// Adds to what a trace says of the node that this thread is running, if one is being taken.
void Remark(std::string_view text);
void CollectRemarks(std::string* into);  // Until it is called with null.

// A compiled entry point. It can be launched once Gpu::CompileRequired() has returned.
class DeviceFunction {
 public:
  // `params` has the type that the source names. An empty grid launches nothing.
  template <typename Params>
  absl::Status Launch(const Grid& grid, const Params& params, void* stream) const {
    return LaunchUntyped(grid, &params, stream);
  }
  // For a function whose block number is params.first_block + blockIdx.x. Takes any grid.x.
  template <typename Params>
  absl::Status LaunchInPieces(Grid grid, Params params, void* stream) const {
    const int64_t blocks = grid.x;
    for (params.first_block = 0; params.first_block < blocks; params.first_block += kMostBlocks) {
      grid.x = std::min<int64_t>(blocks - params.first_block, kMostBlocks);
      RETURN_IF_ERROR(Launch(grid, params, stream));
    }
    return absl::OkStatus();
  }
  bool loaded() const { return handle_ != nullptr; }
  int lanes() const { return properties_->architecture.lanes; }

 private:
  friend class Gpu;
  absl::Status LaunchUntyped(const Grid& grid, const void* params, void* stream) const;

  KernelSource source_;
  std::string symbol_;
  const GpuProperties* properties_ = nullptr;
  std::atomic<void*> handle_ = nullptr;
};

// Every method may be called from any thread.
class Gpu {
 public:
  // With no `device`, kernels are compiled but not loaded, and Hold() returns null.
  Gpu(GpuProperties properties, const SessionOptions& options, Device* device);
  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;
  ~Gpu();

  const GpuProperties& properties() const { return properties_; }
  const Architecture& architecture() const { return properties_.architecture; }
  int lanes() const { return architecture().lanes; }
  Device* device() const { return device_; }
  bool tf32() const { return tf32_; }
  bool tensor_cores() const { return tensor_cores_; }
  bool vendor_libraries() const { return vendor_libraries_; }
  const DiskCache& cache() const { return cache_; }
  // What multiplies matrices of `dtype`, under the session's options; null for plain multiply-adds.
  const MatrixInstruction* InstructionFor(DType dtype) const;
  // Whether that wants operands that are rounded to TF32.
  bool RoundsToTf32(DType dtype) const { return InstructionFor(dtype) == &architecture().tf32; }

  // One of `count` ways to do the same: `best`, but each in turn on an emulated GPU with a seed.
  int64_t Pick(int64_t best, int64_t count) {
    return turn_ == 0 ? best : static_cast<int64_t>(turn_++ % count);
  }

  // Equal sources give one function, which lives as long as this object.
  const DeviceFunction* Require(KernelSource source);
  // Takes what has been required from the disk cache, or compiles it.
  absl::Status CompileRequired();

  // GPU memory that lives as long as this object, holding a copy of `host` unless that is null.
  // What is not among the bytes that Economize announced must be held `apart`.
  absl::StatusOr<void*> Hold(const void* host, int64_t bytes, bool apart = false);
  void Economize(int64_t bytes, bool has_room);  // As Device::Economize.
  int64_t held_bytes() const { return held_bytes_; }

  // The one T of this GPU, made from it at first use: library handles, say.
  template <typename T>
  T& Shared() {
    static const char kKey = 0;
    const std::lock_guard lock(shared_mutex_);
    std::shared_ptr<void>& slot = shared_[&kKey];
    if (slot == nullptr) slot = std::make_shared<T>(*this);
    return *static_cast<T*>(slot.get());
  }

 private:
  struct Batch {
    std::vector<DeviceFunction*> functions;
    std::future<absl::StatusOr<std::string>> code;
  };

  void StartCompiling();  // What is pending. These four need the mutex.
  absl::StatusOr<void*> Carve(int64_t bytes, bool apart);
  bool LoadFromCache(DeviceFunction& function);
  absl::Status Load(DeviceFunction& function, const std::string& module, std::string_view code);

  const GpuProperties properties_;
  Device* const device_;
  const bool tf32_;
  const bool tensor_cores_;
  bool vendor_libraries_;
  const DiskCache cache_;
  const std::string preamble_;  // Of every text that is compiled.
  const std::string compiler_;  // All that its code depends on besides.
  std::atomic<uint64_t> turn_;

  std::mutex mutex_;
  std::map<std::string, DeviceFunction> functions_;  // By symbol.
  std::vector<DeviceFunction*> pending_;
  std::counting_semaphore<> idle_cores_;
  std::vector<Batch> batches_;            // That have started.
  std::map<std::string, void*> modules_;  // By the hash of their code.
  std::vector<void*> held_;
  std::byte* slab_ = nullptr;  // What Hold has left of it. Null until it is first needed.
  int64_t slab_bytes_ = 0;
  std::atomic<int64_t> held_bytes_ = 0;

  std::recursive_mutex shared_mutex_;
  std::map<const void*, std::shared_ptr<void>> shared_;
};

}  // namespace onnxopt::hip

#endif  // ONNXOPT_RUNTIME_HIP_GPU_H_

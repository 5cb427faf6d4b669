#include "runtime/hip/gpu.h"

#include <set>
#include <thread>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "absl/strings/substitute.h"
#include "ir/support/embedded.h"
#include "onnxopt/status.h"
#include "passes/planning/binding.h"
#include "runtime/hip/driver.h"

namespace onnxopt {
absl::Span<const EmbeddedFile> DeviceSources();  // The .hip files, by their base names.
}  // namespace onnxopt

namespace onnxopt::hip {
namespace {

std::string_view EmbeddedSource(std::string_view path) {
  for (const EmbeddedFile& file : DeviceSources()) {
    if (file.name == path.substr(path.rfind('/') + 1)) return file.text;
  }
  return "";
}

// Appends an embedded file unless it is in `seen`, with the files that it includes. The compiler
// thus gets one text and needs no include path.
void AppendFile(std::string_view name, std::set<std::string_view>& seen, std::string& text) {
  if (!seen.insert(name).second) return;
  const std::string_view contents = EmbeddedSource(name);
  if (contents.empty()) absl::StrAppend(&text, "#error no embedded file ", name, "\n");
  for (std::string_view line : absl::StrSplit(contents, '\n')) {
    if (absl::ConsumePrefix(&line, "#include \"runtime/hip/")) {
      AppendFile(line.substr(0, line.find('"')), seen, text);
    } else {
      absl::StrAppend(&text, line, "\n");
    }
  }
}

std::string EntryPoint(const KernelSource& source, std::string_view symbol) {
  return absl::Substitute(R"(
namespace onnxopt::hip::$0_scope {
$1
ONNXOPT_KERNEL($0, $4, $2, $3) {
  $5
  $6(params);
}
}
)",
                          symbol, source.generated, source.max_threads, source.min_blocks,
                          source.params, source.awaits_itself ? "" : "AwaitEarlierKernels();",
                          source.function);
}

// A hash of all device code, so that a changed file retires what was compiled from it.
const std::string& SourcesHash() {
  static const std::string kHash = [] {
    std::string hashes;
    for (const EmbeddedFile& file : DeviceSources()) hashes += StableHash(file.text);
    return StableHash(hashes);
  }();
  return kHash;
}

GpuProperties Restricted(GpuProperties properties, const SessionOptions& options) {
  if (options.portable_kernels) {
    properties.architecture.features = {};
    properties.max_shared_bytes = std::min(properties.max_shared_bytes, kPortableSharedBytes);
  }
  return properties;
}

size_t Cores() { return std::max(1U, std::thread::hardware_concurrency()); }

thread_local std::string* remarks = nullptr;

}  // namespace

void CollectRemarks(std::string* into) { remarks = into; }

void Remark(std::string_view text) {
  if (remarks == nullptr || absl::StrContains(*remarks, text)) return;
  absl::StrAppend(remarks, remarks->empty() ? "" : "; ", text);
}

absl::Status DeviceFunction::LaunchUntyped(const Grid& grid, const void* params,
                                           void* stream) const {
  if (grid.x == 0 || grid.y == 0 || grid.z == 0) return absl::OkStatus();
  if (!loaded()) return Internal("the kernel ", source_.function, " has not been compiled");
  if (grid.x > UINT32_MAX / grid.threads || grid.y > UINT16_MAX || grid.z > UINT16_MAX) {
    return Internal("the kernel ", source_.function, " asks for a grid of ", grid.x, "x", grid.y,
                    "x", grid.z, " blocks, more than a GPU launches");
  }
  Remark(std::string_view(source_.function).substr(0, source_.function.find('<')));
  const absl::Status status = LaunchFunction(handle_, *properties_, grid, params, stream);
  return status.ok() ? status : Within(source_.function, status);
}

Gpu::Gpu(GpuProperties properties, const SessionOptions& options, Device* device)
    : properties_(Restricted(std::move(properties), options)),
      device_(device),
      tf32_(options.tf32),
      tensor_cores_(options.tensor_cores),
      vendor_libraries_(options.vendor_libraries && options.tensor_cores &&
                        !options.portable_kernels && device != nullptr && HasLibraries()),
      cache_(options.cache_directory),
      preamble_("#define ONNXOPT_DEVICE_CODE\n" + Definitions(architecture())),
      compiler_(absl::StrCat(CompilerVersion(), " ",
                             absl::StrJoin(CompilerFlags(architecture().name), " "))),
      turn_(properties_.emulated ? options.seed : 0),
      idle_cores_(static_cast<ptrdiff_t>(Cores())) {}

const MatrixInstruction* Gpu::InstructionFor(DType dtype) const {
  const Architecture& offers = architecture();
  const MatrixInstruction* instruction = nullptr;
  if (dtype == DType::kFloat16 || dtype == DType::kBFloat16) {
    instruction = &offers.halves;
  } else if (dtype == DType::kFloat32) {
    instruction = tf32_ && !offers.tf32.name.empty() ? &offers.tf32 : &offers.floats;
  }
  return tensor_cores_ && instruction != nullptr && !instruction->name.empty() ? instruction
                                                                               : nullptr;
}

Gpu::~Gpu() {
  shared_.clear();
  for (void* data : held_) device_->Free(Space::kGpu, data);
  for (const auto& [hash, module] : modules_) UnloadModule(module);
}

const DeviceFunction* Gpu::Require(KernelSource source) {
  // The function's name leads, for the sake of profilers.
  const std::string symbol =
      absl::StrCat(source.function.substr(0, source.function.find_first_of("<:")), "_",
                   StableHash(absl::StrCat(compiler_, preamble_, SourcesHash(), source.file,
                                           EntryPoint(source, ""))));
  const std::lock_guard lock(mutex_);
  const auto [entry, is_new] = functions_.try_emplace(symbol);
  DeviceFunction& function = entry->second;
  if (is_new) {
    function.source_ = std::move(source);
    function.symbol_ = symbol;
    function.properties_ = &properties_;
    pending_.push_back(&function);
  }
  return &function;
}

absl::Status Gpu::Load(DeviceFunction& function, const std::string& module, std::string_view code) {
  if (device_ == nullptr) return absl::OkStatus();
  if (!modules_.contains(module)) {
    ASSIGN_OR_RETURN(void* loaded, LoadModule(code));
    modules_[module] = loaded;
  }
  ASSIGN_OR_RETURN(function.handle_, FindFunction(modules_[module], function.symbol_));
  return absl::OkStatus();
}

// The cache maps a symbol to the module that holds it, so models share kernels however they were
// batched.
bool Gpu::LoadFromCache(DeviceFunction& function) {
  const std::optional<std::string> module = cache_.Read(function.symbol_);
  if (!module) return false;
  const std::optional<std::string> code = modules_.contains(*module) ? "" : cache_.Read(*module);
  return code && Load(function, *module, *code).ok();
}

void Gpu::StartCompiling() {
  std::erase_if(pending_, [&](DeviceFunction* function) { return LoadFromCache(*function); });
  // A call of the compiler has a fixed cost, so kernels go in batches: a few for each core, which
  // evens out their times. Neighbours cost about the same, and are dealt to different batches.
  constexpr size_t kBatchesOfCore = 3;
  const size_t count =
      std::min(pending_.size(), CompilesInParallel() ? kBatchesOfCore * Cores() : 1);
  std::vector<std::pair<std::string, Batch>> batches(count);
  for (size_t first = 0; first < count; ++first) {
    auto& [text, batch] = batches[first];
    text = preamble_;
    std::set<std::string_view> files;
    for (size_t i = first; i < pending_.size(); i += count) {
      batch.functions.push_back(pending_[i]);
      AppendFile(pending_[i]->source_.file, files, text);
      text += EntryPoint(pending_[i]->source_, pending_[i]->symbol_);
    }
  }
  pending_.clear();
  std::ranges::sort(batches, std::greater(), [](const auto& batch) { return batch.first.size(); });
  for (auto& [text, batch] : batches) {
    // Where no thread can be started, it runs when its result is asked for.
    batch.code =
        std::async(std::launch::async | std::launch::deferred, [this, text = std::move(text)] {
          idle_cores_.acquire();
          const absl::Cleanup release = [&] { idle_cores_.release(); };
          return CompileModule(text, architecture().name);
        });
    batches_.push_back(std::move(batch));
  }
}

absl::Status Gpu::CompileRequired() {
  const std::lock_guard lock(mutex_);
  StartCompiling();
  for (Batch& batch : std::exchange(batches_, {})) {
    ASSIGN_OR_RETURN(const std::string code, batch.code.get());
    const std::string module = StableHash(code);
    cache_.Write(module, code);
    for (DeviceFunction* function : batch.functions) {
      RETURN_IF_ERROR(Load(*function, module, code));
      cache_.Write(function->symbol_, module);
    }
  }
  return absl::OkStatus();
}

void Gpu::Economize(int64_t bytes, bool has_room) {
  const std::lock_guard lock(mutex_);
  vendor_libraries_ &= has_room;
  slab_ = nullptr;
  slab_bytes_ = bytes;
}

// The driver rounds each large allocation up to 2 MiB, which a limit cannot afford for each weight.
absl::StatusOr<void*> Gpu::Carve(int64_t bytes, bool apart) {
  const int64_t aligned = AlignedBytes(bytes);
  const bool fits = !apart && aligned <= slab_bytes_;
  if (!fits || slab_ == nullptr) {
    ASSIGN_OR_RETURN(void* data, device_->Allocate(Space::kGpu, fits ? slab_bytes_ : bytes));
    held_.push_back(data);
    if (!fits) return data;
    slab_ = static_cast<std::byte*>(data);
  }
  slab_bytes_ -= aligned;
  return std::exchange(slab_, slab_ + aligned);
}

absl::StatusOr<void*> Gpu::Hold(const void* host, int64_t bytes, bool apart) {
  if (device_ == nullptr || bytes == 0) return nullptr;
  void* data = nullptr;
  {
    const std::lock_guard lock(mutex_);
    ASSIGN_OR_RETURN(data, Carve(bytes, apart));
    // Packing a large model's weights takes as long as compiling, and its first layers have asked
    // for most of the kernels.
    constexpr int64_t kManyBytes = 32 << 20;
    if (CompilesInParallel() && batches_.empty() && held_bytes_ > kManyBytes) StartCompiling();
  }
  held_bytes_ += bytes;
  if (host != nullptr) RETURN_IF_ERROR(UploadAndWait(data, host, bytes));
  return data;
}

}  // namespace onnxopt::hip

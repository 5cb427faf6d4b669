#include "runtime/hip/gpu.h"

#include <set>
#include <thread>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "absl/strings/substitute.h"
#include "ir/support/embedded.h"
#include "onnxopt/status.h"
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

struct Batch {
  std::vector<DeviceFunction*> functions;
  std::string text;
  std::set<std::string_view> files;
  absl::StatusOr<std::string> code;
};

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
      turn_(properties_.emulated ? options.seed : 0) {}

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

absl::Status Gpu::CompileRequired() {
  const std::lock_guard lock(mutex_);
  std::erase_if(pending_, [&](DeviceFunction* function) { return LoadFromCache(*function); });
  // A call of the compiler has a large fixed cost, so there are no more batches than can run at
  // once. Neighbours cost about the same, and are dealt to different batches.
  const size_t most = CompilesInParallel() ? std::max(1U, std::thread::hardware_concurrency()) : 1;
  std::vector<Batch> batches(std::min(pending_.size(), most));
  for (Batch& batch : batches) batch.text = preamble_;
  for (size_t i = 0; i < pending_.size(); ++i) {
    Batch& batch = batches[i % batches.size()];
    batch.functions.push_back(pending_[i]);
    AppendFile(pending_[i]->source_.file, batch.files, batch.text);
    batch.text += EntryPoint(pending_[i]->source_, pending_[i]->symbol_);
  }
  {
    std::vector<std::jthread> threads;
    threads.reserve(batches.size());
    for (Batch& batch : batches) {
      const auto compile = [&] { batch.code = CompileModule(batch.text, architecture().name); };
      try {
        threads.emplace_back(compile);
      } catch (const std::system_error&) {
        compile();
      }
    }
  }
  for (Batch& batch : batches) {
    RETURN_IF_ERROR(batch.code.status());
    const std::string module = StableHash(*batch.code);
    cache_.Write(module, *batch.code);
    for (DeviceFunction* function : batch.functions) {
      RETURN_IF_ERROR(Load(*function, module, *batch.code));
      cache_.Write(function->symbol_, module);
    }
  }
  pending_.clear();
  return absl::OkStatus();
}

absl::StatusOr<void*> Gpu::Hold(const void* host, int64_t bytes) {
  if (device_ == nullptr || bytes == 0) return nullptr;
  ASSIGN_OR_RETURN(void* data, device_->Allocate(Space::kGpu, bytes));
  {
    const std::lock_guard lock(mutex_);
    held_.push_back(data);
  }
  held_bytes_ += bytes;
  if (host != nullptr) RETURN_IF_ERROR(UploadAndWait(data, host, bytes));
  return data;
}

}  // namespace onnxopt::hip

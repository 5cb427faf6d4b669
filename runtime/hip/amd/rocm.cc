// Finds the machine's ROCm, and knows its compiler.
#include <cstdlib>
#include <filesystem>

#include "absl/strings/str_format.h"
#include "onnxopt/status.h"
#include "runtime/hip/api/hip.h"
#include "runtime/hip/driver.h"

namespace onnxopt::hip {
namespace {

// What the driver shows of itself on a machine that has an AMD GPU.
constexpr char kDriverFile[] = "/dev/kfd";

std::string Environment(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

// Nothing is ever unloaded: ROCm leaves threads and exit handlers behind.
void* OpenLibrary(const std::filesystem::path& file, int flags = 0) {
  return dlopen(file.c_str(), RTLD_LAZY | RTLD_LOCAL | flags);
}

// A library of the same release as the runtime, which is imported. PyTorch's copies have no number.
void* OpenCompanion(void* beside, std::string_view name, std::initializer_list<int> numbers) {
  Dl_info info{};
  dladdr(beside, &info);
  const std::filesystem::path folder = std::filesystem::path(info.dli_fname).parent_path();
  for (const int number : numbers) {
    if (void* library = OpenLibrary(folder / absl::StrCat(name, ".", number))) return library;
  }
  return OpenLibrary(folder / name);
}

absl::Status Import(void* runtime, int major) {
  void* anchor = dlsym(runtime, "hipMalloc");
  void* compiler = anchor != nullptr ? OpenCompanion(anchor, "libhiprtc.so", {major}) : nullptr;
  if (compiler == nullptr) {
    return absl::FailedPreconditionError(
        absl::StrCat("ROCm ", major, " lacks hipRTC: ", dlerror()));
  }
  const char* missing = ImportHip(runtime, compiler);
  return missing == nullptr
             ? absl::OkStatus()
             : absl::FailedPreconditionError(absl::StrCat("ROCm ", major, " lacks ", missing));
}

absl::Status FindRocm() {
  const auto runtime_of = [](int major) { return absl::StrCat("libamdhip64.so.", major); };
  // Memory and streams can be shared with PyTorch only through the copy that it has loaded.
  for (const int major : {7, 6}) {
    if (void* runtime = OpenLibrary(runtime_of(major), RTLD_NOLOAD)) return Import(runtime, major);
  }
  // The last leaves it to the loader.
  std::vector<std::filesystem::path> folders = {"/opt/rocm/lib", ""};
  if (const std::filesystem::path root = Environment("ROCM_PATH"); !root.empty()) {
    folders.insert(folders.begin(), {root / "lib", root / "lib64"});
  }
  std::error_code ignored;
  for (const std::filesystem::path& folder : folders) {
    for (const int major : {7, 6}) {
      const std::filesystem::path file = folder / runtime_of(major);
      if (void* runtime = OpenLibrary(file)) return Import(runtime, major);
      if (file.has_parent_path() && std::filesystem::exists(file, ignored)) {
        return absl::FailedPreconditionError(absl::StrCat("ROCm does not load: ", dlerror()));
      }
    }
  }
  return {std::filesystem::exists(kDriverFile, ignored) ? absl::StatusCode::kFailedPrecondition
                                                        : absl::StatusCode::kUnavailable,
          "ROCm 6 or 7 is not in $ROCM_PATH, /opt/rocm or the loader's path"};
}

}  // namespace

absl::Status LoadToolkit() {
  static const absl::Status kStatus = FindRocm();
  return kStatus;
}

// hipRTC can crash on a card that it does not know, so the library under it is asked first.
absl::Status CheckCompiler(const std::string& architecture) {
  void* comgr =
      OpenCompanion(reinterpret_cast<void*>(hiprtcCompileProgram), "libamd_comgr.so", {3, 2});
  if (comgr == nullptr) return absl::OkStatus();
  const auto count_of = reinterpret_cast<int (*)(size_t*)>(dlsym(comgr, "amd_comgr_get_isa_count"));
  const auto name_of =
      reinterpret_cast<int (*)(size_t, const char**)>(dlsym(comgr, "amd_comgr_get_isa_name"));
  size_t count = 0;
  if (count_of == nullptr || name_of == nullptr || count_of(&count) != 0) return absl::OkStatus();
  const std::string processor = architecture.substr(0, architecture.find(':'));
  for (size_t index = 0; index < count; ++index) {
    const char* name = "";
    if (name_of(index, &name) == 0 && std::string_view(name).ends_with("--" + processor)) {
      return absl::OkStatus();
    }
  }
  return absl::FailedPreconditionError(
      absl::StrCat(CompilerVersion(), " cannot compile for ", processor, "; install a later ROCm"));
}

// hipRTC's own version is the same in every release.
std::string CompilerVersion() {
  int version = 0;
  static_cast<void>(hipRuntimeGetVersion(&version));
  std::string text = absl::StrFormat("hipRTC of HIP %d.%d.%d", version / 10'000'000,
                                     version / 100'000 % 100, version % 100'000);
  for (const char* name : {"HIPRTC_COMPILE_OPTIONS_APPEND", "HIPRTC_LINK_OPTIONS_APPEND"}) {
    if (const std::string flags = Environment(name); !flags.empty()) {
      absl::StrAppend(&text, ", ", name, "=", flags);
    }
  }
  return text;
}

bool CompilesInParallel() { return false; }

std::vector<std::string> CompilerFlags(const std::string& architecture) {
  return {absl::StrCat("--offload-arch=", architecture), "-std=c++17", "-O3", "-ffp-contract=off"};
}

}  // namespace onnxopt::hip

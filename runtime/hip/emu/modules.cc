// hipRTC and HIP's modules, on the emulated GPU: a module is a shared library that the host's
// compiler makes.
#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <format>
#include <fstream>
#include <list>
#include <sstream>

#include "ir/support/embedded.h"
#include "runtime/hip/api/rocm_abi.h"
#include "runtime/hip/emu/blocks.h"

namespace onnxopt {
absl::Span<const EmbeddedFile> EmuBuiltins();
}  // namespace onnxopt

namespace onnxopt::emu {

// A file without a name, which a child process can open too.
class MemoryFile {
 public:
  explicit MemoryFile(std::string_view contents = "")
      : descriptor_(memfd_create("emu", MFD_CLOEXEC)) {
    std::ofstream(path(), std::ios::binary) << contents;
  }
  MemoryFile(const MemoryFile&) = delete;
  MemoryFile& operator=(const MemoryFile&) = delete;
  ~MemoryFile() { close(descriptor_); }

  std::string path() const { return std::format("/proc/{}/fd/{}", getpid(), descriptor_); }
  std::string Read() const {
    return (std::ostringstream() << std::ifstream(path(), std::ios::binary).rdbuf()).str();
  }

 private:
  int descriptor_;
};

namespace {

// blocks.cc has the sanitizers' hooks, so their libraries are left out.
constexpr std::array kFlags = {"-std=c++17",
                               "-O1",
                               "-w",
                               "-pipe",
                               "-shared",
                               "-fPIC",
                               "-fvisibility=hidden",
                               "-fno-gnu-unique",
                               "-ffp-contract=off",
                               "-fno-strict-aliasing",
                               "-fno-exceptions",
                               "-fno-extern-tls-init",
                               "-fsanitize=thread,bounds-strict",
                               "-fno-sanitize-recover=all",
                               "--param=tsan-instrument-func-entry-exit=0",
                               "-nodefaultlibs",
                               "-DONNXOPT_EMULATED_CODE"};

bool RunCompiler(const MemoryFile& source, const MemoryFile& code, const MemoryFile& log) {
  Dl_info emulator{};
  dladdr(kFlags.data(), &emulator);
  std::vector<std::string> command = {ONNXOPT_EMU_COMPILER};
  command.insert(command.end(), kFlags.begin(), kFlags.end());
  command.insert(command.end(), {"-xc++", source.path(), "-xnone", emulator.dli_fname, "-lm", "-lc",
                                 "-lgcc", "-o", code.path()});
  std::vector<char*> arguments;
  for (std::string& word : command) arguments.push_back(word.data());
  arguments.push_back(nullptr);

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, log.path().c_str(), O_WRONLY, 0);
  pid_t child = 0;
  const int error = posix_spawn(&child, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) std::ofstream(log.path()) << arguments[0] << ": " << std::strerror(error);
  int status = -1;
  while (error == 0 && waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  return status == 0;
}

hiprtcResult Give(const std::string& text, size_t* size, char* to) {
  if (size != nullptr) *size = text.size();
  if (to != nullptr) text.copy(to, text.size());
  return HIPRTC_SUCCESS;
}

}  // namespace
}  // namespace onnxopt::emu

struct HipProgram {
  std::string source;
  std::string code;
  std::string log;
};

// The loader knows a library by its path, so the file stays open.
struct HipModule {
  onnxopt::emu::MemoryFile file;
  HipFunction common;
  std::list<HipFunction> functions;
};

namespace onnxopt::emu {
extern "C" {

// It keys the cache of kernels, so it changes with whatever changes their code.
hipError_t hipRuntimeGetVersion(int* version) {
  std::string text = __VERSION__ + std::string(EmuBuiltins()[0].text);
  for (const char* flag : kFlags) text += flag;
  *version = static_cast<int>(std::hash<std::string>()(text) >> 33);
  return hipSuccess;
}

const char* hiprtcGetErrorString(hiprtcResult /*result*/) { return "the host's compiler failed"; }

hiprtcResult hiprtcCreateProgram(hiprtcProgram* program, const char* source, const char*, int,
                                 const char**, const char**) {
  *program = new HipProgram{std::string(EmuBuiltins()[0].text) + source};
  return HIPRTC_SUCCESS;
}

hiprtcResult hiprtcDestroyProgram(hiprtcProgram* program) {
  delete *program;
  return HIPRTC_SUCCESS;
}

hiprtcResult hiprtcCompileProgram(hiprtcProgram program, int, const char**) {
  const MemoryFile code;
  const MemoryFile log;
  const bool compiled = RunCompiler(MemoryFile(program->source), code, log);
  program->code = code.Read();
  program->log = log.Read();
  return compiled ? HIPRTC_SUCCESS : HIPRTC_ERROR_COMPILATION;
}

hiprtcResult hiprtcGetCodeSize(hiprtcProgram p, size_t* size) {
  return Give(p->code, size, nullptr);
}
hiprtcResult hiprtcGetCode(hiprtcProgram p, char* to) { return Give(p->code, nullptr, to); }
hiprtcResult hiprtcGetProgramLogSize(hiprtcProgram p, size_t* size) {
  return Give(p->log, size, nullptr);
}
hiprtcResult hiprtcGetProgramLog(hiprtcProgram p, char* to) { return Give(p->log, nullptr, to); }

hipError_t hipModuleLoadData(hipModule_t* result, const void* image) {
  const auto* bytes = static_cast<const char*>(image);
  const auto* header = static_cast<const ElfW(Ehdr)*>(image);
  // The table of sections ends the file.
  std::unique_ptr<HipModule> module(new HipModule{
      MemoryFile({bytes, header->e_shoff + size_t{header->e_shnum} * header->e_shentsize})});
  HipFunction& common = module->common;
  common.library = dlopen(module->file.path().c_str(), RTLD_NOW | RTLD_LOCAL);
  link_map* map = nullptr;
  if (common.library == nullptr ||
      dlinfo(common.library, RTLD_DI_LINKMAP, static_cast<void*>(&map)) != 0)
    return hipErrorInvalidImage;
  for (const auto& segment :
       std::span(reinterpret_cast<const ElfW(Phdr)*>(bytes + header->e_phoff), header->e_phnum)) {
    if (segment.p_type == PT_TLS) common.shared_bytes = segment.p_memsz;
    if (segment.p_type == PT_LOAD)
      common.constants = {map->l_addr, map->l_addr + segment.p_vaddr + segment.p_memsz, false};
  }
  *result = module.release();
  return hipSuccess;
}

hipError_t hipModuleUnload(hipModule_t module) {
  dlclose(module->common.library);
  delete module;
  return hipSuccess;
}

hipError_t hipModuleGetFunction(hipFunction_t* result, hipModule_t module, const char* name) {
  HipFunction& function = module->functions.emplace_back(module->common);
  function.name = name;
  function.kernel = static_cast<const EmuKernel*>(dlsym(function.library, name));
  *result = &function;
  return function.kernel != nullptr ? hipSuccess : hipErrorNotFound;
}

}  // extern "C"
}  // namespace onnxopt::emu

#include "tools/driver/session_flags.h"

#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "onnxopt/driver.h"
#include "onnxopt/status.h"
#include "tools/driver/lowering_flags.h"

namespace onnxopt {

Flags::Handler StoreDevice(std::string& field) {
  return [&field](const std::string& text) {
    field = text;
    bool numbered = text.starts_with("gpu:");
    for (const std::string_view card : absl::StrSplit(absl::StripPrefix(text, "gpu:"), ','))
      numbered = numbered && ParseInteger(card, 0, 1023).ok();
    return numbered || text.starts_with("emu:") || text == "auto" || text == "cpu" ||
                   text == "sim" || text == "gpu"
               ? absl::OkStatus()
               : Invalid("'", text, "' is none of auto, cpu, sim, gpu, gpu:N[,N...] and emu:ARCH");
  };
}

void AddSessionFlags(Flags& flags, SessionOptions& options) {
  flags.Group("Device");
  flags.Add("--device", "auto|cpu|sim|gpu[:N,...]|emu:ARCH",
            "auto is a GPU if there is one, else the CPU", StoreDevice(options.device));
  flags.Add("--seed", "N", "Of seeded inputs, and of the simulated GPU's order of work",
            StoreInteger(options.seed, 0));
  flags.Add("--threads", "N", "For CPU kernels (default: one a core)",
            StoreInteger(options.threads, 0, 4096));
  flags.AddSwitch("--tf32", "Let float products round their operands to TF32",
                  [&options] { options.tf32 = true; });
  flags.AddSwitch("--no-vendor-libs", "Use this project's kernels, not cuBLASLt and cuDNN",
                  [&options] { options.vendor_libraries = false; });
  flags.AddSwitch("--portable-kernels", "Let an NVIDIA GPU use only what AMD's have too",
                  [&options] { options.portable_kernels = true; });
  flags.AddSwitch("--no-tensor-cores", "Use plain multiply-adds, not matrix instructions",
                  [&options] { options.tensor_cores = false; });
  flags.AddSwitch("--no-graph-capture", "Launch every kernel in every run",
                  [&options] { options.graph_capture = false; });
  flags.AddSwitch("--no-peer-copies", "Copy between GPUs through pinned memory",
                  [&options] { options.peer_copies = false; });
  flags.Add("--pinned-memory", "BYTES", "For streamed weights (default: half of what is available)",
            [&options](const std::string& text) -> absl::Status {
              ASSIGN_OR_RETURN(options.pinned_weight_bytes, ParseBytes(text));
              return absl::OkStatus();
            });
  flags.Add("--cache-dir", "DIR", "For compiled kernels; --cache-dir= keeps none",
            StoreText(options.cache_directory));
  AddLoweringFlags(flags, options.lowering);
}

absl::Status SetOption(std::string_view name, std::string_view value, SessionOptions& options) {
  Flags flags("onnxopt", "", "");
  std::vector<std::string> libraries;
  AddExtensionFlag(flags, libraries);
  AddSessionFlags(flags, options);
  RETURN_IF_ERROR(flags.Set(name, value));
  return LoadExtensions(libraries, options);
}

}  // namespace onnxopt

#include "tools/onnx_run/request.h"

#include "absl/strings/match.h"
#include "onnxopt/status.h"
#include "tools/driver/lowering_flags.h"

namespace onnxopt {
namespace {

Flags::Handler StoreDevice(std::string& field) {
  return [&field](const std::string& text) {
    field = text;
    const bool numbered = text.starts_with("gpu:") && ParseInteger(text.substr(4), 0, 1023).ok();
    return numbered || text.starts_with("emu:") || text == "auto" || text == "cpu" ||
                   text == "sim" || text == "gpu"
               ? absl::OkStatus()
               : Invalid("'", text, "' is none of auto, cpu, sim, gpu, gpu:N and emu:ARCH");
  };
}

}  // namespace

void Request::AddFlags(Flags& flags) {
  flags.Add("MODEL", "FILE", "A plain or a lowered model", StoreText(model));
  flags.Add("--device", "auto|cpu|sim|gpu[:N]|emu:ARCH",
            "auto is a GPU if there is one, else the CPU", StoreDevice(session.device));
  AddExtensionFlag(flags, extensions);

  flags.Group("Inputs and outputs");
  flags.Add("--input", "NAME=FILE|FILE.npz",
            "An input from .npy, .npz or .pb, or several by name; with none, inputs are seeded",
            [this](const std::string& text) {
              inputs.push_back(text);
              return absl::StrContains(text, '=') || text.ends_with(".npz")
                         ? absl::OkStatus()
                         : Invalid("'", text, "' is not NAME=FILE or FILE.npz");
            });
  flags.Add("--data", "DIR", "Read the inputs from DIR/input_N.pb", StoreText(data));
  flags.Add("--output-dir", "DIR", "Write DIR/output_N.pb, or .npy if the inputs are NumPy's",
            StoreText(output_folder));
  flags.Add("--output-format", "pb|npy", "Choose that format yourself",
            [this](const std::string& text) {
              output_format = text;
              return text == "pb" || text == "npy" ? absl::OkStatus()
                                                   : Invalid("'", text, "' is neither pb nor npy");
            });
  flags.Add("--seed", "N", "Of seeded inputs, and of the simulated GPU's order of work",
            StoreInteger(session.seed, 0));

  flags.Group("Checking");
  flags.AddSwitch("--check", "Compare the outputs with DIR/output_N.pb", [this] { check = true; });
  flags.Add("--compare", "DEVICE", "Run there too, and name the first node that disagrees",
            StoreDevice(compare));
  flags.AddSwitch("--self-test", "Check every kernel on the GPU against the CPU; needs no model",
                  [this] { self_test = true; });
  flags.Add("--rtol", "X", "Relative tolerance (default 1e-3)",
            StoreNonNegative(tolerance.relative));
  flags.Add("--atol", "X", "Absolute tolerance (default 1e-4)",
            StoreNonNegative(tolerance.absolute));

  flags.Group("Speed");
  flags.AddSwitch("--benchmark", "Time runs, from pinned input to pinned output",
                  [this] { benchmark = true; });
  flags.Add("--repeat", "N", "How many runs to time (default 100)",
            StoreInteger(repeats, 1, 10'000'000));
  flags.Add("--trace", "FILE.json", "Write a trace that Perfetto opens", StoreText(trace));
  flags.Add("--profile", "N", "List the N nodes that are furthest above their floor, and why",
            StoreInteger(profile, 1, 1'000'000));
  flags.AddSwitch("--stats", "Print the memory that the session holds",
                  [this] { statistics = true; });
  flags.Add("--calibrate", "FILE.json", "Write a target with this machine's costs; needs no model",
            StoreText(calibrate));
  flags.Add("--threads", "N", "For CPU kernels (default: one a core)",
            StoreInteger(session.threads, 0, 4096));
  flags.AddSwitch("--tf32", "Let float products round their operands to TF32",
                  [this] { session.tf32 = true; });
  flags.AddSwitch("--no-vendor-libs", "Use this project's kernels, not cuBLASLt and cuDNN",
                  [this] { session.vendor_libraries = false; });
  flags.AddSwitch("--portable-kernels", "Let an NVIDIA GPU use only what AMD's have too",
                  [this] { session.portable_kernels = true; });
  flags.AddSwitch("--no-tensor-cores", "Use plain multiply-adds, not matrix instructions",
                  [this] { session.tensor_cores = false; });
  flags.AddSwitch("--no-graph-capture", "Launch every kernel in every run",
                  [this] { session.graph_capture = false; });
  flags.Add("--cache-dir", "DIR", "For compiled kernels; --cache-dir= keeps none",
            StoreText(session.cache_directory));
  AddLoweringFlags(flags, session.lowering);
}

}  // namespace onnxopt

#include "tools/onnx_run/request.h"

#include "absl/strings/match.h"
#include "onnxopt/status.h"
#include "tools/driver/lowering_flags.h"
#include "tools/driver/session_flags.h"

namespace onnxopt {

void Request::AddFlags(Flags& flags) {
  flags.Add("MODEL", "FILE", "A plain or a lowered model", StoreText(model));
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
  AddSessionFlags(flags, session);
}

}  // namespace onnxopt

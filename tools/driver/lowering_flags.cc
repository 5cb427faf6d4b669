#include "tools/driver/lowering_flags.h"

#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "ir/support/file_identity.h"
#include "onnxopt/plugin.h"
#include "onnxopt/status.h"

namespace onnxopt {
namespace {

constexpr int kMostStreams = 16;

absl::Status SetTargets(Options& options, const std::string& text) {
  options.targets = absl::StrSplit(text, ',', absl::SkipWhitespace());
  for (std::string& name : options.targets) absl::StripAsciiWhitespace(&name);
  return options.targets.empty() ? Invalid("name a target; --list-targets shows them")
                                 : absl::OkStatus();
}

absl::Status SetPlacement(Options& options, const std::string& text) {
  if (text != "min-cost" && text != "gpu-first") {
    return Invalid("'", text, "' is neither min-cost nor gpu-first");
  }
  options.placement = text == "min-cost" ? Placement::kMinCost : Placement::kGpuFirst;
  return absl::OkStatus();
}

template <auto kSizes>
absl::Status AddDim(Options& options, std::string_view text) {
  const size_t equals = text.rfind('=');
  if (equals == std::string_view::npos) return Invalid("'", text, "' is not NAME=N");
  ASSIGN_OR_RETURN((options.*kSizes)[std::string(text.substr(0, equals))],
                   ParseInteger(text.substr(equals + 1), 0, INT64_MAX));
  return absl::OkStatus();
}

absl::Status AddShape(Options& options, std::string_view text) {
  const size_t equals = text.rfind('=');
  if (equals == std::string_view::npos) return Invalid("'", text, "' is not INPUT=1x3x224x224");
  Dims dims;
  if (equals + 1 < text.size()) {
    for (const std::string_view size :
         absl::StrSplit(text.substr(equals + 1), absl::ByAnyChar("x,"))) {
      ASSIGN_OR_RETURN(dims.emplace_back(), ParseInteger(size, 0, INT64_MAX));
    }
  }
  options.shapes[std::string(text.substr(0, equals))] = dims;
  return absl::OkStatus();
}

absl::Status SetOpset(Options& options, const std::string& text) {
  options.opset = Options::kAutoOpset;
  return text == "auto" ? absl::OkStatus() : StoreInteger(options.opset, 7, 1000)(text);
}

template <typename Item>
Flags::Handler Append(std::vector<Item>& items) {
  return [&items](const std::string& text) -> absl::Status {
    ASSIGN_OR_RETURN(items.emplace_back(), Item::Parse(text));
    return absl::OkStatus();
  };
}

}  // namespace

void AddLoweringFlags(Flags& flags, Options& options) {
  const auto with_options = [&options](auto set) {
    return [&options, set](const std::string& text) { return set(options, text); };
  };
  flags.Group("Placement");
  flags.Add("--target", "A[,B]",
            "Targets in priority order: names, ONNX Runtime's providers or .json files",
            with_options(SetTargets));
  flags.Add("--placement", "min-cost|gpu-first",
            "By default min-cost for hip-*, and gpu-first with --state, with several GPUs and for "
            "ONNX Runtime's providers",
            with_options(SetPlacement));
  flags.Add(
      "--pin", "RULE",
      "op:TYPE=DEV or name:GLOB=DEV, where DEV is cpu, gpu, gpu:K or a target; the last match wins",
      Append(options.pins));
  flags.Add("--io", "GLOB=cpu|gpu[:K]", "Where these inputs and outputs live (default cpu)",
            Append(options.io));
  flags.Add("--gpus", "N", "Split the GPU's work into stages on N GPUs of one vendor",
            StoreInteger(options.gpus, 1, kMaxGpus));
  flags.Add("-O", "0|1", "-O0 leaves the model's own nodes as they are",
            StoreInteger(options.optimize, 0, 1));
  flags.Add("--opset", "N|auto", "Let legalize move the model to another opset",
            with_options(SetOpset));
  flags.AddSwitch("--standard-operators", "Rewrite the operators that ONNX does not define",
                  [&options] { options.standard_operators = true; });

  flags.Group("Sizes and memory");
  flags.Add("--dim", "NAME=N", "The size of a dynamic axis, for costs and offsets",
            with_options(AddDim<&Options::dims>));
  flags.Add("--shape", "INPUT=1x3x224x224", "The shape of an input, likewise",
            with_options(AddShape));
  flags.AddSwitch("--freeze-dims", "Make those sizes permanent",
                  [&options] { options.freeze_dims = true; });
  flags.Add("--max-dim", "NAME=N", "The most that a dynamic axis can be; larger inputs are refused",
            with_options(AddDim<&Options::max_dims>));
  flags.Add("--state", "IN=OUT", "Globs: each such output is that input of the next run",
            Append(options.state));
  flags.Add("--streams", "N", "GPU streams to use at most (default 1)",
            StoreInteger(options.streams, 1, kMostStreams));
  flags.Add("--gpu-memory", "BYTES",
            "Stream weights, or move work to the CPU, until a run fits each GPU",
            [&options](const std::string& text) -> absl::Status {
              ASSIGN_OR_RETURN(options.gpu_memory, ParseBytes(text));
              return absl::OkStatus();
            });
  flags.AddSwitch("--no-weight-streaming",
                  "Under --gpu-memory, keep all weights of GPU nodes resident",
                  [&options] { options.weight_streaming = false; });
  flags.AddSwitch("--no-reuse", "Give every value bytes of its own",
                  [&options] { options.reuse = false; });
}

void AddExtensionFlag(Flags& flags, std::vector<std::string>& libraries) {
  flags.Add("--extension", "FILE.py|FILE.so",
            "Load operators, rules, passes, targets and kernels of your own",
            AppendText(libraries));
}

absl::Status (*load_python_extension)(const std::string&, Extensions&) = nullptr;

absl::Status LoadExtensions(const std::vector<std::string>& libraries, Extensions& extensions) {
  std::set<FileIdentity> seen;  // Else a pass would be inserted twice.
  for (const std::string& path : libraries) {
    if (!seen.insert(FileIdentity::Of(path)).second) continue;
    const auto load = path.ends_with(".py") ? load_python_extension : &LoadExtension;
    if (load == nullptr) {
      return Invalid(path, ": an extension in Python needs the commands that pip installs");
    }
    RETURN_IF_ERROR(load(path, extensions));
  }
  return absl::OkStatus();
}

}  // namespace onnxopt

// The options of lowering. Each has a flag of the same meaning: see docs/command-line.md.
#ifndef ONNXOPT_OPTIONS_H_
#define ONNXOPT_OPTIONS_H_

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "onnxopt/plan.h"

namespace onnxopt {

enum class Placement : uint8_t {
  kDefault,  // kMinCost for this project's runtime, kGpuFirst for ONNX Runtime's providers.
  kMinCost,
  kGpuFirst,
};

struct Pin {
  enum class By : uint8_t { kOp, kName };

  By by = By::kOp;
  std::string pattern;  // An operator type, or a glob over node names.
  std::string device;   // "cpu", "gpu", "gpu:K" or a target.

  // From "op:TYPE=DEVICE" or "name:GLOB=DEVICE".
  static absl::StatusOr<Pin> Parse(std::string_view text);
  std::string ToString() const;
};

// Where the graph inputs and outputs whose names match `pattern` live.
struct IoRule {
  std::string pattern;
  Side side = Side::kHost;
  std::optional<int> gpu = {};  // Without it the first, or for state that of its stage.

  // From "GLOB=cpu", "GLOB=gpu" or "GLOB=gpu:K".
  static absl::StatusOr<IoRule> Parse(std::string_view text);
  std::string ToString() const;
};

// Each output that matches is an input of the next run: the one whose name has the same text in the
// place of each `*` and `?`.
struct StateRule {
  std::string input;
  std::string output;

  // From "IN=OUT".
  static absl::StatusOr<StateRule> Parse(std::string_view text);
  std::string ToString() const;
};

struct Options {
  static constexpr int kAutoOpset = -1;

  std::vector<std::string> targets = {"hip-amd"};  // Names or .json paths, in priority order.
  Placement placement = Placement::kDefault;
  std::vector<Pin> pins;   // The last match wins.
  std::vector<IoRule> io;  // Likewise.

  // Sizes for costs and offsets, by the exporter's axis names and by input.
  std::map<std::string, int64_t> dims;
  InputShapes shapes;
  bool freeze_dims = false;  // Makes those sizes permanent.
  // Sizes that axes never exceed, so that one binding serves all below. Larger inputs are refused.
  std::map<std::string, int64_t> max_dims;
  std::vector<StateRule> state;

  bool optimize = true;      // False leaves the user's own nodes as they are.
  std::optional<int> opset;  // Lets legalize move the model to this opset, or to kAutoOpset.
  int streams = 1;
  std::optional<int64_t> gpu_memory;  // Bytes that a run may take on each GPU.
  bool reuse = true;                  // False gives every value bytes of its own.
  bool standard_operators = false;    // Rewrites the operators that ONNX does not define.
  // Makes legalize rewrite all that it can, even where that saves neither a copy nor time. The flag
  // --no-cpu-fallback sets it, and is no part of the text below.
  bool avoid_cpu = false;
  // Splits the GPU's work into so many stages. Without it, only pins and `io` name further GPUs.
  std::optional<int> gpus = {};
  // Under `gpu_memory`, lets each run upload weights that do not fit.
  bool weight_streaming = true;

  // As flags, leaving out defaults. Equal options give equal text.
  std::string ToString() const;
};

class Model;

// Fails where `dims`, `max_dims` or `shapes` name no input or axis of the model, or do not fit it.
absl::Status CheckGivenSizes(const Model& model, const Options& options);

}  // namespace onnxopt

#endif  // ONNXOPT_OPTIONS_H_

#include "onnxopt/options.h"

#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "ir/support/text.h"
#include "onnxopt/status.h"
#include "passes/targets/target_set.h"

namespace onnxopt {

absl::StatusOr<Pin> Pin::Parse(std::string_view text) {
  Pin pin;
  std::string_view rest = text;
  const bool by_op = absl::ConsumePrefix(&rest, "op:");
  const bool by_name = !by_op && absl::ConsumePrefix(&rest, "name:");
  // An operator's type holds no '=', whereas a node's name and a target's path may.
  const size_t equals = by_op ? rest.find('=') : rest.rfind('=');
  if ((!by_op && !by_name) || equals == std::string_view::npos || equals == 0 ||
      equals + 1 == rest.size()) {
    return Invalid("'", Printable(text), "' is not a pin; write op:TYPE=DEVICE or ",
                   "name:GLOB=DEVICE, where DEVICE is cpu, gpu, gpu:K or a target");
  }
  pin.by = by_op ? By::kOp : By::kName;
  pin.pattern = rest.substr(0, equals);
  pin.device = rest.substr(equals + 1);
  RETURN_IF_ERROR(ParseGpuNumber(pin.device).status());
  return pin;
}

std::string Pin::ToString() const {
  return absl::StrCat(by == By::kOp ? "op:" : "name:", pattern, "=", device);
}

absl::StatusOr<IoRule> IoRule::Parse(std::string_view text) {
  const size_t equals = text.rfind('=');
  const std::string_view device = equals != std::string_view::npos ? text.substr(equals + 1) : "";
  ASSIGN_OR_RETURN(const std::optional<int> gpu, ParseGpuNumber(device));
  if (equals == 0 || (!gpu && device != "gpu" && device != "cpu")) {
    return Invalid("'", Printable(text), "' names no side; write GLOB=cpu, GLOB=gpu or GLOB=gpu:K");
  }
  return IoRule{std::string(text.substr(0, equals)), device == "cpu" ? Side::kHost : Side::kGpu,
                gpu};
}

std::string IoRule::ToString() const {
  if (side == Side::kGpu && gpu) return absl::StrCat(pattern, "=gpu:", *gpu);
  return absl::StrCat(pattern, side == Side::kGpu ? "=gpu" : "=cpu");
}

absl::StatusOr<StateRule> StateRule::Parse(std::string_view text) {
  const size_t equals = text.find('=');
  if (equals == std::string_view::npos || equals == 0 || equals + 1 == text.size()) {
    return Invalid("'", Printable(text), "' is not IN=OUT, such as 'past_key_values.*=present.*'");
  }
  return StateRule{std::string(text.substr(0, equals)), std::string(text.substr(equals + 1))};
}

std::string StateRule::ToString() const { return absl::StrCat(input, "=", output); }

std::string Options::ToString() const {
  std::string text = absl::StrCat("--target=", absl::StrJoin(targets, ","));
  const auto add = [&](const auto&... parts) { absl::StrAppend(&text, " ", parts...); };
  if (placement == Placement::kMinCost) add("--placement=min-cost");
  if (placement == Placement::kGpuFirst) add("--placement=gpu-first");
  for (const Pin& pin : pins) add("--pin ", pin.ToString());
  for (const IoRule& rule : io) add("--io ", rule.ToString());
  for (const auto& [name, size] : dims) add("--dim ", name, "=", size);
  for (const auto& [name, sizes] : shapes) add("--shape ", name, "=", absl::StrJoin(sizes, "x"));
  if (freeze_dims) add("--freeze-dims");
  for (const auto& [name, size] : max_dims) add("--max-dim ", name, "=", size);
  for (const StateRule& rule : state) add("--state ", rule.ToString());
  if (!optimize) add("-O0");
  if (opset) add("--opset=", *opset == kAutoOpset ? "auto" : absl::StrCat(*opset));
  if (standard_operators) add("--standard-operators");
  if (streams != 1) add("--streams=", streams);
  if (gpus.value_or(1) != 1) add("--gpus=", *gpus);
  if (gpu_memory) add("--gpu-memory=", *gpu_memory);
  if (!weight_streaming) add("--no-weight-streaming");
  if (!reuse) add("--no-reuse");
  return text;
}

}  // namespace onnxopt

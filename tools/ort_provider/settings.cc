#include "tools/ort_provider/settings.h"

#include <algorithm>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "onnxopt/driver.h"
#include "tools/ort_provider/memory.h"

namespace onnxopt::ort {
namespace {

absl::Status Apply(std::string_view name, std::string_view value, Settings& settings) {
  if (name == "device_id") return absl::OkStatus();  // ONNX Runtime has chosen by it.
  if (name == "user_compute_stream") {
    uintptr_t address = 0;
    if (!absl::SimpleAtoi(value, &address)) {
      return Invalid(name, ": '", value, "' is not a stream's address in decimal");
    }
    settings.stream = reinterpret_cast<void*>(address);
    return absl::OkStatus();
  }
  if (name == "state") return Invalid("state needs a session of onnx-opt's own");
  // A name stands only once among options, where a flag may be repeated.
  for (const std::string_view each : absl::StrSplit(value, ';'))
    RETURN_IF_ERROR(SetOption(name, each, settings.session));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Settings> ReadSettings(const OrtSessionOptions* options, int gpu) {
  OrtKeyValuePairs* entries = nullptr;
  Ort::ThrowOnError(Ort::GetApi().GetSessionOptionsConfigEntries(options, &entries));
  const std::string prefix = absl::StrCat("ep.", absl::AsciiStrToLower(kProviderName), ".");
  Settings settings;
  for (const auto& [key, value] : Ort::KeyValuePairs(entries).GetKeyValuePairs()) {
    std::string_view name = key;
    if (absl::ConsumePrefix(&name, prefix)) RETURN_IF_ERROR(Apply(name, value, settings));
  }
  std::string& device = settings.session.device;
  if (gpu != kNoGpu && (device == "auto" || device == "gpu")) device = absl::StrCat("gpu:", gpu);
  return settings;
}

Options ForPartition(Options options, const Model& part) {
  const auto is_foreign = [&](const auto& size) {
    return !CheckGivenSizes(part, Options{.dims = {size}}).ok();
  };
  std::erase_if(options.dims, is_foreign);
  std::erase_if(options.max_dims, is_foreign);
  std::erase_if(options.shapes, [&](const auto& shape) {
    return std::ranges::count(part.graph().inputs(), shape.first, &Value::name) == 0;
  });
  return options;
}

void DoubtSizes(Value& input, Options& options) {
  if (!input.type.shape) return;
  Dims sizes;
  for (Axis& axis : *input.type.shape) {
    sizes.push_back(axis.is_static() ? *axis.size : -1);
    axis.size.reset();
  }
  if (!options.freeze_dims) options.shapes.emplace(input.name, std::move(sizes));
}

}  // namespace onnxopt::ort

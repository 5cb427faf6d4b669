#include "runtime/hip/architectures.h"

#include <algorithm>
#include <initializer_list>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"

namespace onnxopt::hip {
namespace {

// Rates are AMD's published operations a clock, times the peak clock in GHz of the card named. On
// RDNA, what HIP counts as a multiprocessor is a pair of compute units.
Architecture AmdArchitecture(std::string_view processor) {
  const auto is = [&](std::initializer_list<std::string_view> names) {
    return std::ranges::find(names, processor) != names.end();
  };
  if (is({"gfx90a"})) {  // MI250X.
    return {.lanes = 64, .halves = {"Mfma", 1024 * 1.7}, .floats = {"Mfma", 256 * 1.7}};
  }
  if (is({"gfx942"})) {  // MI300X.
    return {.lanes = 64,
            .halves = {"Mfma", 2048 * 2.1},
            .floats = {"Mfma", 256 * 2.1},
            .tf32 = {"MfmaTf32", 1024 * 2.1}};
  }
  if (is({"gfx1100", "gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1151"})) {  // RX 7900 XTX.
    return {.lanes = 32, .halves = {"Wmma11", 1024 * 2.5, 2}};
  }
  if (is({"gfx1200", "gfx1201"})) {  // RX 9070 XT.
    return {.lanes = 32, .halves = {"Wmma12", 2048 * 2.97}};
  }
  // HIP compiles for waves of 32 from gfx1000 on.
  return {.lanes = processor.size() < std::string_view("gfx1000").size() ? 64 : 32};
}

// Rates are what an H100 sustains.
Architecture NvidiaArchitecture(int capability) {
  if (capability < 80) return {.lanes = 32};
  return {.lanes = 32,
          .tile_threads = 128,
          .halves = {"Mma", 5120},
          .tf32 = {"Mma", 2560},
          .ampere_arithmetic = true,
          .features = {.asynchronous_copies = true,
                       .transposing_loads = true,
                       .clusters = capability >= 90,
                       .dependent_launch = capability >= 90,
                       .copy_engine = capability == 90}};
}

}  // namespace

Architecture FindArchitecture(std::string_view name) {
  int capability = 0;
  Architecture architecture =
      name.starts_with("sm_") && absl::SimpleAtoi(absl::StripPrefix(name, "sm_"), &capability)
          ? NvidiaArchitecture(capability)
          : AmdArchitecture(name.substr(0, name.find(':')));
  architecture.name = name;
  return architecture;
}

std::string Definitions(const Architecture& architecture) {
  std::string text = absl::StrCat("#define ONNXOPT_LANES ", architecture.lanes, "\n");
  const VendorFeatures& features = architecture.features;
  for (const auto& [has, macro] : {std::pair(architecture.ampere_arithmetic, "AMPERE_ARITHMETIC"),
                                   {features.asynchronous_copies, "ASYNCHRONOUS_COPIES"},
                                   {features.transposing_loads, "TRANSPOSING_LOADS"},
                                   {features.clusters, "CLUSTERS"},
                                   {features.dependent_launch, "DEPENDENT_LAUNCH"},
                                   {features.copy_engine, "COPY_ENGINE"}}) {
    if (has) absl::StrAppend(&text, "#define ONNXOPT_", macro, "\n");
  }
  return text;
}

}  // namespace onnxopt::hip

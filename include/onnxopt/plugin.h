// Extensions in a shared library, which the commands load with --extension.
//
//   ONNXOPT_EXTENSION(extensions) {
//     extensions.rules.Add({...});
//     return absl::OkStatus();
//   }
#ifndef ONNXOPT_PLUGIN_H_
#define ONNXOPT_PLUGIN_H_

#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "onnxopt/extensions.h"
#include "onnxopt/rewrite.h"
#include "onnxopt/target.h"

namespace onnxopt {

// The binary interface is not stable. This tells most libraries that were built against other
// headers, before any of their functions is called.
constexpr uint64_t InterfaceFingerprint() {
  uint64_t hash = 1;  // Raise it with a change that the sizes do not show.
  for (const size_t size : {sizeof(Extensions), sizeof(OpDef), sizeof(Rule), sizeof(Rewriter),
                            sizeof(Match), sizeof(PassContext), sizeof(Model), sizeof(Node),
                            sizeof(Value), sizeof(Fact), sizeof(Tensor)}) {
    hash = hash * 1021 + size;
  }
  return hash;
}

struct ExtensionEntry {
  uint64_t fingerprint;
  absl::Status (*extend)(Extensions&);
};

// Runs the library's ONNXOPT_EXTENSION on `extensions`. The library stays loaded for good.
absl::Status LoadExtension(const std::string& path, Extensions& extensions);

}  // namespace onnxopt

#define ONNXOPT_EXTENSION(extensions)                                                 \
  static absl::Status OnnxOptExtend(onnxopt::Extensions&);                            \
  extern "C" __attribute__((visibility("default")))                                   \
  const onnxopt::ExtensionEntry onnxopt_extension = {onnxopt::InterfaceFingerprint(), \
                                                     &OnnxOptExtend};                 \
  static absl::Status OnnxOptExtend(onnxopt::Extensions& extensions)

#endif  // ONNXOPT_PLUGIN_H_

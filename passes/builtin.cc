#include "passes/builtin.h"

namespace onnxopt {

// Each pass's file defines its Make function; this list is its only declaration.
#define PASS(make, when)                        \
  {                                             \
    std::unique_ptr<Pass> make();               \
    passes.push_back({make, InPipeline::when}); \
  }

std::vector<BuiltinPass> BuiltinPasses() {
  std::vector<BuiltinPass> passes;

  // Checking and normalising. A line reads: PASS(MakeCheckVendors, kAlways);

  // Simplifying.

  // Legalising.

  // Placing.

  // Fusing.

  // Planning.

  return passes;
}

}  // namespace onnxopt

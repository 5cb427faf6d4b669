// libFuzzer's entry points. The first argument is "--NAME", which libFuzzer leaves alone.
#include <cstdint>
#include <cstdlib>
#include <iostream>

#include "tests/fuzz/targets.h"

namespace {
const onnxopt::FuzzTarget* chosen = nullptr;
}

extern "C" int LLVMFuzzerInitialize(const int* argc, char*** argv) {
  for (const onnxopt::FuzzTarget& target : onnxopt::FuzzTargets()) {
    if (*argc > 1 && (*argv)[1] == "--" + std::string(target.name)) chosen = &target;
  }
  if (chosen != nullptr) return 0;
  std::cerr << "usage: fuzzer --NAME [libFuzzer's arguments]\n";
  std::exit(2);
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  chosen->run({reinterpret_cast<const char*>(data), size}).IgnoreError();
  return 0;
}

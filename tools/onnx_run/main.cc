#include <csignal>

#include "tools/onnx_run/onnx_run.h"

int main(int argc, char** argv) {
  std::signal(SIGXFSZ, SIG_IGN);  // A limit on file size is then an error like a full disk.
  return onnxopt::RunMain(argc, argv);
}

#include <unistd.h>

#include <csignal>
#include <iostream>

#include "onnxopt/driver.h"
#include "onnxopt/session.h"

int main(int argc, char** argv) {
  std::signal(SIGXFSZ, SIG_IGN);  // A limit on file size is then an error like a full disk.
  onnxopt::Driver driver;
#ifdef ONNXOPT_HAS_RUNTIME
  driver.evaluator = onnxopt::MakeCpuEvaluator();
#endif
  driver.show_progress = isatty(STDERR_FILENO) != 0;
  return driver.Main(argc, argv, std::cout, std::cerr);
}

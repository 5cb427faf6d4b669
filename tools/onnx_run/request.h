// What one onnx-run command line asks for.
#ifndef ONNXOPT_TOOLS_ONNX_RUN_REQUEST_H_
#define ONNXOPT_TOOLS_ONNX_RUN_REQUEST_H_

#include <string>
#include <vector>

#include "onnxopt/session.h"
#include "runtime/session/compare.h"
#include "tools/driver/flags.h"

namespace onnxopt {

struct Request {
  std::string model;
  SessionOptions session;
  std::vector<std::string> extensions;

  std::vector<std::string> inputs;  // As given: only the model tells where a name ends.
  std::string data;
  std::string output_folder;
  std::string output_format;  // Empty: as the inputs are.

  bool check = false;
  Tolerance tolerance;
  std::string compare;
  bool self_test = false;

  bool benchmark = false;
  int repeats = 100;
  std::string trace;
  int profile = 0;
  bool statistics = false;
  std::string calibrate;

  void AddFlags(Flags& flags);
};

}  // namespace onnxopt

#endif  // ONNXOPT_TOOLS_ONNX_RUN_REQUEST_H_

#ifndef ONNXOPT_TOOLS_DRIVER_SESSION_FLAGS_H_
#define ONNXOPT_TOOLS_DRIVER_SESSION_FLAGS_H_

#include <string>

#include "onnxopt/session.h"
#include "tools/driver/flags.h"

namespace onnxopt {

// The flags of onnx-run that set `options`, those of lowering included.
void AddSessionFlags(Flags& flags, SessionOptions& options);

Flags::Handler StoreDevice(std::string& field);

}  // namespace onnxopt

#endif  // ONNXOPT_TOOLS_DRIVER_SESSION_FLAGS_H_

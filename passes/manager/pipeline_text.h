#ifndef ONNXOPT_PASSES_MANAGER_PIPELINE_TEXT_H_
#define ONNXOPT_PASSES_MANAGER_PIPELINE_TEXT_H_

#include <string>

#include "onnxopt/pass.h"

namespace onnxopt {

// "name=value", as a pipeline's text has it.
std::string FormatOption(const PassOption& option);
// "name{option=value}", likewise.
std::string FormatPass(Pass& pass);

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_MANAGER_PIPELINE_TEXT_H_

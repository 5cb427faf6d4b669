#ifndef ONNXOPT_EXAMPLES_OWN_OPERATOR_SWIGLU_H_
#define ONNXOPT_EXAMPLES_OWN_OPERATOR_SWIGLU_H_

#include "onnxopt/extensions.h"

// The operator com.example:SwiGlu, a rule that introduces it, and the target "board" that has it.
absl::Status AddSwiGlu(onnxopt::Extensions& extensions);

#endif  // ONNXOPT_EXAMPLES_OWN_OPERATOR_SWIGLU_H_

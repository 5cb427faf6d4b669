// Cutting a count into parts.
#ifndef ONNXOPT_IR_SUPPORT_PARTS_H_
#define ONNXOPT_IR_SUPPORT_PARTS_H_

#include <cstdint>

namespace onnxopt {

// How many parts of a positive size cover `whole`, which is not negative.
inline int64_t PartsOf(int64_t whole, int64_t part) { return (whole + part - 1) / part; }

}  // namespace onnxopt

#endif  // ONNXOPT_IR_SUPPORT_PARTS_H_

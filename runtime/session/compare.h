#ifndef ONNXOPT_RUNTIME_SESSION_COMPARE_H_
#define ONNXOPT_RUNTIME_SESSION_COMPARE_H_

#include <optional>
#include <string>

#include "onnxopt/tensor.h"

namespace onnxopt {

struct Tolerance {
  double relative = 1e-3;
  double absolute = 1e-4;
};

// How two data in host memory differ; nothing when they agree. Real numbers agree when
// |actual - expected| <= absolute + relative * |expected|, or both are NaN. All else must be equal.
std::optional<std::string> Difference(const Datum& actual, const Datum& expected,
                                      const Tolerance& tolerance);

}  // namespace onnxopt

#endif  // ONNXOPT_RUNTIME_SESSION_COMPARE_H_

// What the operators that sample between pixels share.
#ifndef ONNXOPT_RUNTIME_CPU_INTERPOLATION_H_
#define ONNXOPT_RUNTIME_CPU_INTERPOLATION_H_

#include <algorithm>

namespace onnxopt::cpu {

// A coordinate from data, made safe to turn into an integer. NaN lies far outside every image.
inline double Bounded(double coordinate) {
  constexpr double kFar = 1e15;
  return coordinate > -kFar ? std::min(coordinate, kFar) : -kFar;
}

// Keys's cubic convolution kernel with the parameter `a`, at a distance of zero or more.
inline double CubicWeight(double distance, double a) {
  if (distance <= 1) return ((a + 2) * distance - (a + 3)) * distance * distance + 1;
  return distance < 2 ? a * (((distance - 5) * distance + 8) * distance - 4) : 0;
}

}  // namespace onnxopt::cpu

#endif  // ONNXOPT_RUNTIME_CPU_INTERPOLATION_H_

// Axes whose names are formulas, as exporters write them: "past + seq", "2*n", "floor(h/2) - 1".
#ifndef ONNXOPT_PASSES_MANAGER_AXIS_NAMES_H_
#define ONNXOPT_PASSES_MANAGER_AXIS_NAMES_H_

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace onnxopt {

// The names that the formula `name` is made of; just `name` if it is no formula.
std::vector<std::string> AxisParts(const std::string& name);

// The size that `sizes` gives to `name` itself, or else the formula's value, which may be negative.
// Empty if a part has no size, or the value is no integer.
std::optional<int64_t> SizeOfAxis(const std::string& name,
                                  const std::map<std::string, int64_t>& sizes);

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_MANAGER_AXIS_NAMES_H_

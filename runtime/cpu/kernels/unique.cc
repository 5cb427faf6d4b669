// Unique, by sorting the positions of the slices.
#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <string>
#include <vector>

#include "onnxopt/axes.h"
#include "runtime/cpu/registry.h"

namespace onnxopt::cpu {
namespace {

// Whether one element, given by its position, sorts before another. NaNs are alike, and last.
using Before = std::function<bool(int64_t, int64_t)>;

Before ElementOrder(Call& call) {
  if (call.input(0).dtype() == DType::kString) {
    return [x = call.input(0).data<std::string>()](int64_t a, int64_t b) { return x[a] < x[b]; };
  }
  return WithNumber(call.input(0).dtype(), [&]<typename T>(T) -> Before {
    return [x = call.Read<T>(0)](int64_t a, int64_t b) {
      return x[a] < x[b] || (std::isnan(x[b]) && !std::isnan(x[a]));
    };
  });
}

absl::Status RunUnique(Call& call) {
  Dims dims = {call.input(0).size()};
  int axis = 0;
  if (call.node().FindAttribute("axis") != nullptr) {
    dims = call.input(0).dims();
    ASSIGN_OR_RETURN(axis, ReadAxis(call.node(), std::ssize(dims), 0));
  }
  const AxisSplit split = SplitAround(dims, axis);
  const Before element_before = ElementOrder(call);
  const auto before = [&](int64_t a, int64_t b) {
    for (int64_t i = 0; i < split.outer * split.inner; ++i) {
      const int64_t base = i / split.inner * split.extent * split.inner + i % split.inner;
      if (element_before(base + a * split.inner, base + b * split.inner)) return true;
      if (element_before(base + b * split.inner, base + a * split.inner)) return false;
    }
    return false;
  };
  std::vector<int64_t> order(split.extent);
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), before);

  // Each slice's leader is the first that equals it.
  std::vector<int64_t> leaders;
  std::vector<int64_t> inverse(split.extent);
  for (const int64_t slice : order) {
    if (leaders.empty() || before(leaders.back(), slice)) leaders.push_back(slice);
    inverse[slice] = leaders.back();
  }
  if (call.node().GetInt("sorted", 1) == 0) std::sort(leaders.begin(), leaders.end());
  std::vector<int64_t> counts(leaders.size());
  for (int64_t i = 0; i < std::ssize(leaders); ++i) order[leaders[i]] = i;
  for (int64_t& entry : inverse) ++counts[entry = order[entry]];

  int slot = 0;
  for (const std::vector<int64_t>* list : {&leaders, &inverse, &counts}) {
    RETURN_IF_ERROR(call.Allocate(++slot, DType::kInt64, {std::ssize(*list)}));
    if (call.has_output(slot)) std::ranges::copy(*list, call.Write<int64_t>(slot));
  }
  dims[axis] = std::ssize(leaders);
  RETURN_IF_ERROR(call.Allocate(0, call.input(0).dtype(), dims));
  if (!call.has_output(0) || call.output().size() == 0) return absl::OkStatus();
  const Tensor& cells = call.ReadCells(0);
  const int64_t bytes = split.inner * Width(cells);
  char* y = call.WriteCells().mutable_data<char>();
  for (int64_t row = 0; row < split.outer; ++row) {
    for (const int64_t leader : leaders) {
      y = std::copy_n(cells.data<char>() + (row * split.extent + leader) * bytes, bytes, y);
    }
  }
  return absl::OkStatus();
}

constexpr Operator kUniqueOperators[] = {
    {"Unique", RunUnique, kNumbers | kBooleans | kStrings | kOwnOutputs},
};

}  // namespace

Operators UniqueOperators() { return kUniqueOperators; }

}  // namespace onnxopt::cpu

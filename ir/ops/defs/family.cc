#include "ir/ops/defs/family.h"

#include "absl/strings/str_split.h"
#include "ir/ops/contrib/contrib.h"

namespace onnxopt {

void AddBuiltinOps(OpRegistry& ops) {
  for (const auto add :
       {AddActivationOps, AddArithmeticOps, AddCacheOps, AddContainerOps, AddConversionOps,
        AddImageOps, AddIndexingOps, AddMlOps, AddMovementOps, AddNormalizationOps, AddProductOps,
        AddReductionOps, AddReshapingOps, AddSignalOps, AddWindowOps, contrib::AddOps}) {
    add(ops);
  }
}

void AddEach(OpRegistry& ops, std::string_view names, OpDef def) {
  for (const std::string_view name : absl::StrSplit(names, ' ')) {
    def.name = name;
    ops.Add(def);
  }
}

std::optional<Shape> UnknownSizes(std::optional<int64_t> rank) {
  if (!rank || *rank < 0) return std::nullopt;
  Shape shape;
  for (int64_t i = 0; i < *rank; ++i) shape.push_back(Dim::Unknown());
  return shape;
}

Demand LineByLineDemand(const Operands& in, const Fact& result) {
  double longest = 1;
  for (const Fact* fact : {&in[0], &in[1], &result}) {
    for (int axis = 0; axis < fact->rank(); ++axis) {
      longest = std::max(longest, EstimateAxis(*fact, axis));
    }
  }
  const double largest = std::max(Extent(in[0]), Extent(result));
  return {largest * longest * 4, largest * 32};
}

}  // namespace onnxopt

#include "ir/ops/contrib/contrib.h"

namespace onnxopt::contrib {

void AddOps(OpRegistry& ops) {
  for (const auto add : {AddAttentionOps, AddDecoderOps, AddFusedOps, AddInt8Ops,
                         AddNormalizationOps, AddPackedWeightOps, AddWithdrawnOps}) {
    add(ops);
  }
}

void Define(OpRegistry& ops, OpDef def) {
  def.traits |= kForeign | kComposite;
  def.expands = Expands::kAll;
  ops.Add(std::move(def));
}

std::vector<Attribute> WindowAttributes(std::vector<Attribute> more) {
  more.insert(more.end(), {Text("auto_pad", "NOTSET"), Integers("dilations"),
                           Integers("kernel_shape"), Integers("pads"), Integers("strides")});
  return more;
}

int64_t ImageRank(const Expansion& b, int filter_slot) {
  const int64_t rank = std::max<int64_t>(
      {b.rank(), b.in()[filter_slot].rank(), std::ssize(b.node().GetInts("kernel_shape")) + 2});
  return rank >= 3 ? rank : -1;
}

Work ProductWork(const Operands& in, double results) {
  const bool batch = in.node().GetInt("transBatchA", 0) != 0;
  const bool matrix = in.node().GetInt("transA", 0) != 0;
  return Dense(results * EstimateAxis(in[0], !matrix ? -1 : batch ? 0 : -2));
}

}  // namespace onnxopt::contrib

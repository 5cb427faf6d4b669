// Gather(x, Range(start, limit, delta)) becomes a Slice, whose bounds are each unsqueezed on the
// Range's side. If that is the GPU, every one of them then goes back to the host.
#include "passes/onnxruntime/rewrites.h"

namespace onnxopt::ort {

void SliceForRanges(Replica& replica) {
  replica.Visit([](Node& range) {
    Node* gather = IsVersion(&range, "Range", {11}) ? OnlyReaderOf(&range) : nullptr;
    if (!IsVersion(gather, "Gather", {1, 11, 13}) || gather->input(1) != range.output() ||
        range.num_inputs() != 3 || gather->output() == nullptr) {
      return;
    }
    constexpr int kSlots[] = {1, 2, 4};
    for (int index = 0; index < 3; ++index) {
      Value* bound = range.input(index);
      if (bound == nullptr) continue;
      Node& list = range.graph().AddNode("Unsqueeze", {bound}, {bound->name}, &range);
      list.name = range.name;
      list.plan = range.plan;
      list.output()->type.dtype = bound->type.dtype;
      gather->SetInput(kSlots[index], list.output());
    }
    Node& slice =
        range.graph().AddNode("Slice", gather->inputs(), {gather->output()->name}, gather);
    slice.name = gather->name;
    slice.plan = gather->plan;
    slice.output()->type = gather->output()->type;
    Replace(*gather, *slice.output());
    EraseUpwards(range);
  });
}

}  // namespace onnxopt::ort

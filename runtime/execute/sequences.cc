// The operators that touch one item of a sequence. A kernel would be handed all of its items.
#include "onnxopt/status.h"
#include "runtime/execute/executor.h"

namespace onnxopt {

absl::Status Executor::RunItemAccess(const Step& step) {
  const Node& node = *step.node;
  Slot sequence = Read(node, 0);
  if (sequence.datum.kind != TypeKind::kSequence) return Invalid("input 0 must be a sequence");
  const ItemList items = sequence.items;
  int64_t length = items.size();
  if (node.Is("SequenceLength")) return SetResult(step, 0, Tensor(DType::kInt64, {}, &length));

  const bool inserts = node.Is("SequenceInsert");
  const int position_slot = inserts ? 2 : 1;
  const int64_t last = inserts ? length : length - 1;
  int64_t position = last;
  if (node.input(position_slot) != nullptr) {
    ASSIGN_OR_RETURN(position, ReadScalar(node, position_slot));
  }
  if (position < -length || position > last) {
    return Invalid("position ", position, " is outside a sequence of ", length, " items");
  }
  if (position < 0) position += length;
  if (node.Is("SequenceAt")) return SetResult(step, 0, items[position]);

  if (inserts) {
    Datum item = Read(node, 1).Whole();
    if (length > 0 && items[0].tensor.dtype() != item.tensor.dtype()) {
      return Invalid("a sequence of ", DTypeName(items[0].tensor.dtype()), " cannot take ",
                     DTypeName(item.tensor.dtype()));
    }
    RETURN_IF_ERROR(Own(item));
    sequence.items = items.Inserted(position, std::move(item));
  } else {
    sequence.items = items.Erased(position);
  }
  if (node.output() != nullptr) lane_.Set(*node.output(), std::move(sequence));
  return absl::OkStatus();
}

}  // namespace onnxopt

// Telling the simulated GPU which value each read expects and each write leaves.
#include "ir/ops/state.h"
#include "ir/support/text.h"
#include "onnxopt/status.h"
#include "runtime/execute/executor.h"

namespace onnxopt {

AuditedRange Executor::RangeOf(const Slot& slot, int64_t offset, int64_t bytes) {
  return {slot.value, slot.version, slot.datum.tensor.data<std::byte>() + offset, bytes};
}

void Executor::Wipe() {
  if (auditor_ == nullptr) return;
  Audit wipe;
  // Another lane's run may still be using the GPUs' arenas.
  const bool is_shared = lane_.gpu_arenas().use_count() > 1;
  for (int index = 0; index < (is_shared ? ArenaOf(Space::kGpu) : CountArenas(program_.model()));
       ++index) {
    const Arena& arena = lane_.arena(SpaceOfArena(index), GpuOfArena(index));
    wipe.writes.push_back({.data = arena.data(), .bytes = arena.bytes()});
  }
  for (const Value* input : program_.model().graph().inputs()) {
    const Slot& slot = lane_.slot(*input);
    if (slot.room == 0) continue;
    wipe.writes.push_back({.data = slot.datum.tensor.data(), .bytes = slot.room});
    wipe.writes.push_back(RangeOf(slot, 0, slot.datum.tensor.byte_size()));
  }
  auditor_->Check(std::move(wipe), nullptr).IgnoreError();
}

// A view, and a cache that has been appended to, hold what their source does.
void Executor::Version(const Value& value, Slot& slot) {
  const bool overwrites =
      rows::CacheOf(value) != nullptr && value.producer()->input(rows::kStarts) != nullptr;
  const Value* source = program_.BytesOf(value);
  if (source != nullptr && !overwrites && (rows::CacheOf(value) == nullptr || slot.room > 0))
    return;
  slot.value = &value;
  slot.version = static_cast<uint64_t>(value.id()) << 32 |
                 (value.graph().parent() != nullptr ? ++writes_[&value] : 1);
}

// The audit of a kernel takes all its reads to come before its writes, which would hide this.
absl::Status Executor::AuditOverlap(const Node& node, const Value& output) const {
  const Tensor& written = lane_.slot(output).datum.tensor;
  for (int slot = 0; slot < node.num_inputs(); ++slot) {
    const Datum& read = Operand(node, slot);
    if (node.plan.reads[slot] == Access::kShape || !read.is_tensor()) continue;
    const bool in_place = output.plan.alias_of != nullptr && read.tensor.data() == written.data();
    if (in_place || !Overlap(read.tensor, written)) continue;
    return absl::DataLossError(absl::StrCat("stale read: it writes '", Printable(output.name),
                                            "' over its input '", Printable(node.input(slot)->name),
                                            "'"));
  }
  return absl::OkStatus();
}

absl::Status Executor::AuditKernel(const Step& step) {
  const Node& node = *step.node;
  const bool on_host = step.stream == kHostStream;
  Audit at_issue{&node, Side::kHost};
  Audit queued{&node, Side::kGpu};
  const auto add = [](std::vector<AuditedRange>& ranges, const Slot& slot) {
    const Tensor& tensor = slot.datum.tensor;
    if (slot.datum.is_tensor() && tensor.has_data()) {
      ranges.push_back(RangeOf(slot, 0, tensor.byte_size()));
    }
  };
  for (int slot = 0; slot < node.num_inputs(); ++slot) {
    const Access access = node.plan.reads[slot];
    if (access == Access::kShape || (step.kind == Step::Kind::kView && slot == 0)) continue;
    add(on_host || access == Access::kHost ? at_issue.reads : queued.reads, Read(node, slot));
  }
  for (const Value* output : node.outputs()) {
    if (output == nullptr || step.kind == Step::Kind::kView) continue;
    add(on_host ? at_issue.writes : queued.writes, lane_.slot(*output));
  }
  RETURN_IF_ERROR(auditor_->Check(std::move(at_issue), nullptr));
  return on_host ? absl::OkStatus() : auditor_->Check(std::move(queued), lane_.handle(step.stream));
}

}  // namespace onnxopt

#include "runtime/session/cells.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "ir/ops/state.h"
#include "ir/support/text.h"
#include "onnxopt/status.h"

namespace onnxopt {
namespace {

using Kind = StatePair::Kind;

// Without a limit, a cache starts with room for so many tokens, and doubles.
constexpr int64_t kFirstTokens = 256;

std::optional<int64_t> SizeIn(const InputShapes& shapes, const Value& input, size_t axis) {
  const auto found = shapes.find(input.name);
  if (found == shapes.end() || axis >= found->second.size() || found->second[axis] < 0)
    return std::nullopt;
  return found->second[axis];
}

// That of the first axis of another input for which `test` holds.
template <typename Test>
std::optional<int64_t> SizeAmong(const Graph& graph, const InputShapes& shapes, const Test& test) {
  for (const Value* input : graph.inputs()) {
    for (size_t index = 0; input->type.shape && index < input->type.shape->size(); ++index) {
      const std::optional<int64_t> size = SizeIn(shapes, *input, index);
      if (size && test((*input->type.shape)[index], index)) return size;
    }
  }
  return std::nullopt;
}

}  // namespace

Tensor Cell::View(const Dims& sizes, bool of_spare) const {
  const Tensor& bytes = of_spare ? spare : storage;
  return Tensor(of->input->type.dtype, sizes, const_cast<void*>(bytes.data()), of->space,
                bytes.owner());
}

Cells::Cells(std::shared_ptr<Engine> engine) : engine_(std::move(engine)) {
  for (const Carried& carried : engine_->state()) {
    const Tensor nothing(DType::kUint8, {0}, nullptr, carried.space);
    cells_.push_back({&carried, nothing, nothing});
  }
}

absl::StatusOr<Dims> Cells::DimsOf(const Cell& cell, const InputShapes& others) const {
  if (cell.dims) return *cell.dims;
  const Value& input = *cell.of->input;
  const StatePair& pair = cell.of->pair;
  const Graph& graph = input.graph();
  Dims dims;
  for (const Axis& axis : *input.type.shape) {
    const size_t index = dims.size();
    const bool holds_tokens = pair.kind >= Kind::kGrown && pair.axis == static_cast<int>(index);
    std::optional<int64_t> size = axis.is_static() ? axis.size : std::nullopt;
    if (!size && holds_tokens && pair.kind == Kind::kGrown) size = 0;
    const std::optional<std::vector<Axis>>& later = cell.of->result.shape;
    if (!size && later && later->size() == input.type.shape->size() && (*later)[index].is_static())
      size = (*later)[index].size;
    if (!size && axis.name) {
      size = SizeAmong(graph, others,
                       [&](const Axis& other, size_t) { return other.name == axis.name; });
    }
    if (!size && pair.kind == Kind::kKept && index > 0) size = 0;
    if (!size) size = SizeIn(engine_->given_shapes(), input, index);
    if (!size && holds_tokens) size = SizeIn(engine_->bindings().limits(), input, index);
    const auto is_dynamic = [](const Axis& each) { return !each.is_static(); };
    const bool is_first =
        std::ranges::find_if(*input.type.shape, is_dynamic) == input.type.shape->begin() + index;
    if (!size && !holds_tokens && is_first) {  // It is taken for the batch.
      size = SizeAmong(graph, others, [](const Axis&, size_t at) { return at == 0; }).value_or(1);
    }
    if (!size) {
      return Invalid("no input tells the size of axis ", index, " of the state '",
                     Printable(input.name),
                     "'; give it with --dim or --shape, or set the value before the first run");
    }
    dims.push_back(*size);
  }
  return dims;
}

absl::StatusOr<Tensor> Cells::Allocate(const Cell& cell, const Dims& dims) const {
  const Value& input = *cell.of->input;
  const auto allocate = [&](const Dims& sizes) -> absl::StatusOr<Tensor> {
    std::optional<int64_t> bytes = ByteSize(input.type.dtype, sizes);
    if (!bytes) return Invalid("its size overflows");
    // To grow later would hold it twice.
    if (ByteSize(input.type.dtype, dims) <= cell.of->planned_bytes) bytes = cell.of->planned_bytes;
    ASSIGN_OR_RETURN(auto lease,
                     engine_->allocator(cell.of->space, cell.of->gpu).Allocate(*bytes, nullptr));
    return Tensor(DType::kUint8, {*bytes}, lease->data(), cell.of->space, lease);
  };
  if (const int axis = cell.of->pair.axis; cell.of->pair.kind == Kind::kGrown) {
    Dims roomy = dims;
    const std::optional<int64_t> limit = SizeIn(engine_->bindings().limits(), input, axis);
    // The limit is the past's, to which a run adds a token.
    roomy[axis] = limit ? std::max(dims[axis], std::min(*limit, INT64_MAX - 1) + 1)
                        : std::max(std::min(dims[axis], INT64_MAX / 2) * 2, kFirstTokens);
    if (absl::StatusOr<Tensor> storage = allocate(roomy); storage.ok()) return storage;
  }
  absl::StatusOr<Tensor> storage = allocate(dims);
  RETURN_IF_ERROR(
      Within(absl::StrCat("the state '", Printable(input.name), "'"), storage.status()));
  return storage;
}

absl::Status Cells::Queue(const Tensor& from, Tensor to) const {
  if (from.size() == 0) return absl::OkStatus();
  if (from.space() != Space::kGpu && to.space() != Space::kGpu) {
    std::memmove(to.mutable_data(), from.data(), from.byte_size());
    return absl::OkStatus();
  }
  if (streams_ == nullptr) {
    std::vector<int> gpus(engine_->program().gpus().size());
    std::iota(gpus.begin(), gpus.end(), 0);
    ASSIGN_OR_RETURN(streams_, Streams::Create(engine_->device(), gpus));
  }
  const int gpu =
      engine_->device()->GpuOf(from.space() == Space::kGpu ? from.data() : to.data(), 0);
  return engine_->device()->Copy(to.mutable_data(), to.space(), from.data(), from.space(),
                                 from.byte_size(), streams_->handle(gpu));
}

absl::Status Cells::Drain() const {
  return streams_ != nullptr ? streams_->Drain() : absl::OkStatus();
}

absl::Status Cells::AddShapes(CheckedInputs& inputs) {
  for (Cell& cell : cells_) {
    ASSIGN_OR_RETURN(cell.before, DimsOf(cell, inputs.shapes));
  }
  for (const Cell& cell : cells_) inputs.shapes[cell.of->input->name] = cell.before;
  return absl::OkStatus();
}

absl::Status Cells::MakeRoom(const Schedule& schedule) {
  for (Cell& cell : cells_) {
    const DType dtype = cell.of->input->type.dtype;
    const Dims* most = &cell.before;
    for (const Value* grown : cell.of->grown) {
      const Sized& sized = schedule.sizes->Of(*grown);
      if (sized.is_known() && sized.bytes > ByteSize(dtype, *most)) {
        cell.after = cell.before;
        cell.after[cell.of->pair.axis] = sized.dims[0];
        most = &cell.after;
      }
    }
    if (ByteSize(dtype, *most).value_or(INT64_MAX) > cell.storage.size()) {
      ASSIGN_OR_RETURN(Tensor larger, Allocate(cell, *most));
      if (cell.dims) RETURN_IF_ERROR(Queue(cell.View(*cell.dims), larger));
      RETURN_IF_ERROR(Drain());
      cell.storage = std::move(larger);
    }
    if (cell.dims || cell.View(cell.before).size() == 0) continue;
    ASSIGN_OR_RETURN(Tensor zeros, Tensor::Allocate(dtype, cell.before));
    std::memset(zeros.mutable_data(), 0, zeros.byte_size());
    RETURN_IF_ERROR(Queue(zeros, cell.storage));
    RETURN_IF_ERROR(Drain());
  }
  return absl::OkStatus();
}

absl::StatusOr<std::optional<Tensor>> Cells::Accept(Cell& cell, const Datum& result) const {
  const Tensor& tensor = result.tensor;
  const bool stays = cell.of->pair.kind == Kind::kKept && result.is_tensor() && tensor.size() == 0;
  cell.after = stays ? cell.before : tensor.dims();
  cell.moves = false;
  if (stays) return std::nullopt;
  if (const absl::Status fits = CheckType(result, *cell.of->input); !fits.ok()) {
    return Within(absl::StrCat("output '", Printable(cell.of->pair.output), "' cannot be state"),
                  fits);
  }
  if (tensor.size() == 0 || tensor.data() == cell.storage.data()) return std::nullopt;
  if (tensor.byte_size() > cell.spare.size()) {
    ASSIGN_OR_RETURN(cell.spare, Allocate(cell, cell.after));
  }
  cell.moves = true;
  return cell.View(cell.after, /*of_spare=*/true);
}

void Cells::Commit(InputShapes shapes) {
  for (Cell& cell : cells_) {
    cell.dims = cell.after;
    if (!cell.moves) continue;
    std::swap(cell.storage, cell.spare);
    // It will hardly be replaced again.
    if (cell.of->pair.stored) cell.spare = Tensor(DType::kUint8, {0}, nullptr, cell.of->space);
  }
  last_shapes_ = std::move(shapes);
}

absl::Status Cells::Undo(absl::Span<const Slot> journals) const {
  for (const Slot& slot : journals) {
    const Tensor& written = slot.datum.tensor;
    ASSIGN_OR_RETURN(Tensor journal, Tensor::Allocate(written.dtype(), written.dims()));
    RETURN_IF_ERROR(Queue(written, journal));
    RETURN_IF_ERROR(Drain());
    absl::Status status;
    for (int64_t row = 0; row < journal.dims()[0]; ++row) {
      int64_t* entry = journal.mutable_data<int64_t>() + row * journal.dims()[1];
      for (const Cell& cell : cells_) {
        const int64_t offset = entry[0] - reinterpret_cast<intptr_t>(cell.storage.data());
        if (entry[0] == 0 || offset < 0 || offset >= cell.storage.size()) continue;
        const Tensor to(DType::kUint8, {entry[1]},
                        const_cast<std::byte*>(cell.storage.data<std::byte>()) + offset,
                        cell.of->space);
        status.Update(Queue(Tensor(DType::kUint8, {entry[1]}, entry + rows::kJournalHeader), to));
      }
    }
    status.Update(Drain());
    RETURN_IF_ERROR(status);
  }
  return absl::OkStatus();
}

std::optional<InputShapes> Cells::Foresee(const InputShapes& shapes) const {
  InputShapes next = shapes;
  for (auto& [name, dims] : next) {
    const auto last = last_shapes_.find(name);
    if (last == last_shapes_.end() || last->second.size() != dims.size()) return std::nullopt;
    for (size_t axis = 0; axis < dims.size(); ++axis) dims[axis] += dims[axis] - last->second[axis];
  }
  for (const Cell& cell : cells_) next[cell.of->input->name] = cell.after;
  const auto is_possible = [](const auto& entry) { return ElementCount(entry.second).has_value(); };
  return std::ranges::all_of(next, is_possible) ? std::optional(std::move(next)) : std::nullopt;
}

}  // namespace onnxopt

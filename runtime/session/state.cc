#include "runtime/session/state.h"

#include <algorithm>
#include <cstring>
#include <mutex>

#include "ir/ops/state.h"
#include "ir/support/text.h"
#include "onnxopt/axes.h"
#include "onnxopt/status.h"
#include "runtime/cpu/strided.h"
#include "runtime/session/cells.h"
#include "runtime/session/run.h"

namespace onnxopt {
namespace {

using Kind = StatePair::Kind;

// The steps along the model's axes, of a cell's bytes.
Dims StridesOf(const Cell& cell, const Dims& dims) {
  if (!cell.of->pair.stored) return RowMajorStrides(dims);
  const int rank = static_cast<int>(dims.size());
  const Dims stored = cpu::Permuted(dims, StoredOrder(rank, cell.of->pair.axis));
  return cpu::Permuted(RowMajorStrides(stored), LogicalOrder(rank, cell.of->pair.axis));
}

// A host tensor of `dims`, with the elements of `from`.
absl::StatusOr<Tensor> Rearranged(const Tensor& from, const Dims& dims, Dims from_strides,
                                  Dims to_strides) {
  ASSIGN_OR_RETURN(Tensor to, Tensor::Allocate(from.dtype(), dims));
  if (to.size() == 0) return to;
  cpu::CopyStrided(BitWidth(to.dtype()) / 8, {dims, std::move(from_strides), std::move(to_strides)},
                   from.data(), to.mutable_data());
  return to;
}

class HeldState final : public State {
 public:
  explicit HeldState(std::shared_ptr<Engine> engine) : cells_(std::move(engine)) {}
  ~HeldState() override { device().Activate().IgnoreError(); }

  absl::StatusOr<std::vector<Datum>> Run(const Inputs& inputs, const Outputs& outputs,
                                         const RunOptions& options) override {
    const std::lock_guard lock(mutex_);
    ASSIGN_OR_RETURN(const auto run,
                     StartRun(cells_.engine(), inputs, outputs, std::nullopt, options, &cells_));
    return run->Wait();
  }

  void Reset() override {
    const std::lock_guard lock(mutex_);
    for (Cell& cell : cells_.all()) cell.dims.reset();
  }

  absl::StatusOr<std::unique_ptr<State>> Copy() const override {
    const std::lock_guard lock(mutex_);
    RETURN_IF_ERROR(device().Activate());
    auto copy = std::make_unique<HeldState>(cells_.engine());
    for (size_t index = 0; index < cells_.all().size(); ++index) {
      const Cell& cell = cells_.all()[index];
      if (cell.dims) RETURN_IF_ERROR(copy->Store(copy->cells_.all()[index], cell.View(*cell.dims)));
    }
    return copy;
  }

  int64_t length() const override {
    const std::lock_guard lock(mutex_);
    return Longest();
  }

  absl::Status Truncate(int64_t length) override {
    const std::lock_guard lock(mutex_);
    RETURN_IF_ERROR(device().Activate());
    if (length < 0 || length > Longest()) {
      return Invalid("a state of ", Longest(), " tokens cannot be cut back to ", length);
    }
    std::vector<std::pair<Cell*, Tensor>> rewritten;
    for (Cell& cell : cells_.all()) {
      const StatePair& pair = cell.of->pair;
      if (pair.kind == Kind::kReplaced) {
        return absl::FailedPreconditionError(
            absl::StrCat("the state '", Printable(pair.input),
                         "' cannot be cut back, since each run replaces it; keep a copy instead"));
      }
      if (pair.kind != Kind::kGrown || pair.stored || !cell.dims ||
          (*cell.dims)[pair.axis] <= length)
        continue;
      ASSIGN_OR_RETURN(const Tensor whole, OnHost(cell.View(*cell.dims)));
      Dims dims = whole.dims();
      dims[pair.axis] = length;
      ASSIGN_OR_RETURN(Tensor cut, Rearranged(whole, dims, RowMajorStrides(whole.dims()),
                                              RowMajorStrides(dims)));
      rewritten.emplace_back(&cell, std::move(cut));
    }
    for (const auto& [cell, cut] : rewritten) RETURN_IF_ERROR(Store(*cell, cut));
    for (Cell& cell : cells_.all()) {
      if (cell.of->pair.kind != Kind::kGrown || !cell.dims) continue;
      int64_t& own = (*cell.dims)[cell.of->pair.axis];
      own = std::min(own, length);
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Tensor> Get(std::string_view input) const override {
    const std::lock_guard lock(mutex_);
    ASSIGN_OR_RETURN(const size_t index, Find(input));
    const Cell& cell = cells_.all()[index];
    ASSIGN_OR_RETURN(const Dims dims, cells_.DimsOf(cell, {}));
    if (!cell.dims) {
      ASSIGN_OR_RETURN(Tensor zeros, Tensor::Allocate(cell.of->input->type.dtype, dims));
      std::fill_n(zeros.mutable_data<std::byte>(), zeros.byte_size(), std::byte());
      return zeros;
    }
    ASSIGN_OR_RETURN(const Tensor bytes, OnHost(cell.View(dims)));
    return Rearranged(bytes, dims, StridesOf(cell, dims), RowMajorStrides(dims));
  }

  absl::Status Set(std::string_view input, const Tensor& value) override {
    const std::lock_guard lock(mutex_);
    ASSIGN_OR_RETURN(const size_t index, Find(input));
    Cell& cell = cells_.all()[index];
    RETURN_IF_ERROR(CheckType(value, *cell.of->input));
    const Side side = value.space() == Space::kGpu ? Side::kGpu : Side::kHost;
    ASSIGN_OR_RETURN(const Tensor checked, CheckSide(value, side, *cell.of->input, device()));
    ASSIGN_OR_RETURN(const Tensor given, OnHost(checked));
    const Dims& dims = given.dims();
    ASSIGN_OR_RETURN(const Tensor bytes,
                     Rearranged(given, dims, RowMajorStrides(dims), StridesOf(cell, dims)));
    return Store(cell, bytes);
  }

  const Cells& cells() const { return cells_; }

 private:
  Device& device() const { return *cells_.engine()->device(); }

  int64_t Longest() const {
    int64_t length = 0;
    for (const Cell& cell : cells_.all()) {
      if (cell.of->pair.kind == Kind::kGrown && cell.dims)
        length = std::max(length, (*cell.dims)[cell.of->pair.axis]);
    }
    return length;
  }

  absl::StatusOr<size_t> Find(std::string_view input) const {
    RETURN_IF_ERROR(device().Activate());
    std::vector<std::string> names;
    for (const Cell& cell : cells_.all()) {
      if (cell.of->pair.input == input) return names.size();
      names.push_back(cell.of->pair.input);
    }
    return Invalid("the state has no input '", Printable(input), "'", Suggest(input, names));
  }

  absl::StatusOr<Tensor> OnHost(const Tensor& tensor) const {
    if (tensor.space() != Space::kGpu) return Aligned(tensor);
    ASSIGN_OR_RETURN(Tensor copy, Tensor::Allocate(tensor.dtype(), tensor.dims()));
    RETURN_IF_ERROR(cells_.Queue(tensor, copy));
    RETURN_IF_ERROR(cells_.Drain());
    return copy;
  }

  // `bytes` is in the cell's order.
  absl::Status Store(Cell& cell, const Tensor& bytes) {
    Tensor storage = cell.storage;
    if (bytes.byte_size() > storage.size()) {
      ASSIGN_OR_RETURN(storage, cells_.Allocate(cell, bytes.dims()));
    }
    RETURN_IF_ERROR(cells_.Queue(bytes, storage));
    RETURN_IF_ERROR(cells_.Drain());
    cell.storage = std::move(storage);
    cell.dims = bytes.dims();
    return absl::OkStatus();
  }

  mutable std::mutex mutex_;
  Cells cells_;
};

class FinishedRun final : public PendingRun {
 public:
  explicit FinishedRun(std::vector<Datum> results) : results_(std::move(results)) {}

  absl::StatusOr<std::vector<Datum>> Wait() override {
    if (!results_) return absl::FailedPreconditionError("the run has been waited for");
    return *std::exchange(results_, std::nullopt);
  }

 private:
  std::optional<std::vector<Datum>> results_;
};

}  // namespace

std::unique_ptr<State> MakeState(std::shared_ptr<Engine> engine) {
  return std::make_unique<HeldState>(std::move(engine));
}

absl::StatusOr<std::unique_ptr<PendingRun>> RunWithGivenState(std::shared_ptr<Engine> engine,
                                                              Inputs inputs, Outputs outputs,
                                                              std::optional<StreamHandle> stream,
                                                              const RunOptions& options) {
  Device& device = *engine->device();
  RETURN_IF_ERROR(device.Activate());
  if (stream && engine->program().planned()) {
    ASSIGN_OR_RETURN(const auto streams, Streams::Create(engine->device(), {0}));
    RETURN_IF_ERROR(streams->OrderHandles(*stream, streams->handle(0)));
    RETURN_IF_ERROR(streams->Drain());
  }
  HeldState state(engine);
  Outputs of_state;
  for (const Carried& carried : engine->state()) {
    const auto given = inputs.extract(carried.pair.input);
    if (!given) {
      return Invalid("input '", Printable(carried.pair.input),
                     "' is missing; give it, or run a state of the session, which holds it");
    }
    RETURN_IF_ERROR(CheckType(given.mapped(), *carried.input));
    RETURN_IF_ERROR(state.Set(given.key(), given.mapped().tensor));
    of_state.insert(outputs.extract(carried.pair.output));
  }
  ASSIGN_OR_RETURN(std::vector<Datum> results, state.Run(inputs, outputs, options));
  for (const Cell& cell : state.cells().all()) {
    const StatePair& pair = cell.of->pair;
    ASSIGN_OR_RETURN(Tensor value, state.Get(pair.input));
    if (const auto found = of_state.find(pair.output); found != of_state.end()) {
      const Tensor& to = found->second;
      if (to.dtype() != value.dtype() || to.dims() != value.dims() || !to.has_data()) {
        return Invalid("output '", Printable(pair.output), "' is ",
                       FormatTensorType(value.dtype(), value.dims()), ", but its memory is ",
                       FormatTensorType(to.dtype(), to.dims()));
      }
      RETURN_IF_ERROR(state.cells().Queue(value, to));
      RETURN_IF_ERROR(state.cells().Drain());
      value = to;
    }
    results.insert(results.begin() + cell.of->output_slot, std::move(value));
  }
  return std::make_unique<FinishedRun>(std::move(results));
}

}  // namespace onnxopt

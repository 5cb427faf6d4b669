// The memory of one State, and its part in a run.
#ifndef ONNXOPT_RUNTIME_SESSION_CELLS_H_
#define ONNXOPT_RUNTIME_SESSION_CELLS_H_

#include <memory>
#include <optional>
#include <vector>

#include "runtime/session/engine.h"
#include "runtime/session/inputs.h"

namespace onnxopt {

// One value of a state. A stored one has the model's order of axes in its sizes, and its growing
// axis first in its bytes.
struct Cell {
  const Carried* of = nullptr;
  Tensor storage;            // Bytes. It may have room to spare.
  Tensor spare;              // For a result that is not written in place.
  std::optional<Dims> dims;  // Empty while it is as new.

  // In a run.
  Dims before = {};
  Dims after = {};
  bool moves = false;  // Into `spare`.

  Tensor View(const Dims& sizes, bool of_spare = false) const;
};

// Not for two threads at once.
class Cells {
 public:
  explicit Cells(std::shared_ptr<Engine> engine);

  const std::shared_ptr<Engine>& engine() const { return engine_; }
  std::vector<Cell>& all() { return cells_; }
  const std::vector<Cell>& all() const { return cells_; }

  // Its sizes; for a new one, those that suit the other inputs.
  absl::StatusOr<Dims> DimsOf(const Cell& cell, const InputShapes& others) const;
  // Memory for a value of these sizes, and for more tokens if it grows.
  absl::StatusOr<Tensor> Allocate(const Cell& cell, const Dims& dims) const;
  // Copies the bytes of `from` to the start of `to`. The second waits for that.
  absl::Status Queue(const Tensor& from, Tensor to) const;
  absl::Status Drain() const;

  // These come in this order. Only Commit changes what the state holds.
  absl::Status AddShapes(CheckedInputs& inputs);
  absl::Status MakeRoom(const Schedule& schedule);
  // Where `result` must be copied to; empty if nowhere.
  absl::StatusOr<std::optional<Tensor>> Accept(Cell& cell, const Datum& result) const;
  void Commit(InputShapes shapes);
  // In place of Commit: puts back the rows that a run has overwritten. It must have stopped.
  absl::Status Undo(absl::Span<const Slot> journals) const;

  // The shapes of the run after one with `shapes`, if each changes as it last did.
  std::optional<InputShapes> Foresee(const InputShapes& shapes) const;

 private:
  std::shared_ptr<Engine> engine_;
  std::vector<Cell> cells_;
  InputShapes last_shapes_;
  mutable std::unique_ptr<Streams> streams_;  // Made by the first copy.
};

}  // namespace onnxopt

#endif  // ONNXOPT_RUNTIME_SESSION_CELLS_H_

// Analyses that the passes of one run share. Each is computed again once the model has changed.
#ifndef ONNXOPT_PASSES_MANAGER_ANALYSES_H_
#define ONNXOPT_PASSES_MANAGER_ANALYSES_H_

#include <memory>

#include "absl/status/statusor.h"
#include "onnxopt/options.h"
#include "onnxopt/shapes.h"

namespace onnxopt {

// Fails when Options::dims names an axis, or a part of one, that no input has. Under a memory limit
// any value may have it. A pipeline checks this as it starts, since passes take names out.
absl::Status CheckAxisNames(const Model& model, const Options& options);

// The input sizes that Options::dims and Options::shapes give. Fails on an unknown input, and on a
// size that contradicts a static one.
absl::StatusOr<InputShapes> BoundInputShapes(const Model& model, const Options& options);

// The flag that gives a size to an open axis of `input`, such as "--dim batch=N". `fact` is the
// input's at the sizes of `options`.
std::string SizingFlag(const Value& input, const Fact& fact, const Options& options);

class Analyses {
 public:
  explicit Analyses(const Options& options) : options_(options) {}

  // Facts that hold for every input: the only ones that a rewrite or a plan may rest on.
  absl::StatusOr<std::shared_ptr<const Shapes>> Symbolic(const Model& model);
  // Facts at the user's sizes, for costs and offsets. Axes that the user left out stay symbols.
  absl::StatusOr<std::shared_ptr<const Shapes>> Bound(const Model& model);
  // Facts at any sizes.
  absl::StatusOr<std::shared_ptr<const Shapes>> At(const Model& model, const InputShapes& inputs);

  // Forgets everything, as when the context moves on to another model.
  void Clear() { cache_.clear(); }

 private:
  struct Entry {
    const Model* model;
    uint64_t revision;
    InputShapes inputs;
    std::shared_ptr<const Shapes> shapes;
  };

  const Options& options_;
  std::vector<Entry> cache_;
};

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_MANAGER_ANALYSES_H_

// What the passes of one run compute about a model, and share.
#ifndef ONNXOPT_ANALYSES_H_
#define ONNXOPT_ANALYSES_H_

#include <memory>
#include <typeindex>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "onnxopt/options.h"
#include "onnxopt/shapes.h"

namespace onnxopt {

// The input sizes that Options::dims and Options::shapes give. Fails on an unknown input, and on a
// size that contradicts a static one.
absl::StatusOr<InputShapes> BoundInputShapes(const Model& model, const Options& options);

// Each result is computed again once the model has changed. One that you hold does not change: for
// facts that follow your edits, use a Rewriter.
class Analyses {
 public:
  explicit Analyses(const Options& options) : options_(options) {}

  // Facts that hold for every input, as this project's runtime computes them.
  absl::StatusOr<std::shared_ptr<const Shapes>> Symbolic(const Model& model) {
    return At(model, {});
  }
  // The same without the sizes on which runtimes disagree: what a rewrite may rest on.
  absl::StatusOr<std::shared_ptr<const Shapes>> Agreed(const Model& model);
  // Facts at the user's sizes, for costs and offsets. Axes that the user left out stay symbols.
  absl::StatusOr<std::shared_ptr<const Shapes>> Bound(const Model& model);
  // Facts at any sizes.
  absl::StatusOr<std::shared_ptr<const Shapes>> At(const Model& model, const InputShapes& inputs);

  // An analysis of your own: a type with `static absl::StatusOr<T> Of(const Model&, Analyses&)`.
  template <typename T>
  absl::StatusOr<std::shared_ptr<const T>> Get(const Model& model) {
    return Cached<T>(model, {}, [&] { return T::Of(model, *this); });
  }

  void Clear() { cache_.clear(); }

 private:
  struct Entry {
    std::type_index type;
    InputShapes inputs;
    std::shared_ptr<const void> result;
  };

  template <typename T, typename Compute>
  absl::StatusOr<std::shared_ptr<const T>> Cached(const Model& model, const InputShapes& inputs,
                                                  const Compute& compute) {
    if (auto found = Find(model, typeid(T), inputs))
      return std::static_pointer_cast<const T>(found);
    absl::StatusOr<T> computed = compute();
    if (!computed.ok()) return computed.status();
    auto result = std::make_shared<const T>(*std::move(computed));
    cache_.push_back({typeid(T), inputs, result});
    return result;
  }
  std::shared_ptr<const void> Find(const Model& model, std::type_index type,
                                   const InputShapes& inputs);

  const Options& options_;
  const Model* model_ = nullptr;
  uint64_t revision_ = 0;
  std::vector<Entry> cache_;
};

}  // namespace onnxopt

#endif  // ONNXOPT_ANALYSES_H_

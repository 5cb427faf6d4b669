// Inference at one set of sizes after another, which remembers what it has worked out.
//
// Equal facts get one number, and equal nodes one class. A node's results are then looked up by its
// class and the numbers of its operands (value numbering). So the layers of a network are inferred
// once between them, and a decoder's next step only where the length shows.
#ifndef ONNXOPT_IR_SHAPES_SIZER_H_
#define ONNXOPT_IR_SHAPES_SIZER_H_

#include <deque>
#include <memory>
#include <mutex>
#include <vector>

#include "onnxopt/shapes.h"

namespace onnxopt {

struct Sized {
  Fact fact;
  uint64_t number = 0;              // Equal only where the facts are, and never used again.
  DType dtype = DType::kUndefined;  // Undefined unless it is a tensor of known shape.
  Dims dims;
  int64_t bytes = 0;

  bool is_known() const { return dtype != DType::kUndefined; }
};

// The facts of InferShapes, but that a large weight has no `constant`.
class Sizes final : public Shapes {
 public:
  const Sized& Of(const Value& value) const { return *values_[value.id()]; }
  const Fact& operator[](const Value& value) const override { return Of(value).fact; }
  Fact& Mutable(const Value& value) override;

 private:
  friend class Sizer;

  std::vector<const Sized*> values_;  // By Value::id().
  std::deque<Sized> own_;             // Those that hold an unknown, and so equal no others.
  std::shared_ptr<const void> shared_;
};

class Sizer {
 public:
  explicit Sizer(const Model& model);  // Which must outlive it unchanged.
  ~Sizer();

  // Fails as InferShapes does. May be called from many threads.
  absl::StatusOr<std::shared_ptr<const Sizes>> Infer(const InputShapes& inputs);

 private:
  struct Memory;
  class Pass;

  const Model& model_;
  std::vector<int> classes_;                  // By Node::id().
  std::shared_ptr<std::deque<Sized>> fixed_;  // The weights' facts.
  std::vector<const Sized*> weights_;         // By Value::id(); a blank for other values.

  std::mutex mutex_;
  std::shared_ptr<Memory> memory_;
  uint64_t last_number_ = 0;
};

}  // namespace onnxopt

#endif  // ONNXOPT_IR_SHAPES_SIZER_H_

// Sizes as expressions over a model's input axes.
#ifndef ONNXOPT_IR_SHAPES_DIM_H_
#define ONNXOPT_IR_SHAPES_DIM_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

namespace onnxopt {

// An integer: a constant, or an expression over symbols. Constants allocate nothing.
class Dim {
 public:
  Dim(int64_t constant = 0) : constant_(constant) {}  // NOLINT(google-explicit-constructor)

  bool is_constant() const { return expression_ == nullptr; }
  std::optional<int64_t> constant() const {
    return is_constant() ? std::optional(constant_) : std::nullopt;
  }
  // The input shapes do not decide it: it depends on data, on a loop's iteration, or on an
  // operator that inference does not know.
  bool depends_on_data() const;
  std::string ToString() const;

  // True only when the two are equal for every input.
  friend bool operator==(const Dim& a, const Dim& b);

 private:
  struct Expression;

  int64_t constant_;
  std::shared_ptr<const Expression> expression_;
};

}  // namespace onnxopt

#endif  // ONNXOPT_IR_SHAPES_DIM_H_

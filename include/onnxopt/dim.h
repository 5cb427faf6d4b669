// Sizes as expressions over a model's input axes.
#ifndef ONNXOPT_DIM_H_
#define ONNXOPT_DIM_H_

#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "absl/types/span.h"
#include "onnxopt/type.h"

namespace onnxopt {

// An axis of the main graph's input at position `input` of Graph::inputs().
struct InputAxis {
  int input = 0;
  int axis = 0;

  friend auto operator<=>(const InputAxis&, const InputAxis&) = default;
};

// An integer: a constant, or an expression over symbols. Constants allocate nothing.
//
// An expression is a polynomial in canonical form, whose variables are symbols, unknowns, and
// floor divisions, minima, maxima and broadcasts of further expressions. One that outgrows a fixed
// size becomes an unknown. Everything said of a Dim holds in each run that does not fail.
class Dim {
 public:
  static constexpr int64_t kNoLower = std::numeric_limits<int64_t>::min();
  static constexpr int64_t kNoUpper = std::numeric_limits<int64_t>::max();
  struct Expression;

  Dim(int64_t constant = 0) : constant_(constant) {}  // NOLINT(google-explicit-constructor)
  explicit Dim(std::shared_ptr<const Expression> expression)
      : constant_(0), expression_(std::move(expression)) {}

  // A size within these bounds. `name` serves only for printing.
  static Dim Symbol(InputAxis axis, std::string name, int64_t lower = 0, int64_t upper = kNoUpper);
  // An integer that equals only its own copies.
  static Dim Unknown(bool depends_on_data = true, int64_t lower = 0, int64_t upper = kNoUpper);

  bool is_constant() const { return expression_ == nullptr; }
  std::optional<int64_t> constant() const {
    return is_constant() ? std::optional(constant_) : std::nullopt;
  }
  // The input shapes do not decide it: it depends on data, on a loop's iteration, or on an
  // operator that inference does not know.
  bool depends_on_data() const;
  // It stems from constants whose result does not fit in 64 bits.
  bool overflowed() const;
  // Set when this is exactly one symbol.
  std::optional<InputAxis> input_axis() const;

  // Inclusive, and not always tight.
  int64_t lower_bound() const;
  int64_t upper_bound() const;
  // The same integer, of which the caller knows that it is `lower` or more.
  Dim AtLeast(int64_t lower) const;

  // The value with every symbol and unknown replaced; `leaf` is given each as a Dim. Empty when
  // `leaf` is, on overflow, on a division by zero and on sizes that do not broadcast.
  std::optional<int64_t> Evaluate(
      absl::FunctionRef<std::optional<int64_t>(const Dim& leaf)> leaf) const;
  std::string ToString() const;
  size_t Hash() const;
  const Expression* expression() const { return expression_.get(); }

  // True only when the two are equal for every input. So `a != b` proves nothing: see Differ.
  friend bool operator==(const Dim& a, const Dim& b);
  template <typename H>
  friend H AbslHashValue(H state, const Dim& dim) {
    return H::combine(std::move(state), dim.Hash());
  }

 private:
  int64_t constant_;
  std::shared_ptr<const Expression> expression_;
};

Dim operator+(const Dim& a, const Dim& b);
Dim operator-(const Dim& a, const Dim& b);
Dim operator*(const Dim& a, const Dim& b);
// A divisor is taken not to be zero: a*b/b is a.
Dim FloorDiv(const Dim& a, const Dim& b);
Dim CeilDiv(const Dim& a, const Dim& b);
Dim TruncDiv(const Dim& a, const Dim& b);  // Rounds towards zero.
Dim FloorMod(const Dim& a, const Dim& b);
// The q for which a is q*b at every size, if there is one.
std::optional<Dim> ExactQuotient(const Dim& a, const Dim& b);
Dim Min(const Dim& a, const Dim& b);
Dim Max(const Dim& a, const Dim& b);
// The size to which two sizes broadcast, given that they do. Either may be 1.
Dim Broadcast(const Dim& a, const Dim& b);
// The size `a`, or the size `b` where `a` is zero: Reshape's reading of its operand.
Dim NonzeroOr(const Dim& a, const Dim& b);

// Each is true only when it holds for every input.
bool AtMost(const Dim& a, const Dim& b);
bool Below(const Dim& a, const Dim& b);
bool Differ(const Dim& a, const Dim& b);

using Shape = absl::InlinedVector<Dim, 4>;

Dim Product(absl::Span<const Dim> dims);
Shape ToShape(absl::Span<const int64_t> dims);
std::optional<Dims> ToDims(absl::Span<const Dim> shape);  // Empty unless all are constants.
std::string FormatShape(absl::Span<const Dim> shape);     // "[batch,2*sequence]"

}  // namespace onnxopt

#endif  // ONNXOPT_DIM_H_

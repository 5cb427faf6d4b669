// The representation of a Dim, for the files that implement it.
#ifndef ONNXOPT_IR_SHAPES_EXPRESSION_H_
#define ONNXOPT_IR_SHAPES_EXPRESSION_H_

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "onnxopt/dim.h"

namespace onnxopt {

// Dim::kNoLower and Dim::kNoUpper stand for the infinities.
struct Interval {
  int64_t lower = Dim::kNoLower;
  int64_t upper = Dim::kNoUpper;
};

// A variable of a polynomial.
struct Atom {
  enum class Kind : uint8_t { kSymbol, kUnknown, kFloorDiv, kMin, kMax, kBroadcast, kNonzeroOr };

  Kind kind = Kind::kUnknown;
  Dim a;
  Dim b;
  InputAxis axis;
  uint64_t serial = 0;  // An unknown's identity.

  // The rest takes no part in comparisons.
  std::string name;
  Interval bounds;
  bool depends_on_data = false;
  bool overflowed = false;
  int weight = 1;  // The atoms in its tree. It is capped, which bounds every recursion.
};

struct Term {
  int64_t coefficient = 0;
  absl::InlinedVector<std::shared_ptr<const Atom>, 2> factors;  // Sorted; none for the constant.
};

// In graded lexicographic order, highest first, with no zero and no two alike.
using Polynomial = std::vector<Term>;

struct Dim::Expression {
  Polynomial terms;
  Interval bounds;
  bool depends_on_data = false;
  bool overflowed = false;
  int weight = 0;
};

// A total order: negative, zero or positive.
int Compare(const Dim& a, const Dim& b);

Polynomial TermsOf(const Dim& dim);
// Puts `terms` in canonical form. The caller knows that their sum lies within `bounds`.
Dim FromTerms(Polynomial terms, Interval bounds = {});
Dim FromAtom(std::shared_ptr<const Atom> atom);
Dim Compound(Atom::Kind kind, const Dim& a, const Dim& b, Interval bounds);
Dim Overflowed();
// The atom that `dim` is, or null.
const Atom* AsAtom(const Dim& dim);

}  // namespace onnxopt

#endif  // ONNXOPT_IR_SHAPES_EXPRESSION_H_

// The operations on Dim that leave the ring, and the rules that keep their results canonical.
#include <algorithm>
#include <numeric>
#include <utility>

#include "ir/shapes/expression.h"
#include "onnxopt/dim.h"

namespace onnxopt {
namespace {

using Kind = Atom::Kind;

const Atom* AsAtomOf(Kind kind, const Dim& dim) {
  const Atom* atom = AsAtom(dim);
  return atom != nullptr && atom->kind == kind ? atom : nullptr;
}

int64_t Floor(int64_t a, int64_t b) { return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0); }

Interval DividedBounds(const Dim& a, int64_t divisor) {
  Interval bounds;
  if (a.lower_bound() != Dim::kNoLower) bounds.lower = Floor(a.lower_bound(), divisor);
  if (a.upper_bound() != Dim::kNoUpper) bounds.upper = Floor(a.upper_bound(), divisor);
  return bounds;
}

// Takes whole multiples of the divisor out, cancels common factors, and merges nested divisions:
// floor((floor(x/d) + r) / c) is floor((x + d*r) / (d*c)). So a chain of strided convolutions
// stays one division.
Dim DivideByConstant(const Dim& a, int64_t divisor) {
  if (divisor == 1) return a;
  const Interval bounds = DividedBounds(a, divisor);
  if (bounds.lower == bounds.upper) return bounds.lower;
  if (const Atom* atom = AsAtomOf(Kind::kMax, a); atom != nullptr && atom->b.is_constant()) {
    return Max(FloorDiv(atom->a, divisor), FloorDiv(atom->b, divisor));
  }
  Polynomial whole;
  Polynomial rest;
  int64_t offset = 0;
  int64_t common = divisor;
  for (Term& term : TermsOf(a)) {
    const int64_t remainder = term.coefficient % divisor;
    if (term.factors.empty() || remainder == 0) {
      if (term.factors.empty()) offset = remainder < 0 ? remainder + divisor : remainder;
      term.coefficient = Floor(term.coefficient, divisor);
      whole.push_back(std::move(term));
    } else {
      common = std::gcd(common, remainder);
      rest.push_back(std::move(term));
    }
  }
  if (rest.empty()) return FromTerms(std::move(whole), bounds);
  for (Term& term : rest) term.coefficient /= common;
  divisor /= common;
  const Dim numerator = FromTerms(rest) + offset / common;

  std::optional<Dim> quotient;
  for (const Term& term : rest) {
    const Atom& inner = *term.factors[0];
    if (term.coefficient != 1 || term.factors.size() != 1 || inner.kind != Kind::kFloorDiv)
      continue;
    const Dim merged = inner.b * divisor;
    if (!merged.is_constant()) continue;
    quotient = FloorDiv(inner.a + (numerator - FromAtom(term.factors[0])) * inner.b, merged);
    break;
  }
  if (!quotient) {
    quotient = Compound(Kind::kFloorDiv, numerator, divisor, DividedBounds(numerator, divisor));
  }
  for (Term& term : TermsOf(*quotient)) whole.push_back(std::move(term));
  return FromTerms(std::move(whole), bounds);
}

bool AtMost(const Dim& a, const Dim& b, int depth) {
  if (a.upper_bound() <= b.lower_bound()) return true;
  if (a.is_constant() && b.is_constant()) return false;
  if ((b - a).lower_bound() >= 0) return true;
  if (depth-- == 0) return false;
  if (const Atom* x = AsAtomOf(Kind::kMax, a)) {
    return AtMost(x->a, b, depth) && AtMost(x->b, b, depth);
  }
  if (const Atom* y = AsAtomOf(Kind::kMin, b)) {
    return AtMost(a, y->a, depth) && AtMost(a, y->b, depth);
  }
  const Atom* x = AsAtomOf(Kind::kMin, a);
  if (x != nullptr && (AtMost(x->a, b, depth) || AtMost(x->b, b, depth))) return true;
  const Atom* y = AsAtomOf(Kind::kMax, b);
  return y != nullptr && (AtMost(a, y->a, depth) || AtMost(a, y->b, depth));
}

Dim Commutative(Kind kind, const Dim& a, const Dim& b, Interval bounds) {
  return Compare(a, b) < 0 ? Compound(kind, a, b, bounds) : Compound(kind, b, a, bounds);
}

void CollectBroadcast(const Dim& dim, std::vector<Dim>& members) {
  if (const Atom* atom = AsAtomOf(Kind::kBroadcast, dim)) {
    CollectBroadcast(atom->a, members);
    CollectBroadcast(atom->b, members);
  } else if (std::find(members.begin(), members.end(), dim) == members.end()) {
    members.push_back(dim);
  }
}

// The sizes of which at least one is zero exactly when the size `dim` is.
std::vector<Dim> ZeroFactors(const Dim& dim) {
  std::vector<Dim> pending = {dim};
  std::vector<Dim> factors;
  while (!pending.empty()) {
    const Dim next = pending.back();
    pending.pop_back();
    const Atom* atom = AsAtom(next);
    if (next.lower_bound() > 0) continue;
    if (atom != nullptr &&
        (atom->kind == Kind::kBroadcast || (atom->kind == Kind::kMin && atom->bounds.lower >= 0))) {
      pending.insert(pending.end(), {atom->a, atom->b});
    } else if (atom == nullptr && !next.is_constant() && next.expression()->terms.size() == 1) {
      for (const auto& factor : next.expression()->terms[0].factors) {
        pending.push_back(FromAtom(factor));
      }
    } else {
      factors.push_back(next);
    }
  }
  return factors;
}

// Whether one of `sizes` is zero whenever `dim` is.
bool ZeroImplies(const Dim& dim, absl::Span<const Dim> sizes) {
  std::vector<Dim> targets;
  for (const Dim& size : sizes) {
    for (Dim& factor : ZeroFactors(size)) targets.push_back(std::move(factor));
  }
  return std::ranges::all_of(ZeroFactors(dim), [&](const Dim& factor) {
    if (std::find(targets.begin(), targets.end(), factor) != targets.end()) return true;
    const Atom* atom = AsAtomOf(Kind::kNonzeroOr, factor);
    return atom != nullptr && (ZeroImplies(atom->a, targets) || ZeroImplies(atom->b, targets));
  });
}

}  // namespace

Dim FloorDiv(const Dim& a, const Dim& b) {
  if (const std::optional<int64_t> divisor = b.constant()) {
    if (*divisor == 0 || *divisor == Dim::kNoLower) return Dim::Unknown(true, Dim::kNoLower);
    if (*divisor == -1) return a * -1;
    if (a.is_constant()) return Floor(a.lower_bound(), *divisor);
    return *divisor > 0 ? DivideByConstant(a, *divisor) : FloorDiv(a * -1, -*divisor);
  }
  const bool natural = a.lower_bound() >= 0 && b.lower_bound() >= 0;
  if (std::optional<Dim> exact = ExactQuotient(a, b)) return natural ? exact->AtLeast(0) : *exact;
  // A divisor such as 4*n may cancel in part.
  Polynomial primitive = TermsOf(b);
  int64_t content = 0;
  for (const Term& term : primitive) {
    content = term.coefficient == Dim::kNoLower ? 1 : std::gcd(content, term.coefficient);
  }
  if (content > 1) {
    for (Term& term : primitive) term.coefficient /= content;
    if (std::optional<Dim> exact = ExactQuotient(a, FromTerms(std::move(primitive)))) {
      return FloorDiv(*exact, content);
    }
  }
  return Compound(Kind::kFloorDiv, a, b, natural ? Interval{0, a.upper_bound()} : Interval{});
}

Dim CeilDiv(const Dim& a, const Dim& b) {
  if (b.lower_bound() >= 0 && !a.is_constant()) return FloorDiv(a + b - 1, b);
  return FloorDiv(a * -1, b) * -1;
}

Dim TruncDiv(const Dim& a, const Dim& b) {
  if (b.upper_bound() < 0 && b.lower_bound() != Dim::kNoLower) return TruncDiv(a, b * -1) * -1;
  if (b.lower_bound() < 0) {
    return Dim::Unknown(a.depends_on_data() || b.depends_on_data() || b.is_constant(),
                        Dim::kNoLower);
  }
  if (a.lower_bound() >= 0) return FloorDiv(a, b);
  if (std::optional<Dim> exact = ExactQuotient(a, b)) return *exact;
  return FloorDiv(Max(a, 0), b) - FloorDiv(Max(a * -1, 0), b);
}

Dim FloorMod(const Dim& a, const Dim& b) {
  if (b == 0) return FloorDiv(a, b);
  Dim rest = a - FloorDiv(a, b) * b;
  if (rest.is_constant() || b.lower_bound() < 0) return rest;
  return FromTerms(TermsOf(rest), {0, b.is_constant() ? b.upper_bound() - 1 : b.upper_bound()});
}

Dim Min(const Dim& a, const Dim& b) {
  if (AtMost(a, b)) return a;
  if (AtMost(b, a)) return b;
  return Commutative(
      Kind::kMin, a, b,
      {std::min(a.lower_bound(), b.lower_bound()), std::min(a.upper_bound(), b.upper_bound())});
}

Dim Max(const Dim& a, const Dim& b) {
  if (AtMost(b, a)) return a;
  if (AtMost(a, b)) return b;
  return Commutative(
      Kind::kMax, a, b,
      {std::max(a.lower_bound(), b.lower_bound()), std::max(a.upper_bound(), b.upper_bound())});
}

// A broadcast is a set of sizes, kept as a sorted chain so that the order of operands is lost.
Dim Broadcast(const Dim& a, const Dim& b) {
  if (a == b || b == 1) return a;
  if (a == 1) return b;
  if (a.is_constant()) return a;
  if (b.is_constant()) return b;
  if (a.lower_bound() > 1 && !a.depends_on_data()) return a;
  if (b.lower_bound() > 1) return b;
  std::vector<Dim> all;
  CollectBroadcast(a, all);
  CollectBroadcast(b, all);
  std::vector<Dim> members;
  for (size_t i = 0; i < all.size(); ++i) {
    // nonzero_or(x, y) differs from x only where x is zero. If the others are then zero too, so is
    // the broadcast.
    if (const Atom* atom = AsAtomOf(Kind::kNonzeroOr, all[i])) {
      const Dim member = std::exchange(all[i], 1);
      all[i] = ZeroImplies(atom->a, all) ? atom->a : member;
    }
    // Positions are often cut from a table. Past its end they would not broadcast.
    if (const Atom* atom = AsAtomOf(Kind::kMin, all[i])) {
      for (const auto& [size, most] : {std::pair(atom->a, atom->b), std::pair(atom->b, atom->a)}) {
        if (most.lower_bound() <= 1 || std::ranges::count(all, size) == 0) continue;
        all[i] = size;
        break;
      }
    }
    CollectBroadcast(all[i], members);
  }
  std::sort(members.begin(), members.end(),
            [](const Dim& x, const Dim& y) { return Compare(x, y) < 0; });
  Dim chain = members[0];
  for (size_t i = 1; i < members.size(); ++i) {
    const Dim& next = members[i];
    chain = Compound(Kind::kBroadcast, chain, next,
                     {std::min(chain.lower_bound(), next.lower_bound()),
                      std::max(chain.upper_bound(), next.upper_bound())});
  }
  return chain.AtLeast(0);
}

Dim NonzeroOr(const Dim& a, const Dim& b) {
  if (a.lower_bound() >= 1 || a == b) return a;
  if (a == 0) return b;
  if (ZeroImplies(a, {b}) || ExactQuotient(b, a)) return a;
  return Compound(
      Kind::kNonzeroOr, a, b,
      {std::min<int64_t>(1, b.lower_bound()), std::max(a.upper_bound(), b.upper_bound())});
}

bool AtMost(const Dim& a, const Dim& b) { return AtMost(a, b, 2); }

bool Below(const Dim& a, const Dim& b) {
  if (a.upper_bound() < b.lower_bound()) return true;
  return !(a.is_constant() && b.is_constant()) && (b - a).lower_bound() > 0;
}

bool Differ(const Dim& a, const Dim& b) { return a != b && (Below(a, b) || Below(b, a)); }

}  // namespace onnxopt

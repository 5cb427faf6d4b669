// Polynomials: their canonical form, bounds and ring operations.
#include "onnxopt/dim.h"

#include <algorithm>
#include <atomic>
#include <iterator>
#include <tuple>

#include "absl/hash/hash.h"
#include "absl/numeric/int128.h"
#include "absl/strings/str_cat.h"
#include "ir/shapes/expression.h"

namespace onnxopt {
namespace {

constexpr int kMaxWeight = 96;

template <typename T>
int Order(const T& a, const T& b) {
  return a < b ? -1 : static_cast<int>(b < a);
}

int CompareAtoms(const Atom& a, const Atom& b) {
  if (&a == &b) return 0;
  if (int order = Order(std::tie(a.kind, a.axis, a.serial), std::tie(b.kind, b.axis, b.serial))) {
    return order;
  }
  if (int order = Compare(a.a, b.a)) return order;
  return Compare(a.b, b.b);
}

bool AtomBefore(const std::shared_ptr<const Atom>& a, const std::shared_ptr<const Atom>& b) {
  return CompareAtoms(*a, *b) < 0;
}

int CompareMonomials(const Term& a, const Term& b) {
  if (int order = Order(b.factors.size(), a.factors.size())) return order;
  for (size_t i = 0; i < a.factors.size(); ++i) {
    if (int order = CompareAtoms(*a.factors[i], *b.factors[i])) return order;
  }
  return 0;
}

int64_t Clamp(absl::int128 value) {
  return static_cast<int64_t>(std::clamp<absl::int128>(value, Dim::kNoLower, Dim::kNoUpper));
}

Interval BoundsOf(const Dim& dim) { return {dim.lower_bound(), dim.upper_bound()}; }

Interval Plus(Interval a, Interval b) {
  Interval sum;
  if (a.lower != Dim::kNoLower && b.lower != Dim::kNoLower) {
    sum.lower = Clamp(absl::int128(a.lower) + b.lower);
  }
  if (a.upper != Dim::kNoUpper && b.upper != Dim::kNoUpper) {
    sum.upper = Clamp(absl::int128(a.upper) + b.upper);
  }
  return sum;
}

Interval Times(Interval a, Interval b) {
  // With both infinities at 2^63, a product with anything but zero clamps to an infinity again.
  const auto wide = [](int64_t x) { return absl::int128(x) + (x == Dim::kNoUpper ? 1 : 0); };
  const auto [least, most] =
      std::minmax({wide(a.lower) * wide(b.lower), wide(a.lower) * wide(b.upper),
                   wide(a.upper) * wide(b.lower), wide(a.upper) * wide(b.upper)});
  return {Clamp(least), Clamp(most)};
}

Dim MakeUnknown(bool depends_on_data, Interval bounds, bool overflowed) {
  static std::atomic<uint64_t> serial = 0;
  auto atom = std::make_shared<Atom>();
  atom->serial = serial.fetch_add(1, std::memory_order_relaxed);
  atom->bounds = bounds;
  atom->depends_on_data = depends_on_data;
  atom->overflowed = overflowed;
  return FromAtom(std::move(atom));
}

// For a result that has no exact form.
Dim Opaque(const Dim& a, const Dim& b, Interval bounds) {
  return MakeUnknown(a.depends_on_data() || b.depends_on_data(), bounds,
                     a.overflowed() || b.overflowed());
}

std::optional<int64_t> EvaluateAtom(const std::shared_ptr<const Atom>& atom,
                                    absl::FunctionRef<std::optional<int64_t>(const Dim&)> leaf) {
  if (atom->kind == Atom::Kind::kSymbol || atom->kind == Atom::Kind::kUnknown) {
    return leaf(FromAtom(atom));
  }
  const std::optional<int64_t> a = atom->a.Evaluate(leaf);
  const std::optional<int64_t> b = atom->b.Evaluate(leaf);
  if (!a || !b) return std::nullopt;
  switch (atom->kind) {
    case Atom::Kind::kFloorDiv:
      return FloorDiv(*a, *b).constant();
    case Atom::Kind::kMin:
      return std::min(*a, *b);
    case Atom::Kind::kMax:
      return std::max(*a, *b);
    case Atom::Kind::kBroadcast:
      if (*a != *b && *a != 1 && *b != 1) return std::nullopt;
      return *a == 1 ? b : a;
    default:
      return *a != 0 ? a : b;
  }
}

std::string AtomToString(const Atom& atom) {
  static constexpr const char* kNames[] = {"", "?", "div", "min", "max", "broadcast", "nonzero_or"};
  if (atom.kind == Atom::Kind::kSymbol) return atom.name;
  if (atom.kind == Atom::Kind::kUnknown) return "?";
  return absl::StrCat(kNames[static_cast<int>(atom.kind)], "(", atom.a.ToString(), ",",
                      atom.b.ToString(), ")");
}

}  // namespace

int Compare(const Dim& a, const Dim& b) {
  if (a.is_constant() || b.is_constant()) return Order(a.constant(), b.constant());
  if (a.expression() == b.expression()) return 0;
  const Polynomial& x = a.expression()->terms;
  const Polynomial& y = b.expression()->terms;
  if (int order = Order(x.size(), y.size())) return order;
  for (size_t i = 0; i < x.size(); ++i) {
    if (int order = CompareMonomials(x[i], y[i])) return order;
    if (int order = Order(x[i].coefficient, y[i].coefficient)) return order;
  }
  return 0;
}

Polynomial TermsOf(const Dim& dim) {
  if (!dim.is_constant()) return dim.expression()->terms;
  if (dim == 0) return {};
  return {Term{dim.lower_bound(), {}}};
}

Dim FromTerms(Polynomial terms, Interval bounds) {
  std::sort(terms.begin(), terms.end(),
            [](const Term& a, const Term& b) { return CompareMonomials(a, b) < 0; });
  auto result = std::make_shared<Dim::Expression>();
  bool exact = true;
  for (Term& term : terms) {
    if (!result->terms.empty() && CompareMonomials(result->terms.back(), term) == 0) {
      int64_t& sum = result->terms.back().coefficient;
      exact &= !__builtin_add_overflow(sum, term.coefficient, &sum);
    } else {
      result->terms.push_back(std::move(term));
    }
  }
  if (exact) std::erase_if(result->terms, [](const Term& term) { return term.coefficient == 0; });
  Interval sum = {0, 0};
  for (const Term& term : result->terms) {
    Interval product = {term.coefficient, term.coefficient};
    for (const auto& atom : term.factors) {
      product = Times(product, atom->bounds);
      result->weight += atom->weight;
      result->depends_on_data |= atom->depends_on_data;
      result->overflowed |= atom->overflowed;
    }
    sum = Plus(sum, product);
  }
  if (!exact) return MakeUnknown(result->depends_on_data, bounds, result->overflowed);
  if (result->weight == 0) return result->terms.empty() ? 0 : result->terms[0].coefficient;
  result->bounds = {std::max(sum.lower, bounds.lower), std::min(sum.upper, bounds.upper)};
  if (result->weight > kMaxWeight) {
    return MakeUnknown(result->depends_on_data, result->bounds, result->overflowed);
  }
  return Dim(std::move(result));
}

Dim FromAtom(std::shared_ptr<const Atom> atom) { return FromTerms({Term{1, {std::move(atom)}}}); }

Dim Compound(Atom::Kind kind, const Dim& a, const Dim& b, Interval bounds) {
  const auto weight = [](const Dim& d) { return d.is_constant() ? 0 : d.expression()->weight; };
  auto atom = std::make_shared<Atom>();
  atom->kind = kind;
  atom->a = a;
  atom->b = b;
  atom->bounds = bounds;
  atom->depends_on_data = a.depends_on_data() || b.depends_on_data();
  atom->overflowed = a.overflowed() || b.overflowed();
  atom->weight = 1 + weight(a) + weight(b);
  return FromAtom(std::move(atom));
}

Dim Overflowed() { return MakeUnknown(true, {}, true); }

const Atom* AsAtom(const Dim& dim) {
  if (dim.is_constant()) return nullptr;
  const Polynomial& terms = dim.expression()->terms;
  const bool plain = terms.size() == 1 && terms[0].coefficient == 1 && terms[0].factors.size() == 1;
  return plain ? terms[0].factors[0].get() : nullptr;
}

// Long division: each step cancels the remainder's leading term with the divisor's.
std::optional<Dim> ExactQuotient(const Dim& a, const Dim& b) {
  if (b == 0) return std::nullopt;
  const Term divisor = TermsOf(b).front();
  Dim remainder = a;
  Dim quotient = 0;
  for (int step = 0; step < kMaxWeight; ++step) {
    if (remainder == 0) return quotient;
    const Term lead = TermsOf(remainder).front();
    if (lead.coefficient == Dim::kNoLower || lead.coefficient % divisor.coefficient != 0 ||
        !std::includes(lead.factors.begin(), lead.factors.end(), divisor.factors.begin(),
                       divisor.factors.end(), AtomBefore)) {
      break;
    }
    Term term{lead.coefficient / divisor.coefficient, {}};
    std::set_difference(lead.factors.begin(), lead.factors.end(), divisor.factors.begin(),
                        divisor.factors.end(), std::back_inserter(term.factors), AtomBefore);
    const Dim part = FromTerms({std::move(term)});
    quotient = quotient + part;
    remainder = remainder - part * b;
  }
  return std::nullopt;
}

Dim Dim::Symbol(InputAxis axis, std::string name, int64_t lower, int64_t upper) {
  auto atom = std::make_shared<Atom>();
  atom->kind = Atom::Kind::kSymbol;
  atom->axis = axis;
  atom->name = std::move(name);
  atom->bounds = {lower, upper};
  return FromAtom(std::move(atom));
}

Dim Dim::Unknown(bool depends_on_data, int64_t lower, int64_t upper) {
  return MakeUnknown(depends_on_data, {lower, upper}, false);
}

bool Dim::depends_on_data() const { return expression_ && expression_->depends_on_data; }
bool Dim::overflowed() const { return expression_ && expression_->overflowed; }
int64_t Dim::lower_bound() const { return expression_ ? expression_->bounds.lower : constant_; }
int64_t Dim::upper_bound() const { return expression_ ? expression_->bounds.upper : constant_; }

std::optional<InputAxis> Dim::input_axis() const {
  const Atom* atom = AsAtom(*this);
  if (atom == nullptr || atom->kind != Atom::Kind::kSymbol) return std::nullopt;
  return atom->axis;
}

Dim Dim::AtLeast(int64_t lower) const {
  if (is_constant() || lower_bound() >= lower) return *this;
  auto tighter = std::make_shared<Expression>(*expression_);
  tighter->bounds.lower = lower;
  return Dim(std::move(tighter));
}

std::optional<int64_t> Dim::Evaluate(
    absl::FunctionRef<std::optional<int64_t>(const Dim& leaf)> leaf) const {
  if (is_constant()) return constant_;
  int64_t sum = 0;
  for (const Term& term : expression_->terms) {
    int64_t product = term.coefficient;
    for (const auto& atom : term.factors) {
      const std::optional<int64_t> value = EvaluateAtom(atom, leaf);
      if (!value || __builtin_mul_overflow(product, *value, &product)) return std::nullopt;
    }
    if (__builtin_add_overflow(sum, product, &sum)) return std::nullopt;
  }
  return sum;
}

std::string Dim::ToString() const {
  if (is_constant()) return absl::StrCat(constant_);
  std::string text;
  for (const Term& term : expression_->terms) {
    if (!text.empty() && term.coefficient > 0) text += '+';
    const char* separator = "";
    if (term.factors.empty() || (term.coefficient != 1 && term.coefficient != -1)) {
      absl::StrAppend(&text, term.coefficient);
      separator = "*";
    } else if (term.coefficient == -1) {
      text += '-';
    }
    for (const auto& atom : term.factors) {
      absl::StrAppend(&text, separator, AtomToString(*atom));
      separator = "*";
    }
  }
  return text;
}

size_t Dim::Hash() const {
  size_t hash = absl::HashOf(constant_);
  if (is_constant()) return hash;
  for (const Term& term : expression_->terms) {
    hash = absl::HashOf(hash, term.coefficient);
    for (const auto& atom : term.factors) {
      hash = absl::HashOf(hash, atom->kind, atom->axis.input, atom->axis.axis, atom->serial,
                          atom->a.Hash(), atom->b.Hash());
    }
  }
  return hash;
}

bool operator==(const Dim& a, const Dim& b) {
  if (a.expression_ == b.expression_) return a.constant_ == b.constant_;
  return a.expression_ && b.expression_ && Compare(a, b) == 0;
}

Dim operator+(const Dim& a, const Dim& b) {
  if (a.is_constant() && b.is_constant()) {
    int64_t sum = 0;
    return __builtin_add_overflow(a.lower_bound(), b.lower_bound(), &sum) ? Overflowed() : sum;
  }
  if (a == 0) return b;
  if (b == 0) return a;
  Polynomial terms = TermsOf(a);
  for (Term& term : TermsOf(b)) terms.push_back(std::move(term));
  return FromTerms(std::move(terms), Plus(BoundsOf(a), BoundsOf(b)));
}

Dim operator-(const Dim& a, const Dim& b) {
  if (a.is_constant() && b.is_constant()) {
    int64_t rest = 0;
    return __builtin_sub_overflow(a.lower_bound(), b.lower_bound(), &rest) ? Overflowed() : rest;
  }
  return a + b * -1;
}

Dim operator*(const Dim& a, const Dim& b) {
  if (a.is_constant() && b.is_constant()) {
    int64_t result = 0;
    return __builtin_mul_overflow(a.lower_bound(), b.lower_bound(), &result) ? Overflowed()
                                                                             : result;
  }
  if (a == 1) return b;
  if (b == 1) return a;
  const Interval bounds = Times(BoundsOf(a), BoundsOf(b));
  const Polynomial left = TermsOf(a);
  const Polynomial right = TermsOf(b);
  if (left.size() * right.size() > kMaxWeight) return Opaque(a, b, bounds);
  Polynomial terms;
  for (const Term& x : left) {
    for (const Term& y : right) {
      Term& term = terms.emplace_back();
      if (__builtin_mul_overflow(x.coefficient, y.coefficient, &term.coefficient)) {
        return Opaque(a, b, bounds);
      }
      std::merge(x.factors.begin(), x.factors.end(), y.factors.begin(), y.factors.end(),
                 std::back_inserter(term.factors), AtomBefore);
    }
  }
  return FromTerms(std::move(terms), bounds);
}

Dim Product(absl::Span<const Dim> dims) {
  Dim product = 1;
  for (const Dim& dim : dims) product = product * dim;
  return product;
}

Shape ToShape(absl::Span<const int64_t> dims) { return Shape(dims.begin(), dims.end()); }

std::optional<Dims> ToDims(absl::Span<const Dim> shape) {
  Dims dims;
  for (const Dim& dim : shape) {
    if (!dim.is_constant()) return std::nullopt;
    dims.push_back(dim.lower_bound());
  }
  return dims;
}

std::string FormatShape(absl::Span<const Dim> shape) {
  std::string text = "[";
  for (const Dim& dim : shape) absl::StrAppend(&text, text.size() > 1 ? "," : "", dim.ToString());
  return text + "]";
}

}  // namespace onnxopt

// Exporters spell one activation in many ways: Gelu alone has its three factors in any order, and
// either multiplies or divides by its constants. So the nodes after x are not compared with
// patterns. They are evaluated, as polynomials in x and in one "atom", which is a non-linear
// operator applied to a polynomial in x. Once a single value is left open, its coefficients say
// which activation it is.
//
// That is algebra of real numbers. So a step is taken only if floating point follows it closely:
// nothing cancels, and no coefficient is zero, tiny or huge. (x + 1e7) - 1e7 is not x.
#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "passes/fusion/match_util.h"

namespace onnxopt {
namespace {

using Kind = Activation::Kind;

constexpr int kMaxNodes = 12;
constexpr int kMaxUses = 6;
constexpr int kPowers = 4;

// Term kPowers * j + i is the coefficient of x^i atom^j, with j at most one.
using Polynomial = std::array<double, size_t{2} * kPowers>;
constexpr Polynomial kX = {0, 1};
constexpr Polynomial kAtom = {0, 0, 0, 0, 1};

std::optional<Polynomial> Multiply(const Polynomial& a, const Polynomial& b) {
  Polynomial product = {};
  for (int i = 0; i < 2 * kPowers; ++i) {
    for (int j = 0; j < 2 * kPowers; ++j) {
      if (a[i] == 0 || b[j] == 0) continue;
      if (i % kPowers + j % kPowers >= kPowers || i + j >= 2 * kPowers) return std::nullopt;
      if (product[i + j] * a[i] * b[j] < 0) return std::nullopt;
      product[i + j] += a[i] * b[j];
    }
  }
  return product;
}

std::optional<Polynomial> Add(Polynomial a, const Polynomial& b) {
  for (size_t i = 0; i < a.size(); ++i) {
    if (a[i] * b[i] < 0) return std::nullopt;
    a[i] += b[i];
  }
  return a;
}

bool IsModerate(double coefficient) {
  return std::abs(coefficient) >= 0x1p-8 && std::abs(coefficient) <= 0x1p8;
}

class ActivationMatcher {
 public:
  ActivationMatcher(Value& x, DType dtype, Match& m)
      : m_(m),
        dtype_(dtype),
        // One rounding of a constant to its type. Floats are often written with six digits.
        tolerance_(dtype == DType::kFloat32   ? 1e-6
                   : dtype == DType::kFloat16 ? 0x1p-11
                                              : 0x1p-8),
        known_{{&x, kX}} {}

  std::optional<Activation> Run(Value*& result) {
    size_t open_uses = 0;
    while (nodes_.size() < kMaxNodes && known_.back().first->uses().size() <= kMaxUses) {
      open_uses += known_.back().first->uses().size();
      if (!Step()) break;
      for (const Value* input : nodes_.back()->inputs()) open_uses -= Find(input) != nullptr;
      if (open_uses != 0) continue;
      if (const std::optional<Activation> activation = Identify(known_.back().second)) {
        for (Node* node : nodes_) m_.Add(*node);
        result = nodes_.back()->output();
        return activation;
      }
    }
    return std::nullopt;
  }

 private:
  const Polynomial* Find(const Value* value) const {
    for (const auto& [known, polynomial] : known_) {
      if (known == value) return &polynomial;
    }
    return nullptr;
  }

  std::optional<Polynomial> Operand(const Value* value) const {
    if (const Polynomial* known = Find(value)) return *known;
    const std::optional<double> scalar = FloatScalar(value, m_);
    return scalar && IsModerate(*scalar) ? std::optional(Polynomial{*scalar}) : std::nullopt;
  }

  // Evaluates the oldest node that can be, so that the order of use lists does not matter.
  bool Step() {
    std::vector<Node*> readers;
    for (const auto& [value, polynomial] : known_) {
      for (const Use& use : value->uses()) {
        if (m_.MayAdd(*use.node) && Find(use.node->output()) == nullptr) {
          readers.push_back(use.node);
        }
      }
    }
    std::sort(readers.begin(), readers.end(), [](Node* a, Node* b) { return a->id() < b->id(); });
    for (Node* reader : readers) {
      const std::optional<Polynomial> result = Evaluate(*reader);
      if (result &&
          std::ranges::all_of(*result, [](double c) { return c == 0 || IsModerate(c); })) {
        known_.emplace_back(reader->output(), *result);
        nodes_.push_back(reader);
        return true;
      }
    }
    return false;
  }

  std::optional<Polynomial> Evaluate(const Node& node) {
    const std::optional<Polynomial> a = Operand(node.input(0));
    if (!a) return std::nullopt;
    if (node.Is("Add") || node.Is("Mul")) {
      const std::optional<Polynomial> b = Operand(node.input(1));
      if (!b) return std::nullopt;
      return node.Is("Mul") ? Multiply(*a, *b) : Add(*a, *b);
    }
    if (node.Is("Div") || node.Is("Pow")) {
      const std::optional<double> b = FloatScalar(node.input(1), m_);
      if (!b || !IsModerate(*b)) return std::nullopt;
      if (node.Is("Div")) return Multiply(*a, {1 / *b});
      const std::optional<Polynomial> square = Multiply(*a, *a);
      if (square && *b == 3) return Multiply(*square, *a);
      return *b == 2 ? square : std::nullopt;
    }
    if (atom_ != nullptr || !(node.Is("Erf") || AsActivation(node))) return std::nullopt;
    atom_ = &node;
    argument_ = *a;
    return kAtom;
  }

  std::optional<Activation> AsActivation(const Node& node) const {
    if (node.Is("Relu")) return Activation{Kind::kRelu};
    if (node.Is("Sigmoid")) return Activation{Kind::kSigmoid};
    if (node.Is("Tanh")) return Activation{Kind::kTanh};
    if (node.Is("HardSwish")) return Activation{Kind::kHardSwish};
    if (node.Is("Swish")) return Activation{Kind::kSwish, node.GetFloat("alpha", 1)};
    if (node.Is("LeakyRelu")) return Activation{Kind::kLeakyRelu, node.GetFloat("alpha", 0.01F)};
    if (node.Is("HardSigmoid")) {
      return Activation{Kind::kHardSigmoid, node.GetFloat("alpha", 0.2F),
                        node.GetFloat("beta", 0.5F)};
    }
    if (node.Is("Gelu")) {
      return Activation{node.GetString("approximate", "") == "tanh" ? Kind::kGeluTanh
                                                                    : Kind::kGelu};
    }
    if (!node.Is("Clip")) return std::nullopt;
    const auto most = static_cast<float>(ClipLimit(node, dtype_));
    const std::optional<double> low =
        node.input(1) != nullptr ? FloatScalar(node.input(1), m_) : node.GetFloat("min", -most);
    const std::optional<double> high =
        node.input(2) != nullptr ? FloatScalar(node.input(2), m_) : node.GetFloat("max", most);
    if (!low || !high || !(*low <= *high)) return std::nullopt;
    return Activation{Kind::kClip, static_cast<float>(*low), static_cast<float>(*high)};
  }

  bool Near(const Polynomial& actual, const Polynomial& wanted) const {
    for (size_t i = 0; i < wanted.size(); ++i) {
      // The cube's coefficient is the product of two constants.
      const double allowed = (i == 3 ? 2 : 1) * tolerance_ * std::abs(wanted[i]);
      if (std::abs(actual[i] - wanted[i]) > allowed) return false;
    }
    return true;
  }

  std::optional<Activation> Identify(const Polynomial& result) const {
    if (atom_ == nullptr) return std::nullopt;
    constexpr Polynomial kGated = {0, 0, 0, 0, 0, 1};        // x atom
    constexpr Polynomial kHalfway = {0, 0.5, 0, 0, 0, 0.5};  // x (1 + atom) / 2
    if (atom_->Is("Erf")) {
      if (result == kHalfway && Near(argument_, {0, 1 / std::numbers::sqrt2})) {
        return Activation{Kind::kGelu};
      }
      return std::nullopt;
    }
    const Activation atom = AsActivation(*atom_).value_or(Activation{});
    if (result == kAtom && argument_ == kX) return atom;
    const double root = std::sqrt(2 / std::numbers::pi);
    if (atom.kind == Kind::kTanh && result == kHalfway &&
        Near(argument_, {0, root, 0, root * 0.044715})) {
      return Activation{Kind::kGeluTanh};
    }
    if (atom.kind == Kind::kSigmoid && result == kGated && Near(argument_, {0, argument_[1]})) {
      return Activation{Kind::kSwish, static_cast<float>(argument_[1])};
    }
    if (atom.kind == Kind::kHardSigmoid && result == kGated && argument_ == kX &&
        std::abs(atom.alpha * 6 - 1) < 3e-6 && atom.beta == 0.5F) {
      return Activation{Kind::kHardSwish};
    }
    if (atom.kind == Kind::kClip && atom.alpha == 0 && atom.beta == 6 &&
        argument_ == Polynomial{3, 1} && Near(result, {0, 0, 0, 0, 0, 1.0 / 6})) {
      return Activation{Kind::kHardSwish};
    }
    return std::nullopt;
  }

  Match& m_;
  DType dtype_;
  double tolerance_;
  std::vector<std::pair<const Value*, Polynomial>> known_;
  std::vector<Node*> nodes_;
  const Node* atom_ = nullptr;
  Polynomial argument_ = {};
};

}  // namespace

std::optional<Activation> TakeActivation(Value*& result, DType dtype, Match& m) {
  return ActivationMatcher(*result, dtype, m).Run(result);
}

}  // namespace onnxopt

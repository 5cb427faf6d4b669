#include <algorithm>
#include <cstring>

#include "passes/fusion/match_util.h"

namespace onnxopt {
namespace {

constexpr size_t kMaxAddends = 2;

bool IsLastAxisMean(const Node* node, const MatchScope& scope) {
  if (!IsOp(node, "ReduceMean") || !scope.Takes(*node) || node->GetInt("keepdims", 1) != 1) {
    return false;
  }
  int64_t axis = 0;
  if (node->input(1) != nullptr) {
    const Tensor* axes = scope.Constant(*node->input(1));
    if (axes == nullptr || axes->size() != 1 || axes->dtype() != DType::kInt64) return false;
    std::memcpy(&axis, axes->data(), sizeof(axis));
  } else if (node->GetInts("axes").size() == 1) {
    axis = node->GetInts("axes")[0];
  } else {
    return false;
  }
  const int rank = scope.Rank(*node->input(0));
  return rank > 0 && (axis == -1 || axis == rank - 1);
}

class NormMatcher {
 public:
  explicit NormMatcher(const MatchScope& scope) : scope_(scope) {}

  std::optional<NormMatch> Run(Node& anchor) {
    if (!scope_.Takes(anchor)) return std::nullopt;
    const bool is_operator = anchor.Is("LayerNormalization") || anchor.Is("RMSNormalization");
    if (!(is_operator ? ReadOperator(anchor) : ReadSpelledOut(anchor))) return std::nullopt;
    if (!scope_.in_body()) {
      const DType dtype = scope_.fact(*match_.x).dtype;
      if (!IsFusableFloat(dtype) || scope_.fact(*match_.result).dtype != dtype) return std::nullopt;
      for (const Value* operand : {match_.scale, match_.bias}) {
        if (operand != nullptr && scope_.fact(*operand).dtype != dtype) return std::nullopt;
      }
    }
    while (match_.addends.size() < kMaxAddends && TakeAddend()) {
    }
    return std::move(match_);
  }

 private:
  // Whether `operand` has the shape of the normalised axes.
  bool Covers(const Value* operand) const {
    if (operand == nullptr || scope_.in_body()) return true;
    const std::optional<Shape>& shape = scope_.fact(*operand).shape;
    const std::optional<Shape>& whole = scope_.fact(*match_.x).shape;
    return shape && whole && static_cast<int>(shape->size()) == -match_.axis &&
           shape->size() <= whole->size() &&
           std::equal(shape->rbegin(), shape->rend(), whole->rbegin());
  }

  bool IsInside(const Value& value) const {
    return std::all_of(value.uses().begin(), value.uses().end(), [&](const Use& use) {
      return std::find(match_.nodes.begin(), match_.nodes.end(), use.node) != match_.nodes.end();
    });
  }

  void Prepend(Node& node) { match_.nodes.insert(match_.nodes.begin(), &node); }

  void Append(Node& node) {
    match_.nodes.push_back(&node);
    match_.result = node.output();
  }

  // The `op` that alone reads the result so far.
  Node* Next(std::string_view op) const {
    Node* reader = scope_.SoleReader(*match_.result);
    return IsOp(reader, op) ? reader : nullptr;
  }

  bool ReadOperator(Node& node) {
    const int rank = scope_.Rank(*node.input(0));
    const int64_t axis = node.GetInt("axis", -1);
    if (rank < 1 || axis < -rank || axis >= rank || node.output(1) != nullptr ||
        node.output(2) != nullptr) {
      return false;
    }
    match_.x = node.input(0);
    match_.scale = node.input(1);
    match_.bias = node.input(2);
    match_.centers = node.Is("LayerNormalization");
    match_.axis = static_cast<int>(axis < 0 ? axis : axis - rank);
    match_.epsilon = node.GetFloat("epsilon", 1e-5F);
    Append(node);
    return Covers(match_.scale) && Covers(match_.bias);
  }

  bool ReadSpelledOut(Node& mean) {
    if (!IsLastAxisMean(&mean, scope_)) return false;
    Node* square = scope_.SoleWriter(*mean.input(0));
    if (!(IsOp(square, "Pow") && scope_.Scalar(square->input(1)) == 2) &&
        !(IsOp(square, "Mul") && square->input(0) == square->input(1))) {
      return false;
    }
    match_.x = square->input(0);
    match_.centers = false;
    Append(*square);
    Append(mean);
    if (!ReadDivision()) return false;
    ReadCentering();
    ReadCasts();
    if (Node* mul = Next("Mul"); mul != nullptr && Covers(OtherInput(*mul, *match_.result))) {
      match_.scale = OtherInput(*mul, *match_.result);
      Append(*mul);
    }
    if (Node* add = Next("Add"); add != nullptr && Covers(OtherInput(*add, *match_.result))) {
      match_.bias = OtherInput(*add, *match_.result);
      Append(*add);
    }
    return true;
  }

  // x / sqrt(mean + epsilon), or x times the reciprocal.
  bool ReadDivision() {
    Node* add = Next("Add");
    const std::optional<double> epsilon =
        add != nullptr ? scope_.Scalar(OtherInput(*add, *match_.result)) : std::nullopt;
    if (!epsilon) return false;
    match_.epsilon = static_cast<float>(*epsilon);
    Append(*add);
    Node* root = Next("Sqrt");
    if (root == nullptr) return false;
    Append(*root);
    Node* inverse = Next("Reciprocal");
    if (Node* divide = Next("Div")) {
      if (divide->input(0) == match_.x) {
        Append(*divide);
        return true;
      }
      if (scope_.Scalar(divide->input(0)) == 1) inverse = divide;
    }
    if (inverse == nullptr) return false;
    Append(*inverse);
    Node* mul = Next("Mul");
    if (mul == nullptr || OtherInput(*mul, *match_.result) != match_.x) return false;
    Append(*mul);
    return true;
  }

  void ReadCentering() {
    Node* sub = match_.x->producer();
    if (!IsOp(sub, "Sub") || !scope_.Takes(*sub) || !IsInside(*match_.x)) return;
    Node* mean = scope_.SoleWriter(*sub->input(1));
    if (!IsLastAxisMean(mean, scope_) || mean->input(0) != sub->input(0)) return;
    Prepend(*sub);
    Prepend(*mean);
    match_.x = sub->input(0);
    match_.centers = true;
  }

  // Half-precision models widen before and narrow after.
  void ReadCasts() {
    Node* widen = match_.x->producer();
    Node* narrow = Next("Cast");
    if (!IsOp(widen, "Cast") || narrow == nullptr || !scope_.Takes(*widen) ||
        !IsInside(*match_.x) || widen->GetInt("to", 0) != static_cast<int64_t>(DType::kFloat32)) {
      return;
    }
    const DType dtype = scope_.fact(*widen->input(0)).dtype;
    if (!scope_.in_body() &&
        (!IsFusableFloat(dtype) || narrow->GetInt("to", 0) != static_cast<int64_t>(dtype))) {
      return;
    }
    Prepend(*widen);
    Append(*narrow);
    match_.x = widen->input(0);
    match_.rounds = true;
  }

  bool TakeAddend() {
    Node* add = match_.x->producer();
    if (!IsOp(add, "Add") || !scope_.Takes(*add) || !IsInside(*match_.x) ||
        match_.x == match_.scale || match_.x == match_.bias ||
        std::count(match_.addends.begin(), match_.addends.end(), match_.x) != 0) {
      return false;
    }
    // The sum goes on along the operand that is not a vector; in a body, along the inner one.
    const auto is_whole = [&](const Value& operand) {
      return scope_.in_body() ? scope_.Rank(operand) == scope_.Rank(*match_.x)
                              : scope_.SameShape(operand, *match_.x);
    };
    const bool second =
        !is_whole(*add->input(0)) || (scope_.in_body() && add->input(1)->producer() != nullptr);
    Value* x = add->input(second ? 1 : 0);
    Value* addend = add->input(second ? 0 : 1);
    if (!is_whole(*x) || !(is_whole(*addend) || (match_.axis == -1 && Covers(addend)))) {
      return false;
    }
    Prepend(*add);
    match_.x = x;
    match_.addends.insert(match_.addends.begin(), addend);
    return true;
  }

  const MatchScope& scope_;
  NormMatch match_;
};

}  // namespace

std::optional<NormMatch> MatchNorm(Node& anchor, const MatchScope& scope) {
  return NormMatcher(scope).Run(anchor);
}

absl::StatusOr<NormMatch> ReadNormCall(const FusedCall& call, const Shapes& shapes) {
  ASSIGN_OR_RETURN(NormMatch match, MatchWholeBody(call, shapes, &MatchNorm));
  std::vector<Value*> operands = match.addends;
  operands.insert(operands.end(), {match.x, match.scale, match.bias});
  for (const Value* operand : operands) {
    if (operand != nullptr && call.InputSlot(operand) < 0) return UnknownBody(call);
  }
  return match;
}

}  // namespace onnxopt

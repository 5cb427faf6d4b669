#include <algorithm>
#include <cmath>
#include <numeric>

#include "passes/fusion/match_util.h"

namespace onnxopt {
namespace {

constexpr int kMaxSteps = 6;  // Of scalings and transpositions in a row.

// The permutation of a Transpose of this rank, or nothing if it is malformed.
std::vector<int> Permutation(const Node& transpose, int rank) {
  std::vector<int> identity(rank);
  std::iota(identity.begin(), identity.end(), 0);
  const absl::Span<const int64_t> given = transpose.GetInts("perm");
  if (given.empty()) return {identity.rbegin(), identity.rend()};
  if (!std::is_permutation(given.begin(), given.end(), identity.begin(), identity.end())) return {};
  return {given.begin(), given.end()};
}

// Each step that fails leaves the match part way, so alternatives work on copies.
class AttentionMatcher {
 public:
  explicit AttentionMatcher(const MatchScope& scope) : scope_(&scope) {}

  std::optional<AttentionMatch> Run(Node& softmax) {
    if (!softmax.Is("Softmax") || !scope_->Takes(softmax)) return std::nullopt;
    rank_ = scope_->Rank(*softmax.input(0));
    const int64_t axis = softmax.GetInt("axis", softmax.opset() < 13 ? 1 : -1);
    if (rank_ < 3 || rank_ > 4 || (axis != -1 && axis != rank_ - 1)) return std::nullopt;
    match_.nodes = {&softmax};
    match_.result = softmax.output();
    if (!ReadMasks(*softmax.input(0)) || !ReadWeightedSum()) return std::nullopt;

    const DType dtype = scope_->fact(*match_.q.value).dtype;
    if (!IsFusableFloat(dtype) || !std::isnormal(match_.scale)) return std::nullopt;
    // The kernels compute in float between operands of one type, and round to no third.
    for (const Node* node : match_.nodes) {
      const auto to = static_cast<DType>(node->GetInt("to", 0));
      if (node->Is("Cast") && to != dtype && to != DType::kFloat32) return std::nullopt;
    }
    for (const Value* operand : {match_.k.value, match_.v.value, match_.bias}) {
      if (operand != nullptr && scope_->fact(*operand).dtype != dtype) return std::nullopt;
    }
    for (const Value* mask : {match_.bias, match_.condition}) {
      if (mask != nullptr && (!scope_->fact(*mask).shape || scope_->Rank(*mask) > rank_)) {
        return std::nullopt;
      }
    }
    return std::move(match_);
  }

 private:
  void Prepend(Node& node) { match_.nodes.insert(match_.nodes.begin(), &node); }

  void Append(Node& node) {
    match_.nodes.push_back(&node);
    match_.result = node.output();
  }

  static bool IsFloatCast(const Node* node) {
    return IsOp(node, "Cast") && IsFusableFloat(static_cast<DType>(node->GetInt("to", 0)));
  }

  bool ReadMasks(Value& input) {
    Value* scores = &input;
    if (Node* cast = scope_->SoleWriter(*scores); IsFloatCast(cast)) {
      Prepend(*cast);
      scores = cast->input(0);
    }
    Node* add = scope_->SoleWriter(*scores);
    if (!IsOp(add, "Add")) return ReadScores(*scores);
    Prepend(*add);
    for (const int slot : {0, 1}) {
      AttentionMatcher attempt = *this;
      attempt.match_.bias = add->input(1 - slot);
      if (attempt.ReadScores(*add->input(slot))) {
        *this = std::move(attempt);
        return true;
      }
    }
    return false;
  }

  bool ReadScores(Value& masked) {
    Value* scores = &masked;
    if (Node* where = scope_->SoleWriter(*scores); IsOp(where, "Where")) {
      match_.keeps = scope_->Scalar(where->input(2)).has_value();
      const std::optional<double> fill = scope_->Scalar(where->input(match_.keeps ? 2 : 1));
      if (!fill) return false;
      match_.fill = static_cast<float>(*fill);
      match_.condition = where->input(0);
      Prepend(*where);
      scores = where->input(match_.keeps ? 1 : 2);
    }
    for (int step = 0; step < kMaxSteps && TakeScaling(scores); ++step) {
    }
    Node* product = scope_->SoleWriter(*scores);
    if (!IsOp(product, "MatMul")) return false;
    Prepend(*product);
    return ReadOperand(product->input(0), /*scales=*/true, match_.q) &&
           ReadOperand(product->input(1), /*scales=*/true, match_.k);
  }

  // Steps back over a multiplication or division by a constant.
  bool TakeScaling(Value*& value) {
    Node* node = scope_->SoleWriter(*value);
    if (!IsOp(node, "Mul") && !IsOp(node, "Div")) return false;
    const int slot = node->Is("Mul") && scope_->Scalar(node->input(0)) ? 0 : 1;
    const std::optional<double> factor = scope_->Scalar(node->input(slot));
    if (!factor) return false;
    match_.scale = static_cast<float>(match_.scale * (node->Is("Mul") ? *factor : 1 / *factor));
    Prepend(*node);
    value = node->input(1 - slot);
    return true;
  }

  bool ReadOperand(Value* value, bool scales, AttentionMatch::Operand& operand) {
    operand.axes.resize(rank_);
    std::iota(operand.axes.begin(), operand.axes.end(), 0);
    for (int step = 0; step < kMaxSteps; ++step) {
      if (scales && TakeScaling(value)) continue;
      Node* transpose = scope_->SoleWriter(*value);
      if (!IsOp(transpose, "Transpose")) break;
      const std::vector<int> permutation = Permutation(*transpose, rank_);
      if (permutation.empty()) return false;
      for (int& axis : operand.axes) axis = permutation[axis];
      Prepend(*transpose);
      value = transpose->input(0);
    }
    operand.value = value;
    return scope_->fact(*value).shape && scope_->Rank(*value) == rank_;
  }

  // Where(IsNaN(p), 0, p), which PyTorch writes so that a row with no key gives zeros.
  void ReadNanGuard() {
    const absl::Span<const Use> uses = match_.result->uses();
    if (uses.size() != 2) return;
    const bool tests_first = uses[0].node->Is("IsNaN");
    Node* test = uses[tests_first ? 0 : 1].node;
    Node* where = uses[tests_first ? 1 : 0].node;
    if (test->Is("IsNaN") && scope_->Takes(*test) && scope_->SoleReader(*test->output()) == where &&
        where->Is("Where") && where->input(2) == match_.result &&
        scope_->Scalar(where->input(1)) == 0) {
      Append(*test);
      Append(*where);
      match_.zeroes_nan = true;
    }
  }

  void ReadCasts() {
    for (int step = 0; step < 2; ++step) {
      if (Node* cast = scope_->SoleReader(*match_.result); IsFloatCast(cast)) Append(*cast);
    }
  }

  bool ReadWeightedSum() {
    ReadCasts();
    ReadNanGuard();
    ReadCasts();
    Node* product = scope_->SoleReader(*match_.result);
    if (!IsOp(product, "MatMul") || product->input(0) != match_.result ||
        !ReadOperand(product->input(1), /*scales=*/false, match_.v)) {
      return false;
    }
    Append(*product);
    match_.result_axes.resize(rank_);
    std::iota(match_.result_axes.begin(), match_.result_axes.end(), 0);
    if (Node* transpose = scope_->SoleReader(*match_.result); IsOp(transpose, "Transpose")) {
      match_.result_axes = Permutation(*transpose, rank_);
      Append(*transpose);
    }
    return !match_.result_axes.empty();
  }

  const MatchScope* scope_;
  int rank_ = 0;
  AttentionMatch match_;
};

}  // namespace

std::optional<AttentionMatch> MatchAttention(Node& softmax, const MatchScope& scope) {
  return AttentionMatcher(scope).Run(softmax);
}

absl::StatusOr<AttentionMatch> ReadAttentionCall(const FusedCall& call, const Shapes& shapes) {
  return MatchWholeBody(call, shapes, &MatchAttention);
}

}  // namespace onnxopt

// Patterns: descriptions of a value by the nodes that compute it.
//
//   const Capture x;
//   Op("Mul", x, OneUse(Op("Sigmoid", x)))
#ifndef ONNXOPT_PATTERN_H_
#define ONNXOPT_PATTERN_H_

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/types/span.h"
#include "onnxopt/graph.h"
#include "onnxopt/shapes.h"

namespace onnxopt {

class Capture;
class Match;

// Immutable and cheap to copy, so threads may share one.
class Pattern {
 public:
  using Condition = std::function<bool(const Value&, const Match&)>;
  struct Form;

  explicit Pattern(std::shared_ptr<const Form> form) : form_(std::move(form)) {}

  // The writer has this attribute, or leaves it out and this is the default.
  Pattern With(std::string attribute, Attribute::Data data) const;
  // `holds` is asked once the rest has matched. `what` completes "'x' is not ...".
  Pattern If(std::string what, Condition holds) const;
  Pattern As(const Capture& capture) const;
  // Of an Op: this output of the node, in place of the first.
  Pattern Output(int slot) const;

  // False if the operator of `node` alone rules out a match.
  bool MayStartAt(const Node& node) const;
  const Form& form() const { return *form_; }

 private:
  std::shared_ptr<const Form> form_;
};

// Matches any value, and names it. One that stands twice in a pattern matches one value twice.
class Capture : public Pattern {
 public:
  Capture();
};

// The first output of one of `operators`, which are "Op" or "domain:Op" with spaces between. If
// there are `operands`, the node has no further inputs unless the last is Rest(). The two operands
// of a commutative operator match in either order.
Pattern Op(std::string_view operators, std::vector<Pattern> operands = {});
template <typename... Patterns>
Pattern Op(std::string_view operators, const Pattern& first, const Patterns&... rest) {
  return Op(operators, std::vector<Pattern>{first, rest...});
}
Pattern AnyOp();
// The first of `choices` with which the whole pattern matches.
Pattern AnyOf(std::vector<Pattern> choices);
// One slot reads it, in its own graph. So its writer is free to go when that reader does.
Pattern OneUse(const Pattern& pattern);
Pattern Optional(const Pattern& pattern);  // Or an omitted input.
Pattern Rest();                            // Any further inputs.
Pattern Constant();                        // Its tensor is in its fact.
// A constant number, as a scalar or a vector of one, and one that equals `number` in its own type.
Pattern Scalar();
Pattern Scalar(double number);

// The number that Scalar() matches.
std::optional<double> ScalarOf(const Fact& fact);

// The nodes and values that patterns have matched. It can grow piece by piece, which suits a shape
// with many optional parts. A step that fails changes nothing; copy a match to try several.
class Match {
 public:
  // `excluded` is by Node::id(), and may be short. Those nodes match no Op.
  explicit Match(const Shapes& shapes, const std::vector<bool>* excluded = nullptr)
      : shapes_(&shapes), excluded_(excluded) {}

  // The first step. On failure, `why_not` says where the attempt that got furthest ended.
  bool Start(const Pattern& pattern, Node& root, std::string* why_not = nullptr);
  // Each further step binds its captures afresh. This one goes on towards the inputs.
  bool Take(const Pattern& pattern, Value& value);
  // And this towards the outputs: `pattern` matches a reader in the graph of `value`, with
  // `capture` as that value, which has just `uses` uses and then none outside the match. Returns
  // the reader's output, or null.
  Value* TakeReader(const Pattern& pattern, const Capture& capture, Value& value, size_t uses = 1);
  // For a matcher of your own. A node of the root's graph may be added, unless it is excluded.
  bool MayAdd(const Node& node) const;
  void Add(Node& node);

  Node& root() const { return *root_; }
  absl::Span<Node* const> nodes() const { return nodes_; }  // That an Op matched.
  // By the latest step that bound it; null if none did.
  Value* operator[](const Capture& capture) const;
  // Only nodes of the match read it, in its own graph.
  bool Encloses(const Value& value) const;

  const Shapes& shapes() const { return *shapes_; }
  const Fact& fact(const Value& value) const { return (*shapes_)[value]; }
  const Fact& fact(const Capture& capture) const;  // Empty if it is not bound.

 private:
  friend class Attempt;
  bool IsExcluded(const Node& node) const {
    return excluded_ != nullptr && node.id() < std::ssize(*excluded_) && (*excluded_)[node.id()];
  }

  const Shapes* shapes_;
  const std::vector<bool>* excluded_;
  Node* root_ = nullptr;
  absl::InlinedVector<Node*, 8> nodes_;
  absl::InlinedVector<std::pair<const Pattern::Form*, Value*>, 8> bindings_;
};

}  // namespace onnxopt

#endif  // ONNXOPT_PATTERN_H_

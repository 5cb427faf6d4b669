// Facts that follow a model's edits.
//
// They start as one inference of the whole model. An edit that changes a fact makes all that
// follows it stale, and a stale or new value is inferred when someone asks for it. So a sweep that
// edits and asks at every node takes linear time. The exception is a change that reaches the
// results of a nested graph: its node is inferred again as a whole, since a loop feeds back.
#ifndef ONNXOPT_PASSES_REWRITE_FACTS_H_
#define ONNXOPT_PASSES_REWRITE_FACTS_H_

#include <map>
#include <memory>
#include <vector>

#include "ir/shapes/walker.h"
#include "onnxopt/rewrite.h"

namespace onnxopt {

class Rewriter::Facts final : public Shapes {
 public:
  Facts(const Model& model, PassContext& context) : model_(model), context_(context) {}

  // The first question loads them, if nothing else has. If that fails, they know nothing.
  absl::Status Load();
  bool loaded() const { return base_ != nullptr; }
  const absl::Status& status() const { return status_; }

  const Fact& operator[](const Value& value) const override;
  Fact& Mutable(const Value& value) override;
  // Whether the node's inputs agree. Its outputs keep the facts that they have.
  absl::Status Check(const Node& node);
  // Gives a value that has never been inferred the fact of one that it stands for.
  void Adopt(const Value& value, Fact fact);

  void Edited(const Node& node);
  void Refilled(const Value& weight);
  void Erased(const Node& node);

  int keeping = 0;  // While above zero, edits change no value's meaning.

 private:
  // Whatever follows a stale value is stale too.
  enum class State : uint8_t { kNew, kBase, kOwn, kStale };

  State& StateOf(const Value& value);
  bool IsKnown(const Value& value);
  bool KeepsItsFacts(const Node& node);
  void MarkStale();
  void Infer(const Value& wanted);

  const Model& model_;
  PassContext& context_;
  std::shared_ptr<const Shapes> base_;
  absl::Status status_;
  std::unique_ptr<Walker> walker_;
  std::vector<State> states_;  // By Value::id(), as is the next.
  std::vector<std::unique_ptr<Fact>> own_;
  bool any_stale_ = false;
  bool inferring_ = false;
  // Since the last question, by id. True where the edit may have changed the node's results.
  std::map<int, std::pair<const Node*, bool>> edited_;
};

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_REWRITE_FACTS_H_

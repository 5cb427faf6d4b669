// Which values take over the bytes of an input: views, and operators that work in place.
#ifndef ONNXOPT_PASSES_PLANNING_ALIASES_H_
#define ONNXOPT_PASSES_PLANNING_ALIASES_H_

#include <vector>

#include "onnxopt/graph.h"
#include "onnxopt/shapes.h"

namespace onnxopt {

// What may be aliased at all sizes, whatever the order of the nodes.
class AliasRules {
 public:
  // `symbolic` must hold for every input, and outlive the rules.
  AliasRules(const Model& model, const Shapes& symbolic);

  // The value that `value` is a view of, through any number of views; else `value` itself.
  const Value& ViewRoot(const Value& value) const {
    return roots_[value.id()] != nullptr ? *roots_[value.id()] : value;
  }

  bool SharesBytes(const Value& value) const { return roots_[value.id()] != nullptr; }

  // Whether the node's first output may replace this input, once all other readers have finished.
  bool MayOverwrite(const Node& node, int slot) const;

 private:
  bool AreAlike(const Node& node, int slot) const;

  const Shapes& symbolic_;
  std::vector<const Value*> roots_;  // By value; null unless it is a view.
};

struct AliasCounts {
  int views = 0;
  int in_place = 0;
};

// Sets ValuePlan::alias_of throughout a scheduled model that has none.
AliasCounts DeclareAliases(Model& model, const Shapes& symbolic);

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_PLANNING_ALIASES_H_

// The rewrites. Each is a pass of the same name, and `simplify` repeats them all.
//
// A rewrite gives the same results in every run in which the original does not fail, at sizes 0
// and 1 too. It keeps what each surviving value means, so it runs under Rewriter::Keeping, and one
// inference serves a whole round. It may leave nodes unread, for RemoveDead.
#ifndef ONNXOPT_PASSES_SIMPLIFY_REWRITES_H_
#define ONNXOPT_PASSES_SIMPLIFY_REWRITES_H_

#include "onnxopt/op.h"
#include "onnxopt/rewrite.h"
#include "onnxopt/status.h"

namespace onnxopt {

// What folding may add to the weights, in bytes.
struct WeightBudget {
  // Whether the weights may grow by `bytes`; if so, they are counted as having grown.
  bool TakeGrowth(int64_t bytes);
  // A computed weight in the form in which to keep it: once there are many, on disk.
  Tensor Keep(Tensor tensor);

  int64_t one_fold = 256 << 10;
  int64_t total = 16 << 20;
  int64_t kept = 0;
  bool keep_levels = false;  // Leaves the casts of 8-bit and 16-bit integer weights to floats.
};

absl::Status InlineFunctions(Model& model, PassContext& context);

using Rewrite = absl::Status(Rewriter& r, WeightBudget& budget);
Rewrite FoldBranches, RemoveNoOps, FoldConstants, SettleZeros, FoldShapes, MergeChains,
    FoldIntoConv, NameIdioms, MergeDuplicates, RemoveDead;

// Runs `round` until it changes nothing, on fresh facts each time.
absl::Status Repeat(Rewriter& r, int64_t max_rounds, absl::FunctionRef<absl::Status()> round);
inline constexpr int64_t kMaxRounds = 12;

// One sweep, in which --stats counts all of the rules under one name.
absl::Status SweepAs(Rewriter& r, std::string_view statistic, std::vector<Rule> rules);

// Empty for an omitted slot.
inline std::optional<Shape> ElementsOf(const Rewriter& r, const Value* value) {
  return value != nullptr ? r.fact(*value).elements : std::nullopt;
}
// The integers of the input `slot` if the node has it, else of the attribute; none without both.
inline std::optional<Dims> IntsOf(const Rewriter& r, const Node& node, int slot,
                                  std::string_view attribute = "") {
  const IntList list = Operands(node, r.shapes()).Ints(slot, attribute);
  return list.given ? list.constants() : Dims();
}

// The operators that only give their first input another shape.
inline constexpr std::string_view kReshaping = "Reshape Flatten Squeeze Unsqueeze";

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_SIMPLIFY_REWRITES_H_

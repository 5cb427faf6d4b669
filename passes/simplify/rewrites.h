// The rewrites. Each is a pass of the same name, and `simplify` repeats them all.
//
// A rewrite gives the same results in every run in which the original does not fail, at sizes 0
// and 1 too. It may leave nodes unread, for RemoveDead.
#ifndef ONNXOPT_PASSES_SIMPLIFY_REWRITES_H_
#define ONNXOPT_PASSES_SIMPLIFY_REWRITES_H_

#include "absl/status/status.h"
#include "passes/simplify/rewriter.h"

namespace onnxopt {

// These two need no facts.
absl::Status InlineFunctions(Rewriter& rewriter);
void RemoveDead(Rewriter& rewriter);

void FoldBranches(Rewriter& rewriter);
void RemoveNoOps(Rewriter& rewriter);
void FoldConstants(Rewriter& rewriter);
void SettleZeros(Rewriter& rewriter);
void FoldShapes(Rewriter& rewriter);
void MergeChains(Rewriter& rewriter);
void FoldIntoConv(Rewriter& rewriter);
void NameIdioms(Rewriter& rewriter);
void MergeDuplicates(Rewriter& rewriter);

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_SIMPLIFY_REWRITES_H_

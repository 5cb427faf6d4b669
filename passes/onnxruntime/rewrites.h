// Those of ONNX Runtime's graph transformers that can change how many values cross. Its many
// fusions of GPU nodes with each other cannot, and are left out. Each says whether it changed
// anything. The names in the comments are ONNX Runtime's.
#ifndef ONNXOPT_PASSES_ONNXRUNTIME_REWRITES_H_
#define ONNXOPT_PASSES_ONNXRUNTIME_REWRITES_H_

#include "passes/onnxruntime/replica.h"

namespace onnxopt::ort {

// At every level of optimisation.
bool SeparateDequantizers(Replica& replica);  // EnsureUniqueDQForNodeUnit

// Before nodes are placed.
bool Eliminate(Replica& replica);        // Level1_RuleBasedTransformer
bool ShareConstants(Replica& replica);   // ConstantSharing
bool MergeNodes(Replica& replica);       // CommonSubexpressionElimination
bool FoldConstants(Replica& replica);    // ConstantFolding
bool FuseReshapes(Replica& replica);     // ReshapeFusion
bool QuantizeBiases(Replica& replica);   // WeightBiasQuantization
bool MergeTransposes(Replica& replica);  // TransposeOptimizer, in part.

// After nodes are placed. A new node gets its side here.
void SliceForRanges(Replica& replica);  // GatherToSliceFusion
void SettleCasts(Replica& replica);     // InsertCastTransformer, at every level.

}  // namespace onnxopt::ort

#endif  // ONNXOPT_PASSES_ONNXRUNTIME_REWRITES_H_

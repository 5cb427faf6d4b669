#include "passes/manager/builtin.h"

namespace onnxopt {

// Each pass's file defines its Make function; this list is its only declaration.
#define PASS(make, when)                        \
  {                                             \
    extern std::unique_ptr<Pass> make();        \
    passes.push_back({make, InPipeline::when}); \
  }

std::vector<BuiltinPass> BuiltinPasses() {
  std::vector<BuiltinPass> passes;

  // Checking and normalising.
  PASS(MakeStripLowering, kNever);
  PASS(MakeCheckVendors, kAlways);
  PASS(MakeNormalize, kAlways);

  // Simplifying.
  PASS(MakeFreezeDims, kFreezing);
  PASS(MakeSimplify, kOptimizing);
  PASS(MakeInlineFunctions, kNever);
  PASS(MakeFoldBranches, kNever);
  PASS(MakeRemoveNoOps, kNever);
  PASS(MakeFoldConstants, kNever);
  PASS(MakeSettleZeros, kNever);
  PASS(MakeFoldShapes, kNever);
  PASS(MakeMergeChains, kNever);
  PASS(MakeFoldIntoConv, kNever);
  PASS(MakeNameIdioms, kNever);
  PASS(MakeMergeDuplicates, kNever);
  PASS(MakeRemoveDead, kNever);
  PASS(MakeNameTransposes, kOptimizing);

  // Legalising.
  PASS(MakeStandardize, kStandardizing);
  PASS(MakePlaceState, kStateful);
  PASS(MakeLegalize, kOptimizing);
  PASS(MakeExpandForCpu, kNever);

  // Placing.
  PASS(MakeAssignDevices, kAlways);
  PASS(MakeFindBoundaries, kAlways);
  PASS(MakeInsertCopies, kAlways);

  // Fusing.
  PASS(MakeFuse, kOptimizing);
  PASS(MakeChooseLayout, kOptimizing);
  PASS(MakeFuseForCpu, kNever);

  // Planning.
  PASS(MakeOrderNodes, kAlways);
  PASS(MakeStreamWeights, kLimited);
  PASS(MakeScheduleStreams, kAlways);
  PASS(MakePlanMemory, kAlways);
  PASS(MakeVerifyPlan, kAlways);

  return passes;
}

}  // namespace onnxopt

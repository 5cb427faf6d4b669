// The functions of OpDef::follow.
#ifndef ONNXOPT_IR_OPS_DEFS_TRACKING_H_
#define ONNXOPT_IR_OPS_DEFS_TRACKING_H_

#include <functional>

#include "ir/shapes/tracking.h"

namespace onnxopt::tracking {

struct Operation;
extern const Operation kAbs, kAdd, kCeil, kDiv, kEqual, kFloor, kGreater, kGreaterOrEqual, kLess,
    kLessOrEqual, kMax, kMin, kMul, kNeg, kNot, kReciprocal, kRound, kSqrt, kSub, kXor;

std::function<void(Site&)> Each(const Operation& operation);      // Element by element.
std::function<void(Site&)> Variadic(const Operation& operation);  // Likewise, over any number.
std::function<void(Site&)> Reducing(const Operation& operation);

void Cast(Site& site);
void Clip(Site& site);
void Concat(Site& site);
void Constant(Site& site);
void ConstantOfShape(Site& site);
void Expand(Site& site);
void Gather(Site& site);
void Mod(Site& site);
void OneHot(Site& site);
void Pow(Site& site);
void Range(Site& site);
void Scatter(Site& site);
void SequenceLength(Site& site);
void ShapeOf(Site& site);
void Size(Site& site);
void Slice(Site& site);
void Split(Site& site);
void Tile(Site& site);
void Transpose(Site& site);
void Where(Site& site);

}  // namespace onnxopt::tracking

#endif  // ONNXOPT_IR_OPS_DEFS_TRACKING_H_

// The order contract by brute force, to hold the verifier against.
#ifndef ONNXOPT_TESTS_SUPPORT_PLAN_ORACLE_H_
#define ONNXOPT_TESTS_SUPPORT_PLAN_ORACLE_H_

#include "onnxopt/graph.h"
#include "onnxopt/shapes.h"
#include "passes/planning/binding.h"

namespace onnxopt {

// Draws every edge that the contract names, takes the transitive closure, and tries every read and
// every pair of values. It takes residency, and which operators may alias, on trust.
bool IsSafeByBruteForce(const Model& model, const Shapes& symbolic, const Binding& binding);

}  // namespace onnxopt

#endif  // ONNXOPT_TESTS_SUPPORT_PLAN_ORACLE_H_

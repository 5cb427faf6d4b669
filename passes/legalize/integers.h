// Integer products and quantised levels, carried in floats by a target that has no kernel for them.
#ifndef ONNXOPT_PASSES_LEGALIZE_INTEGERS_H_
#define ONNXOPT_PASSES_LEGALIZE_INTEGERS_H_

#include <cstdint>

#include "onnxopt/builder.h"

namespace onnxopt {

// What the whole floats are that a body casts to integers in its last node.
enum class Whole : uint8_t {
  kNo,  // It ends in no such cast.
  kLevels,
  kSums,
  kSumsBeforeBias,  // Their one reader adds constants to them, and cannot wrap.
};

inline bool IsIntegerProduct(const Node& node) {
  return node.Is("MatMulInteger") || node.Is("ConvInteger");
}

// Such a node as a MatMul or a Conv of levels less their zero points. Unlike an expansion it looks
// at the node's readers: the sums are exact unless those go on to round them to floats.
absl::StatusOr<Body> MultiplyInFloats(const Node& node, const Shapes& shapes, Whole& whole);

// Has the readers of that last node take its floats, where they would only cast them back.
void SkipIntegers(Node& cast, Whole whole, Namer& namer);

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_LEGALIZE_INTEGERS_H_

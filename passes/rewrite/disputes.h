// Where ONNX's text leaves a result open, or runtimes differ from it. The user's runtime has the
// last word on such a node, so nothing folds it, expands it or moves it to another opset.
#ifndef ONNXOPT_PASSES_REWRITE_DISPUTES_H_
#define ONNXOPT_PASSES_REWRITE_DISPUTES_H_

#include <memory>
#include <optional>
#include <string_view>

#include "absl/status/statusor.h"
#include "onnxopt/operands.h"
#include "onnxopt/pass.h"

namespace onnxopt {

struct Dispute {
  enum class Over : uint8_t { kElements, kSizes, kRank };

  Over over;
  std::string_view subject;  // Completes "runtimes disagree on ...".
};

// What the node's attributes, shapes and constant parameters show.
std::optional<Dispute> FindDispute(const Operands& in);

// Whether another runtime could compute other results from these constant operands.
bool ResultsAreDisputed(const Operands& in, absl::Span<const Tensor> results);

// ONNX Runtime's kernels for these take the low half of an int64 for signed when the high halves
// are equal, so that the greater of 7 and 2^31 is 7.
inline constexpr std::string_view kMisorderingInt64 = "Clip Max Min ReduceMax ReduceMin Relu Sign";

// With ceil_mode, a pool's last window may start in the padding. From opset 22 on it is left out.
bool LastWindowMayLieInPadding(const Node& pool);

// The symbolic facts, but for all that follows from a disputed size: what a rewrite may rest on.
absl::StatusOr<std::shared_ptr<const Shapes>> AgreedFacts(const Model& model, PassContext& context);

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_REWRITE_DISPUTES_H_

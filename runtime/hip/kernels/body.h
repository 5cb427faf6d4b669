// The sizes inside a fused call, in one execution of it.
#ifndef ONNXOPT_RUNTIME_HIP_KERNELS_BODY_H_
#define ONNXOPT_RUNTIME_HIP_KERNELS_BODY_H_

#include <vector>

#include "absl/container/flat_hash_set.h"
#include "passes/fusion/fused.h"
#include "runtime/hip/registry.h"

namespace onnxopt::hip {

// A view whose sizes are known, in a tensor's memory.
struct StridedView {
  struct Axis {
    int64_t size = 1;
    int64_t step = 0;
    int64_t repeats =
        1;  // So many neighbours are one element, and `step` is from those to the next.
  };

  void* data = nullptr;
  absl::InlinedVector<Axis, 5> axes;
};

class BodySizer {
 public:
  explicit BodySizer(const Node& call) : call_(call) {}

  const FusedCall& call() const { return call_; }

  // Infer() gives the facts of the call's inputs, of these values, and of what they follow from.
  void Require(const Value& value);
  absl::StatusOr<Shapes> Infer(const KernelContext& context) const;

  // `value` in the memory of the call's input `source`, with its last axes from `merged` on as one.
  absl::StatusOr<StridedView> ViewOf(const Value& value, const Value& source, const Shapes& facts,
                                     const KernelContext& context, int merged = INT_MAX) const;

 private:
  FusedCall call_;
  absl::flat_hash_set<const Node*> needed_;
};

}  // namespace onnxopt::hip

#endif  // ONNXOPT_RUNTIME_HIP_KERNELS_BODY_H_

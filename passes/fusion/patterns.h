// Recognises products with their epilogues, normalisations and attention, in any exporter's form.
//
// Each has a pattern for its core, and a function that grows such a match as far as it goes. They
// change nothing. They serve twice: on a model's graph, to find what may be fused, and on the body
// of a fused call, to tell its kernel what to compute. There they are given no Claims.
#ifndef ONNXOPT_PASSES_FUSION_PATTERNS_H_
#define ONNXOPT_PASSES_FUSION_PATTERNS_H_

#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "onnxopt/pattern.h"
#include "onnxopt/quantized.h"
#include "passes/fusion/chains.h"
#include "passes/fusion/fused.h"
#include "passes/fusion/views.h"

namespace onnxopt {

struct Activation {
  enum class Kind : int32_t {
    kNone,
    kRelu,
    kClip,       // To [alpha, beta].
    kLeakyRelu,  // With the slope alpha.
    kSigmoid,
    kTanh,
    kHardSigmoid,  // clip(alpha * x + beta, 0, 1)
    kHardSwish,
    kGelu,
    kGeluTanh,
    kSwish,  // x * sigmoid(alpha * x)
  };

  Kind kind = Kind::kNone;
  float alpha = 0;
  float beta = 0;
};

// result = activation(product + bias + residual), or activation(product + bias) + residual.
struct ProductMatch {
  // A MatMul, Gemm or Conv, or a product with packed weights, with its own bias if it has one.
  Node* product = nullptr;
  Node* dequantize = nullptr;  // Of the right operand, which the kernel then keeps packed.
  bool transposed = false;     // That node's result, or else `right`, is [columns, depth].
  Value* scale = nullptr;      // Of the sums of a MatMulInteger: one, or one a column.
  Value* bias = nullptr;       // Of a MatMul: a vector along the last axis.
  Value* residual = nullptr;   // Has the result's shape for a Conv; may broadcast otherwise.
  bool residual_last = false;
  Activation activation;
  Value* result = nullptr;

  // On a GPU, the product's operands may follow from these: by movement, by a Transpose of a
  // constant matrix, or for a Conv by dequantising constants.
  Value* left = nullptr;
  Value* right = nullptr;
  bool reshapes = false;  // The sums, before the residual and the activation.
  // In place of an activation, floats may be quantised to 256 levels and back: to multiples of
  // `step`, from `lowest` times it.
  float step = 0;
  float lowest = 0;
};

// A floating-point product or convolution, and its longest epilogue, which may be empty.
const Pattern& ProductCore();
absl::StatusOr<ProductMatch> GrowProduct(Match& m);
absl::StatusOr<ProductMatch> GrowGpuProduct(Match& m, const Claims* claims);
// A view of an image as [images, channels, pixels], if each of those is one run.
std::optional<View> AsImage(const std::optional<View>& view, const Shape& shape);

// The right operand of a product, if it is packed. Its slots are those of `node`, which is the
// product itself or the call that holds it.
absl::StatusOr<std::optional<QuantizedMatrix>> ReadPackedWeights(const ProductMatch& match,
                                                                 const Node& node,
                                                                 const Shapes& shapes);

// What the CPU fuses: a product with a constant or packed matrix, which may be a MatMulInteger with
// the Cast and the Mul that scale its sums.
const Pattern& HostProductCore();
absl::StatusOr<ProductMatch> GrowHostProduct(Match& m);

// Whether one launch can compute `match` with others of the same left operand: it is a MatMul with
// a constant matrix and at most a constant bias.
bool MayShareLaunch(const ProductMatch& match, const Shapes& shapes,
                    const FusedCall* call = nullptr);
inline constexpr int kMaxSharedProducts = 3;
// Such products need their weights packed. The kernels count packed chunks in 32 bits, and padding
// can make one of each element.
inline constexpr int64_t kMaxPackedWeights = int64_t{1} << 29;
inline constexpr int64_t kMaxPackedAxis = int64_t{1} << 25;

// What a GPU kernel does to whole rows of `x`, between two chains.
struct RowsMatch {
  enum class Kind : uint8_t { kNormalize, kCenterAndNormalize, kSoftmax, kLogSoftmax };

  Kind kind = Kind::kNormalize;
  Value* x = nullptr;
  // Where the rows end up. If `affine` is set, that node still scales and shifts them.
  Value* result = nullptr;
  const Node* affine = nullptr;
  int64_t axis = -1;
  bool to_last = false;  // A row has the axes after `axis` too.
  // In place of those, a row is a group of an image's channels. Zero makes each channel a group.
  std::optional<int64_t> groups;
  float epsilon = 0;
};

// A Softmax or a normalisation that is one node.
bool IsRowsOperator(const Node& node);
RowsMatch ReadRowsOperator(const Node& node);
// Those, the division of a spelled-out normalisation, and PyTorch's form of GroupNormalization.
const Pattern& RowsCore();
absl::StatusOr<RowsMatch> GrowRows(Match& m, const Claims* claims);

// result = normalise(x + addends) * scale + bias, over the axes from `axis` on, computed in float.
// Every operand and result has one element type. It is what the CPU fuses.
struct NormMatch {
  Value* x = nullptr;
  // At most two, in the order of their nodes. Each has the shape of `x`, or is a vector along the
  // one normalised axis.
  std::vector<Value*> addends;
  Value* scale = nullptr;  // Either may be null; else it has the normalised axes' shape.
  Value* bias = nullptr;
  bool centers = true;  // False for RMSNorm.
  int axis = -1;        // Negative.
  float epsilon = 0;
  bool rounds = false;  // A Cast rounds the normalised value before the scale.
  Value* result = nullptr;
};

// A LayerNormalization, an RMSNormalization, or the division of a spelled-out one.
const Pattern& NormCore();
absl::StatusOr<NormMatch> GrowNorm(Match& m);

// result = transpose(softmax(scale * Q K + mask) V), with operands of rank 3 or 4.
struct AttentionMatch {
  struct Operand {
    Value* value = nullptr;
    std::vector<int> axes;  // On the CPU, axis i of `seen` is axis axes[i] of `value`.
    Value* seen = nullptr;  // What the product or the mask reads, which is a view of `value`.
  };

  Operand q;          // [..., queries, depth]
  Operand k;          // [..., depth, keys]
  Operand v;          // [..., keys, width]
  int64_t group = 1;  // The heads of `q` that share one of `k` and `v`.
  float scale = 1;
  Operand condition;  // Scores are `fill` where it differs from `keeps`.
  Operand bias;       // Then this is added,
  // and on a GPU this too. With `windows`, the scores' batch was split in two for it.
  Operand second_bias;
  bool windows = false;
  bool keeps = true;
  float fill = 0;
  bool zeroes_nan = false;       // A row with every key masked gives zeros.
  std::vector<int> result_axes;  // Axis i of the result is axis result_axes[i] of the product.
  Value* result = nullptr;
};

// The Softmax, with all that leads to it.
const Pattern& AttentionCore();
absl::StatusOr<AttentionMatch> GrowAttention(Match& m);
// Likewise, where operands may be any views whose rows are contiguous.
const Pattern& GpuAttentionCore();
absl::StatusOr<AttentionMatch> GrowGpuAttention(Match& m, const Claims* claims);
// The product of queries and keys, if no such view of its keys is to be had.
Node* ScoresOfTurnedKeys(const Match& m, const Claims& claims);

// What a fused call computes, in values of its body: see FusedCall::InputSlot. These fail when the
// body is not one that `fuse` writes. A FusedMatMul may hold several products of one left operand,
// one an output: see MayShareLaunch.
absl::StatusOr<std::vector<ProductMatch>> ReadProductCall(const FusedCall& call,
                                                          const Shapes& shapes);
absl::StatusOr<ProductMatch> ReadHostProductCall(const FusedCall& call, const Shapes& shapes);
absl::StatusOr<RowsMatch> ReadRowsCall(const FusedCall& call, const Shapes& shapes);
absl::StatusOr<AttentionMatch> ReadGpuAttentionCall(const FusedCall& call, const Shapes& shapes);
absl::StatusOr<NormMatch> ReadNormCall(const FusedCall& call, const Shapes& shapes);
absl::StatusOr<AttentionMatch> ReadAttentionCall(const FusedCall& call, const Shapes& shapes);

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_FUSION_PATTERNS_H_

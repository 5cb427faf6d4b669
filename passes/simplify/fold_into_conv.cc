// A node that scales and shifts each channel of a convolution's result becomes part of its weights.
#include <cmath>

#include "ir/elements.h"
#include "ir/onnx/residency.h"
#include "passes/simplify/rewrites.h"

namespace onnxopt {
namespace {

using PerChannel = std::vector<double>;

// y = x * scale
struct Affine {
  PerChannel scale;
  PerChannel shift;
};

std::optional<PerChannel> ReadChannels(const Value* value, int64_t channels) {
  const Tensor* tensor = value != nullptr ? value->constant() : nullptr;
  if (tensor == nullptr || (tensor->size() != channels && tensor->size() != 1)) return std::nullopt;
  absl::StatusOr<PerChannel> values = ReadDoubles(*tensor);
  if (!values.ok()) return std::nullopt;
  if (tensor->size() == 1) return PerChannel(channels, (*values)[0]);
  return *std::move(values);
}

std::optional<Affine> ReadBatchNormalization(const Node& node, int64_t channels) {
  // Before opset 14, it is the further outputs that mean training.
  if (node.GetInt("training_mode", 0) != 0 || node.GetInt("spatial", 1) != 1 || node.opset() < 7) {
    return std::nullopt;
  }
  const auto scale = ReadChannels(node.input(1), channels);
  const auto bias = ReadChannels(node.input(2), channels);
  const auto mean = ReadChannels(node.input(3), channels);
  const auto variance = ReadChannels(node.input(4), channels);
  if (!scale || !bias || !mean || !variance) return std::nullopt;
  Affine affine{*scale, *bias};
  for (int64_t c = 0; c < channels; ++c) {
    affine.scale[c] /= std::sqrt((*variance)[c] + node.GetFloat("epsilon", 1e-5F));
    affine.shift[c] -= (*mean)[c] * affine.scale[c];
  }
  return affine;
}

// An Add or a Mul whose other operand varies along axis 1 alone.
std::optional<Affine> ReadArithmetic(const Node& node, const Value* operand, int64_t channels,
                                     int rank) {
  const std::optional<PerChannel> values = ReadChannels(operand, channels);
  if (!values || node.opset() < 7) return std::nullopt;
  const Tensor& tensor = *operand->constant();
  const int axis = tensor.rank() - (rank - 1);
  if (axis > 1 || (tensor.size() != 1 && (axis < 0 || tensor.dims()[axis] != channels))) {
    return std::nullopt;
  }
  if (node.Is("Add")) return Affine{PerChannel(channels, 1), *values};
  return Affine{*values, PerChannel(channels, 0)};
}

// `tensor` with each run of `inner` elements times that run's factor. Empty if a result
// is not finite, as may happen in 16 bits.
std::optional<Tensor> ScaleRuns(const Tensor& tensor, int64_t inner,
                                absl::FunctionRef<double(int64_t run)> factor) {
  absl::StatusOr<Tensor> result = tensor.Clone();  // Which also aligns it.
  ReleasePages(tensor);
  if (!result.ok()) return std::nullopt;
  bool finite = true;
  const absl::Status status = Dispatch(kFloatTypes, tensor.dtype(), [&]<typename T>() {
    T* data = result->mutable_data<T>();
    for (int64_t run = 0; run < tensor.size() / inner; ++run) {
      const double scale = factor(run);
      for (T& element : absl::MakeSpan(data + run * inner, inner)) {
        element = T(static_cast<Widened<T>>(static_cast<Widened<T>>(element) * scale));
        finite &= std::isfinite(static_cast<Widened<T>>(element));
      }
    }
  });
  return status.ok() && finite ? std::optional(*std::move(result)) : std::nullopt;
}

// Folds `node` into the convolution that writes its input `slot`.
bool Fold(Rewriter& rewriter, Node& node, int slot) {
  Node* conv = WriterOf(node.input(slot), "Conv");
  if (conv == nullptr) conv = WriterOf(node.input(slot), "ConvTranspose");
  if (conv == nullptr || conv->output()->uses().size() != 1 || &conv->graph() != &node.graph()) {
    return false;
  }
  Value* weight = conv->input(1);
  const Tensor* filter = rewriter.constant(weight);
  const int64_t groups = conv->GetInt("group", 1);
  if (filter == nullptr || filter->rank() < 3 || filter->size() == 0 || groups < 1 ||
      filter->dims()[0] % groups != 0) {
    return false;
  }
  // Conv's filter is [out, in / groups, ...], and ConvTranspose's [in, out / groups, ...].
  const bool transposed = conv->Is("ConvTranspose");
  const int64_t rows = filter->dims()[0];
  const int64_t columns = filter->dims()[1];
  const int64_t channels = transposed ? columns * groups : rows;
  const std::optional<Affine> affine =
      node.Is("BatchNormalization")
          ? ReadBatchNormalization(node, channels)
          : ReadArithmetic(node, node.input(1 - slot), channels, filter->rank());
  if (!affine) return false;

  absl::StatusOr<Tensor> bias = Tensor::Allocate(filter->dtype(), {channels});
  const std::optional<PerChannel> old_bias =
      conv->input(2) != nullptr ? ReadChannels(conv->input(2), channels) : PerChannel(channels, 0);
  if (!bias.ok() || !old_bias || !IsFloat(filter->dtype())) return false;
  for (int64_t c = 0; c < channels; ++c) {
    StoreDouble(filter->dtype(), bias->mutable_data(), c,
                (*old_bias)[c] * affine->scale[c] + affine->shift[c]);
    if (!std::isfinite(LoadDouble(filter->dtype(), bias->data(), c))) return false;
  }
  if (!node.Is("Add")) {
    const bool is_shared = weight->uses().size() > 1;
    if (is_shared && !rewriter.TakeGrowth(filter->byte_size())) return false;
    const std::optional<Tensor> scaled =
        ScaleRuns(*filter, filter->size() / rows / (transposed ? columns : 1), [&](int64_t run) {
          return affine
              ->scale[transposed ? run / columns / (rows / groups) * columns + run % columns : run];
        });
    if (!scaled) return false;
    conv->SetInput(
        1, &rewriter.AddConstant(node.graph(), weight->name + "_folded", rewriter.Keep(*scaled)));
  }
  conv->SetInput(2, &rewriter.AddConstant(node.graph(), conv->name + "_bias", *std::move(bias)));
  return rewriter.Replace(node, {conv->output()});
}

}  // namespace

void FoldIntoConv(Rewriter& rewriter) {
  rewriter.Apply("folded into convolutions", [&](Node& node) {
    if (node.num_outputs() != 1 || node.output() == nullptr) return false;
    if (node.Is("BatchNormalization")) return Fold(rewriter, node, 0);
    return (node.Is("Add") || node.Is("Mul")) &&
           (Fold(rewriter, node, 0) || Fold(rewriter, node, 1));
  });
}

}  // namespace onnxopt

// A node that scales and shifts each channel of a convolution's result becomes part of its weights,
// and zeros around its input become its own padding.
#include <array>
#include <cmath>

#include "onnxopt/elements.h"
#include "onnxopt/movement.h"
#include "onnxopt/weights.h"
#include "passes/simplify/rewrites.h"

namespace onnxopt {
namespace {

using PerChannel = std::vector<double>;

// y = x * scale + shift
struct Affine {
  PerChannel scale;
  PerChannel shift;
  // How many times larger than the result its two terms are: what a rounding of them grows by.
  double cancellation = 1;
};

// The distance from 1 to the next number.
double RoundingOf(DType dtype) {
  if (dtype == DType::kFloat16) return 0x1p-10;
  if (dtype == DType::kBFloat16) return 0x1p-7;
  return dtype == DType::kFloat32 ? 0x1p-23 : 0x1p-52;
}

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
    const double deviation = std::sqrt((*variance)[c] + node.GetFloat("epsilon", 1e-5F));
    affine.cancellation = std::max(affine.cancellation, std::abs((*mean)[c]) / deviation);
    affine.scale[c] /= deviation;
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

// What a channel's weights lose by falling among the subnormal numbers, beside their sizes.
struct Underflow {
  double error = 0;
  double magnitude = 0;
};

// `tensor` with each run of `inner` elements times the scale of that run's channel. Empty if that
// would cost more than a rounding, as is easily so in 16 bits: where a weight overflows, where more
// than a few underflow, or where those of one channel lose more than its typical weight rounds by.
std::optional<Tensor> ScaleRuns(const Tensor& tensor, int64_t inner, const PerChannel& scales,
                                absl::FunctionRef<int64_t(int64_t run)> channel_of) {
  constexpr int64_t kWeightsForEachUnderflow = 64;
  absl::StatusOr<Tensor> result = tensor.Clone();  // Which also aligns it.
  ReleasePages(tensor);
  if (!result.ok()) return std::nullopt;
  const double rounding = RoundingOf(tensor.dtype());
  std::vector<Underflow> channels(scales.size());
  int64_t underflows = 0;
  bool finite = true;
  const absl::Status status = Dispatch(kFloatTypes, tensor.dtype(), [&]<typename T>() {
    T* data = result->mutable_data<T>();
    for (int64_t run = 0; run < tensor.size() / inner; ++run) {
      const int64_t channel = channel_of(run);
      const double scale = scales[channel];
      for (T& element : absl::MakeSpan(data + run * inner, inner)) {
        const double exact = static_cast<Widened<T>>(element) * scale;
        element = T(static_cast<Widened<T>>(exact));
        // A weight that vanished would turn an infinite input into NaN.
        if (std::is_same_v<T, Half> && exact != 0 && element == 0) {
          element = T(static_cast<float>(std::copysign(0x1p-24, exact)));
        }
        const double error = std::abs(static_cast<Widened<T>>(element) - exact);
        finite &= std::isfinite(error);
        channels[channel].magnitude += std::abs(exact);
        if (error <= rounding * std::abs(exact)) continue;
        channels[channel].error += error;
        ++underflows;
      }
    }
  });
  const auto weights_a_channel =
      static_cast<double>(tensor.size()) / static_cast<double>(scales.size());
  const bool precise = underflows <= tensor.size() / kWeightsForEachUnderflow &&
                       std::ranges::all_of(channels, [&](const Underflow& channel) {
                         return channel.error <= rounding * channel.magnitude / weights_a_channel;
                       });
  return status.ok() && finite && precise ? std::optional(*std::move(result)) : std::nullopt;
}

// `operand` is the other one of an Add or a Mul.
bool Fold(Rewriter& r, WeightBudget& budget, Node& node, Node* conv, const Value* operand) {
  if (node.num_outputs() != 1) return r.Decline("it is training");
  Value* weight = conv->input(1);
  const Tensor* filter = weight->constant();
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
      node.Is("BatchNormalization") ? ReadBatchNormalization(node, channels)
                                    : ReadArithmetic(node, operand, channels, filter->rank());
  // Runtimes that compute half precision in float do not round between the two nodes.
  constexpr double kMaxHalfCancellation = 16;
  if (!affine || (BitWidth(filter->dtype()) == 16 && affine->cancellation > kMaxHalfCancellation)) {
    return false;
  }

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
    if (is_shared && !budget.TakeGrowth(filter->byte_size())) {
      return r.Decline("a copy of the shared weights would be too large");
    }
    const std::optional<Tensor> scaled = ScaleRuns(
        *filter, filter->size() / rows / (transposed ? columns : 1), affine->scale,
        [&](int64_t run) {
          return transposed ? run / columns / (rows / groups) * columns + run % columns : run;
        });
    if (!scaled) return r.Decline("the weights would overflow or underflow");
    conv->SetInput(1, r.Constant(budget.Keep(*scaled), weight->name + "_folded"));
  }
  conv->SetInput(2, r.Constant(*std::move(bias), conv->name + "_bias"));
  return r.Replace(node, conv->output());
}

bool FoldPad(Match& m, Rewriter& r) {
  Node& conv = m.root();
  const Node& pad = *conv.input(0)->producer();
  const std::optional<Shape> before = r.fact(*pad.input(0)).shape;
  const std::optional<Shape> after = r.fact(*pad.output()).shape;
  const std::string_view rule = conv.GetString("auto_pad", "NOTSET");
  if (!before || !after || after->size() < 3 || (rule != "NOTSET" && rule != "VALID")) return false;
  const absl::StatusOr<Movement> movement = ReadMovement({pad, r.shapes()}, *after);
  const std::optional<PerChannel> fill = pad.input(2) != nullptr
                                             ? ReadChannels(pad.input(2), 1)
                                             : PerChannel{pad.GetFloat("value", 0)};
  const size_t axes = after->size() - 2;
  std::vector<int64_t> pads(conv.GetInts("pads").begin(), conv.GetInts("pads").end());
  if (pads.empty() || rule == "VALID") pads.assign(2 * axes, 0);
  if (!movement.ok() || fill != PerChannel{0} || pads.size() != 2 * axes) return false;
  for (size_t axis = 0; axis < axes + 2; ++axis) {
    const Dim& start = (*movement)[axis].start;
    const std::array<Dim, 2> sides = {0 - start, (*after)[axis] - (*before)[axis] + start};
    for (const size_t side : {0, 1}) {
      const int64_t added = sides[side].constant().value_or(-1);
      if (added < 0 || (axis < 2 && added > 0)) return false;
      if (axis < 2) continue;
      int64_t& total = pads[side * axes + axis - 2];
      if (total < 0 || __builtin_add_overflow(total, added, &total)) return false;
    }
  }
  conv.RemoveAttribute("auto_pad");
  conv.SetAttribute({"pads", std::move(pads)});
  conv.SetInput(0, pad.input(0));
  return true;
}

}  // namespace

absl::Status FoldIntoConv(Rewriter& r, WeightBudget& budget) {
  const Capture x, product, operand, y;
  const Pattern conv = OneUse(Op("Conv ConvTranspose", x, Constant(), Rest())).As(product);
  const Pattern affine =
      AnyOf({Op("BatchNormalization", conv, Rest()), Op("Add Mul", conv, Constant().As(operand))});
  const auto fold = [&](Match& m, Rewriter& r) {
    return Fold(r, budget, m.root(), m[product]->producer(), m[operand]);
  };
  return SweepAs(r, "folded into convolutions",
                 {{"fold-into-conv", affine.As(y), fold},
                  {"fold-pad", Op("Conv", Op("Pad"), Rest()), FoldPad}});
}

}  // namespace onnxopt

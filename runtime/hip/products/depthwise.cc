// Convolutions whose groups have at most four channels.
#include "runtime/hip/products/depthwise.hip"

#include <algorithm>
#include <cstring>

#include "runtime/hip/products/convolution.h"
#include "runtime/hip/products/engine.h"

namespace onnxopt::hip {
namespace {

constexpr int kVector = 4;
constexpr int kThreads = 128;
constexpr int64_t kMostInputsOfStrip = 40;  // In one row, in registers.

class DepthwiseKernel final : public Kernel {
 public:
  static KernelOr Create(const KernelRequest& request, ConvOperands operands) {
    const Tensor& filter = *operands.filter();
    const Node& conv = *operands.slots().product;
    const int64_t channels = filter.dims()[0];
    const int64_t group = filter.dims()[1];
    const int64_t columns = filter.dims().back();
    const int64_t taps = filter.size() / channels / group;
    const int64_t bytes = BitWidth(filter.dtype()) / 8;
    std::vector<std::byte> packed(filter.byte_size());
    for (int64_t i = 0; i < filter.size(); ++i) {
      const int64_t row = i % taps * group + i / taps % group;
      std::memcpy(&packed[(row * channels + i / (taps * group)) * bytes],
                  filter.data<std::byte>() + i * bytes, bytes);
    }
    auto kernel = std::make_unique<DepthwiseKernel>();
    kernel->gpu_ = &request.gpu;
    ASSIGN_OR_RETURN(const auto place, PackedPlace::Keep(request, operands.slots().right, packed));
    if (!place) return nullptr;
    kernel->weights_ = *place;

    ASSIGN_OR_RETURN(const std::string type, DeviceFloatType(filter.dtype()));
    const auto last_of = [&](const char* name) {
      return conv.GetInts(name).empty() ? 1 : conv.GetInts(name).back();
    };
    const auto require = [&](int vector, int strip) {
      const std::string shape =
          Instance("Filter", {taps / columns, columns, group, strip > 1 ? last_of("strides") : 1});
      kernel->variants_.push_back(
          {vector, strip,
           request.gpu.Require({.file = "products/depthwise.hip",
                                .function = Instance("Depthwise", {type, shape, vector, strip}),
                                .params = "DepthwiseParams",
                                .max_threads = kThreads,
                                .min_blocks = 3,
                                .awaits_itself = true})});
    };
    require(1, 1);
    if (channels % kVector == 0 && channels == group * conv.GetInt("group", 1)) {
      require(kVector, 1);
      for (const int strip : {4, 7}) {
        if (columns > 1 && last_of("dilations") == 1 &&
            (strip - 1) * last_of("strides") + columns * group <= kMostInputsOfStrip)
          require(kVector, strip);
      }
    }
    operands.DropFilter();
    kernel->operands_ = std::move(operands);
    return kernel;
  }

  bool HoldsInput(int slot) const override { return operands_.Holds(slot, true); }

  absl::Status Run(KernelContext& context) const override {
    ASSIGN_OR_RETURN(const Convolution conv, operands_.Read(context));
    const auto fits = [](const Window& window) {
      return window.batch * Product(window.output) * window.out_channels <= kMostBlocks * kThreads;
    };
    return ForEachPart(conv, /*transposed=*/false, fits,
                       [&](const Convolution& part) { return Launch(part, context); });
  }

 private:
  struct Variant {
    int vector;
    int strip;
    const DeviceFunction* function;
  };

  static int64_t ThreadsOf(const Window& window, const Variant& variant) {
    return window.batch * window.output[0] * CeilDiv(window.output[1], variant.strip) *
           window.out_channels / variant.vector;
  }

  // A longer strip loads less for each result, but needs enough work to fill the GPU.
  const Variant& Choose(const Convolution& conv) const {
    constexpr int kEnoughThreads = 256;  // For each multiprocessor.
    const int64_t vector_bytes = kVector * BitWidth(conv.in_type) / 8;
    const auto is_even = [&](const Plane& plane) {
      return plane.data == nullptr || (plane.column == 1 && IsAligned(plane.data, vector_bytes) &&
                                       plane.row % kVector == 0 && plane.image % kVector == 0);
    };
    if (variants_.size() == 1 ||
        !std::ranges::all_of(
            std::array{conv.in, conv.out, conv.epilogue.bias, conv.epilogue.residual}, is_even)) {
      Remark("by single channels, since they are not aligned vectors");
      return variants_[0];
    }
    const Window& window = conv.window;
    const auto cost = [&](const Variant& variant) {
      const int64_t loads = (variant.strip - 1) * window.strides[1] + 2 * window.kernel[1];
      const int64_t threads = std::max<int64_t>(
          ThreadsOf(window, variant), kEnoughThreads * gpu_->properties().multiprocessors);
      return threads * (variant.strip * window.kernel[1] + 3 * loads);
    };
    const auto best = std::ranges::min_element(variants_.begin() + 1, variants_.end(), {}, cost);
    return variants_[1 + gpu_->Pick(best - variants_.begin() - 1, std::ssize(variants_) - 1)];
  }

  absl::Status Launch(const Convolution& conv, const KernelContext& context) const {
    const Window& window = conv.window;
    const Variant& variant = Choose(conv);
    const auto axis = [&](int i) {
      return DepthwiseParams::Axis{
          MakeSmallDivisor(CeilDiv(window.output[i], i == 0 ? 1 : variant.strip)),
          static_cast<int>(window.output[i]),
          static_cast<int>(window.input[i]),
          static_cast<int>(window.strides[i]),
          static_cast<int>(window.dilations[i]),
          static_cast<int>(window.pads_begin[i]),
          window.dilations[i] * (i == 0 ? window.input[1] : 1) * conv.in.row};
    };
    ASSIGN_OR_RETURN(const int count, Coordinate(ThreadsOf(window, variant)));
    const DepthwiseParams params = {conv.in,
                                    conv.out,
                                    weights_.data(context),
                                    conv.epilogue,
                                    axis(0),
                                    axis(1),
                                    MakeSmallDivisor(window.out_channels / variant.vector),
                                    MakeSmallDivisor(window.out_channels / window.groups),
                                    count};
    return variant.function->Launch({.x = CeilDiv(count, kThreads), .threads = kThreads}, params,
                                    context.stream());
  }

  Gpu* gpu_ = nullptr;
  ConvOperands operands_;
  PackedPlace weights_;
  std::vector<Variant> variants_;  // The first takes any layout.
};

}  // namespace

KernelOr CreateDepthwise(const KernelRequest& request, ConvOperands operands) {
  const Tensor* filter = operands.filter();
  const Node& conv = *operands.slots().product;
  const int64_t groups = conv.GetInt("group", 1);
  if (filter == nullptr || !conv.Is("Conv") || filter->rank() > 4 || groups < 2) return nullptr;
  const int64_t group = filter->dims()[1];
  const bool is_narrow =
      group == 1 || (kVector % group == 0 && filter->dims()[0] == groups * group);
  return is_narrow ? DepthwiseKernel::Create(request, std::move(operands)) : nullptr;
}

}  // namespace onnxopt::hip

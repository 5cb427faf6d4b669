// Conv, ConvTranspose, ConvInteger and FusedConv.
#include <algorithm>
#include <cstring>

#include "absl/functional/function_ref.h"
#include "ir/ops/window.h"
#include "runtime/hip/kernels/families.h"
#include "runtime/hip/products/depthwise.hip"
#include "runtime/hip/products/engine.h"
#include "runtime/hip/products/operands.h"
#include "runtime/hip/products/quantized.h"

namespace onnxopt::hip {
namespace {

constexpr int kDepthwiseWidth = 4;
constexpr int kDepthwiseThreads = 128;

int64_t Product(absl::Span<const int64_t> sizes) { return ElementCount(sizes).value_or(0); }

// An image of one pixel or one channel has both layouts at once, and counts as channels-last.
Plane PlaneOf(const Tensor& image, const Value& value) {
  const int64_t channels = image.dims()[1];
  const int64_t pixels = Product(absl::MakeSpan(image.dims()).subspan(2));
  if (value.plan.layout == Layout::kChannelsLast || pixels == 1 || channels == 1) {
    return {DataOf(image), pixels * channels, channels, 1};
  }
  return {DataOf(image), pixels * channels, 1, pixels};
}

// One execution, with a window of at least two axes.
struct Convolution {
  Window window;
  Plane in;
  Plane out;
  Epilogue epilogue;
  DType in_type;
  DType out_type;
};

absl::StatusOr<Convolution> ReadConvolution(const ProductSlots& slots, KernelContext& context) {
  const Node& node = context.node();
  const Tensor& x = context.input(slots.left);
  Convolution conv;
  ASSIGN_OR_RETURN(conv.window,
                   ReadWindow(*slots.product, x.dims(), context.input(slots.right).dims()));
  Window& window = conv.window;
  if (window.rank() == 1) {
    for (Dims* list :
         {&window.input, &window.output, &window.kernel, &window.strides, &window.dilations}) {
      list->insert(list->begin(), 1);
    }
    window.pads_begin.insert(window.pads_begin.begin(), 0);
  }
  // The kernels count along the padded side of each axis, which a transposed convolution writes.
  const Dims& strided = slots.product->Is("ConvTranspose") ? window.input : window.output;
  for (int i = 0; i < window.rank(); ++i) {
    const int64_t reach =
        (strided[i] - 1) * window.strides[i] + (window.kernel[i] - 1) * window.dilations[i];
    RETURN_IF_ERROR(Coordinate(std::max({window.input[i], window.output[i], reach}) +
                               std::abs(window.pads_begin[i]))
                        .status());
  }
  ASSIGN_OR_RETURN(const Tensor* y, context.Output(0));
  conv.in_type = x.dtype();
  conv.out_type = y->dtype();
  if (slots.of_integers) {
    const auto count = [&](int slot) {
      return context.has_input(slot) ? context.input(slot).size() : 1;
    };
    if (count(2) != 1 || (count(3) != 1 && count(3) != window.out_channels)) {
      return Invalid("the input must have one zero point, and the filters one or one each");
    }
  }
  conv.in = PlaneOf(x, *node.input(slots.left));
  conv.out = PlaneOf(*y, *node.output());
  if (slots.bias >= 0) {
    const Tensor& bias = context.input(slots.bias);
    if (bias.size() != window.out_channels) {
      return Invalid("the bias has ", bias.size(), " elements for ", window.out_channels,
                     " channels");
    }
    conv.epilogue.bias = {DataOf(bias), 0, 0, 1};
  }
  if (y->size() != window.batch * window.out_channels * Product(window.output) ||
      (slots.residual >= 0 && context.input(slots.residual).dims() != y->dims())) {
    return Invalid("the residual does not have the convolution's shape");
  }
  if (slots.residual >= 0) {
    conv.epilogue.residual = PlaneOf(context.input(slots.residual), *node.input(slots.residual));
  }
  conv.epilogue.residual_last = slots.residual_last;
  conv.epilogue.curve = slots.curve;
  return conv;
}

// Calls `launch` on parts of `conv` that `fits` takes, or that are one pixel. Each is whole images,
// or else a run of neighbouring pixels of one image, so that the planes keep their steps.
absl::Status ForEachPart(Convolution conv, bool transposed,
                         absl::FunctionRef<bool(const Window&)> fits,
                         absl::FunctionRef<absl::Status(const Convolution&)> launch) {
  Window& window = conv.window;
  while (!fits(window) && window.batch * Product(window.output) > 1) {
    Convolution second = conv;
    Index images = 0;
    Index pixels = 0;
    if (window.batch > 1) {
      images = window.batch /= 2;
      second.window.batch -= images;
    } else {
      int axis = 0;
      while (window.output[axis] == 1) ++axis;
      const int64_t half = window.output[axis] /= 2;
      pixels = Product(window.output);
      second.window.output[axis] -= half;
      second.window.pads_begin[axis] += transposed ? half : -half * window.strides[axis];
    }
    second.in.data = Advanced(conv.in.data, images * conv.in.image, conv.in_type);
    for (Plane* plane : {&second.out, &second.epilogue.residual}) {
      plane->data =
          Advanced(plane->data, images * plane->image + pixels * plane->row, conv.out_type);
    }
    RETURN_IF_ERROR(ForEachPart(second, transposed, fits, launch));
  }
  return launch(conv);
}

class DepthwiseKernel final : public Kernel {
 public:
  static bool Takes(const ProductSlots& slots, const Tensor& weights) {
    return slots.product->Is("Conv") && weights.rank() <= 4 && weights.dims()[1] == 1 &&
           slots.product->GetInt("group", 1) > 1;
  }

  static KernelOr Create(const KernelRequest& request, const ProductSlots& slots,
                         const Tensor& weights) {
    auto kernel = std::make_unique<DepthwiseKernel>();
    kernel->slots_ = slots;
    const int64_t channels = weights.dims()[0];
    const int64_t taps = weights.size() / channels;
    const int64_t bytes = BitWidth(weights.dtype()) / 8;
    std::vector<std::byte> packed(weights.byte_size());
    for (int64_t i = 0; i < weights.size(); ++i) {
      std::memcpy(&packed[(i % taps * channels + i / taps) * bytes],
                  weights.data<std::byte>() + i * bytes, bytes);
    }
    ASSIGN_OR_RETURN(kernel->weights_, request.gpu.Hold(packed.data(), std::ssize(packed)));

    ASSIGN_OR_RETURN(const std::string type, DeviceFloatType(weights.dtype()));
    const auto require = [&](int width) {
      const int64_t columns = weights.dims().back();
      return request.gpu.Require({.file = "products/depthwise.hip",
                                  .function = absl::StrCat("Depthwise<", type, ", ", width, ", ",
                                                           taps / columns, ", ", columns, ">"),
                                  .params = "DepthwiseParams",
                                  .max_threads = kDepthwiseThreads,
                                  .awaits_itself = true});
    };
    kernel->scalar_ = require(1);
    if (channels % kDepthwiseWidth == 0 && channels == slots.product->GetInt("group", 1)) {
      kernel->vector_ = require(kDepthwiseWidth);
    }
    return kernel;
  }

  bool HoldsInput(int slot) const override { return slot == slots_.right; }

  absl::Status Run(KernelContext& context) const override {
    ASSIGN_OR_RETURN(const Convolution conv, ReadConvolution(slots_, context));
    const auto fits = [](const Window& window) {
      return window.batch * Product(window.output) * window.out_channels <=
             kMostBlocks * kDepthwiseThreads;
    };
    return ForEachPart(conv, /*transposed=*/false, fits,
                       [&](const Convolution& part) { return Launch(part, context); });
  }

 private:
  absl::Status Launch(const Convolution& conv, const KernelContext& context) const {
    const Window& window = conv.window;
    const auto planes = {conv.in, conv.out, conv.epilogue.bias, conv.epilogue.residual};
    const bool vectors =
        vector_ != nullptr && std::all_of(planes.begin(), planes.end(), [](const Plane& plane) {
          return plane.data == nullptr || (plane.column == 1 && IsAligned(plane.data));
        });
    const auto axis = [&](int i) {
      return DepthwiseParams::Axis{
          MakeSmallDivisor(window.output[i]),
          static_cast<int>(window.input[i]),
          static_cast<int>(window.strides[i]),
          static_cast<int>(window.dilations[i]),
          static_cast<int>(window.pads_begin[i]),
          window.dilations[i] * (i == 0 ? window.input[1] : 1) * conv.in.row};
    };
    const int64_t groups = window.out_channels / (vectors ? kDepthwiseWidth : 1);
    ASSIGN_OR_RETURN(const int count, Coordinate(window.batch * Product(window.output) * groups));
    const DepthwiseParams params = {conv.in,
                                    conv.out,
                                    weights_,
                                    conv.epilogue,
                                    axis(0),
                                    axis(1),
                                    MakeSmallDivisor(groups),
                                    MakeSmallDivisor(window.out_channels / window.groups),
                                    count};
    return (vectors ? vector_ : scalar_)
        ->Launch({.x = CeilDiv(count, kDepthwiseThreads), .threads = kDepthwiseThreads}, params,
                 context.stream());
  }

  ProductSlots slots_;
  const void* weights_ = nullptr;
  const DeviceFunction* scalar_ = nullptr;
  const DeviceFunction* vector_ = nullptr;
};

class ConvKernel final : public Kernel {
 public:
  static KernelOr Create(const KernelRequest& request) {
    ASSIGN_OR_RETURN(const std::vector<ProductSlots> products, ReadProductSlots(request));
    const ProductSlots& slots = products[0];
    const DType dtype = request.output_type();
    RETURN_IF_ERROR((slots.of_integers ? DeviceType : DeviceFloatType)(dtype).status());
    const Value& input = *request.node.input(slots.left);
    const std::optional<Shape>& shape = request.shapes[input].shape;
    const std::optional<Shape>& filter = request.shapes[*request.node.input(slots.right)].shape;
    // Without a rank, the kernel for the most axes serves.
    const int rank = filter ? static_cast<int>(filter->size()) : kMaxDepthAxes + 1;
    if (rank < 3 || rank > kMaxDepthAxes + 1) {
      return Unsupported("the GPU convolves over 1 to ", kMaxDepthAxes - 1, " axes");
    }
    const Tensor* weights = PackableWeights(request.node, products, slots.right);
    if (weights != nullptr && DepthwiseKernel::Takes(slots, *weights)) {
      return DepthwiseKernel::Create(request, slots, *weights);
    }

    auto kernel = std::make_unique<ConvKernel>();
    kernel->slots_ = slots;
    ProductForm form = {dtype, std::max(rank - 1, kMinDepthAxes),
                        slots.product->Is("ConvTranspose")};
    if (slots.of_integers) RETURN_IF_ERROR(UseIntegerLoaders(request, form));
    if (weights != nullptr && !form.transposed) {
      const int64_t channels = weights->dims()[1];
      const int64_t columns = weights->dims().back();
      const int width = form.chunk_width();
      const bool one_pixel = shape && shape->size() > 2 &&
                             std::all_of(shape->begin() + 2, shape->end(),
                                         [](const Dim& dim) { return dim == Dim(1); });
      form.contiguous = form.depth_axes == kMinDepthAxes && channels % width == 0 &&
                        (input.plan.layout == Layout::kChannelsLast || one_pixel);
      // Whichever order pads the depth less. An image's three channels would fill a chunk poorly.
      kernel->channels_first_ = !form.contiguous && CeilDiv(columns, width) * channels <=
                                                        CeilDiv(channels, width) * columns;
      RETURN_IF_ERROR(kernel->Pack(request.gpu, *weights, form));
    }
    ASSIGN_OR_RETURN(kernel->engine_, ProductEngine::Create(request.gpu, form));
    return kernel;
  }

  bool HoldsInput(int slot) const override { return engine_.form().packed && slot == slots_.right; }

  absl::Status Run(KernelContext& context) const override {
    const ProductForm& form = engine_.form();
    ASSIGN_OR_RETURN(const Convolution conv, ReadConvolution(slots_, context));
    if (conv.window.rank() >= form.depth_axes) {
      return Unsupported("the GPU convolves over 1 to ", kMaxDepthAxes - 1, " axes");
    }
    const auto fits = [](const Window& window) {
      return FitsOneLaunch(window.groups, window.batch * Product(window.output),
                           window.out_channels / window.groups);
    };
    const bool is_whole = fits(conv.window);
    return ForEachPart(conv, form.transposed, fits, [&](const Convolution& part) -> absl::Status {
      ASSIGN_OR_RETURN(const ProductParams problem, Describe(part, context));
      return is_whole ? engine_.Run(problem, context) : engine_.RunPart(problem, context);
    });
  }

 private:
  absl::StatusOr<ProductParams> Describe(const Convolution& conv,
                                         const KernelContext& context) const {
    const ProductForm& form = engine_.form();
    const Window& window = conv.window;
    const Tensor& weights = context.input(slots_.right);
    const int64_t in_channels = window.in_channels / window.groups;
    const int64_t out_channels = window.out_channels / window.groups;

    ProductParams problem;
    RETURN_IF_ERROR(DescribeWeights(weights, in_channels, form, problem));
    ASSIGN_OR_RETURN(problem.rows, Coordinate(window.batch * Product(window.output)));
    ASSIGN_OR_RETURN(problem.columns, Coordinate(out_channels));
    problem.pixels = MakeSmallDivisor(Product(window.output));
    problem.epilogue = conv.epilogue;
    problem.segments[0] = {conv.out, 0};
    DescribeInput(conv, form, problem.a);
    if (form.packed) UsePackedWeights(problem, form, weights_);
    if (slots_.of_integers) {
      problem.a.zeros = ZeroPointsOf(context, 2, 1, 0);
      problem.b.zeros = ZeroPointsOf(context, 3, problem.b.image_step, 0);
    }
    if (window.groups > 1) {
      problem.batch_rank = 1;
      problem.batch[0] = {
          MakeSmallDivisor(window.groups),
          {.a = in_channels * conv.in.column,
           .b = form.packed ? out_channels * problem.b.image_step : weights.size() / window.groups,
           .out = out_channels * conv.out.column,
           .bias = out_channels,
           .residual = out_channels * conv.epilogue.residual.column}};
    }
    return problem;
  }

  int ChannelAxis(const ProductForm& form) const {
    return channels_first_ ? 0 : form.depth_axes - 1;
  }
  // Of the spatial axis that is `back` from the last.
  int SpatialAxis(const ProductForm& form, int back) const {
    return form.depth_axes - (channels_first_ ? 1 : 2) - back;
  }

  absl::Status DescribeWeights(const Tensor& weights, int64_t in_channels, const ProductForm& form,
                               ProductParams& problem) const {
    Dims taps(form.depth_axes, 1);
    const auto describe = [&](int axis, int64_t size, Index step) {
      taps[axis] = size;
      problem.b.axes[axis].extent = static_cast<int>(size);
      problem.b.axes[axis].step = step;
    };
    Index area = 1;
    for (int back = 0; back < weights.rank() - 2; ++back) {
      const int64_t size = weights.dims()[weights.rank() - 1 - back];
      describe(SpatialAxis(form, back), size, area);
      area *= size;
    }
    // A transposed convolution's weights have their input channels first.
    const Index outer = weights.dims()[1] * area;
    describe(ChannelAxis(form), in_channels, form.transposed ? outer : area);
    problem.b.image_step = form.transposed ? area : outer;
    problem.b.data = weights.data();
    return SetDepth(problem, taps, form.chunk_width());
  }

  void DescribeInput(const Convolution& conv, const ProductForm& form, ProductOperand& a) const {
    const Window& window = conv.window;
    a.data = conv.in.data;
    a.image_step = conv.in.image;
    a.axes[ChannelAxis(form)].extent = static_cast<int>(window.in_channels / window.groups);
    a.axes[ChannelAxis(form)].step = conv.in.column;
    Index step = conv.in.row;
    for (int back = 0; back < window.rank(); ++back) {
      const int i = window.rank() - 1 - back;
      a.axes[SpatialAxis(form, back)] = {
          MakeSmallDivisor(window.output[i]),    static_cast<int>(window.strides[i]),
          static_cast<int>(window.dilations[i]), static_cast<int>(window.pads_begin[i]),
          static_cast<int>(window.input[i]),     step};
      step *= window.input[i];
    }
  }

  absl::Status Pack(Gpu& gpu, const Tensor& weights, ProductForm& form) {
    ProductParams problem;
    RETURN_IF_ERROR(DescribeWeights(weights, weights.dims()[1], form, problem));
    std::vector<std::byte> packed;
    PackWeights(gpu, problem, form, weights.dims()[0], packed);
    form.packed = true;
    ASSIGN_OR_RETURN(weights_, gpu.Hold(packed.data(), std::ssize(packed)));
    return absl::OkStatus();
  }

  ProductSlots slots_;
  ProductEngine engine_;
  bool channels_first_ = false;  // Among the axes of the depth.
  const void* weights_ = nullptr;
};

}  // namespace

void AddConvKernels(Registry& registry) {
  for (const char* op : {"Conv", "ConvInteger", "ConvTranspose", "onnxopt::FusedConv"}) {
    registry[op] = &ConvKernel::Create;
  }
}

}  // namespace onnxopt::hip

// Conv, ConvTranspose, ConvInteger and FusedConv.
#include <algorithm>

#include "runtime/hip/kernels/families.h"
#include "runtime/hip/products/convolution.h"
#include "runtime/hip/products/engine.h"
#include "runtime/hip/products/quantized.h"

namespace onnxopt::hip {
namespace {

class ConvKernel final : public Kernel {
 public:
  static KernelOr Create(const KernelRequest& request) {
    ASSIGN_OR_RETURN(ConvOperands operands, ConvOperands::Create(request));
    const ProductSlots slots = operands.slots();
    const DType dtype = request.output_type();
    RETURN_IF_ERROR((slots.of_integers ? DeviceType : DeviceFloatType)(dtype).status());
    // Without a rank, the kernel for the most axes serves.
    const int rank = operands.filter_rank() >= 0 ? operands.filter_rank() : kMaxDepthAxes + 1;
    if (rank < 3 || rank > kMaxDepthAxes + 1) {
      return Unsupported("the GPU convolves over 1 to ", kMaxDepthAxes - 1, " axes");
    }
    ASSIGN_OR_RETURN(std::unique_ptr<Kernel> depthwise, CreateDepthwise(request, operands));
    if (depthwise != nullptr) return depthwise;

    auto kernel = std::make_unique<ConvKernel>();
    ProductForm form = {dtype, std::max(rank - 1, kMinDepthAxes),
                        slots.product->Is("ConvTranspose")};
    if (slots.of_integers) RETURN_IF_ERROR(UseIntegerLoaders(request, form));
    const ProductForm unpacked = form;
    std::vector<Tensor> filters;
    if (operands.filter() != nullptr && form.transposed) {
      ASSIGN_OR_RETURN(filters, PhaseFilters(*slots.product, *operands.filter()));
      kernel->by_phases_ = !filters.empty();
      form.transposed = filters.empty();
    } else if (operands.filter() != nullptr) {
      filters = {*operands.filter()};
    }
    if (!filters.empty()) {
      const int64_t channels = filters[0].dims()[1];
      const int64_t columns = filters[0].dims().back();
      const int width = form.chunk_width();
      form.contiguous =
          form.depth_axes == kMinDepthAxes && channels % width == 0 && operands.channels_last();
      form.grouped = slots.product->GetInt("group", 1) > 1;
      form.packed = form.finite = true;
      // Whichever order pads the depth less. An image's three channels would fill a chunk poorly.
      kernel->channels_first_ = !form.contiguous && CeilDiv(columns, width) * channels <=
                                                        CeilDiv(channels, width) * columns;
    }
    for (const Tensor& filter : filters)
      RETURN_IF_ERROR(kernel->Pack(request, slots.right, filter, form));
    if (kernel->packed_.empty()) {
      form = unpacked;
      kernel->channels_first_ = false;
    }
    operands.DropFilter();
    kernel->operands_ = std::move(operands);
    ASSIGN_OR_RETURN(kernel->engine_, ProductEngine::Create(request.gpu, form));
    return kernel;
  }

  bool HoldsInput(int slot) const override { return operands_.Holds(slot, engine_.form().packed); }

  absl::Status Run(KernelContext& context) const override {
    const ProductForm& form = engine_.form();
    ASSIGN_OR_RETURN(const Convolution conv, operands_.Read(context));
    if (conv.window.rank() >= form.depth_axes) {
      return Unsupported("the GPU convolves over 1 to ", kMaxDepthAxes - 1, " axes");
    }
    if (!by_phases_) return Launch(conv, 0, context.state(), context);
    const auto choices = StatesOfParts(context, packed_.size());
    return ForEachPhase(conv, [&](const Convolution& part, int phase) {
      return Launch(part, phase, choices[phase], context);
    });
  }

 private:
  struct PackedFilter {
    Tensor shape;  // Without data.
    PackedPlace place;
  };

  absl::Status Launch(const Convolution& conv, int phase, std::unique_ptr<KernelState>& choice,
                      KernelContext& context) const {
    const auto fits = [](const Window& window) {
      return FitsOneLaunch(window.groups, window.batch * Product(window.output),
                           window.out_channels / window.groups);
    };
    const bool is_whole = fits(conv.window);
    const auto launch = [&](const Convolution& part) -> absl::Status {
      ASSIGN_OR_RETURN(const ProductParams problem, Describe(part, phase, context));
      return is_whole ? engine_.Run(problem, choice, context) : engine_.RunPart(problem, context);
    };
    return ForEachPart(conv, engine_.form().transposed, fits, launch);
  }

  absl::StatusOr<ProductParams> Describe(const Convolution& conv, int phase,
                                         const KernelContext& context) const {
    const ProductForm& form = engine_.form();
    const Window& window = conv.window;
    const Tensor weights = form.packed ? packed_[phase].shape : operands_.Filter(context);
    const int64_t in_channels = window.in_channels / window.groups;
    const int64_t out_channels = window.out_channels / window.groups;

    ProductParams problem;
    RETURN_IF_ERROR(DescribeWeights(weights, in_channels, form, problem));
    ASSIGN_OR_RETURN(problem.rows, Coordinate(window.batch * Product(window.output)));
    ASSIGN_OR_RETURN(problem.columns, Coordinate(out_channels));
    problem.pixels = MakeSmallDivisor(Product(window.output));
    problem.epilogue = conv.epilogue;
    problem.segments[0] = {conv.out, 0};
    if (conv.line != 0 && window.output[0] > 1) {
      problem.pixels = MakeSmallDivisor(window.output[1]);
      problem.segments[0].out.image = conv.line;
    }
    DescribeInput(conv, form, problem.a);
    if (form.packed) UsePackedWeights(problem, form, packed_[phase].place.data(context));
    if (operands_.slots().of_integers) {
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

  absl::Status Pack(const KernelRequest& request, int slot, const Tensor& weights,
                    ProductForm& form) {
    ProductParams problem;
    RETURN_IF_ERROR(DescribeWeights(weights, weights.dims()[1], form, problem));
    std::vector<std::byte> packed;
    PackWeights(request.gpu, problem, form, weights.dims()[0], packed);
    form.finite = form.finite && problem.taps[form.depth_axes - 1].value % kStepChunks != 0 &&
                  AreFinite(packed, form.dtype);
    PadRows(request.gpu, packed, weights.dims()[0]);
    ASSIGN_OR_RETURN(const auto place, PackedPlace::Keep(request, slot, packed));
    if (place) packed_.push_back({Tensor(weights.dtype(), weights.dims(), nullptr), *place});
    return absl::OkStatus();
  }

  ConvOperands operands_;
  ProductEngine engine_;
  bool channels_first_ = false;  // Among the axes of the depth.
  bool by_phases_ = false;
  std::vector<PackedFilter> packed_;  // By phase.
};

}  // namespace

void AddConvKernels(Registry& registry) {
  for (const char* op : {"Conv", "ConvInteger", "ConvTranspose", "onnxopt::FusedConv"}) {
    registry[op] = &ConvKernel::Create;
  }
}

}  // namespace onnxopt::hip

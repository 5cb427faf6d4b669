#include "runtime/hip/products/convolution.h"

#include <algorithm>
#include <cstring>

#include "ir/ops/elementwise.h"
#include "onnxopt/elements.h"
#include "passes/fusion/views.h"
#include "runtime/hip/products/engine.h"

namespace onnxopt::hip {
namespace {

// An image of one pixel or one channel has both layouts at once, and counts as channels-last.
Plane PlaneOf(const Tensor& image, const Value& value) {
  const int64_t channels = image.dims()[1];
  const int64_t pixels = Product(absl::MakeSpan(image.dims()).subspan(2));
  if (value.plan.layout == Layout::kChannelsLast || pixels == 1 || channels == 1) {
    return {DataOf(image), pixels * channels, channels, 1};
  }
  return {DataOf(image), pixels * channels, 1, pixels};
}

// The result of a DequantizeLinear of constants.
absl::StatusOr<Tensor> Dequantized(const Node& node, const Shapes& facts) {
  std::vector<Tensor> operands;
  for (const Value* input : node.inputs()) {
    if (input == nullptr) continue;
    if (!facts[*input].constant) return Unsupported("only constants are dequantised with it");
    ASSIGN_OR_RETURN(operands.emplace_back(), facts[*input].constant->Clone());
  }
  if (operands.size() > 2 && operands[2].size() != operands[1].size())
    return Invalid("the zero point and the scale must have one shape");
  const Tensor& levels = operands[0];
  ASSIGN_OR_RETURN(const Quantization q, ReadQuantization(node, levels.dims(), operands[1].dims()));
  ASSIGN_OR_RETURN(Tensor result, Tensor::Allocate(facts[*node.output()].dtype, levels.dims()));
  for (int64_t i = 0, line = 0; i < levels.size(); ++line) {
    const int64_t first =
        line / q.extent * q.outer_stride + line % q.extent / q.block * q.extent_stride;
    for (int64_t inner = 0; inner < q.inner; ++inner, ++i) {
      const int64_t at = first + inner * q.inner_stride;
      const int64_t zero =
          operands.size() > 2 ? LoadInt64(levels.dtype(), operands[2].data(), at) : 0;
      const auto steps = static_cast<float>(LoadInt64(levels.dtype(), levels.data(), i) - zero);
      const auto scale =
          static_cast<float>(LoadDouble(operands[1].dtype(), operands[1].data(), at));
      StoreDouble(result.dtype(), result.mutable_data(), i, steps * scale);
    }
  }
  return result;
}

}  // namespace

absl::StatusOr<ConvOperands> ConvOperands::Create(const KernelRequest& request) {
  const Node& node = request.node;
  ASSIGN_OR_RETURN(const std::vector<ProductSlots> products, ReadProductSlots(request));
  ConvOperands operands;
  const ProductSlots& slots = operands.slots_ = products[0];
  const Node& conv = *slots.product;
  if (conv.input(0) == nullptr || conv.input(1) == nullptr) return Invalid("an input is missing");
  // The phases of a ConvTranspose could not take the place of one streamed filter.
  const bool may_pack = conv.Is("Conv") || request.ImageIn(slots.right) == nullptr;
  if (const Tensor* weights = PackableWeights(request, products, slots.right); weights && may_pack)
    operands.filter_ = *weights;
  const Shapes inner = &conv != &node ? FusedCall(node).Facts(request.shapes) : Shapes();
  const Shapes& facts = &conv != &node ? inner : request.shapes;
  operands.filter_rank_ = facts[*conv.input(1)].rank();

  const Value& source = *node.input(slots.left);
  const std::optional<Shape>& image = facts[*conv.input(0)].shape;
  operands.channels_last_ =
      source.plan.layout == Layout::kChannelsLast ||
      (image && image->size() > 2 && onnxopt::Product(absl::MakeSpan(*image).subspan(2)) == 1);
  if (&conv == &node) return operands;

  if (conv.input(0)->producer() != nullptr) {
    operands.sizer_.emplace(node).Require(*conv.input(0));
    for (const Value* at = conv.input(0); at->producer(); at = at->producer()->input(0))
      operands.channels_last_ |= !KeepsLayout(*at->producer());
  }
  for (const int slot : {1, 2}) {
    const Node* dequantize = conv.input(slot) ? conv.input(slot)->producer() : nullptr;
    if (dequantize == nullptr) continue;
    ASSIGN_OR_RETURN(const Tensor real, Dequantized(*dequantize, facts));
    for (const Value* input : dequantize->inputs())
      operands.dequantized_.push_back(FusedCall(node).InputSlot(input));
    if (slot == 1) {
      operands.filter_ = real;
      continue;
    }
    ASSIGN_OR_RETURN(void* held, request.gpu.Hold(real.data(), real.byte_size()));
    operands.bias_ = Tensor(real.dtype(), real.dims(), held, Space::kGpu);
  }
  return operands;
}

bool ConvOperands::Holds(int slot, bool has_filter) const {
  if (slot == slots_.left || slot == slots_.bias || slot == slots_.residual) return false;
  return slot == slots_.right ? has_filter : std::ranges::count(dequantized_, slot) > 0;
}

Tensor ConvOperands::Filter(const KernelContext& context) const {
  return slots_.right >= 0 ? context.input(slots_.right) : filter_;
}

absl::StatusOr<Plane> ConvOperands::ReadImage(const KernelContext& context, Dims& dims) const {
  if (!sizer_) {
    dims = context.input(slots_.left).dims();
    if (dims.size() < 3) return Invalid("an image has at least three axes");
    return PlaneOf(context.input(slots_.left), *context.node().input(slots_.left));
  }
  const Value& image = *slots_.product->input(0);
  ASSIGN_OR_RETURN(const Shapes facts, sizer_->Infer(context));
  ASSIGN_OR_RETURN(
      const StridedView view,
      sizer_->ViewOf(image, *sizer_->call().body().inputs()[slots_.left], facts, context, 2));
  dims = *facts[image].dims();
  if (view.axes.size() != 3 || std::ranges::any_of(view.axes, [](const StridedView::Axis& axis) {
        return axis.repeats != 1;
      }))
    return Invalid("its input is no image");
  const auto step = [&](int axis, Index alone) {
    return view.axes[axis].size > 1 ? view.axes[axis].step : alone;
  };
  const Index row = step(2, step(0, dims[1]));
  return Plane{view.data, step(0, row * view.axes[2].size), row, step(1, 1)};
}

absl::StatusOr<Convolution> ConvOperands::Read(KernelContext& context) const {
  const Node& node = context.node();
  const ProductSlots& slots = slots_;
  Convolution conv;
  Dims image;
  ASSIGN_OR_RETURN(conv.in, ReadImage(context, image));
  ASSIGN_OR_RETURN(conv.window, ReadWindow(*slots.product, image, Filter(context).dims()));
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
  conv.in_type = context.input(slots.left).dtype();
  conv.out_type = y->dtype();
  if (slots.of_integers) {
    const auto count = [&](int slot) {
      return context.has_input(slot) ? context.input(slot).size() : 1;
    };
    if (count(2) != 1 || (count(3) != 1 && count(3) != window.out_channels)) {
      return Invalid("the input must have one zero point, and the filters one or one each");
    }
  }
  conv.out = PlaneOf(*y, *node.output());
  if (slots.bias >= 0 || bias_.dtype() != DType::kUndefined) {
    const Tensor& bias = slots.bias >= 0 ? context.input(slots.bias) : bias_;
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
      if (axis == 0 && conv.line != 0) {
        pixels = 0;
        second.out.data = Advanced(conv.out.data, half * conv.line, conv.out_type);
      }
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

absl::StatusOr<std::vector<Tensor>> PhaseFilters(const Node& node, const Tensor& filter) {
  constexpr int64_t kMostPhases = 64;
  const int axes = filter.rank() - 2;
  const int64_t groups = node.GetInt("group", 1);
  const absl::Span<const int64_t> strides = node.GetInts("strides");
  std::vector<Tensor> phases;
  if (axes < 1 || axes > 2 || groups < 1 || filter.dims()[0] % groups != 0 ||
      (!strides.empty() && std::ssize(strides) != axes) ||
      std::ranges::any_of(node.GetInts("dilations"), [](int64_t step) { return step != 1; })) {
    return phases;
  }
  const int64_t height = axes == 2 ? filter.dims()[2] : 1;
  const int64_t width = filter.dims().back();
  const int64_t down = axes == 2 && !strides.empty() ? strides[0] : 1;
  const int64_t across = strides.empty() ? 1 : strides.back();
  if (down < 1 || across < 1 || down > height || across > width || down * across > kMostPhases)
    return phases;
  const int64_t inputs = filter.dims()[0] / groups;
  const int64_t outputs = filter.dims()[1];
  const int64_t bytes = BitWidth(filter.dtype()) / 8;
  for (int64_t phase = 0; phase < down * across; ++phase) {
    const int64_t rows = CeilDiv(height - phase / across, down);
    const int64_t columns = CeilDiv(width - phase % across, across);
    ASSIGN_OR_RETURN(phases.emplace_back(),
                     Tensor::Allocate(filter.dtype(), {groups * outputs, inputs, rows, columns}));
    auto* to = phases.back().mutable_data<std::byte>();
    for (int64_t pair = 0; pair < groups * outputs * inputs; ++pair) {
      const int64_t output = pair / inputs;
      const int64_t matrix =
          (output / outputs * inputs + pair % inputs) * outputs + output % outputs;
      for (int64_t y = rows; y-- > 0;) {
        const int64_t line = (matrix * height + phase / across + y * down) * width + phase % across;
        for (int64_t x = columns; x-- > 0; to += bytes)
          std::memcpy(to, filter.data<std::byte>() + (line + x * across) * bytes, bytes);
      }
    }
  }
  return phases;
}

absl::Status ForEachPhase(const Convolution& conv,
                          absl::FunctionRef<absl::Status(const Convolution&, int)> launch) {
  const Window& whole = conv.window;
  for (int64_t first = 0; first < whole.strides[0] * whole.strides[1]; ++first) {
    const Dims start = {first / whole.strides[1], first % whole.strides[1]};
    Convolution part = conv;
    Window& window = part.window;
    int64_t phase = 0;
    for (const int axis : {0, 1}) {
      const int64_t stride = std::exchange(window.strides[axis], 1);
      const int64_t padded = start[axis] + whole.pads_begin[axis];
      const int64_t tap = (padded % stride + stride) % stride;
      phase = phase * stride + tap;
      window.kernel[axis] = CeilDiv(whole.kernel[axis] - tap, stride);
      window.output[axis] = CeilDiv(whole.output[axis] - start[axis], stride);
      window.pads_begin[axis] = window.kernel[axis] - 1 - (padded - tap) / stride;
    }
    if (window.batch * Product(window.output) == 0) continue;
    const Index corner = (start[0] * whole.output[1] + start[1]) * conv.out.row;
    part.out.row *= whole.strides[1];
    part.line = whole.strides[0] * whole.output[1] * conv.out.row;
    // One launch takes lines that are evenly spaced.
    if (window.output[0] > 1 && conv.out.image != window.output[0] * part.line) window.batch = 1;
    for (int64_t image = 0; image < whole.batch; image += window.batch) {
      part.in.data = Advanced(conv.in.data, image * conv.in.image, conv.in_type);
      part.out.data = Advanced(conv.out.data, image * conv.out.image + corner, conv.out_type);
      RETURN_IF_ERROR(launch(part, static_cast<int>(phase)));
    }
  }
  return absl::OkStatus();
}

}  // namespace onnxopt::hip

#include "runtime/cpu/onednn.h"

#include <algorithm>
#include <cstring>
#include <mutex>
#include <vector>

#include "onnxopt/shapes.h"
#include "passes/fusion/patterns.h"
#include "runtime/cpu/epilogue.h"
#include "runtime/cpu/onednn_step.h"
#include "runtime/cpu/products.h"
#include "runtime/cpu/rows.h"
#include "runtime/cpu/strided.h"

namespace onnxopt::cpu {
namespace {

constexpr auto kFloat = dnnl::memory::data_type::f32;

dnnl::memory::dims List(Ints values) { return {values.begin(), values.end()}; }
Desc Strided(Ints dims, Ints strides) { return {List(dims), kFloat, List(strides)}; }
Desc Dense(Ints dims) { return Strided(dims, RowMajorStrides(dims)); }
Dims StridesIn(Layout layout, Dims dims) {
  if (layout == Layout::kRowMajor) return RowMajorStrides(dims);
  std::rotate(dims.begin() + 1, dims.begin() + 2, dims.end());
  Dims strides = RowMajorStrides(dims);
  std::rotate(strides.begin() + 1, strides.end() - 1, strides.end());
  return strides;
}
Desc InLayout(Layout layout, const Dims& dims) { return Strided(dims, StridesIn(layout, dims)); }
Desc AnyLayout(Ints dims) { return {List(dims), kFloat, dnnl::memory::format_tag::any}; }

// A node's constant weights, in each layout that a primitive has asked for.
class PackedWeights : public KernelState {
 public:
  const void* In(Call& call, const Desc& stored, const Desc& wanted) {
    const std::lock_guard lock(mutex_);
    for (const dnnl::memory& copy : copies_) {
      if (copy.get_desc() == wanted) return copy.get_data_handle();
    }
    const dnnl::memory copy(wanted, Engine());
    if (stored == wanted) {
      std::memcpy(copy.get_data_handle(), call.Read<float>(1), stored.get_size());
    } else {
      Step::Reorder(stored, wanted).Run(call, call.Read<float>(1), copy.get_data_handle());
    }
    return copies_.emplace_back(copy).get_data_handle();
  }

 private:
  std::mutex mutex_;
  std::vector<dnnl::memory> copies_;
};

// What a FusedConv call does, by the call's slots. Its input is slot 0 and its weights are slot 1.
struct FusedConvolution : PackedWeights {
  ProductMatch match;
  int bias_slot = -1;
  int residual_slot = -1;
};

// The operands of a product or a convolution, as the kernel has them.
struct Layouts {
  Desc source;
  Desc weights;
  Desc bias;  // Zero without one.
  Desc result;
  Desc residual = {};
};

// A product or a convolution for one set of shapes, with the changes of layout around it.
class Routine : public KernelState {
 public:
  // Does not exist when `description` is empty.
  Routine(Call& call, const dnnl::primitive_desc_base& description, const Layouts& given,
          const FusedConvolution* fused = nullptr)
      : fused_(fused) {
    if (!description) return;
    wanted_ = {description.src_desc(0), description.weights_desc(0), given.bias,
               description.dst_desc(0)};
    main_ = Step(description);
    main_.Declare(DNNL_ARG_SRC, wanted_.source);
    main_.Declare(DNNL_ARG_WEIGHTS, wanted_.weights);
    main_.Declare(DNNL_ARG_DST, wanted_.result);
    if (!given.bias.is_zero()) main_.Declare(DNNL_ARG_BIAS, given.bias);
    before_ = Step::Reorder(given.source, wanted_.source);
    after_ = Step::Reorder(wanted_.result, given.result);
    if (!given.residual.is_zero()) before_residual_ = Step::Reorder(given.residual, wanted_.result);
    auto* constant = call.prepared<PackedWeights>();
    if (constant != nullptr &&
        (given.weights != wanted_.weights || call.input(1).dtype() != DType::kFloat32)) {
      packed_ = constant->In(call, given.weights, wanted_.weights);
    } else {
      pack_ = Step::Reorder(given.weights, wanted_.weights);
    }
  }

  bool Run(Call& call, const float* bias) {
    if (!main_.exists()) return false;
    main_.Set(DNNL_ARG_WEIGHTS,
              packed_ != nullptr ? packed_ : Arrange(call, 1, pack_, wanted_.weights));
    if (bias != nullptr) main_.Set(DNNL_ARG_BIAS, bias);
    float* result = call.Write<float>();
    void* target = after_.exists() ? Borrow(call, wanted_.result) : result;
    main_.Run(call, Arrange(call, 0, before_, wanted_.source), target);
    if (fused_ != nullptr) {
      const int slot = fused_->residual_slot;
      const void* residual =
          slot >= 0 ? Arrange(call, slot, before_residual_, wanted_.result) : nullptr;
      const int64_t count = call.output().size();
      ApplyEpilogue(fused_->match, {}, {static_cast<const float*>(residual), count},
                    static_cast<float*>(target), count);
    }
    if (after_.exists()) after_.Run(call, target, result);
    return true;
  }

 private:
  static const void* Arrange(Call& call, int slot, Step& reorder, const Desc& wanted) {
    if (!reorder.exists()) return call.Read<float>(slot);
    void* arranged = Borrow(call, wanted);
    reorder.Run(call, call.Read<float>(slot), arranged);
    return arranged;
  }

  Layouts wanted_;
  const FusedConvolution* fused_;
  Step before_;
  Step before_residual_;
  Step pack_;
  Step main_;
  Step after_;
  const void* packed_ = nullptr;
};

std::unique_ptr<Routine> MakeProduct(Call& call, const GemmShape& s, bool biased) {
  const Layouts given{Dense({s.m, s.k}),
                      s.transpose_b ? Strided({s.k, s.n}, {1, s.k}) : Dense({s.k, s.n}),
                      biased ? Dense({1, s.n}) : Desc(), Dense({s.m, s.n})};
  const auto describe = [&](int64_t rows, const Desc& weights) {
    return dnnl::matmul::primitive_desc(Engine(), Dense({rows, s.k}), weights, given.bias,
                                        Dense({rows, s.n}), Attributes(), /*allow_empty=*/true);
  };
  // The layout is the one for a typical number of rows, so that every number shares one copy.
  const dnnl::matmul::primitive_desc typical = describe(128, AnyLayout({s.k, s.n}));
  return std::make_unique<Routine>(call, typical ? describe(s.m, typical.weights_desc()) : typical,
                                   given);
}

// oneDNN does not crop. It also skips the taps that fall on padding, which would hide the NaN of
// zero times an infinite weight.
bool SuitsOneDnn(Call& call, const Window& w) {
  const int64_t least = std::min(std::ranges::min(w.pads_begin), std::ranges::min(w.pads_end));
  const int64_t most = std::max(std::ranges::max(w.pads_begin), std::ranges::max(w.pads_end));
  if (least < 0 || call.input(0).size() == 0) return false;
  return most == 0 || AllFinite(call.Read<float>(1), call.input(1).size());
}

// `fused` is null for a plain Conv.
std::unique_ptr<Routine> MakeConvolution(Call& call, const Window& w, bool biased,
                                         const FusedConvolution* fused) {
  if (!SuitsOneDnn(call, w)) {
    return std::make_unique<Routine>(call, dnnl::primitive_desc_base(), Layouts());
  }
  Dims filter = call.input(1).dims();
  if (w.groups > 1) {
    filter[0] /= w.groups;
    filter.insert(filter.begin(), w.groups);
  }
  const Dims& source = call.input(0).dims();
  const Dims& result = call.output().dims();
  Layouts given{Dense(source), Dense(filter), biased ? Dense({w.out_channels}) : Desc(),
                Dense(result)};
  Desc computed = AnyLayout(result);
  if (fused != nullptr) {
    const Node& node = call.node();
    given.source = InLayout(node.input(0)->plan.layout, source);
    given.result = InLayout(node.output()->plan.layout, result);
    computed = InLayout(Layout::kChannelsLast, result);
    if (fused->residual_slot >= 0) {
      given.residual = InLayout(node.input(fused->residual_slot)->plan.layout, result);
    }
  }
  dnnl::memory::dims gaps = List(w.dilations);
  for (auto& gap : gaps) --gap;
  const dnnl::convolution_forward::primitive_desc description(
      Engine(), dnnl::prop_kind::forward_inference, dnnl::algorithm::convolution_direct,
      AnyLayout(source), AnyLayout(filter), given.bias, computed, List(w.strides), gaps,
      List(w.pads_begin), List(w.pads_end), Attributes(), /*allow_empty=*/true);
  return std::make_unique<Routine>(call, description, given, fused);
}

// Input `slot` in float and in row-major order.
const float* ReadRowMajor(Call& call, int slot) {
  const Dims& dims = call.input(slot).dims();
  const Layout layout = call.node().input(slot)->plan.layout;
  if (layout == Layout::kRowMajor) return call.Read<float>(slot);
  float* dense = call.Scratch<float>(dims);
  CopyStrided(sizeof(float), {dims, StridesIn(layout, dims), RowMajorStrides(dims)},
              call.Read<float>(slot), dense);
  return dense;
}

// For what oneDNN does not take.
void RunFusedConvByGemm(Call& call, const Window& window, const float* bias) {
  const FusedConvolution& fused = *call.prepared<FusedConvolution>();
  const Dims& dims = call.output().dims();
  float* y = call.Scratch<float>(dims);
  Convolve(window, ReadRowMajor(call, 0), call.Read<float>(1), y);
  AddBias(window, bias, y);
  const float* residual =
      fused.residual_slot >= 0 ? ReadRowMajor(call, fused.residual_slot) : nullptr;
  ApplyEpilogue(fused.match, {}, {residual, call.output().size()}, y, call.output().size());
  CopyStrided(sizeof(float),
              {dims, RowMajorStrides(dims), StridesIn(call.node().output()->plan.layout, dims)}, y,
              call.Write<float>());
}

}  // namespace

Prepared PrepareWeights(const Node& node, const Shapes& shapes) {
  const Value& weights = *node.input(1);
  if (weights.constant() == nullptr && shapes[weights].source != Source::kWeights) return nullptr;
  return std::make_unique<PackedWeights>();
}

bool TryPackedProduct(Call& call, const GemmShape& shape, const float* bias) {
  // Smaller weights fit the cache, so packing them on every call costs little.
  constexpr int64_t kLeastWeights = 1 << 15;
  if (call.prepared<PackedWeights>() == nullptr || shape.k * shape.n < kLeastWeights ||
      shape.transpose_a || shape.alpha != 1) {
    return false;
  }
  std::unique_ptr<KernelState>& state = call.context().state();
  if (state == nullptr) state = MakeProduct(call, shape, bias != nullptr);
  return static_cast<Routine&>(*state).Run(call, bias);
}

bool TryConvolution(Call& call, const Window& window, const float* bias) {
  const double work = static_cast<double>(call.output().size()) *
                      static_cast<double>(Product(call.input(1).dims(), 1));
  if (window.rank() < 1 || window.rank() > 3 || work < kLeastCpuConvolutionWork) return false;
  // A state looks at the weights once, which is enough only for constant ones.
  if (call.prepared<PackedWeights>() == nullptr && !SuitsOneDnn(call, window)) return false;
  std::unique_ptr<KernelState>& state = call.context().state();
  if (state == nullptr) state = MakeConvolution(call, window, bias != nullptr, nullptr);
  return static_cast<Routine&>(*state).Run(call, bias);
}

Prepared PrepareFusedConv(const Node& node, const Shapes& shapes) {
  RETURN_IF_ERROR(CheckHostCall(node));
  const FusedCall call(node);
  const absl::StatusOr<std::vector<ProductMatch>> matches = ReadProductCall(call, shapes);
  if (!matches.ok()) return Internal(matches.status().message());
  auto fused = std::make_unique<FusedConvolution>();
  fused->match = matches->front();
  const Node& conv = *fused->match.product;
  if (!conv.Is("Conv") || call.InputSlot(conv.input(0)) != 0 ||
      call.InputSlot(conv.input(1)) != 1 || node.input(1)->constant() == nullptr ||
      fused->match.step != 0) {
    return Unsupported("it does not start with a convolution with constant weights");
  }
  fused->bias_slot = call.InputSlot(conv.input(2));
  fused->residual_slot = call.InputSlot(fused->match.residual);
  return fused;
}

absl::Status RunFusedConv(Call& call) {
  const FusedConvolution& fused = *call.prepared<FusedConvolution>();
  const float* bias = fused.bias_slot >= 0 ? call.Read<float>(fused.bias_slot) : nullptr;
  std::unique_ptr<KernelState>& state = call.context().state();
  if (state != nullptr && static_cast<Routine&>(*state).Run(call, bias)) return absl::OkStatus();
  ASSIGN_OR_RETURN(const Window window,
                   ReadWindow(*fused.match.product, call.input(0).dims(), call.input(1).dims()));
  if ((bias != nullptr && call.input(fused.bias_slot).size() != window.out_channels) ||
      (fused.residual_slot >= 0 &&
       call.input(fused.residual_slot).dims() != call.output().dims()) ||
      Product(window.output) * window.batch * window.out_channels != call.output().size()) {
    return Invalid("its bias or its addend does not fit its result");
  }
  if (state == nullptr) state = MakeConvolution(call, window, bias != nullptr, &fused);
  if (!static_cast<Routine&>(*state).Run(call, bias)) RunFusedConvByGemm(call, window, bias);
  return absl::OkStatus();
}

}  // namespace onnxopt::cpu

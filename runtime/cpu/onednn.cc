#include "runtime/cpu/onednn.h"

#include <mutex>
#include <oneapi/dnnl/dnnl.hpp>
#include <unordered_map>
#include <vector>

#include "ir/shapes/shapes.h"
#include "runtime/cpu/strided.h"

namespace onnxopt::cpu {
namespace {

using Desc = dnnl::memory::desc;
constexpr auto kFloat = dnnl::memory::data_type::f32;

const dnnl::engine& Engine() {
  static const auto* const engine = new dnnl::engine(dnnl::engine::kind::cpu, 0);
  return *engine;
}

dnnl::memory::dims List(Ints values) { return {values.begin(), values.end()}; }
Desc Strided(Ints dims, Ints strides) { return {List(dims), kFloat, List(strides)}; }
Desc Dense(Ints dims) { return Strided(dims, RowMajorStrides(dims)); }
Desc AnyLayout(Ints dims) { return {List(dims), kFloat, dnnl::memory::format_tag::any}; }

// oneDNN's own scratch memory belongs to the thread that made the primitive, and a state moves from
// thread to thread.
dnnl::primitive_attr Attributes() {
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  return attributes;
}

void* Borrow(Call& call, const Desc& desc) {
  return call.Temporary(DType::kUint8, {static_cast<int64_t>(desc.get_size())}).mutable_data();
}

// A primitive with its arguments, whose addresses are set for each run.
class Step {
 public:
  Step() = default;
  explicit Step(const dnnl::primitive_desc_base& description)
      : primitive_(description.get()), scratch_(description.scratchpad_desc()), stream_(Engine()) {
    if (scratch_.get_size() > 0) Declare(DNNL_ARG_SCRATCHPAD, scratch_);
  }

  // Does not exist when the two layouts are one.
  static Step Reorder(const Desc& from, const Desc& to) {
    if (from == to) return {};
    Step step(dnnl::reorder::primitive_desc(Engine(), from, Engine(), to, Attributes()));
    step.Declare(DNNL_ARG_SRC, from);
    step.Declare(DNNL_ARG_DST, to);
    return step;
  }

  bool exists() const { return static_cast<bool>(primitive_); }
  void Declare(int argument, const Desc& desc) {
    arguments_[argument] = dnnl::memory(desc, Engine(), DNNL_MEMORY_NONE);
  }
  void Set(int argument, const void* data) {
    arguments_.at(argument).set_data_handle(const_cast<void*>(data));
  }
  void Run(Call& call, const void* from, void* to) {
    Set(DNNL_ARG_SRC, from);
    Set(DNNL_ARG_DST, to);
    if (scratch_.get_size() > 0) Set(DNNL_ARG_SCRATCHPAD, Borrow(call, scratch_));
    primitive_.execute(stream_, arguments_);
    stream_.wait();
  }

 private:
  dnnl::primitive primitive_;
  Desc scratch_;
  dnnl::stream stream_;
  std::unordered_map<int, dnnl::memory> arguments_;
};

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

// The operands of a product or a convolution, as the kernel has them.
struct Layouts {
  Desc source;
  Desc weights;
  Desc bias;  // Zero without one.
  Desc result;
};

// A product or a convolution for one set of shapes, with the changes of layout around it.
class Routine : public KernelState {
 public:
  // Does not exist when `description` is empty.
  Routine(Call& call, const dnnl::primitive_desc_base& description, const Layouts& given) {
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
  Step before_;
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

std::unique_ptr<Routine> MakeConvolution(Call& call, const Window& w, bool biased) {
  Dims filter = call.input(1).dims();
  if (w.groups > 1) {
    filter[0] /= w.groups;
    filter.insert(filter.begin(), w.groups);
  }
  const Dims& source = call.input(0).dims();
  const Dims& result = call.output().dims();
  const Layouts given{Dense(source), Dense(filter), biased ? Dense({w.out_channels}) : Desc(),
                      Dense(result)};
  dnnl::memory::dims gaps = List(w.dilations);
  for (auto& gap : gaps) --gap;
  const dnnl::convolution_forward::primitive_desc description(
      Engine(), dnnl::prop_kind::forward_inference, dnnl::algorithm::convolution_direct,
      AnyLayout(source), AnyLayout(filter), given.bias, AnyLayout(result), List(w.strides), gaps,
      List(w.pads_begin), List(w.pads_end), Attributes(), /*allow_empty=*/true);
  return std::make_unique<Routine>(call, description, given);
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
  // Generating a primitive takes as long as hundreds of convolutions of this many products.
  constexpr double kLeastWork = 1 << 17;
  const double work = static_cast<double>(call.output().size()) *
                      static_cast<double>(Product(call.input(1).dims(), 1));
  if (window.rank() < 1 || window.rank() > 3 || work < kLeastWork || call.input(0).size() == 0) {
    return false;
  }
  std::unique_ptr<KernelState>& state = call.context().state();
  if (state == nullptr) state = MakeConvolution(call, window, bias != nullptr);
  return static_cast<Routine&>(*state).Run(call, bias);
}

}  // namespace onnxopt::cpu

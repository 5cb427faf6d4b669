// oneDNN multiplies unsigned by signed bytes. Other operands are shifted by 128 along with their
// zero points, and those are taken out afterwards:
//   sum (a - za)(b - zb) = sum a b - za sum b - zb sum (a - za)
// Without VNNI it adds pairs of products in 16 bits, which saturate unless the weights have only
// seven bits. For others the top bits of the left operand are then multiplied as rows of their own.
#include "runtime/cpu/integer_product.h"

#include <algorithm>
#include <mutex>
#include <vector>

#include "onnxopt/shapes.h"
#include "onnxopt/weights.h"
#include "runtime/cpu/onednn_step.h"
#include "runtime/cpu/parallel.h"

namespace onnxopt::cpu {
namespace {

using DnnlType = dnnl::memory::data_type;

// Up to this depth no sum overflows, and oneDNN may saturate one that does.
constexpr int64_t kMostIntegerDepth = 1 << 16;
constexpr int64_t kLeastIntegerWeights = 1 << 10;

bool HasVnni() {
  static const bool kHasVnni = [] {
    const auto isa = static_cast<unsigned>(dnnl::get_effective_cpu_isa());
    const auto has = [&](dnnl::cpu_isa set) {
      return (isa & static_cast<unsigned>(set)) == static_cast<unsigned>(set);
    };
    return has(dnnl::cpu_isa::avx512_core_vnni) ||
           isa == static_cast<unsigned>(dnnl::cpu_isa::avx2_vnni) ||
           isa == static_cast<unsigned>(dnnl::cpu_isa::avx2_vnni_2);
  }();
  return kHasVnni;
}

Desc Matrix(int64_t rows, int64_t columns, DnnlType type) {
  return {{rows, columns}, type, dnnl::memory::format_tag::ab};
}

dnnl::matmul::primitive_desc DescribeProduct(int64_t rows, const Desc& weights) {
  const dnnl::memory::dims dims = weights.get_dims();
  return {Engine(), Matrix(rows, dims[0], DnnlType::u8), weights,
          Matrix(rows, dims[1], DnnlType::s32), Attributes()};
}

class OneDnnIntegerProduct final : public IntegerProduct {
 public:
  explicit OneDnnIntegerProduct(const IntegerSlots& slots) : slots_(slots) {}
  void Multiply(Call& call, int32_t* sums, absl::FunctionRef<void(int64_t)> finish) override;

 private:
  void Pack(Call& call, const Tensor& given) {
    const int64_t depth = given.dims()[0];
    const int64_t columns = given.dims()[1];
    const uint8_t flip = given.dtype() == DType::kUint8 ? 0x80 : 0;
    std::vector<int8_t> levels(given.size());
    column_sums_.assign(columns, 0);
    for (int64_t k = 0; k < depth; ++k) {
      Vectorized([=, from = given.data<uint8_t>() + k * columns, to = &levels[k * columns],
                  sums = column_sums_.data()] {
#pragma omp simd
        for (int64_t n = 0; n < columns; ++n)
          sums[n] += to[n] = static_cast<int8_t>(from[n] ^ flip);
      });
    }
    ReleasePages(given);
    never_saturates_ =
        HasVnni() || std::ranges::all_of(levels, [](int level) { return std::abs(level) <= 64; });
    // The layout is the one for a typical number of rows, so that every number shares one copy.
    const Desc layout =
        DescribeProduct(128, {{depth, columns}, DnnlType::s8, dnnl::memory::format_tag::any})
            .weights_desc();
    packed_ = dnnl::memory(layout, Engine());
    if (Step reorder = Step::Reorder(Matrix(depth, columns, DnnlType::s8), layout);
        reorder.exists()) {
      reorder.Run(call, levels.data(), packed_.get_data_handle());
    } else {
      std::ranges::copy(levels, static_cast<int8_t*>(packed_.get_data_handle()));
    }
  }

  IntegerSlots slots_;
  std::once_flag once_;
  bool never_saturates_ = false;
  dnnl::memory packed_;
  std::vector<uint32_t> column_sums_;
};

struct IntegerRoutine : KernelState {
  IntegerRoutine(int64_t rows, const dnnl::memory& weights) {
    const dnnl::matmul::primitive_desc description = DescribeProduct(rows, weights.get_desc());
    step = Step(description);
    step.Declare(DNNL_ARG_SRC, description.src_desc());
    step.Declare(DNNL_ARG_DST, description.dst_desc());
    step.Declare(DNNL_ARG_WEIGHTS, weights.get_desc());
    step.Set(DNNL_ARG_WEIGHTS, weights.get_data_handle());
  }

  Step step;
};

// The rows of `levels` as unsigned bytes; unless `whole`, their low bits and then the top one.
const uint8_t* LeftLevels(Call& call, const Tensor& levels, bool whole) {
  const uint8_t flip = levels.dtype() == DType::kInt8 ? 0x80 : 0;
  if (whole && flip == 0) return levels.data<uint8_t>();
  auto* to = call.Scratch<uint8_t>({whole ? 1 : 2, levels.size()});
  Vectorized([=, from = levels.data<uint8_t>(), count = levels.size()] {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) to[i] = (from[i] ^ flip) & (whole ? 0xff : 0x7f);
    if (whole) return;
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) to[count + i] = (from[i] ^ flip) >> 7;
  });
  return to;
}

void OneDnnIntegerProduct::Multiply(Call& call, int32_t* sums,
                                    absl::FunctionRef<void(int64_t)> finish) {
  const Tensor& left = call.input(slots_.left);
  const Tensor& right = call.input(slots_.right);
  const int64_t depth = right.dims()[0];
  const int64_t columns = right.dims()[1];
  const int64_t rows = left.size() / depth;
  std::call_once(once_, [&] { Pack(call, right); });
  std::unique_ptr<KernelState>& state = call.context().state();
  const bool whole = never_saturates_;
  if (state == nullptr) state = std::make_unique<IntegerRoutine>(whole ? rows : 2 * rows, packed_);
  auto* result = reinterpret_cast<uint32_t*>(sums);
  uint32_t* products = whole ? result : call.Scratch<uint32_t>({2 * rows, columns});
  static_cast<IntegerRoutine&>(*state).step.Run(call, LeftLevels(call, left, whole), products);

  // Both zero points, as the bytes of an unsigned left and a signed right operand have them.
  const auto zeros_in = [&](int slot) {
    static constexpr uint8_t kNone = 0;
    if (slot < 0 || !call.has_input(slot)) return absl::MakeSpan(&kNone, 1);
    return absl::MakeSpan(call.input(slot).data<uint8_t>(), call.input(slot).size());
  };
  const uint8_t left_flip = left.dtype() == DType::kInt8 ? 0x80 : 0;
  const uint8_t right_flip = right.dtype() == DType::kUint8 ? 0x80 : 0;
  const uint32_t left_zero = zeros_in(slots_.left_zero)[0] ^ left_flip;
  const absl::Span<const uint8_t> given = zeros_in(slots_.right_zero);
  std::vector<int32_t> right_zeros(columns, static_cast<int8_t>(given[0] ^ right_flip));
  std::ranges::transform(given, right_zeros.begin(),
                         [&](uint8_t zero) { return static_cast<int8_t>(zero ^ right_flip); });
  const bool is_symmetric = std::ranges::count(right_zeros, 0) == columns;
  // With what `finish` does, a sum is worked on about a dozen times.
  ParallelFor(rows, 12 * columns, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      Vectorized([=, a = left.data<uint8_t>() + row * depth, zeros = right_zeros.data(),
                  column_sums = column_sums_.data(), low = products + row * columns,
                  to = result + row * columns] {
        uint32_t total = -left_zero * depth;
        if (!is_symmetric) {
#pragma omp simd reduction(+ : total)
          for (int64_t k = 0; k < depth; ++k) total += a[k] ^ left_flip;
        }
#pragma omp simd
        for (int64_t n = 0; n < columns; ++n)
          to[n] = low[n] - left_zero * column_sums[n] - zeros[n] * total;
        if (whole) return;
#pragma omp simd
        for (int64_t n = 0; n < columns; ++n) to[n] += low[rows * columns + n] << 7;
      });
      finish(row);
    }
  });
}

}  // namespace

std::unique_ptr<IntegerProduct> IntegerProduct::Create(const Node& node, const Shapes& shapes,
                                                       const IntegerSlots& slots) {
  const Fact& right = shapes[*node.input(slots.right)];
  const Dims dims = right.dims().value_or(Dims());
  if (right.source != Source::kWeights || dims.size() != 2 || dims[0] > kMostIntegerDepth ||
      dims[0] * dims[1] < kLeastIntegerWeights) {
    return nullptr;
  }
  for (const auto& [slot, zero_slot] :
       {std::pair(slots.left, slots.left_zero), {slots.right, slots.right_zero}}) {
    const DType dtype = shapes[*node.input(slot)].dtype;
    if (dtype != DType::kInt8 && dtype != DType::kUint8) return nullptr;
    if (zero_slot < 0 || node.input(zero_slot) == nullptr) continue;
    const Fact& zero = shapes[*node.input(zero_slot)];
    const bool by_column = slot == slots.right && zero.dims() == Dims{dims[1]};
    if (zero.dtype != dtype || !zero.dims() || (ElementCount(*zero.dims()) != 1 && !by_column))
      return nullptr;
  }
  return std::make_unique<OneDnnIntegerProduct>(slots);
}

}  // namespace onnxopt::cpu

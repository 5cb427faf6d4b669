// oneDNN multiplies unsigned by signed bytes. Other operands are shifted by 128 along with their
// zero points, and those are taken out afterwards:
//   sum (a - za)(b - zb) = sum a b - za sum b - zb sum (a - za)
// Without VNNI it adds pairs of products in 16 bits, which saturate. There the top bits of the left
// operand are multiplied as rows of their own, and no pair grows that large.
#include "runtime/cpu/integer_product.h"

#include <mutex>
#include <numeric>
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

bool SumsExactly() {
  static const bool kHasVnni = [] {
    const auto isa = static_cast<unsigned>(dnnl::get_effective_cpu_isa());
    const auto has = [&](dnnl::cpu_isa set) {
      return (isa & static_cast<unsigned>(set)) == static_cast<unsigned>(set);
    };
    return has(dnnl::cpu_isa::avx512_core_vnni) || isa == static_cast<unsigned>(dnnl::cpu_isa::avx2_vnni) ||
           isa == static_cast<unsigned>(dnnl::cpu_isa::avx2_vnni_2);
  }();
  return kHasVnni;
}

Desc Matrix(int64_t rows, int64_t columns, DnnlType type) {
  return {{rows, columns}, type, dnnl::memory::format_tag::ab};
}

dnnl::matmul::primitive_desc DescribeProduct(int64_t rows, const Desc& weights) {
  const dnnl::memory::dims dims = weights.get_dims();
  return {Engine(), Matrix(rows, dims[0], DnnlType::u8), weights, Matrix(rows, dims[1], DnnlType::s32),
          Attributes()};
}

struct IntegerWeights : KernelState {
  void Pack(Call& call, const Tensor& given) {
    const int64_t depth = given.dims()[0];
    const int64_t columns = given.dims()[1];
    const uint8_t flip = given.dtype() == DType::kUint8 ? 0x80 : 0;
    std::vector<int8_t> levels(given.size());
    column_sums.assign(columns, 0);
    for (int64_t k = 0; k < depth; ++k) {
      Vectorized([=, from = given.data<uint8_t>() + k * columns, to = &levels[k * columns], sums = column_sums.data()] {
#pragma omp simd
        for (int64_t n = 0; n < columns; ++n) sums[n] += to[n] = static_cast<int8_t>(from[n] ^ flip);
      });
    }
    ReleasePages(given);
    // The layout is the one for a typical number of rows, so that every number shares one copy.
    const Desc layout =
        DescribeProduct(128, {{depth, columns}, DnnlType::s8, dnnl::memory::format_tag::any}).weights_desc();
    packed = dnnl::memory(layout, Engine());
    if (Step reorder = Step::Reorder(Matrix(depth, columns, DnnlType::s8), layout); reorder.exists()) {
      reorder.Run(call, levels.data(), packed.get_data_handle());
    } else {
      std::ranges::copy(levels, static_cast<int8_t*>(packed.get_data_handle()));
    }
  }

  std::once_flag once;
  dnnl::memory packed;
  std::vector<uint32_t> column_sums;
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

// The rows of `levels` as unsigned bytes; unless sums are exact, their low bits and then the top one.
const uint8_t* LeftLevels(Call& call, const Tensor& levels) {
  const uint8_t flip = levels.dtype() == DType::kInt8 ? 0x80 : 0;
  const bool whole = SumsExactly();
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

}  // namespace

Prepared PrepareIntegerWeights(const Node& node, const Shapes& shapes) {
  const Value& weights = *node.input((node.Is("MatMulInteger") ? kIntegerSlots : kLinearSlots).right);
  if (weights.constant() == nullptr && shapes[weights].source != Source::kWeights) return nullptr;
  return std::make_unique<IntegerWeights>();
}

bool TryIntegerProduct(Call& call, const IntegerSlots& slots, int32_t* sums) {
  auto* weights = call.prepared<IntegerWeights>();
  const Tensor& left = call.input(0);
  const Tensor& right = call.input(slots.right);
  const auto is_bytes = [](const Tensor& x) { return x.dtype() == DType::kInt8 || x.dtype() == DType::kUint8; };
  const auto count = [&](int slot) { return call.has_input(slot) ? call.input(slot).size() : 1; };
  if (weights == nullptr || !is_bytes(left) || !is_bytes(right) || right.rank() != 2 ||
      right.size() < kLeastIntegerWeights || right.dims()[0] > kMostIntegerDepth || count(slots.left_zero) != 1) {
    return false;
  }
  const int64_t depth = right.dims()[0];
  const int64_t columns = right.dims()[1];
  const int64_t rows = left.size() / depth;
  const int64_t zero_count = count(slots.right_zero);
  if (zero_count != 1 && (zero_count != columns || call.input(slots.right_zero).dims().back() != columns)) return false;

  std::call_once(weights->once, [&] { weights->Pack(call, right); });
  std::unique_ptr<KernelState>& state = call.context().state();
  const bool whole = SumsExactly();
  if (state == nullptr) state = std::make_unique<IntegerRoutine>(whole ? rows : 2 * rows, weights->packed);
  auto* result = reinterpret_cast<uint32_t*>(sums);
  uint32_t* products = whole ? result : call.Scratch<uint32_t>({2 * rows, columns});
  static_cast<IntegerRoutine&>(*state).step.Run(call, LeftLevels(call, left), products);

  const int left_shift = left.dtype() == DType::kInt8 ? 128 : 0;
  const auto left_zero = static_cast<uint32_t>(call.Scalar<int64_t>(slots.left_zero, 0) + left_shift);
  const int64_t* given = call.Read<int64_t>(slots.right_zero);
  std::vector<uint32_t> right_zeros(columns);
  std::vector<uint32_t> offsets(columns);
  for (int64_t n = 0; n < columns; ++n) {
    right_zeros[n] = (given != nullptr ? given[zero_count == 1 ? 0 : n] : 0) - (right.dtype() == DType::kUint8 ? 128 : 0);
    offsets[n] = left_zero * weights->column_sums[n];
  }
  ParallelFor(rows, columns + depth / 4, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      Vectorized([=, a = left.data<uint8_t>() + row * depth, zeros = right_zeros.data(), offsets = offsets.data(),
                  low = products + row * columns, to = result + row * columns] {
        uint32_t total = -left_zero * depth;
#pragma omp simd reduction(+ : total)
        for (int64_t k = 0; k < depth; ++k) total += a[k] ^ left_shift;
#pragma omp simd
        for (int64_t n = 0; n < columns; ++n) to[n] = low[n] - offsets[n] - zeros[n] * total;
        if (whole) return;
#pragma omp simd
        for (int64_t n = 0; n < columns; ++n) to[n] += low[rows * columns + n] << 7;
      });
    }
  });
  return true;
}

}  // namespace onnxopt::cpu

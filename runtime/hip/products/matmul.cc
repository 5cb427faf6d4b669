// MatMul, Gemm and FusedMatMul, and the products of quantised operands.
#include "ir/ops/matmul.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "passes/fusion/patterns.h"
#include "runtime/hip/kernels/families.h"
#include "runtime/hip/products/engine.h"
#include "runtime/hip/products/operands.h"
#include "runtime/hip/products/quantized.h"
#include "runtime/hip/products/streaming.h"

namespace onnxopt::hip {
namespace {

constexpr int kDepthAxis = kMinDepthAxes - 1;

constexpr std::array kOffsets = {&BatchOffsets::a, &BatchOffsets::b, &BatchOffsets::out,
                                 &BatchOffsets::bias, &BatchOffsets::residual};

// The result's axes [batch..., rows, columns], and how each operand moves along them.
class ResultAxes {
 public:
  // Broadcasts the result with a row-major operand of `dims`.
  absl::Status Add(Index BatchOffsets::* operand, absl::Span<const int64_t> dims) {
    Index unit = 1;
    for (size_t i = 0; i < dims.size(); ++i) {
      const int64_t size = dims[dims.size() - 1 - i];
      RETURN_IF_ERROR(Set(operand, i, size, unit));
      unit *= size;
    }
    return absl::OkStatus();
  }

  // `axis` counts from the columns.
  absl::Status Set(Index BatchOffsets::* operand, size_t axis, int64_t size, Index step) {
    if (axes_.size() <= axis) axes_.resize(axis + 1);
    if (size == 1) return absl::OkStatus();
    if (axes_[axis].size != 1 && axes_[axis].size != size) {
      return Invalid("the operands do not broadcast: a size of ", size, " meets one of ",
                     axes_[axis].size);
    }
    axes_[axis].size = size;
    axes_[axis].steps.*operand = step;
    return absl::OkStatus();
  }

  // For an operand of the product, whose last two axes are not the result's.
  absl::Status AddBatch(Index BatchOffsets::* operand, absl::Span<const int64_t> dims) {
    Index step = dims.size() > 2 ? dims.back() * dims[dims.size() - 2] : 0;
    for (size_t i = 2; i < dims.size(); ++i) {
      RETURN_IF_ERROR(Set(operand, i, dims[dims.size() - 1 - i], step));
      step *= dims[dims.size() - 1 - i];
    }
    return absl::OkStatus();
  }

  // Returns the number of the result's elements.
  int64_t AddResult() {
    Index step = 1;
    for (Axis& axis : axes_) {
      axis.steps.out = step;
      step *= axis.size;
    }
    return step;
  }

  void AddLikeResult(Index BatchOffsets::* operand) {
    for (Axis& axis : axes_) axis.steps.*operand = axis.steps.out;
  }

  // Merges neighbouring axes where every operand allows, so that the rows are as many as can be.
  void Merge() {
    absl::InlinedVector<Axis, 6> merged = {axes_[0], Axis()};
    for (size_t i = 1; i < axes_.size(); ++i) {
      const Axis& axis = axes_[i];
      Axis& last = merged.back();
      const auto continues = [&](Index BatchOffsets::* operand) {
        return axis.steps.*operand == last.steps.*operand * last.size;
      };
      if (axis.size == 1) continue;
      if (last.size == 1 && axis.steps.b == 0) {
        last = axis;
      } else if (last.size > 1 && std::all_of(kOffsets.begin(), kOffsets.end(), continues)) {
        last.size *= axis.size;
      } else {
        merged.push_back(axis);
      }
    }
    axes_ = std::move(merged);
  }

  // The rest need merged axes.
  int64_t columns() const { return axes_[0].size; }

  // `columns` counts those of all the products that share the launch.
  bool Fits(int64_t columns) const {
    int64_t batch = 1;
    for (size_t i = 2; i < axes_.size(); ++i) batch *= axes_[i].size;
    return axes_.size() <= kMaxBatchAxes + 2 && FitsOneLaunch(batch, axes_[1].size, columns);
  }

  // Leaves the first half of the outermost axis here, and returns the second.
  ResultAxes Halve() {
    size_t i = axes_.size() - 1;
    while (axes_[i].size == 1) --i;
    ResultAxes second = *this;
    axes_[i].size /= 2;
    second.axes_[i].size -= axes_[i].size;
    for (const auto operand : kOffsets)
      second.start_.*operand += axes_[i].size * axes_[i].steps.*operand;
    for (ResultAxes* half : {this, &second}) {
      if (i >= 2 && half->axes_[i].size == 1) half->axes_.pop_back();
    }
    return second;
  }

  const BatchOffsets& start() const { return start_; }

  // The axes must fit.
  void Describe(ProductParams& problem) const {
    problem.batch_rank = static_cast<int>(axes_.size()) - 2;
    for (int i = 0; i < problem.batch_rank; ++i) {
      problem.batch[i] = {MakeSmallDivisor(axes_[i + 2].size), axes_[i + 2].steps};
    }
    const BatchOffsets& row = axes_[1].steps;
    const BatchOffsets& column = axes_[0].steps;
    problem.rows = static_cast<int>(axes_[1].size);
    problem.columns = static_cast<int>(axes_[0].size);
    problem.pixels = MakeSmallDivisor(problem.rows);
    problem.a.image_step = row.a;
    problem.b.image_step = column.b;
    problem.segments[0] = {{nullptr, 0, problem.columns, 1}, 0};
    problem.epilogue.bias = {nullptr, 0, row.bias, column.bias};
    problem.epilogue.residual = {nullptr, 0, row.residual, column.residual};
  }

 private:
  struct Axis {
    int64_t size = 1;
    BatchOffsets steps;
  };

  absl::InlinedVector<Axis, 6> axes_;  // Innermost first.
  BatchOffsets start_;
};

absl::Status SetMatrixDepth(ProductParams& problem, const MatrixProduct& product, int chunk_width) {
  RETURN_IF_ERROR(SetDepth(problem, {1, 1, product.k}, chunk_width));
  problem.a.axes[kDepthAxis].extent = problem.b.axes[kDepthAxis].extent = problem.run;
  problem.a.axes[kDepthAxis].step = product.transpose_a ? product.m : 1;
  problem.b.axes[kDepthAxis].step = product.transpose_b ? 1 : product.n;
  problem.b.image_step = product.transpose_b ? product.k : 1;
  return absl::OkStatus();
}

// MatMulInteger has one zero point for an operand, or one for each of its rows or columns, in one
// matrix or in all.
absl::Status CheckZeroPoints(const KernelContext& context) {
  for (const int slot : {0, 1}) {
    const Tensor* zeros = context.optional_input(slot + 2);
    if (zeros == nullptr || zeros->size() == 1) continue;
    Dims lines = context.input(slot).dims();
    if (lines.size() >= 2) lines[lines.size() - 1 - slot] = 1;
    Dims given = zeros->dims();
    if (given.size() == 1 && slot == 0) given.push_back(1);
    while (!given.empty() && given.front() == 1) given.erase(given.begin());
    if (lines.size() < std::max<size_t>(given.size(), 2) ||
        !std::equal(given.rbegin(), given.rend(), lines.rbegin())) {
      return Invalid("input ", slot + 2, " must hold one zero point, or one for each ",
                     slot == 0 ? "row" : "column");
    }
  }
  return absl::OkStatus();
}

class MatMulKernel final : public StreamableKernel {
 public:
  // The results of `products` are the node's from `output` on.
  static absl::StatusOr<std::unique_ptr<MatMulKernel>> Create(const KernelRequest& request,
                                                              std::vector<ProductSlots> products,
                                                              int output) {
    auto kernel = std::make_unique<MatMulKernel>();
    kernel->products_ = std::move(products);
    kernel->output_ = output;
    const ProductSlots& first = kernel->products_[0];
    ProductForm form = {request.output_type()};
    if (BitWidth(form.dtype) < 16 || (first.product->Is("Gemm") && !IsFloat(form.dtype))) {
      return Unsupported("no GPU kernel multiplies matrices of ", DTypeName(form.dtype), " here");
    }
    if (first.of_integers) {
      RETURN_IF_ERROR(UseIntegerLoaders(request, form));
    } else if (first.packed) {
      ASSIGN_OR_RETURN(kernel->packed_, PackedOperand::Create(request, *first.packed, form));
    } else {
      RETURN_IF_ERROR(kernel->Pack(request, form));
    }
    ASSIGN_OR_RETURN(kernel->engine_, ProductEngine::Create(request.gpu, form));
    kernel->LookAtRows(request);
    return kernel;
  }

  bool WorksByRows() const override { return by_rows_; }
  const Streamer* streamer() const override { return streamer_ ? &*streamer_ : nullptr; }
  int left_slot() const override { return products_[0].left; }

  absl::StatusOr<bool> AddTo(StreamingParams& params, KernelContext& context) const override {
    ASSIGN_OR_RETURN(const std::optional<Work> work, ReadWork(context));
    if (!work || !Fits(work->axes)) return false;
    ASSIGN_OR_RETURN(const ProductParams problem, Describe(work->axes, work->product, context));
    return streamer_->Add(problem, params);
  }

  bool HoldsInput(int slot) const override {
    if (packed_) return packed_->HoldsInput(slot);
    return engine_.form().packed &&
           std::any_of(products_.begin(), products_.end(), [&](const ProductSlots& slots) {
             return slots.right == slot || (products_.size() > 1 && slots.bias == slot);
           });
  }

  absl::Status Run(KernelContext& context) const override {
    return RunWith(context.state(), context);
  }

  absl::Status RunWith(std::unique_ptr<KernelState>& state, KernelContext& context) const {
    ASSIGN_OR_RETURN(const std::optional<Work> work, ReadWork(context));
    if (!work) return absl::OkStatus();
    if (!Fits(work->axes)) return RunInParts(work->axes, work->product, context);
    ASSIGN_OR_RETURN(const ProductParams problem, Describe(work->axes, work->product, context));
    if (StreamingParams params; streamer_ && streamer_->Add(problem, params)) {
      ASSIGN_OR_RETURN(const bool launched, streamer_->Launch(params, context.stream()));
      if (launched) return absl::OkStatus();
    }
    return engine_.Run(problem, state, context);
  }

 private:
  struct Work {
    MatrixProduct product;
    ResultAxes axes;
  };

  void LookAtRows(const KernelRequest& request) {
    const ProductSlots& first = products_[0];
    const ProductForm& form = engine_.form();
    const Node& node = request.node;
    if (!(form.packed || packed_) || first.product->GetInt("transA", 0) != 0) return;
    const auto follows_rows = [&](int slot) {
      return slot < 0 || !node.input(slot)->is_weight() ||
             request.shapes[*node.input(slot)].rank() <= 1;
    };
    by_rows_ = !first.reshapes && !node.input(first.left)->is_weight() &&
               follows_rows(first.bias) && follows_rows(first.residual);
    const std::optional<Shape>& left = request.shapes[*node.input(first.left)].shape;
    if (left && !left->empty() &&
        Below(kMostStreamedRows, Product(absl::MakeSpan(*left).first(left->size() - 1))))
      return;
    const std::optional<Streamed> kind = packed_ ? packed_->streamed() : Streamed::kHalves;
    if (kind) streamer_ = Streamer::Create(request.gpu, form.dtype, *kind);
  }

  // Empty where the result is.
  absl::StatusOr<std::optional<Work>> ReadWork(KernelContext& context) const {
    const ProductSlots& slots = products_[0];
    const Tensor& a = context.input(slots.left);
    const Dims b = RightDims(context);
    ASSIGN_OR_RETURN(MatrixProduct product, ReadMatrixProduct(*slots.product, a.dims(), b));
    product.transpose_b |= slots.turned;
    if (slots.of_integers) RETURN_IF_ERROR(CheckZeroPoints(context));
    ASSIGN_OR_RETURN(ResultAxes axes, ReadAxes(context, product));
    ASSIGN_OR_RETURN(Tensor * out, context.Output(output_));
    if (axes.AddResult() != out->size()) return Invalid("the result's shape is not the operands'");
    if (slots.reshapes && slots.residual >= 0 && out->size() > 0) {
      if (context.input(slots.residual).dims() != out->dims())
        return Invalid("the residual does not have the result's shape");
      axes.AddLikeResult(&BatchOffsets::residual);
    }

    if (out->size() == 0) {
      for (int i = 1; i < std::ssize(products_); ++i) RETURN_IF_ERROR(context.Output(i).status());
      return std::nullopt;
    }
    axes.Merge();
    return Work{product, std::move(axes)};
  }

  Dims RightDims(const KernelContext& context) const {
    const ProductSlots& slots = products_[0];
    if (!slots.packed) {
      const Dims& dims = context.input(slots.right).dims();
      return slots.turned ? Dims(dims.rbegin(), dims.rend()) : dims;
    }
    if (slots.product->Is("Gemm") && slots.product->GetInt("transB", 0) != 0) {
      return {slots.packed->columns, slots.packed->depth};
    }
    return {slots.packed->depth, slots.packed->columns};
  }

  bool Fits(const ResultAxes& axes) const {
    // One row always fits beside packed weights, so they are never cut.
    return axes.Fits(packed_columns_ > 0 ? packed_columns_ : axes.columns());
  }

  absl::Status RunInParts(ResultAxes axes, const MatrixProduct& product,
                          KernelContext& context) const {
    while (!Fits(axes)) RETURN_IF_ERROR(RunInParts(axes.Halve(), product, context));
    ASSIGN_OR_RETURN(const ProductParams problem, Describe(axes, product, context));
    return engine_.RunPart(problem, context);
  }

  absl::StatusOr<ProductParams> Describe(const ResultAxes& axes, const MatrixProduct& product,
                                         KernelContext& context) const {
    const ProductSlots& slots = products_[0];
    const ProductForm& form = engine_.form();
    const BatchOffsets& start = axes.start();
    ProductParams problem;
    RETURN_IF_ERROR(SetMatrixDepth(problem, product, form.chunk_width()));
    axes.Describe(problem);
    const auto data_in = [&](int slot, Index offset) {
      return slot < 0 ? nullptr
                      : Advanced(context.input(slot).data(), offset, context.input(slot).dtype());
    };
    problem.a.data = data_in(slots.left, start.a);
    problem.b.data = data_in(slots.right, start.b);
    if (packed_) {
      problem.packed = packed_->Describe(context);
      problem.packed.first_column =
          static_cast<int>(product.transpose_b ? start.b / product.k : start.b);
    }
    if (slots.of_integers && product.k > 0) {
      problem.a.zeros = ZeroPointsOf(context, 2, product.k, start.a / product.k);
      problem.b.zeros =
          ZeroPointsOf(context, 3, product.k,
                       start.b / (product.k * product.n) * product.n + start.b % product.n);
    }
    ASSIGN_OR_RETURN(const Tensor* out, context.Output(output_));
    problem.segments[0].out.data = Advanced(out->data(), start.out, form.dtype);
    Epilogue& epilogue = problem.epilogue;
    epilogue.bias.data = product.beta != 0 ? data_in(slots.bias, start.bias) : nullptr;
    epilogue.residual.data = data_in(slots.residual, start.residual);
    epilogue.alpha = product.alpha;
    epilogue.beta = slots.bias >= 0 ? product.beta : 1;
    epilogue.residual_last = slots.residual_last;
    epilogue.curve = slots.curve;
    if (form.packed) UsePackedWeights(problem, form, weights_.data(context));
    if (products_.size() > 1) RETURN_IF_ERROR(AddSegments(context, start.out / product.n, problem));
    return problem;
  }

  absl::StatusOr<ResultAxes> ReadAxes(KernelContext& context, const MatrixProduct& product) const {
    const ProductSlots& slots = products_[0];
    ResultAxes axes;
    RETURN_IF_ERROR(axes.Set(&BatchOffsets::b, 0, product.n, product.transpose_b ? product.k : 1));
    RETURN_IF_ERROR(axes.Set(&BatchOffsets::a, 1, product.m, product.transpose_a ? 1 : product.k));
    RETURN_IF_ERROR(axes.AddBatch(&BatchOffsets::a, context.input(slots.left).dims()));
    RETURN_IF_ERROR(axes.AddBatch(&BatchOffsets::b, RightDims(context)));
    if (slots.bias >= 0) {
      RETURN_IF_ERROR(axes.Add(&BatchOffsets::bias, context.input(slots.bias).dims()));
    }
    if (slots.residual >= 0 && !slots.reshapes) {
      RETURN_IF_ERROR(axes.Add(&BatchOffsets::residual, context.input(slots.residual).dims()));
    }
    return axes;
  }

  absl::Status AddSegments(KernelContext& context, Index first_row, ProductParams& problem) const {
    problem.columns = 0;
    for (int i = 0; i < std::ssize(products_); ++i) {
      ASSIGN_OR_RETURN(Tensor * out, context.Output(i));
      const int64_t columns = out->dims().back();
      problem.segments[i] = {
          {Advanced(out->data(), first_row * columns, out->dtype()), 0, columns, 1},
          problem.columns};
      problem.columns += static_cast<int>(columns);
    }
    problem.epilogue.bias = {biases_, 0, 0, 1};
    return absl::OkStatus();
  }

  // Several products become one, whose matrices and biases stand side by side.
  absl::Status Pack(const KernelRequest& request, ProductForm& form) {
    static_assert(kMaxSharedProducts * kMaxPackedAxis / 32 < kMostBlocks);
    std::vector<std::byte> weights;
    std::vector<std::byte> biases;
    for (const ProductSlots& slots : products_) {
      const Tensor* matrix = PackableWeights(request, products_, slots.right);
      const Tensor* bias = slots.bias >= 0 ? request.node.input(slots.bias)->constant() : nullptr;
      if (matrix == nullptr || matrix->rank() != 2 ||
          std::ranges::max(matrix->dims()) > kMaxPackedAxis ||
          (products_.size() > 1 && slots.bias >= 0 && bias == nullptr)) {
        if (products_.size() == 1) return absl::OkStatus();
        return Unsupported("the weights of products that share a launch are absent or too large");
      }
      MatrixProduct product;
      product.transpose_b = slots.turned || slots.product->GetInt("transB", 0) != 0;
      product.k = matrix->dims()[product.transpose_b ? 1 : 0];
      product.n = matrix->dims()[product.transpose_b ? 0 : 1];
      ProductParams problem;
      RETURN_IF_ERROR(SetMatrixDepth(problem, product, form.chunk_width()));
      problem.b.data = matrix->data();
      weights.reserve(products_.size() * product.n * problem.chunks * kChunkBytes);
      PackWeights(request.gpu, problem, form, product.n, weights);
      form.contiguous =
          product.k % form.chunk_width() == 0 && slots.product->GetInt("transA", 0) == 0;
      packed_columns_ += product.n;
      if (products_.size() == 1) break;
      const size_t start = biases.size();
      biases.resize(start + product.n * BitWidth(form.dtype) / 8);
      if (bias != nullptr) std::memcpy(&biases[start], bias->data(), biases.size() - start);
    }
    PadRows(request.gpu, weights, packed_columns_);
    ASSIGN_OR_RETURN(const auto place, PackedPlace::Keep(request, products_[0].right, weights));
    if (!place) {
      form.contiguous = false;
      packed_columns_ = 0;
      return absl::OkStatus();
    }
    form.packed = true;
    weights_ = *place;
    ASSIGN_OR_RETURN(biases_, request.gpu.Hold(biases.data(), std::ssize(biases)));
    return absl::OkStatus();
  }

  std::vector<ProductSlots> products_;
  int output_ = 0;
  ProductEngine engine_;
  std::optional<PackedOperand> packed_;
  std::optional<Streamer> streamer_;
  bool by_rows_ = false;
  int64_t packed_columns_ = 0;
  PackedPlace weights_;
  void* biases_ = nullptr;
};

// Products that would share a launch, but whose streamed weights do not stand side by side. A
// Streamer still takes them all at once.
class SeparateProducts final : public StreamableKernel {
 public:
  static KernelOr Create(KernelRequest request, const std::vector<ProductSlots>& products) {
    // Two products might want one weight in different orders.
    std::erase_if(request.images, [&](const auto& image) {
      return std::ranges::count(products, image.first, &ProductSlots::right) != 1;
    });
    auto kernel = std::make_unique<SeparateProducts>();
    for (int output = 0; output < std::ssize(products); ++output) {
      ASSIGN_OR_RETURN(kernel->parts_.emplace_back(),
                       MatMulKernel::Create(request, {products[output]}, output));
    }
    return kernel;
  }

  const Streamer* streamer() const override {
    const bool all = std::ranges::all_of(parts_, [](const auto& part) { return part->streamer(); });
    return all ? parts_[0]->streamer() : nullptr;
  }
  int left_slot() const override { return parts_[0]->left_slot(); }

  absl::StatusOr<bool> AddTo(StreamingParams& params, KernelContext& context) const override {
    for (const auto& part : parts_) {
      ASSIGN_OR_RETURN(const bool suits, part->AddTo(params, context));
      if (!suits) return false;
    }
    return true;
  }

  bool HoldsInput(int slot) const override {
    return std::ranges::any_of(parts_, [&](const auto& part) { return part->HoldsInput(slot); });
  }

  absl::Status Run(KernelContext& context) const override {
    if (StreamingParams params; streamer() != nullptr) {
      ASSIGN_OR_RETURN(bool launched, AddTo(params, context));
      if (launched) {
        ASSIGN_OR_RETURN(launched, streamer()->Launch(params, context.stream()));
      }
      if (launched) return absl::OkStatus();
    }
    const auto choices = StatesOfParts(context, parts_.size());
    for (size_t i = 0; i < parts_.size(); ++i)
      RETURN_IF_ERROR(parts_[i]->RunWith(choices[i], context));
    return absl::OkStatus();
  }

 private:
  std::vector<std::unique_ptr<MatMulKernel>> parts_;
};

KernelOr CreateProducts(const KernelRequest& request) {
  ASSIGN_OR_RETURN(std::vector<ProductSlots> products, ReadProductSlots(request));
  const auto is_streamed = [](const Value* input) { return input && StreamedWeight(*input); };
  if (products.size() > 1 && std::ranges::any_of(request.node.inputs(), is_streamed))
    return SeparateProducts::Create(request, products);
  return MatMulKernel::Create(request, std::move(products), 0);
}

}  // namespace

void AddMatMulKernels(Registry& registry) {
  for (const char* op : {"MatMul", "Gemm", "MatMulInteger", "com.microsoft::MatMulNBits",
                         "com.microsoft::MatMulBnb4", "onnxopt::FusedMatMul"}) {
    registry[op] = &CreateProducts;
  }
}

}  // namespace onnxopt::hip

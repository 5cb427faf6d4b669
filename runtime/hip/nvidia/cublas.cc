// cuBLASLt is column-major, so it computes the transposed result: B times A.
#include "onnxopt/status.h"
#include "runtime/hip/nvidia/libraries.h"

#if __has_include(<cublasLt.h>)

#include <cublasLt.h>

#include <array>
#include <memory>
#include <optional>

namespace onnxopt::hip {
namespace {

constexpr int kMostAlgorithms = 4;
constexpr uint32_t kAlignment = 16;

struct Cublas {
  explicit Cublas(Gpu& /*gpu*/) {
    if (library.complete() && cublasLtCreate(&handle) != CUBLAS_STATUS_SUCCESS) handle = nullptr;
  }
  Cublas(const Cublas&) = delete;
  Cublas& operator=(const Cublas&) = delete;
  ~Cublas() {
    if (handle != nullptr) cublasLtDestroy(handle);
  }

  OptionalLibrary library{absl::StrCat("libcublasLt.so.", CUBLAS_VER_MAJOR)};
  ONNXOPT_IMPORT(cublasLtCreate);
  ONNXOPT_IMPORT(cublasLtDestroy);
  ONNXOPT_IMPORT(cublasLtMatmul);
  ONNXOPT_IMPORT(cublasLtMatmulAlgoGetHeuristic);
  ONNXOPT_IMPORT(cublasLtMatmulDescInit_internal);
  ONNXOPT_IMPORT(cublasLtMatmulDescSetAttribute);
  ONNXOPT_IMPORT(cublasLtMatmulPreferenceInit_internal);
  ONNXOPT_IMPORT(cublasLtMatmulPreferenceSetAttribute);
  ONNXOPT_IMPORT(cublasLtMatrixLayoutInit_internal);
  ONNXOPT_IMPORT(cublasLtMatrixLayoutSetAttribute);
  cublasLtHandle_t handle = nullptr;
};

// An operand as a plain matrix.
struct Matrix {
  bool depth_is_contiguous;
  Index leading;
};

std::optional<Matrix> AsMatrix(const ProductParams& problem, const ProductOperand& operand) {
  const OperandAxis& depth = operand.axes[2];
  const std::optional<Index> row_step = RowStep(problem, operand);
  if (!row_step || depth.positions.value != 1 || depth.extent != problem.run || depth.pad != 0 ||
      depth.dilation != 1) {
    return std::nullopt;
  }
  if (depth.step == 1 && row_step >= problem.run) return Matrix{true, *row_step};
  if (row_step == 1) return Matrix{false, depth.step};
  return std::nullopt;
}

// The descriptors are plain structs, so a launch can work on its own copy.
struct Call {
  cublasLtMatmulDescOpaque_t operation;
  std::array<cublasLtMatrixLayoutOpaque_t, 4> layouts;  // B, A, the residual, the result.
  cublasLtMatmulAlgo_t algorithm;
  bool finishes;
};

bool SetBias(const Cublas& cublas, const ProductParams& problem, Call& call) {
  const void* bias = problem.epilogue.bias.data;
  return !call.finishes || bias == nullptr ||
         cublas.cublasLtMatmulDescSetAttribute(&call.operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER,
                                               &bias, sizeof(bias)) == CUBLAS_STATUS_SUCCESS;
}

std::optional<Call> Describe(const Cublas& cublas, const LibraryRequest& request, const Matrix& a,
                             const Matrix& b) {
  const ProductParams& problem = request.problem;
  const Epilogue& epilogue = problem.epilogue;
  const BatchOffsets steps = problem.batch_rank > 0 ? problem.batch[0].steps : BatchOffsets();
  Call call = {};
  call.finishes = IsSimple(epilogue) && steps.bias == 0;
  const bool adds_residual = call.finishes && epilogue.residual.data != nullptr;

  const bool tf32 = request.dtype == DType::kFloat32 && request.gpu.tf32();
  int failures = cublas.cublasLtMatmulDescInit_internal(
      &call.operation, sizeof(call.operation),
      tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUDA_R_32F);
  const auto set = [&](cublasLtMatmulDescAttributes_t attribute, int32_t value) {
    failures |=
        cublas.cublasLtMatmulDescSetAttribute(&call.operation, attribute, &value, sizeof(value));
  };
  set(CUBLASLT_MATMUL_DESC_TRANSA, b.depth_is_contiguous ? CUBLAS_OP_T : CUBLAS_OP_N);
  set(CUBLASLT_MATMUL_DESC_TRANSB, a.depth_is_contiguous ? CUBLAS_OP_N : CUBLAS_OP_T);
  if (call.finishes && epilogue.bias.data != nullptr) {
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
  }

  const cudaDataType type = request.dtype == DType::kFloat32   ? CUDA_R_32F
                            : request.dtype == DType::kFloat16 ? CUDA_R_16F
                                                               : CUDA_R_16BF;
  const auto count = static_cast<int32_t>(BatchCount(problem));
  // `inner` and `outer` are swapped unless the inner one is contiguous.
  const auto lay_out = [&](int index, Index inner, Index outer, Matrix matrix, int64_t step) {
    cublasLtMatrixLayoutOpaque_t* layout = &call.layouts[index];
    if (!matrix.depth_is_contiguous) std::swap(inner, outer);
    failures |= cublas.cublasLtMatrixLayoutInit_internal(layout, sizeof(*layout), type, inner,
                                                         outer, matrix.leading);
    failures |= cublas.cublasLtMatrixLayoutSetAttribute(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
                                                        &count, sizeof(count));
    failures |= cublas.cublasLtMatrixLayoutSetAttribute(
        layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, &step, sizeof(step));
    failures |= matrix.leading < inner ? 1 : 0;
  };
  const Index out_step = problem.segments[0].out.row;
  lay_out(0, problem.run, problem.columns, b, steps.b);
  lay_out(1, problem.run, problem.rows, a, steps.a);
  lay_out(2, problem.columns, problem.rows,
          {true, adds_residual ? epilogue.residual.row : out_step},
          adds_residual ? steps.residual : steps.out);
  lay_out(3, problem.columns, problem.rows, {true, out_step}, steps.out);
  return failures == 0 && SetBias(cublas, problem, call) ? std::optional(call) : std::nullopt;
}

absl::Status Launch(const Cublas& cublas, Call call, const ProductParams& problem,
                    const LaunchPlace& place) {
  void* out = problem.segments[0].out.data;
  const void* residual = call.finishes ? problem.epilogue.residual.data : nullptr;
  const float beta = residual != nullptr ? 1 : 0;
  if (!SetBias(cublas, problem, call)) return Internal("cuBLASLt does not take the bias");
  const cublasStatus_t status = cublas.cublasLtMatmul(
      cublas.handle, &call.operation, &problem.epilogue.alpha, problem.b.data, call.layouts.data(),
      problem.a.data, &call.layouts[1], &beta, residual != nullptr ? residual : out,
      &call.layouts[2], out, &call.layouts[3], &call.algorithm, place.workspace.data(),
      place.workspace.size(), static_cast<cudaStream_t>(place.stream));
  if (status == CUBLAS_STATUS_SUCCESS) return absl::OkStatus();
  return Internal("cuBLASLt failed with status ", status, "; try --no-vendor-libs");
}

}  // namespace

std::vector<LibraryMethod> CublasMethods(const LibraryRequest& request) {
  const std::optional<Matrix> a = AsMatrix(request.problem, request.problem.a);
  const std::optional<Matrix> b = AsMatrix(request.problem, request.problem.b);
  if (!a || !b || request.problem.batch_rank > 1) return {};
  const Cublas& cublas = request.gpu.Shared<Cublas>();
  std::optional<Call> call =
      cublas.handle != nullptr ? Describe(cublas, request, *a, *b) : std::nullopt;
  if (!call) return {};

  cublasLtMatmulPreferenceOpaque_t preference;
  int failures = cublas.cublasLtMatmulPreferenceInit_internal(&preference, sizeof(preference));
  const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    failures |=
        cublas.cublasLtMatmulPreferenceSetAttribute(&preference, attribute, &value, sizeof(value));
  };
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, static_cast<uint64_t>(request.workspace_bytes));
  // The other schemes add the parts of a split sum in the result's own precision.
  prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
         uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  for (const auto attribute :
       {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
    prefer(attribute, kAlignment);
  }
  std::array<cublasLtMatmulHeuristicResult_t, kMostAlgorithms> results = {};
  int count = 0;
  failures |= cublas.cublasLtMatmulAlgoGetHeuristic(
      cublas.handle, &call->operation, call->layouts.data(), &call->layouts[1], &call->layouts[2],
      &call->layouts[3], &preference, kMostAlgorithms, results.data(), &count);

  std::vector<LibraryMethod> methods;
  for (int i = 0; i < count && failures == 0; ++i) {
    call->algorithm = results[i].algo;
    const auto launch = [&cublas, call = *call](const ProductParams& problem,
                                                const LaunchPlace& place) {
      return Launch(cublas, call, problem, place);
    };
    methods.push_back({{absl::StrCat("cuBLASLt ", i), launch}, call->finishes});
  }
  return methods;
}

}  // namespace onnxopt::hip

#else

namespace onnxopt::hip {
std::vector<LibraryMethod> CublasMethods(const LibraryRequest& /*request*/) { return {}; }
}  // namespace onnxopt::hip

#endif

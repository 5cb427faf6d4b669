// Channels-last convolutions of one or two axes. Packed weights are cuDNN's NHWC filters as they
// are.
#include "onnxopt/status.h"
#include "runtime/hip/nvidia/libraries.h"

#if __has_include(<cudnn.h>)

// cuDNN 9 deprecates these calls for its graphs, whose engines are compiled at run time and would
// take most of the time to the first result.
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

#include <cudnn.h>

#include <memory>
#include <mutex>

namespace onnxopt::hip {
namespace {

struct Cudnn {
  explicit Cudnn(Gpu& /*gpu*/) {
    if (library.complete() && cudnnCreate(&handle) != CUDNN_STATUS_SUCCESS) handle = nullptr;
  }
  Cudnn(const Cudnn&) = delete;
  Cudnn& operator=(const Cudnn&) = delete;
  ~Cudnn() {
    if (handle != nullptr) cudnnDestroy(handle);
  }

  OptionalLibrary library{absl::StrCat("libcudnn.so.", CUDNN_MAJOR)};
  ONNXOPT_IMPORT(cudnnConvolutionBiasActivationForward);
  ONNXOPT_IMPORT(cudnnConvolutionForward);
  ONNXOPT_IMPORT(cudnnCreate);
  ONNXOPT_IMPORT(cudnnCreateActivationDescriptor);
  ONNXOPT_IMPORT(cudnnCreateConvolutionDescriptor);
  ONNXOPT_IMPORT(cudnnCreateFilterDescriptor);
  ONNXOPT_IMPORT(cudnnCreateTensorDescriptor);
  ONNXOPT_IMPORT(cudnnDestroy);
  ONNXOPT_IMPORT(cudnnDestroyActivationDescriptor);
  ONNXOPT_IMPORT(cudnnDestroyConvolutionDescriptor);
  ONNXOPT_IMPORT(cudnnDestroyFilterDescriptor);
  ONNXOPT_IMPORT(cudnnDestroyTensorDescriptor);
  ONNXOPT_IMPORT(cudnnGetConvolutionForwardWorkspaceSize);
  ONNXOPT_IMPORT(cudnnSetActivationDescriptor);
  ONNXOPT_IMPORT(cudnnSetConvolution2dDescriptor);
  ONNXOPT_IMPORT(cudnnSetConvolutionMathType);
  ONNXOPT_IMPORT(cudnnSetFilter4dDescriptor);
  ONNXOPT_IMPORT(cudnnSetStream);
  ONNXOPT_IMPORT(cudnnSetTensor4dDescriptor);
  cudnnHandle_t handle = nullptr;
  std::mutex mutex;  // A handle has one stream at a time.
};

template <typename Struct>
std::shared_ptr<Struct> Owned(cudnnStatus_t (*create)(Struct**),
                              cudnnStatus_t (*destroy)(Struct*)) {
  Struct* descriptor = nullptr;
  if (create(&descriptor) != CUDNN_STATUS_SUCCESS) return nullptr;
  return {descriptor, destroy};
}

struct Descriptors {
  std::shared_ptr<cudnnTensorStruct> in;
  std::shared_ptr<cudnnTensorStruct> out;
  std::shared_ptr<cudnnTensorStruct> bias;
  std::shared_ptr<cudnnFilterStruct> filter;
  std::shared_ptr<cudnnConvolutionStruct> convolution;
  std::shared_ptr<cudnnActivationStruct> activation;
};

// cuDNN pads both ends of an axis alike.
bool IsEvenlyPadded(const OperandAxis& axis, int taps) {
  return axis.pad >= 0 &&
         (axis.extent + 2 * axis.pad - (taps - 1) * axis.dilation - 1) / axis.stride + 1 ==
             axis.positions.value;
}

bool Takes(const ProductParams& problem) {
  const OperandAxis* axes = problem.a.axes;
  const Index pixels = Index{axes[0].extent} * axes[1].extent;
  const Index filter = Index{problem.taps[0].value} * problem.taps[1].value * problem.run;
  return problem.batch_rank == 0 && pixels > 1 && axes[2].step == 1 &&
         axes[1].step == problem.run && axes[2].extent == problem.run &&
         axes[2].positions.value == 1 && problem.a.image_step == pixels * problem.run &&
         problem.b.axes[2].step == 1 && problem.b.axes[1].step == problem.run &&
         problem.b.image_step == filter && problem.segments[0].out.row == problem.columns &&
         IsEvenlyPadded(axes[0], problem.taps[0].value) &&
         IsEvenlyPadded(axes[1], problem.taps[1].value);
}

bool Describe(const Cudnn& cudnn, const LibraryRequest& request, Descriptors& d) {
  const ProductParams& problem = request.problem;
  const OperandAxis& y = problem.a.axes[0];
  const OperandAxis& x = problem.a.axes[1];
  const cudnnDataType_t type = request.dtype == DType::kFloat32   ? CUDNN_DATA_FLOAT
                               : request.dtype == DType::kFloat16 ? CUDNN_DATA_HALF
                                                                  : CUDNN_DATA_BFLOAT16;
  // Every call refuses a null descriptor.
  int failures = 0;
  const auto tensor = [&](int batch, int channels, int height, int width) {
    auto owned = Owned(cudnn.cudnnCreateTensorDescriptor, cudnn.cudnnDestroyTensorDescriptor);
    failures |= cudnn.cudnnSetTensor4dDescriptor(owned.get(), CUDNN_TENSOR_NHWC, type, batch,
                                                 channels, height, width);
    return owned;
  };
  const int batch = problem.rows / problem.pixels.value;
  d.in = tensor(batch, problem.run, y.extent, x.extent);
  d.out = tensor(batch, problem.columns, y.positions.value, x.positions.value);
  d.bias = tensor(1, problem.columns, 1, 1);
  d.filter = Owned(cudnn.cudnnCreateFilterDescriptor, cudnn.cudnnDestroyFilterDescriptor);
  d.convolution =
      Owned(cudnn.cudnnCreateConvolutionDescriptor, cudnn.cudnnDestroyConvolutionDescriptor);
  d.activation =
      Owned(cudnn.cudnnCreateActivationDescriptor, cudnn.cudnnDestroyActivationDescriptor);
  failures |=
      cudnn.cudnnSetFilter4dDescriptor(d.filter.get(), type, CUDNN_TENSOR_NHWC, problem.columns,
                                       problem.run, problem.taps[0].value, problem.taps[1].value);
  failures |= cudnn.cudnnSetConvolution2dDescriptor(d.convolution.get(), y.pad, x.pad, y.stride,
                                                    x.stride, y.dilation, x.dilation,
                                                    CUDNN_CROSS_CORRELATION, CUDNN_DATA_FLOAT);
  const bool exact = request.dtype == DType::kFloat32 && !request.gpu.tf32();
  failures |= cudnn.cudnnSetConvolutionMathType(d.convolution.get(),
                                                exact ? CUDNN_FMA_MATH : CUDNN_TENSOR_OP_MATH);
  failures |= cudnn.cudnnSetActivationDescriptor(d.activation.get(), CUDNN_ACTIVATION_IDENTITY,
                                                 CUDNN_PROPAGATE_NAN, 0);
  return failures == 0;
}

absl::Status Launch(Cudnn& cudnn, const Descriptors& d, cudnnConvolutionFwdAlgo_t algorithm,
                    bool finishes, const ProductParams& problem, const LaunchPlace& place) {
  const Epilogue& epilogue = problem.epilogue;
  void* out = problem.segments[0].out.data;
  const absl::Span<std::byte> workspace = place.workspace;
  const bool adds_residual = finishes && epilogue.residual.data != nullptr;
  const float beta = adds_residual ? 1 : 0;
  const std::lock_guard lock(cudnn.mutex);
  cudnnStatus_t status =
      cudnn.cudnnSetStream(cudnn.handle, static_cast<cudaStream_t>(place.stream));
  if (status == CUDNN_STATUS_SUCCESS && finishes) {
    status = cudnn.cudnnConvolutionBiasActivationForward(
        cudnn.handle, &epilogue.alpha, d.in.get(), problem.a.data, d.filter.get(), problem.b.data,
        d.convolution.get(), algorithm, workspace.data(), workspace.size(), &beta, d.out.get(),
        adds_residual ? epilogue.residual.data : out, d.bias.get(), epilogue.bias.data,
        d.activation.get(), d.out.get(), out);
  } else if (status == CUDNN_STATUS_SUCCESS) {
    status = cudnn.cudnnConvolutionForward(cudnn.handle, &epilogue.alpha, d.in.get(),
                                           problem.a.data, d.filter.get(), problem.b.data,
                                           d.convolution.get(), algorithm, workspace.data(),
                                           workspace.size(), &beta, d.out.get(), out);
  }
  if (status == CUDNN_STATUS_SUCCESS) return absl::OkStatus();
  return Internal("cuDNN failed with status ", status, "; try --no-vendor-libs");
}

}  // namespace

std::vector<LibraryMethod> CudnnMethods(const LibraryRequest& request) {
  if (!Takes(request.problem)) return {};
  Cudnn& cudnn = request.gpu.Shared<Cudnn>();
  Descriptors d;
  if (cudnn.handle == nullptr || !Describe(cudnn, request, d)) return {};

  constexpr cudnnConvolutionFwdAlgo_t kAlgorithm = CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM;
  size_t bytes = 0;
  const std::lock_guard lock(cudnn.mutex);
  if (cudnn.cudnnGetConvolutionForwardWorkspaceSize(cudnn.handle, d.in.get(), d.filter.get(),
                                                    d.convolution.get(), d.out.get(), kAlgorithm,
                                                    &bytes) != CUDNN_STATUS_SUCCESS ||
      bytes > static_cast<size_t>(request.workspace_bytes)) {
    return {};
  }
  std::vector<LibraryMethod> methods;
  const Epilogue& epilogue = request.problem.epilogue;
  for (const bool finishes : {false, true}) {
    if (finishes && !(IsSimple(epilogue) && epilogue.bias.data != nullptr)) continue;
    const auto launch = [&cudnn, d, finishes](const ProductParams& problem,
                                              const LaunchPlace& place) {
      return Launch(cudnn, d, kAlgorithm, finishes, problem, place);
    };
    methods.push_back({{finishes ? "cuDNN fused" : "cuDNN", launch}, finishes});
  }
  return methods;
}

}  // namespace onnxopt::hip

#else

namespace onnxopt::hip {
std::vector<LibraryMethod> CudnnMethods(const LibraryRequest& /*request*/) { return {}; }
}  // namespace onnxopt::hip

#endif

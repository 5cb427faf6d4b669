// The part of HIP's binary interface that is in use, which ROCm 6 and 7 share. Declaring it here
// lets one plug-in be built without ROCm and run with either.
#ifndef ONNXOPT_RUNTIME_HIP_API_ROCM_ABI_H_
#define ONNXOPT_RUNTIME_HIP_API_ROCM_ABI_H_

#include <cstddef>

enum hipError_t : int {
  hipSuccess = 0,
  hipErrorInvalidValue = 1,
  hipErrorOutOfMemory = 2,
  hipErrorNoDevice = 100,
  hipErrorInvalidImage = 200,
  hipErrorIllegalState = 401,
  hipErrorNotFound = 500,
  hipErrorNotReady = 600,
  hipErrorPeerAccessAlreadyEnabled = 704,
  hipErrorLaunchFailure = 719,
  hipErrorStreamCaptureUnsupported = 900,
  hipErrorStreamCaptureInvalidated = 901,
  hipErrorStreamCaptureIsolation = 905,
  hipErrorCapturedEvent = 907,
};
enum hipStreamCaptureStatus : int { hipStreamCaptureStatusNone, hipStreamCaptureStatusActive };
enum hiprtcResult : int { HIPRTC_SUCCESS = 0, HIPRTC_ERROR_COMPILATION = 6 };

inline constexpr unsigned hipHostMallocDefault = 0;
inline constexpr unsigned hipStreamNonBlocking = 1;
inline constexpr unsigned hipEventDefault = 0;
inline constexpr unsigned hipEventDisableTiming = 2;
inline constexpr int hipMemcpyDefault = 4;
inline constexpr int hipStreamCaptureModeThreadLocal = 1;

using hipStream_t = struct HipStream*;
using hipEvent_t = struct HipEvent*;
using hipGraph_t = struct HipGraph*;
using hipGraphExec_t = struct HipGraph*;
using hipGraphNode_t = struct HipGraphNode*;
using hipModule_t = struct HipModule*;
using hipFunction_t = struct HipFunction*;
using hiprtcProgram = struct HipProgram*;

// As hipGetDevicePropertiesR0600 fills it. Its other fields are left as gaps.
struct hipDeviceProp_t {
  char name[256];
  char gap0[40];
  size_t sharedMemPerBlock;
  char gap1[4];
  int warpSize;
  char gap2[76];
  int multiProcessorCount;
  char gap3[768];
  char gcnArchName[256];
  char gap4[56];
};
static_assert(offsetof(hipDeviceProp_t, gcnArchName) == 1160 && sizeof(hipDeviceProp_t) == 1472);
#define hipGetDeviceProperties hipGetDevicePropertiesR0600

struct hipPointerAttribute_t {
  int type;
  int device;
  void* devicePointer;
  void* hostPointer;
  int isManaged;
  unsigned allocationFlags;
};

struct hipKernelNodeParams {
  struct Sizes {
    unsigned x, y, z;
  };

  Sizes blockDim;
  void** extra;
  void* func;
  Sizes gridDim;
  void** kernelParams;
  unsigned sharedMemBytes;
};

// clang-format off
#define ONNXOPT_HIP_FUNCTIONS(X) \
  X(const char*, hipGetErrorString, hipError_t) \
  X(hipError_t, hipGetLastError, void) \
  X(hipError_t, hipRuntimeGetVersion, int*) \
  X(hipError_t, hipGetDeviceCount, int*) \
  X(hipError_t, hipSetDevice, int) \
  X(hipError_t, hipGetDevicePropertiesR0600, hipDeviceProp_t*, int) \
  X(hipError_t, hipDeviceCanAccessPeer, int*, int, int) \
  X(hipError_t, hipDeviceEnablePeerAccess, int, unsigned) \
  X(hipError_t, hipMalloc, void**, size_t) \
  X(hipError_t, hipFree, void*) \
  X(hipError_t, hipHostMalloc, void**, size_t, unsigned) \
  X(hipError_t, hipHostFree, void*) \
  X(hipError_t, hipPointerGetAttributes, hipPointerAttribute_t*, const void*) \
  X(hipError_t, hipMemcpyAsync, void*, const void*, size_t, int, hipStream_t) \
  X(hipError_t, hipStreamCreateWithFlags, hipStream_t*, unsigned) \
  X(hipError_t, hipStreamDestroy, hipStream_t) \
  X(hipError_t, hipStreamWaitEvent, hipStream_t, hipEvent_t, unsigned) \
  X(hipError_t, hipStreamSynchronize, hipStream_t) \
  X(hipError_t, hipEventCreateWithFlags, hipEvent_t*, unsigned) \
  X(hipError_t, hipEventDestroy, hipEvent_t) \
  X(hipError_t, hipEventRecord, hipEvent_t, hipStream_t) \
  X(hipError_t, hipEventSynchronize, hipEvent_t) \
  X(hipError_t, hipEventQuery, hipEvent_t) \
  X(hipError_t, hipEventElapsedTime, float*, hipEvent_t, hipEvent_t) \
  X(hipError_t, hipStreamBeginCapture, hipStream_t, int) \
  X(hipError_t, hipStreamEndCapture, hipStream_t, hipGraph_t*) \
  X(hipError_t, hipStreamGetCaptureInfo_v2, hipStream_t, hipStreamCaptureStatus*, \
    unsigned long long*, hipGraph_t*, const hipGraphNode_t**, size_t*) \
  X(hipError_t, hipGraphExecKernelNodeSetParams, hipGraphExec_t, hipGraphNode_t, \
    const hipKernelNodeParams*) \
  X(hipError_t, hipGraphExecMemcpyNodeSetParams1D, hipGraphExec_t, hipGraphNode_t, void*, \
    const void*, size_t, int) \
  X(hipError_t, hipGraphInstantiateWithFlags, hipGraphExec_t*, hipGraph_t, unsigned long long) \
  X(hipError_t, hipGraphLaunch, hipGraphExec_t, hipStream_t) \
  X(hipError_t, hipGraphDestroy, hipGraph_t) \
  X(hipError_t, hipGraphExecDestroy, hipGraphExec_t) \
  X(hipError_t, hipModuleLoadData, hipModule_t*, const void*) \
  X(hipError_t, hipModuleUnload, hipModule_t) \
  X(hipError_t, hipModuleGetFunction, hipFunction_t*, hipModule_t, const char*) \
  X(hipError_t, hipModuleLaunchKernel, hipFunction_t, unsigned, unsigned, unsigned, unsigned, \
    unsigned, unsigned, unsigned, hipStream_t, void**, void**)

#define ONNXOPT_HIPRTC_FUNCTIONS(X) \
  X(const char*, hiprtcGetErrorString, hiprtcResult) \
  X(hiprtcResult, hiprtcCreateProgram, hiprtcProgram*, const char*, const char*, int, \
    const char**, const char**) \
  X(hiprtcResult, hiprtcDestroyProgram, hiprtcProgram*) \
  X(hiprtcResult, hiprtcCompileProgram, hiprtcProgram, int, const char**) \
  X(hiprtcResult, hiprtcGetCodeSize, hiprtcProgram, size_t*) \
  X(hiprtcResult, hiprtcGetCode, hiprtcProgram, char*) \
  X(hiprtcResult, hiprtcGetProgramLogSize, hiprtcProgram, size_t*) \
  X(hiprtcResult, hiprtcGetProgramLog, hiprtcProgram, char*)
// clang-format on

#define ONNXOPT_DECLARE(Result, name, ...) extern "C" Result name(__VA_ARGS__);
ONNXOPT_HIP_FUNCTIONS(ONNXOPT_DECLARE)
ONNXOPT_HIPRTC_FUNCTIONS(ONNXOPT_DECLARE)
#undef ONNXOPT_DECLARE

#endif  // ONNXOPT_RUNTIME_HIP_API_ROCM_ABI_H_

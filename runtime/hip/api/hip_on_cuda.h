// The part of the HIP API that is in use, mapped onto CUDA. HIP's own headers for NVIDIA do not
// compile against CUDA 13.
#ifndef ONNXOPT_RUNTIME_HIP_API_HIP_ON_CUDA_H_
#define ONNXOPT_RUNTIME_HIP_API_HIP_ON_CUDA_H_

#include <cuda_runtime_api.h>
#include <nvrtc.h>

// NOLINTBEGIN(readability-identifier-naming): the names are HIP's.
#define hipError_t cudaError_t
#define hipStream_t cudaStream_t
#define hipEvent_t cudaEvent_t
#define hipGraph_t cudaGraph_t
#define hipGraphExec_t cudaGraphExec_t
#define hipSuccess cudaSuccess
#define hipErrorNotReady cudaErrorNotReady
#define hipGetErrorString cudaGetErrorString
#define hipGetLastError cudaGetLastError
#define hipGetDeviceCount cudaGetDeviceCount
#define hipSetDevice cudaSetDevice
#define hipGetDeviceProperties cudaGetDeviceProperties
#define hipDeviceCanAccessPeer cudaDeviceCanAccessPeer
#define hipDeviceEnablePeerAccess cudaDeviceEnablePeerAccess
#define hipErrorPeerAccessAlreadyEnabled cudaErrorPeerAccessAlreadyEnabled
#define hipMalloc cudaMalloc
#define hipFree cudaFree
#define hipPointerGetAttributes cudaPointerGetAttributes
#define hipMemcpyAsync cudaMemcpyAsync
#define hipMemcpyDefault cudaMemcpyDefault
#define hipStreamCreateWithFlags cudaStreamCreateWithFlags
#define hipStreamNonBlocking cudaStreamNonBlocking
#define hipStreamDestroy cudaStreamDestroy
#define hipStreamWaitEvent cudaStreamWaitEvent
#define hipStreamSynchronize cudaStreamSynchronize
#define hipEventCreateWithFlags cudaEventCreateWithFlags
#define hipEventDefault cudaEventDefault
#define hipEventDisableTiming cudaEventDisableTiming
#define hipEventDestroy cudaEventDestroy
#define hipEventRecord cudaEventRecord
#define hipEventSynchronize cudaEventSynchronize
#define hipEventQuery cudaEventQuery
#define hipEventElapsedTime cudaEventElapsedTime
#define hipStreamBeginCapture cudaStreamBeginCapture
#define hipStreamCaptureModeThreadLocal cudaStreamCaptureModeThreadLocal
#define hipStreamEndCapture cudaStreamEndCapture
#define hipGraphInstantiateWithFlags cudaGraphInstantiateWithFlags
#define hipGraphLaunch cudaGraphLaunch
#define hipGraphDestroy cudaGraphDestroy
#define hipGraphExecDestroy cudaGraphExecDestroy
#define hipGraphNode_t cudaGraphNode_t
#define hipKernelNodeParams cudaKernelNodeParams
#define hipStreamCaptureStatus cudaStreamCaptureStatus
#define hipGraphExecKernelNodeSetParams cudaGraphExecKernelNodeSetParams
#define hipGraphExecMemcpyNodeSetParams1D cudaGraphExecMemcpyNodeSetParams1D
#define hipErrorOutOfMemory cudaErrorMemoryAllocation
#define hipDeviceProp_t cudaDeviceProp
#define hipPointerAttribute_t cudaPointerAttributes
#define hipHostMalloc cudaHostAlloc
#define hipHostMallocDefault cudaHostAllocDefault
#define hipHostFree cudaFreeHost
#define hipModule_t cudaLibrary_t
#define hipFunction_t cudaKernel_t
#define hipModuleGetFunction cudaLibraryGetKernel
#define hipModuleUnload cudaLibraryUnload

#define hiprtcProgram nvrtcProgram
#define hiprtcResult nvrtcResult
#define hiprtcCreateProgram nvrtcCreateProgram
#define hiprtcDestroyProgram nvrtcDestroyProgram
#define hiprtcCompileProgram nvrtcCompileProgram
#define hiprtcGetErrorString nvrtcGetErrorString
#define hiprtcGetProgramLog nvrtcGetProgramLog
#define hiprtcGetProgramLogSize nvrtcGetProgramLogSize
#define hiprtcGetCode nvrtcGetCUBIN
#define hiprtcGetCodeSize nvrtcGetCUBINSize
#define HIPRTC_SUCCESS NVRTC_SUCCESS

inline hipError_t hipModuleLoadData(hipModule_t* module, const void* code) {
  return cudaLibraryLoadData(module, code, nullptr, nullptr, 0, nullptr, nullptr, 0);
}

inline hipError_t hipStreamGetCaptureInfo_v2(hipStream_t stream, hipStreamCaptureStatus* status,
                                             unsigned long long* id, hipGraph_t* graph,
                                             const hipGraphNode_t** last, size_t* count) {
  const cudaGraphEdgeData* edges = nullptr;
#if CUDART_VERSION >= 13000
  return cudaStreamGetCaptureInfo(stream, status, id, graph, last, &edges, count);
#else
  return cudaStreamGetCaptureInfo_v3(stream, status, id, graph, last, &edges, count);
#endif
}
// NOLINTEND(readability-identifier-naming)

#endif  // ONNXOPT_RUNTIME_HIP_API_HIP_ON_CUDA_H_

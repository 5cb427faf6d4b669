# One plug-in a vendor, each built when its toolkit is found. Device code is compiled at run time,
# so neither needs a GPU compiler.

find_path(ONNXOPT_HIP_INCLUDE_DIR hip/hiprtc.h HINTS ENV ROCM_PATH PATHS /opt/rocm /usr
  PATH_SUFFIXES include NO_CMAKE_FIND_ROOT_PATH)
find_library(ONNXOPT_HIP_LIBRARY amdhip64 HINTS ENV ROCM_PATH PATHS /opt/rocm PATH_SUFFIXES lib
  NO_CMAKE_FIND_ROOT_PATH)
find_library(ONNXOPT_HIPRTC_LIBRARY hiprtc HINTS ENV ROCM_PATH PATHS /opt/rocm PATH_SUFFIXES lib
  NO_CMAKE_FIND_ROOT_PATH)

set(cuda_places HINTS ${CUDAToolkit_ROOT} ENV CUDA_PATH PATHS /usr/local/cuda /opt/cuda
  PATH_SUFFIXES include lib64 lib NO_CMAKE_FIND_ROOT_PATH)
find_path(ONNXOPT_CUDA_INCLUDE_DIR nvrtc.h ${cuda_places})
find_path(ONNXOPT_CUDNN_INCLUDE_DIR cudnn.h ${cuda_places})
find_library(ONNXOPT_CUDART_LIBRARY cudart ${cuda_places})
find_library(ONNXOPT_NVRTC_LIBRARY nvrtc ${cuda_places})

set(vendors "")
if(ONNXOPT_HIP_INCLUDE_DIR AND ONNXOPT_HIP_LIBRARY AND ONNXOPT_HIPRTC_LIBRARY)
  list(APPEND vendors amd)
endif()
if(ONNXOPT_CUDA_INCLUDE_DIR AND ONNXOPT_CUDART_LIBRARY AND ONNXOPT_NVRTC_LIBRARY)
  # The calls that stand in for HIP's modules came with CUDA 12.8.
  file(STRINGS ${ONNXOPT_CUDA_INCLUDE_DIR}/cuda_runtime_api.h modules REGEX "cudaLibraryLoadData")
  if(modules)
    list(APPEND vendors nvidia)
  else()
    message(STATUS "The NVIDIA plug-in needs CUDA 12.8 or later: ${ONNXOPT_CUDA_INCLUDE_DIR}")
  endif()
endif()
if(NOT vendors)
  message(STATUS "GPU plug-ins: none, since neither ROCm nor CUDA was found")
  return()
endif()
message(STATUS "GPU plug-ins: ${vendors}")

# What includes no HIP header is compiled once.
onnxopt_glob(neutral_sources "^(api|amd|nvidia)/")
file(GLOB_RECURSE device_sources CONFIGURE_DEPENDS *.hip)
add_library(onnxopt_hip_neutral OBJECT ${neutral_sources})
onnxopt_target(onnxopt_hip_neutral)
onnxopt_embed(onnxopt_hip_neutral DeviceSources ${device_sources})

foreach(vendor IN LISTS vendors)
  set(plugin onnxopt_hip_${vendor})
  file(GLOB sources CONFIGURE_DEPENDS api/*.cc ${vendor}/*.cc)
  add_library(${plugin} MODULE ${sources})
  onnxopt_target(${plugin})
  target_link_libraries(${plugin} PRIVATE
    onnxopt_hip_neutral onnxopt::runtime Threads::Threads ${CMAKE_DL_LIBS})
  # Both plug-ins define the same names, and one process may load both.
  target_link_options(${plugin} PRIVATE
    LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
  set_target_properties(${plugin} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
endforeach()

# With -idirafter, a toolkit in /usr/include does not hide the compiler's own C library.
if(TARGET onnxopt_hip_amd)
  target_compile_definitions(onnxopt_hip_amd PRIVATE __HIP_PLATFORM_AMD__)
  target_compile_options(onnxopt_hip_amd PRIVATE -idirafter${ONNXOPT_HIP_INCLUDE_DIR})
  target_link_libraries(onnxopt_hip_amd PRIVATE ${ONNXOPT_HIP_LIBRARY} ${ONNXOPT_HIPRTC_LIBRARY})
endif()
if(TARGET onnxopt_hip_nvidia)
  target_compile_definitions(onnxopt_hip_nvidia PRIVATE ONNXOPT_HIP_NVIDIA)
  target_compile_options(onnxopt_hip_nvidia PRIVATE -idirafter${ONNXOPT_CUDA_INCLUDE_DIR}
    $<$<BOOL:${ONNXOPT_CUDNN_INCLUDE_DIR}>:-idirafter${ONNXOPT_CUDNN_INCLUDE_DIR}>)
  target_link_libraries(onnxopt_hip_nvidia PRIVATE
    ${ONNXOPT_CUDART_LIBRARY} ${ONNXOPT_NVRTC_LIBRARY})
endif()

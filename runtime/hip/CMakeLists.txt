# One plug-in a vendor. Device code is compiled at run time, so neither needs a GPU compiler. AMD's
# finds ROCm at run time too, and is always built; NVIDIA's is built when its toolkit is found.

# What calls no HIP function is compiled once.
onnxopt_glob(neutral_sources "^(api|amd|nvidia|emu)/")
file(GLOB_RECURSE device_sources CONFIGURE_DEPENDS *.hip)
add_library(onnxopt_hip_neutral OBJECT ${neutral_sources})
onnxopt_target(onnxopt_hip_neutral)
onnxopt_embed(onnxopt_hip_neutral DeviceSources ${device_sources})

function(add_plugin name)
  add_library(${name} MODULE ${ARGN})
  onnxopt_target(${name})
  target_link_libraries(${name} PRIVATE
    onnxopt_hip_neutral onnxopt::runtime Threads::Threads ${CMAKE_DL_LIBS})
  # The plug-ins define the same names, and one process may load them all.
  target_link_options(${name} PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
  set_target_properties(${name} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
endfunction()

add_library(onnxopt_hip_on_rocm OBJECT api/device.cc api/driver.cc api/graphs.cc amd/vendor.cc)
onnxopt_target(onnxopt_hip_on_rocm)
add_plugin(onnxopt_hip_amd api/exports.cc amd/rocm.cc)
target_link_libraries(onnxopt_hip_amd PRIVATE onnxopt_hip_on_rocm)

# The emulated GPU compiles kernels with this compiler, and relies on how GCC instruments code.
if(ONNXOPT_TESTS AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  add_library(onnxopt_emu SHARED emu/blocks.cc emu/cards.cc emu/modules.cc emu/runtime.cc emu/watch.cc)
  onnxopt_target(onnxopt_emu NO_PCH)
  onnxopt_embed(onnxopt_emu EmuBuiltins ${CMAKE_CURRENT_SOURCE_DIR}/emu/builtins.h)
  target_compile_definitions(onnxopt_emu PRIVATE ONNXOPT_EMU_COMPILER="${CMAKE_CXX_COMPILER}")
  target_compile_options(onnxopt_emu PRIVATE -fopenmp-simd)
  target_link_libraries(onnxopt_emu PRIVATE ${CMAKE_DL_LIBS})
  add_plugin(onnxopt_hip_emu emu/plugin.cc)
  target_link_libraries(onnxopt_hip_emu PRIVATE onnxopt_hip_on_rocm onnxopt_emu)
  set_target_properties(onnxopt_emu onnxopt_hip_emu PROPERTIES
    INSTALL_RPATH $ORIGIN INSTALL_RPATH_USE_LINK_PATH ON BUILD_WITH_INSTALL_RPATH ON)
endif()

set(cuda_places HINTS ${CUDAToolkit_ROOT} ENV CUDA_PATH PATHS /usr/local/cuda /opt/cuda
  PATH_SUFFIXES include lib64 lib NO_CMAKE_FIND_ROOT_PATH)
find_path(ONNXOPT_CUDA_INCLUDE_DIR nvrtc.h ${cuda_places})
find_path(ONNXOPT_CUDNN_INCLUDE_DIR cudnn.h ${cuda_places})
find_library(ONNXOPT_CUDART_LIBRARY cudart ${cuda_places})
find_library(ONNXOPT_NVRTC_LIBRARY nvrtc ${cuda_places})
set(modules "")
if(ONNXOPT_CUDA_INCLUDE_DIR AND ONNXOPT_CUDART_LIBRARY AND ONNXOPT_NVRTC_LIBRARY)
  # The calls that stand in for HIP's modules came with CUDA 12.8.
  file(STRINGS ${ONNXOPT_CUDA_INCLUDE_DIR}/cuda_runtime_api.h modules REGEX "cudaLibraryLoadData")
endif()
if(NOT modules)
  message(STATUS "No NVIDIA plug-in is built, since CUDA 12.8 or later was not found")
  return()
endif()

file(GLOB sources CONFIGURE_DEPENDS api/*.cc nvidia/*.cc)
add_plugin(onnxopt_hip_nvidia ${sources})
target_compile_definitions(onnxopt_hip_nvidia PRIVATE ONNXOPT_HIP_NVIDIA)
# With -idirafter, a toolkit in /usr/include does not hide the compiler's own C library.
target_compile_options(onnxopt_hip_nvidia PRIVATE -idirafter${ONNXOPT_CUDA_INCLUDE_DIR}
  $<$<BOOL:${ONNXOPT_CUDNN_INCLUDE_DIR}>:-idirafter${ONNXOPT_CUDNN_INCLUDE_DIR}>)
target_link_libraries(onnxopt_hip_nvidia PRIVATE ${ONNXOPT_CUDART_LIBRARY} ${ONNXOPT_NVRTC_LIBRARY})

# The plug-in execution provider. It needs ONNX Runtime's headers, and links nothing of it.
set(ONNXOPT_ORT_ROOT "" CACHE PATH "Where ONNX Runtime 1.24 or later is installed, for its headers")
find_path(ONNXOPT_ORT_INCLUDE_DIR onnxruntime_ep_c_api.h HINTS ${ONNXOPT_ORT_ROOT}/include
  PATH_SUFFIXES onnxruntime onnxruntime/core/session NO_CMAKE_FIND_ROOT_PATH)
set(recent "")
if(ONNXOPT_ORT_INCLUDE_DIR)
  file(STRINGS ${ONNXOPT_ORT_INCLUDE_DIR}/onnxruntime_ep_c_api.h recent REGEX "CreateHardwareDevice")
endif()
if(NOT recent)
  message(STATUS "No provider is built, since the headers of ONNX Runtime 1.24 or later were not found")
  return()
endif()

onnxopt_glob(sources)
add_library(onnxopt_ort_provider MODULE ${sources})
onnxopt_target(onnxopt_ort_provider)
target_include_directories(onnxopt_ort_provider SYSTEM PRIVATE ${ONNXOPT_ORT_INCLUDE_DIR})
target_link_libraries(onnxopt_ort_provider PRIVATE onnxopt::driver onnxopt::runtime)
set_source_files_properties(factory.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
  COMPILE_DEFINITIONS ONNXOPT_VERSION="${PROJECT_VERSION}")
# ONNX Runtime closes the library when it is unregistered, even under a live session.
target_link_options(onnxopt_ort_provider PRIVATE LINKER:-z,nodelete
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)

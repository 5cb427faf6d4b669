find_package(dnnl CONFIG REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(re2 CONFIG REQUIRED)
find_package(utf8proc CONFIG REQUIRED)

onnxopt_glob(sources "^(cpu|hip)/")
onnxopt_library(runtime ${sources})
target_link_libraries(onnxopt_runtime PUBLIC onnxopt::passes PRIVATE ${CMAKE_DL_LIBS})

file(GLOB_RECURSE cpu_sources CONFIGURE_DEPENDS cpu/*.cc)
add_library(onnxopt_cpu OBJECT ${cpu_sources})
onnxopt_target(onnxopt_cpu PCH pch.h)
target_link_libraries(onnxopt_cpu PRIVATE DNNL::dnnl OpenMP::OpenMP_CXX re2::re2 utf8proc::utf8proc)
target_link_libraries(onnxopt_runtime PRIVATE $<BUILD_INTERFACE:onnxopt_cpu>)
onnxopt_reveal(onnxopt_runtime DNNL::dnnl)

if(ONNXOPT_GPU)
  add_subdirectory(hip)
endif()

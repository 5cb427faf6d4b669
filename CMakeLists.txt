cmake_minimum_required(VERSION 3.25)
project(onnx-opt VERSION 0.1.0 LANGUAGES CXX)

option(ONNXOPT_RUNTIME "Build the runtime, which needs oneDNN" ON)
option(ONNXOPT_GPU "Build a GPU plug-in for each toolkit that is found" ON)
option(ONNXOPT_TESTS "Build the tests, which need GoogleTest" OFF)
option(ONNXOPT_WERROR "Treat warnings as errors" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

include(cmake/targets.cmake)
include(cmake/embed.cmake)

find_package(Threads REQUIRED)
find_package(absl CONFIG REQUIRED)
find_package(Protobuf CONFIG REQUIRED)
find_package(ONNX CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
find_package(CLI11 CONFIG REQUIRED)

add_subdirectory(ir)
add_subdirectory(passes)
if(ONNXOPT_RUNTIME)
  add_subdirectory(runtime)
endif()
add_subdirectory(tools)

if(ONNXOPT_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()

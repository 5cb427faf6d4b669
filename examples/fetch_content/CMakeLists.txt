cmake_minimum_required(VERSION 3.25)
project(fetch-content LANGUAGES CXX)

set(ONNXOPT_REPOSITORY "" CACHE STRING "The git URL of onnx-opt")
set(ONNXOPT_REVISION main CACHE STRING "Its branch, tag or commit")

# The passes alone need no oneDNN and no GPU library.
set(ONNXOPT_RUNTIME OFF CACHE BOOL "")
include(FetchContent)
FetchContent_Declare(onnxopt GIT_REPOSITORY ${ONNXOPT_REPOSITORY} GIT_TAG ${ONNXOPT_REVISION})
FetchContent_MakeAvailable(onnxopt)

add_executable(fetch-content main.cc)
target_link_libraries(fetch-content PRIVATE onnxopt::passes)

enable_testing()
add_test(NAME own-pass COMMAND fetch-content)
set_tests_properties(own-pass PROPERTIES PASS_REGULAR_EXPRESSION "^count-copies.copies = 2\n$")

cmake_minimum_required(VERSION 3.25)
project(in-memory LANGUAGES CXX)

find_package(onnxopt REQUIRED)

add_executable(in-memory main.cc)
target_link_libraries(in-memory PRIVATE onnxopt::passes)

enable_testing()
onnxopt_add_golden_tests(plan PATHS plan.test PROGRAMS in-memory)

cmake_minimum_required(VERSION 3.25)
project(own-tool LANGUAGES CXX)

find_package(onnxopt REQUIRED)

add_executable(my-opt main.cc)
target_link_libraries(my-opt PRIVATE onnxopt::driver)

enable_testing()
onnxopt_add_golden_tests(passes PATHS tests PROGRAMS my-opt)

cmake_minimum_required(VERSION 3.25)
project(own-kernel LANGUAGES CXX)

find_package(onnxopt REQUIRED)

add_executable(own-kernel main.cc)
target_link_libraries(own-kernel PRIVATE onnxopt::runtime)

enable_testing()
add_test(NAME run COMMAND own-kernel)
set_tests_properties(run PROPERTIES PASS_REGULAR_EXPRESSION "^3 0 1 \n$")

cmake_minimum_required(VERSION 3.25)
project(own-operator LANGUAGES CXX)

find_package(onnxopt REQUIRED)

add_executable(own-operator main.cc swiglu.cc)
target_link_libraries(own-operator PRIVATE onnxopt::runtime)

enable_testing()
add_test(NAME run COMMAND own-operator)

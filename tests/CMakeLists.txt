find_package(GTest CONFIG REQUIRED)

file(GLOB support_sources CONFIGURE_DEPENDS support/*.cc)
add_library(test_support STATIC ${support_sources})
onnxopt_target(test_support PCH test_pch.h)
target_link_libraries(test_support PUBLIC onnxopt::passes GTest::gmock GTest::gtest)
# The code under test is what needs optimising, and it is not here.
target_compile_options(test_support PUBLIC -O0)

foreach(part ir passes runtime)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${part}/*.cc)
  if(sources AND TARGET onnxopt_${part})
    add_executable(${part}_tests ${sources})
    onnxopt_target(${part}_tests PCH_FROM test_support)
    target_link_libraries(${part}_tests PRIVATE
      test_support onnxopt::${part} nlohmann_json::nlohmann_json GTest::gmock_main)
    add_test(NAME ${part} COMMAND ${part}_tests WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  endif()
endforeach()

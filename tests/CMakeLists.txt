find_package(GTest CONFIG REQUIRED)

file(GLOB support_sources CONFIGURE_DEPENDS support/*.cc)
add_library(test_support STATIC ${support_sources})
onnxopt_target(test_support PCH test_pch.h)
target_link_libraries(test_support PUBLIC onnxopt::passes GTest::gmock GTest::gtest)
# The code under test is what needs optimising, and it is not here.
target_compile_options(test_support PUBLIC -O0)

set(needs_gpu GpuKernelsTest.*:*/gpu_*)
set(needs_emulator Emu*:*/emu_*)
set(needs_toolkit *GpuCompileTest*)
set(sessions *SessionTest.*:CachingAllocatorTest.*)
set(plans PlanProperty.*:PlanMutation.*)

function(add_part name program filter)
  add_test(NAME ${name} COMMAND ${program} --gtest_filter=${filter} --gtest_brief=1
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
endfunction()

foreach(part ir passes driver runtime)
  if(TARGET onnxopt_${part})
    file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${part}/*.cc)
    add_executable(${part}_tests ${sources})
    onnxopt_target(${part}_tests PCH_FROM test_support)
    target_link_libraries(${part}_tests PRIVATE
      test_support onnxopt::${part} nlohmann_json::nlohmann_json GTest::gmock_main)
    add_part(${part} ${part}_tests
      -${needs_gpu}:${needs_emulator}:${needs_toolkit}:${sessions}:${plans})
  endif()
endforeach()

if(TARGET runtime_tests)
  find_package(miniz CONFIG REQUIRED)
  target_link_libraries(runtime_tests PRIVATE onnx-run-code onnxopt::driver miniz::miniz)
  add_part(sessions runtime_tests ${sessions}-${needs_gpu}:${needs_emulator})
  # The longest under sanitizers, so it starts first and the others run beside it.
  add_part(plans runtime_tests ${plans})
  set_tests_properties(plans PROPERTIES COST 60)
  add_part(gpu runtime_tests ${needs_gpu})
  set(may_skip gpu)
  foreach(architecture gfx90a gfx942 gfx1100 gfx1201 sm_90)
    add_part(gpu_compile_${architecture} runtime_tests ${needs_toolkit}/${architecture})
    set_tests_properties(gpu_compile_${architecture} PROPERTIES COST 50)
    list(APPEND may_skip gpu_compile_${architecture})
  endforeach()
  set_tests_properties(${may_skip} PROPERTIES
    SKIP_REGULAR_EXPRESSION "PASSED  \\] 0 tests\\.\n[^F]*$")
  if(TARGET onnxopt_hip_emu)
    add_part(emu_sessions runtime_tests ${needs_emulator})
  endif()
endif()

onnxopt_add_golden_tests(golden PATHS golden)
if(TARGET onnx-run)
  onnxopt_add_golden_tests(extensions PATHS extensions EXTENSIONS sample_extension)
endif()

# These compare with onnx.checker and ONNX Runtime.
find_package(Python COMPONENTS Interpreter)
if(Python_FOUND)
  file(GLOB scripts CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/python
    python/*_test.py python/api/*_test.py)
  if(NOT ONNXOPT_PYTHON)
    list(FILTER scripts EXCLUDE REGEX ^api/)
  endif()
  if(NOT TARGET onnxopt_hip_emu)
    list(FILTER scripts EXCLUDE REGEX "(^|/)emu_")
  endif()
  foreach(script IN LISTS scripts)
    string(REGEX REPLACE "_test.py$" "" name ${script})
    string(REPLACE / _ name ${name})
    add_test(NAME ${name} COMMAND ${Python_EXECUTABLE} -B -m unittest ${script}
      WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/python)
    set_tests_properties(${name} PROPERTIES LABELS python)
  endforeach()
  execute_process(COMMAND ${Python_EXECUTABLE} -c
    "import importlib.util as u; print(u.find_spec('onnx').submodule_search_locations[0])"
    OUTPUT_VARIABLE onnx_package OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()

# Tests run side by side, where a spinning thread would starve the one that it waits for.
set(environment ONNXOPT_PROGRAMS=${CMAKE_RUNTIME_OUTPUT_DIRECTORY} OMP_WAIT_POLICY=passive
  ONNXOPT_CHECK_PASSES=1 PYTHONPATH=${PROJECT_BINARY_DIR}/python
  ONNXOPT_TEST_CACHE=${CMAKE_CURRENT_BINARY_DIR}/kernels)
if(EXISTS ${onnx_package}/backend/test/data/node)
  list(APPEND environment ONNXOPT_OPERATOR_CASES=${onnx_package}/backend/test/data/node)
endif()
get_directory_property(tests TESTS)
set_tests_properties(${tests} PROPERTIES ENVIRONMENT "${environment}")

# These need only NumPy, so they can run in a Python that has the sanitizer's runtime loaded first.
# Python frees little at its exit, so leaks are api_memory's to find.
if(ONNXOPT_PYTHON AND ONNXOPT_SANITIZE MATCHES address)
  set(preload "")
  foreach(library libasan.so libstdc++.so)
    execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=${library}
      OUTPUT_VARIABLE path OUTPUT_STRIP_TRAILING_WHITESPACE)
    string(APPEND preload "${path} ")
  endforeach()
  set_tests_properties(api_random_edits api_graph api_extensions PROPERTIES LABELS sanitized
    ENVIRONMENT "${environment};LD_PRELOAD=${preload};ASAN_OPTIONS=detect_leaks=0;PYTHONMALLOC=malloc")
endif()

add_executable(print-shapes programs/print_shapes.cc)
onnxopt_target(print-shapes PCH_FROM test_support)
target_link_libraries(print-shapes PRIVATE test_support)

add_library(sample_extension MODULE programs/sample_extension.cc)
onnxopt_target(sample_extension)
target_link_libraries(sample_extension PRIVATE onnxopt::passes)

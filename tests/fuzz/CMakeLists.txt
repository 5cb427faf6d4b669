set(sources targets.cc
  ${PROJECT_SOURCE_DIR}/tools/pack_buffers/buffer_table.cc
  ${PROJECT_SOURCE_DIR}/tools/pack_buffers/csv.cc)

if(ONNXOPT_SANITIZE MATCHES fuzzer)
  add_executable(fuzzer fuzzer.cc ${sources})
  onnxopt_target(fuzzer)
  target_link_libraries(fuzzer PRIVATE onnxopt::passes onnxopt_iconv)
  target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
  return()
endif()

find_package(GTest CONFIG REQUIRED)
# With fuzzer.cc, so that every build compiles and lints it.
add_executable(fuzz_corpus_tests corpus_test.cc fuzzer.cc ${sources})
onnxopt_target(fuzz_corpus_tests PCH_FROM test_support)
target_link_libraries(fuzz_corpus_tests PRIVATE test_support onnxopt_iconv GTest::gmock_main)
add_test(NAME fuzz_corpus COMMAND fuzz_corpus_tests WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})

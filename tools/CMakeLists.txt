# The command-line front end, which users can build their own onnx-opt on.
file(GLOB sources CONFIGURE_DEPENDS driver/*.cc)
onnxopt_library(driver ${sources})
target_link_libraries(onnxopt_driver PUBLIC onnxopt::passes PRIVATE CLI11::CLI11)
set_source_files_properties(driver/flags.cc PROPERTIES
  COMPILE_OPTIONS -O0 COMPILE_DEFINITIONS ONNXOPT_VERSION="${PROJECT_VERSION}"
  SKIP_PRECOMPILE_HEADERS ON)

# A program from the sources in `folder`. All but main.cc are `name`-code, which Python links too.
function(onnxopt_program name folder)
  add_executable(${name} ${folder}/main.cc)
  add_executable(onnxopt::${name} ALIAS ${name})
  onnxopt_target(${name})
  target_link_libraries(${name} PRIVATE ${ARGN})
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cc)
  list(FILTER sources EXCLUDE REGEX "/main\\.cc$")
  if(sources)
    add_library(${name}-code OBJECT ${sources})
    onnxopt_target(${name}-code)
    target_link_libraries(${name}-code PRIVATE ${ARGN})
    target_link_libraries(${name} PRIVATE ${name}-code)
  endif()
endfunction()

onnxopt_program(pack-buffers pack_buffers onnxopt::driver onnxopt_iconv)
onnxopt_program(onnx-golden golden onnxopt::driver)
onnxopt_program(onnx-opt onnx_opt onnxopt::driver)
if(ONNXOPT_RUNTIME)
  target_link_libraries(onnx-opt PRIVATE onnxopt::runtime)
  target_compile_definitions(onnx-opt PRIVATE ONNXOPT_HAS_RUNTIME)
  if(PROJECT_IS_TOP_LEVEL)
    add_subdirectory(ort_provider)
  endif()
  # Inside another project, a missing miniz only leaves onnx-run out.
  if(PROJECT_IS_TOP_LEVEL)
    find_package(miniz CONFIG REQUIRED)
  else()
    find_package(miniz CONFIG QUIET)
  endif()
  if(miniz_FOUND)
    onnxopt_program(onnx-run onnx_run onnxopt::driver onnxopt::runtime miniz::miniz
      nlohmann_json::nlohmann_json)
    onnxopt_embed(onnx-run-code KernelSampleFiles
      ${CMAKE_CURRENT_SOURCE_DIR}/onnx_run/kernel_samples.txt)
  endif()
endif()

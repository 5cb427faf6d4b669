# onnxopt_add_golden_tests(name PATHS file-or-folder... [PROGRAMS target...]
#                          [EXTENSIONS target...])
#
# Adds the test `name`, which runs the golden tests in PATHS, and the target `name`-update, which
# rewrites what they expect. Their commands find onnx-opt and the executables in PROGRAMS, and
# onnx-opt and onnx-run load the libraries in EXTENSIONS.
function(onnxopt_add_golden_tests name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "PATHS;PROGRAMS;EXTENSIONS")
  set(command $<TARGET_FILE:onnxopt::onnx-golden>)
  foreach(program IN LISTS arg_PROGRAMS)
    list(APPEND command --path=$<TARGET_FILE_DIR:${program}>)
  endforeach()
  foreach(library IN LISTS arg_EXTENSIONS)
    list(APPEND command --extension=$<TARGET_FILE:${library}>)
  endforeach()
  add_test(NAME ${name} COMMAND ${command} ${arg_PATHS}
    WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
  add_custom_target(${name}-update COMMAND ${command} --update ${arg_PATHS}
    WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR} VERBATIM)
  add_dependencies(${name}-update onnxopt::onnx-golden onnxopt::onnx-opt ${arg_PROGRAMS}
    ${arg_EXTENSIONS})
endfunction()

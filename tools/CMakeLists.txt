# A program from the sources in `folder`.
function(onnxopt_program name folder)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cc)
  if(sources)
    add_executable(${name} ${sources})
    onnxopt_target(${name})
    target_link_libraries(${name} PRIVATE ${ARGN})
  endif()
endfunction()

onnxopt_program(pack-buffers pack_buffers onnxopt::passes CLI11::CLI11)

# The programs that the benchmarks run, one a source file.
file(GLOB sources CONFIGURE_DEPENDS *.cc)
foreach(source IN LISTS sources)
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  onnxopt_target(${name})
  target_link_libraries(${name} PRIVATE onnxopt::runtime)
endforeach()

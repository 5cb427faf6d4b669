# onnxopt_embed(target function_name files...)
#
# Builds text files into `target`. Declare the function as
#   absl::Span<const EmbeddedFile> function_name();
# in namespace onnxopt, with EmbeddedFile from ir/support/embedded.h. Files are known by their base
# names.

if(CMAKE_SCRIPT_MODE_FILE)
  set(code "#include \"ir/support/embedded.h\"\nnamespace onnxopt {\n")
  string(APPEND code "absl::Span<const EmbeddedFile> ${FUNCTION}() {\n")
  string(APPEND code "  static const std::vector<EmbeddedFile> kFiles = {\n")
  foreach(path IN LISTS FILES)
    get_filename_component(name ${path} NAME)
    file(READ ${path} text)
    string(APPEND code "{\"${name}\", R\"embedded(${text})embedded\"},\n")
  endforeach()
  string(APPEND code "  };\n  return kFiles;\n}\n}\n")
  file(WRITE ${OUTPUT} "${code}")
  return()
endif()

function(onnxopt_embed target function_name)
  set(output ${CMAKE_CURRENT_BINARY_DIR}/embedded_${function_name}.cc)
  add_custom_command(OUTPUT ${output}
    COMMAND ${CMAKE_COMMAND} -DFUNCTION=${function_name} -DOUTPUT=${output} "-DFILES=${ARGN}"
      -P ${CMAKE_CURRENT_FUNCTION_LIST_FILE}
    DEPENDS ${ARGN} ${CMAKE_CURRENT_FUNCTION_LIST_FILE}
    VERBATIM)
  target_sources(${target} PRIVATE ${output})
endfunction()

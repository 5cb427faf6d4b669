onnxopt_glob(sources)
onnxopt_library(passes ${sources})
target_link_libraries(onnxopt_passes PUBLIC onnxopt::ir PRIVATE nlohmann_json::nlohmann_json
  ${CMAKE_DL_LIBS})

file(GLOB targets CONFIGURE_DEPENDS targets/*.json)
onnxopt_embed(onnxopt_passes BuiltinTargetFiles ${targets})
file(GLOB page CONFIGURE_DEPENDS report/*.html report/*.css report/*.js)
onnxopt_embed(onnxopt_passes ReportPageFiles ${page})

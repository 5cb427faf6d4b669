onnxopt_glob(sources "^onnx/")
onnxopt_library(ir ${sources})
target_link_libraries(onnxopt_ir PUBLIC absl::inlined_vector absl::span absl::status absl::statusor)

# The only code that sees ONNX's and protobuf's headers.
file(GLOB_RECURSE onnx_sources CONFIGURE_DEPENDS onnx/*.cc)
if(onnx_sources)
  add_library(onnxopt_onnx OBJECT ${onnx_sources})
  onnxopt_target(onnxopt_onnx PCH onnx_pch.h)
  target_link_libraries(onnxopt_onnx PRIVATE ONNX::onnx ONNX::onnx_proto protobuf::libprotobuf)
  target_link_libraries(onnxopt_ir PRIVATE $<BUILD_INTERFACE:onnxopt_onnx>)
endif()

onnxopt_glob(sources "^onnx/(schemas|text_formats)")
onnxopt_library(ir ${sources})
target_link_libraries(onnxopt_ir PUBLIC absl::inlined_vector absl::span absl::status absl::statusor)

# The only code that sees ONNX's and protobuf's headers.
add_library(onnxopt_onnx OBJECT onnx/schemas.cc onnx/text_formats.cc)
onnxopt_target(onnxopt_onnx PCH onnx_pch.h)
target_link_libraries(onnxopt_onnx PRIVATE ONNX::onnx ONNX::onnx_proto protobuf::libprotobuf)
target_link_libraries(onnxopt_ir PRIVATE $<BUILD_INTERFACE:onnxopt_onnx>)
onnxopt_reveal(onnxopt_ir ONNX::onnx)
if(ONNXOPT_SANITIZE MATCHES thread)
  # Under it, protobuf's headers give each message a member that the libraries' messages lack.
  target_compile_options(onnxopt_onnx PRIVATE -fno-sanitize=thread)
endif()

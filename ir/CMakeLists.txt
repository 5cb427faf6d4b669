onnxopt_glob(sources "^onnx/(graph_defaults|schemas|text_)")
onnxopt_library(ir ${sources})
target_link_libraries(onnxopt_ir
  PUBLIC absl::function_ref absl::inlined_vector absl::span absl::status absl::statusor absl::strings
  PRIVATE $<BUILD_INTERFACE:utf8proc::utf8proc>)
onnxopt_reveal(onnxopt_ir utf8proc::utf8proc)

# The only code that sees ONNX's and protobuf's headers.
add_library(onnxopt_onnx OBJECT onnx/graph_defaults.cc onnx/schemas.cc
  onnx/text_difference.cc onnx/text_formats.cc onnx/text_printer.cc)
onnxopt_target(onnxopt_onnx PCH onnx_pch.h)
target_link_libraries(onnxopt_onnx PRIVATE ONNX::onnx ONNX::onnx_proto protobuf::libprotobuf)
target_link_libraries(onnxopt_ir PRIVATE $<BUILD_INTERFACE:onnxopt_onnx>)
onnxopt_reveal(onnxopt_ir ONNX::onnx)
if(ONNXOPT_SANITIZE MATCHES thread)
  # Under it, protobuf's headers give each message a member that the libraries' messages lack.
  target_compile_options(onnxopt_onnx PRIVATE -fno-sanitize=thread)
endif()

// UTF-8, for the kernels on text.
#ifndef ONNXOPT_RUNTIME_CPU_UNICODE_H_
#define ONNXOPT_RUNTIME_CPU_UNICODE_H_

#include <string>
#include <string_view>

namespace onnxopt::cpu {

// One character a code point. A byte that is not UTF-8 becomes a lone surrogate of its own.
std::wstring DecodeUtf8(std::string_view text);

// By Unicode's one-to-one mappings, whatever the process's locale; ASCII alone on a system that has
// no C.UTF-8.
std::string ChangeCase(std::string_view text, bool upper);

}  // namespace onnxopt::cpu

#endif  // ONNXOPT_RUNTIME_CPU_UNICODE_H_

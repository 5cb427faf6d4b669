// ONNX's TensorProto and SparseTensorProto, and the external files that they name.
#ifndef ONNXOPT_IR_ONNX_TENSOR_PROTO_H_
#define ONNXOPT_IR_ONNX_TENSOR_PROTO_H_

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "ir/onnx/wire.h"
#include "ir/support/files.h"
#include "onnxopt/tensor.h"

namespace onnxopt {

// Smaller tensors stay inside a file: ONNX's inference must be able to read a shape among them.
inline constexpr int64_t kSmallTensorBytes = 1024;

// Everything that the tensors of one file come from.
struct TensorSource {
  struct External {
    std::string path;
    std::shared_ptr<const MappedFile> file;  // Null when it is absent.
  };

  std::shared_ptr<const MappedFile> file;
  std::string path;                           // Empty for a model in memory.
  std::map<std::string, External> externals;  // By location.
  int64_t copy_budget = 0;  // Bytes of files that may still be read in place of being mapped.
};

struct TensorOrigin {
  std::shared_ptr<const TensorSource> source;
  std::optional<std::string_view> name;
  std::string other_fields;
  // The fields that hold the elements, or that say where they are, as the file has them.
  absl::InlinedVector<std::string_view, 1> data_fields;
  const TensorSource::External* external = nullptr;
  std::string_view bytes;  // The elements, unless they are strings or absent.
  Tensor as_read;          // Without this origin.

  // The origin of `tensor` if that still has the elements that the file gave it.
  static const TensorOrigin* OfUnchanged(const Tensor& tensor);
};

std::string_view NameOfTensor(std::string_view message);
absl::StatusOr<Tensor> DecodeTensor(std::string_view message,
                                    const std::shared_ptr<TensorSource>& source);
absl::StatusOr<SparseTensor> DecodeSparseTensor(std::string_view message,
                                                const std::shared_ptr<TensorSource>& source);

// The elements of a host tensor as raw_data holds them, and the file that they may be mapped from.
std::string_view RawBytes(const Tensor& tensor);
const MappedFile* FileOf(const Tensor& tensor);

// Where a tensor's elements go.
struct TensorPlace {
  enum class Kind : uint8_t { kInside, kAsRead, kExternal };

  Kind kind = Kind::kInside;
  std::string_view location = {};
  int64_t offset = 0;
};
using TensorPlacer = std::function<TensorPlace(const Tensor&)>;

// Both write a message's content. Without `name` a tensor keeps the one that it had; without
// `placer` all that have elements go inside.
absl::Status EncodeTensor(const Tensor& tensor, std::optional<std::string_view> name,
                          const TensorPlacer& placer, WireWriter& out);
absl::Status EncodeSparseTensor(const SparseTensor& tensor, std::optional<std::string_view> name,
                                const TensorPlacer& placer, WireWriter& out);

}  // namespace onnxopt

#endif  // ONNXOPT_IR_ONNX_TENSOR_PROTO_H_

// The files that pack-buffers reads and writes.
#ifndef ONNXOPT_TOOLS_PACK_BUFFERS_BUFFER_TABLE_H_
#define ONNXOPT_TOOLS_PACK_BUFFERS_BUFFER_TABLE_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "onnxopt/packer.h"

namespace onnxopt {

struct BufferTable {
  static absl::StatusOr<BufferTable> Parse(std::string bytes);
  // The rows in their order, with a column for the offsets.
  std::string Format(const Packing& packing) const;

  PackProblem problem;
  std::vector<std::string> ids;
  std::vector<std::string> warnings;
};

}  // namespace onnxopt

#endif  // ONNXOPT_TOOLS_PACK_BUFFERS_BUFFER_TABLE_H_

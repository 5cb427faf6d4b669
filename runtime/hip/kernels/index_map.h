// Where a generated kernel reads and writes. The code that is generated names the entries of a map
// by their numbers, and each launch fills them in for its sizes and addresses.
#ifndef ONNXOPT_RUNTIME_HIP_KERNELS_INDEX_MAP_H_
#define ONNXOPT_RUNTIME_HIP_KERNELS_INDEX_MAP_H_

#include <cstring>
#include <optional>
#include <string>
#include <vector>

#include "runtime/hip/kernels/body.h"
#include "runtime/hip/kernels/index_map.hip"
#include "runtime/hip/kernels/nest.h"

namespace onnxopt::hip {

// The parameters of one launch.
struct MappedLaunch {
  static constexpr int kMostBytes = 4096;

  template <typename Own>
  absl::Status Start(const DeviceFunction& function, const Grid& grid, const Own& own,
                     void* stream) {
    std::memcpy(bytes + size, &own, sizeof(own));
    return function.Launch(grid, bytes, stream);
  }

  int length = 1;           // Of a vector.
  int64_t positions = 0;    // In elements.
  int64_t result_step = 0;  // Between neighbouring positions, in the first output.
  int size = 0;
  alignas(Index) std::byte bytes[kMostBytes];
};

class IndexMap {
 public:
  // A way from the kernel's position to coordinates in input `input` of the writer of `result`.
  // Path 0 has the coordinates of the kernel's results.
  struct Path {
    enum class Kind : uint8_t {
      kMoved,
      kReshaped,
      kAlong,    // A vector along ParameterAxis.
      kGrouped,  // Likewise, with one element for each group of channels.
    };
    Kind kind = Kind::kMoved;
    int parent = 0;
    const Value* result = nullptr;
    int input = 0;
    int frame = 0;
  };

  // Of `value`, to which `path` leads.
  struct Entry {
    enum class Kind : uint8_t { kInput, kOutput, kCoordinate, kPosition };
    Kind kind = Kind::kInput;
    int path = 0;  // For a position, the one whose frame it is in.
    const Value* value = nullptr;
    int index = 0;  // A slot, or an axis.
  };

  // The bits of a constant, or where the operand of `path` begins or ends along `coordinate`.
  struct Number {
    int64_t bits = 0;
    int coordinate = -1;  // An entry.
    int path = 0;
    bool is_end = false;
  };

  // What a kernel by vectors was compiled for. See index_map.hip.
  struct Form {
    int length = 1;
    std::vector<int> ranks;
    std::vector<int> spacings;
    int64_t result_step = 0;  // As in MappedLaunch.
  };

  explicit IndexMap(const Node& node);

  // These return the new one's number. A path with a frame of its own also adds its position.
  int Add(Path path);
  int Add(const Entry& entry);
  int Add(const Number& number);
  int FrameOf(int path) const { return paths_[path].frame; }
  int entries() const { return static_cast<int>(entries_.size()); }

  // The type of the kernel's parameters, which end in the struct `own`.
  absl::StatusOr<std::string> Type(std::string_view own, int own_bytes) const;

  Form OpenForm(int length) const;
  // The form where every dynamic axis has a round size, with the longest vectors up to `length`
  // that also divide a row. `facts` are the body's, for a fused call.
  Form Foresee(const Shapes& facts, const Axes& order, int64_t row_length, int length) const;

  // Calls `start` once, or for each point of the outer axes where there are too many. Positions
  // count through the results' axes in `order`: by vectors if the sizes suit `form`.
  absl::Status Launch(KernelContext& context, const Axes& order, const Form* form,
                      absl::FunctionRef<absl::Status(MappedLaunch&)> start) const;

 private:
  class Binding;

  const Node* node_;
  std::optional<BodySizer> sizer_;  // For a fused call.
  std::vector<Path> paths_ = {{}};
  std::vector<Entry> entries_;
  std::vector<Number> numbers_;
  std::vector<int> positions_ = {-1};  // By frame: the entry that gives its position.
};

}  // namespace onnxopt::hip

#endif  // ONNXOPT_RUNTIME_HIP_KERNELS_INDEX_MAP_H_

// What lowering decides, as it stands on a model's nodes and values.
#ifndef ONNXOPT_PLAN_H_
#define ONNXOPT_PLAN_H_

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "onnxopt/type.h"

namespace onnxopt {

class Node;
class Value;

// The domain of the nodes that lowering adds, and their operators.
inline constexpr char kPlanDomain[] = "onnxopt";
inline constexpr char kUploadOp[] = "MemcpyFromHost";
inline constexpr char kDownloadOp[] = "MemcpyToHost";
inline constexpr char kPeerCopyOp[] = "MemcpyPeer";
inline constexpr char kHostWaitOp[] = "HostWait";
inline constexpr char kRelayoutOp[] = "Relayout";

// How far a model has been lowered. Each stage includes those before it.
enum class Stage : uint8_t {
  kPlain,
  kAssigned,   // Every node has a target, every slot an access and every value a side.
  kCopied,     // No slot reads across the boundary.
  kScheduled,  // Every node has a stream and its waits.
  kPlanned,    // Aliases are declared, and values have offsets for the recorded sizes.
};

enum class Side : uint8_t { kHost, kGpu };

// What a node needs of one input.
enum class Access : uint8_t {
  kHost,   // Its bytes, in host memory.
  kGpu,    // Its bytes, in GPU memory.
  kShape,  // Only its shape. An omitted slot is recorded so too.
};

// The order of a value's elements in memory. Its ONNX shape stays logical.
enum class Layout : uint8_t { kRowMajor, kChannelsLast };

inline constexpr int kHostStream = -1;
inline constexpr int kMaxGpus = 16;

struct NodePlan {
  std::string target;  // Empty while the node is unassigned.
  Side side = Side::kHost;
  std::string reason;
  absl::InlinedVector<Access, 8> reads;  // One an input slot, on a graph's return node too.
  std::optional<int> stream;             // kHostStream, or a GPU stream from zero.
  std::vector<Node*> waits;              // Earlier nodes of the same graph.
  // Which GPU, from zero. A stream serves one GPU, and a copy between two runs on its source.
  int gpu = 0;
  // For each slot of an If, Loop, Scan or return node: the GPU on which it reads. Empty means
  // `gpu`.
  std::vector<int> read_gpus = {};

  int GpuOf(int slot) const { return slot < std::ssize(read_gpus) ? read_gpus[slot] : gpu; }
};

struct ValuePlan {
  Side side = Side::kHost;  // Means nothing for a weight, which is wherever it is read.
  Layout layout = Layout::kRowMajor;
  // The input of the writer whose bytes this value takes over: as a view, or in place.
  Value* alias_of = nullptr;
  // Both hold only for ModelPlan::input_shapes.
  std::optional<int64_t> offset;
  std::optional<int64_t> bytes;
  int gpu = 0;  // Which one, if its side is the GPU.
};

// Concrete sizes of graph inputs, by name. A negative size leaves that axis dynamic.
using InputShapes = std::map<std::string, Dims, std::less<>>;

// An output that is an input of the next run.
struct StatePair {
  enum class Kind : uint8_t {
    kReplaced,   // By each run.
    kKept,       // Likewise, but an empty result means that it stays as it is.
    kGrown,      // Along `axis`.
    kScattered,  // It keeps its size, and the model's other inputs say where along `axis` to write.
  };

  std::string input;
  std::string output;
  Kind kind = Kind::kReplaced;
  int axis = 0;
  bool stored = false;  // A session holds it with `axis` first, so that it changes in place.

  friend bool operator==(const StatePair&, const StatePair&) = default;
};

struct ModelPlan {
  Stage stage = Stage::kPlain;
  std::string options;                   // Options::ToString() of the run that lowered the model.
  std::string vendor;                    // Of the GPU targets; empty when there is none.
  std::vector<std::string> targets;      // In priority order, without "cpu".
  InputShapes input_shapes;              // The sizes that the offsets serve.
  std::vector<int64_t> workspace_bytes;  // What libraries may use, for each GPU stream.
  bool reuse = true;                     // False when no two values may share bytes.
  std::optional<double> estimated_us;    // The cost that placement minimises, as it found it.
  InputShapes limits;                    // That the inputs' axes never exceed.
  std::vector<StatePair> state;
  int gpus = 1;  // How many it needs.
};

}  // namespace onnxopt

#endif  // ONNXOPT_PLAN_H_

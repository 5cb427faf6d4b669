// The operators that keep a cache in place. docs/formats.md defines them.
//
// Such a cache is *stored* with its growing axis first. It is then a dense tensor at every length,
// to grow it is to write behind its last byte, and to cut it back is to forget some bytes.
#ifndef ONNXOPT_IR_OPS_STATE_H_
#define ONNXOPT_IR_OPS_STATE_H_

#include <array>
#include <cstdint>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "onnxopt/op.h"

namespace onnxopt {

// ReadState moves an axis of a state input to the front, and WriteState moves it back. A session
// holds the state in the stored order all along, so to it both are views.
inline constexpr char kReadStateOp[] = "ReadState";
inline constexpr char kWriteStateOp[] = "WriteState";
// Rotates up to three tensors, or writes them into stored caches, or both.
inline constexpr char kWriteRowsOp[] = "WriteRows";
// ONNX's Attention on stored keys and values.
inline constexpr char kAttendOp[] = "Attend";
// Its `is_causal` where the queries of each sample are the last of that sample's keys.
inline constexpr int64_t kCausalToLengths = 2;

inline bool IsPlanOp(const Node& node, std::string_view op) {
  return node.domain == kPlanDomain && PlanOpOf(node) == op;
}
bool IsStateOp(const Node& node);
inline bool IsCausalToLengths(const Node& node) {
  return IsPlanOp(node, kAttendOp) && node.GetInt("is_causal", 0) == kCausalToLengths;
}

// Whether `node` is a ReadState through which alone a run sees the bytes of an input of the model.
bool ReadsStateAlone(const Node& node);

// The order of Transpose that moves `axis` to the front, and the one that moves it back.
std::vector<int64_t> StoredOrder(int rank, int axis);
std::vector<int64_t> LogicalOrder(int rank, int axis);

namespace rows {

// The inputs of WriteRows. Each job has two more, its source and its cache.
enum Slot : uint8_t { kCosines, kSines, kStarts, kTotal, kFirstJob };
inline constexpr int kMostJobs = 3;
constexpr int SourceSlot(int job) { return kFirstJob + 2 * job; }
constexpr int CacheSlot(int job) { return SourceSlot(job) + 1; }

// The axes of a source.
enum Form : uint8_t {
  kHeadsFirst,   // [samples, heads, tokens, width]
  kTokensFirst,  // [samples, tokens, heads, width]
  kStored,       // [tokens, samples, ...]
};
// What the tables hold for a token.
enum Angles : uint8_t { kEachElement, kEachPair, kEachInterleavedPair };

int CountJobs(const Node& node);
// One of the attributes "forms", "first_heads", "heads" and "rotated", which list the jobs.
int64_t OfJob(const Node& node, std::string_view key, int job);
// The cache that a result may take the place of, or null.
Value* CacheOf(const Value& result);
// Whether that is state, which no other node changes.
bool MayTakeCache(const Value& result);
// With kStarts, rows of a cache are overwritten, and the node's last result keeps what they held.
// Each of its rows is an address or zero, a count of bytes, and those bytes.
bool IsJournal(const Value& result);
inline constexpr int kJournalHeader = 2;

using Steps = std::array<int64_t, 3>;  // In elements, along samples, heads and tokens.

struct Job {
  Steps sizes = {};
  int64_t width = 0;
  int64_t source_start = 0;
  Steps source = {};
  Steps result = {};
  int64_t pairs = 0;  // That are rotated.
  Steps cosines = {};
  Steps sines = {};
  bool cached = false;
  int64_t past = 0;  // The tokens of the cache, and of the result.
  int64_t length = 0;
  int64_t first_entry = 0;  // Of the journal.

  int64_t rows() const { return sizes[0] * sizes[1] * sizes[2]; }
};

// Needs constant sizes, which inference has accepted.
absl::InlinedVector<Job, kMostJobs> ReadJobs(const KernelContext& context);

}  // namespace rows

// With these expansions.
void AddStateOps(OpRegistry& ops, Value* (*write_rows)(Expansion&), Value* (*attend)(Expansion&));

}  // namespace onnxopt

#endif  // ONNXOPT_IR_OPS_STATE_H_

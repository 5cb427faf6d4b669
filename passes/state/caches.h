// Building the operators of ir/ops/state.h, for the rewrites of place-state.
#ifndef ONNXOPT_PASSES_STATE_CACHES_H_
#define ONNXOPT_PASSES_STATE_CACHES_H_

#include <map>
#include <set>
#include <utility>
#include <vector>

#include "ir/ops/state.h"
#include "onnxopt/rewrite.h"

namespace onnxopt {

// The operands of a WriteRows node.
struct RowWrites {
  struct Job {
    Value* source = nullptr;
    Value* cache = nullptr;
    int64_t form = rows::kHeadsFirst;
    bool rotated = false;
    int64_t first_head = 0;
    int64_t heads = 0;  // Zero stands for all.
  };

  static RowWrites Of(const Node& node);
  Node& Add(Rewriter& r) const;

  std::vector<Job> jobs;
  Value* cosines = nullptr;
  Value* sines = nullptr;
  int64_t angles = rows::kEachElement;
  Value* starts = nullptr;
  Value* total = nullptr;
  bool circular = false;
};

class Caches {
 public:
  explicit Caches(Rewriter& rewriter) : r(rewriter) {}

  // A state input in the stored order, for the nodes of `graph`. It moves the place of new nodes.
  Value* Read(Value& input, int axis, Graph& graph);
  // A stored value in the model's order, and the reverse where `value` has been made so; else null.
  Value* Logical(Value* stored, int rank, int axis);
  Value* StoredOf(const Value* value) const;
  // The same for keys or values: [samples, heads, tokens, width].
  Value* StoredHeadsOf(const Value* value) const;

  Rewriter& r;

 private:
  std::map<std::pair<int, const Graph*>, Value*> reads_;
  std::set<int> transposes_;  // The ids of those that Logical() has added.
};

inline constexpr int kTokensAxis = 2;  // Of keys and values.
inline const std::vector<int64_t>& HeadsAndTokensSwapped() {
  static const std::vector<int64_t> kOrder = {0, 2, 1, 3};
  return kOrder;
}
// Its input, if a Transpose of this order writes `value`.
Value* BeforeTranspose(const Value* value, absl::Span<const int64_t> order);
std::string PlanOp(std::string_view op);  // "onnxopt:Op"

// attention.cc: GroupQueryAttention, and ONNX's Attention with a past.
bool CanStoreAttention(const Node& node, const Shapes& shapes);
void StoreAttentions(absl::Span<Node* const> nodes, Caches& caches);
std::vector<Attribute> AttributesOfAttend(const Node& attention);

// absorb.cc. The first comes before any other edit, and gives the second what it has proved.
// The ids of the Reshapes that end a repetition of heads, each with how often.
using Repeats = std::vector<std::pair<int, int64_t>>;
Repeats FindRepeats(const Model& model);
// Lets attention read stored caches where they are, and WriteRows do the work that leads to them.
absl::Status AbsorbNeighbours(const Repeats& repeats, Caches& caches);

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_STATE_CACHES_H_

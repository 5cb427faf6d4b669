// A zero in Reshape's operand copies the input's size. So after PyTorch's [b*s, c] -> [b, s, c],
// the second size is "s, or c if s is 0", and nothing that follows from it equals s any more. Yet
// when that size is later broadcast against s, as in a residual sum, a run in which s is 0 fails.
// Then no run meets such a zero, and `allowzero` says the same in a way that inference can use.
#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "passes/simplify/rewrites.h"

namespace onnxopt {
namespace {

class ZeroSettler {
 public:
  explicit ZeroSettler(Rewriter& r) : r_(r) {}

  // Only the main graph's nodes take part in every run.
  void Run() {
    const Graph& graph = r_.model().graph();
    for (Node& node : graph.nodes()) {
      if (node.Is("Reshape") && node.GetInt("allowzero", 0) == 0) NoteReshape(node);
    }
    if (reshapes_.empty()) return;
    for (Node* node = graph.return_node().previous(); !node->is_return(); node = node->previous()) {
      if (node->Is("Add") || node->Is("Sub") || node->Is("Mul")) NoteBroadcast(*node);
    }
    for (const auto& [node, doubtful] : reshapes_) {
      if (std::ranges::all_of(doubtful, [&](const Dim& size) { return nonzero_.contains(size); })) {
        node->SetAttribute({"allowzero", int64_t{1}});
        r_.context().Count("settled zeros");
      }
    }
  }

 private:
  void NoteReshape(Node& node) {
    const Shape* input = r_.shape(node.input(0));
    const Shape* output = r_.shape(node.output());
    const std::optional<Shape> wanted = ElementsOf(r_, node.input(1));
    if (input == nullptr || output == nullptr || !wanted || wanted->size() != output->size())
      return;
    Shape doubtful;
    for (size_t axis = 0; axis < wanted->size(); ++axis) {
      const Dim& size = (*wanted)[axis];
      if (size.lower_bound() < 0) return;
      if (size == (*output)[axis]) continue;
      doubtful.push_back(size);
      if (axis < input->size() && (*input)[axis].lower_bound() > 1) {
        stands_for_.emplace((*output)[axis], size);
      }
    }
    if (!doubtful.empty() && !ToDims(*wanted)) reshapes_.emplace_back(&node, std::move(doubtful));
  }

  void NoteBroadcast(const Node& node) {
    const Shape* a = r_.shape(node.input(0));
    const Shape* b = r_.shape(node.input(1));
    const Shape* result = r_.shape(node.output());
    if (a == nullptr || b == nullptr || result == nullptr) return;
    const auto stands_for = [&](const Dim& size, const Dim& other) {
      const auto found = stands_for_.find(size);
      return found != stands_for_.end() && found->second == other;
    };
    for (size_t back = 1; back <= std::min({a->size(), b->size(), result->size()}); ++back) {
      const Dim& left = (*a)[a->size() - back];
      const Dim& right = (*b)[b->size() - back];
      if (stands_for(left, right) || stands_for(right, left) ||
          nonzero_.contains((*result)[result->size() - back])) {
        nonzero_.insert({left, right});
      }
    }
  }

  Rewriter& r_;
  std::vector<std::pair<Node*, Shape>> reshapes_;  // With the operands that may be zero.
  absl::flat_hash_map<Dim, Dim> stands_for_;  // The key is the value, or over 1 where that is 0.
  absl::flat_hash_set<Dim> nonzero_;
};

}  // namespace

absl::Status SettleZeros(Rewriter& r, WeightBudget& /*budget*/) {
  if (r.model().opset() >= 14) ZeroSettler(r).Run();
  return absl::OkStatus();
}

}  // namespace onnxopt

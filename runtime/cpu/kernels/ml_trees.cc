// The tree ensembles of ai.onnx.ml. Both of its encodings are read into one form.
#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "runtime/cpu/parallel.h"
#include "runtime/cpu/registry.h"
#include "runtime/cpu/tables.h"

namespace onnxopt::cpu {
namespace {

// The numbers are those of TreeEnsemble's attributes.
enum class Test : uint8_t { kLeq, kLt, kGte, kGt, kEq, kNeq, kMember, kLeaf };
enum class Aggregate : uint8_t { kAverage, kSum, kMin, kMax };

struct TreeNode {
  Test test = Test::kLeaf;
  bool missing_is_true = false;
  int64_t feature = 0;
  double threshold = 0;
  int64_t children[2] = {0, 0};                   // For false and for true.
  std::vector<double> members;                    // Of kMember.
  std::vector<std::pair<int64_t, double>> votes;  // A leaf's targets and weights.

  bool Passes(double x) const {
    if (missing_is_true && std::isnan(x)) return true;
    switch (test) {
      case Test::kLeq:
        return x <= threshold;
      case Test::kLt:
        return x < threshold;
      case Test::kGte:
        return x >= threshold;
      case Test::kGt:
        return x > threshold;
      case Test::kEq:
        return x == threshold;
      case Test::kNeq:
        return x != threshold;
      default:
        return std::ranges::find(members, x) != members.end();
    }
  }
};

struct Forest final : KernelState {
  std::vector<TreeNode> nodes;
  std::vector<int64_t> roots;
  std::vector<double> base;
  int64_t targets = 0;
  int64_t features = 0;  // As many as the trees ask for.
  Aggregate aggregate = Aggregate::kSum;
  PostTransform transform = PostTransform::kNone;
  Tensor labels;
  // Of two classes, only the first may get votes. That score then speaks for the second: it is a
  // probability if no weight is negative and no transform makes one of it, else a margin.
  bool shared_score = false;
  bool negative_weights = false;
};

absl::Status CheckTreeLengths(size_t length, std::initializer_list<size_t> others) {
  if (std::ranges::count(others, length) == std::ssize(others)) return absl::OkStatus();
  return Invalid("the lists that describe its nodes or its leaves differ in length");
}

// The operators of opsets 1 to 3, whose nodes are named by a tree and a number within it.
absl::Status ReadNamedNodes(const Node& node, Forest& forest) {
  constexpr std::string_view kTests[] = {"BRANCH_LEQ", "BRANCH_LT",  "BRANCH_GTE",    "BRANCH_GT",
                                         "BRANCH_EQ",  "BRANCH_NEQ", "BRANCH_MEMBER", "LEAF"};
  const auto* tests = node.Get<std::vector<std::string>>("nodes_modes");
  const auto trees = node.GetInts("nodes_treeids");
  const auto ids = node.GetInts("nodes_nodeids");
  const auto features = node.GetInts("nodes_featureids");
  const absl::Span<const int64_t> children[] = {node.GetInts("nodes_falsenodeids"),
                                                node.GetInts("nodes_truenodeids")};
  const std::vector<double> thresholds =
      ReadNumbers(node, {"nodes_values", "nodes_values_as_tensor"});
  RETURN_IF_ERROR(CheckTreeLengths(tests != nullptr ? tests->size() : 0,
                                   {trees.size(), ids.size(), features.size(), children[0].size(),
                                    children[1].size(), thresholds.size()}));
  absl::flat_hash_map<std::pair<int64_t, int64_t>, int64_t> positions;
  for (int64_t i = 0; i < std::ssize(ids); ++i) {
    positions.try_emplace({trees[i], ids[i]}, i);
    if (i == 0 || trees[i] != trees[i - 1]) forest.roots.push_back(i);
  }
  const auto find = [&](int64_t tree, int64_t id) {
    const auto found = positions.find({tree, id});
    return found != positions.end() ? found->second : -1;
  };
  forest.nodes.resize(ids.size());
  for (size_t i = 0; i < ids.size(); ++i) {
    TreeNode& made = forest.nodes[i];
    made.test = static_cast<Test>(std::ranges::find(kTests, (*tests)[i]) - kTests);
    if (made.test > Test::kLeaf || made.test == Test::kMember) {
      return Invalid("node mode '", (*tests)[i], "' is unknown");
    }
    made.feature = features[i];
    made.threshold = thresholds[i];
    for (int side = 0; side < 2; ++side) made.children[side] = find(trees[i], children[side][i]);
  }

  const std::string prefix = node.op == "TreeEnsembleClassifier" ? "class_" : "target_";
  const auto leaf_trees = node.GetInts(prefix + "treeids");
  const auto leaves = node.GetInts(prefix + "nodeids");
  const auto targets = node.GetInts(prefix + "ids");
  const std::vector<double> weights =
      ReadNumbers(node, {prefix + "weights", prefix + "weights_as_tensor"});
  RETURN_IF_ERROR(
      CheckTreeLengths(leaves.size(), {leaf_trees.size(), targets.size(), weights.size()}));
  forest.shared_score = forest.labels.size() == 2 && !targets.empty() &&
                        std::ranges::count(targets, 0) == std::ssize(targets);
  for (size_t i = 0; i < leaves.size(); ++i) {
    const int64_t leaf = find(leaf_trees[i], leaves[i]);
    if (leaf < 0) return Invalid("tree ", leaf_trees[i], " has no node ", leaves[i]);
    forest.nodes[leaf].votes.emplace_back(forest.shared_score ? 1 : targets[i], weights[i]);
    forest.negative_weights = forest.negative_weights || weights[i] < 0;
  }
  return absl::OkStatus();
}

// TreeEnsemble, which lists branches and leaves apart. The leaves go last here.
absl::Status ReadListedNodes(const Node& node, Forest& forest) {
  const std::vector<double> tests = ReadNumbers(node, {"nodes_modes"});
  const std::vector<double> thresholds = ReadNumbers(node, {"nodes_splits"});
  const std::vector<double> members = ReadNumbers(node, {"membership_values"});
  const std::vector<double> weights = ReadNumbers(node, {"leaf_weights"});
  const auto features = node.GetInts("nodes_featureids");
  const auto targets = node.GetInts("leaf_targetids");
  RETURN_IF_ERROR(CheckTreeLengths(tests.size(), {thresholds.size(), features.size()}));
  RETURN_IF_ERROR(CheckTreeLengths(weights.size(), {targets.size()}));
  forest.nodes.resize(tests.size() + weights.size());
  auto member = members.begin();
  for (size_t i = 0; i < tests.size(); ++i) {
    if (!(tests[i] >= 0 && tests[i] <= 6)) return Invalid("node mode ", tests[i], " is unknown");
    TreeNode& made = forest.nodes[i];
    made.test = static_cast<Test>(tests[i]);
    made.feature = features[i];
    made.threshold = thresholds[i];
    // Each set ends with a NaN.
    while (made.test == Test::kMember && member != members.end() && !std::isnan(*member++)) {
      made.members.push_back(member[-1]);
    }
  }
  for (int side = 0; side < 2; ++side) {
    const auto children = node.GetInts(side == 0 ? "nodes_falsenodeids" : "nodes_truenodeids");
    const auto is_leaf = node.GetInts(side == 0 ? "nodes_falseleafs" : "nodes_trueleafs");
    RETURN_IF_ERROR(CheckTreeLengths(tests.size(), {children.size(), is_leaf.size()}));
    for (size_t i = 0; i < tests.size(); ++i) {
      const bool valid =
          children[i] >= 0 && children[i] < std::ssize(is_leaf[i] != 0 ? weights : tests);
      forest.nodes[i].children[side] =
          valid ? children[i] + (is_leaf[i] != 0 ? std::ssize(tests) : 0) : -1;
    }
  }
  for (size_t i = 0; i < weights.size(); ++i) {
    forest.nodes[tests.size() + i].votes.emplace_back(targets[i], weights[i]);
  }
  const auto roots = node.GetInts("tree_roots");
  forest.roots.assign(roots.begin(), roots.end());
  return absl::OkStatus();
}

// Checks every index, and by Kahn's algorithm that every walk ends.
absl::Status Validate(Forest& forest) {
  const int64_t size = std::ssize(forest.nodes);
  std::vector<int64_t> parents(size);
  bool valid =
      std::ranges::all_of(forest.roots, [&](int64_t root) { return root >= 0 && root < size; });
  for (const TreeNode& node : forest.nodes) {
    for (const auto& [target, weight] : node.votes)
      valid = valid && target >= 0 && target < forest.targets;
    if (node.test == Test::kLeaf) continue;
    valid = valid && node.feature >= 0 && node.feature < INT32_MAX && node.children[0] >= 0 &&
            node.children[1] >= 0;
    if (!valid) break;
    forest.features = std::max(forest.features, node.feature + 1);
    for (const int64_t child : node.children) ++parents[child];
  }
  if (!valid) return Invalid("a tree names a node, a feature or a target that does not exist");
  std::vector<int64_t> freed;
  for (int64_t i = 0; i < size; ++i) {
    if (parents[i] == 0) freed.push_back(i);
  }
  for (size_t next = 0; next < freed.size(); ++next) {
    const TreeNode& node = forest.nodes[freed[next]];
    for (const int64_t child : node.children) {
      if (node.test != Test::kLeaf && --parents[child] == 0) freed.push_back(child);
    }
  }
  return std::ssize(freed) == size ? absl::OkStatus() : Invalid("a tree has a cycle");
}

Prepared PrepareForest(const Node& node, const Shapes& /*shapes*/) {
  constexpr std::string_view kAggregates[] = {"AVERAGE", "SUM", "MIN", "MAX"};
  const int64_t aggregate = node.GetInt(
      "aggregate_function",
      std::ranges::find(kAggregates, node.GetString("aggregate_function", "SUM")) - kAggregates);
  if (aggregate < 0 || aggregate > 3) return Unsupported("its aggregate_function is unknown");
  auto forest = std::make_unique<Forest>();
  forest->aggregate = static_cast<Aggregate>(aggregate);
  ASSIGN_OR_RETURN(forest->transform, ReadPostTransform(node));
  forest->labels = ReadTable(node, {"classlabels_strings", "classlabels_int64s"});
  forest->targets =
      node.op == "TreeEnsembleClassifier" ? forest->labels.size() : node.GetInt("n_targets", 1);
  RETURN_IF_ERROR(node.op == "TreeEnsemble" ? ReadListedNodes(node, *forest)
                                            : ReadNamedNodes(node, *forest));
  const auto missing = node.GetInts("nodes_missing_value_tracks_true");
  for (size_t i = 0; i < std::min(missing.size(), forest->nodes.size()); ++i) {
    forest->nodes[i].missing_is_true = missing[i] != 0;
  }
  forest->base = ReadNumbers(node, {"base_values", "base_values_as_tensor"});
  if (forest->labels.size() == 2 && forest->base.size() == 1) forest->base.push_back(0);
  if (forest->shared_score && forest->base.size() == 2) forest->base = {0, forest->base[0]};
  if (forest->targets < 1 ||
      (!forest->base.empty() && std::ssize(forest->base) != forest->targets)) {
    return Invalid("it has ", forest->base.size(), " base values for ", forest->targets,
                   " targets");
  }
  RETURN_IF_ERROR(Validate(*forest));
  return forest;
}

void Score(const Forest& forest, const double* x, absl::Span<double> scores) {
  const bool adds = forest.aggregate <= Aggregate::kSum;
  std::fill(scores.begin(), scores.end(), adds ? 0 : NAN);
  for (const int64_t root : forest.roots) {
    const TreeNode* node = &forest.nodes[root];
    while (node->test != Test::kLeaf) {
      node = &forest.nodes[node->children[node->Passes(x[node->feature]) ? 1 : 0]];
    }
    for (const auto& [target, weight] : node->votes) {
      double& score = scores[target];
      score = adds ? score + weight
                   : (forest.aggregate == Aggregate::kMin ? std::fmin(score, weight)
                                                          : std::fmax(score, weight));
    }
  }
  for (size_t i = 0; i < scores.size(); ++i) {
    if (!adds && std::isnan(scores[i])) scores[i] = 0;
    if (forest.aggregate == Aggregate::kAverage)
      scores[i] /= static_cast<double>(forest.roots.size());
    if (!forest.base.empty()) scores[i] += forest.base[i];
  }
}

// Transforms the scores, and returns the best class.
int64_t Decide(const Forest& forest, absl::Span<double> scores) {
  int64_t best = std::ranges::max_element(scores) - scores.begin();
  if (forest.shared_score) {
    const bool probability =
        !forest.negative_weights &&
        (forest.transform == PostTransform::kNone || forest.transform == PostTransform::kProbit);
    best = scores[1] > (probability ? 0.5 : 0) ? 1 : 0;
    scores[0] = (probability ? 1 : 0) - scores[1];
  }
  PostProcess(forest.transform, scores);
  return best;
}

absl::Status RunForest(Call& call) {
  const Forest& forest = *call.prepared<Forest>();
  const Dims& dims = call.input(0).dims();
  const int64_t rows = dims.size() == 2 ? dims[0] : 1;
  if (dims.back() < forest.features) {
    return Invalid("its trees need ", forest.features, " features, but the input has ",
                   dims.back());
  }
  const bool classifies = call.node().op == "TreeEnsembleClassifier";
  const double* x = call.Read<double>(0);
  double* scores = call.Write<double>(classifies ? 1 : 0);
  if (scores == nullptr) scores = call.Scratch<double>({rows, forest.targets});
  std::vector<int64_t> best(rows);
  ParallelFor(rows, 16 * std::ssize(forest.roots), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const absl::Span<double> own(scores + row * forest.targets, forest.targets);
      Score(forest, x + row * dims.back(), own);
      best[row] = Decide(forest, own);
    }
  });
  for (int64_t row = 0; classifies && call.has_output(0) && row < rows; ++row) {
    RETURN_IF_ERROR(CopyElement(forest.labels, best[row], call.output(), row));
  }
  return absl::OkStatus();
}

constexpr Operator kMlTreeOperators[] = {
    {"ai.onnx.ml::TreeEnsemble", RunForest, kFloats, 1, PrepareForest},
    {"ai.onnx.ml::TreeEnsembleClassifier", RunForest, kNumbers, 1, PrepareForest},
    {"ai.onnx.ml::TreeEnsembleRegressor", RunForest, kNumbers, 1, PrepareForest},
};

}  // namespace

Operators MlTreeOperators() { return kMlTreeOperators; }

}  // namespace onnxopt::cpu

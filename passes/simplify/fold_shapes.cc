// Exporters work out every size again wherever they need it. Inference knows each such list of
// sizes as expressions over the input axes, so lists are numbered by those expressions: one that
// was computed before is used again, and any other is read straight from the earliest tensors that
// have its sizes. That also frees inner tensors of Shape readers, which would block their fusion.
#include <numeric>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "passes/simplify/rewrites.h"

namespace onnxopt {
namespace {

constexpr size_t kMaxListLength = 16;
constexpr size_t kMaxHoldersOfASize = 8;

// A constant operand for a Reshape from `input` that reads `wanted` and gives `output`. Zero copies
// the input's size. -1 fails when the other sizes hold a zero, so it is not brought in where they
// can.
std::optional<Dims> ConstantTarget(const Shape& input, const Shape& wanted, const Shape& output,
                                   bool& allow_zero) {
  if (std::optional<Dims> sizes = ToDims(output);
      sizes && (allow_zero || !std::ranges::count(*sizes, 0))) {
    return sizes;
  }
  Dims target;
  bool others_are_positive = true;
  bool had_wildcard = false;
  for (size_t axis = 0; axis < output.size(); ++axis) {
    const Dim& size = output[axis];
    if (size.constant().value_or(0) > 0) {
      target.push_back(*size.constant());
    } else if (axis < input.size() && size == input[axis]) {
      target.push_back(0);
      others_are_positive &= size.lower_bound() > 0;
    } else {
      target.push_back(-1);
      had_wildcard = axis < wanted.size() && wanted[axis].constant() == -1;
    }
  }
  const auto wildcards = std::ranges::count(target, -1);
  if (wildcards > 1 || (wildcards == 1 && !others_are_positive && !had_wildcard))
    return std::nullopt;
  allow_zero = false;
  return target;
}

class ShapeFolder {
 public:
  explicit ShapeFolder(Rewriter& r) : r_(r) {}

  bool Visit(Node& node) {
    Enter(node.graph());
    const uint64_t before = r_.model().revision();
    if (node.Is("Reshape")) FixTarget(node);
    if (node.Is("Expand")) FixExpansion(node);
    const std::optional<List> list = ListOf(node);
    if (list) {
      Value* same = Find(*list, node);
      if (same != nullptr && r_.Replace(node, same)) return true;
      if (same == nullptr) {
        if (node.opset() >= 7) Derive(node, *list);
        lists_[*list] = node.output();
      }
    }
    for (Value* output : node.outputs()) Register(output, node);
    return r_.model().revision() != before;
  }

 private:
  // The elements of an int64 vector or scalar.
  struct List {
    Shape elements;
    bool is_scalar = false;

    bool operator==(const List&) const = default;
    template <typename H>
    friend H AbslHashValue(H state, const List& list) {
      return H::combine(std::move(state), list.elements, list.is_scalar);
    }
  };
  // Some successive axes of a tensor.
  struct Run {
    Value* tensor = nullptr;
    int64_t start = 0;
    int64_t end = 0;
  };
  // Part of a list: constants, a list that is there already, or a run.
  struct Piece {
    Shape sizes;
    Value* known = nullptr;
    Run run = {};
  };

  Value* AddBefore(Node& node, std::string_view op, absl::Span<Value* const> inputs) {
    r_.InsertBefore(node);
    return r_.Add(op, inputs);
  }

  void Enter(const Graph& graph) {
    if (!entered_.insert(&graph).second) return;
    if (graph.parent() != nullptr) Enter(graph.parent()->graph());
    for (Value* input : graph.inputs()) Register(input, graph.return_node());
  }

  void Register(Value* value, const Node& at) {
    const Shape* shape = r_.shape(value);
    if (shape == nullptr) return;
    for (const Dim& size : *shape) {
      if (size.is_constant()) continue;
      auto& holders = holders_[size];
      while (!holders.empty() && !InScope(*holders.back(), at)) holders.pop_back();
      // Only the first to have the size, and inputs, which are there anyway.
      if (holders.empty() || (value->is_input() && holders.size() < kMaxHoldersOfASize)) {
        holders.push_back(value);
      }
    }
  }

  std::optional<List> ListOf(const Node& node) {
    if (node.num_outputs() != 1 || node.output() == nullptr || !node.domain.empty() ||
        !node.subgraphs().empty() || node.Is("Identity")) {
      return std::nullopt;
    }
    const Fact& fact = r_.fact(*node.output());
    if (fact.dtype != DType::kInt64 || !fact.elements || !fact.shape || fact.shape->size() > 1 ||
        fact.elements->size() > kMaxListLength || ToDims(*fact.elements)) {
      return std::nullopt;
    }
    return List{*fact.elements, fact.shape->empty()};
  }

  Value* Find(const List& list, const Node& at) const {
    const auto found = lists_.find(list);
    return found != lists_.end() && InScope(*found->second, at) ? found->second : nullptr;
  }

  // The longest run of axes that has the sizes with which `sizes` starts.
  Run LongestRun(absl::Span<const Dim> sizes, const Node& at) {
    Run best;
    const auto first = std::ranges::find_if_not(sizes, &Dim::is_constant);
    const auto holders = first != sizes.end() ? holders_.find(*first) : holders_.end();
    if (holders == holders_.end()) return best;
    for (Value* tensor : holders->second) {
      if (!InScope(*tensor, at)) continue;
      const Shape& shape = *r_.shape(tensor);
      for (auto start = shape.begin(); start != shape.end(); ++start) {
        const int64_t length =
            std::mismatch(start, shape.end(), sizes.begin(), sizes.end()).first - start;
        if (length > first - sizes.begin() && length > best.end - best.start) {
          best = {tensor, start - shape.begin(), start - shape.begin() + length};
        }
      }
    }
    return best;
  }

  // Rewrites the writer of `list` into its shortest form, if it does not have that.
  void Derive(Node& node, const List& list) {
    const absl::Span<const Dim> sizes = list.elements;
    const Run whole = LongestRun(sizes, node);
    if (whole.end - whole.start == std::ssize(sizes)) {
      if (!list.is_scalar || !node.Is("Squeeze")) ReadSizes(node, whole, list.is_scalar);
      return;
    }
    if (sizes.size() > 1 && !(node.Is("Shape") && IsHolder(node.input(0)))) {
      Concatenate(node, CutIntoPieces(sizes, node));
    }
  }

  // Whether one of the tensor's sizes can only be read from it.
  bool IsHolder(const Value* tensor) {
    const Shape* shape = r_.shape(tensor);
    return shape != nullptr && std::ranges::any_of(*shape, [&](const Dim& size) {
             const auto holders = holders_.find(size);
             return holders != holders_.end() && std::ranges::count(holders->second, tensor) > 0;
           });
  }

  void ReadSizes(Node& node, const Run& run, bool is_scalar) {
    const Shape& shape = *r_.shape(run.tensor);
    const bool is_all = run.end - run.start == std::ssize(shape);
    if (!is_scalar && (is_all || node.opset() >= 15)) {
      if (node.Is("Shape") && node.input(0) == run.tensor) return;
      r_.Become(node, "Shape", {run.tensor});
      if (run.start > 0) node.SetAttribute({"start", run.start});
      if (run.end < std::ssize(shape)) node.SetAttribute({"end", run.end});
      return;
    }
    Value*& all = lists_[List{shape}];
    if (all == nullptr || !InScope(*all, node)) all = AddBefore(node, "Shape", {run.tensor});
    if (node.Is("Gather") && node.input(0) == all) return;
    std::vector<int64_t> axes(run.end - run.start);
    std::iota(axes.begin(), axes.end(), run.start);
    const Dims dims = is_scalar ? Dims() : Dims{std::ssize(axes)};
    Value* indices =
        r_.Constant(Tensor::Of(DType::kInt64, dims, std::move(axes)), node.name + "_axes");
    r_.Become(node, "Gather", {all, indices});
  }

  // Empty where one of the sizes cannot be had at `node`.
  std::vector<Piece> CutIntoPieces(absl::Span<const Dim> sizes, const Node& node) {
    std::vector<Piece> pieces;
    while (!sizes.empty()) {
      Piece piece;
      size_t length = std::ranges::find_if_not(sizes, &Dim::is_constant) - sizes.begin();
      if (length == 0) {
        const auto symbolic = std::ranges::find_if(sizes, &Dim::is_constant);
        piece.run = LongestRun(sizes.first(symbolic - sizes.begin()), node);
        length = std::max<int64_t>(piece.run.end - piece.run.start, 1);
        piece.known = Find({Shape(sizes.begin(), sizes.begin() + length)}, node);
        if (piece.known == nullptr && piece.run.tensor == nullptr) return {};
      }
      piece.sizes.assign(sizes.begin(), sizes.begin() + length);
      sizes.remove_prefix(length);
      pieces.push_back(std::move(piece));
    }
    return pieces;
  }

  void Concatenate(Node& node, const std::vector<Piece>& pieces) {
    if (pieces.empty()) return;
    bool has_form = node.Is("Concat") && node.num_inputs() == std::ssize(pieces);
    for (int slot = 0; has_form && slot < node.num_inputs(); ++slot) {
      has_form = ElementsOf(r_, node.input(slot)) == pieces[slot].sizes;
    }
    if (has_form) return;

    std::vector<Value*> inputs;
    for (const Piece& piece : pieces) {
      if (const std::optional<Dims> constants = ToDims(piece.sizes)) {
        inputs.push_back(r_.Ints(*constants, node.name + "_sizes"));
      } else if (Value* known = Find({piece.sizes}, node)) {
        inputs.push_back(known);
      } else {
        Value& read = *AddBefore(node, "Sizes", {});
        ReadSizes(*read.producer(), piece.run, false);
        inputs.push_back(lists_[List{piece.sizes}] = &read);
      }
    }
    r_.Become(node, "Concat", inputs, {{"axis", int64_t{0}}});
  }

  void FixTarget(Node& node) {
    const Shape* input = r_.shape(node.input(0));
    const Shape* output = r_.shape(node.output());
    if (node.input(1) == nullptr || node.input(1)->is_weight() || output == nullptr) return;
    bool allow_zero = node.GetInt("allowzero", 0) != 0;
    const std::optional<Dims> target =
        ConstantTarget(input != nullptr ? *input : Shape(),
                       ElementsOf(r_, node.input(1)).value_or(Shape()), *output, allow_zero);
    if (!target) return;
    node.SetInput(1, r_.Ints(*target, node.name + "_shape"));
    if (!allow_zero) node.RemoveAttribute("allowzero");
  }

  // Along an axis that the input has in full already, a 1 does as well as its size.
  void FixExpansion(Node& node) {
    const Shape* input = r_.shape(node.input(0));
    const Shape* output = r_.shape(node.output());
    if (node.input(1) == nullptr || node.input(1)->is_weight() || input == nullptr ||
        output == nullptr || input->size() > output->size()) {
      return;
    }
    const auto without_full_axes = [&](Shape target) {
      for (size_t back = 1; back <= std::min(input->size(), target.size()); ++back) {
        Dim& size = target[target.size() - back];
        if (size == (*input)[input->size() - back]) size = 1;
      }
      return target;
    };
    if (const std::optional<Dims> sizes = ToDims(without_full_axes(*output))) {
      node.SetInput(1, r_.Ints(*sizes, node.name + "_shape"));
      return;
    }
    // A list with fewer sizes that vary serves more nodes, such as the Expand of each layer's
    // cache.
    const std::optional<Shape> wanted = ElementsOf(r_, node.input(1));
    const Node* writer = node.input(1)->producer();
    if (!wanted || writer == nullptr || !writer->Is("Concat") ||
        node.input(1)->uses().size() != 1) {
      return;
    }
    const List target = {without_full_axes(*wanted)};
    if (std::ranges::count_if(target.elements, &Dim::is_constant) ==
        std::ranges::count_if(*wanted, &Dim::is_constant)) {
      return;
    }
    if (Find(target, node) == nullptr) {
      const std::vector<Piece> pieces = CutIntoPieces(target.elements, node);
      if (pieces.empty()) return;
      Value& list = *AddBefore(node, "Sizes", {});
      Concatenate(*list.producer(), pieces);
      lists_[target] = &list;
    }
    node.SetInput(1, Find(target, node));
  }

  Rewriter& r_;
  absl::flat_hash_set<const Graph*> entered_;
  absl::flat_hash_map<List, Value*> lists_;
  absl::flat_hash_map<Dim, absl::InlinedVector<Value*, 1>> holders_;  // The earliest first.
};

}  // namespace

absl::Status FoldShapes(Rewriter& r, WeightBudget& /*budget*/) {
  ShapeFolder folder(r);
  const auto fold = [&](Match& m, Rewriter& /*r*/) { return folder.Visit(m.root()); };
  return SweepAs(r, "folded shapes", {{"fold-shapes", AnyOp(), fold}});
}

}  // namespace onnxopt

#include "ir/ops/matmul.h"

#include <algorithm>
#include <array>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "onnxopt/status.h"

namespace onnxopt {
namespace {

// While an equation is read, a letter is its own label, and the axes under an ellipsis count down
// from the end as kLetters, kLetters + 1 and so on.
constexpr int kLetters = 128;

// `covered` is the number of axes that an ellipsis stands for. Empty when `term` is malformed.
std::optional<Axes> ParseTerm(std::string_view term, int covered) {
  Axes labels;
  bool ellipsis = false;
  while (!term.empty()) {
    if (term.starts_with("...") && !ellipsis && covered >= 0) {
      ellipsis = true;
      for (int i = covered - 1; i >= 0; --i) labels.push_back(kLetters + i);
      term.remove_prefix(3);
    } else if (absl::ascii_isalpha(term[0])) {
      labels.push_back(term[0]);
      term.remove_prefix(1);
    } else {
      return std::nullopt;
    }
  }
  return labels;
}

absl::Status CheckAttentionExtras(const Operands& in, AttentionSizes<Dim>& sizes) {
  const bool stored = in.node().domain == kPlanDomain;
  if (stored ? in.has(5) || in[4].rank() == 0 : in.has(4) != in.has(5)) {
    return Invalid("past_key and past_value must be given together");
  }
  if (in.has(4) && !stored) sizes.past_length = Dim::Unknown();
  for (const int slot : {5, 4}) {
    if (!in[slot].shape || stored) continue;
    const Shape& past = *in[slot].shape;
    if (past.size() != 4 || Differ(past[0], sizes.batch) || Differ(past[1], sizes.kv_heads) ||
        Differ(past[2], sizes.past_length) ||
        Differ(past[3], slot == 4 ? sizes.head_size : sizes.value_size)) {
      return Invalid("the past ", in[slot].ToString(), " does not continue ",
                     in[slot - 3].ToString());
    }
    sizes.past_length = past[2];
  }
  if (in[3].shape) {
    // A mask may stop short of the last keys.
    const Shape scores = {sizes.batch, sizes.query_heads, sizes.query_length,
                          sizes.kv_length + sizes.past_length};
    const Shape& mask = *in[3].shape;
    bool fits = mask.size() <= 4;
    for (size_t back = 1; fits && back <= mask.size(); ++back) {
      const Dim& size = mask[mask.size() - back];
      fits = !Differ(size, 1) ||
             (back == 1 ? !Below(scores[3], size) : !Differ(size, scores[4 - back]));
    }
    if (!fits) {
      return Invalid("mask ", in[3].ToString(), " does not broadcast to ", FormatShape(scores));
    }
  }
  if (in[6].shape && Differ(Product(*in[6].shape), sizes.batch)) {
    return Invalid("nonpad_kv_seqlen ", in[6].ToString(), " must have one entry a batch");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<MatrixProduct> ReadMatrixProduct(const Node& node, absl::Span<const int64_t> a,
                                                absl::Span<const int64_t> b) {
  const auto mismatch = [&] {
    return Invalid("cannot multiply ", FormatShape(ToShape(a)), " by ", FormatShape(ToShape(b)));
  };
  MatrixProduct product;
  if (node.op == "Gemm") {
    if (a.size() != 2 || b.size() != 2) return mismatch();
    product.transpose_a = node.GetInt("transA", 0) != 0;
    product.transpose_b = node.GetInt("transB", 0) != 0;
    product.alpha = node.GetFloat("alpha", 1);
    product.beta = node.GetFloat("beta", 1);
  }
  if (node.Is("com.microsoft", "FusedMatMul")) product.transpose_b = node.GetInt("transB", 0) != 0;
  if (a.empty() || b.empty()) return mismatch();
  Dims left(a.begin(), a.end());
  Dims right(b.begin(), b.end());
  if (left.size() == 1) left.insert(left.begin(), 1);
  if (right.size() == 1) right.push_back(1);
  if (product.transpose_a) std::swap(left[0], left[1]);
  if (product.transpose_b) std::swap(right[right.size() - 2], right.back());
  product.m = left[left.size() - 2];
  product.k = left.back();
  product.n = right.back();
  if (right[right.size() - 2] != product.k) return mismatch();
  ASSIGN_OR_RETURN(product.batch, BroadcastDims(absl::MakeSpan(left).first(left.size() - 2),
                                                absl::MakeSpan(right).first(right.size() - 2)));
  Dims full = product.batch;
  full.insert(full.end(), 2, 1);
  product.a_strides = BroadcastStrides(left, full);
  product.b_strides = BroadcastStrides(right, full);
  product.a_strides.resize(product.batch.size());
  product.b_strides.resize(product.batch.size());
  return product;
}

absl::StatusOr<Einsum> ReadEinsum(const Node& node, absl::Span<const int> ranks) {
  const std::string equation = absl::StrReplaceAll(node.GetString("equation", ""), {{" ", ""}});
  const auto malformed = [&] {
    return Invalid("equation '", equation, "' is malformed or does not suit the inputs' ranks");
  };
  const size_t arrow = equation.find("->");
  const std::vector<std::string_view> terms =
      absl::StrSplit(std::string_view(equation).substr(0, arrow), ',');
  if (terms.size() != ranks.size()) return malformed();
  Einsum einsum;
  int covered = 0;
  std::array<int, kLetters> counts = {};
  for (size_t i = 0; i < terms.size(); ++i) {
    const int rest =
        ranks[i] - static_cast<int>(std::ranges::count_if(terms[i], absl::ascii_isalpha));
    std::optional<Axes> labels = ParseTerm(terms[i], rest);
    if (!labels || std::ssize(*labels) != ranks[i]) return malformed();
    covered = std::max(covered, rest);
    for (const int label : *labels) {
      if (label < kLetters) ++counts[label];
    }
    einsum.inputs.push_back(*std::move(labels));
  }
  std::string result = "...";
  for (int letter = 0; letter < kLetters; ++letter) {
    if (counts[letter] == 1) result += static_cast<char>(letter);
  }
  if (arrow != std::string::npos) result = equation.substr(arrow + 2);
  const std::optional<Axes> output = ParseTerm(result, covered);
  if (!output) return malformed();

  std::vector<int> numbers(kLetters + covered, -1);
  for (const int label : *output) {
    if (numbers[label] >= 0 || (label < kLetters && counts[label] == 0)) return malformed();
    numbers[label] = einsum.num_labels++;
  }
  einsum.output_rank = einsum.num_labels;
  for (Axes& labels : einsum.inputs) {
    for (int& label : labels) {
      if (numbers[label] < 0) numbers[label] = einsum.num_labels++;
      label = numbers[label];
    }
  }
  return einsum;
}

absl::StatusOr<Shape> EinsumLabelSizes(const Einsum& einsum, const Operands& in) {
  Shape sizes(einsum.num_labels, 1);
  for (int slot = 0; slot < in.size(); ++slot) {
    if (!in[slot].shape) return Invalid("the rank of input ", slot, " is not known");
    const Axes& labels = einsum.inputs[slot];
    const Shape& shape = *in[slot].shape;
    for (size_t axis = 0; axis < labels.size(); ++axis) {
      Shape size = {sizes[labels[axis]]};
      const auto first = std::find(labels.begin(), labels.end(), labels[axis]) - labels.begin();
      if (Differ(shape[first], shape[axis]) || !BroadcastWith(size, {shape[axis]}).ok()) {
        return Invalid("axis ", axis, " of input ", slot, ", ", in[slot].ToString(),
                       ", differs from another axis of its label");
      }
      sizes[labels[axis]] = size[0];
    }
  }
  return sizes;
}

absl::StatusOr<EinsumLoops> ReadEinsumLoops(const Operands& in) {
  std::vector<Dims> inputs;
  std::vector<int> ranks;
  for (int slot = 0; slot < in.size(); ++slot) {
    ASSIGN_OR_RETURN(inputs.emplace_back(), in.dims(slot));
    ranks.push_back(static_cast<int>(inputs.back().size()));
  }
  ASSIGN_OR_RETURN(const Einsum einsum, ReadEinsum(in.node(), ranks));
  ASSIGN_OR_RETURN(const Shape sizes, EinsumLabelSizes(einsum, in));
  EinsumLoops loops;
  loops.output_rank = einsum.output_rank;
  ASSIGN_OR_RETURN(loops.sizes, RequireConstants(sizes, "the labels' sizes"));
  for (size_t slot = 0; slot < inputs.size(); ++slot) {
    const Dims dense = BroadcastStrides(inputs[slot], inputs[slot]);
    Dims& strides = loops.strides.emplace_back(sizes.size(), 0);
    for (size_t axis = 0; axis < dense.size(); ++axis) {
      strides[einsum.inputs[slot][axis]] += dense[axis];
    }
  }
  return loops;
}

absl::StatusOr<AttentionSizes<Dim>> ReadSymbolicAttention(const Operands& in) {
  const auto mismatch = [&] {
    return Invalid("query ", in[0].ToString(), ", key ", in[1].ToString(), " and value ",
                   in[2].ToString(), " do not fit each other or the numbers of heads");
  };
  const bool stored = in.node().domain == kPlanDomain;
  std::array<Shape, 3> qkv;  // As [batch, heads, length, size].
  for (int slot = 0; slot < 3; ++slot) {
    if (!in[slot].shape || in[slot].shape->size() != in[0].shape->size()) return mismatch();
    const Shape& shape = qkv[slot] = *in[slot].shape;
    if (shape.size() == 3 && !stored) {
      const int64_t heads = in.node().GetInt(slot == 0 ? "q_num_heads" : "kv_num_heads", 0);
      if (heads < 1 || Differ(FloorMod(shape[2], heads), 0)) return mismatch();
      qkv[slot] = Shape{shape[0], heads, shape[1], FloorDiv(shape[2], heads)};
    } else if (shape.size() != 4) {
      return mismatch();
    } else if (stored && slot > 0) {
      qkv[slot] = Shape{shape[1], shape[2], shape[0], shape[3]};
    }
  }
  const auto& [q, k, v] = qkv;
  if (Differ(q[0], k[0]) || Differ(q[0], v[0]) || Differ(k[1], v[1]) || Differ(k[2], v[2]) ||
      Differ(q[3], k[3]) || k[1] == 0 || Differ(FloorMod(q[1], k[1]), 0)) {
    return mismatch();
  }
  AttentionSizes<Dim> sizes{in[0].shape->size() == 3, q[0], q[1], k[1], q[2], k[2], 0, q[3], v[3]};
  RETURN_IF_ERROR(CheckAttentionExtras(in, sizes));
  return sizes;
}

bool HasShortMask(const Node& attention) {
  return attention.domain == kPlanDomain ? attention.GetInt("short_mask", 0) != 0
                                         : attention.opset() >= 24;
}

absl::StatusOr<AttentionSizes<int64_t>> ReadAttention(const Operands& in) {
  ASSIGN_OR_RETURN(const AttentionSizes<Dim> s, ReadSymbolicAttention(in));
  ASSIGN_OR_RETURN(const Dims d,
                   RequireConstants({s.batch, s.query_heads, s.kv_heads, s.query_length,
                                     s.kv_length, s.past_length, s.head_size, s.value_size},
                                    "the sizes"));
  return AttentionSizes<int64_t>{s.packed, d[0], d[1], d[2], d[3], d[4], d[5], d[6], d[7]};
}

}  // namespace onnxopt

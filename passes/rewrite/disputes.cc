#include "passes/rewrite/disputes.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "ir/ops/resize.h"
#include "ir/shapes/walker.h"
#include "ir/support/op_list.h"
#include "onnxopt/elements.h"
#include "passes/manager/analyses.h"

namespace onnxopt {
namespace {

using Finding = std::optional<Dispute>;

Finding OverElements(bool found, std::string_view subject) {
  return found ? Finding({Dispute::Over::kElements, subject}) : std::nullopt;
}
Dispute OverSizes(std::string_view subject) { return {Dispute::Over::kSizes, subject}; }

int64_t Along(const Node& node, std::string_view attribute, size_t axis, int64_t fallback) {
  const absl::Span<const int64_t> values = node.GetInts(attribute);
  return axis < values.size() ? values[axis] : fallback;
}

// Whether a stride may step over pixels that no window covers.
bool StrideMayExceedWindow(const Operands& in, int filter_slot) {
  const Node& node = in.node();
  const std::optional<Shape>& filter = in[filter_slot].shape;
  for (size_t axis = 0; axis < node.GetInts("strides").size(); ++axis) {
    const bool known = filter && axis + 2 < filter->size();
    const Dim size =
        Along(node, "kernel_shape", axis, known ? (*filter)[axis + 2].lower_bound() : 1);
    const Dim span = (size - 1) * Along(node, "dilations", axis, 1) + 1;
    if (Below(span + Along(node, "output_padding", axis, 0), Along(node, "strides", axis, 1))) {
      return true;
    }
  }
  return false;
}

Finding DisputeWindow(const Operands& in) {
  const Node& node = in.node();
  const std::string_view padding = node.GetString("auto_pad", "NOTSET");
  const bool same = padding.starts_with("SAME");
  const bool ceil = node.GetInt("ceil_mode", 0) != 0;
  const bool pools = node.op.ends_with("Pool");
  const auto any = [&](std::string_view name, auto test) {
    return std::ranges::any_of(node.GetInts(name), test);
  };
  if (any("pads", [](int64_t pad) { return pad < 0; })) return OverSizes("negative pads");
  if (same && pools && any("dilations", [](int64_t step) { return step > 1; })) {
    return OverSizes("SAME padding of a dilated pool");
  }
  if (same && StrideMayExceedWindow(in, node.op == "QLinearConv" ? 3 : 1)) {
    constexpr std::string_view kSubject = "SAME padding with a stride over the kernel";
    return node.op == "ConvTranspose" || ceil ? OverSizes(kSubject) : OverElements(true, kSubject);
  }
  if (!pools) return std::nullopt;
  if (ceil && (padding == "VALID" || (in.opset() < 22 && LastWindowMayLieInPadding(node)))) {
    return OverSizes("the last window under ceil_mode");
  }
  return OverElements(ceil && in.opset() < 19 && node.GetInt("count_include_pad", 0) != 0,
                      "how the last window counts under ceil_mode");
}

Finding DisputeResize(const Operands& in) {
  const Node& node = in.node();
  const std::string_view coordinates = node.GetString("coordinate_transformation_mode", "");
  const bool aligns = coordinates == "align_corners" || coordinates == "pytorch_half_pixel";
  if (coordinates == "tf_crop_and_resize") {
    return in.has(3) ? OverElements(true, "cropping") : OverSizes("the size of a scaled crop");
  }
  if (in.has(3)) return std::nullopt;
  const int slot = in.opset() < 11 ? 1 : 2;
  std::optional<std::vector<double>> scales = in.Reals(slot);
  if (const auto* attribute = node.Get<std::vector<float>>("scales")) {
    scales.emplace(attribute->begin(), attribute->end());
  }
  if (!scales) return OverElements(coordinates == "align_corners", "align_corners with scales");
  const int64_t rank = in[0].shape ? std::ssize(*in[0].shape) : 0;
  Finding finding;
  for (int64_t i = 0; i < std::ssize(*scales); ++i) {
    const double scale = (*scales)[i];
    int64_t axis = Along(node, "axes", i, i);
    axis += axis < 0 ? rank : 0;
    const auto size = axis >= 0 && axis < rank ? (*in[0].shape)[axis].constant() : std::nullopt;
    const double length = static_cast<double>(size.value_or(1)) * scale;
    if (size && std::floor(length) != std::floor(static_cast<float>(length))) {
      return OverSizes("the precision in which a size is scaled");
    }
    const bool unchanged = size && scale != 1 && std::floor(length) == static_cast<double>(*size);
    const bool fractional = length != std::floor(length);
    if (unchanged ||
        (aligns && fractional && (coordinates == "align_corners" || length < 2 * scale))) {
      finding = OverElements(true, "a scale that gives a fractional length");
    }
  }
  return finding;
}

// Floats are added up in ONNX Runtime and multiplied in ONNX, which agree only where both are
// exact.
Finding DisputeRange(const Operands& in) {
  const absl::StatusOr<double> start = in.Real(0);
  const absl::StatusOr<double> limit = in.Real(1);
  const absl::StatusOr<double> delta = in.Real(2);
  if (!start.ok() || !limit.ok() || !delta.ok()) return std::nullopt;
  bool exact = false;
  if (IsFloat(in[0].dtype)) {
    int exponent = 0;
    std::frexp(std::abs(*start) + std::abs(*limit) + std::abs(*delta), &exponent);
    const double unit = std::ldexp(1, exponent - (in[0].dtype == DType::kFloat64 ? 53 : 24));
    exact = std::ranges::all_of(std::array{*start, *limit, *delta},
                                [&](double value) { return std::fmod(value, unit) == 0; });
  } else {
    exact = std::abs(*limit - *start) < std::ldexp(1, std::min(BitWidth(in[0].dtype) - 1, 53));
  }
  return exact ? Finding() : OverSizes("a range whose steps round or overflow");
}

Finding DisputeSlice(const Operands& in) {
  if (!in.has(4)) return std::nullopt;
  const Shape ends = in.Ints(2).values.value_or(Shape());
  const Shape steps = in.Ints(4).values.value_or(Shape());
  for (size_t i = 0; i < std::min(ends.size(), steps.size()); ++i) {
    const bool largest = ends[i] == Dim::kNoUpper || ends[i] == std::numeric_limits<int32_t>::max();
    if (largest && steps[i].lower_bound() < 0) return OverSizes("a backward slice to the end");
  }
  return std::nullopt;
}

Finding DisputePad(const Operands& in) {
  const std::string_view mode = in.node().GetString("mode", "constant");
  const Shape pads = in.Ints(1, "pads").values.value_or(Shape());
  if (mode == "constant" || !in[0].shape) return std::nullopt;
  const Shape& shape = *in[0].shape;
  for (size_t i = 0; i < pads.size(); ++i) {
    // Named axes are not looked up, so any axis may be the padded one.
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (!in.has(3) && axis != i % shape.size()) continue;
      if (Below(pads[i], 0) ||
          (mode != "edge" && Below(0, pads[i]) && AtMost(shape[axis], pads[i]))) {
        return OverElements(true, "pads that crop, or that are wider than the axis");
      }
    }
  }
  return std::nullopt;
}

Finding DisputeOrder(const Operands& in) {
  if (in[0].dtype != DType::kInt64 || !IsAmong(in.node().op, kMisorderingInt64))
    return std::nullopt;
  absl::flat_hash_set<int64_t> tops = {0};  // All but the low 31 bits.
  if (in.node().op == "Clip") tops.insert({Dim::kNoUpper >> 31, -Dim::kNoUpper >> 31});
  for (int slot = 0; slot < in.size(); ++slot) {
    if (const std::optional<Tensor>& tensor = in[slot].constant; tensor && tensor->has_data()) {
      for (int64_t i = 0; IsInteger(tensor->dtype()) && i < tensor->size(); ++i) {
        tops.insert(LoadInt64(tensor->dtype(), tensor->data(), i) >> 31);
      }
    } else if (in[slot].elements) {
      for (const Dim& element : *in[slot].elements)
        tops.insert(element.constant().value_or(0) >> 31);
    }
  }
  return OverElements(
      std::ranges::any_of(tops, [&](int64_t top) { return tops.contains(top ^ 1); }),
      "the order of integers that differ in their 32nd bit");
}

Finding DisputeReduction(const Operands& in) {
  if (in[0].shape && std::ranges::count(*in[0].shape, Dim(0)) > 0) {
    return Dispute{Dispute::Over::kRank, "the reduction of an empty tensor"};
  }
  return DisputeOrder(in);
}

Finding DisputeAttention(const Operands& in) {
  const Node& node = in.node();
  const bool hides[] = {node.GetInt("is_causal", 0) != 0, in.has(3), in.has(6)};
  if (std::ranges::count(hides, true) > 1) {
    return OverElements(true, "a query from which two masks together hide every key");
  }
  return OverElements(node.GetFloat("softcap", 0) != 0 || node.output(3) != nullptr,
                      "the order of the cap and the mask, and the scores that are handed out");
}

// Those whose dispute one condition tells.
Finding DisputeOthers(const Operands& in) {
  const Node& node = in.node();
  const std::string& op = node.op;
  if (op == "NonZero" && in[0].shape && in[0].shape->empty()) return OverSizes("a scalar's axes");
  if (op == "SplitToSequence" && in.has(1) && node.GetInt("keepdims", 1) == 0) {
    return Dispute{Dispute::Over::kRank, "keepdims beside a split"};
  }
  if (op == "DFT" && node.GetInt("inverse", 0) != 0 && node.GetInt("onesided", 0) != 0) {
    return OverSizes("the inverse of a one-sided transform");
  }
  if (op == "OneHot") return OverElements(in.opset() < 11, "a negative index before opset 11");
  if (op == "MaxUnpool") return OverElements(in.has(2), "indices beside an output_shape");
  if (op == "RoiAlign") return OverElements(node.GetString("mode", "avg") == "max", "mode max");
  if (op == "Dropout") {
    const bool read = node.output(1) != nullptr && !node.output(1)->uses().empty();
    return OverElements(in.opset() < 12 && read, "the mask before opset 12");
  }
  if (IsAmong(op, "RNN GRU LSTM")) {
    const auto* names = node.Get<std::vector<std::string>>("activations");
    const auto plain = [](const std::string& name) { return IsAmong(name, "Sigmoid Tanh Relu"); };
    return OverElements(names != nullptr && !std::ranges::all_of(*names, plain),
                        "the parameters of activations");
  }
  return std::nullopt;
}

class AgreedWalker : public Walker {
  void RefineNode(const Node& /*node*/, Site& site, Frame& /*frame*/) override {
    const Finding finding = FindDispute(site);
    for (int slot = 0; finding && slot < site.num_outputs(); ++slot) {
      Fact* fact = site.output(slot);
      if (fact == nullptr) continue;
      fact->elements.reset();
      fact->constant.reset();
      if (finding->over == Dispute::Over::kRank) fact->shape.reset();
      if (finding->over != Dispute::Over::kSizes || !fact->shape) continue;
      for (Dim& size : *fact->shape) size = Dim::Unknown();
    }
  }
};

}  // namespace

std::optional<Dispute> FindDispute(const Operands& in) {
  using Table = absl::flat_hash_map<std::string_view, Finding (*)(const Operands&)>;
  static const Table* const kTable = [] {
    auto* table = new Table;
    const auto add = [&](std::string_view ops, Finding (*find)(const Operands&)) {
      for (const std::string_view op : absl::StrSplit(ops, ' ')) table->emplace(op, find);
    };
    add("AveragePool Conv ConvInteger ConvTranspose LpPool MaxPool QLinearConv", DisputeWindow);
    add("Resize Upsample", DisputeResize);
    add("Range", DisputeRange);
    add("Slice", DisputeSlice);
    add("Pad", DisputePad);
    add("ArgMax ArgMin ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean "
        "ReduceMin ReduceProd ReduceSum ReduceSumSquare",
        DisputeReduction);
    add(kMisorderingInt64, DisputeOrder);  // Its reductions keep their entry.
    add("Attention", DisputeAttention);
    add("DFT Dropout GRU LSTM MaxUnpool NonZero OneHot RNN RoiAlign SplitToSequence",
        DisputeOthers);
    return table;
  }();
  if (!in.node().domain.empty()) return std::nullopt;
  const auto found = kTable->find(in.node().op);
  return found != kTable->end() ? found->second(in) : std::nullopt;
}

bool LastWindowMayLieInPadding(const Node& pool) {
  if (pool.GetInt("ceil_mode", 0) == 0) return false;
  const absl::Span<const int64_t> kernel = pool.GetInts("kernel_shape");
  for (size_t axis = 0; axis < kernel.size(); ++axis) {
    const Dim span = (Dim(kernel[axis]) - 1) * Along(pool, "dilations", axis, 1) + 1;
    const Dim room = span - Along(pool, "pads", kernel.size() + axis, 0);
    if (Below(room, Along(pool, "strides", axis, 1))) return true;
  }
  return false;
}

absl::StatusOr<std::shared_ptr<const Shapes>> AgreedFacts(const Model& model,
                                                          PassContext& context) {
  ASSIGN_OR_RETURN(std::shared_ptr<const Shapes> all, context.analyses().Symbolic(model));
  // Most models have no dispute, and share their facts with the passes that follow.
  bool disputed = false;
  ForEachNode(model.graph(), [&](const Node& node) {
    disputed = disputed || FindDispute({node, *all}) || model.FindFunction(node) != nullptr;
  });
  if (!disputed) return all;
  ASSIGN_OR_RETURN(Shapes agreed, AgreedWalker().InferModel(model, {}, OnError::kGoOn));
  return std::make_shared<Shapes>(std::move(agreed));
}

}  // namespace onnxopt

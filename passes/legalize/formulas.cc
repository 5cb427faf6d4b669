// Each formula holds for every input, NaN, infinities and empty tensors included. Those that do
// arithmetic on floats differ from a kernel only by rounding.
#include <limits>
#include <numeric>

#include "ir/ops/elementwise.h"
#include "ir/support/op_list.h"
#include "onnxopt/elements.h"
#include "onnxopt/operands.h"
#include "passes/legalize/rewrites.h"
#include "passes/rewrite/disputes.h"

namespace onnxopt {
namespace {

// The largest table that a formula may add to the model.
constexpr int64_t kMaxTableElements = 1 << 18;
// The most axes that a formula names of a tensor whose rank is unknown.
constexpr int64_t kMaxUnknownAxes = 64;

// A formula returns the node's first result, or null where it does not apply.
class Formulas {
 public:
  Formulas(const Node& node, const Shapes& shapes, Draft& draft)
      : node_(node), in_(node, shapes), draft_(draft), x_(draft.input(0)), dtype_(in_[0].dtype) {}

  // The results after the first, of a formula that has been built.
  const std::vector<Value*>& further_results() const { return further_results_; }

  Value* Logic() {
    const auto number = [&](int slot) { return draft_.Cast(draft_.input(slot), DType::kInt32); };
    if (node_.op == "Not") {
      return draft_.Cast(Op("Sub", draft_.Scalar(DType::kInt32, 1), number(0)), DType::kBool);
    }
    if (!in_.has(1)) return nullptr;
    Value* a = number(0);
    Value* b = number(1);
    const char* op = node_.op == "Or" ? "Add" : "Sub";
    return draft_.Cast(Op(node_.op == "And" ? "Mul" : op, a, b), DType::kBool);
  }

  Value* Equal() {
    Value* y = draft_.input(1);
    if (dtype_ == DType::kBool) return Op("Not", Op("Xor", x_, y));
    Value* at_least = Op("GreaterOrEqual", x_, y);
    return Op("And", at_least, Op("LessOrEqual", x_, y));
  }

  Value* Extreme() {
    Value* best = x_;
    for (int slot = 1; slot < in_.size(); ++slot) {
      Value* next = draft_.input(slot);
      // A NaN in `next` loses the comparison and so is chosen; one in `best` needs its own test.
      Value* chosen = Where(Op(node_.op == "Max" ? "Greater" : "Less", best, next), best, next);
      best = IsFloat(dtype_) ? Where(Op("Equal", best, best), chosen, best) : chosen;
    }
    return best;
  }

  Value* IsNaN() { return Op("Not", Op("Equal", x_, x_)); }

  Value* IsInf() {
    constexpr double kInfinity = std::numeric_limits<double>::infinity();
    const bool negative = node_.GetInt("detect_negative", 1) != 0;
    const bool positive = node_.GetInt("detect_positive", 1) != 0;
    if (negative && positive) return Op("Equal", Op("Abs", x_), kInfinity);
    return negative || positive ? Op("Equal", x_, positive ? kInfinity : -kInfinity) : nullptr;
  }

  Value* Sign() {
    Value* unless_positive = Where(Op("Less", x_, 0.0), Number(-1), x_);
    return Where(Op("Greater", x_, 0.0), Number(1), unless_positive);
  }

  Value* Round() {
    Value* floor = Op("Floor", x_);
    Value* fraction = Op("Sub", x_, floor);
    Value* even = Op("Mul", Op("Ceil", Op("Mul", floor, 0.5)), 2.0);
    Value* nearest = Where(Op("Greater", fraction, 0.5), Op("Ceil", x_), floor);
    return Where(Op("Equal", fraction, 0.5), even, nearest);
  }

  Value* Sum() {
    Value* sum = x_;
    for (int slot = 1; slot < in_.size(); ++slot) sum = Op("Add", sum, draft_.input(slot));
    return node_.op == "Mean" ? Op("Div", sum, static_cast<double>(in_.size())) : sum;
  }

  Value* PRelu() {
    Value* negative = Op("Less", x_, 0.0);
    return Where(negative, Op("Mul", x_, draft_.input(1)), x_);
  }

  Value* Clip() {
    const ClipBounds bounds = ReadClip(node_);
    const auto read = [&](const ClipBound& bound, double sign) -> Value* {
      if (bound.slot) return draft_.input(*bound.slot);
      if (bound.value) return Number(*bound.value);
      return IsFloat(dtype_) ? Number(sign * ClipLimit(node_, dtype_)) : nullptr;
    };
    Value* y = x_;
    if (Value* low = read(bounds.low, -1)) y = Where(Op("Less", y, low), low, y);
    if (Value* high = read(bounds.high, 1)) y = Where(Op("Less", high, y), high, y);
    return y;
  }

  // ONNX's body, alpha * Elu(x / alpha), overflows with x / alpha and takes alpha to be positive.
  Value* Celu() {
    const float alpha = node_.GetFloat("alpha", 1);
    Value* below = Scale(Op("Sub", Op("Exp", Op("Div", x_, alpha)), 1.0), alpha);
    return Where(Op("Less", x_, 0.0), below, x_);
  }

  Value* Selu() {
    Value* below = Scale(Op("Sub", Op("Exp", x_), 1.0), node_.GetFloat("alpha", 1.67326319F));
    return Scale(Where(Op("Less", x_, 0.0), below, x_), node_.GetFloat("gamma", 1.05070102F));
  }

  Value* ReduceL2() {
    Value* squares = Op("Mul", x_, x_);
    const IntList axes = in_.Ints(1, "axes");
    if (axes.given && !axes.constants()) return nullptr;
    const Dims listed = axes.constants().value_or(Dims());
    if (listed.empty() && node_.GetInt("noop_with_empty_axes", 0) != 0) return Op("Sqrt", squares);
    Value* sum = listed.empty()
                     ? Op("ReduceSum", squares)
                     : draft_.AlongAxes("ReduceSum", squares, {listed.begin(), listed.end()});
    sum->producer()->SetAttribute({"keepdims", node_.GetInt("keepdims", 1)});
    return Op("Sqrt", sum);
  }

  // A tensor of zeros has no range, and gets the scale 1.
  Value* DynamicQuantize() {
    if (rank() < 1) return nullptr;
    const auto extreme = [&](const std::string& op) {
      Value* found = draft_.AlongAxes("Reduce" + op, x_, Range(0, rank()));
      found->producer()->SetAttribute({"keepdims", int64_t{0}});
      return Op(op, found, 0.0);
    };
    Value* least = extreme("Min");
    Value* range = Op("Sub", extreme("Max"), least);
    Value* is_wide = Op("Greater", range, 0.0);
    Value* step = Op("Div", range, 255.0);
    Value* scale = Where(is_wide, step, Number(1));
    Value* position = Op("Min", Op("Div", Op("Neg", least), scale), 255.0);
    Value* zero = draft_.Cast(Op("Round", position), DType::kUint8);
    further_results_ = {scale, zero};
    return draft_.Add("QuantizeLinear", {x_, scale, zero});
  }

  Value* Reciprocal() { return Op("Div", Number(1), x_); }
  Value* Neg() { return Op("Mul", x_, -1.0); }
  Value* Sigmoid() { return Op("Reciprocal", Op("Add", Op("Exp", Op("Neg", x_)), 1.0)); }

  Value* Tan() {
    Value* sine = Op("Sin", x_);
    return Op("Div", sine, Op("Cos", x_));
  }

  // ONNX's log(1 + exp(x)) overflows from x = 89, and is 0 from x = -17 down. What the sum rounds
  // away comes back through the logarithm's slope.
  Value* Softplus() {
    Value* small = Op("Exp", Op("Neg", Op("Abs", x_)));
    Value* sum = Op("Add", small, 1.0);
    Value* lost = Op("Div", Op("Sub", small, Op("Sub", sum, 1.0)), sum);
    Value* rest = Op("Add", Op("Log", sum), lost);
    return Op("Add", Op("Relu", x_), rest);
  }

  Value* Gemm() {
    Value* a = node_.GetInt("transA", 0) != 0 ? Op("Transpose", x_) : x_;
    Value* b = node_.GetInt("transB", 0) != 0 ? Op("Transpose", draft_.input(1)) : draft_.input(1);
    Value* product = Scale(Op("MatMul", a, b), node_.GetFloat("alpha", 1));
    const float beta = node_.GetFloat("beta", 1);
    return in_.has(2) && beta != 0 ? Op("Add", product, Scale(draft_.input(2), beta)) : product;
  }

  Value* Einsum() { return ExpandEinsum(in_, draft_); }

  Value* GlobalPool() {
    if (rank() < 3) return nullptr;
    const auto reduce = [&](const char* op, Value* x) {
      return draft_.AlongAxes(op, x, Range(2, rank()));
    };
    if (node_.op == "GlobalAveragePool") return reduce("ReduceMean", x_);
    // A runtime's ReduceMax may pass over a NaN, and its ReduceSum cannot.
    Value* nan_or_zero = reduce("ReduceSum", Where(Op("Equal", x_, x_), Number(0), x_));
    return Op("Sub", reduce("ReduceMax", x_), nan_or_zero);
  }

  Value* LayerNorm() {
    const int64_t given = node_.GetInt("axis", -1);
    const bool from_end = rank() < 0 && given < 0 && given >= -kMaxUnknownAxes;
    const int64_t axis = given < 0 && !from_end ? given + rank() : given;
    if ((!from_end && (axis < 0 || axis >= rank())) || in_[1].dtype != dtype_) return nullptr;
    const std::vector<int64_t> axes = Range(axis, from_end ? 0 : rank());
    Value* normal = node_.op == "RMSNormalization" ? DivideByRoot(x_, axes) : Standardize(x_, axes);
    Value* scaled = Op("Mul", normal, draft_.input(1));
    return in_.has(2) ? Op("Add", scaled, draft_.input(2)) : scaled;
  }

  Value* InstanceNorm() {
    if (rank() < 3 || !in_.has(1) || !in_.has(2)) return nullptr;
    return ScaleChannels(Standardize(x_, Range(2, rank())));
  }

  Value* GroupNorm() {
    const int64_t groups = node_.GetInt("num_groups", 0);
    if (node_.opset() < 21 || rank() < 2 || groups < 1 || !in_.has(1) || !in_.has(2))
      return nullptr;
    Value* grouped = Standardize(Op("Reshape", x_, draft_.Ints({0, groups, -1})), {2});
    return ScaleChannels(Op("Reshape", grouped, Op("Shape", x_)));
  }

  Value* BatchNorm() {
    if (rank() < 2 || in_.size() != 5 || node_.GetInt("spatial", 1) == 0) return nullptr;
    if (node_.GetInt("training_mode", 0) != 0) return nullptr;
    Value* centred = Op("Sub", x_, ByChannel(3));
    return ScaleChannels(DivideByDeviation(centred, ByChannel(4), Epsilon()));
  }

  Value* ConstantOfShape() {
    const Tensor* value = node_.Get<Tensor>("value");
    if (value != nullptr && value->size() != 1) return nullptr;
    Value* scalar =
        value ? draft_.Constant(value->Reshaped({})) : draft_.Scalar(DType::kFloat32, 0);
    return Op("Expand", scalar, x_);
  }

  Value* OneHot() {
    const absl::StatusOr<double> classes = in_.Real(1);
    const std::optional<std::vector<double>> values = in_.Reals(2);
    const bool fits = classes.ok() && *classes >= 1 && *classes <= kMaxTableElements;
    const bool exact = values && values->size() == 2 &&
                       std::max(std::abs((*values)[0]), std::abs((*values)[1])) < 0x1p53;
    if (!fits || !exact || rank() < 0) return nullptr;
    if (dtype_ != DType::kInt32 && dtype_ != DType::kInt64) return nullptr;
    const auto depth = static_cast<int64_t>(*classes);
    const int64_t given = node_.GetInt("axis", -1);
    const int64_t axis = given < 0 ? given + rank() + 1 : given;
    if (axis < 0 || axis > rank()) return nullptr;

    Value* index = draft_.AlongAxes("Unsqueeze", x_, {axis});
    Dims dims(rank() + 1 - axis, 1);
    dims[0] = depth;
    const auto matches = [&](int64_t first) {
      std::vector<double> positions(depth);
      std::iota(positions.begin(), positions.end(), static_cast<double>(first));
      return Op("Equal", index, draft_.Constant(dtype_, dims, positions));
    };
    Value* from_start = matches(0);
    Value* hot = Op("Or", from_start, matches(-depth));
    Value* on = draft_.Scalar(in_[2].dtype, (*values)[1]);
    return Where(hot, on, draft_.Scalar(in_[2].dtype, (*values)[0]));
  }

  Value* Trilu() {
    const auto diagonal = in_.has(1) ? in_.Int(1) : absl::StatusOr<int64_t>(0);
    const int64_t rows = SizeOf(rank() - 2);
    const int64_t columns = SizeOf(rank() - 1);
    if (!diagonal.ok() || rows < 1 || columns < 1 || rows > kMaxTableElements / columns) {
      return nullptr;
    }
    const bool upper = node_.GetInt("upper", 1) != 0;
    std::vector<double> keep(rows * columns);
    for (int64_t i = 0; i < rows * columns; ++i) {
      const int64_t above = i % columns - i / columns;
      keep[i] = (upper ? above >= *diagonal : above <= *diagonal) ? 1 : 0;
    }
    Value* mask = draft_.Constant(DType::kBool, {rows, columns}, keep);
    return Where(mask, x_, Number(0));
  }

  // The last extreme is the first one of the reversed axis.
  Value* LastExtreme() {
    const int64_t given = node_.GetInt("axis", 0);
    const int64_t axis = given < 0 ? given + rank() : given;
    if (node_.GetInt("select_last_index", 0) == 0 || SizeOf(axis) < 1) return nullptr;
    const auto slice = [&](Value* x, int64_t start, int64_t end, int64_t step) {
      return draft_.Add("Slice", {x, draft_.Ints({start}), draft_.Ints({end}), draft_.Ints({axis}),
                                  draft_.Ints({step})});
    };
    const auto last_of = [&](Value* x) {
      Node& first = draft_.AddLike(node_, {slice(x, -1, -SizeOf(axis) - 1, -1)});
      first.RemoveAttribute("select_last_index");
      const auto last = static_cast<double>(SizeOf(axis) - 1);
      return Op("Sub", draft_.Scalar(DType::kInt64, last), first.output());
    };
    if (!IsFloat(dtype_)) return last_of(x_);

    // ONNX Runtime passes over a NaN, unless it stands first, where nothing displaces it.
    const double sign = node_.op == "ArgMax" ? 1 : -1;
    Value* worst = Number(-sign * std::numeric_limits<double>::infinity());
    Value* numbers = Where(Op("Equal", x_, x_), x_, worst);
    Value* extreme = draft_.AlongAxes(sign > 0 ? "ReduceMax" : "ReduceMin", numbers, {axis});
    Value* index = last_of(Where(Op("Equal", x_, extreme), Number(sign), Number(0)));
    Value* head = slice(x_, 0, 1, 1);
    if (node_.GetInt("keepdims", 1) == 0) head = draft_.AlongAxes("Squeeze", head, {axis});
    return Op("Mul", index, draft_.Cast(Op("Equal", head, head), DType::kInt64));
  }

  Value* MoveBlocks() {
    const int64_t b = node_.GetInt("blocksize", 0);
    const int64_t c = SizeOf(1);
    const int64_t h = SizeOf(2);
    const int64_t w = SizeOf(3);
    if (rank() != 4 || b < 1 || b > kMaxTableElements || std::min({c, h, w}) < 1) return nullptr;
    const auto shuffle = [&](const Dims& split, std::vector<int64_t> order, const Dims& joined) {
      Value* blocks = Op("Reshape", x_, draft_.Ints(split));
      Value* moved = draft_.Add("Transpose", {blocks}, {{"perm", std::move(order)}});
      return Op("Reshape", moved, draft_.Ints(joined));
    };
    const std::string_view mode = node_.GetString("mode", "DCR");
    if (node_.op == "SpaceToDepth") {
      if (mode != "DCR") return nullptr;
      return shuffle({0, c, h / b, b, w / b, b}, {0, 3, 5, 1, 2, 4}, {0, c * b * b, h / b, w / b});
    }
    const Dims result = {0, c / b / b, h * b, w * b};
    return mode == "DCR" ? shuffle({0, b, b, c / b / b, h, w}, {0, 3, 4, 1, 5, 2}, result)
                         : shuffle({0, c / b / b, b, b, h, w}, {0, 1, 4, 2, 5, 3}, result);
  }

 private:
  static std::vector<int64_t> Range(int64_t first, int64_t last) {
    std::vector<int64_t> values(last - first);
    std::iota(values.begin(), values.end(), first);
    return values;
  }

  // Both are of the first input, and -1 where unknown.
  int64_t rank() const { return in_[0].shape ? std::ssize(*in_[0].shape) : -1; }
  int64_t SizeOf(int64_t axis) const {
    return axis >= 0 && axis < rank() ? (*in_[0].shape)[axis].constant().value_or(-1) : -1;
  }

  Value* Number(double value) { return draft_.Scalar(dtype_, value); }
  Value* Op(std::string op, Value* a) { return draft_.Add(std::move(op), {a}); }
  Value* Op(std::string op, Value* a, Value* b) { return draft_.Add(std::move(op), {a, b}); }
  Value* Op(std::string op, Value* a, double b) { return Op(std::move(op), a, Number(b)); }
  Value* Where(Value* test, Value* a, Value* b) { return draft_.Add("Where", {test, a, b}); }
  Value* Scale(Value* value, double factor) {
    return factor == 1 ? value : Op("Mul", value, factor);
  }

  // The mean of squares less the squared mean would cancel badly. The second centring takes away
  // what the first mean rounded by, which a constant row would otherwise be scaled up from.
  Value* Standardize(Value* value, const std::vector<int64_t>& axes) {
    const auto centre = [&](Value* x) {
      return Op("Sub", x, draft_.AlongAxes("ReduceMean", x, axes));
    };
    return DivideByRoot(centre(centre(value)), axes);
  }
  // The root of the mean square. Large rows are scaled down first, or their squares could overflow.
  Value* DivideByRoot(Value* value, const std::vector<int64_t>& axes) {
    Value* size = Op("Add", draft_.AlongAxes("ReduceMean", Op("Abs", value), axes), 1.0);
    Value* most = Number(dtype_ == DType::kFloat32 ? 0x1p100 : 0x1p1000);
    Value* unit = Where(Op("Less", size, most), size, most);
    Value* scaled = Op("Div", value, unit);
    Value* square = draft_.AlongAxes("ReduceMean", Op("Mul", scaled, scaled), axes);
    return DivideByDeviation(scaled, square, Op("Div", Op("Div", Epsilon(), unit), unit));
  }
  Value* DivideByDeviation(Value* centred, Value* variance, Value* epsilon) {
    return Op("Div", centred, Op("Sqrt", Op("Add", variance, epsilon)));
  }
  Value* Epsilon() { return Number(node_.GetFloat("epsilon", 1e-5F)); }
  Value* ByChannel(int slot) {
    if (rank() == 2) return draft_.input(slot);
    return draft_.AlongAxes("Unsqueeze", draft_.input(slot), Range(1, rank() - 1));
  }
  Value* ScaleChannels(Value* value) {
    Value* scaled = Op("Mul", value, ByChannel(1));
    return Op("Add", scaled, ByChannel(2));
  }

  const Node& node_;
  const Operands in_;
  Draft& draft_;
  Value* x_;
  DType dtype_;
  std::vector<Value*> further_results_;
};

enum class Over : uint8_t {
  kNumbers,     // It only moves, compares or selects.
  kFloats,      // Exact in any precision.
  kWideFloats,  // It rounds more than once.
};

struct Formula {
  std::string_view ops;
  Over over;
  Value* (Formulas::*build)();
};

constexpr Formula kFormulas[] = {
    {"And Or Xor Not", Over::kNumbers, &Formulas::Logic},
    {"Equal", Over::kNumbers, &Formulas::Equal},
    {"Max Min", Over::kNumbers, &Formulas::Extreme},
    {"Clip", Over::kNumbers, &Formulas::Clip},
    {"ConstantOfShape", Over::kNumbers, &Formulas::ConstantOfShape},
    {"OneHot", Over::kNumbers, &Formulas::OneHot},
    {"Trilu", Over::kNumbers, &Formulas::Trilu},
    {"ArgMax ArgMin", Over::kNumbers, &Formulas::LastExtreme},
    {"DepthToSpace SpaceToDepth", Over::kNumbers, &Formulas::MoveBlocks},
    {"IsNaN", Over::kFloats, &Formulas::IsNaN},
    {"IsInf", Over::kFloats, &Formulas::IsInf},
    {"Sign", Over::kFloats, &Formulas::Sign},
    {"Round", Over::kFloats, &Formulas::Round},
    {"Reciprocal", Over::kFloats, &Formulas::Reciprocal},
    {"PRelu", Over::kFloats, &Formulas::PRelu},
    {"Neg", Over::kFloats, &Formulas::Neg},
    {"GlobalAveragePool GlobalMaxPool", Over::kFloats, &Formulas::GlobalPool},
    {"Einsum", Over::kFloats, &Formulas::Einsum},
    {"Sum Mean", Over::kWideFloats, &Formulas::Sum},
    {"Sigmoid", Over::kWideFloats, &Formulas::Sigmoid},
    {"Tan", Over::kWideFloats, &Formulas::Tan},
    {"Softplus", Over::kWideFloats, &Formulas::Softplus},
    {"Celu", Over::kWideFloats, &Formulas::Celu},
    {"Selu", Over::kWideFloats, &Formulas::Selu},
    {"ReduceL2", Over::kWideFloats, &Formulas::ReduceL2},
    {"DynamicQuantizeLinear", Over::kWideFloats, &Formulas::DynamicQuantize},
    {"GroupNormalization", Over::kWideFloats, &Formulas::GroupNorm},
    {"Gemm", Over::kWideFloats, &Formulas::Gemm},
    {"LayerNormalization RMSNormalization", Over::kWideFloats, &Formulas::LayerNorm},
    {"InstanceNormalization", Over::kWideFloats, &Formulas::InstanceNorm},
    {"BatchNormalization", Over::kWideFloats, &Formulas::BatchNorm},
};

bool Covers(Over over, DType dtype) {
  if (dtype == DType::kFloat32 || dtype == DType::kFloat64) return true;
  return over == Over::kNumbers ? IsNumeric(dtype) : over == Over::kFloats && IsHalf(dtype);
}

}  // namespace

std::optional<Draft> ExpandByFormula(const Node& node, const Shapes& shapes, int opset) {
  if (node.input(0) == nullptr || node.output() == nullptr || FindDispute({node, shapes})) {
    return std::nullopt;
  }
  for (const Formula& formula : kFormulas) {
    if (!IsAmong(node.op, formula.ops)) continue;
    if (!Covers(formula.over, shapes[*node.input(0)].dtype)) break;
    Draft draft(node, shapes, opset);
    Formulas formulas(node, shapes, draft);
    std::vector<Value*> results = {(formulas.*formula.build)()};
    std::ranges::copy(formulas.further_results(), std::back_inserter(results));
    results.resize(node.num_outputs());
    for (int slot = 0; slot < node.num_outputs(); ++slot) {
      if (node.output(slot) == nullptr) {
        results[slot] = nullptr;
      } else if (results[slot] == nullptr) {
        return std::nullopt;
      }
    }
    draft.Return(results);
    return draft;
  }
  return std::nullopt;
}

}  // namespace onnxopt

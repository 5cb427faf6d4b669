#include "tests/support/random_graph.h"

#include <algorithm>
#include <initializer_list>
#include <random>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace onnxopt {
namespace {

using absl::StrCat;
using Names = std::vector<std::string>;

// Most values are float matrices. Two have one shape when their rows and columns are equal.
struct Matrix {
  std::string name;
  int rows = 1;  // A size, kInputRows, or a number below that for each size that data decides.
  int columns = 4;
};
constexpr int kInputRows = -1;

// No statement draws twice in one call's arguments, whose order of evaluation is the compiler's.
class Generator {
 public:
  Generator(uint64_t seed, bool has_range, bool is_spread = false)
      : random_(seed),
        has_range_(has_range),
        gpus_(is_spread ? 1 + static_cast<int>(seed / 4 % 4) : 0) {}

  RandomCase Generate() && {
    case_.dynamic = OneIn(2) || has_range_;
    case_.rows = Pick({1, 3, 8, 17, 40});
    Names inputs;
    for (int i = 0, count = 1 + Below(3); i < count; ++i) {
      const Matrix input = {StrCat("x", i),
                            case_.dynamic ? kInputRows : static_cast<int>(case_.rows),
                            Pick({4, 8, 16})};
      inputs.push_back(Declare(input, "n"));
      case_.columns[input.name] = input.columns;
      visible_.push_back(input);
      if (OneIn(6)) case_.options.io.push_back({input.name, Side::kGpu});
    }
    Names state_outputs;
    for (int i = 0, count = has_range_ ? Below(4) : 0; i < count; ++i) {
      const auto [input, output] = AddState(i);
      inputs.push_back(input);
      state_outputs.push_back(output);
    }
    Grow(3 + Below(14));

    Names outputs;
    for (int i = 0, count = 1 + Below(3); i < count; ++i) {
      const Matrix output = i == 0 ? visible_.back() : visible_[Below(visible_.size())];
      if (std::ranges::count(outputs, Declare(output)) > 0 || output.name[0] != 'v') continue;
      outputs.push_back(Declare(output));
      if (OneIn(6)) case_.options.io.push_back({output.name, Side::kGpu});
    }
    outputs.insert(outputs.end(), state_outputs.begin(), state_outputs.end());
    case_.graph =
        StrCat("g (", Join(inputs), ") => (", Join(outputs), ")\n",
               weights_.empty() ? "" : StrCat("<", Join(weights_), ">\n"), "{\n", text_, "}");
    ChooseOptions();
    if (gpus_ > 0) Spread();
    return std::move(case_);
  }

 private:
  int Below(size_t limit) { return static_cast<int>(random_() % limit); }
  bool OneIn(int count) { return Below(count) == 0; }
  template <typename T>
  T Pick(std::initializer_list<T> choices) {
    return choices.begin()[Below(choices.size())];
  }
  static std::string Join(const Names& names) { return absl::StrJoin(names, ", "); }
  std::string NewName() { return StrCat("v", next_name_++); }
  int NewRows() { return --data_rows_; }

  static std::string Declare(const Matrix& matrix, std::string_view dynamic = "?") {
    return StrCat("float[", matrix.rows > 0 ? StrCat(matrix.rows) : dynamic, ",", matrix.columns,
                  "] ", matrix.name);
  }

  void ChooseOptions() {
    Options& options = case_.options;
    options.targets = {Pick({"hip-amd", "hip-nvidia", "hip-amd", "cuda", "webgpu"})};
    options.placement = OneIn(12) ? Placement::kMinCost : Placement::kGpuFirst;
    options.optimize = OneIn(3);
    options.streams = 1 + Below(4);
    options.reuse = !OneIn(16);
    if (case_.dynamic && !OneIn(3)) options.dims["n"] = case_.rows;
    if (OneIn(4)) options.pins.push_back({Pin::By::kOp, Pick({"Add", "Reshape", "MatMul"}), "cpu"});
    if (!has_range_) return;
    options.dims.clear();
    // Without a limit, the session chooses ranges.
    if (!OneIn(4)) options.max_dims["n"] = case_.rows;
    if (!case_.state.empty()) options.state = {{"past*", "present*"}};
    if (has_cache_ && OneIn(2)) options.max_dims["p"] = (case_.rows + 3) * (case_.rows + 3);
  }

  void Spread() {
    Options& options = case_.options;
    options.targets = {Pick({"hip-amd", "hip-nvidia"})};
    options.streams = Pick({1, 1, 2, 3});
    if (!OneIn(5)) options.gpus = gpus_;
    for (IoRule& rule : options.io) {
      if (OneIn(2)) rule.gpu = Below(gpus_);
    }
    if (!case_.state.empty() && OneIn(6)) options.io.push_back({"past0", Side::kGpu, Below(gpus_)});
    if (case_.dynamic && !has_range_) options.dims["n"] = case_.rows;
    if (has_range_) options.max_dims["n"] = case_.rows;
    if (has_cache_) options.max_dims["p"] = (case_.rows + 3) * (case_.rows + 3);
    if (gpus_ == 1 || OneIn(2)) case_.squeeze = Pick({0.1, 0.3, 0.5, 0.7, 0.9});
  }

  // A value that is replaced, scattered into, or grown along either axis. Later nodes may read both
  // what it was and what it has become. Returns its input and its output, declared.
  std::pair<std::string, std::string> AddState(int index) {
    const std::string past = StrCat("past", index);
    const std::string present = StrCat("present", index);
    const int columns = Pick({4, 8, 16});
    const int kind = Below(4);
    const auto matrix = [&](const std::string& name, int rows) {
      if (kind == 1) return Matrix{Op("Squeeze", {name, Ints({0})}), 8, columns};
      return Matrix{Op(kind == 3 ? "Transpose" : "Identity", {name}), kind == 0 ? 1 : rows,
                    columns};
    };
    const bool reads_before = OneIn(2);
    if (reads_before) visible_.push_back(matrix(past, NewRows()));
    Grow(Below(4));
    const Matrix source = Any();
    std::string fresh = Op("Tanh", {Op("MatMul", {source.name, Floats(source.columns, columns)})});
    if (kind < 2) {
      fresh = Op("Sin", {Op("ReduceSum", {fresh, Ints({0})})});
    } else if (source.rows != kInputRows) {
      fresh = Op("Slice", {fresh, Ints({0}), Ints({2})});
    }
    std::string call;
    if (kind == 0) {
      call = StrCat("Sub (", fresh, ", ", past, ")");
    } else if (kind == 1) {
      const std::string row = Op("Unsqueeze", {fresh, Ints({0})});
      call = StrCat("TensorScatter (", past, ", ", row, ", ",
                    Op("Unsqueeze", {SmallCount(), Ints({0})}), ")");
    } else {
      call = StrCat("Concat <axis = ", kind - 2, "> (", past, ", ",
                    kind == 3 ? Op("Transpose", {fresh}) : fresh, ")");
      has_cache_ = true;
    }
    absl::StrAppend(&text_, "  ", present, " = ", call, "\n");
    if (!reads_before && OneIn(2)) visible_.push_back(matrix(past, NewRows()));
    visible_.push_back(matrix(present, NewRows()));
    const Dims empty[] = {{1, columns}, {1, 8, columns}, {0, columns}, {columns, 0}};
    case_.state.emplace_back(past, empty[kind]);
    const auto declare = [&](const std::string& name, std::string_view tokens) {
      Names sizes;
      for (const int64_t size : empty[kind])
        sizes.push_back(size > 0 ? StrCat(size) : std::string(tokens));
      return StrCat("float[", Join(sizes), "] ", name);
    };
    return {declare(past, "p"), declare(present, "?")};
  }

  // Adds one node. `call` is its operator with any attributes.
  Names Node(std::string_view call, const Names& inputs, int count) {
    Names outputs;
    for (int i = 0; i < count; ++i) outputs.push_back(NewName());
    const std::string name = StrCat("n", outputs.front());
    absl::StrAppend(&text_, std::string(2 * depth_ + 2, ' '), "[", name, "] ", Join(outputs), " = ",
                    call, " (", Join(inputs), ")\n");
    if (OneIn(pin_odds_)) case_.options.pins.push_back({Pin::By::kName, name, "cpu"});
    if (gpus_ > 1 &&
        (call == "MatMul" || call == "Tanh" || call == "Add" || call.starts_with("If") ||
         call.starts_with("Loop")) &&
        OneIn(pin_odds_)) {
      case_.options.pins.push_back({Pin::By::kName, name, StrCat("gpu:", Below(gpus_))});
    }
    return outputs;
  }
  std::string Op(std::string_view call, const Names& inputs) { return Node(call, inputs, 1)[0]; }

  std::string Weight(std::string_view type, std::string_view elements) {
    std::string& name = weight_names_[StrCat(type, elements)];
    if (name.empty()) {
      name = StrCat("w", weights_.size());
      weights_.push_back(StrCat(type, " ", name, " = {", elements, "}"));
    }
    return name;
  }
  std::string Ints(const std::vector<int>& values) {
    return Weight(StrCat("int64[", values.size(), "]"), absl::StrJoin(values, ","));
  }
  std::string Floats(int rows, int columns) {
    std::string elements;
    for (int i = 0; i < rows * columns; ++i) {
      absl::StrAppend(&elements, i > 0 ? "," : "", Pick({"-0.5", "-0.25", "0.0", "0.25", "0.5"}));
    }
    return Weight(StrCat("float[", rows, ",", columns, "]"), elements);
  }

  // Recent values are likelier, which gives chains as well as branches.
  Matrix Any() {
    const size_t reach = OneIn(2) ? std::min<size_t>(2, visible_.size()) : visible_.size();
    return visible_[visible_.size() - 1 - Below(reach)];
  }
  Matrix Like(const Matrix& shape) {
    Matrix found = shape;
    for (const Matrix& other : visible_) {
      if (other.rows == shape.rows && other.columns == shape.columns && !OneIn(3)) found = other;
    }
    return found;
  }
  std::string Unary(const std::string& input) {
    return Op(Pick({"Relu", "Neg", "Abs", "Sin", "Cos", "Tanh", "Sigmoid", "Identity"}), {input});
  }
  std::string Total(const std::string& input) { return Op("ReduceSum <keepdims = 0>", {input}); }

  std::string Condition() {
    if (!counters_.empty() && OneIn(2)) return Op("Less", {counters_.back(), Weight("int64", "1")});
    const std::string input = Any().name;
    if (OneIn(4)) return Op("Less", {Op("Size", {input}), Weight("int64", "50")});
    return Op("Greater", {Op("Sin", {Total(input)}), Weight("float", "0.1")});
  }

  // From one to five, as data decides.
  std::string SmallCount() {
    const std::string wave = Op("Sin", {Total(Op("Tanh", {Any().name}))});
    return Op("Cast <to = 7>", {Op("Add", {Op("Add", {wave, wave}), Weight("float", "3.1")})});
  }

  void Grow(int steps) {
    for (int step = 0; step < steps; ++step) {
      if (gpus_ > 0 && OneIn(3)) AddLayers();
      if (depth_ < 3 && OneIn(7 + 3 * depth_)) {
        const int kind = Below(5);
        kind < 2 ? AddIf() : kind < 4 ? AddLoop() : AddScan();
      } else {
        visible_.push_back(OneIn(2) ? SameShape(Any()) : OtherShape(Any()));
      }
    }
  }

  // Some share their weights.
  void AddLayers() {
    Matrix a = Any();
    std::string weight;
    for (int i = 0, count = 1 + Below(4); i < count; ++i) {
      if (i < 2 || !OneIn(4)) weight = Floats(a.columns, 16);
      a = {Op("Tanh", {Op("MatMul", {a.name, weight})}), a.rows, 16};
    }
    visible_.push_back(a);
  }

  Matrix SameShape(Matrix a) {
    const std::string b = Like(a).name;
    switch (Below(10)) {
      case 0:
        a.name = Op("Add", {a.name, Floats(1, a.columns)});
        break;
      case 1:
        a.name = Op("Where", {Op("Greater", {a.name, b}), Unary(a.name), b});
        break;
      case 2:
        a.name =
            Op("Cast <to = 1>", {Op("Or", {Op("Equal", {a.name, b}), Op("Greater", {a.name, b})})});
        break;
      case 3:
        a.name = Op("Reshape <allowzero = 1>",
                    {Unary(Op("Reshape", {a.name, Ints({-1})})), Op("Shape", {b})});
        break;
      case 4:
        a.name = Op("Squeeze", {Unary(Op("Unsqueeze", {a.name, Ints({0})})), Ints({0})});
        break;
      case 5:
        a.name = Op("Expand", {Op("ReduceSum", {b, Ints({0})}), Op("Shape", {a.name})});
        break;
      case 6:
        a.name = Unary(a.name);
        break;
      case 7:
        a.name = counters_.empty() ? Op("Softmax", {a.name})
                                   : Op("Add", {a.name, Op("Cast <to = 1>", {counters_.back()})});
        break;
      default:
        a.name = Op(Pick({"Add", "Sub", "Max"}), {a.name, b});
    }
    return a;
  }

  Matrix OtherShape(const Matrix& a) {
    switch (Below(has_range_ ? 11 : 9)) {
      case 9: {  // It shrinks as the inputs grow.
        const std::string rows = Op("Shape <end = 1>", {"x0"});
        return {Op("Slice", {Floats(24, a.columns), rows, Ints({24})}), NewRows(), a.columns};
      }
      case 10: {  // It grows faster than they do.
        if (a.rows != kInputRows) break;
        const std::string square = Op("MatMul", {a.name, Op("Transpose", {Like(a).name})});
        return {Op("MatMul", {Op("Softmax", {square}), a.name}), a.rows, a.columns};
      }
      case 0:
      case 1: {
        const int columns = Pick({4, 8, 16});
        return {Op("MatMul", {a.name, Floats(a.columns, columns)}), a.rows, columns};
      }
      case 2:
        if (a.columns > 16) break;
        return {Op("Concat <axis = 1>", {a.name, Like(a).name}), a.rows, a.columns * 2};
      case 3: {
        if (a.columns < 8) break;
        const Names halves = Node("Split <axis = 1, num_outputs = 2>", {a.name}, 2);
        visible_.push_back({halves[0], a.rows, a.columns / 2});
        return {halves[1], a.rows, a.columns / 2};
      }
      case 4:
        return {Op("ReduceSum", {a.name, Ints({0})}), 1, a.columns};
      case 5: {
        const std::string sums = Op("ReduceSum <keepdims = 0>", {a.name, Ints({1})});
        const std::string found = Op("NonZero", {Op("Greater", {sums, Weight("float", "0.1")})});
        return {Op("Gather", {a.name, Op("Squeeze", {found, Ints({0})})}), NewRows(), a.columns};
      }
      case 6: {
        const std::string count = counters_.empty() || OneIn(2) ? SmallCount() : counters_.back();
        const std::string end = Op("Unsqueeze", {count, Ints({0})});
        return {Op("Slice", {a.name, Ints({0}), end}), NewRows(), a.columns};
      }
      case 7:
        return {Op("Identity", {Floats(1, a.columns)}), 1, a.columns};
      default:
        break;
    }
    return {Unary(a.name), a.rows, a.columns};
  }

  // Runs `fill` in a nested scope. It returns the graph's outputs, declared.
  template <typename Fill>
  std::string Subgraph(const Names& inputs, const Fill& fill) {
    std::string outer = std::exchange(text_, "");
    const size_t outer_values = visible_.size();
    ++depth_;
    const Names outputs = fill();
    --depth_;
    visible_.resize(outer_values);
    return StrCat("g", NewName(), " (", Join(inputs), ") => (", Join(outputs), ") {\n",
                  std::exchange(text_, std::move(outer)), std::string(2 * depth_ + 2, ' '), "}");
  }

  // A value of that shape which the current graph writes, and has not returned yet.
  Matrix Result(const Matrix& shape) {
    Matrix result = Like(shape);
    if (OneIn(2)) return SameShape(result);
    result.name = Op("Identity", {result.name});
    return result;
  }

  void AddIf() {
    const std::string condition = Condition();
    std::vector<Matrix> results = {Any()};
    if (OneIn(2)) results.push_back(Any());
    auto branch = [&] {
      return Subgraph({}, [&] {
        Grow(Below(4));
        Names outputs;
        for (const Matrix& shape : results) outputs.push_back(Declare(Result(shape)));
        return outputs;
      });
    };
    const std::string then_branch = branch();
    const std::string else_branch = branch();
    const Names names =
        Node(StrCat("If <then_branch = ", then_branch, ", else_branch = ", else_branch, ">"),
             {condition}, static_cast<int>(results.size()));
    for (size_t i = 0; i < names.size(); ++i) {
      visible_.push_back({names[i], results[i].rows, results[i].columns});
    }
  }

  void AddLoop() {
    const bool scans = OneIn(3);
    const bool grows = OneIn(6);
    const std::string trips =
        OneIn(4) ? SmallCount() : Weight("int64", StrCat(Below(4) + (scans ? 1 : 0)));
    const std::string counter = NewName();
    const std::string proceed = NewName();
    Names slots = {trips, Weight("bool", "1")};
    Names inputs = {StrCat("int64 ", counter), StrCat("bool ", proceed)};
    const Matrix scanned = Any();
    std::vector<Matrix> carried;
    Matrix initial = Any();
    for (int i = 0, count = 1 + Below(3); i < count; ++i) {
      initial = OneIn(2) ? Like(initial) : Any();  // Values of one shape may swap.
      slots.push_back(initial.name);
      carried.push_back({NewName(), grows && i == 0 ? NewRows() : initial.rows, initial.columns});
      inputs.push_back(Declare(carried.back()));
    }
    const std::string body = Subgraph(inputs, [&] {
      counters_.push_back(counter);
      visible_.insert(visible_.end(), carried.begin(), carried.end());
      Grow(Below(5));
      Names outputs = {StrCat("bool ", OneIn(4) ? Condition() : Op("Identity", {proceed}))};
      for (size_t i = 0; i < carried.size(); ++i) {
        Matrix next = Result(carried[i]);
        if (grows && i == 0)
          next.name = Op("Concat <axis = 0>", {next.name, Floats(1, next.columns)});
        outputs.push_back(Declare(next));
      }
      if (scans) outputs.push_back(Declare(Result(scanned)));
      counters_.pop_back();
      return outputs;
    });
    const Names names =
        Node(StrCat("Loop <body = ", body, ">"), slots, static_cast<int>(carried.size()) + scans);
    for (size_t i = 0; i < carried.size(); ++i) {
      visible_.push_back(
          {names[i], grows && i == 0 ? NewRows() : carried[i].rows, carried[i].columns});
    }
    if (!scans) return;
    visible_.push_back(
        {Op("ReduceSum <keepdims = 0>", {names.back(), Ints({0})}), scanned.rows, scanned.columns});
  }

  // Over two slices, each with the shape of one matrix.
  void AddScan() {
    const Matrix initial = Any();
    const Matrix first = Any();
    const std::string second = Like(first).name;
    const std::string stacked = Op("Concat <axis = 0>", {Op("Unsqueeze", {first.name, Ints({0})}),
                                                         Op("Unsqueeze", {second, Ints({0})})});
    const Matrix state = {NewName(), initial.rows, initial.columns};
    const Matrix slice = {NewName(), first.rows, first.columns};
    const std::string body = Subgraph({Declare(state), Declare(slice)}, [&] {
      visible_.insert(visible_.end(), {state, slice});
      Grow(Below(4));
      return Names{Declare(Result(state)), Declare(Result(slice))};
    });
    const Names names =
        Node(StrCat("Scan <num_scan_inputs = 1, body = ", body, ">"), {initial.name, stacked}, 2);
    visible_.push_back({names[0], state.rows, state.columns});
    visible_.push_back(
        {Op("ReduceSum <keepdims = 0>", {names[1], Ints({0})}), slice.rows, slice.columns});
  }

  std::mt19937_64 random_;
  const bool has_range_;
  const int gpus_;  // Zero unless the case is spread.
  bool has_cache_ = false;
  const int pin_odds_ = Pick({3, 5, 10, 1000});
  RandomCase case_;
  std::string text_;  // The nodes of the innermost open graph.
  Names weights_;
  std::map<std::string, std::string> weight_names_;
  std::vector<Matrix> visible_;
  Names counters_;  // Of the open loops.
  int depth_ = 0;
  int next_name_ = 0;
  int data_rows_ = kInputRows;
};

}  // namespace

std::map<std::string, Datum, std::less<>> RandomCase::MakeInputs(uint64_t seed,
                                                                 int64_t input_rows) const {
  std::mt19937_64 random(seed);
  std::map<std::string, Datum, std::less<>> inputs;
  for (const auto& [name, input_columns] : columns) {
    std::vector<float> elements(input_rows * input_columns);
    for (float& element : elements) element = static_cast<float>(random() % 2048) / 1024 - 1;
    inputs[name] = Tensor::Of(DType::kFloat32, {input_rows, input_columns}, std::move(elements));
  }
  return inputs;
}

RandomCase MakeRandomCase(uint64_t seed) { return Generator(seed, false).Generate(); }
RandomCase MakeRangedCase(uint64_t seed) { return Generator(seed, true).Generate(); }
RandomCase MakeSpreadCase(uint64_t seed) { return Generator(seed, seed % 4 == 3, true).Generate(); }

}  // namespace onnxopt

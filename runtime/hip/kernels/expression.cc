#include "runtime/hip/kernels/expression.h"

#include <bit>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/substitute.h"
#include "passes/fusion/chains.h"
#include "passes/fusion/views.h"

namespace onnxopt::hip {
namespace {

using Entry = IndexMap::Entry;
using Number = IndexMap::Number;
using Path = IndexMap::Path;
using Text = absl::StatusOr<std::string>;

// By its bits, so that it is exact and may be infinite.
std::string Literal(float value) {
  return absl::StrCat("BitCast<float>(", std::bit_cast<uint32_t>(value), "u)");
}

// Writes a chain from its results backwards, once for each path by which a value is reached. All
// parts of a Concat are computed, but only the one at the position is read or can fail.
class ChainWriter {
 public:
  ChainWriter(const KernelRequest& request, const Shapes& facts, const Chain& chain, IndexMap& map,
              int& vector_length)
      : node_(request.node), facts_(facts), chain_(chain), map_(map), length_(vector_length) {
    if (FusedKindOf(node_)) call_.emplace(node_);
  }

  Text Write() {
    std::string ending;
    for (const int slot : chain_.outputs) {
      const Value& value = *(call_ ? call_->body().outputs() : node_.outputs())[slot];
      ASSIGN_OR_RETURN(const std::string type, StoredType(value));
      ASSIGN_OR_RETURN(const std::string vector, Collect(value));
      const int entry = map_.Add(Entry{Entry::Kind::kOutput, 0, &value, slot});
      const std::string offset =
          Hold("Distance<N>", absl::Substitute("c0.Offset(p.linears[$0])", entry));
      absl::SubstituteAndAppend(
          &ending, "if (stores) Put<$0, Form::kSpacings[$1]>(p.linears[$1], $2, $3);\n", type,
          entry, offset, vector);
    }
    if (chain_.returned != nullptr) {
      ASSIGN_OR_RETURN(const std::string vector, Collect(*chain_.returned));
      absl::StrAppend(&ending, "return ", vector, ";\n");
    }
    return absl::Substitute(R"(struct $0 {
template <int N> struct Held {
$1};
template <int N, typename P>
static ONNXOPT_DEVICE Held<N> Locate(const P& p, Position<N> position) {
Held<N> h;
const Point<N, Form::kRanks[0]> c0(p.frames[0], position);
$2return h;
}
template <int N, typename P>
static ONNXOPT_DEVICE void Read(const P& p, Held<N>& h) {
$6}
template <int N, typename P, typename W = float>
static ONNXOPT_DEVICE auto Apply(const P& p, const Held<N>& h, bool stores,
                                 const Vec<W, N>& given = {}) {
$3#pragma unroll
for (int i = 0; i < N; ++i) {
$4}
$5}
};
)",
                            chain_.name, members_, loads_, vectors_, statements_, ending, reads_);
  }

 private:
  Text TypeOf(const Value& value) const { return DeviceType(facts_[value].dtype); }
  Text StoredType(const Value& value) {
    length_ = std::min(length_, VectorLength(facts_[value].dtype));
    return TypeOf(value);
  }
  std::string NewName(char kind) { return absl::StrCat(std::string_view(&kind, 1), names_++); }
  std::string PointOf(int path) const { return absl::StrCat("c", map_.FrameOf(path)); }
  std::string GuardOf(int path) const {
    const auto found = guards_.find(path);
    return found != guards_.end() ? found->second : "true";
  }

  std::string Hold(std::string_view type, std::string_view value) {
    const std::string name = NewName('x');
    absl::StrAppend(&members_, type, " ", name, ";\n");
    absl::StrAppend(&loads_, "h.", name, " = ", value, ";\n");
    return "h." + name;
  }

  Text Collect(const Value& value) {
    ASSIGN_OR_RETURN(const std::string type, TypeOf(value));
    ASSIGN_OR_RETURN(const std::string term, Term(&value, 0));
    const std::string name = NewName('y');
    absl::StrAppend(&vectors_, "Vec<Wide<", type, ">, N> ", name, ";\n");
    absl::StrAppend(&statements_, name, ".at[i] = ", term, ";\n");
    return name;
  }

  int SlotOf(const Value& value) const {
    if (call_) return call_->InputSlot(&value);
    const auto* found = std::ranges::find(node_.inputs(), &value);
    return found != node_.inputs().end() ? static_cast<int>(found - node_.inputs().begin()) : -1;
  }

  int Branch(Path::Kind kind, int parent, const Value& result, int input) {
    const int path = map_.Add(Path{kind, parent, &result, input});
    guards_[path] = GuardOf(parent);
    if (map_.FrameOf(path) != map_.FrameOf(parent)) {
      absl::SubstituteAndAppend(
          &loads_, "const Point<N, Form::kRanks[$1]> $0(p.frames[$1], $2.Value(p.linears[$3]));\n",
          PointOf(path), map_.FrameOf(path), PointOf(parent), map_.entries() - 1);
    }
    return path;
  }

  Text Term(const Value* value, int path) {
    if (value == nullptr) return Invalid("a node lacks an input");
    if (const auto known = terms_.find({value, path}); known != terms_.end()) return known->second;
    const int slot = SlotOf(*value);
    ASSIGN_OR_RETURN(std::string term,
                     slot >= 0 ? Read(*value, slot, path) : Compute(*value, path));
    return terms_[{value, path}] = std::move(term);
  }

  // From one of `count` entries, which `choice` picks.
  Text Fetch(const Value& value, int path, int first, int count = 1,
             std::string_view choice = "0") {
    ASSIGN_OR_RETURN(const std::string type, StoredType(value));
    const std::string name = NewName('x');
    const std::string linear = absl::Substitute("p.linears[$0 + $1]", first, choice);
    absl::SubstituteAndAppend(&members_,
                              "Operand<$0, N, CommonSpacing(Form::kSpacings + $1, $2)> $3;\n", type,
                              first, count, name);
    absl::SubstituteAndAppend(&loads_, "h.$0.from = $1.template Address<$2>($3);\n", name,
                              PointOf(path), type, linear);
    const bool is_weight = count == 1 && node_.input(SlotOf(value))->constant() != nullptr;
    absl::SubstituteAndAppend(is_weight ? &loads_ : &reads_, "if ($0) h.$1.Read($2);\n",
                              GuardOf(path), name, linear);
    return absl::StrCat("h.", name, "[i]");
  }

  Text Read(const Value& value, int slot, int path) {
    const Tensor* constant = node_.input(slot)->constant();
    if (constant == nullptr || constant->size() != 1 || !constant->has_data()) {
      return Fetch(value, path, map_.Add(Entry{Entry::Kind::kInput, path, &value, slot}));
    }
    ASSIGN_OR_RETURN(const std::string type, TypeOf(value));
    Number number;
    std::memcpy(&number.bits, constant->data(), constant->byte_size());
    return absl::Substitute("Widen(BitCast<$0>(p.numbers[$1]))", type, map_.Add(number));
  }

  Text Compute(const Value& value, int path) {
    const Node* node = value.producer();
    if (node == nullptr) return Invalid("it reads a value that is no operand");
    if (&value == chain_.given) {
      if (chain_.affine == nullptr) return "given.at[i]";
      return Evaluate(value, node->input(2) ? "given.at[i] * $1 + $2" : "given.at[i] * $1", path);
    }
    if (call_ && IsView(*node))
      return Term(node->input(0), Branch(Path::Kind::kReshaped, path, value, 0));
    if (call_ && HasTrait(*node, kOnlyMoves) && !IsFusableElementwise(*node))
      return Move(value, path);
    ASSIGN_OR_RETURN(const std::string formula, FormulaOf(*node));
    return Evaluate(value, formula, path);
  }

  // The number of the part of `result` that the position is in, along `axis`.
  std::string FindPart(const Value& result, int path, int axis, absl::Span<const Number> bounds) {
    const int coordinate = map_.Add(Entry{Entry::Kind::kCoordinate, path, &result, axis});
    int last = 0;
    for (Number bound : bounds) {
      bound.coordinate = coordinate;
      last = map_.Add(bound);
    }
    return Hold("int", absl::Substitute("$0.template Part<$1>(p.linears[$2], p.numbers + $3)",
                                        PointOf(path), bounds.size(), coordinate,
                                        last + 1 - std::ssize(bounds)));
  }

  Text Move(const Value& value, int path) {
    const Node& node = *value.producer();
    if (node.Is("Concat") && node.num_inputs() > 1) return Join(value, path);
    const int source = Branch(Path::Kind::kMoved, path, value, 0);
    if (!node.Is("Pad")) return Term(node.input(0), source);
    ASSIGN_OR_RETURN(const Movement movement, MovementOf(value, facts_));
    for (int axis = 0; axis < std::ssize(movement); ++axis) {
      if (!movement[axis].is_partial) continue;
      const std::string part =
          FindPart(value, path, axis, {{.path = source}, {.path = source, .is_end = true}});
      guards_[source] = absl::StrCat("(", guards_[source], " && ", part, " == 1)");
    }
    ASSIGN_OR_RETURN(const std::string type, TypeOf(value));
    ASSIGN_OR_RETURN(const std::string inside, Term(node.input(0), source));
    ASSIGN_OR_RETURN(
        const std::string fill,
        node.input(2) != nullptr
            ? Term(node.input(2), path)
            : absl::StrCat("RoundTo<", type, ">(", Literal(node.GetFloat("value", 0)), ")"));
    return absl::StrCat("(", guards_[source], " ? ", inside, " : ", fill, ")");
  }

  Text Join(const Value& value, int path) {
    const Node& node = *value.producer();
    ASSIGN_OR_RETURN(const int axis, ReadAxis(node, facts_[value].rank(), 1));
    const int parts = node.num_inputs();
    const bool by_table = parts > kMostComputedParts;
    // Tables of about one length share a kernel. The spare entries are never chosen.
    const int places = by_table ? static_cast<int>(std::bit_ceil<unsigned>(parts)) : parts;
    std::vector<Number> ends;
    for (int part = 0; part < places; ++part) {
      const int own =
          part < parts ? Branch(Path::Kind::kMoved, path, value, part) : ends.back().path;
      ends.push_back({.path = own, .is_end = true});
    }
    const std::string chosen = FindPart(value, path, axis, absl::MakeSpan(ends).first(places - 1));
    if (by_table) {
      const int first = map_.entries();
      for (int part = 0; part < places; ++part) {
        const Value* input = node.input(std::min(part, parts - 1));
        if (input == nullptr || SlotOf(*input) < 0)
          return Invalid("a long Concat must read operands");
        map_.Add(Entry{Entry::Kind::kInput, ends[part].path, input, SlotOf(*input)});
      }
      return Fetch(value, path, first, places, chosen);
    }
    std::string text = "(";
    for (int part = 0; part < parts; ++part) {
      const std::string is_chosen = absl::StrCat(chosen, " == ", part);
      guards_[ends[part].path] = absl::StrCat("(", GuardOf(path), " && ", is_chosen, ")");
      ASSIGN_OR_RETURN(const std::string term, Term(node.input(part), ends[part].path));
      absl::StrAppend(&text, part + 1 < parts ? absl::StrCat(is_chosen, " ? ", term, " : ") : term);
    }
    return text + ")";
  }

  Text FormulaOf(const Node& node) const {
    const OpDef* def = FindOp(node);
    if (def == nullptr || (call_ ? !IsPointwise(node, facts_) : !def->expression)) {
      return Unsupported(node.op, " cannot be part of an elementwise kernel");
    }
    const char* zero = node.input(2) != nullptr ? "$2" : "0";
    if (node.Is("QuantizeLinear")) return absl::StrCat("NearestLevel<$R>($0 / $1, ", zero, ")");
    if (node.Is("DequantizeLinear")) return absl::StrCat("float(int($0) - ", zero, ") * $1");
    // It may depend on the operands' types, and on those that are one constant number.
    std::vector<Fact> facts(node.num_inputs());
    std::vector<const Fact*> inputs(facts.size());
    for (int slot = 0; slot < node.num_inputs(); ++slot) {
      const Value* input = node.input(slot);
      if (input == nullptr) continue;
      const Tensor* constant =
          SlotOf(*input) >= 0 ? node_.input(SlotOf(*input))->constant() : nullptr;
      facts[slot] = constant != nullptr && constant->size() == 1
                        ? FactOf(*constant)
                        : Fact{TypeKind::kTensor, facts_[*input].dtype};
      inputs[slot] = &facts[slot];
    }
    return def->expression.For({node, inputs, node.num_outputs()});
  }

  // What `$name` stands for in the formula of `value`, whose device type is `type`.
  Text Resolve(const Value& value, std::string_view name, const std::string& type, int path) {
    const Node& node = *value.producer();
    if (name == "T") return absl::StrCat("Wide<", type, ">");
    if (name == "R") return type;
    if (int slot = 0; absl::SimpleAtoi(name, &slot)) {
      const Value* input = node.input(slot);
      if (slot > 0 && input != nullptr && ParameterAxis(node) && facts_[*input].dims() != Dims()) {
        const bool by_group = node.Is("GroupNormalization") && node.opset() < 21;
        path = Branch(by_group ? Path::Kind::kGrouped : Path::Kind::kAlong, path, value, slot);
      }
      return Term(input, path);
    }
    const Attribute::Data data = AttributeOrDefault(node, name);
    if (const auto* real = std::get_if<float>(&data)) return Literal(*real);
    if (const auto* integer = std::get_if<int64_t>(&data)) return absl::StrCat("(", *integer, ")");
    return Invalid("the expression of ", node.op, " has $", name,
                   ", which is no numeric attribute");
  }

  Text Evaluate(const Value& value, std::string_view formula, int path) {
    ASSIGN_OR_RETURN(const std::string type, TypeOf(value));
    std::string text;
    for (size_t at = 0; at < formula.size();) {
      if (formula[at++] != '$') {
        text += formula[at - 1];
        continue;
      }
      const size_t start = at;
      while (at < formula.size() && (absl::ascii_isalnum(formula[at]) || formula[at] == '_')) ++at;
      ASSIGN_OR_RETURN(const std::string part,
                       Resolve(value, formula.substr(start, at - start), type, path));
      text += part;
    }
    const std::string name = NewName('t');
    absl::SubstituteAndAppend(&statements_,
                              "Wide<$0> $1;\n{ const Fault fault = $2 ? p.fault : Fault{}; $1 = "
                              "Wrapped<Wide<$0>>($3); }\n",
                              type, name, GuardOf(path), text);
    return name;
  }

  const Node& node_;
  const Shapes& facts_;
  const Chain& chain_;
  IndexMap& map_;
  int& length_;
  std::optional<FusedCall> call_;
  std::map<std::pair<const Value*, int>, std::string> terms_;  // By path.
  std::map<int, std::string> guards_;                          // By path: when it is taken.
  std::string members_;
  std::string loads_;  // What needs no result of an earlier kernel.
  std::string reads_;
  std::string vectors_;
  std::string statements_;
  int names_ = 0;
};

}  // namespace

absl::StatusOr<GeneratedKernel> GeneratedKernel::Create(const KernelRequest& request,
                                                        absl::Span<const Chain> chains,
                                                        const Source& source) {
  GeneratedKernel kernel(request.node);
  const bool is_call = FusedKindOf(request.node).has_value();
  const Shapes inner = is_call ? FusedCall(request.node).Facts(request.shapes) : Shapes();
  std::string code;
  int longest = 8;  // Of a vector.
  for (const Chain& chain : chains) {
    ChainWriter writer(request, is_call ? inner : request.shapes, chain, kernel.map_, longest);
    ASSIGN_OR_RETURN(const std::string text, writer.Write());
    code += text;
  }
  ASSIGN_OR_RETURN(const std::string type, kernel.map_.Type(source.own, source.own_bytes));
  absl::StrAppend(&code, "using Params = ", type, ";\n");
  const auto require = [&](const IndexMap::Form& form, int64_t row_vectors) {
    const std::string fixed = absl::Substitute(R"(struct Form {
static constexpr int kRanks[] = {$0};
static constexpr int kSpacings[] = {$1};
static constexpr int kRowVectors = $2;
};
)",
                                               absl::StrJoin(form.ranks, ", "),
                                               absl::StrJoin(form.spacings, ", "), row_vectors);
    return request.gpu.Require(
        {.file = source.file,
         .function = absl::StrCat(source.function, ", Form, ", form.length, ">"),
         .params = "Params",
         .generated = fixed + code,
         .max_threads = source.max_threads,
         .min_blocks = source.min_blocks,
         .awaits_itself = true});
  };
  const IndexMap::Form& form = kernel.form_ = kernel.map_.Foresee(
      is_call ? inner : request.shapes, source.order, source.row_length, longest);
  if (form.result_step == 1 && source.row_length <= INT32_MAX)
    kernel.row_vectors_ = source.row_length / form.length;
  kernel.scalar_ = require(kernel.map_.OpenForm(1), 0);
  kernel.vector_ = require(form, kernel.row_vectors_);
  return kernel;
}

absl::Status GeneratedKernel::Launch(
    KernelContext& context, const Axes& order, bool vectors,
    absl::FunctionRef<absl::Status(MappedLaunch&, const DeviceFunction&)> start) const {
  return map_.Launch(context, order, vectors ? &form_ : nullptr, [&](MappedLaunch& launch) {
    return start(launch, launch.length == 1 ? *scalar_ : *vector_);
  });
}

}  // namespace onnxopt::hip

// The casts that ONNX Runtime adds and removes once it has placed nodes.
#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "onnxopt/edit.h"
#include "onnxopt/elements.h"
#include "passes/onnxruntime/partition.h"
#include "passes/onnxruntime/rewrites.h"

namespace onnxopt::ort {
namespace {

bool IsUnsigned(DType dtype) { return Types<uint8_t, uint16_t, uint32_t, uint64_t>::Has(dtype); }
int BitsOf(DType dtype) { return dtype == DType::kBool ? 1 : BitWidth(dtype); }

bool MayLose(DType from, DType to) {
  constexpr auto kKnown = kNumberTypes + Types<bool>();
  if (!kKnown.Has(from) || !kKnown.Has(to)) return true;
  if (IsFloat(from)) return !IsFloat(to) || (from != to && BitsOf(from) >= BitsOf(to));
  if (from == DType::kBool) return false;
  if (IsUnsigned(to) && !IsUnsigned(from)) return true;
  const bool needs_more = IsFloat(to) || IsUnsigned(from) != IsUnsigned(to);
  return needs_more ? BitsOf(to) <= BitsOf(from) : BitsOf(to) < BitsOf(from);
}

class Caster {
 public:
  // The CPU computes in float what it has no kernel for in half precision.
  void Widen(Node& node) {
    const auto is_half = [](const Value* in) { return in && in->type.dtype == DType::kFloat16; };
    if (node.plan.side != Side::kHost || !NeedsCastsOnCpu(node)) return;
    for (int slot = 0; slot < node.num_inputs(); ++slot) {
      Value* input = node.input(slot);
      if (!is_half(input)) continue;
      Value*& wide = widened_[{&node.graph(), input}];
      if (wide == nullptr) wide = AddCast(*input, DType::kFloat32, node, &node);
      node.SetInput(slot, wide);
    }
    for (Value* output : node.outputs()) {
      if (!is_half(output)) continue;
      const std::vector uses(output->uses().begin(), output->uses().end());
      Value* narrow = AddCast(*output, DType::kFloat16, node, node.next());
      output->type.dtype = DType::kFloat32;
      for (const Use use : uses) use.Set(narrow);
    }
  }

  // A cast goes with one that undoes it, or if only casts on its own side read it.
  void Shorten(Node& cast) const {
    if (!cast.Is("Cast") || cast.input(0) == nullptr || cast.output() == nullptr) return;
    Value& source = *cast.input(0);
    const DType middle = cast.output()->type.dtype;
    const bool loses = Loses(cast, source.type.dtype, middle);
    std::vector<Node*> readers = ReadersOf(*cast.output());
    const auto is_cast = [](const Node* node) { return node->Is("Cast") && node->output(); };
    const auto regains = [&](const Node* next) {
      return is_cast(next) && Loses(*next, next->output()->type.dtype, middle);
    };
    if (readers.empty() || (loses && std::ranges::any_of(readers, regains))) return;
    std::erase_if(readers, [&](Node* next) {
      const bool undoes = is_cast(next) && next->output()->type.dtype == source.type.dtype &&
                          !next->output()->is_output();
      if (!undoes) return false;
      next->output()->ReplaceAllUsesWith(source);
      next->graph().EraseNode(*next);
      return true;
    });
    const auto can_skip = [&](const Node* next) {
      return is_cast(next) && next->plan.side == cast.plan.side &&
             !(loses && next->output()->type.dtype == DType::kBool);
    };
    if (!cast.output()->is_output() && std::ranges::all_of(readers, can_skip))
      Replace(cast, source);
  }

 private:
  // Its own casts count as exact, since the model never asked for the narrower type there.
  bool Loses(const Node& cast, DType from, DType to) const {
    return !added_.contains(cast.id()) && MayLose(from, to);
  }

  Value* AddCast(Value& value, DType dtype, const Node& served, Node* before) {
    Node& cast = served.graph().AddNode("Cast", {&value}, {value.name}, before);
    cast.name = served.name;
    cast.plan = served.plan;
    cast.output()->type = value.type;
    cast.output()->type.dtype = dtype;
    added_.insert(cast.id());
    return cast.output();
  }

  absl::flat_hash_map<std::pair<const Graph*, const Value*>, Value*> widened_;
  absl::flat_hash_set<int> added_;
};

}  // namespace

void SettleCasts(Replica& replica) {
  Caster caster;
  replica.Visit([&](Node& node) { caster.Widen(node); });
  replica.Visit([&](Node& node) { caster.Shorten(node); });
}

}  // namespace onnxopt::ort

#include "passes/fusion/chains.h"

#include <algorithm>
#include <bit>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "onnxopt/op.h"
#include "passes/fusion/match_util.h"
#include "passes/fusion/views.h"

namespace onnxopt {
namespace {

// These keep a generated kernel's registers and arguments within bounds. An argument is what it
// takes to index one tensor.
constexpr size_t kMostNodes = 24;
constexpr size_t kMostResults = 3;
constexpr int kMostLoads = 10;
constexpr int kMostArguments = 46;
constexpr int kReshapeArguments = 4;
// After a normalisation.
constexpr size_t kMostLaterNodes = 12;
constexpr size_t kMostLaterLoads = 4;

bool IsQuantizing(const Node& node) {
  return node.Is("QuantizeLinear") || node.Is("DequantizeLinear");
}

bool IsChainable(const Node& node, const Match& m) {
  for (int slot = 0; slot < node.num_inputs(); ++slot) {
    if (node.input(slot) != nullptr && node.plan.reads[slot] != Access::kGpu) return false;
  }
  return m.MayAdd(node) && IsPointwise(node, m.shapes());
}

// A call has each operand in one memory, but nodes may read a weight in both.
bool ReadsAlike(const Node& node, absl::Span<Node* const> others) {
  for (int slot = 0; slot < node.num_inputs(); ++slot) {
    const Value* input = node.input(slot);
    if (input == nullptr || !input->is_weight()) continue;
    const auto differs = [&](const Node* other) {
      for (int i = 0; i < other->num_inputs(); ++i) {
        if (other->input(i) == input && other->plan.reads[i] != node.plan.reads[slot]) return true;
      }
      return false;
    };
    if (differs(&node) || std::ranges::any_of(others, differs)) return false;
  }
  return true;
}

// Whether a call that stands where `last` does comes before the readers outside `members`.
bool CanHandOut(const Value& value, absl::Span<Node* const> members, const Node& last,
                const Claims& claims) {
  return std::ranges::all_of(value.uses(), [&](const Use& use) {
    return &use.node->graph() == &value.graph() &&
           (std::ranges::count(members, use.node) > 0 || claims.IsBefore(last, *use.node));
  });
}

bool HaveOneShape(const Value& a, const Value& b, const Shapes& shapes) {
  return shapes[a].shape && shapes[a].shape == shapes[b].shape;
}

// It may be channels-last, which a view that stands alone could not read.
bool MayBeImage(const Value& value, const Claims& claims) {
  return claims.shapes[value].rank() == 4 && claims.shapes[value].source == Source::kData &&
         claims.has_convolutions;
}

// Takes the writers of what the chain reads, the latest first. All of a value's readers in the
// chain are then known when its turn comes.
class BackwardGrowth {
 public:
  BackwardGrowth(const Match& m, Value& value, absl::Span<Value* const> operands,
                 std::vector<Value*>& results, const Claims& claims)
      : m_(m),
        value_(value),
        results_(results),
        claims_(claims),
        members_(m.nodes().begin(), m.nodes().end()),
        owned_(members_.begin(), members_.end()),
        last_(
            *std::ranges::max(members_, [&](Node* a, Node* b) { return claims.IsBefore(*a, *b); })),
        is_whole_(value.producer() == &m.root()),
        first_(is_whole_ ? 0 : members_.size()) {
    for (const Value* operand : operands) Keep(operand);
    reach_.reads[&value] = {0};
  }

  // Returns the nodes of the chain.
  absl::Span<Node* const> Run() {
    if (is_whole_) members_.clear();
    while (members_.size() - first_ < kMostNodes) {
      Node* next = nullptr;
      for (const auto& [value, paths] : reach_.reads) {
        Node* writer = value->producer();
        if (!seen_.contains(writer) && (next == nullptr || claims_.IsBefore(*next, *writer)))
          next = writer;
      }
      if (next == nullptr) break;
      seen_.insert(next);
      Offer(*next);
    }
    DropIdleViews();
    return absl::MakeSpan(members_).subspan(first_);
  }

 private:
  using Paths = absl::InlinedVector<int, 2>;  // Zero is that of no movement.
  struct Reach {
    absl::flat_hash_map<const Value*, Paths> reads;
    int paths = 0;
    int tables = 0;
    int arguments = 0;  // Beyond those of the reads.
  };

  void Offer(Node& node) {
    const auto read = std::ranges::find_if(node.outputs(), [&](Value* v) { return Reads(v); });
    Value& output = **read;
    const bool moves = claims_.Moves(output, m_);
    const bool is_root = &node == &m_.root();
    if (!is_root && !((moves || IsChainable(node, m_)) && ReadsAlike(node, members_))) return;
    const bool is_owned =
        is_root || std::ranges::all_of(node.outputs(), [&](const Value* each) {
          return each == nullptr || std::ranges::all_of(each->uses(), [&](const Use& use) {
                   return owned_.contains(use.node);
                 });
        });
    const bool hands_out = !is_owned && !(moves && is_whole_) && MayHandOut(output);
    // A Concat that runs anyway is quicker to read than its parts.
    if (!is_owned && !hands_out && (!moves || MovedInputs(node) > 1)) return;

    Reach reach = reach_;
    for (const Value* each : node.outputs()) {
      if (Reads(each)) Follow(*each, moves, reach);
    }
    if (!is_root && !Fits(reach)) return;
    reach_ = std::move(reach);
    members_.push_back(&node);
    if (is_owned || hands_out) owned_.insert(&node);
    if (hands_out) results_.push_back(&output);
    if (!moves || MovedInputs(node) <= kMostComputedParts) return;
    for (const Value* part : node.inputs()) Keep(part);
  }

  // It is to be an operand of the call.
  void Keep(const Value* value) {
    if (value != nullptr) seen_.insert(value->producer());
  }

  bool Reads(const Value* value) const { return reach_.reads.contains(value); }

  bool MayHandOut(const Value& value) const {
    const Node& node = *value.producer();
    // A reader that stays in the graph as well would come too early.
    const std::vector<Node*> owned(owned_.begin(), owned_.end());
    return results_.size() < kMostResults && node.num_outputs() == 1 &&
           !claims_.copied[node.id()] && reach_.reads.at(&value) == Paths{0} &&
           HaveOneShape(value, value_, claims_.shapes) && CanHandOut(value, owned, last_, claims_);
  }

  // Reads the operands of the writer of `value` in its place.
  void Follow(const Value& value, bool moves, Reach& reach) const {
    const Node& node = *value.producer();
    const Paths paths = reach.reads.extract(&value).mapped();
    const int inputs = moves ? MovedInputs(node) : node.num_inputs();
    for (const int path : paths) {
      if (moves && inputs > kMostComputedParts) {
        ++reach.tables;
        reach.arguments += static_cast<int>(std::bit_ceil<unsigned>(inputs)) * 9 / 8 + 2;
        continue;
      }
      if (IsView(node)) reach.arguments += kReshapeArguments;
      if (node.Is("Concat")) reach.arguments += 2;
      if (node.Is("Pad")) reach.arguments += m_.fact(value).rank() + 1;
      for (int slot = 0; slot < inputs; ++slot) {
        const Value* input = node.input(slot);
        if (input == nullptr) continue;
        const int own = moves || (slot > 0 && ParameterAxis(node)) ? ++reach.paths : path;
        Paths& known = reach.reads[input];
        if (std::ranges::count(known, own) == 0) known.push_back(own);
      }
    }
  }

  bool Fits(const Reach& reach) const {
    int loads = reach.tables;
    int numbers = 0;
    for (const auto& [value, paths] : reach.reads) {
      const bool is_number = value->constant() != nullptr && value->constant()->size() == 1;
      (is_number ? numbers : loads) += is_number ? 1 : static_cast<int>(paths.size());
    }
    return loads <= kMostLoads && loads + numbers / 8 + reach.arguments <= kMostArguments;
  }

  // A view of an operand is free where it stands.
  void DropIdleViews() {
    const auto is_work = [](const Node* node) { return !IsView(*node); };
    const bool has_work = std::ranges::any_of(absl::MakeSpan(members_).subspan(first_), is_work);
    for (size_t i = members_.size(); i-- > first_;) {
      const Node& node = *members_[i];
      if (!IsView(node) || &node == &m_.root() ||
          std::ranges::count(members_, node.input(0)->producer()) > 0 ||
          (has_work && MayBeImage(*node.input(0), claims_))) {
        continue;
      }
      std::erase(results_, node.output());
      members_.erase(members_.begin() + static_cast<ptrdiff_t>(i));
    }
    // A node that only moves has kernels of its own, which turn whole tiles.
    if (is_whole_ && std::ranges::count_if(members_, is_work) < 2 &&
        std::ranges::none_of(members_, [&](const Node* node) {
          return IsView(*node) &&
                 (MayBeImage(*node->input(0), claims_) || MayBeImage(*node->output(), claims_));
        })) {
      members_.resize(1);
    }
    if (is_whole_ && !has_work) members_.resize(1);
  }

  const Match& m_;
  const Value& value_;
  std::vector<Value*>& results_;
  const Claims& claims_;
  std::vector<Node*> members_;
  absl::flat_hash_set<Node*> owned_;  // The members that leave the graph.
  const Node& last_;
  const bool is_whole_;
  const size_t first_;  // Of the members that are the chain's.
  absl::flat_hash_set<const Node*> seen_ = {nullptr};
  Reach reach_;
};

}  // namespace

bool IsPointwise(const Node& node, const Shapes& shapes) {
  if (IsFusableElementwise(node)) return true;
  if (!ParameterAxis(node) || node.num_outputs() != 1 || node.output() == nullptr ||
      shapes[*node.input(0)].rank() < 0) {
    return false;
  }
  if (node.Is("BatchNormalization")) {
    return node.GetInt("training_mode", 0) == 0 && node.GetInt("spatial", 1) != 0;
  }
  const Fact& scale = shapes[*node.input(1)];
  const DType levels = shapes[node.Is("QuantizeLinear") ? *node.output() : *node.input(0)].dtype;
  return IsQuantizing(node) && node.GetInt("block_size", 0) == 0 &&
         node.GetInt("precision", 0) == 0 && scale.dtype == DType::kFloat32 &&
         (scale.rank() == 0 || scale.rank() == 1) && IsInteger(levels) &&
         (BitWidth(levels) == 8 || BitWidth(levels) == 16);
}

std::optional<int64_t> ParameterAxis(const Node& node) {
  if (IsQuantizing(node)) return node.GetInt("axis", 1);
  const bool by_channel = node.Is("BatchNormalization") || node.Is("GroupNormalization") ||
                          node.Is("InstanceNormalization");
  return by_channel ? std::optional<int64_t>(1) : std::nullopt;
}

bool Claims::Moves(const Value& value, const Match& m) const {
  const Node* node = value.producer();
  if (node == nullptr || !m.MayAdd(*node) || !ReadsAlike(*node, m.nodes())) return false;
  const auto is_indexable = [&](const Value* each) {
    const Fact& fact = m.fact(*each);
    return fact.is_tensor() && fact.rank() >= 0 && fact.rank() <= kMostIndexedAxes &&
           !fact.size_depends_on_data();
  };
  if (!is_indexable(&value) || MovedInputs(*node) > kMostArguments) return false;
  for (int slot = 0; slot < node->num_inputs(); ++slot) {
    const Value* input = node->input(slot);
    if (slot < MovedInputs(*node) ? node->plan.reads[slot] != Access::kGpu || !is_indexable(input)
                                  : input != nullptr && m.fact(*input).source == Source::kData) {
      return false;
    }
  }
  if (IsView(*node)) return node->domain.empty() && node->num_outputs() == 1;
  return MovementOf(value, m.shapes()).ok();
}

bool EndsChain(const Value& value, const Match& m, const Claims& claims) {
  const Node& node = *value.producer();
  if (IsChainable(node, m)) return true;
  return node.num_outputs() == 1 && !claims.copied[node.id()] && claims.Moves(value, m) &&
         MovedInputs(node) <= kMostComputedParts && (!IsView(node) || MayBeImage(value, claims));
}

std::vector<Value*> GrowForwards(Match& m, Value& result, const Claims& claims) {
  std::vector<Value*> best = {&result};
  std::vector<Value*> values = best;
  absl::flat_hash_set<const Value*> loads;
  for (Match longer = m; values.size() <= kMostLaterNodes;) {
    Node* next = nullptr;
    for (const Value* value : values) {
      for (const auto& [node, slot] : value->uses()) {
        if (std::ranges::count(longer.nodes(), node) == 0 && IsChainable(*node, m) &&
            (next == nullptr || claims.IsBefore(*node, *next))) {
          next = node;
        }
      }
    }
    if (next == nullptr || !HaveOneShape(*next->output(), result, claims.shapes) ||
        !ReadsAlike(*next, longer.nodes())) {
      break;
    }
    for (int slot = 0; slot < next->num_inputs(); ++slot) {
      const Value* input = next->input(slot);
      const bool is_inside = std::ranges::count(values, input) > 0;
      if (is_inside && slot > 0 && ParameterAxis(*next)) return best;
      if (input != nullptr && !is_inside && !FloatScalar(input, m)) loads.insert(input);
    }
    if (loads.size() > kMostLaterLoads) break;
    longer.Add(*next);
    values.push_back(next->output());

    std::vector<Value*> results;
    std::ranges::copy_if(values, std::back_inserter(results),
                         [&](const Value* value) { return !longer.Encloses(*value); });
    const auto is_in_time = [&](const Value* value) {
      return CanHandOut(*value, longer.nodes(), *next, claims);
    };
    if (!results.empty() && results.size() < kMostResults &&
        std::ranges::all_of(results, is_in_time)) {
      m = longer;
      best = std::move(results);
    }
  }
  return best;
}

void GrowBackwards(Match& m, Value& value, absl::Span<Value* const> operands,
                   std::vector<Value*>& results, const Claims& claims) {
  BackwardGrowth growth(m, value, operands, results, claims);
  for (Node* node : growth.Run()) m.Add(*node);
}

}  // namespace onnxopt

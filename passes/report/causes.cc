#include "passes/report/causes.h"

#include <algorithm>
#include <map>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "ir/support/text.h"
#include "onnxopt/op.h"
#include "passes/legalize/cure.h"
#include "passes/placement/ties.h"
#include "passes/targets/kernel_match.h"
#include "passes/targets/reasons.h"

namespace onnxopt {
namespace {

constexpr int kNoCause = -1;

std::string OpsetRemedy(const TargetTable& target, const Node& node) {
  int nearest = 0;
  for (const KernelRule& rule : *target.Find(node)) {
    const int opset = std::clamp(node.opset(), rule.opsets.first, rule.opsets.last);
    if (nearest == 0 || std::abs(opset - node.opset()) < std::abs(nearest - node.opset())) {
      nearest = opset;
    }
  }
  return absl::StrCat("--opset=auto moves the model to an opset that has every kernel, and ",
                      "--emit=plain writes it; or export at opset ", nearest);
}

std::string TypeRemedy(const TargetTable& target, const Node& node) {
  TypeSet types;
  for (const KernelRule& rule : *target.Find(node)) {
    if (rule.opsets.Has(node.opset()) && rule.types) types.bits |= rule.types->bits;
  }
  std::vector<std::string_view> names;
  for (int number = 1; number < 64; ++number) {
    const auto dtype = static_cast<DType>(number);
    if (types.Has(dtype)) names.push_back(DTypeName(dtype));
  }
  return absl::StrCat("export it with other element types",
                      names.empty() ? "" : "; its first input may be ", absl::StrJoin(names, ", "));
}

std::string FallbackRemedy(const PlanView& view, const Node& node) {
  if (view.primary == nullptr) return "name the plan's target file with --target to learn of one";
  const TargetTable& target = view.primary->table();
  const Obstacle obstacle = MatchKernel(target, node, *view.shapes).obstacle;
  if (obstacle == Obstacle::kHostOnly) {
    return "use plain tensors of numbers, or do this work before or after the model";
  }
  if (absl::StrContains(view.model->plan.options, "-O0")) {
    const auto has_kernel = [&](const Node& part, const Shapes& facts) {
      return MatchKernel(target, part, facts).ok();
    };
    if (const std::optional<std::string> ops = DescribeCure(node, *view.shapes, has_kernel)) {
      return absl::StrCat("drop -O0, so that legalize rewrites it as ", *ops,
                          "; --emit=plain writes that model");
    }
  }
  if (target.Find(node) == nullptr) {
    if (view.model->FindFunction(node) != nullptr) return "drop -O0, so that simplify inlines it";
    if (const OpDef* def = FindOp(node);
        def != nullptr && def->expand && !IsBuiltinOp(node.domain, node.op)) {
      return "--explain-rule=legalize says why its expansion is not used";
    }
    return absl::StrCat("export it as other operators; if you have a kernel for it, list it in a ",
                        "target file that extends ", target.name);
  }
  switch (obstacle) {
    case Obstacle::kOpset:
      return OpsetRemedy(target, node);
    case Obstacle::kType:
      return TypeRemedy(target, node);
    case Obstacle::kRank:
      return "reshape its operand to a rank that has a kernel";
    case Obstacle::kSize:
      return "split its operand along that axis";
    case Obstacle::kAttribute:
      return "export it with another value of that attribute";
    case Obstacle::kNotConstant:
      return "make that input a constant; --freeze-dims does where it follows from sizes";
    default:
      return "give it operands of a fixed size, by padding to a limit";
  }
}

std::string RemedyFor(const PlanView& view, const Node& node) {
  const std::string& why = node.plan.reason;
  if (why.starts_with(reason::kPinnedPrefix)) return "drop the pin";
  if (why == reason::kNoGpuTarget) return "name one; --list-targets shows them";
  if (why == reason::kMemory) return "raise --gpu-memory, or use smaller sizes or narrower weights";
  if (why == reason::kShapeArithmetic) {
    return "this belongs on the host; --freeze-dims folds what follows from the input sizes";
  }
  if (why == reason::kInputsOnHost) return "--freeze-dims folds the sizes that draw it there";
  if (why == reason::kPacked)
    return "put the tensor's writer and readers on the GPU, --io included";
  if (StandingOf(node) == Standing::kFollower) {
    return "none needed; --placement=gpu-first uses the GPU wherever it has a kernel";
  }
  return FallbackRemedy(view, node);
}

bool IsCounter(const Value& value) {
  return value.is_input() && value.graph().inputs()[0] == &value;
}

class CauseFinder {
 public:
  explicit CauseFinder(const PlanView& view)
      : view_(view), costs_(view.costs()), by_node_(view.model->node_id_limit(), kNoCause) {}

  std::vector<Cause> Find() && {
    std::vector<const Node*> reached;
    for (const Node* node : view_.nodes) {
      const Standing standing = StandingOf(*node);
      if (standing == Standing::kFallback || standing == Standing::kRequested) {
        reached.push_back(node);
      } else if (standing != Standing::kShapeArithmetic) {
        continue;
      }
      AddRoot(*node);
    }
    AddFollowers(std::move(reached));
    for (const Node* node : view_.nodes) {
      if (by_node_[node->id()] == kNoCause && StandingOf(*node) == Standing::kFollower) {
        AddRoot(*node);
      }
      if (by_node_[node->id()] == kNoCause || IsSettled(node)) continue;
      causes_[by_node_[node->id()]].estimated_us +=
          costs_.Runs(node->graph()) * costs_.OnHost(*node);
    }
    for (const CopyView& copy : view_.copies) {
      if (copy.kind == CopyView::Kind::kInner) AddCopy(copy);
    }
    std::ranges::stable_sort(causes_, std::greater(), &Cause::estimated_us);
    return std::move(causes_);
  }

 private:
  bool IsSettled(const Node* node) const {
    return node != nullptr && view_.is_for(TargetRuntime::kOnnxOpt) &&
           StandingOf(*node) == Standing::kShapeArithmetic &&
           RunsOnceABinding(*node, *view_.shapes);
  }

  int Open(const std::string& text) {
    const auto [entry, fresh] = by_text_.try_emplace(text, causes_.size());
    if (fresh) causes_.emplace_back().text = Printable(text);
    return entry->second;
  }

  void AddRoot(const Node& node) {
    Cause& cause = causes_[by_node_[node.id()] = Open(node.plan.reason)];
    if (cause.nodes.empty()) cause.remedy = RemedyFor(view_, node);
    cause.nodes.push_back(&node);
  }

  // Breadth first from the roots, so that a follower belongs to the nearest.
  void AddFollowers(std::vector<const Node*> reached) {
    std::vector<bool> crossed(view_.model->value_id_limit());
    for (size_t position = 0; position < reached.size(); ++position) {
      const Node& node = *reached[position];
      std::vector<const Node*> neighbours;
      for (const auto slots : {node.inputs(), node.outputs()}) {
        for (const Value* value : slots) {
          if (value == nullptr || value->is_weight() || crossed[value->id()]) continue;
          crossed[value->id()] = true;
          if (value->producer() != nullptr) neighbours.push_back(value->producer());
          for (const Use use : value->uses()) neighbours.push_back(use.node);
        }
      }
      std::ranges::sort(neighbours, {}, &Node::name);
      for (const Node* other : neighbours) {
        if (by_node_[other->id()] != kNoCause || StandingOf(*other) != Standing::kFollower)
          continue;
        causes_[by_node_[other->id()] = by_node_[node.id()]].followers.push_back(other);
        reached.push_back(other);
      }
    }
  }

  // The cause of a CPU node that reads or writes what the copy passes through an If, Loop or Scan.
  int CauseAcrossTie(const CopyView& copy) const {
    Value* value = IsUpload(*copy.node) ? copy.node->input(0) : copy.node->output();
    for (const Tie& tie : TiesOf(*copy.cause())) {
      std::vector<const Node*> users;
      bool holds = std::ranges::count(tie.values, value) > 0;
      for (const Use use : tie.slots) {
        holds |= use.node->input(use.slot) == value;
        users.push_back(use.node->input(use.slot)->producer());
      }
      if (!holds) continue;
      for (const Value* tied : tie.values) {
        for (const Use use : tied->uses()) users.push_back(use.node);
      }
      std::erase_if(users,
                    [&](const Node* user) { return !user || by_node_[user->id()] == kNoCause; });
      if (users.empty()) break;
      const auto deepest_first = [](const Node* user) {
        return std::pair(-LoopDepth(user->graph()), std::string_view(user->name));
      };
      return by_node_[std::ranges::min(users, {}, deepest_first)->id()];
    }
    return kNoCause;
  }

  // For a copy that no CPU node of its own accounts for.
  int OpenForCopy(const CopyView& copy) {
    const Node* node = copy.cause();
    const bool download = IsDownload(*copy.node);
    std::string text = "--io keeps an input or output on the other side";
    std::string remedy = "change --io";
    if (node != nullptr && node == (download ? copy.reader : copy.writer)) {
      const int slot = copy.reader_slot.value_or(-1);
      const bool decides = download && !node->Is("Scan") && slot >= 0 && slot <= node->Is("Loop");
      if (!IsControlFlow(*node)) {
        text =
            absl::StrCat(node->op, " reads input ", slot, " on the host, but the GPU computes it");
        remedy = "derive it from shapes and constants, or pin what computes it to the CPU";
      } else if (decides) {
        text = absl::StrCat(node->op, " is decided on the host, by a value that the GPU computes");
        remedy = "derive it from shapes and constants, or select with Where instead";
      } else if (!download && node->Is("Loop") && IsCounter(*copy.node->input(0))) {
        text = "the GPU reads the counter of a Loop";
        remedy = "carry the index as a value of the loop, or use Scan";
      } else if (node->plan.reason.starts_with(reason::kPinnedPrefix)) {
        text = node->plan.reason;
        remedy = RemedyFor(view_, *node);
      } else if (const int across = CauseAcrossTie(copy); across != kNoCause) {
        return across;
      } else {
        text = absl::StrCat("a condition or result of ", node->op, " lives on the host");
        remedy =
            absl::StrCat("--pin op:", Printable(node->op), "=gpu keeps its results on the GPU");
      }
    }
    const int index = Open(text);
    causes_[index].remedy = std::move(remedy);
    std::vector<const Node*>& nodes = causes_[index].nodes;
    if (node != nullptr && (nodes.empty() || nodes.back() != node)) nodes.push_back(node);
    return index;
  }

  void AddCopy(const CopyView& copy) {
    const Node* node = copy.cause();
    // A follower would need such a copy on the GPU too.
    const bool host_slot = IsDownload(*copy.node) && copy.reader_slot &&
                           StandingOf(*node) == Standing::kFollower &&
                           IsHostSlot(*node, *copy.reader_slot);
    const bool known = node != nullptr && by_node_[node->id()] != kNoCause && !host_slot;
    Cause& cause = causes_[known ? by_node_[node->id()] : OpenForCopy(copy)];
    cause.copies.Add(copy);
    if (IsSettled(copy.writer)) return;
    cause.estimated_us += costs_.Runs(copy.node->graph()) * costs_.Copy(*copy.node->input(0));
  }

  const PlanView& view_;
  CostModel costs_;
  std::vector<Cause> causes_;
  std::map<std::string, int> by_text_;
  std::vector<int> by_node_;
};

}  // namespace

std::vector<Cause> FindCauses(const PlanView& view) { return CauseFinder(view).Find(); }

std::vector<std::string> FindCaptureBlockers(const PlanView& view) {
  std::vector<const Node*> control;
  std::vector<const Node*> host;
  std::vector<const Node*> unsized;
  std::vector<const Node*> downloads;
  for (const Node* node : view.nodes) {
    const Standing standing = StandingOf(*node);
    if (standing == Standing::kAdded || standing == Standing::kUnassigned) continue;
    const auto depends_on_data = [&](const Value* value) {
      return value != nullptr && (*view.shapes)[*value].size_depends_on_data();
    };
    if (standing == Standing::kControl) {
      control.push_back(node);
    } else if (standing != Standing::kGpu) {
      if (!RunsOnceABinding(*node, *view.shapes)) host.push_back(node);
    } else if (std::ranges::any_of(node->outputs(), depends_on_data)) {
      unsized.push_back(node);
    }
  }
  for (const CopyView& copy : view.copies) {
    if (IsDownload(*copy.node) && copy.reader != nullptr) downloads.push_back(copy.node);
  }
  std::vector<std::string> lines;
  const auto add = [&](const std::vector<const Node*>& nodes, std::string_view noun,
                       std::string_view what) {
    if (nodes.empty()) return;
    lines.push_back(absl::StrCat(Counted(std::ssize(nodes), noun), what, ": ", ListNames(nodes)));
  };
  add(host, "node", " that the CPU runs every time");
  add(downloads, "download", " that the host waits for");
  add(control, "control flow node", "");
  add(unsized, "GPU node", " with sizes that depend on data");
  return lines;
}

std::string ListNames(const std::vector<const Node*>& nodes) {
  constexpr size_t kShown = 3;
  std::string text;
  for (size_t index = 0; index < std::min(nodes.size(), kShown); ++index) {
    absl::StrAppend(&text, index == 0 ? "" : ", ", Printable(nodes[index]->name));
  }
  if (nodes.size() > kShown) absl::StrAppend(&text, " and ", nodes.size() - kShown, " more");
  return text;
}

}  // namespace onnxopt

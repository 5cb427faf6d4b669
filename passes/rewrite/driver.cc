// Running rules: one worklist, in the order of the nodes, with what a rule changes on top.
#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_join.h"
#include "ir/support/interrupt.h"
#include "ir/support/text.h"
#include "passes/manager/check.h"
#include "passes/rewrite/facts.h"

namespace onnxopt {
namespace {

// Rules that come to rest take far fewer than these.
constexpr int64_t kRewritesForEachNode = 64;
constexpr int64_t kRewritesAnyway = 10'000;
constexpr int kMaxSweeps = 100;

// Lists the nodes at which one of the rules may start, and returns the number of all.
int64_t ListRoots(const Graph& graph, absl::Span<const Rule> rules,
                  std::vector<std::pair<Node*, int>>& roots) {
  int64_t count = graph.num_nodes();
  for (Node& node : graph.nodes()) {
    for (const Graph* subgraph : node.subgraphs()) count += ListRoots(*subgraph, rules, roots);
    if (std::ranges::any_of(rules, [&](const Rule& rule) { return rule.match.MayStartAt(node); })) {
      roots.emplace_back(&node, node.id());
    }
  }
  return count;
}

}  // namespace

// A node may be erased while it is listed, so each stands with its id.
class Rewriter::Worklist {
 public:
  using Entry = std::pair<Node*, int>;

  void Push(const Entry& entry) {
    if (!std::exchange(FlagsOf(entry.second).queued, true)) queue_.push_back(entry);
  }

  Node* Pop() {
    while (!queue_.empty()) {
      const auto [node, id] = queue_.back();
      queue_.pop_back();
      FlagsOf(id).queued = false;
      Prefetch();
      if (!IsErased(id)) return node;
    }
    return nullptr;
  }

  bool IsErased(int id) { return FlagsOf(id).erased; }
  void NoteErased(int id) { FlagsOf(id).erased = true; }

  // Erases the unread ones among `entries`, and in turn what only they read.
  void EraseUnread(std::vector<Entry>& entries) {
    while (!entries.empty() || !unread.empty()) {
      std::vector<Entry>& list = entries.empty() ? unread : entries;
      const auto [node, id] = list.back();
      list.pop_back();
      // A node with no outputs at all is there for its effect.
      if (!IsErased(id) && node->num_outputs() > 0 && IsUnread(*node)) {
        node->graph().EraseNode(*node);
      }
    }
  }

  // Of the running rule.
  std::vector<Entry> edited;
  std::vector<Entry> unread;

 private:
  struct Flags {
    bool queued = false;
    bool erased = false;
  };

  // A large model's nodes have left the cache since they were listed.
  void Prefetch() const {
    constexpr size_t kAhead = 4, kLineBytes = 64;
    if (queue_.size() < kAhead) return;
    const auto* bytes = reinterpret_cast<const char*>(queue_[queue_.size() - kAhead].first);
    for (size_t at = 0; at < sizeof(Node); at += kLineBytes) __builtin_prefetch(bytes + at);
  }

  Flags& FlagsOf(int id) {
    if (id >= std::ssize(flags_)) flags_.resize(2 * id + 1);
    return flags_[id];
  }

  std::vector<Entry> queue_;
  std::vector<Flags> flags_;
};

void Rewriter::Edited(Node& node) {
  facts_->Edited(node);
  if (worklist_ != nullptr && node.graph().function() == nullptr && !node.is_return() &&
      (worklist_->edited.empty() || worklist_->edited.back().second != node.id())) {
    worklist_->edited.emplace_back(&node, node.id());
  }
  if (outer_listener_ != nullptr) outer_listener_->Edited(node);
}

void Rewriter::Unread(Value& value) {
  if (worklist_ != nullptr && value.producer() != nullptr) {
    worklist_->unread.emplace_back(value.producer(), value.producer()->id());
  }
  if (outer_listener_ != nullptr) outer_listener_->Unread(value);
}

void Rewriter::Refilled(Value& weight) {
  facts_->Refilled(weight);
  if (outer_listener_ != nullptr) outer_listener_->Refilled(weight);
}

void Rewriter::Erased(Node& node) {
  facts_->Erased(node);
  if (before_ == &node) before_ = node.next();
  if (worklist_ != nullptr) worklist_->NoteErased(node.id());
  if (outer_listener_ != nullptr) outer_listener_->Erased(node);
}

// Nodes that only got a replacement as an input are left to the check after the pass.
absl::Status Rewriter::CheckEdits(int root, bool shapes_agreed) {
  for (const auto& [node, id] : worklist_->edited) {
    const auto promise =
        std::ranges::find(promised_, id, [](const auto& entry) { return entry.first; });
    const bool became = promise != promised_.end();
    if ((id < first_new_node_ && id != root && !became) || worklist_->IsErased(id)) continue;
    absl::Status status = shapes_agreed ? facts_->Check(*node) : absl::OkStatus();
    if (status.ok()) status = PassCheck::CheckEdited(*node, shapes(), context_);
    for (int slot = 0; became && status.ok() && slot < std::ssize(promise->second); ++slot) {
      const Fact& old = promise->second[slot];
      if (node->output(slot) == nullptr || !Conflict(old, fact(*node->output(slot)))) continue;
      status = Invalid("it wrote ", Printable(old.ToString()), ", and now writes ",
                       Printable(fact(*node->output(slot)).ToString()));
    }
    RETURN_IF_ERROR(
        Within((id < first_new_node_ ? "the edited " : "the new ") + node->Describe(), status));
  }
  return absl::OkStatus();
}

bool Rewriter::Try(const Rule& rule, Node& node, bool explain) {
  explaining_ = explain;
  Match match(shapes(), &excluded_);
  const bool matches = match.Start(rule.match, node, explain ? &why_not_ : nullptr);
  // The node may not outlive the rule.
  const bool may_speak = explain || (matches && context_.checks_rules_);
  const std::string place = may_speak ? node.Describe() : "";
  bool applied = false;
  if (matches) {
    InsertBefore(node);
    first_new_value_ = model_.value_id_limit();
    first_new_node_ = model_.node_id_limit();
    worklist_->edited.clear();
    worklist_->unread.clear();
    promised_.clear();
    const int root = node.id();
    // A nested graph may be ill-shaped as long as it never runs.
    const bool shapes_agreed =
        context_.checks_rules_ && (node.graph().parent() == nullptr || facts_->Check(node).ok());
    if (explain) why_not_ = "it matches, and the rule declines";
    applied = rule.apply != nullptr && rule.apply(match, *this);
    // What it built in vain goes.
    if (!applied && model_.node_id_limit() > first_new_node_) {
      std::erase_if(worklist_->edited,
                    [&](const auto& entry) { return entry.second < first_new_node_; });
      worklist_->unread.clear();
      worklist_->EraseUnread(worklist_->edited);
    }
    // A node that is wrong in itself explains more than the result that it gives.
    if (context_.checks_rules_ && !absl::IsInvalidArgument(error_)) {
      absl::Status fault = CheckEdits(root, shapes_agreed);
      if (!fault.ok()) error_ = std::move(fault);
    }
    if (!error_.ok()) error_ = Within(absl::StrCat("rule '", rule.name, "' at ", place), error_);
  }
  if (explain) {
    std::string line = absl::StrCat(rule.name, " at ", place, ": ", applied ? "applied" : why_not_);
    if (context_.explanations_seen_.insert(line).second) context_.explanations_.push_back(line);
  }
  return applied;
}

absl::Status Rewriter::Drive(absl::Span<const Rule> rules, Order order, bool to_rest) {
  if (worklist_ != nullptr) return Invalid("a rule cannot run rules with its own rewriter");
  if (!facts_->loaded()) RETURN_IF_ERROR(facts_->Load());
  const auto owner = std::make_unique<Worklist>();
  Worklist& worklist = *(worklist_ = owner.get());
  const absl::Cleanup leave = [&] {
    worklist_ = nullptr;
    InsertBefore(model_.graph().return_node());
  };
  std::vector<char> explain;
  for (const Rule& rule : rules) {
    context_.rules_run_.insert(rule.name);
    explain.push_back(std::ranges::any_of(context_.explained_, [&](const std::string& glob) {
      return GlobMatches(glob, rule.name);
    }));
  }
  std::vector<int64_t> counts(rules.size());
  std::vector<int64_t> last_rewrite(rules.size(), -1);
  int64_t rewrites = 0;
  int64_t limit = 0;
  for (int sweep = 0; status().ok(); ++sweep) {
    std::vector<Worklist::Entry> roots;
    const int64_t nodes = ListRoots(model_.graph(), rules, roots);
    if (order == Order::kForwards) std::ranges::reverse(roots);
    for (const Worklist::Entry& root : roots) worklist.Push(root);
    if (sweep == 0) limit = kRewritesAnyway + kRewritesForEachNode * nodes;
    const int64_t before = rewrites;
    for (Node* node = nullptr; error_.ok() && rewrites <= limit && (node = worklist.Pop());) {
      RETURN_IF_ERROR(CheckInterrupt());
      const int id = node->id();
      for (size_t index = 0; index < rules.size() && !worklist.IsErased(id) && error_.ok();
           ++index) {
        const uint64_t revision = model_.revision();
        if (!rules[index].match.MayStartAt(*node) || !Try(rules[index], *node, explain[index]))
          continue;
        ++counts[index];
        if (!to_rest || model_.revision() == revision) continue;
        last_rewrite[index] = rewrites++;
        std::vector<Worklist::Entry> edited = std::exchange(worklist.edited, {});
        for (auto entry = edited.rbegin(); entry != edited.rend(); ++entry) worklist.Push(*entry);
        std::erase_if(edited, [&](const auto& entry) { return entry.second < first_new_node_; });
        worklist.EraseUnread(edited);
        break;
      }
    }
    if (rewrites == before) break;
    if (rewrites <= limit && sweep < kMaxSweeps) continue;
    std::vector<std::string> restless;
    for (size_t index = 0; index < rules.size(); ++index) {
      if (last_rewrite[index] >= std::max(before, rewrites - 100))
        restless.push_back(rules[index].name);
    }
    return Invalid("the rules do not come to rest; after ", rewrites,
                   " rewrites these still apply: ", absl::StrJoin(restless, ", "));
  }
  for (size_t index = 0; index < rules.size(); ++index) {
    const Rule& rule = rules[index];
    if (counts[index] == 0 || rule.statistic == Rule::kUncounted) continue;
    context_.Count(rule.statistic.empty() ? rule.name : rule.statistic, counts[index]);
  }
  return status();
}

absl::Status Rewriter::Sweep(absl::Span<const Rule> rules, Order order) {
  return Drive(rules, order, /*to_rest=*/false);
}

absl::Status Rewriter::Apply(absl::Span<const Rule> rules) {
  const uint64_t revision = model_.revision();
  RETURN_IF_ERROR(Drive(rules, Order::kForwards, /*to_rest=*/true));
  if (model_.revision() != revision) {
    ForEachGraph(model_.graph(), [](Graph& graph) { graph.EraseUnusedInitializers(); });
  }
  return absl::OkStatus();
}

}  // namespace onnxopt

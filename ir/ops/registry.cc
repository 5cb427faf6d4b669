// The registry of operators, and the shape rules that definitions share.
#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/strip.h"
#include "ir/ops/builtin.h"
#include "onnxopt/axes.h"
#include "onnxopt/status.h"

namespace onnxopt {

struct OpRegistry::Table {
  struct Entry {
    std::string domain;
    std::shared_ptr<const OpDef> def;
  };

  absl::flat_hash_map<std::string, absl::InlinedVector<Entry, 1>> by_op;
};

OpRegistry::OpRegistry() {
  static const OpRegistry* const kBuiltin = [] {
    auto* ops = new OpRegistry(std::make_shared<Table>());
    AddBuiltinOps(*ops);
    return ops;
  }();
  table_ = kBuiltin->table_;
}

void OpRegistry::Add(OpDef def) {
  if ((def.traits & kElementwise) != 0 && !def.infer) {
    def.infer = InferBroadcast;
    def.inputs.same_type = kEverySlot;
  }
  if (table_.use_count() > 1) table_ = std::make_shared<Table>(*table_);
  const auto shared = std::make_shared<const OpDef>(std::move(def));
  const auto [domain, op] = SplitOpName(shared->name);
  auto& entries = table_->by_op[op];
  auto* found = std::ranges::find(entries, domain, &Table::Entry::domain);
  if (found == entries.end()) found = &entries.emplace_back();
  found->domain = domain;
  found->def = shared;
}

const OpDef* OpRegistry::Find(std::string_view domain, std::string_view op) const {
  const auto found = table_->by_op.find(op);
  if (found == table_->by_op.end()) return nullptr;
  for (const Table::Entry& entry : found->second) {
    if (domain.empty() ? entry.domain.empty() : entry.domain == domain) return entry.def.get();
  }
  return nullptr;
}

std::vector<const OpDef*> OpRegistry::all() const {
  std::vector<const OpDef*> defs;
  for (const auto& [op, entries] : table_->by_op) {
    for (const Table::Entry& entry : entries) defs.push_back(entry.def.get());
  }
  std::ranges::sort(defs, {}, &OpDef::name);
  return defs;
}

bool OpRegistry::has_additions() const { return table_ != OpRegistry().table_; }

bool IsBuiltinOp(std::string_view domain, std::string_view op) {
  return domain.empty() || OpRegistry().Find(domain, op) != nullptr;
}

const OpDef* FindOp(const Node& node) {
  static const OpRegistry* const kBuiltin = new OpRegistry;
  const OpRegistry* ops = node.graph().model().ops.get();
  return (ops != nullptr ? ops : kBuiltin)
      ->Find(node.domain, node.domain == kPlanDomain ? PlanOpOf(node) : node.op);
}

std::pair<std::string_view, std::string_view> SplitOpName(std::string_view name) {
  absl::ConsumePrefix(&name, "ai.onnx:");
  const size_t colon = name.rfind(':');
  if (colon == std::string_view::npos) return {"", name};
  return {name.substr(0, colon), name.substr(colon + 1)};
}

std::string OpName(const Node& node) {
  return node.domain.empty() ? node.op : absl::StrCat(node.domain, ":", node.op);
}

std::function<absl::Status(Site&)> SameAs(int slot) {
  return [slot](Site& site) { return site.Set(0, site.dtype(slot), site[slot].shape); };
}

absl::Status InferBroadcastAs(Site& site, DType dtype) {
  std::optional<Shape> shape = site[0].shape;
  for (int slot = 1; shape && slot < site.size(); ++slot) {
    if (!site.has(slot)) continue;
    if (site.shape(slot) == nullptr) return site.Set(0, dtype, std::nullopt);
    RETURN_IF_ERROR(BroadcastWith(*shape, *site.shape(slot)));
  }
  return site.Set(0, dtype, std::move(shape));
}

absl::Status InferBroadcast(Site& site) {
  const DType last = site.dtype(std::max(site.size() - 1, 0));
  return InferBroadcastAs(site, last != DType::kUndefined ? last : site.dtype(0));
}

}  // namespace onnxopt

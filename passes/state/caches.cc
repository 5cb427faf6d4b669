#include "passes/state/caches.h"

#include <algorithm>

namespace onnxopt {

std::string PlanOp(std::string_view op) { return absl::StrCat(kPlanDomain, ":", op); }

Value* BeforeTranspose(const Value* value, absl::Span<const int64_t> order) {
  const Node* node = value != nullptr ? value->producer() : nullptr;
  return node != nullptr && node->Is("Transpose") && node->GetInts("perm") == order ? node->input(0)
                                                                                    : nullptr;
}

RowWrites RowWrites::Of(const Node& node) {
  RowWrites writes = {.cosines = node.input(rows::kCosines),
                      .sines = node.input(rows::kSines),
                      .angles = node.GetInt("angles", 0),
                      .starts = node.input(rows::kStarts),
                      .total = node.input(rows::kTotal),
                      .circular = node.GetInt("circular", 0) != 0};
  for (int job = 0; job < rows::CountJobs(node); ++job) {
    writes.jobs.push_back({node.input(rows::SourceSlot(job)), node.input(rows::CacheSlot(job)),
                           rows::OfJob(node, "forms", job), rows::OfJob(node, "rotated", job) != 0,
                           rows::OfJob(node, "first_heads", job), rows::OfJob(node, "heads", job)});
  }
  return writes;
}

Node& RowWrites::Add(Rewriter& r) const {
  std::vector<Value*> inputs = {cosines, sines, starts, total};
  std::map<std::string, std::vector<int64_t>> lists;
  for (const Job& job : jobs) {
    inputs.insert(inputs.end(), {job.source, job.cache});
    lists["forms"].push_back(job.form);
    lists["rotated"].push_back(job.rotated ? 1 : 0);
    lists["first_heads"].push_back(job.first_head);
    lists["heads"].push_back(job.heads);
  }
  if (inputs.back() == nullptr) inputs.pop_back();
  std::vector<Attribute> attributes;
  for (auto& [name, list] : lists) {
    if (name == "forms" || std::ranges::max(list) > 0)
      attributes.push_back({name, std::move(list)});
  }
  if (angles != rows::kEachElement) attributes.push_back({"angles", angles});
  if (circular) attributes.push_back({"circular", int64_t{1}});
  return r.AddNode(PlanOp(kWriteRowsOp), inputs,
                   static_cast<int>(jobs.size()) + (starts != nullptr ? 1 : 0),
                   std::move(attributes));
}

Value* Caches::Read(Value& input, int axis, Graph& graph) {
  Value*& stored = reads_[{input.id(), &graph}];
  if (stored != nullptr) return stored;
  r.InsertBefore(*graph.return_node().next());
  stored = r.Add(PlanOp(kReadStateOp), {&input}, {{"axis", int64_t{axis}}});
  stored->name = r.namer().ValueName(input.name + "_stored");
  stored->producer()->name = r.namer().NodeName("read_" + input.name);
  return stored;
}

Value* Caches::Logical(Value* stored, int rank, int axis) {
  Value* logical = r.Add("Transpose", {stored}, {{"perm", LogicalOrder(rank, axis)}});
  transposes_.insert(logical->producer()->id());
  return logical;
}

Value* Caches::StoredOf(const Value* value) const {
  while (value != nullptr && value->producer() != nullptr && value->producer()->Is("Identity")) {
    value = value->producer()->input(0);
  }
  const Node* writer = value != nullptr ? value->producer() : nullptr;
  return writer != nullptr && transposes_.contains(writer->id()) ? writer->input(0) : nullptr;
}

Value* Caches::StoredHeadsOf(const Value* value) const {
  Value* stored = BeforeTranspose(value, LogicalOrder(4, kTokensAxis));
  return stored == StoredOf(value) ? stored : nullptr;
}

}  // namespace onnxopt

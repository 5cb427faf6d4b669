// Moving nodes into a local function.
#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "onnxopt/weights.h"
#include "passes/rewrite/facts.h"

namespace onnxopt {
namespace {

// The given order, but with each writer before its readers.
std::vector<Node*> InRunningOrder(absl::Span<Node* const> nodes) {
  absl::flat_hash_set<const Node*> left(nodes.begin(), nodes.end());
  std::vector<Node*> ordered;
  const auto visit = [&](const auto& self, Node* node) -> void {
    if (left.erase(node) == 0) return;
    for (const Value* input : node->inputs()) self(self, input ? input->producer() : nullptr);
    for (const Value* capture : node->Captures()) self(self, capture->producer());
    ordered.push_back(node);
  };
  for (Node* node : nodes) visit(visit, node);
  return ordered;
}

// Equal for bodies that compute the same; empty for one that holds a tensor or a graph.
std::string BodyKey(absl::Span<Node* const> nodes, absl::Span<Value* const> results) {
  std::string key;
  absl::flat_hash_map<const Value*, size_t> numbers = {{nullptr, 0}};
  const auto append = [&](absl::Span<Value* const> values) {
    for (const Value* value : values)
      absl::StrAppend(&key, numbers.try_emplace(value, numbers.size()).first->second, ",");
    key += ';';
  };
  for (const Node* node : nodes) {
    absl::StrAppend(&key, OpName(*node), ":", node->overload, ":", node->opset(), ":");
    append(node->inputs());
    append(node->outputs());
    for (const Attribute& attribute : node->attributes()) {
      const std::string encoded = EncodePlainAttribute(attribute);
      if (encoded.empty()) return "";
      absl::StrAppend(&key, encoded.size(), ":", encoded);
    }
  }
  append(results);
  return key;
}

// Gives `call` the values that `nodes` read and do not write, in the order of their first reads.
void PassOperands(absl::Span<Node* const> nodes, Node& call) {
  absl::flat_hash_set<const Value*> seen = {nullptr};
  for (const Node* node : nodes) {
    const auto pass = [&](Value* input, int slot) {
      if (!seen.insert(input).second) return;
      call.AddInput(input);
      if (!node->plan.reads.empty())
        call.plan.reads.push_back(slot >= 0 ? node->plan.reads[slot] : Access::kHost);
    };
    for (int slot = 0; slot < node->num_inputs(); ++slot) pass(node->input(slot), slot);
    for (Value* capture : node->Captures()) pass(capture, -1);
    seen.insert(node->outputs().begin(), node->outputs().end());
  }
}

void AddFunctionFor(const Node& call, absl::Span<Node* const> nodes,
                    absl::Span<Value* const> results) {
  Model& model = call.graph().model();
  if (model.ir_version >= 4)
    model.ir_version = std::max<int64_t>(model.ir_version, 8);  // Else see PassCheck.
  Function& function = model.AddFunction(call.domain, call.op);
  ValueMapping mapping;
  for (Value* input : call.inputs()) mapping[input] = &function.body.AddInput(input->name);
  for (const Node* node : nodes) CloneNode(*node, function.body, nullptr, mapping);
  for (const Value* result : results) function.body.AddOutput(*mapping.at(result));
  function.opsets = {{"", model.opset()}};
  ForEachNode(function.body, [&](Node& copy) {
    if (std::ranges::count(function.opsets, copy.domain, &OpsetImport::domain) == 0) {
      function.opsets.push_back({copy.domain, copy.opset()});
    }
    copy.plan = {};
    for (Value* output : copy.outputs()) {
      if (output == nullptr) continue;
      output->plan = {};
      if (&copy.graph() == &function.body) output->type = {};
    }
  });
}

}  // namespace

Node& Rewriter::Outline(absl::Span<Node* const> nodes, absl::Span<Value* const> results,
                        std::string_view op) {
  const std::vector<Node*> members = InRunningOrder(nodes);
  std::vector<Fact> facts;
  for (const Value* result : results) {
    facts.push_back(fact(*result));
    if (std::ranges::count(members, result->producer()) == 0)
      Fail(Invalid("a result to outline is not written by the nodes"));
  }
  if (SplitOpName(op).first.empty())
    Fail(Invalid("a function needs a domain, as in 'my:", op, "'"));
  if (!error_.ok()) return AddNode("Identity", {}, 0);
  ++facts_->keeping;
  Node& call = graph_->AddNode("", {}, {}, before_);
  SetOp(call, op);
  if (before_ != nullptr) call.plan = before_->plan;
  call.plan.reads.clear();
  PassOperands(members, call);
  // Bodies get names of their own, and not overloads, which ONNX Runtime 1.26 ignores.
  const std::string key = call.domain != kPlanDomain ? BodyKey(members, results) : "";
  std::string unshared;
  std::string& name = key.empty() ? unshared : outlined_[absl::StrCat(op, " ", key)];
  for (size_t n = model_.functions().size(); name.empty(); ++n) {
    if (model_.FindFunction(call) == nullptr) name = call.op;
    call.op = absl::StrCat(SplitOpName(op).second, "_", n);
  }
  call.op = name;
  if (model_.FindFunction(call) == nullptr) AddFunctionFor(call, members, results);
  for (size_t index = 0; index < results.size(); ++index) {
    Value& output = call.AddOutput("");
    output.plan = results[index]->plan;
    TakeOver(*results[index], output);
    facts_->Adopt(output, std::move(facts[index]));
  }
  for (auto member = members.rbegin(); member != members.rend(); ++member) {
    if (IsUnread(**member)) {
      if (call.name.empty()) call.name = (*member)->name;
      (*member)->graph().EraseNode(**member);
      continue;
    }
    // It stays for another reader, and must not share a name with the call's results.
    for (Value* output : (*member)->outputs()) {
      if (output != nullptr && output->uses().empty()) output->name = ValueName(output->name);
    }
  }
  --facts_->keeping;
  if (call.name.empty()) call.name = NodeName(call.op);
  return call;
}

}  // namespace onnxopt

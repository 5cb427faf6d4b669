// Moving nodes into a local function.
#include <algorithm>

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

// Calls of one name with other bodies are told apart by their overloads.
Function& AddFunctionFor(Node& call) {
  constexpr int64_t kFunctionsIrVersion = 8, kOverloadsIrVersion = 10;
  Model& model = call.graph().model();
  for (size_t number = model.functions().size(); model.FindFunction(call) != nullptr; ++number) {
    call.overload = absl::StrCat(number);
  }
  model.ir_version =
      std::max(model.ir_version, call.overload.empty() ? kFunctionsIrVersion : kOverloadsIrVersion);
  Function& function = model.AddFunction(call.domain, call.op, call.overload);
  function.opsets = {{"", model.opset()}};
  return function;
}

// Copies `node` into the function of `call`, which gains the inputs that it lacks for that.
void CopyInto(Function& function, const Node& node, Node& call, ValueMapping& mapping) {
  const auto pass = [&](Value* input, int slot) {
    if (input == nullptr || mapping.contains(input)) return;
    mapping[input] = &function.body.AddInput(input->name);
    call.AddInput(input);
    if (node.plan.reads.empty()) return;
    call.plan.reads.push_back(slot >= 0 ? node.plan.reads[slot] : Access::kHost);
  };
  for (int slot = 0; slot < node.num_inputs(); ++slot) pass(node.input(slot), slot);
  for (Value* capture : node.Captures()) pass(capture, -1);
  Node& copy = CloneNode(node, function.body, nullptr, mapping);
  if (std::ranges::count(function.opsets, node.domain, &OpsetImport::domain) == 0) {
    function.opsets.push_back({node.domain, node.opset()});
  }
  copy.plan = {};
  for (Value* output : copy.outputs()) {
    if (output == nullptr) continue;
    output->plan = {};
    output->type = {};
  }
}

}  // namespace

Node& Rewriter::Outline(absl::Span<Node* const> nodes, absl::Span<Value* const> results,
                        std::string_view op) {
  const std::vector<Node*> members = InRunningOrder(nodes);
  std::vector<Fact> facts;
  for (const Value* result : results) facts.push_back(fact(*result));
  ++facts_->keeping;
  Node& call = graph_->AddNode("", {}, {}, before_);
  SetOp(call, op);
  if (before_ != nullptr) call.plan = before_->plan;
  call.plan.reads.clear();
  Function& function = AddFunctionFor(call);
  ValueMapping mapping;
  for (const Node* member : members) CopyInto(function, *member, call, mapping);
  for (size_t index = 0; index < results.size(); ++index) {
    Value& result = *results[index];
    if (std::ranges::count(members, result.producer()) == 0) {
      Fail(Invalid("a result to outline is not written by the nodes"));
      continue;
    }
    function.body.AddOutput(*mapping.at(&result));
    Value& output = call.AddOutput("");
    output.plan = result.plan;
    TakeOver(result, output);
    facts_->Adopt(output, std::move(facts[index]));
  }
  for (auto member = members.rbegin(); member != members.rend(); ++member) {
    const auto is_read = [](const Value* value) { return value && !value->uses().empty(); };
    if (std::ranges::none_of((*member)->outputs(), is_read)) {
      if (call.name.empty()) call.name = (*member)->name;
      (*member)->graph().EraseNode(**member);
      continue;
    }
    // It stays for another reader, and must not share a name with the call's results.
    for (Value* output : (*member)->outputs()) {
      if (output != nullptr && !is_read(output)) output->name = ValueName(output->name);
    }
  }
  --facts_->keeping;
  if (call.name.empty()) call.name = NodeName(call.op);
  return call;
}

}  // namespace onnxopt

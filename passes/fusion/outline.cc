#include "passes/fusion/outline.h"

#include <algorithm>
#include <string>

#include "absl/strings/str_cat.h"
#include "onnxopt/edit.h"

namespace onnxopt {
namespace {

void Outline(const FusedGroup& group, Function& function) {
  Node& place = *(group.results.size() > 1 ? group.nodes.front() : group.nodes.back());
  Graph& graph = place.graph();
  Node& call = graph.AddNode(function.name, {}, {}, &place);
  call.domain = kPlanDomain;
  call.plan = place.plan;
  call.plan.reads.clear();
  // The name of the node that does most of the work, which is the one that a user looks for.
  const auto main = std::find_if(group.nodes.begin(), group.nodes.end(), [](const Node* node) {
    return !IsFusableElementwise(*node) && !node->Is("Transpose");
  });
  call.name = (main != group.nodes.end() ? *main : group.nodes.back())->name;

  ValueMapping mapping;
  for (const Node* node : group.nodes) {
    for (int slot = 0; slot < node->num_inputs(); ++slot) {
      Value* input = node->input(slot);
      if (input == nullptr || mapping.contains(input)) continue;
      mapping[input] = &function.body.AddInput(input->name);
      call.AddInput(input);
      if (!node->plan.reads.empty()) call.plan.reads.push_back(node->plan.reads[slot]);
    }
    Node& copy = CloneNode(*node, function.body, nullptr, mapping);
    copy.plan = {};
    copy.output()->plan = {};
    copy.output()->type = {};
  }
  for (Value* result : group.results) {
    function.body.AddOutput(*mapping.at(result));
    Value& output = call.AddOutput(result->name);
    output.type = result->type;
    output.annotations = result->annotations;
    output.plan = result->plan;
    result->ReplaceAllUsesWith(output);
  }
  for (auto node = group.nodes.rbegin(); node != group.nodes.rend(); ++node) {
    graph.EraseNode(**node);
  }
}

}  // namespace

void OutlineGroups(Model& model, absl::Span<const FusedGroup> groups) {
  int number = 0;
  for (const FusedGroup& group : groups) {
    std::string name;
    do {
      name = absl::StrCat(FusedKindName(group.kind), "_", ++number);
    } while (model.FindFunction(kPlanDomain, name) != nullptr);
    Function& function = model.AddFunction(kPlanDomain, name);
    function.opsets = {{"", model.opset()}};
    Outline(group, function);
  }
  if (!groups.empty() && model.opset(kPlanDomain) == 0) model.SetOpset(kPlanDomain, 1);
}

}  // namespace onnxopt

#include "ir/onnx/graph_defaults.h"

#include <algorithm>
#include <vector>

#include "absl/functional/function_ref.h"
#include "ir/onnx/fields.h"
#include "onnx/onnx_pb.h"
#include "onnxopt/status.h"

namespace onnxopt {
namespace {

using NodeProtos = google::protobuf::RepeatedPtrField<onnx::NodeProto>;

// Inner nodes first, so that a graph which `visit` adds to a node is not visited.
void VisitNodes(NodeProtos& nodes, absl::FunctionRef<void(onnx::NodeProto&)> visit) {
  for (onnx::NodeProto& node : nodes) {
    for (onnx::AttributeProto& attribute : *node.mutable_attribute()) {
      if (attribute.has_g()) VisitNodes(*attribute.mutable_g()->mutable_node(), visit);
      for (auto& graph : *attribute.mutable_graphs()) VisitNodes(*graph.mutable_node(), visit);
    }
    visit(node);
  }
}

// The calls of `function` that leave `attribute` out. Also tells whether any call gives it.
std::vector<onnx::NodeProto*> CallsWithout(onnx::ModelProto& model,
                                           const onnx::FunctionProto& function,
                                           const std::string& attribute, bool& is_given) {
  std::vector<onnx::NodeProto*> calls;
  const auto visit = [&](onnx::NodeProto& node) {
    if (node.op_type() != function.name() || node.domain() != function.domain() ||
        node.overload() != function.overload()) {
      return;
    }
    if (std::ranges::count(node.attribute(), attribute, &onnx::AttributeProto::name) > 0) {
      is_given = true;
    } else {
      calls.push_back(&node);
    }
  };
  VisitNodes(*model.mutable_graph()->mutable_node(), visit);
  for (onnx::FunctionProto& caller : *model.mutable_functions()) {
    VisitNodes(*caller.mutable_node(), visit);
    for (onnx::AttributeProto& fallback : *caller.mutable_attribute_proto()) {
      if (fallback.has_g()) VisitNodes(*fallback.mutable_g()->mutable_node(), visit);
      for (auto& graph : *fallback.mutable_graphs()) VisitNodes(*graph.mutable_node(), visit);
    }
  }
  return calls;
}

// False when the function has no such default left.
bool SubstituteOne(onnx::ModelProto& model, onnx::FunctionProto& function) {
  auto& defaults = *function.mutable_attribute_proto();
  const auto found = std::find_if(defaults.begin(), defaults.end(), [](const auto& attribute) {
    return attribute.has_g() || attribute.graphs_size() > 0;
  });
  if (found == defaults.end()) return false;
  const onnx::AttributeProto fallback = std::move(*found);
  defaults.erase(found);

  bool is_given = false;
  const auto calls = CallsWithout(model, function, fallback.name(), is_given);
  onnx::FunctionProto* special = &function;
  if (is_given && !calls.empty()) {
    std::string name = function.name() + "_default";
    while (std::ranges::count(model.functions(), name, &onnx::FunctionProto::name) > 0) name += "_";
    for (onnx::NodeProto* call : calls) call->set_op_type(name);
    special = model.add_functions();
    *special = function;
    special->set_name(name);
  }
  if (is_given) function.add_attribute(fallback.name());
  if (is_given && calls.empty()) return true;
  VisitNodes(*special->mutable_node(), [&](onnx::NodeProto& node) {
    for (onnx::AttributeProto& attribute : *node.mutable_attribute()) {
      if (attribute.ref_attr_name() != fallback.name()) continue;
      const std::string name = attribute.name();
      attribute = fallback;
      attribute.set_name(name);
    }
  });
  return true;
}

}  // namespace

bool HasGraphDefaults(std::string_view model) {
  constexpr uint32_t kGraph = 6, kGraphs = 11;  // Of an AttributeProto.
  WireReader functions(model);
  for (WireField function; functions.Next(function);) {
    if (function.tag != BytesTag(model_field::kFunction)) continue;
    WireReader attributes(function.bytes);
    for (WireField attribute; attributes.Next(attribute);) {
      if (attribute.tag == BytesTag(function_field::kAttribute) &&
          (FindField(attribute.bytes, BytesTag(kGraph)).tag != 0 ||
           FindField(attribute.bytes, BytesTag(kGraphs)).tag != 0)) {
        return true;
      }
    }
  }
  return false;
}

absl::StatusOr<std::string> SubstituteGraphDefaults(std::string_view model) {
  constexpr size_t kMaxGrowth = 64 << 20;  // Defaults that refer to each other can double it each.
  onnx::ModelProto proto;
  if (!proto.ParseFromString(model)) return Invalid("it is damaged, or nested too deeply");
  for (int index = 0; index < proto.functions_size(); ++index) {
    while (SubstituteOne(proto, *proto.mutable_functions(index))) {
      if (proto.ByteSizeLong() <= model.size() + kMaxGrowth) continue;
      return Invalid("the graphs that its functions have as defaults expand to more than 64 MiB, ",
                     "which is the limit");
    }
  }
  return proto.SerializeAsString();
}

}  // namespace onnxopt

// Graph, Node and Value as Python classes.
#include "ir/onnx/schemas.h"
#include "python/native/data.h"
#include "python/native/edits.h"
#include "python/native/facts.h"

namespace onnxopt::python {
namespace {

using Metadata = std::map<std::string, std::string>;

template <typename Part>
std::vector<Handle<Part>> HandlesOf(const ModelHandle& model, absl::Span<Part* const> parts) {
  std::vector<Handle<Part>> handles;
  for (const Part* part : parts) handles.push_back(HandleOf(model, *part));
  return handles;
}

std::vector<Operand> SlotsOf(const ModelHandle& model, absl::Span<Value* const> slots) {
  std::vector<Operand> handles;
  for (const Value* value : slots) handles.push_back(HandleOf(model, value));
  return handles;
}

// Comparing and hashing look nothing up, so stale handles may stay in sets.
template <typename Part>
nb::class_<Handle<Part>> BindHandle(nb::module_& module, const char* name, const char* doc) {
  using Self = Handle<Part>;
  nb::class_<Self> type(module, name, doc);
  const auto equals = [](const Self& self, nb::handle other) {
    if (nb::isinstance<Self>(other)) return nb::object(nb::bool_(self == nb::cast<Self>(other)));
    // Else `Where(x == 0, a, b)` would quietly be Where(False, a, b).
    if (std::is_same_v<Part, Value> && PyNumber_Check(other.ptr()) != 0) {
      throw nb::type_error("== adds no node; write op.Equal, or compare the value's constant");
    }
    return nb::borrow(Py_NotImplemented);
  };
  type.def("__eq__", equals, "other"_a.none(),
           nb::sig("def __eq__(self, other: object, /) -> bool"))
      .def("__hash__", [](const Self& self) { return absl::HashOf(self.model.id, self.id); })
      .def("__repr__",
           [name](const Self& self) {
             try {
               const Part& part = Find(self);
               std::string kind = name;
               if constexpr (std::is_same_v<Part, Node>) kind = OpName(part) + " node";
               return absl::StrCat("<", kind, " '", part.name, "'>");
             } catch (const Failure&) {
               return absl::StrCat("<stale ", name, ">");
             }
           })
      .def_prop_ro(
          "metadata",
          [](const Self& self) {
            const auto& entries = Find(self).annotations.metadata;
            return Metadata(entries.begin(), entries.end());
          },
          "A copy of its metadata_props.");
  return type;
}

FactHandle FactOfValue(const ValueHandle& value) {
  Editing ask(value.model, Editing::Purpose::kAsk);
  return {ask.FactOf(ask[value]), value.model.id};
}

nb::object ConstantOfValue(const ValueHandle& value) {
  CheckWeights(value.model);
  const Tensor* constant = Find(value).constant();
  return constant != nullptr ? ArrayOf(Tensor(*constant), false) : ConstantOf(FactOfValue(value));
}

nb::object WeightOfValue(const ValueHandle& value) {
  CheckWeights(value.model);
  const Value& weight = Find(value);
  if (const SparseTensor* sparse = weight.sparse_initializer()) {
    return ArrayOf(Take(sparse->ToDense()), false);
  }
  return weight.is_weight() ? ArrayOf(Tensor(*weight.initializer()), false) : nb::none();
}

std::vector<NodeHandle> ReadersOf(const ValueHandle& value) {
  std::vector<int> ids;
  for (const Use& use : Find(value).uses()) {
    if (!use.node->is_return()) ids.push_back(use.node->id());
  }
  std::ranges::sort(ids);
  ids.erase(std::ranges::unique(ids).begin(), ids.end());
  std::vector<NodeHandle> readers;
  for (const int id : ids) readers.push_back({value.model, id});
  return readers;
}

nb::object AttributeValue(const NodeHandle& node, const std::string& name) {
  CheckWeights(node.model);
  if (const int slot = name == "axes" ? AxesSlot(Find(node)) : -1; slot >= 0) {
    const Operand axes = HandleOf<Value>(node.model, Find(node).input(slot));
    const nb::object constant = axes ? ConstantOfValue(*axes) : nb::none();
    return constant.is_none() ? nb::cast(axes) : constant.attr("ravel")().attr("tolist")();
  }
  const Attribute::Data data = AttributeOrDefault(Find(node), name);
  if (const auto* graph = std::get_if<Graph*>(&data))
    return nb::cast(HandleOf(node.model, **graph));
  if (const auto* graphs = std::get_if<std::vector<Graph*>>(&data)) {
    return nb::cast(HandlesOf<Graph>(node.model, *graphs));
  }
  return ToPython(data);
}

nb::object AttributesOf(const NodeHandle& node) {
  std::vector<std::string> names;
  for (const Attribute& attribute : Find(node).attributes()) names.push_back(attribute.name);
  nb::dict all;
  for (const std::string& name : names) all[nb::cast(name)] = AttributeValue(node, name);
  return nb::steal(PyDictProxy_New(all.ptr()));
}

std::string SideName(Side side) { return side == Side::kGpu ? "gpu" : "cpu"; }

nb::object PlanOfNode(const NodeHandle& node) {
  const NodePlan plan = Find(node).plan;
  if (plan.target.empty()) return nb::none();
  const std::vector<NodeHandle> waits = HandlesOf<Node>(node.model, plan.waits);
  const std::optional<int> stream = plan.stream == kHostStream ? std::nullopt : plan.stream;
  return Import("plan", "NodePlan")(SideName(plan.side), plan.target, plan.reason, stream, waits,
                                    plan.gpu);
}

nb::object PlanOfValue(const ValueHandle& value) {
  if (Find(value.model).plan.stage == Stage::kPlain || Find(value).is_weight()) return nb::none();
  const ValuePlan plan = Find(value).plan;
  const Operand alias = HandleOf<Value>(value.model, plan.alias_of);
  const char* layout = plan.layout == Layout::kRowMajor ? "row-major" : "channels-last";
  return Import("plan", "ValuePlan")(SideName(plan.side), layout, plan.offset, plan.bytes, alias,
                                     plan.gpu);
}

// Whether these two inputs of an operator must have one element type.
bool ShareType(const Place& place, const std::string& op, int first, int second) {
  const Model& model = *std::visit([](const auto& at) { return &Find(at.model); }, place);
  const auto [domain, type] = SplitOpName(op);
  if (first < 0 || second < 0) return false;
  const int opset = domain.empty() ? OpsetForExpansions(model) : std::max(model.opset(domain), 1);
  if (const std::string name = TypeNameOfInput(domain, type, opset, first); !name.empty()) {
    return name == TypeNameOfInput(domain, type, opset, second);
  }
  const OpRegistry ops = model.ops != nullptr ? *model.ops : OpRegistry();
  const OpDef* def = ops.Find(domain, type);
  return def != nullptr &&
         ((def->traits & kElementwise) != 0 ||
          (HasSlot(def->inputs.same_type, first) && HasSlot(def->inputs.same_type, second)));
}

void BindValue(nb::class_<ValueHandle>& type) {
  using Self = const ValueHandle&;
  type.def_prop_rw(
          "name", [](Self self) { return Find(self).name; }, RenameValue,
          "Its name, which must be unique by the time that the model is used.")
      .def_prop_ro(
          "graph", [](Self self) { return HandleOf(self.model, Find(self).graph()); },
          "The graph that it belongs to.")
      .def_prop_ro(
          "producer", [](Self self) { return HandleOf<Node>(self.model, Find(self).producer()); },
          "The node that writes it; None for an input or a weight.")
      .def_prop_ro("readers", ReadersOf, "The nodes that read it, in nested graphs too.")
      .def_prop_ro(
          "is_input", [](Self self) { return Find(self).is_input(); },
          "Whether it is an input of its graph.")
      .def_prop_ro(
          "is_output",
          [](Self self) {
            return std::ranges::any_of(Find(self).uses(), &Node::is_return, &Use::node);
          },
          "Whether a graph returns it.")
      .def_prop_ro(
          "type", [](Self self) { return FactOfValue(self).fact.ToString(); },
          "What inference knows of it, as text such as 'float[batch,3]'.")
      .def_prop_ro(
          "dtype", [](Self self) { return NumpyType(FactOfValue(self).fact.dtype); },
          nb::sig("def dtype(self) -> numpy.dtype | None"), "The element type, if it is known.")
      .def_prop_ro(
          "shape", [](Self self) { return ShapeOf(FactOfValue(self)); },
          nb::sig("def shape(self) -> tuple[int | Dim, ...] | None"),
          "The sizes that it has for every input; None if not even their number is known.")
      .def_prop_ro("constant", ConstantOfValue,
                   nb::sig("def constant(self) -> numpy.ndarray | None"),
                   "Its elements, read-only, if they are the same in every run and known.")
      .def_prop_rw("weight", WeightOfValue, SetWeight, nb::for_setter("array"_a.none()),
                   nb::for_getter(nb::sig("def weight(self) -> numpy.ndarray | None")),
                   "Its initializer, read-only and not copied, even where a caller may override "
                   "it. Assigning copies the array, unless that is large and read-only.")
      .def_prop_ro("plan", PlanOfValue, nb::sig("def plan(self) -> onnxopt.plan.ValuePlan | None"),
                   "Where it lives; None for a weight and in a plain model.")
      .def("declare", Declare, "dtype"_a, "shape"_a.none(),
           "Sets the declared type, as of an input. An axis is a size, a name or None.")
      .def("replace_uses", ReplaceUses, "other"_a, nb::kw_only(),
           "but"_a = std::vector<NodeHandle>(),
           "Makes all that read or return this value take `other`, but for the nodes `but`.");

  const std::pair<const char*, const char*> binary[] = {{"add", "Add"}, {"sub", "Sub"},
                                                        {"mul", "Mul"}, {"truediv", "Div"},
                                                        {"pow", "Pow"}, {"matmul", "MatMul"}};
  const auto build = [](const char* op, const auto&... operands) {
    return nb::cast<ValueHandle>(Import("building", "_arithmetic")(op, operands...));
  };
  for (const auto& [name, op] : binary) {
    type.def(absl::StrCat("__", name, "__").c_str(),
             [=](Self self, nb::handle other) { return build(op, self, other); });
    type.def(absl::StrCat("__r", name, "__").c_str(),
             [=](Self self, nb::handle other) { return build(op, other, self); });
  }
  type.def("__neg__", [=](Self self) { return build("Neg", self); });
  type.attr("__array_ufunc__") = nb::none();  // So that NumPy leaves `array * value` to the above.
}

void BindNode(nb::class_<NodeHandle>& type) {
  using Self = const NodeHandle&;
  type.def_prop_rw(
          "name", [](Self self) { return Find(self).name; }, RenameNode, "Its name; may be empty.")
      .def_prop_ro(
          "op", [](Self self) { return Find(self).op; }, "The operator, without its domain.")
      .def_prop_ro(
          "domain", [](Self self) { return Find(self).domain; }, "Empty for ONNX's own.")
      .def_prop_ro(
          "opset", [](Self self) { return Find(self).opset(); }, "The version of its domain.")
      .def_prop_ro(
          "graph", [](Self self) { return HandleOf(self.model, Find(self).graph()); },
          "The graph that it stands in.")
      .def_prop_ro(
          "inputs",
          [](Self self) { return nb::tuple(nb::cast(SlotsOf(self.model, Find(self).inputs()))); },
          nb::sig("def inputs(self) -> tuple[Value | typing.Any, ...]"), "None is an omitted one.")
      .def_prop_ro(
          "outputs",
          [](Self self) { return nb::tuple(nb::cast(SlotsOf(self.model, Find(self).outputs()))); },
          nb::sig("def outputs(self) -> tuple[Value | typing.Any, ...]"), "None is an omitted one.")
      .def_prop_ro(
          "output",
          [](Self self) {
            const Node& node = Find(self);
            if (node.output() == nullptr) Check(Invalid(node.Describe(), " has no first output"));
            return HandleOf(self.model, *node.output());
          },
          "The first output.")
      .def_prop_ro("attributes", AttributesOf,
                   nb::sig("def attributes(self) -> collections.abc.Mapping[str, typing.Any]"),
                   "Those that it states, read-only.")
      .def("attribute", AttributeValue, "name"_a,
           nb::sig("def attribute(self, name: str) -> typing.Any"),
           "The attribute, else its operator's default, else None. Where the opset has \"axes\" as "
           "an input, that is its list, or the Value if it is no constant.")
      .def_prop_ro(
          "graphs", [](Self self) { return HandlesOf(self.model, Find(self).subgraphs()); },
          "The graphs that it holds, such as the branches of an If.")
      .def_prop_ro("plan", PlanOfNode, nb::sig("def plan(self) -> onnxopt.plan.NodePlan | None"),
                   "Where it runs and why; None in a plain model.")
      .def_prop_ro(
          "is_erased", [](Self self) { return Find(self.model).FindNode(self.id) == nullptr; },
          "Whether any other use of it would raise StaleError.")
      .def(
          "replace",
          [](Self self, const nb::args& values) {
            std::vector<Operand> operands;
            if (!nb::try_cast(values, operands))
              throw nb::type_error("give a Value for each output");
            return Replace(self, operands);
          },
          nb::sig("def replace(self, *values: Value | None) -> bool"),
          "Gives the readers of its outputs `values` instead, and erases it. An output of a graph "
          "keeps its name; returns False if the node has to stay for that.")
      .def("erase", Erase, "Removes it. Nothing may read its outputs.")
      .def("set_input", SetInput, "slot"_a, "value"_a.none(), "None omits the input.")
      .def("set_attribute", SetAttribute, "name"_a, "value"_a.none(), "None removes it.")
      .def("add_graph", AddGraph, "attribute"_a, "Sets that attribute to a new, empty graph.");
}

void BindGraphClass(nb::class_<GraphHandle>& type) {
  using Self = const GraphHandle&;
  const auto values = [](absl::Span<Value* const> (Graph::*list)() const) {
    return [list](Self self) {
      return nb::typed<nb::tuple, ValueHandle, nb::ellipsis>(
          nb::tuple(nb::cast(HandlesOf(self.model, (Find(self).*list)()))));
    };
  };
  type.def_prop_ro(
          "name", [](Self self) { return Find(self).name; }, "Its name.")
      .def_prop_ro(
          "parent", [](Self self) { return HandleOf<Node>(self.model, Find(self).parent()); },
          "The node that holds it; None for the main graph and for a function's body.")
      .def_prop_ro(
          "nodes",
          [](Self self) {
            std::vector<NodeHandle> nodes;
            for (const Node& node : Find(self).nodes()) nodes.push_back(HandleOf(self.model, node));
            return nodes;
          },
          "A new list of its own nodes, in order.")
      .def_prop_ro("inputs", values(&Graph::inputs), "Its inputs.")
      .def_prop_ro("weights", values(&Graph::initializers), "Its initializers.")
      .def_prop_rw("outputs", values(&Graph::outputs), SetOutputs, "The values that it returns.")
      .def("add_input", AddInput, "name"_a, "dtype"_a, "shape"_a.none(),
           "Adds a tensor. An axis is a size, a name or None.")
      .def("remove_input", RemoveInput, "input"_a,
           "Removes an unread input, or makes one that has a default a plain weight.")
      .def("prune", Prune, "Erases the nodes and weights that no output needs, at any depth.");
}

}  // namespace

void BindGraph(nb::module_& module) {
  auto graph = BindHandle<Graph>(module, "Graph", "Nodes in order, with inputs and outputs.");
  auto node = BindHandle<Node>(module, "Node", "One use of an operator.");
  auto value = BindHandle<Value>(module, "Value",
                                 "An input, a weight or a node's output. Arithmetic on values "
                                 "adds nodes with the Builder that is in force.");
  BindGraphClass(graph);
  BindNode(node);
  BindValue(value);
  module.def("add_node", AddNode)
      .def("add_like", AddLike)
      .def("add_constant", AddConstant)
      .def("share_type", ShareType)
      .def("is_onnx_operator",
           [](const std::string& op) {
             return OpRegistry().Find("", op) != nullptr || SinceVersion("", op, NewestOpset());
           })
      .def("opset_at", [](const Place& place) {
        return std::visit([](const auto& at) { return OpsetForExpansions(Find(at.model)); }, place);
      });
}

}  // namespace onnxopt::python

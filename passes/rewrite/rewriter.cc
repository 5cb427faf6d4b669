// The rewriter's edits.
#include <algorithm>

#include "ir/support/text.h"
#include "passes/rewrite/facts.h"

namespace onnxopt {

Rewriter::Rewriter(Model& model, PassContext& context)
    : Builder(&model.graph()),
      context_(context),
      facts_(std::make_unique<Facts>(model, context)),
      outer_listener_(model.SetListener(this)),
      model_(model),
      first_new_value_(model.value_id_limit()) {}

Rewriter::~Rewriter() { model_.SetListener(outer_listener_); }

Namer& Rewriter::namer() { return namer_ ? *namer_ : namer_.emplace(model_.graph()); }

std::string Rewriter::NodeName(std::string_view op) {
  const bool named = before_ != nullptr && !before_->name.empty();
  // Rules may build on each other's nodes for long, and names must not grow without bound.
  return namer().NodeName(named && before_->name.size() < 256 ? absl::StrCat(before_->name, "_", op)
                                                              : op);
}

std::string Rewriter::ValueName(std::string_view wanted) {
  return namer().ValueName(wanted.empty() ? "constant" : wanted);
}

const absl::Status& Rewriter::status() const { return error_.ok() ? facts_->status() : error_; }

void Rewriter::Exclude(const Node& node) {
  if (node.id() >= std::ssize(excluded_)) excluded_.resize(model_.node_id_limit());
  excluded_[node.id()] = true;
}

const Shapes& Rewriter::shapes() const { return *facts_; }

const Shape* Rewriter::shape(const Value* value) const {
  if (value == nullptr) return nullptr;
  const Fact& known = fact(*value);
  return known.is_tensor() && known.shape ? &*known.shape : nullptr;
}

bool Rewriter::SameShape(const Value* a, const Value* b) const {
  const Shape* first = shape(a);
  const Shape* second = shape(b);
  return first != nullptr && second != nullptr && *first == *second;
}

absl::Status Rewriter::Refresh() {
  context_.analyses().Clear();
  return facts_->Load();
}

void Rewriter::InsertBefore(Node& node) {
  graph_ = &node.graph();
  before_ = &node;
}

void Rewriter::Keeping(absl::FunctionRef<void()> edits) {
  ++facts_->keeping;
  edits();
  --facts_->keeping;
}

bool Rewriter::Become(Node& node, std::string_view op, absl::Span<Value* const> inputs,
                      std::vector<Attribute> attributes) {
  if (!HoldNoGraph(attributes)) return false;
  if (context_.checks_rules_ && worklist_ != nullptr && node.id() < first_new_node_) {
    std::vector<Fact>& results = promised_.emplace_back(node.id(), std::vector<Fact>()).second;
    for (const Value* output : node.outputs()) results.push_back(output ? fact(*output) : Fact());
  }
  const std::vector<Value*> copy(inputs.begin(), inputs.end());  // They may be the node's own.
  SetOp(node, std::string(op));
  while (node.num_inputs() > 0) node.RemoveInput(node.num_inputs() - 1);
  while (!node.attributes().empty()) node.RemoveAttribute(std::string(node.attributes()[0].name));
  for (Value* input : copy) node.AddInput(input);
  for (Attribute& attribute : attributes) node.SetAttribute(std::move(attribute));
  model_.Touch();
  return true;
}

// At every opset, and in ONNX Runtime too.
bool Rewriter::IdentityTakes(const Value& value) const {
  const Fact& known = fact(value);
  return known.is_tensor() && known.dtype != DType::kUndefined && known.dtype < DType::kBFloat16 &&
         model_.opset() != 0;
}

absl::Status Rewriter::CheckReplacement(const Value& old, const Value* value) const {
  const auto name = [&] { return absl::StrCat("'", Printable(old.name), "'"); };
  if (value == nullptr) return Invalid(name(), " is read, and has no replacement");
  // A new node that read the old value would come to read its own result.
  absl::InlinedVector<const Value*, 4> sources = {value};
  for (size_t next = 0; next < sources.size(); ++next) {
    const Node* writer = sources[next]->producer();
    if (writer == old.producer()) return Invalid(name(), " cannot be computed from itself");
    if (writer == nullptr || sources[next]->id() < first_new_value_) continue;
    for (const Value* input : writer->inputs()) {
      if (input != nullptr && std::ranges::count(sources, input) == 0) sources.push_back(input);
    }
  }
  if (!context_.checks_rules_ || !Conflict(fact(old), fact(*value))) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(name(), " is ", Printable(fact(old).ToString()),
                                                    ", but its replacement is ",
                                                    Printable(fact(*value).ToString())));
}

bool Rewriter::Replace(Node& node, absl::Span<Value* const> values) {
  const auto can_be_output = [&](const Value& value) {
    return value.producer() != nullptr && &value.graph() == &node.graph() && !value.is_output();
  };
  for (int slot = 0; slot < node.num_outputs(); ++slot) {
    Value* output = node.output(slot);
    if (output == nullptr || output->uses().empty()) continue;
    Value* value = slot < std::ssize(values) ? values[slot] : nullptr;
    if (const absl::Status sound = CheckReplacement(*output, value); !sound.ok())
      return Fail(sound);
    if (!output->is_output() || can_be_output(*value)) continue;
    if (!node.Is("Identity")) {
      if (IdentityTakes(*output)) continue;
      return Decline("an output of the graph needs a writer, and Identity does not take its type");
    }
    // The Identity stays, for the graph's output alone.
    const uint64_t revision = model_.revision();
    Keeping([&] {
      if (node.input(0) != value) node.SetInput(0, value);
      for (const Use use : std::vector(output->uses().begin(), output->uses().end())) {
        if (use.node != &node.graph().return_node()) use.Set(value);
      }
    });
    return model_.revision() != revision || Decline("an output of the graph needs a writer");
  }
  InsertBefore(node);
  Keeping([&] {
    for (int slot = 0; slot < node.num_outputs(); ++slot) {
      Value* output = node.output(slot);
      if (output == nullptr || output->uses().empty()) continue;
      Value* value = values[slot];
      if (output->is_output() && !can_be_output(*value)) value = Add("Identity", {value});
      const bool is_new = value->id() >= first_new_value_ && can_be_output(*value);
      if (is_new) facts_->Adopt(*value, fact(*output));
      if (is_new || output->is_output()) {
        TakeOver(*output, *value);
      } else {
        output->ReplaceAllUsesWith(*value);
      }
    }
    node.graph().EraseNode(node);
  });
  if (worklist_ == nullptr) first_new_value_ = model_.value_id_limit();
  return true;
}

bool Rewriter::ReplaceWithConstants(Node& node, std::vector<Tensor> tensors) {
  for (const Value* output : node.outputs()) {
    if (output != nullptr && output->is_output() && !IdentityTakes(*output)) return false;
  }
  std::vector<Value*> values(node.num_outputs());
  for (int slot = 0; slot < std::min<int64_t>(node.num_outputs(), std::ssize(tensors)); ++slot) {
    const Value* output = node.output(slot);
    if (output == nullptr) continue;
    std::string name = output->is_output() ? ValueName(output->name + "_value") : output->name;
    values[slot] = &node.graph().AddInitializer(std::move(name), std::move(tensors[slot]));
  }
  return Replace(node, values);
}

std::vector<Node*> Rewriter::ReplaceWithBody(Node& node, const Body& body) {
  std::vector<Node*> added;
  Keeping([&] { added = onnxopt::ReplaceWithBody(node, body, namer()); });
  return added;
}

}  // namespace onnxopt

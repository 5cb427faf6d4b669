#include "ir/shapes/sizer.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "ir/shapes/walker.h"
#include "onnxopt/weights.h"

namespace onnxopt {
namespace {

using Key = absl::InlinedVector<uint64_t, 12>;

// The memory is emptied when it has more results than these, or than a few for each node.
constexpr size_t kMostRemembered = 8192;
// Shape rules get no larger weight, so that those of one shape have one number.
constexpr int64_t kMostSeenElements = 1024;

// Empty where the fact holds an unknown: two results that look alike may then differ.
Key KeyOf(const Fact& fact) {
  if (!fact.is_tensor() || !fact.shape) return {};
  Key key = {static_cast<uint64_t>(fact.dtype), static_cast<uint64_t>(fact.source)};
  for (const std::optional<Shape>* list : {&fact.shape, &fact.elements}) {
    key.push_back(*list ? (*list)->size() + 1 : 0);
    for (const Dim& each : list->has_value() ? absl::MakeSpan(**list) : absl::Span<const Dim>()) {
      if (!each.is_constant()) return {};
      key.push_back(each.lower_bound());
    }
  }
  if (!fact.constant || fact.elements) return key;
  if (fact.dtype == DType::kString || fact.constant->size() > kMostSeenElements) return {};
  const size_t start = key.size();
  key.resize(start + fact.constant->byte_size() / sizeof(uint64_t) + 1);
  std::copy_n(fact.constant->data<char>(), fact.constant->byte_size(),
              reinterpret_cast<char*>(&key[start]));
  return key;
}

void Complete(Sized& sized, uint64_t number) {
  sized.number = number;
  std::optional<Dims> dims = sized.fact.dims();
  if (!dims) return;
  sized.dtype = sized.fact.dtype;
  sized.dims = *std::move(dims);
  sized.bytes = sized.fact.byte_size().value_or(0);
}

// Appends all that inference reads of a node but its operands. False if that cannot be written.
bool Describe(const Node& node, bool in_body, std::string& text) {
  absl::StrAppend(&text, node.opset(), ";");
  for (const Attribute& attribute : node.attributes()) {
    const std::string encoded = EncodePlainAttribute(attribute);
    if (encoded.empty()) return false;
    absl::StrAppend(&text, encoded.size(), ":", encoded);
  }
  for (const Value* output : node.outputs()) {
    if (output == nullptr) text += "-";
    if (output != nullptr) absl::StrAppend(&text, output->type.kind, ".", output->type.dtype, ",");
  }
  const Function* function = node.graph().model().FindFunction(node);
  // Each fused call has a function of its own.
  if (function == nullptr || node.domain != kPlanDomain || FindOp(node) != nullptr) {
    const std::string name = absl::StrCat(node.domain, ":", node.overload, ":",
                                          node.domain == kPlanDomain ? PlanOpOf(node) : node.op);
    absl::StrAppend(&text, name.size(), ":", name);
    return true;
  }
  if (in_body || !function->attributes.empty()) return false;
  absl::flat_hash_map<const Value*, size_t> numbers = {{nullptr, 0}};
  const auto list = [&](absl::Span<Value* const> values) {
    for (const Value* value : values) {
      absl::StrAppend(&text, numbers.try_emplace(value, numbers.size()).first->second, ",");
    }
    text += "|";
  };
  list(function->body.inputs());
  for (const Node& inner : function->body.nodes()) {
    if (!Describe(inner, true, text)) return false;
    list(inner.inputs());
    list(inner.outputs());
  }
  list(function->body.outputs());
  return true;
}

}  // namespace

struct Sizer::Memory {
  std::shared_ptr<const void> weights;
  std::deque<Sized> facts;
  absl::flat_hash_map<Key, const Sized*> by_contents;
  absl::flat_hash_map<Key, absl::InlinedVector<const Sized*, 2>> results;
};

// The walker writes facts through this. They get their numbers when they are next read.
Fact& Sizes::Mutable(const Value& value) {
  const Sized*& entry = values_[value.id()];
  if (entry->number != 0) entry = &own_.emplace_back(Sized{entry->fact});
  return const_cast<Fact&>(entry->fact);
}

class Sizer::Pass final : public Walker {
 public:
  Pass(Sizer& sizer, Sizes& sizes) : sizer_(sizer), memory_(*sizer.memory_), sizes_(sizes) {}

  absl::Status Run(const InputShapes& inputs) {
    Graph& graph = sizer_.model_.graph();
    for (int position = 0; position < std::ssize(graph.inputs()); ++position) {
      const Value& input = *graph.inputs()[position];
      if (input.is_weight() && sizer_.model_.ir_version < 4) continue;
      ASSIGN_OR_RETURN(Fact fact, InferInput(input, position, inputs));
      sizes_.values_[input.id()] = &sizes_.own_.emplace_back(Sized{std::move(fact)});
      Number(input);
    }
    Frame frame{sizes_};
    RETURN_IF_ERROR(InferGraph(graph, frame, OnError::kStop));
    for (Sized& sized : sizes_.own_) {
      if (sized.number == 0) Complete(sized, ++sizer_.last_number_);
    }
    return absl::OkStatus();
  }

  void LoadWeights(const Graph& graph, Shapes& shapes) {
    Frame frame{shapes};
    Walker::InferWeights(graph, frame);
    for (const Value* input : graph.inputs()) {
      if (input->is_weight() && graph.parent() == nullptr) InferSource(*input, shapes);
    }
  }

 private:
  // False if the value's fact equals no other.
  bool Number(const Value& value) {
    const Sized*& entry = sizes_.values_[value.id()];
    if (entry->number != 0) return true;
    Key key = KeyOf(entry->fact);
    if (key.empty()) {
      Complete(const_cast<Sized&>(*entry), ++sizer_.last_number_);
      return false;
    }
    const Sized*& known = memory_.by_contents[std::move(key)];
    if (known == nullptr) {
      Complete(memory_.facts.emplace_back(Sized{entry->fact}), ++sizer_.last_number_);
      known = &memory_.facts.back();
    }
    const bool is_last = entry == &sizes_.own_.back();
    entry = known;
    if (is_last) sizes_.own_.pop_back();
    return true;
  }

  void InferWeights(const Graph& graph, Frame& frame) override {
    if (frame.call != nullptr) Walker::InferWeights(graph, frame);
  }

  absl::Status InferNode(const Node& node, Frame& frame, OnError on_error) override {
    if (frame.call != nullptr) return Walker::InferNode(node, frame, on_error);
    Key key = {static_cast<uint64_t>(sizer_.classes_[node.id()])};
    for (const Value* input : node.inputs()) {
      if (input != nullptr) Number(*input);
      key.push_back(input != nullptr ? sizes_.Of(*input).number : 0);
    }
    if (const auto found = memory_.results.find(key); found != memory_.results.end()) {
      for (const Value* output : node.outputs()) {
        if (output != nullptr) sizes_.values_[output->id()] = found->second[output->output_index()];
      }
      return absl::OkStatus();
    }
    const absl::Status status = Walker::InferNode(node, frame, on_error);
    bool reusable = status.ok() && node.subgraphs().empty();
    absl::InlinedVector<const Sized*, 2> results;
    for (const Value* output : node.outputs()) {
      reusable = (output == nullptr || Number(*output)) && reusable;
      results.push_back(output != nullptr ? &sizes_.Of(*output) : nullptr);
    }
    if (reusable) memory_.results[std::move(key)] = std::move(results);
    return status;
  }

  Sizer& sizer_;
  Memory& memory_;
  Sizes& sizes_;
};

Sizer::Sizer(const Model& model)
    : model_(model),
      classes_(model.node_id_limit()),
      fixed_(std::make_shared<std::deque<Sized>>(1)),
      weights_(model.value_id_limit(), &fixed_->front()),
      memory_(std::make_shared<Memory>(Memory{fixed_})) {
  fixed_->front().number = ++last_number_;
  absl::flat_hash_map<std::string, int> by_text;
  ForEachNode(model.graph(), [&](const Node& node) {
    std::string text;
    classes_[node.id()] = Describe(node, false, text)
                              ? by_text.try_emplace(text, node.id()).first->second
                              : node.id();
  });
  Sizes loaded;
  loaded.values_ = weights_;
  absl::flat_hash_map<Key, const Sized*> by_contents;
  ForEachGraph(model.graph(), [&](const Graph& graph) {
    Pass(*this, loaded).LoadWeights(graph, loaded);
    for (const Value* weight : graph.initializers()) {
      Fact fact = loaded[*weight];
      if (fact.constant && fact.constant->size() > kMostSeenElements) fact.constant.reset();
      Key key = KeyOf(fact);
      const Sized* unique = nullptr;
      const Sized*& known = key.empty() ? unique : by_contents[std::move(key)];
      if (known == nullptr) {
        Complete(fixed_->emplace_back(Sized{std::move(fact)}), ++last_number_);
        known = &fixed_->back();
      }
      weights_[weight->id()] = known;
    }
  });
}

Sizer::~Sizer() = default;

absl::StatusOr<std::shared_ptr<const Sizes>> Sizer::Infer(const InputShapes& inputs) {
  auto sizes = std::make_shared<Sizes>();
  sizes->values_ = weights_;
  const std::lock_guard lock(mutex_);
  if (memory_->results.size() + memory_->facts.size() > kMostRemembered + 2 * classes_.size()) {
    memory_ = std::make_shared<Memory>(Memory{fixed_});
  }
  sizes->shared_ = memory_;
  RETURN_IF_ERROR(Pass(*this, *sizes).Run(inputs));
  return sizes;
}

}  // namespace onnxopt

#include "passes/cures/sizes.h"

#include <algorithm>
#include <cmath>

#include "absl/container/flat_hash_set.h"
#include "onnxopt/op.h"
#include "onnxopt/rewrite.h"
#include "onnxopt/status.h"
#include "passes/cures/worth.h"
#include "passes/legalize/cure.h"
#include "passes/onnxruntime/prediction.h"

namespace onnxopt {
namespace {

constexpr int kLongestChain = 8;

// Empty unless the value is one integer that the shapes of the inputs decide. Exporters also use
// the largest integers, for "to the end".
std::optional<Dim> OneSize(const Fact& fact) {
  if ((fact.dtype != DType::kInt64 && fact.dtype != DType::kInt32) || fact.rank() > 1 ||
      fact.source == Source::kData || !fact.elements || fact.elements->size() != 1) {
    return std::nullopt;
  }
  const Dim& size = fact.elements->front();
  const std::optional<int64_t> small = size.Evaluate([](const Dim& /*leaf*/) { return 2; });
  return small && std::abs(static_cast<double>(*small)) < 0x1p30 ? std::optional(size)
                                                                 : std::nullopt;
}

// The optimiser makes this Slice too, once it has placed the nodes. It then computes the bounds on
// the GPU, and copies each back.
Rule SliceForGather(const TargetSet& targets) {
  const Capture table, start, limit, step;
  const auto slice = [=, &targets](Match& m, Rewriter& r) {
    const std::optional<Dim> first = OneSize(m.fact(start));
    const std::optional<Dim> end = OneSize(m.fact(limit));
    const std::optional<Dim> stride = OneSize(m.fact(step));
    if (!first || !end || !stride || first->lower_bound() < 0 || end->lower_bound() < 0 ||
        stride->lower_bound() < 1) {
      return r.Decline("its positions may be negative, or fall");
    }
    const DType dtype = m.fact(start).dtype;
    if (targets.PinOf(m.root()) != nullptr || dtype != DType::kInt64 ||
        !targets.RunsOnGpu(m.root(), r.shapes()) ||
        !HasKernelFor(targets, r.opset(), "Slice", {m.fact(table).dtype, dtype, dtype})) {
      return r.Decline("it is pinned, or it or the Slice would be on the CPU");
    }
    const auto list = [&](const Capture& bound, const Dim& size) {
      return size.is_constant() ? r.Ints({*size.constant()}, m.root().name + "_bound")
                                : r.Add("Reshape", {m[bound], r.Ints({1}, "one")});
    };
    return r.Become(
        m.root(), "Slice",
        {m[table], list(start, *first), list(limit, *end),
         r.Ints({m.root().GetInt("axis", 0)}, m.root().name + "_axes"), list(step, *stride)});
  };
  return {"slice-for-gather", Op("Gather", table, OneUse(Op("Range", start, limit, step))), slice};
}

bool ReadsSizes(const Node& node) {
  return node.Is("Shape") || node.Is("Size") || node.Is("SequenceLength");
}

// Whether a few nodes compute the value from constants and from such nodes. `left` is their budget.
bool FollowsFromSizes(const Value& value, int& left) {
  const Node* writer = value.producer();
  if (writer == nullptr) return value.constant() != nullptr && value.constant()->rank() <= 1;
  if (--left < 0 || !writer->subgraphs().empty() || !writer->domain.empty() || IsRandom(*writer)) {
    return false;
  }
  return ReadsSizes(*writer) || std::ranges::all_of(writer->inputs(), [&](const Value* input) {
           return input == nullptr || FollowsFromSizes(*input, left);
         });
}

// ONNX Runtime keeps a node on the CPU only if the Shape behind it stands in its own graph. So a
// nested graph computes again the sizes that it captures. Says whether one did.
bool RepeatCapturedSizes(Model& model) {
  std::optional<Namer> namer;
  ForEachGraph(model.graph(), [&](Graph& graph) {
    if (graph.parent() == nullptr) return;
    ValueMapping repeated;
    const auto repeat = [&](const auto& self, const Value& value, Node& before) -> void {
      const Node* writer = value.producer();
      if (writer == nullptr || repeated.contains(&value)) return;
      for (const Value* input : writer->inputs()) {
        if (input != nullptr && !ReadsSizes(*writer)) self(self, *input, before);
      }
      if (!namer) namer.emplace(model.graph());
      Node& copy = CloneNode(*writer, graph, &before, repeated);
      copy.name = namer->NodeName(copy.name);
      for (Value* output : copy.outputs()) {
        if (output != nullptr) output->name = namer->ValueName(output->name);
      }
    };
    for (Node& node : graph.nodes()) {
      for (int slot = 0; slot < node.num_inputs(); ++slot) {
        const Value* input = node.input(slot);
        int left = kLongestChain;
        if (input == nullptr || input->producer() == nullptr || &input->graph() == &graph ||
            IsHostSlot(node, slot) || !FollowsFromSizes(*input, left)) {
          continue;
        }
        repeat(repeat, *input, node);
        node.SetInput(slot, repeated[input]);
      }
    }
  });
  return namer.has_value();
}

// ONNX Runtime keeps a graph's own weight on both sides, but copies a captured one in each run.
absl::Status RepeatCapturedWeights(Model& model, const TargetSet& targets, PassContext& context) {
  constexpr int64_t kMostBytes = 1024;
  if (!AnyNode(model.graph(), IsControlFlow)) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::vector<ort::Memcpy> copies,
                   ort::PredictMemcpys(model, targets, {.optimizes = false}));
  absl::flat_hash_set<std::pair<std::string_view, std::string_view>> crossing;
  for (const ort::Memcpy& copy : copies) crossing.emplace(copy.graph, copy.value);
  Namer namer(model.graph());
  ForEachGraph(model.graph(), [&](Graph& graph) {
    ValueMapping repeated;
    for (Node& node : graph.nodes()) {
      for (int slot = 0; slot < node.num_inputs(); ++slot) {
        const Value* input = node.input(slot);
        const Tensor* weight = input != nullptr ? input->constant() : nullptr;
        if (weight == nullptr || weight->byte_size() > kMostBytes || &input->graph() == &graph ||
            !crossing.contains({graph.name, input->name})) {
          continue;
        }
        Value*& own = repeated[input];
        if (own == nullptr) {
          own = &graph.AddInitializer(namer.ValueName(input->name), *weight);
          context.Count("repeated weights");
        }
        node.SetInput(slot, own);
      }
    }
  });
  return absl::OkStatus();
}

// A Range reads its bounds on the host and writes on the GPU, so one of a single element brings a
// size over as the argument of a kernel.
bool WriteOnGpu(const Upload& upload, const TargetSet& targets, Rewriter& r) {
  const auto is_plain = [&](const Use& use) {
    return &use.node->graph() == &upload.value->graph() && !use.node->is_return() &&
           use.node->subgraphs().empty();
  };
  Value* size = SizeBehind(*upload.value, r.shapes(), targets);
  if (size == nullptr || !std::ranges::all_of(upload.readers, is_plain)) return false;
  Node* writer = upload.value->producer();
  const bool is_cast = size != upload.value;
  const Fact fact = r.fact(*size);
  r.InsertBefore(*writer->next());
  Value* one = r.Scalar(fact.dtype, 1);
  Value* no_axes = r.Ints({}, "no_axes");
  Value* start = fact.rank() == 0 ? size : r.Add("Reshape", {size, no_axes});
  Value* written = r.Add("Range", {start, r.Add("Add", {start, one}), one});
  // Straight before a Gather, the optimiser would take the Range apart.
  written = r.Add("Reshape", {written, fact.rank() == 0 ? no_axes : r.Ints({1}, "one")});
  if (is_cast) written = r.AddLike(*writer, {written}).output();
  for (const Use use : upload.readers) use.Set(written);
  if (is_cast && IsUnread(*writer)) writer->graph().EraseNode(*writer);
  return true;
}

}  // namespace

Value* SizeBehind(const Value& value, const Shapes& shapes, const TargetSet& targets) {
  const Node* writer = value.producer();
  if (writer == nullptr || shapes[value].source != Source::kSizes) return nullptr;
  const bool is_cast = writer->Is("Cast") && !OneSize(shapes[value]);
  Value* size = is_cast ? writer->input(0) : writer->output(value.output_index());
  const DType dtype = shapes[*size].dtype;
  const int opset = writer->graph().model().opset();
  const bool works = OneSize(shapes[*size]) && (!is_cast || targets.RunsOnGpu(*writer, shapes)) &&
                     HasKernelFor(targets, opset, "Range", {dtype, dtype, dtype}) &&
                     HasKernelFor(targets, opset, "Reshape", {dtype, DType::kInt64});
  return works ? size : nullptr;
}

absl::Status CureSizes(Model& model, const TargetSet& targets, PassContext& context) {
  if (!AnyNode(model.graph(), ReadsSizes)) return RepeatCapturedWeights(model, targets, context);
  RETURN_IF_ERROR(Rewriter(model, context).Apply({SliceForGather(targets)}));

  if (const std::unique_ptr<Model> trial = model.Clone(); RepeatCapturedSizes(*trial)) {
    const absl::StatusOr<int> with = CountCopies(*trial, targets, context, true);
    const absl::StatusOr<int> without = CountCopies(model, targets, context, true);
    if (with.ok() && without.ok() && *with < *without) RepeatCapturedSizes(model);
  }

  Rewriter r(model, context);
  RETURN_IF_ERROR(r.Refresh());
  for (const Upload& upload : FindUploads(model, context)) {
    r.Keeping([&] {
      if (WriteOnGpu(upload, targets, r)) context.Count("sizes written on the GPU");
    });
  }
  RETURN_IF_ERROR(r.status());
  return RepeatCapturedWeights(model, targets, context);
}

}  // namespace onnxopt

#include "passes/planning/binding.h"

#include <algorithm>
#include <bitset>
#include <limits>
#include <utility>

#include "ir/ops/state.h"
#include "ir/shapes/ranges.h"
#include "onnxopt/op.h"
#include "onnxopt/packer.h"
#include "onnxopt/status.h"
#include "passes/planning/lifetimes.h"

namespace onnxopt {
namespace {

// No sum of sizes or offsets may pass this, so none overflows.
constexpr int64_t kMostBytes = std::numeric_limits<int64_t>::max() / 8;

// Gives `offsets` to the lifetimes that have a size, and returns the bytes that they take.
absl::StatusOr<int64_t> Pack(const Conflicts& conflicts, const std::vector<int64_t>& sizes,
                             Binder::Effort effort, std::vector<int64_t>& offsets) {
  int64_t top = 0;
  std::vector<int> packed_as(sizes.size(), -1);
  for (int pool = 0; pool < conflicts.pools; ++pool) {
    PackProblem problem;
    std::vector<int> members;
    for (int i = 0; i < std::ssize(sizes); ++i) {
      if (sizes[i] == 0 || conflicts.lifetimes[i].pool != pool) continue;
      packed_as[i] = static_cast<int>(members.size());
      members.push_back(i);
      problem.buffers.push_back(
          {.lower = i, .upper = conflicts.lifetimes[i].upper, .size = sizes[i]});
    }
    if (members.empty()) continue;
    for (const auto& [a, b] : conflicts.others) {
      if (sizes[a] > 0 && sizes[b] > 0) problem.conflicts.emplace_back(packed_as[a], packed_as[b]);
    }
    // A small problem gets a small budget, since a model may have thousands of nested graphs.
    const int64_t count = std::min<int64_t>(std::ssize(members), 1000);
    const int64_t steps = std::min(PackOptions::kDefaultMaxSteps, 4000 * count * count);
    const Packer packer(
        {.alignment = kArenaAlignment, .max_steps = effort == Binder::Effort::kQuick ? 0 : steps});
    ASSIGN_OR_RETURN(const Packing packing, packer.Pack(problem));
    for (size_t i = 0; i < members.size(); ++i) offsets[members[i]] = top + packing.offsets[i];
    top += packing.height;
  }
  return top;
}

class PlanBinder : public Binder {
 public:
  PlanBinder(const Model& model, Lifetimes lifetimes)
      : model_(model), lifetimes_(std::move(lifetimes)), stream_gpus_(GpusOfStreams(model)) {
    for (const Lifetimes::Place& place : lifetimes_.places) {
      if (!place.value->is_weight()) continue;
      std::bitset<ArenaOf(Space::kGpu, kMaxGpus)> arenas;
      for (const Use use : place.value->uses()) {
        if (use.access() == Access::kShape || IsWeightUpload(*use.node)) continue;
        const int arena = ArenaOf(use.access() == Access::kGpu ? Space::kGpu : Space::kHost,
                                  use.node->plan.GpuOf(use.slot));
        if (!arenas[arena]) weights_.emplace_back(place.value, arena);
        arenas[arena] = true;
      }
    }
  }

  absl::StatusOr<Binding> Bind(std::shared_ptr<const Shapes> shapes, Effort effort,
                               bool is_range) const override {
    ASSIGN_OR_RETURN(Binding binding, Measure(std::move(shapes), is_range));
    for (int arena = 0; arena < CountArenas(model_); ++arena)
      RETURN_IF_ERROR(Place(arena, effort, binding));
    for (const Lifetimes::Place& place : lifetimes_.places) {
      binding.buffers[place.value->id()].offset =
          place.has_no_bytes ? std::optional<int64_t>(0) : binding[*place.root].offset;
    }
    Total(binding);
    return binding;
  }

  absl::StatusOr<Binding> Recorded(std::shared_ptr<const Shapes> shapes) const override {
    ASSIGN_OR_RETURN(Binding binding, Measure(std::move(shapes), !model_.plan.limits.empty()));
    for (const Lifetimes::Place& place : lifetimes_.places) {
      const ValuePlan& plan = place.value->plan;
      Buffer& buffer = binding.buffers[place.value->id()];
      if (!plan.offset.has_value()) continue;
      if (*plan.offset < 0 || *plan.offset > kMostBytes || !buffer.bytes.has_value()) {
        return Invalid("'", place.value->name, "' cannot be at offset ", *plan.offset,
                       "; plan-memory gives it a right place");
      }
      buffer.offset = plan.offset;
    }
    Total(binding);
    return binding;
  }

 private:
  // A binding with spaces and sizes.
  absl::StatusOr<Binding> Measure(std::shared_ptr<const Shapes> shapes, bool is_range) const {
    Binding binding = {.shapes = std::move(shapes), .is_range = is_range};
    binding.buffers.resize(model_.value_id_limit());
    binding.memory.resize(CountArenas(model_));
    int64_t total = 0;
    auto fits = [&](int64_t bytes) {
      if (bytes < 0 || bytes > kMostBytes - total) return false;
      total += AlignedBytes(bytes);
      return true;
    };
    for (const Lifetimes::Place& place : lifetimes_.places) {
      Buffer& buffer = binding.buffers[place.value->id()];
      buffer.space = SpaceOfArena(place.arena);
      buffer.gpu = GpuOfArena(place.arena);
      buffer.bytes = place.has_no_bytes ? 0 : binding.NeededBytes(*place.value);
      // A view has as many bytes as its input, even where data decides its shape.
      const Value* source = place.value->plan.alias_of;
      if (source != nullptr && rows::CacheOf(*place.value) == nullptr &&
          (!buffer.bytes.has_value() || (is_range && binding[*source].bytes.has_value()))) {
        buffer.bytes = binding[*source].bytes;
      }
      if (!fits(buffer.bytes.value_or(0))) {
        return Invalid("the model's sizes overflow at '", place.value->name, "', which is ",
                       (*binding.shapes)[*place.value].ToString(), "; use smaller input sizes");
      }
    }
    if (!std::ranges::all_of(model_.plan.workspace_bytes, fits)) {
      return Invalid("the plan's workspace sizes are out of range; lower the model again");
    }
    return binding;
  }

  // Where the graphs of one node take `of_scopes` each, what the lifetime takes.
  static int64_t SizeOf(const Lifetime& lifetime, const Binding& binding,
                        const std::vector<int64_t>& of_scopes, bool shared) {
    if (lifetime.value >= 0) return AlignedBytes(binding.buffers[lifetime.value].bytes.value_or(0));
    int64_t size = 0;
    for (int scope : lifetime.scopes) {
      size = shared ? std::max(size, of_scopes[scope]) : size + of_scopes[scope];
    }
    return size;
  }

  // Packs each graph by itself, inner ones first, and then adds up the offsets from the outside in.
  absl::Status Place(int arena, Effort effort, Binding& binding) const {
    const bool reuse = model_.plan.reuse;
    const size_t scopes = lifetimes_.scopes.size();
    std::vector<int64_t> heights(scopes);
    std::vector<std::vector<int64_t>> offsets(scopes);
    std::vector<int64_t> sizes;
    for (size_t scope = 0; scope < scopes; ++scope) {
      const Conflicts& conflicts = lifetimes_.scopes[scope].arenas[arena];
      sizes.clear();
      for (const Lifetime& lifetime : conflicts.lifetimes) {
        sizes.push_back(SizeOf(lifetime, binding, heights, reuse));
      }
      offsets[scope].resize(sizes.size());
      if (reuse) {
        ASSIGN_OR_RETURN(heights[scope], Pack(conflicts, sizes, effort, offsets[scope]));
        continue;
      }
      for (size_t i = 0; i < sizes.size(); ++i) {
        offsets[scope][i] = std::exchange(heights[scope], heights[scope] + sizes[i]);
      }
    }
    std::vector<int64_t> bases(scopes);
    for (size_t scope = scopes; scope-- > 0;) {
      const std::vector<Lifetime>& lifetimes = lifetimes_.scopes[scope].arenas[arena].lifetimes;
      for (size_t i = 0; i < lifetimes.size(); ++i) {
        int64_t offset = bases[scope] + offsets[scope][i];
        for (int inner : lifetimes[i].scopes) {
          bases[inner] = offset;
          if (!reuse) offset += heights[inner];
        }
        if (lifetimes[i].value < 0) continue;
        Buffer& buffer = binding.buffers[lifetimes[i].value];
        if (buffer.bytes.has_value()) buffer.offset = *buffer.bytes > 0 ? offset : 0;
      }
    }
    return absl::OkStatus();
  }

  int64_t LowerBound(int arena, const Binding& binding) const {
    std::vector<int64_t> peaks;
    std::vector<int64_t> changes;
    for (const Lifetimes::Scope& scope : lifetimes_.scopes) {
      changes.assign(scope.positions + 1, 0);
      for (const Lifetime& lifetime : scope.arenas[arena].lifetimes) {
        if (lifetime.value >= 0 && !binding.buffers[lifetime.value].offset.has_value()) continue;
        const int64_t size = SizeOf(lifetime, binding, peaks, true);
        changes[lifetime.first] += size;
        changes[lifetime.last + 1] -= size;
      }
      int64_t live = 0;
      int64_t peak = 0;
      for (int64_t change : changes) peak = std::max(peak, live += change);
      peaks.push_back(peak);
    }
    return peaks.back();
  }

  // Fills in the figures, and puts the workspaces above the GPU's buffers.
  void Total(Binding& binding) const {
    for (const Buffer& buffer : binding.buffers) {
      if (!buffer.offset.has_value()) continue;
      MemoryUse& use = binding.memory[buffer.arena()];
      use.arena_bytes = std::max(use.arena_bytes, AlignedBytes(*buffer.offset + *buffer.bytes));
      use.unshared_bytes += AlignedBytes(*buffer.bytes);
    }
    for (int arena = 0; arena < CountArenas(model_); ++arena) {
      binding.memory[arena].lower_bound_bytes = LowerBound(arena, binding);
    }
    for (const auto& [weight, arena] : weights_) {
      binding.memory[arena].weight_bytes += binding[*weight].bytes.value_or(0);
    }
    for (size_t stream = 0; stream < model_.plan.workspace_bytes.size(); ++stream) {
      MemoryUse& gpu = binding.memory[ArenaOf(Space::kGpu, stream_gpus_[stream])];
      binding.workspace_offsets.push_back(gpu.arena_bytes);
      for (int64_t* figure :
           {&gpu.arena_bytes, &gpu.lower_bound_bytes, &gpu.unshared_bytes, &gpu.workspace_bytes}) {
        *figure += AlignedBytes(model_.plan.workspace_bytes[stream]);
      }
    }
  }

  const Model& model_;
  const Lifetimes lifetimes_;
  const std::vector<int> stream_gpus_;
  std::vector<std::pair<const Value*, int>> weights_;  // With each arena beside which one is read.
};

}  // namespace

std::vector<int> GpusOfStreams(const Model& model) {
  std::vector<int> gpus(std::max<size_t>(model.plan.workspace_bytes.size(), 1));
  ForEachNode(model.graph(), [&](const Node& node) {
    const int stream = node.plan.stream.value_or(kHostStream);
    if (stream < 0) return;
    if (stream >= std::ssize(gpus)) gpus.resize(stream + 1);
    gpus[stream] = node.plan.gpu;
  });
  return gpus;
}

std::optional<int64_t> Binding::NeededBytes(const Value& value) const {
  return is_range ? MostBytes((*shapes)[value]) : (*shapes)[value].byte_size();
}

absl::StatusOr<std::unique_ptr<Binder>> Binder::Create(const Model& model) {
  ASSIGN_OR_RETURN(Lifetimes lifetimes, Lifetimes::Of(model));
  return std::make_unique<PlanBinder>(model, std::move(lifetimes));
}

}  // namespace onnxopt

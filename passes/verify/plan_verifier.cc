#include "passes/verify/plan_verifier.h"

#include <algorithm>
#include <array>
#include <limits>
#include <map>
#include <string_view>
#include <vector>

#include "ir/ops/state.h"
#include "onnxopt/op.h"
#include "onnxopt/status.h"
#include "passes/verify/residency.h"
#include "passes/verify/state.h"
#include "passes/verify/trace.h"

namespace onnxopt {
namespace {

// Far above any memory, and low enough that sums cannot overflow.
constexpr int64_t kAddressLimit = std::numeric_limits<int64_t>::max() / 2;

std::string_view Name(Space space) {
  return space == Space::kGpu ? "gpu" : space == Space::kPinned ? "pinned" : "host";
}

// The tenant that wrote each byte of one arena last.
class Occupancy {
 public:
  struct Range {
    int64_t end;
    const Trace::Tenant* tenant;
  };
  using Iterator = std::map<int64_t, Range>::const_iterator;

  // The first range that ends above `address`.
  Iterator From(int64_t address) const {
    auto at = ranges_.upper_bound(address);
    return at != ranges_.begin() && std::prev(at)->second.end > address ? std::prev(at) : at;
  }
  Iterator end() const { return ranges_.end(); }

  void Assign(int64_t begin, Range range) {
    auto at = From(begin);
    while (at != ranges_.end() && at->first < range.end) {
      const auto [old_begin, old] = *at;
      if (old_begin == begin && old.end == range.end) {
        ranges_.erase(at, at)->second = range;
        return;
      }
      at = ranges_.erase(at);
      if (old_begin < begin) ranges_.emplace_hint(at, old_begin, Range{begin, old.tenant});
      if (old.end > range.end) at = ranges_.emplace_hint(at, range.end, old);
    }
    ranges_.emplace_hint(at, begin, range);
  }

 private:
  std::map<int64_t, Range> ranges_;  // By first byte.
};

class Verifier : public PlanVerifier {
 public:
  Verifier(const Model& model, Traces traces)
      : model_(model), traces_(std::move(traces)), copied_(model.value_id_limit()) {
    ForEachGraph(model.graph(), [&](const Graph& graph) {
      ForEachValue(graph, [&](const Value& value) { values_.push_back(&value); });
      for (const Node& node : graph.nodes()) {
        if (node.plan.stream >= 0) stream_gpus_[*node.plan.stream] = node.plan.gpu;
        if (IsUpload(node)) copied_[Owner(*node.input(0)).id()] = true;
        if (IsDownload(node)) copied_[node.output()->id()] = true;
      }
    });
    std::erase_if(values_, [](const Value* value) {
      return value->producer() != nullptr && IsHostWait(*value->producer());
    });
  }

  absl::Status Check(const Binding& binding) const override {
    if (std::ssize(binding.buffers) < model_.value_id_limit() ||
        std::ssize(binding.memory) != CountArenas(model_)) {
      return Internal("the binding is for another model");
    }
    ASSIGN_OR_RETURN(const std::vector<Workspace> workspaces, CheckWorkspaces(binding));
    for (const Value* value : values_) RETURN_IF_ERROR(CheckBuffer(*value, binding, workspaces));
    for (const Trace& trace : traces_.graphs) RETURN_IF_ERROR(CheckSharing(trace, binding));
    return absl::OkStatus();
  }

  absl::Status CheckRecorded(std::shared_ptr<const Shapes> shapes) const override {
    Binding binding = {.shapes = std::move(shapes), .is_range = !model_.plan.limits.empty()};
    binding.buffers.resize(model_.value_id_limit());
    for (const Value* value : values_) {
      const ValuePlan& plan = value->plan;
      binding.buffers[value->id()] = {
          SpaceOf(*value), plan.bytes.has_value() ? plan.bytes : binding.NeededBytes(*value),
          plan.offset, plan.gpu};
    }
    // A file records no arena sizes: each is what its offsets need, with the workspaces on top.
    binding.memory.assign(CountArenas(model_), {.arena_bytes = kAddressLimit});
    int64_t top = kAddressLimit / 2 / kArenaAlignment * kArenaAlignment;
    for (int64_t bytes : model_.plan.workspace_bytes) {
      binding.workspace_offsets.push_back(top);
      top +=
          (std::clamp<int64_t>(bytes, 0, kMostWorkspace) / kArenaAlignment + 1) * kArenaAlignment;
    }
    return Check(binding);
  }

 private:
  static constexpr int64_t kMostWorkspace = int64_t{1} << 40;

  struct Workspace {
    int64_t begin;
    int64_t end;
    int gpu;
  };

  const Value& Owner(const Value& value) const { return *traces_.owners[value.id()]; }

  Space SpaceOf(const Value& value) const {
    if (value.is_weight()) return Space::kHost;
    if (value.plan.side == Side::kGpu) return Space::kGpu;
    return copied_[Owner(value).id()] && !Owner(value).is_weight() ? Space::kPinned : Space::kHost;
  }

  absl::StatusOr<std::vector<Workspace>> CheckWorkspaces(const Binding& binding) const {
    const std::vector<int64_t>& sizes = model_.plan.workspace_bytes;
    if (std::ssize(sizes) > kMaxStreams || binding.workspace_offsets.size() < sizes.size()) {
      return Invalid("the plan has workspaces for ", sizes.size(),
                     " streams; lower the model again");
    }
    std::vector<Workspace> workspaces;
    for (size_t stream = 0; stream < sizes.size(); ++stream) {
      if (sizes[stream] == 0) continue;
      const int64_t begin = binding.workspace_offsets[stream];
      const int gpu = stream_gpus_[stream];
      auto overlaps = [&](Workspace other) {
        return other.gpu == gpu && begin < other.end && other.begin < begin + sizes[stream];
      };
      if (sizes[stream] < 0 || sizes[stream] > kMostWorkspace || begin < 0 ||
          begin > binding.memory[ArenaOf(Space::kGpu, gpu)].arena_bytes - sizes[stream] ||
          std::ranges::any_of(workspaces, overlaps)) {
        return Invalid("the workspace of stream ", stream, " (", sizes[stream],
                       " bytes) has no place of its own in the GPU arena; lower the model again");
      }
      workspaces.push_back({begin, begin + sizes[stream], gpu});
    }
    return workspaces;
  }

  absl::Status CheckBuffer(const Value& value, const Binding& binding,
                           const std::vector<Workspace>& workspaces) const {
    auto refuse = [&](const auto&... why) {
      return Invalid("'", value.name, "' ", why..., "; plan-memory gives it a right place");
    };
    const Buffer& buffer = binding[value];
    const Value& owner = Owner(value);
    if (&owner != &value && buffer.offset != binding[owner].offset) {
      return refuse("is an alias of '", value.plan.alias_of->name, "', but has another offset");
    }
    if (!buffer.offset.has_value()) return absl::OkStatus();
    if (buffer.space != SpaceOf(value)) {
      return refuse("needs ", Name(SpaceOf(value)), " memory, but is in the ", Name(buffer.space),
                    " arena");
    }
    if (buffer.space == Space::kGpu && buffer.gpu != value.plan.gpu)
      return refuse("lives on GPU ", value.plan.gpu, ", but is in the arena of GPU ", buffer.gpu);
    const std::optional<int64_t> needed = binding.NeededBytes(value);
    if (&owner != &value) {
      // CheckResidency has proved the two equal, of which their bounds may know less.
      if (binding.is_range || needed <= binding[owner].bytes) return absl::OkStatus();
      return refuse("needs ", *needed, " bytes, more than '", owner.name, "', whose alias it is");
    }
    if (value.is_weight() ||
        (value.is_input() && value.graph().parent() == nullptr && buffer.space != Space::kPinned)) {
      return refuse("has an offset, but its memory is the ", value.is_weight() ? "model" : "caller",
                    "'s");
    }
    if (value.plan.alias_of != nullptr)
      return refuse("has an offset, but its memory is the state's");
    if (rows::IsJournal(value) && value.graph().parent() != nullptr)
      return refuse("has an offset, but must outlast its graph");
    if (!needed.has_value()) return refuse("has an offset, but no known size");
    if (buffer.bytes < needed) {
      return refuse("needs ", binding.is_range ? "up to " : "", *needed, " bytes, but has ",
                    buffer.bytes.value_or(0));
    }
    const int64_t offset = *buffer.offset;
    if (offset < 0 || offset > binding.memory[buffer.arena()].arena_bytes - *buffer.bytes) {
      return refuse("at offset ", offset, " lies outside the ", Name(buffer.space), " arena");
    }
    if (offset % kArenaAlignment != 0) {
      return refuse("is at offset ", offset, ", which is no multiple of ", kArenaAlignment);
    }
    if (buffer.space != Space::kGpu || *buffer.bytes == 0) return absl::OkStatus();
    for (const Workspace& workspace : workspaces) {
      if (workspace.gpu == buffer.gpu && offset < workspace.end &&
          workspace.begin < offset + *buffer.bytes) {
        return refuse("at offset ", offset, " overlaps a stream's workspace");
      }
    }
    return absl::OkStatus();
  }

  // Finishes-before is transitive, so each tenant need only follow those that it displaces.
  static absl::Status CheckSharing(const Trace& trace, const Binding& binding) {
    std::vector<Occupancy> arenas(binding.memory.size());
    auto placed = [&](const Trace::Tenant& tenant) -> const Buffer* {
      const Buffer& buffer = binding[*tenant.value];
      return buffer.offset.has_value() && *buffer.bytes > 0 ? &buffer : nullptr;
    };
    for (auto first = trace.tenants.begin(); first != trace.tenants.end();) {
      // Those in one node's graphs are checked against one another in those graphs' traces.
      auto last = first + 1;
      while (first->holder != nullptr && last != trace.tenants.end() &&
             last->holder == first->holder &&
             last->touches.front().step == first->touches.front().step) {
        ++last;
      }
      for (auto tenant = first; tenant != last; ++tenant) {
        const Buffer* buffer = placed(*tenant);
        if (buffer == nullptr) continue;
        const Occupancy& arena = arenas[buffer->arena()];
        const int64_t end = *buffer->offset + *buffer->bytes;
        for (auto at = arena.From(*buffer->offset); at != arena.end() && at->first < end; ++at) {
          for (const Trace::Touch& touch : at->second.tenant->touches) {
            if (trace.IsOver(touch, tenant->first_write)) continue;
            return Race(trace, binding, *tenant, *at->second.tenant, touch);
          }
        }
      }
      for (; first != last; ++first) {
        const Buffer* buffer = placed(*first);
        if (buffer == nullptr) continue;
        arenas[buffer->arena()].Assign(*buffer->offset,
                                       {*buffer->offset + *buffer->bytes, &*first});
      }
    }
    return absl::OkStatus();
  }

  static absl::Status Race(const Trace& trace, const Binding& binding, const Trace::Tenant& later,
                           const Trace::Tenant& earlier, const Trace::Touch& touch) {
    const Buffer& a = binding[*earlier.value];
    const Buffer& b = binding[*later.value];
    return Invalid("race: ", trace.Describe(later.first_write), " writes '", later.value->name,
                   "' to ", Name(b.space), b.gpu > 0 ? absl::StrCat(":", b.gpu) : "", " bytes [",
                   std::max(*a.offset, *b.offset), ", ",
                   std::min(*a.offset + *a.bytes, *b.offset + *b.bytes), ") while ",
                   trace.Describe(touch.step), " may still be ",
                   touch.writes ? "writing" : "reading", " '", touch.value->name, "' there; ",
                   trace.MissingWait(touch, later.first_write));
  }

  const Model& model_;
  const Traces traces_;
  std::vector<const Value*> values_;  // All that have bytes, each alias after its owner.
  std::vector<bool> copied_;          // By owner: a copy reads or writes it on the host.
  std::array<int, kMaxStreams> stream_gpus_ = {};
};

}  // namespace

absl::StatusOr<std::unique_ptr<PlanVerifier>> PlanVerifier::Create(const Model& model) {
  ASSIGN_OR_RETURN(const Shapes symbolic, InferShapes(model));
  return Create(model, symbolic);
}

absl::StatusOr<std::unique_ptr<PlanVerifier>> PlanVerifier::Create(const Model& model,
                                                                   const Shapes& symbolic) {
  RETURN_IF_ERROR(CheckResidency(model, symbolic));
  RETURN_IF_ERROR(CheckState(model));
  ASSIGN_OR_RETURN(Traces traces, Traces::Play(model, symbolic));
  return std::make_unique<Verifier>(model, std::move(traces));
}

}  // namespace onnxopt

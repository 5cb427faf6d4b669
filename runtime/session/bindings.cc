#include "runtime/session/bindings.h"

#include <algorithm>
#include <bit>
#include <set>

#include "ir/support/text.h"
#include "onnxopt/status.h"
#include "passes/planning/footprint.h"

namespace onnxopt {
namespace {

// So many sets of shapes get a binding each, before the session takes sizes to vary.
constexpr int64_t kExactBindings = 4;
constexpr size_t kMostRanges = 16;
constexpr int64_t kLeastTokens = 256;  // For an axis that keeps pace with a cache.
// A range that nobody asked for may take so many times what a run has needed, or so many bytes.
constexpr int64_t kMostSlack = 4;
constexpr int64_t kNegligibleBytes = 64 << 20;

int64_t AxisOf(const InputShapes& shapes, const std::string& input, size_t axis) {
  const auto found = shapes.find(input);
  return found != shapes.end() && axis < found->second.size() ? found->second[axis] : -1;
}

bool Holds(const SizeRange& range, const InputShapes& shapes) {
  return shapes.size() == range.fixed.size() && std::ranges::all_of(shapes, [&](const auto& entry) {
           const auto& [name, dims] = entry;
           const auto fixed = range.fixed.find(name);
           if (fixed == range.fixed.end() || fixed->second.size() != dims.size()) return false;
           for (size_t axis = 0; axis < dims.size(); ++axis) {
             const int64_t size = fixed->second[axis];
             if (size >= 0 ? dims[axis] != size : dims[axis] > AxisOf(range.limits, name, axis))
               return false;
           }
           return true;
         });
}

int64_t ArenaBytes(const Binding& binding) {
  int64_t bytes = 0;
  for (const MemoryUse& use : binding.memory) bytes += use.arena_bytes;
  return bytes;
}

}  // namespace

Bindings::Bindings(const Model& model, InputShapes limits, const SessionOptions& options)
    : model_(model),
      limits_(std::move(limits)),
      most_schedules_(std::max(options.max_bindings, 1)),
      checks_(options.verify_plan),
      sizer_(model),
      // A plan that has been made to fit has no memory to spare.
      chooses_ranges_(!MemoryLimitOf(model.plan)) {}

absl::StatusOr<std::unique_ptr<Bindings>> Bindings::Create(const Model& model, bool planned,
                                                           InputShapes limits,
                                                           const SessionOptions& options) {
  auto bindings = std::make_unique<Bindings>(model, std::move(limits), options);
  if (!planned) return bindings;
  ASSIGN_OR_RETURN(bindings->binder_, Binder::Create(model));
  if (options.verify_plan) {
    ASSIGN_OR_RETURN(bindings->verifier_, PlanVerifier::Create(model));
  }
  if (model.plan.limits.empty()) return bindings;
  ASSIGN_OR_RETURN(Shapes shapes, InferRange(model, RecordedRange(model.plan)));
  ASSIGN_OR_RETURN(
      bindings->recorded_range_,
      bindings->Verified(bindings->binder_->Recorded(std::make_shared<Shapes>(std::move(shapes)))));
  return bindings;
}

absl::StatusOr<std::shared_ptr<const Binding>> Bindings::Verified(
    absl::StatusOr<Binding> binding) const {
  RETURN_IF_ERROR(binding.status());
  if (verifier_ != nullptr) RETURN_IF_ERROR(verifier_->Check(*binding));
  return std::make_shared<const Binding>(*std::move(binding));
}

absl::Status Bindings::CheckLimits(const InputShapes& shapes) const {
  for (const auto& [name, limits] : limits_) {
    for (size_t axis = 0; axis < limits.size(); ++axis) {
      const int64_t size = AxisOf(shapes, name, axis);
      if (limits[axis] < 0 || size <= limits[axis]) continue;
      const Type& type = (*std::ranges::find(model_.graph().inputs(), name, &Value::name))->type;
      const std::optional<std::string> called =
          type.shape ? (*type.shape)[axis].name : std::nullopt;
      return Invalid("axis ", axis, called ? absl::StrCat(" ('", Printable(*called), "')") : "",
                     " of input '", Printable(name), "' is ", size, ", above its limit of ",
                     limits[axis], "; raise --max-dim");
    }
  }
  return absl::OkStatus();
}

bool Bindings::IsRecorded(const InputShapes& shapes) const {
  return std::ranges::all_of(model_.graph().inputs(), [&](const Value* input) {
    const auto given = shapes.find(input->name);
    if (given == shapes.end()) return true;
    const Dims& dims = given->second;
    const auto recorded = model_.plan.input_shapes.find(input->name);
    if (recorded != model_.plan.input_shapes.end() && recorded->second.size() != dims.size())
      return false;
    for (size_t axis = 0; axis < dims.size(); ++axis) {
      const bool is_static = input->type.shape && (*input->type.shape)[axis].is_static();
      if (!is_static && AxisOf(model_.plan.limits, input->name, axis) < 0 &&
          AxisOf(model_.plan.input_shapes, input->name, axis) != dims[axis]) {
        return false;
      }
    }
    return input->type.shape || recorded != model_.plan.input_shapes.end();
  });
}

// The proof of a range assumes that no axis is zero, and that axes of one name are equal. This
// holds each run to its result instead.
bool Bindings::Fits(const Program& program, const Sizes& sizes, const Binding& binding) const {
  return std::ranges::all_of(program.values(), [&](const Value* value) {
    const Sized& sized = sizes.Of(*value);
    const Buffer& buffer = binding[*value];
    if (!sized.is_known()) return true;
    if (buffer.offset) return sized.bytes <= *buffer.bytes;
    // Memory that is allocated at each run would keep its readers out of a captured graph.
    return buffer.bytes || buffer.space != Space::kGpu || value->producer() == nullptr ||
           value->plan.alias_of != nullptr || (*binding.shapes)[*value].size_depends_on_data();
  });
}

// The first holds all that has been seen, and the second little more than `shapes`.
std::vector<SizeRange> Bindings::ProposeRanges(const InputShapes& shapes) {
  const std::lock_guard lock(mutex_);
  SizeRange wide = {shapes, shapes};
  SizeRange narrow = wide;
  int64_t tokens = 0;
  for (const StatePair& pair : model_.plan.state) {
    if (pair.kind == StatePair::Kind::kGrown)
      tokens = std::max(tokens, AxisOf(shapes, pair.input, pair.axis));
  }
  const bool chooses =
      chooses_ranges_ &&
      ++misses_ > (limits_.empty() && model_.plan.state.empty() ? kExactBindings : 0);
  for (const auto& [name, dims] : shapes) {
    Dims& only = seen_.fixed.try_emplace(name, dims).first->second;
    Dims& most = seen_.limits.try_emplace(name, dims).first->second;
    if (only.size() != dims.size()) only = most = dims;
    for (size_t axis = 0; axis < dims.size(); ++axis) {
      if (only[axis] != dims[axis]) only[axis] = -1;
      most[axis] = std::max(most[axis], dims[axis]);
      const int64_t limit = AxisOf(limits_, name, axis);
      const bool varies = limit >= 0 || only[axis] < 0;
      const bool grows = tokens > 0 && (dims[axis] == tokens || dims[axis] - 1 == tokens);
      const auto power = static_cast<int64_t>(std::bit_ceil(
          std::clamp<uint64_t>(most[axis], grows ? kLeastTokens : 2, uint64_t{1} << 62)));
      wide.fixed[name][axis] = narrow.fixed[name][axis] = varies ? -1 : dims[axis];
      wide.limits[name][axis] = limit >= 0 || !varies ? limit : power;
      narrow.limits[name][axis] =
          limit >= 0 || !varies ? limit : std::max<int64_t>(BucketOf(dims[axis]), 2);
    }
  }
  std::vector<SizeRange> ranges;
  if (chooses) ranges = {std::move(wide), std::move(narrow)};
  std::erase_if(ranges, [&](const SizeRange& range) {
    return std::ranges::count(ranges_, range, &Range::sizes) > 0;
  });
  return ranges;
}

absl::StatusOr<std::shared_ptr<const Binding>> Bindings::Bind(
    const Program& program, const InputShapes& shapes, const std::shared_ptr<const Sizes>& sizes) {
  if (recorded_range_ == nullptr) {
    if (IsRecorded(shapes)) return Verified(binder_->Recorded(sizes));
  } else if (checks_ ? Fits(program, *sizes, *recorded_range_) : IsRecorded(shapes)) {
    return recorded_range_;
  }
  {
    const std::lock_guard lock(mutex_);
    for (const Range& range : ranges_) {
      if (range.binding && Holds(range.sizes, shapes) && Fits(program, *sizes, *range.binding))
        return range.binding;
    }
  }
  // Other threads go on while this one binds.
  ASSIGN_OR_RETURN(auto exact, Verified(binder_->Bind(sizes, Binder::Effort::kQuick)));
  std::unique_lock lock(mutex_);
  most_needed_ = std::max(most_needed_, ArenaBytes(*exact));
  const int64_t most =
      limits_.empty() ? std::max(kNegligibleBytes / kMostSlack, most_needed_) : INT64_MAX;
  lock.unlock();
  // Without the check of each run, a range would rest on its assumptions.
  if (!checks_) return exact;
  for (SizeRange& range : ProposeRanges(shapes)) {
    absl::StatusOr<Shapes> facts = InferRange(model_, range);
    std::shared_ptr<const Binding> binding;
    if (facts.ok()) {
      const auto shared = std::make_shared<Shapes>(*std::move(facts));
      binding = Verified(binder_->Bind(shared, Binder::Effort::kQuick, /*is_range=*/true))
                    .value_or(nullptr);
    }
    if (binding && (ArenaBytes(*binding) / kMostSlack > most || !Fits(program, *sizes, *binding)))
      binding = nullptr;
    lock.lock();
    ranges_.push_front({std::move(range), binding});
    if (ranges_.size() > kMostRanges) ranges_.pop_back();
    lock.unlock();
    if (binding != nullptr) return binding;
  }
  return exact;
}

std::shared_ptr<const Schedule> Bindings::Find(const InputShapes& shapes) {
  const std::lock_guard lock(mutex_);
  const auto found =
      std::ranges::find_if(schedules_, [&](const auto& entry) { return entry.first == shapes; });
  if (found == schedules_.end()) return nullptr;
  schedules_.splice(schedules_.begin(), schedules_, found);
  return found->second;
}

std::shared_ptr<const Schedule> Bindings::Keep(const InputShapes& shapes, Schedule schedule) {
  if (auto cached = Find(shapes)) return cached;  // Another thread has been quicker.
  decltype(schedules_) entry = {{shapes, std::make_shared<const Schedule>(std::move(schedule))}};
  const std::lock_guard lock(mutex_);
  schedules_.splice(schedules_.begin(), entry);
  if (schedules_.size() > most_schedules_)
    entry.splice(entry.end(), schedules_, --schedules_.end());
  return schedules_.front().second;
}

absl::StatusOr<std::shared_ptr<const Schedule>> Bindings::ScheduleFor(const Program& program,
                                                                      const InputShapes& shapes) {
  if (auto cached = Find(shapes)) return cached;
  RETURN_IF_ERROR(CheckLimits(shapes));
  absl::StatusOr<std::shared_ptr<const Sizes>> sizes = sizer_.Infer(shapes);
  RETURN_IF_ERROR(Within("the inputs' shapes do not fit the model", sizes.status()));
  std::shared_ptr<const Binding> binding;
  if (binder_ != nullptr) {
    ASSIGN_OR_RETURN(binding, Bind(program, shapes, *sizes));
  }
  return Keep(shapes, MakeSchedule(program, *std::move(sizes), std::move(binding)));
}

std::shared_ptr<const Schedule> Bindings::ScheduleOn(
    const Program& program, const InputShapes& shapes,
    const std::shared_ptr<const Binding>& binding) {
  if (auto cached = Find(shapes)) return cached->binding == binding ? cached : nullptr;
  if (!binding->is_range || !checks_ || !CheckLimits(shapes).ok()) return nullptr;
  absl::StatusOr<std::shared_ptr<const Sizes>> sizes = sizer_.Infer(shapes);
  if (!sizes.ok() || !Fits(program, **sizes, *binding)) return nullptr;
  return Keep(shapes, MakeSchedule(program, *std::move(sizes), binding));
}

bool Bindings::GiveUpOwnRanges() {
  const std::lock_guard lock(mutex_);
  if (ranges_.empty()) return false;
  chooses_ranges_ = false;
  ranges_.clear();
  schedules_.clear();
  return true;
}

int64_t Bindings::count() const {
  const std::lock_guard lock(mutex_);
  std::set<const void*> distinct;
  for (const auto& [shapes, schedule] : schedules_) {
    distinct.insert(schedule->binding ? static_cast<const void*>(schedule->binding.get())
                                      : schedule.get());
  }
  return std::ssize(distinct);
}

}  // namespace onnxopt

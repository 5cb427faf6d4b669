// What onnxopt.Session runs on.
#include "onnxopt/session.h"

#include "absl/cleanup/cleanup.h"
#include "absl/container/flat_hash_map.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "ir/onnx/wire.h"
#include "ir/support/text.h"
#include "python/native/data.h"
#include "python/native/extensions.h"
#include "python/native/gpu_tensor.h"
#include "python/native/sources.h"
#include "python/native/state.h"
#include "runtime/session/open_device.h"
#include "tools/driver/lowering_flags.h"
#include "tools/onnx_run/request.h"

namespace onnxopt::python {
namespace {

Request ParseRequest(const std::vector<std::string>& arguments) {
  Flags flags("onnxopt", "", "");
  Request request;
  request.AddFlags(flags);
  Check(flags.Parse(arguments));
  return request;
}

// As ONNX Runtime spells it: "seq(map(int64,tensor(float)))".
std::string OrtTypeName(const Type& type) {
  const std::string element = type.element != nullptr ? OrtTypeName(*type.element) : "";
  switch (type.kind) {
    case TypeKind::kTensor:
      return absl::StrCat("tensor(", DTypeName(type.dtype), ")");
    case TypeKind::kSparseTensor:
      return absl::StrCat("sparse_tensor(", DTypeName(type.dtype), ")");
    case TypeKind::kSequence:
      return absl::StrCat("seq(", element, ")");
    case TypeKind::kOptional:
      return absl::StrCat("optional(", element, ")");
    case TypeKind::kMap:
      return absl::StrCat("map(", DTypeName(type.dtype), ",", element, ")");
    default:
      return "";
  }
}

using AxisLabel = std::optional<std::variant<int64_t, std::string>>;
// A name, a type, a shape, and whether it has a default.
using Port = std::tuple<std::string, std::string, std::vector<AxisLabel>, bool>;

// What the model declares, with the constant sizes that only inference knows.
Port PortOf(const Value& value, const Shapes& shapes) {
  const Type inferred = TypeOf(shapes[value]);
  Type type = value.type.kind != TypeKind::kUnknown ? value.type : inferred;
  if (!type.shape) type.shape = inferred.shape;
  std::vector<AxisLabel> labels;
  for (size_t at = 0; type.kind == TypeKind::kTensor && type.shape && at < type.shape->size();
       ++at) {
    const bool is_known = inferred.shape && inferred.shape->size() == type.shape->size() &&
                          (*inferred.shape)[at].is_static();
    const Axis& axis = (is_known ? *inferred.shape : *type.shape)[at];
    const bool is_named = axis.name && !axis.name->empty();
    labels.push_back(axis.is_static() ? *axis.size : is_named ? *axis.name : AxisLabel());
  }
  return {value.name, OrtTypeName(type), labels, value.is_weight() && value.is_input()};
}

class Runner {
 public:
  Runner(const Source& source, const std::vector<std::string>& arguments, nb::handle definitions) {
    Request request = ParseRequest(arguments);
    AddDefinitions(definitions, request.session);
    Origin origin(source);
    WithoutGil([&]() -> absl::Status {
      RETURN_IF_ERROR(LoadExtensions(request.extensions, request.session));
      ASSIGN_OR_RETURN(std::unique_ptr<Model> model, origin.Load(nullptr));
      came_lowered = model->plan.stage == Stage::kPlanned;
      auto session = Session::Create(std::move(model), request.session);
      RETURN_IF_ERROR(Within(origin.path, session.status()));
      session_ = *std::move(session);
      return DescribePorts();
    });
    files_ = origin.files;
    for (const int card : session_->cards()) devices.push_back(DlpackDeviceOf(*session_, card));
  }

  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;
  ~Runner() {
    DestroyWithoutGil([this] {
      idle_streams_.clear();
      session_ = nullptr;
    });
  }

  // `export_to` is None if all inputs are on the host. Otherwise it is given an input's name and
  // value and a stream. For one on the GPU it returns a capsule that is ready on that stream.
  nb::list Run(const std::optional<std::vector<std::string>>& wanted, const nb::dict& feed,
               nb::handle export_to, const HeldState* held) {
    State* state = held != nullptr ? held->state.get() : nullptr;
    const std::vector<int> slots =
        SlotsOf(wanted, state != nullptr ? stateless_names_ : output_names_);
    std::shared_ptr<void> stream;
    if (!export_to.is_none()) stream = TakeStream();
    const absl::Cleanup give_back = [&] {
      if (stream != nullptr) idle_streams_.push_back(std::move(stream));
    };
    // A conversion may run code that changes the dict.
    std::vector<std::pair<nb::object, nb::object>> given;
    for (const auto [name, value] : feed) given.emplace_back(nb::borrow(name), nb::borrow(value));
    Inputs data;
    for (const auto& [key, value] : given) AddInput(key, value, export_to, stream.get(), data);

    std::vector<Datum> results;
    WithoutGil([&]() -> absl::Status {
      RETURN_IF_ERROR(CheckUnchanged(files_));
      const auto order = stream != nullptr ? std::optional(stream.get()) : std::nullopt;
      std::optional<Inputs> moved;
      RETURN_IF_ERROR(MoveToPlannedSides(data, order, state != nullptr, moved));
      if (state != nullptr) {
        ASSIGN_OR_RETURN(results, state->Run(moved ? *moved : data));
        return absl::OkStatus();
      }
      ASSIGN_OR_RETURN(const auto run, session_->RunAsync(moved ? *moved : data, {}, order));
      ASSIGN_OR_RETURN(results, run->Wait());
      return absl::OkStatus();
    });
    nb::list chosen;
    for (const int slot : slots) {
      const Tensor& tensor = results[slot].tensor;
      chosen.append(
          tensor.space() != Space::kGpu
              ? ToPython(results[slot])
              : nb::cast(new GpuTensor(tensor,
                                       DeviceOfOutput((state != nullptr ? stateless_names_
                                                                        : output_names_)[slot]),
                                       session_),
                         nb::rv_policy::take_ownership));
    }
    return chosen;
  }

  Datum StateValueOf(const std::string& name, nb::handle value) const {
    Inputs feed;
    AddInput(nb::cast(name), value, nb::none(), nullptr, feed);
    return feed.begin()->second;
  }

  // Where an input that is on a GPU must be.
  DlpackDevice DeviceOf(const std::string& input) const {
    const auto found = by_name_.find(input);
    return devices[found != by_name_.end() ? found->second->plan.gpu : 0];
  }

  Session& session() const { return *session_; }

  std::vector<Port> inputs;
  std::vector<Port> outputs;
  std::vector<DlpackDevice> devices;  // For each GPU of the plan.
  bool came_lowered = false;
  bool has_gpu_outputs = false;

 private:
  DlpackDevice DeviceOfOutput(const std::string& name) const {
    const auto slot = std::ranges::find(output_names_, name) - output_names_.begin();
    return devices[session_->model().graph().return_node().plan.GpuOf(static_cast<int>(slot))];
  }

  absl::Status DescribePorts() {
    const Model& model = session_->model();
    ASSIGN_OR_RETURN(const Shapes shapes, InferShapes(model));
    for (const Value* input : model.graph().inputs()) {
      inputs.push_back(PortOf(*input, shapes));
      by_name_[input->name] = input;
    }
    for (const Value* output : model.graph().outputs()) {
      outputs.push_back(PortOf(*output, shapes));
      output_names_.push_back(output->name);
      if (std::ranges::count(model.plan.state, output->name, &StatePair::output) == 0)
        stateless_names_.push_back(output->name);
    }
    has_gpu_outputs = std::ranges::count(model.graph().return_node().plan.reads, Access::kGpu) > 0;
    return absl::OkStatus();
  }

  std::vector<int> SlotsOf(const std::optional<std::vector<std::string>>& wanted,
                           const std::vector<std::string>& names) const {
    std::vector<int> slots;
    if (!wanted || wanted->empty()) {
      for (size_t slot = 0; slot < names.size(); ++slot) slots.push_back(static_cast<int>(slot));
      return slots;
    }
    for (const std::string& name : *wanted) {
      const auto found = std::ranges::find(names, name);
      if (found == names.end()) {
        if (std::ranges::count(output_names_, name) > 0)
          Check(Invalid("the state holds output '", Printable(name), "'; get it after the run"));
        Check(Invalid("the model has no output '", Printable(name), "'", Suggest(name, names)));
      }
      slots.push_back(static_cast<int>(found - names.begin()));
    }
    return slots;
  }

  // Each run in flight has its own, or one thread's run would wait for another's.
  std::shared_ptr<void> TakeStream() {
    std::shared_ptr<void> stream;
    if (idle_streams_.empty()) {
      WithoutGil([&]() -> absl::Status {
        ASSIGN_OR_RETURN(stream, session_->CreateStream());
        return absl::OkStatus();
      });
    } else {
      stream = std::move(idle_streams_.back());
      idle_streams_.pop_back();
    }
    return stream;
  }

  void AddInput(nb::handle key, nb::handle value, nb::handle export_to, void* stream,
                Inputs& feed) const {
    std::string name;
    if (!nb::try_cast(key, name)) throw nb::type_error("an input's name must be a str");
    Datum& datum = feed[name];
    const auto found = by_name_.find(name);
    if (found == by_name_.end()) return;  // The session says so, and suggests another.
    const auto subject = [&] { return absl::StrCat("input '", Printable(name), "'"); };
    try {
      const nb::object capsule = stream != nullptr
                                     ? export_to(key, value, reinterpret_cast<uintptr_t>(stream))
                                     : nb::none();
      datum = capsule.is_none() ? DatumOf(value, found->second->type)
                                : FromDlpack(capsule, DeviceOf(name));
    } catch (const Failure& failure) {
      Check(Within(subject(), failure.status));
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_ValueError) && !error.matches(PyExc_TypeError)) throw;
      Check(Invalid(subject(), ": ", nb::cast<std::string>(nb::str(error.value()))));
    }
  }

  // Sets `moved` only if an input is not where the plan has it. A state's run takes no stream, so
  // for that a copy also waits for the inputs on the GPU.
  absl::Status MoveToPlannedSides(const Inputs& feed, std::optional<void*> stream, bool for_state,
                                  std::optional<Inputs>& moved) const {
    for (const auto& [name, datum] : feed) {
      const auto found = by_name_.find(name);
      if (found == by_name_.end() || !datum.is_tensor()) continue;
      const bool wants_gpu = found->second->plan.side == Side::kGpu && !found->second->is_weight();
      if (wants_gpu == (datum.tensor.space() == Space::kGpu) && !(wants_gpu && for_state)) continue;
      if (!moved) moved = feed;
      ASSIGN_OR_RETURN((*moved)[name],
                       session_->CopyTo(datum.tensor, wants_gpu ? Space::kGpu : Space::kHost,
                                        stream, found->second->plan.gpu));
    }
    return absl::OkStatus();
  }

  std::shared_ptr<Session> session_;
  MappedFiles files_;
  absl::flat_hash_map<std::string, const Value*> by_name_;
  std::vector<std::string> output_names_;
  std::vector<std::string> stateless_names_;
  std::vector<std::shared_ptr<void>> idle_streams_;  // Under the GIL.
};

std::map<std::string, int64_t> StatsOf(const Runner& runner) {
  const SessionStats stats = runner.session().stats();
  return {{"runs", stats.runs},
          {"replays", stats.replays},
          {"captures", stats.captures},
          {"bindings", stats.bindings},
          {"gpu_weight_bytes", stats.gpu_weight_bytes},
          {"streamed_weight_bytes", stats.streamed_weight_bytes},
          {"pinned_weight_bytes", stats.pinned_weight_bytes},
          {"gpu_arena_bytes", stats.gpu_arena_bytes},
          {"gpu_dynamic_bytes", stats.gpu_dynamic_bytes},
          {"pinned_arena_bytes", stats.pinned_arena_bytes},
          {"host_arena_bytes", stats.host_arena_bytes}};
}

// The fields of ONNX Runtime's ModelMetadata.
auto MetadataOf(const Runner& runner) {
  constexpr uint32_t kProducer = 2, kDomain = 4, kVersion = 5;  // Of ModelProto.
  const Model& model = runner.session().model();
  const auto field = [&](uint32_t tag) { return FindField(model.annotations.other_fields, tag); };
  const auto& entries = model.annotations.metadata;
  return std::tuple(std::map<std::string, std::string>(entries.begin(), entries.end()),
                    model.annotations.doc, std::string(field(BytesTag(kDomain)).bytes),
                    model.graph().annotations.doc, model.graph().name,
                    std::string(field(BytesTag(kProducer)).bytes),
                    field(VarintTag(kVersion)).value);
}

std::string TargetOfDevice(const std::vector<std::string>& arguments) {
  const Request request = ParseRequest(arguments);
  std::string target;
  WithoutGil([&]() -> absl::Status {
    std::vector<std::string> notes;
    ASSIGN_OR_RETURN(const auto device, OpenDevice(request.session, notes));
    target = device->info().target;
    return absl::OkStatus();
  });
  return target;
}

}  // namespace

void BindSession(nb::module_& module) {
  using Self = const Runner&;
  BindGpuTensor(module);
  BindState(module);
  nb::class_<Runner>(module, "Runner")
      .def(nb::init<const Source&, const std::vector<std::string>&, nb::handle>())
      .def("run", &Runner::Run, "outputs"_a.none(), "feed"_a, "export_to"_a.none(),
           "state"_a.none() = nb::none())
      .def("create_state",
           [](Self self) { return new HeldState([&] { return self.session().CreateState(); }); })
      .def("set_state",
           [](Self self, const HeldState& held, const std::string& name, nb::handle value) {
             const Datum datum = self.StateValueOf(name, value);
             WithoutGil([&] { return held.state->Set(name, datum.tensor); });
           })
      .def("state_inputs",
           [](Self self) {
             std::vector<std::string> names;
             for (const StatePair& pair : self.session().model().plan.state)
               names.push_back(pair.input);
             return names;
           })
      .def_ro("inputs", &Runner::inputs)
      .def_ro("outputs", &Runner::outputs)
      .def("device_of", &Runner::DeviceOf)
      .def_ro("came_lowered", &Runner::came_lowered)
      .def_ro("has_gpu_outputs", &Runner::has_gpu_outputs)
      .def("device_name", [](Self self) { return self.session().device_name(); })
      .def("notes", [](Self self) { return self.session().notes(); })
      .def("stats", StatsOf)
      .def("metadata", MetadataOf);
  module.def("target_of_device", TargetOfDevice);
}

}  // namespace onnxopt::python

#include "python/native/state.h"

#include "python/native/data.h"

namespace onnxopt::python {

HeldState::HeldState(absl::FunctionRef<absl::StatusOr<std::unique_ptr<State>>()> make) {
  WithoutGil([&]() -> absl::Status {
    ASSIGN_OR_RETURN(state, make());
    return absl::OkStatus();
  });
}

HeldState::~HeldState() {
  DestroyWithoutGil([this] { state = nullptr; });
}

// Each call may wait for another thread's run, which may need the GIL for a kernel in Python.
void BindState(nb::module_& module) {
  using Self = const HeldState&;
  const nb::call_guard<nb::gil_scoped_release> without_gil;
  nb::class_<HeldState>(module, "HeldState")
      .def(
          "length", [](Self self) { return self.state->length(); }, without_gil)
      .def(
          "reset", [](Self self) { self.state->Reset(); }, without_gil)
      .def("truncate",
           [](Self self, int64_t length) {
             WithoutGil([&] { return self.state->Truncate(length); });
           })
      .def("copy", [](Self self) { return new HeldState([&] { return self.state->Copy(); }); })
      .def("get", [](Self self, const std::string& name) {
        Tensor value;
        WithoutGil([&]() -> absl::Status {
          ASSIGN_OR_RETURN(value, self.state->Get(name));
          return absl::OkStatus();
        });
        return ToPython(Datum(std::move(value)));
      });
}

}  // namespace onnxopt::python

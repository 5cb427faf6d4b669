#include "onnxopt/session.h"

#include "ir/support/guarded.h"
#include "onnxopt/io.h"
#include "onnxopt/status.h"
#include "runtime/session/open_device.h"
#include "runtime/session/run.h"
#include "runtime/session/state.h"

namespace onnxopt {

namespace {

absl::StatusOr<std::unique_ptr<PendingRun>> Start(const std::shared_ptr<Engine>& engine,
                                                  const Inputs& inputs, const Outputs& outputs,
                                                  std::optional<void*> stream,
                                                  const RunOptions& options) {
  return engine->state().empty() ? StartRun(engine, inputs, outputs, stream, options)
                                 : RunWithGivenState(engine, inputs, outputs, stream, options);
}

}  // namespace

class Session::Impl : public Engine {};

Session::Session(std::shared_ptr<Impl> impl) : impl_(std::move(impl)) {}
Session::~Session() = default;

absl::StatusOr<std::unique_ptr<Session>> Session::Create(std::unique_ptr<Model> model,
                                                         const SessionOptions& options) {
  if (model == nullptr) return Invalid("there is no model");
  auto impl = std::make_shared<Impl>();
  RETURN_IF_ERROR(Guarded([&] { return impl->Load(std::move(model), options); }));
  return std::unique_ptr<Session>(new Session(std::move(impl)));
}

absl::StatusOr<std::unique_ptr<Session>> Session::Load(const std::string& path,
                                                       const SessionOptions& options) {
  ASSIGN_OR_RETURN(std::unique_ptr<Model> model, LoadModel(path));
  absl::StatusOr<std::unique_ptr<Session>> session = Create(std::move(model), options);
  RETURN_IF_ERROR(Within(path, session.status()));
  return session;
}

absl::StatusOr<std::vector<Datum>> Session::Run(const Inputs& inputs, const RunOptions& options) {
  ASSIGN_OR_RETURN(const std::unique_ptr<PendingRun> run,
                   Start(impl_, inputs, {}, std::nullopt, options));
  return run->Wait();
}

absl::StatusOr<std::unique_ptr<PendingRun>> Session::RunAsync(const Inputs& inputs,
                                                              const Outputs& outputs,
                                                              std::optional<void*> stream) {
  return Start(impl_, inputs, outputs, stream, {});
}

absl::StatusOr<std::unique_ptr<PendingRun>> Session::RunAsyncInto(const Inputs& inputs,
                                                                  const OutputMemory& memory,
                                                                  std::optional<void*> stream) {
  if (!impl_->state().empty()) return Unsupported("a model with state needs RunAsync or a State");
  return StartRun(impl_, inputs, {}, stream, {}, nullptr, memory);
}

absl::StatusOr<std::unique_ptr<State>> Session::CreateState() {
  if (!impl_->state().empty()) return MakeState(impl_);
  return absl::FailedPreconditionError(
      "the model has no state; name it with --state IN=OUT (Options::state)");
}

absl::StatusOr<Tensor> Session::Allocate(DType dtype, absl::Span<const int64_t> dims, Space space,
                                         int gpu) {
  if (space == Space::kGpu && (gpu < 0 || gpu >= model().plan.gpus))
    return Invalid("there is no GPU ", gpu, ": the plan's last is ", model().plan.gpus - 1);
  const std::optional<int64_t> bytes = ByteSize(dtype, dims);
  const bool has_gpu = impl_->program().planned();
  if (space == Space::kGpu && (!has_gpu || dtype == DType::kString)) {
    return Invalid(has_gpu ? "strings live on the host" : "device 'cpu' has no GPU memory");
  }
  if (space == Space::kHost || !has_gpu || dtype == DType::kString || !bytes) {
    return Tensor::Allocate(dtype, dims);
  }
  RETURN_IF_ERROR(impl_->device()->Activate());
  ASSIGN_OR_RETURN(auto lease, impl_->allocator(space, gpu).Allocate(*bytes, nullptr));
  return Tensor(dtype, dims, lease->data(), space, lease);
}

absl::StatusOr<Tensor> Session::CopyTo(const Tensor& tensor, Space space,
                                       std::optional<void*> stream, int gpu) {
  const bool crosses = tensor.space() == Space::kGpu || space == Space::kGpu;
  if (!crosses && (space == Space::kHost || tensor.dtype() == DType::kString))
    return tensor.Clone();
  if (!tensor.has_data()) return Invalid("the tensor has no data");
  ASSIGN_OR_RETURN(Tensor copy, Allocate(tensor.dtype(), tensor.dims(), space, gpu));
  if (tensor.size() == 0) return copy;
  Device& device = *impl_->device();
  RETURN_IF_ERROR(device.Activate());
  if (space != Space::kGpu) gpu = 0;
  const int copier = tensor.space() == Space::kGpu ? device.GpuOf(tensor.data(), gpu) : gpu;
  if (space == Space::kGpu && !device.Reaches(copier, gpu)) {
    ASSIGN_OR_RETURN(const Tensor staged, CopyTo(tensor, Space::kPinned, stream));
    return CopyTo(staged, space, std::nullopt, gpu);
  }
  ASSIGN_OR_RETURN(const auto streams, Streams::Create(impl_->device(), {copier}));
  if (stream) RETURN_IF_ERROR(streams->OrderHandles(*stream, streams->handle(0)));
  RETURN_IF_ERROR(device.Copy(copy.mutable_data(), copy.space(), tensor.data(), tensor.space(),
                              tensor.byte_size(), streams->handle(0)));
  RETURN_IF_ERROR(streams->Drain());
  return copy;
}

absl::StatusOr<std::shared_ptr<void>> Session::CreateStream() {
  if (!impl_->program().planned()) return Invalid("device 'cpu' has no streams");
  RETURN_IF_ERROR(impl_->device()->Activate());
  ASSIGN_OR_RETURN(const std::shared_ptr<Streams> streams, Streams::Create(impl_->device(), {0}));
  return std::shared_ptr<void>(streams, streams->handle(0));
}

void Session::ReadOn(const Tensor& tensor, void* stream) {
  if (tensor.space() != Space::kGpu || tensor.owner() == nullptr) return;
  static_cast<CachingAllocator::Lease*>(const_cast<void*>(tensor.owner().get()))->LendTo(stream);
}

const Model& Session::model() const { return impl_->program().model(); }
const std::string& Session::device_name() const { return impl_->device()->info().name; }
const std::string& Session::device_vendor() const { return impl_->device()->info().vendor; }
const std::vector<std::string>& Session::notes() const { return impl_->notes(); }
SessionStats Session::stats() const { return impl_->stats(); }
std::vector<int> Session::cards() const {
  return CardsOf(impl_->device()->info(), model().plan.gpus, impl_->options());
}

}  // namespace onnxopt

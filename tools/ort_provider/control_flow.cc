#include "tools/ort_provider/control_flow.h"

#include "tools/ort_provider/transfer.h"

namespace onnxopt::ort {
namespace {

// Joins the results of a loop's iterations.
class Stacker : public OrtLoopKernelHelper {
 public:
  explicit Stacker(std::shared_ptr<Memory> memory)
      : OrtLoopKernelHelper{}, memory_(std::move(memory)) {
    ort_version_supported = ORT_API_VERSION;
    Release = [](OrtLoopKernelHelper* self) noexcept { delete static_cast<Stacker*>(self); };
    ConcatOutput = [](OrtLoopKernelHelper* self, void* /*stream*/, const OrtValue* const* parts,
                      size_t count, void* output, size_t bytes) noexcept {
      return Answer(
          [&] { return static_cast<Stacker*>(self)->Stack({parts, count}, output, bytes); });
    };
  }

 private:
  absl::Status Stack(absl::Span<const OrtValue* const> parts, void* output, size_t bytes) const {
    if (bytes == 0) return absl::OkStatus();
    const auto each = static_cast<int64_t>(bytes / parts.size());
    const Space space = memory_->accelerator()->SpaceOf(output);
    auto* next = static_cast<std::byte*>(output);
    for (const OrtValue* part : parts) {
      ASSIGN_OR_RETURN(const Located from, Locate(part, memory_.get()));
      const Located to = {.tensor = Tensor(DType::kUint8, {each}, next, space),
                          .memory = space == Space::kGpu ? memory_ : nullptr,
                          .is_callers = true};
      RETURN_IF_ERROR(Within("the iterations of a Loop", CopyNow(from, to)));
      next += each;
    }
    return absl::OkStatus();
  }

  const std::shared_ptr<Memory> memory_;
};

OrtStatus* CreateIf(void* /*memory*/, const OrtKernelInfo* info, OrtKernelImpl** kernel) {
  return Ort::GetEpApi().CreateIfKernel(info, kernel);
}

OrtStatus* CreateLoop(void* memory, const OrtKernelInfo* info, OrtKernelImpl** kernel) {
  return Answer([&] {
    auto stacker = std::make_unique<Stacker>(*static_cast<std::shared_ptr<Memory>*>(memory));
    Ort::ThrowOnError(Ort::GetEpApi().CreateLoopKernel(info, stacker.get(), kernel));
    static_cast<void>(stacker.release());  // The kernel has it.
    return absl::OkStatus();
  });
}

// The first `host_inputs` steer it.
Ort::KernelDef Definition(const char* op, size_t host_inputs) {
  constexpr int kAnyOpset = 1000;
  Ort::KernelDefBuilder builder;
  builder.SetDomain("").SetOperatorType(op).SetSinceVersion(1, kAnyOpset);
  builder.SetExecutionProvider(kProviderName);
  for (size_t slot = 0; slot < host_inputs; ++slot)
    builder.SetInputMemType(slot, OrtMemTypeCPUInput);
  return builder.Build();
}

}  // namespace

Ort::KernelRegistry ControlFlowKernels(std::shared_ptr<Memory>& memory) {
  Ort::KernelRegistry kernels;
  Ort::ThrowOnError(kernels.AddKernel(Definition("If", 1), CreateIf, &memory));
  Ort::ThrowOnError(kernels.AddKernel(Definition("Loop", 2), CreateLoop, &memory));
  return kernels;
}

}  // namespace onnxopt::ort

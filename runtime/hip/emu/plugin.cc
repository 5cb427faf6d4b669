// The AMD plug-in, with the emulator where that has ROCm.
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "ir/support/text.h"
#include "onnxopt/status.h"
#include "runtime/hip/api/device.h"
#include "runtime/hip/api/hip.h"
#include "runtime/hip/driver.h"
#include "runtime/hip/emu/runtime.h"

namespace onnxopt::hip {
namespace {

// Tells the emulator which memory is the node's.
class ConfinedKernel final : public Kernel {
 public:
  explicit ConfinedKernel(std::unique_ptr<Kernel> kernel) : kernel_(std::move(kernel)) {}

  absl::Status Run(KernelContext& context) const override {
    emu::BeginNode();
    absl::Status status = kernel_->Run(context);
    emu::EndNode(status.ok() ? ScopeOf(context) : emu::NodeScope());
    return status;
  }
  bool HoldsInput(int slot) const override { return kernel_->HoldsInput(slot); }
  bool Blocks() const override { return kernel_->Blocks(); }
  bool WorksByRows() const override { return kernel_->WorksByRows(); }

 private:
  static emu::NodeScope ScopeOf(KernelContext& context) {
    const Node& node = context.node();
    emu::NodeScope scope = {node.Describe()};
    const auto grant = [&](const void* data, int64_t bytes, bool writable) {
      if (data != nullptr) scope.tensors.push_back(emu::Range::Of(data, bytes, writable));
    };
    for (int slot = 0; slot < node.num_inputs(); ++slot) {
      const Tensor* input = context.optional_input(slot);
      if (input != nullptr && input->space() != Space::kHost)
        grant(input->data(), input->byte_size(), false);
    }
    for (int slot = 0; slot < node.num_outputs(); ++slot) {
      if (!context.has_output(slot)) continue;
      const absl::StatusOr<Tensor*> output = context.Output(slot);
      if (!output.ok()) return {scope.name};
      grant((*output)->data(), (*output)->byte_size(), true);
    }
    grant(context.workspace().data(), std::ssize(context.workspace()), true);
    return scope;
  }

  std::unique_ptr<Kernel> kernel_;
};

absl::StatusOr<std::unique_ptr<Device>> OpenEmulator(const SessionOptions& options) {
  const std::string_view name = absl::StripPrefix(options.device, "emu:");
  const auto* card = std::ranges::find(emu::kCards, name, &emu::Card::name);
  if (card == emu::kCards.end()) {
    const auto append = [](std::string* text, const emu::Card& known) { text->append(known.name); };
    return Invalid("no '", Printable(name), "' is emulated; there are ",
                   absl::StrJoin(emu::kCards, ", ", append));
  }
  const int index = static_cast<int>(card - emu::kCards.begin());
  ASSIGN_OR_RETURN(GpuProperties properties, QueryGpu(index));
  properties.emulated = true;
  return OpenHipDevice(index, properties, options,
                       [](std::unique_ptr<Kernel> kernel) -> std::unique_ptr<Kernel> {
                         return std::make_unique<ConfinedKernel>(std::move(kernel));
                       });
}

}  // namespace

absl::Status LoadToolkit() {
  static const char* const kMissing = [] {
    Dl_info info{};
    dladdr(reinterpret_cast<void*>(&emu::BeginNode), &info);
    void* emulator = dlopen(info.dli_fname, RTLD_LAZY | RTLD_LOCAL);
    return ImportHip(emulator, emulator);
  }();
  return kMissing == nullptr ? absl::OkStatus() : Internal("the emulator lacks ", kMissing);
}

absl::Status CheckCompiler(const std::string& /*architecture*/) { return absl::OkStatus(); }

std::string CompilerVersion() {
  int version = 0;
  static_cast<void>(hipRuntimeGetVersion(&version));
  return absl::StrCat("the host's, with the emulator's built-ins ", version);
}

bool CompilesInParallel() { return true; }

// With none, cards of one wave width share the cached code of the kernels that they have in common.
std::vector<std::string> CompilerFlags(const std::string& /*architecture*/) { return {}; }

extern "C" [[gnu::visibility("default")]] void OnnxOptOpenGpu(
    int /*index*/, const SessionOptions& options, absl::StatusOr<std::unique_ptr<Device>>* result) {
  *result = OpenEmulator(options);
}

}  // namespace onnxopt::hip

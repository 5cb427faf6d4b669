#include "runtime/hip/registry.h"

namespace onnxopt::hip {
namespace {

class FunctionKernel final : public Kernel {
 public:
  explicit FunctionKernel(std::function<absl::Status(KernelContext&)> run) : run_(std::move(run)) {}
  absl::Status Run(KernelContext& context) const override { return run_(context); }

 private:
  std::function<absl::Status(KernelContext&)> run_;
};

absl::Status NoKernelFor(DType dtype) {
  return Unsupported("no GPU kernel takes ", DTypeName(dtype), " here");
}

}  // namespace

std::unique_ptr<Kernel> MakeKernel(std::function<absl::Status(KernelContext&)> run) {
  return std::make_unique<FunctionKernel>(std::move(run));
}

std::unique_ptr<Kernel> MakeKernel(Gpu& gpu, KernelSource source,
                                   absl::Status (*run)(KernelContext&, const DeviceFunction&)) {
  const DeviceFunction* function = gpu.Require(std::move(source));
  return MakeKernel([function, run](KernelContext& context) { return run(context, *function); });
}

std::string Instance(std::string_view name, std::initializer_list<absl::AlphaNum> arguments) {
  std::string text(name);
  for (const absl::AlphaNum& argument : arguments) {
    absl::StrAppend(&text, &argument == arguments.begin() ? "<" : ", ", argument);
  }
  return text + ">";
}

absl::StatusOr<std::string> DeviceType(DType dtype) {
  static const std::map<DType, std::string> kNames = {
      {DType::kFloat32, "float"},   {DType::kFloat64, "double"}, {DType::kFloat16, "Half"},
      {DType::kBFloat16, "BFloat"}, {DType::kBool, "bool"},      {DType::kInt8, "I8"},
      {DType::kInt16, "short"},     {DType::kInt32, "int"},      {DType::kInt64, "Index"},
      {DType::kUint8, "U8"},        {DType::kUint16, "U16"},     {DType::kUint32, "U32"},
      {DType::kUint64, "U64"}};
  const auto entry = kNames.find(dtype);
  if (entry == kNames.end()) return NoKernelFor(dtype);
  return entry->second;
}

absl::StatusOr<std::string> DeviceFloatType(DType dtype) {
  if (!IsFloat(dtype)) return NoKernelFor(dtype);
  return DeviceType(dtype);
}

absl::StatusOr<std::string> DeviceBitsType(DType dtype) {
  const int bits = BitWidth(dtype);
  if (bits < 8 || bits > 64) return NoKernelFor(dtype);
  return absl::StrCat("U", bits);
}

}  // namespace onnxopt::hip

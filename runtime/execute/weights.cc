#include "runtime/execute/weights.h"

#include <algorithm>
#include <array>

#include "absl/container/flat_hash_set.h"
#include "ir/support/text.h"
#include "onnxopt/status.h"
#include "passes/planning/binding.h"
#include "runtime/device/streams.h"

namespace onnxopt {
namespace {

absl::StatusOr<Tensor> Contents(const Value& weight) {
  if (const SparseTensor* sparse = weight.sparse_initializer()) return sparse->ToDense();
  RETURN_IF_ERROR(CheckHasData(weight));
  return *weight.initializer();
}

Tensor ShapeOnly(const Value& weight, Space space) {
  const SparseTensor* sparse = weight.sparse_initializer();
  return sparse != nullptr
             ? Tensor(sparse->values.dtype(), sparse->dims, nullptr, space)
             : Tensor(weight.initializer()->dtype(), weight.initializer()->dims(), nullptr, space);
}

}  // namespace

std::shared_ptr<void> Own(const std::shared_ptr<Device>& device, Space space, void* memory) {
  return {memory, [device, space](void* data) {
            device->Activate().IgnoreError();
            device->Free(space, data);
          }};
}

absl::Status CheckHasData(const Value& weight) {
  if (weight.initializer()->has_data()) return absl::OkStatus();
  return absl::NotFoundError(absl::StrCat("weight '", Printable(weight.name), "' has no data; put ",
                                          "the model's external data file beside it"));
}

absl::StatusOr<Tensor> Aligned(const Tensor& tensor) {
  const int width = std::clamp(BitWidth(tensor.dtype()) / 8, 1, 8);
  if (reinterpret_cast<uintptr_t>(tensor.data()) % width == 0) return tensor;
  return tensor.Clone();
}

absl::Status Weights::Load(absl::Span<const Read> reads, const std::shared_ptr<Device>& device) {
  std::array<std::vector<const Value*>, kMaxGpus> uploads;
  absl::flat_hash_set<std::pair<const Value*, int>> listed;
  for (const auto& [weight, access, gpu] : reads) {
    const auto [entry, is_new] = resident_.try_emplace(weight);
    Resident& resident = entry->second;
    if (is_new) resident.host = ShapeOnly(*weight, Space::kHost);
    if (gpu >= std::ssize(resident.gpus))
      resident.gpus.resize(gpu + 1, ShapeOnly(*weight, Space::kGpu));
    if (access == Access::kHost && !resident.host.tensor.has_data()) {
      ASSIGN_OR_RETURN(const Tensor contents, Contents(*weight));
      ASSIGN_OR_RETURN(resident.host, Aligned(contents));
    } else if (access == Access::kGpu && listed.insert({weight, gpu}).second) {
      uploads[gpu].push_back(weight);
    }
  }
  for (int gpu = 0; gpu < kMaxGpus; ++gpu) RETURN_IF_ERROR(Upload(uploads[gpu], gpu, device));
  return absl::OkStatus();
}

absl::Status Weights::Upload(absl::Span<const Value* const> weights, int gpu,
                             const std::shared_ptr<Device>& device) {
  int64_t bytes = 0;
  for (const Value* weight : weights)
    bytes += AlignedBytes(resident_[weight].gpus[gpu].tensor.byte_size());
  if (bytes == 0) return absl::OkStatus();
  gpu_bytes_ += bytes;

  const absl::StatusOr<void*> memory = device->AllocateOn(gpu, bytes);
  RETURN_IF_ERROR(Within("the weights do not fit; lower with --gpu-memory", memory.status()));
  const std::shared_ptr<void> owner = Own(device, Space::kGpu, *memory);
  std::vector<Tensor> sources;  // Declared first, so that they outlive the queued copies.
  ASSIGN_OR_RETURN(const std::unique_ptr<Streams> streams, Streams::Create(device, {gpu}));
  auto* next = static_cast<std::byte*>(*memory);
  for (const Value* weight : weights) {
    ASSIGN_OR_RETURN(sources.emplace_back(), Contents(*weight));
    const Tensor& source = sources.back();
    resident_[weight].gpus[gpu] = Tensor(source.dtype(), source.dims(), next, Space::kGpu, owner);
    if (source.size() == 0) continue;
    RETURN_IF_ERROR(device->UploadWeight(next, source, streams->handle(0)));
    next += AlignedBytes(source.byte_size());
  }
  return streams->Order(0, kHostStream);
}

const Datum& Weights::Get(const Value& weight, Access access, int gpu) const {
  const Resident& resident = resident_.find(&weight)->second;
  return access == Access::kGpu ? resident.gpus[gpu] : resident.host;
}

}  // namespace onnxopt

#include "runtime/execute/weights.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "ir/support/text.h"
#include "onnxopt/status.h"
#include "passes/planning/binding.h"
#include "runtime/device/streams.h"

namespace onnxopt {
namespace {

int64_t ArenaBytes(const Tensor& tensor) {
  return (tensor.byte_size() + kArenaAlignment - 1) / kArenaAlignment * kArenaAlignment;
}

absl::StatusOr<Tensor> Contents(const Value& weight) {
  if (const SparseTensor* sparse = weight.sparse_initializer()) return sparse->ToDense();
  if (weight.initializer()->has_data()) return *weight.initializer();
  return absl::NotFoundError(absl::StrCat("weight '", Printable(weight.name), "' has no data; put ",
                                          "the model's external data file beside it"));
}

Tensor ShapeOnly(const Value& weight, Space space) {
  const SparseTensor* sparse = weight.sparse_initializer();
  return sparse != nullptr
             ? Tensor(sparse->values.dtype(), sparse->dims, nullptr, space)
             : Tensor(weight.initializer()->dtype(), weight.initializer()->dims(), nullptr, space);
}

}  // namespace

absl::StatusOr<Tensor> Aligned(const Tensor& tensor) {
  const int width = std::clamp(BitWidth(tensor.dtype()) / 8, 1, 8);
  if (reinterpret_cast<uintptr_t>(tensor.data()) % width == 0) return tensor;
  return tensor.Clone();
}

absl::Status Weights::Load(absl::Span<const Read> reads, const std::shared_ptr<Device>& device) {
  std::vector<const Value*> uploads;
  absl::flat_hash_set<const Value*> listed;
  for (const auto& [weight, access] : reads) {
    const auto [entry, is_new] = resident_.try_emplace(weight);
    Resident& resident = entry->second;
    if (is_new) resident = {ShapeOnly(*weight, Space::kHost), ShapeOnly(*weight, Space::kGpu)};
    if (access == Access::kHost && !resident.host.tensor.has_data()) {
      ASSIGN_OR_RETURN(const Tensor contents, Contents(*weight));
      ASSIGN_OR_RETURN(resident.host, Aligned(contents));
    } else if (access == Access::kGpu && listed.insert(weight).second) {
      uploads.push_back(weight);
      gpu_bytes_ += ArenaBytes(resident.gpu.tensor);
    }
  }
  if (gpu_bytes_ == 0) return absl::OkStatus();

  const absl::StatusOr<void*> memory = device->Allocate(Space::kGpu, gpu_bytes_);
  RETURN_IF_ERROR(Within("the weights do not fit; lower with --gpu-memory", memory.status()));
  const std::shared_ptr<void> owner(*memory, [device](void* data) {
    device->Activate().IgnoreError();
    device->Free(Space::kGpu, data);
  });
  std::vector<Tensor> sources;  // Declared first, so that they outlive the queued copies.
  ASSIGN_OR_RETURN(const std::unique_ptr<Streams> streams, Streams::Create(device, 1, 0));
  auto* next = static_cast<std::byte*>(*memory);
  for (const Value* weight : uploads) {
    ASSIGN_OR_RETURN(sources.emplace_back(), Contents(*weight));
    const Tensor& source = sources.back();
    resident_[weight].gpu = Tensor(source.dtype(), source.dims(), next, Space::kGpu, owner);
    if (source.size() == 0) continue;
    RETURN_IF_ERROR(device->Copy(next, Space::kGpu, source.data(), Space::kHost, source.byte_size(),
                                 streams->handle(0)));
    next += ArenaBytes(source);
  }
  return streams->Order(0, kHostStream);
}

const Datum& Weights::Get(const Value& weight, Access access) const {
  const Resident& resident = resident_.find(&weight)->second;
  return access == Access::kGpu ? resident.gpu : resident.host;
}

}  // namespace onnxopt

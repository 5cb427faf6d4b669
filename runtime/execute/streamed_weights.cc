#include "runtime/execute/streamed_weights.h"

#include <algorithm>
#include <cstring>
#include <fstream>

#include "onnxopt/op.h"
#include "onnxopt/status.h"
#include "onnxopt/weights.h"
#include "passes/planning/binding.h"
#include "runtime/execute/weights.h"

namespace onnxopt {
namespace {

// The simulated GPU gains nothing from it, but small models should take the path that a real one
// does.
constexpr int64_t kMostSimulatedBytes = 16 << 20;

// The machine's, or the container's if that is less.
int64_t AvailableMemory() {
  int64_t bytes = 0;
  std::ifstream machine("/proc/meminfo");
  for (std::string word; machine >> word;) {
    if (word == "MemAvailable:" && machine >> bytes) bytes *= 1024;
  }
  for (const char* path :
       {"/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"}) {
    if (int64_t limit = 0; std::ifstream(path) >> limit) bytes = std::min(bytes, limit);
  }
  return bytes;
}

const Tensor& WeightOf(const Node& upload) { return *upload.input(0)->initializer(); }

// Appends to `offsets` those of `uploads` that fit in `most` bytes, and returns what they take.
int64_t Arrange(absl::Span<const Node* const> uploads, int64_t most,
                std::vector<std::pair<const Node*, int64_t>>& offsets) {
  int64_t end = 0;
  for (const Node* upload : uploads) {
    const int64_t bytes = AlignedBytes(WeightOf(*upload).byte_size());
    if (bytes > 0 && bytes <= most - end)
      offsets.emplace_back(upload, std::exchange(end, end + bytes));
  }
  return end;
}

}  // namespace

absl::Status StreamedWeights::Reserve(const Model& model, const std::shared_ptr<Device>& device,
                                      std::optional<int64_t> most_pinned) {
  std::vector<const Node*> uploads;
  ForEachNode(model.graph(), [&](const Node& node) {
    if (IsWeightUpload(node)) uploads.push_back(&node);
  });
  if (uploads.empty()) return absl::OkStatus();
  for (const Node* upload : uploads) {
    RETURN_IF_ERROR(CheckHasData(*upload->input(0)));
    if (WeightOf(*upload).dtype() == DType::kString)
      return Invalid(upload->Describe(), ": only a tensor of numbers can be streamed");
    bytes_ += WeightOf(*upload).byte_size();
  }
  int64_t most =
      most_pinned.value_or(device->info().audits ? kMostSimulatedBytes : AvailableMemory() / 2);
  while (true) {
    std::vector<std::pair<const Node*, int64_t>> offsets;
    const int64_t total = Arrange(uploads, most, offsets);
    if (total == 0) return absl::OkStatus();
    const absl::StatusOr<void*> memory = device->Allocate(Space::kPinned, total);
    if (absl::IsResourceExhausted(memory.status())) {
      most = total / 2;
      continue;
    }
    RETURN_IF_ERROR(memory.status());
    const std::shared_ptr<void> owner = Own(device, Space::kPinned, *memory);
    for (const auto& [upload, offset] : offsets) {
      const Tensor& weight = WeightOf(*upload);
      images_[upload].bytes =
          Tensor(weight.dtype(), weight.dims(), static_cast<std::byte*>(*memory) + offset,
                 Space::kPinned, owner);
      pinned_bytes_ += weight.byte_size();
    }
    return absl::OkStatus();
  }
}

WeightImages StreamedWeights::ImagesFor(const Node& node) {
  WeightImages images;
  for (int slot = 0; slot < node.num_inputs(); ++slot) {
    const Value* input = node.input(slot);
    if (input == nullptr || input->uses().size() != 1) continue;
    const auto found = images_.find(input->producer());
    if (found != images_.end()) images[slot] = &found->second;
  }
  return images;
}

void StreamedWeights::Fill() {
  for (auto& [upload, image] : images_) {
    if (std::exchange(image.is_filled, true)) continue;
    const Tensor& weight = WeightOf(*upload);
    std::memcpy(image.bytes.mutable_data(), weight.data(), weight.byte_size());
    ReleasePages(weight);
  }
}

const Tensor& StreamedWeights::SourceOf(const Node& upload) const {
  const auto found = images_.find(&upload);
  return found != images_.end() ? found->second.bytes : WeightOf(upload);
}

}  // namespace onnxopt

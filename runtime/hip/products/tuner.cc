#include "runtime/hip/products/tuner.h"

#include <bit>
#include <limits>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "onnxopt/status.h"
#include "runtime/hip/driver.h"

namespace onnxopt::hip {
namespace {

// Raise it when the kernels change enough that old choices are poor.
constexpr int kChoicesVersion = 5;

constexpr int kLaunchesPerReplay = 8;
constexpr int kMostReplays = 4;
constexpr double kEnoughMicroseconds = 1000;

}  // namespace

int64_t SizeClass(int64_t size) {
  return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(size)));
}

absl::StatusOr<std::string> Tuner::Choose(const std::string& problem,
                                          const std::function<std::string()>& search) {
  // Held during a search too, so that two searches do not disturb each other's timings.
  const std::lock_guard lock(mutex_);
  const auto [entry, is_new] = chosen_.try_emplace(problem);
  if (!is_new) return entry->second;
  const std::string key =
      absl::StrCat("choice ", kChoicesVersion, " ", gpu_.properties().name, " ",
                   Definitions(gpu_.architecture()), " tf32=", gpu_.tf32() ? 1 : 0,
                   " cores=", gpu_.tensor_cores() ? 1 : 0,
                   " libraries=", gpu_.vendor_libraries() ? 1 : 0, " ", problem);
  if (std::optional<std::string> cached = gpu_.cache().Read(key)) {
    return entry->second = *std::move(cached);
  }
  if (IsAmending()) {
    chosen_.erase(entry);
    return absl::AbortedError("these sizes have not been timed yet");
  }
  entry->second = search();
  gpu_.cache().Write(key, entry->second);
  return entry->second;
}

void Tuner::DropCaptureStream() {
  if (capture_stream_ != nullptr) gpu_.device()->DestroyStream(std::exchange(capture_stream_, {}));
}

absl::StatusOr<ReplayHandle> Tuner::Capture(const Launch& launch) {
  Device& device = *gpu_.device();
  if (capture_stream_ == nullptr) {
    ASSIGN_OR_RETURN(capture_stream_, device.CreateStream());
  }
  RETURN_IF_ERROR(device.BeginCapture(capture_stream_));
  absl::Status status;
  for (int i = 0; i < kLaunchesPerReplay && status.ok(); ++i) status = launch(capture_stream_);
  ASSIGN_OR_RETURN(ReplayHandle replay, device.EndCapture(capture_stream_));
  if (status.ok()) return replay;
  device.DestroyReplay(replay);
  return status;
}

std::optional<double> Tuner::Time(const Launch& launch, void* stream) {
  // The first launch may load code or set attributes, which a capture does not allow.
  if (!launch(stream).ok()) return std::nullopt;
  const absl::StatusOr<ReplayHandle> replay = Capture(launch);
  if (!replay.ok()) {
    DropCaptureStream();
    return std::nullopt;
  }
  const absl::StatusOr<double> time = TimeReplay(*replay, stream);
  gpu_.device()->DestroyReplay(*replay);
  return time.ok() ? std::optional(*time / kLaunchesPerReplay) : std::nullopt;
}

absl::StatusOr<double> Tuner::TimeReplay(ReplayHandle replay, void* stream) const {
  Device& device = *gpu_.device();
  ASSIGN_OR_RETURN(EventHandle start, device.CreateEvent(/*timed=*/true));
  const absl::Cleanup destroy_start = [&] { device.DestroyEvent(start); };
  ASSIGN_OR_RETURN(EventHandle end, device.CreateEvent(/*timed=*/true));
  const absl::Cleanup destroy_end = [&] { device.DestroyEvent(end); };
  double best = std::numeric_limits<double>::infinity();
  double spent = 0;
  for (int i = 0; i < kMostReplays && spent < kEnoughMicroseconds; ++i) {
    // The timed replay is queued while the one before it runs, so the host's delay is left out.
    RETURN_IF_ERROR(device.Replay(replay, stream));
    RETURN_IF_ERROR(device.Record(start, stream));
    RETURN_IF_ERROR(device.Replay(replay, stream));
    RETURN_IF_ERROR(device.Record(end, stream));
    RETURN_IF_ERROR(device.HostWait(end));
    ASSIGN_OR_RETURN(const double time, device.MicrosecondsBetween(start, end));
    best = std::min(best, time);
    spent += 2 * time;
  }
  return best;
}

}  // namespace onnxopt::hip

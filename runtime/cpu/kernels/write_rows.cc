// WriteRows: see ir/ops/state.h.
#include <algorithm>
#include <cstring>
#include <vector>

#include "ir/ops/state.h"
#include "runtime/cpu/convert.h"
#include "runtime/cpu/parallel.h"
#include "runtime/cpu/registry.h"

namespace onnxopt::cpu {
namespace {

int64_t OffsetOfRow(const rows::Steps& at, const rows::Steps& steps) {
  return at[0] * steps[0] + at[1] * steps[1] + at[2] * steps[2];
}

class RowWriter {
 public:
  explicit RowWriter(Call& call)
      : call_(call),
        starts_(call.Read<int64_t>(rows::kStarts)),
        circular_(call.node().GetInt("circular", 0) != 0),
        angles_(call.node().GetInt("angles", 0)),
        cosines_(call.Read<float>(rows::kCosines)),
        sines_(call.Read<float>(rows::kSines)) {
    if (starts_ == nullptr) return;
    journal_ = &call.output(rows::CountJobs(call.node()));
    for (int64_t entry = 0; entry < journal_->dims()[0]; ++entry) *Entry(entry) = 0;
  }

  absl::Status Check(const rows::Job& job) const {
    for (int64_t sample = 0; starts_ != nullptr && job.cached && sample < job.sizes[0]; ++sample) {
      const int64_t start = starts_[sample];
      if (start < 0 || (!circular_ && (start > job.past || start > job.length - job.sizes[2]))) {
        return absl::OutOfRangeError(absl::StrCat(job.sizes[2], " tokens from position ", start,
                                                  " do not fit a cache of ", job.length));
      }
    }
    return absl::OkStatus();
  }

  void Write(const rows::Job& job, int index) const {
    const Tensor& source = call_.input(rows::SourceSlot(index));
    Tensor& result = call_.output(index);
    if (result.size() == 0) return;
    const int64_t row_bytes = job.width * Width(result);
    const bool in_place = job.cached && KeepPast(call_.input(rows::CacheSlot(index)), result);
    ParallelFor(job.rows(), job.width, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const rows::Steps at = {row / job.sizes[2] / job.sizes[1],
                                row / job.sizes[2] % job.sizes[1], row % job.sizes[2]};
        int64_t position = at[2];
        if (job.cached)
          position = starts_ != nullptr ? (starts_[at[0]] % job.length + position) % job.length
                                        : job.past + position;
        std::byte* to = result.mutable_data<std::byte>() +
                        OffsetOfRow({at[0], at[1], position}, job.result) * Width(result);
        if (in_place && position < job.past) {
          int64_t* entry = Entry(job.first_entry + row);
          entry[0] = reinterpret_cast<intptr_t>(to);
          entry[1] = row_bytes;
          std::memcpy(entry + rows::kJournalHeader, to, row_bytes);
        }
        std::memcpy(to,
                    source.data<std::byte>() +
                        (job.source_start + OffsetOfRow(at, job.source)) * Width(source),
                    row_bytes);
        if (job.pairs > 0) Rotate(job, at, Tensor(result.dtype(), {2 * job.pairs}, to));
      }
    });
  }

 private:
  int64_t* Entry(int64_t index) const {
    return journal_->mutable_data<int64_t>() + index * journal_->dims()[1];
  }

  // Returns whether the result is where the cache is.
  bool KeepPast(const Tensor& cache, Tensor& result) const {
    const bool in_place = cache.data() == result.data();
    if (!in_place && cache.size() > 0)
      std::memcpy(result.mutable_data(), cache.data(), cache.byte_size());
    if (starts_ != nullptr) {
      std::memset(result.mutable_data<std::byte>() + cache.byte_size(), 0,
                  result.byte_size() - cache.byte_size());
    }
    return in_place;
  }

  void Rotate(const rows::Job& job, const rows::Steps& at, Tensor row) const {
    absl::InlinedVector<float, 256> x(row.size());
    Tensor wide(DType::kFloat32, row.dims(), x.data());
    Convert(row, wide);
    const float* cosines = cosines_ + OffsetOfRow(at, job.cosines);
    const float* sines = sines_ + OffsetOfRow(at, job.sines);
    const bool interleaved = angles_ == rows::kEachInterleavedPair;
    for (int64_t pair = 0; pair < job.pairs; ++pair) {
      const int64_t first = interleaved ? 2 * pair : pair;
      const int64_t second = first + (interleaved ? 1 : job.pairs);
      const int64_t other = angles_ == rows::kEachElement ? second : pair;
      const float real = x[first];
      x[first] = real * cosines[pair] - x[second] * sines[pair];
      x[second] = x[second] * cosines[other] + real * sines[other];
    }
    Convert(wide, row);
  }

  Call& call_;
  const int64_t* starts_;
  bool circular_;
  int64_t angles_;
  const float* cosines_;
  const float* sines_;
  Tensor* journal_ = nullptr;
};

absl::Status RunWriteRows(Call& call) {
  RETURN_IF_ERROR(call.AllocateOutputs().status());
  const auto jobs = rows::ReadJobs(call.context());
  const RowWriter writer(call);
  for (const rows::Job& job : jobs) RETURN_IF_ERROR(writer.Check(job));
  for (int index = 0; index < std::ssize(jobs); ++index) writer.Write(jobs[index], index);
  return absl::OkStatus();
}

constexpr Operator kWriteRowsOperators[] = {
    {"onnxopt::WriteRows", RunWriteRows, kNumbers | kBooleans | kOwnOutputs, 0},
};

}  // namespace

Operators WriteRowsOperators() { return kWriteRowsOperators; }

}  // namespace onnxopt::cpu

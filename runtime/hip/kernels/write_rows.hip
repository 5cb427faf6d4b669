// WriteRows: see ir/ops/state.h. A thread has one element, and blockIdx.y names its job.
#ifndef ONNXOPT_RUNTIME_HIP_KERNELS_WRITE_ROWS_HIP_
#define ONNXOPT_RUNTIME_HIP_KERNELS_WRITE_ROWS_HIP_

#include "runtime/hip/kernels/prelude.hip"

namespace onnxopt::hip {

// In elements.
struct RowSteps {
  Index sample;
  Index head;
  Index token;
};

struct RowJob {
  Index count;
  Divisor width;
  Divisor heads;
  // After the tokens come the cache's new positions, which get zeros unless a token does.
  Divisor slots;
  Index tokens;
  Index pairs;
  bool cached;
  bool in_place;
  Index past;
  Index length;
  const void* source;
  void* result;
  Index* journal;
  RowSteps source_steps;
  RowSteps result_steps;
  RowSteps cosine_steps;
  RowSteps sine_steps;
};

struct WriteRowsParams {
  RowJob jobs[3];
  const void* cosines;
  const void* sines;
  bool by_pair;
  bool interleaved;
  bool circular;
  const Index* starts;
  Index entry_words;  // Of the journal.
  Fault fault;
};

#ifdef ONNXOPT_DEVICE_CODE

template <typename T>
ONNXOPT_DEVICE void WriteRows(const WriteRowsParams& p) {
  LetNextKernelStart();  // This one takes less time than a launch.
  const RowJob& job = p.jobs[blockIdx.y];
  ONNXOPT_FOR_EACH(i, job.count) {
    Index sample = i;
    const Index column = Peel(sample, job.width);
    const Index head = Peel(sample, job.heads);
    const Index token = Peel(sample, job.slots);
    const auto at = [&](const RowSteps& steps, Index row) {
      return sample * steps.sample + head * steps.head + row * steps.token;
    };
    T* const result = static_cast<T*>(job.result) + column;
    const T* const source = static_cast<const T*>(job.source) + at(job.source_steps, token);
    const bool is_second = p.interleaved ? column % 2 == 1 : column >= job.pairs;
    const Index partner = column + (is_second ? -1 : 1) * (p.interleaved ? 1 : job.pairs);
    const Index angle = p.interleaved ? column / 2 : p.by_pair && is_second ? partner : column;
    const T* const cosine = static_cast<const T*>(p.cosines) + at(job.cosine_steps, token) + angle;
    const T* const sine = static_cast<const T*>(p.sines) + at(job.sine_steps, token) + angle;
    const bool is_placed = job.cached && p.starts != nullptr;
    const bool is_token = token < job.tokens;
    const bool turns = kIsFloat<T> && is_token && column < 2 * job.pairs;

    // The arithmetic is done meanwhile, and the reads then travel together.
    AwaitEarlierKernels();
    const Index start = is_placed ? p.starts[sample] : job.past;
    T value = is_token ? source[column] : T{};
    if constexpr (kIsFloat<T>) {
      if (turns) {
        value = Narrow<T>(Widen(value) * Widen(*cosine) +
                          Widen(source[partner]) * (is_second ? Widen(*sine) : -Widen(*sine)));
      }
    }
    if (!is_token) {
      const Index position = job.past + token - job.tokens;
      if (position < start || position - job.tokens >= start)
        result[at(job.result_steps, position)] = value;
      continue;
    }
    if (!is_placed) {
      result[at(job.result_steps, start + token)] = value;
      continue;
    }

    const bool fits =
        start >= 0 && (p.circular || (start <= job.past && start <= job.length - job.tokens));
    const Index position = !fits        ? 0
                           : p.circular ? (start % job.length + token) % job.length
                                        : start + token;
    T* const place = result + at(job.result_steps, position);
    const bool overwrites = fits && job.in_place && position < job.past;
    Index* const entry =
        job.journal + ((sample * job.heads.value + head) * job.tokens + token) * p.entry_words;
    if (column == 0) {
      entry[0] = overwrites ? reinterpret_cast<Index>(place) : 0;
      entry[1] = job.width.value * Index(sizeof(T));
    }
    if (overwrites) reinterpret_cast<T*>(entry + 2)[column] = *place;
    if (fits) {
      *place = value;
    } else {
      Raise(p.fault);
    }
  }
  AwaitEarlierKernels();  // A thread with no element must not let later kernels past them either.
}

#endif  // ONNXOPT_DEVICE_CODE

}  // namespace onnxopt::hip

#endif  // ONNXOPT_RUNTIME_HIP_KERNELS_WRITE_ROWS_HIP_

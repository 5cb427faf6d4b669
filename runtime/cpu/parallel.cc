#include "runtime/cpu/parallel.h"

#include <omp.h>
#include <oneapi/dnnl/dnnl.h>
#include <pthread.h>

#include <algorithm>
#include <exception>

#include "runtime/cpu/cpu_kernels.h"

namespace onnxopt {
namespace {

// A forked child has none of OpenMP's threads, and would wait for them for ever. So the forking
// thread dismisses its team first, and each process then makes a new one.
[[maybe_unused]] const int kDismissesTeamAtFork =
    pthread_atfork([] { omp_pause_resource_all(omp_pause_soft); }, nullptr, nullptr);

}  // namespace

void SetCpuThreads(int threads) {
  static const int cores = omp_get_num_procs();
  omp_set_num_threads(threads > 0 ? threads : cores);
}

namespace cpu {

int Threads() { return omp_in_parallel() ? 1 : omp_get_max_threads(); }

void ParallelFor(int64_t count, int64_t cost, absl::FunctionRef<void(int64_t, int64_t)> body) {
  // Less than this takes about as long as waking a thread.
  constexpr double kWorkOfOneThread = 32768;
  if (count <= 0) return;
  const double work = static_cast<double>(count) * static_cast<double>(cost);
  if (count == 1 || work < 2 * kWorkOfOneThread || Threads() == 1) return body(0, count);

  // The whole team starts either way, because OpenMP ends the threads that a smaller team spares.
  const auto most_parts =
      static_cast<int64_t>(std::min(work / kWorkOfOneThread, static_cast<double>(count)));
  std::exception_ptr failure;
#pragma omp parallel
  {
    const int64_t parts = std::min<int64_t>(most_parts, omp_get_num_threads());
    const int64_t part = omp_get_thread_num();
    const auto start = [&](int64_t i) { return count / parts * i + std::min(i, count % parts); };
    try {
      if (part < parts) body(start(part), start(part + 1));
    } catch (...) {
#pragma omp critical
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

#if defined(__x86_64__) && defined(__OPTIMIZE__)
// As oneDNN finds it, so that its ONEDNN_MAX_CPU_ISA lets the tests reach the narrower loops.
VectorLevel FindVectorLevel() {
  const auto has = [](unsigned set) { return (dnnl_get_effective_cpu_isa() & set) == set; };
  if (!has(dnnl_cpu_isa_avx2) || !__builtin_cpu_supports("fma")) return VectorLevel::kBaseline;
  return has(dnnl_cpu_isa_avx512_core) ? VectorLevel::kAvx512 : VectorLevel::kAvx2;
}
#endif

}  // namespace cpu
}  // namespace onnxopt

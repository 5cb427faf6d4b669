#include "runtime/hip/kernels/prelude.hip"

namespace onnxopt::hip {

struct RotaryParams {
  Index count;
  Divisor head_size;
  Divisor inner, outer;  // The two axes between the batch and a head's elements.
  bool heads_are_inner;
  bool interleaved;
  Index pairs;                    // That are rotated; the rest of a head is copied.
  Index positions;                // Rows of the two tables.
  Index sample_step, token_step;  // See Rotation in ir/ops/rotary.h.
  bool counts_on;
  const void* input;
  const void* cosines;
  const void* sines;
  const Index* position_ids;  // Without them, the tables have a row for each token.
  void* output;
  Fault fault;
};

#ifdef ONNXOPT_DEVICE_CODE

template <typename T>
ONNXOPT_DEVICE void Rotary(const RotaryParams& p) {
  const T* input = static_cast<const T*>(p.input);
  ONNXOPT_FOR_EACH(i, p.count) {
    Index rest = i;
    const Index element = Peel(rest, p.head_size);
    Wide<T> result = Widen(input[i]);
    if (element < 2 * p.pairs) {
      const Index inner = Peel(rest, p.inner);
      const Index outer = Peel(rest, p.outer);
      const Index token = p.heads_are_inner ? outer : inner;
      const Index entry = rest * p.sample_step + token * p.token_step;
      const Index row =
          p.position_ids != nullptr ? p.position_ids[entry] + (p.counts_on ? token : 0) : entry;
      if (row < 0 || row >= p.positions) {
        Raise(p.fault);
        continue;
      }
      const bool is_second = p.interleaved ? element % 2 != 0 : element >= p.pairs;
      const Index at =
          row * p.pairs + (p.interleaved ? element / 2 : element - is_second * p.pairs);
      const Index distance = p.interleaved ? 1 : p.pairs;
      const Wide<T> partner = is_second ? Widen(input[i - distance]) : -Widen(input[i + distance]);
      result = result * Widen(static_cast<const T*>(p.cosines)[at]) +
               partner * Widen(static_cast<const T*>(p.sines)[at]);
    }
    static_cast<T*>(p.output)[i] = Narrow<T>(result);
  }
}

#endif

}  // namespace onnxopt::hip

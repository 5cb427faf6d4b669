// LSTM and GRU with their default activations. One block runs one sequence in one direction from
// end to end, with its state in shared memory, so a whole layer is one launch.
#include "runtime/hip/kernels/numbers.hip"

namespace onnxopt::hip {

constexpr int kRecurrentThreads = 1024;
constexpr int kRecurrentRows = 6;  // Of `hidden` floats in shared memory: two states, four gates.

struct RecurrentParams {
  Index steps, batch, inputs;
  int hidden, directions;
  bool reverse;  // Of the first direction.
  bool batch_first;
  bool linear_before_reset;
  float clip;
  // In the order of ONNX's slots. All but the first three may be null.
  const void *x, *w, *r, *bias;
  const int* lengths;
  const void *initial_h, *initial_c, *peepholes;
  void *y, *y_h, *y_c;
  Fault fault;
  Index first_block;
};

#ifdef ONNXOPT_DEVICE_CODE

template <typename T>
ONNXOPT_DEVICE float At(const void* data, Index i) {
  return data != nullptr ? Widen(static_cast<const T*>(data)[i]) : 0;
}

template <typename T>
ONNXOPT_DEVICE void Put(void* data, Index i, float value) {
  if (data != nullptr) static_cast<T*>(data)[i] = Narrow<T>(value);
}

// One lane's share of the product of a matrix's row with a vector.
template <typename T, typename V>
ONNXOPT_DEVICE float PartialDot(const void* matrix, Index row, const V* vector, Index size) {
  float sum = 0;
#pragma unroll 4
  for (Index k = threadIdx.x % kLanes; k < size; k += kLanes) {
    sum = MultiplyAdd(Widen(static_cast<const T*>(matrix)[row * size + k]), Widen(vector[k]), sum);
  }
  return sum;
}

// Sets results[i] to the sum of share(i) over the lanes, for each i below `count`.
template <typename Share>
ONNXOPT_DEVICE void SumRows(float* results, int count, Share share) {
  for (int i = threadIdx.x / kLanes; i < count; i += blockDim.x / kLanes) {
    const float sum = TeamReduce(share(i), kLanes, Sum());
    if (threadIdx.x % kLanes == 0) results[i] = sum;
  }
}

// kGates is 4 for an LSTM and 3 for a GRU.
template <typename T, int kGates>
ONNXOPT_DEVICE void Recurrent(const RecurrentParams& p) {
  const int n = p.hidden;
  float* h = DynamicShared<float>();
  float* c = h + n;  // A GRU keeps here what its reset gate leaves of h.
  float* gates = c + n;
  const Index sequence = p.first_block + blockIdx.x;
  const int direction = blockIdx.y;
  const Index state =
      (p.batch_first ? sequence * p.directions + direction : direction * p.batch + sequence) * n;
  const Index first_row = Index(direction) * kGates * n;
  Index length = p.lengths != nullptr ? p.lengths[sequence] : p.steps;
  if (length < 0 || length > p.steps) {
    Raise(p.fault);
    length = 0;
  }
  const auto y_at = [&](Index t) {
    return p.batch_first ? ((sequence * p.steps + t) * p.directions + direction) * n
                         : t * p.directions * p.batch * n + state;
  };
  const auto clip = [&](float x) { return Clamp(x, -p.clip, p.clip); };
  const auto input_bias = [&](int row) { return At<T>(p.bias, 2 * first_row + row); };
  const auto state_bias = [&](int row) { return input_bias(kGates * n + row); };
  const auto gate = [&](int row) { return gates[row] + input_bias(row) + state_bias(row); };
  for (int j = threadIdx.x; j < n; j += blockDim.x) {
    h[j] = length > 0 ? At<T>(p.initial_h, state + j) : 0;
    c[j] = length > 0 ? At<T>(p.initial_c, state + j) : 0;
    for (Index t = length; t < p.steps; ++t) Put<T>(p.y, y_at(t) + j, 0);
  }
  for (Index step = 0; step < length; ++step) {
    const Index t = p.reverse || direction == 1 ? length - 1 - step : step;
    const T* x = static_cast<const T*>(p.x) +
                 (p.batch_first ? sequence * p.steps + t : t * p.batch + sequence) * p.inputs;
    __syncthreads();
    SumRows(gates, kGates * n, [&](int row) {
      const float from_input = PartialDot<T>(p.w, first_row + row, x, p.inputs);
      if (kGates == 3 && row >= 2 * n) return from_input;
      return from_input + PartialDot<T>(p.r, first_row + row, h, n);
    });
    __syncthreads();
    if (kGates == 3) {
      for (int j = threadIdx.x; j < n; j += blockDim.x) {
        c[j] = p.linear_before_reset ? h[j] : h[j] * Sigmoid(clip(gate(n + j)));
      }
      __syncthreads();
      SumRows(gates + 3 * n, n,
              [&](int j) { return PartialDot<T>(p.r, first_row + 2 * n + j, c, n); });
      __syncthreads();
    }
    for (int j = threadIdx.x; j < n; j += blockDim.x) {
      if (kGates == 3) {
        const float reset = p.linear_before_reset ? Sigmoid(clip(gate(n + j))) : 1;
        const float fresh = tanh(clip(gates[2 * n + j] + input_bias(2 * n + j) +
                                      reset * (gates[3 * n + j] + state_bias(2 * n + j))));
        const float keep = Sigmoid(clip(gate(j)));
        h[j] = (1 - keep) * fresh + keep * h[j];
      } else {
        // The gates are input, output, forget and cell.
        const auto peeping = [&](int k) {
          const float peephole = At<T>(p.peepholes, (direction * 3 + k) * n + j);
          return Sigmoid(clip(gate(k * n + j) + peephole * c[j]));
        };
        c[j] = peeping(2) * c[j] + peeping(0) * tanh(clip(gate(3 * n + j)));
        h[j] = peeping(1) * tanh(c[j]);
      }
      Put<T>(p.y, y_at(t) + j, h[j]);
    }
  }
  for (int j = threadIdx.x; j < n; j += blockDim.x) {
    Put<T>(p.y_h, state + j, h[j]);
    Put<T>(p.y_c, state + j, c[j]);
  }
}

#endif

}  // namespace onnxopt::hip

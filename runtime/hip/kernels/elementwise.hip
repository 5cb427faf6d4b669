// The loop around a generated expression, and the operators that such expressions call.
#include "runtime/hip/kernels/nest.hip"
#include "runtime/hip/kernels/power.hip"

namespace onnxopt::hip {

struct ElementwiseOperand {
  const void* data;
  Strides strides;
  Index step;  // Between the elements of one vector. -1: they are adjacent and aligned.
};

// The innermost axis counts vectors. A launch copies only the operands that the kernel declares.
template <int kOperands>
struct ElementwiseParams {
  Nest nest;
  void* output;
  Fault fault;
  ElementwiseOperand operands[kOperands];
};

#ifdef ONNXOPT_DEVICE_CODE

template <typename T, int N>
ONNXOPT_DEVICE Vec<T, N> Fetch(const ElementwiseOperand& operand, Index offset) {
  const T* from = static_cast<const T*>(operand.data) + offset;
  if (N == 1 || operand.step < 0) return LoadVec<N>(from);
  Vec<T, N> values;
  if (operand.step == 0) {
    const T value = *from;
#pragma unroll
    for (int i = 0; i < N; ++i) values.at[i] = value;
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) values.at[i] = from[i * operand.step];
  }
  return values;
}

template <typename Expression, int N, int kOperands>
ONNXOPT_DEVICE void Elementwise(const ElementwiseParams<kOperands>& p) {
  ONNXOPT_FOR_EACH(position, p.nest.count) {
    Index offsets[kOperands] = {};
    ForEachAxis(p.nest, position, [&](int axis, Index i) {
#pragma unroll
      for (int k = 0; k < kOperands; ++k) offsets[k] += i * p.operands[k].strides.at[axis];
    });
    Expression::template Apply<N>(p.operands, offsets, p.output, position * N, p.fault);
  }
}

// The least integer over -1 wraps.
template <typename T>
ONNXOPT_DEVICE T Divide(T a, T b, const Fault& fault) {
  if constexpr (kIsFloat<T>) {
    return a / b;
  } else {
    if (b == 0) RaiseDivisionByZero(fault);
    return b == 0 || (T(-1) < 0 && b == T(-1)) ? Product()(a, b) : T(a / b);
  }
}

// Has the sign of `a`.
template <typename T>
ONNXOPT_DEVICE T Remainder(T a, T b, const Fault& fault) {
  if constexpr (kIsFloat<T>) {
    return fmod(a, b);
  } else {
    if (b == 0) RaiseDivisionByZero(fault);
    return b == 0 || (T(-1) < 0 && b == T(-1)) ? T(0) : T(a % b);
  }
}

// Has the sign of `b`.
template <typename T>
ONNXOPT_DEVICE T Modulo(T a, T b, const Fault& fault) {
  const T remainder = Remainder(a, b, fault);
  return remainder != 0 && (remainder < 0) != (b < 0) ? T(remainder + b) : remainder;
}

template <typename T>
ONNXOPT_DEVICE T Softplus(T x) {
  return x > 0 ? x + log1p(exp(-x)) : log1p(exp(x));
}

#endif

}  // namespace onnxopt::hip

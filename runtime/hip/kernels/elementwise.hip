// The loop around a generated expression, and the operators that such expressions call.
#include "runtime/hip/kernels/nest.hip"
#include "runtime/hip/kernels/numbers.hip"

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
    Expression::template Apply<N>(p.operands, offsets, p.output, position * N);
  }
}

// Integers never trap: a division by zero gives zero, and the rest wraps.
template <typename T>
ONNXOPT_DEVICE T Divide(T a, T b) {
  if constexpr (kIsFloat<T>) return a / b;
  return b == 0 ? T(0) : (T(-1) < 0 && b == T(-1)) ? T(U64(0) - U64(a)) : T(a / b);
}

// Has the sign of `a`.
template <typename T>
ONNXOPT_DEVICE T Remainder(T a, T b) {
  if constexpr (kIsFloat<T>) {
    return fmod(a, b);
  } else {
    return b == 0 || (T(-1) < 0 && b == T(-1)) ? T(0) : T(a % b);
  }
}

// Has the sign of `b`.
template <typename T>
ONNXOPT_DEVICE T Modulo(T a, T b) {
  const T remainder = Remainder(a, b);
  return remainder != 0 && (remainder < 0) != (b < 0) ? T(remainder + b) : remainder;
}

template <typename To, typename From>
ONNXOPT_DEVICE Wide<To> Convert(From x) {
  if constexpr (kIsFloat<From> && !kIsFloat<To> && !kSame<To, bool>) {
    // Through 64 bits, as on the host.
    if (kSame<To, U64> && x > 0) return To(U64(x));
    return x != x ? To(0) : To(Index(x));
  } else {
    return Widen(Narrow<To>(x));
  }
}

template <typename T, typename E>
ONNXOPT_DEVICE T Power(T base, E exponent) {
  if constexpr (kIsFloat<T>) {
    return pow(base, T(exponent));
  } else if constexpr (kIsFloat<E>) {
    return Convert<T>(pow(double(base), double(exponent)));
  } else {
    if (exponent < 0 && base != 1 && base != T(-1)) return 0;
    U64 result = 1;
    U64 square = U64(base);
    for (U64 rest = U64(exponent); rest != 0; rest >>= 1, square *= square) {
      if (rest & 1) result *= square;
    }
    return T(result);
  }
}

template <typename T>
ONNXOPT_DEVICE T Magnitude(T x) {
  if constexpr (kIsFloat<T>) {
    return fabs(x);
  } else {
    return x < 0 ? T(U64(0) - U64(x)) : x;
  }
}

template <typename T>
ONNXOPT_DEVICE T Softplus(T x) {
  return x > 0 ? x + log1p(exp(-x)) : log1p(exp(x));
}

#endif

}  // namespace onnxopt::hip

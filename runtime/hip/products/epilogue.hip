// What is done to a product's sums before they are stored.
#ifndef ONNXOPT_RUNTIME_HIP_PRODUCTS_EPILOGUE_HIP_
#define ONNXOPT_RUNTIME_HIP_PRODUCTS_EPILOGUE_HIP_

#include "runtime/hip/kernels/loaded.hip"

namespace onnxopt::hip {

// Divisor, for numbers below 2^31: a third of the instructions.
struct SmallDivisor {
  int value = 1;
  U32 multiplier = 0;
  int shift = 0;
};

// Activations as a few families of curves. The choice is made at run time, so that the number of
// kernels to compile does not grow with the number of activations.
struct Curve {
  enum Family : int {
    kIdentity,
    kClamp,     // clamp(x, c, d)
    kLeaky,     // x < 0 ? c x : x
    kHard,      // (a + b x) clamp(c x + d, 0, 1)
    kLogistic,  // (a + b x) sigmoid(c x + d x^3)
    kGelu,
    kTanh,
    kLevels,  // a clamp(round(x / a), c, d), only of a float result.
  };

  Family family = kIdentity;
  float a = 0;
  float b = 0;
  float c = 0;
  float d = 0;
};

// A matrix whose rows are the pixels of several images. Steps are in elements.
struct Plane {
  void* data = nullptr;
  Index image = 0;
  Index row = 0;
  Index column = 0;
};

// curve(alpha sum + beta bias + residual), or with the residual added last.
struct Epilogue {
  Plane bias;
  Plane residual;
  float alpha = 1;
  float beta = 1;
  bool residual_last = false;
  Curve curve;
};

#ifndef ONNXOPT_DEVICE_CODE

inline SmallDivisor MakeSmallDivisor(Index value) {
  if (value <= 1) return {static_cast<int>(value), 0, 0};
  const int shift = 64 - __builtin_clzll(value - 1);
  const U64 excess = (U64{1} << shift) - value;
  return {static_cast<int>(value), static_cast<U32>((excess << 32) / value + 1), shift};
}

#else

ONNXOPT_DEVICE int Peel(int& n, const SmallDivisor& d) {
  const int quotient = int((U32(U64(U32(n)) * d.multiplier >> 32) + U32(n)) >> d.shift);
  const int remainder = n - quotient * d.value;
  n = quotient;
  return remainder;
}

template <typename T>
ONNXOPT_DEVICE T Least(T a, T b) {
  return a < b ? a : b;
}

// These two are good to about 2^-22 of their result.
ONNXOPT_DEVICE float QuickExp2(float x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#elif __has_builtin(__builtin_amdgcn_exp2f)
  return __builtin_amdgcn_exp2f(x);
#else
  return __builtin_exp2f(x);
#endif
}
ONNXOPT_DEVICE float QuickInverse(float x) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return __builtin_amdgcn_rcpf(x);
#endif
}
constexpr float kLog2E = 1.4426950408889634f;

ONNXOPT_DEVICE float Clamped(float x, float low, float high) {
#ifdef ONNXOPT_AMPERE_ARITHMETIC
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(low));
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(high));
  return x;
#else
  return x < low ? low : x > high ? high : x;
#endif
}

// It keeps a NaN.
ONNXOPT_DEVICE float QuickMaximum(float a, float b) {
#ifdef ONNXOPT_AMPERE_ARITHMETIC
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return Maximum()(a, b);
#endif
}

// By Abramowitz and Stegun's formula 7.1.26 for erfc, whose error is under 1.5e-7.
ONNXOPT_DEVICE float QuickGelu(float x) {
  const float t = QuickInverse(fmaf(0.3275911f * 0.70710678f, fabsf(x), 1.0f));
  float series = fmaf(t, 0.5307027145f, -0.7265760135f);
  series = fmaf(t, series, 0.7107068705f);
  series = fmaf(t, series, -0.142248368f);
  series = t * fmaf(t, series, 0.127414796f);
  const float tail = series * QuickExp2(-0.5f * kLog2E * x * x);
  return x * (x < 0 ? tail : 1.0f - tail);
}

template <bool kWithTanh = true, int N>
ONNXOPT_DEVICE void ApplyCurve(const Curve& f, float (&values)[N]) {
  if (f.family == Curve::kIdentity) return;
  if (f.family == Curve::kClamp) {
#pragma unroll
    for (float& x : values) x = Clamped(x, f.c, f.d);
  } else if (f.family == Curve::kGelu) {
#pragma unroll
    for (float& x : values) x = QuickGelu(x);
  } else if (kWithTanh && f.family == Curve::kTanh) {
#pragma unroll
    for (float& x : values) x = tanhf(x);
  } else if (f.family == Curve::kLeaky) {
#pragma unroll
    for (float& x : values) x = x < 0 ? f.c * x : x;
  } else if (f.family == Curve::kHard) {
#pragma unroll
    for (float& x : values) x = (f.b != 0 ? x : f.a) * Clamped(f.c * x + f.d, 0, 1);
  } else {
#pragma unroll
    for (float& x : values) {
      const float argument = f.d != 0 ? x * fmaf(f.d * x, x, f.c) : x * f.c;
      x = (f.b != 0 ? x : f.a) * QuickInverse(1.0f + QuickExp2(-kLog2E * argument));
    }
  }
}

// An absent bias or residual is zeros.
// The sums are one vector or several, which share the bias.
template <typename T, int V, int N>
ONNXOPT_DEVICE void ApplyEpilogue(const Epilogue& e, const Loaded<T, V>& bias,
                                  const Loaded<T, V>* residuals, Wide<T> (&sums)[N]) {
  if constexpr (kIsFloat<T>) {
    const auto add_residual = [&] {
#pragma unroll
      for (int i = 0; i < N; ++i) sums[i] += residuals[i / V][i % V];
    };
#pragma unroll
    for (int i = 0; i < N; ++i)
      sums[i] = MultiplyAdd<Wide<T> >(e.alpha, sums[i], e.beta * bias[i % V]);
    if (e.residual.data != nullptr && !e.residual_last) add_residual();
    if constexpr (kSame<T, float>) {
      const Curve& f = e.curve;
      if (f.family == Curve::kLevels) {
#pragma unroll
        for (float& x : sums) x = (fmin(fmax(rint(x / f.a), f.c), f.d) + 0.0f) * f.a;
        return;
      }
    }
    if constexpr (kSame<Wide<T>, float>) ApplyCurve(e.curve, sums);
    if (e.residual_last) add_residual();
  }
}

// Zeros when the plane is absent.
template <typename T, int V>
ONNXOPT_DEVICE Loaded<T, V> LoadFrom(const Plane& plane, Index offset) {
  Loaded<T, V> values;
  if (plane.data != nullptr) values.Load(static_cast<const T*>(plane.data) + offset);
  return values;
}

#endif  // ONNXOPT_DEVICE_CODE

}  // namespace onnxopt::hip

#endif  // ONNXOPT_RUNTIME_HIP_PRODUCTS_EPILOGUE_HIP_

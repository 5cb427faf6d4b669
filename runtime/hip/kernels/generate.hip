// Outputs whose elements follow mostly from their positions.
#include "runtime/hip/kernels/nest.hip"
#include "runtime/hip/kernels/numbers.hip"

namespace onnxopt::hip {

struct FillParams {
  void* to;
  Index count;  // Of words.
  int width;
  U64 pattern;  // The element, repeated.
};

struct RangeParams {
  void* to;
  Index count;
  Scalar start, delta;
};

struct OneHotParams {
  void* to;
  Index count;
  Divisor depth, inner;
  const void* indices;
  Scalar off, on;
};

struct TriangleParams {
  void* to;
  const void* from;
  Index count;
  Divisor rows, columns;
  Scalar diagonal;
  bool upper;
};

#ifdef ONNXOPT_DEVICE_CODE

ONNXOPT_DEVICE void Fill(const FillParams& p) {
  WithWord(p.width, [&](auto word) {
    using Word = decltype(word);
    word = BitCast<Word>(Vec<U64, 2>{{p.pattern, p.pattern}});
    ONNXOPT_FOR_EACH(i, p.count) static_cast<Word*>(p.to)[i] = word;
  });
}

template <typename T>
ONNXOPT_DEVICE void Range(const RangeParams& p) {
  ONNXOPT_FOR_EACH(i, p.count) {
    const Wide<T> offset = Product()(Wide<T>(i), Widen(Read<T>(p.delta)));
    static_cast<T*>(p.to)[i] = Narrow<T>(Sum()(Widen(Read<T>(p.start)), offset));
  }
}

// An index out of range gives a row that is all off, as ONNX says.
template <typename T, typename I>
ONNXOPT_DEVICE void OneHot(const OneHotParams& p) {
  ONNXOPT_FOR_EACH(i, p.count) {
    Index outer = i;
    const Index inner = Peel(outer, p.inner);
    const Index place = Peel(outer, p.depth);
    const Index index =
        Convert<Index>(Widen(static_cast<const I*>(p.indices)[outer * p.inner.value + inner]));
    static_cast<T*>(p.to)[i] =
        Read<T>(index == place || index == place - p.depth.value ? p.on : p.off);
  }
}

template <typename T>
ONNXOPT_DEVICE void Triangle(const TriangleParams& p) {
  const Index diagonal = Read<Index>(p.diagonal);
  ONNXOPT_FOR_EACH(i, p.count) {
    Index rest = i;
    const Index column = Peel(rest, p.columns);
    const Index above = column - Peel(rest, p.rows);
    const bool keeps = p.upper ? above >= diagonal : above <= diagonal;
    static_cast<T*>(p.to)[i] = keeps ? static_cast<const T*>(p.from)[i] : T(0);
  }
}

#endif

}  // namespace onnxopt::hip

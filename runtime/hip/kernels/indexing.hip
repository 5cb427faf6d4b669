// Gathers and scatters. Each point of the nest is one word of a dense tensor, and names a word of
// the data by the nest's strides and a tuple of indices.
#include "runtime/hip/kernels/nest.hip"

namespace onnxopt::hip {

struct IndexingParams {
  Nest nest;
  Strides data_strides;
  Strides index_strides;  // To a tuple's first index.
  int tuple_size;
  Index extents[kMaxRank];  // For each index of a tuple.
  Index steps[kMaxRank];
  const void* indices;
  int index_width;
  void* to;
  const void* from;
  int width;
  Fault fault;
};

#ifdef ONNXOPT_DEVICE_CODE

// The word of the data, or -1 after raising the fault.
ONNXOPT_DEVICE Index Locate(const IndexingParams& p, Index position) {
  Index offset = 0;
  Index tuple = 0;
  ForEachAxis(p.nest, position, [&](int axis, Index i) {
    offset += i * p.data_strides.at[axis];
    tuple += i * p.index_strides.at[axis];
  });
  for (int k = 0; k < p.tuple_size; ++k) {
    Index index = p.index_width == 8 ? static_cast<const Index*>(p.indices)[tuple + k]
                                     : static_cast<const int*>(p.indices)[tuple + k];
    if (index < 0) index += p.extents[k];
    if (index < 0 || index >= p.extents[k]) {
      Raise(p.fault);
      return -1;
    }
    offset += index * p.steps[k];
  }
  return offset;
}

ONNXOPT_DEVICE void Gather(const IndexingParams& p) {
  ONNXOPT_FOR_EACH(i, p.nest.count) {
    const Index offset = Locate(p, i);
    WithWord(p.width, [&](auto word) {
      using Word = decltype(word);
      if (offset >= 0) word = static_cast<const Word*>(p.from)[offset];
      static_cast<Word*>(p.to)[i] = word;
    });
  }
}

ONNXOPT_DEVICE void Scatter(const IndexingParams& p) {
  ONNXOPT_FOR_EACH(i, p.nest.count) {
    const Index offset = Locate(p, i);
    if (offset >= 0) MoveWord(p.width, p.to, offset, p.from, i);
  }
}

// Swaps the aligned word around each element until no other thread has come between.
template <typename T, typename Word, typename Combine>
ONNXOPT_DEVICE void ScatterCombine(const IndexingParams& p) {
  ONNXOPT_FOR_EACH(i, p.nest.count) {
    const Index offset = Locate(p, i);
    if (offset < 0) continue;
    const Wide<T> update = Widen(static_cast<const T*>(p.from)[i]);
    const U64 address = U64(static_cast<T*>(p.to) + offset);
    Word* word = reinterpret_cast<Word*>(address - address % sizeof(Word));
    const int part = address % sizeof(Word) / sizeof(T);
    for (Word seen = *word;;) {
      auto parts = BitCast<Vec<T, sizeof(Word) / sizeof(T)>>(seen);
      parts.at[part] = Narrow<T>(Combine()(Widen(parts.at[part]), update));
      const Word found = atomicCAS(word, seen, BitCast<Word>(parts));
      if (found == seen) break;
      seen = found;
    }
  }
}

#endif

}  // namespace onnxopt::hip

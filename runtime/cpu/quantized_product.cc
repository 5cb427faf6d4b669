// The columns are cut into panels. A piece of a panel is unpacked into floats that fit the
// first-level cache, and every row of the left operand meets it there (Goto and van de Geijn's
// scheme). A single row would not repay that, so it takes the levels straight from their words.
#include "runtime/cpu/quantized_product.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "ir/support/parts.h"
#include "onnxopt/weights.h"
#include "runtime/cpu/parallel.h"

// Vectors are passed only between functions that are inlined.
#pragma GCC diagnostic ignored "-Wpsabi"

namespace onnxopt::cpu {
namespace {

constexpr int kPanel = 64;        // Columns.
constexpr int kPieceDepth = 128;  // A multiple of the levels in a word.
constexpr int kTileRows = 6;
constexpr int64_t kRowsAtOnce = 64 * kTileRows;  // Their sums stay in the second-level cache.

// The matrix as its inputs hold it.
class StoredMatrix {
 public:
  StoredMatrix(Call& call, const QuantizedMatrix& m)
      : m_(m),
        levels_(call.input(m.levels.slot).data()),
        scales_(call.Read<float>(m.scales.slot)),
        zeros_(m.zeros.slot >= 0 ? call.input(m.zeros.slot).data() : nullptr),
        real_zeros_(m.real_zeros ? call.Read<float>(m.zeros.slot) : nullptr),
        groups_(m.groups_slot >= 0 ? call.input(m.groups_slot).data<int32_t>() : nullptr) {}

  uint32_t Level(int64_t k, int64_t n) const {
    return LoadPacked(levels_, m_.bits, m_.levels.At(k, n) ^ (m_.codes.empty() ? 0 : 1)) ^ m_.sign;
  }
  // The levels from k on that fill a word, the first in its low bits.
  uint32_t Word(int64_t k, int64_t n) const {
    const int count = 32 / m_.bits;
    const int64_t bit = m_.levels.At(k, n) * m_.bits;
    uint32_t word = 0;
    if (m_.levels.row_step == 1 && m_.codes.empty() && m_.sign == 0 && bit % 8 == 0 &&
        k + count <= m_.depth) {
      std::memcpy(&word, static_cast<const char*>(levels_) + bit / 8, sizeof(word));
      return word;
    }
    for (int i = 0; i < count && k + i < m_.depth; ++i) word |= Level(k + i, n) << i * m_.bits;
    return word;
  }
  float Scale(int64_t group, int64_t n) const {
    return scales_[m_.scales.At(group, n / m_.column_block)];
  }
  float Zero(int64_t group, int64_t n) const {
    if (zeros_ == nullptr) return static_cast<float>(m_.default_zero);
    const int64_t at = m_.zeros.At(group, n / m_.column_block);
    return real_zeros_ ? real_zeros_[at]
                       : static_cast<float>(LoadPacked(zeros_, m_.bits, at) ^ m_.sign);
  }
  float Weight(int64_t k, int64_t n) const {
    const int64_t group = groups_ != nullptr ? groups_[k] : m_.Group(k, n);
    const uint32_t level = Level(k, n);
    return (m_.codes.empty() ? static_cast<float>(level) - Zero(group, n) : m_.codes[level]) *
           Scale(group, n);
  }

  absl::Status CheckGroups() const {
    const auto is_stray = [&](int32_t group) {
      return group < 0 || group >= m_.scales.column_step;
    };
    if (groups_ == nullptr || std::none_of(groups_, groups_ + m_.depth, is_stray))
      return absl::OkStatus();
    return Invalid("g_idx names a block that does not exist");
  }

 private:
  const QuantizedMatrix& m_;
  const void* levels_;
  const float* scales_;
  const void* zeros_;
  const float* real_zeros_;
  const int32_t* groups_;
};

}  // namespace

// The same bits, with the columns of a panel side by side. Each list runs through one panel's depth
// and then the next one's. Columns past the last have the scale zero.
struct QuantizedProduct::Panels {
  template <typename T>
  struct alignas(64) Line {
    std::array<T, kPanel> at;
  };

  Panels(const QuantizedMatrix& m, const StoredMatrix& stored)
      : word_count(PartsOf(m.depth, 32 / m.bits)),
        group_count(PartsOf(m.depth, m.block)),
        group_words(PartsOf(std::min(m.block, m.depth), 32 / m.bits)),
        words(PartsOf(m.columns, kPanel) * word_count),
        scales(PartsOf(m.columns, kPanel) * group_count),
        zeros(m.zeros.slot >= 0 ? scales.size() : 0) {
    ParallelFor(PartsOf(m.columns, kPanel), kPanel * word_count, [&](int64_t begin, int64_t end) {
      for (int64_t n = begin * kPanel; n < std::min(end * kPanel, m.columns); ++n) {
        for (int64_t i = 0; i < word_count; ++i) {
          words[n / kPanel * word_count + i].at[n % kPanel] = stored.Word(i * (32 / m.bits), n);
        }
        for (int64_t group = 0; group < group_count; ++group) {
          const int64_t line = n / kPanel * group_count + group;
          scales[line].at[n % kPanel] = stored.Scale(group, n);
          if (!zeros.empty()) zeros[line].at[n % kPanel] = stored.Zero(group, n);
        }
      }
    });
    for (int level = 0; level < 16; ++level) {
      const int zero = zeros.empty() ? m.default_zero : 0;
      values[level] = m.codes.empty() ? static_cast<float>(level - zero) : m.codes[level];
    }
  }

  int64_t word_count;
  int64_t group_count;
  int64_t group_words;
  std::vector<Line<uint32_t>> words;
  std::vector<Line<float>> scales;
  std::vector<Line<float>> zeros;  // Empty where all are the default.
  std::array<float, 16> values;    // Of the 4-bit levels, before those zero points.
};

namespace {

using Panels = QuantizedProduct::Panels;
using FloatLine = Panels::Line<float>;

// GCC drops a vector size that depends on a template's parameter.
template <int kLanes>
struct Lanes;
#define ONNXOPT_LANES_OF(count)                                 \
  template <>                                                   \
  struct Lanes<count> {                                         \
    using Floats [[gnu::vector_size(4 * (count))]] = float;     \
    using Integers [[gnu::vector_size(4 * (count))]] = int32_t; \
  }
ONNXOPT_LANES_OF(4);
ONNXOPT_LANES_OF(8);
ONNXOPT_LANES_OF(16);
#undef ONNXOPT_LANES_OF

template <int kLanes>
class PanelMultiplier {
  using Floats = typename Lanes<kLanes>::Floats;
  using Integers = typename Lanes<kLanes>::Integers;
  // The vectors across a tile, whose sums must leave a few registers free.
  static constexpr int kAcross = kLanes == 16 ? 4 : 2;
  static constexpr int kTileColumns = kAcross * kLanes;

 public:
  // Without `panels`, each weight is read by itself.
  PanelMultiplier(const QuantizedMatrix& m, const StoredMatrix* stored, const Panels* panels)
      : m_(m), stored_(stored), panels_(panels) {}

  void Multiply(int64_t panel, const float* a, int64_t rows, FloatLine* sums) const {
    if (rows == 1 && panels_ != nullptr) {
      for (int left = 0; left < kPanel; left += kTileColumns) {
        Floats row[kAcross] = {};
        ForEachWeight(panel, left, 0, m_.depth,
                      [&](int64_t k, int j, Floats weights) { row[j] += a[k] * weights; });
        std::memcpy(&sums->at[left], row, sizeof(row));
      }
      return;
    }
    std::memset(sums, 0, rows * sizeof(*sums));
    std::array<FloatLine, kPieceDepth> piece;
    for (int64_t first = 0; first < m_.depth; first += kPieceDepth) {
      const int64_t end = std::min(first + kPieceDepth, m_.depth);
      Unpack(panel, first, end, piece.data());
      int64_t top = 0;
      const auto take = [&]<int kRows>() {
        for (; top + kRows <= rows; top += kRows) {
          AddTile<kRows>(a + top * m_.depth + first, piece.data(), end - first, sums + top);
        }
      };
      take.template operator()<kTileRows>();
      take.template operator()<2>();
      take.template operator()<1>();
    }
  }

 private:
  template <typename Vector, typename T>
  static Vector Load(const T* from) {
    Vector vector;
    std::memcpy(&vector, from, sizeof(vector));
    return vector;
  }

  template <int kRows>
  void AddTile(const float* a, const FloatLine* piece, int64_t depth, FloatLine* sums) const {
    for (int left = 0; left < kPanel; left += kTileColumns) {
      Floats tile[kRows * kAcross] = {};
      for (int64_t k = 0; k < depth; ++k) {
#pragma GCC unroll 24
        for (int i = 0; i < kRows * kAcross; ++i) {
          tile[i] += a[i / kAcross * m_.depth + k] *
                     Load<Floats>(&piece[k].at[left + i % kAcross * kLanes]);
        }
      }
#pragma GCC unroll 24
      for (int i = 0; i < kRows * kAcross; ++i) {
        float* to = &sums[i / kAcross].at[left + i % kAcross * kLanes];
        tile[i] += Load<Floats>(to);
        std::memcpy(to, &tile[i], sizeof(Floats));
      }
    }
  }

  void Unpack(int64_t panel, int64_t first, int64_t end, FloatLine* piece) const {
    for (int left = 0; panels_ != nullptr && left < kPanel; left += kTileColumns) {
      ForEachWeight(panel, left, first, end, [&](int64_t k, int j, Floats weights) {
        std::memcpy(&piece[k - first].at[left + j * kLanes], &weights, sizeof(weights));
      });
    }
    for (int j = 0; panels_ == nullptr && j < kPanel; ++j) {
      const int64_t n = std::min(panel * kPanel + j, m_.columns - 1);
      for (int64_t k = first; k < end; ++k) piece[k - first].at[j] = stored_->Weight(k, n);
    }
  }

  // Calls use(k, j, weights) for vector j of the tile that starts at column `left` of the panel.
  template <typename Use>
  void ForEachWeight(int64_t panel, int left, int64_t first, int64_t end, const Use& use) const {
    const Panels& p = *panels_;
    const auto zero = static_cast<float>(p.zeros.empty() ? m_.default_zero : 0);
    const auto walk = [&](const auto& value_of) { Walk(panel, left, first, end, value_of, use); };
    if (m_.bits != 4 || (kLanes != 16 && m_.codes.empty())) {
      const int mask = (1 << m_.bits) - 1;
      walk([=](Integers word) { return __builtin_convertvector(word & mask, Floats) - zero; });
    } else {
      walk([values = p.values](Integers word) { return LookUp(values, word); });
    }
  }

  // By the low four bits of each lane.
  static Floats LookUp(const std::array<float, 16>& values, Integers indices) {
#ifndef __clang__
    if constexpr (kLanes == 16) return __builtin_shuffle(Load<Floats>(values.data()), indices);
    if constexpr (kLanes == 8)
      return __builtin_shuffle(Load<Floats>(values.data()), Load<Floats>(&values[8]), indices);
#endif
    Floats found = {};
    for (int i = 0; i < kLanes; ++i) found[i] = values[indices[i] & 15];
    return found;
  }

  template <typename ValueOf, typename Use>
  void Walk(int64_t panel, int left, int64_t first, int64_t end, const ValueOf& value_of,
            const Use& use) const {
    const Panels& p = *panels_;
    const int bits = m_.bits;
    const int per_word = 32 / bits;
    int64_t word = first / per_word;
    for (int64_t group = word / p.group_words, k = first; k < end; ++group) {
      const int64_t line = panel * p.group_count + group;
      Floats scales[kAcross];
      Floats zeros[kAcross] = {};
#pragma GCC unroll 4
      for (int j = 0; j < kAcross; ++j) {
        scales[j] = Load<Floats>(&p.scales[line].at[left + j * kLanes]);
        if (!p.zeros.empty()) zeros[j] = Load<Floats>(&p.zeros[line].at[left + j * kLanes]);
      }
      for (; word < (group + 1) * p.group_words && k < end; ++word) {
        Integers levels[kAcross];
#pragma GCC unroll 4
        for (int j = 0; j < kAcross; ++j) {
          levels[j] = Load<Integers>(&p.words[panel * p.word_count + word].at[left + j * kLanes]);
        }
        for (const int64_t last = std::min(k + per_word, end); k < last; ++k) {
#pragma GCC unroll 4
          for (int j = 0; j < kAcross; ++j) {
            use(k, j, (value_of(levels[j]) - zeros[j]) * scales[j]);
            levels[j] >>= bits;
          }
        }
      }
    }
  }

  const QuantizedMatrix& m_;
  const StoredMatrix* stored_;
  const Panels* panels_;
};

}  // namespace

QuantizedProduct::QuantizedProduct(const QuantizedMatrix& matrix, const Node& node,
                                   const Shapes& shapes)
    : matrix_(matrix) {
  for (const int slot : {matrix.levels.slot, matrix.scales.slot, matrix.zeros.slot}) {
    if (slot < 0) continue;
    const Value& table = *node.input(slot);
    is_constant_ &= table.constant() != nullptr || shapes[table].source == Source::kWeights;
  }
}

QuantizedProduct::~QuantizedProduct() = default;

absl::Status QuantizedProduct::Multiply(Call& call, const float* a, int64_t rows, float* y) const {
  const QuantizedMatrix& m = matrix_;
  std::optional<StoredMatrix> stored;
  std::optional<Panels> passing;
  const Panels* panels = nullptr;
  if (!m.SharesScales(32 / m.bits)) {
    RETURN_IF_ERROR(stored.emplace(call, m).CheckGroups());
  } else if (!is_constant_) {
    panels = &passing.emplace(m, StoredMatrix(call, m));
  } else {
    std::call_once(once_, [&] {
      panels_ = std::make_unique<const Panels>(m, StoredMatrix(call, m));
      for (const int slot : {m.levels.slot, m.scales.slot}) ReleasePages(call.input(slot));
    });
    panels = panels_.get();
  }
  const int64_t panel_count = PartsOf(m.columns, kPanel);
  const int64_t share = PartsOf(PartsOf(rows, PartsOf(rows, kRowsAtOnce)), kTileRows) * kTileRows;
  const int64_t cost = std::min(rows + 2, share) * m.depth * kPanel / 16;
  ParallelFor(PartsOf(rows, share) * panel_count, cost, [&](int64_t begin, int64_t end) {
    std::vector<FloatLine> sums(std::min(rows, share));
    for (int64_t i = begin; i < end; ++i) {
      const int64_t top = i / panel_count * share;
      const int64_t count = std::min(share, rows - top);
      const int64_t left = i % panel_count * kPanel;
      WithVectorWidth([&]<int kLanes>() {
        PanelMultiplier<kLanes>(m, stored ? &*stored : nullptr, panels)
            .Multiply(left / kPanel, a + top * m.depth, count, sums.data());
      });
      for (int64_t row = 0; row < count; ++row) {
        std::copy_n(sums[row].at.data(), std::min<int64_t>(kPanel, m.columns - left),
                    y + (top + row) * m.columns + left);
      }
    }
  });
  return absl::OkStatus();
}

}  // namespace onnxopt::cpu

// Attention, Attend and RotaryEmbedding. Their function bodies copy every head and hold all scores
// at once.
#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "ir/ops/matmul.h"
#include "ir/ops/rotary.h"
#include "ir/ops/state.h"
#include "ir/support/parts.h"
#include "runtime/cpu/gemm.h"
#include "runtime/cpu/parallel.h"
#include "runtime/cpu/registry.h"
#include "runtime/cpu/rows.h"
#include "runtime/cpu/strided.h"
#include "runtime/cpu/vector_math.h"

namespace onnxopt::cpu {
namespace {

using Sizes = AttentionSizes<int64_t>;

// A tensor of [batch, heads, length, size] whose rows are dense.
template <typename T>
struct Heads {
  // When `packed`, it is stored as [batch, length, heads, size].
  Heads(T* first, int64_t heads, int64_t length, int64_t size, bool packed)
      : data(first),
        strides{heads * length * size, packed ? size : length * size, packed ? heads * size : size,
                1} {}

  T* row(int64_t sample, int64_t head, int64_t position) const {
    return data + sample * strides[0] + head * strides[1] + position * strides[2];
  }
  int64_t pitch() const { return strides[2]; }

  T* data;
  Dims strides;
};

// The keys (slot 1) or the values (slot 2) after their past, in the output of that slot if any.
template <typename T>
Heads<const T> JoinPast(Call& call, const Sizes& s, int slot, int64_t size) {
  Heads<const T> fresh(call.Read<T>(slot), s.kv_heads, s.kv_length, size, s.packed);
  if (IsStateOp(call.node()))
    fresh.strides = {s.kv_heads * size, size, s.batch * s.kv_heads * size, 1};
  if (s.past_length == 0 && !call.has_output(slot)) return fresh;
  const int64_t total = s.past_length + s.kv_length;
  T* all = call.has_output(slot) ? call.Write<T>(slot)
                                 : call.Scratch<T>({s.batch, s.kv_heads, total, size});
  const Heads<const T> joined(all, s.kv_heads, total, size, false);
  const Dims past = {s.batch, s.kv_heads, s.past_length, size};
  CopyStrided(sizeof(T), {past, RowMajorStrides(past), joined.strides}, call.Read<T>(slot + 3),
              all);
  CopyStrided(sizeof(T), {{s.batch, s.kv_heads, s.kv_length, size}, fresh.strides, joined.strides},
              fresh.data, all + s.past_length * size);
  return joined;
}

// Turns one query's products with the keys into weights.
template <typename T>
class Scorer {
 public:
  Scorer(Call& call, const Sizes& s)
      : s_(s),
        keys_(s.past_length + s.kv_length),
        causal_(call.node().GetInt("is_causal", 0) != 0),
        to_lengths_(IsCausalToLengths(call.node())),
        earlier_(s.past_length +
                 (IsStateOp(call.node()) && call.has_input(4) ? call.input(4).dims()[0] : 0)),
        cap_(call.node().GetFloat("softcap", 0)),
        shown_stage_(call.node().GetInt("qk_matmul_output_mode", 0)),
        shown_(call.Write<T>(3)),
        lengths_(call.Read<int64_t>(6)),
        mask_length_(keys_) {
    if (!call.has_input(3)) return;
    const Tensor& mask = call.input(3);
    if (mask.dtype() == DType::kBool) {
      keep_ = call.ReadBooleans(3);
    } else {
      bias_ = call.Read<T>(3);
    }
    // A mask that is too short hides the keys after it. Before opset 24, one column broadcasts.
    if (mask.dims().back() != 1 || HasShortMask(call.node())) mask_length_ = mask.dims().back();
    mask_strides_ =
        BroadcastStrides(mask.dims(), {s.batch, s.query_heads, s.query_length, mask_length_});
  }

  void Weigh(int64_t sample, int64_t head, int64_t query, T* scores) const {
    const int64_t row = (sample * s_.query_heads + head) * s_.query_length + query;
    const auto show = [&](int stage) {
      if (shown_ != nullptr && stage == shown_stage_)
        std::copy_n(scores, keys_, shown_ + row * keys_);
    };
    show(0);
    if (cap_ > 0) {
      for (int64_t i = 0; i < keys_; ++i) scores[i] = cap_ * Tanh(scores[i] / cap_);
    }
    show(1);
    Mask(sample, head, query, scores);
    show(2);
    if (!SeesAKey(sample, head, query)) {
      // As in ONNX Runtime, it attends to all keys alike. A NaN for a padded position would reach
      // all others in the next layer.
      std::replace(scores, scores + keys_, kHidden, T{0});
    }
    SoftmaxRow(scores, keys_, false, scores);
    show(3);
  }

 private:
  static constexpr T kHidden = -std::numeric_limits<T>::infinity();

  // The keys from here on are padding, whose scores may be anything.
  int64_t Filled(int64_t sample) const {
    return lengths_ != nullptr ? std::clamp<int64_t>(lengths_[sample], 0, keys_) : keys_;
  }
  int64_t Visible(int64_t sample, int64_t query) const {
    const int64_t earlier =
        to_lengths_ ? std::max<int64_t>(Filled(sample) - s_.query_length, 0) : earlier_;
    return std::min({Filled(sample), mask_length_, causal_ ? earlier + query + 1 : keys_});
  }
  int64_t MaskRow(int64_t sample, int64_t head, int64_t query) const {
    return sample * mask_strides_[0] + head * mask_strides_[1] + query * mask_strides_[2];
  }

  // A float mask hides nothing in this sense: a row of -inf gives NaN, as Softmax does.
  bool SeesAKey(int64_t sample, int64_t head, int64_t query) const {
    const int64_t visible = Visible(sample, query);
    if (keep_ == nullptr) return visible > 0;
    const uint8_t* keep = keep_ + MaskRow(sample, head, query);
    for (int64_t i = 0; i < visible; ++i) {
      if (keep[i * mask_strides_[3]] != 0) return true;
    }
    return false;
  }

  // Hiding a key adds to its score, so a NaN there still shows.
  void Mask(int64_t sample, int64_t head, int64_t query, T* scores) const {
    const int64_t visible = Visible(sample, query);
    const int64_t filled = Filled(sample);
#pragma omp simd
    for (int64_t i = visible; i < filled; ++i) scores[i] += kHidden;
    std::fill(scores + filled, scores + keys_, kHidden);
    if (mask_strides_.empty()) return;
    const int64_t at = MaskRow(sample, head, query);
    const int64_t step = mask_strides_[3];
    if (keep_ != nullptr) {
      for (int64_t i = 0; i < visible; ++i) scores[i] += keep_[at + i * step] != 0 ? 0 : kHidden;
    } else if (step == 0) {
      for (int64_t i = 0; i < visible; ++i) scores[i] += bias_[at];
    } else {
#pragma omp simd
      for (int64_t i = 0; i < visible; ++i) scores[i] += bias_[at + i];
    }
  }

  const Sizes& s_;
  int64_t keys_;
  bool causal_;
  bool to_lengths_;
  int64_t earlier_;  // The keys before the first query's own.
  T cap_;
  int64_t shown_stage_;
  T* shown_;
  const int64_t* lengths_;
  const uint8_t* keep_ = nullptr;
  const T* bias_ = nullptr;
  int64_t mask_length_;
  Dims mask_strides_;
};

template <typename T>
void Attend(Call& call, const Sizes& s) {
  constexpr int64_t kQueriesAtOnce = 128;
  const Heads<const T> q(call.Read<T>(0), s.query_heads, s.query_length, s.head_size, s.packed);
  const Heads<const T> k = JoinPast<T>(call, s, 1, s.head_size);
  const Heads<const T> v = JoinPast<T>(call, s, 2, s.value_size);
  const Heads<T> y(call.Write<T>(), s.query_heads, s.query_length, s.value_size,
                   s.packed || call.node().GetInt("tokens_first", 0) != 0);
  const Scorer<T> scorer(call, s);
  const int64_t keys = s.past_length + s.kv_length;
  const float* given = call.node().Get<float>("scale");
  const double scale = given != nullptr ? *given : 1 / std::sqrt(static_cast<double>(s.head_size));
  const int64_t tiles = PartsOf(s.query_length, kQueriesAtOnce);
  const GemmShape work{std::min(s.query_length, kQueriesAtOnce), keys, s.head_size + s.value_size};
  ForEachProduct(s.batch * s.query_heads * tiles, work, [&](int64_t i) {
    const int64_t sample = i / tiles / s.query_heads;
    const int64_t head = i / tiles % s.query_heads;
    const int64_t shared = head / (s.query_heads / s.kv_heads);
    const int64_t first = i % tiles * kQueriesAtOnce;
    const int64_t rows = std::min(kQueriesAtOnce, s.query_length - first);
    std::vector<T> scores(rows * keys);
    Gemm({.m = rows,
          .n = keys,
          .k = s.head_size,
          .transpose_b = true,
          .alpha = scale,
          .a_pitch = q.pitch(),
          .b_pitch = k.pitch()},
         q.row(sample, head, first), k.row(sample, shared, 0), scores.data());
    for (int64_t r = 0; r < rows; ++r)
      scorer.Weigh(sample, head, first + r, scores.data() + r * keys);
    Gemm({.m = rows, .n = s.value_size, .k = keys, .b_pitch = v.pitch(), .c_pitch = y.pitch()},
         scores.data(), v.row(sample, shared, 0), y.row(sample, head, first));
  });
}

absl::Status RunAttention(Call& call) {
  ASSIGN_OR_RETURN(const Sizes s, ReadAttention(call.context()));
  if (const Tensor* mask = call.optional_input(3)) {
    const Dims scores = {s.batch, s.query_heads, s.query_length, s.past_length + s.kv_length};
    if (mask->rank() == 0 || mask->dims().back() > scores[3] ||
        !BroadcastsTo(mask->dims(), {scores[0], scores[1], scores[2], mask->dims().back()})) {
      return Invalid("its mask, ", FormatTensorType(mask->dtype(), mask->dims()),
                     ", does not fit scores of ", FormatTensorType(mask->dtype(), scores));
    }
  }
  if (call.has_input(6) && call.input(6).size() != s.batch) {
    return Invalid("nonpad_kv_seqlen needs one length a sample");
  }
  WithFloat(call.input(0).dtype(), [&]<typename T>(T) { Attend<T>(call, s); });
  return absl::OkStatus();
}

absl::Status RunRotaryEmbedding(Call& call) {
  ASSIGN_OR_RETURN(const Rotation r, ReadRotation(call.context()));
  const int64_t* positions = call.Read<int64_t>(r.positions_slot);
  std::vector<int64_t> rows_of_tokens(r.batch * r.length);
  for (int64_t token = 0; token < r.batch * r.length; ++token) {
    const int64_t entry = token / r.length * r.sample_step + token % r.length * r.token_step;
    const int64_t row =
        positions != nullptr ? Plus(positions[entry], r.counts_on ? token % r.length : 0) : entry;
    if (row < 0 || row >= r.rows) {
      return Invalid("position ", row, " is out of range for a table of ", r.rows);
    }
    rows_of_tokens[token] = row;
  }
  const int64_t step = r.interleaved ? 2 : 1;
  const int64_t gap = r.interleaved ? 1 : r.pairs;
  WithFloat(call.input(0).dtype(), [&]<typename T>(T) {
    const Tensor& cosines = call.input(r.cosines_slot);
    const Tensor& sines = call.input(r.cosines_slot + 1);
    // The tables may be far longer than the input, so only the rows in use are converted.
    const auto element = [](const Tensor& table, int64_t i) {
      return table.dtype() == kDTypeOf<T>
                 ? table.data<T>()[i]
                 : static_cast<T>(LoadDouble(table.dtype(), table.data(), i));
    };
    Tensor& result = call.WriteAs(0, kDTypeOf<T>);
    CopyAll(call.ReadAs(0, kDTypeOf<T>), result);
    ParallelFor(result.size() / r.size, r.size, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const int64_t token =
            row / (r.heads * r.length) * r.length + (r.packed ? row / r.heads : row) % r.length;
        const int64_t angles = rows_of_tokens[token] * r.pairs;
        T* y = result.mutable_data<T>() + row * r.size;
        for (int64_t i = angles; i < angles + r.pairs; ++i, y += step) {
          const T real = y[0];
          const T cosine = element(cosines, i);
          const T sine = element(sines, i);
          y[0] = real * cosine - y[gap] * sine;
          y[gap] = real * sine + y[gap] * cosine;
        }
      }
    });
  });
  return absl::OkStatus();
}

constexpr Operator kAttentionOperators[] = {
    {"Attention", RunAttention, kFloats, 3},
    {"onnxopt::Attend", RunAttention, kFloats, 3},
    {"RotaryEmbedding", RunRotaryEmbedding, kFloats, 3},
    {"com.microsoft::RotaryEmbedding", RunRotaryEmbedding, kFloats, 4},
};

}  // namespace

Operators AttentionOperators() { return kAttentionOperators; }

}  // namespace onnxopt::cpu

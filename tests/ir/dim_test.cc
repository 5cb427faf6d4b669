// Symbolic sizes, and single elements.
#include "onnxopt/dim.h"

#include <cmath>
#include <random>

#include "onnxopt/elements.h"
#include "tests/support/support.h"

namespace onnxopt {
namespace {

const Dim kA = Dim::Symbol({0, 0}, "a");
const Dim kB = Dim::Symbol({0, 1}, "b");

TEST(Dim, EqualSizesHaveOneForm) {
  EXPECT_EQ((kA + kB) * (kA - kB), kA * kA - kB * kB);
  EXPECT_EQ(FloorDiv((kA + kB) * kA * 12, (kA + kB) * 4), kA * 3);
  EXPECT_EQ(CeilDiv(CeilDiv(kA, 2), 2).ToString(), "div(a+3,4)");
  EXPECT_EQ(Broadcast(Broadcast(kA, kB), kA), Broadcast(kB, kA));
  EXPECT_EQ(Broadcast(NonzeroOr(kA, 8), kA), kA);
  EXPECT_EQ(Broadcast(Min(kA, 512), kA), kA);
  EXPECT_EQ(Min(Min(kA, 5), 9), Min(5, kA));
  EXPECT_EQ((kA + 0).input_axis(), (InputAxis{0, 0}));
  EXPECT_EQ((kA + 1).input_axis(), std::nullopt);
}

TEST(Dim, NamesProveNothing) {
  const Dim twin = Dim::Symbol({1, 0}, "a");
  EXPECT_NE(twin, kA);
  EXPECT_FALSE(Differ(twin, kA));
  EXPECT_NE(Broadcast(twin, kA), kA);
}

TEST(Dim, GrowthAndOverflowAreCaught) {
  Dim size = kA;
  for (int i = 0; i < 1000; ++i) size = Max(size * size + kB, kA);
  EXPECT_LT(size.ToString().size(), 1000U);
  EXPECT_FALSE(size.depends_on_data());
  EXPECT_TRUE((size + Dim::Unknown()).depends_on_data());
  EXPECT_TRUE((Dim(int64_t{1} << 62) * 2 + 1).overflowed());
}

// Builds random expressions over the symbols and over their values side by side.
TEST(Dim, SimplificationKeepsValuesAndBounds) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 1500; ++trial) {
    const int64_t values[] = {static_cast<int64_t>(random() % 4),
                              static_cast<int64_t>(random() % 9)};
    std::vector<std::pair<Dim, int64_t>> pool = {{kA, values[0]}, {kB, values[1]}, {1, 1},
                                                 {2, 2},          {6, 6},          {-3, -3}};
    for (int step = 0; step < 10; ++step) {
      const auto [a, x] = pool[random() % pool.size()];
      const auto [b, y] = pool[random() % pool.size()];
      const double ratio = static_cast<double>(x) / static_cast<double>(y);
      const bool sizes = a.lower_bound() >= 0 && b.lower_bound() >= 0;
      std::vector<std::pair<Dim, int64_t>> made = {
          {a + b, x + y}, {a - b, x - y}, {Min(a, b), std::min(x, y)}, {Max(a, b), std::max(x, y)}};
      if (std::abs(x * y) < 1000) made.emplace_back(a * b, x * y);
      if (y != 0) {
        made.emplace_back(FloorDiv(a, b), std::floor(ratio));
        made.emplace_back(CeilDiv(a, b), std::ceil(ratio));
        made.emplace_back(TruncDiv(a, b), x / y);
        made.emplace_back(FloorMod(a, b), (x % y + y) % y);
      }
      if (sizes) made.emplace_back(NonzeroOr(a, b), x != 0 ? x : y);
      if (sizes && (x == y || x == 1 || y == 1)) made.emplace_back(Broadcast(a, b), x == 1 ? y : x);
      ASSERT_TRUE(!AtMost(a, b) || x <= y) << a.ToString() << " <= " << b.ToString();
      ASSERT_TRUE(!Differ(a, b) || x != y) << a.ToString() << " != " << b.ToString();
      for (const auto& [dim, value] : made) {
        const std::optional<int64_t> got = dim.Evaluate([&](const Dim& leaf) {
          return leaf.input_axis() ? std::optional(values[leaf.input_axis()->axis]) : std::nullopt;
        });
        ASSERT_TRUE(got.value_or(value) == value && dim.lower_bound() <= value &&
                    value <= dim.upper_bound())
            << dim.ToString() << " from " << a.ToString() << " and " << b.ToString();
      }
      pool.push_back(made[random() % made.size()]);
    }
  }
}

TEST(Elements, HalvesRoundTripAndRoundToEven) {
  for (uint16_t bits = 0; bits < 0x7c00; ++bits) {
    ASSERT_EQ(FloatToHalf(HalfToFloat(bits)), bits);
    const float next = bits == 0x7bff ? 65536 : HalfToFloat(bits + 1);
    ASSERT_EQ(FloatToHalf((HalfToFloat(bits) + next) / 2), bits + bits % 2);
  }
  EXPECT_EQ(HalfToFloat(1), 0x1p-24F);
  EXPECT_EQ(HalfToFloat(0xfc00), -INFINITY);
  EXPECT_TRUE(std::isnan(Half(NAN)) && std::isnan(BFloat16(NAN)));
  EXPECT_EQ(BFloat16(1 + 0x1p-8F), 1.0F);
  EXPECT_EQ(BFloat16(1 + 0x3p-8F), 1 + 0x1p-6F);
}

TEST(Elements, SmallFloatsRoundTripAndSaturate) {
  const std::pair<DType, float> largest[] = {
      {DType::kFloat8E4M3FN, 448}, {DType::kFloat8E4M3FNUZ, 240},
      {DType::kFloat8E5M2, 57344}, {DType::kFloat8E5M2FNUZ, 57344},
      {DType::kFloat4E2M1, 6},     {DType::kFloat8E8M0, 0x1p127F}};
  for (const auto& [dtype, most] : largest) {
    EXPECT_EQ(DecodeSmallFloat(dtype, EncodeSmallFloat(dtype, INFINITY)), most);
    for (int bits = 0; bits < 1 << BitWidth(dtype); ++bits) {
      const float value = DecodeSmallFloat(dtype, bits);
      EXPECT_TRUE(std::isnan(value) || EncodeSmallFloat(dtype, value, false) == bits) << bits;
    }
  }
}

TEST(Elements, ReadsPackedAndMisalignedTensors) {
  alignas(8) uint8_t bytes[] = {0xf7, 0xfe, 0xff, 0xff, 0xff};
  EXPECT_THAT(Must(ReadInt64s(Tensor(DType::kInt4, {3}, bytes))), testing::ElementsAre(7, -1, -2));
  EXPECT_THAT(Must(ReadDoubles(Tensor(DType::kInt32, {1}, bytes + 1))), testing::ElementsAre(-2));
  EXPECT_ERROR(ReadInt64s(Tensor(DType::kInt32, {1}, nullptr)), "not in host memory");
}

}  // namespace
}  // namespace onnxopt

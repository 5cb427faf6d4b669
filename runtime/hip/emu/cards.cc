#include "runtime/hip/emu/cards.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

namespace onnxopt::emu {
namespace {

enum class Format : uint8_t { kHalf, kBFloat, kFloat, kTf32 };

// D[i][j] += A[i][k] B[k][j], with i and j below 16. The layouts are those of AMD's manuals of the
// instruction sets: a lane's elements of A have i = lane % 16, and those of B and D have that j.
struct Layout {
  int depth;
  int elements;                         // Of an operand, in each lane.
  int (*k_of)(int group, int element);  // A group is lane / 16.
  int (*i_of)(int group, int sum);
};

constexpr Layout kMfma16 = {16, 4, [](int g, int e) { return 4 * g + e; },
                            [](int g, int s) { return 4 * g + s; }};
constexpr Layout kMfma8 = {8, 2, [](int g, int e) { return 2 * g + e; }, kMfma16.i_of};
constexpr Layout kMfma4 = {4, 1, [](int g, int) { return g; }, kMfma16.i_of};
constexpr Layout kWmma11 = {16, 16, [](int, int e) { return e; },
                            [](int g, int s) { return 2 * s + g; }};
constexpr Layout kWmma12 = {16, 8, [](int g, int e) { return e / 4 * 8 + 4 * g + e % 4; },
                            [](int g, int s) { return 8 * g + s; }};

struct Instruction {
  std::string_view name;
  std::string_view cards;
  Format format;
  Layout layout;
};

constexpr auto kInstructions = std::to_array<Instruction>({
    {"mfma_f32_16x16x16f16", "gfx90a gfx942", Format::kHalf, kMfma16},
    {"mfma_f32_16x16x16bf16_1k", "gfx90a gfx942", Format::kBFloat, kMfma16},
    {"mfma_f32_16x16x4f32", "gfx90a gfx942", Format::kFloat, kMfma4},
    {"mfma_f32_16x16x8_xf32", "gfx942", Format::kTf32, kMfma8},
    {"wmma_f32_16x16x16_f16_w32", "gfx1100", Format::kHalf, kWmma11},
    {"wmma_f32_16x16x16_bf16_w32", "gfx1100", Format::kBFloat, kWmma11},
    {"wmma_f32_16x16x16_f16_w32_gfx12", "gfx1201", Format::kHalf, kWmma12},
    {"wmma_f32_16x16x16_bf16_w32_gfx12", "gfx1201", Format::kBFloat, kWmma12},
});

float Decode(Format format, const void* registers, int element, bool flushes) {
  const size_t bytes = format == Format::kHalf || format == Format::kBFloat ? 2 : 4;
  uint32_t bits = 0;
  std::memcpy(&bits, static_cast<const char*>(registers) + element * bytes, bytes);
  if (bytes == 4) return std::bit_cast<float>(format == Format::kTf32 ? bits & ~0x1fffU : bits);
  const uint32_t exponent = format == Format::kHalf ? 0x7c00 : 0x7f80;
  if (flushes && (bits & exponent) == 0) return 0;
  return format == Format::kBFloat
             ? std::bit_cast<float>(bits << 16)
             : static_cast<float>(std::bit_cast<_Float16>(static_cast<uint16_t>(bits)));
}

}  // namespace

std::string Multiply(const Card& card, std::string_view name,
                     std::span<const MatrixOperands> lanes) {
  const auto* found = std::ranges::find(kInstructions, name, &Instruction::name);
  if (found == kInstructions.end() || found->cards.find(card.name) == std::string_view::npos) {
    return std::string(card.name) + " has no instruction " + std::string(name);
  }
  const Layout& layout = found->layout;
  // The MI200 takes subnormal 16-bit operands for zeros.
  const bool flushes = card.name == "gfx90a";
  float a[16][16];  // By k first, as is b.
  float b[16][16];
  for (int lane = 0; lane < card.lanes; ++lane) {
    if (lane >= 16 && layout.elements == layout.depth) {
      const size_t bytes = layout.elements * sizeof(uint16_t);
      if (std::memcmp(lanes[lane].a, lanes[lane - 16].a, bytes) != 0 ||
          std::memcmp(lanes[lane].b, lanes[lane - 16].b, bytes) != 0) {
        return "the two halves of a wave give " + std::string(name) + " different operands";
      }
      continue;
    }
    for (int element = 0; element < layout.elements; ++element) {
      const int k = layout.k_of(lane / 16, element);
      a[k][lane % 16] = Decode(found->format, lanes[lane].a, element, flushes);
      b[k][lane % 16] = Decode(found->format, lanes[lane].b, element, flushes);
    }
  }
  double products[16][16] = {};
  for (int k = 0; k < layout.depth; ++k) {
    for (int i = 0; i < 16; ++i) {
      for (int j = 0; j < 16; ++j) products[i][j] += double{a[k][i]} * b[k][j];
    }
  }
  for (int lane = 0; lane < card.lanes; ++lane) {
    auto* sums = static_cast<float*>(lanes[lane].sums);
    for (int sum = 0; sum < 256 / card.lanes; ++sum) {
      sums[sum] = static_cast<float>(sums[sum] + products[layout.i_of(lane / 16, sum)][lane % 16]);
    }
  }
  return "";
}

}  // namespace onnxopt::emu

// The emulated cards and their matrix instructions. They are described apart from the plug-in's own
// tables, so that each checks the other.
#ifndef ONNXOPT_RUNTIME_HIP_EMU_CARDS_H_
#define ONNXOPT_RUNTIME_HIP_EMU_CARDS_H_

#include <array>
#include <span>
#include <string>
#include <string_view>

namespace onnxopt::emu {

inline constexpr unsigned kLdsBytes = 64 << 10;
inline constexpr unsigned kMostThreads = 1024;

struct Card {
  std::string_view name;
  int lanes;
  int multiprocessors;
};

// The last has no matrix instruction.
inline constexpr auto kCards = std::to_array<Card>({{"gfx90a", 64, 110},
                                                    {"gfx942", 64, 304},
                                                    {"gfx1100", 32, 48},
                                                    {"gfx1201", 32, 32},
                                                    {"gfx1030", 32, 40}});

// One lane's registers.
struct MatrixOperands {
  const void* a;
  const void* b;
  void* sums;
};

// Runs the instruction whose builtin is `name`. Returns what is wrong, if anything.
std::string Multiply(const Card& card, std::string_view name,
                     std::span<const MatrixOperands> lanes);

}  // namespace onnxopt::emu

#endif  // ONNXOPT_RUNTIME_HIP_EMU_CARDS_H_

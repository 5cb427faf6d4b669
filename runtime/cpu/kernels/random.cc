// Random operators. A seed fixes the series of a session's runs; each run gives new numbers.
#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <numbers>
#include <random>
#include <vector>

#include "runtime/cpu/registry.h"

namespace onnxopt::cpu {
namespace {

struct Seed final : KernelState {
  uint32_t value = 0;
  std::atomic<uint32_t> runs = 0;
};

Prepared PrepareSeed(const Node& node, const Shapes& /*shapes*/) {
  auto seed = std::make_unique<Seed>();
  const float* given = node.Get<float>("seed");
  seed->value = given != nullptr ? std::bit_cast<uint32_t>(*given) : std::random_device()();
  return seed;
}

// The standard fixes the Mersenne Twister but not the distributions, so those are written out here.
class Generator {
 public:
  explicit Generator(const Call& call)
      : bits_(uint64_t{call.prepared<Seed>()->value} << 32 | call.prepared<Seed>()->runs++) {}

  // In [0, 1).
  double Uniform() { return static_cast<double>(bits_() >> 11) * 0x1p-53; }
  // Box and Muller's transform.
  double Normal() {
    const double radius = std::sqrt(-2 * std::log(1 - Uniform()));
    return radius * std::cos(2 * std::numbers::pi * Uniform());
  }

 private:
  std::mt19937_64 bits_;
};

absl::Status RunUniform(Call& call) {
  Generator generator(call);
  const double low = call.node().GetFloat("low", 0);
  const float high = call.node().GetFloat("high", 1);
  // Rounding to float must not reach the open end.
  const double most = high > low ? std::nextafter(high, static_cast<float>(low)) : low;
  std::generate_n(call.Write<double>(), call.output().size(),
                  [&] { return std::min(low + (high - low) * generator.Uniform(), most); });
  return absl::OkStatus();
}

absl::Status RunNormal(Call& call) {
  Generator generator(call);
  const double mean = call.node().GetFloat("mean", 0);
  const double scale = call.node().GetFloat("scale", 1);
  std::generate_n(call.Write<double>(), call.output().size(),
                  [&] { return mean + scale * generator.Normal(); });
  return absl::OkStatus();
}

absl::Status RunBernoulli(Call& call) {
  Generator generator(call);
  const double* chances = call.Read<double>(0);
  std::generate_n(call.Write<double>(), call.output().size(),
                  [&] { return generator.Uniform() < *chances++ ? 1 : 0; });
  return absl::OkStatus();
}

absl::Status RunMultinomial(Call& call) {
  Generator generator(call);
  const int64_t classes = call.input(0).dims()[1];
  const int64_t samples = call.output().dims()[1];
  if (classes == 0) return Invalid("there is no class to draw");
  const double* logits = call.Read<double>(0);
  int64_t* y = call.Write<int64_t>();
  std::vector<double> sums(classes);
  for (int64_t row = 0; row < call.input(0).dims()[0]; ++row, logits += classes) {
    const double most = *std::max_element(logits, logits + classes);
    double sum = 0;
    for (int64_t i = 0; i < classes; ++i) sums[i] = sum += std::exp(logits[i] - most);
    if (std::isnan(sum)) return Invalid("row ", row, " gives no probabilities");
    for (int64_t i = 0; i < samples; ++i) {
      *y++ =
          std::upper_bound(sums.begin(), sums.end() - 1, generator.Uniform() * sum) - sums.begin();
    }
  }
  return absl::OkStatus();
}

constexpr Operator kRandomOperators[] = {
    {"Bernoulli", RunBernoulli, kFloats, 1, PrepareSeed},
    {"Multinomial", RunMultinomial, kFloats, 1, PrepareSeed},
    {"RandomNormal", RunNormal, 0, 0, PrepareSeed},
    {"RandomNormalLike", RunNormal, kTensors, 1, PrepareSeed},
    {"RandomUniform", RunUniform, 0, 0, PrepareSeed},
    {"RandomUniformLike", RunUniform, kTensors, 1, PrepareSeed},
};

}  // namespace

Operators RandomOperators() { return kRandomOperators; }

}  // namespace onnxopt::cpu

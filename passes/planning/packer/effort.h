// What keeps the searches bounded and repeatable.
#ifndef ONNXOPT_PASSES_PLANNING_PACKER_EFFORT_H_
#define ONNXOPT_PASSES_PLANNING_PACKER_EFFORT_H_

#include <chrono>
#include <cstdint>
#include <optional>

namespace onnxopt::packing {

// Counts steps of work. A step is about one item or section looked at.
class Budget {
 public:
  Budget(int64_t steps, std::optional<double> seconds) : steps_(steps), seconds_(seconds) {}

  int64_t steps_left() const { return steps_; }
  void Spend(int64_t steps) { steps_ -= steps; }
  // A budget of `steps` with the same deadline. What it spends is not taken from this one.
  Budget WithSteps(int64_t steps) const {
    Budget part = *this;
    part.steps_ = steps;
    return part;
  }
  bool Exhausted() const { return steps_ <= 0 || OutOfTime(); }
  bool OutOfTime() const {
    return seconds_ && std::chrono::duration<double>(Clock::now() - start_).count() >= *seconds_;
  }

 private:
  using Clock = std::chrono::steady_clock;

  int64_t steps_;
  std::optional<double> seconds_;
  Clock::time_point start_ = Clock::now();
};

// The finaliser of SplitMix64.
inline uint64_t Mix(uint64_t bits) {
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

// The standard distributions differ between libraries, and a packing must not.
class Random {
 public:
  // Uniform in [0, 1).
  double Fraction() {
    return static_cast<double>(Mix(state_ += 0x9e3779b97f4a7c15) >> 11) / 0x1p53;
  }

 private:
  uint64_t state_ = 0;
};

}  // namespace onnxopt::packing

#endif  // ONNXOPT_PASSES_PLANNING_PACKER_EFFORT_H_

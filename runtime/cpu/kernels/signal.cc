// Fourier transforms, their windows and the mel filter bank, all in double precision.
#include <algorithm>
#include <bit>
#include <cmath>
#include <complex>
#include <numbers>
#include <vector>

#include "onnxopt/axes.h"
#include "runtime/cpu/parallel.h"
#include "runtime/cpu/registry.h"

namespace onnxopt::cpu {
namespace {

using Complex = std::complex<double>;
using Signal = std::vector<Complex>;

// Without the checks for infinities that operator* makes.
Complex ComplexProduct(Complex a, Complex b) {
  return {a.real() * b.real() - a.imag() * b.imag(), a.real() * b.imag() + a.imag() * b.real()};
}

// The forward transform of one length. A power of two takes Cooley and Tukey's radix-2 algorithm.
// Any other length takes Bluestein's, which turns it into a convolution with a chirp, padded to a
// power of two.
class Fourier {
 public:
  explicit Fourier(size_t length)
      : length_(length),
        padded_(std::has_single_bit(length) ? length : std::bit_ceil(2 * length - 1)) {
    for (size_t i = 0; i < padded_ / 2; ++i) roots_.push_back(Turn(i, padded_));
    if (padded_ == length_) return;
    filter_.resize(padded_);
    for (size_t i = 0, square = 0; i < length; square = (square + 2 * i++ + 1) % (2 * length)) {
      chirp_.push_back(Turn(square, 2 * length));
      filter_[i] = filter_[(padded_ - i) % padded_] = std::conj(chirp_[i]);
    }
    Radix2(filter_);
  }

  void Apply(Signal& x) const {
    if (padded_ == length_) return Radix2(x);
    for (size_t i = 0; i < length_; ++i) x[i] = ComplexProduct(x[i], chirp_[i]);
    x.resize(padded_);
    Radix2(x);
    for (size_t i = 0; i < padded_; ++i) x[i] = std::conj(ComplexProduct(x[i], filter_[i]));
    Radix2(x);
    x.resize(length_);
    for (size_t i = 0; i < length_; ++i) {
      x[i] = ComplexProduct(std::conj(x[i]), chirp_[i]) / static_cast<double>(padded_);
    }
  }

 private:
  static Complex Turn(size_t part, size_t whole) {
    return std::polar(
        1.0, -2 * std::numbers::pi * static_cast<double>(part) / static_cast<double>(whole));
  }

  void Radix2(Signal& x) const {
    for (size_t i = 1, reversed = 0; i < padded_; ++i) {
      size_t bit = padded_ / 2;
      for (; (reversed & bit) != 0; bit /= 2) reversed ^= bit;
      reversed |= bit;
      if (i < reversed) std::swap(x[i], x[reversed]);
    }
    for (size_t half = 1; half < padded_; half *= 2) {
      const size_t stride = padded_ / (2 * half);
      for (size_t start = 0; start < padded_; start += 2 * half) {
        for (size_t i = 0; i < half; ++i) {
          const Complex odd = ComplexProduct(x[start + half + i], roots_[i * stride]);
          x[start + half + i] = x[start + i] - odd;
          x[start + i] += odd;
        }
      }
    }
  }

  size_t length_;
  size_t padded_;
  Signal roots_;
  Signal chirp_;
  Signal filter_;
};

// `parts` is 1 for real numbers and 2 for complex ones.
Complex LoadSample(const double* data, int64_t index, int64_t parts) {
  return {data[index * parts], parts == 2 ? data[index * 2 + 1] : 0};
}

void StoreSample(Complex value, double* data, int64_t index, int64_t parts) {
  data[index * parts] = value.real();
  if (parts == 2) data[index * 2 + 1] = value.imag();
}

absl::Status RunDft(Call& call) {
  const Node& node = call.node();
  const absl::Span<const int64_t> dims = call.input(0).dims();
  const int64_t given = call.Scalar<int64_t>(2, node.GetInt("axis", node.opset() < 20 ? 1 : -2));
  ASSIGN_OR_RETURN(const int axis, NormalizeAxis(given, std::ssize(dims)));
  const AxisSplit split = SplitAround(dims.first(dims.size() - 1), axis);
  const bool inverse = node.GetInt("inverse", 0) != 0;
  const bool mirrored = inverse && node.GetInt("onesided", 0) != 0;
  const int64_t bins = call.output().dims()[axis];
  const int64_t length = call.Scalar<int64_t>(1, mirrored ? bins : split.extent);
  const int64_t taken = std::min(split.extent, mirrored ? length / 2 + 1 : length);
  const Fourier transform(length);
  const double* x = call.Read<double>(0);
  double* y = call.Write<double>();
  ParallelFor(split.outer * split.inner, 16 * length, [&](int64_t begin, int64_t end) {
    Signal signal;
    for (int64_t line = begin; line < end; ++line) {
      const auto at = [&](int64_t extent, int64_t i) {
        return (line / split.inner * extent + i) * split.inner + line % split.inner;
      };
      signal.assign(length, 0);
      // The inverse is the conjugate of the forward transform of the conjugate.
      for (int64_t i = 0; i < taken; ++i) {
        const Complex sample = LoadSample(x, at(split.extent, i), dims.back());
        if (mirrored && i > 0) signal[length - i] = sample;
        signal[i] = inverse ? std::conj(sample) : sample;
      }
      transform.Apply(signal);
      for (int64_t i = 0; i < bins; ++i) {
        StoreSample(inverse ? std::conj(signal[i]) / static_cast<double>(length) : signal[i], y,
                    at(bins, i), mirrored ? 1 : 2);
      }
    }
  });
  return absl::OkStatus();
}

absl::Status RunStft(Call& call) {
  const Dims& dims = call.input(0).dims();
  const int64_t parts = dims.size() == 3 ? dims[2] : 1;
  const int64_t frames = call.output().dims()[1];
  const int64_t bins = call.output().dims()[2];
  const int64_t step = call.Scalar<int64_t>(1, 1);
  const int64_t length =
      call.has_input(2) ? call.input(2).size() : call.Scalar<int64_t>(3, dims[1]);
  const Fourier transform(length);
  const double* x = call.Read<double>(0);
  const double* window = call.Read<double>(2);
  double* y = call.Write<double>();
  ParallelFor(dims[0] * frames, 16 * length, [&](int64_t begin, int64_t end) {
    Signal signal(length);
    for (int64_t frame = begin; frame < end; ++frame) {
      const int64_t first = frame / frames * dims[1] + frame % frames * step;
      for (int64_t i = 0; i < length; ++i) {
        signal[i] = LoadSample(x, first + i, parts) * (window != nullptr ? window[i] : 1);
      }
      transform.Apply(signal);
      for (int64_t i = 0; i < bins; ++i) StoreSample(signal[i], y, frame * bins + i, 2);
    }
  });
  return absl::OkStatus();
}

// ONNX's function bodies compute in float, whatever the output's type.
absl::Status FillCosineWindow(Call& call, double a0, double a1, double a2) {
  const int64_t size = call.output().size();
  const auto period = static_cast<double>(call.node().GetInt("periodic", 1) != 0 ? size : size - 1);
  double* y = call.Write<double>();
  for (int64_t i = 0; i < size; ++i) {
    const double angle = 2 * std::numbers::pi * static_cast<double>(i) / period;
    y[i] = a0 + a2 * std::cos(2 * angle) - a1 * std::cos(angle);
  }
  return absl::OkStatus();
}

// Triangles whose corners are evenly spaced on the mel scale, then rounded down to bins.
absl::Status RunMelWeightMatrix(Call& call) {
  const int64_t bins = call.output().dims()[0];
  const int64_t bands = call.output().dims()[1];
  const auto mel = [&](int slot) {
    return 2595 * std::log10(1 + call.Scalar<double>(slot, 0) / 700);
  };
  const double low = mel(3);
  const double spacing = (mel(4) - low) / static_cast<double>(bands + 2);
  const double points = call.Scalar<double>(1, 0) + 1;
  const double rate = call.Scalar<double>(2, 0);
  std::vector<int64_t> corners;
  for (int64_t i = 0; i < bands + 2; ++i) {
    const double hertz = 700 * (std::pow(10, (low + static_cast<double>(i) * spacing) / 2595) - 1);
    const double bin = std::floor(points * hertz / rate);
    if (!(bin >= 0 && bin < static_cast<double>(bins))) {
      return Invalid("the edges must lie from 0 to half the sample rate");
    }
    corners.push_back(static_cast<int64_t>(bin));
  }
  double* y = call.Write<double>();
  std::fill_n(y, bins * bands, 0);
  for (int64_t band = 0; band < bands; ++band) {
    const int64_t peak = corners[band + 1];
    y[peak * bands + band] = 1;
    for (int64_t bin = corners[band]; bin < corners[band + 2]; ++bin) {
      const int64_t foot = corners[bin < peak ? band : band + 2];
      y[bin * bands + band] = static_cast<double>(bin - foot) / static_cast<double>(peak - foot);
    }
  }
  return absl::OkStatus();
}

constexpr Operator kSignalOperators[] = {
    {"BlackmanWindow", [](Call& call) { return FillCosineWindow(call, 0.42, 0.5, 0.08); },
     kIntegers},
    {"DFT", RunDft, kFloats},
    {"HammingWindow", [](Call& call) { return FillCosineWindow(call, 25.0 / 46, 21.0 / 46, 0); },
     kIntegers},
    {"HannWindow", [](Call& call) { return FillCosineWindow(call, 0.5, 0.5, 0); }, kIntegers},
    {"MelWeightMatrix", RunMelWeightMatrix, kIntegers, 5},
    {"STFT", RunStft, kFloats, 2},
};

}  // namespace

Operators SignalOperators() { return kSignalOperators; }

}  // namespace onnxopt::cpu

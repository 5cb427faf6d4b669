// Convolutions in floating point.
#include <algorithm>

#include "runtime/cpu/onednn.h"
#include "runtime/cpu/products.h"
#include "runtime/cpu/registry.h"

namespace onnxopt::cpu {
namespace {

absl::StatusOr<Window> ReadConvolution(const Call& call) {
  ASSIGN_OR_RETURN(Window window,
                   ReadWindow(call.node(), call.input(0).dims(), call.input(1).dims()));
  if (call.has_input(2) && call.input(2).size() != window.out_channels) {
    return Invalid("its bias has ", call.input(2).size(), " elements for ", window.out_channels,
                   " channels");
  }
  return window;
}

absl::Status RunConv(Call& call) {
  ASSIGN_OR_RETURN(const Window window, ReadConvolution(call));
  if (ComputeType(call.input(0).dtype()) == DType::kFloat32 &&
      TryConvolution(call, window, call.Read<float>(2))) {
    return absl::OkStatus();
  }
  WithFloat(call.input(0).dtype(), [&]<typename T>(T) {
    T* y = call.Write<T>();
    Convolve(window, call.Read<T>(0), call.Read<T>(1), y);
    AddBias(window, call.Read<T>(2), y);
  });
  return absl::OkStatus();
}

// Each of `count` planes starts at its bias, or at zero, and takes its columns.
template <typename T>
void FoldColumns(const Taps& taps, int64_t count, const T* columns, const T* bias, T* planes) {
  ParallelFor(count, taps.taps * taps.windows, [&](int64_t begin, int64_t end) {
    for (int64_t c = begin; c < end; ++c) {
      std::fill_n(planes + c * taps.pixels, taps.pixels, bias != nullptr ? bias[c] : T{0});
      AddColumnsToImage(taps, columns + c * taps.taps * taps.windows, planes + c * taps.pixels);
    }
  });
}

absl::Status RunConvTranspose(Call& call) {
  ASSIGN_OR_RETURN(const Window window, ReadConvolution(call));
  const Taps taps(window, /*transposed=*/true);
  const int64_t channels = window.out_channels / window.groups;
  const GemmShape shape{channels * taps.taps, taps.windows, window.in_channels / window.groups,
                        /*transpose_a=*/true};
  WithFloat(call.input(0).dtype(), [&]<typename T>(T) {
    const T* x = call.Read<T>(0);
    const T* w = call.Read<T>(1);
    const T* bias = call.Read<T>(2);
    T* y = call.Write<T>();
    T* columns = call.Scratch<T>({shape.m, shape.n});
    for (int64_t i = 0; i < window.batch * window.groups; ++i) {
      const int64_t group = i % window.groups;
      Gemm(shape, w + group * shape.m * shape.k, x + i * shape.k * shape.n, columns);
      FoldColumns(taps, channels, columns, bias != nullptr ? bias + group * channels : nullptr,
                  y + i * channels * taps.pixels);
    }
  });
  return absl::OkStatus();
}

absl::Status RunCol2Im(Call& call) {
  ASSIGN_OR_RETURN(const Window window, ReadCol2Im(call.context()));
  const Taps taps(window);
  const int64_t planes = call.output().size() / taps.pixels;
  if (call.input(0).size() != planes * taps.taps * taps.windows) {
    return Invalid("its input does not hold ", taps.windows, " blocks of ", taps.taps, " elements");
  }
  WithNumber(call.input(0).dtype(), [&]<typename T>(T) {
    FoldColumns<T>(taps, planes, call.Read<T>(0), nullptr, call.Write<T>());
  });
  return absl::OkStatus();
}

constexpr Operator kConvolutionOperators[] = {
    {"Col2Im", RunCol2Im, kNumbers, 3},
    {"Conv", RunConv, kFloats, 2, PrepareWeights},
    {"ConvTranspose", RunConvTranspose, kFloats, 2},
    {"onnxopt::FusedConv", RunFusedConv, kFloats, 2, PrepareFusedConv},
};

}  // namespace

Operators ConvolutionOperators() { return kConvolutionOperators; }

}  // namespace onnxopt::cpu

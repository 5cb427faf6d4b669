// RNN, GRU and LSTM. The input's share of every gate is one matrix product over all time steps;
// only the state's share is computed step by step.
#include <algorithm>
#include <cmath>
#include <limits>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "runtime/cpu/gemm.h"
#include "runtime/cpu/parallel.h"
#include "runtime/cpu/registry.h"
#include "runtime/cpu/vector_math.h"

namespace onnxopt::cpu {
namespace {

struct Activation {
  std::string_view name;
  double (*apply)(double x, double alpha, double beta);
  int parameters = 0;
  double alpha = 0;
  double beta = 0;
};

// The first two have loops of their own.
constexpr Activation kActivations[] = {
    {"Sigmoid", nullptr},
    {"Tanh", nullptr},
    {"Relu", [](double x, double, double) { return std::max(x, 0.0); }},
    {"Affine", [](double x, double a, double b) { return a * x + b; }, 2, 1, 0},
    {"LeakyRelu", [](double x, double a, double) { return x >= 0 ? x : a * x; }, 1, 0.01},
    {"ThresholdedRelu", [](double x, double a, double) { return x > a ? x : 0; }, 1, 1},
    {"ScaledTanh", [](double x, double a, double b) { return a * std::tanh(b * x); }, 2, 1, 1},
    {"HardSigmoid", [](double x, double a, double b) { return std::clamp(a * x + b, 0.0, 1.0); }, 2,
     0.2, 0.5},
    {"Elu", [](double x, double a, double) { return x >= 0 ? x : a * std::expm1(x); }, 1, 1},
    {"Softsign", [](double x, double, double) { return x / (1 + std::fabs(x)); }},
    {"Softplus", [](double x, double,
                    double) { return std::max(x, 0.0) + std::log1p(std::exp(-std::fabs(x))); }},
};

enum class Cell : uint8_t { kRnn, kGru, kLstm };

struct Layer final : KernelState {
  Cell cell = Cell::kRnn;
  int gates = 1;
  int directions = 1;
  bool reverse = false;
  bool batch_first = false;
  bool linear_before_reset = false;
  bool input_forget = false;
  float clip = 0;                       // None unless positive.
  std::vector<Activation> activations;  // Of one direction, then of the other.
};

Prepared PrepareLayer(const Node& node, const Shapes& /*shapes*/) {
  RETURN_IF_ERROR(CheckChoice(node, "direction", {"forward", "reverse", "bidirectional"}));
  auto layer = std::make_unique<Layer>();
  std::vector<std::string> names = {"Tanh"};
  if (node.op != "RNN") {
    layer->cell = node.op == "GRU" ? Cell::kGru : Cell::kLstm;
    layer->gates = node.op == "GRU" ? 3 : 4;
    names.resize(layer->gates - 1, "Tanh");
    names[0] = "Sigmoid";
  }
  layer->directions = node.GetString("direction", "") == "bidirectional" ? 2 : 1;
  layer->reverse = node.GetString("direction", "") == "reverse";
  layer->batch_first = node.GetInt("layout", 0) != 0;
  layer->linear_before_reset = node.GetInt("linear_before_reset", 0) != 0;
  layer->input_forget = node.GetInt("input_forget", 0) != 0;
  layer->clip = node.GetFloat("clip", 0);

  const size_t count = names.size() * layer->directions;
  if (const auto* given = node.Get<std::vector<std::string>>("activations");
      given && !given->empty()) {
    if (given->size() < count) return Invalid("it needs ", count, " activations");
    names = *given;
  }
  const auto* alphas = node.Get<std::vector<float>>("activation_alpha");
  const auto* betas = node.Get<std::vector<float>>("activation_beta");
  size_t next_alpha = 0;
  size_t next_beta = 0;
  for (size_t i = 0; i < count; ++i) {
    const std::string& name = names[i % names.size()];
    const Activation* found = std::ranges::find_if(
        kActivations, [&](const Activation& a) { return absl::EqualsIgnoreCase(a.name, name); });
    if (found == std::end(kActivations)) return Unsupported("activation '", name, "' is unknown");
    Activation& made = layer->activations.emplace_back(*found);
    if (made.parameters > 0 && alphas && next_alpha < alphas->size())
      made.alpha = (*alphas)[next_alpha++];
    if (made.parameters > 1 && betas && next_beta < betas->size())
      made.beta = (*betas)[next_beta++];
  }
  return layer;
}

template <typename T>
void Activate(const Activation& activation, float clip, T* x, int64_t count) {
  for (int64_t i = 0; clip > 0 && i < count; ++i) x[i] = std::clamp<T>(x[i], -clip, clip);
  if (activation.apply != nullptr) {
    for (int64_t i = 0; i < count; ++i) {
      x[i] = static_cast<T>(activation.apply(x[i], activation.alpha, activation.beta));
    }
  } else if (activation.name == "Tanh") {
    VectorizedFor<T>([=] {
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) x[i] = Tanh(x[i]);
    });
  } else {
    VectorizedFor<T>([=] {
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) x[i] = Sigmoid(x[i]);
    });
  }
}

// One direction of one layer. The rows of `gates_`, `h_` and `c_` are the samples of the batch.
template <typename T>
class Sweep {
 public:
  Sweep(Call& call, int direction)
      : layer_(*call.prepared<Layer>()),
        direction_(direction),
        steps_(call.input(0).dims()[layer_.batch_first ? 1 : 0]),
        batch_(call.input(0).dims()[layer_.batch_first ? 0 : 1]),
        hidden_(call.input(2).dims()[2]),
        width_(hidden_ * layer_.gates),
        activations_(
            &layer_.activations[direction * layer_.activations.size() / layer_.directions]),
        recurrence_(call.Read<T>(2) + direction * width_ * hidden_),
        lengths_(call.Read<int64_t>(4)),
        bias_(Part(call.Read<T>(3), 2 * width_)),
        peepholes_(Part(call.Read<T>(7), 3 * hidden_)),
        h_(batch_ * hidden_),
        c_(batch_ * hidden_),
        gates_(batch_ * width_),
        spare_(2 * batch_ * hidden_) {
    const int64_t features = call.input(0).dims()[2];
    projected_ = call.Scratch<T>({steps_, batch_, width_});
    Gemm({.m = steps_ * batch_, .n = width_, .k = features, .transpose_b = true}, call.Read<T>(0),
         call.Read<T>(1) + direction * width_ * features, projected_);
    for (int slot = 5; slot <= 6; ++slot) {
      const T* initial = call.Read<T>(slot);
      for (int64_t b = 0; initial != nullptr && b < batch_; ++b) {
        std::copy_n(initial + StateOffset(b), hidden_, &(slot == 5 ? h_ : c_)[b * hidden_]);
      }
    }
  }

  // The outputs, any of which may be null, hold zeros so far.
  void Run(T* y, T* last_h, T* last_c) {
    for (int64_t step = 0; step < steps_; ++step) {
      StartGates(step);
      if (layer_.cell == Cell::kGru) FinishGruCandidates();
      for (int64_t b = 0; b < batch_; ++b) {
        if (step >= Length(b)) continue;
        T* h = &h_[b * hidden_];
        Update(&gates_[b * width_], h, &c_[b * hidden_]);
        if (y == nullptr) continue;
        const int64_t t = Time(step, b);
        const int64_t row = layer_.batch_first ? (b * steps_ + t) * layer_.directions + direction_
                                               : (t * layer_.directions + direction_) * batch_ + b;
        std::copy_n(h, hidden_, y + row * hidden_);
      }
    }
    for (int64_t b = 0; b < batch_; ++b) {
      if (Length(b) == 0) continue;
      if (last_h != nullptr) std::copy_n(&h_[b * hidden_], hidden_, last_h + StateOffset(b));
      if (last_c != nullptr) std::copy_n(&c_[b * hidden_], hidden_, last_c + StateOffset(b));
    }
  }

 private:
  // This direction's part of an optional input, or zeros.
  std::vector<T> Part(const T* data, int64_t size) const {
    if (data == nullptr) return std::vector<T>(size);
    return std::vector<T>(data + direction_ * size, data + (direction_ + 1) * size);
  }
  int64_t Length(int64_t b) const { return lengths_ != nullptr ? lengths_[b] : steps_; }
  int64_t Time(int64_t step, int64_t b) const {
    return layer_.reverse || direction_ == 1 ? Length(b) - 1 - step : step;
  }
  int64_t StateOffset(int64_t b) const {
    return hidden_ *
           (layer_.batch_first ? b * layer_.directions + direction_ : direction_ * batch_ + b);
  }

  // Sums the shares of the input, the state and the biases, but for the state's in a GRU's
  // candidate.
  void StartGates(int64_t step) {
    const int64_t direct = layer_.cell == Cell::kGru ? 2 * hidden_ : width_;
    for (int64_t b = 0; b < batch_; ++b) {
      const int64_t t = step < Length(b) ? Time(step, b) : 0;
      const T* from = projected_ + (layer_.batch_first ? b * steps_ + t : t * batch_ + b) * width_;
      T* row = &gates_[b * width_];
      for (int64_t i = 0; i < width_; ++i) row[i] = from[i] + bias_[i];
      for (int64_t i = 0; i < direct; ++i) row[i] += bias_[width_ + i];
    }
    Gemm({.m = batch_,
          .n = direct,
          .k = hidden_,
          .transpose_b = true,
          .accumulate = true,
          .c_pitch = width_},
         h_.data(), recurrence_, gates_.data());
  }

  void FinishGruCandidates() {
    T* state = spare_.data();
    T* product = state + batch_ * hidden_;
    const bool late = layer_.linear_before_reset;
    for (int64_t b = 0; b < batch_; ++b) {
      T* row = &gates_[b * width_];
      Activate(activations_[0], layer_.clip, row, 2 * hidden_);
      for (int64_t i = 0; i < hidden_; ++i) {
        state[b * hidden_ + i] = h_[b * hidden_ + i] * (late ? 1 : row[hidden_ + i]);
      }
    }
    Gemm({.m = batch_, .n = hidden_, .k = hidden_, .transpose_b = true}, state,
         recurrence_ + 2 * hidden_ * hidden_, product);
    for (int64_t b = 0; b < batch_; ++b) {
      T* row = &gates_[b * width_];
      for (int64_t i = 0; i < hidden_; ++i) {
        const T share = product[b * hidden_ + i] + bias_[width_ + 2 * hidden_ + i];
        row[2 * hidden_ + i] += share * (late ? row[hidden_ + i] : 1);
      }
    }
  }

  void Update(T* gates, T* h, T* c) {
    const int64_t n = hidden_;
    if (layer_.cell == Cell::kRnn) {
      Activate(activations_[0], layer_.clip, gates, n);
      std::copy_n(gates, n, h);
      return;
    }
    T* candidate = gates + width_ - n;
    Activate(activations_[1], layer_.clip, candidate, n);
    if (layer_.cell == Cell::kGru) {
      for (int64_t i = 0; i < n; ++i) h[i] = (1 - gates[i]) * candidate[i] + gates[i] * h[i];
      return;
    }
    T* input = gates;
    T* output = gates + n;
    T* forget = gates + 2 * n;
    for (int64_t i = 0; i < n; ++i) {
      input[i] += peepholes_[i] * c[i];
      forget[i] += peepholes_[2 * n + i] * c[i];
    }
    Activate(activations_[0], layer_.clip, input, n);
    Activate(activations_[0], layer_.clip, forget, n);
    for (int64_t i = 0; i < n; ++i) {
      h[i] = c[i] =
          (layer_.input_forget ? 1 - input[i] : forget[i]) * c[i] + input[i] * candidate[i];
      output[i] += peepholes_[n + i] * c[i];
    }
    Activate(activations_[0], layer_.clip, output, n);
    Activate(activations_[2], 0, h, n);
    for (int64_t i = 0; i < n; ++i) h[i] *= output[i];
  }

  const Layer& layer_;
  const int direction_;
  const int64_t steps_;
  const int64_t batch_;
  const int64_t hidden_;
  const int64_t width_;  // Of all gates.
  const Activation* activations_;
  const T* recurrence_;
  const int64_t* lengths_;
  T* projected_ = nullptr;
  const std::vector<T> bias_;
  const std::vector<T> peepholes_;
  std::vector<T> h_;
  std::vector<T> c_;
  std::vector<T> gates_;
  std::vector<T> spare_;
};

absl::Status RunLayer(Call& call) {
  const Layer& layer = *call.prepared<Layer>();
  const int64_t steps = call.input(0).dims()[layer.batch_first ? 1 : 0];
  const int64_t* lengths = call.Read<int64_t>(4);
  for (int64_t b = 0; lengths != nullptr && b < call.input(4).size(); ++b) {
    if (lengths[b] < 0 || lengths[b] > steps) {
      return Invalid("sequence length ", lengths[b], " is not from 0 to ", steps);
    }
  }
  WithFloat(call.input(0).dtype(), [&]<typename T>(T) {
    T* outputs[3];
    for (int slot = 0; slot < 3; ++slot) {
      outputs[slot] = call.Write<T>(slot);
      if (outputs[slot] != nullptr) std::fill_n(outputs[slot], call.output(slot).size(), 0);
    }
    for (int direction = 0; direction < layer.directions; ++direction) {
      Sweep<T>(call, direction).Run(outputs[0], outputs[1], outputs[2]);
    }
  });
  return absl::OkStatus();
}

constexpr Operator kRecurrentOperators[] = {
    {"GRU", RunLayer, kFloats, 3, PrepareLayer},
    {"LSTM", RunLayer, kFloats, 3, PrepareLayer},
    {"RNN", RunLayer, kFloats, 3, PrepareLayer},
};

}  // namespace

Operators RecurrentOperators() { return kRecurrentOperators; }

}  // namespace onnxopt::cpu

// The support vector machines of ai.onnx.ml, in the layouts of libsvm and liblinear.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "runtime/cpu/parallel.h"
#include "runtime/cpu/registry.h"
#include "runtime/cpu/tables.h"

namespace onnxopt::cpu {
namespace {

enum class Similarity : uint8_t { kLinear, kPolynomial, kRadial, kSigmoid };

// A machine without support vectors is linear, and its coefficients serve as its vectors.
struct Machine final : KernelState {
  std::vector<double> vectors;
  std::vector<double> coefficients;
  std::vector<double> rho;
  std::vector<double> slopes;  // With `offsets`, Platt's scaling for each pair of classes.
  std::vector<double> offsets;
  std::vector<int64_t> starts;  // Of each class's vectors, and then their number.
  Tensor labels;
  int64_t count = 0;  // Of vectors.
  bool linear = false;
  Similarity similarity = Similarity::kLinear;
  double gamma = 0;
  double coef0 = 0;
  double degree = 0;
  PostTransform transform = PostTransform::kNone;

  int64_t features() const { return std::ssize(vectors) / count; }
  bool is_binary() const { return labels.size() == 2; }

  // The kernel function of `x` and each vector.
  std::vector<double> Compare(const double* x) const {
    std::vector<double> results(count);
    const double* element = vectors.data();
    const int64_t size = features();
    for (double& sum : results) {
      for (int64_t i = 0; i < size; ++i, ++element) {
        sum += similarity == Similarity::kRadial ? (x[i] - *element) * (x[i] - *element)
                                                 : x[i] * *element;
      }
      if (similarity == Similarity::kPolynomial) sum = std::pow(gamma * sum + coef0, degree);
      if (similarity == Similarity::kRadial) sum = std::exp(-gamma * sum);
      if (similarity == Similarity::kSigmoid) sum = std::tanh(gamma * sum + coef0);
    }
    return results;
  }
};

absl::Status ReadClasses(const Node& node, Machine& machine) {
  machine.labels = ReadTable(node, {"classlabels_strings", "classlabels_ints"});
  machine.slopes = ReadNumbers(node, {"prob_a"});
  machine.offsets = ReadNumbers(node, {"prob_b"});
  machine.starts = {0};
  for (const int64_t size : node.GetInts("vectors_per_class")) {
    if (size < 0 || size > std::ssize(machine.vectors)) {
      return Invalid("vectors_per_class does not fit support_vectors");
    }
    machine.starts.push_back(machine.count += size);
  }
  const int64_t classes = machine.labels.size();
  if (classes == 0) return Invalid("it has no class labels");
  const int64_t pairs = classes * (classes - 1) / 2;
  if (machine.count > 0 && (classes < 2 || std::ssize(machine.starts) != classes + 1 ||
                            std::ssize(machine.rho) < pairs ||
                            std::ssize(machine.coefficients) / machine.count < classes - 1 ||
                            machine.slopes.size() != machine.offsets.size() ||
                            (!machine.slopes.empty() && std::ssize(machine.slopes) < pairs))) {
    return Invalid("its vectors_per_class, coefficients, rho, prob_a or prob_b do not fit ",
                   classes, " classes");
  }
  return absl::OkStatus();
}

Prepared PrepareMachine(const Node& node, const Shapes& /*shapes*/) {
  constexpr std::string_view kNames[] = {"LINEAR", "POLY", "RBF", "SIGMOID"};
  RETURN_IF_ERROR(CheckChoice(node, "kernel_type", {"LINEAR", "POLY", "RBF", "SIGMOID"}));
  auto machine = std::make_unique<Machine>();
  machine->vectors = ReadNumbers(node, {"support_vectors"});
  machine->coefficients = ReadNumbers(node, {"coefficients"});
  machine->rho = ReadNumbers(node, {"rho"});
  ASSIGN_OR_RETURN(machine->transform, ReadPostTransform(node));
  if (machine->rho.empty()) return Invalid("rho is missing");
  if (node.op == "SVMClassifier") {
    RETURN_IF_ERROR(ReadClasses(node, *machine));
  } else {
    machine->count = node.GetInt("n_supports", 0);
    if (machine->count > std::ssize(machine->coefficients)) {
      return Invalid("it has fewer coefficients than n_supports");
    }
  }
  if (machine->count <= 0) {
    machine->linear = true;
    machine->vectors = machine->coefficients;
    machine->count = std::max<int64_t>(machine->labels.size(), 1);
    return machine;
  }
  machine->similarity = static_cast<Similarity>(
      std::ranges::find(kNames, node.GetString("kernel_type", "LINEAR")) - kNames);
  std::vector<double> parameters = ReadNumbers(node, {"kernel_params"});
  parameters.resize(3);
  machine->gamma = parameters[0];
  machine->coef0 = parameters[1];
  machine->degree = parameters[2];
  return machine;
}

// Calls `score` with the number of each row of the input, and how it compares with the vectors.
absl::Status ForEachSample(Call& call,
                           absl::FunctionRef<void(int64_t, std::vector<double>)> score) {
  const Machine& machine = *call.prepared<Machine>();
  const Dims& dims = call.input(0).dims();
  if (dims.back() != machine.features()) {
    return Invalid("its vectors have ", machine.features(), " features, but the input has ",
                   dims.back());
  }
  const double* x = call.Read<double>(0);
  ParallelFor(dims.size() == 2 ? dims[0] : 1, std::ssize(machine.vectors),
              [&](int64_t begin, int64_t end) {
                for (int64_t row = begin; row < end; ++row) {
                  score(row, machine.Compare(x + row * dims.back()));
                }
              });
  return absl::OkStatus();
}

absl::Status RunSvmRegressor(Call& call) {
  const Machine& machine = *call.prepared<Machine>();
  const bool one_class = call.node().GetInt("one_class", 0) != 0;
  double* y = call.Write<double>();
  return ForEachSample(call, [&](int64_t row, const std::vector<double>& similarities) {
    double sum = machine.rho[0];
    for (int64_t i = 0; i < machine.count; ++i) {
      sum += similarities[i] * (machine.linear ? 1 : machine.coefficients[i]);
    }
    y[row] = one_class ? (sum > 0 ? 1 : -1) : sum;
    PostProcess(machine.transform, absl::MakeSpan(y + row, 1));
  });
}

// The probability of each class from the margin of each pair: the second method of Wu, Lin and Weng
// (2004), which minimises p'Qp one coordinate at a time. It stops where libsvm does.
std::vector<double> CouplePairs(const Machine& machine, absl::Span<const double> margins) {
  const int64_t n = machine.labels.size();
  std::vector<double> q(n * n);
  for (int64_t i = 0, pair = 0; i < n; ++i) {
    for (int64_t j = i + 1; j < n; ++j, ++pair) {
      const double odds = std::exp(margins[pair] * machine.slopes[pair] + machine.offsets[pair]);
      const double first = std::clamp(1 / (1 + odds), 1e-7, 1 - 1e-7);
      q[i * n + i] += (1 - first) * (1 - first);
      q[j * n + j] += first * first;
      q[i * n + j] = q[j * n + i] = -first * (1 - first);
    }
  }
  std::vector<double> p(n, 1 / static_cast<double>(n));
  std::vector<double> qp(n);
  const auto energy = [&] { return std::inner_product(p.begin(), p.end(), qp.begin(), 0.0); };
  for (int64_t i = 0; i < n; ++i) qp[i] = std::inner_product(p.begin(), p.end(), &q[i * n], 0.0);
  for (int round = 0; round < 100; ++round) {
    const auto settled = [&, level = energy()](double value) {
      return std::fabs(value - level) < 0.005 / static_cast<double>(n);
    };
    if (std::ranges::all_of(qp, settled)) break;
    for (int64_t i = 0; i < n; ++i) {
      const double step = (energy() - qp[i]) / q[i * n + i];
      p[i] += step;
      for (int64_t j = 0; j < n; ++j) {
        qp[j] = (qp[j] + step * q[i * n + j]) / (1 + step);
        p[j] /= 1 + step;
      }
    }
  }
  return p;
}

// Each pair of classes votes. Turns the similarities into scores, and returns the winner.
int64_t ScorePairs(const Machine& machine, std::vector<double>& scores) {
  const int64_t classes = machine.labels.size();
  const auto share = [&](int64_t owner, int64_t row) {
    double sum = 0;
    for (int64_t i = machine.starts[owner]; i < machine.starts[owner + 1]; ++i) {
      sum += machine.coefficients[row * machine.count + i] * scores[i];
    }
    return sum;
  };
  std::vector<double> margins;
  std::vector<int64_t> votes(classes);
  for (int64_t i = 0; i < classes; ++i) {
    for (int64_t j = i + 1; j < classes; ++j) {
      margins.push_back(share(i, j - 1) + share(j, i) + machine.rho[margins.size()]);
      ++votes[margins.back() > 0 ? i : j];
    }
  }
  if (machine.slopes.empty() && machine.is_binary()) {
    // As in ONNX Runtime and in ONNX's reference, which apply no transform but PROBIT here.
    scores = {(machine.transform == PostTransform::kNone ? 0 : 1) - margins[0], margins[0]};
    if (machine.transform == PostTransform::kProbit) {
      PostProcess(machine.transform, absl::MakeSpan(scores));
    }
  } else {
    scores = machine.slopes.empty() ? margins : CouplePairs(machine, margins);
    PostProcess(machine.transform, absl::MakeSpan(scores));
  }
  return std::ranges::max_element(votes) - votes.begin();
}

// Likewise for a linear machine, which scores each class.
int64_t ScoreClasses(const Machine& machine, bool no_negative_weight, std::vector<double>& scores) {
  for (double& score : scores) score += machine.rho[0];
  int64_t best = std::ranges::max_element(scores) - scores.begin();
  if (machine.is_binary() && machine.slopes.empty() &&
      (no_negative_weight ? scores[best] >= 0.5 : scores[best] > 0)) {
    best = 1;
  }
  PostProcess(machine.transform, absl::MakeSpan(scores));
  return best;
}

absl::Status RunSvmClassifier(Call& call) {
  const Machine& machine = *call.prepared<Machine>();
  const bool no_negative_weight =
      std::ranges::all_of(machine.coefficients, [](double weight) { return weight >= 0; });
  std::vector<int64_t> best(call.input(0).rank() == 2 ? call.input(0).dims()[0] : 1);
  double* y = call.Write<double>(1);
  RETURN_IF_ERROR(ForEachSample(call, [&](int64_t row, std::vector<double> scores) {
    best[row] = machine.linear ? ScoreClasses(machine, no_negative_weight, scores)
                               : ScorePairs(machine, scores);
    if (y != nullptr) std::ranges::copy(scores, y + row * std::ssize(scores));
  }));
  for (int64_t row = 0; call.has_output(0) && row < std::ssize(best); ++row) {
    RETURN_IF_ERROR(CopyElement(machine.labels, best[row], call.output(), row));
  }
  return absl::OkStatus();
}

constexpr Operator kMlSvmOperators[] = {
    {"ai.onnx.ml::SVMClassifier", RunSvmClassifier, kNumbers, 1, PrepareMachine},
    {"ai.onnx.ml::SVMRegressor", RunSvmRegressor, kNumbers, 1, PrepareMachine},
};

}  // namespace

Operators MlSvmOperators() { return kMlSvmOperators; }

}  // namespace onnxopt::cpu

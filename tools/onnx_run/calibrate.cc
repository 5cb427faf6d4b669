// Each figure is the difference between the run times of two chains of nodes, one longer than the
// other, so that what every run costs anyway drops out.
#include "tools/onnx_run/calibrate.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <nlohmann/json.hpp>

#include "absl/strings/str_format.h"
#include "ir/support/text.h"
#include "onnxopt/status.h"
#include "passes/targets/target_table.h"

namespace onnxopt {
namespace {

constexpr int64_t kTiny = 4;          // The side of a matrix whose work takes no time.
constexpr int64_t kLargest = 4096;    // Its 64 MiB exceed a GPU's caches.
constexpr double kShortestUs = 0.01;  // Noise can make a difference negative.
// A node that takes this long shows its device's rate. The host wins only nodes of about a copy's
// time, which are too small for its threads, so its peak rate would mislead.
constexpr double kLongOnGpuUs = 1500;
constexpr double kLongOnHostUs = 3;

struct Link {
  const char* op;
  Side side;
};

double Bytes(int64_t side) { return static_cast<double>(side * side) * sizeof(float); }

class Calibrator {
 public:
  explicit Calibrator(const SessionOptions& options) : options_(options) {
    options_.lowering = {};
    options_.lowering.targets.clear();
    options_.lowering.optimize = false;
    options_.lowering.pins = {{Pin::By::kName, "cpu*", "cpu"}, {Pin::By::kName, "gpu*", "gpu"}};
  }

  absl::StatusOr<std::string> Run() {
    Costs costs;
    ASSIGN_OR_RETURN(costs.gpu, MeasureDevice(Side::kGpu));
    ASSIGN_OR_RETURN(costs.host, MeasureDevice(Side::kHost));

    const std::vector<Link> there_and_back = {{"Neg", Side::kHost}, {"Neg", Side::kGpu}};
    const auto one_copy = [&](double both_us, int64_t side) {
      for (const DeviceCosts& device : {costs.gpu, costs.host}) {
        both_us -= device.launch_us + 2 * Bytes(side) / device.gb_per_s / 1e3;
      }
      return std::max(both_us / 2, kShortestUs);
    };
    ASSIGN_OR_RETURN(const double latency, Step(there_and_back, kTiny, 8));
    costs.copy_us = one_copy(latency, kTiny);
    // Of a size at which the copies, not the host's own node, take most of the time.
    constexpr int64_t kCopied = 1024;
    ASSIGN_OR_RETURN(const double large,
                     Step({{"Identity", Side::kHost}, {"Neg", Side::kGpu}}, kCopied, 2));
    costs.copy_gb_per_s = Bytes(kCopied) / std::max(large / 2 - costs.copy_us, 1.0) / 1e3;

    std::vector<Link> chain(32, {"Neg", Side::kGpu});
    ASSIGN_OR_RETURN(const double whole, Time(chain, kTiny));
    chain[chain.size() / 2].side = Side::kHost;
    ASSIGN_OR_RETURN(const double split, Time(chain, kTiny));
    costs.split_us = std::max(0.0, split - whole - latency + 2 * costs.gpu.launch_us);
    return Write(costs);
  }

 private:
  // The input and the output are on the sides of their nodes, so that neither needs a copy.
  absl::StatusOr<std::unique_ptr<Session>> Open(const std::vector<Link>& chain, int64_t side) {
    auto model = std::make_unique<Model>();
    model->SetOpset("", 18);
    Graph& graph = model->graph();
    Value* input = &graph.AddInput("x", Type::TensorOf(DType::kFloat32, {side, side}));
    Value* value = input;
    for (const auto [op, where] : chain) {
      const std::string name = absl::StrCat(where == Side::kGpu ? "gpu" : "cpu", graph.num_nodes());
      Node& node = graph.AddNode(op, {value}, {name});
      if (node.Is("MatMul")) node.AddInput(input);
      node.name = name;
      value = node.output();
    }
    value->type = input->type;
    graph.AddOutput(*value);
    SessionOptions options = options_;
    options.lowering.io = {{"x", chain.front().side}, {value->name, chain.back().side}};
    ASSIGN_OR_RETURN(std::unique_ptr<Session> session, Session::Create(std::move(model), options));
    if (session->model().plan.targets.empty()) {
      return Invalid("--calibrate needs a GPU; --device=gpu says why none was found");
    }
    device_ = session->device_name();
    target_ = session->model().plan.targets.front();
    return session;
  }

  // The median of a run, in microseconds.
  absl::StatusOr<double> Time(const std::vector<Link>& chain, int64_t side) {
    ASSIGN_OR_RETURN(const std::unique_ptr<Session> session, Open(chain, side));
    // Its rows sum to one, so products neither overflow nor become denormal.
    Tensor input = Tensor::Of(DType::kFloat32, {side, side},
                              std::vector<float>(side * side, 1.0F / static_cast<float>(side)));
    if (chain.front().side == Side::kGpu) {
      ASSIGN_OR_RETURN(input, session->CopyTo(input, Space::kGpu));
    }
    const Inputs inputs = {{"x", input}};
    constexpr int kWarmUpRuns = 3;
    std::vector<double> times;
    double total = 0;
    for (int run = -kWarmUpRuns; run < 5 || (run < 500 && total < 1e5); ++run) {
      const auto start = std::chrono::steady_clock::now();
      RETURN_IF_ERROR(session->Run(inputs).status());
      const std::chrono::duration<double, std::micro> time =
          std::chrono::steady_clock::now() - start;
      if (run >= 0) total += times.emplace_back(time.count());
    }
    std::ranges::sort(times);
    return times[times.size() / 2];
  }

  // What one more `period` adds to a chain.
  absl::StatusOr<double> Step(const std::vector<Link>& period, int64_t side, int repeats) {
    const auto repeated = [&](int count) {
      std::vector<Link> chain;
      while (count-- > 0) chain.insert(chain.end(), period.begin(), period.end());
      return chain;
    };
    ASSIGN_OR_RETURN(const double shorter, Time(repeated(repeats), side));
    ASSIGN_OR_RETURN(const double longer, Time(repeated(3 * repeats), side));
    return std::max((longer - shorter) / (2 * repeats), kShortestUs);
  }

  // The side of the first matrix on which `link` takes long enough, and its time there.
  absl::StatusOr<std::pair<int64_t, double>> Saturate(Link link, double launch_us, int repeats) {
    std::pair<int64_t, double> result = {0, 0};
    const bool on_gpu = link.side == Side::kGpu;
    for (int64_t side = on_gpu ? 256 : 32;; side *= 2) {
      ASSIGN_OR_RETURN(const double us, Step({link}, side, on_gpu ? repeats : 16));
      // More work in less time is noise, such as the page faults of a large result.
      const double work_us = std::max(us - launch_us, kShortestUs);
      if (work_us > result.second) result = {side, work_us};
      if (us >= (on_gpu ? kLongOnGpuUs : kLongOnHostUs) || side == kLargest) return result;
    }
  }

  absl::StatusOr<DeviceCosts> MeasureDevice(Side where) {
    DeviceCosts costs;
    ASSIGN_OR_RETURN(costs.launch_us, Step({{"Neg", where}}, kTiny, 64));
    ASSIGN_OR_RETURN(const auto stream, Saturate({"Neg", where}, costs.launch_us, 8));
    costs.gb_per_s = 2 * Bytes(stream.first) / stream.second / 1e3;
    ASSIGN_OR_RETURN(const auto product, Saturate({"MatMul", where}, costs.launch_us, 1));
    const auto side = static_cast<double>(product.first);
    costs.gflops = 2 * side * side * side / product.second / 1e3;
    return costs;
  }

  std::string Write(const Costs& costs) const {
    using Json = nlohmann::ordered_json;
    const auto figure = [](double value) {
      return std::max(std::round(value * 100) / 100, kShortestUs);
    };
    const auto figures = [&](const DeviceCosts& device) {
      return Json{{"launch_us", figure(device.launch_us)},
                  {"gflops", figure(device.gflops)},
                  {"gb_per_s", figure(device.gb_per_s)}};
    };
    const Json target = {
        {"format", 1},
        {"extends", target_},
        {"description", absl::StrCat(target_, " with the costs of ", Printable(device_))},
        {"cost",
         {{"gpu", figures(costs.gpu)},
          {"host", figures(costs.host)},
          {"copy_us", figure(costs.copy_us)},
          {"copy_gb_per_s", figure(costs.copy_gb_per_s)},
          {"split_us", figure(costs.split_us)}}}};
    return target.dump(2) + "\n";
  }

  SessionOptions options_;
  std::string device_;
  std::string target_;
};

}  // namespace

absl::StatusOr<std::string> Calibrate(const SessionOptions& options) {
  return Calibrator(options).Run();
}

}  // namespace onnxopt

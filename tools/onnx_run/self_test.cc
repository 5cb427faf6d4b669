#include "tools/onnx_run/self_test.h"

#include <sys/utsname.h>

#include <chrono>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "onnxopt/op.h"
#include "onnxopt/status.h"
#include "runtime/session/compare.h"
#include "runtime/session/open_device.h"
#include "tools/driver/flags.h"
#include "tools/onnx_run/kernel_samples.h"

namespace onnxopt {
namespace {

// The first run binds, the second captures a graph, and the third replays it.
constexpr int kRunsOfASample = 3;

void Say(std::ostream& report, std::string_view subject, std::string_view text) {
  report << absl::StrFormat("%-13s %s", subject, text) << std::endl;
}

// Fills the cache of kernels in one batch. A sample that fails here does so again when it is run.
absl::Status Precompile(const std::vector<KernelSample>& samples, SessionOptions options,
                        bool tf32) {
  options.tf32 = tf32;
  std::vector<std::string> notes;
  ASSIGN_OR_RETURN(const std::shared_ptr<Device> device, OpenDevice(options, notes));
  for (const KernelSample& sample : samples) {
    for (const bool optimize : {false, true}) {
      const SessionOptions own = sample.Options(options, optimize);
      if (own.tf32 != tf32) continue;
      ASSIGN_OR_RETURN(std::unique_ptr<Model> model, sample.Parse());
      RequireKernels(std::move(model), own, *device).IgnoreError();
    }
  }
  return device->FinishLoading();
}

absl::Status CheckSample(const KernelSample& sample, const SessionOptions& options) {
  SessionOptions plain = {.device = "cpu", .threads = 1};
  plain.lowering.optimize = false;
  ASSIGN_OR_RETURN(std::unique_ptr<Model> model, sample.Parse());
  ASSIGN_OR_RETURN(const auto cpu, Session::Create(model->Clone(), plain));
  ASSIGN_OR_RETURN(const auto gpu, Session::Create(std::move(model), options));
  const absl::Span<Value* const> outputs = gpu->model().graph().outputs();
  for (const Value* output : outputs) {
    if (!IsDownload(*output->producer()))
      return Internal("'", output->name, "' is made on the CPU");
  }
  // Fused kernels do not round between their nodes, as the CPU does.
  const double error = sample.type == "bfloat16"                  ? 5e-2
                       : sample.type == "float16" || options.tf32 ? 1e-2
                                                                  : 1e-4;
  std::mt19937 random(sample.line);
  for (int run = 1; run <= kRunsOfASample; ++run) {
    Inputs inputs;
    for (const Value* input : cpu->model().graph().inputs()) {
      ASSIGN_OR_RETURN(inputs[input->name], UniformTensor(*input, random));
    }
    ASSIGN_OR_RETURN(const std::vector<Datum> expected, cpu->Run(inputs));
    ASSIGN_OR_RETURN(const std::vector<Datum> actual, gpu->Run(inputs));
    for (size_t i = 0; i < expected.size(); ++i) {
      if (const auto difference = Difference(actual[i], expected[i], {error, error})) {
        return Internal("run ", run, ", '", outputs[i]->name, "': ", *difference);
      }
    }
  }
  return absl::OkStatus();
}

// For the samples of one line.
std::string TitleOf(absl::Span<const KernelSample> samples) {
  constexpr size_t kMostNames = 5;
  std::vector<std::string> names;
  const auto add = [&](const std::string& name) {
    if (!name.empty() && std::ranges::find(names, name) == names.end()) names.push_back(name);
  };
  for (const KernelSample& sample : samples) add(sample.op);
  if (const auto model = samples[0].Parse(); model.ok() && names.empty()) {
    for (const Node& node : (*model)->graph().nodes()) add(node.op);
  }
  if (names.size() > kMostNames) {
    names.resize(kMostNames);
    names.emplace_back("...");
  }
  return absl::StrJoin(names, " ");
}

// Returns the number that fail.
int CheckSamples(absl::Span<const KernelSample> samples, const SessionOptions& options,
                 std::ostream& report) {
  report << absl::StrFormat("line %-8d %-70s ", samples[0].line, TitleOf(samples)) << std::flush;
  int failed = 0;
  for (const KernelSample& sample : samples) {
    absl::Status status;
    for (const bool optimize : {false, true}) {
      if (status.ok())
        status = Within(optimize ? "fused" : "-O0",
                        CheckSample(sample, sample.Options(options, optimize)));
    }
    if (status.ok()) continue;
    if (failed++ == 0) report << "FAILED\n";
    Say(report, "",
        absl::StrCat(sample.op, sample.op.empty() ? "" : " ", sample.type, ", ", status.message()));
  }
  if (failed == 0) report << "ok" << std::endl;
  return failed;
}

}  // namespace

absl::Status SelfTest(SessionOptions options, std::ostream& report) {
  if (options.device == "cpu")
    return Invalid("--self-test compares a GPU with the CPU; drop --device=cpu");
  if (options.device == "auto") options.device = "gpu";
  utsname system = {};
  uname(&system);
  Say(report, "onnx-opt", ProjectVersion());
  Say(report, "system", absl::StrCat(system.sysname, " ", system.release, " ", system.machine));
  std::vector<std::string> notes;
  const absl::StatusOr<std::shared_ptr<Device>> device = OpenDevice(options, notes);
  Say(report, "device", device.ok() ? (*device)->info().name : device.status().message());
  if (!device.ok()) return {device.status().code(), "the self-test needs a GPU"};
  for (const auto& [subject, text] : (*device)->info().details) Say(report, subject, text);

  const std::vector<KernelSample> samples = KernelSamples();
  const auto start = std::chrono::steady_clock::now();
  for (const bool tf32 : {false, true}) {
    if (options.cache_directory == "") break;
    // Each sample is still tried by itself, which tells the kernels at fault from the rest.
    if (const absl::Status status = Precompile(samples, options, tf32); !status.ok()) {
      Say(report, "compiling", status.message());
    }
  }
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
  Say(report, "compiled in", absl::StrFormat("%.1f s", seconds.count()));

  int failed = 0;
  for (size_t first = 0, end = 0; first < samples.size(); first = end) {
    while (end < samples.size() && samples[end].line == samples[first].line) ++end;
    failed += CheckSamples(absl::MakeSpan(samples).subspan(first, end - first), options, report);
  }
  Say(report, "result",
      absl::StrCat(samples.size() - failed, " of ", samples.size(), " samples agree with the CPU"));
  return failed == 0
             ? absl::OkStatus()
             : absl::DataLossError("the self-test failed; attach its report to a bug report");
}

}  // namespace onnxopt

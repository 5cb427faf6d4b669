#include "tools/onnx_run/measure.h"

#include <algorithm>
#include <chrono>
#include <deque>
#include <nlohmann/json.hpp>
#include <set>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "ir/support/files.h"
#include "ir/support/text.h"
#include "onnxopt/op.h"
#include "onnxopt/status.h"
#include "tools/onnx_run/data.h"

namespace onnxopt {
namespace {

// The second run captures, and the clocks of a GPU take a few more to rise.
constexpr int kWarmUpRuns = 10;

std::string JsonString(std::string_view text) { return nlohmann::json(Printable(text)).dump(); }

}  // namespace

absl::StatusOr<std::string> Benchmark(Session& session, const Inputs& inputs, int repeats) {
  ASSIGN_OR_RETURN(const Inputs placed, PlaceInputs(session, inputs, Space::kPinned));
  ASSIGN_OR_RETURN(const std::vector<Datum> first, session.Run(placed));
  Session::Outputs outputs;
  for (size_t index = 0; session.model().plan.stage == Stage::kPlanned && index < first.size();
       ++index) {
    if (!first[index].is_tensor()) continue;
    const Tensor& like = first[index].tensor;
    ASSIGN_OR_RETURN(
        outputs[session.model().graph().outputs()[index]->name],
        session.Allocate(
            like.dtype(), like.dims(), like.space() == Space::kGpu ? Space::kGpu : Space::kPinned,
            session.model().graph().return_node().plan.GpuOf(static_cast<int>(index))));
  }
  std::vector<double> times;
  const int64_t replays_before = session.stats().replays;
  for (int run = -std::min(kWarmUpRuns, repeats + 1); run < repeats; ++run) {
    const auto start = std::chrono::steady_clock::now();
    ASSIGN_OR_RETURN(const auto pending, session.RunAsync(placed, outputs));
    RETURN_IF_ERROR(pending->Wait().status());
    const std::chrono::duration<double, std::micro> time = std::chrono::steady_clock::now() - start;
    if (run >= 0) times.push_back(time.count());
  }
  std::ranges::sort(times);
  const std::optional<double> estimate = session.model().plan.estimated_us;
  return absl::StrFormat(
      "median %.1f us, least %.1f us, 90th percentile %.1f us; %d runs on %s%s%s",
      times[times.size() / 2], times[0], times[times.size() * 9 / 10], repeats,
      session.device_name(), session.stats().replays > replays_before ? ", by graph replay" : "",
      estimate ? absl::StrFormat("\nplacement estimated %.1f us", *estimate) : "");
}

absl::Status WriteTrace(Session& session, const Inputs& inputs, const std::string& path) {
  std::vector<TraceEvent> events;
  RETURN_IF_ERROR(RunOnHostData(session, inputs, {.trace = &events}).status());
  std::vector<std::string> lines;
  std::set<int> streams;
  for (const TraceEvent& event : events) {
    streams.insert(event.stream);
    lines.push_back(absl::StrFormat(
        R"({"name":%s,"ph":"X","pid":1,"tid":%d,"ts":%.3f,"dur":%.3f,"args":{"node":%s%s}})",
        JsonString(event.node->op), event.stream + 2, event.start_us, event.duration_us,
        JsonString(event.node->name),
        event.kernel.empty() ? "" : R"(,"kernel":)" + JsonString(event.kernel)));
  }
  for (const int stream : streams) {
    lines.push_back(absl::StrFormat(
        R"({"name":"thread_name","ph":"M","pid":1,"tid":%d,"args":{"name":"%s"}})", stream + 2,
        stream == kHostStream ? "host" : absl::StrCat("stream ", stream)));
  }
  return WriteFileAtomically(
      path, absl::StrCat("{\"traceEvents\":[\n", absl::StrJoin(lines, ",\n"), "\n]}\n"));
}

absl::StatusOr<std::string> CompareDevices(Session& session, const Inputs& inputs,
                                           const Request& request) {
  // The user's rules and passes are among what is checked, and have run on `session` already.
  SessionOptions unchanged = request.session;
  unchanged.rules = {};
  unchanged.insert_before.clear();
  SessionOptions options = unchanged;
  options.device = request.compare;
  options.lowering.optimize = false;
  ASSIGN_OR_RETURN(const auto reference, Session::Load(request.model, options));
  // A value in a loop has one entry an iteration.
  absl::flat_hash_map<std::string, std::deque<Datum>> expected;
  const auto keep = [&](const Value& value, const Datum& datum) {
    expected[value.name].push_back(datum);
  };
  ASSIGN_OR_RETURN(const auto wanted, RunOnHostData(*reference, inputs, {.observe = keep}));

  absl::Status first;
  int64_t compared = 0;
  const auto compare = [&](const Datum& actual, const Datum& other, const Value& value) {
    ++compared;
    const auto difference = Difference(actual, other, request.tolerance);
    if (!difference) return;
    const Node* node = value.producer();
    if (node != nullptr && IsCopy(*node) && node->input(0)->producer() != nullptr) {
      node = node->input(0)->producer();
    }
    first.Update(absl::DataLossError(
        absl::StrCat(session.device_name(), " and ", reference->device_name(),
                     " first disagree at ", node != nullptr ? node->Describe() : "an output",
                     ", in '", Printable(value.name), "': ", *difference)));
  };
  const auto check = [&](const Value& value, const Datum& datum) {
    const auto found = expected.find(value.name);
    if (!first.ok() || found == expected.end() || found->second.empty()) return;
    compare(datum, found->second.front(), value);
    found->second.pop_front();
  };
  // A fresh session, since this one no longer runs the nodes that follow from sizes alone.
  ASSIGN_OR_RETURN(const auto fresh, Session::Create(session.model().Clone(), unchanged));
  ASSIGN_OR_RETURN(const auto outputs, RunOnHostData(*fresh, inputs, {.observe = check}));
  for (size_t index = 0; index < outputs.size(); ++index) {
    compare(outputs[index], wanted[index], *fresh->model().graph().outputs()[index]);
  }
  RETURN_IF_ERROR(first);
  return absl::StrCat(session.device_name(), " and ", reference->device_name(), " agree on ",
                      compared, " values");
}

}  // namespace onnxopt

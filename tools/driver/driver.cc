#include "onnxopt/driver.h"

#include <ostream>

#include "absl/strings/str_format.h"
#include "onnxopt/status.h"
#include "onnxopt/target.h"
#include "passes/manager/pipeline_text.h"
#include "tools/driver/job.h"
#include "tools/driver/lowering_flags.h"

namespace onnxopt {
namespace {

constexpr char kDescription[] =
    "Places an ONNX model's nodes on the GPU or the CPU, inserts the copies and waits, plans its "
    "memory, and proves the plan free of races.";

constexpr char kExamples[] = R"(Examples:
  onnx-opt model.onnx --dim batch=1                 placement, copies and memory
  onnx-opt model.onnx --target=cuda --explain       why ONNX Runtime adds Memcpy nodes
  onnx-opt model.onnx --target=hip-nvidia -o lowered.onnx --report=plan.html
  onnx-opt lowered.onnx --passes=verify-plan        check a plan from anywhere)";

void ListPasses(const PassRegistry& registry, std::ostream& out) {
  for (const std::string& name : registry.names()) {
    const std::unique_ptr<Pass> pass = *registry.Create(name);
    out << absl::StrFormat("%-20s %s\n", name, pass->info().summary);
    for (const PassOption& option : pass->options()) {
      out << absl::StrFormat("%22s {%s} %s\n", "", FormatOption(option), option.help);
    }
  }
}

absl::Status ListTargets(std::vector<std::shared_ptr<const Target>> added, std::ostream& out) {
  std::vector<std::shared_ptr<const Target>> targets;
  for (const std::string& name : Target::BuiltinNames()) {
    ASSIGN_OR_RETURN(targets.emplace_back(), Target::Load(name));
  }
  targets.insert(targets.end(), added.begin(), added.end());
  for (const auto& target : targets) {
    out << absl::StrFormat("%-12s %-8s %s\n", target->name(), target->vendor(),
                           target->description());
  }
  return absl::OkStatus();
}

}  // namespace

int Driver::Main(int argc, const char* const* argv, std::ostream& out, std::ostream& err) const {
  Flags flags("onnx-opt", kDescription, kExamples);
  Command command;
  command.options.targets.clear();
  command.AddFlags(flags);
  if (const std::optional<int> stop = flags.Parse(argc, argv, out, err)) return *stop;

  Driver extended = *this;
  absl::Status status = LoadExtensions(command.extensions, extended);
  if (!status.ok()) return flags.Fail(err, status);
  if (command.list_passes) {
    ListPasses(extended.AllPasses(), out);
  } else if (command.list_targets) {
    status = ListTargets(extended.targets, out);
  } else if (command.input.empty()) {
    return flags.WrongUsage(err, "name a model");
  } else {
    try {
      const auto load = [&](auto* notes) { return LoadModel(command.input, notes); };
      Job job(extended, command, load, out, err);
      status = job.Run();
      job.PrintExplanations();
      if (const PassContext* context = job.context.get()) {
        for (const std::string& warning : context->warnings()) flags.Tell(err, "warning", warning);
        for (const std::string& note : context->notes()) {
          if (!command.quiet) flags.Tell(err, "note", note);
        }
      }
      job.PrintFigures();
    } catch (const std::bad_alloc&) {
      status = absl::ResourceExhaustedError(command.input + ": out of memory");
    }
  }
  if (status.ok() && !out.flush()) status = absl::DataLossError("cannot write the standard output");
  return status.ok() ? 0 : flags.Fail(err, status);
}

}  // namespace onnxopt

#include "onnxopt/driver.h"

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <ostream>

#include "absl/strings/str_format.h"
#include "ir/support/text.h"
#include "onnxopt/status.h"
#include "onnxopt/target.h"
#include "passes/manager/lower.h"
#include "passes/manager/pipeline_text.h"
#include "passes/targets/target_table.h"
#include "tools/driver/command.h"
#include "tools/driver/lowering_flags.h"
#include "tools/driver/results.h"
#include "tools/driver/watcher.h"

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

// Anyone can look into the temporary folder, and a model's own folder may be all that kept it
// private.
absl::StatusOr<std::string> PrivateReproducerPath() {
  std::error_code error;
  std::string folder = std::filesystem::temp_directory_path(error) / "onnx-opt-reproducer-XXXXXX";
  if (error || mkdtemp(folder.data()) == nullptr) {
    return absl::ErrnoToStatus(error ? error.value() : errno, "cannot make a temporary folder");
  }
  return folder + "/model.onnx";
}

// One command line's work.
class Job {
 public:
  Job(const Driver& driver, Command& command, const Flags& flags, std::ostream& out,
      std::ostream& err)
      : driver_(driver),
        command_(command),
        flags_(flags),
        out_(out),
        err_(err),
        watcher_(command, driver.show_progress, out, err) {}

  absl::Status Run() {
    for (const std::string& name : command_.print_after) {
      if (name != "all") RETURN_IF_ERROR(driver_.AllPasses().Create(name).status());
    }
    RETURN_IF_ERROR(command_.Paths().Check());
    watcher_.Begin("load");
    std::vector<std::string> notes;
    const absl::StatusOr<std::unique_ptr<Model>> model = LoadModel(command_.input, &notes);
    watcher_.End();
    RETURN_IF_ERROR(model.status());
    if (command_.options.targets.empty()) command_.options.targets = DefaultTargets(**model);
    // One spelling, so that a model that is lowered already is recognised under the other.
    for (std::string& name : command_.options.targets) {
      if (!std::ranges::count(driver_.targets, name, &Target::name)) name = OwnTargetName(name);
    }
    context_.emplace(command_.options, driver_);
    context_->set_evaluator(driver_.evaluator);
    for (const std::string& glob : command_.explained_rules) context_->ExplainRules(glob);
    for (std::string& note : notes) context_->Note(std::move(note));

    absl::Status status = Transform(**model);
    if (status.ok()) status = WriteResults(command_, **model, *context_, watcher_, out_);
    PrintMessages();
    return status;
  }

 private:
  // Passes that go on with a model's plan keep to its targets.
  std::vector<std::string> DefaultTargets(const Model& model) const {
    if (!command_.passes || model.plan.stage == Stage::kPlain ||
        command_.passes->find("strip-lowering") != std::string::npos) {
      return Options().targets;
    }
    std::vector<std::string> known = Target::BuiltinNames();
    for (const auto& target : driver_.targets) known.push_back(target->name());
    std::vector<std::string> targets = model.plan.targets;
    std::erase_if(targets,
                  [&](const std::string& name) { return !std::ranges::count(known, name); });
    if (targets.empty()) targets = {"cpu"};
    return targets;
  }

  absl::StatusOr<Pipeline> ChoosePipeline(const Model& model) {
    return command_.passes ? Pipeline::Parse(*command_.passes, driver_.AllPasses())
                           : LoweringPipeline(model, *context_);
  }

  absl::Status Transform(Model& model) {
    ASSIGN_OR_RETURN(const Pipeline pipeline, ChoosePipeline(model));
    const uint64_t revision = model.revision();
    const absl::Status status = pipeline.Run(model, *context_, watcher_.hooks());
    if (status.ok()) {
      if (!command_.passes) {
        model.plan.options = command_.options.ToString();
      } else if (model.revision() != revision) {
        model.plan.options.clear();  // The default pipeline would not give this model.
      }
      return status;
    }
    const std::optional<int> failed = watcher_.failed_pass();
    if (failed) watcher_.End();
    const bool reproduce = failed && (!command_.reproducer.empty() || absl::IsInternal(status));
    return Within(
        command_.input,
        {status.code(),
         absl::StrCat(status.message(), reproduce ? WriteReproducer(pipeline, *failed) : "")});
  }

  // Runs the passes before the failed one again, which spares every good run a copy of the model.
  std::string WriteReproducer(const Pipeline& pipeline, int failed) {
    const absl::StatusOr<std::string> path =
        command_.reproducer.empty() ? PrivateReproducerPath() : command_.reproducer;
    if (!path.ok()) return absl::StrCat("\nno reproducer was written: ", path.status().message());
    std::vector<std::string> warnings;
    absl::StatusOr<std::unique_ptr<Model>> model = LoadModel(command_.input);
    absl::Status saved = model.status();
    int position = 0;
    const auto save_and_stop = [&](const Pass& /*pass*/, const Model& given) {
      if (position++ < failed) return absl::OkStatus();
      saved = SaveModel(given, *path, {}, &warnings);
      return absl::CancelledError();
    };
    if (model.ok()) pipeline.Run(**model, *context_, {.before = save_and_stop}).IgnoreError();
    for (std::string& warning : warnings) context_->Warn(std::move(warning));
    if (!saved.ok()) return absl::StrCat("\nno reproducer was written: ", saved.message());
    std::string extensions;
    for (const std::string& library : command_.extensions) extensions += " --extension=" + library;
    return absl::StrCat("\nto reproduce: onnx-opt ", *path, extensions, " --passes='",
                        FormatPass(*pipeline.passes()[failed]), "' ", command_.options.ToString());
  }

  void PrintExplanations() const {
    for (const std::string& line : context_->explanations()) err_ << line << '\n';
    const std::vector<std::string> run(context_->rules_run().begin(), context_->rules_run().end());
    for (const std::string& glob : command_.explained_rules) {
      const auto is_meant = [&](std::string_view rule) { return GlobMatches(glob, rule); };
      const auto is_about = [&](std::string_view line) {
        return is_meant(line.substr(0, line.find(" at ")));
      };
      if (std::ranges::any_of(context_->explanations(), is_about)) continue;
      flags_.Tell(err_, "warning",
                  absl::StrCat("--explain-rule ", Printable(glob), ": ",
                               std::ranges::any_of(run, is_meant)
                                   ? "no node has the operator at its root"
                                   : "no such rule has run" + Suggest(glob, run)));
    }
  }

  void PrintMessages() const {
    PrintExplanations();
    for (const std::string& warning : context_->warnings()) flags_.Tell(err_, "warning", warning);
    if (!command_.quiet) {
      for (const std::string& note : context_->notes()) flags_.Tell(err_, "note", note);
    }
    if (command_.statistics) {
      for (const auto& [name, count] : context_->statistics()) {
        err_ << absl::StrFormat("%10d  %s\n", count, name);
      }
    }
    if (command_.time_passes) watcher_.PrintTimes();
  }

  const Driver& driver_;
  Command& command_;
  const Flags& flags_;
  std::ostream& out_;
  std::ostream& err_;
  std::optional<PassContext> context_;  // Once the model has given the options their defaults.
  Watcher watcher_;
};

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
      status = Job(extended, command, flags, out, err).Run();
    } catch (const std::bad_alloc&) {
      status = absl::ResourceExhaustedError(command.input + ": out of memory");
    }
  }
  if (status.ok() && !out.flush()) status = absl::DataLossError("cannot write the standard output");
  return status.ok() ? 0 : flags.Fail(err, status);
}

}  // namespace onnxopt

#include "tools/driver/job.h"

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <ostream>

#include "absl/strings/str_format.h"
#include "ir/support/interrupt.h"
#include "ir/support/text.h"
#include "onnxopt/status.h"
#include "onnxopt/target.h"
#include "passes/manager/lower.h"
#include "passes/manager/pipeline_text.h"
#include "passes/targets/target_table.h"
#include "tools/driver/results.h"

namespace onnxopt {
namespace {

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

}  // namespace

Job::Job(const Driver& driver, Command& command, Loader load, std::ostream& out, std::ostream& err)
    : driver_(driver),
      command_(command),
      load_(std::move(load)),
      out_(out),
      err_(err),
      watcher_(command, driver.show_progress, out, err) {}

absl::Status Job::Run() {
  for (const std::string& name : command_.print_after) {
    if (name != "all") RETURN_IF_ERROR(driver_.AllPasses().Create(name).status());
  }
  RETURN_IF_ERROR(command_.Paths().Check());
  watcher_.Begin("load");
  std::vector<std::string> notes;
  absl::StatusOr<std::unique_ptr<Model>> loaded = load_(&notes);
  watcher_.End();
  ASSIGN_OR_RETURN(model, std::move(loaded));
  if (command_.options.targets.empty()) command_.options.targets = DefaultTargets();
  // One spelling, so that a model that is lowered already is recognised under the other.
  for (std::string& name : command_.options.targets) {
    if (!std::ranges::count(driver_.targets, name, &Target::name)) name = OwnTargetName(name);
  }
  command_.options.avoid_cpu |= command_.no_cpu_fallback;
  context = std::make_unique<PassContext>(command_.options, driver_);
  context->set_evaluator(driver_.evaluator);
  for (const std::string& glob : command_.explained_rules) context->ExplainRules(glob);
  for (std::string& note : notes) context->Note(std::move(note));

  RETURN_IF_ERROR(Transform());
  return WriteResults(command_, *model, *context, watcher_, out_);
}

// Passes that go on with a model's plan keep to its targets.
std::vector<std::string> Job::DefaultTargets() const {
  if (!command_.passes || model->plan.stage == Stage::kPlain ||
      command_.passes->find("strip-lowering") != std::string::npos) {
    return Options().targets;
  }
  std::vector<std::string> known = Target::BuiltinNames();
  for (const auto& target : driver_.targets) known.push_back(target->name());
  std::vector<std::string> targets = model->plan.targets;
  std::erase_if(targets, [&](const std::string& name) { return !std::ranges::count(known, name); });
  if (targets.empty()) targets = {"cpu"};
  return targets;
}

absl::Status Job::Transform() {
  ASSIGN_OR_RETURN(const Pipeline pipeline,
                   command_.passes ? Pipeline::Parse(*command_.passes, driver_.AllPasses())
                                   : LoweringPipeline(*model, *context));
  const uint64_t revision = model->revision();
  const absl::Status status = pipeline.Run(*model, *context, watcher_.hooks());
  if (status.ok()) {
    if (!command_.passes) {
      model->plan.options = command_.options.ToString();
    } else if (model->revision() != revision) {
      model->plan.options.clear();  // The default pipeline would not give this model.
    }
    return status;
  }
  const std::optional<int> failed = watcher_.failed_pass();
  if (failed) watcher_.End();
  const bool reproduce =
      failed && !absl::IsCancelled(status) &&
      (!command_.reproducer.empty() || (command_.reproduces_faults && absl::IsInternal(status)));
  return Within(command_.input,
                {status.code(), absl::StrCat(status.message(),
                                             reproduce ? WriteReproducer(pipeline, *failed) : "")});
}

// Runs the passes before the failed one again, which spares every good run a copy of the model.
std::string Job::WriteReproducer(const Pipeline& pipeline, int failed) {
  const absl::StatusOr<std::string> path =
      command_.reproducer.empty() ? PrivateReproducerPath() : command_.reproducer;
  if (!path.ok()) return absl::StrCat("\nno reproducer was written: ", path.status().message());
  const InterruptScope uninterrupted(nullptr);  // The failure itself may keep a poll failing.
  std::vector<std::string> warnings;
  absl::StatusOr<std::unique_ptr<Model>> fresh = load_(nullptr);
  absl::Status saved = fresh.status();
  int position = 0;
  const auto save_and_stop = [&](const Pass& /*pass*/, const Model& given) {
    if (position++ < failed) return absl::OkStatus();
    saved = SaveModel(given, *path, {}, &warnings);
    return absl::CancelledError();
  };
  if (fresh.ok()) pipeline.Run(**fresh, *context, {.before = save_and_stop}).IgnoreError();
  for (std::string& warning : warnings) context->Warn(std::move(warning));
  if (!saved.ok()) return absl::StrCat("\nno reproducer was written: ", saved.message());
  std::string extensions;
  for (const std::string& library : command_.extensions) extensions += " --extension=" + library;
  return absl::StrCat("\nto reproduce: onnx-opt ", *path, extensions, " --passes='",
                      FormatPass(*pipeline.passes()[failed]), "' ", command_.options.ToString());
}

void Job::PrintExplanations() {
  if (context == nullptr) return;
  for (const std::string& line : context->explanations()) err_ << line << '\n';
  const std::vector<std::string> run(context->rules_run().begin(), context->rules_run().end());
  for (const std::string& glob : command_.explained_rules) {
    const auto is_meant = [&](std::string_view rule) { return GlobMatches(glob, rule); };
    const auto is_about = [&](std::string_view line) {
      return is_meant(line.substr(0, line.find(" at ")));
    };
    if (std::ranges::any_of(context->explanations(), is_about)) continue;
    context->Warn(absl::StrCat("--explain-rule ", Printable(glob), ": ",
                               std::ranges::any_of(run, is_meant)
                                   ? "no node has the operator at its root"
                                   : "no such rule has run" + Suggest(glob, run)));
  }
}

void Job::PrintFigures() const {
  if (context == nullptr) return;
  if (command_.statistics) {
    for (const auto& [name, count] : context->statistics()) {
      err_ << absl::StrFormat("%10d  %s\n", count, name);
    }
  }
  if (command_.time_passes) watcher_.PrintTimes();
}

}  // namespace onnxopt

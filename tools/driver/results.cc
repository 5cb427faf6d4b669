#include "tools/driver/results.h"

#include <filesystem>
#include <ostream>

#include "ir/files.h"
#include "ir/status.h"
#include "onnxopt/report.h"
#include "passes/legalize/emit.h"
#include "passes/report/limits.h"

namespace onnxopt {
namespace {

absl::Status PrintPlan(const Command& command, const Model& model, PassContext& context,
                       std::ostream& out) {
  const bool summarize = !command.print && !command.quiet && model.plan.stage != Stage::kPlain;
  if (command.print) out << PrintModel(model);
  if (summarize) {
    ASSIGN_OR_RETURN(const std::string summary, Summarize(model, context));
    out << summary;
  }
  if (command.explain) {
    ASSIGN_OR_RETURN(const std::string explanation, Explain(model, context));
    out << (summarize ? "\n" : "") << explanation;
  }
  return absl::OkStatus();
}

// The report is on disk, but has no name until it is committed.
absl::StatusOr<std::unique_ptr<AtomicFile>> PrepareReport(const std::string& path,
                                                          const Command& command,
                                                          const Model& model,
                                                          PassContext& context) {
  std::vector<std::string> sources = command.options.targets;
  sources.push_back(command.input);
  for (const std::string& source : sources) {
    std::error_code ignored;
    if (std::filesystem::equivalent(path, source, ignored)) {
      return Invalid(path, ": this run reads that file; give --report another name");
    }
  }
  ASSIGN_OR_RETURN(const std::string text,
                   (path.ends_with(".html") ? HtmlReport : JsonReport)(model, context));
  ASSIGN_OR_RETURN(std::unique_ptr<AtomicFile> file, AtomicFile::Create(path));
  RETURN_IF_ERROR(file->Write(text));
  RETURN_IF_ERROR(file->Flush());
  return file;
}

absl::Status WriteModel(const Command& command, const Model& model, Watcher& watcher,
                        std::ostream& out) {
  std::unique_ptr<Model> emitted;
  if (command.emit != "lowered") {
    ASSIGN_OR_RETURN(emitted, (command.emit == "ort" ? EmitForOnnxRuntime : EmitPlain)(model));
  }
  watcher.Begin("save");
  const absl::Status saved = SaveModel(emitted ? *emitted : model, command.output, command.save);
  watcher.End();
  if (saved.ok() && command.emit == "ort" && !command.quiet) {
    out << "To apply this placement in ONNX Runtime 1.26 or later:\n"
        << "  options.add_session_config_entry(\"" << kLayerOption << "\", \"" << kLayerSettings
        << "\")\n";
  }
  return saved;
}

}  // namespace

absl::Status WriteResults(const Command& command, Model& model, PassContext& context,
                          Watcher& watcher, std::ostream& out) {
  RETURN_IF_ERROR(Within(command.input, PrintPlan(command, model, context, out)));
  std::vector<std::unique_ptr<AtomicFile>> reports;
  for (const std::string& path : command.reports) {
    ASSIGN_OR_RETURN(reports.emplace_back(), PrepareReport(path, command, model, context));
  }
  // A plan that breaks a limit is not saved, but its reports are: they say why.
  const absl::Status verdict =
      CheckLimits(model, context, {command.max_copies, command.no_cpu_fallback});
  if (verdict.ok() && !command.output.empty())
    RETURN_IF_ERROR(WriteModel(command, model, watcher, out));
  for (const auto& report : reports) RETURN_IF_ERROR(report->Commit());
  return Within(command.input, verdict);
}

}  // namespace onnxopt

#include "tools/driver/results.h"

#include <ostream>

#include "ir/onnx/model_files.h"
#include "ir/support/file_identity.h"
#include "ir/support/files.h"
#include "onnxopt/report.h"
#include "onnxopt/status.h"
#include "passes/prepare/emit.h"
#include "passes/report/limits.h"

namespace onnxopt {
namespace {

// Text that nobody asked for would damage a model that goes to the standard output.
bool MayChat(const Command& command) {
  return !command.quiet && (command.output.empty() ||
                            FileIdentity::Of(command.output) != FileIdentity::Of("/dev/stdout"));
}

absl::Status PrintPlan(const Command& command, const Model& model, PassContext& context,
                       std::ostream& out) {
  const bool summarize = !command.print && MayChat(command) && model.plan.stage != Stage::kPlain;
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
                                                          const Model& model,
                                                          PassContext& context) {
  ASSIGN_OR_RETURN(const std::string text,
                   (path.ends_with(".html") ? HtmlReport : JsonReport)(model, context));
  ASSIGN_OR_RETURN(std::unique_ptr<AtomicFile> file, AtomicFile::Create(path, SourceFiles(model)));
  RETURN_IF_ERROR(file->Write(text));
  RETURN_IF_ERROR(file->Flush());
  return file;
}

absl::Status WriteModel(const Command& command, const Model& model, PassContext& context,
                        Watcher& watcher, std::ostream& out) {
  // A plan has operators of its own.
  const char* usual = command.options.standard_operators ? "plain" : "lowered";
  ASSIGN_OR_RETURN(const std::unique_ptr<Model> emitted,
                   Emit(model, command.emit.empty() ? usual : command.emit));
  watcher.Begin("save");
  std::vector<std::string> warnings;
  const absl::Status saved =
      SaveModel(emitted ? *emitted : model, command.output, command.save, &warnings);
  watcher.End();
  for (std::string& warning : warnings) context.Warn(std::move(warning));
  if (saved.ok() && command.emit == "ort" && MayChat(command)) {
    out << "To apply this placement in ONNX Runtime 1.26 or later:\n"
        << "  options.add_session_config_entry(\"" << kLayerOption << "\", \"" << kLayerSettings
        << "\")\n";
  }
  return saved;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Model>> Emit(const Model& model, std::string_view form) {
  if (form == "lowered") return nullptr;
  if (form == "plain") return EmitPlain(model);
  if (form == "ort") return EmitForOnnxRuntime(model);
  return Invalid("'", form, "' is none of lowered, plain and ort");
}

absl::Status WriteResults(const Command& command, Model& model, PassContext& context,
                          Watcher& watcher, std::ostream& out) {
  RETURN_IF_ERROR(Within(command.input, PrintPlan(command, model, context, out)));
  std::vector<std::unique_ptr<AtomicFile>> reports;
  for (const std::string& path : command.reports) {
    ASSIGN_OR_RETURN(reports.emplace_back(), PrepareReport(path, model, context));
  }
  // A plan that breaks a limit is not saved, but its reports are: they say why.
  const absl::Status verdict =
      CheckLimits(model, context, {command.max_copies, command.no_cpu_fallback});
  if (verdict.ok() && !command.output.empty())
    RETURN_IF_ERROR(WriteModel(command, model, context, watcher, out));
  for (const auto& report : reports) RETURN_IF_ERROR(report->Commit());
  return Within(command.input, verdict);
}

}  // namespace onnxopt

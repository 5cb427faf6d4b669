// Loading, lowering, reporting and saving, and the commands.
#include <iostream>
#include <sstream>

#include "ir/onnx/model_files.h"
#include "onnxopt/report.h"
#include "onnxopt/session.h"
#include "python/native/extensions.h"
#include "python/native/sources.h"
#include "tools/driver/job.h"
#include "tools/driver/lowering_flags.h"
#include "tools/driver/results.h"
#include "tools/golden/golden.h"
#include "tools/onnx_run/onnx_run.h"

namespace onnxopt::python {
namespace {

using Texts = std::vector<std::string>;

ModelHandle LoadDocument(const Source& source, nb::handle definitions, const Texts& libraries) {
  Extensions extensions;
  AddDefinitions(definitions, extensions);
  Origin origin(source);
  auto document = std::make_shared<Document>();
  WithoutGil([&]() -> absl::Status {
    RETURN_IF_ERROR(LoadExtensions(libraries, extensions));
    ASSIGN_OR_RETURN(document->model, origin.Load(&document->notes));
    return absl::OkStatus();
  });
  if (extensions.ops.has_additions()) {
    document->model->ops = std::make_shared<OpRegistry>(extensions.ops);
  }
  document->files = origin.files;
  return Own(std::move(document));
}

// Does what onnx-opt does with `arguments`. What they ask to have printed goes to `printed`.
ModelHandle LowerDocument(const Source& source, const Texts& arguments, nb::handle definitions,
                          nb::list printed) {
  Flags flags("onnxopt", "", "");
  Command command;
  command.options.targets.clear();
  command.reproduces_faults = false;  // A library leaves no copies of models behind.
  command.AddFlags(flags);
  Check(flags.Parse(arguments));
  Driver driver;
  AddDefinitions(definitions, driver);
  driver.evaluator = MakeCpuEvaluator();
  Origin origin(source);
  command.input = origin.path;

  std::ostringstream out;
  std::ostringstream err;
  Job job(driver, command, [&](Texts* notes) { return origin.Load(notes); }, out, err);
  const auto hand_over = [&] {
    job.PrintExplanations();
    job.PrintFigures();
    printed.append(out.str());
    printed.append(err.str());
  };
  try {
    WithoutGil([&] {
      RETURN_IF_ERROR(LoadExtensions(command.extensions, driver));
      return job.Run();
    });
  } catch (...) {
    hand_over();
    throw;
  }
  hand_over();
  auto document = std::make_shared<Document>();
  document->model = std::move(job.model);
  document->lowering = std::move(job.context);
  document->lowering->analyses().Clear();
  document->notes = document->lowering->notes();
  document->files = origin.files;
  return Own(std::move(document));
}

PassContext& LoweringOf(const ModelHandle& handle) {
  if (handle.document == nullptr || handle.document->lowering == nullptr) {
    Check(Invalid("the model is no result of lower()"));
  }
  return *handle.document->lowering;
}

template <absl::StatusOr<std::string> (*Write)(const Model&, PassContext&)>
std::string Report(const ModelHandle& handle) {
  PassContext& context = LoweringOf(handle);
  const Reading reading(handle);
  std::string text;
  WithoutGil([&]() -> absl::Status {
    const std::lock_guard lock(handle.document->reporting);
    ASSIGN_OR_RETURN(text, Write(reading.model, context));
    return absl::OkStatus();
  });
  return text;
}

// Calls `use` without the GIL, on the model in the form that --emit names.
void WithEmitted(const ModelHandle& handle, const std::string& form,
                 absl::FunctionRef<absl::Status(const Model&)> use) {
  const Reading reading(handle);
  WithoutGil([&]() -> absl::Status {
    ASSIGN_OR_RETURN(const std::unique_ptr<Model> emitted, Emit(reading.model, form));
    return use(emitted != nullptr ? *emitted : reading.model);
  });
}

Texts Save(const ModelHandle& handle, const std::string& path, const std::string& form,
           bool external_data) {
  Texts warnings;
  WithEmitted(handle, form, [&](const Model& model) {
    return SaveModel(model, path, {external_data}, &warnings);
  });
  return warnings;
}

// The weights are copied once, straight into the result.
nb::bytes Serialize(const ModelHandle& handle, const std::string& form) {
  nb::bytes result;
  WithEmitted(handle, form, [&](const Model& model) -> absl::Status {
    ASSIGN_OR_RETURN(const WireWriter encoded, EncodeWhole(model));
    RETURN_IF_ERROR(WithGil([&] { result = nb::bytes(nullptr, encoded.size()); }));
    encoded.CopyTo(const_cast<char*>(result.c_str()));
    return absl::OkStatus();
  });
  return result;
}

void WriteText(const ModelHandle& handle, const std::string& path, const std::string& text) {
  const Texts sources = SourceFiles(Find(handle));
  WithoutGil([&]() -> absl::Status {
    RunPaths paths;
    for (const std::string& source : sources) paths.Reads(source);
    paths.Writes("the report", path);
    RETURN_IF_ERROR(paths.Check());
    ASSIGN_OR_RETURN(const std::unique_ptr<AtomicFile> file, AtomicFile::Create(path, sources));
    RETURN_IF_ERROR(file->Write(text));
    return file->Commit();
  });
}

void SetMetadata(const ModelHandle& handle, const std::string& key,
                 const std::optional<std::string>& value) {
  if (key.starts_with(kPlanDomain)) Check(Invalid("the keys of '", kPlanDomain, "' hold the plan"));
  const Editing edit(handle, Editing::Purpose::kEdit);
  auto& entries = Find(handle).annotations.metadata;
  std::erase_if(entries, [&](const auto& entry) { return entry.first == key; });
  if (value) entries.emplace_back(key, *value);
}

absl::Status LoadPythonExtension(const std::string& path, Extensions& extensions) {
  return WithGil([&] { AddDefinitions(Import("extending", "_run_file")(path), extensions); });
}

int RunCommand(const std::string& name, const Texts& arguments, const std::string& programs) {
  std::vector<const char*> argv = {name.c_str()};
  for (const std::string& argument : arguments) argv.push_back(argument.c_str());
  const int argc = static_cast<int>(argv.size());
  std::cout << std::unitbuf;  // What an extension prints then stands in its place.
  int exit_status = 0;
  WithoutGil([&] {
    if (name == "onnx-run") {
      exit_status = RunMain(argc, argv.data());
    } else if (name == "onnx-golden") {
      exit_status = GoldenMain(argc, argv.data(), programs);
    } else {
      Driver driver;
      driver.evaluator = MakeCpuEvaluator();
      driver.show_progress = isatty(STDERR_FILENO) != 0;
      exit_status = driver.Main(argc, argv.data(), std::cout, std::cerr);
    }
    return absl::OkStatus();
  });
  return exit_status;
}

}  // namespace

void BindLowering(nb::module_& module) {
  using Self = const ModelHandle&;
  load_python_extension = LoadPythonExtension;
  nb::class_<ModelHandle>(module, "ModelHandle")
      .def("graph", [](Self self) { return HandleOf(self, Find(self).graph()); })
      .def("functions",
           [](Self self) {
             std::map<std::string, GraphHandle> bodies;
             for (const auto& function : Find(self).functions()) {
               bodies[absl::StrCat(function->domain, ":", function->name,
                                   function->overload.empty() ? "" : ":", function->overload)] =
                   HandleOf(self, function->body);
             }
             return bodies;
           })
      .def("opsets",
           [](Self self) {
             std::map<std::string, int> versions;
             for (const auto& [domain, version] : Find(self).opsets) {
               versions[domain == "ai.onnx" ? "" : domain] = Find(self).opset(domain);
             }
             return versions;
           })
      .def("metadata", [](Self self) { return Find(self).annotations.metadata; })
      .def("set_metadata", SetMetadata, "key"_a, "value"_a.none())
      .def("plan",
           [](Self self) {
             const ModelPlan& plan = Find(self).plan;
             return std::tuple(static_cast<int>(plan.stage), plan.targets, plan.vendor,
                               plan.options, plan.estimated_us, plan.gpus);
           })
      .def("text",
           [](Self self) {
             CheckWeights(self);
             return PrintModel(Find(self));
           })
      .def("notes", [](Self self) { return self.document ? self.document->notes : Texts(); })
      .def("warnings", [](Self self) { return LoweringOf(self).warnings(); })
      .def("statistics", [](Self self) { return LoweringOf(self).statistics(); })
      .def("summary", Report<Summarize>)
      .def("explain", Report<Explain>)
      .def("json", Report<JsonReport>)
      .def("html", Report<HtmlReport>)
      .def("write_report", WriteText)
      .def("save", Save)
      .def("serialize", Serialize);
  module.def("load", LoadDocument).def("lower", LowerDocument).def("run_command", RunCommand);
}

}  // namespace onnxopt::python

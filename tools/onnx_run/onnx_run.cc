#include "tools/onnx_run/onnx_run.h"

#include <filesystem>
#include <iostream>

#include "absl/strings/match.h"
#include "ir/support/files.h"
#include "ir/support/guarded.h"
#include "ir/support/text.h"
#include "onnxopt/io.h"
#include "onnxopt/status.h"
#include "runtime/session/inputs.h"
#include "tools/driver/lowering_flags.h"
#include "tools/driver/run_paths.h"
#include "tools/onnx_run/calibrate.h"
#include "tools/onnx_run/data.h"
#include "tools/onnx_run/measure.h"
#include "tools/onnx_run/profile.h"
#include "tools/onnx_run/self_test.h"

namespace onnxopt {
namespace {

constexpr char kExamples[] = R"(Examples:
  onnx-run model.onnx --input x=x.npy --output-dir=out
  onnx-run model.onnx --input inputs.npz
  onnx-run model.onnx --data=test_data_set_0 --check
  onnx-run model.onnx --device=gpu --dim batch=8 --benchmark
  onnx-run model.onnx --device=sim --placement=gpu-first --seed=7 --compare=cpu
  onnx-run --self-test > report.txt)";

void PrintOutputs(const Model& model, const std::vector<Datum>& outputs) {
  for (size_t index = 0; index < outputs.size(); ++index) {
    const Datum& output = outputs[index];
    std::cout << Printable(model.graph().outputs()[index]->name) << ": "
              << (output.is_tensor() ? FormatTensorType(output.tensor.dtype(), output.tensor.dims())
                                     : absl::StrCat("a container of ", output.items.size()))
              << '\n';
  }
}

void PrintStats(const SessionStats& stats) {
  std::cout << "gpu weights " << stats.gpu_weight_bytes << " B, gpu arena " << stats.gpu_arena_bytes
            << " B, gpu dynamic " << stats.gpu_dynamic_bytes << " B, pinned arena "
            << stats.pinned_arena_bytes << " B, host arena " << stats.host_arena_bytes << " B\n";
}

// Without a model, which --calibrate does not need, the files of a run are unknown and unused.
RunPaths PathsOf(const Request& request, const Model* model, const std::vector<InputFile>& inputs) {
  RunPaths paths;
  paths.ReadsModel(request.model);
  paths.ReadsTargets(request.session.lowering);
  for (const std::string& library : request.extensions) paths.Reads(library);
  paths.Writes("--trace", request.trace);
  paths.Writes("--calibrate", request.calibrate);
  if (model == nullptr) return paths;
  for (const InputFile& input : inputs) paths.ReadsDatum(input.path);
  for (size_t index = 0; request.check && index < model->graph().outputs().size(); ++index) {
    paths.ReadsDatum(NumberedFile(request.data, "output", index));
  }
  paths.MakesFolder("--output-dir", request.output_folder);
  for (const std::string& path : OutputFiles(request, *model)) paths.Writes("--output-dir", path);
  return paths;
}

absl::Status WriteCalibration(const Request& request) {
  // In "--calibrate model.onnx", the flag was taken for a switch.
  if (std::error_code error; !absl::EndsWithIgnoreCase(request.calibrate, ".json") &&
                             !request.calibrate.starts_with("/dev/") &&
                             std::filesystem::exists(request.calibrate, error)) {
    return Invalid(request.calibrate, ": --calibrate would replace this file with a target; ",
                   "give it a name that ends in .json");
  }
  ASSIGN_OR_RETURN(const std::string target, Calibrate(request.session));
  RETURN_IF_ERROR(WriteFileAtomically(request.calibrate, target));
  std::cout << "measured the costs; use them with --target=" << request.calibrate << '\n';
  return absl::OkStatus();
}

absl::Status RunModel(const Request& request, const Flags& flags, std::unique_ptr<Model> model,
                      const Inputs& inputs, std::vector<std::string> notes) {
  SessionOptions options = request.session;
  // Placement by cost should see the sizes that will run.
  if (!options.lowering.freeze_dims && options.lowering.dims.empty()) {
    for (const Value* input : model->graph().inputs()) {
      const auto found = inputs.find(input->name);
      if (found == inputs.end() || input->is_weight() || !found->second.is_tensor()) continue;
      if (input->type.kind != TypeKind::kTensor) continue;
      RETURN_IF_ERROR(CheckType(found->second, *input));
      options.lowering.shapes.try_emplace(input->name, found->second.tensor.dims());
    }
  }
  const auto session = Session::Create(std::move(model), options);
  RETURN_IF_ERROR(Within(request.model, session.status()));
  const Model& loaded = (*session)->model();
  notes.insert(notes.begin(), (*session)->notes().begin(), (*session)->notes().end());
  for (const std::string& note : notes) flags.Tell(std::cerr, "note", note);

  ASSIGN_OR_RETURN(const std::vector<Datum> outputs, RunOnHostData(**session, inputs));
  PrintOutputs(loaded, outputs);
  if (request.check) {
    RETURN_IF_ERROR(CheckOutputs(request, loaded, outputs));
    std::cout << "all outputs match\n";
  }
  if (!request.compare.empty()) {
    ASSIGN_OR_RETURN(const std::string line, CompareDevices(**session, inputs, request));
    std::cout << line << '\n';
  }
  if (request.benchmark) {
    ASSIGN_OR_RETURN(const std::string line, Benchmark(**session, inputs, request.repeats));
    std::cout << line << '\n';
  }
  if (request.profile > 0) {
    ASSIGN_OR_RETURN(const std::string table, Profile(**session, options, inputs, request.profile));
    std::cout << table;
  }
  if (!request.output_folder.empty()) {
    std::error_code error;
    std::filesystem::create_directories(request.output_folder, error);
    if (error) return Invalid(request.output_folder, ": ", error.message());
  }
  if (!request.trace.empty()) RETURN_IF_ERROR(WriteTrace(**session, inputs, request.trace));
  if (request.statistics) PrintStats((*session)->stats());
  return WriteOutputs(request, loaded, outputs);
}

absl::Status Serve(const Request& request, const Flags& flags) {
  if (request.self_test) return SelfTest(request.session, std::cout);
  std::vector<std::string> notes;
  std::unique_ptr<Model> model;
  std::vector<InputFile> files;
  if (!request.model.empty()) {
    ASSIGN_OR_RETURN(model, LoadModel(request.model, &notes));
    ASSIGN_OR_RETURN(files, FindInputFiles(request, *model));
  }
  RETURN_IF_ERROR(PathsOf(request, model.get(), files).Check());
  if (!request.calibrate.empty()) return WriteCalibration(request);
  ASSIGN_OR_RETURN(const Inputs inputs, GatherInputs(request, files, *model, notes));
  return RunModel(request, flags, std::move(model), inputs, std::move(notes));
}

}  // namespace

int RunMain(int argc, const char* const* argv) {
  Flags flags("onnx-run", "Runs an ONNX model. A plain one is lowered first, for the device found.",
              kExamples);
  Request request;
  request.AddFlags(flags);
  if (const std::optional<int> stop = flags.Parse(argc, argv, std::cout, std::cerr)) return *stop;
  if (request.self_test && !(request.model.empty() && request.calibrate.empty())) {
    return flags.WrongUsage(std::cerr,
                            "--self-test runs samples of its own; --compare=cpu checks a model");
  }
  if (request.model.empty() && request.calibrate.empty() && !request.self_test) {
    return flags.WrongUsage(std::cerr, "name a model");
  }
  if (request.check && request.data.empty()) {
    return flags.WrongUsage(std::cerr, "--check needs --data=DIR; --compare=cpu needs no data");
  }
  absl::Status status = LoadExtensions(request.extensions, request.session);
  if (status.ok()) status = Guarded([&] { return Serve(request, flags); });
  return status.ok() ? 0 : flags.Fail(std::cerr, status);
}

}  // namespace onnxopt

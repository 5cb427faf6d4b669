// Getting onnx-run's inputs, and putting its outputs in files.
#ifndef ONNXOPT_TOOLS_ONNX_RUN_DATA_H_
#define ONNXOPT_TOOLS_ONNX_RUN_DATA_H_

#include <string>
#include <vector>

#include "tools/onnx_run/input_files.h"
#include "tools/onnx_run/request.h"

namespace onnxopt {

// From the files that `request` names. If it names none, they are seeded, and `notes` says so.
absl::StatusOr<Inputs> GatherInputs(const Request& request, const std::vector<InputFile>& files,
                                    const Model& model, std::vector<std::string>& notes);

// Moves each tensor to the side where the session's plan has it; host ones into `host_space`.
absl::StatusOr<Inputs> PlaceInputs(Session& session, Inputs inputs, Space host_space);

// Runs once, and brings the outputs to the host.
absl::StatusOr<std::vector<Datum>> RunOnHostData(Session& session, const Inputs& inputs,
                                                 const RunOptions& options = {});

// Where --output-dir puts each output. None without that flag.
std::vector<std::string> OutputFiles(const Request& request, const Model& model);
// Writes all of those or none. The folder must exist.
absl::Status WriteOutputs(const Request& request, const Model& model,
                          const std::vector<Datum>& outputs);

// Compares with the expected outputs in request.data.
absl::Status CheckOutputs(const Request& request, const Model& model,
                          const std::vector<Datum>& outputs);

}  // namespace onnxopt

#endif  // ONNXOPT_TOOLS_ONNX_RUN_DATA_H_

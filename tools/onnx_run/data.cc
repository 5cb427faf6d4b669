#include "tools/onnx_run/data.h"

#include <algorithm>
#include <cstring>
#include <random>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "ir/onnx/datum.h"
#include "ir/support/text.h"
#include "onnxopt/analyses.h"
#include "onnxopt/elements.h"
#include "onnxopt/io.h"
#include "onnxopt/status.h"

namespace onnxopt {
namespace {

// Reals are normal. Integers are 0 or 1, which any table of two rows can be indexed by. A mask and
// a scalar count are all ones, so that the model has something to do.
absl::StatusOr<Tensor> SeededTensor(const Value& input, const Dims& dims, std::mt19937_64& random) {
  ASSIGN_OR_RETURN(Tensor tensor, Tensor::Allocate(input.type.dtype, dims));
  const DType dtype = tensor.dtype();
  std::memset(tensor.mutable_data(), 0, tensor.byte_size());
  const bool ones = absl::StrContains(input.name, "mask") || (!IsFloat(dtype) && dims.empty());
  std::normal_distribution<double> normal;
  for (int64_t index = 0; IsNumeric(dtype) && index < tensor.size(); ++index) {
    const double number = ones ? 1 : IsFloat(dtype) ? normal(random) : double(random() % 2);
    StoreDouble(dtype, tensor.mutable_data(), index, number);
  }
  return tensor;
}

absl::StatusOr<Inputs> SeededInputs(const Request& request, const Model& model,
                                    std::vector<std::string>& notes) {
  InputShapes shapes = model.plan.input_shapes;
  ASSIGN_OR_RETURN(const InputShapes bound, BoundInputShapes(model, request.session.lowering));
  for (const auto& [name, dims] : bound) shapes[name] = dims;
  std::mt19937_64 random(request.session.seed);
  Inputs inputs;
  std::vector<std::string> guessed;
  for (const Value* input : model.graph().inputs()) {
    if (input->is_weight() || input->type.kind == TypeKind::kOptional) continue;
    const std::string name = Printable(input->name);
    if (input->type.kind != TypeKind::kTensor ||
        (!input->type.shape && !shapes.contains(input->name))) {
      return Invalid("cannot make up input '", name, "' of type ",
                     Printable(input->type.ToString()), "; give --input, --data or --shape");
    }
    const auto [entry, unbound] = shapes.try_emplace(input->name);
    Dims& dims = entry->second;
    for (size_t axis = 0; unbound && axis < input->type.shape->size(); ++axis) {
      dims.push_back((*input->type.shape)[axis].size.value_or(-1));
    }
    if (std::ranges::any_of(dims, [](int64_t size) { return size < 0; })) guessed.push_back(name);
    std::ranges::replace_if(dims, [](int64_t size) { return size < 0; }, 1);
    ASSIGN_OR_RETURN(inputs[input->name], SeededTensor(*input, dims, random));
  }
  if (!inputs.empty())
    notes.push_back(absl::StrCat("inputs are made from seed ", request.session.seed));
  if (!guessed.empty()) {
    notes.push_back(absl::StrCat("the dynamic axes of ", absl::StrJoin(guessed, ", "),
                                 " have size 1; --dim or --shape sets them"));
  }
  return inputs;
}

}  // namespace

absl::StatusOr<Inputs> GatherInputs(const Request& request, const std::vector<InputFile>& files,
                                    const Model& model, std::vector<std::string>& notes) {
  if (request.data.empty() && request.inputs.empty()) return SeededInputs(request, model, notes);
  return ReadInputFiles(files, model);
}

absl::StatusOr<Inputs> PlaceInputs(Session& session, Inputs inputs, Space host_space) {
  const bool planned = session.model().plan.stage == Stage::kPlanned;
  for (const Value* input : session.model().graph().inputs()) {
    const auto found = inputs.find(input->name);
    if (found == inputs.end() || !found->second.is_tensor() || input->is_weight()) continue;
    const Space space = planned && input->plan.side == Side::kGpu ? Space::kGpu : host_space;
    if (space == Space::kHost) continue;
    ASSIGN_OR_RETURN(found->second,
                     session.CopyTo(found->second.tensor, space, std::nullopt, input->plan.gpu));
  }
  return inputs;
}

absl::StatusOr<std::vector<Datum>> RunOnHostData(Session& session, const Inputs& inputs,
                                                 const RunOptions& options) {
  ASSIGN_OR_RETURN(const Inputs placed, PlaceInputs(session, inputs, Space::kHost));
  ASSIGN_OR_RETURN(std::vector<Datum> outputs, session.Run(placed, options));
  for (Datum& output : outputs) {
    if (output.tensor.space() != Space::kGpu) continue;
    ASSIGN_OR_RETURN(output, session.CopyTo(output.tensor, Space::kHost));
  }
  return outputs;
}

std::vector<std::string> OutputFiles(const Request& request, const Model& model) {
  if (request.output_folder.empty()) return {};
  const auto is_numpy = [](const std::string& text) {
    return text.ends_with(".npy") || text.ends_with(".npz");
  };
  std::string format = request.output_format;
  if (format.empty()) {
    format = request.data.empty() && std::ranges::any_of(request.inputs, is_numpy) ? "npy" : "pb";
  }
  std::vector<std::string> paths;
  for (size_t index = 0; index < model.graph().outputs().size(); ++index) {
    paths.push_back(NumberedFile(request.output_folder, "output", index, format));
  }
  return paths;
}

absl::Status WriteOutputs(const Request& request, const Model& model,
                          const std::vector<Datum>& outputs) {
  const std::vector<std::string> paths = OutputFiles(request, model);
  const DeferSignals deferred;
  std::vector<std::unique_ptr<AtomicFile>> files;
  for (size_t index = 0; index < paths.size(); ++index) {
    ASSIGN_OR_RETURN(
        files.emplace_back(),
        PrepareDatumFile(outputs[index], model.graph().outputs()[index]->name, paths[index]));
    RETURN_IF_ERROR(files.back()->Close());
  }
  for (const auto& file : files) RETURN_IF_ERROR(file->Commit());
  return absl::OkStatus();
}

absl::Status CheckOutputs(const Request& request, const Model& model,
                          const std::vector<Datum>& outputs) {
  std::string differences;
  for (size_t index = 0; index < outputs.size(); ++index) {
    const std::string path = NumberedFile(request.data, "output", index);
    ASSIGN_OR_RETURN(const Datum expected, LoadDatum(path, outputs[index].kind));
    if (const auto difference = Difference(outputs[index], expected, request.tolerance)) {
      absl::StrAppend(&differences, differences.empty() ? "" : "\n", "output '",
                      Printable(model.graph().outputs()[index]->name), "' differs from ", path,
                      ": ", *difference);
    }
  }
  return differences.empty() ? absl::OkStatus() : absl::DataLossError(differences);
}

}  // namespace onnxopt

// The Memcpy nodes that ONNX Runtime adds to a model, found by replaying what it does when it opens
// a session: it inlines functions, optimises, places nodes, optimises again, and then copies.
#ifndef ONNXOPT_PASSES_ONNXRUNTIME_PREDICTION_H_
#define ONNXOPT_PASSES_ONNXRUNTIME_PREDICTION_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "onnxopt/pass.h"
#include "onnxopt/target.h"

namespace onnxopt::ort {

struct SessionOptions {
  Evaluator* evaluator = nullptr;  // Without one, fewer sizes are known.
  bool optimizes = true;           // ORT_ENABLE_ALL, the default, or else ORT_DISABLE_ALL.
  bool follows_layers = false;     // It has the option that --emit=ort prints.
};

struct Memcpy {
  std::string value;
  bool to_gpu = false;
  std::string graph;  // Empty for the main graph. ONNX Runtime warns of each graph by itself.
  std::string cause;  // Why the one end is on the host.
};

// `targets` are providers of ONNX Runtime. Their pins are ignored, since it knows of none.
absl::StatusOr<std::vector<Memcpy>> PredictMemcpys(const Model& model, const TargetSet& targets,
                                                   const SessionOptions& options);

}  // namespace onnxopt::ort

#endif  // ONNXOPT_PASSES_ONNXRUNTIME_PREDICTION_H_

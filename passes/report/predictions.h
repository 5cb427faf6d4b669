// What reports say of ONNX Runtime's Memcpy nodes.
#ifndef ONNXOPT_PASSES_REPORT_PREDICTIONS_H_
#define ONNXOPT_PASSES_REPORT_PREDICTIONS_H_

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "passes/onnxruntime/prediction.h"

namespace onnxopt {

struct Prediction {
  std::vector<ort::Memcpy> nodes;  // With ONNX Runtime's optimisations on, as they are by default.
  int unoptimized = 0;

  // "ONNX Runtime adds 2 Memcpy nodes to ..., or 5 with its optimisations off"
  std::string Describe(std::string_view model) const;
};

struct Predictions {
  // Null unless the model has a plan for ONNX Runtime's providers, which these options made.
  static absl::StatusOr<std::shared_ptr<const Predictions>> Of(const Model& model,
                                                               PassContext& context);

  // "the model that --emit=plain writes", or nothing if that need not be said.
  std::string written() const {
    return differ ? absl::StrCat("the model that --emit=", emit, " writes") : "";
  }

  Prediction before;  // For the model as the passes got it.
  Prediction after;   // For the model that `emit` writes.
  std::string_view emit = "plain";
  bool differ = false;  // The passes have done something that bears on them.
};

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_REPORT_PREDICTIONS_H_

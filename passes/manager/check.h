// The check of element types, shapes and attributes after a pass.
#ifndef ONNXOPT_PASSES_MANAGER_CHECK_H_
#define ONNXOPT_PASSES_MANAGER_CHECK_H_

#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "onnxopt/pass.h"

namespace onnxopt {

// True for a user's pass, and for all where the environment has ONNXOPT_CHECK_PASSES=1.
bool IsChecked(const Pass& pass);

// CheckNode, but it admits an operator that only a kernel or a target of the run knows.
absl::Status CheckEditedNode(const Node& node, const Shapes& shapes, const PassContext& context);

// Exporters write files that ONNX's checker refuses and runtimes take, so a pass answers only for
// the kinds of fault that the model did not have before it.
class PassCheck {
 public:
  explicit PassCheck(PassContext& context) : context_(context) {}

  void Before(const Model& model);
  absl::Status After(Model& model);

 private:
  // Calls `report` with the kind and the message of each fault. `value` is set where that is a
  // declared type.
  using Report =
      absl::FunctionRef<void(const std::string& kind, std::string message, Value* value)>;
  void FindFaults(const Model& model, Report report);

  PassContext& context_;
  absl::flat_hash_set<std::string> known_;
  absl::flat_hash_set<std::string> unchecked_ops_;  // In functions, which a pass may inline.
  // ONNX's verdict, by all that it depends on. Most nodes are like an earlier one.
  absl::flat_hash_map<std::string, absl::Status> verdicts_;
};

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_MANAGER_CHECK_H_

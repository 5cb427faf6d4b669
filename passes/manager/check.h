// The check of element types, shapes and attributes after a pass.
#ifndef ONNXOPT_PASSES_MANAGER_CHECK_H_
#define ONNXOPT_PASSES_MANAGER_CHECK_H_

#include <functional>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>

#include "absl/container/flat_hash_map.h"
#include "onnxopt/pass.h"

namespace onnxopt {

// True for a user's pass, and for all where the environment has ONNXOPT_CHECK_PASSES=1.
bool IsChecked(const Pass& pass);

// Exporters write files that ONNX's checker refuses and runtimes take, so a pass answers only for
// the kinds of fault that the model did not have before it.
class PassCheck {
 public:
  explicit PassCheck(PassContext& context) : context_(context) {}

  void Before(Model& model);
  // Mends what only one thing can have been meant by, such as a stale declaration.
  absl::Status After(Model& model);

  // For a rule's nodes, by the check of the running pass if there is one.
  static absl::Status CheckEdited(const Node& node, const Shapes& shapes, PassContext& context);

 private:
  struct Fault {
    std::string kind;
    std::string message;
    std::function<void()> mend = nullptr;
  };

  // CheckNode, but it admits an operator that only a kernel or a target of the run knows.
  absl::Status Verdict(const Node& node, const Shapes& shapes);
  std::vector<Fault> FindFaults(Model& model);
  void DropStaleSizes(Model& model);

  PassContext& context_;
  std::set<std::string> known_;
  // A new node of one of these may come from a function's body, which is not checked.
  std::set<std::string> ops_in_functions_;
  int first_new_node_ = 0;
  // By name, the declarations with a shape, each with what inference knew of its value.
  std::unordered_map<std::string, std::pair<std::string, std::string>> declared_;
  std::optional<Shapes> shapes_;  // From the latest FindFaults, until they have served.
  // ONNX's verdict, by all that it depends on. Most nodes are like an earlier one.
  absl::flat_hash_map<std::string, absl::Status> verdicts_;
};

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_MANAGER_CHECK_H_

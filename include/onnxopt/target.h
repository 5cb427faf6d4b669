// Targets: what a device can run and at what cost. docs/targets.md has the JSON format.
#ifndef ONNXOPT_TARGET_H_
#define ONNXOPT_TARGET_H_

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace onnxopt {

class Node;
class PassContext;
struct TargetTable;

// Immutable, so threads may share one. PassContext::AddTarget lets options and pins name it.
class Target {
 public:
  // A built-in target by name, or a file by a path that ends in ".json".
  static absl::StatusOr<std::shared_ptr<const Target>> Load(std::string_view name_or_path);
  // From JSON text, which must hold a name.
  static absl::StatusOr<std::shared_ptr<const Target>> Parse(std::string_view json);
  static std::vector<std::string> BuiltinNames();

  ~Target();

  const std::string& name() const;
  const std::string& vendor() const;  // Empty for "cpu".
  const std::string& description() const;
  const std::string& release() const;               // Of the software that the table describes.
  const std::vector<std::string>& caveats() const;  // What the table cannot tell.

  // Why this target cannot run `node`, or nothing when it can. Fails when the node's model has
  // shapes that cannot agree.
  absl::StatusOr<std::optional<std::string>> WhyUnsupported(const Node& node,
                                                            PassContext& context) const;

  // For the built-in passes. Not part of the stable interface.
  const TargetTable& table() const { return *table_; }

 private:
  explicit Target(TargetTable table);

  std::unique_ptr<const TargetTable> table_;
};

}  // namespace onnxopt

#endif  // ONNXOPT_TARGET_H_

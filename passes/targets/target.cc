#include "onnxopt/target.h"

#include "onnxopt/pass.h"
#include "onnxopt/status.h"
#include "passes/targets/kernel_match.h"
#include "passes/targets/target_table.h"

namespace onnxopt {

Target::Target(TargetTable table) : table_(std::make_unique<TargetTable>(std::move(table))) {}
Target::~Target() = default;

absl::StatusOr<std::shared_ptr<const Target>> Target::Load(std::string_view name_or_path) {
  ASSIGN_OR_RETURN(TargetTable table, LoadTargetTable(name_or_path));
  return std::shared_ptr<const Target>(new Target(std::move(table)));
}

absl::StatusOr<std::shared_ptr<const Target>> Target::Parse(std::string_view json) {
  ASSIGN_OR_RETURN(TargetTable table, ParseTargetTable(json));
  return std::shared_ptr<const Target>(new Target(std::move(table)));
}

std::vector<std::string> Target::BuiltinNames() { return BuiltinTargetNames(); }

const std::string& Target::name() const { return table_->name; }
const std::string& Target::vendor() const { return table_->vendor; }
const std::string& Target::description() const { return table_->description; }
const std::string& Target::release() const { return table_->release; }
const std::vector<std::string>& Target::caveats() const { return table_->caveats; }

absl::StatusOr<std::optional<std::string>> Target::WhyUnsupported(const Node& node,
                                                                  PassContext& context) const {
  if (name() == kCpuTarget) return std::nullopt;
  ASSIGN_OR_RETURN(const auto shapes, context.analyses().Symbolic(node.graph().model()));
  KernelMatch match = MatchKernel(*table_, node, *shapes);
  return match.ok() ? std::nullopt : std::optional(std::move(match.message));
}

}  // namespace onnxopt

// What a plan is and why, for people and for scripts. docs/formats.md describes each.
//
// A model that is only partly lowered gives what is known of it. `context` supplies the targets'
// cost figures, and the input sizes unless the plan has recorded its own.
#ifndef ONNXOPT_REPORT_H_
#define ONNXOPT_REPORT_H_

#include <string>

#include "absl/status/statusor.h"
#include "onnxopt/pass.h"

namespace onnxopt {

// A few lines on placement, copies, memory and time.
absl::StatusOr<std::string> Summarize(const Model& model, PassContext& context);
// The causes of CPU nodes and copies, costliest first and each with a remedy; what blocks graph
// capture; and memory by kind.
absl::StatusOr<std::string> Explain(const Model& model, PassContext& context);
absl::StatusOr<std::string> JsonReport(const Model& model, PassContext& context);
// One page that needs no other file.
absl::StatusOr<std::string> HtmlReport(const Model& model, PassContext& context);

}  // namespace onnxopt

#endif  // ONNXOPT_REPORT_H_

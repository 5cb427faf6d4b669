#ifndef ONNXOPT_PASSES_REPORT_TEXT_REPORT_H_
#define ONNXOPT_PASSES_REPORT_TEXT_REPORT_H_

#include <string>
#include <utility>
#include <vector>

#include "passes/report/causes.h"

namespace onnxopt {

// The summary: a label and a text for each line.
std::vector<std::pair<std::string, std::string>> SummaryLines(const PlanView& view,
                                                              const std::vector<Cause>& causes);

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_REPORT_TEXT_REPORT_H_

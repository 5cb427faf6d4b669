// Cuts a line of work into stages.
#ifndef ONNXOPT_PASSES_PLACEMENT_LINE_CUTS_H_
#define ONNXOPT_PASSES_PLACEMENT_LINE_CUTS_H_

#include <optional>
#include <vector>

#include "absl/types/span.h"

namespace onnxopt {

struct LinePlace {
  double us = 0;
  double bytes = 0;  // That stay on its GPU.
  // Of a cut just before it: the time, and how many caches would have to cross.
  double cut_us = 0;
  int caches = 0;
  // The stage that a pin asks for, and what it costs if its neighbours are in another.
  std::optional<int> pin = {};
  double stray_us = 0;
};

// The stage of each place, never falling. In this order, it avoids a cut through a cache, an empty
// stage, and a stage whose bytes pass its `room`; it then weighs even times against cheap cuts.
std::vector<int> CutLine(absl::Span<const LinePlace> line, int stages,
                         absl::Span<const double> room, double copy_gb_per_s);

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_PLACEMENT_LINE_CUTS_H_

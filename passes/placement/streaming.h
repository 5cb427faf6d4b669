// Which weights are uploaded in each run, where their uploads stand, and what that costs.
#ifndef ONNXOPT_PASSES_PLACEMENT_STREAMING_H_
#define ONNXOPT_PASSES_PLACEMENT_STREAMING_H_

#include <cstdint>
#include <vector>

#include "onnxopt/pass.h"
#include "onnxopt/target.h"
#include "passes/placement/cost_model.h"

namespace onnxopt {

// Whether the options and the target's runtime allow it.
bool MayStreamWeights(const Options& options, const TargetSet& targets);

struct Saving {
  int64_t bytes = 0;     // A forecast: the weights that leave, less the room for those in flight.
  bool is_most = false;  // Nothing more can be saved.
};

// Adds uploads to an ordered model, so that it should need `wanted` fewer bytes of `gpu`.
Saving StreamWeights(Model& model, int gpu, int64_t wanted, const PassContext& context,
                     const TargetSet& targets, const Shapes& shapes);

// What a plan streams.
struct Streaming {
  static Streaming Of(const Model& model, const Costs& costs, const Shapes& shapes);

  int uploads = 0;
  std::vector<int64_t> bytes;  // By GPU, each upload once.
  double upload_us = 0;        // In one run, as is the next.
  double added_us = 0;         // The part that no other work hides.
};

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_PLACEMENT_STREAMING_H_

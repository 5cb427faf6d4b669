// Seeded random models with control flow, views and sizes that depend on data.
#ifndef ONNXOPT_TESTS_SUPPORT_RANDOM_GRAPH_H_
#define ONNXOPT_TESTS_SUPPORT_RANDOM_GRAPH_H_

#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "onnxopt/options.h"
#include "onnxopt/tensor.h"

namespace onnxopt {

struct RandomCase {
  std::string graph;  // For ModelFromGraph.
  Options options;    // Targets, pins, streams and the rest, all drawn from the seed.
  int64_t rows = 0;   // The first axis of every input, as the model or `options` may state it.
  bool dynamic = false;
  std::map<std::string, int64_t> columns;  // Of each input.
  // The other inputs, as they start. The last outputs are their next values, in this order.
  std::vector<std::pair<std::string, Dims>> state;
  // If positive, the test is to set a memory limit that leaves out this share of the weights.
  double squeeze = 0;

  // Host tensors of `input_rows` rows, which must be `rows` unless the model is dynamic.
  std::map<std::string, Datum, std::less<>> MakeInputs(uint64_t seed, int64_t input_rows) const;
};

// The same seed gives the same case with every compiler.
RandomCase MakeRandomCase(uint64_t seed);
// A dynamic one of opset 24 for all sizes up to `rows`, mostly with a limit, and with state.
RandomCase MakeRangedCase(uint64_t seed);
// One of either kind with many weights, for one to four GPUs. Its sizes are given.
RandomCase MakeSpreadCase(uint64_t seed);

}  // namespace onnxopt

#endif  // ONNXOPT_TESTS_SUPPORT_RANDOM_GRAPH_H_

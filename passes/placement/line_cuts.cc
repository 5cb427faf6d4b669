// Dynamic programming over the ends of the stages. A stage costs the square of its time over the
// mean time, so that a microsecond of imbalance counts for little while the stages are nearly even.
// That is quadratic in the candidates, so a long line offers only the cheapest cut of each stretch.
#include "passes/placement/line_cuts.h"

#include <algorithm>
#include <limits>

namespace onnxopt {
namespace {

constexpr int kStretches = 400;
// In times the whole line's cost.
constexpr double kCachePenalty = 1e8;
constexpr double kEmptyPenalty = 1e6;
// In times what it takes to stream those bytes.
constexpr double kOverflowPenalty = 1e3;

// What lies before a candidate cut.
struct Prefix {
  int end = 0;
  double us = 0;
  double bytes = 0;
  double stray_us = 0;
  std::vector<double> kept_us;  // By stage: the part of that which pins to it make up.
};

std::vector<bool> ChooseCandidates(absl::Span<const LinePlace> line) {
  const int count = static_cast<int>(line.size());
  std::vector<bool> chosen(count, count <= kStretches);
  if (count <= kStretches) return chosen;
  double all_us = 1e-9;
  double all_bytes = 1e-9;
  for (const LinePlace& place : line) {
    all_us += place.us;
    all_bytes += place.bytes;
  }
  std::vector<int> best(kStretches + 1, -1);
  const auto price = [&](int at) { return std::pair(line[at].caches, line[at].cut_us); };
  double progress = 0;
  int pin_changes = 0;
  for (int at = 0; at < count; ++at) {
    int& rival = best[std::clamp(static_cast<int>(progress * kStretches), 0, kStretches)];
    if (rival < 0 || price(at) < price(rival)) rival = at;
    progress += (line[at].us / all_us + line[at].bytes / all_bytes) / 2;
    if (at > 0 && line[at].pin != line[at - 1].pin) chosen[at] = ++pin_changes <= kStretches;
  }
  for (const int at : best) {
    if (at >= 0) chosen[at] = true;
  }
  return chosen;
}

std::vector<Prefix> FindPrefixes(absl::Span<const LinePlace> line, int stages) {
  const std::vector<bool> candidates = ChooseCandidates(line);
  std::vector<Prefix> prefixes;
  Prefix sum = {.kept_us = std::vector<double>(stages)};
  for (const LinePlace& place : line) {
    if (sum.end == 0 || candidates[sum.end]) prefixes.push_back(sum);
    ++sum.end;
    sum.us += place.us;
    sum.bytes += place.bytes;
    sum.stray_us += place.stray_us;
    if (place.pin) sum.kept_us[*place.pin] += place.stray_us;
  }
  prefixes.push_back(std::move(sum));
  return prefixes;
}

}  // namespace

std::vector<int> CutLine(absl::Span<const LinePlace> line, int stages,
                         absl::Span<const double> room, double copy_gb_per_s) {
  std::vector<int> result(line.size());
  if (stages == 1 || line.empty()) return result;
  const std::vector<Prefix> prefixes = FindPrefixes(line, stages);
  const int count = static_cast<int>(prefixes.size());
  const double us_per_byte = 1e-3 / copy_gb_per_s;
  const double mean_us = std::max(prefixes.back().us / stages, 1e-3);
  const double scale = 1 + prefixes.back().us + prefixes.back().bytes * us_per_byte +
                       std::ranges::max(line, {}, &LinePlace::cut_us).cut_us;
  const auto cost_of = [&](int stage, const Prefix& from, const Prefix& to) {
    if (from.end == to.end) return kEmptyPenalty * scale;
    const double excess = room.empty() ? 0 : std::max(to.bytes - from.bytes - room[stage], 0.0);
    const double overflow_us = excess * us_per_byte;
    const double us = to.us - from.us;
    const double streaming_us = overflow_us * overflow_us / scale;  // Evens out what cannot fit.
    const LinePlace& first = line[from.end];
    return us * us / mean_us + kOverflowPenalty * (overflow_us + streaming_us) + first.cut_us +
           (first.caches > 0 ? kCachePenalty * scale : 0) + (to.stray_us - from.stray_us) -
           (to.kept_us[stage] - from.kept_us[stage]);
  };

  constexpr double kNever = std::numeric_limits<double>::infinity();
  std::vector<double> best(count, kNever);  // By the end of the stages so far.
  best[0] = 0;
  std::vector<std::vector<int>> starts(stages, std::vector<int>(count));
  for (int stage = 0; stage < stages; ++stage) {
    std::vector<double> next(count, kNever);
    for (int to = 0; to < count; ++to) {
      // Of equal choices, that in which the later stages are the empty ones.
      for (int from = to; from >= 0; --from) {
        const double cost = best[from] + cost_of(stage, prefixes[from], prefixes[to]);
        if (!(cost < next[to] * (1 - 1e-14))) continue;
        next[to] = cost;
        starts[stage][to] = from;
      }
    }
    best = std::move(next);
  }
  for (int stage = stages - 1, to = count - 1; stage >= 0; to = starts[stage--][to]) {
    std::fill(result.begin() + prefixes[starts[stage][to]].end, result.begin() + prefixes[to].end,
              stage);
  }
  return result;
}

}  // namespace onnxopt

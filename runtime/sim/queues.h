// The simulated GPU's streams and events, and the order in which their work runs.
#ifndef ONNXOPT_RUNTIME_SIM_QUEUES_H_
#define ONNXOPT_RUNTIME_SIM_QUEUES_H_

#include <chrono>
#include <cstdint>
#include <deque>
#include <functional>
#include <list>
#include <memory>
#include <random>

#include "absl/status/status.h"

namespace onnxopt::sim {

struct Queue;

// One record of an event.
struct Moment {
  Queue* queue = nullptr;
  bool reached = false;
  std::chrono::steady_clock::time_point time;
};

// Exactly one field is set.
struct Work {
  std::function<absl::Status()> run;
  std::shared_ptr<Moment> awaits;
  std::shared_ptr<Moment> reaches;
};

struct Queue {
  std::deque<Work> work;
  absl::Status failure;
  Queue* reports_to = nullptr;  // Takes the failures in its place.
  uint64_t pace = 1;            // How often a random order picks it.
  int gpu = 0;
};

// Runs queued work in an order that streams and events allow. Seed 0 runs only what the host waits
// for, as late as possible; seed 1 runs everything at once; any other draws its order at random.
class Queues {
 public:
  explicit Queues(uint64_t seed) : seed_(seed), random_(seed) {}

  Queue* Create();
  void Destroy(Queue* queue);
  void Push(Queue& queue, Work work);
  void RunUntil(const Moment& moment);
  void Drain(Queue& queue);

 private:
  static bool IsReady(const Queue& queue);
  static void RunNext(Queue& queue);
  bool RunRandom();

  uint64_t seed_;
  std::mt19937_64 random_;
  std::list<Queue> queues_;
};

}  // namespace onnxopt::sim

#endif  // ONNXOPT_RUNTIME_SIM_QUEUES_H_

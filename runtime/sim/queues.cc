#include "runtime/sim/queues.h"

#include <vector>

namespace onnxopt::sim {
namespace {

constexpr uint64_t kLatest = 0;
constexpr uint64_t kEarliest = 1;

}  // namespace

Queue* Queues::Create() {
  // Very uneven paces let one stream run far ahead of another.
  return &queues_.emplace_back(Queue{.pace = uint64_t{1} << random_() % 6});
}

void Queues::Destroy(Queue* queue) {
  Drain(*queue);
  queues_.remove_if([&](const Queue& other) { return &other == queue; });
}

bool Queues::IsReady(const Queue& queue) {
  return !queue.work.empty() && (!queue.work.front().awaits || queue.work.front().awaits->reached);
}

void Queues::RunNext(Queue& queue) {
  const Work work = std::move(queue.work.front());
  queue.work.pop_front();
  if (work.run)
    (queue.reports_to != nullptr ? *queue.reports_to : queue).failure.Update(work.run());
  if (work.reaches) *work.reaches = {nullptr, true, std::chrono::steady_clock::now()};
}

bool Queues::RunRandom() {
  Queue* chosen = nullptr;
  uint64_t total = 0;
  for (Queue& queue : queues_) {
    if (!IsReady(queue)) continue;
    total += queue.pace;
    if (random_() % total < queue.pace) chosen = &queue;
  }
  if (chosen != nullptr) RunNext(*chosen);
  return chosen != nullptr;
}

void Queues::Push(Queue& queue, Work work) {
  queue.work.push_back(std::move(work));
  if (seed_ == kEarliest) RunNext(queue);
  if (seed_ <= kEarliest) return;
  // The seed also sets how far the GPU lags behind the host.
  const uint64_t odds = 2 + seed_ % 7;
  while (random_() % odds == 0 && RunRandom()) {
  }
}

void Queues::RunUntil(const Moment& moment) {
  // A wait is always for something queued before it, so some queue can always advance.
  while (seed_ != kLatest && !moment.reached) RunRandom();
  for (std::vector<const Moment*> needed = {&moment}; !needed.empty();) {
    if (needed.back()->reached) {
      needed.pop_back();
    } else if (Queue& queue = *needed.back()->queue; IsReady(queue)) {
      RunNext(queue);
    } else {
      needed.push_back(queue.work.front().awaits.get());
    }
  }
}

void Queues::Drain(Queue& queue) {
  const auto end = std::make_shared<Moment>(Moment{&queue});
  queue.work.push_back({.reaches = end});
  RunUntil(*end);
}

}  // namespace onnxopt::sim

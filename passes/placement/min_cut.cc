// Two-processor assignment as a minimum cut (Stone, 1977), with the host as the source and the GPU
// as the sink. A net with several readers gets one more vertex for each direction, so that it is
// paid for once (Lawler, 1973). The cut comes from push-relabel (Goldberg and Tarjan, 1988) with a
// queue and periodic exact labels. Augmenting paths would take one search for each distinct path
// length, and a model is mostly one long chain.
#include "passes/placement/min_cut.h"

#include <algorithm>
#include <deque>

namespace onnxopt {
namespace {

constexpr CutCost kInfinite = CutCost{1} << 124;

// The terminals are implicit: a positive balance is flow that has come from the source, and a
// negative one is room left on the way to the sink.
class Network {
 public:
  int AddVertex(CutCost balance = 0) {
    vertices_.push_back({.balance = balance});
    return static_cast<int>(vertices_.size()) - 1;
  }
  void Supply(int vertex, CutCost amount) { vertices_[vertex].balance += amount; }
  void AddArc(int from, int to, CutCost capacity) {
    Link(from, to, capacity);
    Link(to, from, 0);
  }

  // Moves as much flow to the sink as can get there.
  void Saturate() {
    do {
      LabelExactly();
      int64_t budget = std::ssize(vertices_) + std::ssize(arcs_) + 16;
      while (!active_.empty() && budget > 0) {
        const int vertex = active_.front();
        active_.pop_front();
        budget -= Discharge(vertex);
      }
    } while (!active_.empty());
    LabelExactly();
  }
  bool ReachesSink(int vertex) const { return vertices_[vertex].label < unreachable(); }

 private:
  struct Vertex {
    CutCost balance = 0;
    int first_arc = -1;
    int current_arc = -1;
    int label = 0;  // At most the distance to a vertex with a negative balance.
  };
  // Arcs 2k and 2k+1 are each other's reverse.
  struct Arc {
    CutCost room;
    int to;
    int next;
  };

  int unreachable() const { return static_cast<int>(vertices_.size()); }

  void Link(int from, int to, CutCost capacity) {
    arcs_.push_back({capacity, to, vertices_[from].first_arc});
    vertices_[from].first_arc = static_cast<int>(arcs_.size()) - 1;
  }

  // Also queues the farthest vertices first, so that the flow along a chain moves as one wave.
  void LabelExactly() {
    std::vector<int> order;
    for (int index = 0; index < unreachable(); ++index) {
      Vertex& vertex = vertices_[index];
      vertex.current_arc = vertex.first_arc;
      vertex.label = vertex.balance < 0 ? 0 : unreachable();
      if (vertex.balance < 0) order.push_back(index);
    }
    active_.clear();
    for (size_t position = 0; position < order.size(); ++position) {
      const Vertex& vertex = vertices_[order[position]];
      if (vertex.balance > 0) active_.push_front(order[position]);
      for (int arc = vertex.first_arc; arc >= 0; arc = arcs_[arc].next) {
        const int from = arcs_[arc].to;
        if (arcs_[arc ^ 1].room == 0 || ReachesSink(from)) continue;
        vertices_[from].label = vertex.label + 1;
        order.push_back(from);
      }
    }
  }

  // Returns the number of arcs that it looked at.
  int64_t Discharge(int index) {
    Vertex& vertex = vertices_[index];
    int64_t steps = 0;
    for (; vertex.balance > 0 && ReachesSink(index); ++steps) {
      if (vertex.current_arc < 0) {
        vertex.current_arc = vertex.first_arc;
        vertex.label = unreachable();
        for (int arc = vertex.first_arc; arc >= 0; arc = arcs_[arc].next, ++steps) {
          if (arcs_[arc].room == 0) continue;
          vertex.label = std::min(vertex.label, vertices_[arcs_[arc].to].label + 1);
        }
        continue;
      }
      Arc& arc = arcs_[vertex.current_arc];
      Vertex& next = vertices_[arc.to];
      if (arc.room == 0 || next.label + 1 != vertex.label) {
        vertex.current_arc = arc.next;
        continue;
      }
      const CutCost amount = std::min(vertex.balance, arc.room);
      arc.room -= amount;
      arcs_[vertex.current_arc ^ 1].room += amount;
      vertex.balance -= amount;
      if (next.balance <= 0 && next.balance + amount > 0) active_.push_back(arc.to);
      next.balance += amount;
    }
    return steps;
  }

  std::vector<Vertex> vertices_;
  std::vector<Arc> arcs_;
  std::deque<int> active_;
};

// Makes `cost` due when the net's writer is on `home` and any of its readers is not. The two
// directions mirror each other: arcs and balances point from the host to the GPU.
void AddCrossing(const CutProblem& problem, const CutProblem::Net& net, Side home, CutCost cost,
                 Network& network) {
  const std::optional<Side> writer = problem.vertices[net.writer].fixed;
  if (cost == 0 || writer.value_or(home) != home) return;
  const CutCost toward_home = home == Side::kHost ? cost : -cost;
  const auto add_arc = [&](int near, int far, CutCost capacity) {
    home == Side::kHost ? network.AddArc(near, far, capacity) : network.AddArc(far, near, capacity);
  };

  absl::InlinedVector<int, 2> undecided;
  for (const int reader : net.readers) {
    const std::optional<Side> side = problem.vertices[reader].fixed;
    if (side.value_or(home) != home) {
      if (!writer) network.Supply(net.writer, -toward_home);
      return;
    }
    if (!side && reader != net.writer) undecided.push_back(reader);
  }
  if (undecided.empty()) return;
  int any_reader = undecided.front();
  if (undecided.size() > 1) {
    any_reader = network.AddVertex();
    for (const int reader : undecided) add_arc(any_reader, reader, kInfinite);
  }
  writer ? network.Supply(any_reader, toward_home) : add_arc(net.writer, any_reader, cost);
}

}  // namespace

std::vector<Side> CutProblem::Solve() const {
  Network network;
  for (const Vertex& vertex : vertices) {
    network.AddVertex(vertex.fixed ? 0 : vertex.on_gpu - vertex.on_host);
  }
  for (const Net& net : nets) {
    AddCrossing(*this, net, Side::kHost, net.upload, network);
    AddCrossing(*this, net, Side::kGpu, net.download, network);
  }
  network.Saturate();
  std::vector<Side> sides(vertices.size());
  for (int index = 0; index < std::ssize(vertices); ++index) {
    sides[index] =
        vertices[index].fixed.value_or(network.ReachesSink(index) ? Side::kGpu : Side::kHost);
  }
  return sides;
}

CutCost CutProblem::CostOf(const std::vector<Side>& sides) const {
  CutCost total = 0;
  for (size_t index = 0; index < vertices.size(); ++index) {
    total += sides[index] == Side::kHost ? vertices[index].on_host : vertices[index].on_gpu;
  }
  for (const Net& net : nets) {
    const Side home = sides[net.writer];
    if (std::ranges::any_of(net.readers, [&](int reader) { return sides[reader] != home; })) {
      total += home == Side::kHost ? net.upload : net.download;
    }
  }
  return total;
}

}  // namespace onnxopt

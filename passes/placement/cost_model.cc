#include "passes/placement/cost_model.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "ir/support/text.h"
#include "onnxopt/cost.h"
#include "onnxopt/op.h"
#include "passes/fusion/chains.h"

namespace onnxopt {
namespace {

constexpr double kDefaultTrips = 10;
// Exporters give a while loop the largest integer as its trip count.
constexpr double kMostCredibleTrips = 1e6;
// The share of a device's peak that anything but a matrix product or a convolution reaches.
constexpr double kSparseEfficiency = 0.25;
// A view on the host is bookkeeping. That it is not free keeps views among GPU nodes on the GPU.
constexpr double kHostViewShare = 0.1;

double Busy(const Node& node, const Work& work, const DeviceCosts& device, const Shapes& shapes) {
  const bool in_halves = node.output() != nullptr && BitWidth(shapes[*node.output()].dtype) == 16;
  const double efficiency = !work.dense ? kSparseEfficiency : in_halves ? device.half_speedup : 1;
  return std::max(work.flops / (device.gflops * efficiency), work.bytes / device.gb_per_s) / 1e3;
}

double Time(const Node& node, const DeviceCosts& device, const Shapes& shapes) {
  const Work work = EstimateWork(node, shapes);
  return device.launch_us * work.steps + (work.dense ? device.product_us : 0) +
         Busy(node, work, device, shapes);
}

}  // namespace

bool MayJoinKernel(const Node& node, const Shapes& shapes) {
  if (!IsPointwise(node, shapes) && !HasTrait(node, kOnlyMoves) && !node.Is("Softmax"))
    return false;
  if (node.output() == nullptr || shapes[*node.output()].size_depends_on_data()) return false;
  return std::ranges::any_of(node.inputs(), [&](const Value* input) {
    return input && input->producer() && shapes[*input].source == Source::kData;
  });
}

double CostModel::Floor(const Node& node) const {
  if (IsCopy(node)) return Floor(*node.input(0));
  const DeviceCosts& device = node.plan.side == Side::kGpu ? costs_.gpu : costs_.host;
  return Busy(node, EstimateWork(node, shapes_), device, shapes_);
}

double CostModel::OnHost(const Node& node) const {
  if (IsControlFlow(node)) return 0;
  if (IsView(node)) return costs_.host.launch_us * kHostViewShare;
  return Time(node, costs_.host, shapes_);
}

double CostModel::OnGpu(const Node& node, const DeviceCosts& gpu) const {
  if (IsControlFlow(node) || IsView(node)) return 0;
  // Only the host knows a shape, so it has to send it.
  const double sending = IsShapeOnlySlot(node, 0) ? costs_.host.launch_us + costs_.copy_us : 0;
  return Time(node, gpu, shapes_) * (MayJoinKernel(node, shapes_) ? gpu.fused_share : 1) + sending;
}

double CostModel::Floor(const Value& copied) const {
  return EstimateBytes(shapes_[copied]) / costs_.copy_gb_per_s / 1e3;
}

std::optional<double> CostModel::TripCount(const Node& node) const {
  std::optional<Dim> trips;
  if (node.Is("Loop") && node.input(0) != nullptr) {
    const std::optional<Shape>& elements = shapes_[*node.input(0)].elements;
    if (elements && elements->size() == 1) trips = elements->front();
  } else if (node.Is("Scan") && node.num_inputs() > 0 && node.inputs().back() != nullptr) {
    const std::optional<Shape>& shape = shapes_[*node.inputs().back()].shape;
    const absl::Span<const int64_t> axes = node.GetInts("scan_input_axes");
    const int64_t rank = shape ? std::ssize(*shape) : 0;
    const int64_t axis = axes.empty() ? static_cast<int>(node.opset() < 9) : axes.back();
    if (-rank <= axis && axis < rank) trips = (*shape)[axis < 0 ? axis + rank : axis];
  }
  if (!trips || trips->depends_on_data()) return std::nullopt;
  const double count = EstimateSize(*trips);
  return count <= kMostCredibleTrips ? std::optional(std::max(count, 1.0)) : std::nullopt;
}

double CostModel::BodyRuns(const Node& node) const {
  return node.Is("If") ? 0.5 : TripCount(node).value_or(kDefaultTrips);
}

double CostModel::Runs(const Graph& graph) const {
  double runs = 1;
  for (const Node* node = graph.parent(); node != nullptr; node = node->graph().parent()) {
    runs *= BodyRuns(*node);
  }
  return runs;
}

std::vector<std::string> CostModel::Assumptions(const Model& model) const {
  std::vector<std::string> axes;
  std::set<std::string> seen;
  for (const Value* input : model.graph().inputs()) {
    const std::optional<Shape>& shape = shapes_[*input].shape;
    if (input->is_weight() || !shape) continue;
    for (const Dim& dim : *shape) {
      if (dim.is_constant()) continue;
      const bool declared = input->type.shape && input->type.shape->size() == shape->size();
      const auto name = declared ? (*input->type.shape)[&dim - shape->data()].name : std::nullopt;
      std::string axis =
          absl::StrCat(Printable(name.value_or(dim.ToString())), "=", EstimateSize(dim));
      if (seen.insert(axis).second) axes.push_back(std::move(axis));
    }
  }
  bool branches = false;
  bool loops = false;
  bool sizes = false;
  ForEachNode(model.graph(), [&](const Node& node) {
    branches |= node.Is("If");
    loops |= !node.subgraphs().empty() && !node.Is("If") && !TripCount(node);
    for (const Value* output : node.outputs()) {
      sizes |= output != nullptr && shapes_[*output].size_depends_on_data();
    }
  });

  std::vector<std::string> assumptions;
  if (!axes.empty()) assumptions.push_back(absl::StrJoin(axes, ", "));
  if (sizes) assumptions.push_back(absl::StrCat("a size that depends on data is ", kGuessedSize));
  if (loops) assumptions.push_back(absl::StrCat("an open loop runs ", kDefaultTrips, " times"));
  if (branches) assumptions.emplace_back("each branch of an If runs half the time");
  return assumptions;
}

bool RunsOnceABinding(const Node& node, const Shapes& symbolic) {
  return node.graph().parent() == nullptr && node.subgraphs().empty() &&
         std::ranges::all_of(node.outputs(), [&](const Value* output) {
           return output == nullptr || symbolic[*output].source != Source::kData;
         });
}

}  // namespace onnxopt

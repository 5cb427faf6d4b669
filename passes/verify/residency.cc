#include "passes/verify/residency.h"

#include <algorithm>
#include <map>
#include <string>
#include <string_view>

#include "ir/core/plan_metadata.h"
#include "ir/ops/state.h"
#include "onnxopt/op.h"
#include "onnxopt/status.h"
#include "passes/planning/binding.h"

namespace onnxopt {
namespace {

std::string_view Name(Side side) { return side == Side::kGpu ? "the GPU" : "the host"; }
Access ReadOn(Side side) { return side == Side::kGpu ? Access::kGpu : Access::kHost; }

// Ends each message of a fault that no single edit is sure to mend.
constexpr char kWayOut[] = "; mend the plan, or strip it and lower the model again";

std::string Who(const Node& node) {
  if (!node.is_return()) return node.Describe();
  const Node* parent = node.graph().parent();
  return parent == nullptr ? "the main graph" : absl::StrCat("a graph of ", parent->Describe());
}

absl::Status CheckReads(const Node& node) {
  if (std::ssize(node.plan.reads) != node.num_inputs()) {
    return Invalid(Who(node), " does not say where it reads each input", kWayOut);
  }
  for (int slot = 0; slot < node.num_inputs(); ++slot) {
    const Value* value = node.input(slot);
    if (value == nullptr) continue;
    const Access access = node.plan.reads[slot];
    if (access == Access::kShape) {
      if (IsHostWait(node) || (!node.is_return() && IsShapeOnlySlot(node, slot))) continue;
      return Invalid(Who(node), " needs the bytes of '", value->name,
                     "', but is planned to read only its shape", kWayOut);
    }
    if (!value->is_weight() && access != ReadOn(value->plan.side)) {
      return Invalid(Who(node), " reads '", value->name, "' on ",
                     Name(access == Access::kGpu ? Side::kGpu : Side::kHost), ", but it lives on ",
                     Name(value->plan.side), "; a copy is missing");
    }
    if (access != Access::kGpu) continue;
    // Only a node that hands values on has slots on GPUs other than its own.
    const int gpu = node.plan.GpuOf(slot);
    if (gpu != node.plan.gpu && !node.is_return() && !IsControlFlow(node)) {
      return Invalid(Who(node), " runs on GPU ", node.plan.gpu, ", but reads '", value->name,
                     "' on GPU ", gpu, kWayOut);
    }
    if (!value->is_weight() && gpu != value->plan.gpu) {
      return Invalid(Who(node), " reads '", value->name, "' on GPU ", gpu, ", but it lives on GPU ",
                     value->plan.gpu, "; a copy is missing");
    }
  }
  return absl::OkStatus();
}

// A stream serves one GPU, and stream 0, where a run begins, the first.
absl::Status CheckStreams(const Model& model) {
  std::map<int, int> gpus = {{0, 0}};
  absl::Status status;
  ForEachNode(model.graph(), [&](const Node& node) {
    const int stream = node.plan.stream.value_or(kHostStream);
    if (stream == kHostStream) return;
    const int gpu = gpus.try_emplace(stream, node.plan.gpu).first->second;
    if (gpu == node.plan.gpu) return;
    status.Update(Invalid(node.Describe(), " runs on GPU ", node.plan.gpu, ", but its stream ",
                          stream, " is one of GPU ", gpu, kWayOut));
  });
  return status;
}

absl::Status CheckWrites(const Node& node, Side side) {
  for (const Value* output : node.outputs()) {
    if (output != nullptr && output->plan.side != side) {
      return Invalid(node.Describe(), " writes '", output->name, "' on ", Name(side),
                     ", but it lives on ", Name(output->plan.side), kWayOut);
    }
    if (output != nullptr && side == Side::kGpu && output->plan.gpu != node.plan.gpu &&
        !IsPeerCopy(node)) {
      return Invalid(node.Describe(), " writes '", output->name, "' on GPU ", node.plan.gpu,
                     ", but it lives on GPU ", output->plan.gpu, kWayOut);
    }
  }
  return absl::OkStatus();
}

bool ReadsOn(const Node& node, int slot, Side side) {
  return node.input(slot) == nullptr || node.plan.reads[slot] == ReadOn(side);
}

// In the memory where `value` lives.
bool ReadsBeside(const Node& node, int slot, const Value& value) {
  return ReadsOn(node, slot, value.plan.side) &&
         (node.input(slot) == nullptr || value.plan.side == Side::kHost ||
          node.plan.GpuOf(slot) == value.plan.gpu);
}

absl::Status CheckPlainNode(const Node& node, Side side) {
  if (side != node.plan.side || (IsCopy(node) && side == Side::kHost)) {
    return Invalid(node.Describe(), " stands on a stream of ", Name(side), ", but is placed on ",
                   Name(side == Side::kGpu ? Side::kHost : Side::kGpu), "; give it ",
                   side == Side::kGpu ? "the host's stream" : "a GPU stream");
  }
  if (IsHostWait(node) &&
      (side == Side::kGpu || (node.output() != nullptr && !node.output()->uses().empty()))) {
    return Invalid(node.Describe(), " must stand on the host and have no reader", kWayOut);
  }
  if (IsCopy(node) || IsView(node)) {
    const Side from = IsUpload(node) ? Side::kHost : side;
    if (node.input(0) == nullptr || node.output() == nullptr || !ReadsOn(node, 0, from)) {
      return Invalid(node.Describe(), " must read a value on ", Name(from), kWayOut);
    }
  }
  if (side == Side::kHost && std::ranges::count(node.plan.reads, Access::kGpu) > 0) {
    return Invalid(node.Describe(), " runs on the host, but reads GPU memory; a copy is missing");
  }
  return CheckWrites(node, IsDownload(node) ? Side::kHost : side);
}

// If, Loop and Scan move no data between the sides.
absl::Status CheckControlFlow(const Node& node, const Graph& body) {
  const Node& end = body.return_node();
  auto disagree = [&](const Value& value, std::string_view other) {
    return Invalid(node.Describe(), " moves no data, but '", value.name, "' and ", other,
                   " are not on one side; a copy is missing");
  };
  const bool is_loop = node.Is("Loop");
  // Where the slots, the body's inputs and its outputs begin to match the node's results.
  const int body_inputs = static_cast<int>(body.inputs().size());
  const int first_slot = is_loop ? 2 : std::max(0, node.num_inputs() - body_inputs);
  const int first_input = is_loop ? 2 : 0;
  const int first_output = is_loop ? 1 : 0;
  for (int slot = 0; slot < first_slot; ++slot) {
    if (!ReadsOn(node, slot, Side::kHost)) return disagree(*node.input(slot), "the host");
  }
  if (is_loop && !ReadsOn(end, 0, Side::kHost)) return disagree(*end.input(0), "the host");
  const int64_t carried = body_inputs - (is_loop ? 2 : node.GetInt("num_scan_inputs", 0));
  for (int i = -first_input; i + first_input < body_inputs; ++i) {
    const Value& input = *body.inputs()[i + first_input];
    if (i < 0) {
      if (input.plan.side != Side::kHost) return disagree(input, "the host");
    } else if (!ReadsBeside(node, first_slot + i, input)) {
      return disagree(input, "its initial value");
    } else if (i < carried && !ReadsBeside(end, first_output + i, input)) {
      return disagree(input, "its next value");
    }
  }
  for (const Value* result : node.outputs()) {
    if (result != nullptr && !ReadsBeside(end, first_output + result->output_index(), *result)) {
      return disagree(*result, "the value that is returned for it");
    }
  }
  return absl::OkStatus();
}

absl::Status CheckAlias(const Value& value, const Shapes& shapes) {
  const Value* source = value.plan.alias_of;
  if (source == nullptr) return absl::OkStatus();
  auto refuse = [&](const auto&... why) {
    return Invalid("'", value.name, "' cannot be an alias of '", source->name, "': ", why...,
                   "; give it bytes of its own");
  };
  const Node* node = value.producer();
  if (source == rows::CacheOf(value)) {
    const bool is_state = rows::MayTakeCache(value) && source->plan.alias_of != nullptr &&
                          value.plan.side == Side::kGpu;
    return is_state ? absl::OkStatus()
                    : refuse("that is no state on the GPU that it alone changes");
  }
  if (node == nullptr || value.output_index() != 0) return refuse("it is no node's first output");
  const auto slot =
      static_cast<int>(std::ranges::find(node->inputs(), source) - node->inputs().begin());
  if (slot == node->num_inputs()) return refuse(node->Describe(), " does not read that value");
  if (!ReadsBeside(*node, slot, value)) return refuse("they are not in one memory");
  if (value.plan.layout != source->plan.layout) return refuse("their layouts differ");
  const Fact& to = shapes[value];
  const Fact& from = shapes[*source];
  if (!to.is_tensor() || !from.is_tensor() || BitWidth(to.dtype) == 0) {
    return refuse("they are not known to be tensors of numbers");
  }
  if (IsView(*node) && slot == 0) return absl::OkStatus();
  if (!MayWorkInPlace(*node, slot)) {
    return refuse(node->Describe(), " is no view and cannot work in place");
  }
  if (!to.shape.has_value() || to.shape != from.shape ||
      BitWidth(to.dtype) != BitWidth(from.dtype)) {
    return refuse(to.ToString(), " and ", from.ToString(), " may differ in size");
  }
  return absl::OkStatus();
}

// `host_bound` is the enclosing node that stands on the host's stream, if any.
absl::Status CheckGraph(const Graph& graph, const Node* host_bound, const Shapes& shapes) {
  auto needs_stream = [&](const Node& holder) {
    return Invalid(
        holder.Describe(),
        " stands on the host's stream, but has GPU work or GPU values; give it a GPU stream");
  };
  RETURN_IF_ERROR(CheckReads(graph.return_node()));
  for (const Value* input : graph.inputs()) RETURN_IF_ERROR(CheckAlias(*input, shapes));
  for (const Value* weight : graph.initializers()) RETURN_IF_ERROR(CheckAlias(*weight, shapes));
  for (const Node& node : graph.nodes()) {
    const int stream = node.plan.stream.value_or(kMaxStreams);
    if (stream < kHostStream || stream >= kMaxStreams) {
      return Invalid(node.Describe(), " needs the host or a stream below ", kMaxStreams, kWayOut);
    }
    const Side side = stream == kHostStream ? Side::kHost : Side::kGpu;
    if (host_bound != nullptr && side == Side::kGpu) return needs_stream(*host_bound);
    RETURN_IF_ERROR(CheckReads(node));
    if (!IsControlFlow(node)) {
      RETURN_IF_ERROR(CheckPlainNode(node, side));
    } else if (side == Side::kHost && (!CheckWrites(node, side).ok() ||
                                       std::ranges::count(node.plan.reads, Access::kGpu) > 0)) {
      return needs_stream(node);
    }
    for (const Graph* body : node.subgraphs()) {
      RETURN_IF_ERROR(CheckGraph(
          *body, side == Side::kHost && IsControlFlow(node) ? &node : host_bound, shapes));
      if (IsControlFlow(node)) RETURN_IF_ERROR(CheckControlFlow(node, *body));
    }
    for (const Value* output : node.outputs()) {
      if (output != nullptr) RETURN_IF_ERROR(CheckAlias(*output, shapes));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckResidency(const Model& model, const Shapes& symbolic) {
  RETURN_IF_ERROR(CheckGpuNumbers(model));
  RETURN_IF_ERROR(CheckGraph(model.graph(), nullptr, symbolic));
  return CheckStreams(model);
}

}  // namespace onnxopt

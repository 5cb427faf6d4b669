#include "tests/fuzz/targets.h"

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "ir/core/npy.h"
#include "ir/core/plan_metadata.h"
#include "onnxopt/io.h"
#include "onnxopt/pass.h"
#include "onnxopt/report.h"
#include "onnxopt/status.h"
#include "onnxopt/target.h"
#include "tools/pack_buffers/buffer_table.h"

namespace onnxopt {
namespace {

// It has its copies already, and corpus/plan/seed is a plan for it.
constexpr char kModel[] = R"(<ir_version: 10, opset_import: ["" : 18, "onnxopt" : 1]>
g (float[n] x, bool c) => (float[n] y) {
  [up] xg = onnxopt.MemcpyFromHost(x)
  [relu] a = Relu(xg)
  [choose] b = If<then_branch = t () => (float[n] p) { [neg] p = Neg(a) },
                  else_branch = e () => (float[n] q) { [abs] q = Abs(a) }>(c)
  [down] bh = onnxopt.MemcpyToHost(b)
  [sin] y = Sin(bh)
})";

constexpr char kPlainModel[] = R"(<ir_version: 10, opset_import: ["" : 18]>
g (float[1, 1, n, 4] x) => (float[1, 1, ?, ?] y) <float[4] scales = {1, 1, 2, 2}> {
  a = Relu(x)
  y = Resize<mode = "linear">(a, , scales)
})";

absl::Status RunPasses(std::string_view text, Model& model, PassContext& context) {
  ASSIGN_OR_RETURN(const Pipeline pipeline, Pipeline::Parse(text));
  return pipeline.Run(model, context);
}

// What imports is lowered too, since passes meet every malformed node that import lets through.
absl::Status FuzzModel(std::string_view bytes) {
  ASSIGN_OR_RETURN(const auto model, ParseModel(bytes));
  PrintModel(*model);
  for (const char* target : {"hip-amd", "cuda"}) {
    const std::unique_ptr<Model> copy = model->Clone();
    PassContext context({.targets = {target}, .placement = Placement::kGpuFirst, .streams = 2});
    RETURN_IF_ERROR(Lower(*copy, context));
    RETURN_IF_ERROR(JsonReport(*copy, context).status());
  }
  return absl::OkStatus();
}

// Each line is "OWNER KEY VALUE". Owner 0 is the model; graphs and nodes follow in order.
absl::Status FuzzPlan(std::string_view text) {
  static const std::unique_ptr<Model> kBase = *ParseModel(kModel);
  const std::unique_ptr<Model> model = kBase->Clone();
  std::vector<Annotations*> owners = {&model->annotations};
  ForEachGraph(model->graph(), [&](Graph& graph) {
    owners.push_back(&graph.annotations);
    for (Node& node : graph.nodes()) owners.push_back(&node.annotations);
  });
  for (const std::string_view line : absl::StrSplit(text, '\n')) {
    const std::vector<std::string> words = absl::StrSplit(line, absl::MaxSplits(' ', 2));
    size_t owner = 0;
    if (words.size() != 3 || !absl::SimpleAtoi(words[0], &owner)) continue;
    owners[owner % owners.size()]->metadata.emplace_back("onnxopt." + words[1], words[2]);
  }
  RETURN_IF_ERROR(DecodePlan(*model));
  PassContext context;
  RETURN_IF_ERROR(RunPasses("verify-plan", *model, context));
  return JsonReport(*model, context).status();
}

absl::Status FuzzPipeline(std::string_view text) {
  static const std::unique_ptr<Model> kBase = *ParseModel(kPlainModel);
  Pin::Parse(text).status().IgnoreError();
  IoRule::Parse(text).status().IgnoreError();
  PassContext context;
  return RunPasses(text, *kBase->Clone(), context);
}

absl::Status FuzzTargetFile(std::string_view json) {
  static const std::unique_ptr<Model> kBase = *ParseModel(kPlainModel);
  ASSIGN_OR_RETURN(const auto target, Target::Parse(json));
  PassContext context({.targets = {target->name()}, .placement = Placement::kMinCost});
  context.AddTarget(target);
  return Lower(*kBase->Clone(), context);
}

absl::Status FuzzNpy(std::string_view bytes) {
  ASSIGN_OR_RETURN(const Tensor tensor, DecodeNpy(bytes));
  return EncodeNpy(tensor).status();
}

absl::Status FuzzCsv(std::string_view bytes) {
  ASSIGN_OR_RETURN(const BufferTable table, BufferTable::Parse(std::string(bytes)));
  ASSIGN_OR_RETURN(const Packing packing, Packer({.max_steps = 1000}).Pack(table.problem));
  table.Format(packing);
  return absl::OkStatus();
}

constexpr FuzzTarget kTargets[] = {
    {"model", FuzzModel},       {"plan", FuzzPlan}, {"pipeline", FuzzPipeline},
    {"target", FuzzTargetFile}, {"npy", FuzzNpy},   {"csv", FuzzCsv},
};

}  // namespace

absl::Span<const FuzzTarget> FuzzTargets() { return kTargets; }

}  // namespace onnxopt

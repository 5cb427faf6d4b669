// The JSON report, and the page that draws it.
#include <algorithm>

#include "absl/strings/str_replace.h"
#include "ir/embedded.h"
#include "ir/status.h"
#include "ir/traits.h"
#include "onnxopt/report.h"
#include "passes/report/json_writer.h"
#include "passes/report/regions.h"
#include "passes/report/text_report.h"

namespace onnxopt {

absl::Span<const EmbeddedFile> ReportPageFiles();

namespace {

constexpr std::string_view kSpaceNames[] = {"host", "pinned", "gpu"};
constexpr std::string_view kCopyKinds[] = {"inner", "input", "output"};

template <typename Named>
std::string_view NameOf(const Named* named) {
  return named != nullptr ? std::string_view(named->name) : "";
}

class ReportWriter {
 public:
  explicit ReportWriter(const PlanView& view)
      : view_(view), regions_(FindRegions(view)), order_(view) {}

  std::string Write() && {
    const Model& model = *view_.model;
    const std::vector<Cause> causes = FindCauses(view_);
    json_.Open('{');
    json_.Key("format").Integer(1);
    json_.Key("estimated_us").Number(model.plan.estimated_us);
    json_.Key("model").String(model.graph().name);
    Strings("targets", model.plan.targets);
    Strings("assumptions", view_.costs().Assumptions(model));
    json_.Key("summary").Open('{');
    for (const auto& [label, line] : SummaryLines(view_, causes)) json_.Key(label).String(line);
    json_.Close('}');
    json_.Key("causes").List(causes, [&](const Cause& cause) { WriteCause(cause); });
    Strings("capture_blockers", FindCaptureBlockers(view_));
    json_.Key("nodes").List(view_.nodes, [&](const Node* node) { WriteNode(*node); });
    json_.Key("copies").List(view_.copies, [&](const CopyView& copy) { WriteCopy(copy); });
    json_.Key("buffers").List(view_.nodes, [&](const Node* node) {
      for (const Value* output : node->outputs()) {
        if (output != nullptr) WriteBuffer(*output);
      }
    });
    json_.Key("input_buffers").Open('[');
    ForEachGraph(model.graph(), [&](const Graph& graph) {
      for (const Value* input : graph.inputs()) {
        if (view_.binding && (*view_.binding)[*input].offset) WriteBuffer(*input);
      }
    });
    json_.Close(']');
    WriteMemory();
    json_.Close('}');
    return std::move(json_).Finish();
  }

 private:
  void Strings(std::string_view key, const std::vector<std::string>& strings) {
    json_.Key(key).List(strings, [&](const std::string& text) { json_.String(text); });
  }
  template <typename Items>
  void Names(std::string_view key, const Items& items) {
    json_.Key(key).List(items, [&](const auto* item) { json_.String(NameOf(item)); });
  }
  void Region(std::string_view key, const Node* node) {
    json_.Key(key).Integer(node != nullptr ? regions_[node->id()] : -1);
  }

  void WriteCause(const Cause& cause) {
    json_.Open('{');
    json_.Key("cause").String(cause.text);
    json_.Key("estimated_us").Number(cause.estimated_us);
    json_.Key("copies").Integer(cause.copies.count);
    json_.Key("bytes").Integer(cause.copies.bytes);
    json_.Key("unsized").Integer(cause.copies.unsized);
    json_.Key("loop_depth").Integer(cause.copies.loop_depth);
    json_.Key("remedy").String(cause.remedy);
    Names("nodes", cause.nodes);
    Names("followers", cause.followers);
    json_.Close('}');
  }

  // An input that one slot reads in full is not among these, whatever its other slots do.
  static std::vector<const Value*> ShapeOnlyInputs(const Node& node) {
    std::vector<const Value*> values;
    for (const bool shape_only : {true, false}) {
      for (int slot = 0; slot < std::ssize(node.plan.reads); ++slot) {
        const Value* input = node.input(slot);
        if (input == nullptr || (node.plan.reads[slot] == Access::kShape) != shape_only) continue;
        std::erase(values, input);
        if (shape_only) values.push_back(input);
      }
    }
    return values;
  }

  void WriteNode(const Node& node) {
    const std::optional<int> stream = node.plan.stream;
    json_.Open('{');
    json_.Key("name").String(node.name);
    json_.Key("op").String(node.op);
    json_.Key("graph").String(node.graph().parent() != nullptr ? node.graph().name : "");
    json_.Key("target").StringOrNull(node.plan.target);
    json_.Key("stream");
    stream ? json_.String(stream == kHostStream ? "host" : absl::StrCat("gpu", *stream))
           : json_.Null();
    Names("waits", node.plan.waits);
    Names("inputs", node.inputs());
    Names("outputs", node.outputs());
    Names("shape_only", ShapeOnlyInputs(node));
    json_.Key("reason").String(node.plan.reason);
    Region("region", &node);
    if (!node.subgraphs().empty()) Names("graphs", node.subgraphs());
    json_.Close('}');
  }

  void WriteCopy(const CopyView& copy) {
    json_.Open('{');
    json_.Key("node").String(copy.node->name);
    json_.Key("value").String(copy.node->input(0)->name);
    json_.Key("direction").String(IsUpload(*copy.node) ? "from_host" : "to_host");
    json_.Key("kind").String(kCopyKinds[static_cast<int>(copy.kind)]);
    json_.Key("bytes").Integer(copy.bytes);
    json_.Key("loop_depth").Integer(copy.loop_depth);
    json_.Key("cause").StringOrNull(NameOf(copy.cause()));
    Region("from_region", copy.writer);
    Region("to_region", copy.reader);
    json_.Close('}');
  }

  void WriteBuffer(const Value& value) {
    Buffer buffer;
    if (view_.binding) {
      buffer = (*view_.binding)[value];
    } else {
      buffer.space = value.plan.side == Side::kGpu ? Space::kGpu : Space::kHost;
      buffer.bytes = (*view_.shapes)[value].byte_size();
    }
    json_.Open('{');
    json_.Key("value").String(value.name);
    json_.Key("space").String(kSpaceNames[static_cast<int>(buffer.space)]);
    json_.Key("offset").Integer(buffer.offset);
    json_.Key("bytes").Integer(buffer.bytes);
    json_.Key("alias_of").StringOrNull(NameOf(value.plan.alias_of));
    json_.Key("type").String((*view_.shapes)[value].ToString());
    const auto [first, last] = order_.LiveRange(value);
    json_.Key("live").List(std::array{first, last}, [&](int position) { json_.Integer(position); });
    json_.Close('}');
  }

  void WriteMemory() {
    json_.Key("memory").Open('{');
    for (const Space space : {Space::kGpu, Space::kHost, Space::kPinned}) {
      const auto field = [&](std::string_view key, int64_t bytes) {
        view_.binding ? json_.Key(key).Integer(bytes) : json_.Key(key).Null();
      };
      // A binding counts the workspaces in its arena. Here they stand apart, so that the other
      // figures follow from the listed buffers alone.
      const MemoryUse use = view_.binding ? (*view_.binding)[space] : MemoryUse();
      const bool has_workspace =
          space == Space::kGpu && view_.binding && !view_.binding->workspace_offsets.empty();
      const int64_t workspace =
          has_workspace ? use.arena_bytes - view_.binding->workspace_offsets.front() : 0;
      json_.Key(kSpaceNames[static_cast<int>(space)]).Open('{');
      field("arena_bytes", use.arena_bytes - workspace);
      field("lower_bound_bytes", use.lower_bound_bytes - workspace);
      field("unshared_bytes", use.unshared_bytes - workspace);
      field("weight_bytes", use.weight_bytes);
      field("workspace_bytes", workspace);
      json_.Close('}');
    }
    json_.Close('}');
  }

  const PlanView& view_;
  std::vector<std::optional<int>> regions_;
  IssueOrder order_;
  JsonWriter json_;
};

std::string_view PageFile(std::string_view name) {
  return std::ranges::find(ReportPageFiles(), name, &EmbeddedFile::name)->text;
}

}  // namespace

absl::StatusOr<std::string> JsonReport(const Model& model, PassContext& context) {
  ASSIGN_OR_RETURN(const PlanView view, PlanView::Of(model, context));
  return ReportWriter(view).Write();
}

absl::StatusOr<std::string> HtmlReport(const Model& model, PassContext& context) {
  ASSIGN_OR_RETURN(const std::string json, JsonReport(model, context));
  // One pass over the template, so a name that spells a marker stays as it is.
  return absl::StrReplaceAll(
      PageFile("page.html"),
      {{"@STYLE@", PageFile("page.css")}, {"@SCRIPT@", PageFile("page.js")}, {"@REPORT@", json}});
}

}  // namespace onnxopt

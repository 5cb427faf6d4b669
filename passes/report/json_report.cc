// The JSON report, and the page that draws it.
#include <algorithm>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <numeric>

#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "ir/core/plan_metadata.h"
#include "ir/onnx/model_files.h"
#include "ir/support/embedded.h"
#include "ir/support/text.h"
#include "ir/support/utf8.h"
#include "onnxopt/op.h"
#include "onnxopt/report.h"
#include "onnxopt/status.h"
#include "passes/report/regions.h"
#include "passes/report/text_report.h"

namespace onnxopt {

absl::Span<const EmbeddedFile> ReportPageFiles();

namespace {

constexpr std::string_view kCopyKinds[] = {"inner", "input", "output", "weight", "peer"};

using Json = nlohmann::ordered_json;

// JSON holds only Unicode, so a byte that is no part of UTF-8 becomes the four characters \xNN.
// These setters reuse the memory that `json` has, since a large table's time goes into allocation.
void SetText(Json& json, std::string_view text) {
  if (!json.is_string()) json = "";
  auto& valid = json.get_ref<std::string&>();
  if (std::ranges::all_of(text, [](unsigned char byte) { return byte < 0x80; })) {
    valid = text;
    return;
  }
  valid.clear();
  while (!text.empty()) {
    const size_t length = DecodeUtf8(text).length;
    if (length == 0) absl::StrAppendFormat(&valid, "\\x%02x", static_cast<uint8_t>(text.front()));
    valid += text.substr(0, length);
    text.remove_prefix(std::max<size_t>(length, 1));
  }
}

void SetTextOrNull(Json& json, std::string_view text) {
  text.empty() ? void(json = nullptr) : SetText(json, text);
}

template <typename Named>
std::string_view NameOf(const Named* named) {
  return named != nullptr ? std::string_view(named->name) : "";
}

Json::array_t& SetLength(Json& json, size_t length) {
  if (!json.is_array()) json = Json::array();
  auto& list = json.get_ref<Json::array_t&>();
  list.resize(length);
  return list;
}

template <typename Items>
void SetNames(Json& json, const Items& items) {
  Json::array_t& list = SetLength(json, items.size());
  for (size_t index = 0; index < list.size(); ++index) SetText(list[index], NameOf(items[index]));
}

Json Text(std::string_view text) {
  Json json;
  SetText(json, text);
  return json;
}

template <typename T>
Json OrNull(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

// To the picosecond, which is what placement counts in.
Json Microseconds(std::optional<double> us) {
  return us ? Json(std::round(*us * 1e6) / 1e6) : Json();
}

// The report has a line for each key, and for each row of a table. Rows are serialised one at a
// time, since a tree of them all would take many times the memory of the text.
class ReportWriter {
 public:
  explicit ReportWriter(const PlanView& view)
      : view_(view), regions_(FindRegions(view)), order_(view) {}

  std::string Write() {
    const Model& model = *view_.model;
    const std::vector<Cause> causes = FindCauses(view_);
    Field("format", 1);
    Field("estimated_us", Microseconds(model.plan.estimated_us));
    Field("model", Text(model.graph().name));
    Texts("targets", model.plan.targets);
    Texts("assumptions", view_.costs().Assumptions(model));
    Json summary = Json::object();
    for (const auto& [label, line] : SummaryLines(view_, causes)) summary[label] = Text(line);
    Object("summary", summary);
    Table("causes", causes, [&](const Cause& cause) { FillCause(cause); });
    Texts("capture_blockers", FindCaptureBlockers(view_));
    Table("nodes", view_.nodes, [&](const Node* node) { FillNode(*node); });
    Table("copies", view_.copies, [&](const CopyView& copy) { FillCopy(copy); });
    if (view_.predictions != nullptr) WritePredictions(*view_.predictions);
    std::vector<const Value*> written;
    for (const Node* node : view_.nodes) {
      std::ranges::remove_copy(node->outputs(), std::back_inserter(written), nullptr);
    }
    Table("buffers", written, [&](const Value* value) { FillBuffer(*value); });
    std::vector<const Value*> placed;
    ForEachGraph(model.graph(), [&](const Graph& graph) {
      for (const Value* input : graph.inputs()) {
        if (view_.binding && (*view_.binding)[*input].offset) placed.push_back(input);
      }
    });
    Table("input_buffers", placed, [&](const Value* value) { FillBuffer(*value); });
    if (!model.plan.limits.empty()) {
      Table("limits", model.plan.limits, [&](const auto& entry) {
        SetText(Cell("input"), entry.first);
        SetText(Cell("most"), PlanWords(entry.second));
      });
    }
    if (!model.plan.state.empty()) {
      Table("state", model.plan.state, [&](const StatePair& pair) {
        SetText(Cell("input"), pair.input);
        SetText(Cell("output"), pair.output);
        SetText(Cell("kind"), PlanWord(pair.kind));
        Cell("in_place") = pair.stored;
        Cell("bytes") = OrNull(view_.BytesOf(pair));
      });
    }
    if (model.plan.gpus > 1) WriteStages();
    if (view_.streaming.uploads > 0) WriteStreaming();
    Object("memory", Memory());
    text_ += "\n}\n";
    return std::exchange(text_, {});
  }

  // What the page's table shows beyond the report.
  std::string WriteDetails() {
    Table("nodes", view_.nodes, [&](const Node* node) {
      Cell("us") = Microseconds(view_.TimeOf(*node));
      for (const auto& [key, values] :
           {std::pair("in", node->inputs()), {"out", node->outputs()}}) {
        Json::array_t& types = SetLength(Cell(key), values.size());
        for (size_t slot = 0; slot < values.size(); ++slot) {
          SetText(types[slot], values[slot] ? (*view_.shapes)[*values[slot]].ToString() : "");
        }
      }
    });
    return std::exchange(text_, {}) + "\n}\n";
  }

 private:
  // On one line, and in ASCII, so that no name can drive a terminal. Without '<' the text is safe
  // inside a <script> element too. A line break can stand only outside a string, and '<' only in
  // one.
  void Append(const Json& json) {
    const std::string lines = json.dump(0, ' ', /*ensure_ascii=*/true);
    const size_t start = text_.size();
    text_ += lines;
    char* out = &text_[start];
    char before = 0;
    for (const char next : lines) {
      if (next != '\n' || before == ',') *out++ = next == '\n' ? ' ' : next;
      before = next;
    }
    text_.resize(out - text_.data());
    if (lines.find('<') == std::string::npos) return;
    text_.replace(start, std::string::npos,
                  absl::StrReplaceAll(std::string_view(text_).substr(start), {{"<", "\\u003c"}}));
  }

  void Key(std::string_view key) {
    absl::StrAppend(&text_, text_.empty() ? "{" : ",", "\n  \"", key, "\": ");
  }

  void Field(std::string_view key, const Json& value) {
    Key(key);
    Append(value);
  }

  void Object(std::string_view key, const Json& object) {
    Key(key);
    std::string_view separator = "{\n    ";
    for (const auto& entry : object.items()) {
      text_ += std::exchange(separator, ",\n    ");
      Append(entry.key());
      text_ += ": ";
      Append(entry.value());
    }
    text_ += "\n  }";
  }

  void Texts(std::string_view key, const std::vector<std::string>& texts) {
    Table(key, texts, [&](const std::string& text) { SetText(row_, text); });
  }

  // The next key of the row. Rows have their keys in one order, and only the last may be absent.
  Json& Cell(std::string_view key) {
    auto& cells = row_.get_ref<Json::object_t&>();
    if (filled_ == cells.size()) cells.emplace_back(key, nullptr);
    return cells.data()[filled_++].second;
  }

  // `fill` sets row_.
  template <typename Items, typename Fill>
  void Table(std::string_view key, const Items& items, const Fill& fill) {
    Key(key);
    row_ = Json::object();
    std::string_view separator = "[\n    ";
    for (const auto& item : items) {
      filled_ = 0;
      fill(item);
      text_ += std::exchange(separator, ",\n    ");
      Append(row_);
    }
    text_ += items.empty() ? "[]" : "\n  ]";
  }

  Json Region(const Node* node) const {
    return node != nullptr ? OrNull(regions_[node->id()]) : Json(-1);
  }

  void WritePredictions(const Predictions& both) {
    Object("prediction", {{"before", both.before.nodes.size()},
                          {"before_unoptimized", both.before.unoptimized},
                          {"after", both.after.nodes.size()},
                          {"after_unoptimized", both.after.unoptimized}});
    for (const auto& [key, prediction] :
         {std::pair("memcpy_before", &both.before), {"memcpy_after", &both.after}}) {
      Table(key, prediction->nodes, [&](const ort::Memcpy& node) {
        SetText(Cell("value"), node.value);
        SetText(Cell("direction"), node.to_gpu ? "from_host" : "to_host");
        SetText(Cell("graph"), node.graph);
        SetText(Cell("cause"), node.cause);
      });
    }
  }

  void WriteStages() {
    int gpu = 0;
    Table("stages", view_.Stages(), [&](const StageView& stage) {
      Cell("gpu") = gpu;
      Cell("nodes") = stage.nodes;
      Cell("estimated_us") = Microseconds(stage.us);
      Cell("received_bytes") = stage.received.bytes;
      Cell("streamed_bytes") = view_.streaming.bytes[gpu++];
    });
  }

  void WriteStreaming() {
    const Streaming& streaming = view_.streaming;
    Object("streaming", {{"uploads", streaming.uploads},
                         {"bytes", std::reduce(streaming.bytes.begin(), streaming.bytes.end())},
                         {"upload_us", Microseconds(streaming.upload_us)},
                         {"added_us", Microseconds(streaming.added_us)}});
    // A weight and a GPU, with how many uploads it has there.
    std::map<std::pair<int, int>, int> uploads;
    for (const Node* node : view_.nodes) {
      for (int slot = 0; slot < std::ssize(node->plan.reads); ++slot) {
        const Value* input = node->input(slot);
        if (input == nullptr || !input->is_weight()) continue;
        if (node->plan.reads[slot] != Access::kGpu && !IsWeightUpload(*node)) continue;
        uploads[{input->id(), node->plan.GpuOf(slot)}] += IsWeightUpload(*node) ? 1 : 0;
      }
    }
    Table("weights", uploads, [&](const auto& entry) {
      const Value& weight = *view_.model->FindValue(entry.first.first);
      SetText(Cell("weight"), weight.name);
      Cell("gpu") = entry.first.second;
      Cell("bytes") = OrNull((*view_.shapes)[weight].byte_size());
      Cell("uploads") = entry.second;
    });
  }

  void FillCause(const Cause& cause) {
    SetText(Cell("cause"), cause.text);
    Cell("estimated_us") = Microseconds(cause.estimated_us);
    Cell("copies") = cause.copies.count;
    Cell("bytes") = cause.copies.bytes;
    Cell("unsized") = cause.copies.unsized;
    Cell("loop_depth") = cause.copies.loop_depth;
    SetText(Cell("remedy"), cause.remedy);
    SetNames(Cell("nodes"), cause.nodes);
    SetNames(Cell("followers"), cause.followers);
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

  void FillNode(const Node& node) {
    const std::optional<int> stream = node.plan.stream;
    SetText(Cell("name"), node.name);
    SetText(Cell("op"), node.op);
    SetText(Cell("graph"), node.graph().parent() != nullptr ? node.graph().name : "");
    SetTextOrNull(Cell("target"), node.plan.target);
    SetTextOrNull(Cell("stream"), !stream                 ? ""
                                  : stream == kHostStream ? "host"
                                                          : absl::StrCat("gpu", *stream));
    SetNames(Cell("waits"), node.plan.waits);
    SetNames(Cell("inputs"), node.inputs());
    SetNames(Cell("outputs"), node.outputs());
    SetNames(Cell("shape_only"), ShapeOnlyInputs(node));
    SetText(Cell("reason"), node.plan.reason);
    Cell("region") = Region(&node);
    if (view_.model->plan.gpus > 1)
      Cell("gpu") = node.plan.side == Side::kGpu ? Json(node.plan.gpu) : Json();
    if (node.subgraphs().empty()) {
      if (row_.size() > filled_) row_.erase("graphs");
    } else {
      SetNames(Cell("graphs"), node.subgraphs());
    }
  }

  void FillCopy(const CopyView& copy) {
    SetText(Cell("node"), copy.node->name);
    SetText(Cell("value"), copy.node->input(0)->name);
    SetText(Cell("direction"), IsUpload(*copy.node)     ? "from_host"
                               : IsPeerCopy(*copy.node) ? "to_peer"
                                                        : "to_host");
    SetText(Cell("kind"), kCopyKinds[static_cast<int>(copy.kind)]);
    Cell("bytes") = OrNull(copy.bytes);
    Cell("loop_depth") = copy.loop_depth;
    SetTextOrNull(Cell("cause"), NameOf(copy.cause()));
    Cell("from_region") = Region(copy.writer);
    Cell("to_region") = Region(copy.reader);
  }

  void FillBuffer(const Value& value) {
    Buffer buffer;
    if (view_.binding) {
      buffer = (*view_.binding)[value];
    } else {
      buffer.space = value.plan.side == Side::kGpu ? Space::kGpu : Space::kHost;
      buffer.gpu = value.plan.gpu;
      buffer.bytes = (*view_.shapes)[value].byte_size();
    }
    SetText(Cell("value"), value.name);
    SetText(Cell("space"), ArenaName(buffer.arena()));
    Cell("offset") = OrNull(buffer.offset);
    Cell("bytes") = OrNull(buffer.bytes);
    SetTextOrNull(Cell("alias_of"), NameOf(value.plan.alias_of));
    SetText(Cell("type"), (*view_.shapes)[value].ToString());
    Json::array_t& live = SetLength(Cell("live"), 2);
    std::tie(live[0], live[1]) = order_.LiveRange(value);
  }

  Json Memory() const {
    Json memory;
    const int arenas = CountArenas(*view_.model);
    for (int count = 0; count < arenas; ++count) {
      const int arena = (count + ArenaOf(Space::kGpu)) % arenas;  // The GPUs' first.
      Json& figures = memory[ArenaName(arena)];
      const auto field = [&](std::string_view key, int64_t bytes) {
        figures[key] = view_.binding ? Json(bytes) : Json();
      };
      // A binding counts the workspaces in its arena. Here they stand apart, so that the other
      // figures follow from the listed buffers alone.
      const MemoryUse use = view_.binding ? view_.binding->memory[arena] : MemoryUse();
      const int64_t workspace = use.workspace_bytes;
      field("arena_bytes", use.arena_bytes - workspace);
      field("lower_bound_bytes", use.lower_bound_bytes - workspace);
      field("unshared_bytes", use.unshared_bytes - workspace);
      field("weight_bytes", use.weight_bytes);
      field("workspace_bytes", workspace);
      if (count < std::ssize(view_.footprints))
        field("other_bytes", view_.footprints[count].other_bytes);
    }
    return memory;
  }

  const PlanView& view_;
  std::vector<std::optional<int>> regions_;
  IssueOrder order_;
  std::string text_;
  Json row_;
  size_t filled_ = 0;
};

// The file's name, or else the graph's, as HTML.
std::string PageTitle(const Model& model) {
  const std::vector<std::string> files = SourceFiles(model);
  const std::string name =
      files.empty() ? model.graph().name : files[0].substr(files[0].rfind('/') + 1);
  return absl::StrReplaceAll(Printable(name.empty() ? "model" : name),
                             {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}});
}

std::string_view PageFile(std::string_view name) {
  return std::ranges::find(ReportPageFiles(), name, &EmbeddedFile::name)->text;
}

}  // namespace

absl::StatusOr<std::string> JsonReport(const Model& model, PassContext& context) {
  ASSIGN_OR_RETURN(const PlanView view, PlanView::Of(model, context));
  return ReportWriter(view).Write();
}

absl::StatusOr<std::string> HtmlReport(const Model& model, PassContext& context) {
  ASSIGN_OR_RETURN(const PlanView view, PlanView::Of(model, context));
  ReportWriter writer(view);
  const std::string json = writer.Write();
  // One pass over the template, so a name that spells a marker stays as it is.
  return absl::StrReplaceAll(PageFile("page.html"), {{"@STYLE@", PageFile("page.css")},
                                                     {"@SCRIPT@", PageFile("page.js")},
                                                     {"@TITLE@", PageTitle(model)},
                                                     {"@REPORT@", json},
                                                     {"@DETAILS@", writer.WriteDetails()}});
}

}  // namespace onnxopt

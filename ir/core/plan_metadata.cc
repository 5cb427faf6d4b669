#include "ir/core/plan_metadata.h"

#include <charconv>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "ir/support/text.h"
#include "onnxopt/status.h"

namespace onnxopt {
namespace {

constexpr std::string_view kPrefix = "onnxopt.";
constexpr std::string_view kInputPrefix = "onnxopt.inputs.";
constexpr std::string_view kWeightPrefix = "onnxopt.weight.";
constexpr std::string_view kReturnPrefix = "onnxopt.return.";
constexpr std::string_view kShapePrefix = "onnxopt.shape.";
constexpr std::string_view kLimitPrefix = "onnxopt.limit.";
constexpr std::string_view kNothing = "-";
constexpr int kMaxStreams = 4096;

constexpr std::string_view kPlainKeys[] = {
    "format",       "stage",   "options", "vendor",  "targets", "workspace_bytes", "reuse",
    "estimated_us", "target",  "side",    "reason",  "reads",   "stream",          "waits",
    "sides",        "layouts", "aliases", "offsets", "bytes"};
constexpr std::string_view kKeysOfFormat2[] = {"state", "gpu", "gpus", "read_gpus"};

constexpr std::string_view kStages[] = {"plain", "assigned", "copied", "scheduled", "planned"};
constexpr std::string_view kSides[] = {"host", "gpu"};
constexpr std::string_view kAccesses[] = {"host", "gpu", "shape"};
constexpr std::string_view kStateKinds[] = {"replaced", "kept", "grown", "scattered"};
constexpr std::string_view kLayouts[] = {"row_major", "channels_last"};

using Metadata = std::vector<std::pair<std::string, std::string>>;
using Items = absl::InlinedVector<std::string_view, 8>;

// A name as an item of a list: what would split it, be trimmed or read as a position is %XX.
std::string Escape(std::string_view name) {
  std::string item;
  for (const char c : name) {
    if (c == ',' || c == '%' || c == '#' || absl::ascii_isspace(c)) {
      absl::StrAppend(&item, "%", absl::Hex(c, absl::kZeroPad2));
    } else {
      item += c;
    }
  }
  return item;
}

std::string Unescape(std::string_view item) {
  std::string name;
  for (size_t i = 0; i < item.size(); ++i) {
    uint8_t code = item[i];
    if (item[i] == '%' && i + 2 < item.size() && absl::ascii_isxdigit(item[i + 1]) &&
        absl::ascii_isxdigit(item[i + 2])) {
      std::from_chars(item.data() + i + 1, item.data() + i + 3, code, 16);
      i += 2;
    }
    name += static_cast<char>(code);
  }
  return name;
}

Items Split(std::string_view list, char separator = ',') {
  Items items;
  if (absl::StripAsciiWhitespace(list).empty()) return items;
  for (const std::string_view item : absl::StrSplit(list, separator)) {
    items.push_back(absl::StripAsciiWhitespace(item));
  }
  return items;
}

template <typename Enum>
absl::Status ParseWord(std::string_view word, absl::Span<const std::string_view> words, Enum& out) {
  const auto found = std::ranges::find(words, absl::StripAsciiWhitespace(word));
  if (found == words.end()) {
    return Invalid("'", Printable(word), "' is not one of ", absl::StrJoin(words, ", "));
  }
  out = static_cast<Enum>(found - words.begin());
  return absl::OkStatus();
}

// Sizes stay far enough below 2^63 that an offset, a size and an alignment can be added.
absl::StatusOr<int64_t> ParseCount(std::string_view text, int64_t limit = int64_t{1} << 61) {
  int64_t count = 0;
  if (absl::SimpleAtoi(text, &count) && count >= 0 && count < limit) return count;
  return Invalid("'", Printable(text), "' is not a whole number below ", limit);
}

absl::Status ParseGpu(std::string_view text, const Graph& graph, int& gpu) {
  ASSIGN_OR_RETURN(gpu, ParseCount(text, graph.model().plan.gpus));
  return absl::OkStatus();
}

absl::Status CheckCount(const Items& items, size_t wanted, std::string_view what) {
  if (items.size() == wanted) return absl::OkStatus();
  return Invalid("it lists ", items.size(), " items for ", wanted, " ", what);
}

// Each fact about values is one list with an item a value, left out when all have the default.
absl::Status EncodeValues(absl::Span<Value* const> values, Side usual, int usual_gpu,
                          std::string_view prefix, MetadataSink sink) {
  const auto list = [&](std::string_view key, const auto& is_stated, const auto& item) {
    const auto stated = [&](const Value* value) { return value != nullptr && is_stated(*value); };
    if (std::ranges::none_of(values, stated)) return;
    std::string text;
    for (const Value* value : values) {
      if (!text.empty()) text += ',';
      text += value != nullptr ? item(*value) : kNothing;
    }
    sink(absl::StrCat(prefix, key), text);
  };
  const auto numbers = [&](std::string_view key, const auto& get) {
    list(key, get, [&](const Value& value) {
      const std::optional<int64_t> number = get(value);
      return number ? absl::StrCat(*number) : std::string(kNothing);
    });
  };
  const auto alias_slot = [](const Value& value) -> std::optional<int64_t> {
    if (value.plan.alias_of == nullptr || value.producer() == nullptr) return std::nullopt;
    const absl::Span<Value* const> inputs = value.producer()->inputs();
    const auto found = std::ranges::find(inputs, value.plan.alias_of);
    return found != inputs.end() ? std::optional(found - inputs.begin()) : std::nullopt;
  };
  for (const Value* value : values) {
    if (value == nullptr || value->plan.alias_of == nullptr || alias_slot(*value)) continue;
    return Invalid("value '", Printable(value->name), "' is an alias of no input of its writer");
  }
  list(
      "sides", [&](const Value& value) { return value.plan.side != usual; },
      [](const Value& value) { return PlanWord(value.plan.side); });
  list(
      "gpus", [&](const Value& value) { return value.plan.gpu != DefaultGpu(value, usual_gpu); },
      [](const Value& value) { return absl::StrCat(value.plan.gpu); });
  list(
      "layouts", [](const Value& value) { return value.plan.layout != Layout::kRowMajor; },
      [](const Value& value) { return PlanWord(value.plan.layout); });
  numbers("aliases", alias_slot);
  numbers("offsets", [](const Value& value) { return value.plan.offset; });
  numbers("bytes", [](const Value& value) { return value.plan.bytes; });
  return absl::OkStatus();
}

absl::Status DecodeValueFact(std::string_view key, std::string_view item, Value& value) {
  ValuePlan& plan = value.plan;
  if (key == "sides") return ParseWord(item, kSides, plan.side);
  if (key == "gpus") return ParseGpu(item, value.graph(), plan.gpu);
  if (key == "layouts") return ParseWord(item, kLayouts, plan.layout);
  if (key == "aliases") {
    if (value.producer() == nullptr) return Invalid("only a node's output can be an alias");
    ASSIGN_OR_RETURN(const int64_t slot, ParseCount(item, value.producer()->num_inputs()));
    plan.alias_of = value.producer()->input(static_cast<int>(slot));
    return plan.alias_of != nullptr ? absl::OkStatus() : Invalid("slot ", slot, " is omitted");
  }
  ASSIGN_OR_RETURN((key == "offsets" ? plan.offset : plan.bytes), ParseCount(item));
  return absl::OkStatus();
}

absl::Status DecodeValues(std::string_view key, std::string_view list,
                          absl::Span<Value* const> values) {
  if (key != "sides" && key != "layouts" && key != "aliases" && key != "offsets" &&
      key != "bytes" && key != "gpus") {
    return Invalid("this key has no meaning here");
  }
  const Items items = Split(list);
  RETURN_IF_ERROR(CheckCount(items, values.size(), "values"));
  for (size_t i = 0; i < items.size(); ++i) {
    if (values[i] == nullptr || items[i] == kNothing) continue;
    RETURN_IF_ERROR(DecodeValueFact(key, items[i], *values[i]));
  }
  return absl::OkStatus();
}

absl::Status BadKey(std::string_view key, const absl::Status& status) {
  if (status.ok()) return status;
  return Invalid(Printable(key), ": ", status.message(),
                 "; mend the key, or lower the original model again");
}

void ErasePlanKeys(Metadata& metadata, int format) {
  std::erase_if(metadata, [&](const auto& entry) { return IsPlanKey(entry.first, format); });
  metadata.shrink_to_fit();
}

absl::Status DecodeStatePair(std::string_view item, StatePair& pair) {
  constexpr int kMostAxes = 256;
  const Items words = Split(item, ' ');
  RETURN_IF_ERROR(CheckCount(words, 5, "parts of a state"));
  pair.input = Unescape(words[0]);
  pair.output = Unescape(words[1]);
  RETURN_IF_ERROR(ParseWord(words[2], kStateKinds, pair.kind));
  ASSIGN_OR_RETURN(pair.axis, ParseCount(words[3], kMostAxes));
  return ParseWord(words[4], {"logical", "stored"}, pair.stored);
}

absl::Status DecodeModelKey(std::string_view key, std::string_view text, ModelPlan& plan) {
  const bool is_limit = absl::ConsumePrefix(&key, kLimitPrefix);
  if (is_limit || absl::ConsumePrefix(&key, kShapePrefix)) {
    Dims& dims = (is_limit ? plan.limits : plan.input_shapes)[std::string(key)] = {};
    for (const std::string_view item : Split(text, 'x')) {
      dims.push_back(-1);
      if (item == "?") continue;
      ASSIGN_OR_RETURN(dims.back(), ParseCount(item, INT64_MAX));
    }
    return absl::OkStatus();
  }
  key.remove_prefix(kPrefix.size());
  if (key == "stage") return ParseWord(text, kStages, plan.stage);
  if (key == "reuse") return ParseWord(text, {"false", "true"}, plan.reuse);
  if (key == "options") {
    plan.options = text;
  } else if (key == "vendor") {
    plan.vendor = text;
  } else if (key == "targets") {
    for (const std::string_view item : Split(text)) plan.targets.push_back(Unescape(item));
  } else if (key == "workspace_bytes") {
    for (const std::string_view item : Split(text)) {
      ASSIGN_OR_RETURN(plan.workspace_bytes.emplace_back(), ParseCount(item, int64_t{1} << 48));
    }
  } else if (key == "state") {
    for (const std::string_view item : Split(text)) {
      RETURN_IF_ERROR(DecodeStatePair(item, plan.state.emplace_back()));
    }
  } else if (key == "gpus") {
    ASSIGN_OR_RETURN(plan.gpus, ParseCount(text, kMaxGpus + 1));
    if (plan.gpus == 0) return Invalid("it must be at least 1");
  } else if (key == "estimated_us") {
    double time = 0;
    if (!absl::SimpleAtod(text, &time) || std::isnan(time)) return Invalid("it is not a number");
    plan.estimated_us = time;
  } else if (key != "format") {
    return Invalid("this key has no meaning here");
  }
  return absl::OkStatus();
}

class GraphPlanDecoder {
 public:
  GraphPlanDecoder(Graph& graph, int format) : graph_(graph), format_(format) {}

  absl::Status Run() {
    for (Node& node : graph_.nodes()) {
      const absl::Status status = DecodeNode(node, node.annotations.metadata, kPrefix);
      if (!status.ok()) return Within(node.Describe(), status);
      ErasePlanKeys(node.annotations.metadata, format_);
      earlier_.push_back(&node);
      by_name_[node.name] = &node;
      for (Graph* subgraph : node.subgraphs())
        RETURN_IF_ERROR(GraphPlanDecoder(*subgraph, format_).Run());
    }
    return Within(absl::StrCat("graph '", Printable(graph_.name), "'"), DecodeGraph());
  }

 private:
  absl::Status DecodeGraph() {
    Metadata& metadata = graph_.annotations.metadata;
    RETURN_IF_ERROR(DecodeNode(graph_.return_node(), metadata, kReturnPrefix));
    absl::flat_hash_map<std::string_view, Value*> weights;
    for (Value* weight : graph_.initializers()) weights[weight->name] = weight;
    for (const auto& [whole_key, text] : metadata) {
      std::string_view key = whole_key;
      if (absl::ConsumePrefix(&key, kInputPrefix)) {
        RETURN_IF_ERROR(BadKey(whole_key, DecodeValues(key, text, graph_.inputs())));
      } else if (absl::ConsumePrefix(&key, kWeightPrefix)) {
        const size_t dot = key.rfind('.');
        const auto weight = weights.find(key.substr(0, dot));
        if (weight == weights.end()) return BadKey(whole_key, Invalid("there is no such weight"));
        RETURN_IF_ERROR(
            BadKey(whole_key, DecodeValues(key.substr(dot + 1), text, {weight->second})));
      }
    }
    ErasePlanKeys(metadata, format_);
    return absl::OkStatus();
  }

  absl::Status DecodeNode(Node& node, const Metadata& metadata, std::string_view prefix) {
    // The defaults follow from the target and the side, so those come first.
    const auto find = [&](std::string_view key) {
      return std::ranges::find_if(metadata, [&](const auto& entry) {
        std::string_view rest = entry.first;
        return absl::ConsumePrefix(&rest, prefix) && rest == key && IsPlanKey(entry.first, format_);
      });
    };
    NodePlan& plan = node.plan;
    if (const auto target = find("target"); target != metadata.end()) plan.target = target->second;
    plan.side = DefaultSide(plan.target);
    if (const auto side = find("side"); side != metadata.end()) {
      RETURN_IF_ERROR(BadKey(side->first, ParseWord(side->second, kSides, plan.side)));
    }
    for (Value* output : node.outputs()) {
      if (output != nullptr) output->plan.side = DefaultOutputSide(node);
    }
    if (const auto gpu = find("gpu"); gpu != metadata.end()) {
      RETURN_IF_ERROR(BadKey(gpu->first, ParseGpu(gpu->second, graph_, plan.gpu)));
    }
    if (graph_.model().plan.stage >= Stage::kAssigned) {
      for (int slot = 0; slot < node.num_inputs(); ++slot) {
        plan.reads.push_back(DefaultAccess(node, slot));
      }
    }
    for (const auto& [whole_key, text] : metadata) {
      std::string_view key = whole_key;
      if (!IsPlanKey(key, format_) || !absl::ConsumePrefix(&key, prefix)) continue;
      RETURN_IF_ERROR(BadKey(whole_key, DecodeNodeKey(key, text, node)));
    }
    if (find("gpus") != metadata.end()) return absl::OkStatus();
    for (Value* output : node.outputs()) {
      if (output != nullptr) output->plan.gpu = DefaultGpu(*output, plan.gpu);
    }
    return absl::OkStatus();
  }

  absl::Status DecodeNodeKey(std::string_view key, std::string_view text, Node& node) {
    NodePlan& plan = node.plan;
    if (key == "reason") {
      plan.reason = text;
    } else if (key == "reads") {
      const Items items = Split(text);
      RETURN_IF_ERROR(CheckCount(items, node.inputs().size(), "input slots"));
      plan.reads.resize(items.size());
      for (size_t i = 0; i < items.size(); ++i) {
        RETURN_IF_ERROR(ParseWord(items[i], kAccesses, plan.reads[i]));
      }
    } else if (key == "read_gpus") {
      const Items items = Split(text);
      RETURN_IF_ERROR(CheckCount(items, node.inputs().size(), "input slots"));
      plan.read_gpus.resize(items.size());
      for (size_t i = 0; i < items.size(); ++i) {
        RETURN_IF_ERROR(ParseGpu(items[i], graph_, plan.read_gpus[i]));
      }
    } else if (key == "stream") {
      plan.stream = kHostStream;
      if (text == "host") return absl::OkStatus();
      ASSIGN_OR_RETURN(const int64_t stream, ParseCount(text, kMaxStreams));
      plan.stream = static_cast<int>(stream);
    } else if (key == "waits") {
      for (const std::string_view item : Split(text)) {
        ASSIGN_OR_RETURN(plan.waits.emplace_back(), FindEarlier(item));
      }
    } else if (key != "target" && key != "side" && key != "gpu") {
      return DecodeValues(key, text, node.outputs());
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Node*> FindEarlier(std::string_view item) {
    if (absl::ConsumePrefix(&item, "#")) {
      ASSIGN_OR_RETURN(const int64_t position, ParseCount(item, std::ssize(earlier_)));
      return earlier_[position];
    }
    const auto found = by_name_.find(Unescape(item));
    if (found != by_name_.end() && !item.empty()) return found->second;
    return Invalid("'", Printable(item), "' is not an earlier node of the same graph");
  }

  Graph& graph_;
  const int format_;
  std::vector<Node*> earlier_;
  absl::flat_hash_map<std::string_view, Node*> by_name_;
};

// In one walk, since every plan pays for it several times.
void CheckGpuNumbersIn(const Graph& graph, int count, absl::Status& status) {
  const auto check = [&](int gpu, std::string_view name) {
    if (gpu >= 0 && gpu < count) return;
    status.Update(Invalid("'", Printable(name), "' is on GPU ", gpu, ", but the plan's last is ",
                          count - 1, "; lower the model again"));
  };
  const auto check_values = [&](const auto& values) {
    for (const Value* value : values) {
      if (value != nullptr) check(value->plan.gpu, value->name);
    }
  };
  const auto check_node = [&](const Node& node) {
    check(node.plan.gpu, node.name);
    for (const int gpu : node.plan.read_gpus) check(gpu, node.name);
    check_values(node.outputs());
    for (const Graph* body : node.subgraphs()) CheckGpuNumbersIn(*body, count, status);
  };
  check_values(graph.inputs());
  check_values(graph.initializers());
  for (const Node& node : graph.nodes()) check_node(node);
  check_node(graph.return_node());
}

}  // namespace

std::string_view PlanWord(Stage stage) { return kStages[static_cast<int>(stage)]; }
std::string_view PlanWord(Side side) { return kSides[static_cast<int>(side)]; }
std::string_view PlanWord(Access access) { return kAccesses[static_cast<int>(access)]; }
std::string_view PlanWord(Layout layout) { return kLayouts[static_cast<int>(layout)]; }

std::string_view PlanWord(StatePair::Kind kind) { return kStateKinds[static_cast<int>(kind)]; }

std::string PlanWords(const Dims& sizes) {
  return absl::StrJoin(sizes, "x", [](std::string* out, int64_t size) {
    out->append(size < 0 ? "?" : absl::StrCat(size));
  });
}

Side DefaultSide(std::string_view target) {
  return target.empty() || target == "cpu" ? Side::kHost : Side::kGpu;
}

Side DefaultOutputSide(const Node& node) {
  return node.Is(kPlanDomain, kDownloadOp) ? Side::kHost : node.plan.side;
}

int DefaultGpu(const Value& value, int of_writer) {
  return value.plan.side == Side::kGpu ? of_writer : 0;
}

Access DefaultAccess(const Node& node, int slot) {
  if (node.input(slot) == nullptr || node.Is(kPlanDomain, kHostWaitOp)) return Access::kShape;
  const bool on_host = node.plan.side == Side::kHost || node.Is(kPlanDomain, kUploadOp);
  return on_host ? Access::kHost : Access::kGpu;
}

bool HasPlan(const Model& model) {
  if (model.plan.stage != Stage::kPlain) return true;
  return AnyNode(model.graph(), [](const Node& node) { return !node.plan.target.empty(); });
}

absl::Status CheckGpuNumbers(const Model& model) {
  const int count = model.plan.gpus;
  if (count < 1 || count > kMaxGpus) return Invalid("a plan has from 1 to ", kMaxGpus, " GPUs");
  absl::Status status;
  CheckGpuNumbersIn(model.graph(), count, status);
  return status;
}

int FormatOf(const Model& model) {
  const ModelPlan& plan = model.plan;
  const auto streams = [](const Node& node) {
    return node.Is(kPlanDomain, kUploadOp) && node.input(0) != nullptr &&
           node.input(0)->is_weight();
  };
  const bool is_first = plan.state.empty() && plan.limits.empty() && plan.gpus == 1 &&
                        !AnyNode(model.graph(), streams);
  return is_first ? 1 : 2;
}

bool IsPlanKey(std::string_view key, int format) {
  if (!key.starts_with(kPrefix)) return false;
  if (key.starts_with(kShapePrefix)) return true;
  if (key.starts_with(kLimitPrefix)) return format == 2;
  if (key.starts_with(kWeightPrefix)) {
    key.remove_prefix(key.rfind('.') + 1);
  } else if (!absl::ConsumePrefix(&key, kInputPrefix) &&
             !absl::ConsumePrefix(&key, kReturnPrefix)) {
    key.remove_prefix(kPrefix.size());
  }
  return std::ranges::find(kPlainKeys, key) != std::end(kPlainKeys) ||
         (format == 2 && std::ranges::count(kKeysOfFormat2, key) > 0);
}

void EncodePlan(const ModelPlan& plan, int format, MetadataSink sink) {
  const auto put = [&](std::string_view key, std::string_view text) {
    if (!text.empty()) sink(absl::StrCat(kPrefix, key), text);
  };
  put("format", absl::StrCat(format));
  put("stage", PlanWord(plan.stage));
  put("options", plan.options);
  put("vendor", plan.vendor);
  put("targets", absl::StrJoin(plan.targets, ",", [](std::string* out, const std::string& name) {
        out->append(Escape(name));
      }));
  if (plan.gpus > 1) put("gpus", absl::StrCat(plan.gpus));
  put("workspace_bytes", absl::StrJoin(plan.workspace_bytes, ","));
  if (!plan.reuse) put("reuse", "false");
  if (plan.estimated_us) {
    char text[32];  // The shortest digits that read back as the same number.
    put("estimated_us", {text, std::to_chars(text, std::end(text), *plan.estimated_us).ptr});
  }
  for (const auto& [prefix, shapes] :
       {std::pair(kShapePrefix, &plan.input_shapes), {kLimitPrefix, &plan.limits}}) {
    for (const auto& [name, dims] : *shapes) sink(absl::StrCat(prefix, name), PlanWords(dims));
  }
  put("state", absl::StrJoin(plan.state, ",", [](std::string* out, const StatePair& pair) {
        absl::StrAppend(out, Escape(pair.input), " ", Escape(pair.output), " ", PlanWord(pair.kind),
                        " ", pair.axis, pair.stored ? " stored" : " logical");
      }));
}

absl::Status GraphPlanEncoder::Encode(const Node& node, MetadataSink sink) {
  RETURN_IF_ERROR(EncodeNode(node, kPrefix, sink));
  return EncodeValues(node.outputs(), DefaultOutputSide(node), node.plan.gpu, kPrefix, sink);
}

absl::Status GraphPlanEncoder::EncodeGraph(MetadataSink sink) {
  RETURN_IF_ERROR(EncodeValues(graph_.inputs(), Side::kHost, 0, kInputPrefix, sink));
  // A file lists the dense weights before the sparse ones.
  for (const bool sparse : {false, true}) {
    for (Value* weight : graph_.initializers()) {
      if (weight->is_input() || (weight->initializer() == nullptr) != sparse) continue;
      RETURN_IF_ERROR(EncodeValues({weight}, weight->plan.side, 0,
                                   absl::StrCat(kWeightPrefix, weight->name, "."), sink));
    }
  }
  return EncodeNode(graph_.return_node(), kReturnPrefix, sink);
}

absl::Status GraphPlanEncoder::EncodeNode(const Node& node, std::string_view prefix,
                                          MetadataSink sink) {
  const auto put = [&](std::string_view key, std::string_view text) {
    if (!text.empty()) sink(absl::StrCat(prefix, key), text);
  };
  const NodePlan& plan = node.plan;
  put("target", plan.target);
  if (plan.side != DefaultSide(plan.target)) put("side", PlanWord(plan.side));
  if (plan.gpu != 0) put("gpu", absl::StrCat(plan.gpu));
  put("read_gpus", absl::StrJoin(plan.read_gpus, ","));
  put("reason", plan.reason);

  bool usual = graph_.model().plan.stage >= Stage::kAssigned;
  for (int slot = 0; slot < std::ssize(plan.reads); ++slot) {
    usual &= plan.reads[slot] == DefaultAccess(node, slot);
  }
  if (!usual && std::ssize(plan.reads) == node.num_inputs()) {
    put("reads", absl::StrJoin(plan.reads, ",", [](std::string* out, Access access) {
          out->append(PlanWord(access));
        }));
  }
  if (plan.stream) put("stream", *plan.stream == kHostStream ? "host" : absl::StrCat(*plan.stream));

  std::string waits;
  for (const Node* awaited : plan.waits) {
    const std::string item = Reference(awaited);
    if (item.empty()) return Invalid(node.Describe(), " waits for a node outside its graph");
    absl::StrAppend(&waits, waits.empty() ? "" : ",", item);
  }
  put("waits", waits);
  return absl::OkStatus();
}

std::string GraphPlanEncoder::Reference(const Node* node) {
  if (positions_.empty()) {
    positions_.reserve(graph_.num_nodes());
    name_counts_.reserve(graph_.num_nodes());
    for (const Node& each : graph_.nodes()) {
      positions_.emplace(&each, std::ssize(positions_));
      ++name_counts_[each.name];
    }
  }
  const auto position = positions_.find(node);
  if (position == positions_.end()) return "";
  if (!node->name.empty() && name_counts_[node->name] == 1) return Escape(node->name);
  return absl::StrCat("#", position->second);
}

absl::Status DecodePlan(Model& model) {
  Metadata& metadata = model.annotations.metadata;
  const auto format =
      std::ranges::find(metadata, absl::StrCat(kPrefix, "format"), &Metadata::value_type::first);
  if (format == metadata.end()) return absl::OkStatus();
  if (format->second != "1" && format->second != "2") {
    return Unsupported("its onnxopt.format is '", Printable(format->second),
                       "', and this version reads only formats 1 and 2; "
                       "use a newer onnx-opt, or lower the original model again");
  }
  const int number = format->second == "1" ? 1 : 2;
  model.plan.stage = Stage::kPlanned;
  for (const auto& [key, text] : metadata) {
    if (IsPlanKey(key, number)) RETURN_IF_ERROR(BadKey(key, DecodeModelKey(key, text, model.plan)));
  }
  ErasePlanKeys(metadata, number);
  return GraphPlanDecoder(model.graph(), number).Run();
}

}  // namespace onnxopt

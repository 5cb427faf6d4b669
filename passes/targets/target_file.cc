// Reads target files. docs/targets.md states the format.
#include <algorithm>
#include <cmath>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "ir/support/embedded.h"
#include "ir/support/files.h"
#include "ir/support/text.h"
#include "onnxopt/op.h"
#include "onnxopt/status.h"
#include "passes/targets/target_table.h"

namespace onnxopt {

absl::Span<const EmbeddedFile> BuiltinTargetFiles();

namespace {

using Json = nlohmann::ordered_json;

constexpr std::string_view kProviderSuffix = "ExecutionProvider";
constexpr int kMaxExtends = 16;
constexpr int kMaxNesting = 32;
constexpr int kLastDType = static_cast<int>(DType::kInt2);

std::string Quote(std::string_view text) { return absl::StrCat("'", Printable(text), "'"); }

std::vector<std::string_view> Words(std::string_view text) {
  return absl::StrSplit(text, ' ', absl::SkipEmpty());
}

// Calls `read` on each entry of an object, and names the key in its errors.
absl::Status ReadEntries(const Json& json,
                         absl::FunctionRef<absl::Status(const std::string&, const Json&)> read) {
  if (!json.is_object()) return Invalid("expected an object");
  for (auto entry = json.begin(); entry != json.end(); ++entry) {
    if (absl::Status status = read(entry.key(), entry.value()); !status.ok()) {
      return Within(Quote(entry.key()), status);
    }
  }
  return absl::OkStatus();
}

absl::Status ReadItems(const Json& json, absl::FunctionRef<absl::Status(const Json&)> read) {
  if (!json.is_array()) return Invalid("expected a list");
  for (const Json& item : json) RETURN_IF_ERROR(read(item));
  return absl::OkStatus();
}

absl::Status UnknownKey(std::string_view key, std::string_view known) {
  const std::vector<std::string> keys = absl::StrSplit(known, ' ');
  return Invalid("unknown key", Suggest(key, keys));
}

absl::Status Read(const Json& json, std::string& text) {
  if (!json.is_string()) return Invalid("expected a string");
  text = json.get_ref<const std::string&>();
  return absl::OkStatus();
}

absl::Status Read(const Json& json, bool& flag) {
  if (!json.is_boolean()) return Invalid("expected true or false");
  flag = json.get<bool>();
  return absl::OkStatus();
}

absl::Status Read(const Json& json, double& number) {
  if (!json.is_number()) return Invalid("expected a number");
  number = json.get<double>();
  return absl::OkStatus();
}

absl::Status Read(const Json& json, int& count) {
  if (!json.is_number_unsigned() || json.get<uint64_t>() > Interval::kOpen) {
    return Invalid("expected a whole number of zero or more");
  }
  count = json.get<int>();
  return absl::OkStatus();
}

absl::Status Read(const Json& json, AttributeLimit::Scalar& scalar) {
  if (json.is_string()) return Read(json, scalar.emplace<std::string>());
  return json.is_number() ? Read(json, scalar.emplace<double>())
                          : Invalid("expected a number or a string");
}

// Adds to `list`.
template <typename T>
absl::Status Read(const Json& json, std::vector<T>& list) {
  return ReadItems(json, [&](const Json& item) { return Read(item, list.emplace_back()); });
}

absl::Status Read(const Json& json, Interval& interval) {
  std::vector<int> ends;
  RETURN_IF_ERROR(Read(json, ends));
  if (ends.empty() || ends.size() > 2 || ends.front() > ends.back()) {
    return Invalid("expected [first, last] in rising order, or [first]");
  }
  interval = {ends.front(), ends.size() == 2 ? ends.back() : Interval::kOpen};
  return absl::OkStatus();
}

absl::Status Read(const Json& json, AttributeLimit& limit) {
  if (json.is_array()) return Read(json, limit.allowed.emplace());
  return ReadEntries(json, [&](const std::string& key, const Json& value) {
    if (key == "in") return Read(value, limit.allowed.emplace());
    if (key == "min") return Read(value, limit.min.emplace());
    if (key == "max") return Read(value, limit.max.emplace());
    if (key == "default") return Read(value, limit.absent.emplace());
    if (key == "symmetric") return Read(value, limit.symmetric);
    return UnknownKey(key, "in min max default symmetric");
  });
}

absl::Status ReadTime(const Json& json, double& time) {
  RETURN_IF_ERROR(Read(json, time));
  return time >= 0 ? absl::OkStatus() : Invalid("a time cannot be negative");
}

absl::Status ReadRate(const Json& json, double& rate) {
  RETURN_IF_ERROR(Read(json, rate));
  return rate > 0 ? absl::OkStatus() : Invalid("a rate must be above zero");
}

absl::Status Read(const Json& json, DeviceCosts& costs) {
  return ReadEntries(json, [&](const std::string& key, const Json& value) {
    if (key == "launch_us") return ReadTime(value, costs.launch_us);
    if (key == "gflops") return ReadRate(value, costs.gflops);
    if (key == "gb_per_s") return ReadRate(value, costs.gb_per_s);
    if (key == "product_us") return ReadTime(value, costs.product_us);
    if (key == "half_speedup") return ReadRate(value, costs.half_speedup);
    if (key == "fused_share") return ReadRate(value, costs.fused_share);
    return UnknownKey(key, "launch_us gflops gb_per_s product_us half_speedup fused_share");
  });
}

absl::Status Read(const Json& json, Costs& costs) {
  return ReadEntries(json, [&](const std::string& key, const Json& value) {
    if (key == "gpu") return Read(value, costs.gpu);
    if (key == "host") return Read(value, costs.host);
    if (key == "copy_us") return ReadTime(value, costs.copy_us);
    if (key == "copy_gb_per_s") return ReadRate(value, costs.copy_gb_per_s);
    if (key == "split_us") return ReadTime(value, costs.split_us);
    return UnknownKey(key, "gpu host copy_us copy_gb_per_s split_us");
  });
}

absl::Status Read(const Json& json, TargetRuntime& runtime) {
  const std::vector<std::string> names = {"other", "onnxopt", "onnxruntime"};
  std::string name;
  RETURN_IF_ERROR(Read(json, name));
  const auto found = std::ranges::find(names, name);
  if (found == names.end()) return Invalid("unknown runtime ", Quote(name), Suggest(name, names));
  runtime = static_cast<TargetRuntime>(found - names.begin());
  return absl::OkStatus();
}

absl::StatusOr<TypeSet> TypesNamed(std::string_view name, const TargetTable& table) {
  if (auto group = table.type_groups.find(name); group != table.type_groups.end()) {
    return group->second;
  }
  TypeSet types;
  std::vector<std::string> known = {"any"};
  for (int number = 1; number <= kLastDType; ++number) {
    const auto dtype = static_cast<DType>(number);
    if (name == "any" ? dtype != DType::kString : name == DTypeName(dtype)) types.Add(dtype);
    known.emplace_back(DTypeName(dtype));
  }
  if (types.bits != 0) return types;
  for (const auto& [group, members] : table.type_groups) known.push_back(group);
  return Invalid("unknown type ", Quote(name), Suggest(name, known));
}

absl::Status ReadTypes(const Json& json, const TargetTable& table, TypeSet& types) {
  std::string text;
  RETURN_IF_ERROR(Read(json, text));
  for (std::string_view word : Words(text)) {
    const bool removes = absl::ConsumePrefix(&word, "-");
    ASSIGN_OR_RETURN(const TypeSet named, TypesNamed(word, table));
    types.bits = removes ? types.bits & ~named.bits : types.bits | named.bits;
  }
  return absl::OkStatus();
}

absl::Status ReadSlots(const Json& json, const TargetTable& table, SlotTypes& slots) {
  return ReadEntries(json, [&](const std::string& key, const Json& value) {
    if (key == "*") return ReadTypes(value, table, slots.others.emplace());
    int slot = 0;
    if (!absl::SimpleAtoi(key, &slot) || slot < 0) return Invalid("expected a slot number or '*'");
    return ReadTypes(value, table, slots.by_slot[slot]);
  });
}

absl::Status ReadRule(const Json& json, const TargetTable& table, KernelRule& rule) {
  if (json.is_string()) return ReadTypes(json, table, rule.types.emplace());
  return ReadEntries(json, [&](const std::string& key, const Json& value) {
    if (key == "opsets") return Read(value, rule.opsets);
    if (key == "types") return ReadTypes(value, table, rule.types.emplace());
    if (key == "inputs") return ReadSlots(value, table, rule.inputs);
    if (key == "outputs") return ReadSlots(value, table, rule.outputs);
    if (key == "ranks") return Read(value, rule.ranks);
    if (key == "ranks_of") return Read(value, rule.ranks_of.emplace());
    if (key == "longest_axis") return Read(value, rule.longest_axis);
    if (key == "host_inputs") return Read(value, rule.host_inputs.emplace());
    if (key == "host_outputs") return Read(value, rule.host_outputs.emplace());
    if (key == "constant_inputs") return Read(value, rule.constant_inputs);
    if (key == "known_sizes") return Read(value, rule.known_sizes);
    if (key == "note") return absl::OkStatus();
    if (key == "attributes") {
      return ReadEntries(value, [&](const std::string& name, const Json& limit) {
        rule.attributes.emplace_back().name = name;
        return Read(limit, rule.attributes.back());
      });
    }
    return UnknownKey(
        key,
        "opsets types inputs outputs ranks ranks_of longest_axis attributes host_inputs "
        "host_outputs constant_inputs known_sizes note");
  });
}

absl::Status ReadOps(const Json& json, const TargetTable& table, OpTable& ops) {
  return ReadEntries(json, [&](const std::string& key, const Json& value) {
    std::vector<KernelRule> rules;
    const auto add = [&](const Json& rule) { return ReadRule(rule, table, rules.emplace_back()); };
    if (!value.is_null()) RETURN_IF_ERROR(value.is_array() ? ReadItems(value, add) : add(value));
    for (std::string_view op : Words(key)) {
      absl::ConsumePrefix(&op, "ai.onnx:");
      ops[std::string(op)] = rules;
    }
    return absl::OkStatus();
  });
}

absl::Status ReadTable(const Json& json, TargetTable& table) {
  RETURN_IF_ERROR(ReadEntries(json, [&](const std::string& key, const Json& value) {
    if (key == "name") return Read(value, table.name);
    if (key == "vendor") return Read(value, table.vendor);
    if (key == "description") return Read(value, table.description);
    if (key == "release") return Read(value, table.release);
    if (key == "caveats") return Read(value, table.caveats);
    if (key == "runtime") return Read(value, table.runtime);
    if (key == "functions") return Read(value, table.claims_functions);
    if (key == "compiles") return Read(value, table.compiles);
    if (key == "cost") return Read(value, table.costs);
    if (key == "types") {
      return ReadEntries(value, [&](const std::string& name, const Json& members) {
        TypeSet types;
        RETURN_IF_ERROR(ReadTypes(members, table, types));
        table.type_groups[name] = types;
        return absl::OkStatus();
      });
    }
    if (key == "format" || key == "extends" || key == "source" || key == "ops" ||
        key == "expands") {
      return absl::OkStatus();
    }
    return UnknownKey(key,
                      "format name vendor extends description release source caveats runtime "
                      "functions compiles types ops expands cost");
  }));
  // Last, so that the groups may stand anywhere in the file.
  return ReadEntries(json, [&](const std::string& key, const Json& value) {
    if (key == "ops") return ReadOps(value, table, table.ops);
    return key == "expands" ? ReadOps(value, table, table.expands) : absl::OkStatus();
  });
}

absl::StatusOr<Json> ParseJson(std::string_view text) {
  // Copying a JSON value recurses, so deep ones are dropped as they are read.
  bool too_deep = false;
  const auto keep = [&](int depth, Json::parse_event_t, const Json&) {
    too_deep |= depth > kMaxNesting;
    return !too_deep;
  };
  try {
    Json json = Json::parse(text, keep, /*allow_exceptions=*/true, /*ignore_comments=*/true);
    if (too_deep) return Invalid("it nests more than ", kMaxNesting, " deep");
    if (!json.is_object()) return Invalid("a target is one JSON object");
    return json;
  } catch (const Json::exception& error) {
    const std::string_view message = error.what();
    return Invalid("not JSON: ", Printable(message.substr(message.find("] ") + 2, 200)));
  }
}

bool IsTargetFile(std::string_view name) { return absl::EndsWithIgnoreCase(name, ".json"); }

absl::StatusOr<TargetTable> Load(std::string_view name, const std::filesystem::path& folder,
                                 int depth);

absl::StatusOr<TargetTable> Parse(std::string_view text, std::string name,
                                  const std::filesystem::path& folder, int depth) {
  ASSIGN_OR_RETURN(const Json json, ParseJson(text));
  if (const auto format = json.find("format"); format != json.end() && *format != 1) {
    return Invalid("'format' is not 1, the only one that this version reads");
  }
  TargetTable table;
  if (const auto extends = json.find("extends"); extends != json.end()) {
    std::string base;
    RETURN_IF_ERROR(Within("'extends'", Read(*extends, base)));
    if (depth == kMaxExtends) return Invalid("'extends' goes round in a circle");
    ASSIGN_OR_RETURN(table, Load(base, folder, depth + 1));
  }
  table.name = std::move(name);
  RETURN_IF_ERROR(ReadTable(json, table));
  return table;
}

absl::StatusOr<TargetTable> Load(std::string_view name, const std::filesystem::path& folder,
                                 int depth) {
  if (IsTargetFile(name)) {
    const std::filesystem::path path = folder / name;
    ASSIGN_OR_RETURN(const std::string text, ReadFile(path));
    absl::StatusOr<TargetTable> table = Parse(text, path.stem(), path.parent_path(), depth);
    const std::string where = Printable(path.string());
    if (table.ok() || absl::StrContains(table.status().message(), where + ": ")) return table;
    return Within(where, table.status());
  }
  const std::string own = OwnTargetName(name);
  for (const EmbeddedFile& file : BuiltinTargetFiles()) {
    if (absl::StripSuffix(file.name, ".json") != own) continue;
    if (depth > 0 || !own.ends_with("-common")) return Parse(file.text, own, {}, depth);
  }
  return Invalid("unknown target ", Quote(name),
                 Suggest(absl::StripSuffix(name, kProviderSuffix), BuiltinTargetNames()));
}

// What only the last file of a chain of `extends` must have.
absl::Status CheckComplete(const TargetTable& table) {
  if (table.name.empty()) return Invalid("the target has no 'name'");
  if (table.name == kCpuTarget || table.name == "gpu") {
    return Invalid("the name ", Quote(table.name), " is reserved; give the target another 'name'");
  }
  if (table.name.find(',') != std::string::npos || Printable(table.name) != table.name) {
    return Invalid("the name ", Quote(table.name), " may hold no comma and no control character");
  }
  if (table.vendor.empty()) return Invalid("the target has no 'vendor', and extends none that has");
  return absl::OkStatus();
}

}  // namespace

const std::vector<KernelRule>* TargetTable::Find(const Node& node) const {
  auto found = node.domain.empty() ? ops.find(node.op) : ops.find(OpName(node));
  if (found == ops.end() && IsFusableElementwise(node)) found = ops.find(kAnyExpression);
  return found != ops.end() && !found->second.empty() ? &found->second : nullptr;
}

absl::StatusOr<TargetTable> LoadTargetTable(std::string_view name_or_path) {
  ASSIGN_OR_RETURN(TargetTable table, Load(name_or_path, {}, 0));
  if (OwnTargetName(name_or_path) != kCpuTarget) {
    RETURN_IF_ERROR(Within(Printable(name_or_path), CheckComplete(table)));
  }
  return table;
}

absl::StatusOr<TargetTable> ParseTargetTable(std::string_view json) {
  ASSIGN_OR_RETURN(TargetTable table, Parse(json, "", {}, 0));
  RETURN_IF_ERROR(CheckComplete(table));
  return table;
}

std::vector<std::string> BuiltinTargetNames() {
  std::vector<std::string> names;
  for (const EmbeddedFile& file : BuiltinTargetFiles()) {
    const std::string_view name = absl::StripSuffix(file.name, ".json");
    if (!name.ends_with("-common")) names.emplace_back(name);
  }
  std::ranges::sort(names);
  return names;
}

std::string OwnTargetName(std::string_view name) {
  if (!absl::EndsWithIgnoreCase(name, kProviderSuffix)) return std::string(name);
  const std::string own =
      absl::AsciiStrToLower(name.substr(0, name.size() - kProviderSuffix.size()));
  return std::ranges::count(BuiltinTargetNames(), own) > 0 ? own : std::string(name);
}

std::vector<std::string> TargetFiles(std::string_view name_or_path) {
  std::vector<std::string> files;
  std::filesystem::path path = name_or_path;
  while (IsTargetFile(path.string()) && files.size() <= kMaxExtends) {
    files.push_back(path);
    // A pipe can be read only once.
    if (std::error_code error; !std::filesystem::is_regular_file(path, error)) break;
    const absl::StatusOr<Json> json = ParseJson(ReadFile(path).value_or(""));
    if (!json.ok() || !json->contains("extends") || !json->at("extends").is_string()) break;
    path = path.parent_path() / json->at("extends").get<std::string>();
  }
  return files;
}

}  // namespace onnxopt

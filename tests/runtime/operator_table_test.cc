// Holds the table of docs/operators.md equal to what the registries say.
#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <map>
#include <sstream>

#include "absl/strings/str_join.h"
#include "ir/onnx/schemas.h"
#include "onnxopt/op.h"
#include "passes/targets/target_table.h"
#include "runtime/cpu/cpu_kernels.h"
#include "runtime/execute/program.h"
#include "tests/support/support.h"

namespace onnxopt {
namespace {

constexpr char kPage[] = "docs/operators.md";
constexpr char kHeader[] = "| operator | `cpu` | `hip-*` |\n|---|---|---|\n";

// Sequences live on the host.
bool RuntimeExecutes(const SchemaSummary& schema, Side side) {
  Model model;
  model.SetOpset("", NewestOpset());
  Node& node = model.graph().AddNode(schema.op, {&model.graph().AddInput("x")}, {"y"});
  node.domain = schema.domain;
  return IsView(node) || IsControlFlow(node) || node.Is("Shape") || node.Is("Size") ||
         (side == Side::kHost && AccessesItem(node));
}

// The element types of the first operand, with the widest groups that fit named as such.
std::string DescribeTypes(const TargetTable& target, const std::vector<KernelRule>& rules) {
  TypeSet types;
  bool limited = false;
  for (const KernelRule& rule : rules) {
    const TypeSet* own = rule.types ? &*rule.types : rule.inputs.Find(0);
    if (own == nullptr) return "any";
    types.bits |= own->bits;
    limited |= !rule.attributes.empty() || rule.ranks.last != Interval::kOpen ||
               !rule.constant_inputs.empty();
  }
  std::vector<std::string> names;
  for (const char* group : {"floats", "integers"}) {
    const uint64_t bits = target.type_groups.at(group).bits;
    if ((types.bits & bits) != bits) continue;
    names.emplace_back(group);
    types.bits &= ~bits;
  }
  for (int bit = 0; bit < 64; ++bit) {
    const auto dtype = static_cast<DType>(bit);
    if (types.Has(dtype)) names.emplace_back(DTypeName(dtype));
  }
  return absl::StrCat(absl::StrJoin(names, ", "), limited ? " (limits)" : "");
}

std::string MakeTable() {
  const std::vector<std::string> kernels = CpuOperators();
  const TargetTable hip = Must(LoadTargetTable("hip-amd"));
  std::map<std::pair<std::string, std::string>, std::string> rows;
  std::vector<SchemaSummary> schemas = ListSchemas();
  const OpRegistry ops;
  for (const OpDef* def : ops.all()) {
    if ((def->traits & kForeign) == 0) continue;
    SchemaSummary& schema = schemas.emplace_back();
    std::tie(schema.domain, schema.op) = SplitOpName(def->name);
  }
  for (const SchemaSummary& schema : schemas) {
    const OpDef* def = ops.Find(schema.domain, schema.op);
    const bool is_layer = def != nullptr && (def->traits & (kComposite | kForeign)) != 0;
    const bool has_expression = is_layer && def->expression;
    const std::string name = schema.domain.empty() ? schema.op : schema.domain + "::" + schema.op;
    const char* cpu = std::ranges::binary_search(kernels, name) ? "kernel"
                      : RuntimeExecutes(schema, Side::kHost)    ? "runtime"
                      : schema.has_function_body                ? "function"
                      : is_layer                                ? "expansion"
                                                                : "none";
    const auto listed =
        hip.ops.find(schema.domain.empty() ? schema.op : schema.domain + ":" + schema.op);
    const std::string gpu = RuntimeExecutes(schema, Side::kGpu) ? "runtime"
                            : listed != hip.ops.end()           ? DescribeTypes(hip, listed->second)
                            : has_expression                    ? "floats"
                            : is_layer                          ? "expansion"
                                                                : "";
    rows[{schema.domain, schema.op}] = absl::StrCat("| ", name, " | ", cpu, " | ", gpu, " |\n");
  }
  std::string table = kHeader;
  for (const auto& [key, row] : rows) table += row;
  return table;
}

TEST(OperatorTableTest, IsCurrent) {
  std::ostringstream contents;
  contents << std::ifstream(kPage).rdbuf();
  const std::string page = contents.str();
  const size_t start = page.find(kHeader);
  ASSERT_NE(start, std::string::npos);
  // NOLINTNEXTLINE(concurrency-mt-unsafe): nothing sets one.
  if (std::getenv("ONNXOPT_UPDATE") != nullptr) {
    std::ofstream(kPage) << page.substr(0, start) << MakeTable();
    return;
  }
  EXPECT_EQ(page.substr(start), MakeTable()) << "run this test with ONNXOPT_UPDATE=1";
}

}  // namespace
}  // namespace onnxopt

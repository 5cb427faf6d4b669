#include "tools/pack_buffers/buffer_table.h"

#include <algorithm>
#include <array>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "onnxopt/status.h"
#include "tools/pack_buffers/csv.h"

namespace onnxopt {
namespace {

using Row = std::vector<std::string>;
constexpr std::array<std::string_view, 4> kColumns = {"id", "lower", "upper", "size"};

struct Header {
  CsvReader reader;  // Just after the header.
  char separator;
  Row names;
  std::array<size_t, kColumns.size()> positions = {};
};

// The header is the first row that names all the columns, under any of the usual separators.
// Titles, notes and Excel's "sep=;" may stand above it.
absl::StatusOr<Header> FindHeader(std::string_view text) {
  constexpr int kMaxLinesAbove = 100;
  std::vector<std::string_view> least_missing(kColumns.begin(), kColumns.end());
  for (const char separator : {',', ';', '\t', '|'}) {
    Header header = {.reader = CsvReader(text, separator), .separator = separator, .names = {}};
    while (!header.reader.done() && header.reader.line() <= kMaxLinesAbove &&
           header.reader.ReadRow(header.names).ok()) {
      for (std::string& name : header.names) absl::AsciiStrToLower(&name);
      std::vector<std::string_view> missing;
      for (size_t i = 0; i < kColumns.size(); ++i) {
        header.positions[i] = std::ranges::find(header.names, kColumns[i]) - header.names.begin();
        if (header.positions[i] == header.names.size()) missing.push_back(kColumns[i]);
      }
      if (missing.empty()) return header;
      if (missing.size() < least_missing.size()) least_missing = missing;
    }
  }
  return Invalid("the header must name the columns id, lower, upper and size; missing: ",
                 absl::StrJoin(least_missing, ", "));
}

absl::StatusOr<PackBuffer> ParseBuffer(const Row& row, const Header& header) {
  for (size_t i = header.names.size(); i < row.size(); ++i) {
    if (row[i].empty()) continue;
    return Invalid("the row has ", row.size(), " cells and the header ", header.names.size());
  }
  std::array<int64_t, kColumns.size()> numbers = {};
  for (size_t i = 0; i < kColumns.size(); ++i) {
    if (header.positions[i] >= row.size()) return Invalid("the row has no ", kColumns[i]);
    if (i == 0) continue;
    const auto number = ParseWholeNumber(row[header.positions[i]], header.separator);
    if (!number.ok()) return Within(kColumns[i], number.status());
    numbers[i] = *number;
  }
  const PackBuffer buffer = {.lower = numbers[1], .upper = numbers[2], .size = numbers[3]};
  const std::string& id = row[header.positions[0]];
  if (id.empty()) return Invalid("the id is empty");
  if (buffer.size < 0) return Invalid("buffer '", id, "' has the negative size ", buffer.size);
  if (buffer.upper < buffer.lower) {
    return Invalid("buffer '", id, "' has upper ", buffer.upper, " below lower ", buffer.lower);
  }
  return buffer;
}

// A spreadsheet's last row may hold the sums of its columns.
void DropTotal(BufferTable& table) {
  std::vector<PackBuffer>& buffers = table.problem.buffers;
  if (buffers.size() < 3) return;
  const std::string id = absl::AsciiStrToLower(table.ids.back());
  if (id != "total" && id != "totals" && id != "grand total" && id != "sum") return;
  uint64_t sum = 0;
  for (size_t i = 0; i + 1 < buffers.size(); ++i) sum += buffers[i].size;
  if (std::cmp_not_equal(sum, buffers.back().size)) return;
  table.warnings.push_back("the last row, '" + table.ids.back() + "', is a sum and is ignored");
  buffers.pop_back();
  table.ids.pop_back();
}

}  // namespace

absl::StatusOr<BufferTable> BufferTable::Parse(std::string bytes) {
  ASSIGN_OR_RETURN(const std::string text, DecodeText(std::move(bytes)));
  ASSIGN_OR_RETURN(Header header, FindHeader(text));
  BufferTable table;
  for (const std::string& name : header.names) {
    if (std::ranges::find(kColumns, name) == kColumns.end()) {
      if (!name.empty()) table.warnings.push_back("the column '" + name + "' is ignored");
    } else if (std::ranges::count(header.names, name) > 1) {
      return Invalid("line ", header.reader.line(), ": two columns are named ", name);
    }
  }

  absl::flat_hash_map<std::string, int64_t> lines;
  Row row;
  const auto read_row = [&]() -> absl::Status {
    RETURN_IF_ERROR(header.reader.ReadRow(row));
    if (std::ranges::all_of(row, &std::string::empty)) return absl::OkStatus();
    ASSIGN_OR_RETURN(table.problem.buffers.emplace_back(), ParseBuffer(row, header));
    const std::string& id = table.ids.emplace_back(row[header.positions[0]]);
    const auto [first, is_new] = lines.emplace(id, header.reader.line());
    return is_new ? absl::OkStatus()
                  : Invalid("the id '", id, "' is already used on line ", first->second);
  };
  while (!header.reader.done()) {
    const absl::Status status = read_row();
    if (!status.ok()) return Within(absl::StrCat("line ", header.reader.line()), status);
  }
  DropTotal(table);
  return table;
}

std::string BufferTable::Format(const Packing& packing) const {
  std::string text = "id,lower,upper,size,offset\n";
  for (size_t i = 0; i < ids.size(); ++i) {
    const auto& [lower, upper, size] = problem.buffers[i];
    absl::StrAppend(&text, CsvCell(ids[i]), ",", lower, ",", upper, ",", size, ",",
                    packing.offsets[i], "\n");
  }
  return text;
}

}  // namespace onnxopt

// CSV as spreadsheets save it.
#ifndef ONNXOPT_TOOLS_PACK_BUFFERS_CSV_H_
#define ONNXOPT_TOOLS_PACK_BUFFERS_CSV_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace onnxopt {

// Drops a byte order mark. Text is UTF-16 if that mark says so, and otherwise stays as it is.
absl::StatusOr<std::string> DecodeText(std::string bytes);

// Reads rows as RFC 4180 has them, but with any line ending, and trims the cells.
class CsvReader {
 public:
  CsvReader(std::string_view text, char separator) : rest_(text), separator_(separator) {}

  bool done() const { return rest_.empty(); }
  absl::Status ReadRow(std::vector<std::string>& cells);
  // The line on which the last row started, from 1.
  int64_t line() const { return row_line_; }

 private:
  absl::Status ReadCell(std::string& cell);

  std::string_view rest_;
  char separator_;
  int64_t next_line_ = 1;
  int64_t row_line_ = 0;
};

// Takes "1024", "1024.00" and "1,048,576", also with the two marks exchanged. Refuses what may have
// been rounded ("1.05E+06") or has two readings ("1.000").
absl::StatusOr<int64_t> ParseWholeNumber(std::string_view cell, char separator);

// Quotes a cell if it needs that.
std::string CsvCell(std::string_view text);

}  // namespace onnxopt

#endif  // ONNXOPT_TOOLS_PACK_BUFFERS_CSV_H_

// Protobuf's wire format, read and written directly.
//
// Protobuf's own classes copy every weight and stop at 2 GB. Here a field that is read is a view of
// the mapped file, and a large field that is written stays where it is until it is streamed out.
#ifndef ONNXOPT_IR_ONNX_WIRE_H_
#define ONNXOPT_IR_ONNX_WIRE_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "ir/support/files.h"

namespace onnxopt {

// A tag is a field's number and wire type. A known number of another type is an unknown field.
constexpr uint32_t VarintTag(uint32_t number) { return number << 3; }
constexpr uint32_t Fixed64Tag(uint32_t number) { return number << 3 | 1; }
constexpr uint32_t BytesTag(uint32_t number) { return number << 3 | 2; }
constexpr uint32_t Fixed32Tag(uint32_t number) { return number << 3 | 5; }

// Fields from this number on stand only in Annotations::other_fields, never in a file. Protobuf
// reserves the thousand numbers, so no schema has them.
inline constexpr uint32_t kFirstPrivateField = 19000;

struct WireField {
  uint32_t tag = 0;
  int64_t value = 0;       // Of a varint.
  std::string_view bytes;  // What follows the tag, without a length.
  std::string_view whole;

  uint32_t number() const { return tag >> 3; }
  bool is_private() const { return number() - kFirstPrivateField < 1000; }
  // Adds a field of a file to `other_fields`.
  void KeepIn(std::string& other_fields) const;
  // Reads a string. One that is there but empty is kept, since `text` cannot tell.
  void ReadString(std::string& text, std::string& other_fields) const;
};

class WireReader {
 public:
  explicit WireReader(std::string_view message) : rest_(message) {}

  // False at the end and on damage: status() tells which.
  bool Next(WireField& field);
  absl::Status status() const;

 private:
  std::string_view rest_;
  const char* damage_ = nullptr;
};

// Takes a varint off the front of `bytes`.
bool ReadVarint(std::string_view& bytes, uint64_t& value);
// Appends one field of a repeated integer, packed or not.
absl::Status ReadInts(const WireField& field, std::vector<int64_t>& values);
// The last such field of `message`, or nothing.
WireField FindField(std::string_view message, uint32_t tag);

class WireWriter {
 public:
  void Int(uint32_t number, int64_t value);
  void Float(uint32_t number, float value);
  void Bytes(uint32_t number, std::string_view bytes);
  void BytesUnlessEmpty(uint32_t number, std::string_view bytes);
  // A StringStringEntryProto.
  void Entry(uint32_t number, std::string_view key, std::string_view value);

  // What is written between the two is the content of one field.
  void Begin(uint32_t number);
  void End();
  // Bytes as they are. They must outlive the writer. `file` is where they may be mapped from.
  void Borrow(std::string_view bytes, const MappedFile* file);
  // Those of `other_fields` that are not private and whose numbers this message does not have yet.
  void OtherFields(std::string_view other_fields);

  int64_t size() const { return static_cast<int64_t>(buffer_.size()) + borrowed_bytes_; }
  std::string Finish() &&;
  void CopyTo(char* out) const;  // Which has room for size() bytes.
  absl::Status WriteTo(AtomicFile& out) const;

 private:
  struct Borrowed {
    size_t position;  // In the buffer.
    std::string_view bytes;
    const MappedFile* file;
  };
  struct Open {
    size_t position;  // Of the byte kept for the length.
    int64_t start;
    uint64_t outer_numbers;
  };

  void Tag(uint32_t tag);

  std::string buffer_;
  std::vector<Borrowed> borrowed_;
  int64_t borrowed_bytes_ = 0;
  absl::InlinedVector<Open, 8> open_;
  uint64_t numbers_ = 0;  // A bit for each field of the innermost message.
};

// Writes `bytes` piece by piece, and keeps no piece of `file` resident.
absl::Status StreamBytes(std::string_view bytes, const MappedFile* file, AtomicFile& out);

}  // namespace onnxopt

#endif  // ONNXOPT_IR_ONNX_WIRE_H_

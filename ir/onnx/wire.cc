#include "ir/onnx/wire.h"

#include <bit>

#include "onnxopt/status.h"

namespace onnxopt {
namespace {

static_assert(std::endian::native == std::endian::little, "weights are used as ONNX stores them");

void AppendVarint(std::string& out, uint64_t value) {
  for (; value >= 0x80; value >>= 7) out.push_back(static_cast<char>(value | 0x80));
  out.push_back(static_cast<char>(value));
}

}  // namespace

void WireField::KeepIn(std::string& other_fields) const {
  if (!is_private()) other_fields.append(whole);
}

void WireField::ReadString(std::string& text, std::string& other_fields) const {
  text = bytes;
  if (bytes.empty()) KeepIn(other_fields);
}

bool ReadVarint(std::string_view& bytes, uint64_t& value) {
  value = 0;
  for (size_t i = 0; i < bytes.size() && i < 10; ++i) {
    const auto byte = static_cast<uint8_t>(bytes[i]);
    value |= static_cast<uint64_t>(byte & 0x7f) << (7 * i);
    if (byte < 0x80) {
      bytes.remove_prefix(i + 1);
      return true;
    }
  }
  return false;
}

bool WireReader::Next(WireField& field) {
  if (rest_.empty() || damage_ != nullptr) return false;
  const auto fail = [this](const char* damage) {
    damage_ = damage;
    return false;
  };
  static constexpr char kCutOff[] =
      "it is cut off: a field runs past the end; copy or download it again";
  static constexpr char kDamaged[] = "it is damaged or is not ONNX: its bytes are not protobuf's";
  const char* start = rest_.data();
  uint64_t tag = 0;
  if (!ReadVarint(rest_, tag)) return fail(rest_.size() < 10 ? kCutOff : kDamaged);
  if (tag < 8 || tag > UINT32_MAX) return fail(kDamaged);
  const char* payload = rest_.data();
  uint64_t value = 0;
  uint64_t length = 0;
  switch (tag & 7) {
    case VarintTag(0):
      if (!ReadVarint(rest_, value)) return fail(kCutOff);
      break;
    case BytesTag(0):
      if (!ReadVarint(rest_, length)) return fail(kCutOff);
      payload = rest_.data();
      break;
    case Fixed64Tag(0):
      length = 8;
      break;
    case Fixed32Tag(0):
      length = 4;
      break;
    default:
      return fail(kDamaged);
  }
  if (length > rest_.size()) return fail(kCutOff);
  rest_.remove_prefix(length);
  field.tag = static_cast<uint32_t>(tag);
  field.value = static_cast<int64_t>(value);
  field.bytes = std::string_view(payload, rest_.data() - payload);
  field.whole = std::string_view(start, rest_.data() - start);
  return true;
}

absl::Status WireReader::status() const {
  return damage_ == nullptr ? absl::OkStatus() : absl::DataLossError(damage_);
}

absl::Status ReadInts(const WireField& field, std::vector<int64_t>& values) {
  for (std::string_view rest = field.bytes; !rest.empty();) {
    uint64_t value = 0;
    if (!ReadVarint(rest, value)) return Invalid("a list of integers is damaged");
    values.push_back(static_cast<int64_t>(value));
  }
  return absl::OkStatus();
}

WireField FindField(std::string_view message, uint32_t tag) {
  WireField found;
  WireReader reader(message);
  for (WireField field; reader.Next(field);) {
    if (field.tag == tag) found = field;
  }
  return found;
}

void WireWriter::Tag(uint32_t tag) {
  if (tag >> 3 < 64) numbers_ |= uint64_t{1} << (tag >> 3);
  AppendVarint(buffer_, tag);
}

void WireWriter::Int(uint32_t number, int64_t value) {
  Tag(VarintTag(number));
  AppendVarint(buffer_, static_cast<uint64_t>(value));
}

void WireWriter::Float(uint32_t number, float value) {
  Tag(Fixed32Tag(number));
  buffer_.append(reinterpret_cast<const char*>(&value), sizeof(value));
}

void WireWriter::Bytes(uint32_t number, std::string_view bytes) {
  Tag(BytesTag(number));
  AppendVarint(buffer_, bytes.size());
  buffer_.append(bytes);
}

void WireWriter::BytesUnlessEmpty(uint32_t number, std::string_view bytes) {
  if (!bytes.empty()) Bytes(number, bytes);
}

void WireWriter::Entry(uint32_t number, std::string_view key, std::string_view value) {
  Begin(number);
  Bytes(1, key);
  Bytes(2, value);
  End();
}

void WireWriter::Begin(uint32_t number) {
  Tag(BytesTag(number));
  buffer_.push_back(0);
  open_.push_back({buffer_.size() - 1, size(), numbers_});
  numbers_ = 0;
}

void WireWriter::End() {
  const Open open = open_.back();
  open_.pop_back();
  numbers_ = open.outer_numbers;
  std::string length;
  AppendVarint(length, size() - open.start);
  if (length.size() == 1) {
    buffer_[open.position] = length[0];
    return;
  }
  buffer_.replace(open.position, 1, length);
  for (auto it = borrowed_.rbegin(); it != borrowed_.rend() && it->position > open.position; ++it) {
    it->position += length.size() - 1;
  }
}

void WireWriter::Borrow(std::string_view bytes, const MappedFile* file) {
  if (bytes.size() < 1024) {
    buffer_.append(bytes);
    return;
  }
  borrowed_.push_back({buffer_.size(), bytes, file});
  borrowed_bytes_ += static_cast<int64_t>(bytes.size());
}

void WireWriter::OtherFields(std::string_view other_fields) {
  WireReader reader(other_fields);
  for (WireField field; reader.Next(field);) {
    const bool written = field.number() < 64 && (numbers_ >> field.number() & 1) != 0;
    if (!written && !field.is_private()) buffer_.append(field.whole);
  }
}

std::string WireWriter::Finish() && {
  if (borrowed_.empty()) return std::move(buffer_);
  std::string all(size(), '\0');
  CopyTo(all.data());
  return all;
}

void WireWriter::CopyTo(char* out) const {
  size_t done = 0;
  for (const Borrowed& part : borrowed_) {
    out += buffer_.copy(out, part.position - done, done);
    out += part.bytes.copy(out, part.bytes.size());
    done = part.position;
  }
  buffer_.copy(out, std::string::npos, done);
}

absl::Status WireWriter::WriteTo(AtomicFile& out) const {
  const std::string_view buffer = buffer_;
  size_t done = 0;
  for (const Borrowed& part : borrowed_) {
    RETURN_IF_ERROR(out.Write(buffer.substr(done, part.position - done)));
    RETURN_IF_ERROR(StreamBytes(part.bytes, part.file, out));
    done = part.position;
  }
  return out.Write(buffer.substr(done));
}

absl::Status StreamBytes(std::string_view bytes, const MappedFile* file, AtomicFile& out) {
  constexpr size_t kPieceBytes = 8 << 20;
  for (size_t done = 0; done < bytes.size(); done += kPieceBytes) {
    const std::string_view piece = bytes.substr(done, kPieceBytes);
    RETURN_IF_ERROR(out.Write(piece));
    if (file != nullptr) file->Release(piece);
  }
  return absl::OkStatus();
}

}  // namespace onnxopt

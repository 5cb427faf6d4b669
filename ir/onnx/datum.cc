// A run's inputs and outputs as files: the messages of onnx-data.proto, and .npy.
#include "ir/onnx/datum.h"

#include "ir/core/npy.h"
#include "ir/onnx/codec.h"
#include "ir/support/text.h"
#include "onnxopt/io.h"
#include "onnxopt/status.h"

namespace onnxopt {
namespace {

// SequenceProto and OptionalProto number their fields alike: an item of the kind with index i here
// has the element type i + 1 and stands in field i + 3.
constexpr TypeKind kItemKinds[] = {TypeKind::kTensor, TypeKind::kSparseTensor, TypeKind::kSequence,
                                   TypeKind::kMap, TypeKind::kOptional};
enum ContainerField : uint8_t { kContainerName = 1, kElementType = 2, kFirstItemField = 3 };
enum MapField : uint8_t { kKeyType = 2, kKeys = 3, kStringKeys = 4, kValues = 5 };

using Source = std::shared_ptr<TensorSource>;

absl::StatusOr<Datum> Decode(std::string_view message, TypeKind kind, const Source& source,
                             int depth);

absl::StatusOr<Datum> DecodeMap(std::string_view message, const Source& source, int depth) {
  std::vector<int64_t> keys;
  std::vector<std::string> string_keys;
  WireReader reader(message);
  for (WireField field; reader.Next(field);) {
    if (field.number() == kKeys) RETURN_IF_ERROR(ReadInts(field, keys));
    if (field.tag == BytesTag(kStringKeys)) string_keys.emplace_back(field.bytes);
  }
  RETURN_IF_ERROR(reader.status());
  ASSIGN_OR_RETURN(Datum map, Decode(FindField(message, BytesTag(kValues)).bytes,
                                     TypeKind::kSequence, source, depth + 1));
  map.kind = TypeKind::kMap;
  const bool by_string =
      FindField(message, VarintTag(kKeyType)).value == static_cast<int>(DType::kString);
  const int64_t count = by_string ? std::ssize(string_keys) : std::ssize(keys);
  if (count != std::ssize(map.items)) {
    return Invalid("a map has ", count, " keys and ", map.items.size(), " values");
  }
  map.tensor = by_string ? Tensor::Of(DType::kString, {count}, std::move(string_keys))
                         : Tensor::Of(DType::kInt64, {count}, std::move(keys));
  return map;
}

absl::StatusOr<Datum> Decode(std::string_view message, TypeKind kind, const Source& source,
                             int depth) {
  if (depth > kMaxTypeDepth) return Invalid("it is nested more than ", kMaxTypeDepth, " deep");
  if (kind == TypeKind::kMap) return DecodeMap(message, source, depth);
  if (kind == TypeKind::kSparseTensor) {
    ASSIGN_OR_RETURN(const SparseTensor sparse, DecodeSparseTensor(message, source));
    ASSIGN_OR_RETURN(Tensor dense, sparse.ToDense());
    return Datum(std::move(dense));
  }
  if (kind != TypeKind::kSequence && kind != TypeKind::kOptional) {
    ASSIGN_OR_RETURN(const Tensor view, DecodeTensor(message, source));
    if (!view.has_data()) return Invalid("its external data is absent");
    ASSIGN_OR_RETURN(Tensor aligned, view.Clone());
    return Datum(std::move(aligned));
  }
  Datum container(kind, {});
  WireReader reader(message);
  for (WireField field; reader.Next(field);) {
    const uint32_t index = field.number() - kFirstItemField;
    if (index < std::size(kItemKinds) && field.tag == BytesTag(field.number())) {
      ASSIGN_OR_RETURN(container.items.emplace_back(),
                       Decode(field.bytes, kItemKinds[index], source, depth + 1));
    } else if (field.tag != BytesTag(kContainerName) && field.tag != VarintTag(kElementType)) {
      return Invalid("it holds no ", kind == TypeKind::kSequence ? "sequence" : "optional");
    }
  }
  RETURN_IF_ERROR(reader.status());
  if (kind == TypeKind::kOptional && container.items.size() > 1) {
    return Invalid("an optional has ", container.items.size(), " items");
  }
  return container;
}

absl::Status Encode(const Datum& datum, std::string_view name, WireWriter& out);

absl::Status EncodeItems(const std::vector<Datum>& items, TypeKind if_empty, WireWriter& out) {
  const auto index_of = [](TypeKind kind) {
    return static_cast<uint32_t>(std::ranges::find(kItemKinds, kind) - kItemKinds);
  };
  const uint32_t index = index_of(items.empty() ? if_empty : items[0].kind);
  out.Int(kElementType, index < std::size(kItemKinds) ? index + 1 : 0);
  for (const Datum& item : items) {
    out.Begin(kFirstItemField + index_of(item.kind));
    RETURN_IF_ERROR(Encode(item, "", out));
    out.End();
  }
  return absl::OkStatus();
}

absl::Status Encode(const Datum& datum, std::string_view name, WireWriter& out) {
  // Without its origin, since the bytes of a tensor that was read may have been written since.
  if (datum.is_tensor())
    return EncodeTensor(datum.tensor.Reshaped(datum.tensor.dims()), name, nullptr, out);
  out.BytesUnlessEmpty(kContainerName, name);
  if (datum.kind == TypeKind::kSequence) return EncodeItems(datum.items, TypeKind::kTensor, out);
  if (datum.kind == TypeKind::kOptional) return EncodeItems(datum.items, TypeKind::kUnknown, out);
  const Tensor& keys = datum.tensor;
  if (datum.kind != TypeKind::kMap ||
      (keys.dtype() != DType::kString && keys.dtype() != DType::kInt64)) {
    return Unsupported(
        "only tensors, sequences, optionals and maps by string or int64 are written");
  }
  out.Int(kKeyType, static_cast<int64_t>(keys.dtype()));
  for (int64_t i = 0; i < keys.size(); ++i) {
    if (keys.dtype() == DType::kString) {
      out.Bytes(kStringKeys, keys.data<std::string>()[i]);
    } else {
      out.Int(kKeys, keys.data<int64_t>()[i]);
    }
  }
  out.Begin(kValues);
  RETURN_IF_ERROR(EncodeItems(datum.items, TypeKind::kTensor, out));
  out.End();
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Datum> LoadDatum(const std::string& path, TypeKind kind) {
  auto source = std::make_shared<TensorSource>();
  source->path = path;
  ASSIGN_OR_RETURN(source->file, MappedFile::Open(path));
  const auto read = [&]() -> absl::StatusOr<Datum> {
    if (!path.ends_with(".npy")) return Decode(source->file->bytes(), kind, source, 1);
    if (kind == TypeKind::kSequence || kind == TypeKind::kMap) {
      return Invalid("a .npy file holds one tensor; give a sequence or a map as .pb");
    }
    ASSIGN_OR_RETURN(Datum tensor, DecodeNpy(source->file->bytes()));
    return kind == TypeKind::kOptional ? Datum(kind, {tensor}) : tensor;
  };
  absl::StatusOr<Datum> datum = read();
  if (!datum.ok()) return Within(Printable(path), datum.status());
  return datum;
}

absl::StatusOr<std::unique_ptr<AtomicFile>> PrepareDatumFile(const Datum& datum,
                                                             std::string_view name,
                                                             const std::string& path) {
  ASSIGN_OR_RETURN(std::unique_ptr<AtomicFile> file, AtomicFile::Create(path));
  if (path.ends_with(".npy")) {
    if (!datum.is_tensor() || datum.tensor.space() == Space::kGpu || !datum.tensor.has_data()) {
      return Invalid(Printable(path), ": a .npy file holds one tensor from the host; write .pb");
    }
    const absl::StatusOr<std::string> bytes = EncodeNpy(datum.tensor);
    RETURN_IF_ERROR(Within(Printable(path), bytes.status()));
    RETURN_IF_ERROR(file->Write(*bytes));
    return file;
  }
  WireWriter out;
  RETURN_IF_ERROR(Within(Printable(path), Encode(datum, name, out)));
  RETURN_IF_ERROR(out.WriteTo(*file));
  return file;
}

absl::Status SaveDatum(const Datum& datum, std::string_view name, const std::string& path) {
  ASSIGN_OR_RETURN(const std::unique_ptr<AtomicFile> file, PrepareDatumFile(datum, name, path));
  return file->Commit();
}

}  // namespace onnxopt

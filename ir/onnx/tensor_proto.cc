#include "ir/onnx/tensor_proto.h"

#include <cstring>
#include <filesystem>

#include "absl/strings/numbers.h"
#include "ir/support/text.h"
#include "onnxopt/status.h"

namespace onnxopt {
namespace {

namespace fs = std::filesystem;

enum TensorField : uint8_t {
  kDims = 1,
  kDataType = 2,
  kFloatData = 4,
  kInt32Data = 5,
  kStringData = 6,
  kInt64Data = 7,
  kTensorName = 8,
  kRawData = 9,
  kDoubleData = 10,
  kUint64Data = 11,
  kExternalData = 13,
  kDataLocation = 14,
};
enum SparseField : uint8_t { kSparseValues = 1, kSparseIndices = 2, kSparseDims = 3 };

constexpr size_t kMaxRank = 1024;

// The field that holds elements of this type when raw_data does not.
TensorField TypedField(DType dtype) {
  switch (dtype) {
    case DType::kFloat32:
    case DType::kComplex64:
      return kFloatData;
    case DType::kFloat64:
    case DType::kComplex128:
      return kDoubleData;
    case DType::kInt64:
      return kInt64Data;
    case DType::kUint32:
    case DType::kUint64:
      return kUint64Data;
    case DType::kString:
      return kStringData;
    default:
      return kInt32Data;
  }
}

template <typename Visit>
void ForEachDataField(const TensorOrigin& origin, const Visit& visit) {
  for (const std::string_view run : origin.data_fields) {
    WireReader reader(run);
    for (WireField field; reader.Next(field);) visit(field);
  }
}

// Reads one tensor's elements once its other fields are known.
class ElementReader {
 public:
  ElementReader(DType dtype, absl::Span<const int64_t> dims, int64_t byte_size,
                TensorSource& source, TensorOrigin& origin)
      : dtype_(dtype), dims_(dims), byte_size_(byte_size), source_(source), origin_(origin) {}

  absl::StatusOr<Tensor> Inside() {
    if (dtype_ == DType::kString) return Strings();
    const TensorField typed = TypedField(dtype_);
    std::string_view raw;
    absl::InlinedVector<std::string_view, 1> runs;
    ForEachDataField(origin_, [&](const WireField& field) {
      if (field.number() == kRawData) raw = field.bytes;
      if (field.number() == typed) runs.push_back(field.bytes);
    });
    if (!raw.empty() || runs.empty()) return View(raw, source_.file);
    const bool is_varint = typed != kFloatData && typed != kDoubleData;
    if (!is_varint && runs.size() == 1) return View(runs[0], source_.file);

    // An integer field holds one element, or one byte of packed elements.
    const size_t width = std::max(BitWidth(dtype_) / 8, 1);
    auto elements = std::make_shared<std::string>();
    for (std::string_view run : runs) {
      if (!is_varint) elements->append(run);
      while (is_varint && !run.empty()) {
        uint64_t value = 0;
        if (!ReadVarint(run, value)) return Invalid("its list of integers is damaged");
        if (dtype_ == DType::kBool) value = value != 0 ? 1 : 0;
        elements->append(reinterpret_cast<const char*>(&value), width);
      }
    }
    for (const std::string_view run : origin_.data_fields) {
      if (run.size() > 1 << 20) source_.file->Release(run);
    }
    return View(*elements, elements);
  }

  absl::StatusOr<Tensor> External() {
    if (dtype_ == DType::kString) return Invalid("strings cannot be external data");
    std::map<std::string_view, std::string_view> entries;
    ForEachDataField(origin_, [&](const WireField& field) {
      if (field.number() != kExternalData) return;
      entries[FindField(field.bytes, BytesTag(1)).bytes] =
          FindField(field.bytes, BytesTag(2)).bytes;
    });
    int64_t offset = 0;
    int64_t length = byte_size_;
    for (const auto& [key, number] : {std::pair("offset", &offset), std::pair("length", &length)}) {
      const auto it = entries.find(key);
      if (it != entries.end() && (!absl::SimpleAtoi(it->second, number) || *number < 0)) {
        return Invalid("its external ", key, " '", Printable(it->second), "' is not a size");
      }
    }
    if (length == 0) length = byte_size_;  // As ONNX's own loader reads it.
    RETURN_IF_ERROR(CheckSize(length));
    RETURN_IF_ERROR(Open(entries["location"]));
    const std::shared_ptr<const MappedFile>& file = origin_.external->file;
    if (file == nullptr) return Tensor(dtype_, dims_, nullptr);
    const int64_t size = std::ssize(file->bytes());
    if (file->bytes().size() < 512 && file->bytes().starts_with("version https://git-lfs")) {
      return Invalid(Printable(origin_.external->path),
                     " is a Git LFS pointer, not the weights; run 'git lfs pull'");
    }
    if (offset > size || length > size - offset) {
      return Invalid(Printable(origin_.external->path), " is cut off: it has ", size,
                     " bytes, and the tensor takes ", length, " from offset ", offset,
                     "; copy or download it again");
    }
    return View(file->bytes().substr(offset, length), file);
  }

 private:
  absl::Status CheckSize(int64_t size) const {
    if (size == byte_size_ || BitWidth(dtype_) == 0) return absl::OkStatus();
    return Invalid("it has ", size, " bytes, but its shape ", FormatTensorType(dtype_, dims_),
                   " takes ", byte_size_, "; export the model again");
  }

  absl::StatusOr<Tensor> View(std::string_view bytes, std::shared_ptr<const void> owner) {
    RETURN_IF_ERROR(CheckSize(std::ssize(bytes)));
    // Passes read small tensors element by element.
    if (bytes.size() <= 4096 && reinterpret_cast<uintptr_t>(bytes.data()) % 8 != 0) {
      auto copy = std::make_shared<std::string>(bytes);
      bytes = *copy;
      owner = std::move(copy);
    }
    origin_.bytes = bytes;
    return Tensor(dtype_, dims_, const_cast<char*>(bytes.data()), Space::kHost, std::move(owner));
  }

  absl::StatusOr<Tensor> Strings() {
    std::vector<std::string> strings;
    ForEachDataField(origin_, [&](const WireField& field) {
      if (field.number() == kStringData) strings.emplace_back(field.bytes);
    });
    if (std::ssize(strings) != ElementCount(dims_)) {
      return Invalid("it has ", strings.size(), " strings, but its shape is ",
                     FormatTensorType(dtype_, dims_), "; export the model again");
    }
    return Tensor::Of(dtype_, dims_, std::move(strings));
  }

  // The check is of the name alone. Links are followed, as download caches are made of them.
  absl::Status Open(std::string_view location) {
    if (location.empty()) return Invalid("its external data has no location");
    const fs::path relative = fs::path(location).lexically_normal();
    if (relative.is_absolute() || *relative.begin() == ".." ||
        location.find('\0') != std::string_view::npos) {
      return Invalid("its external data '", Printable(location),
                     "' lies outside the model's folder; move the file beside the model and name "
                     "it by a relative path");
    }
    const auto [it, is_new] = source_.externals.try_emplace(relative.string());
    origin_.external = &it->second;
    if (!is_new || source_.path.empty()) return absl::OkStatus();

    std::error_code error;
    fs::path path = fs::path(source_.path).parent_path() / relative;
    it->second.path = path.string();
    if (!fs::exists(path, error)) {
      // The model's name may be a link to the folder that has the weights.
      path = fs::canonical(source_.path, error).parent_path() / relative;
      if (error || !fs::exists(path, error)) return absl::OkStatus();
      it->second.path = path.string();
    }
    if (!fs::is_regular_file(path, error)) {
      return Invalid("its external data ", Printable(path.string()), " is not a regular file");
    }
    ASSIGN_OR_RETURN(it->second.file, MappedFile::Open(path.string(), &source_.copy_budget));
    return absl::OkStatus();
  }

  DType dtype_;
  absl::Span<const int64_t> dims_;
  int64_t byte_size_;
  TensorSource& source_;
  TensorOrigin& origin_;
};

absl::Status CheckDims(DType dtype, absl::Span<const int64_t> dims) {
  if (dims.size() > kMaxRank) return Invalid("it has ", dims.size(), " axes, over ", kMaxRank);
  if (ElementCount(dims) && ByteSize(dtype, dims)) return absl::OkStatus();
  const bool negative = std::ranges::any_of(dims, [](int64_t size) { return size < 0; });
  return Invalid("its shape ", FormatTensorType(dtype, dims),
                 negative ? " has a negative size" : " overflows 64 bits");
}

absl::Status CheckSparse(const SparseTensor& sparse) {
  RETURN_IF_ERROR(CheckDims(sparse.values.dtype(), sparse.dims));
  const Tensor& indices = sparse.indices;
  const int64_t count = sparse.values.size();
  if (sparse.values.rank() != 1) return Invalid("its values are not a list");
  if (count == 0 && indices.size() == 0) return absl::OkStatus();
  const Dims limits = indices.rank() == 1 ? Dims{*ElementCount(sparse.dims)} : sparse.dims;
  if (!IsInteger(indices.dtype()) ||
      (indices.dims() != Dims{count} && indices.dims() != Dims{count, std::ssize(limits)})) {
    return Invalid("its indices ", FormatTensorType(indices.dtype(), indices.dims()),
                   " do not match its ", count, " values");
  }
  if (indices.dtype() != DType::kInt64 || !indices.has_data()) return absl::OkStatus();
  for (int64_t i = 0; i < indices.size(); ++i) {
    int64_t index = 0;
    std::memcpy(&index, indices.data<char>() + i * sizeof(index), sizeof(index));
    if (index < 0 || index >= limits[i % limits.size()]) {
      return Invalid("its index ", index, " lies outside its shape");
    }
  }
  return absl::OkStatus();
}

}  // namespace

const TensorOrigin* TensorOrigin::OfUnchanged(const Tensor& tensor) {
  const TensorOrigin* origin = tensor.origin().get();
  if (origin == nullptr) return nullptr;
  const Tensor& read = origin->as_read;
  const bool same = read.data() == tensor.data() && read.dtype() == tensor.dtype() &&
                    read.size() == tensor.size();
  return same ? origin : nullptr;
}

std::string_view NameOfTensor(std::string_view message) {
  return FindField(message, BytesTag(kTensorName)).bytes;
}

absl::StatusOr<Tensor> DecodeTensor(std::string_view message,
                                    const std::shared_ptr<TensorSource>& source) {
  auto origin = std::make_shared<TensorOrigin>();
  origin->source = source;
  std::vector<int64_t> dims;
  DType dtype = DType::kUndefined;
  bool is_external = false;
  WireReader reader(message);
  for (WireField field; reader.Next(field);) {
    switch (field.tag) {
      case VarintTag(kDims):
      case BytesTag(kDims):
        RETURN_IF_ERROR(ReadInts(field, dims));
        break;
      case VarintTag(kDataType):
        dtype = static_cast<DType>(field.value);
        break;
      case BytesTag(kTensorName):
        origin->name = field.bytes;
        break;
      case VarintTag(kDataLocation):
        is_external = field.value == 1;
        [[fallthrough]];
      case BytesTag(kExternalData):
      case BytesTag(kRawData):
      case BytesTag(kStringData):
      case BytesTag(kFloatData):
      case Fixed32Tag(kFloatData):
      case BytesTag(kDoubleData):
      case Fixed64Tag(kDoubleData):
      case BytesTag(kInt32Data):
      case VarintTag(kInt32Data):
      case BytesTag(kInt64Data):
      case VarintTag(kInt64Data):
      case BytesTag(kUint64Data):
      case VarintTag(kUint64Data): {
        auto& runs = origin->data_fields;
        if (!runs.empty() && runs.back().data() + runs.back().size() == field.whole.data()) {
          runs.back() = {runs.back().data(), runs.back().size() + field.whole.size()};
        } else {
          runs.push_back(field.whole);
        }
        break;
      }
      default:
        field.KeepIn(origin->other_fields);
    }
  }
  const auto read = [&]() -> absl::StatusOr<Tensor> {
    RETURN_IF_ERROR(reader.status());
    if (dtype <= DType::kUndefined) return Invalid("it has no element type");
    RETURN_IF_ERROR(CheckDims(dtype, dims));
    ElementReader elements(dtype, dims, *ByteSize(dtype, dims), *source, *origin);
    return is_external ? elements.External() : elements.Inside();
  };
  absl::StatusOr<Tensor> tensor = read();
  if (!tensor.ok()) {
    const std::string name = Printable(origin->name.value_or(""));
    return Within(name.empty() ? "a tensor" : absl::StrCat("tensor '", name, "'"), tensor.status());
  }
  origin->as_read = *tensor;
  tensor->set_origin(std::move(origin));
  return tensor;
}

absl::StatusOr<SparseTensor> DecodeSparseTensor(std::string_view message,
                                                const std::shared_ptr<TensorSource>& source) {
  SparseTensor sparse;
  std::vector<int64_t> dims;
  WireReader reader(message);
  for (WireField field; reader.Next(field);) {
    if (field.tag == BytesTag(kSparseValues)) {
      ASSIGN_OR_RETURN(sparse.values, DecodeTensor(field.bytes, source));
    } else if (field.tag == BytesTag(kSparseIndices)) {
      ASSIGN_OR_RETURN(sparse.indices, DecodeTensor(field.bytes, source));
    } else if (field.number() == kSparseDims) {
      RETURN_IF_ERROR(ReadInts(field, dims));
    }
  }
  RETURN_IF_ERROR(reader.status());
  if (sparse.values.origin() == nullptr) return Invalid("a sparse tensor has no values");
  sparse.dims.assign(dims.begin(), dims.end());
  const std::string name = Printable(sparse.values.origin()->name.value_or(""));
  RETURN_IF_ERROR(Within(absl::StrCat("sparse tensor '", name, "'"), CheckSparse(sparse)));
  return sparse;
}

std::string_view RawBytes(const Tensor& tensor) {
  if (const TensorOrigin* origin = TensorOrigin::OfUnchanged(tensor)) return origin->bytes;
  if (tensor.dtype() == DType::kString || tensor.data() == nullptr) return {};
  return {tensor.data<char>(), static_cast<size_t>(tensor.byte_size())};
}

const MappedFile* FileOf(const Tensor& tensor) {
  const TensorOrigin* origin = tensor.origin().get();
  if (origin == nullptr) return nullptr;
  return origin->external != nullptr ? origin->external->file.get() : origin->source->file.get();
}

absl::Status EncodeTensor(const Tensor& tensor, std::optional<std::string_view> name,
                          const TensorPlacer& placer, WireWriter& out) {
  using Kind = TensorPlace::Kind;
  const TensorOrigin* unchanged = TensorOrigin::OfUnchanged(tensor);
  if (!name && tensor.origin() != nullptr) name = tensor.origin()->name;
  if (tensor.space() == Space::kGpu || (!tensor.has_data() && unchanged == nullptr)) {
    return Invalid("tensor '", Printable(name.value_or("")), "' has no bytes on the host to write");
  }
  TensorPlace place = placer ? placer(tensor) : TensorPlace{};
  if (place.kind == Kind::kInside && unchanged != nullptr &&
      (unchanged->external == nullptr || !tensor.has_data())) {
    place.kind = Kind::kAsRead;
  }

  for (const int64_t size : tensor.dims()) out.Int(kDims, size);
  out.Int(kDataType, static_cast<int64_t>(tensor.dtype()));
  if (name) out.Bytes(kTensorName, *name);
  if (place.kind == Kind::kAsRead && unchanged != nullptr) {
    for (const std::string_view run : unchanged->data_fields) {
      out.Borrow(run, unchanged->source->file.get());
    }
  } else if (place.kind == Kind::kExternal) {
    out.Entry(kExternalData, "location", place.location);
    out.Entry(kExternalData, "offset", absl::StrCat(place.offset));
    out.Entry(kExternalData, "length", absl::StrCat(RawBytes(tensor).size()));
    out.Int(kDataLocation, 1);
  } else if (tensor.dtype() == DType::kString) {
    for (int64_t i = 0; i < tensor.size(); ++i) {
      out.Bytes(kStringData, tensor.data<std::string>()[i]);
    }
  } else {
    out.Begin(kRawData);
    out.Borrow(RawBytes(tensor), FileOf(tensor));
    out.End();
  }
  if (tensor.origin() != nullptr) out.OtherFields(tensor.origin()->other_fields);
  return absl::OkStatus();
}

absl::Status EncodeSparseTensor(const SparseTensor& tensor, std::optional<std::string_view> name,
                                const TensorPlacer& placer, WireWriter& out) {
  // ONNX's tools do not look for a sparse tensor's external data, so none is made.
  const TensorPlacer as_before = [&](const Tensor& part) {
    const TensorOrigin* origin = TensorOrigin::OfUnchanged(part);
    return placer && origin != nullptr && origin->external != nullptr ? placer(part)
                                                                      : TensorPlace{};
  };
  out.Begin(kSparseValues);
  RETURN_IF_ERROR(EncodeTensor(tensor.values, name, as_before, out));
  out.End();
  if (tensor.indices.dtype() != DType::kUndefined) {
    out.Begin(kSparseIndices);
    RETURN_IF_ERROR(EncodeTensor(tensor.indices, std::nullopt, as_before, out));
    out.End();
  }
  for (const int64_t size : tensor.dims) out.Int(kSparseDims, size);
  return absl::OkStatus();
}

}  // namespace onnxopt

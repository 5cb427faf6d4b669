#include "python/native/data.h"

#include <array>

namespace onnxopt::python {
namespace {

// Lends a tensor's bytes to NumPy, through the buffer protocol.
struct LentBytes {
  Tensor tensor;
  bool writable;
};

int LendBuffer(PyObject* self, Py_buffer* view, int flags) {
  if (!nb::inst_ready(self)) return PyBuffer_FillInfo(view, self, nullptr, 0, 1, flags);
  static char nothing;  // NumPy would take a null pointer for a request to allocate.
  auto& [tensor, writable] = *nb::inst_ptr<LentBytes>(self);
  return PyBuffer_FillInfo(view, self, tensor.size() > 0 ? tensor.mutable_data() : &nothing,
                           tensor.byte_size(), writable ? 0 : 1, flags);
}

// It is kept for good. A static's own guard could deadlock with the GIL, which an import drops.
nb::handle ArrayType() {
  static nb::handle type;
  if (!type.is_valid()) type = Import("_data", "ndarray").release();
  return type;
}

DType DTypeOfFormat(const Py_buffer& view) {
  const std::string_view format = view.format != nullptr ? view.format : "";
  constexpr std::string_view kLetters = "fBbHhil?edILqQ";
  constexpr DType kTypes[] = {DType::kFloat32, DType::kUint8,   DType::kInt8,   DType::kUint16,
                              DType::kInt16,   DType::kInt32,   DType::kInt64,  DType::kBool,
                              DType::kFloat16, DType::kFloat64, DType::kUint32, DType::kUint64,
                              DType::kInt64,   DType::kUint64};
  const size_t found = format.size() == 1 ? kLetters.find(format[0]) : std::string_view::npos;
  return found != std::string_view::npos ? kTypes[found] : DType::kUndefined;
}

// Null unless `array` is contiguous, and of a type that the buffer protocol knows.
std::shared_ptr<Py_buffer> BufferOf(nb::handle array) {
  auto view = std::make_unique<Py_buffer>();
  if (PyObject_GetBuffer(array.ptr(), view.get(), PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) != 0) {
    PyErr_Clear();
    return nullptr;
  }
  return {view.release(), [](Py_buffer* held) {
            const nb::gil_scoped_acquire locked;
            PyBuffer_Release(held);
            delete held;
          }};
}

std::string BytesOf(nb::handle text) {
  if (nb::bytes raw; nb::try_cast(text, raw)) return {raw.c_str(), raw.size()};
  if (std::string utf8; nb::try_cast(text, utf8)) return utf8;
  throw Failure(Invalid("a string must be bytes or a str that UTF-8 can encode, but one is a ",
                        nb::inst_name(text).c_str()));
}

template <typename T, typename Convert>
std::vector<T> ListOf(nb::handle items, const Convert& convert) {
  std::vector<T> list;
  for (const nb::handle item : items) list.push_back(convert(item));
  return list;
}

}  // namespace

Tensor ViewOf(nb::handle value, DType wanted) {
  if (value.type().is(ArrayType())) {
    const std::shared_ptr<Py_buffer> view = BufferOf(value);
    if (const DType dtype = view ? DTypeOfFormat(*view) : DType(); dtype != DType::kUndefined) {
      const Dims dims(view->shape, view->shape + view->ndim);
      return {dtype, dims, view->buf, Space::kHost, view};
    }
  }
  const auto [code, dims, elements] = nb::cast<std::tuple<int, std::vector<int64_t>, nb::object>>(
      Import("_data", "encode")(value, static_cast<int>(wanted)));
  const auto dtype = static_cast<DType>(code);
  if (dtype == DType::kString) {
    std::vector<std::string> strings;
    for (const nb::handle text : elements) strings.push_back(BytesOf(text));
    if (ElementCount(dims) != std::ssize(strings)) throw Failure(Internal("strings were lost"));
    return Tensor::Of(dtype, dims, std::move(strings));
  }
  const std::shared_ptr<Py_buffer> view = BufferOf(elements);
  if (view == nullptr || ByteSize(dtype, dims) != view->len) {
    throw Failure(Invalid("the array does not hold a ", FormatTensorType(dtype, dims)));
  }
  return {dtype, dims, view->buf, Space::kHost, view};
}

Tensor WeightOf(nb::handle value) {
  Tensor view = ViewOf(value);
  // Small ones decide sizes, so they must not change even if the array is made writable again.
  constexpr int64_t kLeastSharedBytes = 1 << 16;
  const bool shares =
      view.byte_size() >= kLeastSharedBytes && nb::cast<bool>(Import("_data", "is_frozen")(value));
  return shares ? view : Take(view.Clone());
}

Datum DatumOf(nb::handle value, const Type& type) {
  static const Type kAny;
  const Type& element = type.element != nullptr ? *type.element : kAny;
  const auto item = [&](nb::handle each) { return DatumOf(each, element); };
  if (type.kind == TypeKind::kOptional) {
    return {type.kind, value.is_none() ? std::vector<Datum>() : std::vector{item(value)}};
  }
  if (type.kind == TypeKind::kSequence) return {type.kind, ListOf<Datum>(value, item)};
  if (type.kind != TypeKind::kMap) return ViewOf(value, type.dtype);
  if (!PyDict_Check(value.ptr())) throw Failure(Invalid("a map must be a dict"));
  const nb::object keys = nb::steal(PyDict_Keys(value.ptr()));
  Datum map(type.kind, ListOf<Datum>(nb::steal(PyDict_Values(value.ptr())), item));
  map.tensor = ViewOf(keys, type.dtype);
  const auto is_scalar = [](const Datum& one) { return one.tensor.size() == 1; };
  if (map.tensor.dtype() != type.dtype || map.tensor.size() != std::ssize(map.items) ||
      (element.kind == TypeKind::kTensor && !std::ranges::all_of(map.items, is_scalar))) {
    throw Failure(Invalid("the dict is no ", type.ToString()));
  }
  return map;
}

nb::object NumpyType(DType dtype) {
  static std::array<nb::handle, 64> known;
  const auto code = static_cast<size_t>(dtype);
  if (dtype == DType::kUndefined || code >= known.size()) return nb::none();
  if (!known[code].is_valid()) known[code] = Import("_data", "numpy_type")(code).release();
  return nb::borrow(known[code]);
}

DType DTypeOf(nb::handle dtype) {
  return static_cast<DType>(nb::cast<int>(Import("_data", "onnx_type")(dtype)));
}

nb::object ArrayOf(const Tensor& tensor, bool writable) {
  if (!tensor.has_data()) throw Failure(absl::NotFoundError("the weight's file is absent"));
  const nb::object shape = nb::cast(std::vector(tensor.dims().begin(), tensor.dims().end()));
  if (tensor.dtype() == DType::kString) {
    const auto* strings = tensor.data<std::string>();
    return Import("_data", "strings")(std::vector(strings, strings + tensor.size()), shape);
  }
  const nb::object dtype = NumpyType(tensor.dtype());
  const nb::object bytes =
      nb::cast(LentBytes{tensor.owner() != nullptr ? tensor : Take(tensor.Clone()), writable});
  if (BitWidth(tensor.dtype()) >= 8) return ArrayType()(shape, dtype, bytes);
  return Import("_data", "unpack")(shape, dtype, bytes, BitWidth(tensor.dtype()));
}

nb::object ToPython(const Datum& datum) {
  if (datum.is_tensor()) return ArrayOf(datum.tensor, /*writable=*/true);
  nb::list items;
  for (const Datum& item : datum.items) items.append(ToPython(item));
  if (datum.kind == TypeKind::kSequence) return items;
  if (datum.kind == TypeKind::kMap) {
    return Import("_data", "mapping")(ArrayOf(datum.tensor, false), items);
  }
  return datum.items.empty() ? nb::none() : nb::object(items[0]);
}

nb::object ToPython(const Attribute::Data& data) {
  const auto convert = []<typename T>(const auto& self, const T& held) -> nb::object {
    if constexpr (std::is_same_v<T, Tensor>) {
      return held.has_data() ? ArrayOf(held, /*writable=*/false) : nb::none();
    } else if constexpr (std::is_same_v<T, SparseTensor>) {
      return ArrayOf(Take(held.ToDense()), /*writable=*/false);
    } else if constexpr (std::is_same_v<T, Type>) {
      return nb::cast(held.ToString());
    } else if constexpr (std::is_same_v<T, Attribute::Reference>) {
      return nb::cast("@" + held.name);
    } else if constexpr (std::is_arithmetic_v<T> || std::is_same_v<T, std::string>) {
      return nb::cast(held);
    } else if constexpr (requires { held.begin(); }) {
      nb::list items;
      for (const auto& item : held) items.append(self(self, item));
      return items;
    } else {
      return nb::none();
    }
  };
  return std::visit([&](const auto& held) { return convert(convert, held); }, data);
}

Attribute::Data AttributeOf(nb::handle value) {
  const auto [kind, plain] =
      nb::cast<std::pair<std::string, nb::object>>(Import("_data", "attribute")(value));
  const auto weight = [](nb::handle array) { return WeightOf(array); };
  if (kind == "int") return nb::cast<int64_t>(plain);
  if (kind == "float") return nb::cast<float>(plain);
  if (kind == "string") return BytesOf(plain);
  if (kind == "tensor") return weight(plain);
  if (kind == "ints") return nb::cast<std::vector<int64_t>>(plain);
  if (kind == "floats") return nb::cast<std::vector<float>>(plain);
  if (kind == "strings") return ListOf<std::string>(plain, BytesOf);
  return ListOf<Tensor>(plain, weight);
}

Attribute::Data Coerced(Attribute::Data data, bool wants_floats) {
  if (!wants_floats) return data;
  if (const auto* integer = std::get_if<int64_t>(&data)) return static_cast<float>(*integer);
  if (const auto* list = std::get_if<std::vector<int64_t>>(&data)) {
    return std::vector<float>(list->begin(), list->end());
  }
  return data;
}

bool HoldsFloats(const Attribute::Data& data) {
  return std::holds_alternative<float>(data) || std::holds_alternative<std::vector<float>>(data);
}

void BindData(nb::module_& module) {
  static PyType_Slot slots[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(LendBuffer)}, {}};
  nb::class_<LentBytes>(module, "LentBytes", nb::type_slots(slots));
}

}  // namespace onnxopt::python

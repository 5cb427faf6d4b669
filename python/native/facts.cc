#include "python/native/facts.h"

#include "python/native/data.h"

namespace onnxopt::python {
namespace {

using Size = std::variant<int64_t, DimHandle>;

Size SizeOf(const Dim& dim, uint64_t origin) {
  return dim.is_constant() ? Size(*dim.constant()) : Size(DimHandle{dim, origin});
}

// Adds the size's origin to `origin`.
Dim DimOf(const Size& size, uint64_t& origin) {
  if (const auto* constant = std::get_if<int64_t>(&size)) return *constant;
  const DimHandle& handle = std::get<DimHandle>(size);
  if (origin != 0 && origin != handle.origin) {
    throw Failure(Invalid("the size ", handle.dim.ToString(), " is of another model or call"));
  }
  origin = handle.origin;
  return handle.dim;
}

void BindArithmetic(nb::class_<DimHandle>& type, std::string_view name,
                    Dim (*compute)(const Dim&, const Dim&), bool divides = false) {
  for (const bool reflected : {false, true}) {
    const auto apply = [=](const DimHandle& self, const Size& other) {
      uint64_t origin = self.origin;
      const Dim given = DimOf(other, origin);
      if (divides && !reflected && given == 0) throw Failure(Invalid("a size is divided by zero"));
      return SizeOf(reflected ? compute(given, self.dim) : compute(self.dim, given), origin);
    };
    type.def(absl::StrCat(reflected ? "__r" : "__", name, "__").c_str(), apply, nb::is_operator());
  }
}

void MakeFact(FactHandle* self, nb::handle dtype,
              const std::optional<std::vector<std::optional<Size>>>& sizes) {
  FactHandle made;
  made.fact.kind = TypeKind::kTensor;
  if (!dtype.is_none()) made.fact.dtype = DTypeOf(dtype);
  if (sizes) {
    made.fact.shape.emplace();
    for (const std::optional<Size>& size : *sizes) {
      made.fact.shape->push_back(size ? DimOf(*size, made.origin) : Dim::Unknown());
    }
  }
  new (self) FactHandle(std::move(made));
}

}  // namespace

nb::object ShapeOf(const FactHandle& known) {
  if (!known.fact.is_tensor() || !known.fact.shape) return nb::none();
  std::vector<Size> sizes;
  for (const Dim& dim : *known.fact.shape) sizes.push_back(SizeOf(dim, known.origin));
  return nb::tuple(nb::cast(sizes));
}

nb::object ConstantOf(const FactHandle& known) {
  const Fact& fact = known.fact;
  if (fact.constant && fact.constant->has_data()) return ArrayOf(*fact.constant, false);
  return nb::none();
}

Type DeclaredType(nb::handle dtype, nb::handle shape) {
  Type type = {.kind = TypeKind::kTensor, .dtype = DTypeOf(dtype)};
  if (shape.is_none()) return type;
  type.shape.emplace();
  for (const nb::handle size : shape) {
    Axis& axis = type.shape->emplace_back();
    if (int64_t number = 0; nb::try_cast(size, number) && number >= 0) {
      axis.size = number;
    } else if (nb::isinstance<nb::str>(size) || nb::isinstance<DimHandle>(size)) {
      axis.name = nb::cast<std::string>(nb::str(size));
    } else if (!size.is_none()) {
      throw Failure(Invalid("an axis is a size of 0 or more, a name or None"));
    }
  }
  return type;
}

void BindFacts(nb::module_& module) {
  nb::class_<DimHandle> dim(module, "Dim",
                            "A size that depends on the inputs, such as 2*batch. It works with "
                            "+, -, *, // and %, and two are equal only if they always are.");
  const auto text = [](const DimHandle& self) { return self.dim.ToString(); };
  dim.def("__repr__", text)
      .def("__copy__", [](const DimHandle& self) { return self; })
      .def("__deepcopy__", [](const DimHandle& self, nb::handle /*memo*/) { return self; })
      .def("__hash__", [](const DimHandle& self) { return self.dim.Hash(); })
      .def(
          "__eq__",
          [](const DimHandle& a, const DimHandle& b) {
            return a.origin == b.origin && a.dim == b.dim;
          },
          nb::is_operator(), nb::sig("def __eq__(self, other: object, /) -> bool"));
  BindArithmetic(dim, "add", [](const Dim& a, const Dim& b) { return a + b; });
  BindArithmetic(dim, "sub", [](const Dim& a, const Dim& b) { return a - b; });
  BindArithmetic(dim, "mul", [](const Dim& a, const Dim& b) { return a * b; });
  BindArithmetic(dim, "floordiv", FloorDiv, /*divides=*/true);
  BindArithmetic(dim, "mod", FloorMod, /*divides=*/true);

  nb::class_<FactHandle>(module, "Fact",
                         "What is known of a tensor before a run. Shape rules take and give these.")
      .def("__init__", MakeFact, "dtype"_a.none(), "shape"_a.none(),
           "None stands for an unknown element type, rank or size.")
      .def_prop_ro(
          "dtype", [](const FactHandle& self) { return NumpyType(self.fact.dtype); },
          nb::sig("def dtype(self) -> numpy.dtype | None"), "The element type, if it is known.")
      .def_prop_ro("shape", ShapeOf, nb::sig("def shape(self) -> tuple[int | Dim, ...] | None"),
                   "The sizes, if their number is known.")
      .def_prop_ro("constant", ConstantOf, nb::sig("def constant(self) -> numpy.ndarray | None"),
                   "The elements, if they are known and few.")
      .def("__repr__", [](const FactHandle& self) { return self.fact.ToString(); });
}

}  // namespace onnxopt::python

"""The rarer conversions between NumPy and ONNX's element types.

Only this module imports NumPy, and only on first use, so that the commands start quickly.
"""

import importlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from onnxopt._native import Dim, Value, host_array
from onnxopt.errors import InvalidError, UnsupportedError

# By ONNX's number. From bfloat16 on, they are of ml_dtypes.
_NAMES = (
    "undefined float32 uint8 int8 uint16 int16 int32 int64 object bool float16 float64 uint32 "
    "uint64 complex64 complex128 bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 "
    "float8_e5m2fnuz uint4 int4 float4_e2m1fn float8_e8m0fnu uint2 int2"
).split()
_STRING = _NAMES.index("object")
_PACKED_BITS = {"uint4": 4, "int4": 4, "float4_e2m1fn": 4, "uint2": 2, "int2": 2}


def numpy_type(code: int) -> np.dtype:
    if code >= len(_NAMES):
        raise UnsupportedError(f"the element type {code} is unknown")
    if code < _NAMES.index("bfloat16"):
        return np.dtype(_NAMES[code])
    try:
        return np.dtype(getattr(importlib.import_module("ml_dtypes"), _NAMES[code]))
    except (ImportError, AttributeError):
        message = f"NumPy has {_NAMES[code]} only with a recent ml_dtypes: pip install ml_dtypes"
        raise UnsupportedError(message) from None


def onnx_type(dtype: Any) -> int:
    if isinstance(dtype, int) and 0 < dtype < len(_NAMES):  # Such as onnx.TensorProto.FLOAT.
        return dtype
    if isinstance(dtype, str) and dtype in _NAMES[1:]:
        return _NAMES.index(dtype)
    if isinstance(dtype, str) and dtype == "float":
        raise InvalidError("'float' has 32 bits in ONNX and 64 in NumPy; write float32 or float64")
    dtype = np.dtype(dtype)
    if dtype.kind in "OSUT":
        return _STRING
    if dtype.name not in _NAMES:
        raise InvalidError(f"ONNX has no element type {dtype}")
    return _NAMES.index(dtype.name)


def literal(value: Any, dtype: Any = None) -> ndarray:
    """Python's numbers, strings and lists as an array; by default of float32 or int64."""
    natural = np.asarray(value)
    for item in natural.flat if natural.dtype.kind == "O" else ():
        if isinstance(item, Dim):
            raise InvalidError(f"the size {item} is known only in a run; compute it with op.Shape")
        if isinstance(item, Value):
            raise InvalidError("a list cannot hold values; give each as an input of its own")
    if dtype is None and natural.dtype == np.float64:
        return natural.astype(np.float32 if natural.size else np.int64)
    if dtype is None:
        return natural
    wanted = numpy_type(onnx_type(dtype))
    if wanted.kind == "O":
        return np.array(value, dtype=object)
    if natural.dtype.kind not in "OSU":
        with np.errstate(invalid="ignore", over="ignore"):
            array = natural.astype(wanted)
        is_exact = wanted.name.startswith(("int", "uint", "bool"))
        if not is_exact or np.array_equal(array.astype(natural.dtype), natural):
            return array
    raise InvalidError(f"{value!r:.60} cannot be {wanted}")


def _as_array(value: Any, wanted: int) -> ndarray:
    if hasattr(value, "detach") and hasattr(value, "__dlpack__"):  # PyTorch's, perhaps bfloat16.
        return np.asarray(host_array(value.detach().cpu().contiguous().__dlpack__()))
    if hasattr(value, "__array__"):
        return np.asarray(value)
    if hasattr(value, "__dlpack__"):
        return np.from_dlpack(value)
    return literal(value, numpy_type(wanted) if wanted else None)


def encode(value: Any, wanted: int) -> tuple[int, tuple[int, ...], Any]:
    """The element type, the shape, and the strings or else the bytes as ONNX lays them out."""
    array = _as_array(value, wanted)
    code = onnx_type(array.dtype)
    if code == _STRING:
        return code, array.shape, array.ravel().tolist()
    raw = np.ascontiguousarray(array, numpy_type(code)).reshape(-1).view(np.uint8)
    if bits := _PACKED_BITS.get(array.dtype.name):
        each = np.unpackbits(raw[:, None], axis=1, count=bits, bitorder="little")
        raw = np.packbits(each, bitorder="little")
    return code, array.shape, raw


def unpack(shape: Sequence[int], dtype: np.dtype, packed: Any, bits: int) -> ndarray:
    count = int(np.prod(shape))
    each = np.unpackbits(np.frombuffer(packed, np.uint8), count=count * bits, bitorder="little")
    wide = np.packbits(each.reshape(count, bits), axis=1, bitorder="little")
    return wide.view(dtype).reshape(shape)


def strings(items: list[str], shape: Sequence[int]) -> ndarray:
    return np.array(items, dtype=object).reshape(shape)


def mapping(keys: ndarray, values: list[Any]) -> dict[Any, Any]:
    plain = [v.item() if isinstance(v, ndarray) and v.size == 1 else v for v in values]
    return dict(zip(keys.ravel().tolist(), plain, strict=True))


def is_array(value: Any) -> bool:
    """Whether it brings an element type of its own. NumPy's scalars count as numbers."""
    return hasattr(value, "__array__") and not isinstance(value, np.generic)


def is_frozen(value: Any) -> bool:
    """Whether it is a read-only array, and no view of a writable one."""
    if not isinstance(value, ndarray) or value.flags.writeable:
        return False
    return not isinstance(value.base, ndarray) or is_frozen(value.base)


def has_fraction(value: Any) -> bool:
    """Whether these numbers are floats."""
    return not is_array(value) and literal(value).dtype.kind == "f"


def _scalar(value: Any) -> tuple[str, Any]:
    if isinstance(value, np.dtype | type):
        return "int", onnx_type(value)
    if isinstance(value, Dim | Value):
        raise InvalidError(f"{value!r} is known only in a run, and cannot be an attribute")
    if isinstance(value, int | np.integer | np.bool_) and -(2**63) <= int(value) < 2**63:
        return "int", int(value)
    if isinstance(value, float | np.floating):
        return "float", float(np.float32(value))
    if isinstance(value, str | bytes):
        return "string", value
    if is_array(value):
        return "tensor", value
    raise InvalidError(f"{value!r:.60} cannot be an attribute")


def attribute(value: Any) -> tuple[str, Any]:
    """Its kind, such as "int" or "floats", and the value in Python's own types."""
    if not isinstance(value, list | tuple | range):
        return _scalar(value)
    items = [_scalar(item) for item in value]
    kinds = {kind for kind, _ in items} or {"int"}
    if kinds == {"int", "float"}:
        return "floats", [float(plain) for _, plain in items]
    if len(kinds) > 1:
        raise InvalidError(f"an attribute cannot mix {' and '.join(sorted(kinds))}")
    return kinds.pop() + "s", [plain for _, plain in items]


def same(first: Any, second: Any) -> bool:
    return bool(np.array_equal(first, second))

"""Arrays on a GPU: other libraries' by DLPack, our own, and NVIDIA's libraries from PyPI."""

from __future__ import annotations

import ctypes
import functools
import importlib
import importlib.util
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxopt._native import GpuTensor

if TYPE_CHECKING:
    import numpy

_HOST_DEVICES = (1, 3, 11)  # DLPack's numbers for the CPU, and for CUDA's and ROCm's pinned memory.
_REAL_GPUS = (2, 10)
_DEFAULT_STREAM = 1
_NO_STREAM = -1
_IMPORTERS = {"torch": "torch", "cupy": "cupy", "jax": "jax.dlpack", "jaxlib": "jax.dlpack"}


class GpuArray:
    """An output in the GPU's memory. Any library's from_dlpack takes it without a copy."""

    def __init__(self, tensor: GpuTensor) -> None:
        self._tensor = tensor

    @property
    def shape(self) -> tuple[int, ...]:
        """Its sizes."""
        return tuple(self._tensor.shape())

    @property
    def dtype(self) -> Any:
        """Its element type, as NumPy has it."""
        return self._tensor.dtype()

    def numpy(self) -> numpy.ndarray[Any, Any]:
        """A copy on the host."""
        array: Any = self._tensor.download()
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        if copy is False:
            raise ValueError("an array on the GPU must be copied to the host")
        return self.numpy() if dtype is None else self.numpy().astype(dtype, copy=False)

    def __dlpack_device__(self) -> tuple[int, int]:
        kind, index = self._tensor.device
        return kind, index

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if copy or dl_device not in (None, self._tensor.device):
            raise BufferError("a GpuArray is only shared where it is; numpy() copies it")
        if stream == _NO_STREAM or self._tensor.device[0] not in _REAL_GPUS:
            return self._tensor.to_dlpack(None, None)
        # The bytes are complete, but must not be used again before the reader's stream is done with
        # them. That stream must then still exist, and only CuPy ever destroys one.
        cupy = sys.modules.get("cupy")
        keep = cupy.cuda.get_current_stream() if cupy is not None else None
        return self._tensor.to_dlpack(stream or _DEFAULT_STREAM, keep)

    def __repr__(self) -> str:
        return f"<GpuArray {self.dtype}{list(self.shape)}>"


def device_of(value: Any) -> tuple[int, int] | None:
    """As DLPack numbers it; None on the host."""
    ask = getattr(value, "__dlpack_device__", None)
    kind, index = ask() if ask is not None else (_HOST_DEVICES[0], 0)
    return None if kind in _HOST_DEVICES else (int(kind), int(index))


def export(value: Any, stream: int) -> Any:
    """A capsule whose bytes are ready on `stream`: its library makes that follow the caller's."""
    if isinstance(value, GpuArray):
        return value.__dlpack__(stream=_NO_STREAM)
    if hasattr(value, "detach"):
        value = value.detach().contiguous()
    elif hasattr(value, "flags") and not value.flags.c_contiguous:
        value = value.copy(order="C")
    return value.__dlpack__(stream=stream)


def in_library_of(example: Any, array: GpuArray) -> Any:
    for kind in type(example).__mro__:
        if importer := _IMPORTERS.get(kind.__module__.partition(".")[0]):
            return importlib.import_module(importer).from_dlpack(array)
    return array


@functools.cache
def find_cuda() -> None:
    """Loads the libraries of the extra [cuda], which lie where the loader does not look."""
    spec = importlib.util.find_spec("nvidia")
    for folder in (spec and spec.submodule_search_locations) or ():
        # NVRTC opens its built-ins by name, so they come first.
        for name in ("libcudart.so.13", "libnvrtc-builtins.so.13.*", "libnvrtc.so.13"):
            for library in Path(folder, "cu13", "lib").glob(name):
                ctypes.CDLL(str(library))

"""The plug-in execution provider, which hands ONNX Runtime's graphs to onnx-opt.

    onnxruntime.register_execution_provider_library("onnxopt", onnxopt.ep.get_library_path())
    session = onnxruntime.InferenceSession("model.onnx", providers=[onnxopt.ep.get_ep_name()])

docs/provider.md is the manual.
"""

from pathlib import Path

from onnxopt import _gpu, _native
from onnxopt.errors import UnsupportedError

_LIBRARY = "libonnxopt_ort_provider.so"


def get_ep_name() -> str:
    """The provider's name, for the `providers` of a session."""
    return "OnnxOptExecutionProvider"


def get_library_path() -> str:
    """The library to register. It also makes the CUDA libraries that pip installed known to it."""
    package = Path(_native.__file__).parent
    # In a wheel, and in a build tree.
    for folder in (package / "lib", package.parents[1] / "lib"):
        if (folder / _LIBRARY).is_file():
            _gpu.find_cuda()
            return str(folder / _LIBRARY)
    raise UnsupportedError(
        "this build of onnx-opt has no provider, since it was made without ONNX Runtime's headers; "
        "docs/building.md says how to get them"
    )

"""The build backend: scikit-build-core, inside the environment that environment.py makes.

The wheel does not depend on the Python that builds it. It has one module for 3.11, and one in the
stable ABI for 3.12 and later.
"""

import os
from pathlib import Path
from typing import Any

import environment
from scikit_build_core import build
from scikit_build_core.build import build_sdist, get_requires_for_build_sdist

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_sdist",
    "prepare_metadata_for_build_wheel",
]

Settings = dict[str, Any] | None
TAG = {"wheel.tags": ["cp311-abi3-manylinux_2_34_x86_64"]}


def enter_environment() -> dict[str, Any]:
    """Installs it if need be, and returns the settings that build with it."""
    root = environment.ROOT
    prefix = Path(os.environ.get("ONNXOPT_ENV", root / ".env")).absolute()
    environment.install(prefix, [root / "environment.yml", root / "environments/python.yml"])
    environment.install(prefix / "wheel", [root / "environments/wheel.yml"])
    environment.install(prefix / "provider", [root / "environments/provider.yml"])
    os.environ.update(environment.variables(prefix), CMAKE_EXECUTABLE=str(prefix / "bin/cmake"))
    # pip points this at its own packages, which are for another Python than the environment's.
    os.environ.pop("PYTHONPATH", None)
    cuda = prefix / "wheel/targets/x86_64-linux"
    definitions = {
        "Python_EXECUTABLE": prefix / "bin/python",
        "Python_ROOT_DIR": prefix,
        "Python_INCLUDE_DIR": prefix / "include/python3.11",
        "ONNXOPT_STABLE_ABI_HEADERS": prefix / "wheel/include/python3.12",
        "ONNXOPT_ORT_ROOT": prefix / "provider",
        "CUDAToolkit_ROOT": cuda,
        "ONNXOPT_CUDNN_INCLUDE_DIR": prefix / "wheel/include",
    }
    return TAG | {f"cmake.define.{name}": str(value) for name, value in definitions.items()}


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    settings = enter_environment() | (config_settings or {})
    return str(build.build_wheel(wheel_directory, settings, metadata_directory))


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    settings = enter_environment() | (config_settings or {})
    return str(build.build_editable(wheel_directory, settings, metadata_directory))


def prepare_metadata_for_build_wheel(
    metadata_directory: str, config_settings: Settings = None
) -> str:
    """pip asks for this first, to resolve the dependencies, and it needs no compiler."""
    settings = TAG | {"wheel.cmake": "false", "wheel.platlib": "true"} | (config_settings or {})
    return str(build.prepare_metadata_for_build_wheel(metadata_directory, settings))

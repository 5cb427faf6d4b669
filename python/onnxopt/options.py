"""The keywords of lower() and Session, one for each flag of the commands.

They become flags again and go through the commands' own parser, so the two cannot disagree.
"""

from __future__ import annotations

import difflib
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypedDict

from onnxopt._definitions import Operator, Pass, Rule
from onnxopt.errors import InvalidError
from onnxopt.extending import Definition, Extension, Target, _collect, _definitions_in, _settled

Path: TypeAlias = str | os.PathLike[str]


class LoweringOptions(TypedDict, total=False):
    """How a model is lowered. docs/command-line.md explains each."""

    target: Path | Target | Sequence[Path | Target]
    placement: Literal["min-cost", "gpu-first"]
    pins: Mapping[str, str] | Sequence[str]  # {"op:Conv": "cpu", "name:/head/*": "gpu"}
    io: Mapping[str, str] | Sequence[str]  # {"*": "gpu"}
    gpus: int
    optimize: bool  # False is -O0.
    opset: int | Literal["auto"]
    standard_operators: bool
    dims: Mapping[str, int]
    shapes: Mapping[str, Sequence[int]]
    freeze_dims: bool
    max_dims: Mapping[str, int]
    state: Mapping[str, str] | str | Sequence[str]  # {"past_key_values.*": "present.*"}
    streams: int
    gpu_memory: int | str
    weight_streaming: bool
    reuse: bool
    extensions: Extension | Sequence[Extension]


class Options(LoweringOptions, total=False):
    """With the other flags of onnx-opt. Those that print write to sys.stdout and sys.stderr."""

    passes: str | Sequence[Any]  # Names, and your own rules and passes.
    max_copies: int
    cpu_fallback: bool
    output: Path
    emit: Literal["lowered", "plain", "ort"]
    external_data: bool
    report: Path | Sequence[Path]
    explain: bool
    quiet: bool  # True unless you say otherwise.
    explain_rule: str | Sequence[str]
    print: bool
    print_after: str | Sequence[str]
    time_passes: bool
    stats: bool
    reproducer: Path


class DeviceOptions(TypedDict, total=False):
    """The flags of onnx-run that choose how a session runs."""

    device: str  # "auto", "cpu", "sim", "gpu", "gpu:N", "gpu:N,N" or "emu:ARCH".
    threads: int
    tf32: bool
    vendor_libs: bool
    tensor_cores: bool
    portable_kernels: bool
    graph_capture: bool
    peer_copies: bool
    pinned_memory: int | str
    cache_dir: Path
    seed: int


class SessionOptions(Options, DeviceOptions, total=False):
    """All that a Session takes."""


_PLURALS = {"pin": "pins", "dim": "dims", "shape": "shapes", "extension": "extensions"}
_PLURALS |= {"max_dim": "max_dims"}
_SPELLINGS = {**_PLURALS, "targets": "target", "O": "optimize"}
_FLAGS = {plural: flag for flag, plural in _PLURALS.items()}
_SWITCHES = {"freeze_dims", "external_data", "explain", "quiet", "print", "time_passes", "stats"}
_SWITCHES |= {"tf32", "portable_kernels", "standard_operators"}
_ON_BY_DEFAULT = {"reuse", "cpu_fallback", "vendor_libs", "tensor_cores", "graph_capture"}
_ON_BY_DEFAULT |= {"weight_streaming", "peer_copies"}
_INSTEAD = {"providers": "device", "sess_options": "threads", "intra_op_num_threads": "threads"}


def listed(value: Any) -> list[Any]:
    """One or several."""
    is_one = isinstance(value, str | bytes) or not isinstance(value, Iterable)
    return [value] if is_one else list(value)


def path_of(path: str | bytes | os.PathLike[Any]) -> str:
    text = os.fsdecode(path)
    if not text or "\0" in text:
        raise InvalidError(f"{text!r:.60} is no file's name")
    return text


def anchored(extensions: Any) -> tuple[Any, ...]:
    return tuple(map(_settled, listed(extensions)))


def canonical(keywords: Mapping[str, Any], known: Any) -> dict[str, Any]:
    """With the names that `known` has: a flag's own, such as `dim` or `no_reuse`, will do too."""
    options: dict[str, Any] = {}
    for name, value in keywords.items():
        key = _SPELLINGS.get(name, name)
        if name.startswith("no_") and name[3:] in _ON_BY_DEFAULT:
            key, value = name[3:], value if value is None else not value
        if key not in known.__optional_keys__:
            near = difflib.get_close_matches(_INSTEAD.get(key, key), known.__optional_keys__, 1)
            raise TypeError(f"unknown keyword '{name}'" + "".join(f"; try '{n}'" for n in near))
        if key in options:
            raise TypeError(f"'{key}' is given twice")
        if value is not None:
            options[key] = value
    # Targets and passes that are given as objects are extensions too.
    named = [*listed(options.get("target", ())), *listed(options.get("passes", ()))]
    objects = [item for item in named if not isinstance(item, str | os.PathLike)]
    options["extensions"] = anchored([*listed(options.get("extensions", ())), *objects])
    return options


def _name(item: Any) -> str:
    if isinstance(item, str | os.PathLike):
        return os.fspath(item)
    return ",".join(d.name for d in _definitions_in(item) if isinstance(d, Rule | Pass | Target))


def _flags(key: str, value: Any) -> list[str]:
    flag = _FLAGS.get(key, key).replace("_", "-")
    if key in _SWITCHES | _ON_BY_DEFAULT | {"optimize"} and value not in (True, False):
        raise TypeError(f"{key} is True or False, not {value!r}")
    if key in _SWITCHES:
        return [f"--{flag}"] if value else []
    if key in _ON_BY_DEFAULT:
        return [] if value else [f"--no-{flag}"]
    if key == "optimize":
        return [f"-O{int(value)}"]
    if key in ("target", "passes"):
        return [f"--{flag}={','.join(map(_name, listed(value)))}"]
    if isinstance(value, Mapping):
        value = [f"{name}={'x'.join(map(str, listed(each)))}" for name, each in value.items()]
    return [f"--{flag}={os.fspath(v) if isinstance(v, os.PathLike) else v}" for v in listed(value)]


def translate(
    options: Mapping[str, Any], inherited: Sequence[Extension] = ()
) -> tuple[list[str], list[Definition], list[str]]:
    """The flags, the definitions in Python, and the paths of C++ extensions.

    Of the `inherited` extensions, which a model was made with, only operators and targets count.
    """
    definitions, libraries = _collect(options.get("extensions", ()))
    kept: dict[Any, Definition] = {}
    for item in inherited:
        earlier, more = _collect([item])
        libraries += more
        for each in earlier:
            if isinstance(each, Operator) and isinstance(old := kept.get(each.name), Operator):
                each = Operator(each.name, old.parts | each.parts, old.traits | each.traits)
            if isinstance(each, Operator | Target):
                kept[each.name] = each
    flags = [f for key, value in options.items() if key != "extensions" for f in _flags(key, value)]
    flags += [f"--extension={library}" for library in libraries]
    if any("\0" in flag for flag in flags):
        raise InvalidError("an option holds a null character")
    return flags, [*kept.values(), *definitions], libraries

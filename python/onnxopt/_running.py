"""A run whose inputs may be on a GPU."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from onnxopt import _gpu
from onnxopt._native import GpuTensor, HeldState, Runner
from onnxopt.errors import InvalidError


def run_anywhere(
    known: Runner,
    runner_for: Callable[[frozenset[str]], Runner],
    names: Sequence[str] | None,
    input_feed: Mapping[str, Any],
    state: HeldState | None = None,
) -> list[Any]:
    """`runner_for` is told which inputs are on the GPU. Its runner is on the device of `known`."""
    if isinstance(names, str) or not isinstance(input_feed, Mapping):
        raise TypeError('run takes a list of names or None, and a dict: run(None, {"x": x})')
    feed = dict(input_feed)
    resident = {}
    for name, value in feed.items():
        if (device := _gpu.device_of(value)) is None:
            continue
        if device != known.device_of(name):
            raise InvalidError(
                f"input '{name}' is on another device than the session's, {known.device_name()}; "
                f"move it, or choose device='gpu:{device[1]}'"
            )
        resident[name] = value

    def export(name: str, value: Any, stream: int) -> Any:
        return _gpu.export(value, stream) if name in resident else None

    outputs = runner_for(frozenset(resident)).run(names, feed, export if resident else None, state)
    example = next(iter(resident.values()), None)
    return [
        _gpu.in_library_of(example, _gpu.GpuArray(each)) if type(each) is GpuTensor else each
        for each in outputs
    ]

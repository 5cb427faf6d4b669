"""Running a model."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Unpack

from onnxopt import _gpu
from onnxopt._native import Runner, target_of_device
from onnxopt._running import run_anywhere
from onnxopt.errors import RefusedError
from onnxopt.model import Model, Source, _lower, _opened, _settled, _warn
from onnxopt.options import (
    DeviceOptions,
    LoweringOptions,
    Options,
    SessionOptions,
    canonical,
    listed,
    translate,
)
from onnxopt.state import State

_NEEDS_CUDA = "for an NVIDIA GPU, pip install 'onnx-opt[cuda]'"


@dataclass(frozen=True)
class NodeArg:
    """An input or output, as in ONNX Runtime: "x", "tensor(float)", ["batch", 3, None]."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    """As in ONNX Runtime."""

    custom_metadata_map: dict[str, str]
    description: str
    domain: str
    graph_description: str
    graph_name: str
    producer_name: str
    version: int


class Recipe:
    """All that makes a session. It loads nothing, and it pickles, so a worker can open() its own.

    A path stays a path, which each machine must have. Bytes and models travel whole.
    """

    def __init__(self, source: Source, **options: Unpack[SessionOptions]) -> None:
        settled = _settled(source)
        if isinstance(settled, Model):
            settled = settled.copy()  # So that later edits do not reach it.
        self.source = os.path.abspath(settled) if isinstance(settled, str) else settled
        self.options = canonical(options, SessionOptions)
        if "target" in self.options:
            self.options["target"] = [_anchored_target(t) for t in listed(self.options["target"])]

    def open(self) -> Session:
        """Loads the model, here and now."""
        session = Session.__new__(Session)
        session._start(self)
        return session

    def _lowers_first(self) -> bool:
        """Whether it asks for something that only onnx-opt does, such as a report."""
        return bool(
            self.options.keys()
            - LoweringOptions.__optional_keys__
            - DeviceOptions.__optional_keys__
        )

    def _load(self, **changes: Any) -> Runner:
        options = self.options | changes
        source: Source = self.source
        device = {key: options[key] for key in options.keys() & DeviceOptions.__optional_keys__}
        if options.get("device") not in ("cpu", "sim"):
            _gpu.find_cuda()
        try:
            if self._lowers_first():
                defaults = {"quiet": True, "target": target_of_device(translate(device)[0])}
                lowering = {key: options[key] for key in options.keys() & Options.__optional_keys__}
                source = _lower(source, defaults | lowering)
                kept = LoweringOptions.__optional_keys__ - {"extensions"}
                options = device | {key: options[key] for key in options.keys() & kept}
            opened, inherited = _opened(source)
            flags, definitions, _ = translate(options, inherited)
            return Runner(opened, flags, definitions)
        except RefusedError as error:
            if "libcudart" in str(error) or "libnvrtc" in str(error):
                error.add_note(_NEEDS_CUDA)
            raise


def _anchored_target(target: Any) -> Any:
    if not isinstance(target, str | os.PathLike):
        return target
    names = (name.strip() for name in os.fspath(target).split(","))
    return ",".join(os.path.abspath(name) if name.endswith(".json") else name for name in names)


class Session:
    """A loaded model, which runs as ONNX Runtime's InferenceSession does.

        session = onnxopt.Session("model.onnx", device="auto")
        outputs = session.run(None, {"x": array})

    It takes the keywords of lower(), and those of onnxopt.options.DeviceOptions. Threads may run
    one session at once. It pickles as its `recipe`, and so is loaded anew where it is unpickled.
    """

    def __init__(self, source: Source, **options: Unpack[SessionOptions]) -> None:
        self._start(Recipe(source, **options))

    def _start(self, recipe: Recipe) -> None:
        from onnxopt._data import ndarray

        self.recipe = recipe
        self._array_type = ndarray
        self._lock = threading.RLock()
        self._latest = runner = recipe._load()
        # By the inputs that are on the GPU.
        self._runners: dict[frozenset[str], Runner] = {frozenset(): runner}
        self._on_host = None if runner.has_gpu_outputs else runner
        # A second plan would hold the weights again, which a memory limit does not allow.
        self._adapts = not recipe.options.keys() & {"io", "gpu_memory"} and (
            recipe._lowers_first() or not runner.came_lowered
        )
        is_auto = recipe.options.get("device", "auto") == "auto"
        if is_auto and self.device == "cpu" and os.path.exists("/dev/nvidiactl"):
            _warn([f"running on the CPU; device='gpu' says why, and {_NEEDS_CUDA}"])

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: object = None,
    ) -> list[Any]:
        """Returns the named outputs, or for None all of them. `run_options` is ignored.

        NumPy arrays are read where they lie, and never written. Given tensors of PyTorch, CuPy or
        JAX on the GPU, it runs after the work on their library's current stream, and returns that
        library's tensors, on the GPU. The outputs are complete on return.
        """
        runner = self._on_host
        if runner is None or type(input_feed) is not dict or type(output_names) is str:
            return self._run_anything(output_names, input_feed)
        for value in input_feed.values():
            if type(value) is not self._array_type:
                return self._run_anything(output_names, input_feed)
        return runner.run(output_names, input_feed, None)

    def _run_anything(
        self, names: Sequence[str] | None, input_feed: Mapping[str, Any]
    ) -> list[Any]:
        return run_anywhere(self._latest, self._runner_for, names, input_feed)

    def create_state(self) -> State:
        """A new conversation: see State. The session must have been given `state`."""
        return State(self._latest, self._latest.create_state())

    def _runner_for(self, resident: frozenset[str]) -> Runner:
        """A plan says where each input and output lives, so other places take another plan."""
        if not self._adapts:
            return self._latest
        with self._lock:
            resident &= {name for name, _, _, has_default in self._latest.inputs if not has_default}
            if resident not in self._runners:
                results = [arg.name for arg in self.get_outputs() if _fits_gpu(arg)]
                io = dict.fromkeys([*sorted(resident), *results] if resident else [], "gpu")
                self._runners[resident] = self.recipe._load(io=io)
                # One that has never run would only hold a second copy of the weights.
                if self._on_host is not None and self._on_host.stats()["runs"] == 0:
                    self._on_host = None
                    del self._runners[frozenset()]
            self._latest = self._runners[resident]
            return self._latest

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that have no default."""
        return [NodeArg(n, t, shape) for n, t, shape, default in self._latest.inputs if not default]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have one."""
        return [NodeArg(n, t, shape) for n, t, shape, default in self._latest.inputs if default]

    def get_outputs(self) -> list[NodeArg]:
        """The outputs, in the order in which run(None, ...) returns them."""
        return [NodeArg(name, kind, shape) for name, kind, shape, _ in self._latest.outputs]

    def get_modelmeta(self) -> ModelMetadata:
        """What the file says of itself."""
        return ModelMetadata(*self._latest.metadata())

    @property
    def device(self) -> str:
        """What it runs on: "cpu", "sim", or the GPU's product name."""
        return str(self._latest.device_name())

    @property
    def notes(self) -> list[str]:
        """From choosing the device, and from lowering."""
        return list(self._latest.notes())

    def stats(self) -> dict[str, int]:
        """Counts of runs and replays, and the bytes that it holds."""
        each = [runner.stats() for runner in list(self._runners.values())]
        return {key: sum(stats[key] for stats in each) for key in each[0]}

    def __reduce__(self) -> tuple[Any, ...]:
        return Recipe.open, (self.recipe,)

    def __repr__(self) -> str:
        return f"<Session on {self.device}>"


def _fits_gpu(output: NodeArg) -> bool:
    return output.type.startswith("tensor(") and output.type != "tensor(string)"

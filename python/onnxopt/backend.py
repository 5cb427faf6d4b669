"""onnx-opt as an `onnx.backend`, for ONNX's test suite and for tools that take one. Needs onnx."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from onnx.backend import base

from onnxopt.errors import Error
from onnxopt.session import Session

_EMPTY_MODEL = b'<ir_version: 10, opset_import: ["" : 18]> g (float x) => (float y) {y = Neg(x)}'


class Prepared(base.BackendRep):
    """A session that takes its inputs in the model's order."""

    def __init__(self, session: Session) -> None:
        self.session = session

    def run(self, inputs: Any, **_: Any) -> Any:
        """Takes a list, a dict or the one input. Returns the outputs, by position and by name."""
        if not isinstance(inputs, Mapping):
            values = inputs if isinstance(inputs, list | tuple) else [inputs]
            ports = self.session.get_inputs() + self.session.get_overridable_initializers()
            if len(values) > len(ports):
                raise ValueError(f"the model has {len(ports)} inputs, not {len(values)}")
            inputs = {port.name: value for port, value in zip(ports, values, strict=False)}
        names = [output.name for output in self.session.get_outputs()]
        return base.namedtupledict("Outputs", names)(*self.session.run(None, inputs))


def _device(name: str) -> str:
    return name.lower().replace("cuda", "gpu")


class Backend(base.Backend):
    """The devices are "CPU", "CUDA" or "CUDA:N" for either vendor's GPU, and "SIM"."""

    @classmethod
    def prepare(cls, model: Any, device: str = "CPU", **options: Any) -> Prepared:
        """Loads `model`. The options are those of a Session."""
        # ONNX's suite hands a case's tolerances on to the backend.
        options = {key: value for key, value in options.items() if key not in ("rtol", "atol")}
        return Prepared(Session(model, device=_device(device), **options))

    @classmethod
    def run_node(
        cls, node: Any, inputs: Any, device: str = "CPU", outputs_info: Any = None, **options: Any
    ) -> Any:
        """Runs one NodeProto, at `opset_version` or else the newest."""
        from onnx import defs, helper

        def untyped(names: Any) -> list[Any]:
            return [helper.make_empty_tensor_value_info(name) for name in dict.fromkeys(names)]

        given = [name for name in node.input if name]
        graph = helper.make_graph(
            [node], "node", untyped(given), untyped(filter(None, node.output))
        )
        feed = inputs if isinstance(inputs, Mapping) else dict(zip(given, inputs, strict=True))
        for port in graph.input:
            array = feed[port.name]
            dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
            port.type.CopyFrom(helper.make_tensor_type_proto(dtype, array.shape))
        newest = 1 if node.domain else defs.onnx_opset_version()
        opset = helper.make_opsetid(node.domain, options.pop("opset_version", newest))
        model = helper.make_model(graph, opset_imports=[opset])
        return cls.prepare(model, device, **options).run(feed)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Whether this machine has it."""
        try:
            Session(_EMPTY_MODEL, device=_device(device))
        except Error:
            return False
        return True


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device

"""Runs many unrelated nodes as one model, in onnx-run and in ONNX Runtime."""

import tempfile
import unittest
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper
from support import run

RANDOM = np.random.default_rng(0)
ML = "ai.onnx.ml"


def real(*shape: int, dtype: Any = np.float32) -> Any:
    return RANDOM.standard_normal(shape).astype(dtype)


def whole(low: int, high: int, *shape: int, dtype: Any = np.int64) -> Any:
    return RANDOM.integers(low, high, shape).astype(dtype)


def ints(*values: Any) -> Any:
    return np.array(values, np.int64)


def floats(*values: Any) -> Any:
    return np.array(values, np.float32)


def words(*values: Any) -> Any:
    return np.array(values, object)


@dataclass
class Weight:
    """An operand that is an initializer rather than an input."""

    array: Any


class Batch:
    """A model with its inputs. Whatever no node reads is an output."""

    def __init__(self, opset: int) -> None:
        self.opset = opset
        self.nodes: list[onnx.NodeProto] = []
        self.inputs: dict[str, np.ndarray] = {}
        self.results: dict[str, onnx.NodeProto] = {}
        self.weights: list[TensorProto] = []

    def add(self, op: str, *operands: Any, outputs: int = 1, **attributes: Any) -> str:
        """Returns the node's first result, which may be an operand of a later one."""
        prefix = f"{op}{len(self.nodes)}"
        names = ["" if x is None else f"{prefix}_in{i}" for i, x in enumerate(operands)]
        for i, (name, operand) in enumerate(zip(names, operands, strict=True)):
            if isinstance(operand, str):
                names[i] = operand
                self.results.pop(operand, None)
            elif isinstance(operand, Weight):
                self.weights.append(numpy_helper.from_array(operand.array, name))
            elif operand is not None:
                self.inputs[name] = np.asarray(operand)
        results = [f"{prefix}_out{i}" for i in range(outputs)]
        self.nodes.append(helper.make_node(op, names, results, prefix, **attributes))
        self.results.update(dict.fromkeys(results, self.nodes[-1]))
        return results[0]

    def model(self) -> onnx.ModelProto:
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in self.inputs.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(y) for y in self.results]
        graph = helper.make_graph(self.nodes, "batch", inputs, outputs, self.weights)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid(ML, 3)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def run(self, folder: Path, status: int = 0) -> Any:
        onnx.save(self.model(), folder / "model.onnx")
        for i, array in enumerate(self.inputs.values()):
            onnx.save_tensor(numpy_helper.from_array(array), folder / f"input_{i}.pb")
        flags = ["--device=cpu", f"--data={folder}", f"--output-dir={folder}"]
        return run("onnx-run", folder / "model.onnx", *flags, status=status)


def reference(model: onnx.ModelProto, inputs: dict[str, Any]) -> Any:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)


def results(model: onnx.ModelProto, inputs: dict[str, Any], *flags: str) -> list[Any]:
    """An input is an array, or a message of ONNX's."""
    with tempfile.TemporaryDirectory() as name:
        onnx.save(model, f"{name}/model.onnx")
        for i, x in enumerate(inputs.values()):
            message = numpy_helper.from_array(x) if isinstance(x, np.ndarray) else x
            Path(f"{name}/input_{i}.pb").write_bytes(message.SerializeToString())
        folders = [f"--data={name}", f"--output-dir={name}"]
        run("onnx-run", f"{name}/model.onnx", *(flags or ["--device=cpu"]), *folders)
        files = [f"{name}/output_{i}.pb" for i in range(len(model.graph.output))]
        return [numpy_helper.to_array(onnx.load_tensor(file)) for file in files]


class BatchTest(unittest.TestCase):
    def check(
        self, batch: Batch, rtol: float = 1e-4, atol: float = 1e-5, expected: Any = None
    ) -> None:
        """Compares with ONNX Runtime, unless the results are given."""
        model = batch.model()
        expected = reference(model, batch.inputs) if expected is None else expected
        rows = zip(batch.results.values(), results(model, batch.inputs), expected, strict=True)
        for node, actual, wanted in rows:
            with self.subTest(helper.printable_node(node)):
                if wanted.dtype.kind == "f":
                    np.testing.assert_allclose(actual, wanted, rtol, atol, strict=True)
                else:
                    np.testing.assert_array_equal(actual, wanted, strict=True)

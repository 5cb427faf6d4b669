"""A node with its operands, and what ONNX Runtime makes of it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import helper, numpy_helper

from .reference import run_reference

RANDOM = np.random.default_rng(7)


def real(*shape, dtype=np.float32, scale=1.0):
    return np.asarray(RANDOM.standard_normal(shape) * scale).astype(dtype)


def levels(*shape, dtype=np.uint8, low=None, high=None):
    """Over the whole range of the type, unless `low` or `high` says otherwise."""
    low = np.iinfo(dtype).min if low is None else low
    high = np.iinfo(dtype).max if high is None else high
    return np.asarray(RANDOM.integers(low, high, shape, endpoint=True)).astype(dtype)


def int32(values):
    return np.array(values, np.int32)


@dataclass
class Weight:
    array: np.ndarray


def weights(*arrays):
    return [None if array is None else Weight(np.asarray(array)) for array in arrays]


@dataclass
class Case:
    op: str  # Of com.microsoft, unless it starts with a colon.
    inputs: list  # Arrays, weights, and None for an omitted one.
    attributes: dict = field(default_factory=dict)
    outputs: str = "y"  # A letter each, and "-" for an omitted one.
    opset: int = 17
    # Gives the outputs where ONNX Runtime has no CPU kernel, or a faulty one.
    formula: Callable | None = None
    portable: bool = True  # ONNX Runtime gives that result for what is written of the model.
    # A quantised result may be this many levels off, where a tie rounds the other way.
    slack: int = 0
    atol: float | None = None
    then: str = ""  # Nodes in ONNX's text syntax, which read the outputs and the inputs i0, i1...
    results: str = ""  # Their outputs.
    arity: int | None = None  # The inputs from here on are only theirs.

    def __str__(self):
        arrays = [getattr(each, "array", each) for each in self.inputs]
        shapes = ["-" if each is None else f"{each.dtype}{list(each.shape)}" for each in arrays]
        return f"{self.op}@{self.opset} {self.attributes} {' '.join(shapes)} {self.then}"

    def feeds(self):
        given = enumerate(self.inputs)
        return {f"i{slot}": each for slot, each in given if isinstance(each, np.ndarray)}

    def model(self, typed=True) -> onnx.ModelProto:
        """Of an input with three axes or more, the batch and the second last are dynamic."""
        names = ["" if each is None else f"i{slot}" for slot, each in enumerate(self.inputs)]
        outputs = [letter.strip("-") for letter in self.outputs]
        domain = "" if self.op.startswith(":") else "com.microsoft"
        graph = onnx.parser.parse_graph(f"g () => () {{ {self.then} }}")
        operands = names[: self.arity]
        node = helper.make_node(
            self.op.strip(":"), operands, outputs, domain=domain, **self.attributes
        )
        graph.node.insert(0, node)
        for name, each in zip(names, self.inputs, strict=True):
            if isinstance(each, Weight):
                graph.initializer.append(numpy_helper.from_array(each.array, name))
            elif each is not None:
                sizes = list(each.shape)
                for axis in (0, -2) if each.ndim >= 3 else ():
                    sizes[axis] = f"n{each.shape[axis]}"
                kind = helper.np_dtype_to_tensor_dtype(each.dtype)
                graph.input.append(helper.make_tensor_value_info(name, kind, sizes))
        for index, name in enumerate(self.results or filter(None, outputs)):
            # ONNX Runtime cannot infer the type of MultiHeadAttention's scores.
            kind, sizes = onnx.TensorProto.FLOAT * (index == 3), None
            if typed:
                kind = helper.np_dtype_to_tensor_dtype(self.expected[index].dtype)
                sizes = [None] * self.expected[index].ndim
            declared = helper.make_tensor_value_info(name, kind, sizes)
            graph.output.append(declared if kind else helper.make_empty_tensor_value_info(name))
        imports = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, ir_version=10, opset_imports=imports)

    @functools.cached_property
    def expected(self):
        if self.formula:
            return self.formula(*[getattr(each, "array", each) for each in self.inputs])
        return run_reference(self.model(typed=False), self.feeds())

    def check(self, actual):
        for got, wanted in zip(actual, self.expected, strict=True):
            assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), (got.shape, wanted.shape)
            if wanted.dtype.kind != "f":
                off = np.abs(got.astype(np.int64) - wanted)
                assert off.max(initial=0) <= self.slack, off
                assert np.count_nonzero(off) < 0.05 * max(off.size, 1), off
                continue
            error = 1e-2 if wanted.dtype == np.float16 else 1e-4
            atol = self.atol or error * max(
                1, np.abs(wanted[np.abs(wanted) < 1e3]).max(initial=0) / 10
            )
            np.testing.assert_allclose(got, wanted, rtol=error, atol=atol)

"""Chains of equal layers, one for each way in which a kernel reads a weight."""

from dataclasses import dataclass

import numpy as np
import onnx
from contrib.reference import run_reference
from onnx import helper, numpy_helper


@dataclass
class Chain:
    """`layer` is in ONNX's text syntax. It makes y of x, and reads the weights a, b and c."""

    layer: str
    shape: tuple
    weights: list  # Shapes of floats, or the type and the shape of other numbers.
    dtype: type = np.float32
    layers: int = 8

    def __post_init__(self):
        self.random = np.random.default_rng(0)
        declare = helper.make_tensor_value_info
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype))
        ends = [[declare(f"x{at}", kind, self.shape)] for at in (0, self.layers)]
        graph = helper.make_graph([], "chain", *ends)
        for at in range(self.layers):
            body = onnx.parser.parse_graph(f"g () => () {{ {self.layer} z = Tanh(y) }}")
            for node in body.node:
                for names in (node.input, node.output):
                    names[:] = [f"x{at + 1}" if n == "z" else n and f"{n}{at}" for n in names]
            graph.node.extend(body.node)
            for name, weight in zip("abc", self.weights, strict=False):
                graph.initializer.append(numpy_helper.from_array(self.make(*weight), f"{name}{at}"))
        imports = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        self.model = helper.make_model(graph, ir_version=10, opset_imports=imports)

    def make(self, *shape):
        if isinstance(shape[0], type):
            levels = self.random.integers(-1, 2, shape[1:])
            return (levels + (0x88 if shape[0] == np.uint8 else 0)).astype(shape[0])
        scale = max(np.prod(shape) / max(shape[:2]), 64) ** -0.5
        return (self.random.standard_normal(shape) * scale).astype(self.dtype)

    def check(self, session, runs=3):
        """From the second run on, a GPU replays a graph."""
        for _ in range(runs):
            feed = {"x0": self.random.standard_normal(self.shape).astype(self.dtype)}
            error = 2e-2 if self.dtype == np.float16 else 2e-4
            expected = run_reference(self.model, feed)[0]
            np.testing.assert_allclose(session.run(None, feed)[0], expected, error, error)


def products():
    shared = "p = MatMul(x, a) q = MatMul(x, b) g = Sigmoid(p) m = Mul(g, q) y = MatMul(m, c)"
    three = "p = MatMul(x, a) q = MatMul(x, b) r = MatMul(x, c) m = Mul(p, q) y = Add(m, r)"
    packed = "y = com.microsoft.MatMulNBits<K=128, N=128, bits=4, block_size=32>(x, a, b)"
    return [
        Chain("y = MatMul(x, a)", (1, 128), [(128, 128)], np.float16),
        Chain("y = MatMul(x, a)", (70, 128), [(128, 128)], np.float16),
        Chain("y = MatMul(x, a)", (3, 101), [(101, 101)]),
        Chain("y = Gemm<transB = 1>(x, a, b)", (20, 104), [(104, 104), (104,)]),
        Chain(shared, (2, 64), [(64, 128), (64, 128), (128, 64)], np.float16),
        Chain(three, (2, 64), [(64, 64)] * 3, np.float16),
        Chain(three, (40, 64), [(64, 64)] * 3),
        Chain("t = MatMul(x, a) u = Relu(t) y = Gemm<transB = 1>(u, a)", (2, 64), [(64, 160)]),
        Chain(packed, (1, 128), [(np.uint8, 128, 4, 16), (512,)]),
    ]


def others():
    image, same = (1, 32, 5, 5), "pads = [1, 1, 1, 1]"
    lookup = "i = ArgMax<axis = 1, keepdims = 0>(x) r = Gather(a, i) y = Add(r, x)"
    levels = "w = DequantizeLinear<axis = 1>(a, b) y = MatMul(x, w)"
    biased = "t = Transpose<perm = [0, 1, 3, 2]>(x) s = MatMul(x, t) m = Add(s, a) "
    biased += "p = Softmax(m) y = MatMul(p, x)"
    cell = "s = LSTM<hidden_size = 32>(x, a, b) k = Constant<value_ints = [1]>() y = Squeeze(s, k)"
    return [
        Chain(f"y = Conv<{same}>(x, a, b)", image, [(32, 32, 3, 3), (32,)], np.float16),
        Chain(f"y = Conv<{same}, group = 2>(x, a)", (1, 42, 5, 5), [(42, 21, 3, 3)]),
        Chain("y = Conv<pads = [3, 3, 3, 3], group = 64>(x, a)", (1, 64, 3, 3), [(64, 1, 7, 7)]),
        Chain(f"y = ConvTranspose<{same}>(x, a)", image, [(32, 32, 3, 3)]),
        Chain(lookup, (3, 96), [(96, 96)]),
        Chain(levels, (2, 128), [(np.int8, 128, 128), (128,)]),
        Chain(biased, (1, 4, 49, 8), [(4, 49, 49)]),
        Chain(cell, (3, 1, 32), [(1, 128, 32), (1, 128, 32)]),
    ]

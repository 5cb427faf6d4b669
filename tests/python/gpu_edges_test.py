"""The GPU at the edges: NaN, infinities, tiny numbers, integers that wrap, and many axes.

Each test is a graph in ONNX's text syntax, run fused and with -O0. What it must give is worked out
with NumPy. GpuTest needs a GPU; SimTest runs the same graphs through the same placement and fusion.
"""

import math
import subprocess
import tempfile
import unittest
from pathlib import Path

import numpy as np
import onnx
from gpu_support import require_gpu, why_no_gpu
from onnx import helper, numpy_helper
from support import run

NAN, INF = math.nan, math.inf
MOST = float(np.finfo(np.float32).max)
EDGES = [0, 1e-30, -1e-9, 1e-5, -0.01, 0.7, -2.5, 9, -30, 1e4, -3e38, 3e38, INF, -INF, NAN]


def floats(*values, dtype=np.float32):
    return np.array(values, dtype)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


ACTIVATIONS = {
    "Relu(p)": lambda x: np.maximum(x, 0),
    "Clip(p, zero)": lambda x: np.clip(x, 0, MOST),
    "LeakyRelu<alpha=0.25>(p)": lambda x: np.where(x < 0, x / 4, x),
    "Sigmoid(p)": sigmoid,
    "Tanh(p)": np.tanh,
    "HardSigmoid<alpha=0.25>(p)": lambda x: np.clip(x / 4 + 0.5, 0, 1),
    "HardSwish(p)": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "Gelu(p)": lambda x: x / 2 * np.vectorize(math.erfc)(-x / math.sqrt(2)),
    'Gelu<approximate="tanh">(p)': lambda x: x * sigmoid(1.5957691216 * (x + 0.044715 * x**3)),
}


class Runs(unittest.TestCase):
    device = ""
    cache = "--cache-dir="

    def setUp(self):
        if self.device == "gpu":
            require_gpu()
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.enterContext(np.errstate(all="ignore"))

    def run_graph(self, body, inputs, outputs, *flags, weights=None, status=0):
        """Every size of `inputs` is dynamic. Gives the outputs by name, or else the error."""
        graph = onnx.parser.parse_graph(f"g () => ({', '.join(outputs)}) {{ {body} }}")
        for index, (name, data) in enumerate(inputs.items()):
            kind = helper.np_dtype_to_tensor_dtype(data.dtype)
            sizes = [f"n{size}" for size in data.shape]
            graph.input.append(helper.make_tensor_value_info(name, kind, sizes))
            onnx.save_tensor(numpy_helper.from_array(data), self.folder / f"input_{index}.pb")
        for name, data in (weights or {}).items():
            graph.initializer.append(numpy_helper.from_array(np.asarray(data), name))
        model = helper.make_model(graph, ir_version=11, opset_imports=[helper.make_opsetid("", 23)])
        onnx.save(model, self.folder / "model.onnx")
        flags = (f"--device={self.device}", "--placement=gpu-first", self.cache, *flags)
        places = (f"--data={self.folder}", f"--output-dir={self.folder}")
        result = run("onnx-run", self.folder / "model.onnx", *flags, *places, status=status)
        for index in range(len(inputs)):
            (self.folder / f"input_{index}.pb").unlink()
        if status != 0:
            return result.stderr
        return {
            name: numpy_helper.to_array(onnx.load_tensor(self.folder / f"output_{index}.pb"))
            for index, name in enumerate(outputs)
        }

    def check(self, body, inputs, expected, *, weights=None, rtol=0.0, atol=0.0, flags=()):
        for level in ("-O1", "-O0"):
            outputs = self.run_graph(body, inputs, expected, level, *flags, weights=weights)
            for name, wanted in expected.items():
                with self.subTest(level=level, output=name):
                    if rtol or atol:
                        np.testing.assert_allclose(outputs[name], wanted, rtol=rtol, atol=atol)
                    else:
                        np.testing.assert_array_equal(outputs[name], wanted)


class Edges:
    """The tests that every device runs."""

    def test_an_activation_is_right_alone_and_after_each_product(self):
        x = floats(*EDGES)
        weights = {
            "zero": np.float32(0),
            "matrix": np.ones((1, 8), np.float32),
            "filter": np.ones((2, 1, 1), np.float32),
        }
        inputs = {"x": x, "column": x[:, None], "image": np.tile(x, (1, 2, 1))}
        inputs["line"] = x[None, None]
        sources = {
            "Identity(x)": x,
            "MatMul(column, matrix)": np.tile(x[:, None], 8),
            "Conv<group=2>(image, filter)": inputs["image"],
            "Conv(line, filter)": inputs["image"],
        }
        for activation, function in ACTIVATIONS.items():
            with self.subTest(activation=activation):
                body, expected = "", {}
                for i, (source, value) in enumerate(sources.items()):
                    body += f"p{i} = {source} y{i} = {activation.replace('(p', f'(p{i}')} "
                    expected[f"y{i}"] = function(value.astype(np.float64))
                self.check(body, inputs, expected, weights=weights, rtol=3e-5, atol=1e-37)

    def test_a_nan_passes_through_pools_reductions_and_rows(self):
        x = floats([[NAN, 1, 2, 3], [1, NAN, 3, 2], [-INF, -INF, 0, 0]])
        spoiled = floats([[NAN], [NAN], [0]])
        window = "kernel_shape=[2], strides=[2]"
        self.check(
            f"a = MaxPool<{window}>(x) b, i = MaxPool<{window}>(x) c = GlobalMaxPool(x)"
            " d = ReduceMax(x, last) s = Softmax(x) t = Max(x, zero)",
            {"x": x},
            {
                "a": floats([[NAN, 3], [NAN, 3], [-INF, 0]]),
                "b": floats([[NAN, 3], [NAN, 3], [-INF, 0]]),
                "i": np.array([[[0, 3], [5, 6], [8, 10]]]),
                "c": spoiled,
                "d": spoiled,
                "s": floats([[NAN] * 4, [NAN] * 4, [0, 0, 0.5, 0.5]]),
                "t": np.maximum(x, 0),
            },
            weights={"last": [-1], "zero": np.float32(0)},
        )

    def test_integers_wrap_inside_a_kernel(self):
        for dtype in (np.int8, np.int16, np.int32, np.int64):
            least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
            x = np.array([most, most // 2 + 5, least, -7, 7, least + 1, 0, most], dtype)
            one, two = dtype(1), dtype(2)
            with self.subTest(dtype=dtype):
                self.check(
                    "s = Add(x, one) a = Greater(s, x) d = Sub(x, one) b = Less(d, x)"
                    " m = Mul(x, two) c = Div(m, two) n = Neg(x) e = Less(n, zero)"
                    " v = Abs(x) f = Less(v, zero) q = Mul(x, x) g = Less(q, zero)"
                    " h = Div(x, minus) k = Mod(x, minus)"
                    " o = Neg(x) p = Max(x, o) spelled = Less(p, zero)",
                    {"x": x, "minus": np.full(8, -1, dtype)},
                    {
                        "a": x + one > x,
                        "b": x - one < x,
                        "c": x * two // two,
                        "e": -x < 0,
                        "f": np.abs(x) < 0,
                        "spelled": np.abs(x) < 0,
                        "g": x * x < 0,
                        "h": -x,
                        "k": np.zeros_like(x),
                    },
                    weights={"zero": dtype(0), "one": one, "two": two},
                )

    def test_integer_reductions_wrap(self):
        for dtype in (np.int32, np.int64):
            x = np.full(301, np.iinfo(dtype).max - 2, dtype)
            self.check(
                "a = ReduceSum(x) b = ReduceProd(x) c = ReduceSumSquare(x) d = CumSum(x, axis)",
                {"x": x},
                {
                    "a": [x.sum(dtype=dtype)],
                    "b": [x.prod(dtype=dtype)],
                    "c": [(x * x).sum(dtype=dtype)],
                    "d": x.cumsum(dtype=dtype),
                },
                weights={"axis": 0},
            )

    def test_an_integer_division_by_zero_fails_the_run(self):
        inputs = {"x": np.array([6, 7], np.int32), "d": np.array([3, 0], np.int32)}
        for body in ("y = Div(x, d)", "y = Mod(x, d)", "q = Div(x, d) y = Add(q, x)"):
            self.assertIn("division by zero", self.run_graph(body, inputs, ["y"], status=1))

    def test_a_product_is_rounded_before_it_is_added(self):
        for dtype in (np.float32, np.float64):
            x = np.random.default_rng(0).uniform(1, 2, 256).astype(dtype)
            self.check(
                "p = Mul(x, x) d = Sub(p, c) y = Sqrt(d)",
                {"x": x, "c": x * x},
                {"y": np.zeros_like(x)},
            )

    def test_a_cast_rounds_inside_a_kernel(self):
        x = floats(1.0003, 2.7, -300.6, 1e-9, 7e4, 0.1, 5, 6)
        self.check(
            "h = Cast<to=10>(x) w = Cast<to=1>(h) a = Sub(w, x)"
            " i = Cast<to=6>(x) v = Cast<to=1>(i) b = Sub(v, x)",
            {"x": x},
            {"a": x.astype(np.float16) - x, "b": np.trunc(x) - x},
        )

    def test_a_power_that_the_type_can_hold_is_exact(self):
        roots = np.arange(1, 1501)
        exponents = roots % 11
        self.check(
            "a = Pow(squares, half) b = Pow(reals, half) c = Pow(ten, small)"
            " d = Pow(minus, odd) e = Pow(roots, five) f = Pow(roots, inverse)",
            {
                "squares": roots**2,
                "reals": roots**2.0,
                "roots": roots,
                "small": exponents.astype(np.float32),
                "odd": np.array([2**24 + 1, 2**24 + 2]),
            },
            {
                "a": roots,
                "b": roots,
                "c": 10.0**exponents,
                "d": [-1, 1],
                "e": roots**5,
                "f": roots == 1,
            },
            weights={
                "half": np.float32(0.5),
                "five": np.float32(5),
                "ten": np.float32(10),
                "minus": np.float32(-1),
                "inverse": -1,
            },
        )

    def test_a_constant_row_normalises_to_zero(self):
        levels = floats(0.1, 1, 3, 11, -1e4 / 3, 7e-20)
        for columns in (7, 768, 9001):
            x = np.tile(levels[None, :, None], columns)
            ones = {"gain": np.ones(columns, np.float32), "each": np.ones(6, np.float32)}
            self.check(
                "m = ReduceMean(x, last) d = Sub(x, m) q = Mul(d, d) v = ReduceMean(q, last)"
                " e = Add(v, epsilon) r = Sqrt(e) spelled = Div(d, r)"
                " layer = LayerNormalization<epsilon=1e-12>(x, gain)"
                " instance = InstanceNormalization<epsilon=1e-12>(x, each, none)"
                " group = GroupNormalization<epsilon=1e-12, num_groups=6>(x, each, none)",
                {"x": x},
                dict.fromkeys(["spelled", "layer", "instance", "group"], np.zeros_like(x)),
                weights={"last": [-1], "epsilon": np.float32(1e-12), "none": levels * 0, **ones},
            )

    def test_a_row_whose_squares_overflow_is_normalised(self):
        for dtype, size in ((np.float32, 3e30), (np.float64, 3e200)):
            signs = np.resize(floats(1, -1, dtype=dtype), [2, 600])
            self.check(
                "layer = LayerNormalization(x, gain) rms = RMSNormalization(x, gain)",
                {"x": signs * size},
                {"layer": signs, "rms": signs},
                weights={"gain": np.ones(600, dtype)},
                rtol=1e-6,
            )

    def test_a_pool_takes_the_norm_of_huge_and_tiny_numbers(self):
        self.check(
            "y = LpPool<kernel_shape=[2], strides=[2]>(x)",
            {"x": floats([[3e30, 4e30, 3e-30, 4e-30]])},
            {"y": floats([[5e30, 5e-30]])},
            rtol=1e-6,
        )

    def test_attention_with_every_key_masked(self):
        for dtype in (np.float32, np.float16):
            q = np.ones((1, 1, 2, 8), dtype)
            v = np.arange(16, dtype=dtype).reshape(q.shape)
            nothing = np.stack([np.full(8, NAN), v[0, 0, 0]])[None, None]
            self.check(
                "added = Attention(q, q, v, bias) chosen = Attention(q, q, v, mask)"
                " k = Transpose<perm=[0,1,3,2]>(q) s = MatMul(q, k) t = Add(s, bias)"
                " p = Softmax(t) spelled = MatMul(p, v)",
                {"bias": floats([-INF, -INF], [0, -INF], dtype=dtype)},
                {
                    "added": nothing,
                    "spelled": nothing,
                    "chosen": np.stack([v[0, 0].mean(axis=0), v[0, 0, 0]])[None, None],
                },
                weights={"q": q, "v": v, "mask": [[False, False], [True, False]]},
                rtol=1e-3,
                flags=["--pin=op:MatMul=gpu"],
            )

    def test_attention_shows_the_nan_of_a_hidden_key(self):
        for dtype in (np.float32, np.float16):
            q = np.ones((1, 1, 300, 8), dtype)
            spoiled = q.copy()
            spoiled[..., -1, :] = NAN
            self.check(
                "key = Attention<is_causal=1>(q, spoiled, q)"
                " masked = Attention(q, spoiled, q, mask)"
                " value = Attention<is_causal=1>(q, q, spoiled)",
                {"q": q, "spoiled": spoiled, "mask": np.arange(300)[None] < 5},
                dict.fromkeys(["key", "masked", "value"], q * NAN),
            )

    def test_weights_that_are_zeroed_hand_on_the_nan_of_a_value(self):
        for dtype, queries in ((np.float32, 3), (np.float16, 3), (np.float16, 20000)):
            q = np.full((1, 1, queries, 32), NAN, dtype)
            v = np.ones((1, 1, 32, 32), dtype)
            v[..., 5, 7] = NAN
            self.check(
                "s = MatMul(q, k) p = Softmax(s) n = IsNaN(p) w = Where(n, zero, p)"
                " y = MatMul(w, v)",
                {"q": q, "k": np.ones_like(v), "v": v},
                {"y": np.broadcast_to(v[..., 5:6, :] * 0, q.shape)},
                weights={"zero": dtype(0)},
            )

    def test_any_number_of_axes_runs(self):
        random = np.random.default_rng(0)

        def numbers(*shape):
            return random.integers(0, 3, shape).astype(np.float32)

        x, deep = numbers(*[3] * 7), numbers(*[2] * 14)
        picks = numbers(*[2] * 7).astype(np.int64)
        a, b = numbers(*[2, 1] * 4, 2, 3), numbers(*[1, 2] * 4, 3, 2)
        self.check(
            "padded = Pad(x, pads) picked = GatherElements(x, picks) one = GatherND(x, tuple)"
            " sums = ReduceSum(deep, even) product = MatMul(a, b)"
            " i = Cast<to=3>(a) j = Cast<to=2>(b) whole = MatMulInteger(i, j)",
            {"x": x, "deep": deep, "picks": picks, "a": a, "b": b},
            {
                "padded": np.pad(x, [(1, 0)] * 7),
                "picked": np.take_along_axis(x[(slice(3), *[slice(2)] * 6)], picks, 0),
                "one": [x[(1,) * 7]],
                "sums": deep.sum(tuple(range(0, 14, 2)), keepdims=True),
                "product": a @ b,
                "whole": a @ b,
            },
            weights={"pads": [1] * 7 + [0] * 7, "tuple": [[1] * 7], "even": range(0, 14, 2)},
        )

    def test_windows_that_skip_elements(self):
        x = np.arange(2 * 8 * 12 * 12, dtype=np.float32).reshape(2, 8, 12, 12)
        window = 'auto_pad="SAME_UPPER", kernel_shape=[1,1], strides=[4,4]'
        self.check(
            f"a = MaxPool<{window}>(x) b = AveragePool<{window}>(x) c = Conv<{window}>(x, w)",
            {"x": x},
            dict.fromkeys("abc", x[:, :, 1::4, 1::4]),
            weights={"w": np.eye(8, dtype=np.float32)[:, :, None, None]},
        )


class SimTest(Edges, Runs):
    device = "sim"


class GpuTest(Edges, Runs):
    device = "gpu"

    def test_a_vendors_library_keeps_a_nan_through_relu(self):
        # Large enough that the libraries are timed, and likely to be chosen.
        x = np.ones((8192, 2048), np.float16)
        x[5, 7] = NAN
        weights = {"w": np.ones((2048, 2048), np.float16), "b": np.ones(2048, np.float16)}
        body = "p = MatMul(x, w) q = Add(p, b) r = Relu(q) y = ReduceMax(r, last)"
        y = self.run_graph(body, {"x": x}, ["y"], weights={**weights, "last": [-1]})["y"]
        np.testing.assert_array_equal(np.flatnonzero(np.isnan(y)), [5])

    def test_what_a_causal_mask_hides_still_shows_a_nan_or_a_huge_score(self):
        q, k, v = np.random.default_rng(0).normal(size=(3, 1, 16, 330, 64)).astype(np.float16)
        k[0, 1, -1, 3] = v[0, 2, -1, 5] = NAN
        v[0, 3, -1, 0] = INF
        q[0, 4, :, 0], k[0, 4, -1, 0] = 60, 6e4  # Its score outweighs a finite mask.
        later = ~np.tri(330, dtype=bool)

        def attend(fill):
            scores = q.astype(float) @ k.astype(float).swapaxes(2, 3) / 8 + np.where(later, fill, 0)
            weights = np.exp(scores - scores.max(axis=3, keepdims=True))
            result = weights / weights.sum(axis=3, keepdims=True) @ v.astype(float)
            return result.astype(np.float16)

        self.check(
            "a = Reshape(q, shape) b = Reshape(k, shape) c = Reshape(v, shape)"
            " causal = Attention<is_causal=1>(a, b, c) finite = Attention(a, b, c, mask)",
            {"q": q, "k": k, "v": v, "mask": np.where(later, -65504, 0).astype(np.float16)},
            {"causal": attend(-INF), "finite": attend(-65504)},
            weights={"shape": np.array(q.shape)},
            atol=3e-3,
        )

    def test_more_blocks_than_one_launch_takes(self):
        # Each result repeats with the period of `x`, so its two extremes check all of it.
        x = floats(1, 2, 3, 5, 4, 7, 6, dtype=np.float16)
        weights = {
            "times": [10_000_000, 1],
            "rows": [-1, 1],
            "batches": [-1, 1, 1],
            "line": [1, 1, -1],
            "images": [2, 1, 5000, 7000],
            "heads": [-1, 1, 1, 1],
            "periods": [-1, 7],
            "first": [0],
            "matrix": np.full((1, 1), 2, np.float16),
            "filter": np.full((1, 1, 1), 2, np.float16),
            "square": np.full((1, 1, 1, 1), 2, np.float16),
        }
        cases = {
            "r = Reshape(t, rows) p = MatMul(r, matrix)": 2 * x,
            "r = Reshape(t, batches) p = MatMul(r, r)": x * x,
            "r = Reshape(t, line) p = Conv(r, filter)": 2 * x,
            "r = Reshape(t, line) p = ConvTranspose(r, filter)": 2 * x,
            "r = Reshape(t, images) p = Conv(r, square)": 2 * x,
            "r = Reshape(t, heads) p = Attention(r, r, r)": x,
        }
        for nodes, period in cases.items():
            with self.subTest(nodes=nodes):
                self.check(
                    f"t = Tile(x, times) {nodes} s = Reshape(p, periods)"
                    " low = ReduceMin(s, first) high = ReduceMax(s, first)",
                    {"x": x[None]},
                    {"low": [period], "high": [period]},
                    weights=weights,
                )


class ProbeTest(unittest.TestCase):
    def test_only_an_absent_gpu_skips(self):
        def why(status, error):
            return why_no_gpu(subprocess.CompletedProcess([], status, "", error))

        self.assertIsNone(why(0, ""))
        self.assertIsNotNone(why(1, "error: no GPU can be used; --device=cpu needs none"))
        for status, error in [
            (-11, ""),
            (-6, "error: no GPU can be used; --device=cpu needs none"),
            (1, "error: no GPU can be used, since a plug-in or its driver failed"),
            (1, "error: cannot compile kernels"),
        ]:
            self.assertRaises(AssertionError, why, status, error)


if __name__ == "__main__":
    unittest.main()

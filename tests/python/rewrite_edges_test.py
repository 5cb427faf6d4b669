"""Rewrites at the edges that random values seldom meet, and nodes that they must leave alone."""

import json
import tempfile
import unittest
from pathlib import Path

import numpy as np
import onnx
from differential.modes import TARGETS
from models import open_session
from onnx import numpy_helper
from support import run


def make_model(text: str, opset: int = 18, **weights) -> onnx.ModelProto:
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}]> g {text}')
    model.graph.initializer.extend(numpy_helper.from_array(a, name) for name, a in weights.items())
    return model


def floats(*values) -> np.ndarray:
    return np.array(values, "f4")


class RewriteTest(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.before, self.after = self.folder / "before.onnx", self.folder / "after.onnx"

    def rewrite(self, model, *flags) -> list[str]:
        """The operators that are left."""
        onnx.save(model, self.before)
        run("onnx-opt", self.before, "-o", self.after, *flags)
        return [node.op_type for node in onnx.load(self.after).graph.node]

    def results(self, **feeds):
        return open_session(self.after).run(None, feeds)


class WrapTest(RewriteTest):
    def check(self, body: str, x, expected):
        """`c` is the input with a constant after it, and `n` the size of `t`, which is 3."""
        model = make_model(
            "(int64[1] x, float[N] t) => (int64[?] y)"
            "<int64[1] one = {1}, int64[1] big = {4611686018427387904},"
            "int32[1] half = {1073741824}>"
            f"{{ c = Concat<axis=0>(x, one) n = Shape(t) {body} }}"
        )
        self.rewrite(model, "--passes=simplify")
        (y,) = self.results(x=np.array([x]), t=floats(0, 0, 0))
        self.assertEqual(y.tolist(), expected)

    def test_data_wraps(self):
        self.check("a = Cast<to=6>(c) y = Cast<to=7>(a)", 2**32 + 9, [9, 1])
        self.check("a = Mul(c, big) y = Div(a, big)", 5, [1, 1])
        self.check("a = Add(c, big) y = Max(a, c)", 2**62, [2**62, 2**62 + 1])
        self.check("a = Abs(c) b = Less(a, one) y = Cast<to=7>(b)", -(2**63), [1, 0])

    def test_a_size_wraps_under_a_large_factor(self):
        self.check("a = Mul(n, big) y = Div(a, big)", 0, [-1])
        self.check("a = Cast<to=6>(n) b = Mul(a, half) d = Div(b, half) y = Cast<to=7>(d)", 0, [-1])

    def test_sizes_still_pass_through_int32(self):
        model = make_model(
            "(float[N,4] x) => (float[N,4] y)"
            "{ s = Shape(x) a = Cast<to=6>(s) b = Cast<to=7>(a) r = Reshape(x, b) y = Relu(r) }"
        )
        self.assertEqual(self.rewrite(model, "--passes=simplify"), ["Relu"])


class FoldTest(RewriteTest):
    def fold_batch_norm(self, weights, scale, mean=0.0) -> list[str]:
        def channel(value):
            return np.full(2, value, "f2")

        model = make_model(
            "(float16[1,64,3,3] x) => (float16[?,?,?,?] y)"
            "{ c = Conv(x, w) y = BatchNormalization(c, g, b, m, v) }",
            w=np.asarray(weights, "f2"),
            g=np.asarray(scale, "f2"),
            b=channel(0),
            m=channel(mean),
            v=channel(1),
        )
        return self.rewrite(model, "--passes=simplify")

    def test_half_weights_take_a_scale_only_where_they_keep_their_precision(self):
        weights = np.random.default_rng(0).normal(0, 0.05, [2, 64, 3, 3])
        weights.flat[0] = 1e-6
        self.assertEqual(self.fold_batch_norm(weights, [0.7, 1.3]), ["Conv"])
        kept = ["Conv", "BatchNormalization"]
        self.assertEqual(self.fold_batch_norm(weights, [0.7, 1e-4]), kept)
        self.assertEqual(self.fold_batch_norm(weights * 1e3, [0.7, 6e4]), kept)
        self.assertEqual(self.fold_batch_norm(weights, [0.7, 1.3], mean=900), kept)

    def test_half_constants_are_not_folded_out_of_range(self):
        for size in (300, 1e-4):
            model = make_model(
                "(float16[1] x) => (float16[1] y) { p = Mul(k, k) q = Div(p, k) y = Mul(q, x) }",
                k=np.array([size], "f2"),
            )
            self.assertEqual(self.rewrite(model, "--passes=simplify"), ["Mul", "Div", "Mul"])

    def test_disputed_sizes_are_not_folded(self):
        for node in [
            'z = ConvTranspose<strides=[3], auto_pad="SAME_LOWER">(x, w)',
            'z = MaxPool<kernel_shape=[2], dilations=[2], auto_pad="SAME_UPPER">(x)',
            'z = MaxPool<kernel_shape=[2], dilations=[2], strides=[4], auto_pad="SAME_UPPER">(x)',
            "z = MaxPool<kernel_shape=[2], strides=[3], pads=[1,1], ceil_mode=1>(x)",
            "s = SplitToSequence<axis=2, keepdims=0>(x, one) z = SequenceAt(s, one)",
            "z = Resize(x, , scales)",
            "z = Slice(x, two, end, two, back)",
            "z = NonZero(one)",
            "e = Slice(x, two, two, two) z = ReduceSum(e)",
        ]:
            with self.subTest(node):
                model = make_model(
                    "(float[1,1,10] x) => (int64[?] y) <float[1,1,2] w = {1,2}, int64 one = {1},"
                    "float[3] scales = {1,1,0.7}, int64[1] two = {2}, int64[1] back = {-1},"
                    f"int64[1] end = {{9223372036854775807}}> {{ {node} y = Shape(z) }}"
                )
                self.assertIn("Shape", self.rewrite(model, "--passes=simplify"))

    def test_disputed_and_undefined_values_are_not_folded(self):
        weights = {
            "nan": floats(1, np.nan, 2),
            "far": floats(3e9, -1),
            "twice": np.array([0, 0]),
            "two": np.array([2, 3]),
            "wide": np.array([2**31, 7]),
            "seventy": np.array([70]),
            "tenths": floats(0.1, 0.2),
        }
        for node in [
            "ReduceMax(nan)",
            "ArgMax(nan)",
            "Cast<to=6>(far)",
            "Cast<to=8>(tenths)",
            "ScatterElements(two, twice, two)",
            "Pow(two, seventy)",
            "Max(two, wide)",
            "Sign(wide)",
        ]:
            with self.subTest(node):
                model = make_model(f"() => (y) {{ y = {node} }}", **weights)
                self.assertEqual(len(left := self.rewrite(model, "--passes=simplify")), 1)
                self.assertTrue(node.startswith(left[0]))

    def test_masks_are_still_folded(self):
        model = make_model(
            "(float[2,2] x) => (float[2,2] y) { t = Trilu(m) s = Add(t, t) y = Add(x, s) }",
            m=np.full([2, 2], -np.inf, "f4"),
        )
        self.assertEqual(self.rewrite(model, "--passes=simplify"), ["Add"])


class ExpansionTest(RewriteTest):
    def expand(self, text: str, opset: int = 21, **weights):
        model = make_model(text, opset, **weights)
        target = self.folder / "target.json"
        table = {**TARGETS["wide"], "QuantizeLinear": "any"}
        target.write_text(json.dumps({"vendor": "test", "ops": table}))
        left = self.rewrite(model, "--passes=legalize", f"--target={target}")
        self.assertNotIn(model.graph.node[0].op_type, left)

    def test_softplus_keeps_its_tail(self):
        self.expand("(float[4] x) => (float[4] y) { y = Softplus(x) }")
        x = floats(-12, -17, -60, 100)
        np.testing.assert_allclose(self.results(x=x)[0], np.logaddexp(0, x.astype("f8")), rtol=1e-6)

    def test_a_constant_row_normalises_to_zero(self):
        x = np.repeat(floats(0.1, 1000.7, -3.3), 7).reshape(1, 3, 7)
        for node, size in [
            ("LayerNormalization<epsilon=1e-12>(x, g)", 7),
            ("InstanceNormalization<epsilon=1e-12>(x, g, b)", 3),
            ("GroupNormalization<epsilon=1e-12, num_groups=3>(x, g, b)", 3),
        ]:
            with self.subTest(node):
                weights = {"g": np.ones(size, "f4"), "b": np.zeros(size, "f4")}
                self.expand(f"(float[1,3,7] x) => (float[1,3,7] y) {{ y = {node} }}", **weights)
                np.testing.assert_array_equal(self.results(x=x)[0], np.zeros_like(x))

    def test_a_row_whose_squares_overflow_is_normalised(self):
        for op in ("LayerNormalization", "RMSNormalization"):
            with self.subTest(op):
                self.expand(
                    f"(float[2] x) => (float[2] y) {{ y = {op}(x, g) }}", 23, g=floats(1, 1)
                )
                np.testing.assert_allclose(self.results(x=floats(3e30, -3e30))[0], [1, -1], 1e-6)

    def test_a_global_maximum_keeps_a_nan(self):
        self.expand("(float[1,2,9] x) => (float[1,2,1] y) { y = GlobalMaxPool(x) }")
        x = floats([[np.nan, *range(8)], [np.inf, -np.inf, *range(7)]])
        np.testing.assert_array_equal(self.results(x=x)[0], [[[np.nan], [np.inf]]])

    def test_the_last_extreme_is_found_among_nan(self):
        text = "(float[3,3] x) => (int64[3,1] y) { y = ArgMax<axis=1, select_last_index=1>(x) }"
        onnx.save(make_model(text), self.before)
        x = floats([2, 2, np.nan], [np.nan, 1, 5], [-np.inf, -np.inf, np.nan])
        expected = open_session(self.before).run(None, {"x": x})[0]
        run("onnx-opt", self.before, "-o", self.after, "--target=cuda", "--no-cpu-fallback")
        np.testing.assert_array_equal(self.results(x=x)[0], expected)

    def test_a_wide_unsigned_integer_keeps_its_order(self):
        model = make_model("(uint32[4] x, uint32 m) => (uint32[4] y) { y = Clip(x, , m) }")
        self.rewrite(model, "--target=cuda", "--emit=plain")
        (y,) = self.results(x=np.full(4, 2**31, "u4"), m=np.array(9, "u4"))
        self.assertEqual(y.tolist(), [9] * 4)

    def test_a_sum_of_no_squares_runs(self):
        self.expand("(float[N] x) => (float[1] y) { y = ReduceSumSquare(x) }")
        self.assertEqual(self.results(x=floats())[0].tolist(), [0])

    def test_zeros_quantise_with_the_scale_one(self):
        self.expand(
            "(float[3] x) => (uint8[3] q, float s, uint8 z) { q, s, z = DynamicQuantizeLinear(x) }"
        )
        self.assertEqual([r.tolist() for r in self.results(x=floats(0, 0, 0))], [[0, 0, 0], 1, 0])
        self.assertEqual(
            [r.tolist() for r in self.results(x=floats(-10, 0, 500))], [[0, 5, 255], 2, 5]
        )

    def test_an_absent_bound_of_clip_is_finite(self):
        self.expand("(float[2] x) => (float[2] y) <float zero = {0}> { y = Clip(x, zero) }")
        self.assertEqual(self.results(x=floats(np.inf, -1))[0].tolist(), [np.finfo("f4").max, 0])

    def test_a_norm_of_doubles_stays_in_double(self):
        self.expand("(double[2] x) => (double[1] y) { y = ReduceL2(x) }")
        np.testing.assert_allclose(self.results(x=np.array([3e100, 4e100]))[0], [5e100], rtol=1e-15)

    def test_einsum_broadcasts_what_it_sums_over(self):
        self.expand(
            '(float[2,P] a, float[Q,2] b) => (float[2,2] y) { y = Einsum<equation="ij,jk">(a, b) }'
        )
        for p, q, total in [(1, 3, 3), (4, 1, 4), (2, 2, 2)]:
            (y,) = self.results(a=np.ones([2, p], "f4"), b=np.ones([q, 2], "f4"))
            self.assertEqual(y.tolist(), [[total] * 2] * 2)

    def test_einsum_broadcasts_to_an_empty_batch(self):
        for equation, a, b in [
            ("bid,bjd->bij", (1, 2, 3), (0, 2, 3)),
            ("bhd,hjd->bhj", (0, 2, 3), (2, 2, 3)),
            ("hjd,bhid->bhij", (2, 2, 3), (0, 2, 2, 3)),
            ("jd,bid->bij", (2, 3), (0, 2, 3)),
        ]:
            with self.subTest(equation):
                types = [f"float[{','.join('?' * len(shape))}]" for shape in (a, b)]
                node = f'y = Einsum<equation="{equation}">(a, b)'
                self.expand(f"({types[0]} a, {types[1]} b) => (y) {{ {node} }}")
                for least in (0, 4):
                    x, y = (np.ones([n or least for n in shape], "f4") for shape in (a, b))
                    expected = np.einsum(equation, x, y)
                    np.testing.assert_array_equal(self.results(a=x, b=y)[0], expected, strict=True)

    def test_half_precision_is_expanded_in_float_for_an_older_opset(self):
        model = make_model(
            "(float16[2] x) => (float16[2] y) { y = RMSNormalization(x, g) }",
            23,
            g=np.ones(2, "f2"),
        )
        self.rewrite(model, "--passes=legalize", "--target=cpu", "--opset=18")
        self.assertEqual(self.results(x=np.array([3e4, -3e4], "f2"))[0].tolist(), [1, -1])


class OpsetTest(RewriteTest):
    def test_a_node_that_would_change_or_vanish_is_refused_by_name(self):
        pool = "AveragePool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1, count_include_pad=1>(x)"
        for start, end, node in [
            (17, 19, pool),
            (19, 17, pool),
            (9, 13, "GivenTensorFill<values=[2.0]>(x)"),
            (8, 13, "MeanVarianceNormalization(x)"),
            (10, 13, "OneHot(x, three, pair)"),
            (
                11,
                13,
                'Resize<coordinate_transformation_mode="tf_half_pixel_for_nn">(x, pair, twice)',
            ),
        ]:
            with self.subTest(node, start=start, end=end):
                model = make_model(
                    "(float[1,1,6,6] x) => (float[?,?,?,?] y) <float three = {3},"
                    f"float[2] pair = {{0,1}}, float[4] twice = {{1,1,2,2}}>"
                    f"{{ [odd] y = {node} }}",
                    start,
                )
                onnx.save(model, self.before)
                flags = ["--passes=legalize", "--target=cpu", f"--opset={end}"]
                self.assertIn("'odd'", run("onnx-opt", self.before, *flags, status=1).stderr)


if __name__ == "__main__":
    unittest.main()

"""Cured int8 models need no CPU, and give the results of the originals in ONNX Runtime."""

import itertools
import json
import tempfile
import unittest
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from contrib import CASES, quantized
from contrib.case import Case, int32, levels, real, weights
from contrib.reference import run_reference
from differential.judge import open_model
from onnx import numpy_helper
from onnxruntime import quantization

import onnxopt

LEVELS = onnxruntime.GraphOptimizationLevel
# A host so slow that a node is worth curing even where it stands alone.
EAGER = {"extends": "cuda", "name": "eager", "format": 1, "cost": {"host": {"gb_per_s": 1e-6}}}
ONE = np.float32(1)


def dynamic_quantisers():
    ramp = np.linspace(1, 9, 24, dtype=np.float32).reshape(4, 6)
    empty = [real(0, 2, 3), real(2, 0, 3), real(3, 0)]
    # The ends of a symmetric range are ties, and the upper one is clipped.
    for x in (ramp, -ramp, ramp * 0, ramp - 5, ramp * 1e-30, ramp[0, 0, ...], *empty):
        for opset in (11, 18):
            yield Case(":DynamicQuantizeLinear", [x], outputs="ysz", opset=opset)


def exact_sums():
    def product(a, b, *zeros):
        za, zb = (*zeros, 0, 0)[:2]
        return [((a.astype(np.int64) - za) @ (b.astype(np.int64) - zb)).astype(np.int32)]

    for left, right in itertools.product((np.uint8, np.int8), repeat=2):
        zeros = [levels(dtype=left), levels(7, dtype=right)]
        inputs = [levels(2, 3, 9, dtype=left), *weights(levels(9, 7, dtype=right)), *zeros]
        if np.uint8 in (left, right):
            yield Case(":MatMulInteger", inputs, formula=product)
    # These sums wrap, although they are then cast to float.
    most = [np.full((1, 1, 33100), 255, np.uint8), np.full((1, 33100, 2), 255, np.uint8)]
    yield Case(":MatMulInteger", most, then="r = Cast<to=1>(y)", results="r")


def biased_sums():
    then = "b = Add(y, i4) c = Cast<to=1>(b) r = Mul(c, i5)"
    for op, x, w, along in [
        (":MatMulInteger", levels(3, 8), levels(8, 2), (2,)),
        (":ConvInteger", levels(2, 3, 9), levels(2, 3, 2), (2, 1)),
    ]:
        usual, wrapping = int32([-999, 777]), int32([2**31 - 1, -(2**31)])
        for bias in (usual.reshape(along), wrapping.reshape(along)):
            for addend in (bias, *weights(bias)):
                operands = [x, *weights(w, np.uint8(120), np.uint8(130))]
                inputs = [*operands, addend, *weights(np.float32(0.001))]
                yield Case(op, inputs, then=then, results="r", arity=4)


def scaled_sums():
    def by_filter(x, w, zx, zw):
        centred = w[..., 0].astype(np.int32) - zw[:, None]
        return [np.einsum("mc,ncl->nml", centred, x.astype(np.int32) - zx).astype(np.float32)]

    cast = {"then": "r = Cast<to=1>(y)", "results": "r"}
    inputs = [levels(2, 3, 4), *weights(levels(5, 3, 1)), levels(), *weights(levels(5))]
    yield Case(":ConvInteger", inputs, formula=by_filter, **cast)
    window = {"group": 2, "pads": [1, 0, 1, 2], "strides": [2, 1], "dilations": [1, 2]}
    for opset in (10, 17):
        inputs = [levels(2, 4, 6, 5), *weights(levels(6, 2, 3, 3)), levels(), levels()]
        yield Case(":ConvInteger", inputs, window, opset=opset, **cast)
    # With all scales 1, the Conv stands right before a QuantizeLinear.
    small = [levels(2, 3, 9, low=7, high=11), *weights(ONE, np.uint8(9))]
    filters = weights(levels(4, 3, 2, dtype=np.int8, low=-9, high=9), ONE, np.int8(0))
    yield Case(
        ":QLinearConv", [*small, *filters, *weights(ONE, np.uint8(128), int32([1, 2, 3, 4]))]
    )


def wide_levels():
    x = np.concatenate([real(3, 6, scale=30), np.float32([[0.25, -0.75, 1e9, -1e9]] * 3)], 1)
    for dtype in (np.int16, np.uint16):
        for scale, zero in [(np.float32(0.5), dtype(300)), (abs(real(3)), levels(3, dtype=dtype))]:
            inputs, options = [x, *weights(scale, zero)], {"attributes": {"axis": 0}, "opset": 21}
            yield Case(":QuantizeLinear", inputs, **options)
            then = "r = DequantizeLinear<axis=0>(y, i1, i2)"
            yield Case(":QuantizeLinear", inputs, then=then, results="r", **options)
    halves = weights(np.float16(0.01), np.int16(-5))
    yield Case(":DequantizeLinear", [levels(4, 5, dtype=np.int16), *halves], opset=21)


def cures():
    shared = [quantized.integer_products, quantized.integer_convolutions, quantized.lstms]
    own = [dynamic_quantisers, exact_sums, biased_sums, scaled_sums, wide_levels]
    cases = [case for group in [*shared, quantized.linear_family, *own] for case in group()]
    cases += [case for case in CASES if case.op in ("QAttention", "QEmbedLayerNormalization")]
    return [case for case in cases if case.portable and not stays(case)]


def stays(case):
    """Exact sums of a convolution, the one product that has a kernel, and a rounded state."""
    return (
        (case.op == ":ConvInteger" and not case.then)
        or (case.op == ":MatMulInteger" and case.inputs[0].dtype == np.int8 and not case.formula)
        or case.op == "DynamicQuantizeLSTM"
    )


def network():
    """Convolutions, a pool, a residual and two kinds of product, in floats."""
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 17]>
      g (float[n,3,8,8] x) => (float[n,5] y) {
        a = Conv<pads = [1,1,1,1]>(x, w1, b1)  r = Relu(a)
        p = MaxPool<kernel_shape = [2,2], strides = [2,2]>(r)
        c = Conv<pads = [1,1,1,1]>(p, w2, b2)  s = Add(c, p)  f = Flatten(s)
        m = MatMul(f, w3)  t = Sigmoid(m)  y = Gemm<transB = 1>(t, w4, b4)
      }""")
    shapes = {"w1": (32, 3, 3, 3), "w2": (32, 32, 3, 3), "w3": (512, 40), "w4": (5, 40)}
    for name, shape in (shapes | {"b1": (32,), "b2": (32,), "b4": (5,)}).items():
        model.graph.initializer.append(numpy_helper.from_array(real(*shape, scale=0.1), name))
    return model


def quantised_networks(folder):
    """What each of ONNX Runtime's quantisers makes of it."""

    class Samples(quantization.CalibrationDataReader):
        def __init__(self):
            self.left = [{"x": real(8, 3, 8, 8)}]

        def get_next(self):
            return self.left.pop() if self.left else None

    kinds, forms = quantization.QuantType, quantization.QuantFormat
    path = folder / "quantised.onnx"
    quantization.quantize_dynamic(network(), path, weight_type=kinds.QUInt8)
    yield "dynamic", onnx.load(path)
    for form, activations, stored, per_channel in [
        (forms.QOperator, kinds.QUInt8, kinds.QInt8, True),
        (forms.QOperator, kinds.QInt8, kinds.QInt8, False),
        (forms.QDQ, kinds.QInt8, kinds.QInt8, True),
        (forms.QDQ, kinds.QUInt16, kinds.QInt8, False),
        (forms.QDQ, kinds.QUInt8, kinds.QInt16, False),
    ]:
        # With all 8 bits of the weights, the sums of some processors saturate.
        options = {"activation_type": activations, "weight_type": stored, "reduce_range": True}
        quantization.quantize_static(
            network(), path, Samples(), form, per_channel=per_channel, **options
        )
        yield f"{form} {activations} {stored}", onnx.load(path)


class CuresTest(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.eager = self.folder / "eager.json"
        self.eager.write_text(json.dumps(EAGER))
        self.enterContext(warnings.catch_warnings(action="ignore"))

    def cure(self, model, target="cuda"):
        cured = onnxopt.lower(model, target=str(target)).to_proto(emit="plain")
        onnx.checker.check_model(cured, full_check=True)
        return cured

    def optimised(self, model):
        """As ONNX Runtime has rewritten it by the time that it places the nodes."""
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = LEVELS.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(self.folder / "optimised.onnx")
        options.log_severity_level = 4
        onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        return onnx.load(options.optimized_model_filepath)

    def assert_needs_no_cpu(self, model):
        lowered = onnxopt.lower(model, target="cuda", optimize=False)
        report = lowered.report()
        causes = {node["reason"] for node in report["nodes"] if node["target"] == "cpu"}
        self.assertLessEqual(causes, {"shape arithmetic"})
        self.assertEqual([copy for copy in report["copies"] if copy["kind"] == "inner"], [])

    def assert_weights_are_whole(self, model):
        """TF32 keeps 11 bits of the operands of a product."""
        stored = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
        for node in model.graph.node:
            if node.op_type in ("Conv", "Gemm", "MatMul") and node.input[1] in stored:
                weight = stored[node.input[1]]
                np.testing.assert_array_equal(weight, np.rint(weight).clip(-255, 255))

    def test_each_operator(self):
        for case in cures():
            with self.subTest(str(case)):
                cured = self.cure(case.model(), self.eager)
                for model in (cured, self.optimised(cured)):
                    self.assert_needs_no_cpu(model)
                    self.assert_weights_are_whole(model)
                    case.check(run_reference(model, case.feeds()))

    def test_what_the_quantisers_write(self):
        feeds = {"x": real(16, 3, 8, 8)}
        for name, original in quantised_networks(self.folder):
            with self.subTest(name):
                with self.assertRaises(AssertionError):
                    self.assert_needs_no_cpu(original)
                cured = self.cure(original)
                self.assertLess(cured.ByteSize(), 1.25 * original.ByteSize())
                expected = open_model(original).run(None, feeds)[0]
                for model in (cured, self.optimised(cured)):
                    self.assert_needs_no_cpu(model)
                    actual = open_model(model).run(None, feeds)[0]
                    # A tie that rounds the other way changes only its own sample.
                    self.assertGreaterEqual(np.isclose(actual, expected, 1e-5, 1e-6).mean(), 0.9)
                    np.testing.assert_allclose(actual, expected, atol=0.02 * np.ptp(expected))

    def test_layers_of_one_input_share_a_product(self):
        model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 18]>
          g (float[n,3,8] x) => (float[n,3,4] q, float[n,3,4] k, float[n,3,4] v, float[n,3,5] u) {
            a = Abs(x)  l, s, z = DynamicQuantizeLinear(a)
            q0 = MatMulInteger(l, wq, z)  q1 = Cast<to = 1>(q0)  q2 = Mul(s, each)  q = Mul(q1, q2)
            k0 = MatMulInteger(l, wk, z, zeros)  k1 = Cast<to = 1>(k0)  k2 = Mul(all, s)
            k3 = Mul(k2, k1)  k = Add(bias, k3)
            v0 = MatMulInteger(l, wv, z)  v1 = Cast<to = 1>(v0)  v3 = Mul(v1, q2)  v = Add(v3, q)
            u0 = MatMulInteger(l, wu, z)  u1 = Cast<to = 1>(u0)  u = Mul(u1, k2)
          }""")
        tables = {name: levels(8, 4) for name in ("wq", "wk", "wv")} | {"wu": levels(8, 5)}
        tables |= {"zeros": levels(4), "each": real(4), "all": real(), "bias": real(4)}
        model.graph.initializer.extend(numpy_helper.from_array(x, n) for n, x in tables.items())
        shows_scale = onnx.ModelProto.FromString(model.SerializeToString())
        shows_scale.graph.output.append(onnx.helper.make_tensor_value_info("k2", 1, []))
        for original, guards in ((model, 0), (shows_scale, 1)):
            cured = self.cure(original)
            operators = [node.op_type for node in cured.graph.node]
            self.assertEqual((operators.count("MatMul"), operators.count("Where")), (2, guards))
            self.assert_needs_no_cpu(cured)
            for x in (real(2, 3, 8), real(2, 3, 8) * 0):
                both = (run_reference(each, {"x": x}) for each in (cured, original))
                for actual, expected in zip(*both, strict=True):
                    np.testing.assert_array_equal(actual, expected, strict=True)

    def test_exact_sums_of_a_convolution_stay(self):
        case = Case(":ConvInteger", [levels(2, 3, 9), levels(5, 3, 2)])
        nodes = self.cure(case.model(), self.eager).graph.node
        self.assertEqual([node.op_type for node in nodes], ["ConvInteger"])

    def test_a_loop_computes_the_sizes_that_it_captures(self):
        model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 17]>
          g (float[n] x) => (float[n] y) <int64 zero = {0}, bool go = {1}> {
            s = Shape(x)  n = Gather(s, zero)  a = Abs(x)
            y = Loop(n, go, a) <body = b (int64 i, bool c, float[n] v) => (bool d, float[n] w) {
              d = Identity(c)  k = Sub(n, i)  r = Range(zero, k, k)  f = Cast<to = 1>(r)
              t = Sin(v)  w = Add(t, f)
            }>
          }""")
        cured = self.cure(model)
        for each, copies in ((model, 1), (cured, 0)):
            report = onnxopt.lower(each, target="cuda", optimize=False).report()
            self.assertEqual(report["prediction"]["after"], copies)
        feeds = {"x": real(5)}
        np.testing.assert_array_equal(run_reference(cured, feeds), run_reference(model, feeds))

    def test_sizes_reach_the_gpu_without_a_copy(self):
        model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 17]>
          g (int64[n,m] x) => (int64[n,m] y, float[n,m] z, float[m,2] rows)
          <int64 zero = {0}, int64 one = {1}, float[4,2] table = {1,2,3,4,5,6,7,8}> {
            s = Shape(x)  m = Gather(s, one)  a = Abs(x)  p = Mul(a, m)
            n = Shape<end = 1>(x)  y = Add(p, n)
            f = Cast<to = 1>(m)  g = Cast<to = 1>(a)  z = Mul(g, f)
            at = Range(zero, m, one)  rows = Gather(table, at)
          }""")
        with self.assertRaises(onnxopt.Error):
            onnxopt.lower(model, target="cuda", optimize=False, max_copies=0)
        cured = self.cure(model)
        onnxopt.lower(cured, target="cuda", optimize=False, max_copies=0)
        for shape in [(0, 0), (1, 1), (2, 0), (3, 4)]:
            feeds = {"x": levels(*shape, dtype=np.int64, low=-9, high=9)}
            both = zip(run_reference(cured, feeds), run_reference(model, feeds), strict=True)
            for actual, expected in both:
                np.testing.assert_array_equal(actual, expected, strict=True)

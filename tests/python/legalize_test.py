"""Legalised models give the results of the originals in ONNX Runtime."""

import json
import tempfile
import unittest
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from models import assert_gives_expected, collection
from support import MODELS, run

PRIMITIVES = {
    "vendor": "test",
    "ops": {
        "Add Sub Mul Div Less Greater Equal Reshape Transpose Unsqueeze Expand Slice Concat": (
            "float int32 int64"
        ),
        "Abs Exp Log Sqrt Erf Tanh Sin Cos Floor Ceil": "float",
        "MatMul ReduceMean ReduceMax ReduceSum Squeeze": "float",
        "Cast Where": "any",
        "ArgMax": {"types": "float", "attributes": {"select_last_index": [0]}},
    },
}
SPECIAL = [np.nan, np.inf, -np.inf, 0, 0.5, 1.5, 2.5, -0.5, -1.5, -0.49999997, 100, -100]

# Each is a signature and a body. Inputs named `s` and `t` hold the special values.
UNARY = "(float[N,12] s) => (float[N,12] y)"
BINARY = "(float[N,12] s, float[12] t) => (float[N,12] y)"
IMAGE = "(float[N,4,2,6] x) => (float[N,A,B,C] y)"
CHANNELS = "<float[4] g = {1,2,3,4}, float[4] b = {4,3,2,1}>"
EXPANSIONS = [
    *((UNARY, f"y = {op}(s)") for op in "Round Neg Reciprocal Softplus Sigmoid Relu Mish".split()),
    *((IMAGE, f"y = {op}(x)") for op in "Sign Tan Elu Selu Celu Gelu HardSwish Softsign".split()),
    *((IMAGE, f"y = {op}(x)") for op in "LogSoftmax GlobalAveragePool GlobalMaxPool".split()),
    *((BINARY, f"y = {op}(s, t, s)") for op in "Max Min Sum Mean".split()),
    *(
        ("(bool[N,12] a, bool[12] b) => (bool[N,12] y)", f"y = {op}(a, b)")
        for op in "And Or Xor Equal".split()
    ),
    *(
        ("(float[N,12] s) => (bool[N,12] y)", f"y = {op}(s)")
        for op in ["IsNaN", "IsInf", "IsInf<detect_positive=0>"]
    ),
    ("(float[N,12] s, float[12] t) => (bool[N,12] y)", "y = LessOrEqual(s, t)"),
    # ONNX Runtime's PRelu turns an infinity into NaN, where ONNX's definition keeps it.
    ("(float[N,12] x, float[12] w) => (float[N,12] y)", "y = PRelu(x, w)"),
    (IMAGE + CHANNELS, "y = InstanceNormalization(x, g, b)"),
    (IMAGE + CHANNELS, "y = BatchNormalization(x, g, b, g, b)"),
    ("(float[N,4] x) => (float[N,4] y)" + CHANNELS, "y = LayerNormalization(x, g, b)"),
    (
        "(float[3,N] x, float[4,3] w) => (float[N,4] y)" + CHANNELS,
        "y = Gemm<transA=1, transB=1, alpha=0.5, beta=2.0>(x, w, b)",
    ),
    *(
        (
            f"(float[{a}] x, float[{b}] w) => (float[{y}] y)",
            f'y = Einsum<equation="{equation}">({operands})',
        )
        for equation, operands, a, b, y in [
            ("bihd,bjhd->bhij", "x, w", "N,3,2,4", "N,5,2,4", "N,2,3,5"),
            ("bhwc,hkc->bhwk", "x, w", "N,3,2,4", "3,5,4", "N,3,2,5"),
            ("bshk,hkd->dbs", "x, w", "N,3,2,4", "2,4,5", "5,N,3"),
            ("bhk,bkh->b", "x, w", "N,2,4", "N,4,2", "N"),
            ("...ij,...j", "x, w", "N,2,3,4", "N,1,4", "N,2,3"),
            ("i,j->ji", "x, w", "N", "4", "4,N"),
            ("abc,cd->d", "x, w", "N,2,3", "3,4", "4"),
            ("bi,ij,bj->b", "x, w, x", "N,3", "3,3", "N"),
            ("abc->ca", "x", "N,2,3", "1", "3,N"),
        ]
    ),
    (IMAGE, "y = SpaceToDepth<blocksize=2>(x)"),
    (IMAGE, "y = DepthToSpace<blocksize=2>(x)"),
    ("(float[N,8,2,3] x) => (float[N,2,4,6] y)", 'y = DepthToSpace<blocksize=2, mode="CRD">(x)'),
    (UNARY.replace("N", "5") + "<int64 k = {-1}>", "y = Trilu<upper=0>(s, k)"),
    ("(int8[N,12] i) => (int64[N,1] y)", "y = ArgMax<axis=1, select_last_index=1>(i)"),
    (
        "(int64[N,12] i) => (float[N,3,12] y) <int64 d = {3}, float[2] v = {-1, 5}>",
        "y = OneHot<axis=1>(i, d, v)",
    ),
    (IMAGE, "z = Shape(x) y = ConstantOfShape<value = float[1] {3}>(z)"),
    ("(float16[N,12] x) => (float16[N,12] y)", "y = Mish(x)"),
    ("(bool[N,12] a) => (bool[12,N] y)", "y = Transpose(a)"),
    ("(int8[N,12] i) => (int8[N,12] y) <int8 k = {100}>", "y = Mul(i, k)"),
]

# Each is an opset, the opsets to move to, a signature and a body.
MOVES = [
    (
        23,
        [21],
        "(float[N,2,3,4] q, float[N,2,3,4] k) => (float[N,2,3,4] y)"
        "<bool[3,3] m = {1,0,1, 0,0,0, 1,1,0}>",
        "y = Attention(q, k, k, m)",
    ),
    (9, [10, 11, 22], IMAGE + "<float[4] k = {1,1,2,1.5}>", "y = Upsample(x, k)"),
    (10, [18], IMAGE + "<float[4] k = {1,1,2,0.5}>", 'y = Resize<mode="linear">(x, k)'),
    (
        9,
        [13, 21],
        IMAGE,
        "a = Slice<starts=[1], ends=[5], axes=[3]>(x) b = Clip<min=-0.5>(a)"
        "c = Pad<pads=[0,0,1,0,0,0,0,1], value=2.0>(b) d, e = TopK<k=4>(c)"
        "f, g = Split<axis=1>(d) h = ReduceMean<axes=[2]>(g) i = Squeeze<axes=[2]>(h)"
        "j = Unsqueeze<axes=[1]>(i) y = Softmax<axis=3>(j)",
    ),
    (
        20,
        [13, 16, 18],
        IMAGE + "<int64[1] k = {2}, float[6] g = {1,2,3,4,5,6}>",
        "a = Gelu(x) b, c = Split<axis=1, num_outputs=2>(a) d = LayerNormalization(c, g)"
        "y = ReduceMax<noop_with_empty_axes=0>(d, k)",
    ),
    (
        16,
        [20],
        "(float[N,4,2,6] x, float[N,3,3,2] p) => (float[N,4,3,3] y)",
        'y = GridSample<mode="bicubic">(x, p)',
    ),
]


def make_model(signature, body, opset):
    header = f'<ir_version: 10, opset_import: ["" : {opset}]>'
    return onnx.parser.parse_model(f"{header} g {signature} {{ {body} }}")


def make_inputs(model, batch):
    generator = np.random.default_rng(1)
    inputs = {}
    for value in model.graph.input:
        tensor = value.type.tensor_type
        shape = [dim.dim_value or batch for dim in tensor.shape.dim]
        if value.name in "st":
            data = generator.permuted(np.broadcast_to(SPECIAL, shape), axis=-1)
        elif value.name in "iab":
            data = (
                generator.integers(-4, 4, shape)
                if value.name == "i"
                else generator.integers(2, size=shape)
            )
        else:
            data = generator.normal(size=shape)
        inputs[value.name] = data.astype(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    return inputs


def evaluate(model, inputs, settings=()):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    if settings:
        options.add_session_config_entry(*settings)
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)[0]


class LegalizeTest(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def transform(self, model, *flags):
        onnx.save(model, self.folder / "in.onnx")
        result = run("onnx-opt", self.folder / "in.onnx", "-o", self.folder / "out.onnx", *flags)
        changed = onnx.load(self.folder / "out.onnx")
        onnx.checker.check_model(changed, full_check=True)
        return changed, result.stdout

    def assert_same_results(self, model, changed, settings=()):
        for batch in (1, 7):
            inputs = make_inputs(model, batch)
            expected = evaluate(model, inputs)
            rtol = 2e-3 if expected.dtype == np.float16 else 1e-5
            actual = evaluate(changed, inputs, settings)
            np.testing.assert_allclose(actual, expected, rtol=rtol, atol=1e-5, strict=True)

    def test_expansions_use_only_the_targets_operators(self):
        target = self.folder / "primitives.json"
        target.write_text(json.dumps(PRIMITIVES))
        allowed = {"Shape", *" ".join(PRIMITIVES["ops"]).split()}
        for signature, body in EXPANSIONS:
            with self.subTest(body):
                model = make_model(signature, body, 20)
                changed, _ = self.transform(model, "--passes=legalize", f"--target={target}")
                self.assertLessEqual({node.op_type for node in changed.graph.node}, allowed)
                self.assertNotEqual(changed.graph.node, model.graph.node)
                self.assert_same_results(model, changed)

    def test_moves_between_opsets(self):
        for opset, destinations, signature, body in MOVES:
            model = make_model(signature, body, opset)
            for to in destinations:
                with self.subTest(body=body, to=to):
                    flags = ["--passes=legalize", "--target=cpu", f"--opset={to}"]
                    changed, _ = self.transform(model, *flags)
                    self.assertEqual(changed.opset_import[0].version, to)
                    self.assert_same_results(model, changed)

    def test_emits_models_for_onnx_runtime(self):
        model = make_model(IMAGE, "r = Relu(x) a = Mean(r, r) b = Relu(a) y = Atan(b)", 18)
        plain, _ = self.transform(model, "--target=cuda", "--emit=plain")
        self.assertFalse(plain.functions or plain.metadata_props)
        self.assertFalse(any(node.domain or node.metadata_props for node in plain.graph.node))
        self.assert_same_results(model, plain)

        annotated, text = self.transform(model, "--target=cuda", "--emit=ort")
        sides = {node.op_type: node.metadata_props[0].value for node in annotated.graph.node}
        self.assertEqual(
            sides, {"Add": "on_gpu", "Div": "on_gpu", "Atan": "on_cpu", "Relu": "on_gpu"}
        )
        self.assert_same_results(model, annotated, settings=text.split('"')[-4::2])

    @unittest.skipUnless(MODELS, "ONNXOPT_MODELS is not set")
    def test_cured_models_keep_their_results(self):
        cured = self.folder / "cured.onnx"
        flags = ["--opset=auto", "--placement=min-cost", "--emit=ort", "-o", cured]
        for sample in collection("models"):
            for target in ("cuda", "webgpu") if sample.data_sets() else ():
                with self.subTest(sample.name, target=target):
                    run("onnx-opt", sample.path, f"--target={target}", *flags)
                    assert_gives_expected(cured, sample)

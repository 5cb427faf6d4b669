"""The predicted Memcpy nodes are those that ONNX Runtime 1.32's CUDA provider adds.

Each case isolates one of its rules. Where that provider is at hand, it confirms the counts.
"""

import csv
import json
import sys
import tempfile
import unittest
from pathlib import Path

import onnx
import onnxruntime
from gpu_support import require_gpu
from support import MODELS, ROOT, run

X = "float[N,4] x"
SIZE = "s = Shape(x) n = Gather(s, zero) "
QUANTISED = (
    "q = QuantizeLinear(x, unit, z) d = DequantizeLinear(q, unit, z) "
    "w = DequantizeLinear(w8, unit, z) g = Gemm(d, w, bias) "
)
WEIGHTS = (
    "int64 zero = {0}, int64 one = {1}, int64 other_zero = {0}, int64[1] front = {0},"
    "int64[1] four = {4}, int64[1] rest = {-1}, float unit = {0.5}, int8 z = {0},"
    "float[4] bias = {1,2,3,4}, int8[4,4] w8 = {1,2,3,4,1,2,3,4,1,2,3,4,1,2,3,4},"
    "int32[4] w32 = {1,2,3,4}, float16[1] w16 = {17408}, bool yes = {1}"
)
BRANCHES = "<then_branch = a () => (p) { %s }, else_branch = b () => (r) { r = Neg(x) }>"

# name: opset, inputs, nodes, and the count with optimisations on and off.
CASES = {
    "island": (17, X, "a = Exp(x) b = Atan(a) y = Exp(b)", 2, 2),
    "ends_are_free": (17, X, "a = Atan(x) b = Exp(a) y = Atan(b)", 2, 2),
    "input_on_both_sides": (17, X, "a = Atan(x) y = Add(a, x)", 2, 2),
    "shape_of_a_host_value": (17, X, "a = Atan(x) y = Shape(a)", 1, 1),
    "known_shape_folds": (17, "float[3,4] x", "a = Atan(x) y = Shape(a)", 0, 1),
    "size_is_data": (17, X, SIZE + "f = Cast<to=1>(n) y = Mul(x, f)", 1, 1),
    "size_joins_an_input": (17, X, SIZE + "f = Cast<to=1>(n) a = Mul(x, f) y = Exp(a)", 1, 1),
    "half_is_not_taken_back": (
        17,
        "float16[N,4] x",
        SIZE + "f = Cast<to=10>(n) a = Sqrt(f) b = Cast<to=7>(a) y = Range(zero, b, one)",
        2,
        2,
    ),
    "constant_bound_is_computed_on_the_gpu": (
        17,
        X,
        "a = Unsqueeze(one, front) y = Slice(x, front, a)",
        0,
        1,
    ),
    "equal_constants_and_nodes_merge": (
        17,
        X,
        SIZE + "m = Gather(s, other_zero) e = Exp(x) f = Cast<to=1>(n) g = Cast<to=1>(m) "
        "a = Mul(e, f) y = Add(a, g)",
        1,
        2,
    ),
    "no_op_cast_goes": (17, X, "a = Atan(x) b = Cast<to=1>(a) y = Atan(b)", 0, 2),
    "reshape_loses_its_shape": (
        17,
        X,
        "a = Atan(x) s = Shape(a) n = Gather(s, zero) u = Unsqueeze(n, front) "
        "c = Concat<axis=0>(u, four) r = Reshape(x, c) y = Exp(r)",
        0,
        2,
    ),
    "unsized_result_does_not_fold": (
        17,
        X,
        "a = NonZero(four) b = Reshape(a, rest) y = Slice(x, b, four)",
        1,
        1,
    ),
    "half_does_not_fold": (
        17,
        X,
        "a = Sqrt(w16) b = Cast<to=7>(a) y = Slice(x, front, b)",
        1,
        1,
    ),
    "gather_of_a_range": (
        17,
        X,
        SIZE + "r = Range(zero, n, one) e = Exp(x) y = Gather(e, r)",
        4,
        0,
    ),
    "known_branch_is_inlined": (
        17,
        X,
        "e = Exp(x) i = If(yes) " + BRANCHES % "p = Atan(e)" + " y = Exp(i)",
        2,
        0,
    ),
    "capture_on_both_sides": (
        17,
        X + ", bool c",
        "e = Exp(x) y = If(c) " + BRANCHES % "t = Atan(e) p = Add(t, e)",
        2,
        2,
    ),
    "captured_weight_on_both_sides": (
        17,
        X + ", bool c",
        "y = If(c) " + BRANCHES % "t = Unsqueeze(x, front) p = Gather(t, front)",
        1,
        1,
    ),
    "transposes_cancel": (
        17,
        X,
        "a = Transpose<perm=[1,0]>(x) b = Atan(a) y = Transpose<perm=[1,0]>(b)",
        0,
        2,
    ),
    "outer_constants_are_no_sizes": (
        17,
        X + ", bool c",
        SIZE
        + "y = If(c) "
        + BRANCHES % "u = Unsqueeze(n, front) t = Concat<axis=0>(u, four) p = Reshape(x, t)",
        1,
        1,
    ),
    "each_reader_gets_a_dequantizer": (
        17,
        X,
        "d = DequantizeLinear(w32, unit) a = Add(x, d) y = Mul(a, d)",
        2,
        2,
    ),
    "bias_is_quantised": (17, X, QUANTISED + "y = QuantizeLinear(g, unit, z)", 1, 0),
    "bias_stays": (17, X, QUANTISED + "y = Exp(g)", 0, 0),
    "function_is_expanded": (18, X, "a = Exp(x) b = Mish(a) y = Exp(b)", 0, 0),
    "casts_around_half_cancel": (
        17,
        X,
        "a = Atan(x) h = Cast<to=10>(a) y = Atan(h)",
        0,
        0,
    ),
    "sequences_live_on_the_gpu": (
        17,
        X,
        "e = Exp(x) s = SequenceConstruct(e, e) c = ConcatFromSequence<axis=0>(s) y = Exp(c)",
        0,
        0,
    ),
    "default_attribute_is_declined": (
        17,
        "float[N,1,4] x, float[1,6,4] w, float[1,6,2] u",
        "e = Exp(x) g = GRU<hidden_size=2>(e, w, u) y = Exp(g)",
        2,
        2,
    ),
    "asymmetric_pads": (
        17,
        "float[1,1,N,4] x, float[1,1,3,3] w",
        "e = Exp(x) c = ConvTranspose<pads=[0,0,1,1]>(e, w) y = Exp(c)",
        2,
        2,
    ),
}


def save(folder, name):
    opset, inputs, nodes, *_ = CASES[name]
    header = f'<ir_version: 9, opset_import: ["" : {opset}]>'
    model = onnx.parser.parse_model(f"{header} g ({inputs}) => (y) <{WEIGHTS}> {{ {nodes} }}")
    onnx.save(model, folder / f"{name}.onnx")
    return folder / f"{name}.onnx"


class Case(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def report(self, model, *flags):
        path = self.folder / "report.json"
        run("onnx-opt", model, "--target=cuda", f"--report={path}", *flags)
        return json.loads(path.read_text())

    def predicted(self, model, *flags):
        counts = self.report(model, *flags)["prediction"]
        return counts["before"], counts["before_unoptimized"]


class PredictionTest(Case):
    def test_each_rule(self):
        for name, (*_, on, off) in CASES.items():
            with self.subTest(name):
                self.assertEqual(self.predicted(save(self.folder, name), "-O0"), (on, off))

    def test_the_file_is_judged_whatever_the_passes_do(self):
        for name, (*_, on, off) in CASES.items():
            with self.subTest(name):
                self.assertEqual(self.predicted(save(self.folder, name), "--opset=auto"), (on, off))

    def test_the_written_model_is_judged_as_a_file(self):
        cured = self.folder / "cured.onnx"
        for name in CASES:
            with self.subTest(name):
                counts = self.report(save(self.folder, name), "--emit=plain", "-o", cured)
                after = (counts["prediction"][key] for key in ("after", "after_unoptimized"))
                self.assertEqual(tuple(after), self.predicted(cured, "-O0"))

    def test_a_captured_weight_is_cured(self):
        counts = self.report(save(self.folder, "captured_weight_on_both_sides"))["prediction"]
        self.assertEqual((counts["after"], counts["after_unoptimized"]), (0, 0))

    def test_each_value_is_named(self):
        nodes = self.report(save(self.folder, "capture_on_both_sides"), "-O0")["memcpy_before"]
        self.assertEqual(
            [(node["value"], node["direction"], node["graph"]) for node in nodes],
            [("e", "from_host", "a"), ("t", "from_host", "a")],
        )

    def test_the_limit_is_on_the_true_count(self):
        flags = ["--target=cuda", "-O0", "--max-copies=0"]
        run("onnx-opt", save(self.folder, "no_op_cast_goes"), *flags)
        refusal = run("onnx-opt", save(self.folder, "gather_of_a_range"), *flags, status=1)
        self.assertIn("adds 4 Memcpy nodes", refusal.stderr)

    def test_min_cost_asks_for_nothing_that_onnx_runtime_would_not_do(self):
        for element, target in (("float", "cpu"), ("float16", "cuda")):
            model = self.folder / "small.onnxtxt"
            model.write_text(
                f'<ir_version: 9, opset_import: ["" : 17]> g ({element}[2,2] x) => (y)'
                "{ y = MatMul(x, x) }"
            )
            nodes = self.report(model, "--placement=min-cost")["nodes"]
            self.assertEqual([n["target"] for n in nodes if n["op"] == "MatMul"], [target])

    def test_other_runtimes_get_none(self):
        path = self.folder / "report.json"
        run("onnx-opt", save(self.folder, "island"), f"--report={path}")
        self.assertNotIn("prediction", json.loads(path.read_text()))

    @unittest.skipUnless(MODELS, "ONNXOPT_MODELS is not set")
    def test_measured_models(self):
        with (MODELS / "peers" / "cuda_copies.tsv").open() as table:
            for row in csv.DictReader(table, delimiter="\t"):
                with self.subTest(row["model"]):
                    (model,) = MODELS.glob(f"[mp]*/{row['model']}/model.onnx")
                    measured = int(row["optimised"]), int(row["unoptimised"])
                    self.assertEqual(self.predicted(model, "-O0"), measured)


class GpuTest(Case):
    def test_the_provider_confirms_the_counts(self):
        require_gpu()
        if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
            self.skipTest("this ONNX Runtime is no GPU build")
        sys.path.insert(0, str(ROOT / "bench"))
        from predictions import true_counts

        for name, (*_, on, off) in CASES.items():
            with self.subTest(name):
                self.assertEqual(true_counts(save(self.folder, name)), [on, off])


if __name__ == "__main__":
    unittest.main()

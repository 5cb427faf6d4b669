"""--gpu-memory counts every GPU buffer, or says that it cannot."""

import json
import tempfile
import unittest
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import parser
from support import run

HEADER = '<ir_version: 10, opset_import: ["" : 21, "acme" : 1]>'
MIB = 1 << 20


class Case(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.model = self.folder / "model.onnx"
        target = self.folder / "all.json"
        ops = "Abs Add Cast Compress Concat Expand Gather Identity MatMul Neg NonMaxSuppression "
        ops += "NonZero Reshape Resize Sin Slice Softmax TopK Unique If Loop Scan"
        target.write_text(json.dumps({"vendor": "Acme", "ops": {ops: "any"}}))
        self.flags = [f"--target={target}", "--placement=gpu-first"]

    def write(self, graph: str) -> None:
        onnx.save(parser.parse_model(HEADER + graph), self.model)

    def report(self, *flags: str) -> Any:
        path = self.folder / "report.json"
        run("onnx-opt", self.model, *self.flags, f"--report={path}", *flags)
        return json.loads(path.read_text())

    def refusal(self, *flags: str) -> str:
        return str(run("onnx-opt", self.model, *self.flags, *flags, status=1).stderr)

    def assert_needs(self, least: int, most: int, *flags: str) -> None:
        """The model does not fit in under `least` bytes, and fits in `most`."""
        flags = (*flags, "--no-cpu-fallback")
        gpu = self.report(f"--gpu-memory={most}", *flags)["memory"]["gpu"]
        kinds = ("weight_bytes", "arena_bytes", "workspace_bytes", "other_bytes")
        self.assertGreaterEqual(sum(gpu[kind] for kind in kinds), least)
        self.assertIn("--gpu-memory", self.refusal(f"--gpu-memory={least - 1}", *flags))


class BoundsTest(Case):
    def test_sizes_that_depend_on_data(self) -> None:
        # Each widens its result 256 times, so that this outweighs the rest.
        bodies = {
            "NonZero": "n = NonZero(x) f = Cast<to = 1>(n) r = Reshape(f, flat)",
            "Compress": "c = Cast<to = 9>(x) r = Compress(x, c)",
            "Unique": "r = Unique(x)",
            "TopK": "r, i = TopK(x, k)",
            "Slice": "e = Add(k, k) r = Slice(x, k, e)",
            "Reshape": "t = Reshape(x, two) a = Abs(t) r = Reshape(a, flat)",
            "Resize": "u = Unique(x) r = Resize(u, , same)",
            "Min": "m = Min(k, cap) r = Expand(half, m)",
        }
        for name, body in bodies.items():
            with self.subTest(name):
                self.write(
                    "g (float[1024] x, int64[1] k, int64[2] two) => (float[] y)"
                    "<int64[1] flat = {-1}, int64[2] column = {-1, 1}, int64[2] wide = {1, 256},"
                    " float[1] same = {1.0001}, int64[1] cap = {1024}, float half = {0.5}>"
                    f"{{ {body} s = Reshape(r, column) y = Expand(s, wide) }}"
                )
                self.assert_needs(MIB, 2 * MIB, "--pin=op:Min=cpu", "-O0")

    def test_suppression(self) -> None:
        self.write(
            "g (float[2,5000,4] boxes, float[2,8,5000] scores) => (int64[] y)"
            "<int64[1] most = {100}, int64[3] wide = {1024, 1, 1}>"
            "{ kept = NonMaxSuppression(boxes, scores, most) y = Expand(kept, wide) }"
        )
        rows = 1024 * 2 * 8 * 100
        self.assert_needs(rows * 24, rows * 28)

    def loop(self, step: str, trips: str = "ten", result: str = "float[]") -> None:
        self.write(
            f"g (float[1,65536] x, int64 n) => ({result} y)"
            "<int64 ten = {10}, bool go = {1}> {"
            f"y = Loop({trips}, go, x) <body = b (int64 i, bool c, float[] v)"
            f"=> (bool d, float[] w) {{ d = Identity(c) {step} }}> }}"
        )

    def test_loops(self) -> None:
        row = 65536 * 4
        self.loop("w = Concat<axis = 0>(v, x)")
        self.assert_needs(21 * row, 48 * row)
        self.loop("w = Concat<axis = 0>(v, v)")
        self.assert_needs(1536 * row, 4096 * row)
        self.loop("w = Unique<axis = 1>(v)", trips="n")
        self.assert_needs(2 * row, 8 * row)
        self.loop("w = Concat<axis = 0>(v, x)", trips="n")
        self.assertRegex(self.refusal("--gpu-memory=1GB"), r"\(Loop\) has no bound.*--pin")
        self.loop("w = Concat<axis = 0>(v, x)", trips="n", result="float[rows,65536]")
        self.assert_needs(21 * row, 48 * row, "--dim=rows=11")

    def test_a_loop_keeps_its_slices(self) -> None:
        self.write(
            "g (float[65536] x, bool go) => (float[] y) <int64 ten = {10}> {"
            "y = Loop(ten, go) <body = b (int64 i, bool c) => (bool d, float[] w)"
            "{ d = Identity(c) w = Sin(x) }> }"
        )
        self.assert_needs(20 * 65536 * 4, 24 * 65536 * 4)

    def test_inputs_on_the_gpu(self) -> None:
        self.write("g (float[262144] x) => (float[] y) <int64 i = {0}> { y = Gather(x, i) }")
        self.assert_needs(MIB, 2 * MIB, "--io=x=gpu")

    def test_each_product_repacks_a_shared_weight(self) -> None:
        self.write(
            "g (float[1,512] x) => (float[] y)"
            "{ a = MatMul(x, w) s = Softmax(a) b = MatMul(s, w) t = Softmax(b) y = MatMul(t, w) }"
        )
        model = onnx.load(self.model)
        weight = onnx.numpy_helper.from_array(np.ones((512, 512), np.float32), "w")
        model.graph.initializer.append(weight)
        onnx.save(model, self.model)
        self.flags = ["--placement=gpu-first"]
        self.assert_needs(3 * MIB, 4 * MIB, "--no-weight-streaming")
        self.assert_needs(MIB, 2 * MIB)


class DeclaredTest(Case):
    def unknown(self, declarations: str) -> None:
        self.write(
            f"g (float[batch,4] x) => (float[] y) <{declarations}>"
            "{ [mystery] h = acme.Embed(x) s = Softmax(h) y = Neg(s) }"
        )

    def test_the_declared_shape_counts(self) -> None:
        self.unknown("float[batch,1024] h")
        for flags in (
            ["--dim=batch=256"],
            ["--shape=x=256x4"],
            ["--dim=batch=256", "--freeze-dims"],
        ):
            with self.subTest(flags):
                gpu = self.report("--gpu-memory=8M", *flags)["memory"]["gpu"]
                self.assertEqual(gpu["other_bytes"], 2 * MIB)
                nodes = self.report("--gpu-memory=1000K", *flags)["nodes"]
                self.assertEqual({node["target"] for node in nodes}, {"cpu"})

    def test_dim_may_name_an_inner_axis(self) -> None:
        self.unknown("float[batch,found] h")
        flags = ["--gpu-memory=8M", "--dim=batch=256"]
        self.assertRegex(self.refusal(*flags), "'mystery'.*value_info.*--pin.*Softmax")
        gpu = self.report(*flags, "--dim=found=512")["memory"]["gpu"]
        self.assertEqual(gpu["other_bytes"], MIB)
        self.report(*flags, "--pin=name:*=cpu")

    def test_an_input_axis_needs_a_size(self) -> None:
        self.unknown("float[batch,1024] h")
        self.assertIn("--dim batch=N", self.refusal("--gpu-memory=1GB"))


class AxisTest(Case):
    def write_axis(self, name: str) -> None:
        self.write("g (float[n] x) => (float[] y) { y = Neg(x) }")
        model = onnx.load(self.model)
        model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = name
        onnx.save(model, self.model)

    def test_a_formula_takes_its_size_from_its_parts(self) -> None:
        for name, size in {
            "past + seq": 12,
            "2*past - seq*(seq - 1) + 1": 13,
            "(past - 1)//seq": 2,
            "floor(past/2 - 1/2) + Max(1, seq)": 7,
            "ceiling(past/2)*seq**2": 45,
        }.items():
            with self.subTest(name):
                self.write_axis(name)
                copies = self.report("--dim=past=9", "--dim=seq=3")["copies"]
                self.assertEqual(copies[0]["bytes"], 4 * size)

    def test_the_whole_name_comes_first(self) -> None:
        self.write_axis("past + seq")
        copies = self.report("--dim=past=9", "--dim=seq=3", "--dim=past + seq=5")["copies"]
        self.assertEqual(copies[0]["bytes"], 20)

    def test_bad_sizes(self) -> None:
        self.write_axis("past - seq")
        self.assertIn("the size -2", self.refusal("--dim=past=1", "--dim=seq=3"))
        self.assertIn("--dim seq=N", self.refusal("--dim=past=1", "--gpu-memory=1M"))

    def test_the_summary_gives_no_figure_that_it_lacks(self) -> None:
        self.write_axis("n")
        line = self.report()["summary"]["memory"]
        self.assertIn("activations of unknown size, pinned unknown", line)
        self.write("g (float[n] x, float[64] z) => (float[] y, float[] w) {y = Neg(x) w = Neg(z)}")
        self.assertIn("at least 256 B arena", self.report()["summary"]["memory"])


class OtherRuntimeTest(Case):
    def test_a_copy_of_four_bit_elements_runs_in_onnx_runtime(self) -> None:
        self.write(
            "g (float[4] x) => (float[4] y) <float k = {1}>"
            "{ q = QuantizeLinear<output_dtype = 22>(x, k) y = DequantizeLinear(q, k) }"
        )
        target, lowered = self.folder / "packed.json", self.folder / "lowered.onnx"
        target.write_text('{"vendor": "Acme", "ops": {"QuantizeLinear": "any"}}')
        pin = "--pin=op:QuantizeLinear=gpu"
        run("onnx-opt", self.model, f"--target={target}", pin, "-O0", "-o", lowered)
        session = onnxruntime.InferenceSession(lowered)
        result = session.run(None, {"x": np.float32([-9, -1, 2, 9])})
        self.assertEqual(result[0].tolist(), [-8, -1, 2, 7])
        run("onnx-run", lowered, "--device=cpu")


if __name__ == "__main__":
    unittest.main()

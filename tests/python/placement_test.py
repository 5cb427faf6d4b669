"""Placement on the model collection, and the reports as a terminal and a JSON parser see them."""

import json
import tempfile
import unittest
from pathlib import Path
from typing import Any

from models import assert_gives_expected, collection
from onnx import parser
from support import MODELS, run

HOSTILE = '</script><img src=x onerror="document.title=1"> <!-- \x1b[2J \\ @SCRIPT@ \u202e'


class Folder(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def report(self, model: Path, *flags: object) -> Any:
        path = self.folder / "report.json"
        run("onnx-opt", model, f"--report={path}", *flags)
        return json.loads(path.read_text())


@unittest.skipIf(MODELS is None, "ONNXOPT_MODELS is not set")
class CollectionTest(Folder):
    def test_each_case_has_its_copies(self) -> None:
        assert MODELS is not None
        cases = sorted(MODELS.glob("cases/*/expect.json"))
        self.assertTrue(cases)
        for path in cases:
            with self.subTest(path.parent.name):
                expected = json.loads(path.read_text())
                pins = [f"--pin={pin}" for pin in expected["pins"]]
                flags = ["-O0", "--placement=gpu-first", *pins]
                copies = self.report(path.with_name("model.onnx"), *flags)["copies"]
                found = {
                    "inner_copies": sum(copy["kind"] == "inner" for copy in copies),
                    "copies_in_loops": sum(copy["loop_depth"] > 0 for copy in copies),
                }
                for key, count in found.items():
                    self.assertIn(expected[key], (None, count), key)

    def test_full_size_models_stay_on_the_gpu(self) -> None:
        assert MODELS is not None
        for name in ("bert_base", "bert_base_dynamo", "mobilenet_v2", "resnet50", "vit_base"):
            with self.subTest(name):
                report = self.report(MODELS / "graphs" / f"{name}.onnx", "--dim=batch=1")
                self.assertEqual(report["capture_blockers"], [])

    def test_the_cure_keeps_the_results(self) -> None:
        for sample in collection("public"):
            for target in ("cuda", "webgpu") if sample.data_sets() else ():
                with self.subTest(f"{sample.name} on {target}"):
                    cured = self.folder / "cured.onnx"
                    flags = [f"--target={target}", "--placement=min-cost", "--opset=auto"]
                    run("onnx-opt", sample.path, *flags, "-o", cured)
                    assert_gives_expected(cured, sample)


class NamesStayTextTest(Folder):
    def setUp(self) -> None:
        super().setUp()
        model = parser.parse_model(
            '<ir_version: 10, opset_import: ["" : 18]> g (float[64] x) => (float[64] y)'
            "{ a = Abs(x) b = Sin(a) y = Neg(b) }"
        )
        model.graph.name = model.graph.node[1].name = HOSTILE
        model.graph.node[0].output[0] = model.graph.node[1].input[0] = HOSTILE
        model.graph.node[2].name = "not-utf8-@@"
        self.model = self.folder / "model.onnx"
        self.model.write_bytes(model.SerializeToString().replace(b"@@", b"\xc3\x28"))
        self.flags = ["--placement=gpu-first", "--pin=op:Sin=cpu"]

    def test_in_json(self) -> None:
        report = self.report(self.model, *self.flags)
        names = {node["op"]: node["name"] for node in report["nodes"]}
        self.assertEqual((names["Sin"], names["Neg"]), (HOSTILE, "not-utf8-\\xc3("))

    def test_on_the_terminal(self) -> None:
        output = run("onnx-opt", self.model, *self.flags, "--explain").stdout
        self.assertIn("\\x1b[2J", output)
        self.assertTrue(output.replace("\n", "").isprintable())


if __name__ == "__main__":
    unittest.main()

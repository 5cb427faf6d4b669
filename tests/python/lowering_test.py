"""Every model of the collection lowers into a file that ONNX's own tools accept."""

import json
import tempfile
import unittest
from collections import Counter
from pathlib import Path

import onnx
from models import Sample, all_nodes, assert_gives_expected, collection
from support import MODELS, run

EVERYTHING = ("models", "public", "graphs", "cases")
MIXED = ["--target=hip-nvidia", "--placement=gpu-first"]
MIXED += ["--pin=op:Softmax=cpu", "--pin=op:MaxPool=cpu"]
# What simplify leaves of `models`, nested graphs included. Lower it when simplify gets better.
SIMPLIFIED_NODES = 2429


def passes_checker(path: Path) -> bool:
    try:
        onnx.checker.check_model(path)
    except onnx.checker.ValidationError:
        return False
    return True


def load_structure(path: Path) -> onnx.ModelProto:
    return onnx.load(path, load_external_data=False)


@unittest.skipUnless(MODELS, "ONNXOPT_MODELS is not set")
class LoweringTest(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def lower(self, source: Path, name: str, *flags) -> Path:
        """Each result has a folder of its own, so that external files have one name."""
        output = self.folder / name / "model.onnx"
        output.parent.mkdir(exist_ok=True)
        run("onnx-opt", source, "-o", output, *flags)
        return output

    def check_lowering(self, sample: Sample, *flags):
        lowered = self.lower(sample.path, "first", *flags)
        if passes_checker(sample.path):
            onnx.checker.check_model(lowered)
        assert_gives_expected(lowered, sample)
        again = self.lower(lowered, "again", *flags)
        self.assertTrue(lowered.read_bytes() == again.read_bytes(), "lowering again changed it")

    def test_default_lowering_is_valid_right_and_stable(self):
        for sample in collection(*EVERYTHING):
            with self.subTest(sample.name):
                self.check_lowering(sample, *sample.flags)

    def test_mixed_lowering_is_valid_right_and_stable(self):
        for sample in collection("models", "public", "cases"):
            with self.subTest(sample.name):
                self.check_lowering(sample, *MIXED)

    def test_stripping_and_lowering_again_gives_the_same_plan(self):
        def plan(source: Path, name: str, flags: list[str]):
            report = self.folder / "report.json"
            lowered = self.lower(source, name, "-O0", f"--report={report}", *flags)
            facts = json.loads(report.read_text())
            copies = Counter((c["direction"], c["kind"], c["bytes"]) for c in facts["copies"])
            return lowered, (copies, facts["memory"])

        for sample in collection(*EVERYTHING):
            with self.subTest(sample.name):
                lowered, first = plan(sample.path, "first", sample.flags)
                stripped = self.lower(lowered, "stripped", "--passes=strip-lowering")
                self.assertNotIn(b"onnxopt", stripped.read_bytes())
                self.assertEqual(plan(stripped, "again", sample.flags)[1], first)

    def test_no_passes_change_nothing_but_the_order_of_nodes(self):
        def canonical(path: Path) -> bytes:
            model = onnx.load(path, load_external_data=any(path.parent.glob("*.data")))
            model.graph.node.sort(key=lambda node: list(node.output))
            return model.SerializeToString(deterministic=True)

        for index, sample in enumerate(collection(*EVERYTHING)):
            with self.subTest(sample.name):
                copy = self.lower(sample.path, str(index), "--passes=")
                self.assertTrue(canonical(copy) == canonical(sample.path))

    def test_every_tensor_has_a_size_unless_it_depends_on_data(self):
        report = self.folder / "report.json"
        for sample in collection("graphs"):
            if "rcnn" in sample.name:
                continue
            with self.subTest(sample.name):
                run("onnx-opt", sample.path, "-O0", f"--report={report}", *sample.flags)
                buffers = json.loads(report.read_text())["buffers"]
                self.assertEqual([b["value"] for b in buffers if b["bytes"] is None], [])

    def test_freezing_leaves_no_shape_node(self):
        for sample in collection("graphs", "models"):
            if not any(family in sample.name for family in ("bert", "gpt2", "sam")):
                continue
            for level in ([], ["-O0"]):
                with self.subTest(sample.name, level=level):
                    frozen = self.lower(
                        sample.path, "frozen", "--freeze-dims", *sample.flags, *level
                    )
                    operators = {node.op_type for node in all_nodes(load_structure(frozen).graph)}
                    self.assertNotIn("Shape", operators)
                    assert_gives_expected(frozen, sample, sample.data_sets()[:1])

    def test_simplify_is_right_idempotent_and_no_less_thorough(self):
        total = 0
        for sample in collection("models", "public"):
            with self.subTest(sample.name):
                simple = self.lower(sample.path, "first", "--passes=simplify")
                assert_gives_expected(simple, sample)
                again = self.lower(simple, "again", "--passes=simplify")
                self.assertTrue(simple.read_bytes() == again.read_bytes(), "it changed again")
                if sample.name.startswith("models/"):
                    total += len(list(all_nodes(load_structure(simple).graph)))
        self.assertLessEqual(total, SIMPLIFIED_NODES)


if __name__ == "__main__":
    unittest.main()

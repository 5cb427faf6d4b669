"""The target that is generated for a provider says what the provider does."""

import json
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import onnx

import onnxopt


class ProviderTableTest(unittest.TestCase):
    def setUp(self):
        self.path = Path(self.enterContext(tempfile.TemporaryDirectory())) / "mine.json"

    def generate(self, *arguments):
        command = [sys.executable, "-m", "onnxopt.provider_table", "-o", self.path, *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    def test_the_table_follows_the_kernels(self):
        done = self.generate("CPUExecutionProvider", "--ops", "Atan", "Where", "Mish", "Upsample")
        self.assertEqual((done.returncode, done.stderr), (0, ""))
        ops = json.loads(self.path.read_text())["ops"]
        self.assertEqual(ops["Atan"], {"types": "float"})
        self.assertEqual(ops["Upsample"]["opsets"], [7, 9])  # It ended with opset 10.
        self.assertNotIn("Mish", ops)
        selected = ops["Where"]["inputs"]["1"].split()
        self.assertIn("int64", selected)
        self.assertNotIn("bool", selected)

        model = onnx.parser.parse_model(
            '<ir_version: 9, opset_import: ["" : 17]> g (float[2] x) => (double[2] y)'
            "{ a = Atan(x) b = Cast<to=11>(a) y = Atan(b) }"
        )
        lowered = onnxopt.lower(model, target=str(self.path), optimize=False)
        targets = [node.plan.target for node in lowered.nodes if node.op == "Atan"]
        self.assertEqual(targets, ["mine", "cpu"])

    def test_a_mistake_is_named_and_nothing_is_lost(self):
        self.path.write_text("kept")
        for arguments, cause in (
            (["CPUExecutionProvider", "--ops", "Atna"], "no operator Atna"),
            (["CudaProvider"], "choose from"),
        ):
            done = self.generate(*arguments)
            self.assertNotEqual(done.returncode, 0)
            self.assertIn(cause, done.stderr)
            self.assertEqual(self.path.read_text(), "kept")


if __name__ == "__main__":
    unittest.main()

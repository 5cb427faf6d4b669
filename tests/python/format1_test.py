"""The lowered model of format 1 still runs, and its report still has every field that it had."""

import json
import tempfile
import unittest
from pathlib import Path

import numpy as np
from models import assert_same, open_session
from support import ROOT, run

FIXTURES = ROOT / "tests" / "fixtures" / "format1"
LOWERED = FIXTURES / "lowered.onnx"


class Format1Test(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def test_the_plan_runs_as_it_stands(self):
        x = np.linspace(-1, 1, 8, dtype=np.float32).reshape(4, 2)
        np.save(self.folder / "x.npy", x)
        flags = [f"--input=x={self.folder / 'x.npy'}", f"--output-dir={self.folder}"]
        run("onnx-run", LOWERED, "--device=sim", *flags)
        expected = open_session(LOWERED).run(None, {"x": x})
        assert_same([np.load(self.folder / "output_0.npy")], expected, 1e-5, 1e-6)

    def test_the_report_keeps_its_fields(self):
        path = self.folder / "report.json"
        run("onnx-opt", LOWERED, "--passes=verify-plan", f"--report={path}")
        old, new = (json.loads(file.read_text()) for file in (FIXTURES / "report.json", path))
        self.assertLessEqual(set(old), set(new))
        for table in ("nodes", "copies", "buffers"):
            for before, after in zip(old[table], new[table], strict=True):
                self.assertLessEqual(before.items(), after.items())


if __name__ == "__main__":
    unittest.main()

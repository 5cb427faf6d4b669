"""Each format's lowered model still runs, and its report still has every field that it had."""

import json
import tempfile
import unittest
from pathlib import Path

import numpy as np
import onnx
from models import assert_same, open_session
from support import ROOT, run

FIXTURES = ROOT / "tests" / "fixtures"
RANDOM = np.random.default_rng(0)


class Format1Test(unittest.TestCase):
    fixtures = FIXTURES / "format1"
    shapes = (("x", (4, 2)),)
    tables = ("nodes", "copies", "buffers")

    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.lowered = self.fixtures / "lowered.onnx"

    def test_the_plan_runs_as_it_stands(self):
        feed = {
            name: RANDOM.uniform(-1, 1, shape).astype(np.float32) for name, shape in self.shapes
        }
        np.savez(self.folder / "inputs.npz", **feed)
        flags = [f"--input={self.folder / 'inputs.npz'}", f"--output-dir={self.folder}"]
        run("onnx-run", self.lowered, "--device=sim", *flags)
        expected = open_session(self.lowered).run(None, feed)
        actual = [np.load(self.folder / f"output_{index}.npy") for index in range(len(expected))]
        assert_same(actual, expected, 1e-5, 1e-6)

    def test_the_report_keeps_its_fields(self):
        path = self.folder / "report.json"
        run("onnx-opt", self.lowered, "--passes=verify-plan", f"--report={path}")
        old, new = (json.loads(file.read_text()) for file in (self.fixtures / "report.json", path))
        self.assertLessEqual(set(old), set(new))
        for table in self.tables:
            for before, after in zip(old[table], new[table], strict=True):
                self.assertLessEqual(before.items(), after.items())


class OwnKeysTest(unittest.TestCase):
    def test_the_keys_of_format_2_are_the_users_own_in_format_1(self):
        path = Path(self.enterContext(tempfile.TemporaryDirectory())) / "model.onnx"
        model = onnx.load(Format1Test.fixtures / "lowered.onnx")
        own = {f"onnxopt.{key}": "mine" for key in ("gpu", "gpus", "read_gpus", "state", "limit.x")}
        for holder in (model, model.graph.node[0]):
            for key, value in own.items():
                holder.metadata_props.add(key=key, value=value)
        onnx.save(model, path)
        run("onnx-opt", path, "--passes=verify-plan", "-o", path)
        model = onnx.load(path)
        for holder in (model, model.graph.node[0]):
            self.assertLessEqual(own.items(), {(e.key, e.value) for e in holder.metadata_props})


class Format2Test(Format1Test):
    fixtures = FIXTURES / "format2"
    shapes = (("x", (1, 2, 3, 8)), ("past_keys", (1, 2, 5, 8)), ("past_total", (1,)))
    tables = (*Format1Test.tables, "limits", "state")


class StreamingOnTwoGpusTest(Format1Test):
    fixtures = FIXTURES / "format2_memories"
    shapes = (("v0", (1, 8)),)
    tables = (*Format1Test.tables, "stages", "weights")


if __name__ == "__main__":
    unittest.main()

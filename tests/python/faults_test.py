"""The optional collection's hard cases, each by the check that its manifest names."""

import csv
import os
import subprocess
import tempfile
import unittest
from pathlib import Path

from gpu_support import require_gpu
from models import Sample, assert_gives_expected
from support import MODELS, PROGRAMS, run

MANIFEST = MODELS / "faults" / "MANIFEST.tsv" if MODELS else None


def faults(*checks: str):
    for row in csv.DictReader(MANIFEST.read_text().splitlines(), delimiter="\t"):
        if row["check"] in checks:
            (path,) = (MANIFEST.parent / row["name"]).glob("model.onnx*")
            flags = row["flags"].split()
            yield Sample(row["name"], path, flags, float(row["rtol"]), float(row["atol"]))


@unittest.skipUnless(MANIFEST and MANIFEST.exists(), "ONNXOPT_MODELS has no faults")
class RunsFaults(unittest.TestCase):
    def check_runs(self, check: str, *flags):
        for sample in faults(check):
            tolerances = [f"--rtol={sample.rtol}", f"--atol={sample.atol}"]
            for data in sample.data_sets():
                with self.subTest(sample.name, flags=flags):
                    run("onnx-run", sample.path, f"--data={data}", "--check", *tolerances, *flags)


class FaultsTest(RunsFaults):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def test_written_models_give_the_outputs_in_onnx_runtime(self):
        written = self.folder / "model.onnx"
        for sample in faults("file", "run"):
            with self.subTest(sample.name):
                try:
                    run("onnx-opt", sample.path, "-o", written, *sample.flags)
                except AssertionError as refusal:
                    self.assertRegex(str(refusal), r"gave 1:\n.*cannot move from opset.* node")
                    continue
                assert_gives_expected(written, sample)

    def test_the_cpu_gives_the_outputs(self):
        self.check_runs("run", "--device=cpu")

    def test_the_simulated_gpu_gives_the_outputs(self):
        self.check_runs("run", "--device=sim", "--placement=gpu-first")

    def test_the_gpu_gives_the_outputs(self):
        require_gpu()
        self.check_runs("gpu", "--device=gpu", "--placement=gpu-first")

    def test_lowering_stays_small(self):
        for sample in faults("cheap"):
            with self.subTest(sample.name):
                written = self.folder / sample.name / "model.onnx"
                written.parent.mkdir()
                command = [PROGRAMS / "onnx-opt", sample.path, "-q", "-o", written, *sample.flags]
                with subprocess.Popen(command) as process:
                    _, status, usage = os.wait4(process.pid, 0)
                self.assertEqual(status, 0)
                self.assertLess(usage.ru_maxrss * 1024, 500e6)
                self.assertLess(sum(path.stat().st_size for path in written.parent.iterdir()), 40e6)


if __name__ == "__main__":
    unittest.main()

"""onnx-run --self-test on the emulated GPUs, and the AMD plug-in's search for ROCm."""

import os
import re
import tempfile
import unittest
from pathlib import Path
from unittest import mock

from gpu_support import EMULATED, SHARED_CACHE, probe_gpu, why_no_gpu
from support import PROGRAMS, ROOT, run

DEMO = ROOT / "examples" / "demo.onnxtxt"
PRODUCTS = {
    "emu:gfx90a": "float16 by Mfma, float by Mfma",
    "emu:gfx942": "float16 by Mfma, float by Mfma",
    "emu:gfx1100": "float16 by Wmma11, float by multiply-adds",
    "emu:gfx1201": "float16 by Wmma12, float by multiply-adds",
    "emu:gfx1030": "float16 by multiply-adds, float by multiply-adds",  # The table lacks it.
}


class SelfTest(unittest.TestCase):
    def test_every_sample_agrees_with_the_cpu_on_each_card(self):
        for seed, device in enumerate([*EMULATED, "emu:gfx1030"]):
            with self.subTest(device):
                flags = [f"--device={device}", f"--seed={seed}", SHARED_CACHE]
                report = run("onnx-run", "--self-test", *flags).stdout
                self.assertRegex(report, rf"(?m)^device +{device}$")
                self.assertRegex(report, rf"(?m)^products +{PRODUCTS[device]}$")
                self.assertNotRegex(report, "(?m)^compiling|FAILED")
                self.assertGreaterEqual(int(re.search(r"(\d+) of \1 samples", report)[1]), 160)

    def test_it_takes_no_model_and_no_cpu(self):
        self.assertIn("samples of its own", run("onnx-run", "--self-test", DEMO, status=2).stderr)
        self.assertIn(
            "with the CPU", run("onnx-run", "--self-test", "--device=cpu", status=1).stderr
        )

    def test_without_a_gpu_the_report_says_why(self):
        if not why_no_gpu(probe_gpu()):
            self.skipTest("there is a GPU")
        report = run("onnx-run", "--self-test", status=1).stdout
        self.assertRegex(report, r"device +no GPU can be used.*\n.*NVIDIA: .+\n.*AMD: .+")

    def test_an_unknown_card_is_refused_with_the_known_ones(self):
        error = run("onnx-run", DEMO, "--device=emu:gfx9", status=1).stderr
        self.assertIn("no 'gfx9' is emulated; there are gfx90a, gfx942, gfx1100, gfx1201", error)


class RocmTest(unittest.TestCase):
    """The emulator has HIP's interface, so under ROCm's names it serves the real plug-in."""

    def setUp(self):
        if not why_no_gpu(probe_gpu()):
            self.skipTest("there is a GPU, which would be taken first")
        rocm = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.enterContext(mock.patch.dict(os.environ, ROCM_PATH=str(rocm)))
        self.lib = rocm / "lib"
        self.lib.mkdir()

    def install(self, *names):
        for name in names:
            (self.lib / name).symlink_to(PROGRAMS.parent / "lib" / "libonnxopt_emu.so")

    def check_runs(self):
        model = self.lib / "model.onnxtxt"
        model.write_text(
            '<ir_version: 10, opset_import: ["" : 18]> g (float[3,9] x) => (y) { y = Softmax(x) }'
        )
        result = run("onnx-run", model, "--placement=gpu-first", "--compare=cpu", SHARED_CACHE)
        self.assertIn("running on the GPU, emu:gfx90a", result.stderr)

    def test_release_6(self):
        self.install("libamdhip64.so.6", "libhiprtc.so.6")
        self.check_runs()

    def test_release_7_comes_first(self):
        self.install("libamdhip64.so.7", "libhiprtc.so.7")
        (self.lib / "libamdhip64.so.6").write_text("not a library")
        self.check_runs()

    def test_a_broken_install_is_named_and_auto_takes_the_cpu(self):
        self.install("libamdhip64.so.7")
        self.assertIn("ROCm 7 lacks hipRTC", run("onnx-run", DEMO, "--device=gpu", status=1).stderr)
        self.assertIn("running on the CPU", run("onnx-run", DEMO).stderr)
        (self.lib / "libamdhip64.so.7").unlink()
        (self.lib / "libamdhip64.so.7").write_text("not a library")
        self.assertIn("ROCm does not load", run("onnx-run", DEMO, "--device=gpu", status=1).stderr)

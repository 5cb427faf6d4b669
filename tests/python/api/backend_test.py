"""ONNX's backend test suite, through onnxopt.backend, beside onnx-run on the same cases."""

import os
import subprocess
import unittest
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx.backend.test
from support import PROGRAMS

import onnxopt
from onnxopt import backend

DATA = Path(onnx.backend.test.__file__).parent / "data"
# The suite's "real" models are left out, since it would download them.
KINDS = {
    "node": "Node",
    "simple": "Simple",
    "pytorch-converted": "PyTorchConverted",
    "pytorch-operator": "PyTorchOperator",
}


def passes_with_the_command(case):
    command = [PROGRAMS / "onnx-run", case / "model.onnx", "--device=cpu", "--threads=1", "--check"]
    command += [f"--data={case / 'test_data_set_0'}", "--rtol=1e-3", "--atol=1e-7"]
    return subprocess.run(command, capture_output=True, check=False).returncode == 0


class Suite(onnx.backend.test.BackendTest):
    @classmethod
    def assert_similar_outputs(cls, ref_outputs, outputs, *tolerances, **keywords):
        # The suite takes each tensor of a sequence for a list, and fails if one is a scalar.
        if isinstance(outputs, np.ndarray):
            ref_outputs, outputs = [ref_outputs], [outputs]
        super().assert_similar_outputs(ref_outputs, outputs, *tolerances, **keywords)


class BackendTest(unittest.TestCase):
    def test_it_passes_each_case_that_the_command_does(self):
        with warnings.catch_warnings(action="ignore"):
            classes = Suite(backend, __name__).test_cases
        passed, failed = 0, {}
        for kind, title in KINDS.items():
            for case in sorted((DATA / kind).glob("test_*")):
                outcome = unittest.TestResult()
                classes[f"OnnxBackend{title}ModelTest"](f"{case.name}_cpu").run(outcome)
                if outcome.wasSuccessful() and not outcome.skipped:
                    passed += 1
                else:
                    failed[case] = outcome.errors + outcome.failures + outcome.skipped
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            verdicts = dict(zip(failed, pool.map(passes_with_the_command, failed), strict=True))
        print(f"{passed} passed; {len(failed)} fail, {sum(verdicts.values())} of them only here")
        self.assertEqual({case.name: failed[case][0][1] for case in failed if verdicts[case]}, {})
        self.assertGreater(passed, 1800)

    def test_one_node_and_the_devices(self):
        x = np.array([-1, 2], np.float32)
        node = onnx.helper.make_node("Add", ["x", "x"], ["y"])
        self.assertEqual(backend.run_node(node, [x, x])["y"].tolist(), [-2, 4])
        self.assertEqual(
            [backend.supports_device(d) for d in ("CPU", "SIM", "CUDA:99")], [True, True, False]
        )
        self.assertRaises(onnxopt.InvalidError, backend.run_node, node, [x, x], "TPU")

"""ONNX Runtime's own operators and quantised products, against that runtime, on every device."""

import unittest

import numpy as np
import onnx
import onnxopt
from contrib import CASES, Runs
from contrib.case import Case, open_reference, real
from gpu_support import require_gpu


class DevicesTest(Runs):
    def test_cpu(self):
        self.check_cases(device="cpu")

    def test_cpu_without_rewrites(self):
        self.check_cases(device="cpu", optimize=False)

    def test_sim(self):
        self.check_cases(device="sim", placement="gpu-first")


class GpuTest(Runs):
    def test_gpu(self):
        require_gpu()
        self.check_cases(device="gpu", placement="gpu-first")
        self.check_cases(device="gpu", placement="gpu-first", portable_kernels=True)


class WritingTest(unittest.TestCase):
    def check_written(self, write):
        for case in CASES:
            with self.subTest(str(case)):
                model = write(case.model())
                onnx.checker.check_model(model)
                reference = open_reference(model.SerializeToString())
                if case.portable:
                    case.check(reference.run(None, case.feeds()))

    def test_nothing_falls_back_and_onnx_runtime_runs_the_plan(self):
        self.check_written(
            lambda model: onnxopt.lower(model, placement="gpu-first", cpu_fallback=False).to_proto()
        )

    def test_standard_operators(self):
        def write(model):
            standard = onnxopt.simplify(model, standard_operators=True).to_proto()
            self.assertEqual([entry.domain for entry in standard.opset_import], [""])
            return standard

        self.check_written(write)

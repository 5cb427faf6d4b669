"""One-node models of ONNX Runtime's own operators, and of quantised products, with seeded data."""

import unittest

import onnxopt

from . import attention, layers, quantized

CASES = [*attention.cases(), *layers.cases(), *quantized.cases()]


class Runs(unittest.TestCase):
    def check_cases(self, cases=CASES, **options):
        for case in cases:
            with self.subTest(str(case), **options):
                case.check(onnxopt.Session(case.model(), **options).run(None, case.feeds()))

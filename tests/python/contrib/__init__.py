"""One-node models of ONNX Runtime's own operators, and of quantised products, with seeded data."""

import tempfile
import unittest
from pathlib import Path

import onnx
from support import stream_every_weight

import onnxopt

from . import attention, layers, quantized

CASES = [*attention.cases(), *layers.cases(), *quantized.cases()]


class Runs(unittest.TestCase):
    def check_cases(self, cases=CASES, **options):
        for case in cases:
            with self.subTest(str(case), **options):
                case.check(onnxopt.Session(case.model(), **options).run(None, case.feeds()))

    def check_streamed(self, device, **options):
        path = Path(self.enterContext(tempfile.TemporaryDirectory())) / "model.onnx"
        streaming = 0
        for case in quantized.cases():
            with self.subTest(str(case)):
                model = case.model()
                for each in model.graph.input:
                    sizes = case.feeds()[each.name].shape
                    for axis, size in zip(each.type.tensor_type.shape.dim, sizes, strict=True):
                        axis.dim_value = size
                onnx.save(model, path)
                stream_every_weight(path, device)
                session = onnxopt.Session(path, device=device, **options)
                case.check(session.run(None, case.feeds()))
                streaming += session.stats()["streamed_weight_bytes"] > 0
        self.assertGreater(streaming, 50)

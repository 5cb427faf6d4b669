"""What a model in 4 bits holds on a GPU."""

import re
import tempfile
import unittest
from pathlib import Path

import onnx
from contrib.case import Case, real, weights
from contrib.quantized import int4, n_bits, nibbles
from gpu_support import SHARED_CACHE
from support import run


class PackedWeightsTest(unittest.TestCase):
    def test_the_weights_stay_packed(self):
        path = Path(self.enterContext(tempfile.TemporaryDirectory())) / "model.onnx"
        tables = weights(nibbles(1024, 512, dtype=int4), real(32, 512))
        blocks = {"axis": 0, "block_size": 32}
        product = {"opset": 21, "then": "r = MatMul(i2, y)", "results": "r", "arity": 2}
        rows = [
            *weights(nibbles(512, 1024, dtype=int4)),
            real(2).astype(int) % 2,
            *weights(real(512, 32)),
        ]
        for case in [
            n_bits(1024, 512, 32, zeros="packed", rows=(1,)),
            Case(":DequantizeLinear", [*tables, real(1, 1024)], blocks, **product),
            Case("GatherBlockQuantized", rows, {"block_size": 32}),
        ]:
            with self.subTest(str(case)):
                onnx.save(case.model(), path)
                flags = ["--device=emu:gfx942", "--placement=gpu-first", SHARED_CACHE, "--stats"]
                stats = run("onnx-run", path, *flags, "--compare=cpu").stdout
                held = re.search(r"gpu weights (\d+) B, gpu arena (\d+) B", stats)
                self.assertGreater(int(held[1]), 1024 * 512 / 2)
                self.assertLess(int(held[1]) + int(held[2]), 1.15 * path.stat().st_size)

"""The collection's models, after ONNX Runtime's optimisers and quantisers."""

import contextlib
import io
import tempfile
import unittest
from pathlib import Path

import numpy as np
import onnx
import variants
from gpu_support import probe_gpu, why_no_gpu
from models import assert_same, collection, open_session, read_tensors
from support import MODELS

import onnxopt

# A step of rounding may change which boxes or tokens these choose, and so all that they return.
CHOOSING = {"models/ssdlite", "models/greedy_loop"}


def plan_of(path, sample):
    """The lowered model, why nodes fall back, and the buffers that have no size."""
    dims = {name: int(size) for name, size in (flag[6:].split("=") for flag in sample.flags)}
    lowered = onnxopt.lower(path, placement="gpu-first", dims=dims, quiet=True)
    report = lowered.report()
    causes = [each for each in report["causes"] if each["cause"] != "shape arithmetic"]
    unsized = [each["value"] for each in report["buffers"] if each["bytes"] is None]
    return lowered, {each["cause"] for each in causes if each["nodes"]}, unsized


def distance(a, b):
    return float(np.linalg.norm(a.astype(np.float64) - b))


@unittest.skipUnless(MODELS, "ONNXOPT_MODELS names no collection")
class VariantsTest(unittest.TestCase):
    def check(self, sample, usual, path, feeds, expected, rounds):
        floats = read_tensors(sample.data_sets()[0], "output")
        lowered, fallbacks, unsized = plan_of(path, sample)
        usual_fallbacks, usually_unsized = usual
        self.assertLessEqual(fallbacks, usual_fallbacks)
        if not usually_unsized:
            self.assertEqual(unsized, [])
        lowered.save(path.with_suffix(".lowered.onnx"))
        devices = ["cpu", "sim"] + ([] if why_no_gpu(probe_gpu()) else ["gpu"])
        sessions = [onnxopt.Session(path, device=each, placement="gpu-first") for each in devices]
        for session in [*sessions, open_session(path.with_suffix(".lowered.onnx"), False)]:
            actual = session.run(None, feeds)
            if not rounds:
                assert_same(actual, expected, sample.rtol, sample.atol)
            elif sample.name not in CHOOSING:
                for got, wanted, exact in zip(actual, expected, floats, strict=True):
                    self.assertEqual((got.dtype, got.shape), (wanted.dtype, wanted.shape))
                    if got.dtype.kind == "f":
                        # At worst the two round independently, and are then sqrt(2) times as far
                        # from each other as either is from the float model.
                        noise = max(distance(wanted, exact), 1e-3 * distance(wanted, 0))
                        self.assertLessEqual(distance(got, wanted), 2 * noise)

    def test_each_variant(self):
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.enterContext(contextlib.redirect_stdout(io.StringIO()))
        made = dict.fromkeys(variants.EXACT | variants.ROUNDING, 0)
        for sample in collection("models"):
            if "int8" in sample.name:
                continue
            names = [value.name for value in open_session(sample.path).get_inputs()]
            feeds = dict(zip(names, read_tensors(sample.data_sets()[0], "input"), strict=True))
            source = onnx.load(sample.path)
            # The quantiser trips over some exporters' shapes.
            source.graph.ClearField("value_info")
            onnx.save(source, folder / "source.onnx")
            usual = plan_of(sample.path, sample)[1:]
            for name, tool in (variants.EXACT | variants.ROUNDING).items():
                path = folder / f"{sample.path.parent.name}-{name}.onnx"
                try:
                    tool(folder / "source.onnx", path, [feeds])
                    expected = open_session(path, False).run(None, feeds)
                except Exception:  # Not every tool takes every model.
                    continue
                made[name] += 1
                with self.subTest(path.stem):
                    self.check(sample, usual, path, feeds, expected, name in variants.ROUNDING)
        self.assertGreaterEqual(min(made.values()), 5, made)

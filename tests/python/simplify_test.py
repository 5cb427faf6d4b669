"""The golden models of the rewrites give the same results after simplify, at sizes 0 and 1 too."""

import itertools
import re
import tempfile
import unittest
from pathlib import Path

import numpy as np
import onnx
from models import assert_same, open_session
from onnx import helper, parser
from onnxruntime.capi import onnxruntime_pybind11_state as errors
from support import ROOT, run

FILE = re.compile(r"^-- (\S+)\.onnxtxt --\n(.*?)^(?=-- |\$ |# )", re.MULTILINE | re.DOTALL)
RUN_ERRORS = (errors.Fail, errors.InvalidArgument, errors.RuntimeException)


def feeds(model: onnx.ModelProto):
    """Inputs for every choice of 0, 1 and 3 for the named axes, twice over."""
    generator = np.random.default_rng(1)
    types = {value.name: value.type.tensor_type for value in model.graph.input}
    names = sorted({dim.dim_param for t in types.values() for dim in t.shape.dim} - {""})
    for flag, *choice in itertools.product((False, True), *[(0, 1, 3)] * len(names)):
        sizes = dict(zip(names, choice, strict=True))
        feed = {}
        for name, tensor in types.items():
            shape = [sizes.get(dim.dim_param, dim.dim_value) for dim in tensor.shape.dim]
            dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            values = generator.uniform(-2, 4, shape) if dtype != np.bool_ else np.full(shape, flag)
            feed[name] = np.asarray(values).astype(dtype)
        yield feed


class SimplifyTest(unittest.TestCase):
    def test_results_are_unchanged(self):
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        before, after = folder / "before.onnx", folder / "after.onnx"
        for golden in sorted((ROOT / "tests/golden/simplify").glob("*.test")):
            for name, text in FILE.findall(golden.read_text()):
                if name.startswith("unrunnable"):
                    continue
                with self.subTest(f"{golden.stem}/{name}"):
                    model = parser.parse_model(text)
                    onnx.save(model, before)
                    run("onnx-opt", before, "--passes=simplify", "-o", after)
                    onnx.checker.check_model(after)
                    original, simplified = open_session(before), open_session(after)
                    compared = 0
                    for feed in feeds(model):
                        try:
                            expected = original.run(None, feed)
                        except RUN_ERRORS:
                            continue  # The original has no result at these sizes.
                        assert_same(simplified.run(None, feed), expected, 1e-5, 1e-5)
                        compared += 1
                    self.assertGreater(compared, 0)


if __name__ == "__main__":
    unittest.main()

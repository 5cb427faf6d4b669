"""Small models in ONNX's text syntax, and what the package's tests share."""

import subprocess
import sys
import tempfile
import textwrap
import unittest
from pathlib import Path

import numpy as np

import onnxopt


def text(graph, opset=18, domains=""):
    return f'<ir_version: 10, opset_import: ["" : {opset}{domains}]>\n{graph}'.encode()


def custom(graph):
    return text(graph, domains=', "my" : 1')


CHAIN = text("""chain (float[n,4] x) => (float[n,4] y) <float[4] w = {1, 2, 3, 4}> {
  [relu] a = Relu(x)
  [scale] b = Mul(a, w)
  [neg] y = Neg(b)
}""")
BRANCH = text("""branch (bool c, float[n,4] x) => (float[n,4] y) {
  [abs] a = Abs(x)
  [if] y = If(c) <
    then_branch = yes () => (float[n,4] t) { [inner] t = Neg(a) },
    else_branch = no () => (float[n,4] e) { [other] e = Sin(x) }>
}""")
ENDLESS = text("""endless (int64 trips, float[1] x) => (float[1] y) <bool go = {1}> {
  y = Loop(trips, go, x) <body = body (int64 i, bool c, float[1] v) => (bool d, float[1] w) {
    d = Identity(c)
    w = Sin(v)
  }>
}""")
X = np.linspace(-2, 2, 8, dtype=np.float32).reshape(2, 4)


def ops(model):
    return [node.op for node in model.nodes]


def result(model, device="cpu", **feed):
    return onnxopt.Session(model, device=device).run(None, feed or {"x": X})[0]


def python(script, *arguments, **keywords):
    """Runs a script in a process of its own, and returns what it printed."""
    command = [sys.executable, "-B", "-c", textwrap.dedent(script), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **keywords)
    if done.returncode != 0:
        raise AssertionError(f"exit status {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


class Case(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def file(self, name, contents):
        path = self.folder / name
        path.write_bytes(
            contents if isinstance(contents, bytes) else textwrap.dedent(contents).encode()
        )
        return path

    def assert_close(self, actual, expected):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)

"""neighbours.py MODEL: the installed package works beside onnx, onnxruntime and torch, whichever
is imported first, and even if they have put their symbols into the global scope."""

import importlib
import os
import subprocess
import sys

ORDERS = [
    "onnxopt onnx onnxruntime torch",
    "torch onnxruntime onnx onnxopt",
    "onnx onnxopt torch onnxruntime",
    "GLOBAL onnx torch onnxruntime onnxopt",
    "GLOBAL onnxopt onnx onnxruntime torch",
]


def check(path, order):
    for name in order:
        if name == "GLOBAL":
            sys.setdlopenflags(os.RTLD_NOW | os.RTLD_GLOBAL)
        else:
            importlib.import_module(name)
    import numpy as np
    import onnx
    import onnxruntime
    import torch

    import onnxopt

    lowered = onnxopt.lower(path, placement="gpu-first")
    onnx.checker.check_model(lowered.to_proto())
    theirs = onnxruntime.InferenceSession(onnxopt.load(path).to_bytes())
    feed = {
        port.name: torch.ones(
            [size if isinstance(size, int) else 4 for size in port.shape],
            dtype=torch.int64 if "int64" in port.type else torch.float32,
        )
        for port in theirs.get_inputs()
    }
    expected = theirs.run(None, {name: tensor.numpy() for name, tensor in feed.items()})
    for source, device in ((onnx.load(path), "cpu"), (lowered, "sim")):
        outputs = onnxopt.Session(source, device=device).run(None, feed)
        for actual, wanted in zip(outputs, expected, strict=True):
            np.testing.assert_allclose(actual, wanted, rtol=1e-3, atol=1e-4)
    # This goes through protobuf's and ONNX's parsers, and a C++ exception.
    try:
        onnxopt.load(b"<ir_version: 10> broken (")
    except onnxopt.InvalidError:
        assert (torch.ones(256, 256) @ torch.ones(256, 256)).max() == 256
    else:
        raise AssertionError("a broken model was loaded")


if __name__ == "__main__":
    if len(sys.argv) > 2:
        check(sys.argv[1], sys.argv[2:])
    else:
        for each in ORDERS:
            subprocess.run([sys.executable, *sys.argv, *each.split()], check=True)
        print(f"it lowers and runs {sys.argv[1]} after {len(ORDERS)} orders of imports")

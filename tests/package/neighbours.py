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
    import onnxopt.ep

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
    arrays = {name: tensor.numpy() for name, tensor in feed.items()}
    expected = theirs.run(None, arrays)
    onnxruntime.register_execution_provider_library("onnxopt", onnxopt.ep.get_library_path())
    providers = [(onnxopt.ep.get_ep_name(), {"device": "sim"})]
    hosted = onnxruntime.InferenceSession(onnxopt.load(path).to_bytes(), providers=providers)
    assert hosted.get_providers()[0] == onnxopt.ep.get_ep_name()
    for outputs in (
        onnxopt.Session(onnx.load(path), device="cpu").run(None, feed),
        onnxopt.Session(lowered, device="sim").run(None, feed),
        hosted.run(None, arrays),
    ):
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

"""Times the plug-in provider in ONNX Runtime, beside our own session and the CUDA provider.

Needs what gpu.py needs, and the package onnxopt. docs/performance.md gives the method.
"""

import argparse
import statistics
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import gpu_peers
import numpy as np
import onnxruntime as ort
import torch
from gpu import MOST_ERROR, Row, error_of
from gpu_models import MODELS

import onnxopt
import onnxopt.ep

# Each of the provider's ways, with the same way of our own session.
PAIRS = {
    "provider, NumPy": "session, NumPy",
    "provider, pinned": "session, pinned",
    "provider, on the GPU": "session, on the GPU",
}
PEER = "CUDA provider"


def ways(folder: Path, batch: int, device: str) -> dict[str, gpu_peers.Run]:
    """Each gives the first output, as an array or a tensor."""
    path = str(folder / "model.onnx")
    place, ours = ("cuda", "gpu") if device == "gpu" else ("cpu", "sim")
    arrays = dict(np.load(folder / f"inputs_{batch}.npz"))
    tensors = {name: torch.from_numpy(x) for name, x in arrays.items()}
    pinned = {name: gpu_peers.on_host(x, place).numpy() for name, x in tensors.items()}
    resident = {name: x.to(place) for name, x in tensors.items()}

    options = ort.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    provider = (onnxopt.ep.get_ep_name(), {"device": ours, "tf32": True})
    hosted = ort.InferenceSession(path, options, [provider], enable_fallback=False)
    own = onnxopt.Session(path, device=ours, tf32=True)

    results = [torch.from_numpy(y).to(place) for y in hosted.run(None, arrays)]
    binding = hosted.io_binding()
    outputs = zip(hosted.get_outputs(), results, strict=True)
    gpu_peers.bind(binding.bind_input, resident)
    gpu_peers.bind(binding.bind_output, {port.name: y for port, y in outputs})

    def bound() -> Any:
        hosted.run_with_iobinding(binding)
        return results[0]

    return {
        PEER: gpu_peers.run_onnx_runtime(folder, batch, place),
        "session, NumPy": lambda: own.run(None, arrays)[0],
        "provider, NumPy": lambda: hosted.run(None, arrays)[0],
        "session, pinned": lambda: own.run(None, pinned)[0],
        "provider, pinned": lambda: hosted.run(None, pinned)[0],
        "session, on the GPU": lambda: own.run(None, resident)[0],
        "provider, on the GPU": bound,
    }


def measure(row: Row, args: argparse.Namespace) -> bool:
    """Prints the row's figures, and returns whether its results are right."""
    runs = ways(args.work / row.model, row.batch, args.device)
    # They take turns, so that a change of the card's clock meets them all.
    rounds = [
        {name: gpu_peers.median_us(run, args.repeats) for name, run in runs.items()}
        for _ in range(args.rounds)
    ]
    us = {name: statistics.median(each[name] for each in rounds) for name in runs}
    errors = {
        name: error_of(torch.as_tensor(run()).cpu().numpy(), row, args.work)
        for name, run in runs.items()
    }
    for name, time in us.items():
        cells = [str(row), name, f"{time / 1000:.3f}", "", "", f"{errors[name]:.0e}"]
        if name in PAIRS:
            cells[3:5] = f"{time / us[PAIRS[name]]:.2f}", f"{us[PEER] / time:.2f}"
        print(f"| {' | '.join(cells)} |", flush=True)
    return max(errors.values()) <= MOST_ERROR


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["resnet50", "bert"], help="of gpu_models.py")
    parser.add_argument("--batches", type=int, nargs="*", help="by default, all of each model's")
    parser.add_argument("--repeats", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--work", type=Path, help="keep the models in this folder, and reuse them")
    parser.add_argument("--device", choices=["gpu", "sim"], default="gpu", help="sim: a dry run")
    args = parser.parse_args()
    if unknown := [name for name in args.models if name not in MODELS]:
        parser.error(f"{unknown[0]} is none of {', '.join(MODELS)}")
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    ort.register_execution_provider_library("onnxopt", onnxopt.ep.get_library_path())
    card = torch.cuda.get_device_name() if args.device == "gpu" else "no GPU"
    print(f"{card}, ONNX Runtime {ort.__version__}\n")
    print("| row | way | ms | over our session | speed-up on the CUDA provider | error |")
    print("|---|---|---|---|---|---|")
    wrong = []
    with tempfile.TemporaryDirectory() as temporary:
        args.work = args.work or Path(temporary)
        for name in args.models:
            folder = args.work / name
            if not (folder / "model.onnx").exists():
                folder.mkdir(parents=True, exist_ok=True)
                gpu_peers.export(MODELS[name], "cuda" if args.device == "gpu" else "cpu", folder)
            rows = [Row(name, batch) for batch in args.batches or MODELS[name].batches]
            wrong += [str(row) for row in rows if not measure(row, args)]
    print("\nwrong: " + ", ".join(wrong) if wrong else "\nall outputs agree with full precision")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())

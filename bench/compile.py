"""Times hipRTC against NVRTC on all the kernels that a full-size model needs. It needs no GPU.

The models are cases of gpu.py. The compilers take turns, each with an empty cache, and each one's
least time counts.
"""

import argparse
import os
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

CASES = [("bert", "float16"), ("bert", "float32"), ("resnet50", "float16")]
PEER = "sm_90"
ARCHITECTURES = [PEER, "gfx90a", "gfx942", "gfx1100", "gfx1201"]
NO_VENDOR_CACHES = {"CUDA_CACHE_DISABLE": "1", "AMD_COMGR_CACHE": "0"}


class Cost(NamedTuple):
    cpu_seconds: float
    batches: int


def export(name: str, dtype: str, folder: Path) -> None:
    import gpu_models
    import gpu_peers

    folder.mkdir(parents=True, exist_ok=True)
    spec = gpu_models.MODELS[name]._replace(precision=dtype, batches=())
    gpu_peers.export(spec, "cpu", folder)


def measure(program: Path, model: Path, architecture: str) -> Cost:
    with tempfile.TemporaryDirectory() as cache:
        seconds = subprocess.run(
            [str(program), str(model), architecture, cache],
            env=os.environ | NO_VENDOR_CACHES,
            stdout=subprocess.PIPE,
            text=True,
            check=True,
        ).stdout
        modules = sum(b"\x7fELF" in entry.read_bytes() for entry in Path(cache).iterdir())
    return Cost(float(seconds), modules)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, default=Path("build/bin/compile"))
    parser.add_argument("--models", type=Path, default=Path("build/bench"), help="keeps exports")
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()

    print("| case |", " | ".join(ARCHITECTURES), "| hipRTC's batches |")
    print("|---" * (len(ARCHITECTURES) + 2) + "|")
    for name, dtype in CASES:
        model = args.models / f"{name}-{dtype}" / "model.onnx"
        if not model.exists():
            export(name, dtype, model.parent)
        turns = [
            [measure(args.program, model, architecture) for architecture in ARCHITECTURES]
            for _ in range(args.turns)
        ]
        peer, *own = (min(costs) for costs in zip(*turns, strict=True))
        cells = [
            f"{cost.cpu_seconds:.1f} s ({cost.cpu_seconds / peer.cpu_seconds:.2f})" for cost in own
        ]
        batches = max(cost.batches for cost in own)
        print(f"| {name}, {dtype} | {peer.cpu_seconds:.1f} s | {' | '.join(cells)} | {batches} |")


if __name__ == "__main__":
    main()

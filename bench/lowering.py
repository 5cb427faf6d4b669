"""Measures lowering, file to file: beside onnxslim and ONNX Runtime, at 5 GB and at 100,000 nodes.

This process imports nothing large, since a child's peak memory starts from its parent's.
"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PEERS = [sys.executable, str(ROOT / "bench" / "lowering_peers.py")]
MIXED = ["--placement=gpu-first", "--pin=op:Softmax=cpu", "--streams=2"]
LIMITED = ["--placement=gpu-first", "--gpu-memory=HALF"]  # Room for half of the weights.
COUNTS = (10_000, 100_000)


@dataclass
class Result:
    seconds: float
    megabytes: float  # Peak resident memory.
    last_line: str


def measure(*command: object) -> Result:
    start = time.perf_counter()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout is not None
        lines = process.stdout.read().splitlines()
        _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        sys.exit(f"failed: {' '.join(map(str, command))}")
    return Result(time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6, "".join(lines[-1:]))


class Bench:
    def __init__(self, arguments: argparse.Namespace, scratch: Path) -> None:
        self.arguments = arguments
        self.scratch = scratch
        self.output = scratch / "out.onnx"

    def median(self, *command: object, self_timed: bool = False) -> Result:
        """A peer times itself, so that starting Python and importing it are left out."""
        results = []
        for _ in range(self.arguments.repeats):
            for stale in self.scratch.glob("out.onnx*"):
                stale.unlink()
            results.append(measure(*command))
        seconds = [float(r.last_line) if self_timed else r.seconds for r in results]
        return Result(statistics.median(seconds), max(r.megabytes for r in results), "")

    def lower(self, model: Path, *flags: str) -> Result:
        return self.median(self.arguments.program, model, "-o", self.output, *flags)

    def peers(self) -> None:
        print("| model | file, MB | onnx-opt | onnxslim | ONNX Runtime |\n|---|---|---|---|---|")
        self.arguments.cache.mkdir(parents=True, exist_ok=True)
        for name in ("BERT-base", "GPT-2"):
            model = self.arguments.cache / f"{name}.onnx"
            if not model.exists():
                measure(*PEERS, "export", name, model.with_suffix(".part"))
                model.with_suffix(".part").rename(model)
            ours = self.lower(model, "--dim=batch=1", "--dim=sequence=128")
            cells = [f"{ours.seconds:.2f} s, {ours.megabytes:.0f} MB"]
            for job in ("slim", "optimise"):
                peer = self.median(*PEERS, job, model, self.output, self_timed=True)
                ratio = peer.seconds / ours.seconds
                cells.append(f"{peer.seconds:.2f} s ({ratio:.1f}x), {peer.megabytes:.0f} MB")
            print(f"| {name} | {model.stat().st_size / 1e6:.0f} | {' | '.join(cells)} |")

    def heavy(self) -> None:
        model = self.scratch / "heavy.onnx"
        measure(*PEERS, "make_heavy", 5, model)
        result = measure(self.arguments.program, model, "-o", self.output, "--dim=batch=1")
        print(f"5 GB of external data: {result.seconds:.1f} s, {result.megabytes:.0f} MB")
        for data in self.scratch.glob("*.data"):
            data.unlink()

    def long(self) -> None:
        print("| flags | 10,000 nodes | 100,000 nodes | ratio |\n|---|---|---|---|")
        models = {}
        for count, weights in itertools.product(COUNTS, ("shared", "own")):
            models[count, weights] = self.scratch / f"{count}_{weights}.onnx"
            measure(*PEERS, "make_long", count, weights, models[count, weights])

        def lower(count: int, flags: list[str]) -> Result:
            weights = "own" if LIMITED[-1] in flags else "shared"
            # A block of ten nodes has 16 KiB of weights.
            limit = (5 << 20) + count * 819 // (4 if "--gpus=4" in flags else 1)
            given = (flag.replace("HALF", str(limit)) for flag in flags)
            return self.lower(models[count, weights], "--dim=batch=4096", *given)

        for flags in ([], ["-O0"], MIXED, ["--gpus=4"], LIMITED, ["--gpus=4", *LIMITED]):
            short, long = (lower(count, flags) for count in COUNTS)
            label = f"`{' '.join(flags)}`" if flags else "none"
            cost = f"{long.seconds:.2f} s, {long.megabytes:.0f} MB"
            ratio = long.seconds / short.seconds
            print(f"| {label} | {short.seconds:.2f} s | {cost} | {ratio:.1f} |")

    def nodes(self) -> None:
        if not self.arguments.models:
            print("Node counts need --models or ONNXOPT_MODELS.")
            return
        print("| model | nodes | `simplify` | onnxslim |\n|---|---|---|---|")
        totals = [0, 0, 0]
        slimmed = self.scratch / "slim.onnx"
        for model in sorted(Path(self.arguments.models).glob("models/*/model.onnx")):
            measure(self.arguments.program, model, "--passes=simplify", "-o", self.output)
            measure(*PEERS, "slim", model, slimmed)
            files = (model, self.output, slimmed)
            counts = [int(measure(*PEERS, "count_nodes", file).last_line) for file in files]
            totals = [total + count for total, count in zip(totals, counts, strict=True)]
            print(f"| {model.parent.name} | {' | '.join(map(str, counts))} |")
        print(f"| all | {' | '.join(map(str, totals))} |")


def main() -> None:
    parts = ["peers", "heavy", "long", "nodes"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, action="append", help="heavy needs 10 GB of disk")
    parser.add_argument("--program", default=ROOT / "build" / "bin" / "onnx-opt")
    parser.add_argument("--cache", type=Path, default=ROOT / "build" / "bench-models")
    parser.add_argument("--models", default=os.environ.get("ONNXOPT_MODELS"))
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for part in arguments.only or parts:
            getattr(Bench(arguments, Path(scratch)), part)()
            print(flush=True)


if __name__ == "__main__":
    main()

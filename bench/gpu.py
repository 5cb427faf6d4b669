"""Exports eight models, checks onnx-run against PyTorch, and times both on one GPU.

Needs torch, torchvision, transformers, onnx and nvidia-ml-py. PyTorch's processes prepare in
parallel; every timing then has the card to itself. docs/performance.md gives the method.
"""

import argparse
import contextlib
import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import gpu_floor
import numpy as np

HERE = Path(__file__).resolve().parent
MOST_ERROR = 1e-2  # ||output - expected|| / ||expected||, where expected is in full float.
Result = dict[str, Any]
FAILED = {"failed": True, "us": np.nan, "mib": np.nan, "error": np.nan}


class Row(NamedTuple):
    model: str
    dtype: str
    batch: int

    def __str__(self) -> str:
        return f"{self.model}-{self.dtype}-{self.batch}"


ROWS = [
    Row("resnet50", "float32", 1),
    Row("resnet50", "float16", 1),
    Row("mobilenet_v2", "float32", 1),
    Row("bert", "float32", 1),
    Row("bert", "float16", 1),
    Row("vit", "float16", 1),
    Row("resnet50", "float16", 32),
    Row("bert", "float16", 32),
]


class Card:
    """The first GPU as its driver sees it, so memory includes contexts and libraries."""

    def __init__(self, device: str) -> None:
        self.name = "no GPU"
        self.handle = None
        if device == "gpu":
            import pynvml

            pynvml.nvmlInit()
            self.nvml = pynvml
            self.handle = pynvml.nvmlDeviceGetHandleByIndex(0)
            self.name = pynvml.nvmlDeviceGetName(self.handle)

    def used_mib(self) -> int:
        return self.nvml.nvmlDeviceGetMemoryInfo(self.handle).used >> 20 if self.handle else 0


class Torch:
    """A process of gpu_torch.py."""

    def __init__(self, role: str, row: Row, folder: Path, device: str) -> None:
        self.log = folder / f"{role}.log"
        command = [sys.executable, HERE / "gpu_torch.py", role, *row, folder]
        command.append("cuda" if device == "gpu" else "cpu")
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )

    def ask(self, line: str = "") -> Result:
        assert self.process.stdin and self.process.stdout
        if line:
            print(line, file=self.process.stdin, flush=True)
        for answer in self.process.stdout:
            if answer.startswith("reply "):
                return json.loads(answer.removeprefix("reply "))
        print(f"PyTorch failed; {self.log} ends:\n{self.log.read_text()[-1500:]}", file=sys.stderr)
        return dict(FAILED)

    def finish(self) -> None:
        self.process.communicate()


def error_of(folder: Path, prefix: str) -> float:
    errors = []
    for path in sorted(folder.glob("expected_*.npy")):
        expected = np.load(path).astype(np.float64)
        actual = np.load(folder / path.name.replace("expected", prefix))
        errors.append(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
    return float(np.max(errors))


def onnx_run(args: argparse.Namespace, card: Card, folder: Path, *flags: str) -> Result:
    """Runs the program once. Returns its seconds to the written result, and what it measured."""
    command = [str(args.program), str(folder / "model.onnx"), f"--device={args.device}", "--tf32"]
    for path in sorted(folder.glob("input_*.npy")):
        command += ["--input", f"{path.stem}={path}"]
    command += [f"--output-dir={folder}", f"--cache-dir={folder / 'cache'}", *flags]
    peak = before = card.used_mib()
    start = time.time()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log)
        while process.poll() is None:
            # Asking the driver could disturb a timing.
            peak = peak if "--benchmark" in flags else max(peak, card.used_mib())
            time.sleep(0.02)
        log.seek(0)
        printed = log.read()
    if process.returncode != 0:
        raise RuntimeError(f"{' '.join(command)} failed:\n{printed}")
    median = re.search(r"median ([\d.]+) us", printed)
    return {
        "seconds": (folder / "output_0.npy").stat().st_mtime - start,
        "mib": peak - before,
        "error": error_of(folder, "output"),
        "us": float(median[1]) if median else None,
        "replayed": "by graph replay" in printed,
    }


def measure_ours(args: argparse.Namespace, card: Card, folder: Path) -> Result:
    shutil.rmtree(folder / "cache", ignore_errors=True)
    timing = ["--benchmark", f"--repeat={args.repeats}"]
    return {
        "cold": onnx_run(args, card, folder),
        "warm": onnx_run(args, card, folder),
        "ours": onnx_run(args, card, folder, *timing, f"--trace={folder / 'trace.json'}"),
        "profile": gpu_floor.profile(folder),
        "own kernels": onnx_run(args, card, folder, *timing, "--no-vendor-libs"),
        "portable": onnx_run(args, card, folder, *timing, "--portable-kernels"),
    }


def measure_torch(worker: Torch, card: Card, repeats: int) -> Result:
    result = worker.ask(str(repeats))
    before = card.used_mib()
    worker.finish()
    return result | {"mib": before - card.used_mib()}


def measure(args: argparse.Namespace, card: Card, work: Path) -> dict[Row, Result]:
    results: dict[Row, Result] = {row: {} for row in ROWS if re.search(args.rows, str(row))}
    with contextlib.ExitStack() as cleanup:
        workers = {}
        for row in results:
            (work / str(row)).mkdir(parents=True, exist_ok=True)
            for role in ["export", *args.peers]:
                workers[row, role] = Torch(role, row, work / str(row), args.device)
                cleanup.callback(workers[row, role].process.kill)
        for (row, role), worker in workers.items():
            results[row][role] = worker.ask()
        for row, result in results.items():
            if "failed" in result["export"]:
                raise RuntimeError(f"{row} could not be exported")
            workers.pop((row, "export")).finish()
        for (row, role), worker in workers.items():
            if "failed" in results[row][role]:
                continue
            results[row][role] = measure_torch(worker, card, args.repeats)
            results[row][role]["error"] = error_of(work / str(row), role)
            print(row, role, results[row][role], file=sys.stderr, flush=True)
    for row, result in results.items():
        result |= measure_ours(args, card, work / str(row))
        print(row, result["ours"], file=sys.stderr, flush=True)
    return results


def print_table(header: list[str], lines: list[list[Any]]) -> None:
    for cells in [header, ["---"] * len(header), *lines]:
        print("|", " | ".join(map(str, cells)), "|")
    print()


def report(results: dict[Row, Result], peers: list[str]) -> None:
    def speedup(result: Result) -> float:
        return np.min([result[peer]["us"] for peer in peers] or np.nan) / result["ours"]["us"]

    sides = [*peers, "ours", "own kernels", "portable"]
    print_table(
        ["row", *(f"{side}, ms" for side in sides), "speed-up", "GFLOP", "weights, MB"],
        [
            [row, *(f"{result[side]['us'] / 1000:.3f}" for side in sides), f"{speedup(result):.2f}"]
            + [f"{result['export']['operations'] / 1e9:.1f}"]
            + [f"{result['export']['weight_bytes'] / 1e6:.0f}"]
            for row, result in results.items()
        ],
    )
    print_table(
        ["row", "cold, s", "warm, s", "ours, MiB", *(f"{peer}, MiB" for peer in peers)]
        + [f"error, {side}" for side in sides],
        [
            [row, *(f"{result[start]['seconds']:.2f}" for start in ("cold", "warm"))]
            + [max(result["cold"]["mib"], result["warm"]["mib"])]
            + [result[peer]["mib"] for peer in peers]
            + [f"{result[side]['error']:.1e}" for side in sides]
            for row, result in results.items()
        ],
    )
    print_table(
        ["row", *gpu_floor.HEADER],
        [[row, *gpu_floor.cells(row.dtype, result)] for row, result in results.items()],
    )
    for batch in sorted({row.batch for row in results}) if peers else []:
        ratios = [speedup(result) for row, result in results.items() if row.batch == batch]
        print(f"batch {batch}: geometric mean speed-up {np.exp(np.log(ratios).mean()):.2f}")
    ratios = [result["portable"]["us"] / result["ours"]["us"] for result in results.values()]
    print(f"portable: geometric mean {np.exp(np.log(ratios).mean()):.2f} of our time")
    if all(result["ours"]["replayed"] for result in results.values()):
        print("every row ran by graph replay")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, default=HERE.parent / "build/bin/onnx-run")
    parser.add_argument("--rows", default="", help="a regular expression, such as 'bert.*-1$'")
    parser.add_argument(
        "--peers", nargs="*", choices=["eager", "compiled"], default=["eager", "compiled"]
    )
    parser.add_argument("--repeats", type=int, default=100)
    parser.add_argument("--work", type=Path, help="keep the models in this folder")
    parser.add_argument("--json", type=Path, help="write every figure to this file")
    parser.add_argument("--device", choices=["gpu", "cpu"], default="gpu", help="cpu: a dry run")
    args = parser.parse_args()
    if not args.program.exists():
        parser.error(f"{args.program} does not exist; run ./dev build")
    if not any(re.search(args.rows, str(row)) for row in ROWS):
        parser.error(f"--rows matches none of {', '.join(map(str, ROWS))}")

    card = Card(args.device)
    with tempfile.TemporaryDirectory() as temporary:
        results = measure(args, card, args.work or Path(temporary))
    if args.json:
        args.json.write_text(json.dumps({str(row): result for row, result in results.items()}))
    print(f"{card.name}, PyTorch {next(iter(results.values()))['export']['torch']}\n")
    report(results, args.peers)
    wrong = [
        f"{row} ({run})"
        for row, result in results.items()
        for run in ("cold", "warm", "ours", "own kernels", "portable", *args.peers)
        if not result[run]["error"] <= MOST_ERROR
    ]
    print("wrong: " + ", ".join(wrong) if wrong else "all outputs agree with PyTorch")
    return 1 if wrong else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except RuntimeError as failure:
        sys.exit(f"gpu.py: {failure}")

"""Exports the models of gpu_models.py, checks onnx-run on them, and times it beside its peers.

Needs torch, torchvision, timm, transformers, diffusers, onnx, onnxscript and onnxruntime-gpu. The
peers prepare in parallel; every timing then has the card to itself. docs/performance.md gives the
method.
"""

import argparse
import json
import math
import multiprocessing
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple

import gpu_peers
import numpy as np
import torch
from gpu_models import HELD_OUT, MODELS

HERE = Path(__file__).resolve().parent
PEERS = ("compiled", "onnxruntime")
# Of ||output - expected|| / ||expected||, where expected is in full float. Quantising costs more
# than that, and there we may err by a quarter more than ONNX Runtime does on the same file.
MOST_ERROR = 1e-2
MOST_QUANTISED_EXCESS = 1.25


class Row(NamedTuple):
    model: str
    batch: int

    def __str__(self) -> str:
        return f"{self.model}-{self.batch}"


class Job(NamedTuple):
    peer: str  # The job for ONNX Runtime also exports the model.
    rows: list[Row]


Results = dict[Row, dict[str, Any]]


def error_of(output: Any, row: Row, work: Path) -> float:
    expected = np.load(work / row.model / f"expected_{row.batch}.npy").astype(np.float64)
    if output.shape != expected.shape:
        return np.inf
    return float(np.linalg.norm(output - expected) / np.linalg.norm(expected))


def serve(job: Job, args: argparse.Namespace, pipe: Connection) -> None:
    """Prepares a job, says so, and times it when asked."""
    name = job.rows[0].model
    folder = args.work / name
    with (folder / f"{job.peer}-{job.rows[0].batch}.log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    device = "cuda" if args.device == "gpu" else "cpu"
    if job.peer == "onnxruntime":
        gpu_peers.export(MODELS[name], device, folder)
    runs = {}
    for row in job.rows if job.peer in args.peers else []:
        if job.peer == "compiled":
            runs[row] = gpu_peers.run_compiled(MODELS[name], row.batch, device)
        else:
            runs[row] = gpu_peers.run_onnx_runtime(folder, row.batch, device)
        for _ in range(3):
            runs[row]()
    torch.cuda.empty_cache()
    pipe.send(None)
    pipe.recv()
    pipe.send(
        {
            row: {
                "us": gpu_peers.median_us(run, args.repeats),
                "error": error_of(run().numpy(), row, args.work),
            }
            for row, run in runs.items()
        }
    )
    pipe.recv()  # Its end would disturb the next timing.


def measure_peers(args: argparse.Namespace, results: Results) -> None:
    """A peer that fails on a row, or is not ready in time, has no figure there."""
    names = dict.fromkeys(row.model for row in results)
    jobs = [Job("onnxruntime", [row for row in results if row.model == name]) for name in names]
    jobs += [Job("compiled", [row]) for row in results if "compiled" in args.peers]
    context = multiprocessing.get_context("fork")
    workers: dict[Any, tuple[Job, Any]] = {}
    for job in jobs:
        own_end, other_end = context.Pipe()
        workers[own_end] = job, context.Process(target=serve, args=(job, args, other_end))
        workers[own_end][1].start()
        other_end.close()

    def receive(pipe: Any) -> Any:
        try:
            return pipe.recv()
        except EOFError:
            job = workers.pop(pipe)[0]
            log = args.work / job.rows[0].model / f"{job.peer}-{job.rows[0].batch}.log"
            print(f"{log} ends:\n{log.read_text()[-1000:]}", file=sys.stderr)
            return {}

    start = time.time()
    busy = set(workers)
    while busy and (ready := wait(busy, max(start + args.patience - time.time(), 0))):
        for pipe in ready:
            job = workers[pipe][0]
            print(f"{time.time() - start:.0f} s: {job.peer} {job.rows[0]}", file=sys.stderr)
            busy.remove(pipe)
            receive(pipe)
    for pipe in busy:
        job, process = workers.pop(pipe)
        print(f"{job.peer} {job.rows[0]} was not ready in time", file=sys.stderr)
        process.kill()
        process.join()
    for pipe, (job, _) in list(workers.items()):
        pipe.send(None)
        for row, result in receive(pipe).items():
            results[row][job.peer] = result
            print(row, job.peer, result, file=sys.stderr, flush=True)
    for _, process in workers.values():
        process.kill()
    for _, process in workers.values():
        process.join()


def onnx_run(args: argparse.Namespace, row: Row, *flags: str) -> dict[str, Any]:
    """Runs the program once. Returns its seconds to the written result, and what it measured."""
    folder = args.work / row.model
    command = [str(args.program), str(folder / "model.onnx"), f"--device={args.device}"]
    command += [] if MODELS[row.model].precision == "float32" else ["--tf32"]
    command += ["--input", str(folder / f"inputs_{row.batch}.npz"), f"--output-dir={folder}"]
    command += [f"--cache-dir={folder / 'cache'}", *flags]
    start = time.time()
    # NVIDIA's compiler has a cache of its own.
    environment = os.environ | {"CUDA_CACHE_DISABLE": "1"}
    done = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment
    )
    if done.returncode != 0:
        print(f"{' '.join(command)} failed:\n{done.stdout}", file=sys.stderr)
        return {"seconds": np.nan, "us": np.nan, "estimate": np.nan, "error": np.inf}

    def figure(word: str) -> float:
        found = re.search(rf"{word} ([\d.]+) us", done.stdout)
        return float(found[1]) if found else np.nan

    return {
        "seconds": (folder / "output_0.npy").stat().st_mtime - start,
        "error": error_of(np.load(folder / "output_0.npy"), row, args.work),
        "us": figure("median"),
        "estimate": figure("estimated"),
        "printed": done.stdout,
    }


def measure_ours(args: argparse.Namespace, row: Row) -> dict[str, Any]:
    shutil.rmtree(args.work / row.model / "cache", ignore_errors=True)
    timing = ["--benchmark", f"--repeat={args.repeats}"]
    result = {
        "cold": onnx_run(args, row),
        "ours": onnx_run(args, row, *timing, f"--profile={args.profile}"),
    }
    return result | {flag: onnx_run(args, row, *timing, flag) for flag in args.also}


def is_right(row: Row, result: dict[str, Any]) -> bool:
    most = MOST_ERROR
    if MODELS[row.model].precision == "int8" and "onnxruntime" in result:
        most = max(most, MOST_QUANTISED_EXCESS * result["onnxruntime"]["error"])
    return all(run["error"] <= most for name, run in result.items() if name not in PEERS)


def report(results: Results, also: list[str]) -> None:
    def us(result: dict[str, Any], side: str) -> float:
        return result.get(side, {}).get("us", np.nan)

    def speedup(result: dict[str, Any]) -> float:
        times = [us(result, peer) for peer in PEERS if peer in result]
        return min(times, default=np.nan) / us(result, "ours")

    sides = [*PEERS, "ours", *also]
    header = ["row", *(f"{side}, ms" for side in sides), "speed-up", "error", "cold, s", "estimate"]
    lines = [header, ["---"] * len(header)]
    for row, result in results.items():
        lines.append(
            [str(row), *(f"{us(result, side) / 1000:.3f}" for side in sides)]
            + [f"{speedup(result):.2f}", f"{result['ours']['error']:.0e}"]
            + [f"{result['cold']['seconds']:.1f}"]
            + [f"{result['ours']['estimate'] / us(result, 'ours'):.2f}"]
        )
    print("\n".join(f"| {' | '.join(cells)} |" for cells in lines), end="\n\n")
    for title, rows in {
        "batch 1": [row for row in results if row.batch == 1 and row.model not in HELD_OUT],
        "large batch": [row for row in results if row.batch > 1 and row.model not in HELD_OUT],
        "held out": [row for row in results if row.model in HELD_OUT],
        "all": list(results),
    }.items():
        if ratios := [speedup(results[row]) for row in rows]:
            mean = np.exp(np.log(ratios).mean())
            print(f"{title}: geometric mean speed-up {mean:.2f}, worst {np.min(ratios):.2f}")
    errors = [abs(each["ours"]["estimate"] / each["ours"]["us"] - 1) for each in results.values()]
    print(f"the estimate is off by {np.median(errors):.0%} at the median")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, default=HERE.parent / "build/bin/onnx-run")
    parser.add_argument("--rows", default="", help="a regular expression, such as 'bert.*-1$'")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--also", action="append", default=[], help="=FLAG: time that too")
    parser.add_argument("--repeats", type=int, default=100)
    parser.add_argument("--profile", type=int, default=8, help="nodes of each row, for --json")
    parser.add_argument(
        "--at-once", type=int, default=10, help="models; each takes up to 8 GB on the GPU"
    )
    parser.add_argument("--patience", type=float, default=3600, help="seconds for the peers")
    parser.add_argument("--work", type=Path, help="keep the models in this folder")
    parser.add_argument("--json", type=Path, help="write every figure and profile to this file")
    parser.add_argument("--device", choices=["gpu", "cpu"], default="gpu", help="cpu: a dry run")
    args = parser.parse_args()
    rows = [Row(name, batch) for name, spec in MODELS.items() for batch in spec.batches]
    results: Results = {row: {} for row in rows if re.search(args.rows, str(row))}
    if not args.program.exists():
        parser.error(f"{args.program} does not exist; run ./dev build")
    if not results:
        parser.error(f"--rows matches none of {', '.join(map(str, rows))}")

    with tempfile.TemporaryDirectory() as temporary:
        args.work = args.work or Path(temporary)
        for row in results:
            (args.work / row.model).mkdir(parents=True, exist_ok=True)
        gpu_peers.import_libraries({MODELS[row.model].library for row in results})
        names = list(dict.fromkeys(row.model for row in results))
        waves = math.ceil(len(names) / args.at_once)
        for wave in (names[first::waves] for first in range(waves)):
            part = {row: result for row, result in results.items() if row.model in wave}
            measure_peers(args, part)
            for row, result in part.items():
                result |= measure_ours(args, row)
                print(row, "ours", result["ours"]["us"], file=sys.stderr, flush=True)
                if args.json:
                    args.json.write_text(json.dumps({str(row): it for row, it in results.items()}))
    card = torch.cuda.get_device_name() if args.device == "gpu" else "no GPU"
    print(f"{card}, PyTorch {torch.__version__}\n")
    report(results, args.also)
    if missing := [
        f"{peer} on {row}" for row in results for peer in args.peers if peer not in results[row]
    ]:
        print("no figure from " + ", ".join(missing))
    wrong = [str(row) for row, result in results.items() if not is_right(row, result)]
    print("wrong: " + ", ".join(wrong) if wrong else "all outputs agree with full precision")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())

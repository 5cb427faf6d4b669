"""Prints each model's GPU arena on one stream, beside its lower bound and two simpler plans.

    bench/memory.py FOLDER [onnx-opt flags]

FOLDER holds NAME.onnx files and a MANIFEST.tsv whose columns `name` and `dims` give the sizes of
their dynamic axes. Weight files need not be there. Fails when an arena is over 1% above its bound.
"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

ALIGNMENT = 256
Report = dict[str, Any]


def plan(program: Path, model: Path, flags: list[str]) -> Report:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder) / "report.json"
        command = [str(program), str(model), "--quiet", "--streams=1", f"--report={report}", *flags]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode != 0:
            sys.exit(result.stderr)
        return json.loads(report.read_text())


def baselines(report: Report) -> tuple[int, int]:
    """The bytes with no reuse, and when only a dead buffer of the same type and shape is reused.

    Both keep the plan's order and its views. The second keeps its
    in-place operators too, which is at least as much as ONNX Runtime's static planner does.
    """
    buffers = {b["value"]: b for b in report["input_buffers"] + report["buffers"]}
    placed = [b for b in buffers.values() if b["space"] == "gpu" and b["offset"] is not None]
    writers = {value: node["op"] for node in report["nodes"] for value in node["outputs"]}
    views = {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"}
    ends: dict[str, int] = defaultdict(int)
    no_reuse = 0
    for buffer in placed:
        root = buffer
        while root["alias_of"] is not None:
            root = buffers[root["alias_of"]]
        ends[root["value"]] = max(ends[root["value"]], buffer["live"][1])
        if root is buffer or writers[buffer["value"]] not in views:
            no_reuse += aligned(buffer["bytes"])

    same_shape = 0
    busy_until: dict[str, list[int]] = defaultdict(list)
    for buffer in sorted((buffers[name] for name in ends), key=lambda b: b["live"][0]):
        slots = busy_until[buffer["type"]]
        if slots and min(slots) < buffer["live"][0]:
            slots.remove(min(slots))
        else:
            same_shape += aligned(buffer["bytes"])
        slots.append(ends[buffer["value"]])
    return no_reuse, same_shape


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    default_program = Path(__file__).resolve().parents[1] / "build" / "bin" / "onnx-opt"
    parser.add_argument("--program", type=Path, default=default_program)
    arguments, flags = parser.parse_known_args()

    print("| model | no reuse | same shape | arena | lower bound | gap | workspace |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    worst = 0.0
    with open(arguments.folder / "MANIFEST.tsv", newline="") as manifest:
        rows = list(csv.DictReader(manifest, delimiter="\t"))
    for row in rows:
        dims = [f"--dim={dim}" for dim in row["dims"].split(",") if "=" in dim]
        report = plan(arguments.program, arguments.folder / f"{row['name']}.onnx", dims + flags)
        memory = report["memory"]["gpu"]
        arena, bound = memory["arena_bytes"], memory["lower_bound_bytes"]
        workspace = memory["workspace_bytes"]
        sizes = [*baselines(report), arena, bound]
        gap = arena / bound - 1 if bound else 0.0
        worst = max(worst, gap)
        cells = [f"{size / 2**20:.2f}" for size in sizes]
        print(f"| {row['name']} | {' | '.join(cells)} | {gap:.2%} | {workspace / 2**20:.2f} |")
    return 0 if worst <= 0.01 else 1


if __name__ == "__main__":
    sys.exit(main())

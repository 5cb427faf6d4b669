"""What a row of gpu.py must take at least, and how its traced time divides."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

# What an H100 80GB reaches. Float products run as TF32, at half the rate of float16.
OPERATIONS_PER_US = {"float16": 800e6, "float32": 400e6}
MEMORY_BYTES_PER_US = 3e6
COPY_BYTES_PER_US = 49e3
LAUNCH_US = 0.72

VIEWS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")
HOST_TRACK = 1
KINDS = {"Conv": "products", "MatMul": "products", "Gemm": "products"}
KINDS |= {"Attention": "attention", "Norm": "norms", "Memcpy": "copies"}
HEADER = ["GPU nodes", "launches, us", "arithmetic, us", "weights, us", "copies, us", "floor, us"]
HEADER += ["ours, us", "shares of the trace"]


def profile(folder: Path) -> dict[str, Any]:
    """Reads the trace and the data of a row that has run."""
    events = json.loads((folder / "trace.json").read_text())["traceEvents"]
    nodes = [e for e in events if e["ph"] == "X" and e["tid"] != HOST_TRACK]
    nodes = [node for node in nodes if node["name"] not in VIEWS]
    times: Counter[str] = Counter()
    for node in nodes:
        kind = next((kind for word, kind in KINDS.items() if word in node["name"]), "other")
        times[kind] += node["dur"]
    data = [*folder.glob("input_*.npy"), *folder.glob("output_*.npy")]
    return {
        "nodes": len(nodes),
        "shares": {kind: time / times.total() for kind, time in times.most_common()},
        "copied_bytes": sum(np.load(path).nbytes for path in data),
    }


def cells(dtype: str, result: dict[str, Any]) -> list[str]:
    """Copies overlap with nothing, so they add to the largest of the other three terms."""
    traced = result["profile"]
    terms = [
        traced["nodes"] * LAUNCH_US,
        result["export"]["operations"] / OPERATIONS_PER_US[dtype],
        result["export"]["weight_bytes"] / MEMORY_BYTES_PER_US,
    ]
    copies = traced["copied_bytes"] / COPY_BYTES_PER_US
    figures = [traced["nodes"], *terms, copies, max(terms) + copies, result["ours"]["us"]]
    shares = ", ".join(f"{kind} {share:.0%}" for kind, share in traced["shares"].items())
    return [*(f"{figure:.0f}" for figure in figures), shares]

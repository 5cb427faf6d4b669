"""Compares the predicted Memcpy nodes with those that ONNX Runtime's CUDA provider really adds.

    python bench/predictions.py [--programs FOLDER] MODEL...

Needs a GPU and onnxruntime-gpu. Each model is counted as it is and cured, with ONNX Runtime's
optimisations on and off. bench/copy_models.py makes models that have copies.
"""

import argparse
import json
import multiprocessing
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import onnx
import onnxruntime

ROOT = Path(__file__).resolve().parents[1]
COLUMNS = ("before", "before_unoptimized", "after", "after_unoptimized")


class Row(NamedTuple):
    name: str
    predicted: list[int]  # By COLUMNS.
    true: list[int]


def memcpy_nodes(graph: onnx.GraphProto) -> int:
    return sum(
        node.op_type.startswith("Memcpy") + sum(memcpy_nodes(each.g) for each in node.attribute)
        for node in graph.node
    )


def true_counts(model: Path) -> list[int]:
    """With optimisations on, and off."""
    onnxruntime.preload_dlls()
    onnxruntime.set_default_logger_severity(4)
    levels, counts = onnxruntime.GraphOptimizationLevel, []
    for level in (levels.ORT_ENABLE_ALL, levels.ORT_DISABLE_ALL):
        with tempfile.TemporaryDirectory() as folder:
            options = onnxruntime.SessionOptions()
            options.log_severity_level, options.graph_optimization_level = 4, level
            options.optimized_model_filepath = f"{folder}/placed.onnx"
            session = onnxruntime.InferenceSession(model, options, ["CUDAExecutionProvider"])
            if session.get_providers()[0] != "CUDAExecutionProvider":
                raise RuntimeError("the CUDA provider did not start")
            placed = onnx.load(options.optimized_model_filepath, load_external_data=False)
            counts.append(memcpy_nodes(placed.graph))
    return counts


def true_counts_of_both(models: list[Path]) -> list[int]:
    try:
        return [count for model in models for count in true_counts(model)]
    except Exception as error:  # ONNX Runtime's own cannot be pickled.
        raise RuntimeError(str(error)) from None


def measure(programs: Path, model: Path) -> Row | str:
    name = model.parent.name if model.name == "model.onnx" else model.stem
    with tempfile.TemporaryDirectory() as folder:
        cured, report = Path(folder, "cured.onnx"), Path(folder, "report.json")
        flags = ["--target=cuda", "--opset=auto", "--emit=plain", f"--report={report}", "-o"]
        command: list[str | Path] = [programs / "onnx-opt", model, *flags, cured]
        if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
            return f"{name}: {done.stderr.strip()}"
        prediction = json.loads(report.read_text())["prediction"]
        try:  # In a process of its own, since the provider can crash.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                true = process.submit(true_counts_of_both, [model, cured]).result()
        except RuntimeError as error:
            return f"{name}: ONNX Runtime: {error}"
    return Row(name, [prediction[column] for column in COLUMNS], true)


def summarise(rows: list[Row]) -> None:
    for what, first in (("as they are", 0), ("cured", 2)):
        both = slice(first, first + 2)
        some = [row for row in rows if any(row.true[both] + row.predicted[both])]
        on, off = (sum(r.true[i] == r.predicted[i] for r in some) for i in (first, first + 1))
        print(
            f"{what}: {len(some)} of {len(rows)} models have copies, true or predicted; "
            f"exact on {on} with optimisations on, and {off} with them off"
        )
    cured = [row for row in rows if row.true[0] and not row.predicted[2]]
    wrongly = [row.name for row in cured if row.true[2]]
    print(f"called cured: {len(cured)}, of which {len(wrongly)} have a copy", *wrongly)
    print("more copies after the cure:", *[r.name for r in rows if r.true[2] > r.true[0]] or "0")


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    flags.add_argument("models", type=Path, nargs="+")
    flags.add_argument("--programs", type=Path, default=ROOT / "build" / "bin")
    flags.add_argument("--jobs", type=int, default=8)
    arguments = flags.parse_args()
    print(f"ONNX Runtime {onnxruntime.__version__}; predicted/true where they differ")
    print("| model | on | off | cured, on | cured, off |\n|---|--:|--:|--:|--:|")
    rows, failures = [], []
    with ThreadPoolExecutor(arguments.jobs) as pool:
        for row in pool.map(partial(measure, arguments.programs), arguments.models):
            if isinstance(row, str):
                failures.append(row)
                continue
            rows.append(row)
            pairs = zip(row.predicted, row.true, strict=True)
            cells = [str(true) if ours == true else f"{ours}/{true}" for ours, true in pairs]
            print(f"| {row.name} | {' | '.join(cells)} |", flush=True)
    summarise(rows)
    for failure in failures:
        print("not counted:", failure)


if __name__ == "__main__":
    main()

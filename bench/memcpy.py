"""Tabulates ONNX Runtime's predicted inner copies before and after the cure.

Where a model has test data, the cured model must give the original's results in ONNX Runtime.
"""

import argparse
import csv
import json
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

STAGES = [
    ["-O0", "--placement=gpu-first"],
    ["--passes=normalize,simplify,assign-devices,insert-copies", "--placement=gpu-first"],
    ["--opset=auto", "--placement=gpu-first"],
]
CURED = ["--opset=auto", "--placement=min-cost"]


def read_inputs(model: Path) -> dict[str, Any]:
    graph = onnx.load(model, load_external_data=False).graph
    weights = {weight.name for weight in graph.initializer}
    names = [value.name for value in graph.input if value.name not in weights]
    files = [model.parent / "test_data_set_0" / f"input_{n}.pb" for n in range(len(names))]
    if not all(file.exists() for file in files):
        return {}
    arrays = [onnx.numpy_helper.to_array(onnx.load_tensor(file)) for file in files]
    return dict(zip(names, arrays, strict=True))


def find_models(root: Path) -> Iterator[tuple[str, Path, list[str], dict[str, Any]]]:
    """Yields a name, a file, the flags that give its sizes, and its inputs if it has any."""
    with (root / "graphs" / "MANIFEST.tsv").open() as manifest:
        for row in csv.DictReader(manifest, delimiter="\t"):
            sizes = [f"--dim={dim}" for dim in row["dims"].split(",")]
            yield row["name"], root / "graphs" / f"{row['name']}.onnx", sizes, {}
    for model in sorted(root.glob("public/*/model.onnx")):
        inputs = read_inputs(model)
        shapes = {name: "x".join(map(str, array.shape)) for name, array in inputs.items()}
        sizes = [f"--shape={name}={shape}" for name, shape in shapes.items() if shape]
        yield model.parent.name, model, sizes, inputs


def evaluate(model: Path, inputs: dict[str, Any]) -> list[Any]:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    return list(onnxruntime.InferenceSession(model, options).run(None, inputs))


def check_equal(original: Path, cured: Path, inputs: dict[str, Any]) -> None:
    for actual, expected in zip(evaluate(cured, inputs), evaluate(original, inputs), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-3, err_msg=str(original))


def summarize(command: list[str], report: Path) -> str:
    subprocess.run([*command, "--quiet", f"--report={report}"], check=True)
    plan = json.loads(report.read_text())
    sizes = [copy["bytes"] for copy in plan["copies"] if copy["kind"] == "inner"]
    kib = f"{sum(filter(None, sizes)) / 1024:,.1f}{'+' if None in sizes else ''}"
    on_gpu = any(node["target"] != "cpu" for node in plan["nodes"])
    return f"{len(sizes)} / {kib} / {plan['estimated_us']:,.0f}{'' if on_gpu else ' (CPU)'}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, default=os.environ.get("ONNXOPT_MODELS"))
    parser.add_argument("--program", default=str(Path(__file__).parents[1] / "build/bin/onnx-opt"))
    parser.add_argument("--targets", nargs="+", default=["cuda", "webgpu"])
    arguments = parser.parse_args()
    if not arguments.models:
        parser.error("name the model collection with --models or ONNXOPT_MODELS")
    with tempfile.TemporaryDirectory() as folder:
        report, cured = Path(folder) / "report.json", Path(folder) / "cured.onnx"
        for target in arguments.targets:
            print(f"\n### `{target}`\n")
            print("| model | as exported | + `simplify` | + `legalize` | + `min-cost` | results |")
            print("|---|---|---|---|---|---|")
            for name, model, sizes, inputs in find_models(arguments.models):
                command = [arguments.program, str(model), f"--target={target}", *sizes]
                emit = ["--emit=ort", "-o", str(cured)] if inputs else []
                cells = [summarize(command + run, report) for run in [*STAGES, CURED + emit]]
                if inputs:
                    check_equal(model, cured, inputs)
                print(f"| {name} | {' | '.join(cells)} | {'equal' if inputs else 'not run'} |")


if __name__ == "__main__":
    main()

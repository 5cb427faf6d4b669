"""Prints the inner copies that ONNX Runtime's providers get, before and after the cure.

    ONNXOPT_MODELS=FOLDER ./dev bench providers [PROGRAMS_FOLDER]

The models are those of the folders graphs/ and public/. "Before" is gpu-first on the
simplified model, since ONNX Runtime simplifies too. "After" adds legalize and min-cost.
"""

import argparse
import csv
import json
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import onnx

ROOT = Path(__file__).resolve().parents[1]
TARGETS = ("cuda", "webgpu")
BEFORE = ["--placement=gpu-first", "--passes=normalize,simplify,assign-devices,insert-copies"]
AFTER = ["--placement=min-cost", "--opset=auto"]


def models(collection: Path) -> Iterator[tuple[str, Path, list[str]]]:
    with (collection / "graphs" / "MANIFEST.tsv").open() as manifest:
        for row in csv.DictReader(manifest, delimiter="\t"):
            sizes = [f"--dim={size}" for size in row["dims"].split(",")]
            yield row["name"], collection / "graphs" / f"{row['name']}.onnx", sizes
    for path in sorted(collection.glob("public/*/model.onnx")):
        graph = onnx.load(path, load_external_data=False).graph
        weights = {weight.name for weight in graph.initializer}
        names = [value.name for value in graph.input if value.name not in weights]
        samples = [path.with_name("test_data_set_0") / f"input_{i}.pb" for i in range(len(names))]
        shapes = [
            f"--shape={name}={'x'.join(map(str, onnx.load_tensor(sample).dims))}"
            for name, sample in zip(names, samples, strict=True)
            if sample.exists()
        ]
        yield path.parent.name, path, shapes


def describe(programs: Path, model: Path, flags: list[str]) -> str:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "report.json"
        subprocess.run([programs / "onnx-opt", model, "-q", f"--report={path}", *flags], check=True)
        report = json.loads(path.read_text())
    sizes = [copy["bytes"] for copy in report["copies"] if copy["kind"] == "inner"]
    known = sum(size or 0 for size in sizes)
    amount = f"{known / 1024:,.0f} KiB" if known >= 1024 else f"{known} B"
    if None in sizes:
        amount = f"over {amount}" if known else "size unknown"
    copies = f"{len(sizes)} ({amount})" if sizes else "0"
    on_cpu = all(node["target"] == "cpu" for node in report["nodes"])
    return f"{copies}, {report['estimated_us']:,.0f} us{', all CPU' if on_cpu else ''}"


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    flags.add_argument("programs", type=Path, nargs="?", default=ROOT / "build" / "bin")
    arguments = flags.parse_args()
    if not os.environ.get("ONNXOPT_MODELS"):
        flags.error("ONNXOPT_MODELS must name the model collection")
    print("| model |", *(f"`{target}` before | `{target}` after |" for target in TARGETS))
    print("|---" * (1 + 2 * len(TARGETS)) + "|")
    for name, path, sizes in models(Path(os.environ["ONNXOPT_MODELS"])):
        cells = [
            describe(arguments.programs, path, [f"--target={target}", *sizes, *stage])
            for target in TARGETS
            for stage in (BEFORE, AFTER)
        ]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

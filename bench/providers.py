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
        yield path.parent.name, path, []


def describe(programs: Path, model: Path, flags: list[str]) -> str:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "report.json"
        subprocess.run([programs / "onnx-opt", model, "-q", f"--report={path}", *flags], check=True)
        report = json.loads(path.read_text())
    sizes = [copy["bytes"] for copy in report["copies"] if copy["kind"] == "inner"]
    known = sum(size or 0 for size in sizes)
    amount = f"{known / 1024:,.0f} KiB" if known >= 1024 else f"{known} B"
    copies = f"{len(sizes)} ({amount}{'+' if None in sizes else ''})" if sizes else "0"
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

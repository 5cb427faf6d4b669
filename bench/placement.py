"""Times plans that use both the CPU and the GPU, under gpu-first and under min-cost.

    ./dev bench placement [PROGRAMS_FOLDER] [--target hip-nvidia|FILE.json] [--device gpu]

Each model has an operator that is pinned to the CPU, standing for one with no GPU kernel.
"""

import argparse
import json
import re
import statistics
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper, parser

ROOT = Path(__file__).resolve().parents[1]
PLACEMENTS = ("gpu-first", "min-cost")
HOST_OP = "Sign"


class Builder:
    """A chain of nodes in ONNX's text syntax, with seeded weights."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.weights: list[onnx.TensorProto] = []
        self.last = "x"
        self.random = np.random.default_rng(0)

    def constant(self, array: np.ndarray) -> str:
        self.weights.append(numpy_helper.from_array(array, f"w{len(self.weights)}"))
        return self.weights[-1].name

    def ints(self, *values: int) -> str:
        return self.constant(np.array(values, np.int64))

    def weight(self, *shape: int) -> str:
        return self.constant(self.random.normal(0, 0.03, shape).astype(np.float32))

    def then(self, op: str, *operands: str, source: str = "") -> str:
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {op}({', '.join([source or self.last, *operands])})")
        self.last = name
        return name

    def dense(self, layers: int, width: int) -> None:
        for _ in range(layers):
            self.then("MatMul", self.weight(width, width))
            self.then("Tanh")

    def convolutions(self, *channels: int) -> None:
        for before, after in zip(channels, channels[1:], strict=False):
            self.then("Conv<pads = [1,1,1,1], strides = [2,2]>", self.weight(after, before, 3, 3))
            self.then("Relu")

    def finish(self, given: Sequence[int], result: Sequence[int]) -> onnx.ModelProto:
        model = parser.parse_model(
            f'<ir_version: 10, opset_import: ["" : 18]> g (float{list(given)} x) => '
            f"(float{list(result)} {self.last}) {{ {' '.join(self.lines)} }}"
        )
        model.graph.initializer.extend(self.weights)
        return model


def islands() -> onnx.ModelProto:
    """Small GPU nodes between CPU nodes, in the middle of a network."""
    net = Builder()
    net.dense(4, 1024)
    net.then("MatMul", net.weight(1024, 16))
    for _ in range(6):
        net.then(HOST_OP)
        net.then("Add", net.weight(16))
    net.then(HOST_OP)
    net.then("MatMul", net.weight(16, 1024))
    net.dense(4, 1024)
    return net.finish((32, 1024), (32, 1024))


def classifier_tail() -> onnx.ModelProto:
    """A convolutional network whose scores are post-processed around a CPU node."""
    net = Builder()
    net.convolutions(3, 32, 64, 128, 256)
    net.then("GlobalAveragePool")
    net.then(HOST_OP)
    net.then("Mul", net.weight(256, 1, 1))
    net.then("Relu")
    return net.finish((1, 3, 224, 224), (1, 256, 1, 1))


def feature_head() -> onnx.ModelProto:
    """Small features are scaled around a CPU node before a network."""
    net = Builder()
    net.then("Sub", net.weight(64))
    net.then(HOST_OP)
    net.then("MatMul", net.weight(64, 1024))
    net.dense(6, 1024)
    return net.finish((8, 64), (8, 1024))


def cropped() -> onnx.ModelProto:
    """A CPU node writes a large image, of which the network reads a small part."""
    net = Builder()
    net.then(HOST_OP)
    net.then("Slice", net.ints(0, 0), net.ints(64, 64), net.ints(2, 3))
    net.convolutions(3, 128, 256, 512)
    net.then("GlobalAveragePool")
    return net.finish((1, 3, 768, 768), (1, 512, 1, 1))


def loop() -> onnx.ModelProto:
    """A loop of 20 small steps, each with a CPU node, after a network."""
    net = Builder()
    net.dense(4, 1024)
    start = net.then("MatMul", net.weight(1024, 32))
    body = (
        "step (int64 i, bool more, float[16,32] state) => (bool again, float[16,32] next) {"
        f" again = Identity(more) shifted = Sub(state, {net.weight(32)})"
        f" direction = {HOST_OP}(shifted) next = Mul(direction, state) }}"
    )
    trips, go = net.constant(np.array(20, np.int64)), net.constant(np.array(True))
    net.then(f"Loop<body = {body}>", go, start, source=trips)
    return net.finish((16, 1024), (16, 32))


def gated_blocks() -> onnx.ModelProto:
    """Four blocks, each scaled by a small gate that passes a CPU node twice."""
    net = Builder()
    for _ in range(4):
        net.dense(2, 1024)
        features = net.last
        net.then("ReduceMean", net.ints(1))
        net.then(HOST_OP)
        net.then("Add", net.weight(64, 1))
        net.then(HOST_OP)
        net.then("Mul", features)
    return net.finish((64, 1024), (64, 1024))


MODELS = (islands, classifier_tail, feature_head, cropped, loop, gated_blocks)


def call(*command: object) -> str:
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise SystemExit(f"{' '.join(map(str, command))}\n{result.stderr}")
    return result.stdout + result.stderr


def measure(
    model: onnx.ModelProto, arguments: argparse.Namespace, folder: Path
) -> list[tuple[int, float, float]]:
    """For each placement: inner copies, estimated and measured microseconds."""
    plain = folder / "plain.onnx"
    onnx.save(model, plain)
    reports = {}
    for placement in PLACEMENTS:
        report = folder / "report.json"
        flags = [f"--target={arguments.target}", f"--placement={placement}", f"--report={report}"]
        flags += ["--pin", f"op:{HOST_OP}=cpu", "-o", f"{folder / placement}.onnx"]
        call(arguments.programs / "onnx-opt", plain, *flags)
        reports[placement] = json.loads(report.read_text())
    times: dict[str, list[float]] = {placement: [] for placement in PLACEMENTS}
    # In turns, so that a drift of the clocks reaches both alike.
    for placement in PLACEMENTS * arguments.rounds:
        flags = [f"{folder / placement}.onnx", f"--device={arguments.device}", "--benchmark"]
        output = call(arguments.programs / "onnx-run", *flags, f"--repeat={arguments.repeat}")
        times[placement].append(float(re.findall(r"median ([\d.]+) us", output)[0]))
    return [
        (
            sum(copy["kind"] == "inner" for copy in reports[placement]["copies"]),
            reports[placement]["estimated_us"],
            min(times[placement]),
        )
        for placement in PLACEMENTS
    ]


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    flags.add_argument("programs", type=Path, nargs="?", default=ROOT / "build" / "bin")
    flags.add_argument("--target", default="hip-nvidia")
    flags.add_argument("--device", default="gpu")
    flags.add_argument("--rounds", type=int, default=1)
    flags.add_argument("--repeat", type=int, default=1000)
    arguments = flags.parse_args()

    print("| model | inner copies | estimated us | measured us | min-cost / gpu-first |")
    print("|---|---|---|---|---|")
    errors = []
    with tempfile.TemporaryDirectory() as folder:
        for build in MODELS:
            first, least = measure(build(), arguments, Path(folder))
            cells = [f"{a:.0f}, {b:.0f}" for a, b in zip(first, least, strict=True)]
            name = build.__name__.replace("_", " ")
            print(f"| {name} | {' | '.join(cells)} | {least[2] / first[2]:.2f} |", flush=True)
            errors += [abs(estimated / measured - 1) for _, estimated, measured in (first, least)]
    print("\nEach cell gives gpu-first, then min-cost.", end=" ")
    print(f"The estimate's error: median {statistics.median(errors):.0%}, most {max(errors):.0%}.")


if __name__ == "__main__":
    main()

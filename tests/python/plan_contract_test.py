"""Rebuilds finishes-before from the JSON report alone, and holds every buffer against it."""

import csv
import json
import tempfile
import unittest
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from support import MODELS, run

Report = dict[str, Any]

MODEL = """
<ir_version: 10, opset_import: ["" : 18]>
mixed (float[8,16] x, int64[2] s) => (float[8,16] y, float[?,?] z) <int64[1] flat = {128}> {
  a = Relu(x)
  b = Sin(a)
  c = Softmax(a)
  d = Tanh(a)
  e = Sin(c)
  size = Abs(s)
  view = Reshape(d, flat)
  z = Expand(view, size)
  y = Sum(b, d, e)
}
"""


def problems(report: Report) -> Iterator[str]:
    """What is unsafe in each graph. A nested graph counts as reads of the node that holds it."""
    graphs = defaultdict(list)
    for node in report["nodes"]:
        graphs[node["graph"]].append(node)
    buffers = {b["value"]: b for b in report["buffers"]}

    def reads(node: Report) -> set[str]:
        # A size that data decides is printed as a question mark.
        sized = {v for v in node["shape_only"] if v not in buffers or "?" not in buffers[v]["type"]}
        inner = (n for name in node.get("graphs", []) for n in graphs[name])
        return (set(node["inputs"]) - sized).union(*map(reads, inner))

    def root(value: str) -> str:
        while value in buffers and buffers[value]["alias_of"] is not None:
            value = buffers[value]["alias_of"]
        return value

    for nodes in list(graphs.values()):
        index = {node["name"]: i for i, node in enumerate(nodes)}
        writer = {value: i for i, node in enumerate(nodes) for value in node["outputs"] if value}
        uses = {value: 1 << i for value, i in writer.items()}
        before: list[int] = []  # For each node, a bit for each that finishes before it starts.
        done: dict[str, int] = defaultdict(int)
        for i, node in enumerate(nodes):
            before.append(done["host"] | done[node["stream"]])
            for awaited in node["waits"]:
                before[i] |= before[index[awaited]] | 1 << index[awaited]
            for value in reads(node) & writer.keys():
                uses[value] |= 1 << i
                on_issue = node["stream"] != "host" and buffers[value]["space"] != "gpu"
                if not (done["host"] if on_issue else before[i]) >> writer[value] & 1:
                    yield f"{node['name']} may read {value} before it is written"
            done[node["stream"]] = before[i] | 1 << i

        placed = [buffers[v] for v in writer if buffers[v]["offset"] is not None]
        for j, b in enumerate(placed):
            if b["alias_of"] in buffers and buffers[b["alias_of"]]["offset"] != b["offset"]:
                yield f"{b['value']} is not where its alias is"
            for a in placed[:j]:
                end = min(a["offset"] + a["bytes"], b["offset"] + b["bytes"])
                if a["space"] != b["space"] or max(a["offset"], b["offset"]) >= end:
                    continue
                pending = uses[a["value"]] & ~before[writer[b["value"]]]
                if pending and root(a["value"]) != root(b["value"]):
                    yield f"{b['value']} may overwrite {a['value']}"


def most_live_gpu_bytes(report: Report) -> int:
    """The lower bound of a model with no control flow, whose outputs are on the host."""
    buffers = {b["value"]: b for b in report["buffers"] if b["space"] == "gpu"}
    spans: dict[str, list[int]] = {}
    for i, node in enumerate(report["nodes"]):
        for value in {*node["inputs"], *node["outputs"]} - set(node["shape_only"]):
            if value not in buffers or buffers[value]["offset"] is None:
                continue
            while buffers[value]["alias_of"] is not None:
                value = buffers[value]["alias_of"]
            spans.setdefault(value, [i, i])[1] = i
    live = [0] * len(report["nodes"])
    for value, (first, last) in spans.items():
        for i in range(first, last + 1):
            live[i] += -(-buffers[value]["bytes"] // 256) * 256
    return max(live)


class PlanContractTest(unittest.TestCase):
    def check(self, model: Path, *flags: str) -> Report:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "report.json"
            run("onnx-opt", model, "--quiet", "--placement=gpu-first", f"--report={path}", *flags)
            report = json.loads(path.read_text())
        self.assertEqual(list(problems(report)), [])
        for buffer in report["buffers"]:
            if buffer["offset"] is not None:
                arena = report["memory"][buffer["space"]]["arena_bytes"]
                self.assertLessEqual(buffer["offset"] + buffer["bytes"], arena)
        return report

    def test_mixed_model(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            model = Path(folder) / "mixed.onnxtxt"
            model.write_text(MODEL)
            for streams in (1, 2, 4):
                report = self.check(model, "-O0", f"--streams={streams}", "--pin=op:Sin=cpu")
        for node in report["nodes"]:
            node["waits"] = []
        self.assertNotEqual(list(problems(report)), [], "the check must be able to fail")

    def test_model_collection(self) -> None:
        if MODELS is None:
            self.skipTest("ONNXOPT_MODELS is not set")
            return
        for case in sorted((MODELS / "cases").iterdir()):
            pins = [
                f"--pin={pin}" for pin in json.loads((case / "expect.json").read_text())["pins"]
            ]
            with self.subTest(case.name):
                self.check(case / "model.onnx", "-O0", "--streams=4", *pins)
        with open(MODELS / "models" / "MANIFEST.tsv", newline="") as manifest:
            rows = list(csv.DictReader(manifest, delimiter="\t"))
        for row in rows:
            dims = [f"--dim={dim}" for dim in row["dims"].split(",") if "=" in dim]
            model = MODELS / "models" / row["name"] / "model.onnx"
            with self.subTest(row["name"]):
                self.check(model, "--streams=4", "--pin=op:Softmax=cpu", *dims)

    def test_arenas_of_full_size_graphs_are_near_their_bounds(self) -> None:
        if MODELS is None:
            self.skipTest("ONNXOPT_MODELS is not set")
            return
        with open(MODELS / "graphs" / "MANIFEST.tsv", newline="") as manifest:
            rows = list(csv.DictReader(manifest, delimiter="\t"))
        for row in rows:
            dims = [f"--dim={dim}" for dim in row["dims"].split(",")]
            with self.subTest(row["name"]):
                report = self.check(MODELS / "graphs" / f"{row['name']}.onnx", *dims)
                gpu = report["memory"]["gpu"]
                if not any(node["graph"] for node in report["nodes"]):
                    self.assertEqual(gpu["lower_bound_bytes"], most_live_gpu_bytes(report))
                self.assertLessEqual(gpu["arena_bytes"], 1.01 * gpu["lower_bound_bytes"])


if __name__ == "__main__":
    unittest.main()

"""Runs models in stock ONNX Runtime, and lists the optional collection."""

import csv
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper
from support import MODELS


@dataclass
class Sample:
    """A model of the collection, with the sizes and tolerances of its manifest."""

    name: str
    path: Path
    flags: list[str]
    rtol: float = 1e-3
    atol: float = 1e-4

    def data_sets(self) -> list[Path]:
        return sorted(self.path.parent.glob("test_data_set_*"))


def collection(*folders: str) -> Iterator[Sample]:
    assert MODELS is not None
    for folder in folders:
        manifest = MODELS / folder / "MANIFEST.tsv"
        lines = manifest.read_text().splitlines() if manifest.exists() else []
        rows = {row["name"]: row for row in csv.DictReader(lines, delimiter="\t")}
        for path in sorted(
            [*(MODELS / folder).glob("*.onnx"), *(MODELS / folder).glob("*/*.onnx")]
        ):
            name = path.parent.name if path.name == "model.onnx" else path.stem
            row = rows.get(name, {})
            flags = [f"--dim={dim}" for dim in row.get("dims", "").split(",") if "=" in dim]
            sample = Sample(f"{folder}/{name}", path, flags)
            if row.get("rtol", "-") != "-":
                sample.rtol = max(sample.rtol, float(row["rtol"]))
                sample.atol = max(sample.atol, float(row["atol"]))
            yield sample


def open_session(path: Path, reuse_memory: bool = True) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_mem_reuse = reuse_memory
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def read_tensors(folder: Path, kind: str) -> list[np.ndarray]:
    count = len(list(folder.glob(f"{kind}_*.pb")))
    return [
        numpy_helper.to_array(onnx.load_tensor(folder / f"{kind}_{i}.pb")) for i in range(count)
    ]


def assert_same(actual, expected, rtol: float, atol: float) -> None:
    assert len(actual) == len(expected), f"{len(actual)} outputs, not {len(expected)}"
    for got, wanted in zip(actual, expected, strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), (got.shape, wanted.shape)
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(got, wanted, rtol=rtol, atol=atol)
        else:
            np.testing.assert_array_equal(got, wanted)


def assert_gives_expected(path: Path, sample: Sample, data_sets: list[Path] | None = None) -> None:
    """Checks that the model at `path` gives the outputs that `sample` has on file."""
    data_sets = sample.data_sets() if data_sets is None else data_sets
    if not data_sets:
        return
    # ONNX Runtime 1.26 would put an 8-bit tensor into a 4-bit one's buffer, in the original too.
    session = open_session(path, reuse_memory=sample.name != "cases/packed_sizes")
    names = [value.name for value in session.get_inputs()]
    for folder in data_sets:
        actual = session.run(None, dict(zip(names, read_tensors(folder, "input"), strict=True)))
        assert_same(actual, read_tensors(folder, "output"), sample.rtol, sample.atol)


def all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from all_nodes(attribute.g)

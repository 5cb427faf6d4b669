"""Batch inference over Ray Data, with a session in each worker.

    pip install "ray[data]"
    python batch.py model.onnx inputs.parquet outputs/ --workers 4 --gpus-each 1

Each of the model's inputs is a column, and its first axis is the row. Every node of the cluster
needs onnx-opt. Ray schedules the work, and repeats a batch whose worker is lost.
"""

import argparse
from pathlib import Path
from typing import Any

import ray

import onnxopt


class Predictor:
    """Ray makes one in each worker, and again in a worker that replaces a lost one."""

    def __init__(self, recipe: onnxopt.Recipe) -> None:
        self.session = recipe.open()
        self.inputs = [port.name for port in self.session.get_inputs()]
        self.outputs = [port.name for port in self.session.get_outputs()]

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        results = self.session.run(None, {name: batch.pop(name) for name in self.inputs})
        return batch | dict(zip(self.outputs, results, strict=True))


def predict(rows: Any, model: Path, workers: int, batch_size: int, gpus_each: float = 0) -> Any:
    """Replaces the columns of the model's inputs with those of its outputs."""
    # Given a Model, the recipe carries its bytes, so the nodes need no shared folder. For a model
    # of over 2 GiB, give it a path that they all have. Ray shows each worker only its own GPU.
    recipe = onnxopt.Recipe(onnxopt.load(model), device="gpu" if gpus_each else "cpu", threads=1)
    return rows.map_batches(
        Predictor,
        fn_constructor_args=[recipe],
        batch_size=batch_size,
        compute=ray.data.ActorPoolStrategy(size=workers),
        num_cpus=1,
        num_gpus=gpus_each,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Runs a model over a Parquet data set.")
    parser.add_argument("model", type=Path)
    parser.add_argument("inputs")
    parser.add_argument("outputs")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--gpus-each", type=float, default=0)
    arguments = parser.parse_args()
    data = ray.data.read_parquet(arguments.inputs)
    sizes = arguments.workers, arguments.batch_size, arguments.gpus_each
    predict(data, arguments.model, *sizes).write_parquet(arguments.outputs)

"""Runs examples/ray_batch on a local cluster of two nodes, and stops one of them midway."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")  # Loopback.
EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "ray_batch"
sys.path.insert(0, str(EXAMPLE))

import batch  # noqa: E402
import numpy as np  # noqa: E402
import ray  # noqa: E402
from ray.cluster_utils import Cluster  # noqa: E402

ROWS, BATCH = 960, 8
MODEL = """<ir_version: 10, opset_import: ["" : 18]>
g (float[n,4] x) => (float[n] y) <int64[1] axes = {1}> {
  y = ReduceSumSquare<keepdims = 0>(x, axes)
}"""


class Witness(batch.Predictor):
    """Says where each row was computed, and is slow enough to be stopped."""

    def __call__(self, rows):
        time.sleep(0.1)
        node = ray.get_runtime_context().get_node_id()
        return super().__call__(rows) | {"node": np.full(len(rows["id"]), node)}


def with_inputs(rows):
    return rows | {"x": np.repeat(rows["id"].astype(np.float32)[:, None], 4, axis=1)}


def check(rows):
    assert sorted(row["id"] for row in rows) == list(range(ROWS)), "a row is lost or repeated"
    assert all(row["y"] == 4 * row["id"] ** 2 for row in rows)


def main(folder):
    model = folder / "model.onnxtxt"
    model.write_text(MODEL)
    node = {"object_store_memory": 200 << 20, "node_ip_address": "127.0.0.1"}
    cluster = Cluster(True, head_node_args={"num_cpus": 3, "include_dashboard": False, **node})
    try:
        doomed = cluster.add_node(num_cpus=2, **node)
        ray.init(cluster.address, logging_level="ERROR", log_to_driver=False)
        ray.data.DataContext.get_current().enable_progress_bars = False
        ray.cloudpickle.register_pickle_by_value(batch)
        batch.Predictor = Witness
        data = ray.data.range(ROWS, override_num_blocks=ROWS // BATCH).map_batches(with_inputs)
        data.write_parquet(str(folder / "inputs"), min_rows_per_file=ROWS // 4)

        rows, at_stop = [], None
        for row in batch.predict(data, model, workers=2, batch_size=BATCH).iter_rows():
            rows.append(row)
            if at_stop is None and len(rows) >= ROWS / 3 and row["node"] == doomed.node_id:
                cluster.remove_node(doomed, allow_graceful=False)
                at_stop = len(rows)
        check(rows)
        there = sum(row["node"] == doomed.node_id for row in rows)
        assert at_stop is not None and at_stop < ROWS * 0.7 and there < ROWS * 0.7, (at_stop, there)
        print(f"{ROWS} rows are right; the node that was stopped at row {at_stop} computed {there}")

        command = [
            sys.executable,
            "-B",
            EXAMPLE / "batch.py",
            model,
            folder / "inputs",
            folder / "out",
        ]
        address = {"RAY_ADDRESS": cluster.address}
        subprocess.run(command, env=os.environ | address, check=True, timeout=300)
        check(ray.data.read_parquet(str(folder / "out")).take_all())
    finally:
        ray.shutdown()
        cluster.shutdown()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work:
        main(Path(work))

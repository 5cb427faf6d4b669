"""BERT-base in fp16 answers requests of 8 to 384 tokens, beside ONNX Runtime's CUDA provider.

No size is declared. The first request counts too, and a cold cache has no compiled kernel and no
timed choice. Then four threads send many more, to show that memory stays flat. Needs a GPU,
onnxruntime-gpu, torch and transformers.
"""

import argparse
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import language_models
import numpy as np
import onnxruntime

import onnxopt


def make_requests(count: int, seed: int) -> list[dict[str, np.ndarray]]:
    random = np.random.default_rng(seed)
    tokens = [random.integers(0, 30000, (1, length)) for length in random.integers(8, 385, count)]
    return [{"input_ids": ids, "attention_mask": np.ones_like(ids)} for ids in tokens]


def serve(session: Any, requests: list[dict[str, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """The milliseconds of each, and the results."""
    times, results = [], []
    for request in requests:
        start = time.perf_counter()
        results += session.run(None, request)
        times.append((time.perf_counter() - start) * 1e3)
    return np.array(times), np.concatenate(results)


def show_memory(session: onnxopt.Session, count: int) -> None:
    print("\n| requests from four threads | process, MiB | GPU beyond the weights, MiB |")
    print("|---|---|---|")
    with ThreadPoolExecutor(4) as threads:
        for part in range(5):
            requests = make_requests(count // 5, seed=part + 1)
            for _ in threads.map(lambda request: session.run(None, request), requests):
                pass
            stats = session.stats()
            resident = int(Path("/proc/self/statm").read_text().split()[1]) / 256
            on_gpu = (stats["gpu_arena_bytes"] + stats["gpu_dynamic_bytes"]) / 2**20
            print(f"| {(part + 1) * len(requests)} | {resident:.0f} | {on_gpu:.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, default=Path("build/bench"), help="keeps the file")
    args = parser.parse_args()
    args.models.mkdir(parents=True, exist_ok=True)
    path, requests = language_models.bert(args.models), make_requests(1000, seed=0)

    onnxruntime.preload_dlls()
    peer = onnxruntime.InferenceSession(path, providers=["CUDAExecutionProvider"])
    if peer.get_providers()[0] != "CUDAExecutionProvider":
        sys.exit("ONNX Runtime has no CUDA provider")
    peer_times, expected = serve(peer, requests)
    rows = {f"ONNX Runtime {onnxruntime.__version__}": peer_times}
    error = 0.0
    with tempfile.TemporaryDirectory() as cache:
        for name in ("onnx-opt, cold cache", "onnx-opt, warm cache"):
            session = onnxopt.Session(path, device="gpu", cache_dir=cache)
            rows[name], results = serve(session, requests)
            error = max(error, float(np.abs(results - expected).max()))
        print(f"{session.device}; in ms. The results differ by at most {error:.3f}.\n")
        print("| | median | 99th percentile | slowest | speed-up at the median |")
        print("|---" * 5 + "|")
        for name, times in rows.items():
            figures = [
                *np.percentile(times, [50, 99, 100]),
                np.median(peer_times) / np.median(times),
            ]
            print(f"| {name} |", *(f"{figure:.2f} |" for figure in figures))
        show_memory(session, 10_000)
    sys.exit(0 if error < 0.05 else "the results differ by more than rounding explains")


if __name__ == "__main__":
    main()

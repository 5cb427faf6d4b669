"""What a call of Session.run costs beside ONNX Runtime's, and whether two threads overlap.

Both run on the CPU with one thread for each call. They take turns, and each one's best round
counts, so that a busy moment harms neither.
"""

import argparse
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnxruntime

import onnxopt

Call = Callable[[], object]


def floats(*shape: int) -> Any:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def calls(node: str, feed: dict[str, Any]) -> tuple[Call, Call]:
    """Ours and ONNX Runtime's, of a model that has this one node."""
    inputs = ", ".join(f"float[{','.join('?' * x.ndim)}] {name}" for name, x in feed.items())
    rank = ",".join("?" * feed["a"].ndim)
    text = '<ir_version: 10, opset_import: ["" : 18]>'
    text += f"g ({inputs}) => (float[{rank}] y) {{ y = {node} }}"
    model = onnxopt.load(text.encode()).to_bytes()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    ours = onnxopt.Session(model, device="cpu", threads=1)
    theirs = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    np.testing.assert_allclose(ours.run(None, feed), theirs.run(None, feed), rtol=1e-3, atol=1e-3)
    return partial(ours.run, None, feed), partial(theirs.run, None, feed)


def seconds(call: Call, count: int, threads: int = 1) -> float:
    """Until each of the threads has made `count` calls."""

    def work() -> None:
        for _ in range(count):
            call()

    team = [threading.Thread(target=work) for _ in range(threads)]
    start = time.perf_counter()
    for thread in team:
        thread.start()
    for thread in team:
        thread.join()
    return time.perf_counter() - start


def best(timers: list[Callable[[], float]], rounds: int) -> list[float]:
    times = [[timer() for timer in timers] for _ in range(rounds)]
    return [min(column) for column in zip(*times, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    print(f"onnxopt {onnxopt.__version__}, ONNX Runtime {onnxruntime.__version__}\n")
    print("| one node | ours, us | ONNX Runtime, us | ratio |\n|---|---|---|---|")
    for label, node, feed, count in [
        ("Relu of 1 element", "Relu(a)", {"a": floats(1)}, 10_000),
        ("Add of 2 x 1,024", "Add(a, b)", {"a": floats(1024), "b": floats(1024)}, 10_000),
        ("Sum of 4 x 16", "Sum(a, b, c, d)", {name: floats(16) for name in "abcd"}, 10_000),
        ("Softmax of 8 x 32", "Softmax(a)", {"a": floats(8, 32)}, 10_000),
        ("MatMul of 16 x 16", "MatMul(a, b)", {"a": floats(16, 16), "b": floats(16, 16)}, 10_000),
        ("Relu of 4 Mi elements", "Relu(a)", {"a": floats(1 << 22)}, 20),
    ]:
        timers: list[Callable[[], float]] = [partial(seconds, c, count) for c in calls(node, feed)]
        ours, theirs = (each / count * 1e6 for each in best(timers, rounds))
        print(f"| {label} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.2f} |")

    print("\n| MatMul of 512 x 512 | 1 thread, runs/s | 2 threads on one session | gain |")
    print("|---|---|---|---|")
    pair = calls("MatMul(a, b)", {"a": floats(512, 512), "b": floats(512, 512)})
    times = best(
        [partial(seconds, call, 40, threads) for call in pair for threads in (1, 2)], rounds
    )
    for name, one, two in zip(("ours", "ONNX Runtime"), times[::2], times[1::2], strict=True):
        print(f"| {name} | {40 / one:.0f} | {80 / two:.0f} | {2 * one / two:.2f} |")


if __name__ == "__main__":
    main()

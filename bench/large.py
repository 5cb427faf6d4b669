"""Runs Mistral-7B's shape in float16 within half its weights, beside accelerate's offloading.

Each row has a process of its own, and reads a prompt of 2,048 tokens and then 16 given ones. Its
memory is the most that the driver counts, less an empty context's. Its bound is the larger of the
unlimited time and what the streamed bytes take at the measured upload rate. Needs a GPU with 20 GB,
40 GB of memory, torch, transformers and accelerate.
"""

import argparse
import contextlib
import multiprocessing
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import language_models as models
import numpy as np
import onnx

import onnxopt

Step = Callable[[np.ndarray], np.ndarray]  # From new tokens to the last one's logits.
PROMPT, COUNT = 2048, 16
MOST_OVER_BOUND = 1.2
ROUNDING = 0.02  # Of the logits' norm, where other kernels have added them up.


@dataclass
class Result:
    prompt_ms: float = 0
    token_ms: float = 0
    gpu_bytes: int = 0
    streamed_bytes: int = 0
    logits: np.ndarray = field(default_factory=lambda: np.zeros(0))


def write_model(folder: Path, shape: models.Shape) -> Path:
    path = folder / f"large_{shape.layers}.onnx"
    if not path.exists():
        with path.with_suffix(".data").open("wb") as data:
            onnx.save(models.LlamaWriter(data, 16, shape).model(with_logits=True), path)
    return path


def upload_rate() -> float:
    """Bytes a millisecond, from pinned memory."""
    import torch

    source = torch.ones(1 << 30, dtype=torch.uint8).pin_memory()
    target, times = source.cuda(), []
    for _ in range(5):
        start = time.perf_counter()
        target.copy_(source)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return float(source.numel() / min(times) / 1e3)


@contextlib.contextmanager
def watching_memory(result: Result) -> Iterator[None]:
    import torch

    empty, done = torch.cuda.mem_get_info()[0], threading.Event()

    def look() -> None:
        result.gpu_bytes = max(result.gpu_bytes, empty - torch.cuda.mem_get_info()[0])

    def watch() -> None:
        while not done.wait(0.01):
            look()

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
        look()


def converse(step: Step, words: int, result: Result) -> None:
    tokens = np.random.default_rng(0).integers(0, words, (1, PROMPT + COUNT))
    times, logits = [], []
    for fed in np.split(tokens, range(PROMPT, PROMPT + COUNT), axis=1):
        start = time.perf_counter()
        logits.append(step(fed))
        times.append((time.perf_counter() - start) * 1e3)
    result.prompt_ms, result.token_ms = times[0], statistics.fmean(times[1:])
    result.logits = np.concatenate(logits)


def measure_ours(path: Path, shape: models.Shape, options: dict[str, Any]) -> Result:
    result = Result()
    most = PROMPT + COUNT

    def conversation() -> Step:
        state.reset()

        def step(tokens: np.ndarray) -> Any:
            mask = np.ones((1, state.length + tokens.shape[1]), np.int64)
            return state.run(None, {"input_ids": tokens, "attention_mask": mask})[1]

        return step

    with watching_memory(result):
        session = onnxopt.Session(
            path,
            state={"past_key_values.*": "present.*"},
            dims={"batch": 1},
            max_dims={"new": PROMPT, "past": most, "total": most},
            **{"device": "gpu", **options},
        )
        state = session.create_state()
        for _ in range(2):
            converse(conversation(), shape.words, result)
    converse(conversation(), shape.words, result)
    result.streamed_bytes = session.stats()["streamed_weight_bytes"]
    return result


def measure_accelerate(shape: models.Shape, limit: int) -> Result:
    import accelerate
    import torch
    import transformers

    config = transformers.MistralConfig(num_hidden_layers=shape.layers, sliding_window=None)
    with accelerate.init_empty_weights():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16)
    noise = torch.randn(shape.words * shape.width).mul(0.02).half()
    weights = {
        name: noise[: each.numel()].view(each.shape).clone()
        for name, each in model.state_dict().items()
    }
    model.load_state_dict(weights, assign=True)
    places = accelerate.infer_auto_device_map(
        model, {0: limit, "cpu": 1 << 40}, no_split_module_classes=["MistralDecoderLayer"]
    )
    result = Result()
    result.streamed_bytes = sum(
        each.nbytes
        for name, each in weights.items()
        if any(name.startswith(f"{part}.") for part, place in places.items() if place == "cpu")
    )

    def conversation() -> Step:
        cache = transformers.DynamicCache()

        def step(tokens: np.ndarray) -> Any:
            with torch.inference_mode():
                ids = torch.from_numpy(tokens).cuda()
                return model(ids, past_key_values=cache, logits_to_keep=1).logits.cpu().numpy()

        return step

    with watching_memory(result):
        model = accelerate.dispatch_model(model.eval(), places)
        converse(conversation(), shape.words, result)
    converse(conversation(), shape.words, result)
    return result


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def distance(actual: np.ndarray, expected: np.ndarray) -> float:
    wide: np.ndarray = expected.astype(np.float64)
    return float(np.linalg.norm(actual - wide) / np.linalg.norm(wide))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, default=Path("build/bench"), help="keeps the file")
    parser.add_argument("--layers", type=int, default=models.MISTRAL_7B.layers)
    parser.add_argument("--rows", default="", help="only those whose names hold one of A,B")
    args = parser.parse_args()
    args.models.mkdir(parents=True, exist_ok=True)
    shape = models.MISTRAL_7B._replace(layers=args.layers)
    path = write_model(args.models, shape)
    limit = path.with_suffix(".data").stat().st_size // 2
    # It depends on where the process's memory lies, and the best rate gives the hardest bound.
    rate = max(apart(upload_rate) for _ in range(4))
    print(f"Limit {limit / 1e9:.3f} GB; uploads at {rate / 1e6:.1f} GB/s\n")
    times = "prompt, ms | over bound | token, ms | over bound"
    print(f"| plan | GPU, GB | streamed, GB | {times} | logits' distance, and equal tokens |")
    print("|---" * 8 + "|")

    unlimited = apart(measure_ours, path, shape, {})

    def row(name: str, result: Result, logits: str) -> float:
        upload_ms = result.streamed_bytes / rate
        prompt = result.prompt_ms / max(unlimited.prompt_ms, upload_ms)
        token = result.token_ms / max(unlimited.token_ms, upload_ms)
        cells = [name, f"{result.gpu_bytes / 1e9:.3f}", f"{result.streamed_bytes / 1e9:.2f}"]
        cells += [f"{result.prompt_ms:.1f}", f"{prompt:.2f}", f"{result.token_ms:.2f}"]
        print("|", *(f"{cell} |" for cell in [*cells, f"{token:.2f}", logits]), flush=True)
        return max(prompt, token)

    row("unlimited", unlimited, "")
    rows: dict[str, dict[str, Any]] = {
        "unlimited, own kernels": {"vendor_libs": False},
        "half the weights": {"gpu_memory": limit},
        "half, from the file": {"gpu_memory": limit, "pinned_memory": 0},
        "the card as two GPUs": {"gpus": 2, "device": "gpu:0,0"},
    }
    faults = []
    for name, options in rows.items():
        if not any(part in name for part in args.rows.split(",")):
            continue
        result = apart(measure_ours, path, shape, options)
        error = distance(result.logits, unlimited.logits)
        same = int(np.sum(result.logits.argmax(-1) == unlimited.logits.argmax(-1)))
        over = row(name, result, f"{error:.1e}, {same} of {COUNT + 1}" if error else "equal")
        if not error <= ROUNDING:
            faults.append(f"{name}: the logits differ by more than rounding explains")
        if "gpu_memory" in options and result.gpu_bytes > limit:
            faults.append(f"{name}: it passes the limit")
        if options.keys() == {"gpu_memory"} and over > MOST_OVER_BOUND:
            faults.append(f"{name}: it takes {over:.2f} times its bound")
    if any(part in "accelerate" for part in args.rows.split(",")):
        row("accelerate", apart(measure_accelerate, shape, limit), "other weights")
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main()

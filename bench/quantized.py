"""Checks and times published models in 8 and in 4 bits against ONNX Runtime's CPU provider.

The variants of all-MiniLM-L6-v2 come from ONNX Runtime's tools, and SmolLM2-135M from the builder
of onnxruntime-genai. Needs those, onnx_ir, torch and transformers, and downloads about 500 MB. The
two runtimes take turns, and each one's best median counts.
"""

import argparse
import logging
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from os.path import commonprefix
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download, snapshot_download
from tokenizers import Tokenizer

import onnxopt

MINILM = "Xenova/all-MiniLM-L6-v2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# PyTorch comes first, since it may need a newer C++ library than the builder would load.
BUILDER = (
    "import torch, runpy; runpy.run_module('onnxruntime_genai.models.builder', None, '__main__')"
)
TEXT = "Every copy between the host and the device has a cause, and a good report names it. "
QUESTIONS = ["What is the capital of France?", "Count from one to ten.", "Why is the sky blue?"]


def minilm_variants(folder: Path) -> dict[str, Path]:
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
    from onnxruntime.transformers.optimizer import optimize_model

    logging.disable(logging.CRITICAL)
    plain = hf_hub_download(MINILM, "onnx/model.onnx")
    names = ["optimised", "optimised, int8", "4 bits", "4 bits, accuracy_level=4"]
    paths = {name: folder / f"minilm_{index}.onnx" for index, name in enumerate(names)}
    if not paths[names[-1]].exists():
        optimize_model(plain, "bert", 12, 384).save_model_to_file(str(paths["optimised"]))
        as_float = {"DefaultTensorType": onnx.TensorProto.FLOAT}
        quantize_dynamic(paths["optimised"], paths["optimised, int8"], extra_options=as_float)
        for name, level in zip(names[2:], [None, 4], strict=True):
            job = MatMulNBitsQuantizer(
                onnx.load(plain), block_size=32, is_symmetric=True, accuracy_level=level
            )
            job.process()
            job.model.save_model_to_file(str(paths[name]))
    return {
        "int8, as published": Path(hf_hub_download(MINILM, "onnx/model_quantized.onnx"))
    } | paths


def open_peer(path: Path | str, threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def open_both(path: Path, threads: int, device: str) -> list[Any]:
    peer = open_peer(path, threads)
    return [onnxopt.Session(path, device=device, threads=threads), peer]


def best_medians(jobs: Sequence[Callable[[], object]], repeat: int) -> list[float]:
    """In milliseconds."""
    best = [float("inf")] * len(jobs)
    for _ in range(5):
        for index, job in enumerate(jobs):
            time.sleep(0.1)  # Until the other runtime's threads have stopped spinning.
            times = []
            for _ in range(repeat + 2):
                start = time.perf_counter()
                job()
                times.append(time.perf_counter() - start)
            best[index] = min(best[index], 1000 * statistics.median(times[2:]))
    return best


def cosine(a: np.ndarray, b: np.ndarray) -> float:
    return float(np.vdot(a, b) / np.linalg.norm(a) / np.linalg.norm(b))


def compare_minilm(folder: Path, device: str) -> bool:
    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    tokens = np.array([tokenizer.encode(TEXT * 9).ids])
    sizes = [(16, 1), (16, 2), (128, 1), (128, 2)]
    print("| MiniLM | cosine |", *(f"{n} tokens, {threads} threads |" for n, threads in sizes))
    print("|---" * (len(sizes) + 2) + "|")
    worst = 1.0
    for name, path in minilm_variants(folder).items():
        cells, least = [], 1.0
        for length, threads in sizes:
            ids = tokens[:, :length]
            inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
            jobs = [partial(each.run, None, inputs) for each in open_both(path, threads, device)]
            least = min(least, cosine(*(job()[0].mean(1) for job in jobs)))
            own, peer = best_medians(jobs, 20)
            cells.append(f"{own:.1f} / {peer:.1f} = {own / peer:.2f} |")
        print(f"| {name} | {least:.5f} |", *cells)
        worst = min(worst, least)
    return worst > 0.99


def greedy(session: Any, prompt: list[int], count: int) -> tuple[list[int], float]:
    """The tokens up to the answer's end, and the median milliseconds of one after the first."""
    caches = [each.name for each in session.get_inputs() if each.name.startswith("past")]
    results = ["logits", *(name.replace("past_key_values", "present") for name in caches)]
    past: list[np.ndarray] = [np.zeros((1, 3, 0, 64), np.float32)] * len(caches)
    tokens, fresh, times = list(prompt), prompt, []
    while len(tokens) < len(prompt) + count and fresh != [2]:
        inputs = {"input_ids": np.array([fresh]), "attention_mask": np.ones((1, len(tokens)), int)}
        start = time.perf_counter()
        logits, *past = session.run(results, inputs | dict(zip(caches, past, strict=True)))
        times.append(time.perf_counter() - start)
        fresh = [int(logits[0, -1].argmax())]
        tokens += fresh
    return tokens[len(prompt) :], 1000 * statistics.median(times[1:])


def build_smol(built: Path, precision: str, *options: str) -> Path:
    if not (built / "model.onnx").exists():
        source = snapshot_download(SMOL, allow_patterns=["*.json", "model.safetensors"])
        flags = ["-i", source, "-o", str(built), "-p", precision, "-e", "cpu"]
        flags += ["-c", str(built.parent), *(["--extra_options", *options] if options else [])]
        command = [sys.executable, "-c", BUILDER, *flags]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode != 0:
            sys.exit(result.stderr[-2000:])
    return built / "model.onnx"


def compare_smol(folder: Path, device: str) -> bool:
    """At accuracy_level=4, the builder's default, ONNX Runtime rounds activations and we do not."""
    tokenizer = Tokenizer.from_file(hf_hub_download(SMOL, "tokenizer.json"))
    agree = True
    for level in (4, 1):
        path = build_smol(folder / f"smol_{level}", "int4", f"accuracy_level={level}")
        sessions = open_both(path, 2, device)
        for question in QUESTIONS:
            chat = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
            (own, own_ms), (peer, peer_ms) = (
                greedy(each, tokenizer.encode(chat).ids, 64) for each in sessions
            )
            same = len(commonprefix([own, peer]))
            print(
                f"SmolLM2, accuracy_level={level}: the first {same} of {len(peer)} tokens agree; "
                f"{own_ms:.1f} / {peer_ms:.1f} ms a token; {tokenizer.decode(own)[:40]!r}"
            )
            agree &= own == peer or level == 4
    return agree


def compare_kokoro(device: str) -> bool:
    path = Path(hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model_quantized.onnx"))
    inputs = {
        "input_ids": np.array([[0, 50, 83, 54, 156, 57, 135, 16, 65, 156, 87, 158, 54, 46, 0]]),
        "style": np.random.default_rng(0).normal(0, 0.1, (1, 256)).astype(np.float32),
        "speed": np.ones(1, np.float32),
    }
    jobs = [partial(each.run, None, inputs) for each in open_both(path, 2, device)]
    own, peer = (job()[0] for job in jobs)
    print(
        f"Kokoro, int8: {own.size} / {peer.size} samples, of loudness {own.std():.4f} / "
        f"{peer.std():.4f}, in {' / '.join(f'{ms:.0f}' for ms in best_medians(jobs, 1))} ms"
    )
    return bool(np.isfinite(own).all())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, default=Path("build/bench"), help="keeps variants")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    args.models.mkdir(parents=True, exist_ok=True)
    print(f"Each pair is onnx-opt / ONNX Runtime {onnxruntime.__version__}; times are in ms.\n")
    results = [
        compare_minilm(args.models, args.device),
        compare_smol(args.models, args.device),
        compare_kokoro(args.device),
    ]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()

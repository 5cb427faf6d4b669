"""Decodes greedily with Llama-3.2-1B's shape, in onnx-opt and in ONNX Runtime's CUDA provider.

Both run the same file, keep the cache in place, replay a captured graph and bring each token to the
host. A row is the mean time of a token in the best of three passes, without the prompt. Needs a
GPU, onnxruntime-gpu, and for the plain export torch and transformers.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import language_models as models
import numpy as np
import onnxruntime

import onnxopt

Step = Callable[[np.ndarray], np.ndarray]  # From new tokens to the next one.
CASES = [(1, 128), (1, 4096), (8, 128)]  # The batch, and the tokens of the prompt.
COUNT = 256
CHECKED = 32  # Steps at which the two must mostly agree, given the same tokens.


def own_conversation(session: onnxopt.Session) -> Step:
    state = session.create_state()
    ones: np.ndarray = np.ones(8 * models.POSITIONS, np.int64)
    length = 0

    def step(tokens: np.ndarray) -> Any:
        nonlocal length
        length += tokens.shape[1]
        mask = ones[: len(tokens) * length].reshape(-1, length)
        return state.run(None, {"input_ids": tokens, "attention_mask": mask})[0]

    return step


class PeerConversations:
    """Of one size. Each address stays fixed, as ONNX Runtime's captured graphs need."""

    def __init__(self, session: Any, batch: int, room: int, graph: int) -> None:
        self.session, self.graph = session, graph
        self.mask: np.ndarray = np.zeros((batch, room), np.int64)
        self.token, self.next = (self.on_gpu(np.zeros((batch, 1), np.int64)) for _ in range(2))
        self.mask_on_gpu = self.on_gpu(self.mask)
        cache: np.ndarray = np.zeros((batch, models.GROUPS, room, models.HEAD), np.float16)
        self.caches = {name: self.on_gpu(cache) for name in models.CACHES}
        self.binding = self.bind(self.token, self.mask_on_gpu)

    @staticmethod
    def on_gpu(array: np.ndarray) -> Any:
        return onnxruntime.OrtValue.ortvalue_from_numpy(array, "cuda", 0)

    def bind(self, tokens: Any, mask: Any) -> Any:
        binding = self.session.io_binding()
        binding.bind_ortvalue_input("input_ids", tokens)
        binding.bind_ortvalue_input("attention_mask", mask)
        binding.bind_ortvalue_output("next", self.next)
        for name, cache in self.caches.items():
            binding.bind_ortvalue_input(f"past_key_values.{name}", cache)
            binding.bind_ortvalue_output(f"present.{name}", cache)
        return binding

    def start(self) -> Step:
        self.mask[:] = length = 0
        directly, replayed = onnxruntime.RunOptions(), onnxruntime.RunOptions()
        directly.add_run_config_entry("gpu_graph_id", "-1")
        replayed.add_run_config_entry("gpu_graph_id", str(self.graph))

        def step(tokens: np.ndarray) -> Any:
            nonlocal length
            self.mask[:, length : length + tokens.shape[1]] = 1
            length += tokens.shape[1]
            if tokens.shape[1] > 1:
                given = self.on_gpu(tokens), self.on_gpu(np.ones_like(tokens))
                self.session.run_with_iobinding(self.bind(*given), directly)
            else:
                self.token.update_inplace(tokens)
                self.mask_on_gpu.update_inplace(self.mask)
                self.session.run_with_iobinding(self.binding, replayed)
            return self.next.numpy()

        return step


def token_time(start: Callable[[], Step], prompt: np.ndarray) -> float:
    """In milliseconds."""
    passes = []
    for _ in range(3):
        step = start()
        token = step(prompt)
        begin = time.perf_counter()
        for _ in range(COUNT):
            token = step(token)
        passes.append((time.perf_counter() - begin) / COUNT * 1e3)
    return min(passes)


def agreement(ours: Step, theirs: Step, prompt: np.ndarray) -> float:
    fed = [
        prompt,
        *np.random.default_rng(1).integers(0, models.WORDS, (CHECKED - 1, len(prompt), 1)),
    ]
    return statistics.fmean((ours(tokens) == theirs(tokens)).mean() for tokens in fed)


def open_ours(path: Path) -> onnxopt.Session:
    return onnxopt.Session(path, device="gpu", state={"past_key_values.*": "present.*"})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, default=Path("build/bench"), help="keeps the files")
    parser.add_argument("--bandwidth", type=float, default=3.35, help="the card's, in TB/s")
    args = parser.parse_args()
    args.models.mkdir(parents=True, exist_ok=True)
    onnxruntime.preload_dlls()
    onnxruntime.set_default_logger_severity(3)
    prompts = [np.random.default_rng(0).integers(0, models.WORDS, case) for case in CASES]

    def row(name: str, bits: int, prompt: np.ndarray, own: float, peer: float, last: str) -> None:
        batch, tokens = prompt.shape
        floor = models.bytes_of_a_step(bits, batch, tokens + COUNT / 2) / args.bandwidth / 1e9
        cells = [name, batch, tokens, f"{own:.3f}", f"{peer:.3f}", f"{peer / own:.2f}"]
        cells += [f"{floor / own:.0%}", f"{floor / peer:.0%}", last]
        print("|", *(f"{cell} |" for cell in cells), flush=True)

    print(
        f"ONNX Runtime {onnxruntime.__version__}; ms a token, and shares of {args.bandwidth} TB/s\n"
    )
    print("| weights | batch | prompt | ours | peer | speed-up | our share | its share | check |")
    print("|---" * 9 + "|")
    least, fused_times = 1.0, []
    for bits in (16, 4):
        path = models.fused_llama(args.models, bits)
        session = open_ours(path)
        provider = ("CUDAExecutionProvider", {"enable_cuda_graph": 1})
        peer = onnxruntime.InferenceSession(path, providers=[provider])
        for graph, prompt in enumerate(prompts, 1):
            theirs = PeerConversations(peer, len(prompt), prompt.shape[1] + COUNT, graph)
            same = agreement(own_conversation(session), theirs.start(), prompt)
            times = (
                token_time(partial(own_conversation, session), prompt),
                token_time(theirs.start, prompt),
            )
            row(
                "fp16" if bits == 16 else "4 bits",
                bits,
                prompt,
                *times,
                f"{same:.0%} of tokens equal",
            )
            least = min(least, same)
            fused_times.append(times)
    session = open_ours(models.plain_llama(args.models))
    for prompt, (fused, peer_time) in zip(prompts, fused_times, strict=False):
        own = token_time(partial(own_conversation, session), prompt)
        row(
            "fp16, plain export", 16, prompt, own, peer_time, f"{own / fused - 1:+.0%} on the first"
        )
    print(f"\nOn {session.device}")
    sys.exit(0 if least >= 0.75 else "the tokens differ by more than rounding explains")


if __name__ == "__main__":
    main()

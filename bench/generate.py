"""Decodes greedily with real weights on the CPU, beside ONNX Runtime's CPU provider.

SmolLM2-135M comes from the builder of onnxruntime-genai, and there ONNX Runtime too keeps the cache
in place. Whisper-tiny is Optimum's merged export, and hears a sentence that Piper speaks. Downloads
about 600 MB. The two take turns, the best of five passes counts, and their tokens must be equal.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download, snapshot_download
from quantized import QUESTIONS, build_smol, open_peer
from tokenizers import Tokenizer

import onnxopt

STATE = {"past_key_values.*": "present.*"}
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
SPOKEN = (
    "ðə kwˈɪk bɹˈaʊn fˈɑːks dʒˈʌmps ˈoʊvɚ ðə lˈeɪzi dˈɑːɡ, "  # noqa: RUF001
    "ænd ðˈɛn ɪt ɹˈʌnz bˈæk hˈoʊm tə slˈiːp ɪn ðə wˈɔːɹm sˈʌn."  # noqa: RUF001
)
Step = Callable[[dict[str, np.ndarray]], np.ndarray]  # From the other inputs to the logits.


def own_steps(session: onnxopt.Session) -> Step:
    state = session.create_state()
    return lambda inputs: state.run(["logits"], inputs)[0]


def empty_caches(session: Any, length: int) -> dict[str, np.ndarray]:
    pasts = [each for each in session.get_inputs() if each.name.startswith("past")]
    return {each.name: np.zeros((1, each.shape[1], length, 64), np.float32) for each in pasts}


def peer_steps_in_place(session: Any) -> Step:
    binding = session.io_binding()
    caches = {
        name: onnxruntime.OrtValue.ortvalue_from_numpy(cache)
        for name, cache in empty_caches(session, 128).items()
    }

    def step(inputs: dict[str, np.ndarray]) -> Any:
        binding.clear_binding_outputs()
        binding.bind_output("logits")
        for name, cache in caches.items():
            binding.bind_ortvalue_input(name, cache)
            binding.bind_ortvalue_output(name.replace("past_key_values", "present"), cache)
        for name, value in inputs.items():
            binding.bind_cpu_input(name, value)
        session.run_with_iobinding(binding)
        return binding.get_outputs()[0].numpy()

    return step


def peer_steps(session: Any) -> Step:
    caches = empty_caches(session, 0)
    wanted = ["logits", *(name.replace("past_key_values", "present") for name in caches)]

    def step(inputs: dict[str, np.ndarray]) -> Any:
        logits, *present = session.run(wanted, inputs | caches)
        caches.update((name, x) for name, x in zip(list(caches), present, strict=True) if x.size)
        return logits

    return step


def greedy(step: Step, prompt: list[int], end: int, more: Callable[[int], Any]) -> list[int]:
    """`more` gives the other inputs, for so many tokens after the prompt."""
    said: list[int] = []
    while len(said) < 64 and said[-1:] != [end]:
        logits = step({"input_ids": np.array([said[-1:] or prompt])} | more(len(said)))
        said.append(int(logits[0, -1].argmax()))
    return said


def chat(start: Callable[[], Step], tokenizer: Tokenizer) -> list[int]:
    def answer(question: str) -> list[int]:
        turn = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
        prompt, end = tokenizer.encode(turn).ids, tokenizer.token_to_id("<|im_end|>")
        return greedy(
            start(), prompt, end, lambda n: {"attention_mask": np.ones((1, len(prompt) + n), int)}
        )

    return [token for question in QUESTIONS for token in answer(question)]


def transcribe(encoder: Any, start: Callable[[], Step], features: np.ndarray) -> list[int]:
    (heard,) = encoder.run(["last_hidden_state"], {"input_features": features})
    prompt, end = [50258, 50259, 50359, 50363], 50257  # English, transcribe, no timestamps.
    return greedy(
        start(),
        prompt,
        end,
        lambda n: {"encoder_hidden_states": heard, "use_cache_branch": np.array([n > 0])},
    )


def speech() -> np.ndarray:
    """At 16 kHz."""
    voice, settings = (hf_hub_download("rhasspy/piper-voices", VOICE + x) for x in ("", ".json"))
    config = json.loads(Path(settings).read_text(encoding="utf-8"))
    ids = [config["phoneme_id_map"][symbol][0] for symbol in "^_" + "_".join(SPOKEN) + "_$"]
    inputs = {"input": [ids], "input_lengths": [len(ids)], "scales": np.array([0, 1, 0], "f")}
    sound = open_peer(voice, 0).run(None, inputs)[0].ravel()
    times = np.arange(0, len(sound), config["audio"]["sample_rate"] / 16000)
    return np.asarray(np.interp(times, np.arange(len(sound)), sound))


def compare(name: str, jobs: list[Callable[[], list[int]]], tokenizer: Tokenizer) -> bool:
    best, said = [float("inf")] * 2, []
    for _ in range(5):
        for index, job in enumerate(jobs):
            time.sleep(0.1)  # Until the other runtime's threads have stopped spinning.
            start = time.perf_counter()
            said.append(job())
            best[index] = min(best[index], time.perf_counter() - start)
    same = all(tokens == said[0] for tokens in said)
    cells = [name, f"{len(said[0])}, {'equal' if same else 'DIFFERENT'}"]
    cells += [f"{best[0] * 1e3:.0f}", f"{best[1] * 1e3:.0f}", f"{best[0] / best[1]:.2f}"]
    print("|", " | ".join([*cells, repr(tokenizer.decode(said[0])[:48])]), "|", flush=True)
    return same


def main() -> None:
    from transformers import WhisperFeatureExtractor

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, default=Path("build/bench"), help="keeps SmolLM2")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    args.models.mkdir(parents=True, exist_ok=True)
    ours = partial(onnxopt.Session, device="cpu", threads=args.threads)
    theirs = partial(open_peer, threads=args.threads)
    smol = build_smol(args.models / "smol_fp32", "fp32")
    files = ["onnx/encoder_model.onnx", "onnx/decoder_model_merged.onnx"]
    whisper = Path(snapshot_download("Xenova/whisper-tiny", allow_patterns=["*.json", *files]))
    extractor = WhisperFeatureExtractor.from_pretrained(whisper)
    features = extractor(speech(), sampling_rate=16000, return_tensors="np").input_features

    print(f"| model | tokens | ms | ONNX Runtime {onnxruntime.__version__} | ratio | text |")
    print("|---" * 6 + "|")
    tokenizer = Tokenizer.from_file(str(smol.with_name("tokenizer.json")))
    starts = partial(own_steps, ours(smol, state=STATE)), partial(peer_steps_in_place, theirs(smol))
    same = compare("SmolLM2-135M", [partial(chat, each, tokenizer) for each in starts], tokenizer)
    encoder, decoder = (whisper / name for name in files)
    jobs: list[Callable[[], list[int]]] = [
        partial(
            transcribe, ours(encoder), partial(own_steps, ours(decoder, state=STATE)), features
        ),
        partial(transcribe, theirs(encoder), partial(peer_steps, theirs(decoder)), features),
    ]
    same &= compare("Whisper-tiny", jobs, Tokenizer.from_file(str(whisper / "tokenizer.json")))
    sys.exit(0 if same else 1)


if __name__ == "__main__":
    main()

"""Counts the Memcpy nodes of models and times them on a provider of ONNX Runtime, before and after
`onnx-opt --target=cuda --opset=auto --emit=plain`.

    python bench/cures.py FOLDER [NAME...] --prepare    # needs environments/copies.yml
    python bench/cures.py FOLDER [NAME...]              # needs onnxruntime-gpu

The first writes each model and its cure into FOLDER. Those that are not published have seeded
random weights. The second times whole runs from host memory to host memory, with up to 8 threads
for the CPU's nodes. The two models take turns, and each one's median counts. The cure is made
without sizes. A row says "declined" if onnx-opt, given that row's sizes, leaves 8-bit nodes on the
CPU. The script fails if the cured model is slower in any other row.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from predictions import memcpy_nodes

ROOT = Path(__file__).resolve().parents[1]
Feeds = dict[str, Any]
THREADS = min(8, os.cpu_count() or 1)
TURNS = 7
SECONDS_A_TURN = 0.06


def sentences(batch: int, length: int) -> Feeds:
    ids = np.random.default_rng(0).integers(1000, 20000, (batch, length))
    return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}


def pictures(batch: int) -> Feeds:
    return {"x": np.random.default_rng(0).standard_normal((batch, 3, 224, 224), np.float32)}


def phonemes(length: int) -> Feeds:
    generator = np.random.default_rng(0)
    return {
        "input_ids": np.pad(generator.integers(43, 69, (1, length - 2)), [(0, 0), (1, 1)]),
        "style": generator.standard_normal((1, 256), np.float32) * 0.2,
        "speed": np.ones(1, np.float32),
    }


def whisper_step(past: int) -> Feeds:
    generator = np.random.default_rng(0)
    feeds: Feeds = {"input_ids": np.array([[1000]]), "use_cache_branch": np.array([True])}
    feeds["encoder_hidden_states"] = generator.standard_normal((1, 1500, 384), np.float32)
    for layer in range(4):
        for side, length in (("decoder", past), ("encoder", 1500)):
            for part in ("key", "value"):
                cache = generator.standard_normal((1, 6, length, 64), np.float32)
                feeds[f"past_key_values.{layer}.{side}.{part}"] = cache
    return feeds


# Each model's inputs, by the sizes that they are made from.
CASES: dict[str, tuple[Callable[..., Feeds], list[tuple[int, ...]]]] = {
    "minilm_int8": (sentences, [(1, 16), (1, 128), (32, 128)]),
    "minilm_fused_int8": (sentences, [(1, 16), (1, 128)]),
    "bert_base_int8": (sentences, [(1, 128), (8, 128)]),
    "whisper_tiny_decoder_int8": (whisper_step, [(32,)]),
    "resnet50_qdq": (pictures, [(1,), (8,)]),
    "resnet50_qdq16": (pictures, [(1,)]),
    "resnet50_operators": (pictures, [(1,), (8,)]),
    "mobilenet_v2_operators": (pictures, [(1,), (8,)]),
    "mobilenet_v2_int8": (pictures, [(1,)]),
    "kokoro_int8": (phonemes, [(16,)]),
}


def spell(sizes: tuple[int, ...]) -> str:
    return "x".join(map(str, sizes))


def write_model(name: str, path: Path) -> None:
    import copy_models as made
    import copy_networks as net
    import torchvision
    import transformers
    from onnxruntime import quantization

    def classifier() -> net.Network:
        model = torchvision.models.get_model(name.rpartition("_")[0])
        x = net.tensor(net.BATCH, 3, 224, 224)
        for _ in range(40):  # Until its batch normalisations know their inputs.
            model(x.value)
        return net.Network(model, {"x": x}, model)

    def bert() -> net.Network:
        model = transformers.BertModel(transformers.BertConfig(attn_implementation="eager"))
        ids = net.tensor(net.BATCH, net.TOKENS, below=net.WORDS)
        inputs = {"input_ids": ids, "attention_mask": ids._replace(value=ids.value * 0 + 1)}
        return net.Network(model, inputs, lambda **given: model(**given).last_hidden_state)

    def int16_qdq(path: Path, sample: Feeds) -> None:
        wide = quantization.QuantType.QUInt16
        quantization.quantize_static(path, path, made.Calibration(sample), activation_type=wide)

    steps = {
        "int8": made.int8_dynamic,
        "qdq": made.int8_qdq,
        "qdq16": int16_qdq,
        "operators": made.int8_operators,
    }
    network = bert if name.startswith("bert") else classifier
    own = made.exported("", network, 17, steps[name.rpartition("_")[2]])
    made.MODELS.get(name, own).write(path)


def prepare(name: str, folder: Path, program: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "model.onnx").exists():
        write_model(name, folder / "draft.onnx")
        (folder / "draft.onnx").rename(folder / "model.onnx")
    command: list[Any] = [program, folder / "model.onnx", "--target=cuda", "--opset=auto"]
    subprocess.run([*command, "-q", "--emit=plain", "-o", folder / "cured.onnx"], check=True)
    names = [each.name for each in onnx.load(folder / "model.onnx").graph.input]
    make_feeds, all_sizes = CASES[name]
    declined = []
    for sizes in all_sizes:
        feeds = make_feeds(*sizes)
        shapes = [f"--shape={each}={spell(feeds[each].shape)}" for each in names]
        done = subprocess.run([*command, *shapes], check=True, capture_output=True, text=True)
        if "quicker on the CPU" in done.stderr:
            declined.append(spell(sizes))
    (folder / "declined.txt").write_text(" ".join(declined))


def open_session(path: Path, provider: str, optimize: bool = True) -> tuple[Any, int]:
    """A session, and the Memcpy nodes that it has."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = THREADS
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = f"{folder}/placed.onnx"
        session = onnxruntime.InferenceSession(path, options, [provider])
        placed = onnx.load(options.optimized_model_filepath, load_external_data=False)
    if session.get_providers()[0] != provider:
        sys.exit(f"this ONNX Runtime cannot open {provider}")
    return session, memcpy_nodes(placed.graph)


def time_in_turns(sessions: list[Any], feeds: Feeds) -> list[float]:
    """Each session's median, in milliseconds."""
    times: list[list[float]] = [[] for _ in sessions]
    for _ in range(TURNS):
        for session, taken in zip(sessions, times, strict=True):
            if not taken or taken[-1] < SECONDS_A_TURN:
                session.run(None, feeds)
            end = time.perf_counter() + SECONDS_A_TURN
            while (start := time.perf_counter()) < end:
                session.run(None, feeds)
                taken.append(time.perf_counter() - start)
    return [statistics.median(taken) * 1e3 for taken in times]


def spectrogram(waveform: Any) -> Any:
    frames = np.lib.stride_tricks.sliding_window_view(waveform.ravel(), 1024)[::256]
    return np.abs(np.fft.rfft(frames * np.hanning(1024)))


def cosine(actual: Any, expected: Any, is_sound: bool) -> str:
    if actual.shape != expected.shape:
        return "another shape"
    if is_sound:  # A last bit of the pitch moves the phase of all that follows.
        actual, expected = spectrogram(actual), spectrogram(expected)
    a, b = actual.ravel().astype(np.float64), expected.ravel().astype(np.float64)
    return f"{a @ b / np.linalg.norm(a) / np.linalg.norm(b):.6f}"


def measure(name: str, folder: Path, provider: str) -> bool:
    """Prints a row for each size. Says whether the cured model was never slower."""
    paths = [folder / "model.onnx", folder / "cured.onnx"]
    unoptimized = [open_session(path, provider, optimize=False)[1] for path in paths]
    sessions, optimized = zip(*(open_session(path, provider) for path in paths), strict=True)
    reference = open_session(paths[0], "CPUExecutionProvider", optimize=False)[0]
    copies = [f"{off}, {on}" for off, on in zip(unoptimized, optimized, strict=True)]
    make_feeds, all_sizes = CASES[name]
    never_slower = True
    for sizes in all_sizes:
        made = make_feeds(*sizes)
        feeds = {each.name: made[each.name] for each in reference.get_inputs()}
        expected = reference.run(None, feeds)[0]
        is_sound = make_feeds is phonemes
        original, cured = (each.run(None, feeds)[0] for each in sessions)
        pairs = [(cured, original), (original, expected), (cured, expected)]
        cosines = [cosine(*pair, is_sound) for pair in pairs]
        before, after = time_in_turns(list(sessions), feeds)
        is_declined = spell(sizes) in (folder / "declined.txt").read_text().split()
        times = [f"{before:.2f}", f"{after:.2f}" + ", declined" * is_declined]
        print(f"| {' | '.join([name, spell(sizes), *copies, *times, *cosines])} |", flush=True)
        never_slower &= is_declined or after <= before
    return never_slower


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__.split("\n\n")[0])
    flags.add_argument("folder", type=Path)
    flags.add_argument("names", nargs="*", metavar="name", help="all models, if none is given")
    flags.add_argument("--prepare", action="store_true", help="write and cure the models")
    flags.add_argument("--program", type=Path, default=ROOT / "build" / "bin" / "onnx-opt")
    flags.add_argument("--provider", default="CUDAExecutionProvider")
    args = flags.parse_args()
    if unknown := [name for name in args.names if name not in CASES]:
        flags.error(f"no such model: {', '.join(unknown)}")
    names = args.names or list(CASES)
    if args.prepare:
        for name in names:
            prepare(name, args.folder / name, args.program)
        return
    print(f"ONNX Runtime {onnxruntime.__version__}, {args.provider}.")
    print("Copies are with its optimisations off and on. The last three columns are cosines.\n")
    print("| model | sizes | copies | cured | ms | cured | cured to original", end=" ")
    print("| original to CPU | cured to CPU |\n" + "|---" * 9 + "|")
    if slower := [name for name in names if not measure(name, args.folder / name, args.provider)]:
        sys.exit(f"slower once cured: {', '.join(slower)}")


if __name__ == "__main__":
    main()

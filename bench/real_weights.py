"""Checks two published models against ONNX Runtime: a sentence encoder and a Piper voice.

Needs huggingface_hub, tokenizers and onnxruntime, and downloads about 150 MB. Further flags, such
as --device=sim, go to onnx-run.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

Inputs = dict[str, np.ndarray]


def sentence_encoder() -> tuple[str, Inputs]:
    repository = "Xenova/all-MiniLM-L6-v2"
    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
    tokenizer.enable_padding()
    sentences = ["A short one.", "Every copy between the host and the device has a cause."]
    encodings = tokenizer.encode_batch(sentences)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    inputs = {
        name: np.array([getattr(encoding, field) for encoding in encodings], np.int64)
        for name, field in fields.items()
    }
    return hf_hub_download(repository, "onnx/model.onnx"), inputs


def piper_voice() -> tuple[str, Inputs]:
    repository = "rhasspy/piper-voices"
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    config = json.loads(Path(hf_hub_download(repository, f"{voice}.json")).read_text())
    # Piper wraps the phonemes in ^ and $, and puts _ after each.
    phonemes = "_".join("^həlˈoʊ wˈɜːld, ðɪs ɪz ɐ tˈɛst.$")
    ids = [number for phoneme in phonemes for number in config["phoneme_id_map"][phoneme]]
    inputs = {
        "input": np.array([ids], np.int64),
        "input_lengths": np.array([len(ids)], np.int64),
        "scales": np.array([0, 1, 0], np.float32),  # With no noise, the voice is deterministic.
    }
    return hf_hub_download(repository, voice), inputs


def agrees(name: str, model: str, inputs: Inputs, command: list[str]) -> bool:
    expected = onnxruntime.InferenceSession(model).run(None, inputs)[0]
    with tempfile.TemporaryDirectory() as folder:
        flags = [f"--output-dir={folder}"]
        for key, array in inputs.items():
            np.save(f"{folder}/{key}.npy", array)
            flags += ["--input", f"{key}={folder}/{key}.npy"]
        subprocess.run([*command, model, *flags], stdout=subprocess.DEVNULL, check=True)
        actual = np.load(f"{folder}/output_0.npy")
    if actual.shape != expected.shape:
        print(f"{name}: shape {actual.shape} instead of {expected.shape}")
        return False
    close = bool(np.allclose(actual, expected, rtol=1e-3, atol=1e-4))
    print(
        f"{name}: {'agrees' if close else 'DIFFERS'}; shape {actual.shape}, largest difference "
        f"{np.abs(actual - expected).max():.1e}, largest value {np.abs(expected).max():.2f}"
    )
    return close


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", default="build/bin/onnx-run")
    args, flags = parser.parse_known_args()
    command = [args.program, *flags]
    results = [
        agrees("all-MiniLM-L6-v2", *sentence_encoder(), command),
        agrees("Piper en_US-ljspeech-medium", *piper_voice(), command),
    ]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()

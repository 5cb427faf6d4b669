"""Transcribes English speech with Whisper, on a GPU if there is one, thirty seconds at a time.

    pip install transformers soundfile soxr
    hf download Xenova/whisper-tiny --local-dir whisper --include '*.json' \\
        --include onnx/encoder_model.onnx --include onnx/decoder_model_merged.onnx
    python transcribe.py whisper speech.wav
"""

import sys
from pathlib import Path

import numpy as np
import soundfile
import soxr
from transformers import WhisperProcessor

import onnxopt

RATE, SECONDS, LONGEST = 16000, 30, 440
PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]


def decode(state: onnxopt.State, heard: np.ndarray, prompt: list[int], end: int) -> list[int]:
    """The first step takes the branch that fills the caches. The others read them."""
    state.reset()
    said: list[int] = []
    while len(said) < LONGEST:
        inputs = {
            "input_ids": np.array([said[-1:] or prompt]),
            "encoder_hidden_states": heard,
            "use_cache_branch": np.array([bool(said)]),
        }
        (logits,) = state.run(["logits"], inputs)
        token = int(logits[0, -1].argmax())
        if token == end:
            break
        said.append(token)
    return said


def main(folder: Path, recording: Path) -> None:
    processor = WhisperProcessor.from_pretrained(folder)
    encoder = onnxopt.Session(folder / "onnx/encoder_model.onnx")
    decoder = onnxopt.Session(
        folder / "onnx/decoder_model_merged.onnx", state={"past_key_values.*": "present.*"}
    )
    state = decoder.create_state()
    *prompt, end = processor.tokenizer.convert_tokens_to_ids([*PROMPT, "<|endoftext|>"])
    channels, rate = soundfile.read(recording, always_2d=True)
    sound = soxr.resample(channels.mean(1), rate, RATE)
    for start in range(0, len(sound), RATE * SECONDS):
        part = sound[start : start + RATE * SECONDS]
        features = processor(part, sampling_rate=RATE, return_tensors="np").input_features
        (heard,) = encoder.run(["last_hidden_state"], {"input_features": features})
        print(processor.decode(decode(state, heard, prompt, end)).strip())


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:])) if len(sys.argv) == 3 else sys.exit(__doc__)

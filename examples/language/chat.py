"""Chats with SmolLM2, on a GPU if there is one. Each line of the standard input is a turn.

    pip install tokenizers onnxruntime-genai onnx_ir torch transformers
    python -m onnxruntime_genai.models.builder -m HuggingFaceTB/SmolLM2-135M-Instruct \\
        -o smol -p fp32 -e cpu
    python chat.py smol

"/undo" takes back the last turn, and "/new" starts afresh.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import onnxopt

LONGEST_ANSWER = 256


def answer(state: onnxopt.State, tokens: list[int], end: int) -> Iterator[int]:
    """Adds `tokens` to the conversation, and yields the likeliest ones that follow."""
    for _ in range(LONGEST_ANSWER):
        mask = np.ones((1, state.length + len(tokens)), np.int64)
        (logits,) = state.run(None, {"input_ids": np.array([tokens]), "attention_mask": mask})
        tokens = [int(logits[0, -1].argmax())]
        if tokens == [end]:
            return
        yield tokens[0]


def main(folder: Path) -> None:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    session = onnxopt.Session(folder / "model.onnx", state={"past_key_values.*": "present.*"})
    state = session.create_state()
    starts: list[int] = []  # Of the turns.
    for line in map(str.strip, sys.stdin):
        if line == "/undo":
            state.truncate(starts.pop() if starts else 0)
        elif line == "/new":
            state.reset()
            starts.clear()
        elif line:
            turn = "<|im_end|>\n" if starts else ""
            turn += f"<|im_start|>user\n{line}<|im_end|>\n<|im_start|>assistant\n"
            starts.append(state.length)
            text, end = DecodeStream(), tokenizer.token_to_id("<|im_end|>")
            for token in answer(state, tokenizer.encode(turn).ids, end):
                print(text.step(tokenizer, token) or "", end="", flush=True)
            print()


if __name__ == "__main__":
    main(Path(sys.argv[1])) if len(sys.argv) == 2 else sys.exit(__doc__)

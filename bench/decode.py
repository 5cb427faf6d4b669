"""Decodes greedily with full-size GPT-2 on a GPU, in onnx-opt and in eager PyTorch.

The weights are random and seeded. Both sides compute in fp32 without TF32, keep the cache on the
device and bring each token to the host. Fails unless the tokens are equal.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

WIDTH, HEADS, VOCABULARY, POSITIONS = 768, 12, 50257, 1024
PASSES = 4  # The first one warms up.


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(WIDTH)
        self.project = nn.Linear(WIDTH, 3 * WIDTH)
        self.merge = nn.Linear(WIDTH, WIDTH)
        self.feed = nn.Sequential(
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, 4 * WIDTH),
            nn.GELU(approximate="tanh"),
            nn.Linear(4 * WIDTH, WIDTH),
        )

    def forward(self, x: Tensor, mask: Tensor, keys: Tensor, values: Tensor) -> list[Tensor]:
        parts = self.project(self.attention_norm(x)).split(WIDTH, dim=2)
        q, k, v = (part.view(1, -1, HEADS, WIDTH // HEADS).transpose(1, 2) for part in parts)
        keys, values = torch.cat([keys, k], 2), torch.cat([values, v], 2)
        mixed = functional.scaled_dot_product_attention(q, keys, values, mask, scale=0.125)
        x = x + self.merge(mixed.transpose(1, 2).reshape(1, -1, WIDTH))
        return [x + self.feed(x), keys, values]


class Gpt2(nn.Module):
    """Maps new tokens and the cache to the likeliest next token and the longer cache."""

    def __init__(self, layers: int) -> None:
        super().__init__()
        self.words = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(POSITIONS, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(layers))
        self.norm = nn.LayerNorm(WIDTH)
        # With GPT-2's own 0.02, an untrained model repeats one token, which would prove little.
        for parameter in self.parameters():
            if parameter.dim() == 2:
                nn.init.normal_(parameter, std=0.06)

    def forward(self, tokens: Tensor, *cache: Tensor) -> tuple[Tensor, ...]:
        past = cache[0].shape[2]
        seen = torch.arange(past + tokens.shape[1], device=tokens.device)
        mask = torch.where(seen[None] <= seen[past:, None], 0.0, -1e9)
        x = self.words(tokens) + self.positions(seen[past:])
        longer = []
        for index, block in enumerate(self.blocks):
            x, *pair = block(x, mask, cache[2 * index], cache[2 * index + 1])
            longer += pair
        logits = functional.linear(self.norm(x[:, -1]), self.words.weight)
        return logits.argmax(1, keepdim=True), *longer


def make_cache(model: Gpt2, length: int, device: str) -> list[Tensor]:
    shape = (1, HEADS, length, WIDTH // HEADS)
    return [torch.zeros(shape, device=device) for _ in range(2 * len(model.blocks))]


def export(model: Gpt2, path: Path) -> None:
    cache = make_cache(model, 3, "cpu")
    pasts = [f"cache_in_{index}" for index in range(len(cache))]
    torch.onnx.export(
        model,
        (torch.zeros(1, 2, dtype=torch.int64), *cache),
        str(path),
        input_names=["tokens", *pasts],
        output_names=["next", *(name.replace("_in_", "_out_") for name in pasts)],
        dynamic_axes={"tokens": {1: "new"}} | {name: {2: "past"} for name in pasts},
        opset_version=20,
        dynamo=False,
    )


@torch.inference_mode()
def decode(model: Gpt2, prompt: list[int], count: int, device: str) -> tuple[list[int], float]:
    start = time.perf_counter()
    tokens, cache = torch.tensor([prompt], device=device), make_cache(model, 0, device)
    result = []
    for _ in range(count):
        tokens, *cache = model(tokens, *cache)
        result.append(int(tokens))
    return result, time.perf_counter() - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", default="build/bin/decode")
    parser.add_argument("--tokens", type=int, default=200)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--model", type=Path, help="keeps the exported file there")
    parser.add_argument("--no-gpu", action="store_true", help="checks the tokens on sim instead")
    arguments = parser.parse_args()
    device = "cpu" if arguments.no_gpu else "cuda"

    torch.manual_seed(0)
    model = Gpt2(arguments.layers).eval()
    prompt = torch.randint(VOCABULARY, (16,)).tolist()
    with tempfile.TemporaryDirectory() as folder:
        path = arguments.model or Path(folder) / "gpt2.onnx"
        export(model, path)
        command = [arguments.program, path, "sim" if arguments.no_gpu else "gpu"]
        command += [str(number) for number in (PASSES, arguments.tokens, *prompt)]
        ours = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    model.to(device)
    passes = [decode(model, prompt, arguments.tokens, device) for _ in range(PASSES)]

    expected = passes[0][0]
    print(f"{ours['device']}, PyTorch {torch.__version__}, {arguments.layers} layers")
    for name, seconds in ("onnx-opt", ours["seconds"]), ("eager", [one[1] for one in passes]):
        milliseconds = statistics.median(seconds[1:]) / arguments.tokens * 1e3
        print(f"{name:9}{milliseconds:6.2f} ms a token")
    same = all(tokens == expected for tokens in ours["tokens"])
    print(f"{len(expected)} tokens, {len(set(expected))} distinct: {'equal' if same else 'DIFFER'}")
    return 0 if same else 1


if __name__ == "__main__":
    sys.exit(main())

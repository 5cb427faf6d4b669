"""PyTorch's side of gpu.py: one process that exports a row, or times it eager or compiled."""

import argparse
import json
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

TOKENS = 128
WARM_UP_RUNS = 10


class Outputs(torch.nn.Module):
    """Gives every model positional inputs and a tuple of outputs."""

    def __init__(self, model: Any, names: list[str]) -> None:
        super().__init__()
        self.model = model
        self.names = names

    def forward(self, *inputs: Any) -> tuple[Any, ...]:
        if not self.names:
            return (self.model(*inputs),)
        return self.model(**dict(zip(self.names, inputs, strict=True))).to_tuple()


def make_model(name: str) -> Outputs:
    """Seeded random weights, with no bias or norm left at a value that would hide a mistake."""
    torch.manual_seed(0)
    if name in ("bert", "vit"):
        import transformers

        if name == "bert":
            bert = transformers.BertModel(transformers.BertConfig())
            model = Outputs(bert, ["input_ids", "attention_mask", "token_type_ids"])
        else:
            vit = transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=1000))
            model = Outputs(vit, ["pixel_values"])
    else:
        import torchvision

        model = Outputs(torchvision.models.get_model(name), [])
    model.requires_grad_(False)
    for key, parameter in model.named_parameters():
        if key.endswith("bias"):
            parameter.normal_(0, 0.05)
        elif parameter.dim() == 1:
            parameter.uniform_(0.8, 1.2)
    norms = [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    for norm in norms:
        # Mostly positive activations keep a random network from amplifying rounding errors.
        norm.weight.uniform_(0.3, 0.6)
        norm.bias.uniform_(0.3, 0.9)
        norm.momentum = 1.0
    if norms:
        model.train()(torch.randn(2, 3, 224, 224))
    return model.eval()


def make_inputs(name: str, batch: int, dtype: Any) -> list[Any]:
    torch.manual_seed(1)
    if name != "bert":
        return [torch.randn(batch, 3, 224, 224).to(dtype)]
    shape = (batch, TOKENS)
    mask = torch.arange(TOKENS) < torch.randint(TOKENS * 3 // 4, TOKENS, (batch, 1))
    return [torch.randint(30522, shape), mask.long(), torch.randint(2, shape)]


def export(model: Any, inputs: list[Any], device: str, folder: Path) -> dict[str, Any]:
    """Writes the model, its inputs, and what the same weights give in full float precision."""
    for index, tensor in enumerate(inputs):
        np.save(folder / f"input_{index}.npy", tensor.numpy())
    inputs = [tensor.to(device) for tensor in inputs]
    names = [f"input_{index}" for index in range(len(inputs))]
    if model.names:
        # The exporter writes the fused operator with invalid types for half precision.
        model.model.set_attn_implementation("eager")
    path = str(folder / "model.onnx")
    torch.onnx.export(model, tuple(inputs), path, input_names=names, opset_version=17, dynamo=False)
    weight_bytes = sum(
        parameter.nbytes
        for module in model.modules()
        if not isinstance(module, torch.nn.Embedding)
        for parameter in module.parameters(recurse=False)
    )
    torch.backends.cudnn.allow_tf32 = False
    with FlopCounterMode(display=False) as counter:
        outputs = model.float()(*(x.float() if x.is_floating_point() else x for x in inputs))
    for index, tensor in enumerate(outputs):
        np.save(folder / f"expected_{index}.npy", tensor.cpu().numpy())
    return {"operations": counter.get_total_flops(), "weight_bytes": weight_bytes}


def make_runner(model: Any, inputs: list[Any], device: str) -> Callable[[], list[Any]]:
    """From pinned input to pinned output. Images are channels-last on the host already."""
    on_gpu = device == "cuda"
    inputs = [x.to(memory_format=torch.channels_last) if x.dim() == 4 else x for x in inputs]
    pinned = [x.pin_memory() if on_gpu else x for x in inputs]
    resident = [x.to(device) for x in pinned]
    results = [torch.empty(y.shape, dtype=y.dtype, pin_memory=on_gpu) for y in model(*resident)]

    def run() -> list[Any]:
        for to, source in zip(resident, pinned, strict=True):
            to.copy_(source, non_blocking=True)
        for to, source in zip(results, model(*resident), strict=True):
            to.copy_(source, non_blocking=True)
        if on_gpu:
            torch.cuda.current_stream().synchronize()
        return results

    return run


def median_us(run: Callable[[], Any], repeats: int) -> float:
    times = []
    for _ in range(WARM_UP_RUNS + repeats):
        start = time.perf_counter()
        run()
        times.append((time.perf_counter() - start) * 1e6)
    return statistics.median(times[WARM_UP_RUNS:])


def reply(message: dict[str, Any]) -> None:
    print("reply", json.dumps(message), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("role", choices=["export", "eager", "compiled"])
    parser.add_argument("model")
    parser.add_argument("dtype", choices=["float32", "float16"])
    parser.add_argument("batch", type=int)
    parser.add_argument("folder", type=Path)
    parser.add_argument("device", choices=["cuda", "cpu"])
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    torch.set_num_threads(2)
    dtype = getattr(torch, args.dtype)
    model = make_model(args.model).to(args.device, dtype)
    inputs = make_inputs(args.model, args.batch, dtype)
    if args.role == "export":
        reply(export(model, inputs, args.device, args.folder) | {"torch": torch.__version__})
        return

    torch.backends.cuda.matmul.allow_tf32 = True
    torch.backends.cudnn.allow_tf32 = True
    torch.backends.cudnn.benchmark = True
    model = model.to(memory_format=torch.channels_last)
    if args.role == "compiled":
        from torch._inductor import config

        config.freezing = True
        model = torch.compile(model, mode="reduce-overhead")
    run = make_runner(model, inputs, args.device)
    for _ in range(3):
        outputs = run()
    for index, tensor in enumerate(outputs):
        np.save(args.folder / f"{args.role}_{index}.npy", tensor.numpy())
    torch.cuda.empty_cache()  # What the search for algorithms took does not count against it.
    reply({})
    reply({"us": median_us(run, int(sys.stdin.readline()))})
    sys.stdin.readline()  # Stays, so that its memory can be read.


if __name__ == "__main__":
    main()

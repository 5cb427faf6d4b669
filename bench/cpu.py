"""Times full-size ResNet-50 and BERT-base on `cpu` against ONNX Runtime, on the same threads.

Needs torch, torchvision, transformers and onnxruntime. The weights are random and seeded. The two
runtimes take turns, and each one's best median counts, so that a busy moment harms neither.
"""

import argparse
import re
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

Inputs = dict[str, np.ndarray]


def export(name: str, inputs: Inputs, path: Path) -> None:
    import torch
    import torchvision
    import transformers

    torch.manual_seed(0)
    if name == "resnet50":
        model = torchvision.models.resnet50()
        axes = {0: "batch"}
    else:
        config = transformers.BertConfig(attn_implementation="eager", return_dict=False)
        model = transformers.BertModel(config)
        axes = {0: "batch", 1: "sequence"}
    torch.onnx.export(
        model.eval(),
        tuple(torch.from_numpy(x) for x in inputs.values()),
        str(path),
        input_names=list(inputs),
        dynamic_axes=dict.fromkeys(inputs, axes),
        opset_version=17,
        dynamo=False,
    )


def make_inputs(name: str, batch: int) -> Inputs:
    random = np.random.default_rng(0)
    if name == "resnet50":
        return {"image": random.standard_normal((batch, 3, 224, 224), np.float32)}
    tokens = random.integers(0, 30000, (batch, 128))
    return {"input_ids": tokens, "attention_mask": np.ones_like(tokens)}


def time_peer(model: Path, inputs: Inputs, threads: int, repeat: int, data: Path) -> float:
    """Returns the median in milliseconds, and leaves the inputs and outputs in `data`."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    for side, arrays in [("input", inputs.values()), ("output", session.run(None, inputs))]:
        for i, array in enumerate(arrays):
            onnx.save_tensor(numpy_helper.from_array(array), data / f"{side}_{i}.pb")
    times = []
    for _ in range(repeat + 3):
        start = time.perf_counter()
        session.run(None, inputs)
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times[3:])


def time_own(program: Path, model: Path, threads: int, repeat: int, data: Path) -> float:
    """Returns the median in milliseconds, after checking the outputs against the peer's."""
    flags = ["--device=cpu", f"--threads={threads}", f"--data={data}", "--check", "--benchmark"]
    command = [str(program), str(model), *flags, f"--repeat={repeat}"]
    text = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return float(re.findall(r"median ([\d.]+) us", text)[0]) / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, default=Path("build/bin/onnx-run"))
    parser.add_argument("--models", type=Path, default=Path("build/bench"), help="keeps exports")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--repeat", type=int, default=20)
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()
    args.models.mkdir(parents=True, exist_ok=True)

    print(f"| model | threads | onnx-run | ONNX Runtime {onnxruntime.__version__} | ratio |")
    print("|---|---|---|---|---|")
    for name in ["resnet50", "bert_base"]:
        model = args.models / f"{name}.onnx"
        inputs = make_inputs(name, args.batch)
        if not model.exists():
            export(name, inputs, model)
        for threads in args.threads:
            peer = own = float("inf")
            with tempfile.TemporaryDirectory() as folder:
                for _ in range(args.turns):
                    data = Path(folder)
                    peer = min(peer, time_peer(model, inputs, threads, args.repeat, data))
                    own = min(own, time_own(args.program, model, threads, args.repeat, data))
            print(f"| {name} | {threads} | {own:.1f} ms | {peer:.1f} ms | {own / peer:.2f} |")


if __name__ == "__main__":
    main()

"""The side of lowering.py that needs ONNX, PyTorch or a peer. Each job is a process of its own."""

import sys
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


def export(name: str, path: str) -> None:
    """Full size, with seeded random weights and dynamic batch and sequence axes."""
    import torch
    import transformers

    class Wrapper(torch.nn.Module):
        def __init__(self, model: Any) -> None:
            super().__init__()
            self.model = model

        def forward(self, ids: Any, mask: Any) -> Any:
            if name == "GPT-2":  # The library's own causal mask cannot be traced.
                steps = torch.arange(ids.shape[1])
                visible = (steps[:, None] >= steps) & mask[:, None, None, :].bool()
                mask = torch.where(visible, 0.0, -1e9)
            return self.model(input_ids=ids, attention_mask=mask)[0]

    torch.manual_seed(0)
    model: Any
    if name == "BERT-base":
        model = transformers.BertModel(transformers.BertConfig(attn_implementation="eager"))
    else:
        config = transformers.GPT2Config(use_cache=False, attn_implementation="eager")
        model = transformers.GPT2LMHeadModel(config)
    # The exporter merges equal weights, which a trained model does not have.
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.01)
    ids = torch.randint(1000, (2, 16))
    names = ["input_ids", "attention_mask"]
    torch.onnx.export(
        Wrapper(model).eval(),
        (ids, torch.ones_like(ids)),
        path,
        input_names=names,
        dynamic_axes={name: {0: "batch", 1: "sequence"} for name in names},
        opset_version=17,
        dynamo=False,
    )


def save(path: str, nodes: list[Any], weights: list[Any], width: int) -> None:
    def declare(name: str) -> Any:
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", width])

    graph = helper.make_graph(nodes, "g", [declare("v0")], [declare(nodes[-1].output[0])], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)]), path)


def make_heavy(gigabytes: str, path: str) -> None:
    """Matrix products whose weights are external."""
    width = 4096
    matrix = np.random.default_rng(0).standard_normal((width, width), np.float32)
    data = Path(f"{path}.data")
    nodes, weights = [], []
    with data.open("wb") as file:
        for i in range(int(float(gigabytes) * 1e9 / matrix.nbytes) + 1):
            weight = TensorProto(name=f"w{i}", data_type=TensorProto.FLOAT, dims=matrix.shape)
            weight.data_location = TensorProto.EXTERNAL
            place = {"location": data.name, "offset": file.tell(), "length": matrix.nbytes}
            for key, value in place.items():
                weight.external_data.add(key=key, value=str(value))
            file.write(matrix.data)
            weights.append(weight)
            nodes.append(helper.make_node("MatMul", [f"v{i}", weight.name], [f"v{i + 1}"]))
    save(path, nodes, weights, width)


def make_long(count: str, matrices: str, path: str) -> None:
    """Residual blocks of ten nodes, each with something to simplify, to fuse and to copy.

    Their matrices are "shared", or each block has its "own".
    """
    nodes = []
    blocks = int(count) // 10
    names = [f"w{block}" for block in range(blocks if matrices == "own" else 1)]
    for block in range(blocks):
        x = f"v{block}"
        a, b, c, d, e, f, g, h, i = (f"{x}{letter}" for letter in "abcdefghi")
        for op, inputs, output in [
            ("MatMul", [x, names[block % len(names)]], a),
            ("Add", [a, "bias"], b),
            ("Relu", [b], c),
            ("Shape", [c], d),
            ("Reshape", [c, d], e),
            ("Softmax", [e], f),
            ("Sigmoid", [x], g),
            ("Mul", [f, g], h),
            ("Tanh", [h], i),
            ("Add", [i, x], f"v{block + 1}"),
        ]:
            nodes.append(helper.make_node(op, inputs, [output], name=f"{output}_node"))
    weights = [
        numpy_helper.from_array(np.full((64, 64), index + 1, np.float32), name)
        for index, name in enumerate(names)
    ]
    save(path, nodes, [*weights, numpy_helper.from_array(np.ones(64, np.float32), "bias")], 64)


def slim(source: str, output: str) -> None:
    import onnxslim

    start = time.perf_counter()
    onnx.save(onnxslim.slim(onnx.load(source)), output)
    print(time.perf_counter() - start)


def optimise(source: str, output: str) -> None:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = output
    options.log_severity_level = 3
    start = time.perf_counter()
    onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    print(time.perf_counter() - start)


def count_nodes(path: str) -> None:
    def count(graph: onnx.GraphProto) -> int:
        nested = (a.g for node in graph.node for a in node.attribute if a.HasField("g"))
        return len(graph.node) + sum(map(count, nested))

    print(count(onnx.load(path, load_external_data=False).graph))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    JOBS: list[Any] = [export, make_heavy, make_long, slim, optimise, count_nodes]
    {job.__name__: job for job in JOBS}[sys.argv[1]](*sys.argv[2:])

"""Full-size models with seeded random weights, for the benchmarks of changing shapes."""

import warnings
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


class Shape(NamedTuple):
    width: int
    hidden: int
    layers: int
    heads: int
    groups: int
    head: int
    words: int


def cache_names(layers: int) -> list[str]:
    return [f"{layer}.{part}" for layer in range(layers) for part in ("key", "value")]


LLAMA_1B = Shape(2048, 8192, 16, 32, 8, 64, 128256)  # Llama-3.2-1B's.
MISTRAL_7B = Shape(4096, 14336, 32, 32, 8, 128, 32000)
WIDTH, HIDDEN, LAYERS, HEADS, GROUPS, HEAD, WORDS = LLAMA_1B
POSITIONS = 8192
BLOCK = 32  # The 4-bit weights that share a scale.
CACHES = cache_names(LAYERS)
CONTRIB = {"GroupQueryAttention", "MatMulNBits", "SkipSimplifiedLayerNormalization"}


def bytes_of_a_step(bits: int, batch: int, tokens: float) -> float:
    """What a step must read: each product's weights, and the cache."""
    layer = WIDTH * (2 * WIDTH + 2 * GROUPS * HEAD + 3 * HIDDEN)
    each = 2 if bits == 16 else 1 / 2 + 2 / BLOCK
    cache = len(CACHES) * batch * GROUPS * HEAD * 2 * tokens
    return (LAYERS * layer + WIDTH * WORDS) * each + cache


class LlamaWriter:
    """The graph that onnxruntime-genai's builder writes, and then the likeliest next token."""

    def __init__(self, data: BinaryIO, bits: int, shape: Shape) -> None:
        self.data, self.bits, self.shape = data, bits, shape
        self.random = np.random.default_rng(0)
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[TensorProto] = []

    def weight(self, array: np.ndarray) -> str:
        name = f"weight{len(self.weights)}"
        if array.size < self.shape.width:
            self.weights.append(numpy_helper.from_array(array, name))
            return name
        tensor = TensorProto(name=name, dims=array.shape, data_location=TensorProto.EXTERNAL)
        tensor.data_type = helper.np_dtype_to_tensor_dtype(array.dtype)
        place = Path(self.data.name).name, self.data.tell(), array.nbytes
        for key, value in zip(("location", "offset", "length"), place, strict=True):
            tensor.external_data.add(key=key, value=str(value))
        self.data.write(array.data)
        self.weights.append(tensor)
        return name

    def noise(self, *shape: int, spread: float, mean: float = 0) -> str:
        # Drawing every number would take longer than the benchmark. The period is a prime.
        drawn = self.random.normal(mean, spread, 1_000_003).astype(np.float16)
        return self.weight(np.resize(drawn, shape))

    def node(self, op: str, *inputs: Any, outputs: list[str] | None = None, **more: Any) -> str:
        names = [x if isinstance(x, str) else self.weight(np.array(x)) for x in inputs]
        outputs = outputs or [f"value{len(self.nodes)}"]
        domain = "com.microsoft" if op in CONTRIB else ""
        self.nodes.append(helper.make_node(op, names, outputs, domain=domain, **more))
        return outputs[0]

    def linear(self, x: str, depth: int, columns: int) -> str:
        if self.bits == 16:
            return self.node("MatMul", x, self.noise(depth, columns, spread=0.02))
        pairs = self.random.integers(1, 16, (2, 1_000_003), np.uint8)
        levels: np.ndarray = np.resize(
            pairs[0] << 4 | pairs[1], (columns, depth // BLOCK, BLOCK // 2)
        )
        scales = self.noise(columns, depth // BLOCK, spread=0.005)
        sizes = {"K": depth, "N": columns, "bits": 4, "block_size": BLOCK}
        return self.node("MatMulNBits", x, self.weight(levels), scales, outputs=None, **sizes)

    def add_and_norm(self, x: str, change: str) -> tuple[str, str]:
        outputs = [f"normal{len(self.nodes)}", "", "", f"sum{len(self.nodes)}"]
        scale = self.noise(self.shape.width, spread=0.1, mean=1)
        self.node(
            "SkipSimplifiedLayerNormalization", x, change, scale, outputs=outputs, epsilon=1e-5
        )
        return outputs[3], outputs[0]

    def model(self, with_logits: bool = False) -> onnx.ModelProto:
        node = self.node
        width, hidden, layers, heads, groups, head, words = self.shape
        names = cache_names(layers)
        last = node("Sub", node("ReduceSum", "attention_mask", [1], keepdims=0), 1)
        total = node("Gather", node("Shape", "attention_mask"), 1)
        shared = [node("Cast", count, to=TensorProto.INT32) for count in (last, total)]
        angles = np.outer(np.arange(POSITIONS), 5e5 ** -np.arange(0, 1, 2 / head))
        shared += [self.weight(turn(angles).astype(np.float16)) for turn in (np.cos, np.sin)]
        x = node("Gather", self.noise(words, width, spread=1), "input_ids")
        y = node(
            "SimplifiedLayerNormalization", x, self.noise(width, spread=0.1, mean=1), epsilon=1e-5
        )
        for layer in range(layers):
            pair = names[2 * layer : 2 * layer + 2]
            y = node(
                "GroupQueryAttention",
                self.linear(y, width, (heads + 2 * groups) * head),
                *["", "", *(f"past_key_values.{name}" for name in pair), *shared],
                outputs=[f"attended{layer}", *(f"present.{name}" for name in pair)],
                num_heads=heads,
                kv_num_heads=groups,
                do_rotary=1,
            )
            x, y = self.add_and_norm(x, self.linear(y, width, width))
            gate, up = (self.linear(y, width, hidden) for _ in range(2))
            y = node("Mul", node("Mul", gate, node("Sigmoid", gate)), up)
            x, y = self.add_and_norm(x, self.linear(y, hidden, width))
        logits = self.linear(node("Slice", y, [-1], [POSITIONS], [1]), width, words)
        node("ArgMax", logits, outputs=["next"], axis=2, keepdims=0)

        declare = helper.make_tensor_value_info

        def caches(prefix: str, length: str) -> list[onnx.ValueInfoProto]:
            shape: list[str | int] = ["batch", groups, length, head]
            return [declare(f"{prefix}.{name}", TensorProto.FLOAT16, shape) for name in names]

        inputs = [declare("input_ids", TensorProto.INT64, ["batch", "new"])]
        inputs += [declare("attention_mask", TensorProto.INT64, ["batch", "total"])]
        inputs += caches("past_key_values", "past")
        outputs = [declare("next", TensorProto.INT64, ["batch", 1]), *caches("present", "kept")]
        if with_logits:
            outputs.insert(1, declare(logits, TensorProto.FLOAT16, ["batch", 1, words]))
        graph = helper.make_graph(self.nodes, "llama", inputs, outputs, self.weights)
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, ir_version=10, opset_imports=opsets)


def fused_llama(folder: Path, bits: int) -> Path:
    path = folder / f"llama_{bits}.onnx"
    if not path.exists():
        with path.with_suffix(".data").open("wb") as data:
            onnx.save(LlamaWriter(data, bits, LLAMA_1B).model(), path)
    return path


def export(module: Any, path: Path, inputs: dict[str, Any], axes: Any, outputs: list[str]) -> None:
    import torch

    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            path,
            input_names=[name for key in inputs for name in key.split()],
            output_names=outputs,
            dynamic_shapes=axes,
            opset_version=18,
            dynamo=True,
            verbose=False,
        )


def plain_llama(folder: Path) -> Path:
    """The model of transformers, through PyTorch's exporter."""
    path = folder / "llama_plain.onnx"
    if path.exists():
        return path
    import torch
    import transformers

    class Step(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            config = transformers.LlamaConfig(
                vocab_size=WORDS,
                hidden_size=WIDTH,
                intermediate_size=HIDDEN,
                num_hidden_layers=LAYERS,
                num_attention_heads=HEADS,
                num_key_value_heads=GROUPS,
                max_position_embeddings=POSITIONS,
            )
            self.model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16)

        def forward(self, ids: Any, mask: Any, past: list[Any]) -> Any:
            cache = transformers.DynamicCache()
            for layer in range(LAYERS):
                cache.update(past[2 * layer], past[2 * layer + 1], layer)
            result = self.model(ids, mask, past_key_values=cache, logits_to_keep=1)
            present = [part for layer in cache.layers for part in (layer.keys, layer.values)]
            return result.logits.argmax(2), *present

    torch.manual_seed(0)
    inputs = {
        "input_ids": torch.ones(2, 3, dtype=torch.int64),
        "attention_mask": torch.ones(2, 8, dtype=torch.int64),
        " ".join(f"past_key_values.{name}" for name in CACHES): [
            torch.zeros(2, GROUPS, 5, HEAD, dtype=torch.float16) for _ in CACHES
        ],
    }
    axes = {0: "batch", 1: "new"}, {0: "batch", 1: "total"}, [{0: "batch", 2: "past"}] * len(CACHES)
    export(Step(), path, inputs, axes, ["next", *(f"present.{name}" for name in CACHES)])
    return path


def bert(folder: Path) -> Path:
    """BERT-base of transformers in float16, to its pooled result."""
    path = folder / "bert.onnx"
    if path.exists():
        return path
    import torch
    import transformers

    class Pooled(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = transformers.BertModel(transformers.BertConfig()).half()

        def forward(self, ids: Any, mask: Any) -> Any:
            return self.model(ids, mask).pooler_output

    torch.manual_seed(0)
    inputs = {name: torch.ones(2, 9, dtype=torch.int64) for name in ("input_ids", "attention_mask")}
    export(Pooled(), path, inputs, ({0: "batch", 1: "length"},) * 2, ["pooled"])
    return path

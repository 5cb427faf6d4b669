"""Compares the CPU kernels with ONNX Runtime where ONNX's operator cases do not reach.

Those cases are tiny, float and of the newest opset. These are large enough for threads, blocks and
oneDNN, of other element types, empty, or of old opsets. Each test is one model of unrelated nodes.
"""

import itertools
import tempfile
import unittest
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from batch import ML, RANDOM, Batch, BatchTest, Weight, floats, ints, real, whole, words
from onnx import TensorProto, helper, numpy_helper


def stumps(prefix: str, targets: list[int], weights: Any) -> dict[str, Any]:
    """Three trees of one branch each, whose six leaves vote for `targets`."""
    return {
        "domain": ML,
        "nodes_treeids": [0, 0, 0, 1, 1, 1, 2, 2, 2],
        "nodes_nodeids": [0, 1, 2] * 3,
        "nodes_featureids": [0, 0, 0, 1, 0, 0, 2, 0, 0],
        "nodes_modes": [m for t in ["LEQ", "GT", "LT"] for m in [f"BRANCH_{t}", "LEAF", "LEAF"]],
        "nodes_values": [0.25] * 9,
        "nodes_truenodeids": [1, 0, 0] * 3,
        "nodes_falsenodeids": [2, 0, 0] * 3,
        "nodes_missing_value_tracks_true": [1] + [0] * 8,
        f"{prefix}_treeids": [0, 0, 1, 1, 2, 2],
        f"{prefix}_nodeids": [1, 2] * 3,
        f"{prefix}_ids": targets,
        f"{prefix}_weights": weights,
    }


class CpuKernelsTest(BatchTest):
    def test_unary_functions_over_their_range(self) -> None:
        batch = Batch(22)
        x = np.concatenate([real(70001) * 3, np.linspace(-80, 80, 999, dtype=np.float32)])
        smooth = "Exp Tanh Erf Sigmoid Gelu Softplus Mish Elu Selu Celu HardSwish Softsign"
        for op in [*smooth.split(), "Round", "Sign", "Relu", "LeakyRelu"]:
            batch.add(op, x)
        batch.add("Gelu", x, approximate="tanh")
        for op in ["Exp", "Tanh", "Sigmoid", "Abs", "Neg", "IsNaN", "IsInf"]:
            batch.add(op, floats(np.inf, -np.inf, np.nan, 0, 100, -100, 1e30, -1e30))
        self.check(batch, rtol=1e-5, atol=1e-6)

    def test_broadcasting(self) -> None:
        batch = Batch(18)
        pairs = [
            ((3, 170, 301), (301,)),
            ((3, 1, 1100), (70, 1)),
            ((2, 600, 1, 3), (1, 600, 40, 1)),
            ((), (513,)),
            ((2, 0, 3), (1, 3)),
        ]
        for (a, b), dtype in itertools.product(pairs, [np.float32, np.float64, np.int32]):
            x, y = whole(-99, 99, *a, dtype=dtype), whole(1, 9, *b, dtype=dtype)
            for op in ["Sub", "Div", "Less", "Max"]:
                batch.add(op, x, y)
            batch.add("Mod", x, -y, fmod=int(dtype != np.int32))
            batch.add("Where", whole(0, 2, *b, dtype=bool), x, y)
        batch.add("Sum", real(5, 1), real(700), real(2, 1, 1), real(2, 5, 700))
        batch.add("Mean", real(5, 1), real(700), real(2, 1, 1))
        batch.add("PRelu", real(2, 3, 40, 40), real(3, 1, 1))
        batch.add("Clip", whole(-9, 9, 999), None, np.int64(3))
        for exponent in [2, 3, 0.5, -1]:
            batch.add("Pow", np.abs(real(999)), np.float32(exponent))
        self.check(batch)

    def test_casts(self) -> None:
        batch = Batch(19)
        names = "FLOAT DOUBLE FLOAT16 INT8 UINT8 INT16 UINT16 INT32 UINT32 INT64 UINT64 BOOL"
        types = [getattr(TensorProto, name) for name in names.split()]
        for source, target in itertools.product(types, types):
            x = (RANDOM.random(1031) * 120).astype(helper.tensor_dtype_to_np_dtype(source))
            batch.add("Cast", x, to=target)
        batch.add("Cast", whole(-(2**40), 2**40, 99), to=TensorProto.INT16)
        batch.add("Cast", np.exp(real(99999) * 6), to=TensorProto.FLOAT16)
        batch.add("Cast", whole(-999, 999, 9), to=TensorProto.STRING)
        batch.add("Cast", np.array(["1.5", "-INF", "2e3"], object), to=TensorProto.FLOAT)
        self.check(batch, rtol=0, atol=0)

    def test_movement(self) -> None:
        batch = Batch(19)
        for order in itertools.permutations(range(3)):
            batch.add("Transpose", real(35, 67, 41), perm=order)
        for dtype in [np.uint8, np.float16, np.int64, str]:
            x = whole(0, 99, 4, 37, 45).astype(dtype).astype(object if dtype is str else dtype)
            batch.add("Transpose", x, perm=[2, 0, 1])
            batch.add("Slice", x, ints(-1, 3), ints(-99, 40), ints(2, 1), ints(-3, 2))
            batch.add("Concat", x, x[:, :0], x[:, :5], axis=1)
            batch.add("Split", x, ints(1, 0, 44), axis=2, outputs=3)
            batch.add("Tile", x[:2, :3], ints(2, 1, 3))
            batch.add("Expand", x[:, :1], ints(2, 1, 3, 1))
            batch.add("Gather", x, whole(-45, 45, 2, 3), axis=2)
            batch.add("GatherElements", x, whole(-37, 37, 3, 50, 7), axis=1)
            batch.add("GatherND", x, whole(0, 37, 4, 5, 1), batch_dims=1)
            batch.add("ScatterND", x, ints([1, 2], [3, -1]), x[0, :2])
            batch.add("Compress", x, whole(0, 2, 30, dtype=bool), axis=1)
        for mode in ["constant", "reflect", "edge", "wrap"]:
            batch.add("Pad", real(3, 9, 8), ints(0, 2, 3, 1, 4, 0), mode=mode)
        batch.add("Pad", real(3, 9, 8), ints(0, -2, 3, 1, 4, -1), np.float32(7))
        batch.add("Pad", real(0, 3), ints(1, 0, 1, 0))
        batch.add("ScatterElements", real(4, 5), whole(0, 4, 9, 5), real(9, 5), reduction="add")
        batch.add("NonZero", whole(0, 2, 3, 4, 5))
        batch.add("OneHot", whole(-9, 9, 3, 4), np.int64(6), floats(2, 5), axis=1)
        self.check(batch)

    def test_reductions(self) -> None:
        batch = Batch(18)
        kinds = "Sum Mean Max Min L1 L2 SumSquare LogSumExp".split()
        for kind, axes in itertools.product(kinds, [(0,), (1,), (2,), (0, 2), (1, 2), ()]):
            batch.add(f"Reduce{kind}", real(9, 130, 67), Weight(ints(*axes)), keepdims=0)
        for kind in ["Sum", "Mean", "Max", "Min", "Prod"]:
            batch.add(f"Reduce{kind}", whole(-3, 4, 5, 19, dtype=np.int32), Weight(ints(1)))
        for axis in range(3):
            x = whole(0, 30, 9, 130, 67, dtype=np.float32)
            batch.add("ArgMax", x, axis=axis, select_last_index=axis % 2)
            batch.add("TopK", x, ints(5), axis=axis, largest=axis % 2, outputs=2)
            batch.add("CumSum", x, np.int64(axis), reverse=1, exclusive=axis % 2)
            batch.add("Softmax", x, axis=axis)
            batch.add("LogSoftmax", x, axis=axis)
        self.check(batch, atol=2e-4)

    def test_normalizations(self) -> None:
        batch = Batch(23)
        x = real(3, 12, 33, 70) + 2
        batch.add("LayerNormalization", x, real(70), real(70), outputs=3)
        batch.add("LayerNormalization", x, real(33, 70), axis=2)
        batch.add("RMSNormalization", x, real(70))
        batch.add("InstanceNormalization", x, real(12), real(12))
        batch.add("GroupNormalization", x, real(12), real(12), num_groups=4)
        batch.add("BatchNormalization", x, real(12), real(12), real(12), np.abs(real(12)))
        batch.add("LRN", x, size=5, alpha=0.1)
        batch.add("LpNormalization", x, axis=1, p=1)
        self.check(batch, atol=1e-4)

    def test_products(self) -> None:
        batch = Batch(18)
        shapes = [
            ((2, 37, 300), (300, 170)),
            ((300,), (300, 170)),
            ((0, 300), (300, 170)),
            ((3, 1, 20, 33), (4, 33, 19)),
            ((40, 33), (2, 33, 19)),
            ((5, 7, 33), (33,)),
            ((4, 0), (0, 3)),
        ]
        for a, b in shapes:
            batch.add("MatMul", real(*a), real(*b))
            batch.add("MatMul", real(*a), Weight(real(*b)))
            batch.add("MatMul", whole(-9, 9, *a), whole(-9, 9, *b))
        for c, beta in itertools.product([(170,), (37, 1), (37, 170), ()], [1.0, 0.5]):
            batch.add("Gemm", real(37, 300), Weight(real(170, 300)), real(*c), transB=1, beta=beta)
            batch.add("Gemm", real(30, 37), real(30, 170), real(*c), transA=1, alpha=beta)
        batch.add("Einsum", real(2, 3, 9, 8), real(2, 3, 7, 8), equation="bhqd,bhkd->bqhk")
        batch.add("Einsum", real(4, 5), real(5, 6), real(6, 4), equation="ij,jk,kl->li")
        batch.add("Einsum", real(3, 4, 4), real(1, 5), equation="...ii,...j->...")
        self.check(batch, atol=1e-4)

    def test_windows(self) -> None:
        batch = Batch(19)
        convolutions: list[Any] = [
            ((2, 16, 30, 31), (24, 16, 3, 3), {"pads": [1, 0, 2, 1], "strides": [2, 1]}),
            ((1, 3, 64, 64), (8, 3, 7, 7), {"auto_pad": "SAME_LOWER", "strides": [2, 2]}),
            ((2, 32, 28, 28), (32, 1, 3, 3), {"group": 32, "pads": [1] * 4}),
            ((1, 32, 20, 20), (48, 8, 3, 2), {"group": 4, "dilations": [2, 3]}),
            ((1, 64, 14, 14), (32, 64, 1, 1), {}),
            ((1, 2, 5, 5), (3, 2, 1, 1), {"pads": [2, 2, 2, 2], "strides": [2, 2]}),
            ((2, 20, 500), (20, 20, 5), {"dilations": [3], "pads": [6, 6]}),
            ((1, 4, 9, 10, 11), (8, 4, 3, 3, 3), {"pads": [1] * 6}),
            ((0, 4, 9, 9), (8, 4, 3, 3), {}),
        ]
        for x, w, attributes in convolutions:
            batch.add("Conv", real(*x), Weight(real(*w)), real(w[0]), **attributes)
            batch.add("Conv", real(*x), real(*w), **attributes)
        batch.add(
            "ConvTranspose", real(2, 8, 99), real(8, 4, 16), real(4), strides=[8], pads=[4, 4]
        )
        batch.add(
            "ConvTranspose",
            real(2, 6, 9, 8),
            real(6, 2, 3, 3),
            real(6),
            group=3,
            strides=[2, 3],
            dilations=[2, 1],
            output_padding=[1, 2],
        )
        for stride, ceil in itertools.product([1, 2, 3], [0, 1]):
            window: Any = {"kernel_shape": [3, 4], "strides": [2, stride], "pads": [1, 2, 1, 0]}
            x = real(2, 9, 40, 71)
            batch.add("MaxPool", x, ceil_mode=ceil, **window)
            batch.add("MaxPool", x, storage_order=ceil, outputs=2, **window)
            batch.add("AveragePool", x, ceil_mode=ceil, count_include_pad=stride % 2, **window)
        batch.add("MaxPool", whole(0, 255, 1, 2, 9, 9, dtype=np.uint8), kernel_shape=[2, 2])
        values, places = real(1, 1, 2, 2), ints([[[1, 8], [15, 13]]])
        unpooled = Weight(ints(1, 1, 5, 5))
        batch.add("MaxUnpool", values, places, unpooled, kernel_shape=[2, 2], strides=[2, 2])
        batch.add("GlobalLpPool", real(2, 3, 4, 5), p=3)
        self.check(batch, atol=1e-4)

    def test_chains_of_convolutions(self) -> None:
        batch = Batch(20)

        def convolve(x: Any, kernel: list[int], groups: int) -> str:
            weights = Weight(real(24, 24 // groups, *kernel) / 8)
            pads = [size // 2 for size in kernel] * 2
            return batch.add("Conv", x, weights, Weight(real(24)), group=groups, pads=pads)

        activations = "Relu LeakyRelu Sigmoid Tanh HardSigmoid HardSwish Gelu Clip Softsign".split()
        shapes = itertools.cycle([((19, 23), [3, 3]), ((501,), [3]), ((7, 8, 9), [1, 1, 3])])
        for op, (image, kernel) in zip(activations, shapes, strict=False):
            bounds = [Weight(np.float32(b)) for b in (-1, 2)] if op == "Clip" else []
            x = batch.add(op, convolve(real(2, 24, *image), kernel, 1), *bounds)
            y = batch.add("Add", convolve(x, kernel, 24), convolve(x, kernel, 2))
            y = batch.add(op, y, *bounds)
            y = batch.add("Add", y, batch.add(op, convolve(y, kernel, 1), *bounds))
            batch.add("Add", convolve(y, kernel, 1), real(2, 24, *image))
            batch.add("Add", convolve(x, kernel, 1), real(24, *image))
        self.check(batch, atol=1e-4)

    def test_half_precision(self) -> None:
        batch = Batch(18)

        def half(*shape: int) -> Any:
            return real(*shape, dtype=np.float16)

        batch.add("Add", half(3, 700), half(700))
        batch.add("Softmax", half(3, 700))
        batch.add("MatMul", half(9, 300), Weight(half(300, 170)))
        batch.add("Conv", half(1, 16, 20, 20), Weight(half(16, 16, 3, 3)), half(16))
        batch.add("ReduceMean", half(3, 70000), Weight(ints(1)))
        self.check(batch, rtol=1e-3, atol=1e-4)

    def test_quantised(self) -> None:
        batch = Batch(21)

        def levels(*shape: int) -> Any:
            return whole(0, 256, *shape, dtype=np.uint8)

        def scales(*shape: int) -> Any:
            return np.exp2(whole(-7, -4, *shape)).astype(np.float32)

        for shape, attributes in [((), {}), ((7,), {}), ((3, 3, 90), {"block_size": 3})]:
            parameters = [scales(*shape), levels(*shape)]
            batch.add("QuantizeLinear", real(3, 7, 90) * 3, *parameters, **attributes)
            batch.add("DequantizeLinear", levels(3, 7, 90), *parameters, **attributes)
        batch.add("DynamicQuantizeLinear", real(9, 99), outputs=3)
        batch.add("DynamicQuantizeLinear", np.zeros(4, np.float32), outputs=3)
        batch.add("MatMulInteger", levels(2, 9, 700), levels(700, 33), levels(), levels(33))
        batch.add(
            "MatMulInteger", np.full((2, 999), 255, np.uint8), np.full((999, 3), 255, np.uint8)
        )
        batch.add("ConvInteger", levels(2, 6, 9, 9), levels(4, 3, 3, 3), levels(), group=2)
        x = [levels(2, 6, 9, 9), scales(), levels()]
        w = [levels(4, 6, 3, 3), scales(4), np.full(4, 120, np.uint8)]
        y = [np.float32(0.5), levels()]
        batch.add("QLinearConv", *x, *w, *y, whole(-999, 999, 4, dtype=np.int32), pads=[1] * 4)
        batch.add("QLinearMatMul", *x, levels(9, 5), scales(5), levels(5), *y)
        self.check(batch)

    def test_sampling(self) -> None:
        batch = Batch(20)
        x = real(2, 3, 14, 19)
        transforms = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
        for mode, transform in itertools.product(["nearest", "linear", "cubic"], transforms):
            attributes: Any = {"mode": mode, "coordinate_transformation_mode": transform}
            batch.add("Resize", x, None, Weight(floats(1, 1, 1.7, 0.6)), **attributes)
            batch.add("Resize", x, None, None, ints(2, 3, 1, 40), **attributes)
        batch.add("Resize", x, None, None, ints(2, 3, 5, 6), mode="linear", antialias=1)
        for mode, padding, corners in itertools.product(
            ["nearest", "linear", "cubic"], ["zeros", "border", "reflection"], [0, 1]
        ):
            grid = real(2, 5, 6, 2)
            batch.add("GridSample", x, grid, mode=mode, padding_mode=padding, align_corners=corners)
        corners = np.sort(whole(-2, 22, 9, 2, 2), axis=1).reshape(9, 4).astype(np.float32)
        owners = whole(0, 2, 9)
        for mode in ["avg", "max"]:
            batch.add("RoiAlign", x, corners, owners, mode=mode, output_height=3, output_width=2)
        regions = np.concatenate([owners[:, None].astype(np.float32), corners], axis=1)
        batch.add("MaxRoiPool", x, regions, pooled_shape=[2, 3], spatial_scale=0.75)
        limits = [ints(20), floats(0.3), floats(0)]
        batch.add("NonMaxSuppression", real(2, 200, 4), real(2, 3, 200), *limits)
        self.check(batch, atol=1e-4)

    def test_ranking_many_elements(self) -> None:
        batch = Batch(18)
        ties = whole(-9, 9, 2, 700, 3, dtype=np.float32) * real(1, 700, 1).round().clip(-1, 1)
        for x, k, largest in itertools.product([real(2, 700, 3), ties], [1, 70, 700], [0, 1]):
            batch.add("TopK", x, ints(k), axis=1, largest=largest, outputs=2)
        # Detectors move each class's boxes to a region of their own.
        corners = real(1, 3000, 1, 2) * 3 + whole(0, 20, 1, 3000, 1, 1, dtype=np.float32) * 40
        boxes = (corners + np.abs(real(1, 3000, 2, 2)) * floats([-1], [1])).reshape(1, 3000, 4)
        boxes[0, :3] = [[-9, 0, 900, 1], [5, 5, 5, 5], [7, 7, 1, 1]]
        for most in [5, 400, 2**62]:
            batch.add("NonMaxSuppression", boxes, real(1, 2, 3000), ints(most), floats(0.1))
        self.check(batch)

    def test_attention(self) -> None:
        batch = Batch(23)
        q, k, v = real(2, 4, 150, 16), real(2, 2, 150, 16), real(2, 2, 150, 8)
        batch.add("Attention", q, k, v, is_causal=1)
        batch.add("Attention", q, k, v, whole(0, 2, 2, 1, 150, 150, dtype=bool))
        batch.add("Attention", q, k, v, softcap=2.0)
        batch.add("Attention", q, k, v, np.tri(150, k=-1, dtype=bool))
        past = [real(2, 2, 5, 16), real(2, 2, 5, 8)]
        batch.add("Attention", q, k, v, real(150, 155), *past, outputs=3)
        packed = [real(2, 9, 64), real(2, 7, 32), real(2, 7, 16)]
        batch.add("Attention", *packed, q_num_heads=4, kv_num_heads=2)
        batch.add("RotaryEmbedding", q, real(200, 8), real(200, 8), whole(0, 200, 2, 150))
        self.check(batch)

    def test_old_opsets(self) -> None:
        for opset in [7, 9, 10, 11, 12]:
            batch = Batch(opset)
            x = real(2, 3, 6, 8)
            for op in ["Softmax", "LogSoftmax", "Hardmax", "Dropout", "ReduceSum"]:
                batch.add(op, x)
            batch.add("ReduceMean", x, axes=[1, 3])
            batch.add("Split", x, split=[1, 2], axis=1, outputs=2)
            scales = [1.0, 1.0, 2.0, 1.5]
            for mode in ["nearest", "linear"]:
                if opset == 7:
                    batch.add("Upsample", x, scales=scales, mode=mode)
                elif opset == 9:
                    batch.add("Upsample", x, floats(*scales), mode=mode)
                elif opset == 10:
                    batch.add("Resize", x, floats(1, 1, 0.6, 1.5), mode=mode)
                else:
                    batch.add("Resize", x, floats(), floats(*scales), mode=mode)
            if opset < 10:
                batch.add("Slice", x, starts=[1], ends=[-1], axes=[3])
                batch.add("TopK", x, k=2, outputs=2)
            if opset < 11:
                batch.add("Clip", x, min=-0.5)
                batch.add("Pad", x, pads=[0, 0, 1, 2, 0, 0, 3, 4], value=1.5)
            if opset == 7:
                statistics = [np.abs(real(3, 6, 8)) for _ in range(4)]
                batch.add("BatchNormalization", x, *statistics, spatial=0)
            if opset == 10:
                batch.add("RoiAlign", x, floats([1, 1, 5, 4]), ints(1), output_height=2)
            self.check(batch)

    def test_recurrent_layers(self) -> None:
        batch = Batch(18)
        kinds = [("RNN", 1), ("GRU", 3), ("LSTM", 4)]
        for (op, gates), direction in itertools.product(kinds, ["reverse", "bidirectional"]):
            ways = 1 if direction == "reverse" else 2
            operands = [real(6, 3, 5), real(ways, gates * 20, 5), real(ways, gates * 20, 20) / 4]
            operands += [real(ways, gates * 40), np.int32([6, 1, 4]), real(ways, 3, 20)]
            variants: list[dict[str, Any]] = [{}, {"clip": 0.7}]
            if op == "GRU":
                variants.append({"linear_before_reset": 1})
            if op == "LSTM":
                operands += [real(ways, 3, 20), real(ways, 60)]
                activations = ["HardSigmoid", "Softsign", "Elu"] * ways
                variants.append({"input_forget": 1})
                variants.append({"activations": activations, "activation_alpha": [0.3] * 2 * ways})
                variants[-1]["activation_beta"] = [0.4] * ways
            for more in variants:
                outputs = 3 if op == "LSTM" else 2
                batch.add(
                    op, *operands, outputs=outputs, hidden_size=20, direction=direction, **more
                )
        self.check(batch, atol=1e-4)

    def test_fourier_transforms(self) -> None:
        batch = Batch(20)
        for length, parts in itertools.product([1, 16, 45], [1, 2]):
            x = real(2, length, 3, parts)
            batch.add("DFT", x, None, np.int64(1), inverse=parts - 1)
            batch.add("DFT", x, np.int64(20), np.int64(1), onesided=2 - parts)
        batch.add("STFT", real(2, 300, 1), np.int64(7), real(50))
        batch.add("STFT", real(2, 300, 1), np.int64(32), None, np.int64(64), onesided=0)
        batch.add("MelWeightMatrix", *ints(20, 400, 16000), *floats(20, 7600))
        self.check(batch, atol=1e-3)

    def test_text_and_sets(self) -> None:
        batch = Batch(20)
        texts = words("a,b", "", ",c,", " d  e ", "Grüße")
        splits: list[Any] = [
            {},
            {"delimiter": ","},
            {"delimiter": ",", "maxsplit": 1},
            {"maxsplit": 1},
        ]
        for more in splits:
            batch.add("StringSplit", texts, outputs=2, **more)
        batch.add("StringConcat", texts, words(["x"], ["y"]))
        batch.add("RegexFullMatch", texts, pattern="(?i)gr..e|[^ ]*,")
        batch.add("RegexFullMatch", words("ab" * 50000), pattern="(a|b)*")
        for mode in ["TF", "IDF", "TFIDF"]:
            grams: dict[str, Any] = {
                "ngram_counts": [0, 2],
                "ngram_indexes": [3, 1, 0, 2],
                "mode": mode,
            }
            grams |= {"min_gram_length": 1, "max_gram_length": 2, "max_skip_count": 2}
            pool: dict[str, Any] = {
                "pool_int64s": [0, 1, 1, 2, 2, 2],
                "weights": [0.5, 2.0, 3.0, 4.0],
            }
            batch.add("TfIdfVectorizer", whole(0, 4, 3, 9), **grams, **pool)
        batch.add("Unique", words("b", "a", "b", ""), outputs=4, sorted=0)
        batch.add("Unique", whole(0, 2, 2, 30, 2), outputs=4, axis=1)
        batch.add("Det", real(3, 6, 6))
        self.check(batch)

    def test_classical_models(self) -> None:
        batch = Batch(18)
        x = real(40, 3)
        holes = np.where(x > 1, np.float32("nan"), x)
        batch.add("Scaler", x, domain=ML, offset=real(3), scale=real(3))
        batch.add(
            "Imputer", holes, domain=ML, replaced_value_float=np.nan, imputed_value_floats=real(3)
        )
        batch.add("FeatureVectorizer", x, x, domain=ML, inputdimensions=[2, 4])
        batch.add("OneHotEncoder", whole(0, 4, 5), domain=ML, cats_int64s=[3, 1])
        for keys in [words("a", "c"), ints(7, 1)]:
            batch.add(
                "CategoryMapper", keys, domain=ML, cats_strings=["b", "a"], cats_int64s=[7, 8]
            )
        for norm in ["MAX", "L1", "L2"]:
            batch.add("Normalizer", x, domain=ML, norm=norm)
        for aggregate in ["SUM", "AVERAGE", "MIN", "MAX"]:
            trees = stumps("target", [0, 0, 1, 1, 1, 0], real(6))
            trees |= {"n_targets": 2, "base_values": real(2), "aggregate_function": aggregate}
            batch.add("TreeEnsembleRegressor", holes, **trees)
        for transform in ["NONE", "SOFTMAX", "LOGISTIC"]:
            common: dict[str, Any] = {"post_transform": transform, "outputs": 2}
            for scores, labels in [(3, [5, 6, 7]), (2, [0, 1]), (1, [0, 1])]:
                linear: dict[str, Any] = {
                    "domain": ML,
                    "coefficients": real(scores * 3),
                    "intercepts": real(scores),
                }
                batch.add("LinearClassifier", x, classlabels_ints=labels, **linear, **common)
                batch.add("LinearRegressor", x, targets=scores, **linear)
            trees = stumps("class", [0, 1, 2, 0, 1, 2], np.abs(real(6)))
            batch.add(
                "TreeEnsembleClassifier", x, classlabels_strings=list("abc"), **trees, **common
            )
            if transform != "SOFTMAX":
                trees = stumps("class", [0] * 6, floats(1, -2, 0.5, -1, 0.3, 2))
                trees |= {"base_values": [0.02], "classlabels_int64s": [0, 1]}
                batch.add("TreeEnsembleClassifier", x, **trees, **common)
        self.check(batch)

    def test_a_forest_of_two_classes_gives_probabilities(self) -> None:
        batch = Batch(18)
        trees = stumps("class", [0] * 6, floats(0.1, 0.3, 0, 0.3, 0.05, 0.3))
        x = floats([0, 1, 0], [1, 0, 1])
        batch.add("TreeEnsembleClassifier", x, classlabels_int64s=[0, 1], outputs=2, **trees)
        with tempfile.TemporaryDirectory() as name:
            batch.run(Path(name))
            for i, wanted in enumerate([ints(0, 1), floats([0.85, 0.15], [0.1, 0.9])]):
                actual = numpy_helper.to_array(onnx.load_tensor(f"{name}/output_{i}.pb"))
                np.testing.assert_allclose(actual, wanted, atol=1e-6)

    def test_random_operators_follow_their_distributions(self) -> None:
        batch = Batch(18)
        batch.add("RandomUniform", shape=[40000], low=2.0, high=5.0, seed=1.0)
        batch.add("RandomNormalLike", real(40000), mean=-1.0, scale=2.0, seed=2.0)
        batch.add("Bernoulli", np.full(40000, 0.2, np.float32), seed=3.0)
        batch.add("Multinomial", np.log(floats([5, 3, 2])), sample_size=40000, seed=4.0)
        moments = [(3.5, 0.75**0.5), (-1, 2), (0.2, 0.4), (0.7, 0.61**0.5)]
        with tempfile.TemporaryDirectory() as name:
            batch.run(Path(name))
            for i, wanted in enumerate(moments):
                drawn = numpy_helper.to_array(onnx.load_tensor(f"{name}/output_{i}.pb"))
                np.testing.assert_allclose([drawn.mean(), drawn.std()], wanted, atol=0.04)

    def test_bad_data_fails_the_run_and_names_the_node(self) -> None:
        x = real(3, 4)
        cases = [
            ("Gather", [x, ints(3)], "index 3 is out of range"),
            ("GatherElements", [x, ints([-4])], "index -4 is out of range"),
            ("GatherND", [x, ints([0, 4])], "index 4 is out of range"),
            ("ScatterElements", [x, ints([2**40]), real(1, 1)], "is out of range"),
            ("ScatterND", [x, ints([3]), real(1, 4)], "index 3 is out of range"),
            ("ReverseSequence", [x, ints(1, 2, 3, 4)], "length 4"),
            ("RoiAlign", [real(1, 1, 4, 4), real(1, 4), ints(1)], "index 1 is out of range"),
            ("Div", [ints(1, 2), ints(1, 0)], "division by zero"),
        ]
        for op, operands, message in cases:
            with self.subTest(op), tempfile.TemporaryDirectory() as name:
                batch = Batch(18)
                batch.add(op, *operands)
                error = batch.run(Path(name), status=1).stderr
                self.assertIn(f"'{op}0'", error)
                self.assertIn(message, error)


if __name__ == "__main__":
    unittest.main()

"""Normalisations, activations, fused products, and the operators that ONNX withdrew."""

import math

import numpy as np

from .case import Case, int32, levels, real, weights

HALF = np.float16


def gelu(x):
    return (x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2)))).astype(x.dtype)


def normalizations():
    for opset, dtype in [(11, np.float32), (17, HALF), (23, np.float32)]:
        x, skip = real(2, 3, 8, dtype=dtype), real(2, 3, 8, dtype=dtype)
        gamma, beta, bias = weights(*real(3, 8, dtype=dtype))
        yield Case("SkipLayerNormalization", [x, skip, gamma, beta, bias], opset=opset)
        yield Case(
            "SkipSimplifiedLayerNormalization", [x, skip, gamma], {"epsilon": 0.1}, "y--s", opset
        )
        yield Case(":SimplifiedLayerNormalization", [x, gamma], opset=opset)
    x = real(2, 3, 8)
    gamma, beta, bias = weights(*real(3, 8))
    yield Case("SkipLayerNormalization", [x, real(3, 8), gamma], {"epsilon": 0.1}, "y--s")
    yield Case("SkipLayerNormalization", [x, real(1, 3, 8), gamma, None, bias])
    yield Case("SkipSimplifiedLayerNormalization", [real(3, 8), real(3, 8), gamma, bias])
    yield Case(":SimplifiedLayerNormalization", [x, real(3, 8)], {"axis": 1, "epsilon": 0.5}, "yd")

    # ONNX Runtime leaves these two outputs unwritten.
    def statistics(x, skip, gamma):
        mean = (x + skip).mean(-1, keepdims=True)
        inverse = 1 / (x + skip).std(-1, keepdims=True)
        return [(x + skip - mean) * inverse * gamma, mean, inverse]

    yield Case(
        "SkipLayerNormalization", [x, real(2, 3, 8), gamma], outputs="ymd", formula=statistics
    )


def embeddings():
    ids, segments = (levels(2, 4, dtype=np.int32, low=0, high=high) for high in (9, 1))
    mask = int32([[1, 1, 0, 0], [1, 1, 1, 1]])
    words, places, kinds, gamma, beta = weights(
        real(10, 8), real(6, 8), real(2, 8), real(8), real(8)
    )
    op = "EmbedLayerNormalization"
    yield Case(op, [ids, segments, words, places, kinds, gamma, beta, mask], outputs="ym", opset=11)
    yield Case(op, [ids, None, words, places, None, gamma, beta], {"epsilon": 0.1}, "yms")
    for given in (int32([[5, 4, 3, 2]]), int32([[5, 4, 3, 2], [0, 0, 1, 1]])):
        yield Case(
            op,
            [ids, segments, words, places, kinds, gamma, beta, None, given],
            {"mask_index_type": 0},
        )
    for dtype, kinds in [(np.uint8, segments), (np.int8, None)]:
        tables = [levels(*shape, dtype=dtype) for shape in [(10, 8), (6, 8), (2, 8), (8,), (8,)]]
        groups = [
            weights(*tables),
            weights(*np.abs(real(5)) / 50),
            weights(*levels(5, dtype=dtype)),
        ]
        for group in groups if kinds is None else ():
            group[2] = None
        yield Case(f"Q{op}", [ids, kinds, *groups[0], mask, *groups[1], *groups[2]], outputs="ym")


def group_norms():
    def case(last, activation, *rest, dtype=np.float32):
        def formula(x, gamma, beta, skip=None, bias=0):
            x = x.astype(np.float32) if last else np.moveaxis(x, 1, 3)
            if skip is not None:
                x = x + (skip[:, None, None] if skip.ndim == 2 else skip) + bias
            groups = x.reshape(2, -1, 3, 2)
            centred = groups - groups.mean((1, 3), keepdims=True)
            y = (centred / np.sqrt(groups.var((1, 3), keepdims=True) + 0.01)).reshape(x.shape)
            y = y * gamma + beta
            y = y / (1 + np.exp(-y)) if activation else y
            return [
                (each if last else np.moveaxis(each, 3, 1)).astype(dtype)
                for each in [y, x][: 1 + bool(rest)]
            ]

        x = real(*((2, 3, 4, 6) if last else (2, 6, 3, 4)), dtype=dtype)
        attributes = {"groups": 3, "activation": activation, "channels_last": last, "epsilon": 0.01}
        inputs = [x, *weights(real(6), real(6)), *rest]
        return Case(
            "SkipGroupNorm" if rest else "GroupNorm",
            inputs,
            attributes,
            "ys" if rest else "y",
            formula=formula,
        )

    yield case(1, 0)
    yield case(0, 1)
    yield case(1, 1, dtype=HALF)
    yield case(1, 1, real(2, 3, 4, 6), real(6))
    yield case(1, 0, real(2, 1, 1, 6))
    yield case(1, 0, real(2, 6), real(6))


def activations():
    x, bias = real(2, 3, 8, scale=2), real(8)
    for opset in (11, 20):
        yield Case("Gelu", [x], opset=opset)
        yield Case("BiasGelu", [x, *weights(bias)], opset=opset)
        yield Case("FastGelu", [x, bias], opset=opset)
    yield Case("FastGelu", [x.astype(HALF)])
    yield Case("QuickGelu", [x], {"alpha": 0.5})
    yield Case("BiasAdd", [x, bias, real(2, 3, 8)], formula=lambda x, b, s: [x + b + s])
    yield Case(
        "BiasSplitGelu", [x, bias], formula=lambda x, b: [(x + b)[..., :4] * gelu((x + b)[..., 4:])]
    )


def products():
    yield Case("FusedMatMul", [real(2, 3, 4), *weights(real(5, 4))], {"transB": 1, "alpha": 0.5})
    waves = np.sin(np.arange(144, dtype=np.float32)).reshape(2, 3, 6, 4)
    for right in (waves[1, 2, :5], waves[0, :, 1:]):
        yield Case("FusedMatMul", [waves, right.copy()], {"transB": 1})
    yield Case("FusedMatMul", [real(2, 4, 3), real(2, 5, 4)], {"transA": 1, "transB": 1})
    both = {"transBatchA": 1, "transBatchB": 1}
    yield Case("FusedMatMul", [real(3, 2, 6, 4), real(5, 2, 6, 4)], both | {"transB": 1})
    yield Case("FusedMatMul", [real(4, 2, 3), real(2, 4, 5)], {"transBatchA": 1, "transA": 1})
    yield Case("TransposeMatMul", [real(4, 3), real(4, 5)], {"transA": 1})
    wide = [
        real(2, 3, 256, dtype=HALF),
        *weights(real(256, 160, dtype=HALF, scale=0.1), real(160, dtype=HALF)),
    ]
    yield Case("FusedMatMul", wide, then="r = com.microsoft.BiasGelu(y, i2)", results="r", arity=2)
    gemm = [real(4, 3), *weights(real(5, 4), real(5))]
    factors = {"transA": 1, "transB": 1, "alpha": 0.5, "beta": 2.0}
    two = {"activation_alpha": 0.3, "activation_beta": 0.4}
    for activation, more in [
        ("Relu", {}),
        ("Softsign", {}),
        ("LeakyRelu", {"activation_alpha": 0.2}),
        ("HardSigmoid", two),
        ("ScaledTanh", two),
        ("Selu", {"activation_alpha": 1.5, "activation_gamma": 1.1}),
    ]:
        yield Case("FusedGemm", gemm, factors | more | {"activation": activation})
    conv = [real(2, 4, 6, 5), *weights(real(6, 2, 3, 3), real(6))]
    window = {"group": 2, "pads": [1, 0, 1, 0], "strides": [2, 1]}
    yield Case("FusedConv", [*conv, real(2, 6, 3, 3)], window | {"activation": "Relu"})
    yield Case("FusedConv", conv[:2], window | {"activation": "Tanh"})
    for activation, values in [
        ("Clip", [-1.0, 2.0]),
        ("LeakyRelu", [0.2]),
        ("HardSigmoid", [0.3, 0.4]),
    ]:
        yield Case(
            "FusedConv", conv, window | {"activation": activation, "activation_params": values}
        )

    def channels_last(x, w, b):
        first = [np.moveaxis(each, 3, 1).copy() for each in (x, w)]
        return [np.moveaxis(Case(":Conv", [*first, b], window).expected[0], 1, 3)]

    yield Case(
        "NhwcConv",
        [real(2, 6, 5, 4), *weights(real(6, 3, 3, 2), real(6))],
        window,
        formula=channels_last,
    )
    yield Case("NhwcMaxPool", [levels(2, 6, 5, 4)], {"kernel_shape": [3, 2], "pads": [1, 0, 1, 0]})


def withdrawn():
    x = real(2, 3, 5, 6)
    for op in ("Affine", "ParametricSoftplus", "ScaledTanh"):
        yield Case(f":{op}", [x], {"alpha": 0.5, "beta": 1.5}, opset=8)
    yield Case(":ThresholdedRelu", [x], {"alpha": 0.5}, opset=8)
    for across, variance in [(0, 1), (1, 0)]:
        attributes = {"across_channels": across, "normalize_variance": variance}
        yield Case(":MeanVarianceNormalization", [x], attributes, opset=8)
    yield Case(":Scale", [x], {"scale": 3.0}, opset=7)
    yield Case(":ImageScaler", [x], {"scale": 0.5, "bias": [1.0, 2.0, 3.0]}, opset=8)
    yield Case(":Crop", [x], {"border": [1, 2, 3, 0]}, opset=9)
    yield Case(":Crop", [x], {"border": [1, 2, 0, 0], "scale": [2, 3]}, opset=8)
    yield Case(":DynamicSlice", [x, *weights([1, -4], [9, -1], [1, 3])], opset=9)


def cases():
    groups = [normalizations, embeddings, group_norms, activations, products, withdrawn]
    return [case for group in groups for case in group()]

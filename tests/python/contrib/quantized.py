"""Weights of a few bits, and the operators of 8-bit models."""

import numpy as np
from ml_dtypes import int4, uint4

from .case import RANDOM, Case, int32, levels, real, weights

HALF = np.float16
EPILOGUE = "b = Add(y, i6) a = Relu(b) r = Add(a, i7)"


def nibbles(*shape, dtype):
    return levels(
        *shape, dtype=np.int8, low=-8 * (dtype == int4), high=7 + 8 * (dtype == uint4)
    ).astype(dtype)


def n_bits(
    k, n, block, bits=4, zeros=None, rows=(2, 3), dtype=np.float32, groups=False, bias=False, **more
):
    blocks = -(-k // block)
    points = {
        None: None,
        "packed": levels(n, -(-blocks * bits // 8)),
        "real": (real(n, blocks) + 2 ** (bits - 1)).astype(dtype),
    }[zeros]
    tables = [
        levels(n, blocks, block * bits // 8),
        real(n, blocks, dtype=dtype, scale=2**-bits),
        points,
    ]
    order = int32(RANDOM.permutation(k) // block) if groups else None
    inputs = [
        real(*rows, k, dtype=dtype, scale=k**-0.5),
        *weights(*tables, order, real(n, dtype=dtype) if bias else None),
    ]
    return Case("MatMulNBits", inputs, {"K": k, "N": n, "block_size": block, "bits": bits}, **more)


def packed_products():
    for block in (16, 32, 64, 128, 256):
        yield n_bits(272, 24, block, zeros="packed", bias=True, opset=21)
    yield n_bits(160, 70, 32, rows=(19,), opset=11)
    yield n_bits(160, 70, 32, rows=(), opset=21)
    yield n_bits(37, 5, 16, zeros="packed", rows=(1, 1), opset=21)
    yield n_bits(64, 9, 16, zeros="real", opset=21)
    yield n_bits(96, 9, 32, zeros="real", groups=True)

    # Beside g_idx, ONNX Runtime overlooks packed zero points.
    def regrouped(a, packed, scales, zeros, groups, _):
        packed, zeros = (np.stack([x & 15, x >> 4], -1).reshape(9, -1) for x in (packed, zeros))
        return [a @ ((packed.astype(np.float32) - zeros[:, groups]) * scales[:, groups]).T]

    yield n_bits(96, 9, 32, zeros="packed", groups=True, formula=regrouped, portable=False)
    yield n_bits(144, 16, 32, bits=8, zeros="packed", opset=21)
    yield n_bits(48, 7, 16, bits=8, rows=(1,))
    yield n_bits(80, 7, 16, bits=2, zeros="packed")
    yield n_bits(272, 40, 32, dtype=HALF, zeros="packed", bias=True, rows=(35,), opset=21)
    yield n_bits(64, 8, 32, rows=(0,))
    for residual in (real(2, 3, 24), real(3, 24)):
        fused = n_bits(272, 24, 32, zeros="packed", then=EPILOGUE, results="r", arity=4)
        fused.inputs += [*weights(real(24)), residual]
        yield fused
    # With a batch of one, the addend enlarges the product at run time.
    grown = n_bits(64, 24, 32, rows=(1, 3), then=EPILOGUE, results="r", arity=3)
    grown.inputs += [*weights(real(24)), real(2, 3, 24)]
    yield grown
    given = n_bits(37, 5, 16, zeros="packed")
    given.inputs = [getattr(each, "array", each) for each in given.inputs]
    yield given

    for book, k, n, block in [(0, 64, 9, 32), (1, 64, 9, 32), (1, 40, 6, 64), (1, 11, 3, 16)]:
        tables = weights(levels(-(-k * n // 2)), np.abs(real(-(-k * n // block))))
        attributes = {"K": k, "N": n, "block_size": block, "quant_type": book}
        yield Case("MatMulBnb4", [real(2, 3, k), *tables], attributes)


def dequantized_products():
    def case(stored, scales, has_zeros, then="r = MatMul(i3, y)", depth=48, **attributes):
        make = nibbles if stored.dtype in (int4, uint4) else levels
        zeros = make(*scales, dtype=stored.dtype) if has_zeros else None
        inputs = [
            *weights(stored, real(*scales, scale=0.02), zeros),
            real(3, depth),
            *weights(real(21)),
        ]
        return Case(
            ":DequantizeLinear", inputs, attributes, opset=21, then=then, results="r", arity=3
        )

    yield case(nibbles(48, 21, dtype=int4), (3, 21), False, axis=0, block_size=16)
    yield case(nibbles(45, 21, dtype=uint4), (2, 21), True, depth=45, axis=0, block_size=32)
    yield case(nibbles(48, 21, dtype=int4), (10, 21), True, axis=0, block_size=5)
    yield case(nibbles(48, 21, dtype=int4), (48, 3), True, axis=1, block_size=8)
    yield case(levels(48, 21, dtype=np.int8), (21,), True, "p = MatMul(i3, y) r = Add(p, i4)")
    yield case(levels(48, 21, dtype=np.int8), (48,), True, axis=-2)
    yield case(levels(21, 48), (), True, "r = Gemm<transB=1>(i3, y, i4)")
    yield case(levels(21, 48), (21,), True, "r = Gemm<transB=1, alpha=0.5>(i3, y, i4)", axis=0)
    transposed = "t = Transpose(y) r = MatMul(i3, t)"
    yield case(nibbles(21, 48, dtype=int4), (21, 3), True, transposed, axis=1, block_size=16)


def lookups():
    def case(
        data, scales, zeros, indices=((4, 0), (2, -1)), opset=21, dtype=np.float32, **attributes
    ):
        tables = weights(real(*scales, dtype=dtype), zeros)
        inputs = [*weights(data), np.array(indices), *tables]
        return Case("GatherBlockQuantized", inputs, {"block_size": 16, **attributes}, opset=opset)

    yield case(nibbles(5, 32, dtype=int4), (5, 2), None, opset=14)
    yield case(nibbles(5, 40, dtype=uint4), (5, 3), nibbles(5, 3, dtype=uint4))
    yield case(nibbles(5, 32, dtype=uint4), (5, 2), None, dtype=HALF)
    yield case(nibbles(5, 17, dtype=int4), (5, 2), nibbles(5, 2, dtype=int4), indices=3)
    yield case(
        nibbles(20, 5, 4, dtype=int4),
        (2, 5, 4),
        nibbles(2, 5, 4, dtype=int4),
        quantize_axis=0,
        gather_axis=1,
    )
    yield case(nibbles(3, 20, dtype=int4), (3, 2), None, gather_axis=1)
    yield case(levels(5, 16), (5, 2), None)
    yield case(levels(5, 16), (5, 2), levels(5, 1), quantize_axis=-1)
    yield case(levels(5, 32), (5, 2), levels(5, 2), bits=8)
    yield case(levels(5, 32), (5, 2), None, bits=8)


def linear(scale, zero, dtype=np.uint8):
    """A scale and a zero point, of which the second is given as if it were unsigned."""
    return weights(np.float32(scale), dtype(zero - 128 * (dtype == np.int8)))


def integer_products():
    scales = np.abs(real(40)) / 100
    for dtype in (np.int8, np.uint8):
        w, zeros = levels(48, 40, dtype=dtype), levels(40, dtype=dtype)
        yield Case("DynamicQuantizeMatMul", [real(2, 3, 48), *weights(w, scales, zeros, real(40))])
        a = levels(2, 3, 48, dtype=dtype)
        yield Case(
            "MatMulIntegerToFloat",
            [a, *weights(w, np.float32(0.02), scales, dtype(9), zeros, real(40))],
        )
        yield Case(":MatMulInteger", [a, *weights(w, dtype(100), dtype(77))])
        operands = [a, *linear(0.02, 120, dtype), *weights(w, scales, zeros)]
        yield Case(":QLinearMatMul", [*operands, *linear(0.1, 100, dtype)], slack=1)
    # As the dynamic quantiser spells a layer out. The second addend enlarges the product.
    layer = "c = Cast<to=1>(y) s = Mul(i4, c) b = Add(i5, s) a = Tanh(b) r = Add(a, i6)"
    for scale, residual in [(scales / 100, real(2, 3, 40)), (np.float32(1e-4), real(4, 2, 3, 40))]:
        inputs = [levels(2, 3, 48), *weights(w, np.uint8(99), zeros, scale, real(40)), residual]
        yield Case(":MatMulInteger", inputs, then=layer, results="r", arity=4)
    yield Case(":DynamicQuantizeLinear", [real(50, 701)], outputs="ysz", slack=1)
    yield Case(
        "DynamicQuantizeMatMul",
        [real(3, 8), *weights(levels(8, 5, dtype=np.int8), np.float32(0.01))],
    )
    yield Case(
        "MatMulIntegerToFloat",
        [levels(3, 8), levels(8, 5), *weights(np.float32(0.02), np.float32(0.01))],
    )
    # Pairs of products pass 16 bits, or just fit them, and their sum passes 24.
    for weight in (-127, 65, -64):
        most = [np.full((3, 1031), 255, np.uint8), *weights(np.full((1031, 17), weight, np.int8))]
        yield Case(":MatMulInteger", most, formula=lambda a, b: [a.astype(np.int32) @ b])
    zeros = [levels(2, 3, 1), levels(2, 1, 5, dtype=np.int8)]
    yield Case(
        ":MatMulInteger",
        [levels(2, 3, 9), levels(2, 9, 5, dtype=np.int8), *zeros],
        formula=lambda a, b, za, zb: [(a.astype(np.int32) - za) @ (b.astype(np.int32) - zb)],
        portable=False,
    )
    gemm = [
        levels(48, 3),
        *linear(0.02, 120),
        *weights(levels(40, 48, dtype=np.int8), scales, np.zeros(40, np.int8)),
    ]
    both = {"transA": 1, "transB": 1}
    yield Case("QGemm", gemm, both | {"alpha": 0.5})
    yield Case(
        "QGemm",
        [*gemm, *weights(levels(40, dtype=np.int32, low=-999, high=999)), *linear(0.1, 100)],
        both,
        slack=1,
    )


def integer_convolutions():
    window = {"group": 2, "pads": [1, 0, 1, 2], "strides": [2, 1], "dilations": [1, 2]}
    x, w = levels(2, 4, 6, 5), levels(6, 2, 3, 3)
    yield Case(":ConvInteger", [x, *weights(w, np.uint8(120), np.uint8(130))], window)
    yield Case(":ConvInteger", [levels(2, 3, 9), levels(5, 3, 2)])
    bias = weights(levels(6, dtype=np.int32, low=-9999, high=9999))
    for dtype in (np.uint8, np.int8):
        filters = weights(
            levels(6, 2, 3, 3, dtype=np.int8), np.abs(real(6)) / 100, np.zeros(6, np.int8)
        )
        rest = [*linear(0.02, 120, dtype), *filters, *linear(0.1, 100, dtype), *bias]
        yield Case(":QLinearConv", [levels(2, 4, 6, 5, dtype=dtype), *rest], window, slack=1)
    yield Case(
        "QLinearConv",
        [levels(2, 6, 5, 4, dtype=np.int8), *rest],
        window | {"channels_last": 1},
        slack=1,
    )


def lstms():
    # The state stays in float here, so the tolerance is that of rounding it to 8 bits.
    for directions, columns, direction in [(1, (), "forward"), (2, (24,), "bidirectional")]:
        tables = [levels(directions, size, 24, dtype=np.int8) for size in (5, 6)]
        scale = np.full((directions, *columns), 0.003, np.float32)
        zero = np.zeros(scale.shape, np.int8)
        rest = [
            int32([4, 4]),
            *real(2, directions, 2, 6, scale=0.5),
            *weights(real(directions, 18)),
        ]
        inputs = [
            real(4, 2, 5),
            *weights(*tables, real(directions, 48)),
            *(rest if columns else [None] * 4),
        ]
        attributes = {"hidden_size": 6, "direction": direction}
        yield Case(
            "DynamicQuantizeLSTM",
            inputs + weights(scale, zero, scale, zero),
            attributes,
            "yhc",
            atol=3e-3,
        )


def linear_family():
    for dtype in (np.uint8, np.int8):

        def operand(*shape, scale=0.031, zero=120, dtype=dtype):
            return [levels(*shape, dtype=dtype), *linear(scale, zero, dtype)]

        result = linear(0.047, 110, dtype)
        for op in ("QLinearAdd", "QLinearMul"):
            yield Case(op, [*operand(2, 3, 20), *operand(20, scale=0.0173), *result], slack=1)
        yield Case("QLinearLeakyRelu", [*operand(5, 20), *result], {"alpha": 0.1}, slack=1)
        yield Case("QLinearSigmoid", [*operand(5, 20), *linear(1 / 256, 0, dtype)], slack=1)
        yield Case(
            "QLinearConcat",
            [*result, *operand(2, 30), *operand(2, 9, scale=0.1)],
            {"axis": 1},
            slack=1,
        )
    where = [real(4, 9) > 0, *operand(4, 9), *operand(9, scale=0.0173), *result]
    yield Case("QLinearWhere", where, slack=1)
    scale = result[0]
    yield Case("QLinearSigmoid", [levels(9), scale, None, *weights(np.float32(1 / 256)), None])
    for own, opset in [(13, 17), (11, 17), (13, 12), (11, 12)]:
        inputs = [*operand(2, 3, 20, scale=0.01), *linear(1 / 256, 0, np.int8)]
        yield Case("QLinearSoftmax", inputs, {"axis": 1, "opset": own}, opset=opset, slack=1)
    window = {"kernel_shape": [3, 2], "pads": [1, 0, 1, 0], "strides": [2, 1]}
    for last in (0, 1):
        inputs = [*operand(2, 7, 6, 5), *result]
        yield Case("QLinearGlobalAveragePool", inputs, {"channels_last": last}, slack=1)
        yield Case(
            "QLinearAveragePool",
            inputs,
            window | {"channels_last": last, "count_include_pad": last},
            slack=1,
        )

    def mean(x, scale, zero, result_scale, result_zero):
        steps = ((x.astype(np.float32) - zero) * scale).mean(1) / result_scale
        return [(np.rint(steps) + result_zero).astype(x.dtype)]

    yield Case(
        "QLinearReduceMean",
        [*operand(4, 5, 9), *result],
        {"axes": [1], "keepdims": 0},
        formula=mean,
        slack=1,
    )


def conversions():
    scales = np.abs(real(3)) / 10
    for zeros, opset in [
        (levels(3), 11),
        (levels(3, dtype=np.int16), 17),
        (nibbles(3, dtype=int4), 17),
    ]:
        then = "r = com.microsoft.DequantizeLinear<axis=0>(y, i1, i2)"
        yield Case(
            "QuantizeLinear",
            [real(3, 8), *weights(scales, zeros)],
            {"axis": 0},
            opset=opset,
            then=then,
            results="r",
        )
    yield Case("QuantizeLinear", [real(3, 8), *weights(np.float32(0.01))])
    yield Case(
        "DequantizeLinear",
        [levels(2, 3, dtype=np.int32, low=-99999, high=99999), *weights(scales)],
        {"axis": 1},
    )


def cases():
    groups = [
        packed_products,
        dequantized_products,
        lookups,
        integer_products,
        integer_convolutions,
    ]
    return [case for group in [*groups, lstms, linear_family, conversions] for case in group()]

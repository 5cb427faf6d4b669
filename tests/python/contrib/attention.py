"""The attention operators and RotaryEmbedding."""

import numpy as np

from .case import Case, int32, levels, real, weights

HALF = np.float16
FLAGS = int32([[1, 1, 1, 0, 0], [0, 1, 1, 1, 1]])


def projected():
    def case(mask=None, past=None, bias=None, outputs="y", opset=17, dtype=np.float32, **more):
        width = sum(more.get("qkv_hidden_sizes", [48]))
        tables = weights(real(12, width, dtype=dtype, scale=0.3), real(width, dtype=dtype))
        inputs = [real(2, 5, 12, dtype=dtype), *tables, mask, past, bias]
        return Case("Attention", inputs, {"num_heads": 2, **more}, outputs, opset)

    yield case(opset=11)
    yield case(FLAGS, opset=12, scale=0.2)
    yield case(FLAGS, mask_filter_value=-2.0)
    yield case(int32([3, 5]))
    yield case(int32([4, 5, 1, 2]))
    yield case(levels(2, 5, 5, dtype=np.int32, low=0, high=1) | np.eye(5, dtype=np.int32))
    yield case(int32([3, 5]), unidirectional=1, outputs="yp")
    yield case(
        levels(2, 8, dtype=np.int32, low=1, high=1),
        real(2, 2, 2, 3, 8),
        outputs="yp",
        unidirectional=1,
    )
    yield case(FLAGS, bias=real(1, 2, 5, 5))
    yield case(bias=real(2, 1, 5, 5), qkv_hidden_sizes=[16, 16, 8])
    yield case(int32([3, 5]), dtype=HALF)
    for dtype, columns, past in [(np.int8, (), None), (np.uint8, (48,), real(2, 2, 2, 3, 8))]:
        scale = np.full(columns, 0.002, np.float32)
        tables = weights(levels(12, 48, dtype=dtype), real(48), np.float32(0.02), scale)
        zeros = weights(np.uint8(120), levels(*columns, dtype=dtype, low=100, high=120))
        inputs = [levels(2, 5, 12), *tables, FLAGS if past is None else None, *zeros, past]
        yield Case(
            "QAttention", inputs, {"num_heads": 2, "unidirectional": int(past is not None)}, "yp"
        )


def multi_head():
    def case(*rest, outputs="y", keys=5, dtype=np.float32, **more):
        qkv = [
            real(2, length, size, dtype=dtype) for length, size in [(3, 16), (keys, 16), (keys, 16)]
        ]
        return Case("MultiHeadAttention", [*qkv, *rest], {"num_heads": 2, **more}, outputs)

    past = [real(2, 2, 4, 8), real(2, 2, 4, 8)]
    yield case()
    yield case(*weights(real(48)), FLAGS, scale=0.5, mask_filter_value=-3.0)
    yield case(None, int32([2, 5]), real(1, 1, 3, 5))
    yield case(None, levels(2, 3, 5, dtype=np.int32, low=0, high=1) | int32([1, 0, 0, 0, 0]))
    yield case(keys=3, unidirectional=1, outputs="ykv")
    yield case(real(48), None, real(2, 2, 3, 7), *past, keys=3, unidirectional=1, outputs="ykv")
    yield case(None, None, None, *past, keys=3, outputs="ykvs")
    yield case(None, FLAGS, dtype=HALF)
    heads = {"num_heads": 2}
    yield Case(
        "MultiHeadAttention", [real(2, 3, 16), real(2, 5, 16), real(2, 5, 6), real(38)], heads
    )
    yield Case("MultiHeadAttention", [real(2, 3, 16), *past, real(48)], heads)
    for queries in (1, 3):
        operands = [real(2, queries, 16), real(2, 5, 16), real(2, 5, 16)]
        yield Case("MultiHeadAttention", operands, heads | {"unidirectional": 1})

    # Only ONNX Runtime's GPU kernels take operands that share an input.
    def apart(*operands):
        parts = [each for x in operands for each in ([x] if x.ndim == 3 else np.moveaxis(x, 3, 0))]
        return Case(
            "MultiHeadAttention", [x.reshape(*x.shape[:2], -1).copy() for x in parts], heads
        ).expected

    yield Case("MultiHeadAttention", [real(2, 5, 2, 3, 8)], heads, formula=apart)
    yield Case("MultiHeadAttention", [real(2, 3, 16), real(2, 5, 2, 2, 8)], heads, formula=apart)


def angles(rows, pairs, dtype=np.float32):
    turns = real(rows, pairs)
    return weights(np.cos(turns).astype(dtype), np.sin(turns).astype(dtype))


def grouped():
    def case(
        queries,
        lengths,
        room=None,
        *rest,
        packed=False,
        dtype=np.float32,
        outputs="ykv",
        opset=21,
        **more,
    ):
        batch = len(lengths)
        qkv = [
            real(batch, queries, size, dtype=dtype) for size in ([128] if packed else [64, 32, 32])
        ]
        past = [None if room is None else real(batch, 2, room, 16, dtype=dtype) for _ in "kv"]
        inputs = [*[*qkv, None, None][:3], *past, int32(lengths) - 1, int32(max(lengths)), *rest]
        inputs[5] = np.asarray(inputs[5])
        return Case(
            "GroupQueryAttention",
            inputs,
            {"num_heads": 4, "kv_num_heads": 2, **more},
            outputs,
            opset,
        )

    yield case(5, [5, 5], opset=14)
    yield case(5, [5], 0, packed=True, scale=0.1)
    yield case(1, [7, 4], 6)
    yield case(1, [3, 5], 9, *angles(9, 8), do_rotary=1)  # A cache with room to spare.
    yield case(3, [7], 4, *angles(9, 8), packed=True, do_rotary=1, rotary_interleaved=1)
    yield case(4, [4, 4], 9, *angles(9, 8), do_rotary=1, local_window_size=2)
    yield case(1, [7, 6], 6, local_window_size=3, softcap=0.7)
    yield case(1, [7, 4], 6, *angles(20, 8), np.array([[11], [3]]), do_rotary=1)
    yield case(3, [3], 0, *angles(20, 8), np.array([[4, 5, 6]]), do_rotary=1)
    yield case(3, [7], 4, None, None, None, real(1, 4, 3, 7), softcap=2.0)
    yield case(1, [4, 5], 8, None, None, None, real(1, 1, 1, 5))
    yield case(3, [3, 3], None, smooth_softmax=1)
    yield case(1, [7, 4], 6, None, None, None, None, *weights(real(4)))
    for stage in (1, 2):
        yield case(3, [7], 4, outputs="ykvs", qk_output=stage)
    yield case(3, [7], 4, *angles(9, 8, HALF), do_rotary=1, packed=True, dtype=HALF)
    # The rows of a prompt's padding mean nothing, so only the others are compared.
    padded = case(4, [4, 2], 0, *angles(9, 8), do_rotary=1)
    padded.then = "s = Constant<value_ints=[0, 1]>() r = Gather<axis=1>(y, s)"
    padded.results = "rkv"
    yield padded


def rotary():
    positions = levels(2, 3, dtype=np.int64, low=0, high=8)
    yield Case("RotaryEmbedding", [real(2, 3, 16), positions, *angles(9, 4)], opset=14)
    yield Case(
        "RotaryEmbedding", [real(2, 3, 16), np.array([4]), *angles(9, 4)], {"interleaved": 1}
    )
    yield Case("RotaryEmbedding", [real(2, 2, 3, 8), positions, *angles(9, 4)], {"scale": 0.5})
    part = {"rotary_embedding_dim": 4, "num_heads": 2}
    yield Case("RotaryEmbedding", [real(2, 3, 16), positions, *angles(9, 2)], part)
    yield Case(
        "RotaryEmbedding",
        [real(2, 2, 3, 8), np.array([1]), *angles(9, 2)],
        part | {"interleaved": 1},
    )
    yield Case("RotaryEmbedding", [real(2, 3, 16, dtype=HALF), positions, *angles(9, 4, HALF)])


def cases():
    return [*projected(), *multi_head(), *grouped(), *rotary()]

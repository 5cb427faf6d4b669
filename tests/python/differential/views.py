"""Cases in which fuse turns movement into indexing: in chains, norms, products and attention."""

import numpy as np

from differential.draw import Kind, cases

SUMS = Kind.SUMS
TYPES = "float float16"


def repeated(stem, count):
    return " ".join(f"{stem}.{index}" for index in range(count))


def regrouped(d, shape):
    """Two neighbouring axes as one, or one as two."""
    axis = d.rng.integers(len(shape))
    factors = [n for n in (2, 3, 4, 8) if shape[axis] % n == 0]
    if factors and len(shape) < 5 and d.flip():
        factor = d.pick(*factors)
        parts = [factor, shape[axis] // factor][:: d.pick(1, -1)]
        return [*shape[:axis], *parts, *shape[axis + 1 :]]
    return [*shape[:axis], int(np.prod(shape[axis : axis + 2])), *shape[axis + 2 :]]


def move(d, x, shape):
    """One movement of `x`, and the shape of its result."""
    axis = int(d.rng.integers(len(shape)))
    size = shape[axis]

    def along(length):
        return [*shape[:axis], length, *shape[axis + 1 :]]

    how = d.pick("transpose", "transpose", "reshape", "reshape", "slice", "split", "concat", "pad")
    if how == "transpose":
        order = [int(each) for each in d.rng.permutation(len(shape))]
        return d.node("Transpose", x, perm=order), [shape[each] for each in order]
    if how == "reshape":
        shape = regrouped(d, shape)
        return d.node("Reshape", x, shape), shape
    if how == "slice":
        start, step = d.pick(0, 1, 8, size // 2) % size, d.pick(1, 1, 1, 2, -1)
        end = size if step > 0 else -size - 1
        length = len(range(size)[start:end:step])
        return d.node("Slice", x, [start], [end], [axis], [step]), along(length)
    if how == "split" and size > 1:
        sizes, taken = [size // 2, size - size // 2], d.flip()
        return d.node("Split", x, sizes, axis=axis, outputs=2)[taken], along(sizes[taken])
    if how == "pad":
        pads = [0] * (2 * len(shape))
        pads[axis], pads[len(shape) + axis] = d.pick(0, 1, 8), d.pick(0, 3, 8)
        return d.node("Pad", x, pads, d.pick(None, 2)), along(size + sum(pads))
    extra = [d.pick(1, 8, size) for _ in range(d.pick(1, 1, 4))]
    parts = [d.data(along(length), "normal") for length in extra]
    parts.insert(d.rng.integers(len(parts) + 1), x)
    return d.node("Concat", *parts, axis=axis), along(size + sum(extra))


def wander(d, x, shape, steps):
    """Movements with exact arithmetic among them."""
    for _ in range(steps):
        if np.prod(shape) < 4000:
            x, shape = move(d, x, shape)
        if d.flip():
            x = d.node(d.pick("Max", "Min"), x, d.weight(d.narrowed(shape)))
    return x, shape


def image(d, channels):
    """The result of a convolution, which may then be channels-last. Its sums are exact."""
    shape = [d.pick(1, 2), channels, d.pick(1, 4, 6), d.pick(2, 5, 8)]
    x = d.data([shape[0], 8, *shape[2:]], "normal")
    return d.node(
        "Conv", x, d.typed(np.eye(8)[d.rng.integers(8, size=channels), :, None, None])
    ), shape


def convolved(d, x, shape):
    return d.node("Conv", x, d.values([8, shape[1], *[1] * (len(shape) - 2)], "normal"))


@cases(repeated("moved", 4), types=f"{TYPES} int32", since=13)
def moved_chain(d):
    shape = [d.pick(1, 2, 3, 8, 12, 16) for _ in range(d.pick(2, 3, 3))]
    x, shape = wander(d, d.data(shape), shape, d.pick(2, 3, 5))
    first = d.node("Neg", x)
    return [first, d.node("Max", first, d.data(shape))][d.flip() :]


@cases(repeated("moved_image", 3), SUMS, types=TYPES, since=13, floor=16)
def moved_image(d):
    x, shape = wander(d, *image(d, d.pick(8, 12, 16)), d.pick(1, 2, 4))
    return convolved(d, x, shape) if len(shape) in (3, 4) else x


@cases(repeated("moved_norm", 3), SUMS, types=TYPES, since=17, floor=16)
def norm_between_chains(d):
    shape = [2, d.pick(3, 8), d.pick(6, 24, 104)]
    x, shape = image(d, 16) if d.flip() else (d.data(shape, d.pick("normal", "spotted")), shape)
    x, shape = wander(d, x, shape, d.pick(1, 2, 3))
    total = d.node("Add", x, d.data(shape, "zeros"))
    if d.flip():
        y = d.node(d.pick("Softmax", "LogSoftmax"), total, axis=d.axis(len(shape)))
    else:
        # Rows may be nearly constant, and ONNX Runtime's variance of those is poor.
        y = d.node("LayerNormalization", total, d.weight(shape[-1:]), epsilon=1.0)
    return [total, d.node("Mul", y, d.weight(d.narrowed(shape)))][d.flip() :]


@cases(repeated("groups", 2), SUMS, types=TYPES, since=13, floor=16)
def norm_by_groups(d):
    """As PyTorch writes it."""
    groups = d.pick(1, 2, 4)
    x, shape = image(d, groups * d.pick(2, 6, 8, 10))
    ones = d.typed(np.ones(groups))
    y = d.node("InstanceNormalization", d.node("Reshape", x, [0, groups, -1]), ones, 0 * ones)
    y = d.node("Reshape", y, d.node("Shape", x))
    y = d.node("Mul", y, d.values([shape[1], 1, 1], "normal"))
    return convolved(d, d.node("Relu", y), shape)


@cases(repeated("narrow_groups", 2), SUMS, types=TYPES, since=13, floor=16)
def padded_or_grouped_convolution(d):
    x, shape = image(d, 16)
    group, size = d.pick(16, 16, 8, 4, 2), d.pick(2, 3, 5)
    x = d.node("Pad", x, [0, 0, size, d.pick(0, 1), 0, 0, d.pick(0, 1), size], d.pick(None, 0, 1))
    filters = d.values([16, 16 // group, size, size], "normal")
    y = d.node("Conv", x, filters, group=group, strides=[d.pick(1, 2)] * 2, pads=[d.flip()] * 4)
    return convolved(d, y, shape)


@cases(repeated("phases", 2), SUMS, types=TYPES, since=13, floor=16)
def transposed_convolution(d):
    x, shape = image(d, 16)
    group, strides = d.pick(1, 1, 2), [d.pick(1, 2, 3), d.pick(2, 4)]
    sizes = [stride + d.pick(0, 1, 2) for stride in strides]
    shape[1] = d.pick(6, 16)
    filters = d.values([16, shape[1] // group, *sizes], "normal")
    options = {"pads": [d.flip(), d.flip(), 0, d.flip()], "output_padding": [0, d.flip()]}
    y = d.node("ConvTranspose", x, filters, group=group, strides=strides, **options)
    return convolved(d, y, shape) if d.flip() else y


@cases(repeated("viewed_attention", 3), SUMS, types=TYPES, since=13, floor=16)
def attention_on_views(d):
    """Heads are cut from one tensor, share keys, have any size, and stand in windows."""
    tokens, size, shared = d.pick(1, 9, 49, 70), d.pick(6, 16, 20, 40), d.pick(1, 2)
    heads = 2 * shared
    in_windows = d.flip()  # Their masks make weights that may or may not round to zero.
    flavour = "normal" if in_windows else d.pick("normal", "spotted")
    packed = d.data([4, tokens, heads + 4, size], flavour)
    by_head = d.node("Transpose", packed, perm=[0, 2, 1, 3])
    q, k, v = d.node("Split", by_head, [heads, 2, 2], axis=1, outputs=3)

    def repeat(x):
        wide = d.node("Expand", d.node("Unsqueeze", x, [2]), [4, 2, shared, tokens, size])
        return d.node("Reshape", wide, [4, heads, tokens, size])

    k, v = repeat(k), repeat(v)
    if d.flip():
        k = d.node("Transpose", d.node("Reshape", k, [-1, tokens, size]), perm=[0, 2, 1])
        k = d.node("Reshape", k, [4, heads, size, tokens])
    else:
        k = d.node("Transpose", k, perm=[0, 1, 3, 2])
    scores = d.node("MatMul", d.node("Mul", q, 0.0625), k)
    if d.flip():
        scores = d.node("Add", scores, d.weight([1, heads, tokens, tokens]))
    if in_windows:
        windows = d.node("Reshape", scores, [2, 2, heads, tokens, tokens])
        mask = d.typed(np.where(np.tri(tokens) > d.rng.random([2, 1, 1, 1]), 0, -100))
        scores = d.node("Reshape", d.node("Add", windows, mask), [4, heads, tokens, tokens])
    return d.node("MatMul", d.node("Softmax", scores, axis=-1), v)


@cases(repeated("quantized_chain", 4), SUMS, types="float", since=13, floor=16)
def convolution_of_levels(d):
    """Every scale is a power of two, so the sums are exact, and round to one level."""
    x, shape = image(d, 8)
    scale, zero = d.typed(0.25), np.array(d.pick(0, -3), "i1")
    x = d.node("DequantizeLinear", d.node("QuantizeLinear", x, scale, zero), scale, zero)
    levels = d.values([8, shape[1], 1, 1], "normal", "i1")
    filters = d.node("DequantizeLinear", levels, d.typed(2.0 ** -d.rng.integers(6, size=8)), axis=0)
    y = d.node("Conv", x, filters)
    if d.flip():
        return d.node("Relu", y)
    return d.node("DequantizeLinear", d.node("QuantizeLinear", y, scale, zero), scale, zero)

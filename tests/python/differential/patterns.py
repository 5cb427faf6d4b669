"""Cases of several nodes, as simplify merges them and fuse groups them."""

import numpy as np

from differential.draw import FLOATS, Kind, cases, enum_of
from differential.elementwise import field

SUMS = Kind.SUMS
INTEGERS = "int8 uint8 int16 int32 uint32 int64"


def spelled_gelu(d, x):
    inner = d.node("Add", d.node("Erf", d.node("Div", x, 2**0.5)), 1)
    return d.node("Mul", d.node("Mul", x, inner), 0.5)


def spelled_tanh_gelu(d, x):
    cubic = d.node("Add", x, d.node("Mul", d.node("Pow", x, 3), 0.044715))
    inner = d.node("Add", d.node("Tanh", d.node("Mul", cubic, (2 / np.pi) ** 0.5)), 1)
    return d.node("Mul", d.node("Mul", x, 0.5), inner)


ACTIVATIONS = {
    "relu": lambda d, x: d.node("Relu", x),
    "clip": lambda d, x: d.node("Clip", x, min=0, max=d.pick(6, None)),
    "leaky": lambda d, x: d.node("LeakyRelu", x, alpha=d.pick(0.1, 0.0, 2.0)),
    "tanh": lambda d, x: d.node("Tanh", x),
    "sigmoid": lambda d, x: d.node("Sigmoid", x),
    "hard_sigmoid": lambda d, x: d.node("HardSigmoid", x),
    "hard_swish": lambda d, x: d.node("Mul", x, d.node("HardSigmoid", x, alpha=1 / 6)),
    "swish": lambda d, x: d.node("Mul", x, d.node("Sigmoid", x)),
    "gelu": spelled_gelu,
    "tanh_gelu": spelled_tanh_gelu,
}
STEEP = ("relu", "clip", "leaky", "tanh")


def each(stems, names):
    return " ".join(f"{stem}.{name}" for stem in stems.split() for name in names)


@cases(each("matmul conv", STEEP), SUMS, types=FLOATS, since=13)
@cases(
    each("matmul conv", [a for a in ACTIVATIONS if a not in STEEP]),
    SUMS,
    types=FLOATS,
    since=13,
    floor=8,
)
def product_with_epilogue(d):
    flavour = d.pick("normal", "spotted", "spotted", "tiny", "zeros", "offset")
    channels, width = d.pick(1, 3, 8, 16), d.pick(1, 8, 16)
    if d.op == "conv":
        group, size = d.pick(1, 1, channels), d.pick(1, 3)
        width, shape = width if group == 1 else channels, [d.pick(1, 2), channels, 6, 5]
        filters = d.values([width, channels // group, size, size], "normal")
        y = d.node("Conv", d.data(shape, flavour), filters, group=group, pads=[size // 2] * 4)
        shape[1], bias = width, [width, 1, 1]
    else:
        shape, bias = [2, d.size(1), width], [width]
        y = d.node("MatMul", d.data([*shape[:2], channels], flavour), d.weight([channels, width]))
    if d.flip():
        y = d.node("Add", y, d.values(bias, "tiny" if flavour == "tiny" else "normal"))
    if d.flip():
        y = d.node("Add", y, d.data(shape, flavour))
    return ACTIVATIONS[d.name.partition(".")[2].partition("/")[0]](d, y)


@cases("conv_affine conv_affine.more", SUMS, types=FLOATS, since=13, floor=16)
def convolution_and_affine(d):
    """Large inputs and small scales, or the reverse, leave the folded weights little room."""
    magnitude = d.pick(1, 1, 1000, 1e-3)
    x = d.input(
        d.typed(d.values([1, 4, 5, 5], d.pick("normal", "spotted")).astype("f8") * magnitude)
    )
    op = d.pick("Conv", "Conv", "ConvTranspose")
    filters = d.typed(d.rng.normal(0, d.pick(1, 1e-3), [4, 4, 2, 2]))
    y = d.node(op, x, filters, d.values([4], "normal") if d.flip() else None)
    scale = d.typed(d.rng.normal(0, 1 / magnitude, 4) * d.rng.choice([1, 1, 1, 0], 4))
    if d.flip():
        return d.node("Mul", y, scale.reshape(4, 1, 1))
    zeros = d.values([4], d.pick("zeros", "normal"))
    return d.node("BatchNormalization", y, scale, zeros, zeros, d.values([4], "positive"))


@cases("norm norm.rms", SUMS, types=FLOATS, since=13, floor=16)
def spelled_norm(d):
    shape = [d.size(1), d.pick(1, 3, 7, 64, 259)]
    flavour = d.pick("normal", "spotted", "offset", "tiny", "zeros", "ones")
    d.steady = flavour in ("ones", "zeros")
    x = d.input(d.typed(np.ones(shape))) if flavour == "ones" else d.data(shape, flavour)
    if not d.steady and d.flip():
        x = d.node("Add", x, d.data(shape, "normal"))
    if "rms" not in d.name:
        x = d.node("Sub", x, d.node("ReduceMean", x, axes=[-1]))
    variance = d.node("ReduceMean", d.node("Pow", x, 2), axes=[-1])
    epsilon = d.pick(1e-5, 1e-12) if d.dtype.itemsize > 2 else 1e-3
    y = d.node("Div", x, d.node("Sqrt", d.node("Add", variance, epsilon)))
    return d.node("Mul", y, d.values(shape[1:], "normal"))


@cases("attention attention.more", SUMS, types=FLOATS, since=13, floor=16)
def spelled_attention(d):
    queries, keys, width = d.size(1), d.pick(d.size(1), 70), d.pick(4, 32, 64)
    q = d.data([2, 2, queries, width], d.pick("normal", "normal", "spotted", "zeros"))
    k = d.node("Transpose", d.data([2, 2, keys, width], "normal"), perm=[0, 1, 3, 2])
    scores = d.node("Mul", d.node("MatMul", q, k), 0.125)
    hidden = d.rng.random([queries, keys]) < 0.3
    hidden[0] |= bool(d.flip())
    masked = d.pick(None, "added", "chosen")
    if masked == "added":
        scores = d.node("Add", scores, d.input(d.typed(np.where(hidden, -np.inf, 0))))
    elif masked == "chosen":
        scores = d.node("Where", d.input(hidden), d.pick(-np.inf, -1e4), scores)
    weights = d.node("Softmax", scores, axis=-1)
    if d.flip():
        weights = d.node("Where", d.node("IsNaN", weights), 0, weights)
    return d.node("MatMul", weights, d.data([2, 2, keys, width], d.pick("normal", "spotted")))


@cases("chain chain.more chain.again", types=f"float double {INTEGERS}", since=14)
def chain(d):
    """Each of these nodes rounds or wraps in one way only, so the chain has one right result."""
    shape = field(d)
    values = [d.data(shape), d.data(d.narrowed(shape))]
    x = values[0]
    for _ in range(d.pick(2, 3, 5)):
        op = d.pick("Add", "Sub", "Mul", "Mul", "Max", "Min", "Abs", "Relu", "Where")
        other = d.pick(*values)
        if op == "Where":
            x = d.node("Where", d.node(d.pick("Greater", "Less", "Equal"), x, other), x, values[0])
        else:
            x = d.node(op, x) if op in ("Abs", "Relu") else d.node(op, x, other)
        values.append(x)
    return x


@cases("overflow", types=INTEGERS, since=14)
def overflow(d):
    x = d.data(field(d), "edges")
    grown = d.node(d.pick("Add", "Mul"), x, d.pick(1, 2, 64))
    return d.node("Greater", grown, x) if d.flip() else d.node("Div", grown, 2)


@cases("least_integer", types="int8 int16 int32 int64", since=14)
def least_integer(d):
    """Its magnitude is negative, which a compiler may take for impossible."""
    x = d.data(field(d), "edges")
    return d.node("Less", d.node("Abs", x), 0)


@cases("difference_of_squares", types="float double")
def difference_of_squares(d):
    x = d.values([64], "positive")
    a = d.input(x)
    return d.node("Sqrt", d.node("Sub", d.node("Mul", a, a), d.input(x * x)))


@cases("round_trip", types="float double")
def round_trip(d):
    x = d.node("Mul", d.data(field(d)), 1.25)
    narrow = d.node("Cast", x, to=enum_of(d.pick("f2", "f4")))
    return d.node("Sub", d.node("Cast", narrow, to=enum_of(d.storage)), x)


@cases("sizes sizes.more sizes.again", types=INTEGERS, since=14)
def arithmetic_on_sizes_and_data(d):
    """Inference follows a short list with a known element, and must wrap wherever a run would."""
    known = d.node("Cast", d.node("Shape", d.data([d.size(), 5])), to=enum_of(d.storage))
    x = first = d.pick(known, d.node("Concat", d.data([2], "edges"), known, axis=0))
    large = np.iinfo(d.dtype).max // d.pick(2, 3, 4) + 1
    for _ in range(d.pick(1, 2)):
        k = d.pick(2, 3, large, 2 ** (4 * d.dtype.itemsize))
        step = d.pick("scale", "shift", "narrow", "compare", "square", "remainder")
        if step == "scale":
            x = d.node("Div", d.node("Mul", x, k), k)
        elif step == "shift":
            x = d.node(d.pick("Max", "Min"), d.node("Add", d.node("Add", x, large), large), x)
        elif step == "narrow":
            narrow = d.node("Cast", d.node("Mul", x, k), to=enum_of(d.pick("i4", "i1", "u4")))
            x = d.node("Div", d.node("Cast", narrow, to=enum_of(d.storage)), k)
        elif step == "compare":
            x = d.node("Where", d.node("Less", x, d.node("Add", x, k)), first, d.node("Abs", x))
        elif step == "square":
            x = d.node("Max", d.node("Abs", d.node("Mul", x, x)), 0)
        else:
            x = d.node("Mod", d.node("Mul", x, k), k, fmod=0)
    return x


@cases("short_reals", Kind.ROUNDS, types="float double", since=13)
def short_reals(d):
    """Inference computes up to eight constant floats itself."""
    op = d.pick("Add", "Mul", "Div", "Min", "Max", "Pow", "Mod", "Less", "Equal")
    y = d.node(op, d.values([8], "edges"), d.values([8], "edges"), fmod=1)
    return d.node("Where", d.data([8], dtype=bool), y, y) if op not in ("Less", "Equal") else y


@cases("spatial_mean", SUMS, types=FLOATS)
def spatial_mean(d):
    return d.node("ReduceMean", d.data(d.shape(4, 4)), axes=[2, 3])

"""Cases of the operators that work element by element."""

import numpy as np

from differential.draw import BFLOAT16, NUMBERS, TYPES, Kind, cases, enum_of, is_float

ROUNDS = Kind.ROUNDS


def field(d) -> list[int]:
    """Mostly enough elements to meet every edge value."""
    return d.pick([5, 37], [5, 37], [2, 3, 32], [211], d.shape())


@cases("Abs Neg Ceil Floor Round Sign Relu Not BitwiseNot IsNaN Identity")
@cases("Sqrt Reciprocal Exp Tanh Erf Softsign Sinh Cosh Asin Atan Asinh Atanh", ROUNDS)
@cases("Log Sin Cos Tan Acos Acosh Sigmoid Softplus Mish HardSwish", ROUNDS, floor=4)
def unary(d):
    return d(d.data(field(d)))


@cases("IsInf")
def is_inf(d):
    return d(d.data(field(d)), detect_negative=d.flip(), detect_positive=d.flip())


@cases("LeakyRelu ThresholdedRelu Swish", ROUNDS)
@cases("Elu Selu Celu HardSigmoid", ROUNDS, floor=8)
def activation(d):
    alpha = d.pick(None, 0.5, 2.0, *([] if d.op == "Celu" else [0.0]), -1.5)
    return d(d.data(field(d)), alpha=alpha, beta=d.pick(None, 0.25), gamma=d.pick(None, 3.0, -1.0))


@cases("Gelu", ROUNDS, floor=8)
def gelu(d):
    return d(d.data(field(d)), approximate=d.pick("none", "tanh"))


@cases("Shrink", ROUNDS)
def shrink(d):
    flavour = None if is_float(d.dtype) else "normal"
    bias = d.pick(None, 0.5, 1.0) if d.dtype.kind == "u" else d.pick(None, 0.5, 2.0, -1.5)
    return d(d.data(field(d), flavour), lambd=d.pick(None, 1.5, 2.0, 0.1), bias=bias)


@cases("Clip")
def clip(d):
    least, most = d.pick(None, 0, 1, 7), d.pick(None, 6, 0, 100)
    if d.opset >= 11 and d.flip():
        least, most = d.data([]), d.data([])
    return d(d.data(field(d)), min=least, max=most)


def pair(d, second=None):
    shape = field(d)
    return d.data(shape), d.data(d.narrowed(shape), second)


@cases("And Or Xor BitwiseAnd BitwiseOr BitwiseXor Equal Less Greater LessOrEqual GreaterOrEqual")
@cases("StringConcat")
@cases("Add Sub Mul", ROUNDS)
def binary(d):
    return d(*pair(d)[:: d.pick(1, -1)])


@cases("PRelu", ROUNDS)
def prelu(d):
    return d(*pair(d, d.pick("normal", "zeros", "edges")))


@cases("Add.neutral Sub.neutral Mul.neutral Div.neutral Pow.neutral", ROUNDS, types="float int32")
def neutral(d):
    operands = [d.data(field(d)), d.typed(np.full(d.pick([], [1], [1, 1, 1, 1]), d.flip()))]
    if d.op == "Div" and not is_float(d.dtype):
        return d(operands[0], 1)
    return d(*operands[:: 1 if d.op == "Pow" else d.pick(1, -1)])


@cases("Div Mod", ROUNDS)
def divide(d):
    shape = field(d)
    a, b = d.values(shape), d.values(d.narrowed(shape))
    if not is_float(d.dtype):
        b[(b == 0) | (b.astype("f8") == -1)] = 3  # These trap in ONNX Runtime.
    return d(d.input(a), d.input(b), fmod=1 if is_float(d.dtype) else d.flip())


@cases("BitShift")
def shift(d):
    shape = field(d)
    amounts = d.rng.integers(8 * d.dtype.itemsize, size=d.narrowed(shape))
    return d(d.data(shape), d.input(d.typed(amounts)), direction=d.pick("LEFT", "RIGHT"))


@cases("Pow", ROUNDS)
def power(d):
    shape = field(d)
    other = np.dtype(d.pick("f4", "f8", "i4", "i8")) if d.opset >= 12 and d.flip() else d.dtype
    exponents = [0, 1, 2, 3, 4, 5, *([0.5, 1.5] if is_float(other) else [])]
    if is_float(d.dtype):
        base = d.values(shape)
        exponents += [-1, -2, *([-0.5, np.inf, np.nan] if is_float(other) else [])]
    else:
        base = np.abs(d.values(shape, "normal")) if is_float(other) else d.values(shape, "normal")
    exponent = np.asarray(d.rng.choice(exponents, d.pick([], [], d.narrowed(shape))))
    exponent = d.typed(exponent) if other == d.dtype else exponent.astype(other)
    return d(d.input(base), exponent if d.flip() else d.input(exponent))


@cases("Max Min")
@cases("Sum Mean", Kind.SUMS)
def variadic(d):
    shape = field(d)
    others = [d.narrowed(shape) if d.opset >= 8 else shape for _ in range(d.pick(0, 1, 1, 2, 3))]
    return d(*(d.data(each) for each in [shape, *others]))


@cases("Where", slot=1)
def where(d):
    shape = field(d)
    condition = d.values(d.narrowed(shape), dtype=bool)
    return d(condition if d.flip() else d.input(condition), *(d.data(shape) for _ in range(2)))


@cases("Dropout")
def dropout(d):
    return d(d.data(field(d)), outputs=d.pick(1, 2) if d.opset >= 12 else 1)


def cast_target(d):
    return d.pick(*(t for t in TYPES.values() if t != BFLOAT16 and t.kind != "O"))


def holds(integer, values):
    with np.errstate(all="ignore"):
        reals = np.trunc(values.astype("f8"))
    return (reals >= np.iinfo(integer).min) & (reals < float(np.iinfo(integer).max))


def castable(d, values, to):
    """The values, unless a float is outside the integer type, where the cast is undefined."""
    if not (is_float(d.dtype) and to.kind in "iu"):
        return values
    d.undefined = d.dtype != BFLOAT16 and d.pick(False, False, True)
    return values if d.undefined else np.where(holds(to, values), values, values.dtype.type(1))


@cases("Cast CastLike", types=NUMBERS)
def cast(d):
    to = cast_target(d)
    x = d.input(castable(d, d.values(d.pick(field(d), [7])), to))
    return d(x, to=enum_of(to), target_type=np.zeros([1], to))


@cases("Cast.twice", types=NUMBERS.replace(" bfloat16", ""))
def cast_twice(d):
    middle = cast_target(d)
    last = d.pick(d.dtype, cast_target(d))
    values = castable(d, d.values(field(d)), middle)
    if is_float(middle) and last.kind in "iu":
        # ONNX Runtime merges two casts itself, which changes what an undefined one gives.
        with np.errstate(all="ignore"):
            values = np.where(holds(last, values.astype(middle)), values, values.dtype.type(1))
    return d(d(d.input(values), to=enum_of(middle)), to=enum_of(last))


@cases("Cast.text", types=NUMBERS.replace(" bfloat16", ""), since=9)
def cast_to_text(d):
    return d(d.data([23]), to=enum_of(object))


@cases("Cast.parse", types="string")
def cast_from_text(d):
    to = np.dtype(d.pick("f4", "f8", "f2", "i4", "i8", "u1"))
    reals = ["1.5", "-0.25", "1e-5", "1E8", "INF", "-inf", "NaN", "+INF"] if is_float(to) else []
    return d(d.input(np.array(["0", "7", "100", *reals], object)), to=enum_of(to))


def quantisation(d, shape, integer, real):
    """A scale, a zero point and the attributes: for the tensor, for an axis or for blocks."""
    axis, block, parameters = None, None, []
    if d.opset >= 13 and shape and d.flip():
        axis = d.axis(len(shape))
        parameters = [shape[axis]]
        if d.opset >= 21 and d.flip():
            block, parameters = 2, list(shape)
            parameters[axis] = (shape[axis] + 1) // 2
    scale = np.asarray(d.rng.choice([1, 0.5, 0.125, 4], parameters))
    zero = d.values(parameters, "zeros" if integer == "i4" else "edges", integer)
    return [real(scale), zero], {"axis": axis, "block_size": block}


@cases("QuantizeLinear", types="float float16")
def quantize(d):
    shape = field(d)
    integer = d.pick("u1", "i1", *(["u2", "i2"] if d.opset >= 21 else []))
    values = d.values(shape)
    d.undefined = d.pick(False, False, True)
    values = values if d.undefined else np.clip(np.nan_to_num(values), -6e4, 6e4)
    operands, attributes = quantisation(d, shape, integer, d.typed)
    return d(d.input(values), *operands, **attributes)


@cases("DequantizeLinear", ROUNDS)
def dequantize(d):
    shape = field(d)
    real = d.pick("f4", "f2") if d.opset >= 19 else "f4"
    operands, attributes = quantisation(d, shape, d.dtype.str[1:], lambda s: s.astype(real))
    return d(d.data(shape, dtype=d.dtype), *operands, **attributes)


@cases("DynamicQuantizeLinear")
def dynamic_quantize(d):
    # A range of 255 steps that are powers of two leaves no tie to rounding.
    least = d.pick(0, -255, -100)
    values = d.rng.integers(least, least + 256, [d.size(2), 3]).astype("f4")
    values.flat[:2] = least, least + 255
    return d(d.input(values * np.float32(d.pick(0, 1, 1, 0.25, 2.0**-40))), outputs=3)


@cases("BitCast")
def bit_cast(d):
    return d(d.data(field(d)), to=enum_of(f"u{d.dtype.itemsize}"))

"""Where ONNX Runtime plainly departs from the specification, as docs/operators.md lists it."""

import math
from copy import copy
from dataclasses import replace
from functools import partial

import numpy as np
from onnx import helper
from onnx.reference import ReferenceEvaluator

from differential.draw import feeds_of, is_float, make_model
from differential.judge import Case, attempt


def arrays(draw):
    return [*draw.inputs.values(), *draw.constants.values()]


def always(_) -> bool:
    return True


def has_nan(draw) -> bool:
    return any(is_float(a.dtype) and np.isnan(a).any() for a in arrays(draw))


def is_empty(draw) -> bool:
    return arrays(draw)[0].size == 0


def attributes(draw):
    return {a.name: helper.get_attribute_value(a) for a in draw.nodes[0].attribute}


def operands(draw):
    """Those of the first node, with None for each that it omits, and floats in double."""
    named = {**draw.inputs, **draw.constants}
    given = [named.get(name) for name in [*draw.nodes[0].input, *[""] * 7]]
    return [a.astype("f8") if a is not None and is_float(a.dtype) else a for a in given]


def by_formula(formula):
    """`formula` takes the attributes and the operands, and gives the first result."""

    def result(case: Case):
        first, *others = case.expected
        value = formula(attributes(case.draw), *operands(case.draw))
        return [np.asarray(value).astype(first.dtype), *others]

    return result


def nowhere(_, x, *__):
    return np.zeros((0, int(x != 0)))


def prelu(_, x, slope, *__):
    return np.where(x < 0, x * slope, x)


def shrink(given, x, *_):
    limit, bias = given.get("lambd", 0.5), given.get("bias", 0)
    return np.where(x < -limit, x + bias, np.where(x > limit, x - bias, 0))


def standardize(given, x, *_):
    axes = tuple(axis for axis in given.get("axes", (0, 2, 3)) if axis < x.ndim)
    x = x.astype(np.longdouble)
    return (x - x.mean(axes, keepdims=True)) / (x.std(axes, keepdims=True) + 1e-9)


def group_norm(given, x, scale, bias, *_):
    groups = x.astype(np.longdouble).reshape(len(x), given.get("num_groups", x.shape[1]), -1)
    spread = np.sqrt(groups.var(-1, keepdims=True) + given.get("epsilon", 1e-5))
    y = ((groups - groups.mean(-1, keepdims=True)) / spread).reshape(len(x), len(scale), -1)
    return (y * scale[:, None] + bias[:, None]).reshape(x.shape)


def layer_norm(given, x, scale, bias, *_):
    axes = tuple(range(given.get("axis", -1) % x.ndim, x.ndim))
    x = x.astype(np.longdouble)
    spread = np.sqrt(x.var(axes, keepdims=True) + given.get("epsilon", 1e-5))
    return (x - x.mean(axes, keepdims=True)) / spread * scale + (0 if bias is None else bias)


def rms_norm(given, x, scale, *_):
    axes = tuple(range(given.get("axis", -1) % x.ndim, x.ndim))
    x = x.astype(np.longdouble)
    return x / np.sqrt((x * x).mean(axes, keepdims=True) + given.get("epsilon", 1e-5)) * scale


def global_norm(given, x, *_):
    powers = abs(x.astype(np.longdouble)) ** given.get("p", 2)
    return powers.sum(tuple(range(2, x.ndim)), keepdims=True) ** (1 / given.get("p", 2))


def log_sum_exp(given, x, axes, *_):
    axes = tuple(given.get("axes", () if axes is None else axes))
    if not axes and not given.get("noop_with_empty_axes"):
        axes = tuple(range(x.ndim))
    return np.logaddexp.reduce(x, axes, keepdims=bool(given.get("keepdims", 1)))


def log_softmax(case: Case):
    x, flattens = operands(case.draw)[0], case.draw.opset < 13
    axis = attributes(case.draw).get("axis", 1 if flattens else -1) % x.ndim
    axes = tuple(range(axis, x.ndim)) if flattens else axis
    shifted = x - x.max(axes, keepdims=True)
    return [shifted - np.log(np.exp(shifted).sum(axes, keepdims=True))]


def is_minute(draw) -> bool:
    return "subnormal" in draw.flavours


def is_huge(draw) -> bool:
    return "huge" in draw.flavours


def gelu(given, x, *_):
    if given.get("approximate") == b"tanh":
        return x / (1 + np.exp(-np.sqrt(8 / np.pi) * (x + 0.044715 * x**3)))
    return x / 2 * (1 + np.vectorize(math.erf, "d")(x / np.sqrt(2)))


def is_double(draw) -> bool:
    return draw.dtype == np.float64


def keeps_infinity(case: Case):
    """The lowest number is -inf wherever the window holds nothing else."""
    session, _ = attempt(case.reference)
    feeds = feeds_of([case.reference])
    others = session.run(None, {k: (a != -np.inf).astype(a.dtype) for k, a in feeds.items()})[0]
    first, *rest = nan_is_extreme(case)
    return [np.where(others == 1, first, -np.inf).astype(first.dtype), *rest]


def with_shape(result):
    """For a case whose second result is the shape of its first."""

    def both(case: Case):
        first = result(case)[0]
        return [first, np.array(first.shape)][: len(case.expected)]

    return both


def lengthened(case: Case):
    """A transposed convolution, with the pixels that no tap reaches added at the end."""
    given, (x, _, bias, *_) = attributes(case.draw), operands(case.draw)
    short = case.expected[0]
    y = np.zeros([*short.shape[:2], *np.multiply(x.shape[2:], given["strides"])], short.dtype)
    y[...] = 0 if bias is None else bias.reshape(-1, *[1] * (x.ndim - 2))
    y[tuple(map(slice, short.shape))] = short
    return [y]


def local_response(given, x, *_):
    size = given["size"]
    windows = [x[:, max(c - (size - 1) // 2, 0) : c + size // 2 + 1] for c in range(x.shape[1])]
    sums = np.stack([(window**2).sum(1) for window in windows], 1)
    base = given.get("bias", 1) + given.get("alpha", 1e-4) / size * sums
    return x / base ** given.get("beta", 0.75)


def attend(given, q, k, v, mask, past_k, past_v, *_):
    packed = q.ndim == 3
    if packed:
        heads = given["q_num_heads"], given["kv_num_heads"], given["kv_num_heads"]
        q, k, v = (
            x.reshape(*x.shape[:2], n, -1).swapaxes(1, 2)
            for x, n in zip((q, k, v), heads, strict=True)
        )
    past = 0 if past_k is None else past_k.shape[2]
    if past:
        k, v = np.concatenate([past_k, k], 2), np.concatenate([past_v, v], 2)
    k, v = (x.repeat(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.swapaxes(2, 3) * given.get("scale", q.shape[3] ** -0.5)
    if cap := given.get("softcap"):
        scores = cap * np.tanh(scores / cap)
    seen = np.tri(*scores.shape[2:], past if given.get("is_causal") else k.shape[2], bool)
    if mask is not None and mask.dtype == bool:
        seen = seen & mask
    elif mask is not None:
        scores = scores + mask
    scores = scores + np.where(seen, 0, -np.inf)
    scores = np.where(~seen.any(-1, keepdims=True) & (scores == -np.inf), 0, scores)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    y = weights / weights.sum(-1, keepdims=True) @ v
    return y.swapaxes(1, 2).reshape(len(y), y.shape[2], -1) if packed else y


def pads_for_dilations(draw) -> bool:
    given = attributes(draw)
    return given.get("auto_pad", b"").startswith(b"SAME") and max(given.get("dilations", [1])) > 1


def pool_with_dilations(case: Case):
    """Pools one window at a time, with the padding that the dilated kernel needs."""
    given, x = attributes(case.draw), operands(case.draw)[0].astype("f8")
    op, rank = case.draw.nodes[0].op_type, x.ndim - 2
    positions = np.arange(x.size).reshape(x.shape)
    taps = []
    for axis in range(rank):
        size, kernel = x.shape[axis + 2], given["kernel_shape"][axis]
        stride, dilation = given.get("strides", [1] * rank)[axis], given["dilations"][axis]
        count, lower = -(-size // stride), given["auto_pad"] == b"SAME_LOWER"
        pad = (count - 1) * stride + (kernel - 1) * dilation + 1 - size
        starts = np.arange(count) * stride - int((pad + lower) / 2)
        taps.append(
            [[t for t in s + np.arange(kernel) * dilation if 0 <= t < size] for s in starts]
        )
    y = np.zeros([*x.shape[:2], *map(len, taps)])
    indices = np.zeros(y.shape, "i8")
    for at in np.ndindex(y.shape):
        window = np.ix_(
            at[:1], at[1:2], *(np.array(t[i], int) for t, i in zip(taps, at[2:], strict=True))
        )
        values = x[window].ravel()
        if op == "MaxPool":
            y[at] = values.max(initial=-np.inf)
            indices[at] = positions[window].ravel()[values.argmax()] if values.size else -1
        elif op == "LpPool":
            y[at] = (abs(values) ** given.get("p", 2)).sum() ** (1 / given.get("p", 2))
        else:
            whole = given.get("count_include_pad")
            y[at] = values.sum() / (
                np.prod(given["kernel_shape"]) if whole else max(values.size, 1)
            )
    if given.get("storage_order"):
        planes, pixels = np.divmod(indices, np.prod(x.shape[2:]))
        pixels = np.ravel_multi_index(np.unravel_index(pixels, x.shape[2:]), x.shape[2:], order="F")
        indices = np.where(indices < 0, -1, planes * np.prod(x.shape[2:]) + pixels)
    found = [y.astype(case.expected[0].dtype), indices][: len(case.draw.nodes[0].output)]
    return [*found, np.array(y.shape)][: len(case.expected)]


def in_float(case: Case, unit: float = 1):
    """ONNX Runtime's result for the floats as float32, counted in `unit`."""
    draw = copy(case.draw)
    draw.storage = np.dtype("f4")
    draw.inputs, draw.constants = (
        {
            k: np.asarray(a.astype("f8") / unit, "f4") if is_float(a.dtype) else a
            for k, a in named.items()
        }
        for named in (draw.inputs, draw.constants)
    )
    pairs = zip(attempt(draw)[1], case.expected, strict=True)
    return [
        np.asarray(r.astype("f8") * unit if is_float(r.dtype) else r).astype(e.dtype)
        for r, e in pairs
    ]


def in_double(case: Case):
    """ONNX's own code, where nothing overflows or is truncated on the way."""
    feeds = feeds_of([case.reference])
    first = next(iter(feeds))
    feeds[first] = feeds[first].astype("f8")
    results = ReferenceEvaluator(make_model([case.reference])).run(None, feeds)
    return [np.asarray(r).astype(e.dtype) for r, e in zip(results, case.expected, strict=True)]


def by_onnx(case: Case):
    """ONNX's own code, with half precision computed in float."""
    draw = case.reference
    results = ReferenceEvaluator(make_model([draw])).run(None, feeds_of([draw]))
    return [np.asarray(r).astype(e.dtype) for r, e in zip(results, case.expected, strict=True)]


def zeros(case: Case):
    return [np.zeros_like(y) for y in by_onnx(case)]


def at_own_type(case: Case):
    """ONNX's own code, where ONNX Runtime could only give the result in float."""
    return by_onnx(replace(case, reference=case.draw))


def nan_is_extreme(case: Case):
    """A greatest or least element is NaN where the same of a mask of the NaNs is not zero."""
    session, _ = attempt(case.reference)
    node = case.draw.nodes[0]
    least = node.op_type.endswith("Min") or any(a.s == b"min" for a in node.attribute)
    masks = {
        name: np.asarray(np.isnan(a) * (-1 if least else 1), a.dtype) if is_float(a.dtype) else a
        for name, a in feeds_of([case.reference]).items()
    }
    first, *others = case.expected
    marked = abs(session.run(None, masks)[0]) == 1
    return [np.where(marked, np.nan, first).astype(first.dtype), *others]


# Operators, whether a case meets the departure, and the specification's result.
DEPARTURES = [
    ("Gelu", lambda draw: is_double(draw) or has_nan(draw), by_formula(gelu)),
    ("Erf Sign Clip", has_nan, by_onnx),
    ("HardSwish", is_double, by_formula(lambda _, x, *__: x * np.clip(x / 6 + 0.5, 0, 1))),
    ("Softplus", is_double, by_formula(lambda _, x, *__: np.logaddexp(0, x))),
    ("Mish", is_double, by_formula(lambda _, x, *__: x * np.tanh(np.logaddexp(0, x)))),
    ("GroupNormalization InstanceNormalization", always, by_formula(group_norm)),
    ("LayerNormalization", is_huge, by_formula(layer_norm)),
    ("RMSNormalization", is_huge, by_formula(rms_norm)),
    ("Gather", lambda draw: draw.dtype == object, by_onnx),
    (
        "ConvTranspose",
        lambda draw: attributes(draw).get("auto_pad", b"").startswith(b"SAME"),
        with_shape(lengthened),
    ),
    ("LRN", always, by_formula(local_response)),
    ("MaxPool AveragePool LpPool", pads_for_dilations, pool_with_dilations),
    ("GlobalLpPool", always, by_formula(global_norm)),
    ("LpPool", is_huge, partial(in_float, unit=2.0**64)),
    ("LpPool", is_minute, partial(in_float, unit=2.0**-100)),
    ("MaxPool GlobalMaxPool", lambda draw: is_float(draw.dtype), keeps_infinity),
    ("ReduceMax ReduceMin ScatterElements ScatterND", has_nan, nan_is_extreme),
    ("PRelu", lambda draw: is_float(draw.dtype), by_formula(prelu)),
    ("Shrink", lambda draw: draw.dtype.itemsize >= 4, by_formula(shrink)),
    ("MeanVarianceNormalization", always, by_formula(standardize)),
    ("Attention", always, by_formula(attend)),
    ("LogSoftmax", is_double, log_softmax),
    ("SoftmaxCrossEntropyLoss", is_double, by_onnx),
    ("Gemm", is_empty, by_onnx),
    ("ConvTranspose Resize", is_double, at_own_type),
    (
        "Clip Max Min ReduceMax ReduceMin Relu Sign chain sizes",
        lambda draw: draw.dtype == np.int64,
        by_onnx,
    ),
    ("Mod", lambda draw: draw.dtype.itemsize == 8, by_onnx),
    ("NonZero", lambda draw: arrays(draw)[0].ndim == 0, by_formula(nowhere)),
    ("SplitToSequence", lambda draw: attributes(draw).get("keepdims") == 0, by_onnx),
    ("ReduceL2 ReduceLogSum ReduceLogSumExp", lambda draw: not is_float(draw.dtype), in_double),
    ("ReduceLogSumExp", lambda draw: not is_empty(draw), by_formula(log_sum_exp)),
    ("ArgMax ArgMin", is_empty, by_onnx),
    ("QuantizeLinear", lambda draw: draw.dtype == np.float16, in_float),
    ("ReduceMean", is_empty, zeros),
    ("ReduceMax", lambda draw: is_empty(draw) and draw.dtype == bool, zeros),
    (
        "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMin ReduceProd "
        "ReduceSum ReduceSumSquare",
        is_empty,
        by_onnx,
    ),
]


def follow_specification(case: Case) -> Case | None:
    """The case with the specification's result, if it is one of the departures."""
    for names, applies, result in DEPARTURES:
        if case.draw.op in names.split() and applies(case.draw):
            with np.errstate(all="ignore"):
                expected = result(case)
            slack = [
                s if e.shape == x.shape else np.max(s, initial=0)
                for e, x, s in zip(expected, case.exact, case.slack, strict=True)
            ]
            return replace(case, expected=expected, exact=expected, slack=slack)
    return None

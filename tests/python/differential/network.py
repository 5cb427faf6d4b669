"""Cases of the operators that sum: reductions, products, windows and normalisations."""

import numpy as np

from differential.draw import Kind, cases, is_float
from differential.movement import ordered

SUMS = Kind.SUMS


def rows(d, least_rank=1, least=0):
    shape = d.shape(least_rank, least=least)
    return shape if d.pick(1, 1, 1, 0) or not shape else [*(min(n, 3) for n in shape[:-1]), 259]


@cases("ReduceMax ReduceMin")
@cases("ReduceSum ReduceMean ReduceL1 ReduceL2 ReduceSumSquare", SUMS)
@cases("ReduceLogSum ReduceLogSumExp", SUMS, floor=8)
def reduce(d):
    shape = rows(d, 0)
    axes = d.axes(len(shape)) if shape and d.pick(1, 1, 1, 0) else None
    # Those that leave the integers on the way say nothing of how they wrap.
    small = not is_float(d.dtype) and d.op in ("ReduceL2", "ReduceLogSum", "ReduceLogSumExp")
    x = d.data(shape, "positive" if small else None)
    d.undefined = small and 0 in shape  # No integer is the logarithm of zero.
    return d(x, axes=axes, keepdims=d.flip(), noop_with_empty_axes=d.pick(0, 0, 1))


@cases("ReduceProd", SUMS)
def product(d):
    shape = d.shape(1, 2)
    flavour = d.pick("normal", "spotted", "zeros", "normal" if is_float(d.dtype) else "edges")
    return d(d.data(shape, flavour), axes=[d.axis(len(shape))], keepdims=d.flip())


@cases("CumSum CumProd", SUMS)
def cumulate(d):
    shape = d.shape(1)
    return d(d.data(shape), np.array(d.axis(len(shape))), exclusive=d.flip(), reverse=d.flip())


@cases("Softmax LogSoftmax", SUMS, floor=4)
def softmax(d):
    shape = rows(d)
    values = d.values(shape)
    if values.size and d.pick(0, 0, 1):
        values[d.pick(0, (..., 0))] = -np.inf
    return d(d.input(values), axis=d.pick(None, d.axis(len(shape))))


@cases("MatMul", SUMS)
def matmul(d):
    m, k, n, batch = d.size(), d.pick(d.size(), 64), d.size(), d.shape(0, 2)
    a, b = d.pick([*batch, m, k], [*batch, m, k], [k]), d.pick([*d.narrowed(batch), k, n], [k])
    return d(d.data(a), d.weight(b, d.pick("normal", "normal", "spotted", "zeros")))


@cases("Gemm", SUMS)
def gemm(d):
    m, k, n, ta, tb = d.size(), d.size(), d.size(), d.flip(), d.flip()
    c = d.weight(d.narrowed([m, n]), d.pick("normal", "spotted"))
    scales = (None, 0.0, 0.5, -2.0) if is_float(d.dtype) else (None, 2.0)
    a, b = d.data([k, m] if ta else [m, k]), d.weight([n, k] if tb else [k, n])
    c = c if d.opset < 11 else d.pick(c, c, None)
    return d(a, b, c, transA=ta, transB=tb, alpha=d.pick(*scales), beta=d.pick(*scales))


@cases("Einsum Einsum.more Einsum.again", SUMS)
def einsum(d):
    equation = d.pick(
        *"ij,jk->ik bij,bkj->bik bihd,bjhd->bhij bshk,hkd->dbs i,i-> i,j->ji ij->ji ij-> ii->i "
        "abc,cd->d bi,ij,bj->b ...ij,...j ij,ij->ij ij,jk "
        "bhid,hjd->bhij jd,bid->bij".split()
    )
    sizes = {label: min(d.size(), 5) for label in sorted(set(equation))}
    terms = equation.partition("->")[0].replace("...", ".").split(",")
    stretch = equation != "ii->i" and d.flip()
    shapes = [[d.pick(sizes[x], sizes[x], 1) if stretch else sizes[x] for x in t] for t in terms]
    others = [d.data(shape, "normal") for shape in shapes[1:]]
    # Whether an infinity meets its opposite depends on when an axis that broadcasts is summed.
    first = d.data(shapes[0], d.pick("normal", "offset", "tiny", "zeros") if stretch else None)
    return d(first, *others, equation=equation)


@cases("Det", SUMS, floor=64)
def determinant(d):
    n = d.pick(1, 2, 3, 4)
    return d(d.data([*d.shape(0, 1), n, n], d.pick("normal", "zeros", "tiny")))


def window(d, rank, pooling=False):
    """The sizes of an image, and attributes of a window over it."""
    kernel = [d.pick(1, 2, 3) for _ in range(rank)]
    attributes = {"kernel_shape": kernel, "strides": [d.pick(1, 1, 2, 3) for _ in kernel]}
    padding = d.pick("NOTSET", "NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    if padding == "NOTSET":
        attributes["pads"] = [int(d.rng.integers(k if pooling else 3)) for k in kernel * 2]
    else:
        attributes["auto_pad"] = padding
    attributes["dilations"] = d.pick(None, None, [d.pick(1, 2) for _ in kernel])
    return [d.pick(1, 3, 4, 5, 6, 7, 8) for _ in kernel], attributes


def convolution(d, flavour=None):
    image, attributes = window(d, d.pick(1, 2, 2, 2, 3))
    group = d.pick(1, 1, 2, 8)
    inner, outer = (d.pick(1, 3, 8) for _ in range(2))
    x = d.data([d.pick(1, 1, 2), group * inner, *image], flavour)
    sizes = [group * inner, outer] if d.op == "ConvTranspose" else [group * outer, inner]
    return x, [*sizes, *attributes["kernel_shape"]], group * outer, {**attributes, "group": group}


@cases("Conv ConvTranspose", SUMS)
def convolve(d):
    x, filters, channels, attributes = convolution(d)
    extra = d.pick(None, [int(d.rng.integers(stride)) for stride in attributes["strides"]])
    bias = d.weight([channels]) if d.flip() else None
    y = d(x, d.weight(filters), bias, output_padding=extra, **attributes)
    return y, d.node("Shape", y)


@cases("MaxPool")
@cases("AveragePool LpPool", SUMS)
def pool(d):
    image, attributes = window(d, d.pick(1, 2, 2, 3), pooling=True)
    x = d.data([d.pick(1, 2), d.pick(1, 3, 8), *image])
    y = d(x, ceil_mode=d.flip(), count_include_pad=d.flip(), p=d.pick(1, 2, 3), **attributes)
    return y, d.node("Shape", y)


@cases("MaxPool.indices", since=8)
def pool_with_indices(d):
    image, attributes = window(d, d.pick(1, 2), pooling=True)
    x = ordered(d, [2, 3, *image])
    # ONNX Runtime finds no position for a window of nothing but the lowest number.
    d.undefined |= d.flavours[0] in ("edges", "zeros", "spotted") or d.dtype.kind == "u"
    return d(x, storage_order=d.flip(), outputs=2, **attributes)


@cases("MaxUnpool")
def unpool(d):
    chosen = d.rng.permutation(32)[:8].reshape(1, 2, 2, 2)
    larger = d.pick(None, [1, 2, 4, 4], [1, 2, 5, 5])
    return d(d.data([1, 2, 2, 2]), d.input(chosen), larger, kernel_shape=[2, 2], strides=[2, 2])


@cases("GlobalMaxPool")
@cases("GlobalAveragePool GlobalLpPool", SUMS)
def global_pool(d):
    return d(d.data(rows(d, 3, least=1)), p=d.pick(1, 2, 3))


def steady(d):
    """Notes that a constant row has a mean that no rounding moves."""
    d.steady = d.flavours[0] in ("constant", "zeros") and all(
        np.all(array == 1) or np.all(array == 0) for array in list(d.inputs.values())[:1]
    )


@cases("LayerNormalization RMSNormalization", SUMS, floor=16)
def layer_norm(d):
    shape = rows(d)
    axis = d.pick(-1, d.axis(len(shape)))
    x = d.data(shape)
    steady(d)
    scale = d.weight(d.pick(shape[axis:], shape[axis:], d.narrowed(shape[axis:])))
    bias = d.weight(shape[axis:]) if d.flip() else None
    outputs = d.pick(1, 1, 3) if d.op == "LayerNormalization" and d.dtype != np.float64 else 1
    return d(x, scale, B=bias, axis=axis, epsilon=d.pick(None, 1e-12, 0.1), outputs=outputs)


@cases("InstanceNormalization BatchNormalization", SUMS, floor=16)
@cases("GroupNormalization", SUMS, floor=16, since=21)
def channel_norm(d):
    shape = rows(d, 2 if d.op == "BatchNormalization" else 3)
    groups = d.pick(1, 2, 3)
    shape[1] = groups * d.pick(1, 2)
    operands = [d.data(shape), d.weight(shape[1:2]), d.weight(shape[1:2])]
    steady(d)
    if d.op == "BatchNormalization":
        operands += [d.weight(shape[1:2]), d.weight(shape[1:2], d.pick("positive", "zeros"))]
    return d(*operands, num_groups=groups, epsilon=d.pick(None, 0.1))


@cases("MeanVarianceNormalization", SUMS, floor=16)
def standardise(d):
    return d(d.data(d.shape(4, 4, least=1)), axes=d.pick(None, [1], [2, 3], [0, 1, 2, 3]))


@cases("LpNormalization", SUMS)
def lp_norm(d):
    shape = rows(d, least=1)  # ONNX Runtime divides by an empty axis's size.
    return d(d.data(shape), axis=d.axis(len(shape)), p=d.pick(1, 2))


@cases("LRN", SUMS)
def local_response(d):
    return d(
        d.data(d.shape(4, 4)), size=d.pick(1, 3, 5), alpha=d.pick(None, 0.1), beta=d.pick(None, 0.5)
    )


@cases("Attention Attention.more Attention.again", SUMS, floor=16)
def attention(d):
    batch, heads, width = d.pick(1, 2), d.pick(1, 2), d.pick(4, 8, 64)
    queries, keys, past = d.size(1), d.size(1), d.pick(0, 0, 3)
    query_heads, packed = heads * d.pick(1, 2), d.flip()

    def tensor(count, length, flavour):
        shape = [batch, length, count * width] if packed else [batch, count, length, width]
        return d.data(shape, flavour)

    q = tensor(query_heads, queries, d.pick("normal", "normal", "spotted", "zeros", "tiny"))
    k, v = tensor(heads, keys, "normal"), tensor(heads, keys, None)
    hidden = d.rng.random([queries, past + keys]) < 0.3
    hidden[0] |= bool(d.flip())
    # A large mask rounds the scores. Under a cap ONNX Runtime cannot say by how much.
    cap = d.pick(None, None, None, 2.0)
    added = d.typed(np.where(hidden, d.pick(-np.inf, -4 if cap else -1e4), 0))
    mask = d.pick(None, ~hidden, added)
    cache = [d.data([batch, heads, past, width], "normal") for _ in range(2)] if past else []
    return d(
        *(q, k, v, mask if mask is None else d.input(mask), *cache),
        is_causal=d.flip(),
        scale=d.pick(None, None, 0.25, -0.5),
        softcap=cap,
        q_num_heads=query_heads if packed else None,
        kv_num_heads=heads if packed else None,
        outputs=3 if past else 1,
    )


@cases("RotaryEmbedding", SUMS, floor=16)
def rotary(d):
    batch, length, turned = d.size(1), d.size(1), d.pick(0, 4)
    positions = d.input(d.rng.integers(20, size=[batch, length])) if d.flip() else None
    table = [*([20] if positions else [batch, length]), (turned or 8) // 2]
    packed = d.flip()
    x = d.data([batch, length, 16] if packed else [batch, 2, length, 8])
    return d(
        *(x, d.weight(table), d.weight(table), positions),
        interleaved=d.flip(),
        rotary_embedding_dim=turned,
        num_heads=2 if packed else None,
    )


@cases("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss", SUMS, floor=8)
def loss(d):
    shape = d.shape(2, least=1)
    ignored = d.pick(None, 0, -100)
    labels = d.rng.integers(shape[1], size=[shape[0], *shape[2:]])
    labels = np.where(d.rng.random(labels.shape) < 0.2, ignored or 0, labels)
    weights = d.weight(shape[1:2], "positive") if d.flip() else None
    reduction = d.pick("none", "sum", "mean")
    return d(d.data(shape), d.input(labels), weights, ignore_index=ignored, reduction=reduction)


@cases("RNN GRU LSTM", SUMS, floor=64)
def recurrent(d):
    gates, hidden = {"RNN": 1, "GRU": 3, "LSTM": 4}[d.op], d.pick(1, 4)
    direction = d.pick("forward", "reverse", "bidirectional")
    ways, steps, batch = 1 + (direction == "bidirectional"), d.pick(1, 3), d.pick(1, 3)
    x = d.data([steps, batch, 3], d.pick("normal", "normal", "zeros", "tiny"))
    weights = [d.weight([ways, gates * hidden, n]) for n in (3, hidden)]
    return d(
        *(x, *weights, d.weight([ways, 2 * gates * hidden]) if d.flip() else None),
        sequence_lens=d.pick(None, d.rng.integers(steps + 1, size=batch).astype("i4")),
        initial_h=d.data([ways, batch, hidden], "normal") if d.flip() else None,
        hidden_size=hidden,
        direction=direction,
        clip=d.pick(None, None, 1.0),
        linear_before_reset=d.flip(),
        outputs=2,
    )


def picture(d, flavour=None):
    return d.data([d.pick(1, 2), d.pick(1, 3), d.size(1), d.size(1)], flavour)


@cases("Resize Resize.more Upsample", SUMS)
def resize(d):
    modes = ["nearest", "linear", *(["cubic"] if d.opset >= 11 else [])]
    mode = d.pick(*modes) if is_float(d.dtype) else "nearest"
    # A neighbour of weight zero may or may not spread its NaN.
    x = picture(d, None if mode == "nearest" else d.pick("normal", "constant", "tiny", "huge"))
    factors = (1, 2, 1.5, 3, *([] if d.op == "Upsample" else [0.5, 0.75]))
    # ONNX Runtime's cubic weights cancel in float, unless the positions are binary fractions. So
    # it can judge other positions only in half precision.
    binary = mode == "cubic" and d.dtype.itemsize > 2
    factors = (1, 2, 4, 0.5) if binary else factors
    scales = [1.0, 1.0, float(d.pick(*factors)), float(d.pick(*factors))]
    if d.opset < 9:
        return d(x, scales=scales, mode=mode)
    given = np.array(scales, "f4")
    operands = {"scales": given if d.flip() else d.input(given, decides_sizes=True)}
    if d.opset >= 13 and not binary and d.flip():
        operands = {"sizes": [*d.inputs[x].shape[:2], d.size(1), d.size(1)]}
    spaces = [
        "half_pixel",
        "pytorch_half_pixel",
        "asymmetric",
        *([] if binary else ["align_corners"]),
    ]
    y = d(
        x,
        roi=np.zeros([0], "f4") if d.opset < 13 else None,
        mode=mode,
        coordinate_transformation_mode=d.pick(*spaces),
        nearest_mode=d.pick("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
        exclude_outside=d.flip() if mode == "cubic" else None,
        **operands,
    )
    return y, d.node("Shape", y)


@cases("GridSample", SUMS, floor=64, types="float float16 bfloat16 double")
def grid_sample(d):
    x = picture(d, "normal")
    # Off the ties between two neighbours.
    grid = d.typed(d.rng.uniform(-1.4, 1.4, [d.inputs[x].shape[0], d.size(1), 3, 2]))
    prefix = "bi" if d.opset < 20 else ""
    mode = d.pick(
        prefix + "linear", prefix + "cubic", *(["nearest"] if d.dtype.itemsize > 2 else [])
    )
    padding = d.pick("zeros", "border", "reflection")
    return d(x, d.input(grid), mode=mode, padding_mode=padding, align_corners=d.flip())


@cases("AffineGrid", SUMS, floor=16)
def affine_grid(d):
    return d(d.data([2, 2, 3], "normal"), [2, 1, d.size(1), d.size(1)], align_corners=d.flip())


@cases("RoiAlign", SUMS, floor=64)
def roi_align(d):
    corners = np.sort(d.rng.integers(-4, 36, [d.size(), 2, 2]) / 4, 1).reshape(-1, 4)
    return d(
        *(d.data([2, 3, 8, 8], "normal"), d.typed(corners), d.rng.integers(2, size=len(corners))),
        mode=d.pick("avg", "max"),
        output_height=2,
        output_width=d.pick(1, 4),
        sampling_ratio=d.pick(0, 2),
        coordinate_transformation_mode=d.pick("half_pixel", "output_half_pixel"),
    )


@cases("MaxRoiPool")
def roi_pool(d):
    corners = np.sort(d.rng.integers(9, size=[3, 2, 2]), 1).reshape(-1, 4)
    regions = d.typed(np.insert(corners, 0, [0, 1, 0], 1))
    return d(d.data([2, 3, 8, 8], "normal"), regions, pooled_shape=[2, 2])


@cases("DeformConv", SUMS, floor=64)
def deform(d):
    offsets = d.data([1, 8, 3, 3], "normal")
    return d(d.data([1, 2, 4, 4], "normal"), d.weight([3, 2, 2, 2]), offsets, d.weight([3]))


@cases("Col2Im", SUMS, types="float float16 bfloat16 double")
def columns_to_image(d):
    return d(d.data([2, 8, 9]), [4, 4], [2, 2])


@cases("DFT", SUMS, floor=64)
def fourier(d):
    parts = d.pick(1, 2)
    x = d.data([2, d.pick(1, 2, 4, 8, 16), parts], d.pick("normal", "zeros", "constant"))
    inverse = d.flip()
    onesided = d.flip() if parts == 1 and not inverse else 0
    return d(x, axis=np.array(1) if d.opset >= 20 else 1, inverse=inverse, onesided=onesided)


@cases("STFT", SUMS, floor=64)
def short_fourier(d):
    taper = d.weight([8]) if d.flip() else None
    return d(d.data([2, 24, 1], "normal"), np.array(4), taper, np.array(8), onesided=d.flip())


def eight_bits(d, shape):
    """Weights small enough that no processor's pairwise sums saturate."""
    return d.rng.integers(0 if d.dtype.kind == "u" else -60, 60, shape).astype(d.dtype)


@cases("MatMulInteger ConvInteger QLinearMatMul QLinearConv")
def integer_product(d):
    if "Conv" in d.op:
        x, filters, _, attributes = convolution(d, "edges")
    else:
        filters, attributes = [d.size(1), d.size(1)], {}
        x = d.data([d.size(1), filters[0]], "edges", d.dtype)
    zeros = [d.values([], "normal", d.dtype) for _ in range(3)]
    if d.op.endswith("Integer"):
        return d(x, eight_bits(d, filters), *zeros[:2], **attributes)
    one, step = np.array(1, "f4"), np.array(256, "f4")
    return d(x, one, zeros[0], eight_bits(d, filters), one, zeros[1], step, zeros[2], **attributes)

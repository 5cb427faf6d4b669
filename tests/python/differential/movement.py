"""Cases of the operators that make, move, select or search."""

import numpy as np

from differential.draw import NUMBERS, Kind, cases, enum_of, is_float

LARGEST = 2**63 - 1


@cases("Shape Size NonZero")
def describe(d):
    return d(d.data(d.shape()), start=d.pick(None, 1, -2, 9), end=d.pick(None, -1, 2))


@cases("Reshape")
def reshape(d):
    shape = d.shape(1)
    target = [int(size) for size in d.rng.permutation([*shape, 1])]
    if d.flip():
        target[d.rng.integers(len(target))] = -1
    return d(d.data(shape), d.pick(target, [0, -1], [-1]), allowzero=d.flip())


@cases("Flatten")
def flatten(d):
    shape = d.shape(1)
    return d(d.data(shape), axis=d.pick(d.axis(len(shape)), len(shape)))


@cases("Squeeze")
def squeeze(d):
    shape = d.shape(1)
    axes = d.axes(len(shape))
    for axis in axes:
        shape[axis] = 1
    return d(d.data(shape), axes=d.pick(axes, axes, None))


@cases("Unsqueeze")
def unsqueeze(d):
    shape = d.shape(0, 3)
    return d(d.data(shape), axes=d.pick([0], [len(shape)], [len(shape) + 1, 0]))


def many_axes(d, least=0):
    return d.shape(1, least=least) if d.pick(1, 1, 1, 0) else [2, 3, 2, 1, 2, 3, 2, 2]


@cases("Transpose")
def transpose(d):
    shape = many_axes(d)
    return d(d.data(shape), perm=d.pick(None, *[d.rng.permutation(len(shape)).tolist()] * 3))


@cases("Expand")
def expand(d):
    shape = many_axes(d)
    return d(d.data(d.narrowed(shape)), d.narrowed(shape))


@cases("Tile")
def tile(d):
    shape = many_axes(d)
    return d(d.data(shape), [d.pick(0, *[1] * 6, *[2] * 6) for _ in shape])


@cases("Concat")
def concat(d):
    shape = many_axes(d)
    axis = d.axis(len(shape))
    parts = []
    for _ in range(d.pick(1, 2, 3)):
        shape[axis] = d.size()
        parts.append(d.data(shape))
    return d(*parts, axis=axis)


@cases("Split")
def split(d):
    shape = d.shape(1)
    axis = d.axis(len(shape))
    sizes = [d.size() for _ in range(d.pick(2, 3))]
    shape[axis] = sum(sizes)
    if d.flip():
        return d(d.data(shape), split=sizes, axis=axis, outputs=len(sizes))
    return d(d.data(shape), axis=axis, num_outputs=len(sizes), outputs=len(sizes))


@cases("Slice")
def slice_(d):
    shape = many_axes(d)
    axes = d.axes(len(shape))
    bounds = [0, 0, 1, 2, -1, -2, 5, -20, 20, LARGEST, -LARGEST, 2**31 - 1]
    starts, ends = ([d.pick(*bounds) for _ in axes] for _ in range(2))
    steps = d.pick(None, [d.pick(1, 2, -1, -3) for _ in axes])
    return d(d.data(shape), starts=starts, ends=ends, axes=axes, steps=steps)


@cases("Pad")
def pad(d):
    mode = d.pick("constant", "constant", "edge", "reflect", *(["wrap"] if d.opset >= 19 else []))
    shape = many_axes(d, least=int(mode != "constant"))
    amounts = (0, 1) if len(shape) == 8 else (0, 0, 1, 1, 2, 0 if mode == "wrap" else -1)
    pads = [d.pick(*amounts) for _ in shape * 2]
    value = d.pick(None, 3) if d.dtype.kind != "O" else None
    return d(d.data(shape), pads=pads, mode=mode, value=value, constant_value=value)


@cases("CenterCropPad")
def center_crop_pad(d):
    shape = d.shape(1, least=1)
    axes = d.axes(len(shape))
    return d(d.data(shape), [d.size(1) for _ in axes], axes=axes)


@cases("DepthToSpace SpaceToDepth")
def blocks(d):
    b, (n, c, h, w) = d.pick(1, 2, 3), d.shape(4, 4)
    shape = [n, c * b * b, h, w] if d.op == "DepthToSpace" else [n, c, h * b, w * b]
    return d(d.data(shape), blocksize=b, mode=d.pick("DCR", "CRD"))


@cases("Trilu")
def trilu(d):
    k = d.pick(None, *(np.array(k) for k in (0, 1, -1, 20, -20)))
    return d(d.data(d.shape(2)), k, upper=d.flip())


@cases("EyeLike")
def eye_like(d):
    return d(d.data(d.shape(2, 2)), k=d.pick(0, 1, -2, 30), dtype=d.pick(None, 1, 7))


def indices(d, size, shape):
    return np.asarray(d.rng.integers(-size if d.opset >= 11 else 0, size, shape))


@cases("Gather")
def gather(d):
    shape = d.shape(1, 3)
    axis = d.axis(len(shape))
    shape[axis] = d.size(1)
    chosen = indices(d, shape[axis], d.shape(0, 2)).astype(d.pick("i4", "i8"))
    return d(d.data(shape), d.input(chosen), axis=axis)


@cases("GatherElements")
def gather_elements(d):
    shape = many_axes(d, least=1)
    axis = d.axis(len(shape))
    chosen = indices(d, shape[axis], [d.pick(n, n, n - 1 or 1) for n in shape])
    return d(d.data(shape), d.input(chosen), axis=axis)


@cases("GatherND")
def gather_nd(d):
    shape = d.shape(2, least=1)
    batch = d.flip() if d.opset >= 12 else 0
    outer = shape[:batch] + d.shape(0, 2)
    depth = d.rng.integers(1, len(shape) - batch + 1)
    chosen = np.stack([indices(d, n, outer) for n in shape[batch : batch + depth]], -1)
    return d(d.data(shape), d.input(chosen), batch_dims=batch)


def reduction(d):
    if d.dtype.kind in "Ob" or d.opset < 16:
        return None
    return d.pick(None, "add", "mul", *(["max", "min"] if d.opset >= 18 else []))


@cases("Scatter ScatterElements", Kind.ROUNDS)
def scatter_elements(d):
    shape = many_axes(d, least=1)
    axis = d.axis(len(shape))
    chosen = np.argsort(d.rng.random(shape), axis).take(range(d.pick(1, shape[axis])), axis)
    updates = d.data(list(chosen.shape))
    return d(d.data(shape), d.input(chosen), updates, axis=axis, reduction=reduction(d))


@cases("ScatterND", Kind.ROUNDS)
def scatter_nd(d):
    shape = d.shape(1, least=1)
    chosen = d.rng.permutation(shape[0])[: d.size(), None] - shape[0] * d.flip()
    updates = d.data([len(chosen), *shape[1:]])
    return d(d.data(shape), d.input(chosen), updates, reduction=reduction(d))


@cases("TensorScatter", types=NUMBERS)
def tensor_scatter(d):
    batch, new = d.size(1), d.pick(1, 2)
    where = d.input(d.rng.integers(4, size=batch))
    mode = d.pick("linear", "circular")
    return d(d.data([batch, 2, 5, 3]), d.data([batch, 2, new, 3]), where, mode=mode)


@cases("Compress")
def compress(d):
    shape = d.shape(1)
    axis = d.pick(None, d.axis(len(shape)))
    count = int(np.prod(shape)) if axis is None else shape[axis]
    return d(d.data(shape), d.data([d.pick(count, count // 2)], dtype=bool), axis=axis)


@cases("Unique")
def unique(d):
    shape = d.shape(1, 2)
    values = d.values(shape)
    d.undefined = is_float(d.dtype) and bool(np.isnan(values).any())
    axis = d.pick(None, d.axis(len(shape)))
    return d(d.input(values), axis=axis, sorted=d.flip(), outputs=d.pick(1, 4))


@cases("ReverseSequence")
def reverse_sequence(d):
    shape, batch = d.shape(2, least=1), d.flip()
    lengths = d.rng.integers(1, shape[1 - batch] + 1, shape[batch])
    return d(d.data(shape), d.input(lengths), batch_axis=batch, time_axis=1 - batch)


@cases("OneHot", slot=2)
def one_hot(d):
    shape, depth = d.shape(0, 3), d.size(1)
    chosen = np.asarray(
        d.rng.integers(-depth - 2, depth + 2, shape), d.pick("i8", "i8", "i4", "f4")
    )
    values = d.values([2])
    return d(d.input(chosen), np.array(depth, chosen.dtype), values, axis=d.axis(len(shape) + 1))


@cases("constant_of_shape", types="float float16 double int8 uint8 int32 int64 bool", since=9)
def constant_of_shape(d):
    sizes = d.node("Shape", d.data(d.shape(1)))
    return d.node("ConstantOfShape", sizes, value=d.values([1]))


@cases("Range", Kind.ROUNDS, floor=64)
def range_(d):
    steps = [0.1, 0.3, 0.7, -0.1, 1, 1e-3] if is_float(d.dtype) else [1, 2, 3, -1, -4]
    delta = d.pick(*steps)
    start = delta * d.pick(0, 1, -3, 7)
    limit = start + delta * d.pick(0, 1, 3, 6, 9, -2, 2.5)
    return d(*(d.input(d.typed(value)) for value in (start, limit, delta)))


def ordered(d, shape):
    """Data to search. Where a NaN ranks is undefined."""
    values = d.values(shape)
    if is_float(d.dtype):
        d.undefined = d.pick(False, False, True)
        values = values if d.undefined else np.where(np.isnan(values), values.dtype.type(1), values)
    return d.input(values)


@cases("ArgMax ArgMin Hardmax")
def extreme_position(d):
    shape = d.shape(1, least=d.pick(0, 1, 1))
    axis = d.axis(len(shape))
    shape[axis] = max(shape[axis], 1)  # Nothing has no extreme, and is refused.
    return d(ordered(d, shape), axis=axis, keepdims=d.flip(), select_last_index=d.flip())


@cases("TopK")
def top_k(d):
    shape = d.shape(1)
    axis = d.axis(len(shape))
    k = int(d.rng.integers(shape[axis] + 1))
    return d(ordered(d, shape), k=k, K=[k], axis=axis, largest=d.flip(), outputs=2)


@cases("NonMaxSuppression")
def suppress(d):
    count = d.size()
    boxes = d.input(d.rng.integers(8, size=[2, count, 4]).astype("f4"))
    scores = d.input(d.rng.integers(8, size=[2, 2, count]).astype("f4") / 8)
    limits = [[d.pick(0, 2, 100)], d.typed([d.pick(0, 0.5, 1)]), d.pick(None, d.typed([0.25]))]
    return d(boxes, scores, *limits, center_point_box=d.flip())


@cases("StringNormalizer")
def normalise_text(d):
    action = d.pick("LOWER", "UPPER", "NONE")
    words = d.pick(None, ["a", "größe"])
    x = d.data([d.size(1)])
    return d(
        x, case_change_action=action, is_case_sensitive=d.flip(), stopwords=words, locale="C.UTF-8"
    )


@cases("StringSplit")
def split_text(d):
    return d(
        d.data(d.shape(0, 2)), delimiter=d.pick(None, ",", " "), maxsplit=d.pick(None, 1), outputs=2
    )


@cases("RegexFullMatch")
def match_text(d):
    return d(d.data([17]), pattern=d.pick(r"\pL+", "(?i)été|a", r"\w*", "..", "[[:alpha:] ]*"))


@cases("TfIdfVectorizer", types="int32 int64")
def count_grams(d):
    return d(
        d.input(d.typed(d.rng.integers(4, size=[d.size(1), d.size()]))),
        mode=d.pick("TF", "IDF", "TFIDF"),
        min_gram_length=d.pick(1, 2),
        max_gram_length=2,
        max_skip_count=d.pick(0, 2),
        ngram_counts=[0, 2],
        ngram_indexes=[3, 1, 2, 0],
        pool_int64s=[1, 2, 1, 2, 3, 3],
        weights=d.pick(None, [0.5, 1.0, 2.0, 4.0]),
    )


@cases("SplitToSequence", types="float int64 string")
def split_to_sequence(d):
    shape = d.shape(1, 3, least=1)
    axis = d.axis(len(shape))
    sizes = d.pick(None, np.array(1), np.array(2), [shape[axis]], [1] * shape[axis])
    parts = d(d.data(shape), sizes, axis=axis, keepdims=d.flip())
    first = d.node("SequenceAt", parts, np.array(d.pick(0, -1)))
    return first, d.node("Shape", first), d.node("SequenceLength", parts)


@cases("HannWindow HammingWindow BlackmanWindow", Kind.ROUNDS, floor=8)
def window(d):
    return d(d.input(d.typed(d.size(2))), periodic=d.flip(), output_datatype=enum_of("f4"))


@cases("MelWeightMatrix", Kind.ROUNDS)
def mel_weights(d):
    sizes = (d.input(d.typed(size)) for size in (d.pick(4, 8), d.pick(16, 64), 8192))
    return d(*sizes, np.array(d.pick(0, 100), "f4"), np.array(4000, "f4"))

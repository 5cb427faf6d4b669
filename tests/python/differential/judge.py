"""Says what ONNX Runtime gives for a case, and how far from that rounding can take a result.

A result is right between ONNX Runtime's and the one in double precision, give or take a few
roundings. For a sum, it may also differ by what a few roundings of the inputs would change.
"""

import ctypes
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
from onnx.reference import ReferenceEvaluator
from onnxruntime.capi import onnxruntime_pybind11_state as state

from differential.draw import BFLOAT16, TYPES, Draw, Kind, enum_of, feeds_of, is_float, make_model

REFUSALS = (
    state.Fail,
    state.InvalidArgument,
    state.InvalidGraph,
    state.NotImplemented,
    state.RuntimeException,
)
ROUNDINGS = {2: 2, 4: 16, 8: 64}  # By the bytes of the type. Half precision rounds only once.
SHAKES = 16
LIBC, M_PERTURB = ctypes.CDLL(None), -6
# These have a step in float even for double: by their definition, or in ONNX Runtime.
SINGLE = {"Attention", "Gelu", "HardSigmoid", "HardSwish", "Resize", "Shrink", "Sigmoid"}
SINGLE |= {"GroupNormalization", "LayerNormalization", "RMSNormalization"}

onnxruntime.set_default_logger_severity(4)


def open_model(model: onnx.ModelProto, arena: bool = True) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_mem_reuse = False  # It would put an 8-bit tensor into a 4-bit one's buffer.
    options.enable_cpu_mem_arena = arena
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"], enable_fallback=0
    )


def attempt(draw: Draw):
    """A session for the case and its results. None without a kernel, and no results if it fails."""
    if draw.storage == BFLOAT16:
        return None
    try:
        session = open_model(make_model([draw]), arena=False)
    except REFUSALS:
        return None
    runs = []
    try:
        # Some kernels leave elements unwritten. Those show when fresh memory is filled in two ways.
        for filling in (0xC0, 0xBF):  # As floats, 0.75 and 3, which stay apart in any type.
            LIBC.mallopt(M_PERTURB, filling)
            runs.append(session.run(None, feeds_of([draw])))
        # An empty weight has no address, which a few kernels follow. Let that show here.
        if any(array.size == 0 for array in draw.inputs.values()):
            open_model(make_model([draw], constant=True), arena=False).run(None, {})
    except REFUSALS as error:
        return None if "support double" in str(error) else (session, None)
    finally:
        LIBC.mallopt(M_PERTURB, 0)
    written = all(
        a.dtype == object or a.tobytes() == b.tobytes() for a, b in zip(*runs, strict=True)
    )
    return session, runs[0] if written else None


@dataclass
class Case:
    draw: Draw
    reference: Draw  # The same, in the most precise type that ONNX Runtime runs.
    native: bool  # ONNX Runtime has the kernels at this very type.
    expected: list[np.ndarray]
    exact: list[np.ndarray]
    slack: list[np.ndarray]
    epsilon: float
    floor: float
    dynamic: bool = False  # Whether the model names its axes.
    destination: int = 0  # The opset to move it to.

    def __str__(self):
        draw = self.draw
        return f"{draw.name} seed {draw.seed} opset {draw.opset} ({','.join(draw.flavours)})"

    def check(self, results) -> str | None:
        """What is wrong with the results, if anything."""
        for index, (got, wanted) in enumerate(zip(results, self.expected, strict=True)):
            if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
                return f"output {index} is {got.dtype}{got.shape}, not {wanted.dtype}{wanted.shape}"
            with np.errstate(all="ignore"):
                right = self._close(got, index) if is_float(got.dtype) else got == wanted
            if not np.all(right):
                at = tuple(int(i) for i in np.argwhere(~np.asarray(right))[0])
                given = [
                    str(np.broadcast_to(array, got.shape)[at])
                    for array in self.draw.inputs.values()
                    if self.draw.kind != Kind.SUMS and broadcasts(array.shape, got.shape)
                ]
                return (
                    f"output {index}{list(at)} is {got[at]!s}, not {wanted[at]!s} "
                    f"({np.sum(~np.asarray(right))} of {got.size}; inputs {' '.join(given)})"
                )
        return None

    def _close(self, result, index):
        got, wanted = result.astype("f8"), self.expected[index].astype("f8")
        exact = self.exact[index].astype(result.dtype).astype("f8")
        same = (got == wanted) | (np.isnan(got) & np.isnan(wanted))
        info = ml_dtypes.finfo(result.dtype)
        epsilon = max(self.epsilon, float(info.eps))
        # An infinity counts as the next number after the largest.
        limit = float(np.finfo("f4").max if self.draw.tame else info.max)
        if self.draw.kind == Kind.EXACT:
            # Clip's absent bound is the largest number of the type that it is computed in.
            widened = self.draw.op == "Clip" and result.dtype != np.float32
            return same | (
                widened & (np.clip(got, -limit, limit) == np.clip(wanted, -limit, limit))
            )
        low = np.clip(np.fmin(wanted, exact), -limit, limit)
        high = np.clip(np.fmax(wanted, exact), -limit, limit)
        # Arithmetic is in float at least, and may flush what is subnormal there.
        wide = np.finfo("f8" if epsilon < 1e-10 else "f4")
        # Between several nodes, half precision rounds too.
        steps = sum(node.op_type != "Shape" for node in self.draw.nodes)
        base = self.slack[index] + self.floor * (epsilon / 4 if steps > 1 else 0)
        base = base + self.floor * float(wide.eps)
        base = base + max(float(wide.tiny), 2 * float(info.smallest_subnormal))
        relative = epsilon * ROUNDINGS[4 if epsilon == np.finfo("f4").eps else info.bits // 8]
        relative = relative + epsilon * (steps - 1) / 2
        clipped = np.clip(got, -limit, limit)
        between = (clipped >= low - relative * abs(low) - base) & (
            clipped <= high + relative * abs(high) + base
        )
        return same | between | (np.isnan(got) & np.isnan(exact))


def broadcasts(shape, to) -> bool:
    pairs = zip(shape[::-1], to[::-1], strict=False)
    return len(shape) <= len(to) and all(a in (1, b) for a, b in pairs)


def wider_types(dtype) -> list[str]:
    """Types that give the same result once it is cast back, for where a kernel is missing."""
    if is_float(dtype):
        return ["f4"]
    return ["i4", "i8"] if dtype.kind in "iu" and dtype.itemsize < 4 else []


def shake(draw: Draw, session, results, epsilon) -> list[np.ndarray]:
    """How much the results move when the inputs move by a few roundings."""
    slack = [np.zeros(result.shape) for result in results]
    for _ in range(SHAKES):
        feeds = {
            name: np.asarray(a * (1 + epsilon * draw.rng.choice([-2, 2], a.shape)), a.dtype)
            if is_float(a.dtype) and "_x" in name
            else a
            for name, a in feeds_of([draw]).items()
        }
        for most, result, moved in zip(slack, results, session.run(None, feeds), strict=True):
            if is_float(result.dtype) and moved.shape == result.shape:
                change = abs(moved.astype("f8") - result)
                np.maximum(most, np.where(np.isfinite(change), change, 0), out=most)
    # A few shakes can all miss one element, so its row and the whole tensor have a say.
    return [
        4 * most + 2 * typical(most[most > 0]) + epsilon * typical(abs(result.astype("f8")))
        for most, result in zip(slack, results, strict=True)
    ]


def typical(sizes) -> float:
    finite = sizes[np.isfinite(sizes)]
    return float(np.median(finite)) if finite.size else 0.0


def prepare(template, type_name: str, opset: int, seed: int, retry: int) -> Case | None:
    """None where ONNX Runtime has no result."""

    def redraw(storage=None, tame=False):
        draw = Draw(template, type_name, opset, (seed, retry), storage, tame)
        draw.seed = seed
        return draw

    dtype = TYPES[type_name]
    draw = reference = redraw()
    run = attempt(draw)
    native = run is not None
    for wide in wider_types(dtype) if not (native or draw.undefined) else []:
        if run is None:
            draw = redraw(tame=dtype == np.float64)
            reference = redraw(wide, draw.tame)
            run = attempt(reference)
    if run is None or run[1] is None:
        return None

    session, results = run
    exact = results
    epsilon = 0.0
    slack = [np.zeros(())] * len(results)
    with np.errstate(all="ignore"):
        expected = results if native else narrow(draw, results)
        if is_float(dtype) and draw.kind != Kind.EXACT:
            in_float = any(node.op_type in SINGLE for node in draw.nodes)
            single = draw.tame or (dtype == np.float64 and in_float)
            epsilon = float(ml_dtypes.finfo("f4" if single else dtype).eps)
            for wide in ("f8", "f4"):
                precise = redraw(wide, draw.tame)
                run = attempt(precise)
                # The length of a Range depends on its precision.
                if run and run[1] and [r.shape for r in run[1]] == [r.shape for r in results]:
                    (session, exact), reference = run, precise
                    break
            if draw.kind == Kind.ROUNDS:
                exact = by_definition(redraw("f8", draw.tame), exact)
            if draw.kind == Kind.SUMS and not draw.steady:
                slack = shake(reference, session, exact, epsilon)
    return Case(draw, reference, native, expected, exact, slack, epsilon, template.floor)


def narrow(draw: Draw, results):
    inferred = onnx.shape_inference.infer_shapes(make_model([draw])).graph.output
    kinds = [value.type.tensor_type.elem_type or enum_of(draw.dtype) for value in inferred]
    types = [onnx.helper.tensor_dtype_to_np_dtype(kind) for kind in kinds]
    return [result.astype(dtype) for result, dtype in zip(results, types, strict=True)]


def by_definition(draw: Draw, results):
    """ONNX's own code in double, where ONNX Runtime approximates. It may refine, not overrule."""
    try:
        precise = ReferenceEvaluator(make_model([draw])).run(None, feeds_of([draw]))
    except (TypeError, ValueError, NotImplementedError, RuntimeError):
        return results  # It lacks some operators, and some take no scalar or nothing empty.
    return [
        np.where(np.isfinite(exact) & np.isfinite(result), exact, result)
        if np.shape(exact) == result.shape
        else result
        for exact, result in zip(precise, results, strict=True)
    ]

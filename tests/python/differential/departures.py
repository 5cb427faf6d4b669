"""Where ONNX Runtime plainly departs from the specification, as docs/operators.md lists it."""

from dataclasses import replace

import numpy as np
from onnx.reference import ReferenceEvaluator

from differential.draw import feeds_of, is_float, make_model
from differential.judge import Case, attempt


def arrays(draw):
    return [*draw.inputs.values(), *draw.constants.values()]


def has_nan(draw) -> bool:
    return any(is_float(a.dtype) and np.isnan(a).any() for a in arrays(draw))


def is_empty(draw) -> bool:
    return arrays(draw)[0].size == 0


def by_onnx(case: Case):
    """ONNX's own code, with half precision computed in float."""
    draw = case.reference
    results = ReferenceEvaluator(make_model([draw])).run(None, feeds_of([draw]))
    return [np.asarray(r).astype(e.dtype) for r, e in zip(results, case.expected, strict=True)]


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
    ("Erf Gelu Sign LRN", has_nan, by_onnx),
    (
        "MaxPool GlobalMaxPool ReduceMax ReduceMin ScatterElements ScatterND",
        has_nan,
        nan_is_extreme,
    ),
    ("PRelu", lambda draw: is_float(draw.dtype), by_onnx),
    ("QuantizeLinear", lambda draw: draw.dtype == np.float16, by_onnx),
    (
        "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd "
        "ReduceSum ReduceSumSquare",
        is_empty,
        by_onnx,
    ),
]


def follow_specification(case: Case) -> Case | None:
    """The case with the specification's result, if it is one of the departures."""
    operators = {node.op_type for node in case.draw.nodes}
    for names, applies, result in DEPARTURES:
        if operators & set(names.split()) and applies(case.draw):
            with np.errstate(all="ignore"):
                expected = result(case)
            alike = [e.shape == x.shape for e, x in zip(expected, case.exact, strict=True)]
            slack = case.slack if all(alike) else [0] * len(expected)
            return replace(case, expected=expected, exact=expected, slack=slack)
    return None

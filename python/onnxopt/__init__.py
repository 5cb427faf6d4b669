"""Lower, inspect, rewrite and run ONNX models.

    lowered = onnxopt.lower("model.onnx", target="cuda", dims={"batch": 8})
    print(lowered.explain())

    session = onnxopt.Session("model.onnx")
    outputs = session.run(None, {"x": array})

docs/python.md is the manual.
"""

from onnxopt._gpu import GpuArray
from onnxopt._native import VERSION, Dim, Fact, Graph, Node, Value
from onnxopt.building import Builder
from onnxopt.errors import (
    DeviceError,
    Error,
    InternalError,
    InvalidError,
    NotFoundError,
    OnnxOptWarning,
    RefusedError,
    ResourceError,
    StaleError,
    UnsupportedError,
)
from onnxopt.extending import PassContext, Target, kernel, model_pass, operator, rule, shape_rule
from onnxopt.model import Model, apply, load, lower, simplify
from onnxopt.patterns import PatternBuilder, Term
from onnxopt.plan import NodePlan, Plan, ValuePlan
from onnxopt.session import Recipe, Session
from onnxopt.state import State

__version__: str = VERSION
__all__ = [
    "Builder",
    "DeviceError",
    "Dim",
    "Error",
    "Fact",
    "GpuArray",
    "Graph",
    "InternalError",
    "InvalidError",
    "Model",
    "Node",
    "NodePlan",
    "NotFoundError",
    "OnnxOptWarning",
    "PassContext",
    "PatternBuilder",
    "Plan",
    "Recipe",
    "RefusedError",
    "ResourceError",
    "Session",
    "StaleError",
    "State",
    "Target",
    "Term",
    "UnsupportedError",
    "Value",
    "ValuePlan",
    "apply",
    "kernel",
    "load",
    "lower",
    "model_pass",
    "operator",
    "rule",
    "shape_rule",
    "simplify",
]

"""What the decorators of extending.py record, and how each part joins the C++ pipeline.

A definition holds only functions and plain data, so it pickles wherever its functions do.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from onnxopt._native import Fact, Graph, ModelHandle, Node, Registrar, Value
from onnxopt.building import Builder, Declined
from onnxopt.errors import InvalidError
from onnxopt.patterns import Traced

Function = Callable[..., Any]
Parameter = inspect.Parameter


def _several(result: Any) -> list[Any]:
    return list(result) if isinstance(result, tuple | list) else [result]


def _summary(function: Function) -> str:
    return (inspect.getdoc(function) or "").partition("\n")[0]


def _parameters(function: Function, *kinds: Any) -> list[Parameter]:
    return [p for p in inspect.signature(function).parameters.values() if p.kind in kinds]


def _positional(function: Function) -> list[Parameter]:
    return _parameters(function, Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


@dataclass(frozen=True)
class Rule:
    name: str
    pattern: Function
    action: Function
    shared: bool

    def trace(self) -> tuple[Traced, list[str]]:
        """The pattern, and those of its parameters that the action takes."""
        traced = Traced(self.pattern)
        if _parameters(self.action, Parameter.VAR_KEYWORD):
            return traced, traced.variables
        named = _parameters(self.action, Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
        if not _positional(self.action) or _positional(self.action)[0].name in traced.variables:
            raise TypeError(f"rule {self.name}: its first parameter must be `op`, for the Builder")
        for parameter in named[1:]:
            if parameter.name not in traced.variables and parameter.default is Parameter.empty:
                raise TypeError(f"rule {self.name}: its pattern has no parameter {parameter.name}")
        return traced, [p.name for p in named[1:] if p.name in traced.variables]

    def _add_to(self, registrar: Registrar) -> None:
        traced, wanted = self.trace()

        def apply(root: Node, values: list[Value | None]) -> str | None:
            try:
                found = traced.arguments(root, values, self.shared)
                with Builder(root) as op:
                    _conclude(
                        op, self.action(op, **{name: found[name] for name in wanted}), traced.slots
                    )
            except Declined as declined:
                return str(declined)
            return None

        registrar.add_rule(self.name, _summary(self.action), traced.pattern, traced.captures, apply)


def _conclude(op: Builder, result: Any, slots: list[int]) -> None:
    """Replaces the root with what a rule has returned for its outputs `slots`."""
    if result is True:
        return
    if result is None or result is False:
        op.decline("it matches, and the rule declines")
    if isinstance(result, Node):
        result = result.outputs
    is_list = isinstance(result, list) and any(isinstance(each, Value) for each in result)
    results = list(result) if is_list or isinstance(result, tuple) else [result]
    outputs = op.root.outputs
    # A pattern that names only the first output may have its others replaced too, in order.
    slots = list(range(len(outputs))) if slots == [0] else slots
    if len(results) > len(slots):
        raise TypeError(f"the rule returns {len(results)} values, which is more than it replaces")
    given = dict(zip(slots, results, strict=False))
    values = []
    for slot, output in enumerate(outputs):
        value = given.get(slot)
        if value is None and output is not None and (output.is_output or output.readers):
            op.decline(f"'{output.name}' is read too, and has no replacement")
        values.append(value if value is None else op._typed_like(value, output))
    if not op.root.replace(*values):
        op.decline("an output of the graph needs this node as its writer")


class PassContext:
    """How a pass tells its user what it has found."""

    def __init__(self) -> None:
        self._notes: list[str] = []
        self._warnings: list[str] = []
        self._counts: dict[str, int] = {}

    def note(self, message: object) -> None:
        """Adds to the result's `notes`, which the commands print."""
        self._notes.append(str(message))

    def warn(self, message: object) -> None:
        """Becomes an OnnxOptWarning, or a warning of the commands."""
        self._warnings.append(str(message))

    def count(self, statistic: str, amount: int = 1) -> None:
        """Adds to the result's `statistics`, which --stats prints."""
        self._counts[str(statistic)] = self._counts.get(str(statistic), 0) + int(amount)


@dataclass(frozen=True)
class Pass:
    name: str
    function: Function
    before: str | None

    def settings(self) -> dict[str, bool | int | float | str]:
        """The keywords that pipeline text can set, with their defaults."""
        keywords = _parameters(self.function, Parameter.KEYWORD_ONLY)
        return {
            keyword.name.replace("_", "-"): keyword.default
            for keyword in keywords
            if isinstance(keyword.default, bool | int | float | str)
        }

    def _add_to(self, registrar: Registrar) -> None:
        from onnxopt.model import Model

        def run(handle: ModelHandle, settings: dict[str, Any]) -> tuple[Any, ...]:
            context = PassContext()
            arguments = (Model(handle), context)[: max(len(_positional(self.function)), 1)]
            keywords = {name.replace("-", "_"): value for name, value in settings.items()}
            result = self.function(*arguments, **keywords)
            if not (result is None or isinstance(result, int) or result is arguments[0]):
                kind = type(result).__name__
                raise TypeError(
                    f"pass {self.name} must edit its model in place, not return a {kind}"
                )
            return context._notes, context._warnings, context._counts

        registrar.add_pass(self.name, _summary(self.function), self.before, self.settings(), run)


@dataclass(frozen=True)
class Operator:
    """`parts` has one or more of "expand", "infer" and "kernel"."""

    name: str
    parts: dict[str, Function]
    traits: dict[str, Any] = field(default_factory=dict)

    def signature(self) -> tuple[int, dict[str, Any]]:
        """How many inputs it requires, and its attributes' defaults; None for a required one."""
        part = next(part for part in ("expand", "infer", "kernel") if part in self.parts)
        function = self.parts[part]
        inputs = _positional(function)[part == "expand" :]
        defaults = {p.name: p.default for p in _parameters(function, Parameter.KEYWORD_ONLY)}
        if _parameters(function, Parameter.VAR_KEYWORD) or any(
            p.default is not None and p.default is not Parameter.empty for p in inputs
        ):
            raise TypeError(f"{self.name}: name each attribute after a *, as in f(x, *, alpha=1.0)")
        for name, default in defaults.items():
            if default is None:
                raise TypeError(f"{self.name}: the default of {name} must have its type, not None")
        return (
            sum(parameter.default is Parameter.empty for parameter in inputs),
            {name: None if value is Parameter.empty else value for name, value in defaults.items()},
        )

    def _expand(
        self, body: Graph, inputs: list[Any], attributes: dict[str, Any]
    ) -> list[Any] | str:
        try:
            with Builder(body) as op:
                results = _several(self.parts["expand"](op, *inputs, **attributes))
        except Declined as declined:
            return str(declined)
        if not all(result is None or isinstance(result, Value) for result in results):
            raise TypeError(f"{self.name}: an expansion returns a Value, or a tuple of them")
        return results

    def _infer(self, inputs: list[Any], attributes: dict[str, Any]) -> list[Any] | str:
        try:
            results = _several(self.parts["infer"](*inputs, **attributes))
        except InvalidError as error:
            return str(error)
        if not all(isinstance(result, Fact) for result in results):
            raise TypeError(f"{self.name}: a shape rule returns a Fact, or a tuple of them")
        return results

    def _compute(self, inputs: list[Any], attributes: dict[str, Any]) -> list[Any]:
        results = _several(self.parts["kernel"](*inputs, **attributes))
        if not all(hasattr(result, "__array__") for result in results):
            raise TypeError(f"{self.name}: a kernel returns an array, or a tuple of them")
        return results

    def _add_to(self, registrar: Registrar) -> None:
        if "kernel" in self.parts:
            registrar.add_kernel(self.name, self._compute)
        if set(self.parts) == {"kernel"} and not self.traits:
            return  # The operator is ONNX's, or nothing is known of its results.
        if "expression" in self.traits and not self.traits.get("elementwise"):
            raise TypeError(f"{self.name}: an expression needs elementwise=True")
        required, attributes = self.signature()
        registrar.add_operator(
            self.name,
            required,
            attributes,
            elementwise=bool(self.traits.get("elementwise")),
            commutative=bool(self.traits.get("commutative")),
            random=bool(self.traits.get("random")),
            flops=float(self.traits.get("flops", 1)),
            expression=self.traits.get("expression"),
            opset=self.traits.get("opset"),
            infer=self._infer if "infer" in self.parts else None,
            expand=self._expand if "expand" in self.parts else None,
        )

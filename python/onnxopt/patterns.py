"""Patterns: a rule's description of the nodes that it replaces."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from onnxopt._native import Node, Pattern, Value, is_onnx_operator
from onnxopt.building import Declined
from onnxopt.errors import OnnxOptWarning


def _binary(op: str, reflected: bool = False) -> Callable[[Term, Any], Term]:
    def method(self: Term, other: Any) -> Term:
        term: Term = self._owner(op, other, self) if reflected else self._owner(op, self, other)
        return term

    return method


def _is_along(axes: Any, value: Value) -> bool:
    wanted = [axes] if isinstance(axes, int) else list(axes)
    return value.producer is not None and value.producer.attribute("axes") == wanted


class Term:
    """Stands for a value in a pattern. The operators + - * / ** and @ stand for nodes."""

    def __init__(self, owner: PatternBuilder, pattern: Pattern, variable: str = "") -> None:
        self._owner = owner
        self._pattern = pattern
        self._variable = variable
        self._outputs: list[Term] = [self]  # All of its node's, itself among them.

    __add__, __radd__ = _binary("Add"), _binary("Add", True)
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", True)
    __mul__, __rmul__ = _binary("Mul"), _binary("Mul", True)
    __truediv__, __rtruediv__ = _binary("Div"), _binary("Div", True)
    __pow__, __rpow__ = _binary("Pow"), _binary("Pow", True)
    __matmul__, __rmatmul__ = _binary("MatMul"), _binary("MatMul", True)
    __array_ufunc__ = None

    def __neg__(self) -> Term:
        term: Term = self._owner("Neg", self)
        return term

    def __eq__(self, other: object) -> bool:
        raise TypeError("== matches no node; write op.Equal")

    def __bool__(self) -> bool:
        raise TypeError("a pattern cannot branch on a value; use op.check, or decline in the rule")


class PatternBuilder:
    """The `op` of a pattern. `op.Conv(x, w, group=1)` matches such a node.

    An input is a term; a number or a list, for a constant that equals it; None for an omitted one;
    or, as the last, `...` for any further ones. An attribute is a value that the node must have,
    stated or by default, or one of the pattern's parameters, which then captures it. Attributes
    that are not named may be anything. The inputs of Add, Mul and the like match in either order.
    """

    def __init__(self) -> None:
        self._captures: list[Pattern] = []
        self._variables: dict[str, int] = {}  # Each with its position among the captures.
        self._nodes: list[list[int]] = []  # The captures of each node's outputs.
        self._attributes: list[tuple[str, int, str]] = []  # A variable, a node and its attribute.

    def __getattr__(self, op: str) -> Callable[..., Any]:
        if not op[:1].isupper():
            raise AttributeError(f"a pattern has no {op}, and an operator starts with a capital")
        return partial(self, op)

    def __call__(self, op: str, /, *inputs: Any, _outputs: int = 1, **attributes: Any) -> Any:
        """Matches "Op", "domain:Op", or any of several with spaces between."""
        if any(operand is ... for operand in inputs[:-1]):
            raise TypeError("... can stand only for the last inputs")
        op = op.replace("::", ":")
        for name in op.split():
            if ":" not in name and not is_onnx_operator(name):
                warnings.warn(f"ONNX has no operator {name}", OnnxOptWarning, stacklevel=2)
        operands = [self._operand(operand) for operand in inputs]
        if "axes" in attributes and len(inputs) == 1 and inputs[0] is not ...:
            operands.append(Pattern.constant().optional())  # Later opsets have it as an input.
        pattern = Pattern.op(op, operands)
        for name, wanted in attributes.items():
            if name == "axes" and not isinstance(wanted, Term):
                pattern = pattern.with_check(f"along the axes {wanted}", partial(_is_along, wanted))
            elif not isinstance(wanted, Term):
                pattern = pattern.with_attribute(name, wanted)
            elif wanted._variable:
                self._attributes.append((wanted._variable, len(self._nodes), name))
            else:
                raise TypeError(f"the attribute {name} cannot be a node's output")
        slots = [pattern, *(pattern.output(slot) for slot in range(1, _outputs))]
        self._nodes.append([self._capture() for _ in slots])
        terms = [
            Term(self, slot.named(self._captures[capture]))
            for slot, capture in zip(slots, self._nodes[-1], strict=True)
        ]
        for term in terms:
            term._outputs = terms
        return terms[0] if _outputs == 1 else tuple(terms)

    def constant(self, variable: Term) -> Term:
        """`variable`, where that is a constant."""
        if not isinstance(variable, Term) or not variable._variable:
            raise TypeError("op.constant takes a parameter of the pattern; write a number as it is")
        return Term(self, Pattern.constant().named(variable._pattern))

    def optional(self, term: Any) -> Term:
        """`term`, or an omitted input. The rule then gets None for its parameters."""
        return Term(self, self._operand(term).optional())

    def either(self, *terms: Any) -> Term:
        """The first of `terms` with which the whole pattern matches."""
        return Term(self, Pattern.any_of([self._operand(term) for term in terms]))

    def check(self, term: Term, test: Callable[[Value], object]) -> Term:
        """`term`, where `test` holds of its value."""
        what = f"accepted by {getattr(test, '__name__', 'the check')}"
        return Term(self, self._operand(term).with_check(what, test))

    def _capture(self) -> int:
        self._captures.append(Pattern.capture())
        return len(self._captures) - 1

    def _variable(self, name: str) -> Term:
        self._variables[name] = self._capture()
        return Term(self, self._captures[-1], name)

    def _operand(self, operand: Any) -> Pattern:
        from onnxopt import _data

        if isinstance(operand, Term):
            return operand._pattern
        if operand is ...:
            return Pattern.rest()
        if operand is None:
            return Pattern.any_of([]).optional()
        if isinstance(operand, list | tuple) or _data.is_array(operand):

            def equals(value: Value) -> bool:
                found = value.constant
                rounds = found is not None and found.dtype.kind == "f"
                return _data.same(found, _data.literal(operand, value.dtype) if rounds else operand)

            return Pattern.constant().with_check(f"{operand!r:.60}", equals)
        return Pattern.scalar(float(operand))


class Traced:
    """A pattern function as the matcher takes it, with the checks that follow a match."""

    def __init__(self, describe: Callable[..., Any]) -> None:
        self._op = op = PatternBuilder()
        self.variables = list(inspect.signature(describe).parameters)[1:]
        result = describe(op, **{name: op._variable(name) for name in self.variables})
        roots = list(result) if isinstance(result, tuple | list) and result else [result]
        if not op._nodes or not all(isinstance(r, Term) and not r._variable for r in roots):
            raise TypeError("a pattern takes `op` first, and returns a node, as op.Relu(x) does")
        outputs = roots[0]._outputs
        if any(root._outputs is not outputs for root in roots):
            raise TypeError("a pattern that returns several values must take them from one node")
        self.slots = [list(map(id, outputs)).index(id(root)) for root in roots]
        self.pattern = outputs[0]._pattern
        self.captures = op._captures

    def arguments(self, root: Node, values: list[Value | None], shared: bool) -> dict[str, Any]:
        """What each parameter has matched. Raises Declined if this is no match after all."""
        from onnxopt import _data

        writers: list[Node | None] = []
        for outputs in self._op._nodes:
            found = {value.producer for at in outputs if (value := values[at]) is not None}
            if len(found) > 1:
                raise Declined("the outputs of one node of the pattern come from several")
            writers.append(found.pop() if found else None)
        inside = {node for node in writers if node is not None}
        for node in () if shared else inside - {root}:
            for value in filter(None, node.outputs):
                if value.is_output or not inside.issuperset(value.readers):
                    raise Declined(f"'{value.name}' is read outside the match; see shared=True")

        arguments: dict[str, Any] = {name: values[at] for name, at in self._op._variables.items()}
        seen: set[str] = set()
        for variable, index, name in self._op._attributes:
            if (writer := writers[index]) is not None:
                attribute = writer.attribute(name)
                if isinstance(attribute, Value):
                    raise Declined(f"{name} is known only in a run")
                if variable in seen and not _data.same(arguments[variable], attribute):
                    raise Declined(f"{variable} is both {arguments[variable]} and {attribute}")
                arguments[variable] = attribute
                seen.add(variable)
        return arguments

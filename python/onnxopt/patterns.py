"""Patterns: a rule's description of the nodes that it replaces."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from onnxopt._native import Node, Pattern, Value
from onnxopt.building import Declined


def _binary(op: str, reflected: bool = False) -> Callable[[Term, Any], Term]:
    def method(self: Term, other: Any) -> Term:
        term: Term = self._owner(op, other, self) if reflected else self._owner(op, self, other)
        return term

    return method


class Term:
    """Stands for a value in a pattern. The operators + - * / ** and @ stand for nodes."""

    def __init__(self, owner: PatternBuilder, pattern: Pattern, variable: str = "") -> None:
        self._owner = owner
        self._pattern = pattern
        self._variable = variable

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
        pattern = Pattern.op(op, [self._operand(operand) for operand in inputs])
        for name, wanted in attributes.items():
            if not isinstance(wanted, Term):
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
        root = result[0] if isinstance(result, tuple) and result else result
        if not isinstance(root, Term) or not op._nodes or root._variable:
            raise TypeError("a pattern takes `op` first, and returns a node, as op.Relu(x) does")
        self.pattern = root._pattern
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
                if variable in seen and not _data.same(arguments[variable], attribute):
                    raise Declined(f"{variable} is both {arguments[variable]} and {attribute}")
                arguments[variable] = attribute
                seen.add(variable)
        return arguments
